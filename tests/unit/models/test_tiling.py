"""Tests of the tiling that a network's `Patch` configures."""

import itertools

import numpy as np
import pytest
import torch
from helpers import (
    CONSTANT_SGD_SETTINGS,
    build_criteria,
    build_model_overrides,
    read_sitk_voxels,
    train_and_load_weights,
    write_config,
)
from monai.inferers import sliding_window_inference
from reference_loops import STEPS_PER_EPOCH, compute_cross_entropy
from torch import nn

import pipeline
from pipeline.config.model_schema import ModelPatchConfig
from pipeline.models.tiling import Tiling

SLICES_PER_PATCH = 16


@pytest.mark.parametrize(
    ("patch_combine", "monai_mode"), [("Mean", "constant"), ("Gaussian", "gaussian")]
)
def test_tiling_equals_monai_sliding_window_inference(patch_combine, monai_mode):
    torch.manual_seed(0)
    network, batch = nn.Conv3d(1, 2, 3, padding=1), torch.randn(2, 1, 12, 16, 8)
    tiling = Tiling(
        ModelPatchConfig(patch_size=[8, 8, 8], overlap=4, patch_combine=patch_combine), ()
    )
    (tiled_output,) = tiling.run_tiles([batch], lambda inputs: {"": [network(*inputs)]}, None)[""]
    torch.testing.assert_close(
        tiled_output, sliding_window_inference(batch, 8, 1, network, 0.5, monai_mode)
    )


def test_cosine_weights_interpolate_between_adjacent_tiles():
    tiling = Tiling(ModelPatchConfig(patch_size=[1, 1, 8], overlap=4, patch_combine="Cosinus"), ())
    batch, tile_indices = torch.zeros(1, 1, 1, 1, 12), itertools.count()
    outputs = tiling.run_tiles([batch], lambda inputs: {"": [inputs[0] + next(tile_indices)]}, None)
    (tiled_output,) = outputs[""]
    cosine_weights = np.sin(np.pi * (np.arange(4) + 0.5) / 8) ** 2
    np.testing.assert_allclose(
        tiled_output.ravel(), [0] * 4 + [*cosine_weights] + [1] * 4, atol=1e-6
    )


@pytest.mark.parametrize("accumulation", [False, True])
def test_2_5d_tiling_of_3d_patches_trains_like_a_3d_convolution(
    tmp_path, store, accumulation, monkeypatch
):
    criteria = {"output": {"SEG": {"CrossEntropyLoss": {"accumulation": accumulation}}}}
    overrides = build_model_overrides(
        "Conv2d",
        in_channels="auto",
        out_channels=3,
        kernel_size=1,
        ModelPatch={"patch_size": [1, 0, 0], "extend_slice": 2, "pad_value": 0},
        outputs_criterions=build_criteria(criteria),
        **CONSTANT_SGD_SETTINGS,
    )
    zero_learning_rate = {"Trainer.Model.Conv2d.optimizer": {"lr": 0}}
    initial_weights = train_and_load_weights(tmp_path, overrides | zero_learning_rate)
    network = nn.Conv3d(1, 3, (3, 1, 1), padding=(1, 0, 0))
    network.load_state_dict(initial_weights | {"weight": initial_weights["weight"][:, None]})
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for batch in pipeline.loader(write_config(tmp_path)):
        optimizer.zero_grad()
        compute_cross_entropy(network(batch["CT"]), batch).backward()
        optimizer.step()
    training_call_flags, original_backward = [], torch.Tensor.backward

    def record_backward(tensor, *arguments, **options):
        training_call_flags.append("inputs" in options)  # Dry runs pass no `inputs`.
        original_backward(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "backward", record_backward)
    trained_weight = train_and_load_weights(tmp_path, overrides)["weight"]
    torch.testing.assert_close(trained_weight, network.weight[:, 0])
    assert sum(training_call_flags) == STEPS_PER_EPOCH * (SLICES_PER_PATCH if accumulation else 1)
    output_paths = pipeline.predict("dataset/case0", "Checkpoints/RUN/models/final.pth", "out")
    assert read_sitk_voxels(output_paths["case0"]).shape == (20, 24, 28)
