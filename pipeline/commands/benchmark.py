"""The `pipeline benchmark` command."""

import itertools
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.commands.workload import Workload, WorkloadMode
from pipeline.config.loading import load_config
from pipeline.core.errors import PipelineError
from pipeline.core.units import format_bytes, parse_bytes_option
from pipeline.io.files import check_output_directory, write_json
from pipeline.io.paths import require_local_path
from pipeline.runtime.console import log_table
from pipeline.runtime.profiling import MemoryTrace, profile_command, save_trace_plot

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkResult:
    """The measurements of `benchmark`.

    Attributes:
        trace: The memory of the run over time.
        peak_bytes: The peak memory of the run.
        epoch_peak_bytes: The peak memory of each epoch.
        patches_per_second: The throughput of each epoch.
        fixed_batch_trace: The memory of training the same network on one constant batch, without
            loading data. None with `loader_only`.
    """

    trace: MemoryTrace
    peak_bytes: int
    epoch_peak_bytes: list[int]
    patches_per_second: list[float]
    fixed_batch_trace: MemoryTrace | None


def benchmark(
    config: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    memory_cap: str | float | None = None,
    loader_only: bool = False,
    output: str | Path | None = None,
    gpu: int | None = None,
    cpu: bool = False,
) -> BenchmarkResult:
    """Run a config in a subprocess, and measure its speed and its process tree's memory.

    The run's checkpoints and logs are discarded.

    Args:
        config: The path of the config file.
        overrides: Values that replace the config's, by dotted key.
        memory_cap: A size such as "8GiB", above which the run is killed.
        loader_only: Whether to iterate over the loader without training a network.
        output: A directory for memory.json and the plot memory.png.
        gpu: The index of the GPU to train on.
        cpu: Whether to train on the CPU even if a GPU is available.

    Returns:
        The memory traces, and the peak memory and the throughput of each epoch.

    Raises:
        PipelineError: If the config is invalid, or if the run fails or exceeds `memory_cap`.
    """
    cap_bytes = None if memory_cap is None else parse_bytes_option("--memory-cap", memory_cap)
    load_config(Path(config), overrides)
    if output is not None:
        check_output_directory(require_local_path(output), "memory.json")
    with tempfile.TemporaryDirectory() as work_directory:
        mode: WorkloadMode = "loader" if loader_only else "train"
        workload = Workload(mode, str(config), dict(overrides or {}), gpu, cpu, work_directory)
        trace, epoch_rows = _profile_workload(workload, cap_bytes), workload.read_epoch_metrics()
        baseline_workload = replace(workload, mode="fixed_batch")
        baseline_trace = None if loader_only else _profile_workload(baseline_workload, cap_bytes)
    epoch_times = [0.0, *(row["time"] - trace.start_time for row in epoch_rows)]
    epoch_peaks = [trace.get_peak_bytes(*interval) for interval in itertools.pairwise(epoch_times)]
    rates = [row["speed/patches_per_second"] for row in epoch_rows]
    result = BenchmarkResult(trace, trace.get_peak_bytes(), epoch_peaks, rates, baseline_trace)
    _log_result(result, cap_bytes)
    if output is not None:
        _write_result(result, Path(output), cap_bytes)
    return result


def _profile_workload(workload: Workload, cap_bytes: int | None) -> MemoryTrace:
    uses_gpu = not workload.cpu and Path("/dev/nvidiactl").exists()
    trace = profile_command(workload.build_command(), cap_bytes, limit_data=not uses_gpu)
    if exit_status := trace.exit_status:
        reason = exit_status if isinstance(exit_status, str) else f"exit status {exit_status}"
        raise PipelineError(f"the run failed ({reason}) at {_format_peak(trace, cap_bytes)}")
    return trace


def _format_peak(trace: MemoryTrace, cap_bytes: int | None) -> str:
    cap_text = f", under a cap of {format_bytes(cap_bytes)}" if cap_bytes else ""
    return f"a peak of {format_bytes(trace.get_peak_bytes())}{cap_text}"


def _log_result(result: BenchmarkResult, cap_bytes: int | None) -> None:
    epoch_rows = enumerate(zip(result.epoch_peak_bytes, result.patches_per_second, strict=True), 1)
    rows = ([epoch, format_bytes(peak), f"{rate:.1f}"] for epoch, (peak, rate) in epoch_rows)
    log_table(["epoch", "peak", "patches/s"], rows)
    logger.info("The process tree reached %s.", _format_peak(result.trace, cap_bytes))
    if result.fixed_batch_trace:
        baseline_bytes = result.fixed_batch_trace.get_peak_bytes()
        logger.info(
            "The same network on a fixed batch used %s, so data loading used %s.",
            format_bytes(baseline_bytes),
            format_bytes(max(0, result.peak_bytes - baseline_bytes)),
        )


def _write_result(result: BenchmarkResult, output_directory: Path, cap_bytes: int | None) -> None:
    baseline_trace = result.fixed_batch_trace
    record = {
        "trace": result.trace.to_record(),
        "peak": result.peak_bytes,
        "epoch_peaks": result.epoch_peak_bytes,
        "patches_per_second": result.patches_per_second,
        "fixed_batch": baseline_trace and baseline_trace.to_record(),
    }
    write_json(output_directory / "memory.json", record, indent=None)
    traces = {"run": result.trace} | ({"fixed batch": baseline_trace} if baseline_trace else {})
    limit_lines = {"cap": cap_bytes} if cap_bytes and cap_bytes < 3 * result.peak_bytes else {}
    save_trace_plot(output_directory / "memory.png", traces, limit_lines)
    logger.info("Wrote %s and memory.png", output_directory / "memory.json")
