"""Converting the named structures of all cases to label maps whose values agree.

The values depend on every case, so the conversion has two passes. `survey_structures` draws each
new or changed case into the scratch directory, with values of its own, and derives one
`StructureTable` for each group. `StructureSurvey.write_label_map` then stores a case with the
values of that table.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.core.errors import CorruptDataError, PipelineError, format_names, suggest_name
from pipeline.core.geometry import Box, Shape
from pipeline.core.statistics import Array
from pipeline.core.volume import View, Volume, select_label_dtype
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.files import remove_path
from pipeline.io.formats.dicom import DICOM_EXTENSIONS
from pipeline.io.formats.registry import describe_scan, get_scan_extension
from pipeline.io.formats.voxels import READER_VERSION
from pipeline.io.migration import Record
from pipeline.io.segmentations.combination import (
    SourceStructure,
    combine_structures,
    list_source_structures,
)
from pipeline.io.segmentations.label_table import StructureTable, assign_label_values
from pipeline.io.segmentations.registry import read_segmentation_header
from pipeline.io.segmentations.rules import StructureRules, normalize_structure_name
from pipeline.io.sources import StructureSource
from pipeline.io.store.comparison import compute_content_digest, compute_file_fingerprint
from pipeline.io.store.metadata import StoredStructures
from pipeline.io.store.store import CORRUPT_MARKER, Store
from pipeline.io.store.volume import StoredVolume
from pipeline.io.store.writer import DEFAULT_PATCH_SHAPE, has_all_shards, write_stored_volume
from pipeline.runtime.executors import Executor, ProgressCallback

_MAX_LABEL_COUNT = 2000


class _SurveyedMap(NamedTuple):
    """The structures of one group of one case."""

    declared: list[SourceStructure]
    """The structures that its files declare, including those that are empty or not selected."""
    stored: StoredStructures
    directory: Path
    """The stored label map if that is up to date, or else a new one in the scratch directory."""
    warnings: list[str]


@dataclass(frozen=True)
class StructureSurvey:
    """The result of `survey_structures`. It is pickled for remote workers."""

    tables: dict[str, StructureTable] = field(default_factory=dict)
    """The table of each group that consists of structures."""
    directories: dict[tuple[str, str], Path] = field(default_factory=dict)
    """The label map of each case and group, with values that may differ from the table's."""
    errors_by_case: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def is_up_to_date(self, case: str, group: str, volume: StoredVolume) -> bool:
        """Return whether the stored `volume` has the selected structures and the table's values."""
        if group not in self.tables:
            return volume.structures is None
        is_reused = self.directories.get((case, group)) == volume.directory
        return is_reused and volume.has_values_of(self.tables[group])

    def list_relabeled_cases(self, store_path: Path) -> list[str]:
        """Return the stored cases whose structures get another selection or other values."""
        cases = set()
        for (case, group), directory in self.directories.items():
            with suppress(CorruptDataError):  # The case is new, or is replaced in any event.
                volume = StoredVolume(store_path / case / group)
                old, new = volume.structures, StoredVolume(directory).structures
                has_same_selection = old and new and old.selection == new.selection
                if not (has_same_selection and volume.has_values_of(self.tables[group])):
                    cases.add(case)
        return sorted(cases)

    def write_label_map(
        self,
        case: str,
        group: str,
        directory: Path,
        patch_shape: Shape,
        report_progress: ProgressCallback,
    ) -> None:
        """Write `group` of `case` to `directory`, with the values of the group's table."""
        volume, table = StoredVolume(self.directories[case, group]), self.tables[group]
        assert volume.structures is not None
        keys_by_label = volume.structures.keys_by_label
        mapping = {label: table.labels_by_keys[keys] for label, keys in keys_by_label.items()}
        new_keys = {mapping[label]: keys for label, keys in keys_by_label.items()}
        structures = replace(volume.structures, keys_by_label=new_keys)
        view, fingerprint = _RelabeledView(volume, mapping), volume.fingerprint
        write_stored_volume(view, directory, patch_shape, fingerprint, report_progress, structures)


class _RelabeledView(View):
    def __init__(self, source: Volume, mapping: Mapping[int, int]) -> None:
        super().__init__(source, dtype=select_label_dtype(0, max(mapping.values(), default=0)))
        self.metadata = source.metadata
        self._lookup_table = np.zeros(max(mapping, default=0) + 1, self.dtype)
        self._lookup_table[list(mapping)] = list(mapping.values())

    def read(self, box: Box) -> Array:
        voxels = np.empty((1, *box.shape), self.dtype)
        # Indexing converts the indices to eight bytes each, so it is applied plane by plane.
        for index, plane in enumerate(self.source.read(box)[0]):
            voxels[0, index] = self._lookup_table[plane]
        return voxels


