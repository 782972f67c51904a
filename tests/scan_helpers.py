"""Helpers that write and read scan files for the tests of the file formats."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
from helpers import read_volume
from scipy.spatial.transform import Rotation

from pipeline.core.geometry import build_affine
from pipeline.io.formats.registry import open_scan

SPACING = (0.8, 1.3, 2.5)
ROTATION = Rotation.from_euler("xyz", (12, -20, 31), degrees=True)
SFORM = build_affine(ROTATION.as_matrix() * SPACING, (5, -6, 7))
UNIT_SFORM = np.diag([-1.0, -1, 1, 1])
MONOCHROME1_ATTRIBUTES = {"PhotometricInterpretation": "MONOCHROME1", "Modality": "CR"}
RESCALE_ATTRIBUTES = {"RescaleSlope": 2, "RescaleIntercept": -100}


def create_noise(dtype="int16", shape=(9, 14, 11)):
    return np.random.default_rng(0).uniform(0, 120, shape).astype(dtype)


def read_scan(path):
    """Return the voxels and the grid of an image, as `open_scan` reads them."""
    with open_scan(path, "image", path.parent) as volume:
        return read_volume(volume), volume.grid


def write_nifti(
    path,
    voxels=None,
    *,
    shape=(6, 5, 4),
    sform=SFORM,
    spacing=SPACING,
    qfac=1,
    quaternion=(0, 0, 0),
    qoffset=(10, 20, 30),
    header_class=nibabel.Nifti1Header,
    **header_fields,
):
    """Write the header fields verbatim; nibabel's image classes would make them consistent."""
    voxels = np.ones(shape[::-1], np.uint8) if voxels is None else voxels
    path, header = Path(path), header_class()
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(voxels.shape[::-1])
    header["pixdim"][:4] = qfac, *spacing
    header["srow_x"], header["srow_y"], header["srow_z"] = sform[:3]
    header["quatern_b"], header["quatern_c"], header["quatern_d"] = quaternion
    header["qoffset_x"], header["qoffset_y"], header["qoffset_z"] = qoffset
    for name, value in header_fields.items():
        header[name] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".hdr":
        header["magic"] = header.pair_magic
        path.write_bytes(header.binaryblock)
        path.with_suffix(".img").write_bytes(voxels.tobytes())
    else:
        header["vox_offset"] = header.single_vox_offset
        path.write_bytes(header.binaryblock + bytes(4) + voxels.tobytes())
    return path


def convert_to_lps(affine):
    return np.diag([-1, -1, 1, 1]) @ affine[:, [2, 1, 0, 3]]


def build_dicom_item(**attributes):
    dicom_item = pydicom.Dataset()
    dicom_item.update(attributes)
    return dicom_item


def build_real_world_item(
    slope=None, intercept=0, first_value=0, last_value=4095, unit="ms", table=None
):
    dicom_item = build_dicom_item(MeasurementUnitsCodeSequence=[build_dicom_item(CodeValue=unit)])
    dicom_item.add_new("RealWorldValueFirstValueMapped", "US", first_value)
    dicom_item.add_new("RealWorldValueLastValueMapped", "US", last_value)
    if table is None:
        dicom_item.RealWorldValueSlope, dicom_item.RealWorldValueIntercept = slope, intercept
    else:
        dicom_item.RealWorldValueLUTData = table.tolist()
    return dicom_item
