"""The writer of RT Structure Sets, with one ROI for each label or region."""

__lazy_modules__ = ["pydicom", "pydicom.uid"]

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid

from pipeline.core.geometry import Matrix, apply_affine
from pipeline.core.volume import Volume
from pipeline.io.dicom_export.polygons import trace_polygons
from pipeline.io.dicom_export.source_series import (
    SourceSeries,
    build_item,
    read_plane,
    save_dataset,
)
from pipeline.io.formats.segments import Segment

_STUDY_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, by convention.


def write_rtstruct(
    volume: Volume, path: Path, source: SourceSeries, segments: Sequence[Segment]
) -> None:
    """Write a label map as contours in the planes of the source images."""
    dataset = source.build_series_attributes("RTSTRUCT", "Automatic segmentation")
    dataset.update(
        build_item(
            SOPClassUID=RTStructureSetStorage,
            SOPInstanceUID=generate_uid(None),
            InstanceNumber=1,
            OperatorsName=None,
            StructureSetLabel="Automatic",
            StructureSetDate=dataset.SeriesDate,
            StructureSetTime=dataset.SeriesTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_build_frame_of_reference(source)],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    contour_lists = _build_contours(volume, source, segments)
    for number, (segment, contours) in enumerate(zip(segments, contour_lists, strict=True), 1):
        dataset.StructureSetROISequence.append(
            build_item(
                ROINumber=number,
                ROIName=segment.name,
                ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        dataset.ROIContourSequence.append(
            build_item(
                ReferencedROINumber=number,
                ROIDisplayColor=list(segment.color),
                **({"ContourSequence": contours} if contours else {}),
            )
        )
        dataset.RTROIObservationsSequence.append(
            build_item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType=None,
                ROIInterpreter=None,
            )
        )
    # With an explicit VR, ContourData would be limited to 64 KiB.
    save_dataset(dataset, path, ImplicitVRLittleEndian)


def _build_frame_of_reference(source: SourceSeries) -> "Dataset":
    series_item = build_item(
        SeriesInstanceUID=source.uids["SeriesInstanceUID"],
        ContourImageSequence=list(map(source.build_reference, source.frames)),
    )
    study_item = build_item(
        ReferencedSOPClassUID=_STUDY_CLASS_UID,
        ReferencedSOPInstanceUID=source.uids["StudyInstanceUID"],
        RTReferencedSeriesSequence=[series_item],
    )
    return build_item(
        FrameOfReferenceUID=source.uids["FrameOfReferenceUID"],
        RTReferencedStudySequence=[study_item],
    )


def _build_contours(
    volume: Volume, source: SourceSeries, segments: Sequence[Segment]
) -> list[list["Dataset"]]:
    """Return the items of each segment's ContourSequence."""
    contour_lists: list[list[Dataset]] = [[] for _ in segments]
    for frame in source.frames:
        plane = read_plane(volume, min(round(frame.z), volume.grid.shape[0] - 1))
        for segment, contours in zip(segments, contour_lists, strict=True):
            for polygon in trace_polygons(segment.compute_mask(plane)):
                points = apply_affine(volume.grid.affine, np.insert(polygon, 0, frame.z, axis=1))
                contours.append(_build_contour(points, source.build_reference(frame)))
    return contour_lists


def _build_contour(points: Matrix, image_reference: "Dataset") -> "Dataset":
    item = build_item(
        ContourImageSequence=[image_reference],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
    )
    text = "\\".join(f"{value:.8g}" for value in points.ravel().tolist())
    # As DS, each number would be a Python object. The file does not record this VR.
    item.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
    return item
