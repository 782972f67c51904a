"""DICOM Segmentations, whose structures are frames at positions in the world (PS3.3 C.8.20)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.geometry import Grid, Matrix, Shape, apply_affine, build_affine
from pipeline.core.volume import SourceMetadata
from pipeline.io.formats.dicom_pixels import iter_frames
from pipeline.io.formats.dicom_values import FrameAttributes
from pipeline.io.formats.voxels import check_limits
from pipeline.io.segmentations.label_maps import add_label_block
from pipeline.io.segmentations.masks import (
    PackedMask,
    TileFile,
    are_on_slices,
    assign_planes,
    group_positions,
    place_mask,
)
from pipeline.io.segmentations.structures import Color, SegmentationHeader, Structure

_SEGMENTATION_TYPES = ("BINARY", "FRACTIONAL", "LABELMAP")
_MAX_FRAME_DEPTH = 0.1  # The extent across the slices, in planes, of a frame parallel to them.


@dataclass(frozen=True)
class _FrameStack:
    """A grid that contains all frames of a segmentation."""

    grid: Grid
    frame_starts: list[list[Shape]]
    """For each frame, the index of its first pixel on each plane that it covers, if any."""
    is_resampled: bool = False
    """Whether the frames were moved to the nearest slices of the image."""

    @classmethod
    def from_starts(cls, affine: Matrix, frame_starts: Iterable[Any], frame_shape: Shape) -> Self:
        """Fit a grid around `frame_starts`, which are indices of `affine` and can be negative."""
        arrays = [np.array(starts, int).reshape(-1, 3) for starts in frame_starts]
        all_starts = np.concatenate([*arrays, np.zeros((1, 3), int)])
        offset = all_starts.min(axis=0)
        shape = all_starts.max(axis=0) - offset + (1, *frame_shape)
        check_limits(1, shape.tolist(), np.dtype(np.uint8))
        grid = Grid(tuple(shape.tolist()), affine @ build_affine(offset=offset))
        return cls(grid, [(starts - offset).tolist() for starts in arrays])


def parse_seg_header(dataset: Any, metadata: SourceMetadata) -> SegmentationHeader:
    """Return the segments and the references of a segmentation, without parsing its frames."""
    structures = [
        Structure(
            str(item.get("SegmentLabel") or "").strip() or f"Segment {item.SegmentNumber}",
            int(item.SegmentNumber),
            _convert_color(item.get("RecommendedDisplayCIELabValue")),
        )
        for item in dataset.SegmentSequence
        if item.SegmentNumber != _get_background_value(dataset)
    ]
    if len(set(numbers := [structure.value for structure in structures])) < len(numbers):
        raise PipelineError(f"SegmentNumber repeats: {format_names(numbers)}")
    studies = [dataset, *dataset.get("StudiesContainingOtherReferencedInstancesSequence", [])]
    series = [item for study in studies for item in study.get("ReferencedSeriesSequence", [])]
    images = [image for item in series for image in item.get("ReferencedInstanceSequence", [])]
    images += dataset.get("SourceImageSequence", [])
    return SegmentationHeader.from_references("dicom-seg", structures, metadata, series, images)


def decode_segments(
    path: Path,
    dataset: Any,
    header: SegmentationHeader,
    structures: Sequence[Structure],
    grid: Grid,
    slice_indices: Matrix,
    tile_file: TileFile,
) -> list[PackedMask]:
    """Decode the frames of `structures` in one pass, and return their masks on `grid`.

    Raises:
        PipelineError: If a frame has no geometry or no declared segment, or has foreground
            outside `grid`.
    """
    if (segmentation_type := dataset.get("SegmentationType")) not in _SEGMENTATION_TYPES:
        expected_types = format_names(_SEGMENTATION_TYPES)
        raise PipelineError(f"SegmentationType is {segmentation_type}; expected {expected_types}")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if (item_count := len(dataset.get("PerFrameFunctionalGroupsSequence", []))) != frame_count > 1:
        raise PipelineError(
            f"NumberOfFrames is {frame_count}, but PerFrameFunctionalGroupsSequence has "
            f"{item_count} items. Tiled slide segmentations are unsupported."
        )
    frames = [FrameAttributes(dataset, index) for index in range(frame_count)]
    frame_shape = int(dataset.Rows), int(dataset.Columns)
    stack = _stack_frames(frames, frame_shape, grid, slice_indices)
    masks = {item.value: PackedMask(item, stack.grid, tile_file) for item in structures}
    masks_by_value = {item.value: masks.get(item.value) for item in header.structures}
    maximum, fractional_numbers = 1, set()
    if segmentation_type == "FRACTIONAL":
        maximum = int(dataset.get("MaximumFractionalValue") or 255)
    for frame, starts, pixels in zip(
        frames, stack.frame_starts, iter_frames(path, dataset), strict=True
    ):
        block = pixels.reshape(1, *frame_shape)
        if segmentation_type == "LABELMAP":
            for start in starts:
                add_label_block(masks_by_value, start, block, _get_background_value(dataset))
            continue
        if (number := frame.get("ReferencedSegmentNumber")) not in masks_by_value:
            raise PipelineError(
                f"a frame has ReferencedSegmentNumber {number}; SegmentSequence declares "
                f"{format_names(masks_by_value)}"
            )
        if number in masks:
            if maximum > 1 and ((block > 0) & (block < maximum)).any():
                fractional_numbers.add(number)
            for start in starts:
                masks[number].add_block(start, block > (maximum - 1) // 2)
    for number, mask in masks.items():
        name = mask.structure.name
        if number in fractional_numbers:
            mask.warnings.append(f"'{name}' is fractional, and was thresholded at {maximum} / 2.")
        if stack.is_resampled:
            mask.warnings.append(
                f"The frames of '{name}' are not the slices of the image, so each slice has the "
                "nearest frame."
            )
    return [place_mask(mask, grid) for mask in masks.values()]


def _stack_frames(
    frames: Sequence[FrameAttributes], shape: tuple[int, int], grid: Grid, slice_indices: Matrix
) -> _FrameStack:
    """Locate frames of `shape` relative to `grid`, whose acquired slices are at `slice_indices`.

    Empty frames are omitted, so the distances between frames do not determine the slice spacing.
    Frames that are parallel to planes of `grid` are therefore stacked on those planes.
    """
    if frames[0].get("ImagePositionPatient") is None and grid.shape == (1, *shape):
        return _FrameStack(grid, [[(0, 0, 0)]] * len(frames))  # A radiograph has no position.
    origins = np.array([_get_vector(frame, "ImagePositionPatient") for frame in frames])
    frame_axes = np.array([_get_pixel_axes(frame) for frame in frames])
    if not np.allclose(frame_axes, axes := frame_axes[0], atol=1e-3):
        raise PipelineError("the frames differ in ImageOrientationPatient or PixelSpacing")
    normal = np.cross(axes[1], axes[0])
    normal /= np.linalg.norm(normal)
    frame_spacing = _estimate_frame_spacing(frames[0], origins @ normal) or grid.spacing.min()
    pixel_steps = np.abs(np.linalg.solve(grid.affine[:3, :3], axes.T))  # In voxels of `grid`.
    depths = pixel_steps @ shape
    if depths[axis := int(depths.argmin())] > _MAX_FRAME_DEPTH:
        affine = build_affine(np.column_stack([normal * frame_spacing, *axes]), origins[0])
        indices = apply_affine(np.linalg.inv(affine).astype(float), origins)
        return _FrameStack.from_starts(affine, np.rint(indices)[:, None], shape)

    slice_vector, plane_count = grid.affine[:3, axis], grid.shape[axis]
    origin = origins[0] - slice_vector * np.linalg.solve(grid.affine, [*origins[0], 1])[axis]
    affine = build_affine(np.column_stack([slice_vector, *axes]), origin)
    indices = apply_affine(np.linalg.inv(affine).astype(float), origins)
    positions, groups = group_positions(indices[:, 0])
    slice_indices = np.arange(plane_count, dtype=float) if axis else slice_indices
    thickness = float(frame_spacing / abs(slice_vector @ normal))
    # A segmentation of the image's own pixels copies SliceThickness, which can exceed the spacing.
    has_image_pixels = np.allclose(pixel_steps.max(axis=0), 1, atol=1e-3)
    is_coarser = thickness > np.diff(slice_indices).max(initial=1) + _MAX_FRAME_DEPTH and (
        frames[0].get("SpacingBetweenSlices") or not has_image_pixels
    )
    is_resampled = bool(is_coarser) or not are_on_slices(positions, slice_indices)
    planes = assign_planes(
        positions, slice_indices, plane_count, thickness if is_resampled else None
    )
    starts = [
        # A frame beyond the image keeps its index, so that `place_mask` rejects its foreground.
        [(plane, y, x) for plane in planes[group]] or ([] if 0 <= z < plane_count else [(z, y, x)])
        for group, (z, y, x) in zip(groups, np.rint(indices), strict=True)
    ]
    return replace(_FrameStack.from_starts(affine, starts, shape), is_resampled=is_resampled)


def _estimate_frame_spacing(frame: FrameAttributes, positions: Matrix) -> float | None:
    """Return the declared spacing in millimeters, or the smallest distance if that is smaller."""
    spacing = frame.get("SpacingBetweenSlices") or frame.get("SliceThickness") or 0
    distances = [abs(float(spacing)), *np.diff(group_positions(positions)[0]).tolist()]
    return min(filter(None, distances), default=None)


def _get_pixel_axes(frame: FrameAttributes) -> Matrix:
    """Return the world displacements of one row and of one column."""
    directions = _get_vector(frame, "ImageOrientationPatient").reshape(2, 3)
    return directions[::-1] * _get_vector(frame, "PixelSpacing")[:, None]


def _get_vector(frame: FrameAttributes, keyword: str) -> Matrix:
    if (value := frame.get(keyword)) is None or not (np.abs(np.array(value, float)) < 1e9).all():
        raise PipelineError(f"a frame has {keyword} {value}, so its location is unknown")
    return np.array(value, float)


def _get_background_value(dataset: Any) -> int | None:
    is_label_map = dataset.get("SegmentationType") == "LABELMAP"
    return int(dataset.get("PixelPaddingValue") or 0) if is_label_map else None


def _convert_color(cielab_value: Any) -> Color | None:
    if np.shape(cielab_value) != (3,):
        return None
    from highdicom.color import CIELabColor

    return CIELabColor.from_dicom_value(cielab_value).to_rgb(clip=True)
