"""CT series of 512 x 512 slices with a scanner's amount of attributes, built from sarcoma scans."""

import tempfile
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, JPEGLosslessSV1, generate_uid

from benchmarks.datasets import read_voxels, tile_by_mirroring

SLICE_SHAPE = (512, 512)
_PRIVATE_ELEMENT_COUNT = 100
_ATTRIBUTES = {
    "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
    "SOPClassUID": CTImageStorage,
    "Modality": "CT",
    "PatientID": "P0001",
    "SliceThickness": 1,
    "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
    "PixelSpacing": [0.9765625, 0.9765625],
    "RescaleIntercept": -1024,
    "RescaleSlope": 1,
}


def encode_jpeg_lossless(pixels: np.ndarray) -> bytes:
    """Return the encapsulated PixelData of one slice, as GDCM encodes it."""
    import SimpleITK as sitk

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "slice.dcm")
        sitk.WriteImage(sitk.GetImageFromArray(pixels), path, True, compressor="JPEG")
        return pydicom.dcmread(path).PixelData


def write_series_dataset(
    sarcoma_directory: Path, output_directory: Path, slice_count: int, is_compressed: bool
) -> None:
    """Write the case `a`, whose group `CT` repeats the slices of the first patient."""
    voxels = read_voxels(min(sarcoma_directory.glob("*/CT_image.nii.gz")))
    stored_voxels = (voxels + 1024).clip(0, 4095).astype(np.uint16)
    slices = [tile_by_mirroring(pixels, SLICE_SHAPE) for pixels in stored_voxels]
    pixel_data = list(map(encode_jpeg_lossless if is_compressed else np.ndarray.tobytes, slices))

    dataset = pydicom.Dataset()
    dataset.set_pixel_data(slices[0], "MONOCHROME2", 12)
    dataset.update(_ATTRIBUTES)
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        setattr(dataset, keyword, generate_uid())
    private_block = dataset.private_block(0x0019, "BENCHMARK", create=True)
    for index in range(_PRIVATE_ELEMENT_COUNT):
        private_block.add_new(index, "DS", index)
    syntax = JPEGLosslessSV1 if is_compressed else ExplicitVRLittleEndian
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset["PixelData"].VR = "OB" if is_compressed else "OW"

    (series_directory := output_directory / "a" / "CT").mkdir(parents=True)
    for index in range(slice_count):
        dataset.SOPInstanceUID, dataset.InstanceNumber = generate_uid(), index + 1
        dataset.ImagePositionPatient = [-250, -250, index]
        dataset.PixelData = pixel_data[index % len(pixel_data)]
        dataset.save_as(series_directory / f"{index:05}.dcm", enforce_file_format=True)
