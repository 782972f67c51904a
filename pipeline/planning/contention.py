"""The detection of other processes that would distort a measurement of a device's speed."""

import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns

import torch

_TASK_DIRECTORY = Path("/proc/self/task")
_MAX_WAIT_FRACTION = 0.15
_MAX_GPU_PERCENT = 25  # A desktop uses some of a GPU.
_QUERY_TIMEOUT_SECONDS = 10


class CpuContentionMonitor:
    """Measures, from its creation, how long the threads of this process wait for a core.

    Unlike CPU time, this does not depend on how well the work is parallelized. It needs Linux.

    Args:
        task_directory: The directory that has a subdirectory for each thread.
    """

    def __init__(self, task_directory: Path = _TASK_DIRECTORY) -> None:
        self._task_directory = task_directory
        self._start_ns, self._start_waits = perf_counter_ns(), self._read_wait_nanoseconds()

    def describe_contention(self) -> str | None:
        """Return the evidence of contention, or None. One delayed thread delays all the others."""
        waits = self._read_wait_nanoseconds() - self._start_waits
        fraction = max(waits.values(), default=0) / (perf_counter_ns() - self._start_ns)
        if fraction <= _MAX_WAIT_FRACTION:
            return None
        return f"a thread waited for a CPU core {fraction:.0%} of the time"

    def _read_wait_nanoseconds(self) -> Counter[Path]:
        waits: Counter[Path] = Counter()
        for path in self._task_directory.glob("*/schedstat"):
            with suppress(OSError):  # The thread has exited.
                waits[path] = int(path.read_text().split()[1])
        return waits


def describe_gpu_contention(device: torch.device) -> str | None:
    """Return the evidence that `device` is a GPU in use, or None.

    The utilization includes that of this process in the last second, so call this function first.
    """
    if device.type != "cuda":
        return None
    command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    command.append(f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}")
    try:
        output = subprocess.run(command, capture_output=True, timeout=_QUERY_TIMEOUT_SECONDS)
        percent = int(output.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):  # With MIG, the output is "[N/A]".
        return None
    return (
        f"the GPU already had a utilization of {percent}%" if percent > _MAX_GPU_PERCENT else None
    )
