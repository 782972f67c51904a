"""Tests of sliding-window aggregation: its values, its memory bounds and its resampling."""

import numpy as np
import pytest
import torch
from helpers import (
    CT_KEY,
    SEG_KEY,
    SMALL_NETWORK_ARGUMENTS,
    build_model_overrides,
    create_phantom,
    load_member_weights,
    read_sitk_voxels,
    write_config,
    write_sitk_image,
)
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

import pipeline
from pipeline.inference import ensembling
from pipeline.inference.members import MemberNetworks
from pipeline.inference.sliding_window import SlidingWindowAggregator
from pipeline.inference.tensor_cache import SpillingTensorCache

UNET_ARGUMENTS = SMALL_NETWORK_ARGUMENTS | {"out_channels": 5, "channels": [4, 8], "strides": [2]}
UNET_OVERRIDES = build_model_overrides("UNet", **UNET_ARGUMENTS)


@pytest.fixture
def model_path(tmp_path, store):
    return pipeline.train(write_config(tmp_path, UNET_OVERRIDES))


@pytest.fixture
def cache_usage(monkeypatch):
    """Records `resident_bytes` and `file_bytes` of the aggregation cache after each insertion."""
    usage_samples, original_put = [], SpillingTensorCache.put

    def record_usage(cache, key, tensor, next_use):
        original_put(cache, key, tensor, next_use)
        usage_samples.append((cache.resident_bytes, cache.file_bytes))

    monkeypatch.setattr(SpillingTensorCache, "put", record_usage)
    return usage_samples


@pytest.mark.parametrize("mirror", ["", "zx"])
def test_probabilities_equal_monai_sliding_window_inference(tmp_path, model_path, mirror):
    image = create_phantom(9, (13, 45, 37))[0]
    path = write_sitk_image(tmp_path / "new.mha", image)
    pipeline.predict(path, model_path, "out", probabilities=True, mirror=mirror, cpu=True)
    network = UNet(**UNET_ARGUMENTS).eval().requires_grad_(False)
    network.load_state_dict(load_member_weights(model_path))
    flip_axis_sets = [(), (2,), (4,), (2, 4)] if mirror else [()]

    def average_flipped_logits(batch):
        return sum(
            network(batch.flip(flip_axes)).flip(flip_axes) for flip_axes in flip_axis_sets
        ) / len(flip_axis_sets)

    batch = torch.tensor((image - image.mean()) / image.std()).float()[None, None]
    (logits,) = sliding_window_inference(
        batch, 16, 1, average_flipped_logits, 0.5, "gaussian", cval=float(batch.min())
    )
    probabilities = read_sitk_voxels("out/new/SEG_probabilities.mha")
    np.testing.assert_allclose(probabilities, logits.softmax(0).movedim(0, -1), atol=2e-5)
    assert (read_sitk_voxels("out/new/SEG.mha") != logits.argmax(0).numpy()).sum() <= 2


@pytest.mark.parametrize("spacing", [None, [1.4, 0.8, 1.9]])
def test_output_is_identical_for_every_budget_and_each_window_runs_once(
    tmp_path, store, monkeypatch, cache_usage, spacing
):
    resample_config = [{"Resample": {"spacing": spacing}}] if spacing else []
    overrides = {
        f"{CT_KEY}.transforms": [
            {"Canonical": {"orientation": "SAL"}},
            *resample_config,
            "Standardize",
        ],
        f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
        "strategy": {"strategy_type": "deep_ensemble", "n_models": 2},
    }
    model_path = pipeline.train(write_config(tmp_path, UNET_OVERRIDES | overrides))
    path = write_sitk_image(tmp_path / "new.mha", create_phantom(9, (50, 41, 37))[0])
    windows, original_add_window = [], SlidingWindowAggregator.add_window

    def record_window(aggregator, window, output):
        windows.append((aggregator, window))
        original_add_window(aggregator, window, output)

    monkeypatch.setattr(SlidingWindowAggregator, "add_window", record_window)
    monkeypatch.setattr(ensembling, "BLOCK_BYTES", 200_000)
    probability_maps = []
    for memory_budget, expects_spilling in (("64GiB", False), ("1MiB", True)):
        windows.clear()
        options = {"probabilities": True, "memory_budget": memory_budget, "cpu": True}
        pipeline.predict(path, model_path, memory_budget, **options)
        probability_maps.append(read_sitk_voxels(f"{memory_budget}/new/SEG_probabilities.mha"))
        assert len(windows) == len(set(windows)) > 60
        assert any(file_bytes for _, file_bytes in cache_usage) == expects_spilling
    np.testing.assert_array_equal(*probability_maps)


def test_peak_cache_size_is_independent_of_volume_depth(
    tmp_path, model_path, monkeypatch, cache_usage
):
    monkeypatch.setattr(ensembling, "BLOCK_BYTES", 100_000)
    # A batch of these small windows would extend beyond the smaller volume.
    monkeypatch.setattr(MemberNetworks, "get_batch_size", lambda *_: 1)
    peak_bytes = []
    for depth in (40, 400):
        cache_usage.clear()
        path = write_sitk_image(tmp_path / f"z{depth}.mha", create_phantom(0, (depth, 32, 32))[0])
        pipeline.predict(path, model_path, "out")
        peak_bytes.append(max(map(sum, cache_usage)))
    assert peak_bytes[0] == peak_bytes[1] < 5 * 4 * 32**3


def test_resampled_labels_equal_argmax_of_probabilities_for_many_classes(tmp_path, store):
    resample_config = {"Resample": {"spacing": [1.4, 0.8, 1.9]}}
    overrides = build_model_overrides("UNet", **UNET_ARGUMENTS | {"out_channels": 15}) | {
        f"{CT_KEY}.transforms": resample_config,
        f"{SEG_KEY}.transforms": resample_config,
    }
    model_path = pipeline.train(write_config(tmp_path, overrides))
    labels = read_sitk_voxels(pipeline.predict("dataset/case0", model_path, "labels")["case0"])
    pipeline.predict("dataset/case0", model_path, "out", probabilities=True)
    assert len(np.unique(labels)) > 5
    assert (labels != read_sitk_voxels("out/case0/SEG_probabilities.mha").argmax(-1)).sum() <= 2
