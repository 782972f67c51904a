"""The parts of the prediction benchmarks that run without the baselines' environments."""

import json

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from benchmarks.body_scans import BodyScan
from benchmarks.predictors import compute_mean_dice
from benchmarks.report import update_performance_page


@pytest.mark.parametrize("class_count", [3, 25])
def test_each_label_is_one_organ_inside_the_body(tmp_path, class_count):
    paths = tmp_path / "image.nii", tmp_path / "labels.nii"
    BodyScan((16, 64, 60), (5, 2, 3), class_count).write_case(*paths, seed=0)
    assert nibabel.load(paths[0]).header.get_zooms() == (3, 2, 5)
    image, labels = (np.asarray(nibabel.load(path).dataobj) for path in paths)
    component_counts = [ndimage.label(labels == label)[1] for label in range(1, class_count)]
    assert component_counts == [1] * (class_count - 1)
    is_air = image < -900
    assert is_air.mean() == pytest.approx(0.6, abs=0.03)
    assert not labels[ndimage.binary_dilation(is_air)].any()


def test_dice_is_averaged_over_labels_and_then_cases(tmp_path):
    label_maps = [[1, 1, 2, 0], [3, 0, 0, 0], [1, 0, 0, 0], [3, 0, 0, 0]]
    paths = [tmp_path / f"{index}.nii" for index in range(4)]
    for path, labels in zip(paths, label_maps, strict=True):
        nibabel.save(nibabel.Nifti1Image(np.uint8([[labels]]), np.eye(4)), path)
    assert compute_mean_dice(paths[:2], paths[2:]) == pytest.approx(((2 / 3 + 0) / 2 + 1) / 2)


def test_page_is_updated_only_for_suites_with_results(tmp_path):
    def format_page(*blocks):
        names = "machine", "first table", "first machine", "second table"
        sections = zip(names, blocks, strict=True)
        return "".join(f"<!-- {name} -->\n{block}\n<!-- end -->\n" for name, block in sections)

    (page_path := tmp_path / "performance.md").write_text(format_page(*["old"] * 4))
    results = {"machine": "a CPU", "tables": {"first table": "new"}, "speedups": []}
    (tmp_path / "first.json").write_text(json.dumps(results))
    update_performance_page(tmp_path, tmp_path, ["first", "second"])
    assert page_path.read_text() == format_page("old", "new", "Measured on a CPU.", "old")
