"""Rasterizing closed polygons whose vertices are in pixel coordinates.

A pixel is foreground if its center is inside a polygon or on its path (DICOM PS3.3 C.8.8.6.3).
The scanline method takes time in proportion to the area plus the perimeter, whereas a
point-in-polygon test takes the area times the vertex count.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.core.geometry import GRID_TOLERANCE, Matrix, Shape
from pipeline.core.statistics import Array


def rasterize_polygons(
    polygons: Sequence[Matrix], shape: Shape, is_xor: bool
) -> tuple[Array, bool]:
    """Rasterize the polygons of one structure on one plane.

    Args:
        polygons: For each polygon, one row and column coordinate for each vertex.
        shape: The numbers of rows and columns. Parts of a polygon beyond them are clipped.
        is_xor: Whether to combine the polygons by exclusive or. Otherwise a polygon within the
            foreground of larger ones is a hole, and any other polygon is foreground.

    Returns:
        The boolean mask, and whether polygons that overlap without nesting were united.
    """
    polygons = [_snap_to_centers(polygon) for polygon in polygons]
    if not is_xor:  # A repeated polygon would otherwise be a hole in itself.
        unique_polygons = {np.unique(polygon, axis=0).tobytes(): polygon for polygon in polygons}
        polygons = sorted(unique_polygons.values(), key=_compute_area, reverse=True)
    interiors, paths = np.zeros((2, *shape), bool)
    has_partial_overlap = False
    for polygon in polygons:
        start = np.ceil(polygon.min(axis=0)).clip(0, shape).astype(int)
        stop = (np.floor(polygon.max(axis=0)) + 1).clip(start, shape).astype(int)
        window = tuple(map(slice, start, stop))
        interior, path = _rasterize_polygon(polygon - start, tuple(stop - start))
        if is_xor or (interiors[window] | paths[window])[interior].all():
            interiors[window] ^= interior
        else:
            has_partial_overlap |= bool(interiors[window][interior].any())
            interiors[window] |= interior
        paths[window] |= path
    return interiors | paths, has_partial_overlap


def _snap_to_centers(polygon: Matrix) -> Matrix:
    """Undo the rounding of decimal coordinates, for paths that run through pixel centers."""
    centers = np.rint(polygon) + 0.0  # The sum converts -0.0, whose bytes differ, to 0.0.
    return np.where(np.abs(polygon - centers) <= GRID_TOLERANCE, centers, polygon)


def _compute_area(polygon: Matrix) -> float:
    rows, columns = polygon.T
    return abs(float(rows @ np.roll(columns, 1) - columns @ np.roll(rows, 1))) / 2


def _rasterize_polygon(polygon: Matrix, shape: Shape) -> tuple[Array, Array]:
    """Return the pixels that are strictly inside by the even-odd rule, and those on the path."""
    row_count, column_count = shape
    row_crossings = _find_crossings(polygon, row_count)
    column_crossings = _find_crossings(polygon[:, ::-1], column_count)[:, ::-1]
    toggles = np.zeros((row_count, column_count + 1), bool)
    rows, columns = np.ceil(row_crossings).clip(0, shape).astype(int).T
    np.logical_xor.at(toggles, (rows, columns), True)
    points = np.concatenate([polygon, row_crossings, column_crossings])
    centers = np.rint(points)
    is_on_center = (np.abs(points - centers) < 1e-6) & (centers >= 0) & (centers < shape)
    path = np.zeros(shape, bool)
    path[*centers[is_on_center.all(axis=1)].astype(int).T] = True
    return np.logical_xor.accumulate(toggles, axis=1)[:, :-1] & ~path, path


def _find_crossings(polygon: Matrix, row_count: int) -> Matrix:
    """Return the points at which the edges cross a row. An edge excludes its larger row bound."""
    starts, ends = polygon, np.roll(polygon, -1, axis=0)
    bounds = np.sort([starts[:, 0], ends[:, 0]], axis=0)
    first_rows, stop_rows = np.ceil(bounds).clip(0, row_count).astype(int)
    counts = stop_rows - first_rows
    edges = np.repeat(np.arange(len(polygon)), counts)
    rows = np.arange(len(edges)) + (stop_rows - counts.cumsum())[edges]
    starts, deltas = starts[edges], (ends - starts)[edges]
    columns = starts[:, 1] + (rows - starts[:, 0]) / deltas[:, 0] * deltas[:, 1]
    return np.stack([rows, columns], axis=1)
