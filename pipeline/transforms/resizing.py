"""Resampling along the axes of a grid, one axis at a time, with a choice of interpolation.

Each output voxel is a fixed weighted sum of source voxels, so it is the same in every box.
"""

__lazy_modules__ = ["pipeline.transforms.interpolation"]

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pipeline.core.geometry import Box, Grid, Matrix, Shape, compute_block_shape, shrink_shape
from pipeline.core.statistics import Array
from pipeline.core.volume import BLOCK_VOXELS, InPlaceVolume, LazyValue, View, Volume
from pipeline.transforms.interpolation import sum_weighted_rows

Interpolation = Literal["nearest", "nearest-exact", "linear", "cubic"]

# The spline's weights decay by a factor of 3.7 per voxel, to float32 precision at this radius.
_SPLINE_RADIUS = 12
_SPLINE_POLE = math.sqrt(3) - 2
# A block is large compared to the spline's radius, because neighboring blocks share that halo.
_BLOCK_UNIT_SHAPE, _BLOCK_VOXELS = (64, 64, 64), 1 << 21
_MAX_INTERMEDIATE_VOXELS = 1 << 22


@dataclass(frozen=True)
class AxisScaling:
    """The map between the indices of one axis before and after resizing.

    Attributes:
        source_length: The number of source voxels.
        length: The number of output voxels.
        extent: The length that the output covers, in source voxels. Both have the same center.
    """

    source_length: int
    length: int
    extent: float

    @property
    def is_identity(self) -> bool:
        return self.source_length == self.length == self.extent

    def compute_source_positions(self, interpolation: Interpolation) -> Matrix:
        """Return the position in the source of each output voxel."""
        centers, offset = np.arange(self.length) + 0.5, (self.source_length - self.extent) / 2
        return _scale_centers(centers, self.extent / self.length, offset, interpolation)

    def compute_output_positions(self, interpolation: Interpolation) -> Matrix:
        """Return the position in the output of each source voxel."""
        centers = np.arange(self.source_length) + 0.5 - (self.source_length - self.extent) / 2
        positions = _scale_centers(centers, self.length / self.extent, 0, interpolation)
        return positions.clip(0, self.length - 1)


def _scale_centers(
    centers: Array, scale: float, offset: float, interpolation: Interpolation
) -> Matrix:
    """Convert distances from the edge of one grid to indices of another, rounded for `nearest`.

    A position midway between two voxels is decided by its rounding error. These operations are
    therefore those of SciPy for `nearest`, and the float32 ones of torch for `nearest-exact`.
    """
    if interpolation == "nearest-exact":
        positions: Array = (centers * float(np.float32(scale)) - 0.5 + offset).astype(np.float32)
        return np.floor(positions + np.float32(0.5)).astype(np.float64)
    positions = centers * scale - 0.5 + offset
    return np.floor(positions + 0.5) if interpolation == "nearest" else positions


class _AxisFilter(NamedTuple):
    """The source indices and the weights of each output index of one axis, as (indices, taps)."""

    indices: Array
    weights: Array

    @staticmethod
    def from_scaling(scaling: AxisScaling, interpolation: Interpolation) -> "_AxisFilter":
        interpolation = "nearest" if scaling.is_identity else interpolation
        positions = scaling.compute_source_positions(interpolation)[:, None]
        radius = {"linear": 1, "cubic": _SPLINE_RADIUS}.get(interpolation, 0)
        indices = np.floor(positions) + (np.arange(-radius, radius) + 1 if radius else 0)
        distances = np.abs(positions - indices)
        weights = _evaluate_spline(distances) if interpolation == "cubic" else 1 - distances
        weights /= weights.sum(axis=1, keepdims=True)
        indices = indices.clip(0, scaling.source_length - 1)  # The edge values extend outward.
        return _AxisFilter(indices.astype(np.int32), weights.astype(np.float32))

    def find_source_range(self, start: int, stop: int) -> tuple[int, int]:
        return int(self.indices[start, 0]), int(self.indices[stop - 1, -1]) + 1

    def apply(self, voxels: Array, axis: int, box: Box) -> Array:
        """Map c, z, y, x `voxels` from the source range of `box` to its range, along `axis`."""
        rows = slice(box.start[axis], box.stop[axis])
        indices, weights = self.indices[rows] - self.indices[rows.start, 0], self.weights[rows]
        if indices.shape[1] == 1:
            is_identity = np.array_equal(indices[:, 0], np.arange(len(indices)))
            return voxels if is_identity else voxels.take(indices[:, 0], axis + 1)
        if axis == 2:  # The kernel vectorizes over the axes after the filtered one.
            return _filter_dimension(voxels.mT, 2, indices, weights).mT
        return _filter_dimension(voxels, axis + 1, indices, weights)


