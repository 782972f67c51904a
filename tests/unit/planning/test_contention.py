"""The detection of a busy CPU or GPU, with simulated scheduler statistics and nvidia-smi."""

from types import SimpleNamespace

import pytest
import torch

from pipeline.planning import contention
from pipeline.planning.contention import CpuContentionMonitor, describe_gpu_contention


@pytest.mark.parametrize(
    ("wait_increments", "expected_text"),
    [({1: 100, 2: 100}, None), ({1: 0, 2: 400}, "40%"), ({3: 500}, "50%")],
)
def test_longest_wait_of_a_thread_is_reported(
    monkeypatch, tmp_path, wait_increments, expected_text
):
    def write_waits(waits):
        for thread_id, wait_ns in waits.items():
            (tmp_path / str(thread_id)).mkdir(exist_ok=True)
            (tmp_path / f"{thread_id}/schedstat").write_text(f"7 {wait_ns} 9\n")

    monkeypatch.setattr(contention, "perf_counter_ns", iter([5000, 6000]).__next__)
    write_waits(start_waits := {1: 900, 2: 0})
    monitor = CpuContentionMonitor(tmp_path)
    write_waits({key: start_waits.get(key, 0) + value for key, value in wait_increments.items()})
    description = monitor.describe_contention()
    assert expected_text in description if expected_text else description is None


def test_system_without_scheduler_statistics_has_no_contention(tmp_path):
    assert CpuContentionMonitor(tmp_path / "missing").describe_contention() is None


@pytest.mark.parametrize(
    ("output", "is_busy"), [("97", True), ("3", False), ("[N/A]", False), (None, False)]
)
def test_gpu_utilization_is_queried_by_uuid(monkeypatch, tmp_path, output, is_busy):
    if output:
        script = tmp_path / "nvidia-smi"
        script.write_text(f'#!/bin/sh\n[ "$3" = --id=GPU-abc ] && echo "{output}"\n')
        script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="abc"))
    assert bool(describe_gpu_contention(torch.device("cuda", 1))) == is_busy
