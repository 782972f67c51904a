"""Boxes of voxel indices, and grids that map voxel indices to world coordinates.

Indices are ordered z, y, x, like array axes. World coordinates are x, y, z in LPS millimeters.
"""

__lazy_modules__ = ["nibabel.orientations"]

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import add, neg, sub
from types import EllipsisType
from typing import Any, Self

import numpy as np
from nibabel.orientations import io_orientation
from numpy.typing import ArrayLike, NDArray

from pipeline.core.errors import PipelineError

Shape = tuple[int, ...]
Slices = tuple[EllipsisType | slice, ...]
Matrix = NDArray[np.float64]

GRID_TOLERANCE = 0.02
"""Grids are equal if their corners agree to this fraction of a voxel, as headers round values."""
AXIS_DIRECTIONS = {"L": (0, 1), "R": (0, -1), "P": (1, 1), "A": (1, -1), "S": (2, 1), "I": (2, -1)}
"""The world axis and the sign of each letter of an orientation code."""
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""The homogeneous matrix from LPS to RAS world coordinates. It is its own inverse."""


@dataclass(frozen=True, slots=True)
class Box:
    """The half-open range of voxel indices from `start` to `stop`, both in z, y, x order."""

    start: Shape
    stop: Shape

    @classmethod
    def from_shape(cls, shape: Iterable[int], start: Iterable[int] = (0, 0, 0)) -> Self:
        (z, y, x), (depth, height, width) = map(int, start), map(int, shape)
        return cls((z, y, x), (z + depth, y + height, x + width))

    @property
    def shape(self) -> Shape:
        (z0, y0, x0), (z1, y1, x1) = self.start, self.stop
        return max(0, z1 - z0), max(0, y1 - y0), max(0, x1 - x0)

    @property
    def voxel_count(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> Slices:
        """The slices that select this box from an array whose last axes are z, y, x."""
        return (..., *map(slice, self.start, self.stop))

    def get_relative_slices(self, outer_box: "Box") -> Slices:
        """Return the slices that select this box from an array of the voxels of `outer_box`."""
        return self.add_offset(map(neg, outer_box.start)).slices

    def add_offset(self, offset: Iterable[int]) -> "Box":
        """Return a copy that is translated by `offset` voxels."""
        return Box.from_shape(self.shape, map(sum, zip(self.start, offset, strict=True)))

    def add_halo(self, halo: Shape) -> "Box":
        """Return a copy that is extended by `halo` voxels on both sides of each axis."""
        return Box(tuple(map(sub, self.start, halo)), tuple(map(add, self.stop, halo)))

    def is_inside(self, shape: Shape) -> bool:
        """Return whether the box lies within the bounds of an array of `shape`."""
        (z1, y1, x1), (depth, height, width) = self.stop, shape
        return min(self.start) >= 0 and z1 <= depth and y1 <= height and x1 <= width

    def __and__(self, other: "Box") -> "Box":
        return Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))

    def __or__(self, other: "Box") -> "Box":
        """Return the smallest box that contains both boxes."""
        return Box(tuple(map(min, self.start, other.start)), tuple(map(max, self.stop, other.stop)))

    def iter_tiles(self, shape: Shape) -> Iterator["Box"]:
        """Yield disjoint tiles of `shape` in z, y, x order, clipped to this box."""
        for start in itertools.product(*map(range, self.start, self.stop, shape)):
            yield Box.from_shape(shape, start) & self

    def get_corners(self) -> Matrix:
        """Return the indices of the eight corner voxels, one per row."""
        bounds = [(start, stop - 1) for start, stop in zip(self.start, self.stop, strict=True)]
        return np.array(list(itertools.product(*bounds)), dtype=np.float64)

    def __str__(self) -> str:
        return f"[{', '.join(map('{}:{}'.format, self.start, self.stop))}]"


@dataclass(frozen=True, eq=False)
class Grid:
    """The geometry of a volume.

    Attributes:
        shape: The number of voxels along z, y and x.
        affine: The 4 x 4 matrix that maps a voxel index to the world coordinates of its center.

    Raises:
        PipelineError: If `affine` is singular, or has an entry that is NaN or at least 1e12.
    """

    shape: Shape
    affine: Matrix

    def __post_init__(self) -> None:
        # Every sample constructs grids, so this avoids np.linalg, which releases the GIL per call.
        (x0, x1, x2), (y0, y1, y2), (z0, z1, z2) = self.affine[:3, :3].tolist()
        determinant = x0 * (y1 * z2 - y2 * z1) - x1 * (y0 * z2 - y2 * z0) + x2 * (y0 * z1 - y1 * z0)
        if not (max_entry := np.abs(self.affine).max()) < 1e12 or abs(determinant) < 1e-30:
            raise PipelineError(
                "invalid affine: expected entries below 1e12 and a non-zero determinant, got "
                f"{max_entry=:g} and {determinant=:g}. Check the spacing, direction and origin"
            )

    @property
    def box(self) -> Box:
        return Box((0, 0, 0), self.shape)

    @property
    def spacing(self) -> Matrix:
        """The voxel size along z, y and x, in millimeters."""
        return np.asarray(np.sqrt(np.square(self.affine[:3, :3]).sum(axis=0)))

    @cached_property
    def _inverse_affine(self) -> Matrix:
        return np.asarray(np.linalg.inv(self.affine), np.float64)

    def compute_index_map(self, other_grid: "Grid") -> Matrix:
        """Return the affine from indices of this grid to those of `other_grid`."""
        return other_grid._inverse_affine @ self.affine

    def compute_integer_index_map(self, other_grid: "Grid") -> Matrix | None:
        """Return the rounded index map if it only flips, permutes and shifts by integers."""
        exact_map = self.compute_index_map(other_grid)
        integer_map = np.rint(exact_map)
        if np.abs(exact_map - integer_map)[:3, 3].max() > GRID_TOLERANCE:
            return None  # The offset of the first voxel rejects most grids.
        linear_map = np.abs(integer_map[:3, :3])
        if not ((linear_map.sum(axis=0) == 1).all() and (linear_map.sum(axis=1) == 1).all()):
            return None
        corners = self.box.get_corners()
        deviations = apply_affine(exact_map, corners) - apply_affine(integer_map, corners)
        return integer_map if np.abs(deviations).max() <= GRID_TOLERANCE else None

    def has_same_voxels(self, other_grid: "Grid") -> bool:
        """Return whether both grids have the same voxels, in any axis order."""
        if (index_map := self.compute_integer_index_map(other_grid)) is None:
            return False
        corners = apply_affine(index_map, self.box.get_corners())
        return compute_enclosing_box(corners) == other_grid.box

    def is_equivalent(self, other_grid: "Grid") -> bool:
        """Return whether both grids have the same voxels in the same order."""
        has_same_shape = self.shape == other_grid.shape
        index_map = self.compute_integer_index_map(other_grid) if has_same_shape else None
        return index_map is not None and np.array_equal(index_map, np.eye(4))

    def contains_voxels(self, other_grid: "Grid", indices: ArrayLike) -> bool:
        """Return whether this grid contains the voxel centers of `other_grid` at `indices`."""
        points = apply_affine(other_grid.compute_index_map(self), indices) + 0.5
        upper_bounds = np.add(self.shape, GRID_TOLERANCE)
        return bool(((points >= -GRID_TOLERANCE) & (points <= upper_bounds)).all())

    def get_subgrid(self, box: Box) -> "Grid":
        """Return the grid of `box`, which may extend beyond the bounds of this grid."""
        return Grid(box.shape, self.affine @ build_affine(offset=box.start))

    def __str__(self) -> str:
        """Format the shape as z, y, x and the spacing as x, y, z, as in a config."""
        shape_text, spacing_text = format_shape(self.shape), format_shape(self.spacing[::-1])
        origin_text = ", ".join(f"{coordinate:.6g}" for coordinate in self.affine[:3, 3])
        return f"shape {shape_text}, spacing {spacing_text} mm, origin ({origin_text})"


def apply_affine(matrix: Matrix, points: ArrayLike) -> Matrix:
    """Transform each row of `points` with a 4 x 4 affine matrix."""
    return np.asarray(points, dtype=np.float64) @ matrix[:3, :3].T + matrix[:3, 3]


def build_affine(linear_map: ArrayLike | None = None, offset: ArrayLike = 0.0) -> Matrix:
    """Build a 4 x 4 affine matrix from a 3 x 3 `linear_map` and a translation `offset`."""
    matrix = np.eye(4)
    matrix[:3, 3] = offset
    if linear_map is not None:
        matrix[:3, :3] = linear_map
    return matrix


def compute_block_shape(shape: Shape, unit_shape: Shape, max_voxels: int) -> Shape:
    """Return the largest multiple of `unit_shape` within `max_voxels`, extending x, y, then z."""
    block_shape = list(unit_shape)
    for axis in (2, 1, 0):
        max_factor = max(1, max_voxels // math.prod(block_shape))
        block_shape[axis] *= min(max_factor, math.ceil(shape[axis] / unit_shape[axis]))
    return tuple(block_shape)


def shrink_shape(shape: Shape, max_voxels: int) -> Shape:
    """Halve the longest axis of `shape` repeatedly until it has at most `max_voxels`."""
    extents = list(shape)
    while math.prod(extents) > max(1, max_voxels):
        extents[extents.index(max(extents))] = math.ceil(max(extents) / 2)
    return tuple(extents)


def compute_enclosing_box(points: Matrix) -> Box:
    """Return the smallest box that contains the voxels on both sides of each point."""
    first_index, last_index = np.floor(points.min(axis=0)), np.ceil(points.max(axis=0))
    return Box(tuple(map(int, first_index)), tuple(int(index) + 1 for index in last_index))


def compute_covering_box(box: Box, grid: Grid, other_grid: Grid) -> Box:
    """Return the box of the voxels of `other_grid` that intersect `box` of `grid`."""
    corners = Box(box.start, tuple(stop + 1 for stop in box.stop)).get_corners() - 0.5
    corner_indices = apply_affine(grid.compute_index_map(other_grid), corners) + 0.5
    start = np.floor(corner_indices.min(axis=0) + GRID_TOLERANCE)
    stop = np.ceil(corner_indices.max(axis=0) - GRID_TOLERANCE)
    return Box.from_shape(np.maximum(1, stop - start), start)


def has_overlap(grid: Grid, other_grid: Grid) -> bool:
    return (compute_covering_box(grid.box, grid, other_grid) & other_grid.box).voxel_count > 0


def compute_orientation(grid: Grid) -> str:
    """Return the orientation code nearest to the directions of x, y and z, such as "LPS"."""
    return _compute_orientation(tuple(map(tuple, grid.affine[:3, 2::-1].tolist())))


@lru_cache
def _compute_orientation(axis_vectors: tuple[tuple[float, ...], ...]) -> str:
    letters_by_direction = {direction: letter for letter, direction in AXIS_DIRECTIONS.items()}
    directions = io_orientation(build_affine(axis_vectors)).astype(int).tolist()
    return "".join(letters_by_direction[world_axis, sign] for world_axis, sign in directions)


def compute_reorientation(*orientations: str) -> tuple[list[int], list[bool]]:
    """Compute the axis permutation and flips from `orientations[0]` to `orientations[1]`.

    Returns:
        For z, y and x of `orientations[1]`, the source axis and whether it is flipped.
    """
    source_code, target_code = (code[::-1] for code in orientations)
    source_world_axes = [AXIS_DIRECTIONS[letter][0] for letter in source_code]
    axes = [source_world_axes.index(AXIS_DIRECTIONS[letter][0]) for letter in target_code]
    return axes, [letter not in source_code for letter in target_code]


def expand_per_axis(name: str, value: float | Sequence[float], minimum: float = 0) -> list[Any]:
    """Expand a scalar to one value per axis. `name` is the parameter to report in an error."""
    values = list(value) if isinstance(value, Sequence) else [value] * 3
    if len(values) != 3 or min(values) < minimum:
        raise ValueError(f"{name} takes one value or three, of at least {minimum}; got {value}")
    return values


def format_shape(extents: Iterable[float]) -> str:
    """Format a shape or a spacing, such as "64x128x128"."""
    return "x".join(f"{extent:.4g}" if extent % 1 else str(int(extent)) for extent in extents)
