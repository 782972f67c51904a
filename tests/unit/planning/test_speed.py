"""The measurement of a device's speed with a simulated clock, its cache, and `--speed`."""

import itertools
import os
import re
import time
from pathlib import Path

import pytest
import torch
import yaml

import pipeline
from pipeline import PipelineError
from pipeline.planning import speed, step_timing
from pipeline.planning.architecture import create_reference_network
from pipeline.planning.contention import CpuContentionMonitor
from pipeline.planning.network_specs import UNetSpec
from pipeline.planning.speed import MeasuredSpeed

pytestmark = pytest.mark.usefixtures("fixed_hardware")

CPU = torch.device("cpu")


class SimulatedDevice:
    """Replaces `measure_step_seconds`, and records the networks that are timed."""

    flops_per_second, overhead_seconds, max_step_flops = 50e9, 0.0, float("inf")
    cpu_contention = gpu_contention = None

    def __init__(self):
        self.timed_specs = []

    def __call__(self, spec, *_):
        if spec.step_flops > self.max_step_flops:
            raise torch.OutOfMemoryError
        self.timed_specs.append(spec)
        return max(self.overhead_seconds, spec.step_flops / self.flops_per_second)


@pytest.fixture
def device(monkeypatch, tmp_path):
    monkeypatch.delenv("PIPELINE_SPEED")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(speed, "measure_step_seconds", simulated_device := SimulatedDevice())
    monkeypatch.setattr(
        CpuContentionMonitor, "describe_contention", lambda _: simulated_device.cpu_contention
    )
    monkeypatch.setattr(speed, "describe_gpu_contention", lambda _: simulated_device.gpu_contention)
    return simulated_device


def plan_config_text(store, **options):
    return pipeline.init(store, overwrite=True, **{"time": "1min"} | options).read_text()


@pytest.mark.parametrize("is_synthesis", [False, True])
def test_step_duration_ignores_the_first_step_and_a_disturbance(monkeypatch, is_synthesis):
    durations = itertools.chain([30, 0.2, 0.3, 0.1, 0.4, 0.3, 0.1], itertools.repeat(0.15))
    monkeypatch.setattr(step_timing, "perf_counter", itertools.accumulate(durations).__next__)
    spec = create_reference_network(8, 8)
    spec = UNetSpec(spec.patch_shape, spec.levels, 8, 1, 1) if is_synthesis else spec
    random_state = torch.get_rng_state()
    assert step_timing.measure_step_seconds(spec, 0, CPU, False) == pytest.approx(0.1)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("flops_per_second", [5e9, 74e9, 900e9, 60e12])
def test_overhead_of_small_steps_does_not_reduce_the_speed(device, flops_per_second):
    device.flops_per_second, device.overhead_seconds = flops_per_second, 0.02
    assert MeasuredSpeed(CPU).reference == flops_per_second
    assert device.timed_specs[-1].step_flops / flops_per_second < 2


def test_network_that_exceeds_the_memory_is_not_timed(device):
    device.flops_per_second, device.max_step_flops = 60e12, 1e11
    assert MeasuredSpeed(CPU).reference == 60e12
    device.max_step_flops = 0
    with pytest.raises(MemoryError, match="pass --speed"):
        MeasuredSpeed(CPU, use_cache=False)


def test_speed_is_cached_by_thread_count_and_library_version(device, monkeypatch):
    MeasuredSpeed(CPU)
    device.flops_per_second = 60e9
    assert MeasuredSpeed(CPU).reference == 50e9
    for name, value in [("get_num_threads", lambda: 999), ("__version__", "0.1")]:
        with monkeypatch.context() as patch:
            patch.setattr(torch, name, value)
            assert MeasuredSpeed(CPU).reference == 60e9
    assert MeasuredSpeed(CPU).reference == 50e9


@pytest.mark.parametrize("cache_text", ["", "[1", "0.0", "NaN", '"fast"'])
def test_invalid_cache_file_is_replaced(device, cache_text):
    MeasuredSpeed(CPU)
    (cache_path,) = Path("cache/pipeline/speed").iterdir()
    cache_path.write_text(cache_text)
    assert [MeasuredSpeed(CPU).reference for _ in range(2)] == [50e9] * 2
    assert len(device.timed_specs) == 2


@pytest.mark.parametrize("attribute", ["cpu_contention", "gpu_contention"])
def test_speed_of_a_busy_device_is_reported_and_not_cached(device, store, capsys, attribute):
    setattr(device, attribute, "the evidence")
    assert "--speed 50,50`" in plan_config_text(store)
    assert capsys.readouterr().out.count("the device was busy") == 1
    setattr(device, attribute, None)
    device.flops_per_second = 60e9
    assert "--speed 60,60`" in plan_config_text(store)
    assert "the device was busy" not in capsys.readouterr().out


@pytest.mark.parametrize(("age_days", "expected_speed"), [(6, 50e9), (8, 60e9)])
def test_cached_speed_expires_after_a_week(device, age_days, expected_speed):
    MeasuredSpeed(CPU)
    (cache_path,) = Path("cache/pipeline/speed").iterdir()
    os.utime(cache_path, (time.time() - age_days * 24 * 3600,) * 2)
    device.flops_per_second = 60e9
    assert MeasuredSpeed(CPU).reference == expected_speed


def test_cache_directory_need_not_be_writable(device):
    Path("cache").touch()
    assert MeasuredSpeed(CPU).reference == 50e9


def test_recorded_speed_repeats_the_config_without_a_measurement(device, store):
    device.overhead_seconds = 0.2
    expected_text = plan_config_text(store)
    assert "about 300 steps" in expected_text  # These are the steps of 0.2 s in one minute.
    device.timed_specs.clear()
    device.overhead_seconds = 0.3
    recorded_speed = re.search(r"--speed ([\d.]+,[\d.]+)`", expected_text)[1]
    assert plan_config_text(store) == plan_config_text(store, speed=recorded_speed) == expected_text
    assert not device.timed_specs
    assert "about 200 steps" in plan_config_text(store, speed="measure")
    assert "about 200 steps" in plan_config_text(store)


def test_planned_network_with_long_steps_is_not_timed(device, store):
    assert re.search(r"--speed [\d.]+`", plan_config_text(store, time="30d"))
    assert len(device.timed_specs) == 1


def test_remote_gpu_is_not_timed_and_accepts_a_recorded_speed(device, store, monkeypatch):
    monkeypatch.setenv("PIPELINE_SPEED", "74")
    config_texts = [plan_config_text(store, gpu_memory="24GiB", speed=s) for s in (None, 100)]
    assert "--speed 20000`" in config_texts[0] and not device.timed_specs
    fast_model, slow_model = (yaml.safe_load(text)["Trainer"]["Model"] for text in config_texts)
    assert fast_model["DynUNet"]["filters"] > slow_model["ResidualUNet"]["filters"]
    with pytest.raises(PipelineError, match="omit --gpu-memory"):
        plan_config_text(store, gpu_memory="24GiB", speed="measure")


@pytest.mark.parametrize("speed_text", ["fast", "", "0", "-5", "nan", "inf", "74,", "1,2,3"])
def test_invalid_speed_is_rejected(store, speed_text):
    with pytest.raises(PipelineError, match=f"--speed {speed_text}: expected `measure`"):
        pipeline.init(store, speed=speed_text)
