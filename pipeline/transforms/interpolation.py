"""The interpolation kernels: trilinear and nearest-neighbor warping, and filtering along one axis.

numba compiles a kernel on first use and caches it on disk.
"""

from typing import Any

import numba
import numpy as np

from pipeline.core.jit import compile_kernel
from pipeline.core.statistics import Array

# A position halfway between two voxels rounds up, even with floating-point error.
_ROUNDING_OFFSET = 0.500001


@compile_kernel
def interpolate_box(
    source: Array,
    geometry: Array,
    matrix: Array,
    shifts: Array,
    margin: float,
    fill: Array,
    is_linear: Array,
    output: Array,
) -> None:
    """Interpolate one box of the output volume from one box of the source volume.

    Positions are computed from indices in the full volumes, so a voxel's value is bit-identical in
    every box that contains it. The inner loops are simple so that they vectorize.

    Args:
        source: The source box, as (channels, voxels).
        geometry: Five z, y, x rows: the start and the shape of the source box, the shape of the
            source volume, and the start and the shape of the output box.
        matrix: The affine map from output indices to source indices.
        shifts: Each voxel's additional displacement in source voxels, as 3, z, y, x. May be empty.
        margin: The distance beyond the outermost voxel centers over which edge values extend.
        fill: Each channel's value beyond `margin`. Empty if no position is beyond it.
        is_linear: For each axis, whether to interpolate linearly or by nearest neighbor.
        output: The output box, as c, z, y, x.
    """
    source_start, source_shape, volume_shape, start, (depth, height, width) = geometry
    strides = (source_shape[1] * source_shape[2], source_shape[2], 1)
    # dz, dy and dx are the index distances from a voxel to its upper neighbors in `source`.
    dz = np.uint32(strides[0] if is_linear[0] and volume_shape[0] > 1 else 0)
    dy = np.uint32(strides[1] if is_linear[1] and volume_shape[1] > 1 else 0)
    dx = np.uint32(1 if is_linear[2] and volume_shape[2] > 1 else 0)
    deltas, has_linear_axis = (dz, dy, dx), is_linear.any()
    # If output rows are parallel to source rows, as in resampling, the voxels of a row share their
    # neighbors in z and y, and all rows share their neighbors in x.
    is_aligned = not (shifts.size or matrix[0, 2] or matrix[1, 2] or matrix[2, 0] or matrix[2, 1])
    x_indices = np.arange(width) + float(start[2])
    positions, is_outside = np.empty(width), np.zeros((3, width), np.bool_)
    offsets, fractions = np.empty((3, width), np.uint32), np.empty((3, width), np.float32)
    row = np.empty(source_shape[2], np.float32)
    for z in range(depth):
        for y in range(height):
            # Find each voxel's lower neighbor, and its fractional distance (fz, fy, fx) from it.
            for axis in range(2 if is_aligned and (z or y) else 3):
                position_count = 1 if is_aligned and axis < 2 else width
                last_index = volume_shape[axis] - 1.0
                origin = matrix[axis, 0] * (z + start[0]) + matrix[axis, 1] * (y + start[1])
                origin, x_slope = origin + matrix[axis, 3], matrix[axis, 2]
                for x in range(position_count):
                    positions[x] = origin + x_slope * x_indices[x]
                if shifts.size:
                    for x in range(position_count):
                        positions[x] += shifts[axis, z, y, x]
                if fill.size:
                    limit = last_index + margin
                    for x in range(position_count):
                        is_outside[axis, x] = (positions[x] < -margin) | (positions[x] > limit)
                # The lower of two neighbors is at most the second-to-last voxel.
                bias = 0.0 if is_linear[axis] else _ROUNDING_OFFSET
                max_index = max(0.0, last_index - 1) if is_linear[axis] else last_index
                first_index, stride = np.int32(source_start[axis]), np.int32(strides[axis])
                for x in range(position_count):
                    position = positions[x] if positions[x] > 0 else 0.0
                    position = position if position < last_index else last_index
                    index = np.int32(position + bias if position + bias < max_index else max_index)
                    fractions[axis, x] = position - index
                    offsets[axis, x] = (index - first_index) * stride
            for c in range(len(output)):
                if is_aligned and has_linear_axis:
                    offset, fz, fy = offsets[0, 0] + offsets[1, 0], fractions[0, 0], fractions[1, 0]
                    for x in range(len(row)):
                        row[x] = _interpolate_zy(source, c, offset + np.uint64(x), dz, dy, fz, fy)
                    for x in range(width):
                        offset = offsets[2, x]
                        output[c, z, y, x] = _lerp(row[offset], row[offset + dx], fractions[2, x])
                elif is_aligned:
                    offset = offsets[0, 0] + offsets[1, 0]
                    for x in range(width):
                        output[c, z, y, x] = source[c, offset + offsets[2, x]]
                elif has_linear_axis:
                    for x in range(width):
                        offset = offsets[0, x] + offsets[1, x] + offsets[2, x]
                        weights = fractions[0, x], fractions[1, x], fractions[2, x]
                        output[c, z, y, x] = _interpolate_zyx(source, c, offset, deltas, weights)
                else:
                    for x in range(width):
                        offset = offsets[0, x] + offsets[1, x] + offsets[2, x]
                        output[c, z, y, x] = source[c, offset]
                if fill.size:
                    for x in range(width):
                        column = 0 if is_aligned else x
                        if is_outside[0, column] | is_outside[1, column] | is_outside[2, x]:
                            output[c, z, y, x] = fill[c]


@compile_kernel
def sum_weighted_rows(rows: Array, indices: Array, weights: Array, sums: Array) -> None:
    """Set `sums[i, j]` to the sum over k of `weights[j, k] * rows[i, indices[j, k]]`.

    The terms are added in a fixed order, so a sum is bit-identical for any shape of `rows`. Their
    number must be even.
    """
    for i in range(len(rows)):
        for j in range(len(indices)):
            total = sums[i, j]
            total[:] = 0
            for k in range(0, indices.shape[1], 2):
                first_row, first_weight = rows[i, indices[j, k]], weights[j, k]
                second_row, second_weight = rows[i, indices[j, k + 1]], weights[j, k + 1]
                for x in range(len(total)):
                    total[x] += first_weight * first_row[x] + second_weight * second_row[x]


@numba.njit(inline="always")
def _lerp(lower: np.float32, upper: np.float32, fraction: np.float32) -> np.float32:
    return lower + (upper - lower) * fraction


@numba.njit(inline="always")
def _interpolate_zy(
    source: Array, c: int, offset: Any, dz: Any, dy: Any, fz: np.float32, fy: np.float32
) -> np.float32:
    """Interpolate between the element at `offset` and its upper neighbors in z and y."""
    lower = _lerp(np.float32(source[c, offset]), np.float32(source[c, offset + dy]), fy)
    if not dz:
        return lower
    upper = _lerp(np.float32(source[c, offset + dz]), np.float32(source[c, offset + dz + dy]), fy)
    return _lerp(lower, upper, fz)


@numba.njit(inline="always")
def _interpolate_zyx(source: Array, c: int, offset: Any, deltas: Any, weights: Any) -> np.float32:
    """Interpolate between the element at `offset` and its upper neighbors in z, y and x."""
    (dz, dy, dx), (fz, fy, fx) = deltas, weights
    lower = _interpolate_zy(source, c, offset, dz, dy, fz, fy)
    return _lerp(lower, _interpolate_zy(source, c, offset + dx, dz, dy, fz, fy), fx)
