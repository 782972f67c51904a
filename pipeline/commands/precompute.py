"""The precomputation that `pipeline prepare --config` runs after converting the scans."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pipeline.config.dataset_schema import SourceGroupConfigs
from pipeline.config.instantiation import ClassResolver
from pipeline.core.errors import FatalError, PipelineError, format_case_errors, format_names
from pipeline.core.geometry import Shape
from pipeline.core.units import format_bytes
from pipeline.data.case import Case
from pipeline.data.chains import build_chains, serialize_chains
from pipeline.data.data_module import DataModule
from pipeline.data.precompute import PrecomputedVolumes
from pipeline.io.files import lock_directory
from pipeline.io.paths import is_uri
from pipeline.io.store.writer import WRITER_BYTES
from pipeline.runtime.executors import CaseTask, Executor, ProgressCallback, divide_progress
from pipeline.runtime.resources import get_available_memory
from pipeline.strategies.ensemble import Ensemble, has_random_splits, load_ensemble
from pipeline.transforms.views import estimate_upstream_bytes

logger = logging.getLogger(__name__)


def precompute_config(
    config_path: Path,
    overrides: Mapping[str, Any] | None,
    worker_count: int | None,
    executor: Executor,
) -> None:
    """Store the output of the expensive transforms of every member of a config.

    Precomputation may use all available memory, because `memory_budget` applies to training.

    Args:
        config_path: The config file.
        overrides: Values that replace those of the file, by dotted key.
        worker_count: The number of cases to run concurrently per process, or None for the default.
        executor: Runs the cases on threads or on dask workers.

    Raises:
        PipelineError: If training could not reuse the result, or a case fails or is too large.
    """
    overrides = {**(overrides or {}), "Trainer.Dataset.memory_budget": "auto"}
    config = (ensemble := load_ensemble(config_path, overrides)).config
    is_split_random = has_random_splits(config) and not config.Trainer.Dataset.split_indexfile
    for member in ensemble.members:
        # A later member reuses the volumes that an earlier one wrote with the same fitted values.
        data_module = ensemble.create_data_module(member)
        if config.is_seed_generated and is_split_random and data_module.chains != ensemble.chains:
            raise PipelineError(
                "Trainer.manual_seed is null, so the split and the transform arguments fitted on "
                "it would differ in each run. Set Trainer.manual_seed to a constant."
            )
        _precompute_member(ensemble, data_module, worker_count, executor)


@dataclass(frozen=True)
class _PrecomputeTask:
    """Writes the precomputed volumes of a case. It is pickled for dask workers."""

    volumes: PrecomputedVolumes
    patch_shape: Shape
    expected_directories: Mapping[str, Mapping[str, str]]
    """The directory names that training will look up, by case and destination group."""

    def write_case(
        self, get_case: Callable[[str], Case], case_name: str, report_progress: ProgressCallback
    ) -> None:
        directories = self.volumes.find_pending_directories(case := get_case(case_name))
        if not directories.items() <= self.expected_directories[case_name].items():
            raise FatalError(
                f"cache key mismatch for {format_names(directories)}: a worker has different code, "
                "or resolves paths in transform arguments to different files. Use absolute paths."
            )
        for group in directories:
            report_group_progress = divide_progress(report_progress, len(directories))
            self.volumes.write_volume(case, group, self.patch_shape, report_group_progress)

    @contextmanager
    def open_worker_task(self, groups: Any, config_directory: Path) -> Iterator[CaseTask[None]]:
        """Build the chains on a worker. `groups` has the fitted values, so no fit is rerun."""
        group_configs = TypeAdapter(SourceGroupConfigs).validate_python(groups)
        chains = build_chains(group_configs, ClassResolver(config_directory))
        budget_bytes, _ = get_available_memory()
        get_case = partial(self.volumes.open_case, chains=chains, budget_bytes=budget_bytes)
        yield partial(self.write_case, get_case)


def _precompute_member(
    ensemble: Ensemble, data_module: DataModule, worker_count: int | None, executor: Executor
) -> None:
    case_index, patch_config = ensemble.case_index, ensemble.config.Trainer.Dataset.Patch
    volumes, stores_by_case = PrecomputedVolumes(case_index), case_index.stores_by_case
    cases = {name: extractor.case for name, extractor in data_module.extractors.items()}
    if any(is_uri(store.path) for name in cases for store in stores_by_case[name]):
        logger.warning("Note: stores on S3 are not modified. Precompute before uploading a store.")
    directories = {name: volumes.find_pending_directories(case) for name, case in cases.items()}
    if not (directories := {name: groups for name, groups in directories.items() if groups}):
        return logger.info("Nothing to precompute: no chain has an expensive transform to store.")
    peak_bytes, name, group = max(
        (estimate_upstream_bytes(cases[name].get_output(group)) + WRITER_BYTES, name, group)
        for name, groups in directories.items()
        for group in groups
    )
    if (available_bytes := get_available_memory()[0]) < peak_bytes:
        raise PipelineError(
            f"case {name}: precomputing {group} would need {format_bytes(peak_bytes)}, and only "
            f"{format_bytes(available_bytes)} is available. Use a machine with more memory."
        )
    task = _PrecomputeTask(volumes, tuple(patch_config.patch_size), directories)
    groups = serialize_chains(data_module.chains)
    stores = [store for store in case_index.stores if directories.keys() & store.cases]
    stores = [store for store in stores if not is_uri(store.path)]
    with ExitStack() as stack:
        for store in {store.directory.resolve(): store for store in stores}.values():
            stack.enter_context(lock_directory(store.directory))
            store.scratch_directory.mkdir(exist_ok=True)
            stack.callback(shutil.rmtree, store.scratch_directory, ignore_errors=True)
        case_results = executor.map_cases(
            "Precomputing",
            list(directories),
            partial(task.write_case, cases.__getitem__),
            worker_count=worker_count,
            worker_limit=available_bytes // peak_bytes,
            shared_directory=stores[0].directory,
            task_factory=partial(task.open_worker_task, groups, ensemble.resolver.directory),
        )
    for store in stores:
        store.clear_cache()
    volume_count = sum(len(directories[name]) for name in case_results.results)
    logger.info("Precomputed %d volumes", volume_count)
    if case_results.errors:
        raise PipelineError(format_case_errors(case_results.errors, "could not be precomputed"))
