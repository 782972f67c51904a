"""The translation of a member's transform chains to the steps of an export's description."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import transforms
from pipeline.config.dataset_schema import SourceGroupConfigs
from pipeline.config.fields import ComponentConfig, to_list
from pipeline.config.instantiation import ClassResolver
from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Grid, expand_per_axis
from pipeline.core.volume import ArrayVolume
from pipeline.data.chains import ConfiguredTransform, TransformChain
from pipeline.exchange.export.monai_steps import find_monai_name, translate_monai_transform
from pipeline.io.migration import Record
from pipeline.models.model_file import DatasetSignature
from pipeline.transforms.intensity import StatisticsTransform, parse_percentile

# These sets contain results of `get_operation`.
_WARP_OPERATIONS = {"resample", "resize", "resample_like", "Spacing"}
_INTERPOLATING_OPERATIONS = _WARP_OPERATIONS | {"zoom"}
REORDERING_OPERATIONS = {"reorient", "reorder", "Orientation", "Flip"}
_CROPPING_OPERATIONS = {"crop", "pad", "CropForeground"}
_GRID_OPERATIONS = _INTERPOLATING_OPERATIONS | REORDERING_OPERATIONS | _CROPPING_OPERATIONS
# The arguments that the steps express. Any other argument must have its default value.
_MASK_ARGUMENTS = "mask ignore_label fill_holes inverse"
_TRANSLATED_ARGUMENTS = {
    "Canonical": "orientation",
    "Clip": f"min_value max_value margin {_MASK_ARGUMENTS}",
    "Crop": "mask threshold nonzero margin",
    "Flip": "axes",
    "Mask": "mask fill_holes value_outside",
    "Normalize": f"min_value max_value source_min source_max {_MASK_ARGUMENTS}",
    "OneHot": "num_classes",
    "Padding": "padding min_shape multiple_of value",
    "Permute": "axes",
    "RemapLabel": "mapping",
    "Resample": "spacing factor shape like align interpolation anisotropy_threshold "
    "thick_axis_interpolation",
    "SelectLabel": "labels",
    "Standardize": f"mean std {_MASK_ARGUMENTS}",
    "TensorCast": "dtype",
}
_PROBE_VALUE = 1024  # It is large, so that the float32 rounding of an offset is negligible.
_RESOLVER = ClassResolver(Path(), is_trusted=False)


def get_operation(step: Record) -> str:
    """Return the operation of `step`, or for a `monai` step, the name of its transform."""
    return str(step.get("name", step["operation"]))


def is_exportable_transform(classpath: str) -> bool:
    """Return whether an export can have the transform `classpath`, without importing it."""
    return _is_builtin_transform(classpath) or find_monai_name(classpath) is not None


def _is_builtin_transform(classpath: str) -> bool:
    """Return whether `classpath` names a transform of this package, without importing any other."""
    module_name, _, name = classpath.replace(":", ".").rpartition(".")
    is_builtin_module = f"{module_name or 'pipeline.transforms'}.".startswith(
        "pipeline.transforms."
    )
    return is_builtin_module and name in transforms.__all__


class ChainTranslator:
    """Translates the fitted chains of one member. It imports no code of the model.

    Attributes:
        input_names: The destination groups that the network reads, in order.
        problems: A description of each transform that cannot be translated.
    """

    def __init__(self, encoding: SourceGroupConfigs, dataset: DatasetSignature) -> None:
        self._dataset, self.problems = dataset, list[str]()
        groups = [(name, *item) for name in encoding for item in encoding[name].groups_dest.items()]
        self._source_names = {name: source_name for source_name, name, _ in groups}
        self._source_names |= {name: name for name in encoding}
        self._chains = {name: (source_name, config) for source_name, name, config in groups}
        self.input_names = [name for _, name, config in groups if config.is_input]

    def translate_inputs(self) -> list[Record]:
        """Return the chain of each input of the network, after the chains that it depends on."""
        chains: dict[str, Record] = {}

        def add_chain(name: str, dependents: Iterable[str] = ()) -> None:
            if name not in (*chains, *dependents):
                steps = self._translate_chain(name)
                for step in filter(lambda step: "volume" in step, steps):
                    add_chain(step["volume"], [*dependents, name])
                chains[name] = {"name": name, "input": self._chains[name][0], "steps": steps}

        for name in self.input_names:
            add_chain(name)
        return list(chains.values())

    def compute_output_scaling(self) -> Record:
        """Return the linear map from the network's output to the units of an image target."""
        target = self._dataset.target
        if target.output_labels:
            return {"output_scale": [1], "output_offset": [0]}
        source_name, config = self._chains[target.group]
        configs = (*config.transforms, *config.patch_transforms)
        entries = filter(None, (self._build_transform(target.group, entry) for entry in configs))
        chain = TransformChain(target.group, source_name, False, tuple(entries), ())
        voxels = np.tile(np.array([0, _PROBE_VALUE], np.float32), (target.channels, 1, 1, 1))
        probe = ArrayVolume(voxels, Grid((1, 1, 2), np.eye(4)), "image")
        offset, value = chain.invert_prediction(probe).load_voxels().reshape(-1, 2).T.astype(float)
        scale = (value - offset) / _PROBE_VALUE
        return {"output_scale": scale.tolist(), "output_offset": offset.tolist()}

    def _build_transform(self, group: str, config: ComponentConfig) -> ConfiguredTransform | None:
        key = f"{group}: {config.name}"
        if not is_exportable_transform(config.name):
            self.problems.append(f"{key} is neither built in nor an exportable MONAI transform")
            return None
        groups = group, self._chains[group][0]
        return ConfiguredTransform.from_config(key, config, groups, _RESOLVER)

    def _translate_chain(self, group: str) -> list[Record]:
        config, steps = self._chains[group][1], list[Record]()
        for transform_config in config.patch_transforms:
            self.problems.append(f"{group}: {transform_config.name} is a patch transform")
        for entry in filter(None, map(partial(self._build_transform, group), config.transforms)):
            try:
                if step := self._translate_entry(entry, group):
                    operations = list(map(get_operation, steps))
                    _check_order(operations, get_operation(step), group == self.input_names[0])
                    _check_zero_comparison(steps, step)
                    steps.append(step)
            except PipelineError as error:
                self.problems.append(f"{entry.config_key} {error}")
        return steps

    def _translate_entry(self, entry: ConfiguredTransform, group: str) -> Record | None:
        if _is_builtin_transform(entry.config.name):
            return self._translate_transform(entry.transform, group)
        source_name = self._chains[group][0]
        role = self._dataset.sources[source_name].role
        return translate_monai_transform(entry.config, (group, source_name), role, _RESOLVER)

    def _translate_transform(self, transform: Any, group: str) -> Record | None:
        """Return the step for `transform`, or None if it changes no float32 value."""
        if (arguments := _TRANSLATED_ARGUMENTS.get(type(transform).__name__)) is None:
            raise PipelineError("has no counterpart in an export")
        for field in dataclasses.fields(transform):
            value = getattr(transform, field.name)
            if field.name not in arguments.split() and value != field.default:
                raise PipelineError(f"has the unsupported argument {field.name}={value}")
        match transform:
            case StatisticsTransform():
                return _translate_intensities(transform) | {"mask": self._translate_mask(transform)}
            case transforms.Resample(like=str(name)):
                key = "volume" if name in self._chains and name != group else "input"
                name = name if key == "volume" else self._source_names[name]
                return {"operation": "resample_like", key: name}
            case transforms.Resample():
                return _translate_resampling(transform)
            case transforms.Canonical():
                return {"operation": "reorient", "orientation": transform.orientation}
            case transforms.Flip():
                return {"operation": "reorder", "axes": [0, 1, 2], "flipped_axes": transform.axes}
            case transforms.Permute():
                return {"operation": "reorder", "axes": transform.axes, "flipped_axes": []}
            case transforms.Crop():
                return {
                    "operation": "crop",
                    "inputs": self._list_sources(
                        transform.mask or next(iter(self._dataset.sources))
                    ),
                    "is_nonzero": transform.nonzero,
                    "threshold": transform.threshold,
                    "margin": expand_per_axis("margin", transform.margin),
                }
            case transforms.Padding():
                return _translate_padding(transform)
            case transforms.Mask():
                mask = self._translate_mask(transform)
                return {"operation": "mask", "mask": mask, "value": transform.value_outside}
            case transforms.OneHot():
                return {"operation": "one_hot", "class_count": transform.num_classes}
            case transforms.RemapLabel():
                pairs = list(map(list, transform.mapping.items()))
                return {"operation": "map_labels", "pairs": pairs, "retains_others": True}
            case transforms.SelectLabel():
                pairs = [[label, label] for label in transform.labels]
                return {"operation": "map_labels", "pairs": pairs, "retains_others": False}
        source = self._dataset.sources[self._chains[group][0]]
        if source.role == "image" and transform.dtype not in ("float32", "float64"):
            raise PipelineError(f"rounds an image to {transform.dtype}")
        return None

    def _translate_mask(self, transform: Any) -> Record | None:
        if not transform.mask:
            return None
        return {
            "inputs": self._list_sources(transform.mask),
            "outside_values": sorted({0, getattr(transform, "ignore_label", None) or 0}),
            "fills_holes": transform.fill_holes,
        }

    def _list_sources(self, groups: str | list[str]) -> list[str]:
        return [self._source_names.get(group, group) for group in to_list(groups)]


