"""Tests of the copy stream, the device cache and augmentation on a GPU."""

import pytest
import torch
from device_helpers import (
    ALL_AUGMENTATIONS,
    PATCH_CONFIGS,
    SPATIAL_AUGMENTATIONS,
    UNLIMITED_BYTES,
    assert_batches_close,
    build_overrides,
    create_device_loader,
    write_small_cases,
)
from loader_helpers import collect_batches

import pipeline

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    return write_small_cases(tmp_path_factory.mktemp("device"))


@pytest.mark.parametrize("budget_bytes", [0, UNLIMITED_BYTES])
@pytest.mark.parametrize("patch_name", PATCH_CONFIGS)
@pytest.mark.parametrize(
    ("augmentations", "tolerance"), [(SPATIAL_AUGMENTATIONS, 0), (ALL_AUGMENTATIONS, 2e-4)]
)
def test_gpu_batches_match_the_cpu_without_synchronizing(
    config_path, patch_name, augmentations, tolerance, budget_bytes
):
    overrides = build_overrides(augmentations, patch_name)
    loader, plan = create_device_loader(config_path, overrides, budget_bytes, "cuda:0")
    assert len(plan.device_volumes) == (8 if budget_bytes else 0)
    assert plan.requirements.pin_memory
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual_batches = collect_batches(loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda for batch in actual_batches for tensor in batch.values())
    expected_batches = collect_batches(pipeline.loader(config_path, overrides))
    assert_batches_close(actual_batches, expected_batches, tolerance)


def test_later_copies_do_not_overwrite_a_batch_that_is_queued(config_path):
    overrides = build_overrides(SPATIAL_AUGMENTATIONS)
    loader, plan = create_device_loader(config_path, overrides, 0, "cuda:0")
    assert not plan.device_volumes
    matrix, actual_images = torch.zeros(4096, 4096, device="cuda:0"), []
    with loader:
        for batch in loader.iterate_batches(0, 24):
            for _ in range(10):  # These products delay the compute stream, but not the copies.
                matrix = matrix @ matrix
            actual_images.append(batch["CT"].clone())
    expected_batches = collect_batches(pipeline.loader(config_path, overrides), 4)
    for actual, expected_batch in zip(actual_images, expected_batches, strict=True):
        assert torch.equal(actual.cpu(), expected_batch["CT"])
