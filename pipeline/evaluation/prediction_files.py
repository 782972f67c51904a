"""Locating the predictions, their manifest and the references that `evaluate` is given."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Grid
from pipeline.core.volume import Role, SourceMetadata, Volume
from pipeline.inference.records import (
    FLAT_RECORDS_DIRECTORY,
    CompletionRecord,
    DicomRecord,
    PredictionManifest,
)
from pipeline.io.case_source import CaseSource, open_case_source
from pipeline.io.dicom_export.formats import split_output_name
from pipeline.io.dicom_export.label_map import SegmentLabelMap
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.decathlon import find_images_directory
from pipeline.io.discovery.naming import infer_role
from pipeline.io.files import list_visible_entries
from pipeline.io.formats.registry import get_scan_extension, get_scan_stem, list_scans, open_scan
from pipeline.io.paths import StorePath
from pipeline.io.segmentations.registry import open_structure_masks
from pipeline.io.sources import get_source_path

RecordsByCase = Mapping[str, CompletionRecord | None]
"""The completion record of each case, or None for a case that `predict` did not write."""


def find_manifest(path: Path) -> tuple[Path, PredictionManifest | None]:
    """Return the output directory of `predict` that is or contains `path`, and its manifest."""
    parents, is_scan = path.resolve().parents, bool(get_scan_extension(path))
    for directory in (path, *parents[: 1 + is_scan]):
        manifest = PredictionManifest.read_record(directory)
        # In the nested layout, a scan next to the manifest is not a prediction.
        if manifest and (manifest.is_flat or not (is_scan and directory == parents[0])):
            return directory, manifest
    return path, None


@dataclass
class RecordedPredictions(SourceDataset):
    """The predictions in an output directory of `predict`, in any of its formats."""

    dicom_records: dict[Path, DicomRecord] = field(default_factory=dict)
    """The record of each file that has a DICOM format."""

    @classmethod
    def from_path(cls, path: Path, root: Path, manifest: PredictionManifest) -> Self:
        """Find the predictions in `path`, which is `root`, a case's directory or one result."""
        if get_scan_extension(path) or (manifest.is_flat and path != root):
            paths = [path]
        elif manifest.is_flat or path != root:
            paths = list_visible_entries(path)
        else:
            directories = filter(Path.is_dir, list_visible_entries(root))
            paths = [entry for item in directories for entry in list_visible_entries(item)]
        predictions = cls(path)
        for result_path in paths:
            stem, extension = split_output_name(result_path.name)
            if (extension or result_path.is_dir()) and (manifest.is_flat or stem == manifest.group):
                case = stem if manifest.is_flat else result_path.absolute().parent.name
                predictions.add_scan(case, manifest.group, result_path)
        if manifest.is_flat and predictions.cases and not manifest.has_case_records(root):
            raise PipelineError(
                f"{root} lacks the hidden directory {FLAT_RECORDS_DIRECTORY} that `predict --flat` "
                f"wrote. Copy it too, or delete {manifest.FILE} to score the files without a "
                "record of their model."
            )
        return predictions

    def select_recorded_files(self, manifest: PredictionManifest, records: RecordsByCase) -> None:
        """If a prediction was also saved in another format, select the file that was written."""
        for case, record in records.items():
            for path in map(get_source_path, self.files[case][manifest.group]):
                if record and manifest.get_recorded_name(path) in record.files:
                    self.files[case][manifest.group] = [path]
                    if record.dicom:
                        self.dicom_records[path] = record.dicom

    @contextmanager
    def open_volume(
        self, case: str, group: str, role: Role, scratch_directory: Path
    ) -> Iterator[Volume]:
        record = self.dicom_records.get(path := self.get_scan_path(case, group))
        if record and role == "label":
            grid = Grid(tuple(record.shape), np.array(record.affine))
            metadata = SourceMetadata(dicom_frames={"frames": record.frames})
            with open_structure_masks(path, grid, scratch_directory, None, metadata) as masks:
                yield SegmentLabelMap(masks, record.labels_by_segment, grid)
        else:
            with open_scan(path, role, scratch_directory) as volume:
                yield volume


def open_cases(path: StorePath, group: str | None) -> CaseSource:
    """Open each scan in `path` as a case, unless a scan is `group` or is the only label map."""
    scans = list_scans(path) if isinstance(path, Path) and path.is_dir() else []
    label_groups = [stem for stem in map(get_scan_stem, scans) if infer_role(stem, {}) == "label"]
    default_group = label_groups[0] if len(label_groups) == 1 else "label"
    return open_case_source(path, [group or default_group])


def find_input_scans(reference: CaseSource, records: RecordsByCase) -> CaseSource:
    """Return `reference` or, for a directory such as labelsTs, the corresponding images."""
    record = next(filter(None, records.values()), None)
    path = record and isinstance(reference, SourceDataset) and find_images_directory(reference.path)
    if record and path:
        with suppress(PipelineError):  # The images' channels differ from the model's.
            return open_case_source(path, list(record.input_identities))
    return reference
