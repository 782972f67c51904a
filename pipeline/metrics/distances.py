"""Nearest-neighbor distances between two sets of grid points."""

__lazy_modules__ = ["scipy.spatial"]

import itertools
import math
from collections.abc import Iterable

import numpy as np
from scipy.spatial import KDTree

from pipeline.core.geometry import Grid, Shape, apply_affine
from pipeline.core.statistics import Array
from pipeline.runtime.resources import get_core_count

_LOOKUP_RADIUS = 2
_MAX_LOOKUP_COUNT = 19
_MAX_SINGLE_THREAD_QUERIES = 200_000


def encode_points(coordinates: Iterable[Array], grid: Grid) -> Array:
    """Encode z, y and x, each from 0 to the extent of `grid` inclusive, as one integer."""
    return np.ravel_multi_index(tuple(coordinates), _get_padded_shape(grid))


def _get_padded_shape(grid: Grid) -> Shape:
    """Return a shape in which the offset of a lookup cannot wrap around to another row's point."""
    return tuple(extent + 1 + _LOOKUP_RADIUS for extent in grid.shape)


class NearestPointSearch:
    """Computes exact distances in millimeters between sorted arrays of `encode_points`.

    Most points of a good prediction are next to a point of the reference. The nearest offsets are
    therefore looked up by binary search, and only the remaining points need a k-d tree.

    Args:
        grid: The grid of the points.
        max_distance: The distance from which the result is infinity.
    """

    def __init__(self, grid: Grid, max_distance: float = math.inf) -> None:
        self._affine, self._shape = grid.affine, _get_padded_shape(grid)
        self._max_distance, linear_map = max_distance, grid.affine[:3, :3]
        offsets = np.array(
            [*itertools.product(range(-_LOOKUP_RADIUS, _LOOKUP_RADIUS + 1), repeat=3)]
        )
        distances = np.linalg.norm(offsets @ linear_map.T, axis=1)
        # Every offset that is nearer than this limit is in `offsets`.
        limit = (_LOOKUP_RADIUS + 1) / np.linalg.norm(np.linalg.inv(linear_map), axis=1).max()
        limit = min(limit, np.sort(distances)[_MAX_LOOKUP_COUNT])
        self._needs_tree = limit < max_distance
        is_nearest = distances < min(limit, max_distance)
        flat_offsets = offsets[is_nearest] @ [self._shape[1] * self._shape[2], self._shape[2], 1]
        self._lookups = sorted(zip(distances[is_nearest], flat_offsets, strict=True))

    def compute_distances(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Return, for both non-empty arrays, each point's distance to the other array."""
        return self._search_targets(first, second), self._search_targets(second, first)

    def _search_targets(self, sources: Array, targets: Array) -> Array:
        distances, pending = np.full(len(sources), np.inf), np.arange(len(sources))
        for distance, offset in self._lookups:
            candidates = sources[pending] + offset
            is_found = targets.take(np.searchsorted(targets, candidates), mode="clip") == candidates
            distances[pending[is_found]], pending = distance, pending[~is_found]
        if self._needs_tree and len(pending):
            # With compact nodes, a query far from the surface takes three times as long.
            tree = KDTree(
                self._decode_points(targets), 48, compact_nodes=False, balanced_tree=False
            )
            distances[pending] = tree.query(
                self._decode_points(sources[pending]),
                distance_upper_bound=self._max_distance,
                workers=get_core_count() if len(pending) > _MAX_SINGLE_THREAD_QUERIES else 1,
            )[0]
        return distances

    def _decode_points(self, points: Array) -> Array:
        return apply_affine(self._affine, np.stack(np.unravel_index(points, self._shape), axis=1))
