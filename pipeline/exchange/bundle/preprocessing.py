"""The translation of a bundle's preprocessing to the transform chains of a model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt

from pipeline.config.fields import ComponentConfig, to_list, validate_section
from pipeline.config.instantiation import ClassResolver
from pipeline.data.chains import ConfiguredTransform
from pipeline.exchange.bundle.config import Component
from pipeline.exchange.bundle.translation import Arguments, Translation, is_irrelevant, select_key
from pipeline.models.model_file import UNKNOWN_SPACINGS

INPUT_KEY = "image"
"""The entry that MONAI's evaluator passes to the network."""
TARGET_GROUP = "label"
_MODULE_PREFIX = "monai.transforms:"
# The adapters stream these transforms. Those of the first set treat each channel separately.
_CHANNEL_WISE_TRANSFORMS = {"ScaleIntensityRange", "ThresholdIntensity", "GaussianSmooth", "Flip"}
_STATISTICS_TRANSFORMS = {
    *("NormalizeIntensity", "ScaleIntensity"),
    *("ScaleIntensityRangePercentiles", "ClipIntensityPercentiles"),
}
_CONVERSION_TRANSFORMS = ("EnsureType", "ToTensor", "ToDevice", "CastToType", "ToMetaTensor")
_CHANNEL_AXIS_TRANSFORMS = ("EnsureChannelFirst", "AddChannel")
_Float32 = Literal["float32", "float"] | None


class _LoadArguments(Arguments):
    ignored_names = (
        *("image_only", "meta_keys", "meta_key_postfix", "overwriting", "simple_keys"),
        *("prune_meta_pattern", "prune_meta_sep", "expanduser"),
    )
    reader: (
        Literal["NibabelReader", "ITKReader", "NrrdReader", "PydicomReader", "PILReader"] | None
    ) = None
    dtype: _Float32 = None
    ensure_channel_first: bool = False


class _ConversionArguments(Arguments):
    ignored_names = ("device", "data_type", "wrap_sequence", "strict_check", "non_blocking")
    dtype: _Float32 = None
    track_meta: Literal[True] | None = None
    channel_dim: Literal["no_channel", -1] | None = None


class _ConcatenationArguments(Arguments):
    ignored_names = ("keys", "allow_missing_keys")
    name: str
    dim: Literal[0] = 0


class _OrientationArguments(Arguments):
    labels: None = None
    axcodes: str
    lazy: Literal[False] = False


class _SpacingArguments(Arguments):
    ignored_names = ("dtype", "ensure_same_shape")
    pixdim: float | Annotated[list[float], Field(min_length=1)]
    mode: Literal["bilinear", "trilinear", "nearest"] = "bilinear"
    min_pixdim: float | list[float] | None = None
    max_pixdim: float | list[float] | None = None
    padding_mode: Literal["border"] = "border"
    align_corners: bool = False
    diagonal: Literal[False] = False
    scale_extent: Literal[False] = False
    recompute_affine: Literal[False] = False
    lazy: Literal[False] = False


class _CropArguments(Arguments):
    ignored_names = ("start_coord_key", "end_coord_key")
    source_key: str
    margin: NonNegativeInt | list[NonNegativeInt] = 0
    allow_smaller: bool = False
    k_divisible: int | list[int] = 1
    mode: str = "constant"
    lazy: Literal[False] = False


class _PaddingArguments(Arguments):
    spatial_size: int | list[int] = 1
    k: int | list[int] = 1
    method: Literal["symmetric"] = "symmetric"
    mode: Literal["constant"] = "constant"
    value: float = 0
    lazy: Literal[False] = False


class Entry(NamedTuple):
    """One transform of a chain."""

    name: str
    arguments: dict[str, Any]
    is_channel_wise: bool = True
    """Whether the result is the same if each channel is transformed as a separate volume."""


