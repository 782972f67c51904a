"""The views from which all transforms are built.

A local view computes a voxel from the same voxel of its source, or from a neighborhood. A
full-volume view extracts boxes from a buffered result. A reindexed or warped view maps its source
to another grid and preserves world positions.
"""

__lazy_modules__ = ["pipeline.transforms.interpolation"]

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.buffer import VolumeBuffer
from pipeline.core.geometry import (
    Box,
    Grid,
    Matrix,
    Shape,
    Slices,
    apply_affine,
    build_affine,
    compute_enclosing_box,
    compute_orientation,
    compute_reorientation,
    shrink_shape,
)
from pipeline.core.statistics import Array, Statistics
from pipeline.core.volume import InPlaceVolume, PadValue, Role, View, Volume, copy_rows
from pipeline.transforms.interpolation import interpolate_box

MAX_SOURCE_VOXELS = 1 << 21
"""The maximum number of source voxels per read. A warp splits a larger read into tiles."""
_NO_SHIFTS = np.empty((3, 0, 0, 0), np.float32)


class PointwiseView(View):
    """A view that computes each voxel from the same voxel of its source.

    Args:
        source: The input volume.
        function: Maps c, z, y, x voxels to the output voxels. It may overwrite its argument.
        dtype: The output dtype. `dtype`, `channels` and `role` default to the source's.
        channels: The number of output channels.
        role: The output role.
        is_monotonic: Whether `function` is non-decreasing, so that it maps minimum to minimum.
        copy_count: The memory that `function` uses besides its input and output, in float32 copies
            of the larger of the two.
    """

    def __init__(
        self,
        source: Volume,
        function: Callable[[Array], Array],
        dtype: DTypeLike | None = None,
        channels: int | None = None,
        role: Role | None = None,
        is_monotonic: bool = False,
        copy_count: float = 2,
    ) -> None:
        super().__init__(source, None, channels, dtype, role)
        self._function, self._is_monotonic, self._copy_count = function, is_monotonic, copy_count

    def read(self, box: Box) -> Array:
        return self._map_voxels(self.source.read(box))

    def estimate_read_bytes(self, shape: Shape) -> int:
        copy_bytes = 4 * max(self.channels, self.source.channels) * math.prod(shape)
        return super().estimate_read_bytes(shape) + int(self._copy_count * copy_bytes)

    def get_known_statistics(self) -> list[Statistics] | None:
        # The function ignores positions, so it can be applied to the values of an exact histogram.
        statistics = self.source.get_known_statistics() if self.source.channels == 1 else None
        if not statistics or not (histogram := statistics[0].histogram):
            return None
        values = self._map_voxels(histogram.values.astype(self.source.dtype).reshape(1, 1, 1, -1))
        return [Statistics.from_counts(channel.ravel(), histogram.counts) for channel in values]

    def _find_minimum(self) -> Array:
        if self._is_monotonic:
            return self._map_voxels(self.source.get_minimum().copy())
        return super()._find_minimum()

    def _map_voxels(self, voxels: Array) -> Array:
        return np.asarray(self._function(voxels), self.dtype)


class InPlaceView(PointwiseView):
    """A monotonic pointwise view. It casts voxels to `dtype`, then `update_voxels` modifies them.

    A chain of these views reuses the batch's buffer, because allocating new arrays is slower
    than the arithmetic.
    """

    def __init__(
        self, source: Volume, update_voxels: Callable[[Array], None], dtype: DTypeLike = np.float32
    ) -> None:
        def cast_and_update_voxels(voxels: Array) -> Array:
            update_voxels(voxels := voxels.astype(dtype, copy=False))
            return voxels

        super().__init__(source, cast_and_update_voxels, dtype, is_monotonic=True, copy_count=0)

    def read_into(self, box: Box, out: Array) -> None:
        if out.dtype != self.dtype:
            return super().read_into(box, out)
        self.source.read_into(box, out)
        self._function(out)


def cast_volume(volume: Volume, dtype: DTypeLike) -> Volume:
    return volume if volume.dtype == dtype else InPlaceView(volume, lambda _: None, dtype)


