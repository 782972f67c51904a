"""Tests of patch extraction and patch transforms, with NumPy as the oracle."""

import numpy as np
import pytest
from helpers import CT_KEY, DATASET_KEY, SEG_KEY, collect_samples, create_phantom, write_config

import pipeline
from pipeline.io.store.volume import StoredVolume

PATCH_KEY = f"{DATASET_KEY}.Patch"
RANDOM_SAMPLING_OVERRIDES = {f"{PATCH_KEY}.sampling": "random", "Trainer.steps_per_epoch": 10}


@pytest.mark.parametrize(
    "overrides", [{}, RANDOM_SAMPLING_OVERRIDES, {f"{PATCH_KEY}.overlap": "25%"}]
)
@pytest.mark.parametrize("patch_size", [[16, 16, 16], [32, 10, 0], [1, 16, 32]])
def test_patches_match_numpy_slices(tmp_path, store, overrides, patch_size):
    config_path = write_config(tmp_path, overrides | {f"{PATCH_KEY}.patch_size": patch_size})
    for location, patch in collect_samples(pipeline.loader(config_path)):
        image, labels = create_phantom(int(location.case[-1]))
        image = (image - image.mean()) / image.std()
        slices = location.box.add_offset((32, 32, 32)).slices
        expected_patch = np.pad(image, 32, constant_values=image.min())[slices].squeeze()
        np.testing.assert_allclose(patch["CT"][0], expected_patch, atol=1e-5)
        np.testing.assert_array_equal(patch["SEG"][0], np.pad(labels, 32)[slices].squeeze())
        assert (patch["CT"].dtype, patch["SEG"].dtype) == (np.float32, np.uint8)


@pytest.mark.parametrize("extend_slice", [4, 1])
def test_extend_slice_adds_slices_to_inputs_but_not_to_targets(tmp_path, store, extend_slice):
    patch_config = {"patch_size": [1, 0, 0], "extend_slice": extend_slice, "pad_value": -7}
    config_path = write_config(tmp_path, {PATCH_KEY: patch_config, f"{CT_KEY}.transforms": None})
    image, labels = create_phantom(0)
    padded_image = np.pad(image, ((extend_slice // 2, 2), (0, 0), (0, 0)), constant_values=-7)
    loader = pipeline.loader(config_path, {f"{DATASET_KEY}.subset": "case0"})
    for location, patch in collect_samples(loader):
        slice_index = location.box.start[0]
        np.testing.assert_array_equal(
            patch["CT"], padded_image[slice_index : slice_index + extend_slice + 1]
        )
        np.testing.assert_array_equal(patch["SEG"], labels[location.box.slices])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_patch_transform_uses_case_statistics_only_after_a_lazy_transform(tmp_path, store, is_lazy):
    overrides = {
        f"{CT_KEY}.transforms": [{"Standardize": {"lazy": True}}] if is_lazy else [],
        f"{CT_KEY}.patch_transforms": "Standardize",
    }
    for location, patch in collect_samples(pipeline.loader(write_config(tmp_path, overrides))):
        image = create_phantom(int(location.case[-1]))[0]
        statistics_voxels = image if is_lazy else image[location.box.slices]
        expected_patch = (
            image[location.box.slices] - statistics_voxels.mean()
        ) / statistics_voxels.std()
        np.testing.assert_allclose(patch["CT"][0], expected_patch, atol=1e-4)


def test_patch_outside_the_mask_is_standardized_over_all_its_voxels(tmp_path, store):
    overrides = {
        f"{CT_KEY}.patch_transforms": {"Standardize": {"mask": "SEG"}},
        f"{PATCH_KEY}.patch_size": [10, 12, 7],
    }
    for _, patch in collect_samples(pipeline.loader(write_config(tmp_path, overrides))):
        values = patch["CT"][patch["SEG"] > 0] if patch["SEG"].any() else patch["CT"]
        assert values.mean() == pytest.approx(0, abs=1e-4)


def test_tensor_cast_sets_the_batch_dtype_and_one_hot_pads_with_background(tmp_path, store):
    overrides = {
        f"{CT_KEY}.transforms": ["Standardize", {"TensorCast": {"dtype": "float16"}}],
        f"{SEG_KEY}.transforms": [
            {"OneHot": {"num_classes": 3}},
            {"TensorCast": {"dtype": "int64"}},
        ],
        f"{PATCH_KEY}.patch_size": [32, 32, 32],
    }
    for _, patch in collect_samples(pipeline.loader(write_config(tmp_path, overrides))):
        assert (patch["CT"].dtype, patch["SEG"].dtype) == (np.float16, np.int64)
        assert (patch["SEG"].sum(axis=0) == 1).all()


def test_rotated_2d_patch_reads_only_one_slice(tmp_path, store, monkeypatch):
    overrides = {
        PATCH_KEY: {"patch_size": [1, 16, 16], "sampling": "random"},
        f"{DATASET_KEY}.augmentations.a.data_augmentations": {"Rotate": {}, "Elastic": {}},
        f"{DATASET_KEY}.use_cache": False,
    }
    loader = pipeline.loader(write_config(tmp_path, overrides))
    original_read, slice_counts = StoredVolume.read, set()

    def record_read(volume, box):
        slice_counts.add(box.shape[0])
        return original_read(volume, box)

    monkeypatch.setattr(StoredVolume, "read", record_read)
    for step in range(20):
        loader.load_batch(step)
    assert slice_counts == {1}
