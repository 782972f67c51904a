"""Transforms that change the grid.

They preserve world positions, so a prediction maps back to the source grid through the affines.
Axes and shapes are in z, y, x order. Spacings are in x, y, z order, as in a file's header.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, Literal

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import (
    AXIS_DIRECTIONS,
    Box,
    Grid,
    Matrix,
    Shape,
    build_affine,
    compute_covering_box,
    expand_per_axis,
    has_overlap,
)
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume, compute_bounding_box
from pipeline.transforms.base import Context, GroupDependencies, Transform
from pipeline.transforms.intensity import parse_percentile
from pipeline.transforms.masks import MaskGroups, find_nonzero_box, list_mask_groups
from pipeline.transforms.resizing import (
    AxisScaling,
    Interpolation,
    ResizedView,
    ResizingMethod,
    find_header_spacing,
)
from pipeline.transforms.views import (
    find_warp_source,
    reorder_volume,
    reorient_volume,
    resample_to_grid,
)

Axis = Literal[0, 1, 2]


@dataclass(frozen=True, kw_only=True)
class Resample(Transform):
    """Resample to a spacing, to a shape or to another group's grid.

    Label maps are interpolated by nearest neighbor. Directly after another `Resample`, it reads
    that transform's input, so each voxel is interpolated once, unless either sets `align`,
    `interpolation` or `anisotropy_threshold`.
    """

    spacing: float | str | list[float | str] | None = None
    """The output spacing in mm, for all axes or for x, y and z. 0 leaves an axis unchanged.
    `median` or a percentile such as `percentile:10`, for all axes or for one, is computed from the
    training cases."""
    factor: float | list[float] = 1.0
    """A multiplier of `spacing`. A factor of 2 doubles the voxel length."""
    shape: list[int] | None = None
    """The output shape, as z, y, x. The outer edges are preserved, and 0 leaves an axis
    unchanged."""
    like: str | None = None
    """The group whose grid, after that group's transforms, is the output grid."""
    align: Literal["center", "edges"] = "center"
    """With `center`, the output has exactly `spacing`, and the same center. With `edges`, it has
    the same outer edges, and the spacing is adjusted to the rounded shape."""
    interpolation: Literal["nearest", "linear", "cubic"] = "linear"
    """An image's interpolation. `cubic` is a B-spline that is clipped to the input's range."""
    anisotropy_threshold: float | None = None
    """If the ratio of the largest to the smallest spacing exceeds this value in the input, or else
    in the output, the axis of the largest spacing is thick. The slices are then resampled
    separately, and that axis last. If null, no axis is thick."""
    thick_axis_interpolation: Literal["nearest", "nearest-exact", "linear"] = "nearest"
    """The interpolation along a thick axis, also of a prediction. Midway between two slices,
    `nearest` selects the same one as SciPy, and `nearest-exact` the same one as torch."""

    def __post_init__(self) -> None:
        grid_options = self.spacing, self.shape, self.like
        if sum(option is not None for option in grid_options) != 1:
            raise ValueError(f"set exactly one of spacing, shape and like, got {grid_options}")
        if self.shape is not None:
            expand_per_axis("shape", self.shape)
        values = [parse_percentile(arg) if isinstance(arg, str) else arg for arg in self._spacings]
        expand_per_axis("spacing", values)
        if expand_per_axis("factor", self.factor, minimum=0.01) != [1] * 3 and self.spacing is None:
            raise ValueError(f"factor={self.factor} requires `spacing`")
        if self.like and self._is_separable:
            raise ValueError("align, interpolation and anisotropy_threshold need spacing or shape")
        if self.anisotropy_threshold is None and self.thick_axis_interpolation != "nearest":
            raise ValueError("thick_axis_interpolation requires `anisotropy_threshold`")
        if not (self.anisotropy_threshold or 0) >= 0:
            raise ValueError(f"anisotropy_threshold must be >= 0, got {self.anisotropy_threshold}")

    @property
    def _is_separable(self) -> bool:
        """Whether an option requires resampling one axis at a time instead of a warp."""
        options = self.align, self.interpolation, self.anisotropy_threshold
        return options != ("center", "linear", None)

    @property
    def _spacings(self) -> list[Any]:
        return self.spacing if isinstance(self.spacing, list) else [self.spacing or 0] * 3

    def get_dependencies(self) -> GroupDependencies | None:
        return GroupDependencies(outputs=[self.like]) if self.like else super().get_dependencies()

    @property
    def needs_fit(self) -> bool:
        return any(isinstance(spacing, str) for spacing in self._spacings)

    def fit(self, cases: Sequence[tuple[Volume, Context]]) -> dict[str, Any]:
        return {"spacing": self.compute_spacing([volume.grid for volume, _ in cases])}

    def compute_spacing(self, grids: Sequence[Grid]) -> list[float]:
        """Return `spacing` in mm, with its percentiles computed over `grids`."""
        spacings_by_axis = np.transpose([grid.spacing[::-1] for grid in grids])
        return [
            float(np.percentile(spacings, parse_percentile(arg)) if isinstance(arg, str) else arg)
            for arg, spacings in zip(self._spacings, spacings_by_axis, strict=True)
        ]

    def apply(self, volume: Volume, context: Context) -> Volume:
        if self._is_separable:
            return self._resize_volume(volume)
        grid = context.get_output(self.like).grid if self.like else self.rescale_grid(volume.grid)
        if not has_overlap(grid, volume.grid):
            raise PipelineError(f"{self.like} ({grid}) does not overlap this group ({volume.grid})")
        is_exact = grid.compute_integer_index_map(volume.grid) is not None
        return resample_to_grid(volume if is_exact else find_warp_source(volume), grid)

    def rescale_grid(self, grid: Grid) -> Grid:
        """Return the output grid that `shape` or `spacing` specifies for the input `grid`."""
        return _scale_grid(grid, *self._compute_shape_and_scale(grid.shape, grid.spacing))

    def _compute_shape_and_scale(self, shape: Shape, spacing: Matrix) -> tuple[Array, Matrix]:
        """Return the output shape, and the size of an output voxel in input voxels."""
        input_shape = np.array(shape)
        if self.shape:
            output_shape = np.where(self.shape, self.shape, input_shape)
        elif self.align == "edges":
            ratios = spacing / self._compute_target_spacing(spacing)
            output_shape = np.maximum(1, np.rint(ratios * input_shape)).astype(int)
        else:
            # An axis of length 1 is unchanged, so a 2D image remains 2D.
            scale = np.where(input_shape > 1, self._compute_target_spacing(spacing) / spacing, 1)
            return np.maximum(1, np.floor(input_shape / scale + 0.5001)).astype(int), scale
        return output_shape, input_shape / output_shape

    def _compute_target_spacing(self, input_spacing: Matrix) -> Matrix:
        """Return the z, y, x value of `spacing`, before any adjustment to the output shape."""
        spacing = np.multiply(self._spacings, self.factor)[::-1]
        return np.where(spacing > 0, spacing, input_spacing)

    def _resize_volume(self, volume: Volume) -> Volume:
        spacing = find_header_spacing(volume)
        shape, scale = self._compute_shape_and_scale(volume.grid.shape, spacing)
        if (grid := _scale_grid(volume.grid, shape, scale)).is_equivalent(volume.grid):
            return volume
        extents = volume.grid.shape
        if self.align == "center" and not self.shape:
            extents = (shape * scale).tolist()
        scalings = list(map(AxisScaling, volume.grid.shape, grid.shape, extents))
        spacings = spacing, spacing * scale if self.shape else self._compute_target_spacing(spacing)
        method = self._select_method(self.interpolation, spacings)
        inverse_method = self._select_method("linear", spacings[::-1])
        return ResizedView(volume, grid, scalings, method, inverse_method)

    def _select_method(
        self, interpolation: Interpolation, spacings: Sequence[Matrix]
    ) -> ResizingMethod:
        """Return the method whose thick axis is that of the first anisotropic one of `spacings`."""
        threshold = math.inf if self.anisotropy_threshold is None else self.anisotropy_threshold
        thick_axes = next(
            (
                np.flatnonzero(spacing == spacing.max()).tolist()
                for spacing in spacings
                if spacing.max() / spacing.min() > threshold
            ),
            [],
        )
        thick_axis = thick_axes[0] if len(thick_axes) == 1 else None
        return ResizingMethod(interpolation, thick_axis, self.thick_axis_interpolation)


