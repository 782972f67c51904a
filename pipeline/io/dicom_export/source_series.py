"""The series that a DICOM result refers to, and the attributes that all results have in common."""

__lazy_modules__ = ["pydicom", "pydicom.uid", "pydicom.valuerep"]

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from pydicom import DataElement, Dataset, FileMetaDataset, config
from pydicom.uid import UID, generate_uid
from pydicom.valuerep import format_number_as_ds, validate_value

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.geometry import Box, Grid, apply_affine
from pipeline.core.statistics import Array
from pipeline.core.volume import SourceMetadata, Volume
from pipeline.io.formats.dicom import UID_KEYWORDS
from pipeline.io.formats.dicom_files import handle_pydicom_errors, read_dataset
from pipeline.io.formats.registry import list_scan_files
from pipeline.io.segmentations.masks import find_nearest
from pipeline.io.sources import ScanSource

SOFTWARE_NAME = "pipeline"
SERIES_NUMBER = 9000
"""Viewers sort by series number, so results follow the acquired series."""

_IDENTITY_KEYWORDS = ("PatientName", "PatientID", "PatientBirthDate", "AccessionNumber")
REQUIRED_KEYWORDS = (
    *_IDENTITY_KEYWORDS,
    *("PatientSex", "PositionReferenceIndicator"),
    *("StudyDate", "StudyTime", "StudyID", "ReferringPhysicianName"),
)
"""The attributes of type 2, which are empty in a result if the source does not provide them."""
_OPTIONAL_KEYWORDS = (
    *("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "PatientIdentityRemoved"),
    *("DeidentificationMethod", "DeidentificationMethodCodeSequence", "StudyDescription"),
    *("IssuerOfAccessionNumberSequence", "PatientAge", "PatientSize", "PatientWeight"),
)


class SourceFrame(NamedTuple):
    """One 2D image of the source series."""

    instance_uid: str
    frame_number: int | None
    """The 1-based number in a multi-frame file."""
    z: float
    """The index along the grid's first axis. It is fractional if the reader resampled slices."""


@dataclass(frozen=True)
class SourceSeries:
    """The DICOM series on whose grid a result lies."""

    uids: Mapping[str, str]
    """The UIDs of the study, the series and the frame of reference, by keyword."""
    class_uid: str
    frames: Sequence[SourceFrame]
    header: "Dataset | None"
    """The attributes of the patient and the study, or None if the files are unavailable."""

    @classmethod
    def from_metadata(cls, metadata: SourceMetadata, header: "Dataset | None") -> Self:
        """Combine the metadata of a scan with the result of `read_series_attributes`, if any.

        Raises:
            PipelineError: If the scan lacks a UID or a position that a result must refer to.
        """
        uids, frames = metadata.dicom_uids or {}, metadata.dicom_frames
        missing_keywords = [keyword for keyword in UID_KEYWORDS if keyword not in uids]
        if missing_keywords or not frames:
            missing_text = format_names(missing_keywords or ["SOPInstanceUID or image position"])
            raise PipelineError(
                f"the input has no {missing_text}, which a DICOM result must refer to. Select "
                "another --format."
            )
        source_frames = [SourceFrame(*row) for row in frames["frames"]]
        return cls(uids, frames["class_uid"], source_frames, header)

    def find_nearest_frames(self, plane_count: int) -> list[SourceFrame]:
        """Return the nearest frame for each plane of the grid."""
        positions = np.array([frame.z for frame in self.frames])
        indices = find_nearest(np.arange(plane_count, dtype=float), positions)
        return [self.frames[index] for index in indices]

    def build_reference(self, frame: SourceFrame) -> "Dataset":
        """Return the sequence item that refers to `frame`."""
        item = build_item(
            ReferencedSOPClassUID=self.class_uid, ReferencedSOPInstanceUID=frame.instance_uid
        )
        if frame.frame_number is not None:
            item.ReferencedFrameNumber = frame.frame_number
        return item

    def build_series_attributes(self, modality: str, description: str) -> "Dataset":
        """Return the attributes of a new series in the same study and frame of reference."""
        date, time = datetime.now().strftime("%Y%m%d %H%M%S").split()
        dataset = build_item(
            **dict.fromkeys(REQUIRED_KEYWORDS),
            StudyInstanceUID=self.uids["StudyInstanceUID"],
            FrameOfReferenceUID=self.uids["FrameOfReferenceUID"],
            SeriesInstanceUID=generate_uid(None),
            SeriesNumber=SERIES_NUMBER,
            SeriesDescription=description,
            SeriesDate=date,
            SeriesTime=time,
            Modality=modality,
            Manufacturer=SOFTWARE_NAME,
        )
        for keyword in REQUIRED_KEYWORDS + _OPTIONAL_KEYWORDS:
            if self.header and keyword in self.header:
                dataset.add(self.header[keyword])
        return dataset


def read_series_attributes(scan: ScanSource, metadata: SourceMetadata) -> "Dataset | None":
    """Return the attributes that a result copies, from the first file of the scan's series."""
    series_uid = (metadata.dicom_uids or {}).get("SeriesInstanceUID")
    keywords = (*REQUIRED_KEYWORDS, *_OPTIONAL_KEYWORDS, "PatientPosition")
    for path in list_scan_files(scan):
        with handle_pydicom_errors():
            if (dataset := read_dataset(path)).get("SeriesInstanceUID") == series_uid:
                elements = [dataset[keyword] for keyword in keywords if keyword in dataset]
                attributes = Dataset({element.tag: element for element in elements})
                attributes.SpecificCharacterSet = dataset.get("SpecificCharacterSet")
                attributes.decode()
                return Dataset({item.tag: item for item in attributes if _can_copy(item)})
    return None


def build_item(**attributes: Any) -> "Dataset":
    """Return a dataset that has `attributes`, by keyword."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def build_plane_attributes(grid: Grid, z: int) -> "Dataset":
    """Return the Image Plane module of one plane of `grid`."""
    _, column_direction, row_direction = (grid.affine[:3, :3] / grid.spacing).T
    thickness = abs(float(np.cross(row_direction, column_direction) @ grid.affine[:3, 0]))
    return build_item(
        ImagePositionPatient=_format_decimals(apply_affine(grid.affine, (z, 0, 0))),
        ImageOrientationPatient=_format_decimals([*row_direction, *column_direction]),
        PixelSpacing=_format_decimals(grid.spacing[1:]),
        SliceThickness=_format_decimals([thickness])[0],
    )


def read_plane(volume: Volume, z: int) -> Array:
    """Return the first channel of one plane, with the axes y, x."""
    return np.asarray(volume.read(Box.from_shape((1, *volume.grid.shape[1:]), (z, 0, 0)))[0, 0])


def save_dataset(dataset: "Dataset", path: Path, transfer_syntax: "UID") -> None:
    """Write a DICOM file in Latin-1, which more systems accept, or if necessary in UTF-8."""
    with handle_pydicom_errors():  # The copied attributes may have conformance errors.
        texts = (str(item.value) for item in dataset.iterall() if item.VR in ("LO", "PN", "SH"))
        is_latin_1 = all(max(text, default="") <= "\xff" for text in texts)
    dataset.SpecificCharacterSet = "ISO_IR 100" if is_latin_1 else "ISO_IR 192"
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.save_as(path, enforce_file_format=True)


def _can_copy(element: "DataElement") -> bool:
    """Return whether `element` is valid for its VR, or must match the source even if it is not."""
    if element.keyword in _IDENTITY_KEYWORDS or element.VR == "SQ" or element.is_empty:
        return True
    try:
        for value in element.value if element.VM > 1 else [element.value]:
            validate_value(element.VR, str(value), config.RAISE)
    except ValueError:
        return False
    return True


def _format_decimals(values: Iterable[float]) -> list[str]:
    return [format_number_as_ds(round(float(value), 9)) for value in values]
