"""The tracing of a 2D mask as closed polygons."""

__lazy_modules__ = ["contourpy"]

from collections.abc import Iterator
from typing import cast

import numpy as np
from contourpy import contour_generator

from pipeline.core.geometry import Matrix
from pipeline.core.statistics import Array

# A vertex is 0.49 pixels from the center of an inside pixel. So readers that test pixel centers,
# and readers that round vertices to pixels and include the outline, both restore the mask.
_CONTOUR_LEVEL = 0.51
_SUBPIXELS = 100  # Vertices are integers in this unit, so that comparing them is exact.

type _Vertex = tuple[int, int]


def trace_polygons(mask: Array) -> Iterator[Matrix]:
    """Yield the y, x vertices of one polygon for each 4-connected component of `mask`.

    A hole is part of its component's polygon (the keyhole technique of PS3.3 C.8.8.6.3), so the
    result does not depend on whether a reader unites or subtracts nested polygons.
    """
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return
    mask = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    generator = contour_generator(z=mask.astype(float), fill_type="OuterOffset")
    components = cast(tuple[list[Array], list[Array]], generator.filled(_CONTOUR_LEVEL, 2))
    for points, offsets in zip(*components, strict=True):
        vertices = np.rint(points[:, ::-1] * _SUBPIXELS).astype(int)
        outline, *holes = (ring[:-1] for ring in np.split(vertices, offsets[1:-1]))
        polygon = _remove_collinear_vertices(_join_holes(outline, holes, mask))
        yield polygon / _SUBPIXELS + (rows[0] - 1, columns[0] - 1)


def _join_holes(outline: Array, holes: list[Array], mask: Array) -> Array:
    """Connect the leftmost vertex of each hole to the nearest vertex on its left."""
    detours: dict[_Vertex, list[_Vertex]] = {}
    for hole in holes:
        ring = list(map(tuple, np.roll(hole, -hole[:, 1].argmin(), axis=0).tolist()))
        y, x = ring[0]
        outside_column = np.flatnonzero(~mask[y // _SUBPIXELS, : x // _SUBPIXELS])[-1]
        junction = y, round((outside_column + _CONTOUR_LEVEL) * _SUBPIXELS)
        # The channel avoids pixel centers, since readers disagree about a point on an edge.
        channel = [junction, (y + 10, junction[1] + 25), (y + 10, x - 25)]
        detours[junction] = [*channel[1:], *ring, ring[0], *reversed(channel)]
    polygon, stack = [], list(map(tuple, outline[::-1].tolist()))
    while stack:  # A junction may be on another hole.
        polygon.append(vertex := stack.pop())
        stack += reversed(detours.pop(vertex, []))
    return np.array(polygon)


def _remove_collinear_vertices(polygon: Array) -> Array:
    incoming_edges = polygon - np.roll(polygon, 1, axis=0)
    outgoing_edges = np.roll(incoming_edges, -1, axis=0)
    products = incoming_edges * outgoing_edges[:, ::-1]
    return np.asarray(polygon[products[:, 0] != products[:, 1]])
