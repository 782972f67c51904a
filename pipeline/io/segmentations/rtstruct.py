"""DICOM RT Structure Sets, whose structures are polygons in world coordinates (PS3.3 C.8.8.6)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.geometry import Grid, Matrix, apply_affine
from pipeline.core.statistics import Array
from pipeline.core.volume import SourceMetadata
from pipeline.io.segmentations.masks import (
    PackedMask,
    TileFile,
    are_on_slices,
    assign_planes,
    group_positions,
)
from pipeline.io.segmentations.polygons import rasterize_polygons
from pipeline.io.segmentations.structures import SegmentationHeader, Structure

_CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_MAX_CONTOUR_DEPTH = 0.5  # The extent of a contour across the slices, in planes.


def parse_rtstruct_header(dataset: Any, metadata: SourceMetadata) -> SegmentationHeader:
    """Return the ROIs and the references of a structure set, without parsing its contours."""
    for keyword in ("StructureSetROISequence", "ROIContourSequence"):
        if keyword not in dataset:
            raise PipelineError(f"{keyword} is missing: the file has no contours or is truncated")
    rois = dataset.StructureSetROISequence
    names = {int(roi.ROINumber): str(roi.get("ROIName") or "").strip() for roi in rois}
    if len(names) < len(rois):
        raise PipelineError(f"ROINumber repeats: {format_names(roi.ROINumber for roi in rois)}")
    colors = {
        int(item.ReferencedROINumber): np.array(item.get("ROIDisplayColor") or (), int, ndmin=1)
        for item in dataset.ROIContourSequence
    }
    structures = []
    for number in {**names, **colors}:
        rgb = [min(max(0, int(component)), 255) for component in colors.get(number, ())]
        color = (rgb[0], rgb[1], rgb[2]) if len(rgb) == 3 else None
        structures.append(Structure(names.get(number) or f"ROI {number}", number, color))
    frames = dataset.get("ReferencedFrameOfReferenceSequence", [])
    series = [
        item
        for frame in frames
        for study in frame.get("RTReferencedStudySequence", [])
        for item in study.get("RTReferencedSeriesSequence", [])
    ]
    images = [image for item in series for image in item.get("ContourImageSequence", [])] or [
        image
        for contour in _iter_contours(dataset)
        for image in contour.get("ContourImageSequence", [])
    ]
    frame_uids = [frame.get("FrameOfReferenceUID") for frame in (*frames, dataset)]
    if frame_uid := next(filter(None, [*frame_uids, *_get_frame_uids(dataset).values()]), None):
        uids = (metadata.dicom_uids or {}) | {"FrameOfReferenceUID": str(frame_uid)}
        metadata = replace(metadata, dicom_uids=uids)
    return SegmentationHeader.from_references("rtstruct", structures, metadata, series, images)


def rasterize_rois(
    dataset: Any,
    header: SegmentationHeader,
    structures: Sequence[Structure],
    grid: Grid,
    slice_indices: Matrix,
    tile_file: TileFile,
) -> list[PackedMask]:
    """Rasterize the closed contours of `structures` on `grid`.

    Raises:
        PipelineError: If a contour is not parallel to the slices, if an ROI has another frame of
            reference than the rest, or if all closed contours are outside `grid`.
    """
    frame_uids, masks, inside_flags = _get_frame_uids(dataset), [], []
    frame_uid = (header.metadata.dicom_uids or {}).get("FrameOfReferenceUID")
    for structure in structures:
        name, number = structure.name, structure.value
        if len(set(frame_uids.values())) > 1 and frame_uids.get(number, frame_uid) != frame_uid:
            raise PipelineError(
                f"'{name}' is in the frame of reference {frame_uids[number]}, not in {frame_uid}. "
                "Exclude it with --structures, or export it with its own image."
            )
        masks.append(mask := PackedMask(structure, grid, tile_file))
        contours = list(_iter_contours(dataset, number))
        type_counts = Counter(contour.ContourGeometricType for contour in contours)
        for contour_type, count in type_counts.items():
            if contour_type not in _CLOSED_TYPES:
                mask.warnings.append(
                    f"'{name}' has contours of type {contour_type} ({count}), which enclose no "
                    "area and were not rasterized."
                )
        closed_contours = (item for item in contours if item.ContourGeometricType in _CLOSED_TYPES)
        if polygons := [points for points in map(_parse_points, closed_contours) if len(points)]:
            world_to_index = np.linalg.inv(grid.affine).astype(float)
            polygons = [apply_affine(world_to_index, points) for points in polygons]
            _add_polygons(mask, polygons, slice_indices, "CLOSEDPLANAR_XOR" in type_counts)
            inside_flags += [_is_inside(polygon, grid).any() for polygon in polygons]
    if (
        inside_flags
        and not any(inside_flags)
        and not any(mask.bounding_box.voxel_count for mask in masks)
    ):
        raise PipelineError(
            f"all contours of {format_names(structure.name for structure in structures)} are "
            f"outside the image ({grid}). Check that the structure set belongs to this image."
        )
    return masks


def _add_polygons(
    mask: PackedMask, polygons: Sequence[Matrix], slice_indices: Matrix, is_xor: bool
) -> None:
    """Add polygons whose vertices are z, y, x indices of the grid of `mask`."""
    name, shape = mask.structure.name, mask.grid.shape
    depths = np.max([np.ptp(polygon, axis=0) for polygon in polygons], axis=0)
    axis = 0 if depths[0] < 0.01 else int(depths.argmin())
    if depths[axis] > _MAX_CONTOUR_DEPTH:
        raise PipelineError(
            f"a contour of '{name}' crosses {depths[axis]:.1f} slices of the image ({mask.grid}), "
            "so it was drawn on another image or on a reformatted plane. Use that image, or "
            "exclude the structure with --structures."
        )
    if axis:
        slice_indices = np.arange(shape[axis], dtype=float)
    positions, groups = group_positions(np.array([item[:, axis].mean() for item in polygons]))
    gaps, thickness = np.diff(positions), None
    if not are_on_slices(positions, slice_indices):
        thickness = max(1.0, float(np.quantile(gaps, 0.5, method="lower"))) if len(gaps) else 1.0
        mask.warnings.append(
            f"'{name}' has contours between the slices of the image, so each slice has the "
            "nearest contours."
        )
    elif (gaps > np.diff(slice_indices).max(initial=1) + 0.5).sum() > max(1, len(gaps) / 2):
        mask.warnings.append(
            f"'{name}' has contours on {len(positions)} slices that are mostly not adjacent. The "
            "slices between them are background, and were not interpolated."
        )
    has_partial_overlap, plane_shape = False, (*shape[:axis], *shape[axis + 1 :])
    for group, planes in enumerate(assign_planes(positions, slice_indices, shape[axis], thickness)):
        outlines = [
            np.delete(polygons[i], axis, axis=1) for i in np.flatnonzero(groups == group).tolist()
        ]
        pixels, is_united = rasterize_polygons(outlines, plane_shape, is_xor)
        has_partial_overlap |= is_united
        for plane in planes:
            mask.add_block(np.insert([0, 0], axis, plane).tolist(), np.expand_dims(pixels, axis))
    if has_partial_overlap:
        mask.warnings.append(f"'{name}' has contours that cross each other; their union is used.")
    if outside_count := sum(not _is_inside(polygon, mask.grid).all() for polygon in polygons):
        mask.warnings.append(
            f"'{name}' was clipped: {outside_count} of its {len(polygons)} contours are partly or "
            "fully outside the image."
        )


def _is_inside(indices: Matrix, grid: Grid) -> Array:
    """Return whether each point is within the outer edges of `grid`, allowing for rounding."""
    extents = np.array(grid.shape)
    return np.asarray((np.abs(indices - (extents - 1) / 2) <= extents / 2 + 0.1).all(axis=1))


def _get_frame_uids(dataset: Any) -> dict[int | None, str]:
    """Return the frame of reference of each ROI that declares one, by ROINumber."""
    return {
        int(roi.ROINumber): str(uid)
        for roi in dataset.StructureSetROISequence
        if (uid := roi.get("ReferencedFrameOfReferenceUID"))
    }


def _iter_contours(dataset: Any, roi_number: int | None = None) -> Iterator[Any]:
    for item in dataset.ROIContourSequence:
        if roi_number in (None, item.ReferencedROINumber):
            yield from item.get("ContourSequence") or ()


def _parse_points(contour: Any) -> Matrix:
    """Return the x, y, z points of a contour.

    The raw bytes are parsed, since pydicom creates an object for each number, and leaves a value
    of more than 64 KiB in an explicit-VR file undecoded.
    """
    text = (getattr(contour.get_item("ContourData"), "value", None) or b"").strip(b"\0 ")
    values = np.array(text.split(b"\\") if text else (), float)
    if len(values) % 3 or not (np.abs(values) < 1e9).all():
        raise PipelineError(
            f"ContourData has {len(values)} values from {values.min():g} to {values.max():g}; "
            "expected three finite coordinates for each point"
        )
    return values.reshape(-1, 3)
