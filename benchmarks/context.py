"""The state that suites share: baseline environments, datasets, command timing and results."""

import argparse
import io
import json
import math
import os
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import datasets
from benchmarks.report import describe_machine, format_markdown_table
from pipeline.runtime.profiling import MemoryTrace, profile_command

PIPELINE_COMMAND = [sys.executable, "-m", "pipeline"]
PROGRAMS_DIRECTORY = Path(__file__).resolve().parent / "programs"
REPOSITORY_DIRECTORY = Path(__file__).resolve().parents[1]
MIB = 1 << 20
GPU_TIMEOUT_SECONDS = 465
# KonfAI needs h5py and nnU-Net needs scikit-image, which have no wheels for Python 3.15.
BASELINE_PYTHON_VERSION = "3.14"
REQUIREMENTS_BY_ENVIRONMENT = {
    "baselines": "torch==2.15.0 konfai[imaging]==1.8.7 monai==1.6.2 torchio==1.2.1 SimpleITK scipy",
    "nnunet": "torch==2.15.0 torchvision==0.29.2 nnunetv2==2.8.1",
}


class Measurement(NamedTuple):
    """The wall time of a command and the peak memory of its process tree."""

    elapsed_seconds: float
    peak_bytes: int

    def format_cells(self) -> list[str]:
        decimal_count = 2 if self.elapsed_seconds < 1 else 1
        return [f"{self.elapsed_seconds:.{decimal_count}f}", format_mebibytes(self.peak_bytes)]


def format_mebibytes(byte_count: float) -> str:
    return f"{byte_count / MIB:,.0f}"


def format_speedup(speedup: float) -> str:
    """Format `speedup` for a table, in bold if `pipeline` is the slower program."""
    return f"**{speedup:.2f}**" if speedup < 1 else f"{speedup:.1f}"


def ensure_directory(directory: Path, write_directory: Callable[[Path], object]) -> Path:
    """Create `directory` atomically with `write_directory`, unless it exists."""
    if not directory.exists():
        partial_directory = directory.with_name(".partial")
        shutil.rmtree(partial_directory, ignore_errors=True)
        write_directory(partial_directory)
        partial_directory.rename(directory)
    return directory


def _list_files(directories: Iterable[Path]) -> list[Path]:
    return [path for directory in directories for path in directory.rglob("*") if path.is_file()]


def evict_from_page_cache(*directories: Path) -> None:
    os.sync()
    for path in _list_files(directories):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load_into_page_cache(*directories: Path) -> None:
    os.sync()
    for path in _list_files(directories):
        path.read_bytes()


