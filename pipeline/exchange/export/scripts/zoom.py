"""Resampling that preserves the outer edges and treats a thick axis separately, as in nnU-Net."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import ndimage

from .volumes import Array, Grid, Record, Volume, interpolate_axis


def zoom_volume(volume: Volume, step: Record) -> Volume:
    """Apply a `zoom` step, and return a volume that can map an output back to the same grid."""
    grid = volume.grid
    # The rounding error of an oblique affine must not decide ties between a header's spacings.
    rounded_spacing = grid.spacing.astype(np.float32)
    is_rounded = np.isclose(rounded_spacing, grid.spacing, rtol=1e-12, atol=0)
    spacing = np.where(is_rounded, rounded_spacing, grid.spacing)
    new_spacing = np.where(step["spacing"], step["spacing"], spacing)
    shape = np.maximum(1, np.rint(spacing / new_spacing * grid.shape)).astype(int)
    if tuple(shape) == grid.shape:
        return volume
    thick_axis = _find_thick_axis(step, spacing, new_spacing)
    interpolation = step["interpolation"] if volume.role == "image" else "nearest"
    thick_interpolation = step["thick_axis_interpolation"]
    if volume.role != "image" and thick_interpolation == "linear":
        thick_interpolation = "nearest"
    voxels = _zoom_voxels(volume.voxels, shape, interpolation, thick_axis, thick_interpolation)
    affine = grid.get_subgrid(shape, (grid.shape / shape - 1) / 2, grid.shape / shape).affine
    inverse = partial(_restore_grid, grid, step, _find_thick_axis(step, new_spacing, spacing))
    return Volume(voxels, affine, volume.role, inverse)


def _restore_grid(grid: Grid, step: Record, thick_axis: int | None, values: Array) -> Volume:
    arguments = "linear", thick_axis, step["thick_axis_interpolation"]
    return Volume(_zoom_voxels(values, grid.shape, *arguments), grid.affine)


def _find_thick_axis(step: Record, *spacings: Array) -> int | None:
    for spacing in spacings if step["anisotropy_threshold"] is not None else ():
        if spacing.max() / spacing.min() > step["anisotropy_threshold"]:
            return int(spacing.argmax()) if (spacing == spacing.max()).sum() == 1 else None
    return None


def _zoom_voxels(
    voxels: Array,
    shape: Sequence[int] | Array,
    interpolation: str,
    thick_axis: int | None,
    thick_interpolation: str,
) -> Array:
    axes = [axis for axis in range(3) if axis != thick_axis]
    output = voxels
    for axis in axes:
        output = _zoom_axis(output, axis, shape[axis], interpolation)
    if interpolation == "cubic":
        dims = tuple(axis + 1 for axis in axes)
        output = output.clip(voxels.min(dims, keepdims=True), voxels.max(dims, keepdims=True))
    if thick_axis is None:
        return output
    return _zoom_axis(output, thick_axis, shape[thick_axis], thick_interpolation)


def _zoom_axis(voxels: Array, axis: int, new_length: int, interpolation: str) -> Array:
    if (length := voxels.shape[axis + 1]) == new_length:
        return voxels
    if interpolation == "cubic":  # Each column of the weights is the response to one impulse.
        factors = new_length / length, 1
        weights = ndimage.zoom(np.eye(length), factors, order=3, mode="nearest", grid_mode=True)
        product = np.tensordot(weights.astype(np.float32), voxels, (1, axis + 1))
        return np.moveaxis(product, 0, axis + 1)
    centers, scale = np.arange(new_length) + 0.5, length / new_length
    if interpolation == "nearest-exact":
        positions = (centers * float(np.float32(scale)) - 0.5).astype(np.float32)
    else:
        positions = centers * scale - 0.5
    if interpolation == "linear":
        return interpolate_axis(voxels, axis, positions, 1)
    return voxels.take(np.floor(positions + 0.5).astype(int), axis + 1, mode="clip")
