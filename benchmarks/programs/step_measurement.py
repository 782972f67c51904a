"""Measures a framework's training loop from inside its step method, for suites/gpu_training.py.

The program and the suite exchange messages as JSON files in the working directory. torch is
imported late, because its thread pools must inherit the CPU affinity.
"""

import json
import os
import time
from pathlib import Path

from progress_counter import get_settings

# These steps follow the first one, and include the recording of CUDA graphs.
_WARMUP_STEP_COUNT = 4


def configure_process():
    """Apply the CPU affinity and the environment variables of the settings."""
    os.sched_setaffinity(0, get_settings()["core_indices"])
    os.environ |= get_settings()["environment"]


def send_message(name, content):
    Path(f"{name}.partial").write_text(json.dumps(content))
    Path(f"{name}.partial").rename(f"{name}.json")


def wait_for_message(name):
    while not Path(f"{name}.json").exists():
        time.sleep(0.05)


def start_measurement(run_step, wait_for_steps, copy_to_device, describe_network):
    """Return a function that the training loop must call with each batch, instead of `run_step`.

    Args:
        run_step: Runs one training step on a batch. It may return before the device finishes.
        wait_for_steps: Blocks until the framework has processed the results of all steps.
        copy_to_device: Returns a batch whose tensors are on the device.
        describe_network: Returns the network, and whether it is compiled.
    """
    measurement = _measure_steps(run_step, wait_for_steps, copy_to_device, describe_network)
    next(measurement)
    return measurement.send


def _measure_steps(run_step, wait_for_steps, copy_to_device, describe_network):
    """Run the measurement as a coroutine. Each `yield` receives the loader's next batch."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    settings = get_settings()
    uses_cuda = settings["device"] == "cuda"

    def read_clock():
        wait_for_steps()
        if uses_cuda:
            torch.cuda.synchronize()
        return time.time()

    def measure_fixed_rate(batch, step_count):
        start_time = read_clock()
        for _ in range(step_count):
            run_step(batch)
        return step_count / (read_clock() - start_time)

    run_step((yield))
    first_step_seconds = read_clock() - settings["start_time"]
    for _ in range(_WARMUP_STEP_COUNT):
        run_step((yield))
    fixed_batch = copy_to_device((yield))
    read_clock()
    if uses_cuda:  # Exclude the workspaces that cuDNN allocated to time its algorithms.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    send_message("ready", None)
    wait_for_message("measure")

    estimated_rate = measure_fixed_rate(fixed_batch, _WARMUP_STEP_COUNT)
    fixed_step_count = max(2, round(estimated_rate * settings["window_seconds"] / 4))
    fixed_rate = measure_fixed_rate(fixed_batch, fixed_step_count)

    for _ in range(settings["discarded_step_count"]):  # These batches may have been prefetched.
        run_step((yield))
    start_time, step_count = read_clock(), 0
    while time.time() - start_time < settings["window_seconds"]:
        run_step((yield))
        step_count += 1
    step_rate = step_count / (read_clock() - start_time)
    network, is_compiled = describe_network()
    metrics = {
        "steps_per_second": step_rate,
        "fixed_steps_per_second": fixed_rate,
        "first_step_seconds": first_step_seconds,
        "device_bytes": torch.cuda.max_memory_reserved() if uses_cuda else 0,
        "parameter_count": sum(parameter.numel() for parameter in network.parameters()),
        "is_compiled": is_compiled,
        "device_name": torch.cuda.get_device_name() if uses_cuda else "CPU",
    }
    send_message("metrics", metrics)

    # The profiler runs last, because it increases the memory use and the launch overhead.
    wait_for_message("profile")
    step_count = settings["profiled_step_count"]
    with profile(
        activities=[ProfilerActivity.CUDA if uses_cuda else ProfilerActivity.CPU]
    ) as trace:
        for _ in range(step_count):
            run_step((yield))
        read_clock()
    milliseconds_by_kernel = {
        event.key: microseconds / 1000 / step_count
        for event in trace.key_averages()
        if event.device_type.name == settings["device"].upper() and not event.is_user_annotation
        if (
            microseconds := event.self_device_time_total if uses_cuda else event.self_cpu_time_total
        )
    }
    send_message("kernels", milliseconds_by_kernel)
    while True:  # The suite kills the process.
        time.sleep(1)
