"""Compares `train` with nnU-Net on a GPU, with the same network, patch size and batch size.

docs/performance.md describes the method. The results are printed and saved, but not published.
"""

import itertools
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import Popen, TimeoutExpired
from typing import Any

import psutil

from benchmarks import nnunet
from benchmarks.context import (
    GPU_TIMEOUT_SECONDS,
    PIPELINE_COMMAND,
    BenchmarkContext,
    format_mebibytes,
)
from benchmarks.gpu_workloads import TINY_WORKLOAD, WORKLOADS, Workload
from benchmarks.throughput import BenchmarkProcess
from pipeline.runtime.profiling import measure_tree_memory

FRAMEWORKS = ("pipeline", "nnU-Net")
CORE_COUNTS = (4, 16)
_NNUNET_MAX_WORKER_COUNT = 12
_GPU_SETTINGS = {
    "device": "cuda",
    "window_seconds": 8,
    "discarded_step_count": 24,
    "profiled_step_count": 10,
}
_TINY_SETTINGS = {
    "device": "cpu",
    "window_seconds": 0.5,
    "discarded_step_count": 2,
    "profiled_step_count": 2,
}
# The first match applies. The name of a Triton kernel lists the operations near those it fuses.
_PATTERNS_BY_KERNEL_KIND = {
    "Compiled (Triton)": r"^triton_",
    "Memory copies": r"^mem(cpy|set)",
    "Layout conversions": r"nchwtonhwc|nhwctonchw|addpadding|tensortransform",
    "Optimizer and EMA": r"multi_tensor|foreach",
    "Normalization": r"(batch|instance|group)_?norm|bn_[fb]w",
    "Convolutions": r"conv(?!ert)|fprop|dgrad|wgrad|cudnn",
    "Matrix products": r"gemm|nvjet|cutlass|mm$",
    "Resampling": r"grid_sampler|upsample",
    "Other": r"",
}


class MeasurementError(Exception):
    """A measured process exited early, or did not finish before the deadline."""


@dataclass
class TrainingRun:
    """One framework's training process on one workload, and its results."""

    workload: Workload
    framework: str
    core_count: int
    metrics: dict[str, Any] = field(default_factory=dict)
    milliseconds_by_kernel: dict[str, float] = field(default_factory=dict)
    error_message: str = ""

    def __str__(self) -> str:
        return f"{self.workload.title}, {self.framework}, {self.core_count}-core"


def classify_kernel(kernel_name: str) -> str:
    patterns = _PATTERNS_BY_KERNEL_KIND.items()
    return next(kind for kind, pattern in patterns if re.search(pattern, kernel_name.lower()))


