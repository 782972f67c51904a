"""An oblique DICOM phantom with a hole, and readers that are independent of the package."""

from pathlib import Path

import highdicom
import numpy as np
import pydicom
from helpers import write_dicom_series
from matplotlib.path import Path as Polygon
from pydicom.uid import generate_uid
from scipy.spatial.transform import Rotation

AXES = Rotation.from_euler("xyz", [20, -15, 35], degrees=True).as_matrix().T
PATIENT = {"PatientName": "Müller^Zoë", "PatientID": "MRN4711", "PatientBirthDate": "19610203"}


def create_labels():
    """Return a ring with a filled hole, an empty hole with an island, and labels on the border."""
    labels = np.zeros((6, 17, 19), np.uint8)  # A frame is not a whole number of bytes.
    labels[1:4, 2:14, 1:16] = 1
    labels[1:3, 4:7, 3:6] = 2
    labels[1:4, 5:12, 8:14] = 0
    labels[2, 8, 10] = 1
    labels[5, -2:, -3:] = 2
    return labels


def write_oblique_series(directory, voxels, **attributes):
    attributes = {
        "SpecificCharacterSet": "ISO_IR 192",
        **PATIENT,
        "StudyID": "7",
        "StudyDate": "20200102",
        "StudyTime": "101112",
        "PatientPosition": "HFS",
        "StudyInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
        "ImageOrientationPatient": AXES[:2].ravel().round(8).tolist(),
    } | attributes
    return write_dicom_series(directory, voxels.astype(np.int16), 2.5 * AXES[2], **attributes)


def read_slices(directory):
    slices = map(pydicom.dcmread, Path(directory).iterdir())
    return sorted(slices, key=lambda item: AXES[2] @ np.array(item.ImagePositionPatient, float))


def read_seg_masks(path, slices):
    """Return each segment's mask by name. highdicom finds the frames by their references."""
    seg = highdicom.seg.segread(path)
    uids = [item.SOPInstanceUID for item in slices]
    masks = seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    return {item.SegmentLabel: masks[..., index] for index, item in enumerate(seg.SegmentSequence)}


def read_rtstruct_masks(path, slices):
    """Return each ROI's mask by name, as the union of the pixel centers inside its polygons."""
    dataset, masks = pydicom.dcmread(path), {}
    shape, uids = (slices[0].Rows, slices[0].Columns), [item.SOPInstanceUID for item in slices]
    pixel_centers = np.indices(shape).reshape(2, -1).T
    for roi, item in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True):
        mask = masks[roi.ROIName] = np.zeros((len(slices), *shape), bool)
        for contour in item.get("ContourSequence", []):
            z = uids.index(contour.ContourImageSequence[0].ReferencedSOPInstanceUID)
            points = np.array(contour.ContourData, float).reshape(contour.NumberOfContourPoints, 3)
            points = (points - np.array(slices[z].ImagePositionPatient, float)) @ AXES.T
            assert np.abs(points[:, 2]).max() < 0.01
            polygon = Polygon(points[:, 1::-1] / np.array(slices[z].PixelSpacing, float))
            mask[z] |= polygon.contains_points(pixel_centers).reshape(shape)
    return masks
