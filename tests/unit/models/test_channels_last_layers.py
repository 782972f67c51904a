"""The channels-last layers, compared with torch's layers in float64."""

import copy

import pytest
import torch
from torch import nn

from pipeline.models.layers import apply_memory_format


def compute_derivatives(layer, inputs, order):
    """Return the output, and the gradients of a loss that contains derivatives below `order`."""
    sources = [tensor for tensor in (inputs, *layer.parameters()) if tensor.requires_grad]
    output = layer(inputs).mul_(2)  # An activation may modify the output in place.
    coefficients = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    loss = (output * coefficients).square().sum()
    if order == 2:
        loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
    return [output, *torch.autograd.grad(loss, sources)]


def assert_matches_torch(layer, inputs, tolerance, order=1):
    reference_layer = copy.deepcopy(layer).double()
    reference_inputs = inputs.detach().double().requires_grad_(inputs.requires_grad)
    expected_tensors = compute_derivatives(reference_layer, reference_inputs, order)
    layer = apply_memory_format(layer, is_channels_last=True)
    with torch.autocast("cpu", enabled=inputs.dtype == torch.bfloat16):
        actual_tensors = compute_derivatives(layer, inputs, order)
    assert actual_tensors[0].dtype == inputs.dtype
    assert actual_tensors[0].movedim(1, -1).is_contiguous()
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() < tolerance * expected.norm()


def create_inputs(batch_size, channel_count, shape, dtype=torch.float32):
    torch.manual_seed(0)
    voxels = torch.randn(batch_size, *shape, channel_count) + 3
    return voxels.to(dtype).movedim(-1, 1).requires_grad_()


def create_instance_norm(spatial_dims, affine):
    layer = (nn.InstanceNorm2d if spatial_dims == 2 else nn.InstanceNorm3d)(5, affine=affine)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


@pytest.mark.parametrize("shape", [(9, 7), (4, 9, 7)])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tolerance", "order"),
    [(torch.float32, 1e-5, 1), (torch.float32, 1e-4, 2), (torch.bfloat16, 1e-2, 1)],
)
def test_instance_norm_equals_torch(shape, affine, dtype, tolerance, order):
    inputs = create_inputs(2, 5, shape, dtype)
    assert_matches_torch(create_instance_norm(len(shape), affine), inputs, tolerance, order)


@pytest.mark.parametrize("shape", [(9, 7), (4, 9, 7)])
def test_compiled_instance_norm_equals_torch(shape):
    inputs, layer = create_inputs(2, 5, shape), create_instance_norm(len(shape), affine=True)
    replacement = apply_memory_format(layer, is_channels_last=True)
    output = torch.compile(replacement, backend="eager", fullgraph=True)(inputs)
    assert output.movedim(1, -1).is_contiguous()
    torch.testing.assert_close(output, layer(inputs))


@pytest.mark.parametrize(
    ("batch_size", "shape", "kernel_size", "order"),
    [
        (1, (8, 16, 17), 3, 1),
        (2, (9, 16, 17), 3, 1),  # The last tile is incomplete.
        (1, (19, 16, 17), 3, 1),
        (3, (16, 48, 40), 3, 1),  # The tiles are processed in several chunks.
        (1, (8, 16, 17), 3, 2),
        (2, (3, 4, 5), 1, 1),
    ],
)
def test_convolution_equals_torch(batch_size, shape, kernel_size, order):
    inputs = create_inputs(batch_size, 16, shape)
    layer = nn.Conv3d(16, 24, kernel_size, padding=kernel_size // 2)
    assert_matches_torch(layer, inputs, 5e-5, order)


@pytest.mark.parametrize("constant_operand", ["input", "weight"])
def test_convolution_with_a_constant_operand_equals_torch(constant_operand):
    inputs, layer = create_inputs(2, 16, (8, 16, 17)), nn.Conv3d(16, 16, 3, padding=1, bias=False)
    (inputs if constant_operand == "input" else layer.weight).requires_grad_(False)
    assert_matches_torch(layer, inputs, 5e-5)
