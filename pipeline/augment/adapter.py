"""The adapter that applies MONAI's random transforms to patches. This module imports torch."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from pipeline.augment.base import GroupInfo, PatchAugmentation, PatchFrame
from pipeline.core.errors import PipelineError, format_names, suggest_name
from pipeline.core.geometry import Grid, format_shape
from pipeline.core.statistics import Array
from pipeline.core.volume import ROLES, Role
from pipeline.transforms.adapters.invocation import (
    ExternalCallable,
    TransformFactory,
    adjust_for_role,
    cast_output,
    get_keys,
    get_monai_category,
    is_monai_spatial,
    is_monai_transform,
    select_key_arguments,
)

_INTENSITY_NAME_PREFIXES = ("RandSimulateLowResolution", "RandImageFilter")


def _infer_is_spatial(definition: type) -> bool | None:
    """Return True if the transform moves voxels, False if it changes values, or None if unknown."""
    class_name, category = definition.__name__, get_monai_category(definition)
    if class_name.startswith("RandSmoothDeform"):
        return True
    if class_name.startswith(_INTENSITY_NAME_PREFIXES) or category in ("intensity", "smooth_field"):
        return False
    return is_monai_spatial(definition) or None


def adapt_random_transform(
    definition: Any, arguments: Mapping[str, Any], groups: Sequence[str], factory: TransformFactory
) -> "RandomTransformAdapter":
    """Build an augmentation from a random MONAI transform.

    Args:
        definition: The transform's class.
        arguments: Its arguments from the config, which may include `moves`. For an array transform,
            `groups` has the role of `keys`.
        groups: The names of all destination groups.
        factory: Instantiates `definition`.

    Raises:
        PipelineError: If the transform is not random, or if `keys` or `moves` is invalid.
    """
    if not is_monai_transform(definition, "Randomizable"):
        raise PipelineError(
            f"{definition!r} is neither a random MONAI transform nor a subclass of Spatial or "
            "Intensity in pipeline.augment. Deterministic transforms belong under `transforms`."
        )
    class_name, has_keys = definition.__name__, is_monai_transform(definition, "MapTransform")
    arguments, keys_name = dict(arguments), "keys" if has_keys else "groups"
    keys = get_keys(arguments) if has_keys else []
    if not has_keys and "groups" not in inspect.signature(definition).parameters:
        keys = get_keys({"keys": arguments.pop("groups", None) or []})
    for key in keys:
        if key not in groups:
            raise PipelineError(
                f"{keys_name}: there is no group '{key}'. {suggest_name(key, groups)}"
            )
    if not isinstance(is_spatial := arguments.pop("moves", _infer_is_spatial(definition)), bool):
        raise PipelineError(
            f"add `moves: true` if {class_name} is spatial and applies to every group, or "
            f"`moves: false` if it changes only the values of input images (got {is_spatial!r})"
        )
    missing_groups = [group for group in groups if group not in keys]
    if is_spatial and keys and missing_groups:
        raise PipelineError(
            f"{keys_name}: {format_names(missing_groups)} would be misaligned. List every group."
        )
    callables = {}
    for group in keys or groups:
        options = select_key_arguments(arguments, [group]) if has_keys else arguments
        for role in ROLES:
            role_options = adjust_for_role(definition, options, role) if is_spatial else options
            function = factory(definition, role_options)
            dictionary_key = group if has_keys else None
            callables[group, role] = ExternalCallable(class_name, function, dictionary_key)
    image_groups = None if is_spatial else keys or None
    return RandomTransformAdapter(callables=callables, is_spatial=is_spatial, groups=image_groups)


@dataclass(frozen=True, kw_only=True)
class RandomTransformAdapter(PatchAugmentation):
    """Applies a random MONAI transform to a patch.

    Attributes:
        callables: The transform, configured for each group and role.
        is_spatial: Whether it moves voxels, and therefore applies to every group.
        groups: The images to which a non-spatial transform applies. None means all input images.
    """

    callables: Mapping[tuple[str, Role], ExternalCallable]
    is_spatial: bool
    groups: Sequence[str] | None

    copy_count = 24  # MONAI's resampling allocates float64 coordinate grids

    def get_class_name(self) -> str:
        return next(iter(self.callables.values())).name

    def applies_to(self, group: GroupInfo) -> bool:
        is_selected = group.name in self.groups if self.groups else group.is_input
        return self.is_spatial or (is_selected and group.role == "image")

    def apply(self, voxels: Array, random: Generator, frame: PatchFrame, group: GroupInfo) -> None:
        transform = self.callables[group.name, group.role]
        # A MONAI transform stores its random parameters, so threads cannot share an instance.
        function: Any = copy.deepcopy(transform.function)
        function.set_random_state(int(random.integers(1 << 32)))
        # The slices of a 2.5D patch become channels, so they share one in-plane transform.
        patch = voxels.reshape(-1, 1, *voxels.shape[2:]) if 0 in frame.singleton_axes else voxels
        grid = Grid(patch.shape[1:], frame.grid.affine)
        output, _ = replace(transform, function=function)(patch.copy(), grid, frame.singleton_axes)
        if output.shape != patch.shape:
            raise PipelineError(
                f"{transform.name} changed the patch shape from {format_shape(patch.shape)} to "
                f"{format_shape(output.shape)}. An augmentation must preserve the shape."
            )
        output = cast_output(transform.name, output, voxels.dtype, group.role)
        if group.role == "label" and len(new_labels := np.setdiff1d(output, np.append(patch, 0))):
            raise PipelineError(f"{transform.name} added the labels {new_labels} to {group.name}")
        voxels[...] = output.reshape(voxels.shape)
