"""Tests of the GPU data path on the CPU device. The CPU kernel and SciPy are the oracles."""

import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
from device_helpers import (
    ALL_AUGMENTATIONS,
    INTENSITY_AUGMENTATIONS,
    PATCH_CONFIGS,
    SPATIAL_AUGMENTATIONS,
    UNLIMITED_BYTES,
    assert_batches_close,
    build_overrides,
    create_data_module,
    create_device_loader,
    write_small_cases,
)
from helpers import CT_KEY, DATASET_KEY, SEG_KEY, assert_identical, train_and_load_weights
from loader_helpers import (
    IDENTITY_SOURCE,
    IDENTITY_TRANSFORM,
    assert_batches_equal,
    build_dataset_overrides,
    collect_batches,
)

import pipeline
from pipeline import augment
from pipeline.core.geometry import Box
from pipeline.data.data_module import DataModule
from pipeline.data.device_cache import DeviceMemory
from pipeline.data.memory_plan import log_memory_plan
from pipeline.data.transfer import DeviceTransfer
from pipeline.strategies.ensemble import load_ensemble
from pipeline.transforms.views import WarpView

USER_SOURCE = """
from pipeline.augment import Brightness, Rotate

class Negation(Brightness):
    def apply_parameters(self, voxels, parameters, axes):
        voxels *= -parameters["factor"]

class UserRotation(Rotate):
    pass
"""
GIB = 1 << 30


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("device")
    (directory / "custom.py").write_text(IDENTITY_SOURCE + USER_SOURCE)
    return write_small_cases(directory)


def load_both_paths(config_path, overrides, budget_bytes=UNLIMITED_BYTES):
    """Return one epoch of the device path, one epoch of the CPU path, and the device's plan."""
    loader, plan = create_device_loader(config_path, overrides, budget_bytes)
    expected_batches = collect_batches(pipeline.loader(config_path, overrides), 1)
    return collect_batches(loader, 1), expected_batches, plan


def get_device_groups(plan):
    return {volume.group for volume in plan.device_volumes}


def test_every_builtin_augmentation_is_covered():
    assert set(ALL_AUGMENTATIONS) == set(augment.__all__) - {"Spatial", "Intensity"}


@pytest.mark.parametrize("patch_name", PATCH_CONFIGS)
@pytest.mark.parametrize("pad_value", [None, -7.5])
def test_warp_is_identical_to_the_cpu_kernel(config_path, patch_name, pad_value):
    overrides = build_overrides(SPATIAL_AUGMENTATIONS, patch_name, pad_value=pad_value)
    actual_batches, expected_batches, plan = load_both_paths(config_path, overrides)
    assert len(plan.device_volumes) == 8
    assert_batches_equal(actual_batches, expected_batches)
    if pad_value is not None:
        assert any((batch["CT"] == pad_value).any() for batch in actual_batches)


@pytest.mark.parametrize("patch_name", PATCH_CONFIGS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {f"{SEG_KEY}.transforms": {"OneHot": {"num_classes": 3}}},
        {f"{CT_KEY}.transforms": ["Standardize", {"TensorCast": {"dtype": "float16"}}]},
        {f"{CT_KEY}.transforms": []},
    ],
    ids=["float32", "one_hot", "float16", "int16"],
)
def test_warp_of_streamed_volumes_is_identical_to_the_cpu_kernel(
    config_path, monkeypatch, patch_name, settings
):
    monkeypatch.setattr("pipeline.data.warp_sources.MAX_SOURCE_VOXELS", 1)
    overrides = build_overrides(SPATIAL_AUGMENTATIONS, patch_name) | settings
    overrides |= build_dataset_overrides(use_cache=False)
    actual_batches, expected_batches, plan = load_both_paths(config_path, overrides)
    assert len(plan.select_volumes("streamed")) == 8
    assert_batches_equal(actual_batches, expected_batches)


