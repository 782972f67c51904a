"""Muon and the EMA with batches of tensors, a tensor learning rate and the `found_inf` flag."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from pipeline.training.muon import Muon
from pipeline.training.weights import ExponentialMovingAverage

SHAPES = [(8, 8, 3, 3), (8, 8, 3, 3), (16, 8, 1, 1), (16, 8, 1, 1), (8, 1, 3, 3), (8,)]


def create_parameters(memory_format=torch.channels_last):
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in SHAPES]
    return [tensor.to(memory_format=memory_format) for tensor in tensors[:-1]] + tensors[-1:]


def set_gradients(parameters, seed, scale=1.0):
    torch.manual_seed(seed)
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter).copy_(scale * torch.randn(parameter.shape))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batched_muon_with_tensor_inputs_equals_one_optimizer_per_layer(memory_format):
    parameters, expected_parameters = create_parameters(memory_format), create_parameters()
    optimizer = Muon(parameters)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
    optimizer.found_inf, optimizer.grad_scale = torch.tensor(0.0), torch.tensor(4.0)
    layer_optimizers = [Muon([parameter], lr=0.1) for parameter in expected_parameters]
    for seed in range(3):
        set_gradients(parameters, seed, scale=4)
        set_gradients(expected_parameters, seed)
        for current_optimizer in (optimizer, *layer_optimizers):
            current_optimizer.step()
    torch.testing.assert_close(parameters, expected_parameters)
    expected_states = [layer.state_dict()["state"][0] for layer in layer_optimizers]
    torch.testing.assert_close([optimizer.state[tensor] for tensor in parameters], expected_states)


@pytest.mark.parametrize("found_inf", [1.0, 2.0])
def test_skipped_muon_step_changes_no_parameter_and_no_state(found_inf):
    optimizer = Muon(parameters := create_parameters())
    set_gradients(parameters, 0)
    optimizer.step()
    expected_state = copy.deepcopy([parameters, optimizer.state_dict()["state"]])
    set_gradients(parameters, 1, scale=torch.nan)
    optimizer.found_inf = torch.tensor(found_inf)
    optimizer.step()
    actual_state = [parameters, optimizer.state_dict()["state"]]
    torch.testing.assert_close(actual_state, expected_state, rtol=0, atol=0)


@pytest.mark.parametrize("decay", [0.5, 0.9999])
def test_ema_is_the_weighted_mean_of_the_states_that_were_not_skipped(decay):
    layer = nn.BatchNorm1d(3)
    module, states = nn.Sequential(layer, layer), []
    ema = ExponentialMovingAverage(module, decay)
    for step, should_skip in enumerate([True, False, False, True, False, True]):
        nn.init.normal_(layer.weight)
        layer.running_mean.fill_(torch.nan if should_skip else step)
        layer.num_batches_tracked.fill_(step)
        ema.update_average(torch.tensor(float(should_skip)))
        if not should_skip:
            states.append(copy.deepcopy(module.state_dict()))
    coefficients = torch.tensor([decay**2, decay, 1])
    for name in ("0.weight", "1.weight", "0.running_mean"):
        values = torch.stack([state[name] for state in states])
        torch.testing.assert_close(ema.weights[name], coefficients @ values / coefficients.sum())
    assert ema.weights["0.num_batches_tracked"] == 4
    assert ema.state_dict()["updates"] == 3


def test_ema_tracks_a_reassigned_buffer():
    module = nn.Sequential(nn.BatchNorm1d(1))
    ema = ExponentialMovingAverage(module, 0.5)
    for value, found_inf in [(3.0, 0.0), (torch.nan, 1.0), (6.0, 0.0)]:
        module[0].running_mean = torch.tensor([value])
        ema.update_average(torch.tensor(found_inf))
    assert ema.weights["0.running_mean"].item() == pytest.approx((0.5 * 3 + 6) / 1.5)


def test_updates_read_no_value_on_the_host():
    module = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
    optimizer, ema = Muon(module.parameters()), ExponentialMovingAverage(module, 0.9)
    set_gradients(module.parameters(), 0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        optimizer.param_groups[0]["lr"], optimizer.found_inf = torch.ones(()), torch.zeros(())
        optimizer.step()
        ema.update_average(optimizer.found_inf)