class NeighborhoodView(View):
    """A view whose `function` needs `halo` additional voxels on each side.

    The halo is clipped to the volume, so `function` applies its boundary mode only at its edges.
    """

    is_expensive = True

    def __init__(
        self,
        source: Volume,
        function: Callable[[Array, Grid], Array],
        halo: Shape,
        dtype: DTypeLike | None = None,
        channels: int | None = None,
        copy_count: float = 3,
    ) -> None:
        super().__init__(source, None, channels, dtype)
        self._function, self._halo, self._copy_count = function, halo, copy_count

    def read(self, box: Box) -> Array:
        source_box = box.add_halo(self._halo) & self.grid.box
        # Extend a box clipped at the edge, so that `function` receives a full neighborhood.
        extra_halo = np.maximum(0, 2 * np.array(self._halo) + 1 - source_box.shape)
        source_box = source_box.add_halo(tuple(extra_halo.tolist())) & self.grid.box
        voxels = self._function(self.source.read(source_box), self.grid.get_subgrid(source_box))
        return voxels[box.get_relative_slices(source_box)].astype(self.dtype)

    def estimate_read_bytes(self, shape: Shape) -> int:
        shape = tuple(map(min, Box.from_shape(shape).add_halo(self._halo).shape, self.grid.shape))
        copy_bytes = 4 * max(self.channels, self.source.channels) * math.prod(shape)
        return super().estimate_read_bytes(shape) + int(self._copy_count * copy_bytes)


class MaskedView(View):
    """A view that has the value `fill` wherever `mask`, which is on the same grid, is 0."""

    def __init__(self, source: Volume, mask: Volume, fill: PadValue) -> None:
        super().__init__(source, dtype=source.get_padded_dtype(fill))
        self._mask, self._fill = mask, fill

    def read(self, box: Box) -> Array:
        voxels = self.source.read(box).astype(self.dtype, copy=False)
        is_outside = ~self._mask.read(box).any(axis=0)
        np.copyto(voxels, self.source.get_pad_value(self._fill), where=is_outside)
        return voxels

    def estimate_read_bytes(self, shape: Shape) -> int:
        return super().estimate_read_bytes(shape) + 2 * self._mask.estimate_read_bytes(shape)


class FullVolumeView(View, InPlaceVolume):
    """A view whose `function` needs the full volume. Its result is stored in `buffer`.

    `copy_count` is the peak memory of `function`, in float32 copies of the volume.
    """

    is_expensive = True

    def __init__(
        self,
        source: Volume,
        transform_name: str,
        function: Callable[[Array], Array],
        grid: Grid,
        channels: int,
        dtype: DTypeLike,
        copy_count: float,
    ) -> None:
        super().__init__(source, grid, channels, dtype)
        self.transform_name, self.buffer = transform_name, VolumeBuffer()
        self._function, self._copy_count = function, copy_count

    def pin_buffers(self) -> AbstractContextManager[Array]:
        return self.buffer.acquire_entry(
            self, self.nbytes, lambda: self._function(self.source.load_voxels())
        )

    def read_into(self, box: Box, out: Array) -> None:
        with self.pin_buffers() as voxels:
            copy_rows(voxels[box.slices], out)

    def estimate_read_bytes(self, shape: Shape) -> int:
        return self.compute_nbytes(shape)

    def estimate_load_bytes(self) -> int:
        """Return the peak memory of computing the result, including the result."""
        value_count = max(view.channels * view.grid.box.voxel_count for view in (self, self.source))
        function_bytes = max(self.nbytes, int(self._copy_count * 4 * value_count))
        return self.source.nbytes + max(function_bytes, estimate_upstream_bytes(self.source))


def find_full_volume_view(volume: Volume) -> FullVolumeView | None:
    """Return the nearest full-volume view in the lineage of `volume`, if there is one."""
    return next((view for view in volume.iter_lineage() if isinstance(view, FullVolumeView)), None)


def estimate_upstream_bytes(volume: Volume) -> int:
    """Return the peak memory of `volume.load_voxels()`, excluding its result."""
    view = find_full_volume_view(volume)
    return volume.estimate_pass_bytes() + (view.estimate_load_bytes() if view else 0)


