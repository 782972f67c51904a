"""Replacing the cases of a store, without losing volumes that its source cannot reproduce."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import CorruptDataError, PipelineError, format_names
from pipeline.core.volume import Role
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.naming import infer_role
from pipeline.io.files import (
    has_readers,
    list_visible_entries,
)
from pipeline.io.store.access import check_entry_names
from pipeline.io.store.comparison import (
    describe_reader_mismatch,
    has_common_scan,
    is_unchanged,
)
from pipeline.io.store.metadata import read_group_attributes
from pipeline.io.store.store import (
    CORRUPT_MARKER,
    OUTDATED_MARKER,
    Store,
)
from pipeline.io.store.volume import StoredVolume
from pipeline.runtime.executors import (
    MAX_WORKERS,
    ProgressCallback,
    ThreadExecutor,
)

_PRECOMPUTED_NAME_PATTERN = re.compile(r".+@[0-9a-f]{16}")


def check_replacement(
    dataset: SourceDataset,
    store_path: Path,
    existing_store: Store | None,
    stored_groups: Mapping[str, list[str]],
    roles: Mapping[str, Role],
    worker_count: int | None,
) -> None:
    """Reject a conversion that would delete stored volumes, or change any that `train` reads."""
    command = _format_overwrite_command(dataset, store_path)
    missing_names = [case for case in stored_groups if case not in dataset.files]
    for case, groups in stored_groups.items():
        source_groups = dataset.files.get(case, groups)
        missing_names += [f"{case}/{group}" for group in groups if group not in source_groups]
    if missing_names:
        raise PipelineError(
            f"{store_path} has {format_names(missing_names)}, which {dataset.path} no longer has. "
            "Restore the scans, prepare into another store with --output, or remove them with "
            f"{command}."
        )

    def has_volume_changed(case: str, group: str) -> bool:
        try:
            volume = StoredVolume(store_path / case / group)
        except CorruptDataError:
            return False
        source = dataset.get_source(case, group)
        has_valid_grid = not describe_reader_mismatch(volume, source)
        has_same_role = volume.role == (infer_role(group, roles) or "image")
        return not (has_same_role and is_unchanged(volume, source, compare_grids=has_valid_grid))

    def compare_case(case: str, report_progress: ProgressCallback) -> list[str]:
        groups = [group for group in stored_groups[case] if has_volume_changed(case, group)]
        report_progress(1)
        return [f"{case}/{group}" for group in groups]

    def list_changes(cases: Sequence[str]) -> list[str]:
        comparison = ThreadExecutor().map_cases(
            "Comparing", cases, compare_case, worker_count=worker_count, worker_limit=MAX_WORKERS
        )
        return sorted(itertools.chain(comparison.errors, *comparison.results.values()))

    difference, volume_count = None, sum(map(len, stored_groups.values()))
    if existing_store is None or dataset.path.resolve() not in existing_store.list_source_paths():
        if changes := list_changes(list(stored_groups)):
            difference = f"{format_names(changes)} would change"
    # With one volume, a modified file cannot be distinguished from another dataset.
    elif volume_count > 1 and not has_common_scan(dataset, store_path, stored_groups):
        difference = "they have no scan in common"
    if difference:
        raise PipelineError(
            f"{store_path} was prepared from another dataset than {dataset.path}: {difference}. "
            f"Prepare into another store with --output, or replace its cases with {command}."
        )
    valid_cases = [
        case for case in stored_groups if not (store_path / case / OUTDATED_MARKER).exists()
    ]
    check_no_readers(dataset, store_path, lambda: list_changes(valid_cases))


def check_no_readers(
    dataset: SourceDataset, store_path: Path, list_changes: Callable[[], Sequence[str]]
) -> None:
    if has_readers(store_path) and (changes := list_changes()):
        command = _format_overwrite_command(dataset, store_path)
        raise PipelineError(
            f"a running `pipeline train` reads {store_path}, in which {format_names(changes)} "
            "would change. Wait until it ends, or prepare into another store with --output. "
            f"{command} replaces them now, and that run then fails if it reads them."
        )


def _format_overwrite_command(dataset: SourceDataset, store_path: Path) -> str:
    return f"`pipeline prepare {dataset.path} --output {store_path} -y`"


def replace_case(case_path: Path, new_path: Path, backup_path: Path) -> None:
    """Move the directory `new_path` to `case_path`, and the directory there to `backup_path`.

    Valid precomputed volumes, and files that `prepare` did not write, are preserved.
    """
    preserved_names = []
    if case_path.exists():
        groups = list_case_groups(case_path)
        is_precomputed_valid = _has_same_volumes(case_path, new_path, groups)
        preserved_names = [
            path.name
            for path in (list_visible_entries(case_path) if case_path.is_dir() else ())
            if path.name not in groups and not (new_path / path.name).exists()
            if is_precomputed_valid or not _PRECOMPUTED_NAME_PATTERN.fullmatch(path.name)
        ]
        case_path.rename(backup_path)
    new_path.rename(case_path)
    for name in preserved_names:
        (backup_path / name).rename(case_path / name)


def _has_same_volumes(old_path: Path, new_path: Path, groups: Collection[str]) -> bool:
    """Return whether two copies of a case have identical `groups`.

    The result is False if `old_path` is marked as corrupt, as precomputed volumes may be too.
    """
    with suppress(PipelineError):
        return not (old_path / CORRUPT_MARKER).exists() and all(
            StoredVolume(old_path / group).identity == StoredVolume(new_path / group).identity
            for group in groups
        )
    return False


def list_case_groups(directory: Path) -> list[str]:
    """Return a case's groups, even if it is marked as outdated or its attributes are corrupt."""
    with suppress(PipelineError, KeyError):
        return check_entry_names(read_group_attributes(directory)["groups"], directory)
    entry_names = sorted(path.parent.name for path in directory.glob("[!.]*/zarr.json"))
    return [name for name in entry_names if not _PRECOMPUTED_NAME_PATTERN.fullmatch(name)]