@pytest.mark.parametrize(("factor", "uses_cpu_kernel"), [(1.2, False), (0.2, True)])
def test_cpu_warps_only_source_boxes_that_exceed_the_buffer(
    config_path, monkeypatch, factor, uses_cpu_kernel
):
    overrides = build_overrides({"Scale": {"factor": [factor, factor]}}, patch_size=[4, 5, 6])
    expected_batches = collect_batches(pipeline.loader(config_path, overrides), 1)
    loader, _ = create_device_loader(config_path, overrides, budget_bytes=0)
    read_into, warped_boxes = WarpView.read_into, []

    def record_warp(view, box, out):
        warped_boxes.append(box)
        read_into(view, box, out)

    monkeypatch.setattr(WarpView, "read_into", record_warp)
    assert_batches_equal(collect_batches(loader, 1), expected_batches)
    assert bool(warped_boxes) == uses_cpu_kernel


@pytest.mark.parametrize("factor", [0.5, 1, 2])
def test_positions_between_voxels_and_on_the_margin_match_the_cpu_kernel(config_path, factor):
    augmentations = {"QuarterTurn": {}, "Scale": {"factor": [factor, factor]}}
    assert_batches_equal(*load_both_paths(config_path, build_overrides(augmentations))[:2])


@pytest.mark.parametrize(
    ("name", "arguments"), [*INTENSITY_AUGMENTATIONS.items(), ("Gamma", {"invert": True})]
)
def test_intensity_augmentation_matches_the_cpu(config_path, name, arguments):
    overrides = build_overrides({name: arguments | {"prob": 0.7}})
    assert_batches_close(*load_both_paths(config_path, overrides)[:2])


@pytest.mark.parametrize("patch_name", PATCH_CONFIGS)
def test_all_augmentations_together_match_the_cpu(config_path, patch_name):
    overrides = build_overrides(ALL_AUGMENTATIONS, patch_name)
    assert_batches_close(*load_both_paths(config_path, overrides)[:2], tolerance=2e-4)


def test_gamma_leaves_a_constant_patch_unchanged(config_path):
    overrides = build_overrides({"Brightness": {"factor": [0, 0], "shift": [2, 2]}, "Gamma": {}})
    loader, _ = create_device_loader(config_path, overrides)
    assert (loader.load_batch(0)["CT"] == 2).all()


@pytest.mark.parametrize(
    ("chain_overrides", "tolerance"),
    [
        ({f"{CT_KEY}.transforms": ["Standardize", {"TensorCast": {"dtype": "float16"}}]}, 2e-3),
        ({f"{CT_KEY}.transforms": []}, 2e-3),
        ({f"{SEG_KEY}.transforms": {"OneHot": {"num_classes": 3}}}, 2e-4),
        (
            {
                f"{DATASET_KEY}.groups_src.SEG.groups_dest.CLASSES.transforms": [
                    {"OneHot": {"num_classes": 3}},
                    {"TensorCast": {"role": "image"}},
                ]
            },
            2e-3,
        ),
    ],
    ids=["float16", "int16", "one_hot", "multichannel_image"],
)
def test_dtypes_and_channels_match_the_cpu(config_path, chain_overrides, tolerance):
    overrides = build_overrides(ALL_AUGMENTATIONS, "2.5d") | chain_overrides
    actual_batches, expected_batches, plan = load_both_paths(config_path, overrides)
    assert len(plan.device_volumes) == len(plan.requirements.volumes)
    assert_batches_close(actual_batches, expected_batches, tolerance)


def test_grid_passes_and_validation_match_the_cpu(config_path):
    overrides = build_overrides({"Gamma": {}, "Rotate": {}}, sampling="grid")
    overrides["Trainer.steps_per_epoch"] = None
    overrides |= {f"{DATASET_KEY}.augmentations.other.data_augmentations": {"Contrast": {}}}
    overrides |= build_dataset_overrides(validation=0.25, validation_augmentations=True)
    data_module = create_data_module(config_path, overrides)
    data_module.plan_device_cache(UNLIMITED_BYTES)
    data_module.fill_cache()
    ensemble = load_ensemble(config_path, overrides)
    expected_loaders = ensemble.create_data_module(ensemble.members[0]).create_loaders(0, 1)
    for loaders in zip(data_module.create_loaders(0, 1), expected_loaders, strict=True):
        assert_batches_close(*(collect_batches(loader, 1) for loader in loaders))


