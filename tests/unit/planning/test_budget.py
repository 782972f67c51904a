"""The capabilities of devices."""

from types import SimpleNamespace

import psutil
import torch

from pipeline.planning import budget
from pipeline.planning.budget import Hardware


def test_device_properties_determine_memory_and_precision(monkeypatch):
    def describe_cpu(dtype):
        monkeypatch.setattr(budget, "select_autocast_dtype", lambda device: dtype)
        return Hardware.from_device(torch.device("cpu"), 1e9)

    def describe_gpu(major_version):
        properties = SimpleNamespace(total_memory=16 << 30, major=major_version)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        return Hardware.from_device(torch.device("cuda", 0), 1e9)

    devices = [*map(describe_cpu, (torch.float32, torch.bfloat16)), *map(describe_gpu, (6, 8))]
    assert [hardware.use_autocast for hardware in devices] == [False, True, False, True]
    assert {hardware.flops_per_second for hardware in devices} == {1e9}
    assert 0 < devices[0].memory_bytes < psutil.virtual_memory().total / 2
    assert 8 << 30 < devices[-1].memory_bytes < 16 << 30