def _check_order(previous: list[str], operation: str, is_first_input: bool) -> None:
    """Reject an operation that `predict` does not compute independently of the `previous` ones."""
    adjacent = takewhile(_GRID_OPERATIONS.__contains__, reversed(previous))
    if operation in _WARP_OPERATIONS - {"Spacing"} and _WARP_OPERATIONS.intersection(adjacent):
        raise PipelineError("is merged with the previous resampling")
    if not is_first_input:  # Only the zoom or the Spacing of the first input is inverted.
        return
    interpolations = [name for name in (*previous, operation) if name in _INTERPOLATING_OPERATIONS]
    if "Spacing" in interpolations and len(interpolations) > 1:
        raise PipelineError("interpolates the first input a second time, in a chain with Spacing")
    if "zoom" in previous and operation in _GRID_OPERATIONS:
        raise PipelineError("changes the grid after a Resample with `align: edges`")
    if operation == "zoom" and _WARP_OPERATIONS.intersection(previous):
        raise PipelineError("has `align: edges`, and follows another Resample")


def _check_zero_comparison(previous: list[Record], step: Record) -> None:
    """Reject a `step` that compares interpolated voxels with 0, as 0 and 1e-14 would differ."""
    if get_operation(step) == "CropForeground" or step.get("arguments", {}).get("nonzero"):
        for previous_step in reversed(previous):
            if previous_step.get("arguments", {}).get("a_min"):  # This offset absorbs the error.
                return
            if get_operation(previous_step) in _INTERPOLATING_OPERATIONS:
                raise PipelineError(
                    "compares interpolated voxels with 0, so rounding errors affect its result"
                )


