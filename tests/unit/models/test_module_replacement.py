"""Tests that replacing layers preserves the outputs, state dict, sharing and hooks of a network."""

import gc

import torch
from helpers import SMALL_NETWORK_ARGUMENTS
from monai.networks.nets import UNet
from torch import nn

from pipeline.models.layers import apply_memory_format, convert_module, replace_modules
from pipeline.models.network import Network


class DoublingLinear(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def convert_linear_layer(module):
    return convert_module(module, DoublingLinear) if type(module) is nn.Linear else module


def test_channels_last_batch_of_one_has_the_same_output_and_gradients():
    torch.manual_seed(0)
    module = UNet(**SMALL_NETWORK_ARGUMENTS | {"out_channels": 5}, channels=[4, 8], strides=[2])
    batch, parameters = torch.randn(1, 1, 16, 16, 16), list(module.parameters())

    def append_gradients(output):
        return [output, *torch.autograd.grad(output.square().mean(), parameters)]

    expected_tensors = append_gradients(module(batch))
    network = Network(module, batch.device, autocast=False)
    network.select_memory_format([batch])
    torch.testing.assert_close(append_gradients(network([batch])[0]), expected_tensors)


def test_replacement_preserves_state_dict_keys_and_shared_modules():
    layer = nn.Linear(2, 2)
    root_module = nn.Sequential(layer, nn.Sequential(layer, nn.ReLU()), layer)
    expected_keys = list(root_module.state_dict())
    assert replace_modules(root_module, convert_linear_layer) is root_module
    assert list(root_module.state_dict()) == expected_keys
    assert type(root_module[0]) is DoublingLinear
    assert root_module[0] is root_module[1][0] is root_module[2]
    assert root_module[0].weight is layer.weight
    assert type(layer) is nn.Linear


def test_replacement_preserves_hooks_and_their_handles():
    root_module, hook_calls = nn.Sequential(nn.Linear(2, 2)), []
    hook_handle = root_module[0].register_forward_hook(lambda *_: hook_calls.append("forward"))
    root_module[0].register_load_state_dict_pre_hook(lambda *_: hook_calls.append("load"))
    replace_modules(root_module, convert_linear_layer)
    gc.collect()
    root_module.load_state_dict(root_module.state_dict())
    root_module(torch.zeros(2))
    hook_handle.remove()
    root_module(torch.zeros(2))
    assert hook_calls == ["load", "forward"]


def test_root_module_is_replaced_by_the_return_value():
    layer = nn.InstanceNorm3d(2, affine=True)
    replacement = apply_memory_format(layer, is_channels_last=True)
    batch = torch.randn(1, 2, 3, 4, 5).to(memory_format=torch.channels_last_3d)
    assert replacement is not layer
    assert replacement(batch).is_contiguous(memory_format=torch.channels_last_3d)
    torch.testing.assert_close(replacement(batch), layer(batch))