class ReindexedView(View, InPlaceVolume):
    """A view that flips, permutes, crops and pads. `index_map` maps its indices to the source's."""

    def __init__(self, source: Volume, grid: Grid, index_map: Matrix, fill: PadValue) -> None:
        self._index_map, self._fill = index_map, fill
        self._source_box = self._find_source_box(grid.box)
        self.is_padded = self._source_box & source.grid.box != self._source_box
        dtype = source.get_padded_dtype(fill if self.is_padded else None)
        super().__init__(source, grid, dtype=dtype)
        source_axes = np.abs(index_map[:3, :3]).argmax(axis=0)
        self._axis_order = (0, *(np.argsort(source_axes) + 1).tolist())
        axis_signs = index_map[source_axes, range(3)]
        self._flip_slices: Slices = (..., *(slice(None, None, int(sign)) for sign in axis_signs))

    def read_into(self, box: Box, out: Array) -> None:
        destination = out[self._flip_slices].transpose(self._axis_order)
        if destination.strides == out.strides:
            self.source.read_padded_into(self._find_source_box(box), destination, self._fill)
        else:  # in-place transforms are slow on flipped or permuted strides
            destination[...] = self.source.read_padded(self._find_source_box(box), self._fill)

    def get_known_statistics(self) -> list[Statistics] | None:
        has_all_voxels = self._source_box == self.source.grid.box
        return self.source.get_known_statistics() if has_all_voxels else None

    def estimate_read_bytes(self, shape: Shape) -> int:
        source_shape = self._find_source_box(Box.from_shape(shape)).shape
        return super().estimate_read_bytes(source_shape) + self.compute_nbytes(shape)

    def _find_source_box(self, box: Box) -> Box:
        corners = [box.start, tuple(stop - 1 for stop in box.stop)]
        return compute_enclosing_box(apply_affine(self._index_map, corners))


class WarpView(View, InPlaceVolume):
    """A view that interpolates: an image linearly to float32, a label map by nearest neighbor.

    Args:
        source: The input volume.
        grid: The output grid.
        fill: An image's value outside the source. None means its minimum.
        nearest: Whether to use nearest-neighbor interpolation for an image too.
        shifts: Each voxel's additional displacement in source voxels, as 3, z, y, x.
        margin: The distance in voxels beyond the source's outermost voxel centers over which its
            edge values extend.

    Attributes:
        index_map: The affine from the indices of `grid` to those of `source`.
        is_linear: For each axis, whether it is interpolated linearly or by nearest neighbor.
    """

    is_expensive = True

    def __init__(
        self,
        source: Volume,
        grid: Grid,
        fill: PadValue = None,
        *,
        nearest: bool = False,
        shifts: Array = _NO_SHIFTS,
        margin: float = 0.5,
    ) -> None:
        super().__init__(source, grid, dtype=np.float32 if source.role == "image" else None)
        self._fill, self._shifts, self._margin = fill, shifts, margin + 1e-6
        self.index_map = grid.compute_index_map(source.grid)
        self.index_map[np.abs(self.index_map) < 1e-10] = 0  # so that parallel axes are detected
        max_shifts = [max(-field.min(), field.max()) if field.size else 0.0 for field in shifts]
        self._max_shifts = np.array(max_shifts)
        # An axis whose positions are all integers, such as a 2D patch's normal, is only indexed.
        is_integer = (np.abs(self.index_map - np.rint(self.index_map))[:3] < 1e-9).all(axis=1)
        self._is_fractional = ~is_integer | (self._max_shifts > 0)
        self.is_linear = self._is_fractional & (source.role == "image" and not nearest)

    def read_into(self, box: Box, out: Array) -> None:
        source_box, needs_fill = self.find_source_box(box)
        if source_box.voxel_count > MAX_SOURCE_VOXELS and box.voxel_count > 1:
            for tile in box.iter_tiles(shrink_shape(box.shape, box.voxel_count - 1)):
                self.read_into(tile, out[tile.get_relative_slices(box)])
            return
        is_label_map = self.role == "label" and not self.is_one_hot
        if is_label_map and self.source.is_all_zero(source_box):
            return out.fill(0)
        voxels = self.source.read(source_box)
        if is_label_map and not voxels.any():
            return out.fill(0)
        voxels = np.ascontiguousarray(voxels, _get_kernel_dtype(voxels.dtype))
        dtype = _get_kernel_dtype(self.dtype)
        is_direct = out.flags.c_contiguous and out.dtype == dtype
        output = out if is_direct else np.empty(out.shape, dtype)
        self._run_kernel(voxels.reshape(len(voxels), -1), source_box, box, needs_fill, output)
        if not is_direct:
            out[...] = output

    def estimate_read_bytes(self, shape: Shape) -> int:
        lower, upper = self._compute_bounds(Box.from_shape(shape))
        return estimate_warp_bytes(self.source, shape, upper - lower)

    def _compute_bounds(self, box: Box) -> tuple[Matrix, Matrix]:
        """Return the lowest and the highest source position of `box` along each axis."""
        half_shape = (np.array(box.shape) - 1) / 2
        center = apply_affine(self.index_map, box.start + half_shape)
        radius = np.abs(self.index_map[:3, :3]) @ half_shape + self._max_shifts
        return center - radius, center + radius

    def find_source_box(self, box: Box) -> tuple[Box, bool]:
        """Return the source voxels that `box` needs, and whether it may exceed the margin."""
        lower, upper = (bound.tolist() for bound in self._compute_bounds(box))
        starts, stops, needs_fill = [], [], False
        for axis, length in enumerate(self.source.grid.shape):
            if self._is_fractional[axis]:  # both neighbors of each position are needed
                first_index = max(0, min(math.floor(lower[axis] - 1e-3), length - 2))
                last_index = max(math.ceil(upper[axis] + 1e-3), first_index + 1)
            else:
                first_index = max(0, min(round(lower[axis]), length - 1))
                last_index = round(upper[axis])
            starts.append(first_index)
            stops.append(min(max(0, last_index) + 1, length))
            needs_fill |= max(-lower[axis], upper[axis] - length + 1) > self._margin - 1e-3
        return Box(tuple(starts), tuple(stops)), needs_fill

    def _run_kernel(
        self, voxels: Array, source_box: Box, box: Box, needs_fill: bool, output: Array
    ) -> None:
        fill = np.ravel(self.source.get_pad_value(self._fill) if needs_fill else []).astype(float)
        geometry = source_box.start, source_box.shape, self.source.grid.shape, box.start, box.shape
        shifts = np.ascontiguousarray(self._shifts[box.slices])
        warp_arguments = np.array(geometry), self.index_map, shifts, self._margin
        interpolate_box(voxels, *warp_arguments, fill, self.is_linear, output)


