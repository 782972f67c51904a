"""Volumes in memory, and their interpolation.

Array axes are channel, z, y, x. An affine maps the index z, y, x to x, y, z in LPS millimeters.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from nibabel.orientations import io_orientation
from numpy.typing import NDArray
from scipy import ndimage

Array = NDArray[Any]
Record = dict[str, Any]
"""An object of the description."""

GRID_TOLERANCE = 0.02  # In voxels.
_ROUNDING_OFFSET = 0.500001  # A position halfway between two voxels rounds up.
_AXIS_LETTERS = ("LR", "PA", "SI")  # The positive and the negative direction of each world axis.


class Grid(NamedTuple):
    """The shape of a volume, and the affine of its voxel centers."""

    shape: tuple[int, ...]
    affine: Array

    @property
    def spacing(self) -> Array:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    def get_subgrid(self, shape: Any, start: Any, step: Any = 1) -> "Grid":
        """Return the grid whose index i is at the index `start + step * i` of this grid."""
        index_map = np.eye(4)
        index_map[range(3), range(3)], index_map[:3, 3] = step, start
        return Grid(tuple(map(int, shape)), self.affine @ index_map)

    def reorder_axes(self, axes: Sequence[int], flipped_axes: Sequence[int]) -> "Grid":
        """Return the grid that has `axes` of this grid, and then reverses `flipped_axes`."""
        grid = Grid(tuple(self.shape[axis] for axis in axes), self.affine[:, [*axes, 3]])
        is_flipped = np.isin(range(3), flipped_axes)
        start = is_flipped * np.subtract(grid.shape, 1)
        return grid.get_subgrid(grid.shape, start, np.where(is_flipped, -1, 1))

    def find_reorientation(self, orientation: str) -> tuple[list[int], list[int]]:
        """Return the arguments of `reorder_axes` for a code of x, y and z, such as RAS."""
        directions = io_orientation(self.affine[:, [2, 1, 0, 3]]).astype(int)[::-1]
        letters = [_AXIS_LETTERS[world_axis][int(sign < 0)] for world_axis, sign in directions]
        pairs = [_AXIS_LETTERS[world_axis] for world_axis, _ in directions]
        axes = [next(a for a in range(3) if letter in pairs[a]) for letter in orientation[::-1]]
        return axes, [axis for axis in range(3) if orientation[2 - axis] not in letters]

    def compute_index_map(self, other: "Grid") -> tuple[Array, bool]:
        """Return the affine to the indices of `other`, and whether the voxel centers coincide."""
        exact_map = np.linalg.solve(other.affine, self.affine)
        integer_map = np.rint(exact_map)
        corners = list_corners(np.zeros(3), np.subtract(self.shape, 1))
        is_exact = np.abs((exact_map - integer_map) @ corners).max() <= GRID_TOLERANCE
        is_permutation = np.array_equal(integer_map[:3, :3] @ integer_map[:3, :3].T, np.eye(3))
        return (integer_map, True) if is_exact and is_permutation else (exact_map, False)

    def has_same_voxels(self, other: "Grid") -> bool:
        """Return whether both grids have the same voxels, in any axis order."""
        index_map, is_exact = self.compute_index_map(other)
        corners = (index_map @ list_corners(np.zeros(3), np.subtract(self.shape, 1)))[:3]
        has_same_bounds = not corners.min(1).any() and (corners.max(1) + 1 == other.shape).all()
        return bool(is_exact and has_same_bounds)


class Volume(NamedTuple):
    """Voxels with their geometry. The `role` is image, label or one_hot."""

    voxels: Array
    affine: Array
    role: str = "image"
    invert_zoom: "Callable[[Array], Volume] | None" = None
    """After a `zoom` step, maps values from this volume's grid to the grid before that step."""
    spacing_grids: tuple[Grid, Grid] | None = None
    """The grids before and after MONAI's `Spacing`, if that has interpolated this volume."""

    @property
    def grid(self) -> Grid:
        return Grid(self.voxels.shape[1:], self.affine)

    def compute_background(self, value: float | None = None) -> Array:
        """Return each channel's value outside the volume. `value` applies only to an image."""
        channels = np.arange(len(self.voxels))
        if self.role != "image":
            return np.asarray((channels == 0) & (self.role == "one_hot"), self.voxels.dtype)
        return self.voxels.min((1, 2, 3)) if value is None else np.full(len(channels), value)

    def resample(self, grid: Grid, background: float | None = None) -> "Volume":
        """Return this volume on `grid`: an image linearly, and a label map by nearest neighbor."""
        index_map, is_exact = grid.compute_index_map(self.grid)
        order = int(self.role == "image" and not is_exact)
        voxels = interpolate_voxels(self.voxels, index_map, grid.shape, order)
        is_outside = find_outside(index_map, grid.shape, self.grid.shape, 0.5)
        if is_outside.any():
            voxels[:, is_outside] = self.compute_background(background)[:, None]
        return Volume(voxels, grid.affine, self.role, spacing_grids=self.spacing_grids)


