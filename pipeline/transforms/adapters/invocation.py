"""Functions that inspect third-party transforms and call them on NumPy arrays.

A MONAI transform, or a subclass of one, receives what MONAI's LoadImage returns: a float32
MetaTensor in c, x, y, z order with a RAS affine, without z if the image is 2D. Any other callable
receives a tensor in c, z, y, x order.
"""

__lazy_modules__ = ["monai.data"]

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from pipeline.core.errors import PipelineError, format_names, wrap_external_errors
from pipeline.core.geometry import Grid, format_shape
from pipeline.core.statistics import Array
from pipeline.core.volume import ROLES, Role
from pipeline.io.formats.nifti import to_ras_xyz

TransformFactory = Callable[[Any, Mapping[str, Any]], Any]
"""Validates the arguments of a class or function, and returns the configured callable."""

# The arguments for which MONAI's dictionary transforms accept one value per key.
_PER_KEY_ARGUMENTS = {
    *("mode", "padding_mode", "align_corners", "dtype", "scale_extent", "anti_aliasing"),
    *("anti_aliasing_sigma", "argmax", "to_onehot", "threshold", "rounding"),
}


def get_monai_category(definition: Any) -> str:
    """Return the subpackage of monai.transforms that a class derives from, or an empty string."""
    module_paths = (base.__module__.split(".") for base in getattr(definition, "__mro__", ()))
    return next((path[2] for path in module_paths if path[:2] == ["monai", "transforms"]), "")


def is_monai_transform(definition: Any, base_name: str | None = None) -> bool:
    """Return whether a class derives from a MONAI transform and, optionally, from `base_name`."""
    bases = definition.__mro__ if get_monai_category(definition) else ()
    return any(base_name in (None, base.__name__) for base in bases)


def is_monai_spatial(definition: Any) -> bool:
    """Return whether a class is a MONAI transform that moves voxels and updates the affine."""
    return get_monai_category(definition) in ("spatial", "croppad")


def get_keys(arguments: Mapping[str, Any]) -> list[str]:
    keys = arguments.get("keys", [])
    return [str(key) for key in (keys if isinstance(keys, list) else [keys])]


def select_key_arguments(arguments: Mapping[str, Any], groups: Sequence[str]) -> dict[str, Any]:
    """Restrict a dictionary transform's arguments to the first of `groups` that is in `keys`."""
    keys = get_keys(arguments) or [groups[0]]
    if (key := next((group for group in groups if group in keys), None)) is None:
        raise PipelineError(f"keys: used in the chain of {groups[0]}, not of {format_names(keys)}")
    key_arguments = {
        name: value[keys.index(key)]
        for name, value in arguments.items()
        if name in _PER_KEY_ARGUMENTS and isinstance(value, list) and len(value) == len(keys)
    }
    return {**arguments, **key_arguments, "keys": key}


def adjust_for_role(definition: Any, arguments: Mapping[str, Any], role: Role) -> dict[str, Any]:
    """For a label map, select an interpolation mode that adds no values and shifts no voxels."""
    has_interpolation = get_monai_category(definition) in ("spatial", "smooth_field")
    parameters = inspect.signature(definition).parameters if has_interpolation else {}
    mode_key = next((key for key in ("grid_mode", "mode") if key in parameters), None)
    if role == "image" or mode_key is None:
        return dict(arguments)
    is_resize = type(parameters[mode_key].default).__name__ == "InterpolateMode"
    if is_resize and arguments.get("align_corners") is True:
        raise PipelineError(
            "align_corners has no nearest-neighbor mode, so it would shift the labels. Remove it."
        )
    overrides = {"anti_aliasing": False} if "anti_aliasing" in arguments else {}
    return {**arguments, **overrides, mode_key: "nearest-exact" if is_resize else "nearest"}


def instantiate_by_role(
    definition: Any, options: Mapping[str, Any], factory: TransformFactory
) -> dict[Role, Any]:
    """Return one configured callable for images and one for label maps."""
    return {role: factory(definition, adjust_for_role(definition, options, role)) for role in ROLES}


