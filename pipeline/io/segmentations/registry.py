"""The functions that recognize a segmentation file, list its structures and open their masks."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from pipeline.core.errors import PipelineError, add_error_context
from pipeline.core.geometry import Grid
from pipeline.core.volume import SourceMetadata
from pipeline.io.formats.dicom import DICOM_EXTENSIONS, read_metadata
from pipeline.io.formats.dicom_files import handle_pydicom_errors, is_dicom, read_dataset
from pipeline.io.formats.nrrd import NrrdReader
from pipeline.io.formats.registry import get_scan_extension, get_scan_stem, open_scan, read_header
from pipeline.io.formats.voxels import require_regular_file
from pipeline.io.segmentations.dicom_seg import decode_segments, parse_seg_header
from pipeline.io.segmentations.label_maps import binarize_mask, parse_slicer_header, split_layers
from pipeline.io.segmentations.masks import TileFile
from pipeline.io.segmentations.rtstruct import parse_rtstruct_header, rasterize_rois
from pipeline.io.segmentations.structures import SegmentationHeader, Structure, StructureMask

_PARSERS_BY_SOP_CLASS = {
    "1.2.840.10008.5.1.4.1.1.481.3": parse_rtstruct_header,
    "1.2.840.10008.5.1.4.1.1.66.4": parse_seg_header,
    "1.2.840.10008.5.1.4.1.1.66.7": parse_seg_header,  # Label Map Segmentation Storage
}
_PREFIX_BYTES = 2048
_UNDEFINED_LENGTH = 0xFFFFFFFF


def is_segmentation(path: Path) -> bool:
    """Return whether `path` is an RTSTRUCT, a DICOM SEG or a 3D Slicer segmentation.

    Any other DICOM file costs one small read.
    """
    try:
        return _read_dicom_segmentation(path) is not None or _read_slicer_header(path) is not None
    except (PipelineError, OSError):  # Opening the file reports the cause.
        return _has_segmentation_uid(path)


def read_segmentation_header(path: Path) -> SegmentationHeader:
    """List the structures of a file, and the images that it refers to, without reading a mask.

    A scan for which `is_segmentation` is False is the mask of one structure, named by its stem.

    Raises:
        PipelineError: If the header is corrupt.
    """
    with add_error_context(str(path)):
        return _parse_header(path, _read_dicom_segmentation(path))


@contextmanager
def open_structure_masks(
    path: Path,
    grid: Grid,
    scratch_directory: Path | None,
    selection: Collection[Structure] | None = None,
    image_metadata: SourceMetadata | None = None,
) -> Iterator[list[StructureMask]]:
    """Decode the structures of a file once, and yield their masks in the order of the header.

    Args:
        path: An RTSTRUCT, a DICOM SEG, a 3D Slicer segmentation or the mask of one structure.
        grid: The grid of the image that the file refers to, which is the grid of every mask.
        scratch_directory: The directory for the decoded masks. If None, they are in memory.
        selection: The structures of `read_segmentation_header` to decode. The default is all.
        image_metadata: The metadata of the image. It locates the acquired slices of a DICOM
            series that was resampled to one slice spacing.

    Raises:
        PipelineError: If the file is corrupt, or its structures do not fit `grid`.
    """
    slice_indices = np.arange(grid.shape[0], dtype=float)
    if image_metadata and image_metadata.dicom_frames:
        slice_indices = np.unique([float(z) for *_, z in image_metadata.dicom_frames["frames"]])
    with closing(TileFile(scratch_directory)) as tile_file:
        with add_error_context(str(path)):
            header = _parse_header(path, dataset := _read_dicom_segmentation(path))
        structures = [item for item in header.structures if selection is None or item in selection]
        if not structures:
            masks = []
        elif dataset is None:
            with (
                open_scan(path, "label", scratch_directory) as volume,
                add_error_context(str(path)),
            ):
                if header.format == "slicer":
                    masks = split_layers(volume, header, structures, grid, tile_file)
                else:
                    masks = [binarize_mask(volume, structures[0], grid, tile_file)]
        else:
            with add_error_context(str(path)), handle_pydicom_errors():
                arguments = dataset, header, structures, grid, slice_indices, tile_file
                is_rtstruct = header.format == "rtstruct"
                masks = (
                    rasterize_rois(*arguments) if is_rtstruct else decode_segments(path, *arguments)
                )
        for mask in masks:
            if not mask.bounding_box.voxel_count:
                mask.warnings.append(f"'{mask.structure.name}' has no voxels on the image's grid.")
        yield list(masks)


def _parse_header(path: Path, dataset: Any) -> SegmentationHeader:
    if dataset is None:
        mask_header = SegmentationHeader("mask", (Structure(get_scan_stem(path)),))
        return _read_slicer_header(path) or mask_header
    with handle_pydicom_errors():
        return cast(SegmentationHeader, _get_parser(dataset)(dataset, read_metadata(dataset)))


def _read_dicom_segmentation(path: Path) -> Any:
    """Return the dataset of an RTSTRUCT or a SEG, or None for any other path."""
    if not (_has_segmentation_uid(path) and is_dicom(path)):
        return None
    with handle_pydicom_errors():
        dataset = read_dataset(path)
        if not _get_parser(dataset):
            return None
        # pydicom returns the first items of a truncated sequence without an error.
        last_element = dataset.get_item(max(dataset.keys()), keep_deferred=True)
        if last_element.is_raw and not dataset.file_meta.TransferSyntaxUID.is_deflated:
            expected_bytes = last_element.value_tell + last_element.length % _UNDEFINED_LENGTH
            if (byte_count := path.stat().st_size) < expected_bytes:
                raise PipelineError(f"truncated file: {byte_count:,} of {expected_bytes:,} bytes")
    return dataset


def _get_parser(dataset: Any) -> Any:
    uids = dataset.get("SOPClassUID"), dataset.file_meta.get("MediaStorageSOPClassUID")
    return next(filter(None, map(_PARSERS_BY_SOP_CLASS.get, uids)), None)


def _has_segmentation_uid(path: Path) -> bool:
    """Return whether the start of a file contains the SOP class UID of an RTSTRUCT or a SEG."""
    if get_scan_extension(path) in DICOM_EXTENSIONS:
        with suppress(PipelineError, OSError), require_regular_file(path).open("rb") as file:
            prefix = file.read(_PREFIX_BYTES)
            return any(uid.encode() in prefix for uid in _PARSERS_BY_SOP_CLASS)
    return False


def _read_slicer_header(path: Path) -> SegmentationHeader | None:
    if get_scan_extension(path) not in NrrdReader.extensions:
        return None
    header = read_header(path)
    is_empty = header.grid.box.voxel_count == 1 and get_scan_stem(path).lower().endswith(".seg")
    return parse_slicer_header(header.metadata) if header.metadata.segments or is_empty else None
