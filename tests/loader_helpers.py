"""Datasets, overrides and comparisons for the tests of the loader."""

from collections import Counter

import torch
from helpers import (
    CT_KEY,
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    SEG_KEY,
    create_phantom,
    write_config,
    write_sitk_image,
)

import pipeline

IDENTITY_TRANSFORM = "custom:copy_image"
"""The class path of a user transform that requires the full volume unless `halo` is set."""
IDENTITY_SOURCE = "def copy_image(image):\n    return image.clone()\n"


def write_mixed_size_config(directory):
    """Prepare six cases of different sizes, and return a config that can use the user transform."""
    for seed in range(6):
        phantom = create_phantom(seed, (14 + 4 * seed, 24, 28))
        for group, voxels in zip(("CT", "SEG"), phantom, strict=True):
            path = directory / "dataset" / f"case{seed}" / f"{group}.mha"
            write_sitk_image(path, voxels, **OBLIQUE_GEOMETRY)
    pipeline.prepare(directory / "dataset")
    (directory / "custom.py").write_text(IDENTITY_SOURCE)
    return write_config(directory)


def build_dataset_overrides(**settings):
    """Return the overrides that set keys of `Trainer.Dataset`."""
    return {f"{DATASET_KEY}.{key}": setting for key, setting in settings.items()}


def build_chain_overrides(halo):
    """Return chains with several transform types. CT can be streamed unless `halo` is None."""
    resample_config = {"Resample": {"spacing": [1.1, 1.1, 1.7]}}
    return {
        f"{CT_KEY}.transforms": [
            resample_config,
            {"GaussianSmooth": {"sigma": 0.7}},
            {IDENTITY_TRANSFORM: {"halo": halo}},
            {"Clip": {"max_value": "percentile:99"}},
            {"Standardize": {"lazy": True}},
        ],
        f"{CT_KEY}.patch_transforms": "Standardize",
        f"{SEG_KEY}.transforms": [resample_config],
    }


def count_loading_modes(loader):
    """Return the number of volumes by group and loading mode."""
    plan = loader.memory_plan
    volumes = plan.requirements.volumes
    return Counter((volume.group, plan.get_loading_mode(volume)) for volume in volumes)


def collect_batches(loader, epoch_count=2):
    with loader:
        return [batch for _ in range(epoch_count) for batch in loader]


def assert_batches_equal(actual_batches, expected_batches):
    for actual_batch, expected_batch in zip(actual_batches, expected_batches, strict=True):
        assert actual_batch.cuts == expected_batch.cuts
        for group_name in expected_batch:
            assert actual_batch[group_name].dtype == expected_batch[group_name].dtype
            assert torch.equal(actual_batch[group_name], expected_batch[group_name])
