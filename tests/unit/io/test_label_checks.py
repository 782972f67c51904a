"""Label maps that contradict their images or dataset.json are rejected."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import OBLIQUE_GEOMETRY, write_sitk_image

import pipeline
from pipeline import PipelineError
from pipeline.io.label_checks import check_label_geometry
from pipeline.io.store.store import Store
from pipeline.io.store.volume import StoredVolume

IMAGE = np.arange(1000, dtype=np.int16).reshape(10, 10, 10)
LABEL_MAP = np.pad(np.ones((4, 4, 4), np.uint8), 3)


@pytest.mark.parametrize(
    ("voxels", "geometry", "error_pattern"),
    [
        (LABEL_MAP, {"origin": (3, 0, 0)}, None),
        (LABEL_MAP, {"origin": (4, 0, 0)}, r"foreground at z, y, x = \[3, 3, 6\] outside"),
        (LABEL_MAP, {"origin": (0, 0, -4)}, r"foreground at z, y, x = \[3, 3, 3\] outside"),
        (LABEL_MAP[3:7, 3:7, 3:7], {"origin": (3, 3, 3)}, None),
        (np.pad(LABEL_MAP, 5), {"origin": (-5, -5, -5)}, None),
        (np.ones((20, 20, 20), np.uint8), {"spacing": [0.5] * 3, "origin": [-0.25] * 3}, None),
        (LABEL_MAP, {"spacing": [0.1] * 3}, "another unit"),
        (LABEL_MAP[2:8], {"spacing": [0.001] * 3}, "another unit"),
        (LABEL_MAP, {"spacing": [1000] * 3}, "another unit"),
    ],
)
def test_prepare_checks_a_label_map_against_its_image(voxels, geometry, error_pattern):
    write_sitk_image(Path("data/a/CT.mha"), IMAGE)
    write_sitk_image(Path("data/a/SEG.mha"), voxels, **geometry)
    if error_pattern is None:
        pipeline.prepare("data")
    else:
        with pytest.raises(PipelineError, match=f"a: .*SEG.mha.*{error_pattern}"):
            pipeline.prepare("data")


def test_foreground_may_span_several_images():
    write_sitk_image(Path("data/a/CT.mha"), IMAGE)
    write_sitk_image(Path("data/a/MR.mha"), IMAGE, origin=(10, 0, 0))
    write_sitk_image(Path("data/a/SEG.mha"), LABEL_MAP, origin=(5, 0, 0))
    volumes = Store(pipeline.prepare("data")).get_volumes("a")
    del volumes["MR"]
    with pytest.raises(PipelineError, match="outside every image"):
        check_label_geometry(volumes)


def test_padded_label_map_is_checked_without_reading_voxels(monkeypatch):
    write_sitk_image(Path("data/a/CT.mha"), IMAGE[:8], **OBLIQUE_GEOMETRY)
    write_sitk_image(Path("data/a/SEG.mha"), LABEL_MAP, **OBLIQUE_GEOMETRY)
    volumes = Store(pipeline.prepare("data")).get_volumes("a")
    monkeypatch.setattr(StoredVolume, "read", None)
    check_label_geometry(volumes)


def write_dataset_json(labels):
    Path("data/dataset.json").write_text(json.dumps({"labels": {"background": 0} | labels}))


@pytest.fixture
def nnunet_store():
    for case, label in (("a", 1), ("b", 2)):
        write_sitk_image(Path(f"data/imagesTr/{case}_0000.mha"), IMAGE + label)
        write_sitk_image(Path(f"data/labelsTr/{case}.mha"), LABEL_MAP * label)
    write_dataset_json({"liver": 1, "region": [1, 2]})
    return pipeline.prepare("data")


def test_undeclared_label_is_rejected_when_only_dataset_json_changed(nnunet_store):
    write_dataset_json({"liver": 1})
    with pytest.raises(PipelineError, match=r"case b: .* does not declare: 2;"):
        Store(nnunet_store).check_up_to_date([("a", "label"), ("b", "label")])
    for store_path in (nnunet_store, "new.zarr"):
        with pytest.raises(PipelineError, match=r"1 case .*\n  b: .* does not declare: 2;"):
            pipeline.prepare("data", store_path)
    write_dataset_json({"liver": 1, "tumor": 2})
    pipeline.inspect(pipeline.prepare("data"), verify=True)


def test_store_is_stale_after_a_label_is_renamed(nnunet_store):
    write_dataset_json({"tumor": 1, "liver": 2})
    with pytest.raises(PipelineError, match=r"label names in dataset\.json changed"):
        Store(nnunet_store).check_up_to_date([])
