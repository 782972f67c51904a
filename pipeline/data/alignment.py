"""The orientation and spacing in which a scan is passed to the transforms.

Training and prediction use one orientation for all scans. The exception is slice data, which has
one orientation for each acquisition plane, because reslicing would reduce a 2D patch to a few
rows. Prediction also resamples a scan whose spacing is outside the training range.
"""

__lazy_modules__ = ["pipeline.data.case", "pipeline.data.chains"]

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pipeline.config.dataset_schema import PatchConfig, TileConfig
from pipeline.core.errors import PipelineError
from pipeline.core.geometry import (
    AXIS_DIRECTIONS,
    Grid,
    Matrix,
    Shape,
    compute_orientation,
    compute_reorientation,
    format_shape,
    shrink_shape,
)
from pipeline.core.volume import Volume
from pipeline.data.case import Case
from pipeline.data.chains import get_input_names
from pipeline.data.patches import get_singleton_axes, resolve_patch_shape
from pipeline.transforms import Resample
from pipeline.transforms.views import resample_to_grid

ANISOTROPY_THRESHOLD = 3
"""An axis is thick if its spacing exceeds that of every other axis by more than this factor."""
MAX_WINDOW_VOXELS = 1 << 24
"""The voxel count above which resampling does not enlarge a full-volume window."""
_MAX_SPACING_RATIO = 1.25
_MAX_VOXEL_RATIO = 1000
_MAX_VOXEL_COUNT = 1 << 32
_MAX_NETWORK_STRIDE = 64


def find_thick_axis(spacing: ArrayLike) -> int | None:
    """Return the axis that exceeds `ANISOTROPY_THRESHOLD`, or None if there is none."""
    _, median_spacing, max_spacing = np.sort(spacing)
    return int(np.argmax(spacing)) if max_spacing > ANISOTROPY_THRESHOLD * median_spacing else None


def find_slice_axis(patch_config: TileConfig) -> int | None:
    """Return the axis along which a patch is a slice or a thin slab, or None if there is none."""
    inverse_lengths = [1 / length if length else 0 for length in patch_config.patch_size]
    return next(iter(get_singleton_axes(patch_config)), find_thick_axis(inverse_lengths))


def rank_orientations(grids: Iterable[Grid]) -> list[str]:
    """Return the distinct orientations by descending frequency, and alphabetically in a tie."""
    return [code for code, _ in Counter(sorted(map(compute_orientation, grids))).most_common()]


def select_orientations(grids: Sequence[Grid], slice_axis: int | None) -> list[str]:
    """Return the most frequent orientation, followed by that of each other acquisition plane."""
    axis = slice_axis or 0
    slice_grids = [grid for grid in grids if _find_acquisition_axis(grid, slice_axis) == axis]
    orientations_by_plane: dict[int, str] = {}
    for orientation in rank_orientations(grids)[:1] + rank_orientations(slice_grids):
        orientations_by_plane.setdefault(AXIS_DIRECTIONS[orientation[2 - axis]][0], orientation)
    return list(orientations_by_plane.values())


def select_orientation(grid: Grid, orientations: Sequence[str], slice_axis: int | None) -> str:
    """Return the first of `orientations` that maps the slice axis of `grid` to `slice_axis`.

    If none does, return `orientations[0]`, unless that would move a single slice out of its plane.
    """
    axis, stored_orientation = slice_axis or 0, compute_orientation(grid)
    acquisition_axis = _find_acquisition_axis(grid, slice_axis)
    for orientation in orientations:
        if compute_reorientation(stored_orientation, orientation)[0][axis] == acquisition_axis:
            return orientation
    return stored_orientation if grid.shape[axis] == 1 else orientations[0]


def _find_acquisition_axis(grid: Grid, slice_axis: int | None) -> int | None:
    """Return the axis of a single slice or, if the patch has a `slice_axis`, of thick slices."""
    if 1 in grid.shape:
        return grid.shape.index(1)
    return None if slice_axis is None else find_thick_axis(grid.spacing)


class Resampling(NamedTuple):
    """A change of spacing that is applied to a case's volumes before their transforms."""

    source_grid: Grid
    """Volumes with these voxels are resampled. The transforms align all other volumes."""
    target_grid: Grid
    spacing: Matrix
    """The spacing after the transforms, in z, y, x order."""
    original_shape: Shape
    """The shape that the transforms produce without resampling."""

    def apply(self, volume: Volume) -> Volume:
        """Return `volume` on `target_grid` if it has the voxels of `source_grid`."""
        is_affected = volume.grid.has_same_voxels(self.source_grid)
        return resample_to_grid(volume, self.target_grid) if is_affected else volume

    def adapt_patch(self, patch: PatchConfig, shape: Shape) -> PatchConfig:
        """Return `patch` with each 0 resolved to a bounded size of the original divisibility."""
        original_voxel_count = math.prod(resolve_patch_shape(patch, self.original_shape))
        max_voxels = max(MAX_WINDOW_VOXELS, original_voxel_count)
        window_shape = np.array(shrink_shape(resolve_patch_shape(patch, shape), max_voxels))
        window_shape += -window_shape % np.gcd(self.original_shape, _MAX_NETWORK_STRIDE)
        patch_size = np.where(patch.patch_size, patch.patch_size, window_shape)
        return patch.model_copy(update={"patch_size": patch_size.tolist()})


