"""The area of the marching cubes surface in a cell of 2 x 2 x 2 voxels.

Corner `4 * z + 2 * y + x` of a cell is the voxel at the offset z, y, x. Bit `i` of a cell's *code*
is set if corner `i` is inside the object.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from pipeline.core.geometry import Matrix
from pipeline.core.statistics import Array

_AXIS_BITS = (4, 2, 1)
_Vertex = tuple[float, ...]
"""The midpoint of an edge of the unit cube, as z, y, x."""
_Polygon = tuple[_Vertex, ...]


def compute_cell_areas(affine: Matrix) -> Array:
    """Return the surface area in mm² for each of the 256 codes, on a grid with `affine`."""
    codes, triangles = _list_triangles()
    return np.bincount(codes, _compute_areas(triangles @ affine[:3, :3].T), minlength=256)


@cache
def _list_triangles() -> tuple[Array, Array]:
    """Return the code and the three vertices of each triangle of all cells."""
    codes, triangles = [], []
    for code in range(256):
        # A code and its complement have the same surface, which encloses the minority of corners.
        minority = code if code.bit_count() <= 4 else ~code
        for polygon in _iter_polygons({corner for corner in range(8) if minority >> corner & 1}):
            triangles += _triangulate_polygon(polygon)
            codes += [code] * (len(polygon) - 2)
    return np.array(codes), np.array(triangles)


def _iter_polygons(corners: set[int]) -> Iterator[_Polygon]:
    """Yield the polygon that cuts off each edge-connected group of at most four `corners`."""
    while corners:
        group = {min(corners)}
        for _ in range(3):
            group |= corners & {corner ^ bit for corner in group for bit in _AXIS_BITS}
        corners = corners - group
        vertices = [
            tuple(0.5 if bit == edge_bit else float(corner & bit > 0) for bit in _AXIS_BITS)
            for corner in sorted(group)
            for edge_bit in _AXIS_BITS
            if corner ^ edge_bit not in group
        ]
        polygon = [vertices.pop()]
        while vertices:  # Each face of the cube has either two of the vertices or none.
            polygon.append(next(filter(lambda other: _share_face(polygon[-1], other), vertices)))
            vertices.remove(polygon[-1])
        yield tuple(polygon)


def _share_face(vertex: _Vertex, other: _Vertex) -> bool:
    return any(first == second != 0.5 for first, second in zip(vertex, other, strict=True))


@cache
def _triangulate_polygon(polygon: _Polygon) -> list[_Polygon]:
    """Return the triangulation with the largest area, which has the areas of the classic table."""
    candidates = [
        [
            (polygon[0], polygon[apex], polygon[-1]),
            *_triangulate_polygon(polygon[: apex + 1]),
            *_triangulate_polygon(polygon[apex:]),
        ]
        for apex in range(1, len(polygon) - 1)
    ]
    if not candidates:
        return []
    return candidates[_compute_areas(np.array(candidates)).sum(axis=1).argmax()]


def _compute_areas(triangles: Array) -> Array:
    """Return the area of each triangle. The last two axes are its vertices and the coordinates."""
    sides = np.diff(triangles, axis=-2)
    return np.asarray(np.linalg.norm(np.cross(sides[..., 0, :], sides[..., 1, :]), axis=-1) / 2)