def test_batches_do_not_depend_on_the_device_budget(config_path):
    overrides = build_overrides(ALL_AUGMENTATIONS) | {f"{CT_KEY}.transforms": IDENTITY_TRANSFORM}
    loader, full_plan = create_device_loader(config_path, overrides)
    expected_batches = collect_batches(loader, 1)
    assert full_plan.cache_bytes == 0
    working_bytes, volume_counts = full_plan.requirements.device.working_bytes, []
    for cache_bytes in (0, full_plan.device_cache_bytes // 2, full_plan.device_cache_bytes):
        loader, plan = create_device_loader(config_path, overrides, working_bytes + cache_bytes)
        assert plan.device_cache_bytes <= cache_bytes
        assert plan.device_volumes | plan.cached_volumes == set(plan.requirements.volumes)
        assert_batches_equal(collect_batches(loader, 1), expected_batches)
        volume_counts.append(len(plan.device_volumes))
    assert 0 == volume_counts[0] < volume_counts[1] < volume_counts[2] == 8


def test_buffered_volumes_are_augmented_on_the_device(config_path):
    overrides = build_overrides(ALL_AUGMENTATIONS) | build_dataset_overrides(use_cache=False)
    overrides[f"{CT_KEY}.transforms"] = ["Standardize", IDENTITY_TRANSFORM]
    actual_batches, expected_batches, plan = load_both_paths(config_path, overrides)
    assert len(plan.select_volumes("buffered")) == 4
    assert not plan.device_volumes
    assert_batches_close(actual_batches, expected_batches, tolerance=2e-4)


@pytest.mark.parametrize(
    ("augmentation", "settings", "device_groups", "reason"),
    [
        ("custom:Negation", {}, {"SEG"}, "Negation is not a built-in augmentation"),
        ("custom:UserRotation", {}, set(), "UserRotation is not a built-in augmentation"),
        ("RandShiftIntensity", {}, {"SEG"}, "RandShiftIntensity is not a built-in augmentation"),
        ("Contrast", {f"{CT_KEY}.patch_transforms": "Standardize"}, {"SEG"}, "it has patch_tr"),
        (
            "Contrast",
            {f"{CT_KEY}.transforms": {"TensorCast": {"dtype": "float64"}}},
            {"SEG"},
            "its dtype is float64",
        ),
        ("Contrast", build_dataset_overrides(device_augmentation=False), set(), "device_augm"),
    ],
)
def test_unsupported_groups_are_unchanged_and_reported(
    config_path, caplog, monkeypatch, augmentation, settings, device_groups, reason
):
    arguments = {"offsets": 1, "prob": 1} if augmentation.startswith("Rand") else {}
    overrides = build_overrides(ALL_AUGMENTATIONS | {augmentation: arguments}) | settings
    actual_batches, expected_batches, plan = load_both_paths(config_path, overrides)
    assert_batches_equal(actual_batches, expected_batches)
    assert get_device_groups(plan) == device_groups
    logger = logging.getLogger("pipeline.data.memory_plan")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, logger.name):
        log_memory_plan(plan, load_ensemble(config_path, overrides).config.Trainer.Dataset)
    assert f"Augmentation runs on the CPU for CT, because {reason}" in caplog.text
    assert ("Memory on cpu: a cache of" in caplog.text) == bool(device_groups)


@pytest.mark.parametrize("budget_bytes", [0, UNLIMITED_BYTES])
def test_device_operations_read_no_value_on_the_host(config_path, monkeypatch, budget_bytes):
    """A meta tensor has no values, so any read or data-dependent shape raises."""

    class MetaTransfer(DeviceTransfer):
        def copy_arrays(self, arrays):
            return [tensor.to("meta") for tensor in super().copy_arrays(arrays)]

    overrides = build_overrides(ALL_AUGMENTATIONS)
    monkeypatch.setattr(
        "pipeline.data.data_module.DeviceTransfer",
        lambda *_: MetaTransfer(torch.device("cpu"), pin_memory=False),
    )
    loader, plan = create_device_loader(config_path, overrides, budget_bytes, "meta")
    assert len(plan.device_volumes) == (8 if budget_bytes else 0)
    for step in range(2):
        batch = loader.load_batch(step)
        assert all(
            tensor.is_meta and tensor.shape == (5, 1, 8, 12, 11) for tensor in batch.values()
        )