def _filter_dimension(voxels: Array, dimension: int, indices: Array, weights: Array) -> Array:
    outer_shape, (length, *inner_shape) = voxels.shape[:dimension], voxels.shape[dimension:]
    rows = np.ascontiguousarray(voxels, np.float32).reshape(-1, length, math.prod(inner_shape))
    sums = np.empty((len(rows), len(indices), rows.shape[2]), np.float32)
    sum_weighted_rows(rows, indices, weights, sums)
    return sums.reshape(*outer_shape, len(indices), *inner_shape)


def _evaluate_spline(distances: Matrix) -> Matrix:
    """Evaluate the cubic B-spline that interpolates a unit impulse, including its prefilter."""
    knots = np.floor(distances)[..., None] + np.arange(-1, 3)
    offsets = np.abs(distances[..., None] - knots)
    basis = ((2 - offsets) ** 3 - 4 * np.maximum(0, 1 - offsets) ** 3) / 6
    return np.asarray((math.sqrt(3) * _SPLINE_POLE ** np.abs(knots) * basis).sum(axis=-1))


class ResizingMethod(NamedTuple):
    """The interpolation of a volume, and that of an axis that is resampled separately."""

    interpolation: Interpolation
    thick_axis: int | None
    thick_axis_interpolation: Interpolation

    def get_interpolation(self, axis: int) -> Interpolation:
        return self.thick_axis_interpolation if axis == self.thick_axis else self.interpolation


