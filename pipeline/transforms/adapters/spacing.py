"""The grid of MONAI's `Spacing`, and the positions that it and its inverse sample."""

__lazy_modules__ = ["monai.data", "monai.data.utils", "monai.transforms"]

from dataclasses import dataclass

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import compute_shape_offset, to_affine_nd, zoom_affine
from monai.transforms import SpatialResample

from pipeline.core.geometry import Grid, Matrix
from pipeline.core.volume import View, Volume
from pipeline.io.formats.nifti import to_ras_xyz


def compute_spacing_grid(source_grid: Grid, spacing: Matrix) -> Grid:
    """Return the grid on which MONAI samples `source_grid`, for an x, y, z `spacing`.

    MONAI aligns the first voxels of both grids. If rounding errors make the axes of an oblique scan
    non-orthogonal, it may align their centers instead, so the origin depends on the full shape.
    """
    source_shape = source_grid.shape[::-1][: 2 if source_grid.shape[0] == 1 else 3]
    source_affine = to_affine_nd(len(source_shape), to_ras_xyz(source_grid.affine))
    affine = zoom_affine(source_affine, spacing[: len(source_shape)], diagonal=False)
    shape, affine[:-1, -1] = compute_shape_offset(source_shape, source_affine, affine)
    affine = to_affine_nd(to_ras_xyz(source_grid.affine), affine)
    return Grid((1, *shape[::-1].tolist())[-3:], to_ras_xyz(affine))


def resample_index_ramp(
    source_grid: Grid, grid: Grid, axis: int, align_corners: bool = False
) -> tuple[Matrix, Grid]:
    """Let MONAI resample the indices of `source_grid` along `axis` by nearest neighbor.

    Rounding errors decide the ties, so no formula reproduces them. The axes must be parallel.

    Returns:
        The source index for each index of `grid` along `axis`, and `grid` with MONAI's rounding
        errors, which decide the ties of the inverse.
    """
    ramp_shape, output_shape = (
        tuple(np.where(np.arange(3) == axis, shape, np.minimum(2, shape)).tolist())
        for shape in (source_grid.shape, grid.shape)
    )
    indices = np.indices(ramp_shape, np.float32)[axis].T.copy()
    spatial_dims = 2 if source_grid.shape[0] == grid.shape[0] == 1 else 3
    indices = indices.reshape(1, *indices.shape[:spatial_dims])
    output = SpatialResample(mode="nearest", align_corners=align_corners)(
        MetaTensor(indices, torch.tensor(to_ras_xyz(source_grid.affine))),
        torch.tensor(to_ras_xyz(grid.affine)),
        output_shape[::-1][:spatial_dims],
    )
    assert isinstance(output, MetaTensor)
    ramp = np.moveaxis(np.asarray(output, np.float64).reshape(output_shape[::-1]).T, axis, 0)
    return ramp[:, 0, 0], Grid(grid.shape, to_ras_xyz(output.affine.numpy()))


@dataclass(frozen=True)
class SpacingInverse:
    """The resampling from `grid` back to that of `source`, as MONAI's `Invertd` performs it."""

    source: Volume
    grid: Grid
    is_nearest: bool

    def compute_inverse_positions(self, axis: int) -> Matrix:
        """Return the position in `grid` of each voxel of `source` along `axis`."""
        if self.is_nearest and self.grid.shape[axis] > 1:
            return resample_index_ramp(self.grid, self.source.grid, axis)[0]
        slope, offset = self.source.grid.compute_index_map(self.grid)[axis, [axis, 3]]
        positions = slope * np.arange(self.source.grid.shape[axis]) + offset
        return np.asarray(positions.clip(0, self.grid.shape[axis] - 1))


def find_spacing_inverse(volume: Volume, is_nearest: bool) -> SpacingInverse | None:
    """Return the inverse of the last interpolation of `volume`, if that preserves the axes."""
    for view in volume.iter_lineage():
        if isinstance(view, View) and view.grid.compute_integer_index_map(view.source.grid) is None:
            axes = np.abs(view.grid.compute_index_map(view.source.grid)[:3, :3]).argmax(0)
            has_same_axes = axes.tolist() == [0, 1, 2]
            return SpacingInverse(view.source, view.grid, is_nearest) if has_same_axes else None
    return None
