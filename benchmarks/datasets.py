"""The benchmark datasets, all built from the sarcoma scans. docs/performance.md describes them."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from isal import isal_zlib

from pipeline.io.formats.registry import open_scan, read_header

BODY_SHAPE = (256, 384, 384)


def tile_by_mirroring(array: np.ndarray, shape) -> np.ndarray:
    padding = [
        (0, max(0, target_size - size))
        for target_size, size in zip(shape, array.shape, strict=True)
    ]
    return np.pad(array, padding, mode="symmetric")[tuple(map(slice, shape))]


def read_voxels(path: Path) -> np.ndarray:
    with open_scan(path, "image", Path(tempfile.gettempdir())) as volume:
        return volume.load_voxels()[0]


def _iterate_scans(sarcoma_directory: Path, modality: str):
    """Yield the name, image, mask and x, y, z spacing of each patient."""
    for patient_directory in sorted(filter(Path.is_dir, sarcoma_directory.iterdir())):
        image_path = patient_directory / f"{modality}_image.nii.gz"
        mask = read_voxels(patient_directory / f"{modality}_mask.nii.gz").astype(np.uint8)
        spacing = read_header(image_path).grid.spacing[::-1].tolist()
        yield patient_directory.name, read_voxels(image_path), mask, spacing


def _write_case(case_directory: Path, image, labels, spacing, compress=False) -> None:
    # The import is local because the GPU suites run on hosts without SimpleITK.
    import SimpleITK as sitk

    case_directory.mkdir(parents=True)
    for group, voxels in (("CT", image), ("SEG", labels)):
        scan = sitk.GetImageFromArray(voxels)
        scan.SetSpacing(spacing[: voxels.ndim])
        sitk.WriteImage(scan, case_directory / f"{group}.mha", compress)


def write_body_dataset(sarcoma_directory: Path, output_directory: Path) -> None:
    for case_name, image, mask, spacing in _iterate_scans(sarcoma_directory, "CT"):
        for group, voxels in (("CT", image.astype(np.int16)), ("SEG", mask)):
            write_tiled_scan(
                voxels, output_directory / case_name / f"{group}.mha", BODY_SHAPE, spacing
            )


def write_compressed_body_dataset(sarcoma_directory: Path, output_directory: Path) -> None:
    for case_name, image, mask, spacing in _iterate_scans(sarcoma_directory, "CT"):
        tiled_image = tile_by_mirroring(image.astype(np.int16), BODY_SHAPE)
        tiled_mask = tile_by_mirroring(mask, BODY_SHAPE)
        _write_case(output_directory / case_name, tiled_image, tiled_mask, spacing, compress=True)


def write_irregular_dataset(sarcoma_directory: Path, output_directory: Path) -> None:
    """Write float32 MR images with dense labels, in shapes that no chunk or patch divides."""
    for index, (case_name, source_image, _, _) in enumerate(
        _iterate_scans(sarcoma_directory, "MR_T1")
    ):
        shape = (131 + 7 * index, 317 - 5 * index, 263 + 3 * index)
        image = tile_by_mirroring(source_image, shape) * 0.37
        labels = np.digitize(image, np.percentile(image, [50, 80])).astype(np.uint8)
        _write_case(output_directory / case_name, image.astype(np.float32), labels, (0.9, 0.9, 1.7))


def write_crop_dataset(
    sarcoma_directory: Path, output_directory: Path, case_count: int, shape
) -> None:
    """Write `case_count` crops around tumors. A `shape` with two axes produces 2D files."""
    scans = list(_iterate_scans(sarcoma_directory, "CT"))
    tumor_indices_by_scan = [np.argwhere(mask) for _, _, mask, _ in scans]
    random_generator = np.random.default_rng(0)
    crop_shape = (1, *shape)[-3:]
    for case_index in range(case_count):
        _, image, mask, spacing = scans[case_index % len(scans)]
        tumor_indices = tumor_indices_by_scan[case_index % len(scans)]
        tumor_voxel = tumor_indices[random_generator.integers(len(tumor_indices))]
        crop_start = np.maximum(0, tumor_voxel - random_generator.integers(crop_shape))
        crop_slices = tuple(map(slice, crop_start, crop_start + crop_shape))
        image_crop, mask_crop = (
            tile_by_mirroring(voxels[crop_slices], crop_shape).reshape(shape)
            for voxels in (image, mask)
        )
        case_directory = output_directory / f"case{case_index:04}"
        _write_case(case_directory, image_crop.astype(np.int16), mask_crop, spacing)


def write_tiled_scan(voxels, path: Path, shape, spacing=(1, 1, 1), compress: bool = False) -> None:
    """Write `voxels`, tiled to `shape` by mirroring, as a MetaImage, one slice at a time."""
    element_type = {"int16": "MET_SHORT", "uint8": "MET_UCHAR"}[voxels.dtype.name]
    compressor = isal_zlib.compressobj(1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(
            f"ObjectType = Image\nNDims = 3\nBinaryData = True\nCompressedData = {compress}\n"
            "TransformMatrix = 1 0 0 0 1 0 0 0 1\nOffset = 0 0 0\n"
            f"ElementSpacing = {' '.join(map(str, spacing))}\n"
            f"DimSize = {shape[2]} {shape[1]} {shape[0]}\nElementType = {element_type}\n"
            "ElementDataFile = LOCAL\n".encode()
        )
        for slice_index in tile_by_mirroring(np.arange(len(voxels)), shape[:1]):
            slice_bytes = tile_by_mirroring(voxels[slice_index], shape[1:]).tobytes()
            file.write(compressor.compress(slice_bytes) if compress else slice_bytes)
        file.write(compressor.flush() if compress else b"")


WRITERS_BY_DATASET = {
    "body": write_body_dataset,
    "compressed": write_compressed_body_dataset,
    "irregular": write_irregular_dataset,
    "2d": partial(write_crop_dataset, case_count=200, shape=(384, 384)),
    "small_4": partial(write_crop_dataset, case_count=4, shape=(32, 32, 32)),
    "small_200": partial(write_crop_dataset, case_count=200, shape=(32, 32, 32)),
    "small_2000": partial(write_crop_dataset, case_count=2000, shape=(32, 32, 32)),
}
