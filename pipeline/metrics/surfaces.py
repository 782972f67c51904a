"""Metrics of the surfaces of label maps, in memory that grows with their area and not the volume.

A surface is represented in two ways: by the voxels on the boundary of a label, and by the cells of
2 x 2 x 2 voxels that the boundary crosses, each of which has an area.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from pipeline.core.geometry import Box
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume
from pipeline.metrics.base import VolumePair
from pipeline.metrics.distances import NearestPointSearch, encode_points
from pipeline.metrics.marching_cubes import compute_cell_areas
from pipeline.runtime.executors import map_in_threads

_CODE_BITS = 8
_SurfaceFinder = Callable[[Volume, Box], tuple[Array, Array]]
"""Returns the label and an integer key of each point in a box that is on a label's surface."""


def compute_surface_metrics(
    pair: VolumePair, labels: Iterable[int], tolerance: float
) -> dict[int, dict[str, float]]:
    """Return the surface distances and both kinds of surface Dice of each of `labels`.

    A label that is in only one volume scores 0, and its distances are the diagonal of the grid.
    """
    grid = pair.reference.grid
    # Headers round the spacing, and a neighbor at exactly the tolerance must be included.
    max_distance = tolerance * (1 + 1e-5)
    score_voxels = partial(_score_voxels, NearestPointSearch(grid), max_distance)
    cell_search = NearestPointSearch(grid, max_distance)
    score_cells = partial(_score_cells, cell_search, compute_cell_areas(grid.affine))
    voxel_scores = _score_surfaces(pair, _find_surface_voxels, score_voxels)
    cell_scores = _score_surfaces(pair, _find_surface_cells, score_cells)
    diagonal_mm = float(np.linalg.norm(grid.spacing * grid.shape * np.greater(grid.shape, 1)))
    worst_scores = {
        "hd95": diagonal_mm,
        "mean_surface_distance": diagonal_mm,
        "surface_dice": 0.0,
        "area_weighted_surface_dice": 0.0,
    }
    return {
        label: worst_scores | voxel_scores.get(label, {}) | cell_scores.get(label, {})
        for label in labels
    }


def _score_surfaces(
    pair: VolumePair,
    find_surfaces: _SurfaceFinder,
    score_label: Callable[[list[Array]], dict[str, float]],
) -> dict[int, dict[str, float]]:
    """Call `score_label` with the sorted keys of both surfaces of each label in both volumes."""

    def collect_surfaces(volume: Volume) -> dict[int, list[Array]]:
        keys_by_label: dict[int, list[Array]] = {}
        for block in pair.map_blocks(lambda box: _group_by_label(*find_surfaces(volume, box))):
            for label, keys in block.items():
                keys_by_label.setdefault(label, []).append(keys)
        return keys_by_label

    def score_surfaces(label: int) -> dict[str, float]:
        return score_label([np.sort(np.concatenate(surface[label])) for surface in surfaces])

    surfaces = collect_surfaces(pair.prediction), collect_surfaces(pair.reference)
    labels = list(surfaces[0].keys() & surfaces[1].keys())
    return dict(zip(labels, map_in_threads(score_surfaces, labels), strict=True))


def _group_by_label(labels: Array, keys: Array) -> dict[int, Array]:
    sort_order = np.argsort(labels, kind="stable")
    unique_labels, offsets = np.unique(labels[sort_order], return_index=True)
    return dict(zip(map(int, unique_labels), np.split(keys[sort_order], offsets[1:]), strict=False))


def _find_surface_voxels(volume: Volume, box: Box) -> tuple[Array, Array]:
    """Return the foreground voxels of `box` that share a face with another label or the border.

    The key of a voxel is its encoded position. An axis of extent 1 has no border, so a slice has a
    2D contour.
    """
    grid = volume.grid
    voxels = volume.read(halo_box := box.add_halo((1, 1, 1)) & grid.box)[0]
    is_surface = np.zeros(voxels.shape, bool)
    for axis, extent in enumerate(grid.shape):
        planes, surface_mask = np.moveaxis(voxels, axis, 0), np.moveaxis(is_surface, axis, 0)
        is_transition = planes[1:] != planes[:-1]
        surface_mask[1:] |= is_transition
        surface_mask[:-1] |= is_transition
        if extent > 1:  # These planes are either on the border of the grid or outside `box`.
            surface_mask[0] = surface_mask[-1] = True
    is_surface &= voxels != 0
    interior = box.get_relative_slices(halo_box)
    offsets = np.unravel_index(np.flatnonzero(is_surface[interior]), box.shape)
    return voxels[interior][offsets], encode_points(map(np.add, offsets, box.start), grid)


def _find_surface_cells(volume: Volume, box: Box) -> tuple[Array, Array]:
    """Return each cell of `box` with several labels, once for each of its non-zero labels.

    Along each axis, cell `i` has the voxels `i - 1` and `i`, so a grid has one cell more than
    voxels. The key of a cell is its encoded position, followed by its marching cubes code.
    An axis of extent 1 has one cell, which has its voxel twice. The contour of a slice is thereby
    extruded, and its area is proportional to its length.
    """
    shape = volume.grid.shape
    steps = np.greater(shape, 1).astype(int)
    stop = np.add(box.stop, steps * np.equal(box.stop, shape))
    voxels = volume.read_padded(Box.from_shape(stop - box.start + steps, box.start - steps))[0]
    minima = maxima = voxels
    for axis in np.flatnonzero(steps):
        lower, upper = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
        minima = np.minimum(minima[lower], minima[upper])
        maxima = np.maximum(maxima[lower], maxima[upper])
    offsets = np.unravel_index(np.flatnonzero(minima != maxima), minima.shape)
    first_corners = np.ravel_multi_index(offsets, voxels.shape)
    corner_coordinates = np.indices((2, 2, 2)).reshape(3, 8, 1) * steps[:, None, None]
    corner_offsets = np.asarray(np.ravel_multi_index(tuple(corner_coordinates), voxels.shape))
    corners = voxels.take(first_corners + corner_offsets)
    cells = encode_points(map(np.add, offsets, box.start), volume.grid)
    labels, keys = [], []
    for index, corner_labels in enumerate(corners):
        codes = np.zeros(len(cells), np.uint8)
        for bit, other_labels in enumerate(corners):
            codes |= (other_labels == corner_labels) * np.uint8(1 << bit)
        # A label is listed for the first corner that has it.
        selection = np.flatnonzero((corner_labels != 0) & (codes % (1 << index) == 0))
        labels.append(corner_labels[selection])
        keys.append(cells[selection] << _CODE_BITS | codes[selection])
    return np.concatenate(labels), np.concatenate(keys)


def _score_voxels(
    search: NearestPointSearch, max_distance: float, surfaces: list[Array]
) -> dict[str, float]:
    directed_distances = search.compute_distances(*surfaces)
    all_distances = np.concatenate(directed_distances)
    return {
        "hd95": max(float(np.percentile(distances, 95)) for distances in directed_distances),
        "mean_surface_distance": float(all_distances.mean()),
        "surface_dice": float((all_distances <= max_distance).mean()),
    }


def _score_cells(
    search: NearestPointSearch, cell_areas: Array, surfaces: list[Array]
) -> dict[str, float]:
    distances = search.compute_distances(*(keys >> _CODE_BITS for keys in surfaces))
    is_within_tolerance = np.isfinite(np.concatenate(distances))
    areas = cell_areas[np.concatenate(surfaces) % (1 << _CODE_BITS)]
    return {"area_weighted_surface_dice": float(areas[is_within_tolerance].sum() / areas.sum())}