def list_corners(start: Array, stop: Array) -> Array:
    """Return the homogeneous coordinates of the 8 corners of a box, one in each column."""
    return np.stack(np.meshgrid(*zip(start, stop, strict=True), [1.0])).reshape(4, -1)


def find_thick_axis(spacing: Array) -> int | None:
    """Return the axis whose spacing is over 3 times that of both others, if there is one."""
    return int(spacing.argmax()) if spacing.max() > 3 * np.median(spacing) else None


def find_outside(
    index_map: Array, shape: Sequence[int], source_shape: Sequence[int], margin: float
) -> Array:
    """Return whether each voxel of `shape` is over `margin` from the source's voxel centers."""
    indices, is_outside = np.indices(shape, sparse=True), np.zeros(shape, bool)
    for row, length in zip(index_map[:3], source_shape, strict=True):
        terms = (slope * index for slope, index in zip(row[:3], indices, strict=True) if slope)
        center = (length - 1) / 2
        is_outside |= np.abs(sum(terms, row[3] - center)) > center + margin + 1e-6
    return is_outside


def interpolate_voxels(voxels: Array, index_map: Array, shape: Sequence[int], order: int) -> Array:
    """Return a new array of `shape`, with the values of `voxels` at the mapped indices.

    `order` is 0 for the nearest neighbor, and 1 for linear interpolation. The edge values extend
    indefinitely.
    """
    output_axes = np.abs(index_map[:3, :3]).argmax(1)
    oblique_terms = index_map[:3, :3].copy()
    oblique_terms[range(3), output_axes] = 0
    if len(set(output_axes)) < 3 or (np.abs(oblique_terms) @ shape).max() > 1e-4:
        offset = index_map[:3, 3] + (0 if order else _ROUNDING_OFFSET - 0.5)
        arguments: Any = index_map[:3, :3], offset, tuple(shape), None, order, "nearest"
        return np.stack([ndimage.affine_transform(channel, *arguments) for channel in voxels])
    for axis, output_axis in enumerate(output_axes):
        indices = np.arange(shape[output_axis])
        positions = index_map[axis, output_axis] * indices + index_map[axis, 3]
        voxels = interpolate_axis(voxels, axis, positions, order)
    return voxels.transpose(0, *(np.argsort(output_axes) + 1))


def interpolate_axis(voxels: Array, axis: int, positions: Array, order: int) -> Array:
    """Return the planes at the fractional indices `positions` of the spatial `axis`."""
    positions = positions.clip(0, voxels.shape[axis + 1] - 1)
    if order == 0:
        return voxels.take((positions + _ROUNDING_OFFSET).astype(int), axis + 1)
    lower, upper = (voxels.take(f(positions).astype(int), axis + 1) for f in (np.floor, np.ceil))
    upper -= lower
    upper *= (positions % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    upper += lower
    return upper