@dataclass(frozen=True)
class ExternalCallable:
    """A configured third-party transform, callable on voxels and their grid.

    Attributes:
        name: The transform's name in error messages.
        function: The transform.
        key: The key of the voxels if it is a dictionary transform.
    """

    name: str
    function: Callable[..., Any]
    key: str | None = None

    def __call__(
        self,
        voxels: Array,
        grid: Grid,
        singleton_axes: Sequence[int] = (),
        other_groups: Mapping[str, Array] | None = None,
    ) -> tuple[Array, Grid]:
        """Return the output and its grid. `singleton_axes` are squeezed for MONAI."""
        with wrap_external_errors(self.name), torch.no_grad():
            if is_monai_transform(type(self.function)):
                output, affine = self._call_monai(voxels, grid, singleton_axes, other_groups or {})
            else:
                output, affine = np.asarray(self.function(torch.from_numpy(voxels))), grid.affine
        has_affine = affine is not grid.affine or is_monai_spatial(type(self.function))
        if output.ndim != 4 or (output.shape[1:] != grid.shape and not has_affine):
            raise PipelineError(
                f"{self.name} changed the shape from {format_shape(voxels.shape)} to "
                f"{format_shape(output.shape)} without updating the affine. Use Resample, Crop or "
                "Padding, or a MONAI transform that updates the affine."
            )
        return output, Grid(output.shape[1:], affine)

    def _call_monai(
        self, voxels: Array, grid: Grid, singleton_axes: Sequence[int], arrays: Mapping[str, Array]
    ) -> tuple[Array, Array]:
        # MONAI maps a 2D array to the affine's first two columns, so singleton axes must be last.
        axis_order = sorted((2, 1, 0), key=lambda axis: axis in singleton_axes)
        columns, spatial_dims = [*(2 - axis for axis in axis_order), 3], 3 - len(singleton_axes)
        affine = to_ras_xyz(grid.affine)[:, columns]

        def to_meta_tensor(array: Array) -> Any:
            array = array.transpose(0, *(axis + 1 for axis in axis_order))
            array = array.reshape(array.shape[: 1 + spatial_dims])
            return MetaTensor(np.ascontiguousarray(array, np.float32), affine=torch.tensor(affine))

        if self.key is None:
            output = self.function(to_meta_tensor(voxels))
        else:
            arrays = {**arrays, self.key: voxels}
            output = self.function({key: to_meta_tensor(arrays[key]) for key in arrays})[self.key]
        output_affine = np.asarray(getattr(output, "affine", affine), np.float64)
        array = output.as_tensor().numpy() if isinstance(output, MetaTensor) else np.asarray(output)
        if array.ndim != 1 + spatial_dims:
            expected_axes = f"channels and {spatial_dims} spatial axes"
            raise PipelineError(f"{self.name} must return {expected_axes}, got shape {array.shape}")
        array = array.reshape(*array.shape, *[1] * len(singleton_axes))
        array = array.transpose(0, *np.argsort(axis_order) + 1)
        if np.array_equal(output_affine, affine):
            return array, grid.affine
        return array, to_ras_xyz(output_affine[:, np.argsort(columns)])


def get_image_singleton_axes(grid: Grid) -> tuple[int, ...]:
    """Return the z axis for a 2D image, and no axes for a 3D image."""
    return (0,) if grid.shape[0] == 1 else ()


def cast_output(name: str, voxels: Array, dtype: np.dtype[Any], role: Role) -> Array:
    """Cast a transform's output to `dtype`, rejecting non-finite values and invalid labels."""
    if role == "image":
        if voxels.dtype.kind == "f" and not np.isfinite([voxels.min(), voxels.max()]).all():
            raise PipelineError(f"{name} returned NaN or infinity")
        return voxels.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        labels = voxels.astype(dtype, copy=False)
    if labels is not voxels and not np.array_equal(labels, voxels):
        raise PipelineError(
            f"{name} returned a label map with fractions or with values outside {dtype}. To treat "
            "it as an image, add `TensorCast: {role: image}` before it."
        )
    return labels