class SpacingRange(NamedTuple):
    """The range of spacings that a network was trained on, in z, y, x order."""

    minimum: Matrix
    maximum: Matrix
    patch: PatchConfig

    def compute_factors(self, grid: Grid) -> Matrix:
        """Return the factors that scale the spacing of `grid` into the range."""
        factors = np.clip(grid.spacing, self.minimum, self.maximum) / grid.spacing
        # Rounding an extent of 1.5 voxels to 2 changes the spacing by more than the tolerance.
        is_rounded = np.equal(grid.shape, 2) & (np.abs(2 / factors - 2) < 0.501)
        is_ignored = np.equal(grid.shape, 1) | is_rounded
        for axis in get_singleton_axes(self.patch):
            # The channels of a 2.5D patch depend on the distance between slices.
            is_ignored[axis] |= axis > 0 or not self.patch.extend_slice
        return np.where(is_ignored, 1.0, factors)

    def plan_resampling(
        self, case: Case, open_case: Callable[[Resampling], Case], groups: Sequence[str]
    ) -> Resampling | None:
        """Return the resampling that scales `case` into the range, or None if none is needed.

        Args:
            case: The case without resampling.
            open_case: Opens the same case with a trial resampling.
            groups: The source groups whose grids may be resampled, in order of preference.

        Raises:
            PipelineError: If the resampled voxel count implies a wrong unit of the spacing.
        """
        grid = _get_input_grid(case)
        source_grids = [case.open_source(group).grid for group in groups]
        self._check_voxel_count(source_grids[0], grid)
        factors = self.compute_factors(grid)
        if not exceeds_spacing_tolerance(factors) or self._is_uncalibrated(grid):
            return None
        for source_grid in source_grids:
            # A bounded trial shows on which axes the transforms preserve this group's spacing.
            trial_factors = np.clip(factors, 0.5, 2)
            trial_case = open_case(_scale_spacing(source_grid, grid, trial_factors))
            log_ratios = np.log(_get_input_grid(trial_case).spacing / grid.spacing)
            is_effective = log_ratios * np.sign(factors - 1) > np.abs(np.log(trial_factors)) / 2
            if exceeds_spacing_tolerance(axis_factors := np.where(is_effective, factors, 1.0)):
                resampling = _scale_spacing(source_grid, grid, axis_factors)
                self._check_voxel_count(source_grid, resampling.target_grid, axis_factors.prod())
                return resampling
        return None

    def _is_uncalibrated(self, grid: Grid) -> bool:
        """Return whether a 2D image, or all the training data, has the placeholder of 1 mm."""
        plane_axes = np.flatnonzero(np.greater(grid.shape, 1))
        spacings = (grid.spacing[plane_axes], np.array([self.minimum, self.maximum])[:, plane_axes])
        return len(plane_axes) < 3 and any(np.allclose(spacing, 1) for spacing in spacings)

    def _check_voxel_count(self, source: Grid, target: Grid, voxel_ratio: float = 1) -> None:
        is_too_large = math.prod(target.shape) > max(_MAX_VOXEL_COUNT, 8 * source.box.voxel_count)
        if is_too_large or max(voxel_ratio, 1 / voxel_ratio) > _MAX_VOXEL_RATIO:
            raise PipelineError(
                f"the scan's spacing of {format_shape(source.spacing[::-1])} mm is too far from "
                f"the model's {self}: resampling would change its shape from "
                f"{format_shape(source.shape)} to {format_shape(target.shape)}. Check the spacing "
                "and its unit in the scan's header."
            )

    def __str__(self) -> str:
        bounds = (format_shape(spacing[::-1]) for spacing in (self.minimum, self.maximum))
        return f"{' to '.join(dict.fromkeys(bounds))} mm"


def exceeds_spacing_tolerance(factors: Matrix) -> bool:
    """Return whether any of `factors` or its inverse exceeds `_MAX_SPACING_RATIO`."""
    return bool(np.maximum(factors, 1 / factors).max() > _MAX_SPACING_RATIO)


def _get_input_grid(case: Case) -> Grid:
    return case.get_output(get_input_names(case.chains)[0]).grid


def _scale_spacing(source_grid: Grid, grid: Grid, factors: Matrix) -> Resampling:
    """Return the resampling of `source_grid` by `factors`, which are along the axes of `grid`."""
    axes = np.abs(source_grid.compute_index_map(grid)[:3, :3] * grid.spacing[:, None]).argmax(0)
    spacing = source_grid.spacing * factors[axes]
    target_grid = Resample(spacing=spacing[::-1].tolist()).rescale_grid(source_grid)
    return Resampling(source_grid, target_grid, grid.spacing * factors, grid.shape)
