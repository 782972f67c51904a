"""An open store: its cases, its volumes and its source."""

import hashlib
import os
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError, add_error_context, format_names, suggest_name
from pipeline.core.volume import Role, SourceMetadata, Volume
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.layouts import discover_dataset
from pipeline.io.formats.ome_zarr import is_ome_zarr_image
from pipeline.io.formats.registry import (
    can_have_metadata,
    read_header,
)
from pipeline.io.label_checks import check_declared_labels
from pipeline.io.paths import S3Path, StorePath, require_local_path
from pipeline.io.segmentations.label_table import StructureTable
from pipeline.io.segmentations.rules import (
    StatusesByName,
    StructureRules,
    describe_undeclared_structures,
    normalize_structure_name,
)
from pipeline.io.sources import ScanSource, Source, StructureSource
from pipeline.io.store.access import (
    StoreUnreachableError,
    check_entry_names,
    check_regular_entries,
    has_remote_group,
    list_entry_names,
)
from pipeline.io.store.comparison import (
    compute_file_fingerprint,
    describe_reader_mismatch,
    has_common_scan,
    is_unchanged,
)
from pipeline.io.store.metadata import read_group_attributes
from pipeline.io.store.volume import StoredVolume

CORRUPT_MARKER = ".damaged"
"""The file that marks the directory of a case that failed verification."""
OUTDATED_MARKER = ".superseded"
"""The file that marks the directory of a case whose newer scans could not be converted."""
SCRATCH_NAME = ".partial"
_MAX_CONCURRENT_REQUESTS = 32
_LAYOUT_ENTRY_NAMES = ("imagesTr", "dataset.json", "images", "dataset_description.json", "DICOMDIR")


def is_store(path: StorePath) -> bool:
    """Return whether `path` names a store. An S3 URI always does."""
    if isinstance(path, S3Path):
        return True
    return (path / "zarr.json").is_file() and not is_ome_zarr_image(path)


def compute_source_key(store_path: Path, source_directory: Path) -> str:
    """Return a hash that binds a store to its source, and that cannot be forged remotely."""
    key_fields = [store_path.stat().st_ino, str(source_directory.resolve())]
    return hashlib.sha256(repr(key_fields).encode()).hexdigest()[:32]