class ComparisonRunner:
    """Prepares the workloads, and measures runs until the context's `gpu_deadline`."""

    def __init__(self, context: BenchmarkContext) -> None:
        self._context, self._nnunet_python = context, nnunet.find_python(context)
        self._settings = _TINY_SETTINGS if context.is_tiny else _GPU_SETTINGS
        self._deadline = context.gpu_deadline
        self.core_indices = sorted(os.sched_getaffinity(0))

    def prepare_workloads(self, workloads: Sequence[Workload]) -> None:
        """Generate the cases, and convert them for both frameworks concurrently."""
        with ExitStack() as stack:
            popens = []
            for workload in workloads:
                directory = self._get_workload_directory(workload)
                workload.write_cases(dataset_directory := directory / "dataset")
                workload.write_pipeline_config(directory, directory / "dataset.zarr")
                workload.write_nnunet_plans(directory / "preprocessed")
                nnunet_process = BenchmarkProcess.from_script(
                    "nnU-Net's preprocessing",
                    self._nnunet_python,
                    "nnunet_training",
                    directory / "nnunet_preprocessing",
                    dataset_directory=dataset_directory,
                    core_indices=self.core_indices,
                    environment=nnunet.build_environment(directory),
                )
                nnunet_process.working_directory.mkdir()
                command = [*PIPELINE_COMMAND, "prepare", dataset_directory]
                for process in (BenchmarkProcess("prepare", command, directory), nnunet_process):
                    popens.append((process, stack.enter_context(process.start_process())))
            for process, popen in popens:
                try:
                    exit_status = popen.wait(max(0, self._deadline - time.monotonic()))
                except TimeoutExpired:
                    sys.exit(f"{process.name} exceeded the timeout of {GPU_TIMEOUT_SECONDS} s")
                if exit_status:
                    sys.exit(f"{process.name} exited with {exit_status}:\n{process.read_log()}")

    def measure_runs(self, runs: Sequence[TrainingRun], should_profile: bool) -> None:
        """Start `runs` concurrently on disjoint cores, and then measure them one at a time."""
        core_sets = itertools.batched(self.core_indices, runs[0].core_count)
        with ExitStack() as stack:
            started_runs = []
            for run, core_indices in zip(runs, core_sets, strict=False):
                process = self._create_process(run, core_indices)
                started_runs.append((run, process, stack.enter_context(process.start_process())))
            for stage in ("start", "measure"):
                for run, process, popen in started_runs:
                    try:
                        if stage == "start":
                            self._receive_message(process, popen, "ready")
                        elif not run.error_message:
                            self._measure_run(run, process, popen, should_profile)
                    except MeasurementError as error:
                        run.error_message = str(error)
                        print(f"{run}: {error}", flush=True)
                        process.kill_process_group(popen)

    def _get_workload_directory(self, workload: Workload) -> Path:
        return self._context.scratch_directory / "x".join(map(str, workload.patch_size))

    def _create_process(self, run: TrainingRun, core_indices: Sequence[int]) -> BenchmarkProcess:
        directory = self._get_workload_directory(run.workload)
        working_directory = directory / f"{run.framework}_{run.core_count}"
        working_directory.mkdir()
        # The first run of a framework on a workload fills these caches for the second one.
        cache_directory = directory / f"{run.framework}_cache"
        environment = nnunet.build_environment(directory) | {
            "TORCHINDUCTOR_CACHE_DIR": cache_directory / "inductor",
            "TRITON_CACHE_DIR": cache_directory / "triton",
            # nnU-Net's workers create Unix sockets there, whose paths are limited to 107 bytes.
            "TMPDIR": tempfile.gettempdir(),
            # This is nnU-Net's default on a machine with this number of cores.
            "nnUNet_n_proc_DA": str(min(_NNUNET_MAX_WORKER_COUNT, run.core_count)),
        }
        is_nnunet = run.framework == "nnU-Net"
        return BenchmarkProcess.from_script(
            str(run),
            self._nnunet_python if is_nnunet else sys.executable,
            "nnunet_training" if is_nnunet else "pipeline_training",
            working_directory,
            config_path=directory / "Config.yml",
            core_indices=core_indices,
            environment=environment,
            start_time=time.time(),
            **self._settings,
        )

    def _measure_run(
        self, run: TrainingRun, process: BenchmarkProcess, popen: Popen, should_profile: bool
    ) -> None:
        (process.working_directory / "measure.json").touch()
        run.metrics = self._receive_message(process, popen, "metrics")
        run.metrics["host_bytes"] = measure_tree_memory(psutil.Process(popen.pid))
        print(f"{run}: {run.metrics['steps_per_second']:.2f} steps/s", flush=True)
        if should_profile:
            (process.working_directory / "profile.json").touch()
            run.milliseconds_by_kernel = self._receive_message(process, popen, "kernels")
        process.kill_process_group(popen)

    def _receive_message(self, process: BenchmarkProcess, popen: Popen, name: str) -> Any:
        """Wait for a message of programs/step_measurement.py, and return its content."""
        while not (path := process.working_directory / f"{name}.json").exists():
            if popen.poll() is not None:
                raise MeasurementError(f"exited with {popen.returncode}:\n{process.read_log()}")
            if time.monotonic() > self._deadline:
                message = f"no '{name}' message within the timeout of {GPU_TIMEOUT_SECONDS} s"
                raise MeasurementError(f"{message}:\n{process.read_log()}")
            time.sleep(0.05)
        return json.loads(path.read_text())


