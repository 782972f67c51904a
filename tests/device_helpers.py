"""Datasets and loaders for the tests of device augmentation, on the CPU and on a GPU."""

import nibabel
import numpy as np
import torch
from helpers import CT_KEY, DATASET_KEY, create_phantom, write_config

import pipeline
from pipeline.strategies.ensemble import load_ensemble

UNLIMITED_BYTES = 1 << 40
SPATIAL_AUGMENTATIONS = {
    "Flip": {},
    "QuarterTurn": {"prob": 0.3},
    "Rotate": {"prob": 0.4},
    "Scale": {"prob": 0.4},
    "Elastic": {"prob": 0.3, "grid_spacing": 8, "max_displacement": 3},
}
INTENSITY_AUGMENTATIONS = {
    "GaussianNoise": {"std": [0.1, 0.5]},
    "GaussianBlur": {"sigma": [0, 3]},
    "Brightness": {"shift": [-1, 1]},
    "Contrast": {},
    "Gamma": {},
    "LowResolution": {"zoom": [0.1, 1]},
}
ALL_AUGMENTATIONS = SPATIAL_AUGMENTATIONS | {
    name: arguments | {"prob": 0.5} for name, arguments in INTENSITY_AUGMENTATIONS.items()
}
PATCH_CONFIGS = {
    "3d": {"patch_size": [8, 12, 11]},
    "2d": {"patch_size": [1, 12, 11]},
    "2d_coronal": {"patch_size": [8, 1, 11]},
    "2.5d": {"patch_size": [1, 12, 11], "extend_slice": 3},
}


def write_small_cases(directory):
    """Prepare cases that are smaller and larger than a patch, and return a config's path.

    The files are written with nibabel, because GPU hosts may lack SimpleITK.
    """
    affine = np.diag([0.8, 1.6, 2.1, 1])
    affine[:2, :2] = np.array([[0.8, -0.6], [0.6, 0.8]]) @ affine[:2, :2]
    for seed, shape in enumerate([(6, 10, 16), (12, 14, 9), (14, 18, 17), (1, 13, 12)]):
        (case_directory := directory / "dataset" / f"case{seed}").mkdir(parents=True)
        for group, voxels in zip(("CT", "SEG"), create_phantom(seed, shape), strict=True):
            nibabel.save(nibabel.Nifti1Image(voxels.T, affine), case_directory / f"{group}.nii")
    pipeline.prepare(directory / "dataset")
    overrides = {f"{CT_KEY}.transforms": "Standardize", f"{DATASET_KEY}.batch_size": 5}
    return write_config(directory, overrides)


def build_overrides(augmentations, patch_name="3d", **patch_settings):
    patch_config = {"sampling": "random", **PATCH_CONFIGS[patch_name], **patch_settings}
    return {
        "Trainer.steps_per_epoch": 6,
        f"{DATASET_KEY}.Patch": patch_config,
        f"{DATASET_KEY}.augmentations.all.data_augmentations": augmentations,
    }


def create_data_module(config_path, overrides, device="cpu"):
    ensemble = load_ensemble(config_path, overrides)
    data_module = ensemble.create_data_module(ensemble.members[0])
    data_module.set_device(torch.device(device), emulate_gpu=True)
    return data_module


def create_device_loader(config_path, overrides, budget_bytes=UNLIMITED_BYTES, device="cpu"):
    """Return the training loader and the memory plan, with the trainer's order of calls."""
    data_module = create_data_module(config_path, overrides, device)
    loader, _ = data_module.create_loaders(0, 1)
    data_module.plan_device_cache(budget_bytes)
    data_module.fill_cache()
    return loader, data_module.memory_plan


def assert_batches_close(actual_batches, expected_batches, tolerance=2e-5):
    """Assert that images are equal within `tolerance`, and that label maps are identical."""
    for actual_batch, expected_batch in zip(actual_batches, expected_batches, strict=True):
        assert actual_batch.cuts == expected_batch.cuts
        assert list(actual_batch) == list(expected_batch)
        for group, expected in expected_batch.items():
            actual = actual_batch[group].cpu()
            max_error = tolerance if expected.is_floating_point() else 0
            torch.testing.assert_close(actual, expected, atol=max_error, rtol=max_error)
            assert actual.is_contiguous()
