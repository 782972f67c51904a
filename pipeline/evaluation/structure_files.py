"""Predictions or references that are RTSTRUCT, DICOM SEG, 3D Slicer or mask files."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from pipeline.core.errors import PipelineError, format_case_errors, format_names
from pipeline.core.geometry import Grid
from pipeline.core.volume import SourceMetadata, Volume
from pipeline.io.case_source import CaseSource
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.formats.registry import describe_scan
from pipeline.io.segmentations.combination import (
    SourceStructure,
    combine_structures,
    list_source_structures,
)
from pipeline.io.segmentations.label_table import StructureTable, assign_label_values
from pipeline.io.segmentations.registry import read_segmentation_header
from pipeline.io.segmentations.rules import StructureRule, StructureRules
from pipeline.io.sources import StructureSource
from pipeline.metrics.segmentation import remap_labels
from pipeline.runtime.executors import ProgressCallback, ThreadExecutor

type _Geometry = tuple[Grid, SourceMetadata]


class SourceGroup(NamedTuple):
    """The predictions or the references: one group of all cases."""

    source: CaseSource
    group: str

    def get_structure_source(self, case: str) -> StructureSource | None:
        if not isinstance(self.source, SourceDataset):
            return None
        source = self.source.get_source(case, self.group)
        return source if isinstance(source, StructureSource) else None


class _CaseSurvey(NamedTuple):
    structures: list[SourceStructure]
    geometry: _Geometry
    key_sets: list[frozenset[str]]
    """The sets of structures that share a voxel, by normalized name."""
    drawn_keys: set[str]
    warnings: list[str]


@dataclass(frozen=True)
class StructureFiles:
    """The named structures of one group, as label maps whose values are equal in all cases."""

    path: Path
    rules: StructureRules
    surveys: Mapping[str, _CaseSurvey]
    table: StructureTable
    has_source_values: bool
    """Whether the values in `table` are those of the files, or there is only one structure."""

    @classmethod
    def from_group(
        cls,
        files: SourceGroup,
        other: SourceGroup,
        cases: Sequence[str],
        names: Collection[str] = (),
    ) -> Self | None:
        """Read each case once, to find its overlaps. Return None if the cases are label maps.

        Args:
            files: The group to read.
            other: The group that it is compared with, whose grid a file without an image gets.
            cases: The cases to read.
            names: The structures to select. The default is all.

        Raises:
            PipelineError: If a case cannot be read.
        """
        source = files.source
        if (
            not isinstance(source, SourceDataset)
            or files.group not in source.list_structure_groups()
        ):
            return None
        rules = StructureRules(dict.fromkeys(names, StructureRule()))
        surveys = _survey_cases(files, other, cases, rules)
        values_by_key, names_by_key = defaultdict[str, set[int | None]](set), dict[str, str]()
        structures = [item for survey in surveys.values() for item in survey.structures]
        for _, structure, name in structures:
            for key in rules.select_keys(name):
                values_by_key[key].add(structure.value)
                names_by_key.setdefault(key, name)
        overlaps = (keys for survey in surveys.values() for keys in survey.key_sets)
        labels = assign_label_values(values_by_key, overlaps, {})
        table = StructureTable(
            {label: [names_by_key[key] for key in sorted(keys)] for keys, label in labels.items()}
        )
        has_source_values = len(labels) == 1 or all(
            len(keys) == 1 and values_by_key[min(keys)] == {label} for keys, label in labels.items()
        )
        return cls(source.path, rules, surveys, table, has_source_values)

    def describe_value_match(self) -> str:
        """Return a warning for a comparison with label maps that have no names.

        Raises:
            PipelineError: If the files do not determine one value for each voxel.
        """
        if not self.has_source_values:
            raise PipelineError(
                f"the structures of {self.path} ({format_names(self.table.labels_by_name)}) "
                "overlap or have no common values, and the label maps that they are compared with "
                "have no names to match. Declare their `labels` in a dataset.json."
            )
        return self.table.describe_value_match(self.path.name)

    def list_names(self) -> list[str]:
        """Return the names that the files declare, including those that are not selected."""
        return sorted({item.name for survey in self.surveys.values() for item in survey.structures})

    def iter_warnings(self) -> Iterator[str]:
        """Describe how the label maps differ from the files."""
        cases_by_message = defaultdict[str, list[str]](list)
        for case, survey in self.surveys.items():
            for message in survey.warnings:
                cases_by_message[message].append(case)
        for message, cases in cases_by_message.items():
            yield f"{format_names(cases, 3)} in {self.path.name}: {message}"

    @contextmanager
    def open_volume(self, case: str, scratch_directory: Path) -> Iterator[Volume]:
        """Open the label map of `case`, with the values of `table`."""
        structures, (grid, metadata), *_ = self.surveys[case]
        with combine_structures(
            structures, self.rules, grid, scratch_directory, metadata
        ) as result:
            entries = result.keys_by_label.items()
            mapping = {label: self.table.labels_by_keys[keys] for label, keys in entries}
            yield remap_labels(result.label_map, mapping)


def _survey_cases(
    files: SourceGroup, other: SourceGroup, cases: Sequence[str], rules: StructureRules
) -> dict[str, _CaseSurvey]:
    def survey_case(case: str, report_progress: ProgressCallback) -> _CaseSurvey:
        if not (source := files.get_structure_source(case)):
            raise PipelineError("it has no structure names, unlike other cases. Use one format.")
        structures = list_source_structures(source)
        # The output directory is created only after the inputs are checked.
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            grid, metadata = geometry = _select_geometry(files, other, case, directory)
            with combine_structures(structures, rules, grid, directory, metadata) as result:
                key_sets = list(result.keys_by_label.values())
        report_progress(1)
        return _CaseSurvey(structures, geometry, key_sets, result.drawn_keys, result.warnings)

    case_results = ThreadExecutor().map_cases("Reading structures", cases, survey_case)
    if case_results.errors:
        summary = f"in {files.source.path} could not be read, so nothing was written"
        message = format_case_errors(case_results.errors, summary)
        if isinstance(files.source, SourceDataset) and files.source.errors_by_group:
            message += "\n--series is an option of `prepare`. Pass its store to `evaluate`."
        raise PipelineError(message)
    return {case: case_results.results[case] for case in cases}


def _select_geometry(
    files: SourceGroup, other: SourceGroup, case: str, scratch_directory: Path
) -> _Geometry:
    """Return the geometry of the image or, without one, of the larger of the two label maps."""
    geometry, source = (
        _read_geometry(files, case, scratch_directory),
        files.get_structure_source(case),
    )
    if geometry and source and source.image:
        return geometry
    other_geometry = _read_geometry(other, case, scratch_directory)
    if geometry and other_geometry:
        is_cropped = other_geometry[0].contains_voxels(geometry[0], geometry[0].box.get_corners())
        return other_geometry if is_cropped else geometry
    if geometry := geometry or other_geometry:
        return geometry
    raise PipelineError(f"{source} defines no grid. Add its image to the directory of the case.")


def _read_geometry(files: SourceGroup, case: str, scratch_directory: Path) -> _Geometry | None:
    if not (source := files.get_structure_source(case)):
        with files.source.open_volume(case, files.group, "label", scratch_directory) as volume:
            return volume.grid, volume.metadata
    if source.image:
        return describe_scan(source.image, scratch_directory)
    if read_segmentation_header(source.files[0]).format in ("slicer", "mask"):
        grid, metadata = describe_scan(source.files[0], scratch_directory)
        return (grid, metadata) if grid.box.voxel_count > 1 else None
    return None
