"""The Muon optimizer, compared with an SVD and with torch's Muon and Adam."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    CONV_KEY,
    assert_identical,
    build_model_overrides,
    load_member_weights,
    train_and_load_weights,
    write_config,
)

import pipeline
from pipeline import PipelineError
from pipeline.training.muon import Muon, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(16, 432), (64, 8), (32, 32)])
def test_orthogonalization_preserves_singular_vectors_and_equalizes_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    unit_matrix = (matrix / matrix.norm()).numpy()
    left_vectors, singular_values, right_vectors = np.linalg.svd(unit_matrix, full_matrices=False)
    for _ in range(5):
        singular_values = np.polyval([2.0315, 0, -4.7750, 0, 3.4445, 0], singular_values)
    expected_matrix = left_vectors * singular_values @ right_vectors
    np.testing.assert_allclose(orthogonalize_matrix(matrix).numpy(), expected_matrix, atol=2e-3)
    assert 0.5 < np.median(singular_values) < 1.5
    assert not orthogonalize_matrix(torch.zeros(shape)).any()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
def test_muon_equals_torch_muon_on_kernels_and_adam_on_other_parameters(memory_format):
    torch.manual_seed(0)
    kernel, single_channel_kernel, bias, unused_matrix = (
        torch.randn(shape) for shape in [(8, 8, 3, 3, 3), (8, 1, 3, 3, 3), (8,), (8, 8)]
    )
    other_parameters = [single_channel_kernel, bias, unused_matrix]
    parameters = [kernel.clone(memory_format=memory_format), *copy.deepcopy(other_parameters)]
    initial_matrix = kernel.flatten(1)
    reference_parameters = [initial_matrix.clone(), single_channel_kernel, bias]
    optimizer_options = {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.3}
    optimizers = [
        Muon(parameters, **optimizer_options),
        torch.optim.Muon(
            reference_parameters[:1], adjust_lr_fn="match_rms_adamw", **optimizer_options
        ),
        torch.optim.Adam(reference_parameters[1:], 0.1, (0.8, 0.95)),
    ]
    for _ in range(4):
        for parameter, reference_parameter in zip(parameters, reference_parameters, strict=False):
            reference_parameter.grad = torch.randn_like(reference_parameter)
            parameter.grad = torch.empty_like(parameter).copy_(
                reference_parameter.grad.view(parameter.shape)
            )
        for optimizer in optimizers:
            optimizer.step()
    # The relative tolerance is 2% because torch's Muon computes in bfloat16.
    kernel_difference = parameters[0].flatten(1) - reference_parameters[0]
    assert kernel_difference.norm() < 0.02 * (reference_parameters[0] - initial_matrix).norm()
    torch.testing.assert_close(parameters[1:], other_parameters)


def test_resume_with_muon_is_bit_identical(tmp_path, store):
    overrides = build_model_overrides(
        "monai.networks.nets:UNet",
        **dict.fromkeys(("spatial_dims", "in_channels", "out_channels"), "auto"),
        channels=[8, 8],
        strides=[2],
        optimizer={"name": "Muon"},
        schedulers={"ConstantLR": {"factor": 1}},
    )
    expected_weights = train_and_load_weights(tmp_path, overrides | {"Trainer.epochs": 2})
    train_and_load_weights(tmp_path, overrides)
    model_path = pipeline.resume(tmp_path / "Config.yml", {"Trainer.epochs": 2}, cpu=1)
    assert_identical(load_member_weights(model_path), expected_weights)


def test_invalid_momentum_is_rejected(tmp_path, store):
    config_path = write_config(tmp_path, {f"{CONV_KEY}.optimizer": {"name": "Muon", "momentum": 1}})
    with pytest.raises(PipelineError, match=r"momentum.*less than 1"):
        pipeline.train(config_path)
