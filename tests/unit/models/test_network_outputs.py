"""The wrapped and converted networks compute the same outputs as the original modules."""

import pytest
import torch
from monai.networks.nets import BasicUNetPlusPlus
from torch import nn

from pipeline.models.layers import apply_memory_format
from pipeline.models.network import Network


def test_unet_plus_plus_predicts_with_last_head():
    module = BasicUNetPlusPlus(2, 1, 2, [2] * 6, deep_supervision=True).eval()
    inputs = torch.randn(1, 1, 32, 32)
    network = Network(module, inputs.device, autocast=False)
    torch.testing.assert_close(network([inputs])[0], module(inputs)[-1])


def test_channels_last_network_compiles_for_float32_batch_of_one():
    torch.manual_seed(0)  # For an output near 0, rounding would change the gradient of ReLU.
    network = nn.Sequential(nn.Conv3d(2, 4, 3), nn.InstanceNorm3d(4, affine=True))
    network = apply_memory_format(network, is_channels_last=True)
    inputs = torch.randn(1, 2, 6, 7, 8)
    outputs = [torch.compile(network, backend="aot_eager", fullgraph=True)(inputs), network(inputs)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(output.relu().sum(), network[0].weight) for output in outputs]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("affine", [False, True])
def test_channels_last_instance_norm_equals_torch_instance_norm(affine):
    torch.manual_seed(0)
    layer, reference_layer = (nn.InstanceNorm3d(5, affine=affine) for _ in range(2))
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    reference_layer.double().load_state_dict(layer.state_dict())
    layer = apply_memory_format(layer, is_channels_last=True)
    inputs = (torch.randn(2, 5, 30, 31, 32) + 3).to(memory_format=torch.channels_last_3d)
    inputs.requires_grad_()
    actual_output, expected_output = (
        layer(inputs).relu_(),
        reference_layer(inputs.double()).relu_().float(),
    )
    assert actual_output.is_contiguous(memory_format=torch.channels_last_3d)
    torch.testing.assert_close(actual_output, expected_output)
    gradients = [
        torch.autograd.grad(output.square().sum(), inputs)
        for output in (actual_output, expected_output)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
