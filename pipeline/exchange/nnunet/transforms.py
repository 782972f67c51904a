"""The translation of nnU-Net's preprocessing, as its plans describe it, to transform chains."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core.errors import PipelineError, format_names

Entries = list[dict[str, dict[str, Any]]]
"""The entries of a chain's `transforms`, each a transform's name with its arguments."""

_MIN_STD = 1e-8
_INTERPOLATIONS_BY_ORDER = {0: "nearest", 1: "linear", 3: "cubic"}
_SCIPY_FUNCTION, _TORCH_FUNCTION = "resample_data_or_seg_to_shape", "resample_torch_fornnunet"
_COMMON_DEFAULTS = {"is_seg": False, "separate_z_anisotropy_threshold": 3}
# The arguments of each resampling function that affect its result, with their defaults.
_DEFAULTS_BY_FUNCTION: dict[str, dict[str, Any]] = {
    _SCIPY_FUNCTION: {"force_separate_z": False, "order": 3, "order_z": 0},
    _TORCH_FUNCTION: {
        "force_separate_z": None,
        "mode": "linear",
        "aniso_axis_mode": "nearest-exact",
    },
}
_PERFORMANCE_ARGUMENTS = ("num_threads", "device", "memefficient_seg_resampling")


def create_transforms(
    plans: Mapping[str, Any],
    configuration: Mapping[str, Any],
    channels_by_group: Mapping[str, Sequence[int]],
    target_group: str,
) -> dict[str, Entries]:
    """Return the transforms that compute nnU-Net's input, and a target on the same grid.

    Args:
        plans: The content of plans.json.
        configuration: One of its configurations, including the keys that it inherits.
        channels_by_group: The indices of nnU-Net's channels in each input group.
        target_group: The group of the label map.

    Raises:
        PipelineError: If a preprocessor, normalization scheme or resampling has no equivalent.
    """
    preprocessor_name = configuration.get("preprocessor_name", "DefaultPreprocessor")
    if preprocessor_name != "DefaultPreprocessor":
        raise PipelineError(
            f"preprocessor_name '{preprocessor_name}' is not supported, only DefaultPreprocessor"
        )
    groups, axes = list(channels_by_group), list(plans["transpose_forward"])
    cropping: Entries = [{"Permute": {"axes": axes}}] if axes != [0, 1, 2] else []
    cropping.append({"Crop": {"mask": groups, "nonzero": True}})
    resampling: Entries = [{"Resample": _translate_resampling(configuration)}]
    transforms = {
        group: cropping
        + _translate_normalization(plans, configuration, channels, groups)
        + resampling
        for group, channels in channels_by_group.items()
    }
    # The last entry has an effect only on a label map that is not on the grid of the inputs.
    return transforms | {target_group: [*cropping, *resampling, {"Resample": {"like": groups[0]}}]}


def _translate_normalization(
    plans: Mapping[str, Any],
    configuration: Mapping[str, Any],
    channels: Sequence[int],
    groups: list[str],
) -> Entries:
    """Return the normalization of the group that has `channels`, among the input `groups`."""
    schemes = {configuration["normalization_schemes"][channel] for channel in channels}
    mask_flags = {bool(configuration["use_mask_for_norm"][channel]) for channel in channels}
    if len(schemes) > 1 or (len(mask_flags) > 1 and "ZScoreNormalization" in schemes):
        raise PipelineError(
            f"the channels {list(channels)} are in one file, but differ in normalization_schemes "
            "or use_mask_for_norm"
        )
    unit_range = {"min_value": 0, "max_value": 1}
    match scheme := schemes.pop():
        case "CTNormalization":
            return _translate_ct_normalization(plans, channels)
        case "ZScoreNormalization" if mask_flags.pop():
            mask = {"mask": groups, "fill_holes": True}
            return [{"Standardize": mask}, {"Mask": mask}]
        case "ZScoreNormalization":
            return [{"Standardize": {}}]
        case "RescaleTo01Normalization":
            return [{"Normalize": unit_range}]
        case "RGBTo01Normalization":
            return [{"Normalize": unit_range | {"source_min": 0, "source_max": 255}}]
        case "NoNormalization":
            return [{"TensorCast": {"dtype": "float32"}}]
    raise PipelineError(f"the normalization scheme '{scheme}' is not one of nnU-Net's own")


def _translate_ct_normalization(plans: Mapping[str, Any], channels: Sequence[int]) -> Entries:
    properties = plans.get("foreground_intensity_properties_by_modality")  # In older plans.
    properties = properties or plans["foreground_intensity_properties_per_channel"]
    lower, upper, mean, std = (
        [properties[str(channel)][key] for channel in channels]
        for key in ("percentile_00_5", "percentile_99_5", "mean", "std")
    )
    return [
        {"Clip": {"min_value": lower, "max_value": upper}},
        {"Standardize": {"mean": mean, "std": [max(value, _MIN_STD) for value in std]}},
    ]


def _translate_resampling(configuration: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Resample`, which also determine how a prediction is resampled."""
    arguments = _translate_function(configuration, "resampling_fn_data")
    inverse_arguments = _translate_function(configuration, "resampling_fn_probabilities")
    if inverse_arguments != arguments | {"interpolation": "linear"}:
        raise PipelineError(
            "resampling_fn_probabilities must be linear, and treat the separate axis as "
            f"resampling_fn_data does. Got {inverse_arguments} and {arguments}"
        )
    spacing = [*configuration["spacing"][::-1], 0][:3]  # A 2D configuration leaves z unchanged.
    return {"spacing": spacing, "align": "edges"} | arguments


def _translate_function(configuration: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the interpolation arguments of `Resample` for the resampling function at `key`."""
    if (name := configuration[key]) not in _DEFAULTS_BY_FUNCTION:
        supported_names = format_names(_DEFAULTS_BY_FUNCTION)
        raise PipelineError(f"{key} '{name}' is not supported, only {supported_names}")
    defaults = _COMMON_DEFAULTS | _DEFAULTS_BY_FUNCTION[name]
    options = defaults | configuration[f"{key}_kwargs"]
    supported_values: dict[str, list[Any]] = {
        "is_seg": [False],
        "order": [0, 1, 3],
        "order_z": [0, 1],
        "mode": ["linear"],
        "aniso_axis_mode": ["nearest-exact", "linear"],
    }
    for option, value in options.items():
        is_known = option in defaults or option in _PERFORMANCE_ARGUMENTS
        if not is_known or value not in supported_values.get(option, [value]):
            raise PipelineError(f"{key}_kwargs: {option}={value!r} is not supported for {name}")
    arguments: dict[str, Any] = {"interpolation": _INTERPOLATIONS_BY_ORDER[options.get("order", 1)]}
    is_forced = options["force_separate_z"]
    if is_forced or is_forced is None:
        threshold = 0 if is_forced else options["separate_z_anisotropy_threshold"]
        mode = options.get("aniso_axis_mode") or _INTERPOLATIONS_BY_ORDER[options["order_z"]]
        arguments |= {"anisotropy_threshold": threshold, "thick_axis_interpolation": mode}
    return arguments
