"""Tests of the component filters, and of the options that replace a model's stored settings."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    OBLIQUE_GEOMETRY,
    convert_to_sitk_image,
    get_sitk_grid,
    load_checkpoint,
    read_sitk_voxels,
    read_volume,
    write_config,
    write_exact_model,
    write_sitk_image,
)
from scipy import ndimage

import pipeline
from pipeline.core.errors import PipelineError
from pipeline.inference.postprocessing import filter_components
from pipeline.io.formats.base import ScratchVolume
from pipeline.models.model_file import ComponentFilter

LARGEST_FOREGROUND, MIN_SIZE = {"labels": [1, 2]}, {"labels": [1], "min_size": 2}


def filter_with_scipy(labels, filters, voxel_mm3):
    filtered_labels = labels.copy()
    for entry in filters:
        components = ndimage.label(np.isin(labels, entry.labels), np.ones((3, 3, 3)))[0]
        sizes = np.bincount(components[components > 0], minlength=1) * voxel_mm3
        is_retained = sizes >= entry.min_size if entry.min_size else sizes == sizes.max()
        filtered_labels[(components > 0) & ~is_retained[components]] = 0
    return filtered_labels


@pytest.mark.parametrize(
    "records",
    [
        [{"labels": [3]}, {"labels": [7]}, {"labels": [900]}],
        [{"labels": [3, 7, 900]}],
        [{"labels": [3, 900], "min_size": 20}, {"labels": [900], "min_size": 5}],
    ],
)
@pytest.mark.parametrize("shape", [(19, 20, 22), (1, 60, 70), (5, 700, 700)])
def test_filters_equal_scipy_reference(tmp_path, records, shape):
    labels, filters = np.zeros(shape, np.int16), [ComponentFilter(**record) for record in records]
    corner = labels[:, :60, :70]
    corner[:] = np.random.default_rng(0).choice([0, 3, 900], corner.shape, p=[0.89, 0.06, 0.05])
    corner[:, :4, :9], corner[:, 4:8, :9] = 3, 900  # These prevent a tie for the largest component.
    grid = get_sitk_grid(convert_to_sitk_image(labels, **OBLIQUE_GEOMETRY))
    volume = ScratchVolume(grid, 1, np.int16, "label", tmp_path)
    volume.write_block(grid.box, labels[None])
    filter_components(volume, filters)
    corner[:] = filter_with_scipy(corner, filters, np.prod(OBLIQUE_GEOMETRY["spacing"]))
    np.testing.assert_array_equal(read_volume(volume)[0], labels)


@pytest.fixture
def model_path(tmp_path, store):
    return pipeline.train(write_config(tmp_path, write_exact_model(tmp_path)))


@pytest.fixture
def scan_path(tmp_path):
    """A scan whose label 1 has components of 64, 2 and 1 voxels. Label 2 has one of 4 voxels."""
    image = np.zeros((16, 16, 16), np.int16)
    image[2:6, 2:6, 2:6] = image[9, 9, 8:10] = image[12, 12, 12] = 150
    image[14, 2, 2:6] = 300
    return write_sitk_image(tmp_path / "new.mha", image)


def store_settings(model_path, file_name, **settings):
    content = load_checkpoint(model_path)
    content["signature"] |= settings
    torch.save(content, file_name)
    return file_name


def test_options_replace_the_stored_filters(model_path, scan_path):
    both_path = store_settings(
        model_path, "a.pth", component_filters=[LARGEST_FOREGROUND, MIN_SIZE]
    )
    size_path = store_settings(model_path, "b.pth", component_filters=[MIN_SIZE])
    for model, options, expected_voxel_count in [
        (model_path, {}, 71),
        (model_path, {"largest_component": True}, 68),
        (model_path, {"largest_component": "foreground"}, 64),
        (model_path, {"largest_component": "2"}, 71),
        (model_path, {"min_component_size": 4}, 68),
        (both_path, {}, 64),
        (both_path, {"members": [0]}, 64),
        (both_path, {"largest_component": True}, 68),
        (both_path, {"largest_component": False}, 70),
        (both_path, {"largest_component": False, "min_component_size": 0}, 71),
        ([both_path, size_path], {}, 70),
        ([both_path, model_path], {}, 71),
        ([both_path, model_path], {"members": [0]}, 64),
    ]:
        labels = pipeline.Predictor(model, trust_code=True, **options).predict(scan_path)
        assert np.count_nonzero(read_sitk_voxels(labels)) == expected_voxel_count, (model, options)


def test_rerun_with_other_settings_is_rejected(model_path, scan_path, cli):
    filters = [LARGEST_FOREGROUND, MIN_SIZE]
    stored_path = store_settings(model_path, "a.pth", component_filters=filters, mirror_axes=[2])
    arguments = ["predict", scan_path, "--trust-code", "--model", stored_path, "--output", "out"]
    exit_code, output = cli(*arguments)
    assert exit_code == 0 and "--no-largest-component" in output and "mirroring along x" in output
    assert np.count_nonzero(read_sitk_voxels(Path("out/new/SEG.mha"))) == 64
    assert "1 finished earlier" in cli(*arguments)[1]
    assert "another --mirror" in cli(*arguments, "--no-mirror")[0]
    assert "another --largest-component" in cli(*arguments, "--no-largest-component")[0]
    assert "another --min-component-size" in cli(*arguments, "--min-component-size", 0)[0]
    assert cli(*arguments, "--no-mirror", "--mirror-axes", "x")[0]

    # Without stored settings, disabling them changes nothing.
    pipeline.predict(scan_path, model_path, "plain", trust_code=True)
    options = json.loads(Path("plain/predictions.json").read_text())["options"]
    assert (options["mirror"], options["largest-component"]) == ([], False)
    pipeline.predict(scan_path, model_path, "plain", trust_code=True, min_component_size=0)


def test_invalid_settings_are_rejected(model_path):
    for options, message in [
        ({"largest_component": "1,5"}, "no label or region '5'"),
        ({"largest_component": [1]}, "expected True, False, None, or a string"),
        ({"min_component_size": -1}, "at least 0 mm³"),
        ({"min_component_size": float("nan")}, "at least 0 mm³"),
    ]:
        with pytest.raises(PipelineError, match=message):
            pipeline.Predictor(model_path, trust_code=True, **options)
    for settings in ({"component_filters": [{"labels": [0]}]}, {"mirror_axes": [3]}):
        with pytest.raises(PipelineError, match=next(iter(settings))):
            pipeline.Predictor(store_settings(model_path, "a.pth", **settings), trust_code=True)
