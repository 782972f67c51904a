"""`ResidualUNet`, compared with the same computation in `torch.nn.functional`."""

import pytest
import torch
from torch.nn import functional

from pipeline.models.layers import apply_memory_format
from pipeline.models.unet import ResidualUNet

ARGUMENTS = {
    "spatial_dims": 3,
    "in_channels": 2,
    "out_channels": 3,
    "filters": [4, 8, 12],
    "kernel_size": [[1, 3, 3], 3, 3],
    "strides": [1, [1, 2, 2], 2],
}


def compute_expected_outputs(state, input, block_counts, block_depth, concatenate_skips):
    """Return the outputs of levels 0 and 1, with the statistics of the batch."""

    def apply_layer(path, features, stride=1):
        weight, norm_path = state[f"{path}.conv.weight"], f"{path}.adn.N"
        padding = [size // 2 for size in weight.shape[2:]]
        features = functional.conv3d(features, weight, None, stride, padding)
        affine = state[f"{norm_path}.weight"], state[f"{norm_path}.bias"]
        return functional.leaky_relu(functional.batch_norm(features, None, None, *affine, True))

    features, skips, outputs = input, [], {}
    for level, stride in enumerate(ARGUMENTS["strides"]):
        features = apply_layer(f"encoder.{level}.0", features, stride)
        for block in range(1, 1 + block_counts[level]):
            residual = features
            for layer in range(block_depth):
                residual = apply_layer(f"encoder.{level}.{block}.{layer}", residual)
            features = features + residual
        skips.append(features)
    for level in (1, 0):
        weight, stride = state[f"upsamplers.{level}.weight"], ARGUMENTS["strides"][level + 1]
        parts = [functional.conv_transpose3d(features, weight, None, stride), skips[level]]
        features = torch.cat(parts, 1) if concatenate_skips else sum(parts)
        features = apply_layer(f"decoder.{level}", features)
        head = state[f"heads.{level}.weight"], state[f"heads.{level}.bias"]
        outputs[level] = functional.conv3d(features, *head)
    return [outputs[0], outputs[1]]


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(
    ("block_counts", "block_depth", "concatenate_skips"),
    [([0, 1, 2], 1, False), ([1, 3, 2], 2, True)],
)
def test_outputs_and_gradients(block_counts, block_depth, concatenate_skips, is_channels_last):
    torch.manual_seed(0)
    options = {
        "block_counts": block_counts,
        "block_depth": block_depth,
        "concatenate_skips": concatenate_skips,
    }
    network = ResidualUNet(**ARGUMENTS, **options, deep_supr_num=1)
    input = torch.randn(2, 2, 4, 8, 12, requires_grad=True)
    expected = compute_expected_outputs(network.state_dict(), input, **options)
    outputs = apply_memory_format(network, is_channels_last)(input)
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(heads[0].square().mean(), input) for heads in (outputs, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_evaluation_returns_only_the_main_output_and_can_be_traced():
    network, input = ResidualUNet(**ARGUMENTS, deep_supr_num=1).eval(), torch.randn(1, 2, 4, 8, 12)
    assert network(input).shape == (1, 3, 4, 8, 12)
    torch.testing.assert_close(torch.fx.symbolic_trace(network)(input), network(input))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strides": [2, 2]}, "one entry for each"),
        ({"block_counts": [1]}, "one entry for each"),
        ({"block_depth": 0}, "block_depth=0 at least 1"),
        ({"deep_supr_num": 2}, "expected 0 to 1"),
    ],
)
def test_inconsistent_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        ResidualUNet(**ARGUMENTS | arguments)
