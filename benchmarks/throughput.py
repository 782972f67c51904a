"""Measures the throughput of several programs in interleaved time slices.

The speed of a shared machine varies over time. All programs are therefore started and
warmed up first, and then run one at a time in short slices while the others are suspended with
SIGSTOP. Their worker processes are suspended too, so no program prefetches outside its slices.
"""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.context import PROGRAMS_DIRECTORY
from pipeline.runtime.profiling import measure_tree_memory

TIME_SLICE_SECONDS = 1.0
_IMPORT_PATHS = (PROGRAMS_DIRECTORY, PROGRAMS_DIRECTORY.parents[1])


class Throughput(NamedTuple):
    items_per_second: float
    peak_bytes: int
    """The largest memory use of the process tree at the end of a time slice."""


@dataclass(frozen=True)
class BenchmarkProcess:
    """A command that reports its progress through programs/progress_counter.py."""

    name: str
    """Processes with the same name are configurations of one program. The fastest is reported."""
    command: Sequence[object]
    working_directory: Path

    @classmethod
    def from_script(
        cls, name: str, python_path: object, script_name: str, working_directory: Path, **settings
    ) -> "BenchmarkProcess":
        """Create a process that runs `programs/<script_name>.py` with `settings` as JSON."""
        script_path = PROGRAMS_DIRECTORY / f"{script_name}.py"
        command = [python_path, script_path, json.dumps(settings, default=str)]
        return cls(name, command, working_directory)

    @contextmanager
    def start_process(self) -> Iterator[subprocess.Popen]:
        """Start the command in a new process group, which is killed when the context exits."""
        (self.working_directory / "item_count").write_bytes(bytes(8))
        import_paths = filter(None, [*map(str, _IMPORT_PATHS), os.getenv("PYTHONPATH")])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(import_paths),
            "TMPDIR": str(self.working_directory),
        }
        with (self.working_directory / "log.txt").open("wb") as log_file:
            popen = subprocess.Popen(
                list(map(str, self.command)),
                cwd=self.working_directory,
                env=environment,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        try:
            yield popen
        finally:
            self.kill_process_group(popen)

    @staticmethod
    def kill_process_group(popen: subprocess.Popen) -> None:
        with suppress(ProcessLookupError):
            os.killpg(popen.pid, signal.SIGKILL)
        popen.wait()

    def read_log(self) -> str:
        """Return the last 3,000 characters of the command's output."""
        return (self.working_directory / "log.txt").read_text(errors="replace")[-3000:]

    def read_item_count(self, popen: subprocess.Popen) -> int:
        if popen.poll() is not None:
            sys.exit(f"{self.name} exited with status {popen.returncode}:\n{self.read_log()}")
        return struct.unpack("q", (self.working_directory / "item_count").read_bytes())[0]

    def measure_seconds_until(self, item_count: int) -> float:
        """Return the time from the start of the process until its counter is `item_count`."""
        start_time = time.perf_counter()
        with self.start_process() as popen:
            while self.read_item_count(popen) < item_count:
                time.sleep(0.02)
            return time.perf_counter() - start_time


def measure_throughput(
    processes: Sequence[BenchmarkProcess], round_count: int = 5
) -> dict[str, Throughput]:
    """Run each process for `round_count` time slices, and return the maximum throughput by name."""
    with ExitStack() as exit_stack:
        popens = [exit_stack.enter_context(process.start_process()) for process in processes]
        pending_processes = dict(zip(popens, processes, strict=True))
        while pending_processes:
            time.sleep(0.05)
            for popen, process in list(pending_processes.items()):
                if process.read_item_count(popen):
                    os.killpg(popen.pid, signal.SIGSTOP)
                    del pending_processes[popen]
        time_slices_by_round = [
            list(map(_run_time_slice, processes, popens)) for _ in range(round_count)
        ]
    max_throughput_by_name: dict[str, Throughput] = {}
    for process, time_slices in zip(
        processes, zip(*time_slices_by_round, strict=True), strict=True
    ):
        item_counts, durations, memory_samples = zip(*time_slices, strict=True)
        throughput = Throughput(sum(item_counts) / sum(durations), max(memory_samples))
        max_throughput_by_name[process.name] = max(
            throughput, max_throughput_by_name.get(process.name, throughput)
        )
    return max_throughput_by_name


def _run_time_slice(process: BenchmarkProcess, popen: subprocess.Popen) -> tuple[int, float, int]:
    """Return the number of items produced, the elapsed seconds and the memory use in bytes."""
    initial_count, start_time = process.read_item_count(popen), time.perf_counter()
    os.killpg(popen.pid, signal.SIGCONT)
    time.sleep(TIME_SLICE_SECONDS)
    os.killpg(popen.pid, signal.SIGSTOP)
    elapsed_seconds = time.perf_counter() - start_time
    item_count = process.read_item_count(popen) - initial_count
    return item_count, elapsed_seconds, measure_tree_memory(psutil.Process(popen.pid))