def test_zero_batch_has_the_layout_of_a_real_batch(config_path):
    loader, _ = create_device_loader(config_path, build_overrides(ALL_AUGMENTATIONS, "2.5d"))
    zero_batch = loader.create_zero_batch()
    for group, tensor in loader.load_batch(0).items():
        torch.testing.assert_close(zero_batch[group], torch.zeros_like(tensor))


def test_device_volumes_can_be_read_on_the_host(config_path):
    data_module = create_data_module(config_path, build_overrides({"Flip": {}}))
    data_module.plan_device_cache(UNLIMITED_BYTES)
    data_module.fill_cache()
    extractor, box = data_module.extractors["case2"], Box((-1, 2, 3), (5, 6, 20))
    for group, volume in extractor.volumes.items():
        expected = extractor.case.get_output(group).read_padded(box)
        np.testing.assert_array_equal(volume.read_padded(box), expected)


def test_device_cache_prefers_training_cases(config_path):
    overrides = build_overrides({"Flip": {}}) | build_dataset_overrides(validation=["case3"])
    plan = create_data_module(config_path, overrides).memory_plan
    training_volumes = {volume for volume in plan.requirements.volumes if volume.is_training}
    budget_bytes = plan.requirements.device.working_bytes
    budget_bytes += 5 * (6 * 10 * 16 + 12 * 14 * 9 + 14 * 18 * 17)  # float32 and uint8
    assert plan.add_device_cache(budget_bytes).device_volumes == training_volumes
    assert not plan.add_device_cache(budget_bytes - 1).device_volumes >= training_volumes


@pytest.mark.parametrize(
    "settings",
    [
        {"device_cache": False},
        {"use_cache": False},
        {"batch_size": 1, "Patch.patch_size": [0, 12, 11]},
    ],
)
def test_device_cache_is_disabled(config_path, settings):
    overrides = build_overrides({"Rotate": {}}) | build_dataset_overrides(**settings)
    actual_batches, expected_batches, plan = load_both_paths(config_path, overrides)
    assert not plan.device_volumes
    assert_batches_equal(actual_batches, expected_batches)


@pytest.mark.parametrize(
    ("free_gib", "peak_gib", "expected_gib"), [(79, 8, 31), (23, 8, 3), (15, 8, 0), (0, 0, 0)]
)
def test_device_budget_leaves_a_margin(free_gib, peak_gib, expected_gib):
    assert DeviceMemory(free_gib * GIB, peak_gib * GIB).cache_budget_bytes == expected_gib * GIB


def test_training_on_the_cpu_keeps_the_cpu_kernel(config_path):
    overrides = build_overrides(ALL_AUGMENTATIONS)
    ensemble = load_ensemble(config_path, overrides)
    data_module = ensemble.create_data_module(ensemble.members[0])
    data_module.set_device(torch.device("cpu"))
    data_module.plan_device_cache(UNLIMITED_BYTES)
    assert data_module.memory_plan.requirements.device is None
    loaders = (data_module.create_loaders(0, 1)[0], pipeline.loader(config_path, overrides))
    assert_batches_equal(*(collect_batches(loader, 1) for loader in loaders))


def test_inspect_does_not_import_torch(config_path):
    script = "import sys, pipeline; pipeline.inspect(config=sys.argv[1])"
    script += "; print('torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, config_path], text=True)
    assert output.endswith("False\n")


def test_training_from_the_device_cache_gives_the_same_weights(tmp_path, store, monkeypatch):
    overrides = build_overrides(SPATIAL_AUGMENTATIONS) | build_dataset_overrides(validation=0.25)
    expected_weights = train_and_load_weights(tmp_path, overrides)
    set_device, device_volume_counts = DataModule.set_device, []

    def emulate_gpu(data_module, device):
        set_device(data_module, device, emulate_gpu=True)
        data_module.plan_device_cache(UNLIMITED_BYTES)
        device_volume_counts.append(len(data_module.memory_plan.device_volumes))

    monkeypatch.setattr(DataModule, "set_device", emulate_gpu)
    actual_weights = train_and_load_weights(tmp_path, overrides | {"Trainer.train_name": "DEVICE"})
    assert device_volume_counts == [8]
    assert_identical(actual_weights, expected_weights)
