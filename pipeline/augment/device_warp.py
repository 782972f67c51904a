"""The warp of a batch as torch operations, which read from voxels that are on the device.

They repeat the arithmetic of `pipeline.transforms.interpolation` in the same order and precision,
so a patch does not depend on where its case is cached. `grid_sample` cannot do that: its float32
coordinates select other labels at ties, and it needs all volumes in one shape.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.augment.device_operations import DeviceOperation
from pipeline.augment.parameters import WarpGeometry
from pipeline.core.geometry import Box, Shape
from pipeline.core.statistics import Array

# These equal the constants of the CPU kernel, whose module would import numba.
_ROUNDING_OFFSET, _MARGIN = 0.500001, 0.5 + 1e-6
_INTERPOLATION_ORDER = 1, 0, 2  # This is y, z, x, as in the CPU kernel.
_OUTSIDE_OFFSET = -1 << 60  # A sum of three offsets is negative if any of them has this value.


class WarpSource(NamedTuple):
    """One sample of a warp: the location of its voxels in the storage, and its geometry."""

    storage_offset: int
    stored_box: Box
    """The part of the volume that starts at `storage_offset`. It contains all required voxels."""
    volume_shape: Shape
    fill: Array
    """Each channel's value outside the volume, in the dtype of the patches."""
    geometry: WarpGeometry


class _Layout(NamedTuple):
    """The geometry of a batch of sources. Every array starts with the axes sample, source axis."""

    index_maps: Array
    volume_shapes: Array
    strides: Array
    origin_offsets: Array
    """The storage offset that voxel 0, 0, 0 would have. Its source axis has a length of 1."""


def prepare_warp(sources: Sequence[WarpSource], box: Box) -> DeviceOperation:
    """Return the operation that reads one patch for each of `sources`.

    Args:
        sources: The samples, whose geometries must have the same `kind`.
        box: The part of the patch's frame to compute.

    Returns:
        An operation whose first argument is the storage, with the axes channel, voxel.
    """
    geometries = [source.geometry for source in sources]
    stored_shapes = (source.stored_box.shape for source in sources)
    strides = np.array([(height * width, width, 1) for _, height, width in stored_shapes])
    start_offsets = (strides * [source.stored_box.start for source in sources]).sum(axis=1)
    layout = _Layout(
        index_maps=np.array([geometry.index_map[:3] for geometry in geometries]),
        volume_shapes=np.array([source.volume_shape for source in sources]),
        strides=strides,
        origin_offsets=([source.storage_offset for source in sources] - start_offsets)[:, None],
    )
    arrays = {"fills": np.array([source.fill for source in sources])}
    if geometries[0].view is None:
        return DeviceOperation(_reindex_patches, arrays | _compute_offset_tables(layout, box))
    if shifts := [entry.shifts[box.slices] for entry in geometries if entry.shifts is not None]:
        arrays["shifts"] = np.array(shifts)
    linear_axes = [axis for axis in _INTERPOLATION_ORDER if geometries[0].view.is_linear[axis]]
    arrays |= _compute_position_tables(layout, box, linear_axes)
    return DeviceOperation(partial(_interpolate_patches, linear_axes=linear_axes), arrays)


def _compute_offset_tables(layout: _Layout, box: Box) -> dict[str, Array]:
    """Return the term that each z, y and x of `box` adds to the storage offset of its voxel."""
    index_maps = layout.index_maps.astype(np.int64)
    # The three axes of the patch are concatenated. Each one moves along a single source axis.
    signs = index_maps[:, :, :3].repeat(box.shape, axis=2)
    coordinates = np.concatenate(list(map(np.arange, box.start, box.stop)))
    indices = signs * coordinates + abs(signs) * index_maps[:, :, 3:]
    is_inside = ((indices >= 0) & (indices < layout.volume_shapes[..., None])).all(axis=1)
    offsets = np.where(is_inside, (layout.strides[:, None] @ indices)[:, 0], _OUTSIDE_OFFSET)
    depth, height, _ = box.shape
    return {
        "z_offsets": (offsets[:, :depth] + layout.origin_offsets)[:, :, None, None],
        "y_offsets": offsets[:, None, depth : depth + height, None],
        "x_offsets": offsets[:, None, None, depth + height :],
    }


def _reindex_patches(
    storage: Tensor, *, fills: Tensor, z_offsets: Tensor, y_offsets: Tensor, x_offsets: Tensor
) -> Tensor:
    offsets = z_offsets + y_offsets + x_offsets
    return _fill_outside(storage[:, offsets.clamp(min=0)].to(fills.dtype), offsets < 0, fills)


def _compute_position_tables(layout: _Layout, box: Box, linear_axes: list[int]) -> dict[str, Array]:
    """Return the arrays of `_interpolate_patches` that do not depend on the voxel values."""
    z, y, x = map(np.arange, box.start, box.stop)
    z_slopes, y_slopes, x_slopes, origins = layout.index_maps.transpose(2, 0, 1)[
        ..., None, None, None
    ]
    last_indices = layout.volume_shapes - 1.0
    is_linear = np.array([axis in linear_axes for axis in range(3)])
    corner_offsets = layout.origin_offsets[:, 0]
    for axis in reversed(linear_axes):
        upper_offsets = corner_offsets + layout.strides[:, axis] * (last_indices[:, axis] > 0)
        corner_offsets = np.array([corner_offsets, upper_offsets])
    scalars = {
        "last_indices": last_indices,
        "max_positions": last_indices + _MARGIN,
        # The lower of two neighbors is at most the second-to-last voxel.
        "max_indices": np.maximum(0, last_indices - is_linear),
        "rounding_offsets": _ROUNDING_OFFSET * ~is_linear,
        "strides": layout.strides,
        "corner_offsets": corner_offsets,
    }
    return {name: array[..., None, None, None] for name, array in scalars.items()} | {
        "row_positions": z_slopes * z[:, None, None] + y_slopes * y[:, None] + origins,
        "column_positions": x_slopes * x,
    }


def _interpolate_patches(
    storage: Tensor,
    *,
    linear_axes: Sequence[int],
    fills: Tensor,
    row_positions: Tensor,
    column_positions: Tensor,
    last_indices: Tensor,
    max_positions: Tensor,
    max_indices: Tensor,
    rounding_offsets: Tensor,
    strides: Tensor,
    corner_offsets: Tensor,
    shifts: Tensor | None = None,
) -> Tensor:
    """Interpolate. `corner_offsets` has a leading axis of length 2 for each of `linear_axes`."""
    positions = row_positions + column_positions  # The axes are sample, source axis, z, y, x.
    if shifts is not None:
        positions += shifts
    is_outside = ((positions < -_MARGIN) | (positions > max_positions)).any(dim=1)
    positions.clamp_(min=0).clamp_(max=last_indices)
    indices = (positions + rounding_offsets).clamp_(max=max_indices).long()
    fractions = positions.sub_(indices).float().unbind(1) if linear_axes else ()
    offsets = indices.mul_(strides).sum(dim=1)
    del positions, indices  # The memory plan does not include them beside the corners.
    values = storage[:, offsets + corner_offsets].to(fills.dtype)
    for axis in linear_axes:
        lower, upper = values.unbind(1)
        values = upper.sub_(lower).mul_(fractions[axis]).add_(lower)  # `lerp` rounds differently.
    return _fill_outside(values, is_outside, fills)


def _fill_outside(values: Tensor, is_outside: Tensor, fills: Tensor) -> Tensor:
    """Return patches with the axes sample, c, z, y, x, for `values` that start with c, sample."""
    return torch.where(is_outside.unsqueeze(1), fills, values.transpose(0, 1))