class BenchmarkContext:
    """Provides a suite with programs and data, and collects its results.

    Args:
        sarcoma_directory: The scans from which the datasets are built. The GPU suite needs none.
        work_directory: The directory for environments, datasets, scratch files and results.
        options: The options of the command line.

    Attributes:
        is_tiny: Whether the suites run tiny workloads on the CPU, to test themselves.
        cache_directory: The parent of the directories whose content depends on `is_tiny`.
        scratch_directory: This directory is emptied before and after each suite.
    """

    def __init__(
        self, sarcoma_directory: Path | None, work_directory: Path, options: argparse.Namespace
    ) -> None:
        self.options, self.is_tiny = options, options.tiny
        self.sarcoma_directory = sarcoma_directory
        self.work_directory = work_directory
        self.cache_directory = work_directory / "tiny" if self.is_tiny else work_directory
        self.results_directory = self.cache_directory / "results"
        self.scratch_directory = self.cache_directory / "scratch"
        self.results_directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def gpu_deadline(self) -> float:
        """The `time.monotonic()` at which the GPU suites stop, which the first access sets."""
        return time.monotonic() + GPU_TIMEOUT_SECONDS

    def get_executable(self, environment_name: str, executable_name: str = "python") -> Path:
        """Return an executable of a baseline's virtual environment, installing it if needed."""
        environment_directory = self.work_directory / environment_name
        requirements = REQUIREMENTS_BY_ENVIRONMENT[environment_name]
        marker_path = environment_directory / "installed"
        if not marker_path.exists() or marker_path.read_text() != requirements:
            print(f"Installing {requirements}", flush=True)
            for arguments in (
                ["venv", "--clear", "--python", BASELINE_PYTHON_VERSION, environment_directory],
                [
                    *("pip", "install", "--compile-bytecode", "--python", environment_directory),
                    *requirements.split(),
                ],
            ):
                subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)
            marker_path.write_text(requirements)
        return environment_directory / "bin" / executable_name

    def get_dataset(self, dataset_name: str) -> Path:
        """Return a directory of `<case>/CT.mha` and `<case>/SEG.mha`, building it if needed."""
        write_dataset = partial(datasets.WRITERS_BY_DATASET[dataset_name], self.sarcoma_directory)
        return ensure_directory(self.work_directory / "data" / dataset_name, write_dataset)

    def get_model(self, model_name: str, train_model: Callable[[Path], object]) -> Path:
        """Return `models/<model_name>.pth`. If it is missing, call `train_model` on a directory."""
        model_path = self.cache_directory / "models" / f"{model_name}.pth"
        if not model_path.exists():
            print(f"Training {model_path}", flush=True)
            training_directory = self.cache_directory / "training" / model_name
            shutil.rmtree(training_directory, ignore_errors=True)
            training_directory.mkdir(parents=True)
            train_model(training_directory)
            model_path.parent.mkdir(exist_ok=True)
            (final_path,) = training_directory.glob("Checkpoints/*/models/final.pth")
            final_path.rename(model_path)
        return model_path

    def get_revision(self, revision: str) -> Path:
        """Return a directory that contains the `pipeline` package of a git revision."""

        def extract_package(output_directory: Path) -> None:
            command = ["git", "-C", REPOSITORY_DIRECTORY, "archive", revision, "pipeline"]
            with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
                archive.extractall(output_directory, filter="data")

        directory = self.work_directory / "revisions" / revision.replace("/", "_")
        ensure_directory(directory, extract_package)
        return directory

    def prepare_store(self, dataset_name: str) -> Path:
        dataset_directory = self.get_dataset(dataset_name)
        self.measure_command([*PIPELINE_COMMAND, "prepare", dataset_directory])
        return dataset_directory.with_suffix(".zarr")

    def create_empty_directory(self, directory_name: str) -> Path:
        directory = self.scratch_directory / directory_name
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        return directory

    def trace_command(
        self, command: Sequence[object], cwd: Path | None = None, **resource_limits: Any
    ) -> MemoryTrace:
        """Run `command` with `resource_limits`, the keyword arguments of `profile_command`."""
        with (self.scratch_directory / "log.txt").open("wb") as log_file:
            return profile_command(
                list(map(str, command)),
                cwd=cwd or self.scratch_directory,
                output=log_file,
                **resource_limits,
            )

    def measure_command(
        self,
        command: Sequence[object],
        cwd: Path | None = None,
        expected_status: int = 0,
        timeout_seconds: float = math.inf,
    ) -> Measurement:
        """Measure `command` from the start of its process to its exit."""
        start_time = time.perf_counter()
        trace = self.trace_command(command, cwd, timeout_seconds=timeout_seconds)
        if trace.exit_status != expected_status:
            log_text = (self.scratch_directory / "log.txt").read_text(errors="replace")
            sys.exit(
                f"{command} exited with status {trace.exit_status}, expected {expected_status}:\n"
                f"{log_text[-3000:]}"
            )
        return Measurement(time.perf_counter() - start_time, trace.get_peak_bytes())

    def find_pending_suites(self, suite_names: Sequence[str]) -> list[str]:
        return [
            name for name in suite_names if not (self.results_directory / f"{name}.json").exists()
        ]

    @contextmanager
    def record_suite(self, suite_name: str) -> Iterator[None]:
        """Collect the tables and speedups that a suite adds, and save them after each row.

        The file is `<suite_name>.partial.json` until the suite completes.
        """
        self._results = {"machine": describe_machine(), "tables": {}, "speedups": []}
        self._partial_path = self.results_directory / f"{suite_name}.partial.json"
        print(f"\n{suite_name}", flush=True)
        self.create_empty_directory("")
        yield
        shutil.rmtree(self.scratch_directory)
        self._save_results()
        self._partial_path.replace(self.results_directory / f"{suite_name}.json")

    def _save_results(self) -> None:
        self._partial_path.write_text(json.dumps(self._results, indent=1))

    def add_table(
        self, table_name: str, header: Sequence[str], rows: Iterable[Sequence[object]]
    ) -> None:
        """Record a table. Rows are printed as they are measured, which can take a minute each."""
        print(" | ".join(header), flush=True)
        completed_rows = []
        for row in rows:
            print(" | ".join(map(str, row)), flush=True)
            completed_rows.append(row)
            self._results["tables"][table_name] = format_markdown_table(header, completed_rows)
            self._save_results()

    def add_speedup(self, title: str, speedup: float) -> None:
        """Record the speed of `pipeline` divided by that of a baseline, for the summary plot."""
        self._results["speedups"].append([title, speedup])