def survey_structures(
    dataset: SourceDataset,
    rules: StructureRules,
    existing_store: Store | None,
    scratch_directory: Path,
    executor: Executor,
    worker_count: int | None,
) -> StructureSurvey:
    """Match the structures of all cases by name, and assign their label values.

    Args:
        dataset: The source. Only its groups that consist of structures are read.
        rules: The selection of the structures, and the status of those that a case lacks.
        existing_store: The store that is being updated. Its values are retained if possible.
        scratch_directory: The scratch directory of the store, whose writer lock the caller holds.
        executor: The executor that reads the cases.
        worker_count: The number of cases that each process reads concurrently.

    Raises:
        PipelineError: If `rules` select no structure, or the structures need too many values.
    """
    if not (groups := dataset.list_structure_groups()):
        return StructureSurvey()
    scratch_directory.mkdir(exist_ok=True)
    case_results = executor.map_cases(
        "Reading structures",
        [case for case in dataset.cases if dataset.files[case].keys() & groups],
        _CaseSurveyor(dataset, groups, rules, scratch_directory).survey_case,
        worker_count=worker_count,
        shared_directory=scratch_directory.parent,
    )
    survey, previous_tables = StructureSurvey(errors_by_case=case_results.errors), {}
    if existing_store and [*existing_store.structure_rules.rules_by_name] == [*rules.rules_by_name]:
        previous_tables = existing_store.structure_tables
    all_maps = [entry for maps in case_results.results.values() for entry in maps.values()]
    unmatched_keys = _check_selection(all_maps, rules, dataset.cases, survey.warnings)
    for group in groups:
        maps = {case: maps[group] for case, maps in case_results.results.items() if group in maps}
        previous_table = previous_tables.get(group, StructureTable())
        table = _build_table(list(maps.values()), rules, unmatched_keys, previous_table)
        if len(table.names_by_label) > _MAX_LABEL_COUNT:
            raise PipelineError(
                f"the structures of {group} and their overlaps need {len(table.names_by_label):,} "
                f"label values; expected at most {_MAX_LABEL_COUNT:,}. Select fewer with "
                f"--structures: {format_names(table.labels_by_name, 24)}"
            )
        survey.tables[group] = table
        survey.directories.update({(case, group): maps[case].directory for case in maps})
        survey.warnings.extend(_iter_warnings(group, maps, rules, table))
    return survey


@dataclass(frozen=True)
class _CaseSurveyor:
    dataset: SourceDataset
    groups: list[str]
    rules: StructureRules
    scratch_directory: Path

    def survey_case(self, case: str, report_progress: ProgressCallback) -> dict[str, _SurveyedMap]:
        groups = [group for group in self.groups if group in self.dataset.files[case]]
        maps = {group: self._survey_group(case, group) for group in groups}
        report_progress(1)
        return maps

    def _survey_group(self, case: str, group: str) -> _SurveyedMap:
        if not isinstance(source := self.dataset.get_source(case, group), StructureSource):
            raise PipelineError(
                f"{source} has no structure names, so its values cannot be matched with the named "
                f"structures that other cases have in {group}. Save all cases in one format."
            )
        if source.image is None and get_scan_extension(source.files[0]) in DICOM_EXTENSIONS:
            raise PipelineError(f"the case has no image that {source} refers to")
        image = source.image or source.files[0]  # A mask or a Slicer file has a grid of its own.
        # The fingerprints are computed first, so that the next run detects a concurrent change.
        fingerprint = compute_file_fingerprint(source)
        image_fingerprint = compute_file_fingerprint(image)
        declared = list_source_structures(source)
        selection = {
            normalize_structure_name(name): keys
            for _, _, name in declared
            if (keys := self.rules.select_keys(name))
        }
        directory = self.scratch_directory.parent / case / group
        stored = _read_valid_structures(directory, fingerprint)
        if stored and (stored.selection, stored.image_fingerprint) == (
            selection,
            image_fingerprint,
        ):
            return _SurveyedMap(declared, stored, directory, [])
        directory = self.scratch_directory / "structures" / case / group
        content_digest = compute_content_digest(source)
        grid, metadata = describe_scan(image, self.scratch_directory)
        with combine_structures(
            declared, self.rules, grid, self.scratch_directory, metadata
        ) as combined:
            drawn_keys = sorted(combined.drawn_keys)
            stored = StoredStructures(
                combined.keys_by_label, drawn_keys, selection, content_digest, image_fingerprint
            )
            combined.label_map.metadata = read_segmentation_header(source.files[0]).metadata
            remove_path(directory)  # A remote executor may repeat a case.
            write_stored_volume(
                combined.label_map, directory, DEFAULT_PATCH_SHAPE, fingerprint, structures=stored
            )
        return _SurveyedMap(declared, stored, directory, combined.warnings)


