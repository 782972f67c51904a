"""A stored volume returns the voxels that it was opened with, or raises an error."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import create_phantom, read_volume, write_dataset, write_sitk_image

import pipeline
from pipeline import PipelineError
from pipeline.io.store.conversion import convert_dataset
from pipeline.io.store.store import Store

FORMAT_1_STORE = Path(__file__).parents[3] / "released/1/dataset.zarr"


@pytest.mark.parametrize("corruption", ["deletion", "empty file", "truncation", "bit flip"])
def test_corrupt_shard_is_an_error(store, corruption):
    shard_path = store / "case0/SEG/0/c.0.0.0.0"
    shard_bytes = bytearray(shard_path.read_bytes())
    shard_bytes[len(shard_bytes) // 2] ^= corruption == "bit flip"
    shard_path.write_bytes(
        {"empty file": b"", "truncation": shard_bytes[:-5]}.get(corruption, shard_bytes)
    )
    if corruption == "deletion":
        shard_path.unlink()
    with pytest.raises(PipelineError, match="SEG is corrupt"):
        read_volume(Store(store).get_volume("case0", "SEG"))


@pytest.mark.parametrize("is_already_read", [False, True])
def test_reader_rejects_a_volume_that_prepare_replaced(store, is_already_read):
    original_store, (image, labels) = Store(store), create_phantom(0)
    volume = original_store.get_volume("case0", "CT")
    if is_already_read:
        read_volume(volume)
    worker_store = pickle.loads(pickle.dumps(original_store))
    write_sitk_image(Path("dataset/case0/CT.mha"), -image)
    pipeline.prepare("dataset")
    for operation in (
        lambda: read_volume(volume),
        volume.compute_plane_maxima,
        lambda: worker_store.get_volume("case0", "CT"),
    ):
        with pytest.raises(PipelineError, match="case0/CT was replaced"):
            operation()
    np.testing.assert_array_equal(read_volume(original_store.get_volume("case0", "SEG"))[0], labels)
    np.testing.assert_array_equal(read_volume(Store(store).get_volume("case0", "CT"))[0], -image)


def test_reader_rejects_a_shard_that_was_copied_before_its_attributes(store):
    shutil.copy(store / "case1/CT/0/c.0.0.0.0", store / "case0/CT/0")
    with pytest.raises(PipelineError, match="belongs to another volume"):
        read_volume(Store(store).get_volume("case0", "CT"))


def test_reader_of_format_1_rejects_a_replaced_volume():
    store = Path(shutil.copytree(FORMAT_1_STORE, "dataset.zarr"))
    volume, other_volume = (Store(store).get_volume(case, "CT") for case in ("case0", "case1"))
    assert read_volume(volume).shape == read_volume(other_volume).shape
    (store / "case0").rename("backup")
    shutil.copytree(store / "case1", store / "case0")
    with pytest.raises(PipelineError, match="was replaced"):
        read_volume(volume)


def test_reader_continues_after_prepare_adds_cases_or_rewrites_equal_voxels(store):
    volume = Store(store).get_volume("case0", "CT")
    read_volume(volume)
    write_dataset(Path("dataset"), ["new"])
    assert convert_dataset(Path("dataset"), store).converted_cases == ["new"]
    np.testing.assert_array_equal(read_volume(volume)[0], create_phantom(0)[0])
    assert "case0" in convert_dataset(Path("dataset"), store, patch_shape=(8, 8, 8)).converted_cases
    np.testing.assert_array_equal(read_volume(volume)[0], create_phantom(0)[0])
