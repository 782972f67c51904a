"""The call of a MONAI transform on a volume, and the inverse of MONAI's `Spacing`."""

import numpy as np

from .volumes import Array, Grid, Record, Volume, interpolate_axis

SPACING_MARGIN = 0.9998
"""The distance in voxels over which edge values extend. The next voxel outside a crop is beyond."""


def convert_affine(affine: Array) -> Array:
    """Convert an affine from z, y, x -> LPS to MONAI's x, y, z -> RAS, or back."""
    return np.asarray(np.diag([-1.0, -1.0, 1.0, 1.0]) @ affine[:, [2, 1, 0, 3]])


def apply_monai_transform(volume: Volume, step: Record) -> Volume:
    """Apply a `monai` step. No other step requires MONAI."""
    from monai import data, transforms

    voxels = np.array(volume.voxels.transpose(0, 3, 2, 1), np.float32, order="C")
    is_2d = volume.grid.shape[0] == 1
    tensor = data.MetaTensor(voxels[..., 0] if is_2d else voxels)
    tensor.affine = tensor.affine.new_tensor(convert_affine(volume.affine))
    output = getattr(transforms, step["name"])(**step["arguments"])(tensor)
    voxels = np.asarray(output, np.float32)
    voxels = (voxels[..., None] if is_2d else voxels).transpose(0, 3, 2, 1)
    if not (voxels.size and np.isfinite(voxels).all()):
        raise ValueError(f"{step['name']} returned an empty volume, NaN or infinity")
    result = volume._replace(voxels=voxels, affine=convert_affine(output.affine.numpy()))
    if step["name"] == "Spacing" and not result.grid.compute_index_map(volume.grid)[1]:
        return result._replace(spacing_grids=(volume.grid, result.grid))
    return result


def invert_spacing(volume: Volume, source: Grid, grid: Grid, fill_values: list[float]) -> Volume:
    """Return the network's output on `source`, which `Spacing` resampled to `grid`.

    If the axes of those grids are not parallel, `volume` is returned unchanged.
    """
    to_grid, to_volume = source.compute_index_map(grid)[0], grid.compute_index_map(volume.grid)[0]
    oblique_terms = to_grid[:3, :3] * (1 - np.eye(3))
    if (np.abs(oblique_terms) @ np.subtract(source.shape, 1)).max() >= 2e-4:
        return volume
    voxels, grid_axes = volume.voxels, np.abs(to_volume[:3, :3]).argmax(1)
    for axis, grid_axis in enumerate(grid_axes):
        slope, offset = to_grid[grid_axis, [grid_axis, 3]]
        positions = slope * np.arange(source.shape[grid_axis]) + offset
        positions = positions.clip(0, grid.shape[grid_axis] - 1)  # This excludes a later padding.
        positions = to_volume[axis, grid_axis] * positions + to_volume[axis, 3]
        center = (volume.grid.shape[axis] - 1) / 2
        is_outside = np.abs(positions - center) > center + SPACING_MARGIN
        voxels = interpolate_axis(voxels, axis, positions, 1)
        voxels.swapaxes(1, axis + 1)[:, is_outside] = np.reshape(fill_values, (-1, 1, 1, 1))
    return Volume(voxels.transpose(0, *(np.argsort(grid_axes) + 1)), source.affine)