@dataclass
class Preprocessing:
    """The translated preprocessing.

    Attributes:
        chains: The transforms of each scan that is loaded, in the order of the network's channels.
        has_channel_axis: Whether a transform adds the channel axis. Otherwise the bundle expects a
            list of files, which MONAI stacks as channels.
    """

    chains: dict[str, list[Entry]] = field(default_factory=dict)
    has_channel_axis: bool = False

    def find_arguments(self, name: str) -> dict[str, Any] | None:
        """Return the arguments of the first input's MONAI transform `name`, if it has one."""
        chain = next(iter(self.chains.values()), [])
        return next(
            (entry.arguments for entry in chain if entry.name == _MODULE_PREFIX + name), None
        )

    def find_orientation(self) -> str | None:
        """Return the orientation that a scan is given before any other spatial transform."""
        names = self._list_spatial_names()
        arguments = self.find_arguments("Orientation") if names[:1] == ["Orientation"] else None
        return arguments["axcodes"] if arguments and len(arguments["axcodes"]) == 3 else None

    def compute_spacings(self) -> list[list[float]]:
        """Return the minimum and the maximum spacing, in the order of the network's axes."""
        arguments, names = self.find_arguments("Spacing"), self._list_spatial_names()
        if not arguments or arguments.keys() & {"min_pixdim", "max_pixdim"}:
            return UNKNOWN_SPACINGS
        pixdim = [*to_list(arguments["pixdim"]), *to_list(arguments["pixdim"])[-1:] * 2][:3]
        if "Orientation" in names[names.index("Spacing") :] and len(set(pixdim)) > 1:
            return UNKNOWN_SPACINGS
        return [
            np.where(np.greater(pixdim, 0), pixdim, bound).tolist() for bound in UNKNOWN_SPACINGS
        ]

    def _list_spatial_names(self) -> list[str]:
        chain = next(iter(self.chains.values()), [])
        names = (entry.name.removeprefix(_MODULE_PREFIX) for entry in chain)
        non_spatial_names = {"ScaleIntensityRange", "ThresholdIntensity", *_STATISTICS_TRANSFORMS}
        return [name for name in names if name not in non_spatial_names]


def translate_preprocessing(
    translation: Translation, transforms: Sequence[Component]
) -> Preprocessing:
    """Translate the `transforms` from which the bundle computes the network's input."""
    result, groups_by_key = Preprocessing(), dict[str, list[str]]()
    relevant_keys = {INPUT_KEY}
    for transform in transforms:
        if transform.class_name == "ConcatItemsd" and transform.arguments.get("name") == INPUT_KEY:
            relevant_keys.update(translation.list_keys(transform))
    problem_count = len(translation.problems)
    for transform in transforms:
        if is_irrelevant(transform, relevant_keys) or transform.class_name == "DeleteItemsd":
            continue
        name, keys = transform.class_name.removesuffix("d"), translation.list_keys(transform)
        if "." in name or "keys" not in transform.arguments:
            translation.reject_transform(transform)
        elif name == "ConcatItems":
            concatenation = translation.parse_arguments(transform, _ConcatenationArguments)
            if concatenation and concatenation.name == INPUT_KEY:
                # A later transform of one of `keys` no longer changes the network's input.
                groups = [group for key in keys for group in groups_by_key.pop(key, [])]
                groups_by_key[INPUT_KEY] = groups
        else:
            for key in filter(relevant_keys.__contains__, keys):
                component = select_key(transform, key)
                if name == "LoadImage":
                    groups_by_key[key], result.chains[key] = [key], []
                    if loading := translation.parse_arguments(component, _LoadArguments):
                        result.has_channel_axis |= loading.ensure_channel_first
                elif name in (*_CONVERSION_TRANSFORMS, *_CHANNEL_AXIS_TRANSFORMS):
                    translation.parse_arguments(component, _ConversionArguments)
                    result.has_channel_axis |= name in _CHANNEL_AXIS_TRANSFORMS
                elif entry := _translate_transform(translation, component, key, groups_by_key):
                    _append_entry(translation, component, entry, groups_by_key.get(key, []), result)
    input_groups = groups_by_key.get(INPUT_KEY, [])
    if not input_groups and len(translation.problems) == problem_count:
        translation.add_problem("preprocessing", f"expected a LoadImaged of the key '{INPUT_KEY}'")
    if TARGET_GROUP in input_groups:
        translation.add_problem("preprocessing", f"the key '{TARGET_GROUP}' cannot be an input")
    result.chains = {group: result.chains[group] for group in input_groups}
    return result