class ResizedView(View, InPlaceVolume):
    """A view that rescales each axis: an image to float32, a label map by nearest neighbor.

    A cubic spline overshoots at edges, so its result is clipped to the range of the source: of the
    same slice if there is a thick axis, and of the same channel otherwise.

    Args:
        source: The input volume.
        grid: The output grid.
        scalings: The map between the two grids along z, y and x.
        method: The interpolation of this view.
        inverse_method: The interpolation of a prediction from `grid` to the source's grid.
    """

    is_expensive = True

    def __init__(
        self,
        source: Volume,
        grid: Grid,
        scalings: Sequence[AxisScaling],
        method: ResizingMethod,
        inverse_method: ResizingMethod,
    ) -> None:
        super().__init__(source, grid, dtype=np.float32 if source.role == "image" else None)
        self._scalings, self._inverse_method = scalings, inverse_method
        self._thick_axis, self._filters = method.thick_axis, list[_AxisFilter]()
        for axis, scaling in enumerate(scalings):
            interpolation = method.get_interpolation(axis)
            if source.role == "label" and interpolation in ("linear", "cubic"):
                interpolation = "nearest"
            self._filters.append(_AxisFilter.from_scaling(scaling, interpolation))
        self._is_clipped = any(weights.shape[1] > 2 for _, weights in self._filters)
        self._slab_axis = method.thick_axis or 0
        self._value_ranges = LazyValue[Array]()

    @property
    def block_shape(self) -> Shape:
        shape = compute_block_shape(self.grid.shape, _BLOCK_UNIT_SHAPE, _BLOCK_VOXELS)
        return tuple(map(min, shape, self.grid.shape))

    def read_into(self, box: Box, out: Array) -> None:
        source_box, axis = self._find_source_box(box), self._slab_axis
        shape = _replace_element(box.shape, axis, source_box.shape[axis])
        if math.prod(shape) > _MAX_INTERMEDIATE_VOXELS and box.voxel_count > 1:
            for tile in box.iter_tiles(shrink_shape(box.shape, box.voxel_count - 1)):
                self.read_into(tile, out[tile.get_relative_slices(box)])
            return
        slices = np.empty((self.channels, *shape), self.dtype)
        for slab in source_box.iter_tiles(self._compute_slab_shape(source_box)):
            voxels = self._resize_slices(slab, box)
            offset = np.subtract(slab.start, source_box.start)
            slices[Box.from_shape(voxels.shape[1:], offset).slices] = voxels
        voxels = self._filters[axis].apply(slices, axis, box)
        if self._is_clipped and self._thick_axis is None:
            voxels.clip(*self._value_ranges.get_or_compute(self._measure_value_ranges), out=voxels)
        out[...] = voxels

    def estimate_read_bytes(self, shape: Shape) -> int:
        box = Box.from_shape(shape, np.subtract(self.grid.shape, shape) // 2) & self.grid.box
        source_box, axis = self._find_source_box(box), self._slab_axis
        slab_shape = self._compute_slab_shape(source_box)
        slice_voxels = box.voxel_count // box.shape[axis]
        voxel_count = min(slice_voxels * source_box.shape[axis], _MAX_INTERMEDIATE_VOXELS)
        voxel_count += 3 * max(math.prod(slab_shape), slice_voxels * slab_shape[axis])
        working_bytes = 4 * self.channels * voxel_count + 2 * self.compute_nbytes(shape)
        return self.source.estimate_read_bytes(slab_shape) + working_bytes

    def compute_inverse_positions(self, axis: int) -> Matrix:
        """Return the position along `axis` at which each source index samples a prediction."""
        interpolation = self._inverse_method.get_interpolation(axis)
        return self._scalings[axis].compute_output_positions(interpolation)

    def _find_source_box(self, box: Box) -> Box:
        ranges = map(_AxisFilter.find_source_range, self._filters, box.start, box.stop)
        return Box(*zip(*ranges, strict=True))

    def _compute_slab_shape(self, source_box: Box) -> Shape:
        """Return the shape in which `source_box` is read, so that a slab fits the CPU cache."""
        length = source_box.shape[self._slab_axis]
        slice_count = min(length, max(1, BLOCK_VOXELS * length // source_box.voxel_count))
        return _replace_element(source_box.shape, self._slab_axis, slice_count)

    def _resize_slices(self, slab: Box, box: Box) -> Array:
        """Read `slab` of the source, and resize each of its slices to the range of `box`."""
        voxels = self.source.read(slab).astype(self.dtype, copy=False)
        for axis in sorted({0, 1, 2} - {self._slab_axis}):
            voxels = self._filters[axis].apply(voxels, axis, box)
        if self._is_clipped and self._thick_axis is not None:
            value_ranges = self._value_ranges.get_or_compute(self._measure_value_ranges)
            indices = range(slab.start[self._thick_axis], slab.stop[self._thick_axis])
            voxels.clip(*value_ranges.take(indices, self._thick_axis + 2), out=voxels)
        return voxels

    def _measure_value_ranges(self) -> Array:
        """Return the minima and the maxima of the source, each broadcastable to its voxels."""
        thick_axis, source = self._thick_axis, self.source
        shape = [source.grid.shape[axis] if axis == thick_axis else 1 for axis in range(3)]
        reduced_axes = tuple(axis + 1 for axis in range(3) if axis != thick_axis)
        value_ranges = np.empty((2, self.channels, *shape), np.float32)
        value_ranges[0], value_ranges[1] = np.inf, -np.inf
        with source.pin_buffers():
            for box in source.iter_blocks():
                voxels = source.read(box)
                slices = [box.slices[i + 1] if i == thick_axis else slice(None) for i in range(3)]
                minima, maxima = value_ranges[:, :, *slices]
                np.minimum(minima, voxels.min(reduced_axes, keepdims=True), out=minima)
                np.maximum(maxima, voxels.max(reduced_axes, keepdims=True), out=maxima)
        return value_ranges


def _replace_element(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def find_header_spacing(volume: Volume) -> Matrix:
    """Return the z, y, x spacing of `volume` as its file's header declares it.

    The axis lengths of an oblique affine have rounding errors, which must not decide a tie: between
    two output shapes, or between two axes for the largest spacing.
    """
    spacing = volume.grid.spacing
    for source in volume.iter_lineage():
        if geometry := source.metadata.nifti_geometry:
            if (index_map := volume.grid.compute_integer_index_map(source.grid)) is None:
                break
            pixdim = np.abs(geometry["pixdim"][3:0:-1]) @ np.abs(index_map[:3, :3])
            return np.where(np.isclose(pixdim, spacing, rtol=1e-5, atol=0), pixdim, spacing)
    rounded_spacing = spacing.astype(np.float32)
    is_float32 = np.isclose(rounded_spacing, spacing, rtol=1e-12, atol=0)
    return np.where(is_float32, rounded_spacing, spacing)


def find_resized_view(volume: Volume) -> ResizedView | None:
    """Return the nearest resized view in the lineage of `volume`, if there is one."""
    return next((view for view in volume.iter_lineage() if isinstance(view, ResizedView)), None)