class Store:
    """A prepared dataset, on a file system or on S3.

    Case metadata is cached, and a pickled copy opens only volumes with the same identities.
    Code that modifies the store must then call `clear_cache`.

    Args:
        path: The root directory or the URI of the store.

    Attributes:
        cases: All cases of the source, including failed cases, which raise an error on access.
        regions: The regions of dataset.json, or None if the store's format has no record of them.
        structure_tables: The label values of each group that was drawn from named structures.

    Raises:
        PipelineError: If `path` is not the root of a valid store.
    """

    def __init__(self, path: StorePath) -> None:
        if not (has_remote_group(path) if isinstance(path, S3Path) else is_store(path)):
            raise PipelineError(f"{path} is not a store. Create one with `pipeline prepare`.")
        check_regular_entries(path, recursive=False)
        record = read_group_attributes(path)
        if "cases" not in record:
            raise PipelineError(f"{path} is inside a store; pass the store's root directory")
        self.path = path
        self.cases = check_entry_names(record["cases"], path)
        self.declared_roles: dict[str, Role] = record["roles"]
        self.label_names: dict[str, str] = record["label_names"]
        self.regions: dict[str, list[int]] | None = record["regions"]
        self.regions_class_order: list[int | None] = record["regions_class_order"]
        self.modalities: dict[str, str] = record.get("modalities", {})
        self.structure_tables = {
            group: StructureTable.from_record(table)
            for group, table in record["structures"].items()
        }
        self.uses_suv: bool = record["suv"]
        self.structure_rules = StructureRules.from_record(record["structure_rules"])
        self.series_patterns: dict[str, str] = record["series"]
        self.patch_shape: tuple[int, ...] = tuple(record["patch"])
        self._source_paths: list[str] = record["source"]
        self._source_key: str | None = record.get("source_key")
        self.clear_cache()

    def clear_cache(self) -> None:
        self._entries: dict[str, tuple[list[str], list[str]]] = {}
        self._volumes: dict[tuple[str, str], StoredVolume] = {}
        self._identities: dict[tuple[str, str], str] = {}
        self._source_metadata: dict[tuple[str, str], SourceMetadata] = {}
        self._unchanged_keys: set[tuple[str, str, str]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entries": {}, "_volumes": {}}

    @property
    def directory(self) -> Path:
        """The local path of the store, for writing. A store on S3 raises `PipelineError`."""
        return require_local_path(self.path)

    @property
    def scratch_directory(self) -> Path:
        """The directory in which the holder of the writer lock builds new entries."""
        return self.directory / SCRATCH_NAME

    @property
    def source(self) -> Path | None:
        """The directory of the source dataset, or None if it cannot be found."""
        return next(filter(self._is_source, self.list_source_paths()), None)

    @property
    def description(self) -> "SourceDataset | Store":
        """The declarations of dataset.json: those in the source if it is found, else the stored.

        The source has later edits, and the keys that an earlier format did not store.
        """
        dataset = self._source_dataset
        return dataset if dataset and (dataset.label_names or dataset.modalities) else self

    def list_source_paths(self) -> list[Path]:
        """Return the recorded paths of the source, which are untrusted input."""
        paths = [Path(path) for path in self._source_paths if "\0" not in path]
        if isinstance(self.path, S3Path):
            return paths[-1:]
        return list(dict.fromkeys(Path(os.path.realpath(self.path / path)) for path in paths))

    def list_groups(self, case: str) -> list[str]:
        return self._get_entries(case)[0]

    def list_precomputed(self, case: str) -> list[str]:
        """Return the `<group>@<key>` names of the precomputed volumes of `case`."""
        return self._get_entries(case)[1]

    def get_volume(self, case: str, group: str) -> StoredVolume:
        """Return the volume of a group, or the precomputed volume with that name."""
        if (case, group) not in self._volumes:
            if group not in (groups := self.list_groups(case)) + self.list_precomputed(case):
                hint = suggest_name(group, groups)
                raise PipelineError(f"{self.path} has no group '{group}'. {hint}")
            volume = StoredVolume(self.path / case / group)
            volume.check_identity(self._identities.setdefault((case, group), volume.identity))
            if table := self.structure_tables.get(group):
                statuses = self._get_missing_statuses(case, volume, table)
                volume.undrawn_labels = table.find_undrawn_labels(statuses)
                volume.labels_by_structure = table.labels_by_structure
            self._volumes[case, group] = volume
        return self._volumes[case, group]

    def get_label_names(self, group: str) -> dict[str, str]:
        """Return the names of the values of `group`: those of its structures or of dataset.json."""
        table = self.structure_tables.get(group)
        return table.label_names if table else self.label_names

    def list_missing_structures(
        self, case: str, group: str, names: Iterable[str] | None = None
    ) -> StatusesByName:
        """Return each of `names` that `case` lacks. The default is the structures of `group`."""
        if not (table := self.structure_tables.get(group)):
            return {}
        return self._get_missing_statuses(case, self.get_volume(case, group), table, names)

    def check_missing_structures(self, case_group_pairs: Iterable[tuple[str, str]]) -> None:
        """Reject a volume that lacks a structure, unless that is declared absent or not drawn."""
        statuses_by_volume = {
            f"{case}/{group}": self.list_missing_structures(case, group)
            for case, group in case_group_pairs
        }
        if description := describe_undeclared_structures(statuses_by_volume):
            raise PipelineError(
                f"Some cases lack a structure that others have: {description}. Before "
                f"training on {self.path}, run `pipeline prepare` with "
                "`--missing-structures absent` if the scans do not contain it, or "
                "`--missing-structures not-drawn` to exclude it from the loss and the scores of "
                "those cases. `--structures FILE` selects structures, merges synonyms, and "
                "declares this for each structure."
            )

    def get_volumes(self, case: str) -> dict[str, StoredVolume]:
        """Return the volumes of `case` by name: first its groups, then precomputed volumes."""
        volume_names = self.list_groups(case) + self.list_precomputed(case)
        return {name: self.get_volume(case, name) for name in volume_names}

    def open_volume(
        self, case: str, group: str, role: Role, scratch_directory: Path
    ) -> AbstractContextManager[Volume]:
        """Return a volume through the interface of `SourceDataset.open_volume`."""
        volume = self.get_volume(case, group)
        if volume.role != role:
            raise PipelineError(
                f"{self.path} has '{group}' as {volume.role}; prepare it with --{role} {group}"
            )
        return nullcontext(volume)

    def prefetch_metadata(self, cases: Iterable[str], groups: Container[str] | None = None) -> None:
        """Open volumes on S3 concurrently. An invalid volume raises only when it is used."""

        def open_case(case: str) -> None:
            try:
                for volume_name in self.list_groups(case) + self.list_precomputed(case):
                    if groups is None or volume_name.partition("@")[0] in groups:
                        self.get_volume(case, volume_name)
            except StoreUnreachableError:
                raise
            except PipelineError:
                pass

        if isinstance(self.path, S3Path):
            with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
                list(executor.map(open_case, cases))

    def get_metadata(self, case: str, group: str) -> SourceMetadata:
        """Return the source metadata of a volume.

        Format 1 stores none, so it is read from the source, if that is present and unchanged.
        """
        if (volume := self.get_volume(case, group)).has_metadata:
            return volume.metadata
        if (case, group) not in self._source_metadata:
            metadata, file_name = volume.metadata, self.get_source_file_name(case, group)
            if can_have_metadata(file_name, volume.grid):
                with suppress(PipelineError, OSError):  # `check_up_to_date` reports these errors.
                    if path := self.find_source_scan(case, group):
                        metadata = read_header(path).metadata
            self._source_metadata[case, group] = metadata
        return self._source_metadata[case, group]

    def find_source_scan(self, case: str, group: str) -> ScanSource | None:
        """Return the scan from which a volume was converted, if it is present and unchanged."""
        if (dataset := self._source_dataset) and group in dataset.files.get(case, ()):
            with suppress(PipelineError, OSError):
                scan = dataset.get_source(case, group)
                if not isinstance(scan, StructureSource) and self._is_unchanged(case, group, scan):
                    return scan
        return None

    def get_image_metadata(self, cases: Iterable[str], group: str) -> dict[str, SourceMetadata]:
        """Return the source metadata of each of `cases` that has `group` as an image."""
        return {
            case: self.get_metadata(case, group)
            for case in cases
            if group in self.list_groups(case) and self.get_volume(case, group).role == "image"
        }

    def get_source_file_name(self, case: str, group: str) -> Path:
        """Return the file name of the scan from which a volume was converted."""
        return Path(Path(self.get_volume(case, group).fingerprint["name"]).name)

    def check_up_to_date(self, case_group_pairs: Iterable[tuple[str, str]]) -> None:
        """Reject the store if its source can be found and has changed.

        Args:
            case_group_pairs: The volumes whose voxels and geometry are compared. The list of
                cases and the label names are always compared.
        """
        if (source := self.source) is None or not (dataset := self._discover_source(source)).cases:
            return
        hint = f"Run `pipeline prepare {source} --output {self.path}`."
        if isinstance(self.path, S3Path):
            hint = f"Prepare {source} again, and upload the new store."
        changes = sorted(set(dataset.cases) ^ set(self.cases))
        label_names = self.label_names.items()
        if any(dataset.label_names.get(value, name) != name for value, name in label_names):
            changes.append("the label names in dataset.json")
        mismatches: dict[str, str] = {}
        for case, group in () if changes else case_group_pairs:
            name = f"{case}/{group}"
            if group not in dataset.files[case]:
                changes.append(name)
                continue
            volume, scan = self.get_volume(case, group), dataset.get_source(case, group)
            if mismatch := describe_reader_mismatch(volume, scan):
                mismatches[name] = mismatch
            elif not self._is_unchanged(case, group, scan):
                changes.append(name)
            else:
                with add_error_context(f"case {case}"):
                    check_declared_labels(dataset, group, volume)
        if mismatches:
            name, mismatch = next(iter(mismatches.items()))
            raise PipelineError(
                f"{self.path} was prepared by an earlier release, and has the wrong geometry or "
                f"values for {format_names(mismatches, 3)}. {name} is {mismatch}. {hint}"
            )
        if changes:
            raise PipelineError(
                f"{self.path} is older than its source: {format_names(changes)} changed. {hint}"
            )

    @cached_property
    def _source_dataset(self) -> SourceDataset | None:
        return self._discover_source(source) if (source := self.source) else None

    def _discover_source(self, path: Path) -> SourceDataset:
        return discover_dataset(path, self.series_patterns)

    def _get_missing_statuses(
        self,
        case: str,
        volume: StoredVolume,
        table: StructureTable,
        names: Iterable[str] | None = None,
    ) -> StatusesByName:
        if not (volume.structures and volume.has_values_of(table)):
            raise PipelineError(
                f"{volume.directory} has other label values than the store assigns to its "
                "structures. Run `pipeline prepare` again."
            )
        return {
            name: self.structure_rules.get_missing_status(name, case)
            for name in (table.labels_by_name if names is None else names)
            if normalize_structure_name(name) not in volume.structures.drawn_keys
        }

    def _is_source(self, path: Path) -> bool:
        """Verify the recorded `path` by checks that an untrusted store's author cannot forge."""
        if not os.path.isdir(path):  # noqa: PTH112 - `isdir` is False on a permission error.
            return False
        if isinstance(self.path, Path):
            sibling_path = self.path.absolute().with_suffix("")
            is_sibling = self.path.suffix == ".zarr" and sibling_path.resolve() == path
            if is_sibling or self._source_key == compute_source_key(self.path, path):
                return True
        if any(os.path.lexists(path / name) for name in (*self.cases, *_LAYOUT_ENTRY_NAMES)):
            try:
                dataset = self._discover_source(path)
            except (PipelineError, OSError):
                return False
            return has_common_scan(dataset, self.path, self._iter_cases_without_links())
        return False

    def _iter_cases_without_links(self) -> Iterator[str]:
        for case in self.cases:
            with suppress(PipelineError):  # The error is reported when the case is used.
                check_regular_entries(self.path / case)
                yield case

    def _is_unchanged(self, case: str, group: str, source: Source) -> bool:
        """Call `is_unchanged` and cache a match, since it may compare every voxel."""
        key = case, group, str(compute_file_fingerprint(source))
        if key not in self._unchanged_keys and is_unchanged(self.get_volume(case, group), source):
            self._unchanged_keys.add(key)
        return key in self._unchanged_keys

    def _get_entries(self, case: str) -> tuple[list[str], list[str]]:
        """Return the names of the groups and of the precomputed volumes of `case`."""
        if case not in self._entries:
            check_regular_entries(case_path := self.path / case)
            entry_names = list_entry_names(case_path)
            if "zarr.json" not in entry_names:
                raise PipelineError(
                    f"{case_path}/zarr.json is missing: the conversion or the copy failed or was "
                    "interrupted. Run `pipeline prepare` again."
                )
            if OUTDATED_MARKER in entry_names:
                raise PipelineError(
                    f"{case_path} is outdated, and the conversion of the modified scans failed. "
                    "Correct the scans, and run `pipeline prepare` again."
                )
            groups = check_entry_names(read_group_attributes(case_path)["groups"], case_path)
            precomputed_names = {name for name in entry_names if "@" in name and name[0] != "."}
            self._entries[case] = groups, sorted(precomputed_names - {*groups})
        return self._entries[case]