def _append_entry(
    translation: Translation,
    transform: Component,
    entry: Entry,
    groups: Sequence[str],
    result: Preprocessing,
) -> None:
    """Validate `entry` by instantiating it, and append it to the chain of each of `groups`."""
    if len(groups) > 1 and not entry.is_channel_wise:
        message = f"after ConcatItemsd, {transform.class_name} must treat each channel separately"
        return translation.add_problem(transform.key, message)
    for group in groups:
        chain = result.chains[group]
        if entry.name == f"{_MODULE_PREFIX}Spacing" and any(e.name == entry.name for e in chain):
            return translation.add_problem(transform.key, "only one Spacingd is supported")
        with translation.collect_errors(transform.key):
            config = validate_section(ComponentConfig, {entry.name: entry.arguments})
            resolver = ClassResolver(Path(), is_trusted=False)
            ConfiguredTransform.from_config(transform.class_name, config, [group], resolver)
        chain.append(entry)


def _translate_transform(
    translation: Translation, transform: Component, key: str, groups_by_key: dict[str, list[str]]
) -> Entry | None:
    """Return the entry that equals `transform` for `key`, or None if there is a problem."""
    name = transform.class_name.removesuffix("d")
    if name in _CHANNEL_WISE_TRANSFORMS | _STATISTICS_TRANSFORMS:
        if (arguments := translation.select_arguments(transform, ["lazy"])) is None:
            return None
        if arguments.pop("dtype", None) not in ("float32", "float", None):
            translation.add_problem(f"{transform.key}#dtype", "only float32 is supported")
        has_channel_values = any(arguments.get(n) is not None for n in ("subtrahend", "divisor"))
        is_channel_wise = bool(arguments.get("channel_wise")) and not has_channel_values
        is_channel_wise |= name in _CHANNEL_WISE_TRANSFORMS
        return Entry(_MODULE_PREFIX + name, arguments, is_channel_wise)
    if name == "Orientation":
        if not (orientation := translation.parse_arguments(transform, _OrientationArguments)):
            return None
        return Entry(_MODULE_PREFIX + name, {"axcodes": orientation.axcodes})
    if name == "Spacing":
        if not (spacing := translation.parse_arguments(transform, _SpacingArguments)):
            return None
        arguments = spacing.model_dump(exclude_defaults=True, exclude={"mode"})
        mode = "nearest" if spacing.mode == "nearest" else "bilinear"
        return Entry(_MODULE_PREFIX + name, {**arguments, "mode": mode})
    if name == "CropForeground":
        return _translate_crop(translation, transform, key, groups_by_key)
    if name in ("SpatialPad", "DivisiblePad"):
        if not (padding := translation.parse_arguments(transform, _PaddingArguments)):
            return None
        min_shape, multiple = _reverse_axes(padding.spatial_size), _reverse_axes(padding.k)
        arguments = {"min_shape": min_shape, "multiple_of": multiple, "value": padding.value}
        return Entry("Padding", arguments)
    translation.reject_transform(transform)
    return None


def _translate_crop(
    translation: Translation, transform: Component, key: str, groups_by_key: dict[str, list[str]]
) -> Entry | None:
    if not (crop := translation.parse_arguments(transform, _CropArguments)):
        return None
    arguments = crop.model_dump(include={"margin", "allow_smaller", "k_divisible"})
    exceeds_volume = np.any(crop.margin) and not crop.allow_smaller
    if crop.mode != "constant" and (exceeds_volume or np.max(crop.k_divisible) > 1):
        translation.add_problem(f"{transform.key}#mode", "only constant padding is supported")
    if crop.source_key == key and (len(groups_by_key) == 1 or groups_by_key.get(key) != [key]):
        return Entry(f"{_MODULE_PREFIX}CropForeground", arguments, False)
    if groups_by_key.get(crop.source_key) != [crop.source_key]:
        message = f"'{crop.source_key}' must be one input scan of the network"
        translation.add_problem(f"{transform.key}#source_key", message)
    return Entry(f"{_MODULE_PREFIX}CropForegroundd", {**arguments, "source_key": crop.source_key})


def _reverse_axes(lengths: int | list[int]) -> int | list[int]:
    """Convert MONAI's x, y and optional z lengths to z, y, x. Below 1, a length has no effect."""
    if isinstance(lengths, int):
        return max(1, lengths)
    return [max(1, length) for length in reversed([*lengths, *[1] * (3 - len(lengths))])]
