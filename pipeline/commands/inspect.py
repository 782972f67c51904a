"""The `pipeline inspect` command."""

__lazy_modules__ = [
    "pipeline.data.memory_plan",
    "pipeline.evaluation.data_report.page",
    "pipeline.exchange.summary",
    "pipeline.models.model_file",
    "pipeline.strategies.ensemble",
    "zipfile",
]

import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError, format_case_errors
from pipeline.data.memory_plan import MemoryPlan, log_memory_plan
from pipeline.evaluation.data_report.page import write_data_report
from pipeline.exchange.summary import log_model_summary
from pipeline.io.paths import parse_store_path, require_local_path
from pipeline.io.store.inspection import log_case_table, log_group_table, verify_store
from pipeline.io.store.store import Store
from pipeline.io.store.structure_summary import log_structure_table
from pipeline.models.model_file import ModelFile
from pipeline.strategies.ensemble import load_ensemble

logger = logging.getLogger(__name__)


def inspect(
    store: str | Path | None = None,
    *,
    verify: bool = False,
    report: str | Path | None = None,
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> "Store | ModelFile | MemoryPlan":
    """Print the cases of a store, the summary of a model file, or the memory plan of a config.

    Args:
        store: The path or S3 URI of a store, or the path of a model file, whose embedded code is
            not executed. Pass either `store` or `config`.
        verify: Whether to read every voxel of `store`, and mark corrupt cases for `prepare`.
        report: A directory in which to write report.html, a page with overlays of `store`, the
            distributions of its spacing, size, intensity and label volume, and its outliers.
        config: The path of a config file.
        overrides: Values that replace those of `config`, by dotted key.

    Returns:
        The store, the content of the model file, or the memory plan of the config's first member.

    Raises:
        PipelineError: If the arguments conflict, a case cannot be read, or the config is invalid.
    """
    if store is not None and config is None and not overrides:
        path = parse_store_path(store)
        if isinstance(path, Path) and _is_model_file(path):
            if verify or report is not None:
                raise PipelineError(f"--verify and --report require a store, but {path} is a model")
            return log_model_summary(path)
        report_directory = None if report is None else require_local_path(report)
        return _inspect_store(Store(path), verify, report_directory)
    if store is not None or config is None or verify or report is not None:
        raise PipelineError(
            "pass either a store or --config; --verify and --report require a store, and --set a "
            f"config (got {store=}, {config=}, {verify=}, {report=})"
        )
    ensemble = load_ensemble(config, overrides)
    data_module = ensemble.create_data_module(member := ensemble.members[0])
    member_text = f"Member 0 of {ensemble.model_count}: " if ensemble.model_count > 1 else ""
    split_text = f"{len(member.train)} training and {len(member.validation)} validation cases"
    grid = data_module.extractors[case_name := member.train[0]].grid
    logger.info("%s%s. After its transforms, %s has %s.", member_text, split_text, case_name, grid)
    log_memory_plan(data_module.memory_plan, ensemble.config.Trainer.Dataset)
    return data_module.memory_plan


def _is_model_file(path: Path) -> bool:
    """Return whether `path` is a torch archive, or has the extension of a model file."""
    return not path.is_dir() and (
        path.suffix.lower() in (".pth", ".pt") or zipfile.is_zipfile(path)
    )


def _inspect_store(store: Store, verify: bool, report_directory: Path | None) -> Store:
    errors = log_case_table(store) | (verify_store(store) if verify else {})
    logger.info("\n%s: %d cases", store.path, len(store.cases))
    readable_cases = [case for case in store.cases if case not in errors]
    log_group_table(store, readable_cases)
    log_structure_table(store, readable_cases)
    if report_directory is not None:
        errors |= write_data_report(store, report_directory, errors)
    if errors:
        summary = "cannot be read (`pipeline prepare` converts corrupt cases again)"
        raise PipelineError(format_case_errors(errors, summary))
    if verify:
        logger.info("Verified: all voxels match their stored digests.")
    return store