def _read_valid_structures(directory: Path, fingerprint: Record) -> StoredStructures | None:
    """Return the structures of a stored label map, if it is complete and has `fingerprint`."""
    with suppress(PipelineError, OSError):
        volume = StoredVolume(directory)
        if (
            (volume.fingerprint, volume.reader_version) == (fingerprint, READER_VERSION)
            and has_all_shards(volume, directory)
            and not (directory.parent / CORRUPT_MARKER).exists()
        ):
            return volume.structures
    return None


def _check_selection(
    maps: Sequence[_SurveyedMap], rules: StructureRules, cases: Sequence[str], warnings: list[str]
) -> set[str]:
    """Append warnings about `rules`, and return the keys that no case has in any group."""
    source_names = dict.fromkeys(name for entry in maps for _, _, name in entry.declared)
    drawn_keys = {key for entry in maps for key in entry.stored.drawn_keys}
    if rules.rules_by_name and source_names and not any(map(rules.select_keys, source_names)):
        raise PipelineError(
            f"--structures selects {format_names(rules.rules_by_name)}, and no case has any of "
            f"them. The structures are {format_names(sorted(source_names), 40)}."
        )
    if unselected_names := sorted(name for name in source_names if not rules.select_keys(name)):
        warnings.append(f"Not selected by --structures: {format_names(unselected_names, 40)}")
    unmatched_keys = set()
    for name, rule in rules.rules_by_name.items():
        if (key := normalize_structure_name(name)) not in drawn_keys:
            unmatched_keys.add(key)
            hint = suggest_name(name, unselected_names) if unselected_names else ""
            warnings.append(f"--structures: no case has the structure '{name}'. {hint}".strip())
        if unknown_cases := sorted(set(rule.absent_in).difference(cases)):
            case_names = format_names(unknown_cases)
            warnings.append(f"--structures: {name}.absent_in has unknown cases: {case_names}")
    return unmatched_keys


def _build_table(
    maps: Sequence[_SurveyedMap],
    rules: StructureRules,
    unmatched_keys: Iterable[str],
    previous_table: StructureTable,
) -> StructureTable:
    """Return the table of one group. `unmatched_keys` get values although no case has them."""
    sources_by_key: dict[str, list[SourceStructure]] = {key: [] for key in unmatched_keys}
    for entry in maps:
        for source in entry.declared:
            for key in set(rules.select_keys(source.name)).intersection(entry.stored.drawn_keys):
                sources_by_key.setdefault(key, []).append(source)
    names_by_key = {
        key: _find_most_common(source.name.strip() for source in sources) or key
        for key, sources in sorted(sources_by_key.items())
    }
    for name in (*previous_table.labels_by_name, *rules.rules_by_name):
        if (key := normalize_structure_name(name)) in names_by_key:
            del names_by_key[key]  # New values are assigned in the order of a structures file.
            names_by_key[key] = name
    source_values = {
        key: {source.structure.value for source in sources_by_key[key]} for key in names_by_key
    }
    overlaps = (keys for entry in maps for keys in entry.stored.keys_by_label.values())
    labels = assign_label_values(source_values, overlaps, previous_table.labels_by_keys)
    colors = {
        name: list(color)
        for key, name in names_by_key.items()
        if (color := _find_most_common(source.structure.color for source in sources_by_key[key]))
    }
    names = {label: [names_by_key[key] for key in sorted(keys)] for keys, label in labels.items()}
    return StructureTable(names, colors)


def _find_most_common[T](values: Iterable[T | None]) -> T | None:
    return next((value for value, _ in Counter(values).most_common() if value), None)


def _iter_warnings(
    group: str, maps: Mapping[str, _SurveyedMap], rules: StructureRules, table: StructureTable
) -> Iterator[str]:
    """Describe each way in which the label maps of `group` differ from their source files."""
    cases_by_message = defaultdict[str, list[str]](list)
    for case, entry in maps.items():
        names_by_key = defaultdict[str, list[str]](list)
        for _, _, name in entry.declared:
            for key in rules.select_keys(name):
                names_by_key[key].append(name)
        merged_names = (sorted(names) for names in names_by_key.values() if len(names) > 1)
        merges = (f"{format_names(names)} are merged into one structure." for names in merged_names)
        for message in (*entry.warnings, *merges):
            cases_by_message[message].append(case)
    for message, cases in cases_by_message.items():
        yield f"{group} of {format_names(cases, 3)}: {message}"
    if overlaps := [names for names in table.names_by_label.values() if len(names) > 1]:
        pairs = dict.fromkeys(
            pair for names in overlaps for pair in itertools.combinations(names, 2)
        )
        yield (
            f"{group}: structures overlap ({format_names(map(' and '.join, pairs), 5)}). Each "
            "overlap has a label value of its own, and `init` trains each structure as a region."
        )