def _translate_intensities(transform: Any) -> Record:
    if isinstance(transform, transforms.Standardize):
        return {"operation": "standardize", "mean": transform.mean, "std": transform.std}
    lower, upper = (
        {"percentile": parse_percentile(bound)} if isinstance(bound, str) else bound
        for bound in (transform.min_value, transform.max_value)
    )
    if isinstance(transform, transforms.Clip):
        return {"operation": "clip", "min": lower, "max": upper, "margin": transform.margin}
    source_range = {"source_min": transform.source_min, "source_max": transform.source_max}
    return {"operation": "normalize", **source_range, "min": lower, "max": upper}


def _translate_resampling(transform: transforms.Resample) -> Record:
    spacing = np.multiply(transform.compute_spacing([Grid((1, 1, 1), np.eye(4))]), transform.factor)
    options = {
        name: getattr(transform, name)
        for name in ("interpolation", "anisotropy_threshold", "thick_axis_interpolation")
    }
    if transform.align == "edges" and not transform.shape:
        return {"operation": "zoom", "spacing": spacing[::-1].tolist(), **options}
    if (transform.interpolation, transform.anisotropy_threshold) != ("linear", None):
        raise PipelineError(
            "sets interpolation or anisotropy_threshold without `align: edges` and a spacing"
        )
    if transform.shape:
        return {"operation": "resize", "shape": transform.shape}
    return {"operation": "resample", "spacing": spacing[::-1].tolist()}


def _translate_padding(transform: transforms.Padding) -> Record:
    before = after = transform.padding
    if isinstance(transform.padding, list):
        before, after = np.reshape([*transform.padding, 0, 0, 0, 0][:6], (3, 2))[::-1].T.tolist()
    sizes = {"min_shape": transform.min_shape, "multiple_of": transform.multiple_of}
    return {"operation": "pad", "before": before, "after": after, **sizes, "value": transform.value}
