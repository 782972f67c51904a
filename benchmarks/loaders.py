"""Benchmark processes that run each framework's data loader."""

import itertools
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import configs, nnunet
from benchmarks.context import BenchmarkContext
from benchmarks.throughput import BenchmarkProcess
from pipeline.runtime.resources import get_core_count

# Each budget is slightly below the size at which KonfAI would cache the dataset.
_KONFAI_MEMORY_BUDGETS = {"small_200": "40MiB", "irregular": "600MiB"}
_process_counter = itertools.count()


@dataclass(frozen=True)
class LoaderProcessFactory:
    """Creates loader processes for one dataset, patch size and batch size.

    Each method returns one process for each configuration of its framework that is measured.
    """

    context: BenchmarkContext
    dataset_name: str
    patch_size: tuple[int, int, int]
    batch_size: int = 2
    shared_settings: dict = field(default_factory=dict)

    def create_pipeline_processes(
        self, process_name: str, dataset_root: Path, sampling: dict, **overrides
    ) -> list[BenchmarkProcess]:
        dataset_section = configs.build_dataset_section(
            dataset_root, sampling, self.patch_size, batch_size=self.batch_size, **overrides
        )
        return [
            self._create_process(process_name, sys.executable, "pipeline_loader", dataset_section)
        ]

    def create_konfai_processes(
        self, workers_per_core=(0, 1), **overrides
    ) -> list[BenchmarkProcess]:
        dataset_root = self.context.get_dataset(self.dataset_name)
        python_path = self.context.get_executable("baselines")
        memory_budget = _KONFAI_MEMORY_BUDGETS.get(self.dataset_name, "2GiB")
        overrides = {"batch_size": self.batch_size, "memory_budget": memory_budget} | overrides
        dataset_sections = (
            configs.build_konfai_dataset_section(
                dataset_root,
                self.patch_size,
                num_workers=per_core_count * get_core_count(),
                **overrides,
            )
            for per_core_count in workers_per_core
        )
        return [
            self._create_process("KonfAI", python_path, "konfai_loader", dataset_section)
            for dataset_section in dataset_sections
        ]

    def create_in_memory_processes(
        self, process_name: str, script_name: str, worker_count: int, **settings
    ) -> list[BenchmarkProcess]:
        """Create a process for MONAI's or TorchIO's loader, which hold all cases in memory."""
        python_path = self.context.get_executable("baselines")
        settings["dataset_directory"] = self.context.get_dataset(self.dataset_name)
        settings["worker_count"] = worker_count
        return [self._create_process(process_name, python_path, script_name, **settings)]

    def create_nnunet_processes(self) -> list[BenchmarkProcess]:
        settings = {
            "environment": nnunet.ensure_preprocessed(self.context, self.dataset_name),
            "worker_count": get_core_count(),
        }
        python_path = self.context.get_executable("nnunet")
        return [self._create_process("nnU-Net", python_path, "nnunet_loader", **settings)]

    def _create_process(
        self, process_name, python_path, script_name, dataset_section=None, **settings
    ) -> BenchmarkProcess:
        working_directory = self.context.create_empty_directory(str(next(_process_counter)))
        if dataset_section:
            configs.write_config(working_directory, dataset_section)
        settings |= {"patch_size": self.patch_size, "batch_size": self.batch_size}
        settings |= self.shared_settings
        return BenchmarkProcess.from_script(
            process_name, python_path, script_name, working_directory, **settings
        )
