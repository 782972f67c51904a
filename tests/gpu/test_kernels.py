"""Instance norm, DiceCE, Muon and the EMA on a GPU, compared with the CPU."""

import copy

import pytest
import torch
from torch import nn

from pipeline.models.layers import apply_memory_format
from pipeline.tasks.losses import DiceCE
from pipeline.training.muon import Muon
from pipeline.training.weights import ExponentialMovingAverage

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_instance_norm_and_loss_equal_the_cpu(dtype):
    torch.manual_seed(0)
    batch = torch.randn(2, 8, 16, 16, 16).to(dtype, memory_format=torch.channels_last_3d)
    target, mask = torch.randint(8, (2, 1, 16, 16, 16)), torch.rand(2, 16, 16, 16) < 0.7
    results = []
    for device in ("cuda", "cpu"):
        layer = apply_memory_format(nn.InstanceNorm3d(8, affine=True).to(device), True)
        inputs = batch.to(device).requires_grad_()
        output = layer(inputs)
        assert output.is_contiguous(memory_format=torch.channels_last_3d)
        loss = DiceCE()(output, target.to(device), mask.to(device))
        results.append([output, loss, *torch.autograd.grad(1024 * loss, inputs)])
    torch.testing.assert_close(*results, check_device=False, atol=1e-2, rtol=1e-2)


def test_updates_equal_the_cpu_without_synchronization():
    torch.manual_seed(0)
    source_module = nn.Sequential(nn.Conv3d(8, 8, 3), nn.BatchNorm3d(8), nn.Conv3d(8, 8, 3))
    results = []
    for device in ("cuda", "cpu"):
        module = apply_memory_format(copy.deepcopy(source_module).to(device), True)
        optimizer, ema = Muon(module.parameters()), ExponentialMovingAverage(module, 0.9)
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device=device)
        for found_inf in (0.0, 1.0, 0.0):
            optimizer.found_inf = torch.tensor(found_inf, device=device)
            for parameter in module.parameters():
                parameter.grad = parameter.detach() * (torch.nan if found_inf else 1)
            torch.cuda.set_sync_debug_mode("error")
            try:
                optimizer.step()
                ema.update_average(optimizer.found_inf)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        results.append([module.state_dict(), ema.weights])
    torch.testing.assert_close(*results, check_device=False, atol=1e-4, rtol=1e-4)
