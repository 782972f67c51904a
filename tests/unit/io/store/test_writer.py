"""The layout, the recorded statistics and the memory use of stored volumes."""

import tracemalloc

import numpy as np
import pytest
import SimpleITK as sitk
import zarr
from helpers import (
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    assert_grid_matches_image,
    create_phantom,
    read_sitk_voxels,
    write_config,
    write_dataset,
    write_sitk_image,
)

import pipeline
from pipeline.io.formats import voxels as voxel_decoding
from pipeline.io.store import writer
from pipeline.io.store.conversion import convert_dataset
from pipeline.io.store.store import Store


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 1 << 17)


@pytest.mark.parametrize("suffix", [".mha", ".nii.gz"])
def test_zarr_python_reads_the_source_voxels(tmp_path, small_shards, suffix):
    dataset_directory = write_dataset(
        tmp_path / "dataset", 1, suffix, (70, 75, 45), **OBLIQUE_GEOMETRY
    )
    store = pipeline.prepare(dataset_directory)
    assert store == tmp_path / "dataset.zarr"
    for group in ("CT", "SEG"):
        source_image = sitk.ReadImage(dataset_directory / "case0" / f"{group}{suffix}")
        image_group = zarr.open_group(store, mode="r")["case0"][group]
        np.testing.assert_array_equal(
            image_group["0"][0], read_sitk_voxels(source_image), strict=True
        )
        assert image_group["0"].shards is not None
        assert image_group.attrs["ome"]["version"] == "0.5"
        assert_grid_matches_image(Store(store).get_volume("case0", group).grid, source_image)


def test_recorded_statistics_and_foreground_samples_match_numpy(tmp_path, small_shards):
    image, labels = create_phantom(0, (70, 75, 45), labels=(1, 5))
    labels[69, 74, 44] = 9
    write_sitk_image(tmp_path / "dataset/a/CT.mha", image)
    write_sitk_image(tmp_path / "dataset/a/MR.mha", image.astype(np.float32) / 7)
    write_sitk_image(tmp_path / "dataset/a/SEG.mha", labels.astype(np.float32))
    store = Store(pipeline.prepare(tmp_path / "dataset"))
    for group, voxels in (("CT", image), ("MR", image / 7)):
        (statistics,) = store.get_volume("a", group).get_known_statistics()
        expected_statistics = voxels.min(), voxels.max(), voxels.mean(), voxels.std()
        assert (
            statistics.minimum,
            statistics.maximum,
            statistics.mean,
            statistics.std,
        ) == pytest.approx(expected_statistics)
    label_map = store.get_volume("a", "SEG")
    histogram = label_map.get_known_statistics()[0].histogram
    np.testing.assert_array_equal(histogram, np.unique(labels, return_counts=True))
    foreground_samples = label_map.read_foreground_samples()
    assert list(foreground_samples) == [1, 5, 9]
    for label, indices in foreground_samples.items():
        assert (labels[tuple(indices.T)] == label).all()
        assert len(np.unique(indices, axis=0)) == min(512, (labels == label).sum())
        # A sample that is uniform across shards has the centroid of the label.
        np.testing.assert_allclose(indices.mean(0), np.argwhere(labels == label).mean(0), atol=1.5)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_peak_memory_does_not_grow_with_the_volume(tmp_path, monkeypatch, is_compressed):
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 1 << 20)
    monkeypatch.setattr(voxel_decoding, "MAX_IN_MEMORY_BYTES", 1 << 20)
    shapes = {"warmup": (8, 8, 8), "small": (128, 256, 256), "large": (256, 512, 512)}
    peak_bytes = {}
    for dataset_name, shape in shapes.items():
        write_sitk_image(
            tmp_path / dataset_name / "a/CT.mha", np.ones(shape, np.int16), is_compressed
        )
        tracemalloc.start()
        pipeline.prepare(tmp_path / dataset_name)
        peak_bytes[dataset_name] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes["large"] < 1.2 * peak_bytes["small"] + (1 << 20)


@pytest.mark.parametrize("patch_shape", [(64, 64, 64), (48, 80, 112), (1, 128, 96), (20, 28, 36)])
def test_chunk_shape_divides_the_configured_patch_shape(tmp_path, patch_shape):
    write_dataset(tmp_path / "dataset", 1, shape=(64, 130, 130))
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.Patch.patch_size": list(patch_shape)})
    store = pipeline.prepare(tmp_path / "dataset", config=config_path)
    chunk_shape = zarr.open_array(store / "case0/CT/0", mode="r").chunks[1:]
    assert not np.remainder(patch_shape, chunk_shape).any()
    assert np.prod(chunk_shape) >= 8192
    assert convert_dataset(tmp_path / "dataset", store).converted_cases == []