def estimate_warp_bytes(source: Volume, shape: Shape, span: Matrix) -> int:
    """Return the peak memory of warping a box of `shape` that covers `span` source voxels."""
    output_bytes = 4 * source.channels * math.prod(shape)
    span = np.minimum(span + 3, source.grid.shape)
    span *= min(1, MAX_SOURCE_VOXELS / span.prod()) ** (1 / 3)
    return source.estimate_read_bytes(tuple(map(math.ceil, span))) + 2 * output_bytes


def _get_kernel_dtype(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """Replace float16, which numba does not support, with float32."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def resample_to_grid(
    volume: Volume, grid: Grid, fill: PadValue = None, *, nearest: bool = False
) -> Volume:
    """Return `volume` on `grid`. It is interpolated only if the voxel centers do not coincide."""
    if volume.grid.is_equivalent(grid):
        return volume
    if (index_map := grid.compute_integer_index_map(volume.grid)) is not None:
        return ReindexedView(volume, grid, index_map, fill)
    return WarpView(volume, grid, fill, nearest=nearest)


def resample_mask(grid: Grid, mask: Volume) -> Volume:
    """Return `mask` on `grid`, by nearest neighbor and padded with 0 for either role."""
    return resample_to_grid(mask, grid, 0, nearest=True)


def find_warp_source(volume: Volume) -> Volume:
    """Return the input of the trailing sequence of warps, so that a new warp can replace them."""
    source = volume
    for view in volume.iter_lineage():
        if isinstance(view, WarpView):
            source = view.source
        elif not isinstance(view, ReindexedView) or view.is_padded:
            break
    return source


def reorder_grid(grid: Grid, axes: Sequence[int], flips: Sequence[bool]) -> Grid:
    """Return the grid whose axis i is axis `axes[i]` of `grid`, reversed if `flips[i]`."""
    index_map = build_affine(np.zeros((3, 3)))
    for output_axis, (input_axis, is_flipped) in enumerate(zip(axes, flips, strict=True)):
        index_map[input_axis, output_axis] = -1 if is_flipped else 1
        index_map[input_axis, 3] = grid.shape[input_axis] - 1 if is_flipped else 0
    return Grid(tuple(grid.shape[axis] for axis in axes), grid.affine @ index_map)


def reorder_volume(volume: Volume, axes: Sequence[int], flips: Sequence[bool]) -> Volume:
    return resample_to_grid(volume, reorder_grid(volume.grid, axes, flips))


def reorient_volume(volume: Volume, orientation: str) -> Volume:
    """Flip and permute the axes of `volume` to an orientation such as "RAS"."""
    axes, flips = compute_reorientation(compute_orientation(volume.grid), orientation)
    return reorder_volume(volume, axes, flips)
