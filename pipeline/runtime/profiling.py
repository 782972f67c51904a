"""Functions that run a command under a memory cap, and sample and plot its memory use."""

__lazy_modules__ = ["matplotlib.axes", "matplotlib.figure"]

import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Literal

import psutil
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipeline.core.errors import PipelineError

_SAMPLING_INTERVAL_SECONDS = 0.02
_MIB = 1 << 20


@dataclass
class MemoryTrace:
    """The memory of a process tree over time.

    Attributes:
        start_time: The value of `time.time()` when the command started.
        elapsed_seconds: The time of each sample, relative to `start_time`.
        memory_bytes: The memory at each sample.
        exit_status: The command's exit status, or the reason why it was killed.
    """

    start_time: float
    elapsed_seconds: list[float] = field(default_factory=list)
    memory_bytes: list[int] = field(default_factory=list)
    exit_status: int | Literal["memory cap exceeded", "timed out"] = 0

    def get_peak_bytes(self, start_seconds: float = 0.0, stop_seconds: float = math.inf) -> int:
        samples = zip(self.elapsed_seconds, self.memory_bytes, strict=True)
        sizes = (nbytes for seconds, nbytes in samples if start_seconds <= seconds <= stop_seconds)
        return max(sizes, default=0)

    def to_record(self) -> dict[str, Any]:
        """Return the trace with the keys that it has in memory.json."""
        samples = {"seconds": self.elapsed_seconds, "memory": self.memory_bytes}
        return {"started": self.start_time, **samples, "status": self.exit_status}


def profile_command(
    command: Sequence[str | Path],
    memory_cap_bytes: int | None = None,
    *,
    limit_data: bool = True,
    timeout_seconds: float = math.inf,
    cwd: Path | None = None,
    output: IO[bytes] | int | None = None,
) -> MemoryTrace:
    """Run `command` and sample the memory of its process tree until it exits.

    Args:
        command: The executable and its arguments.
        memory_cap_bytes: The process tree is killed when its memory exceeds this limit.
        limit_data: Whether each process also has the cap as its RLIMIT_DATA, which fails a single
            large allocation between two samples. The limit also counts memory that is reserved but
            never used, so it must be disabled for CUDA.
        timeout_seconds: The process tree is killed after this time.
        cwd: The working directory.
        output: The destination of stdout and stderr.

    Raises:
        PipelineError: If the platform is not Linux.
    """
    if sys.platform != "linux":
        raise PipelineError(f"measuring memory needs Linux's /proc, got platform {sys.platform}")
    trace = MemoryTrace(time.time())
    process = psutil.Popen(list(map(str, command)), cwd=cwd, stdout=output, stderr=output)
    try:
        if memory_cap_bytes and limit_data:
            process.rlimit(psutil.RLIMIT_DATA, (memory_cap_bytes, memory_cap_bytes))
        while (exit_status := process.poll()) is None:
            sampling_start = time.perf_counter()
            trace.memory_bytes.append(measure_tree_memory(process))
            trace.elapsed_seconds.append(time.time() - trace.start_time)
            if memory_cap_bytes and trace.memory_bytes[-1] > memory_cap_bytes:
                return replace(trace, exit_status="memory cap exceeded")
            if trace.elapsed_seconds[-1] > timeout_seconds:
                return replace(trace, exit_status="timed out")
            # Limit the sampling to a sixth of one core, so that it does not slow the command.
            time.sleep(max(_SAMPLING_INTERVAL_SECONDS, 5 * (time.perf_counter() - sampling_start)))
        return replace(trace, exit_status=exit_status)
    finally:
        with suppress(psutil.NoSuchProcess):
            for tree_process in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    tree_process.kill()
        process.wait()


def measure_tree_memory(root: psutil.Process) -> int:
    """Return the anonymous and shared memory (Pss_Anon plus Pss_Shmem) of a process tree."""
    try:
        processes = [root, *root.children(recursive=True)]
    except psutil.Error:
        return 0
    # A single process shares no pages, and reading its RSS counters avoids a page table walk.
    file_name, prefix = ("smaps_rollup", "Pss_") if processes[1:] else ("status", "Rss")
    total_bytes = 0
    for process in processes:
        with suppress(OSError):  # the process has exited
            for line in Path(f"/proc/{process.pid}/{file_name}").read_text().splitlines():
                if line.startswith((f"{prefix}Anon:", f"{prefix}Shmem:")):
                    total_bytes += int(line.split()[1]) << 10
    return total_bytes


def draw_traces(axes: "Axes", traces: Mapping[str, MemoryTrace], levels: Mapping[str, int]) -> None:
    """Draw `traces` on `axes`, with a horizontal line at each of `levels`, which are in bytes."""
    for label, trace in traces.items():
        mebibytes = [nbytes / _MIB for nbytes in trace.memory_bytes]
        axes.plot(trace.elapsed_seconds, mebibytes, label=label, linewidth=1.2)
    for (label, level), style in zip(levels.items(), ("--", ":", "-."), strict=False):
        axes.axhline(level / _MIB, color="black", linestyle=style, linewidth=0.8, label=label)
    axes.set(xlabel="seconds", ylabel="MiB, process tree", xlim=(0, None), ylim=(0, None))
    axes.legend(loc="lower right", fontsize="small")


def save_trace_plot(
    path: Path, traces: Mapping[str, MemoryTrace], levels: Mapping[str, int]
) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    draw_traces(figure.subplots(), traces, levels)
    figure.savefig(path, dpi=110)
