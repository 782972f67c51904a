"""The geometry to train on: its orientation, crop, extent and spacing."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.core import geometry
from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Grid, Matrix
from pipeline.core.volume import compute_bounding_box
from pipeline.data.alignment import find_thick_axis, rank_orientations
from pipeline.planning.fingerprint import DatasetFingerprint
from pipeline.transforms.spatial import Resample
from pipeline.transforms.views import reorder_grid

_MAX_CROP_FRACTION = 0.75  # A crop that retains more of the median case is not applied.
_MIN_DOWNSAMPLED_EXTENT = 32  # in voxels, along each axis


@dataclass(frozen=True)
class TargetGeometry:
    """The grid of the median case after its transform chain. Axes are in the order z, y, x."""

    orientation: str | None
    """The most common orientation, or None for slices in several planes, which cannot share one."""
    should_crop: bool
    spacing_statistics: list[str | int]
    """The statistic of the training cases' spacings that each axis uses, such as "median". With
    0, each case keeps its own spacing."""
    spacing_factor: Matrix
    """The multiplier of each statistic."""
    base_spacing: Matrix
    """Each statistic over all cases, in mm. It estimates the value that a member will fit."""
    extent: Matrix
    """The extent of the median case in mm. It is 0 on the singleton axis of 2D data."""
    slice_axis: int | None = None
    """The axis of thick slices, if the network processes them one at a time."""

    @classmethod
    def from_fingerprint(cls, dataset: DatasetFingerprint, prefers_slices: bool = False) -> Self:
        """Derive the geometry from the reference input, without downsampling.

        With `prefers_slices`, the result has a `slice_axis` if the cases have a common thick axis.
        """
        reference, cropped_grids = dataset.inputs[0], _crop_reference_grids(dataset)
        orientation, grids = _reorient_grids(cropped_grids or reference.grids)
        if len(axis_masks := _collect_singleton_masks(grids)) > 1 and all(map(any, axis_masks)):
            raise PipelineError(
                f"the cases of {reference.name} are slices along different axes. Save them all as "
                "2D images; `pipeline inspect` lists their shapes."
            )
        shapes = np.array([grid.shape for grid in grids])
        extent = np.median(shapes * [grid.spacing for grid in grids], axis=0)
        extent[np.median(shapes, axis=0) == 1] = 0

        def fit_spacing(statistics: list[str | int]) -> Matrix:
            return np.array(Resample(spacing=[*statistics[::-1]]).compute_spacing(grids)[::-1])

        statistics, factor = list[str | int](["median"] * 3), np.ones(3)
        median_spacing = np.where(extent > 0, fit_spacing(statistics), 0)
        should_crop = bool(cropped_grids)
        if extent.all() and (slice_axis := find_thick_axis(median_spacing)) is not None:
            if prefers_slices and all(grid.spacing.argmax() == slice_axis for grid in grids):
                statistics[slice_axis] = 0
                return cls(
                    orientation, should_crop, statistics, factor, median_spacing, extent, slice_axis
                )
            statistics[slice_axis] = "percentile:10"
            spacing_ratio = np.median(median_spacing) / fit_spacing(statistics)[slice_axis]
            factor[slice_axis] = max(1, round(spacing_ratio, 1))
        return cls(orientation, should_crop, statistics, factor, fit_spacing(statistics), extent)

    @property
    def spacing(self) -> Matrix:
        return self.base_spacing * self.spacing_factor

    @property
    def is_slicewise(self) -> bool:
        return self.slice_axis is not None

    @property
    def spatial_axes(self) -> list[int]:
        """The axes that the network convolves."""
        return [axis for axis in range(3) if self.extent[axis] and axis != self.slice_axis]

    @property
    def shape(self) -> Matrix:
        return np.maximum(1, self.extent / self.spacing)

    def increase_spacing(self, max_voxels: float, max_spacing: float) -> Self:
        """Increase the spacing, finest axes first, until `max_voxels` or `max_spacing` is reached.

        The geometry is unchanged unless this at least halves the number of voxels, since a smaller
        reduction does not justify an interpolation.
        """
        candidate, lower_bound = self, self.spacing[self.spatial_axes].min()
        spacing_limits = np.minimum(max_spacing, self.extent / _MIN_DOWNSAMPLED_EXTENT)
        upper_bounds = np.maximum(self.spacing, spacing_limits)
        if self.slice_axis is not None:
            upper_bounds[self.slice_axis] = self.spacing[self.slice_axis]
        while candidate.shape.prod() > max_voxels and lower_bound < upper_bounds.max():
            lower_bound *= 1.05
            factor = np.clip(lower_bound, self.spacing, upper_bounds) / self.base_spacing
            candidate = replace(self, spacing_factor=factor.round(1))
        return candidate if 2 * candidate.shape.prod() <= self.shape.prod() else self


def compute_median_grid(grids: list[Grid]) -> tuple[Matrix, Matrix]:
    """Return the median shape and the median spacing of `grids`, in their common orientation."""
    _, grids = _reorient_grids(grids)
    shapes, spacings = [grid.shape for grid in grids], [grid.spacing for grid in grids]
    return np.median(shapes, axis=0), np.median(spacings, axis=0)


def _collect_singleton_masks(grids: list[Grid]) -> set[tuple[bool, ...]]:
    return {tuple(extent == 1 for extent in grid.shape) for grid in grids}


def _reorient_grids(grids: list[Grid]) -> tuple[str | None, list[Grid]]:
    """Reorient to the most common orientation, unless 2D cases would then differ in plane."""
    orientation = rank_orientations(grids)[0]
    reoriented_grids = []
    for grid in grids:
        axis_codes = geometry.compute_orientation(grid)
        axes, flips = geometry.compute_reorientation(axis_codes, orientation)
        reoriented_grids.append(reorder_grid(grid, axes, flips))
    if len(_collect_singleton_masks(reoriented_grids)) > len(_collect_singleton_masks(grids)):
        return None, grids
    return orientation, reoriented_grids


def _crop_reference_grids(dataset: DatasetFingerprint) -> list[Grid] | None:
    """Return the reference's grids without their constant border, if it is large and unlabeled."""
    if not dataset.is_segmentation:  # Voxels outside a crop are not predicted.
        return None
    grids, boxes, fractions = dataset.inputs[0].grids, [], []
    for image, grid in zip(dataset.inputs[0].volumes, grids, strict=True):
        boxes.append(compute_bounding_box(image, float(image.get_minimum().min())) or grid.box)
        fractions.append(boxes[-1].voxel_count / grid.box.voxel_count)
    if np.median(fractions) > _MAX_CROP_FRACTION:  # Skip reading the label maps' metadata.
        return None
    for box, grid, label_map in zip(boxes, grids, dataset.target.volumes, strict=True):
        if label_box := compute_bounding_box(label_map, 0):
            label_box = geometry.compute_covering_box(label_box, label_map.grid, grid)
            if label_box & box != label_box & grid.box:
                return None
    return list(map(Grid.get_subgrid, grids, boxes))
