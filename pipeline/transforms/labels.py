"""Transforms for label maps, masks and dtypes."""

__lazy_modules__ = ["scipy.ndimage"]

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.ndimage import maximum_filter

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Grid, expand_per_axis
from pipeline.core.statistics import Array
from pipeline.core.volume import Role, Volume, select_label_dtype
from pipeline.transforms.base import Context, Transform, check_volume_role
from pipeline.transforms.masks import MaskGroups, build_mask, list_mask_groups
from pipeline.transforms.views import MaskedView, NeighborhoodView, PointwiseView


@dataclass(frozen=True, kw_only=True)
class Mask(Transform):
    """Replace the voxels outside a mask."""

    mask: MaskGroups
    """The source group or groups whose non-zero voxels are inside the mask, on any grid."""
    fill_holes: bool = False
    """Whether the regions of zeros that the mask encloses in 3D are inside it too."""
    value_outside: float | None = 0.0
    """An image's value outside the mask. If null, it is the image's minimum."""

    def __post_init__(self) -> None:
        list_mask_groups(self.mask)

    def apply(self, volume: Volume, context: Context) -> Volume:
        if volume.role == "label" and self.value_outside:
            raise PipelineError(f"value_outside must be 0 for labels, got {self.value_outside}")
        mask = build_mask(volume.grid, context, self.mask, self.fill_holes)
        return MaskedView(volume, mask, self.value_outside)


@dataclass(frozen=True, kw_only=True)
class Coverage(Transform):
    """Replace the volume with a mask of ones.

    After a `Resample` to another group's grid, the mask marks the field of view of this group, so a
    loss can exclude the voxels outside it.
    """

    def apply(self, volume: Volume, context: Context) -> Volume:
        return PointwiseView(volume, lambda block: np.ones_like(block[:1]), np.uint8, 1, "label")


@dataclass(frozen=True, kw_only=True)
class OneHot(Transform):
    """Encode a label map with one channel per label, from 0. Predictions remain label maps."""

    num_classes: int
    """The number of classes, including the background."""

    def __post_init__(self) -> None:
        if self.num_classes < 2:
            raise ValueError(f"num_classes must be >= 2 with background, got {self.num_classes}")

    def apply(self, volume: Volume, context: Context) -> Volume:
        check_volume_role("label", volume)
        if volume.channels > 1:
            raise PipelineError(f"expected one channel, got {volume.channels}")
        class_labels = np.arange(self.num_classes, dtype=select_label_dtype(0, self.num_classes))

        def encode_labels(labels: Array) -> Array:
            if not 0 <= labels.min() <= labels.max() < self.num_classes:
                label = labels.min() if labels.min() < 0 else labels.max()
                raise PipelineError(f"OneHot has num_classes={self.num_classes}, got label {label}")
            return np.asarray(labels == class_labels.reshape(-1, 1, 1, 1)).view(np.uint8)

        view = PointwiseView(volume, encode_labels, np.uint8, self.num_classes)
        view.is_one_hot = True
        return view


@dataclass(frozen=True, kw_only=True)
class SelectLabel(Transform):
    """Retain the listed labels and set all others to 0."""

    labels: list[int]
    """The label values to retain."""

    def apply(self, volume: Volume, context: Context) -> Volume:
        check_volume_role("label", volume)
        return PointwiseView(volume, self.relabel)

    def relabel(self, labels: Array) -> Array:
        return np.where(np.isin(labels, self.labels), labels, 0)


@dataclass(frozen=True, kw_only=True)
class RemapLabel(Transform):
    """Replace label values. Predictions have the original values, except for merged labels."""

    mapping: dict[int, int]
    """The new value for each original value, such as `{2: 1, 5: 0}`. Others are unchanged."""

    def apply(self, volume: Volume, context: Context) -> Volume:
        check_volume_role("label", volume)
        return PointwiseView(volume, self.relabel, self._select_dtype(volume.dtype))

    def relabel(self, labels: Array) -> Array:
        output = labels.astype(self._select_dtype(labels.dtype))
        for input_label, output_label in self.mapping.items():
            output[labels == input_label] = output_label
        return output

    def _select_dtype(self, input_dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
        labels = [0, *self.mapping.values()]
        return np.result_type(input_dtype, select_label_dtype(min(labels), max(labels)))


@dataclass(frozen=True, kw_only=True)
class Dilate(Transform):
    """Dilate labels into the background. Where two dilated labels overlap, the maximum applies."""

    dilate: int | list[int] = 1
    """The radius of the box-shaped neighborhood in voxels, for all axes or for z, y and x."""

    def __post_init__(self) -> None:
        expand_per_axis("dilate", self.dilate)

    def apply(self, volume: Volume, context: Context) -> Volume:
        check_volume_role("label", volume)
        halo = tuple(expand_per_axis("dilate", self.dilate))
        box_shape = (1, *(2 * radius + 1 for radius in halo))

        def dilate_labels(labels: Array, _: Grid) -> Array:
            return np.where(labels == 0, maximum_filter(labels, box_shape, mode="nearest"), labels)

        return NeighborhoodView(volume, dilate_labels, halo)


@dataclass(frozen=True, kw_only=True)
class TensorCast(Transform):
    """Set the dtype of the cache and, as the last transform, of the batches.

    A value outside the dtype's range is an error. An image that is augmented or has a pad value is
    delivered as floats.
    """

    dtype: Literal["uint8", "int16", "int32", "int64", "float16", "float32", "float64"] = "float32"
    """The output dtype. An integer dtype truncates fractions."""
    role: Role | None = None
    """The output role, or null to preserve the input's. With `image`, later transforms may smooth
    or interpolate a label map."""

    def apply(self, volume: Volume, context: Context) -> Volume:
        is_float = np.dtype(self.dtype).kind == "f"
        if self.role == "label" and is_float:
            raise PipelineError(f"`role: label` needs an integer dtype, got {self.dtype}")
        dtype_limits = np.finfo(self.dtype) if is_float else np.iinfo(self.dtype)

        def check_range(voxels: Array) -> Array:
            if not np.can_cast(voxels.dtype, self.dtype):
                for bound in (voxels.min().item(), voxels.max().item()):
                    if not float(dtype_limits.min) <= bound <= float(dtype_limits.max):
                        raise PipelineError(f"TensorCast: {self.dtype} cannot represent {bound:g}")
            return voxels

        return PointwiseView(volume, check_range, self.dtype, role=self.role, is_monotonic=True)
