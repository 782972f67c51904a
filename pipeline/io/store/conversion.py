"""Converting a directory of scans to a store."""

import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import CorruptDataError, PipelineError, escape_line, format_names
from pipeline.core.geometry import Shape
from pipeline.core.volume import Role
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.layouts import SUPPORTED_LAYOUTS_HINT, discover_dataset
from pipeline.io.discovery.naming import check_not_label_like, infer_role, parse_role_options
from pipeline.io.discovery.series_patterns import SeriesPatterns
from pipeline.io.discovery.unused_files import describe_unused_files
from pipeline.io.files import (
    check_output_directory,
    list_visible_entries,
    lock_directory,
    read_json,
    remove_path,
)
from pipeline.io.label_checks import check_declared_labels, check_label_geometry
from pipeline.io.pet_units import UNCONVERTED, convert_pet_values, get_unit, is_converted
from pipeline.io.segmentations.rules import StructureRules
from pipeline.io.store.access import check_regular_entries
from pipeline.io.store.comparison import compute_file_fingerprint, describe_reader_mismatch
from pipeline.io.store.metadata import write_group_attributes
from pipeline.io.store.replacement import (
    check_no_readers,
    check_replacement,
    list_case_groups,
    replace_case,
)
from pipeline.io.store.store import (
    CORRUPT_MARKER,
    OUTDATED_MARKER,
    SCRATCH_NAME,
    Store,
    compute_source_key,
    is_store,
)
from pipeline.io.store.structures import StructureSurvey, survey_structures
from pipeline.io.store.volume import StoredVolume
from pipeline.io.store.writer import (
    DEFAULT_PATCH_SHAPE,
    InvalidLabelMapError,
    compute_chunk_shape,
    has_all_shards,
    write_stored_volume,
)
from pipeline.runtime.executors import (
    Executor,
    ProgressCallback,
    ThreadExecutor,
    divide_progress,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConversionResult:
    """The outcome of `convert_dataset`."""

    store: Store
    converted_cases: list[str]
    unchanged_cases: list[str]
    errors_by_case: dict[str, str]
    warnings: list[str]
    """The warnings of discovery and conversion, such as unused files or removed cases."""


def get_default_store_path(source_path: Path) -> Path:
    """Return `<source_path>.zarr`. For a symbolic link, this is a sibling of the link."""
    source_path = Path(os.path.abspath(source_path))  # noqa: PTH100 - Links stay unresolved.
    return source_path.with_name(f"{source_path.name}.zarr")


def convert_dataset(
    source_path: Path,
    store_path: Path,
    label_groups: Collection[str] = (),
    image_groups: Collection[str] = (),
    patch_shape: Shape | None = None,
    worker_count: int | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
    wait_for_lock: bool = False,
    structure_rules: StructureRules | None = None,
    series_patterns: SeriesPatterns | None = None,
    use_suv: bool | None = None,
) -> ConversionResult:
    """Create or update a store, converting only the cases that are new or have changed.

    The store records the declared roles, `patch_shape`, `structure_rules`, `series_patterns` and
    `use_suv` as the defaults of later calls.

    Args:
        source_path: The directory of scans.
        store_path: The directory of the store.
        label_groups: The groups that are label maps, regardless of their names.
        image_groups: The groups that are images, regardless of their names.
        patch_shape: The patch shape, which the chunks must divide.
        worker_count: The number of cases that each process converts concurrently.
        executor: The executor that converts the cases. The default uses local threads.
        overwrite: Whether to remove or replace volumes that the source cannot reproduce, or that
            a running `train` reads.
        wait_for_lock: Whether to wait for another writer of the store instead of raising.
        structure_rules: The named structures to select, and the status of those that a case lacks.
        series_patterns: The series to select in a DICOM export.
        use_suv: Whether DICOM PET is stored in SUV if possible. For a new store, it is by default.

    Returns:
        The store and the outcome of each case. A case that fails does not raise an exception.

    Raises:
        PipelineError: If the source has no cases, or the store cannot or must not be modified.
    """
    if is_store(source_path):
        raise PipelineError(f"{source_path} is already a store")
    executor = executor or ThreadExecutor()
    if not series_patterns:
        with suppress(PipelineError):  # The store is new, or its error is reported below.
            series_patterns = Store(store_path).series_patterns
    # Remote workers have a different working directory, so they need absolute paths.
    root_directory = source_path.absolute() if executor.is_remote else source_path
    dataset = discover_dataset(root_directory, series_patterns)
    dataset.warnings += describe_unused_files(dataset)
    if not dataset.cases:
        raise PipelineError(f"{source_path} contains no cases. {SUPPORTED_LAYOUTS_HINT}")
    for case in dataset.cases:  # The name of a case in an export may be a hash.
        paths = (sources[0] for sources in dataset.files[case].values())
        logger.debug("Case %s: %s", escape_line(case), format_names(paths))
    groups = sorted({group for case in dataset.cases for group in dataset.list_groups(case)})
    declared_roles = parse_role_options(groups, label_groups, image_groups)
    for group in set(image_groups).intersection(dataset.list_structure_groups()):
        raise PipelineError(f"--image {group}: the group consists of named structures")
    if {case.lower() for case in dataset.cases} & {"images", "labels", "masks", "imagests"}:
        raise PipelineError(
            f"{source_path} has directories of groups, not of cases. {SUPPORTED_LAYOUTS_HINT}"
        )
    rules = structure_rules or StructureRules()
    if rules != StructureRules() and not dataset.list_structure_groups():
        raise PipelineError(
            f"--structures and --missing-structures require named structures, and {source_path} "
            "has no RTSTRUCT, DICOM SEG or .seg.nrrd file, and no directory of masks"
        )
    check_regular_entries(store_path, recursive=False)
    _open_existing_store(store_path)  # Reject an unrelated directory before creating a lock file.
    try:
        store_path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PipelineError(
            f"cannot create {store_path}: {error.strerror}. Run `pipeline prepare {source_path} "
            "--output STORE` with a writable path."
        ) from None
    directory = store_path.absolute() if executor.is_remote else store_path
    with lock_directory(store_path, wait_for_lock), _use_scratch(directory) as scratch_directory:
        check_regular_entries(store_path)
        # Without the root metadata, any directory may be a case.
        cases = {path.name for path in list_visible_entries(store_path)}
        if existing_store := _open_existing_store(store_path):
            cases = {*existing_store.cases, *dataset.cases}
            declared_roles = existing_store.declared_roles | declared_roles
            patch_shape = patch_shape or existing_store.patch_shape
            rules = rules.apply_defaults(existing_store.structure_rules)
            use_suv = existing_store.uses_suv if use_suv is None else use_suv
            if use_suv != existing_store.uses_suv:
                dataset.warnings.append("The unit of PET changes, so rerun `init` and `train`.")
                if not overwrite:
                    check_no_readers(dataset, store_path, lambda: ["the unit of PET"])
        roles = dataset.roles | declared_roles
        groups_by_case = {case: list_case_groups(store_path / case) for case in sorted(cases)}
        stored_groups = {case: groups for case, groups in groups_by_case.items() if groups}
        if not overwrite:
            check_replacement(
                dataset, store_path, existing_store, stored_groups, roles, worker_count
            )
        survey = survey_structures(
            dataset, rules, existing_store, scratch_directory, executor, worker_count
        )
        dataset.warnings += survey.warnings
        relabeled_cases = survey.list_relabeled_cases(store_path)
        if not overwrite:
            check_no_readers(dataset, store_path, lambda: relabeled_cases)
        # If the conversion is interrupted, these cases must not be read with the new root.
        _mark_outdated(store_path, relabeled_cases)
        removed_cases = sorted(stored_groups.keys() - dataset.files.keys())
        for case in removed_cases:
            remove_path(store_path / case)
        real_path = source_path.resolve()
        root_record = {
            "cases": dataset.cases,
            "source": [os.path.relpath(real_path, store_path.resolve()), str(real_path)],
            "source_key": compute_source_key(store_path, source_path),
            "roles": declared_roles,
            "patch": patch_shape or DEFAULT_PATCH_SHAPE,
            "label_names": dataset.label_names,
            "regions": dataset.regions,
            "regions_class_order": dataset.regions_class_order,
            "modalities": dataset.modalities,
            "suv": use_suv is not False,
            "structures": {group: table.to_record() for group, table in survey.tables.items()},
            "structure_rules": rules.to_record(),
            "series": dict(series_patterns or {}),
        }
        write_group_attributes(store_path, root_record)
        store, expected_groups = Store(directory), dataset.compute_expected_groups()
        converter = _CaseConverter(dataset, store, roles, expected_groups, survey)
        stale_cases = [case for case in dataset.cases if not converter.is_up_to_date(case)]
        logger.debug("Cases to convert: %s", format_names(stale_cases))
        mismatches = {case: converter.describe_mismatch(case) for case in stale_cases}
        errors = converter.convert_cases(stale_cases, executor, worker_count) if stale_cases else {}
    converted_cases = [case for case in stale_cases if case not in errors]
    if corrected_cases := [case for case in converted_cases if mismatches[case]]:
        dataset.warnings.append(
            "Corrected the geometry or values that an earlier release stored for "
            f"{format_names(corrected_cases, 3)}. {mismatches[corrected_cases[0]]}. "
            "Rerun `init` and `train` if they used these cases."
        )
    if removed_cases:
        case_names = format_names(removed_cases)
        dataset.warnings.append(f"Removed the cases that {source_path} lacks: {case_names}.")
    unchanged_cases = sorted(set(dataset.cases) - set(stale_cases))
    return ConversionResult(store, converted_cases, unchanged_cases, errors, dataset.warnings)


@contextmanager
def _use_scratch(store_path: Path) -> Iterator[Path]:
    """Yield the path of the scratch directory, which is removed before and after the block."""
    shutil.rmtree(scratch_directory := store_path / SCRATCH_NAME, ignore_errors=True)
    try:
        yield scratch_directory
    finally:
        shutil.rmtree(scratch_directory, ignore_errors=True)


def _mark_outdated(store_path: Path, cases: Iterable[str]) -> None:
    for case in cases:
        with suppress(FileNotFoundError):  # The case has no earlier copy.
            (store_path / case / OUTDATED_MARKER).touch()


def _open_existing_store(store_path: Path) -> Store | None:
    """Return None for a new store, or one whose root zarr.json is missing or corrupt."""
    try:
        check_output_directory(store_path, "zarr.json")
        return Store(store_path) if (store_path / "zarr.json").exists() else None
    except PipelineError as error:
        if isinstance(error, CorruptDataError) or not (store_path / "zarr.json").exists():
            for directory in list_visible_entries(store_path) if store_path.is_dir() else ():
                with suppress(PipelineError, LookupError, TypeError):
                    if "groups" in read_json(directory / "zarr.json")["attributes"]["pipeline"]:
                        return None
        raise


@dataclass(frozen=True)
class _CaseConverter:
    """Converts the cases of `dataset` into `store`. It is pickled for remote workers."""

    dataset: SourceDataset
    store: Store
    roles: Mapping[str, Role]
    expected_groups: set[str]
    survey: StructureSurvey

    def is_up_to_date(self, case: str) -> bool:
        def is_group_up_to_date(group: str) -> bool:
            volume, group_directory = self.store.get_volume(case, group), case_directory / group
            source = self.dataset.get_source(case, group)
            return (
                volume.fingerprint == compute_file_fingerprint(source)
                and volume.role == (infer_role(group, self.roles) or "image")
                and has_all_shards(volume, group_directory)
                and volume.chunk_shape == compute_chunk_shape(self.store.patch_shape, volume)
                and not describe_reader_mismatch(volume, source)
                and (volume.role == "label" or self._has_expected_unit(case, group))
                and self.survey.is_up_to_date(case, group, volume)
            )

        case_directory = self.store.directory / case
        with suppress(PipelineError, OSError):  # Conversion corrects or reports the error.
            self.dataset.check_case_is_valid(case)
            groups = self.dataset.list_groups(case)
            is_corrupt = (case_directory / CORRUPT_MARKER).exists()
            has_same_groups = not is_corrupt and self.store.list_groups(case) == groups
            if has_same_groups and all(map(is_group_up_to_date, groups)):
                volumes = {group: self.store.get_volume(case, group) for group in groups}
                self._check_labels(case, volumes)
                return True
        return False

    def _has_expected_unit(self, case: str, group: str) -> bool:
        if get_unit(metadata := self.store.get_metadata(case, group)) == UNCONVERTED:
            return not self.store.uses_suv
        return metadata.suv_factor is None or is_converted(metadata) == self.store.uses_suv

    def describe_mismatch(self, case: str) -> str | None:
        """Describe the first group of `case` that is stored with incorrect geometry or values."""
        with suppress(PipelineError, OSError):  # The case is new, or conversion reports the error.
            for group in list_case_groups(self.store.directory / case):
                volume = StoredVolume(self.store.directory / case / group)
                if mismatch := describe_reader_mismatch(
                    volume, self.dataset.get_source(case, group)
                ):
                    return f"{case}/{group} was {mismatch}"
        return None

    def convert_cases(
        self, cases: list[str], executor: Executor, worker_count: int | None
    ) -> dict[str, str]:
        """Convert `cases` in parallel, and return the error of each case that failed."""
        directory, task = self.store.directory, self.convert_case
        self.store.scratch_directory.mkdir(exist_ok=True)
        errors_by_case = executor.map_cases(
            "Preparing", cases, task, worker_count=worker_count, shared_directory=directory
        ).errors
        _mark_outdated(directory, errors_by_case)
        self.store.clear_cache()
        return errors_by_case

    def convert_case(self, case: str, report_progress: ProgressCallback) -> None:
        """Write `case` to a temporary directory, check it, and publish it by a rename."""
        groups = self.dataset.list_groups(case)
        self.dataset.check_case_is_valid(case)
        if case in self.survey.errors_by_case:
            raise PipelineError(self.survey.errors_by_case[case])
        if missing_groups := sorted(self.expected_groups - set(groups)):
            raise PipelineError(
                f"no scan for {format_names(missing_groups)}, which the other cases have or "
                "dataset.json declares"
            )
        with tempfile.TemporaryDirectory(dir=self.store.scratch_directory) as temporary_directory:
            new_path = Path(temporary_directory, "new")
            report_group_progress = divide_progress(report_progress, len(groups))
            for group in groups:
                self._convert_group(case, group, new_path / group, report_group_progress)
            self._check_labels(case, {group: StoredVolume(new_path / group) for group in groups})
            write_group_attributes(new_path, {"groups": groups})
            report_progress(0)  # Raise on cancellation, before the store is modified.
            replace_case(self.store.directory / case, new_path, Path(temporary_directory, "old"))

    def _convert_group(
        self, case: str, group: str, directory: Path, report_progress: ProgressCallback
    ) -> None:
        source, role = self.dataset.get_source(case, group), infer_role(group, self.roles)
        patch_shape, scratch_directory = self.store.patch_shape, self.store.scratch_directory
        if group in self.survey.tables:
            return self.survey.write_label_map(case, group, directory, patch_shape, report_progress)
        # The fingerprint is computed first, so that the next run detects a concurrent change.
        fingerprint = compute_file_fingerprint(source)
        with self.dataset.open_volume(case, group, role or "image", scratch_directory) as scan:
            volume = convert_pet_values(scan, self.store.uses_suv and scan.role == "image")
            if role is None:
                check_not_label_like(group, volume)
            try:
                write_stored_volume(volume, directory, patch_shape, fingerprint, report_progress)
            except InvalidLabelMapError as error:
                raise PipelineError(
                    f"{source} is treated as a label map, but {error}. "
                    f"If the group is an image, pass --image {group}."
                ) from None

    def _check_labels(self, case: str, volumes: Mapping[str, StoredVolume]) -> None:
        for group, volume in volumes.items():
            check_declared_labels(self.dataset, group, volume)
        paths = (str(self.dataset.get_scan_path(case, group)) for group in volumes)
        check_label_geometry(dict(zip(paths, volumes.values(), strict=True)))
