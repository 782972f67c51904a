"""The `pipeline prepare` command."""

__lazy_modules__ = [
    "pipeline.commands.precompute",
    "pipeline.config.dataset_schema",
    "pipeline.config.loading",
    "pipeline.config.structures_file",
]

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.commands.precompute import precompute_config
from pipeline.config.dataset_schema import DatasetRoot
from pipeline.config.loading import load_config
from pipeline.config.structures_file import load_structure_rules
from pipeline.core.errors import PipelineError, format_case_errors
from pipeline.core.geometry import Shape
from pipeline.io.discovery.series_patterns import check_series_patterns
from pipeline.io.paths import parse_store_path, require_local_path
from pipeline.io.pet_units import require_common_unit
from pipeline.io.segmentations.rules import MissingStatus, StructureRules, check_missing_status
from pipeline.io.store.conversion import ConversionResult, convert_dataset, get_default_store_path
from pipeline.io.store.inspection import log_group_table
from pipeline.io.store.store import Store, is_store
from pipeline.io.store.structure_summary import log_structure_table
from pipeline.runtime.executors import open_executor

logger = logging.getLogger(__name__)


def prepare(
    source: str | Path | None = None,
    output: str | Path | None = None,
    *,
    labels: Collection[str] = (),
    images: Collection[str] = (),
    series: Mapping[str, str] | None = None,
    structures: str | Path | None = None,
    missing_structures: MissingStatus | None = None,
    suv: bool | None = None,
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Convert a directory of scans to a store, or update the cases of a store that changed.

    Args:
        source: The directory of scans. By default, the sources of `config` are converted.
        output: The directory of the store. The default is `<source>.zarr`.
        labels: The groups that are label maps, regardless of their names.
        images: The groups that are images, regardless of their names.
        series: For a DICOM export, the pattern that selects the series of each group, such as
            {"T2": "t2_tse*"}. By default, each modality is a group.
        structures: A YAML file that maps each structure to store to the names that denote it in
            RTSTRUCT, DICOM SEG, .seg.nrrd and mask files. By default, all names are stored.
        missing_structures: Whether a structure that a case lacks is "absent", or is "not-drawn"
            and therefore excluded from that case's loss and scores.
        suv: Whether DICOM PET is stored in SUV where its headers allow it, as opposed to the unit
            of its files. The default is the store's previous setting, and true for a new store.
        config: A config file. Chunks are sized for its patch, and the expensive parts of its
            transform chains are precomputed.
        overrides: Values that replace those of `config`, by dotted key.
        workers: The number of cases that each process converts concurrently.
        scheduler: The address or the file of a dask scheduler, whose workers convert the cases.
        overwrite: Whether to remove or replace cases and groups that the source cannot reproduce,
            or that a running `train` reads.

    Returns:
        The path of the store, or of the first store if `config` lists several.

    Raises:
        PipelineError: If an argument is invalid, or a case fails. The other cases of that store
            are converted first.
    """
    check_missing_status(missing_structures)
    rules_by_name = load_structure_rules(Path(structures)) if structures is not None else {}
    structure_rules = StructureRules(rules_by_name, missing_structures)
    check_series_patterns(series or {})
    patch_shape: Shape = ()
    config_stores: dict[Path, Path | None] = {}
    if config is not None:
        dataset_config = load_config(Path(config), overrides).Trainer.Dataset
        patch_shape = tuple(dataset_config.Patch.patch_size)
        config_stores = _find_local_stores(dataset_config.dataset_filenames)
    elif source is None or overrides:
        raise PipelineError("pass a directory of scans or --config; --set requires --config")
    if source is not None:
        source = require_local_path(source)
        sources = {require_local_path(output) if output else get_default_store_path(source): source}
    elif output is not None:
        raise PipelineError(f"--output {output} requires a source directory of scans")
    elif not config_stores:
        raise PipelineError(f"{config} reads only from S3. Pass the directory of scans to prepare.")
    else:
        sources = {store_path: path for store_path, path in config_stores.items() if path}
    if (series or suv is not None or structure_rules != StructureRules()) and not sources:
        raise PipelineError(
            "--series, --suv, --structures and --missing-structures require a directory of scans"
        )
    with open_executor(scheduler) as executor:
        for store_path, source_path in sources.items():
            start_time = time.perf_counter()
            conversion = convert_dataset(
                source_path,
                store_path,
                labels,
                images,
                patch_shape,
                workers,
                executor,
                overwrite,
                structure_rules=structure_rules,
                series_patterns=series,
                use_suv=suv,
            )
            _log_conversion(conversion, time.perf_counter() - start_time)
            if errors_by_case := conversion.errors_by_case:
                raise PipelineError(format_case_errors(errors_by_case, "could not be prepared"))
        if config is not None:
            if source is None or next(iter(sources)).resolve() in map(Path.resolve, config_stores):
                precompute_config(Path(config), overrides, workers, executor)
            else:
                logger.warning("Nothing was precomputed: %s refers to other stores.", config)
    return next(iter(sources or config_stores))


def _find_local_stores(roots: Sequence[str]) -> dict[Path, Path | None]:
    """Map the store of each local root to its source directory, or to None if it has no source."""
    sources_by_store: dict[Path, Path | None] = {}
    paths = (parse_store_path(DatasetRoot.from_string(root).path) for root in roots)
    for path in (path for path in paths if isinstance(path, Path)):
        if is_store(path):
            sources_by_store[path] = Store(path).source
        elif path.suffix == ".zarr":
            sources_by_store[path] = path.with_suffix("") if path.with_suffix("").is_dir() else None
        else:
            sources_by_store[get_default_store_path(path)] = path
    return sources_by_store


def _log_conversion(conversion: ConversionResult, elapsed_seconds: float) -> None:
    case_lists = conversion.converted_cases, conversion.unchanged_cases, conversion.errors_by_case
    message = "%s: %d converted, %d unchanged, %d failed, in %.1f s"
    logger.info(message, conversion.store.path, *map(len, case_lists), elapsed_seconds)
    store, cases = conversion.store, conversion.converted_cases + conversion.unchanged_cases
    log_group_table(store, cases)
    log_structure_table(store, sorted(cases))
    for warning in conversion.warnings:
        logger.warning("%s", warning)
    for group in sorted({group for case in cases for group in store.list_groups(case)}):
        try:
            require_common_unit(group, store.get_image_metadata(cases, group))
        except PipelineError as error:  # The user may not train on this group or on all cases.
            logger.warning("Note: %s", error)
    try:
        pairs = ((case, group) for case in sorted(cases) for group in store.list_groups(case))
        store.check_missing_structures(pairs)
    except PipelineError as error:  # The store can be inspected before the user decides.
        logger.warning("%s", error)
