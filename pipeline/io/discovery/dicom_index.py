"""Grouping DICOM files into series by their headers, without reading their pixels."""

import filecmp
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pipeline.core.errors import PipelineError, format_names
from pipeline.io.discovery.patient_identity import PatientIdentity
from pipeline.io.files import list_visible_entries
from pipeline.io.formats.dicom import DICOM_EXTENSIONS
from pipeline.io.formats.dicom_files import (
    handle_pydicom_errors,
    is_dicom,
    is_localizer,
    read_dataset,
)
from pipeline.io.formats.registry import get_scan_extension
from pipeline.io.segmentations.registry import is_segmentation, read_segmentation_header
from pipeline.io.segmentations.rules import normalize_structure_name
from pipeline.io.sources import DicomSeries, find_common_path

type SeriesKind = Literal["primary", "auxiliary", "segmentation", "other"]
"""An auxiliary image is a localizer, a screen capture or a dose. A plan or a report is "other"."""

_TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT")
_POSITION_KEYWORDS = ("ImagePositionPatient", "PerFrameFunctionalGroupsSequence")
_EVENLY_SPACED_SAMPLE_SIZE, _MAX_SAMPLED_NAME_PATTERNS = 4, 8


@dataclass(eq=False)
class Series:
    """A DICOM series, or one segmentation file. An attribute that the header lacks is empty."""

    kind: SeriesKind
    patient: PatientIdentity
    uid: str
    study_uid: str
    frame_of_reference_uid: str
    modality: str
    number: str
    description: str
    files: list[Path] = field(default_factory=list)
    files_by_instance_uid: dict[str, Path] = field(default_factory=dict)
    referenced_uids: frozenset[str] = frozenset()
    """The UIDs of the series and the instances that a segmentation references."""
    structure_names: frozenset[str] = frozenset()
    """The normalized names of a segmentation's structures."""

    @property
    def is_image(self) -> bool:
        return self.kind in ("primary", "auxiliary")

    @property
    def public_description(self) -> str:
        """The description, or "" if it contains the patient's name or birth date."""
        return "" if self.patient.is_disclosed_by(self.description) else self.description

    def create_source(self) -> DicomSeries:
        return DicomSeries(find_common_path(self.files), tuple(sorted(self.files)))

    def __str__(self) -> str:
        description = self.public_description and f'"{self.public_description}"'
        title = " ".join(filter(None, [self.modality, "series", self.number, description]))
        return f"{title} ({format_names(self.files, 1)})"


@dataclass
class DicomIndex:
    """The series of a set of files."""

    series: list[Series] = field(default_factory=list)
    unreadable_files: list[Path] = field(default_factory=list)
    """The files whose header cannot be parsed, or has no SeriesInstanceUID."""
    duplicate_files: list[Path] = field(default_factory=list)
    """The files that have the same bytes as a file in `series`."""

    @property
    def images(self) -> list[Series]:
        return [series for series in self.series if series.is_image]

    @property
    def main_images(self) -> list[Series]:
        """The primary images or, if there are none, the auxiliary ones."""
        return [series for series in self.series if series.kind == "primary"] or self.images

    @property
    def segmentations(self) -> list[Series]:
        return [series for series in self.series if series.kind == "segmentation"]


def index_files(paths: Iterable[Path]) -> DicomIndex:
    """Group DICOM files by SeriesInstanceUID. Each segmentation file is a separate entry."""
    index, series_by_key = DicomIndex(), dict[tuple[object, ...], Series]()
    for path in paths:
        try:
            file_series, instance_uid = _read_file(path)
        except (PipelineError, OSError):
            index.unreadable_files.append(path)
            continue
        key: tuple[object, ...] = file_series.uid, file_series.is_image
        if file_series.kind == "segmentation":  # A series can have versions of a structure set.
            key = file_series.uid, file_series.patient.patient_id, instance_uid or path
        series = series_by_key.setdefault(key, file_series)
        if file_series.kind == "primary":  # The first file can be the localizer of the series.
            series.kind = "primary"
        first_path = series.files_by_instance_uid.setdefault(instance_uid, path)
        is_duplicate = first_path != path and filecmp.cmp(first_path, path, shallow=False)
        (index.duplicate_files if is_duplicate else series.files).append(path)
    index.series = list(series_by_key.values())
    return index


def sample_index(path: Path) -> DicomIndex:
    """Index a file or a directory. If a sample has one image series, only the sample is indexed.

    The sample has evenly spaced files, the smallest and the largest file, one file for each name
    pattern, and all segmentations. If it misses a second series, the reader rejects the directory.
    """
    if not path.is_dir():
        return index_files([path])
    if not (paths := list_dicom_files(path)):
        return DicomIndex()
    paths_by_pattern = {re.sub(r"\d+", "0", file.name): file for file in paths}
    paths_by_size = sorted(paths, key=os.path.getsize)
    stride = max(1, len(paths) // _EVENLY_SPACED_SAMPLE_SIZE)
    sample = {*paths[::stride], paths[-1], paths_by_size[0], paths_by_size[-1]}
    sample.update(list(paths_by_pattern.values())[:_MAX_SAMPLED_NAME_PATTERNS])
    sample.update(filter(is_segmentation, paths))
    index = index_files(sorted(sample))
    return index if len(index.series) == len(index.images) == 1 else index_files(paths)


def list_dicom_files(directory: Path) -> list[Path]:
    entries = list_visible_entries(directory)
    paths = (path for path in entries if get_scan_extension(path) in DICOM_EXTENSIONS)
    return [path for path in paths if path.is_file() and is_dicom(path)]


def _read_file(path: Path) -> tuple[Series, str]:
    """Return the attributes of a file as a series without files, and its SOPInstanceUID."""
    with handle_pydicom_errors():
        header = read_dataset(path)

        def get_text(keyword: str) -> str:
            return str(header.get(keyword, "") or "").strip()

        modality = get_text("Modality").upper()
        series = Series(
            _classify_file(path, header, modality),
            PatientIdentity.from_header(header),
            get_text("SeriesInstanceUID"),
            get_text("StudyInstanceUID"),
            get_text("FrameOfReferenceUID"),
            modality,
            get_text("SeriesNumber"),
            get_text("SeriesDescription") or get_text("StructureSetLabel"),
        )
        instance_uid = get_text("SOPInstanceUID")
    if series.kind == "segmentation":
        _read_references(series, path)
    elif not series.uid:
        raise PipelineError(f"{path} has no SeriesInstanceUID")
    return series, instance_uid


def _classify_file(path: Path, header: Any, modality: str) -> SeriesKind:
    sop_class = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
    if "Image" not in sop_class.name and is_segmentation(path):
        return "segmentation"
    if "Rows" not in header and "Image" not in sop_class.name:
        return "other"
    needs_position = modality in _TOMOGRAPHIC_MODALITIES or "Secondary Capture" in sop_class.name
    is_capture = needs_position and not any(keyword in header for keyword in _POSITION_KEYWORDS)
    is_auxiliary = is_capture or is_localizer(header) or modality.startswith("RT")
    return "auxiliary" if is_auxiliary else "primary"


def _read_references(series: Series, path: Path) -> None:
    try:
        header = read_segmentation_header(path)
    except PipelineError:  # The file is paired by its study, and opening it reports the error.
        return
    series.referenced_uids = header.referenced_series_uids | header.referenced_instance_uids
    series.structure_names = frozenset(
        normalize_structure_name(item.name) for item in header.structures
    )
    series.frame_of_reference_uid = (header.metadata.dicom_uids or {}).get(
        "FrameOfReferenceUID", ""
    )
