"""Helpers that write DICOM exports for the tests of discovery."""

from pathlib import Path

import numpy as np
from helpers import write_dicom_series
from pydicom.uid import generate_uid
from scan_helpers import build_dicom_item
from segmentation_helpers import build_contour, write_rtstruct

from pipeline.core.geometry import Grid, build_affine
from pipeline.io.discovery.unused_files import describe_unused_files

SERIES_SHAPE = (3, 6, 8)
SERIES_GRID = Grid(SERIES_SHAPE, build_affine([[0, 0, 1], [0, 1, 0], [2, 0, 0]], -20))
SQUARE_VERTICES = [(0.5, 1.5), (0.5, 4.5), (3.5, 4.5), (3.5, 1.5)]
SQUARE_MASK = np.zeros(SERIES_SHAPE, bool)
SQUARE_MASK[1, 1:4, 2:5] = True


def build_study(patient_id, study_number=1, **attributes):
    """Return the attributes that the series of one study share."""
    study_uid = generate_uid(entropy_srcs=[patient_id, str(study_number)])[:60]
    uids = {"StudyInstanceUID": study_uid, "FrameOfReferenceUID": f"{study_uid}.1"}
    return {"PatientID": patient_id, **uids, **attributes}


def write_series(directory, study, modality="CT", name_template=None, **attributes):
    """Write a series with random voxels on `SERIES_GRID`, and return its SeriesInstanceUID."""
    uid = generate_uid()
    voxels = np.random.default_rng(int(uid[-6:])).integers(0, 999, SERIES_SHAPE, "i2")
    geometry = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]}
    attributes = {**study, **geometry, "Modality": modality, "SeriesInstanceUID": uid, **attributes}
    name_template = name_template or f"{uid}.{{}}"
    write_dicom_series(Path(directory), voxels, (0, 0, 2), name_template, **attributes)
    return uid


def write_contours(path, study, series_uid=None, name="GTV", **attributes):
    """Write an RTSTRUCT that outlines `SQUARE_MASK`, and references `series_uid` if it is set."""
    frame_item = build_dicom_item(FrameOfReferenceUID=study["FrameOfReferenceUID"])
    if series_uid:
        series_items = [build_dicom_item(SeriesInstanceUID=series_uid)]
        study_item = build_dicom_item(RTReferencedSeriesSequence=series_items)
        frame_item.RTReferencedStudySequence = [study_item]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    attributes |= {"SeriesInstanceUID": generate_uid(), **study}
    contours = {name: [build_contour(1, SQUARE_VERTICES, SERIES_GRID)]}
    return write_rtstruct(
        contours, path, ReferencedFrameOfReferenceSequence=[frame_item], **attributes
    )


def list_groups_by_case(dataset):
    return {case: dataset.list_groups(case) for case in dataset.cases}


def format_warnings(dataset):
    return "\n".join(dataset.warnings + describe_unused_files(dataset))