def _scale_grid(grid: Grid, shape: Array, scale: Matrix) -> Grid:
    """Return the grid of `shape` that has the center of `grid`, and `scale` times its spacing."""
    offset = (np.array(grid.shape) - 1) / 2 - scale * (shape - 1) / 2
    return Grid(tuple(shape.tolist()), grid.affine @ build_affine(np.diag(scale), offset))


@dataclass(frozen=True, kw_only=True)
class Canonical(Transform):
    """Flip and permute axes to the nearest standard orientation, without interpolating."""

    orientation: str = "RAS"
    """The directions of x, y and z: one each of R or L, A or P, and S or I."""

    def __post_init__(self) -> None:
        world_axes = (AXIS_DIRECTIONS.get(letter, (-1,))[0] for letter in self.orientation)
        if sorted(world_axes) != [0, 1, 2]:
            raise ValueError(f"orientation must be a code such as RAS, got '{self.orientation}'")

    def apply(self, volume: Volume, context: Context) -> Volume:
        return reorient_volume(volume, self.orientation)


@dataclass(frozen=True, kw_only=True)
class Flip(Transform):
    """Reverse axes."""

    axes: list[Axis]
    """The axes to reverse: 0, 1 and 2 are z, y and x."""

    def apply(self, volume: Volume, context: Context) -> Volume:
        return reorder_volume(volume, range(3), [axis in self.axes for axis in range(3)])