def format_speed_rows(runs: Sequence[TrainingRun]) -> Iterator[list[object]]:
    baseline_rates = {
        (run.workload, run.core_count): run.metrics["steps_per_second"]
        for run in runs
        if run.framework == "nnU-Net"
    }
    for run in runs:
        rate, fixed_rate = run.metrics["steps_per_second"], run.metrics["fixed_steps_per_second"]
        baseline_rate = baseline_rates.get((run.workload, run.core_count))
        yield [
            run,
            f"{rate:.2f}",
            f"{rate / baseline_rate:.2f}" if baseline_rate and run.framework == "pipeline" else "",
            f"{fixed_rate:.2f}",
            f"{rate / fixed_rate:.0%}",
            f"{run.metrics['first_step_seconds']:.1f}",
            format_mebibytes(run.metrics["host_bytes"]),
            format_mebibytes(run.metrics["device_bytes"]),
            f"{run.metrics['parameter_count']:,}",
            "yes" if run.metrics["is_compiled"] else "no",
        ]


def sum_time_by_kind(milliseconds_by_kernel: Mapping[str, float]) -> dict[str, float]:
    milliseconds_by_kind = dict.fromkeys(_PATTERNS_BY_KERNEL_KIND, 0.0)
    for kernel_name, milliseconds in milliseconds_by_kernel.items():
        milliseconds_by_kind[classify_kernel(kernel_name)] += milliseconds
    return milliseconds_by_kind | {"Total": sum(milliseconds_by_kernel.values())}


def add_tables(context: BenchmarkContext, runs: Sequence[TrainingRun]) -> None:
    print(f"\nDevice: {runs[0].metrics['device_name']}")
    header = ["Run", "Steps/s", "Speedup", "Fixed batch, steps/s", "Fraction of the fixed batch"]
    header += ["First step, s", "Host MiB", "Device MiB", "Parameters", "Compiled"]
    context.add_table("gpu speed", header, format_speed_rows(runs))
    if profiled_runs := [run for run in runs if run.milliseconds_by_kernel]:
        columns = [sum_time_by_kind(run.milliseconds_by_kernel) for run in profiled_runs]
        header = ["Kernels, ms per step", *map(str, profiled_runs)]
        rows = ([kind, *(f"{column[kind]:.2f}" for column in columns)] for kind in columns[0])
        context.add_table("gpu kernels", header, rows)
        kernel_times = {str(run): run.milliseconds_by_kernel for run in profiled_runs}
        kernel_path = context.results_directory / "gpu_kernels.json"
        kernel_path.write_text(json.dumps(kernel_times, indent=1))


def run_suite(context: BenchmarkContext) -> None:
    runner, workloads = ComparisonRunner(context), [TINY_WORKLOAD] if context.is_tiny else WORKLOADS
    runner.prepare_workloads(workloads)
    available_count = len(runner.core_indices)
    core_counts = [1] if context.is_tiny else sorted({min(n, available_count) for n in CORE_COUNTS})
    runs = []
    for core_count in core_counts:
        pairs = itertools.product(workloads, FRAMEWORKS)
        runs += (new_runs := [TrainingRun(*pair, core_count) for pair in pairs])
        for concurrent_runs in itertools.batched(new_runs, available_count // core_count):
            # The first runs are profiled, so that a timeout leaves complete tables for them.
            runner.measure_runs(concurrent_runs, should_profile=core_count == core_counts[0])
    if measured_runs := [run for run in runs if run.metrics]:
        add_tables(context, measured_runs)
    if failed_runs := [str(run) for run in runs if run.error_message]:
        sys.exit(f"these runs failed: {'; '.join(failed_runs)}")