@dataclass(frozen=True, kw_only=True)
class Permute(Transform):
    """Reorder axes."""

    axes: list[Axis]
    """The input axes in their output order. `[1, 0, 2]` swaps z and y."""

    def __post_init__(self) -> None:
        if sorted(self.axes) != [0, 1, 2]:
            raise ValueError(f"axes must contain 0, 1 and 2 once each, got {self.axes}")

    def apply(self, volume: Volume, context: Context) -> Volume:
        return reorder_volume(volume, self.axes, [False] * 3)


@dataclass(frozen=True, kw_only=True)
class Crop(Transform):
    """Crop to the foreground of the same source groups, so that all groups share one box.

    A case without foreground is not cropped.
    """

    mask: MaskGroups | None = None
    """The source group or groups that define the foreground. If null, it is the first input's."""
    threshold: float | None = None
    """Voxels above this value are foreground. If null, it is an image's minimum, or 0 for a label
    map."""
    nonzero: bool = False
    """Whether the foreground is every voxel that is not 0, including negative values."""
    margin: int | list[int] = 0
    """The number of voxels to add on each side, within the volume."""

    def __post_init__(self) -> None:
        expand_per_axis("margin", self.margin)
        if self.nonzero and self.threshold is not None:
            raise ValueError(f"threshold={self.threshold} has no effect with nonzero=True")

    def apply(self, volume: Volume, context: Context) -> Volume:
        groups = list_mask_groups(self.mask or context.reference_group)
        boxes = [
            compute_covering_box(foreground_box, mask.grid, volume.grid)
            for mask in map(context.get_source, groups)
            if (foreground_box := self._find_foreground_box(mask))
        ]
        if not boxes:
            return volume
        margins = tuple(expand_per_axis("margin", self.margin))
        box = reduce(or_, boxes).add_halo(margins) & volume.grid.box
        if not box.voxel_count:
            group_text = "', '".join(groups)
            raise PipelineError(f"the foreground of '{group_text}' does not overlap this group")
        return resample_to_grid(volume, volume.grid.get_subgrid(box))

    def _find_foreground_box(self, mask: Volume) -> Box | None:
        if self.nonzero:
            return find_nonzero_box(mask)
        threshold = mask.get_pad_value(None).min() if self.threshold is None else self.threshold
        return compute_bounding_box(mask, threshold)


@dataclass(frozen=True, kw_only=True)
class Padding(Transform):
    """Add voxels around the volume."""

    padding: int | list[int] = 0
    """The number of voxels on every side, or before and after x, then y, then z, as in
    `torch.nn.functional.pad`."""
    min_shape: int | list[int] = 1
    """After `padding`, both sides are padded equally up to this shape."""
    multiple_of: int | list[int] = 1
    """Finally, both sides are padded equally until each length is a multiple of this."""
    value: float | None = None
    """An image's pad value. If null, it is the image's minimum."""

    def __post_init__(self) -> None:
        expand_per_axis("min_shape", self.min_shape)
        expand_per_axis("multiple_of", self.multiple_of, minimum=1)
        if np.shape(self.padding) not in ((), (2,), (4,), (6,)) or np.min(self.padding) < 0:
            raise ValueError(f"padding needs 1, 2, 4 or 6 non-negative values, got {self.padding}")

    def apply(self, volume: Volume, context: Context) -> Volume:
        if volume.role == "label" and self.value:
            raise PipelineError(f"value must be 0 for a label map, got {self.value}")
        widths = self.padding if isinstance(self.padding, list) else [self.padding] * 6
        leading_widths, trailing_widths = np.reshape([*widths, 0, 0, 0, 0][:6], (3, 2))[::-1].T
        # Scalar arguments do not apply to the z axis of a 2D image, so it remains 2D.
        is_singleton = (np.array(volume.grid.shape) == 1) & [True, False, False]
        if isinstance(self.padding, int):
            leading_widths[is_singleton] = trailing_widths[is_singleton] = 0
        min_shape, multiple = (
            np.where(is_singleton, 1, lengths) if isinstance(lengths, int) else lengths
            for lengths in (self.min_shape, self.multiple_of)
        )
        padded_shape = leading_widths + volume.grid.shape + trailing_widths
        shape = np.maximum(padded_shape, min_shape)
        shape += -shape % multiple
        box = Box.from_shape(shape, -leading_widths - (shape - padded_shape) // 2)
        return resample_to_grid(volume, volume.grid.get_subgrid(box), self.value)
