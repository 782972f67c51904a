"""The intensity transforms that scale each group's values to a suitable range for a network."""

from typing import Any

import numpy as np

from pipeline.config.yaml_text import CommentedValue
from pipeline.core.errors import PipelineError
from pipeline.core.statistics import Statistics
from pipeline.io.discovery.naming import NEGATED_CT_PATTERN, split_words
from pipeline.planning.fingerprint import DatasetFingerprint, GroupFingerprint

type TransformConfigs = dict[str, CommentedValue]
"""The arguments of transforms, by class name."""

_CT_WORDS = {"ct", "cta", "cect", "ncct", "sct", "cbct"}
_QUANTITATIVE_WORDS = {"pet", "suv", "dose", "adc", "qsm"}  # Their units are equal in all cases.
_NON_CT_WORDS = {"mr", "mri", "mra", "t", "pd", "flair", "dwi", "swi", "phase", "us"}
_NON_CT_WORDS |= _QUANTITATIVE_WORDS
# In nnU-Net, these channel names select a normalization, regardless of their letter case.
_TRANSFORMS_BY_CHANNEL_NAME: dict[str, dict[str, dict[str, int]]] = {
    "nonorm": {},
    "zscore": {"Standardize": {}},
    "rescale_to_0_1": {"Normalize": {"min_value": 0}},
    "rgb_to_0_1": {"Normalize": {"min_value": 0, "source_min": 0, "source_max": 255}},
}
_PADDING_HU, _AIR_HU = -3100, -900
_MAX_DISCRETE_VALUES = 32
_SPARSE_FRACTION = 0.05
_MAX_STD_RATIO = 4


def plan_input_transforms(group: GroupFingerprint, dataset: DatasetFingerprint) -> TransformConfigs:
    """Return the intensity transforms of an input group."""
    if group.role == "label":
        mapping = {label: index for index, label in enumerate(group.labels, 1) if label != index}
        one_hot = CommentedValue({"num_classes": count_input_channels(group)}, "labels are nominal")
        remap_config = {"RemapLabel": CommentedValue({"mapping": mapping})} if mapping else {}
        return remap_config | {"OneHot": one_hot}
    if channel_name := _get_normalization_name(group):
        return _plan_declared_transforms(group, channel_name)
    if evidence := detect_ct(group):
        return _plan_ct_transforms(group, dataset, f"CT, by its {evidence}: one global scale")
    if not dataset.is_segmentation and _is_quantitative(group):
        return {"Standardize": CommentedValue({"scope": "dataset"}, "same units in all cases")}
    comment = "not CT, so the scale is fitted per case"
    if dataset.is_segmentation or _is_sparse(group):
        return {"Standardize": CommentedValue({}, comment)}
    return {
        "Clip": CommentedValue({"max_value": "percentile:99.5"}, comment),
        "Normalize": CommentedValue({}, "maps air to the same value in every case"),
    }


def plan_target_transforms(dataset: DatasetFingerprint) -> TransformConfigs:
    """Return the intensity transforms of the target group."""
    if dataset.is_segmentation:
        return {}
    if has_arbitrary_target_scale(dataset):
        return {"Standardize": CommentedValue({"inverse": False}, "the scale differs per case")}
    return {"Standardize": CommentedValue({"scope": "dataset"}, "inverted by `predict`")}


def has_arbitrary_target_scale(dataset: DatasetFingerprint) -> bool:
    """Return whether an image target's scale is unpredictable, as for MR from several scanners."""
    target = dataset.target
    if dataset.is_segmentation or detect_ct(target) or _is_quantitative(target):
        return False
    stds = [sum(volume.moments, Statistics()).std for volume in target.volumes]
    low_std, high_std = np.percentile(stds, [10, 90])
    return bool(high_std > _MAX_STD_RATIO * low_std)


def count_input_channels(group: GroupFingerprint) -> int:
    """Return the number of channels of an input group after its transforms."""
    return max(2, 1 + len(group.labels)) if group.role == "label" else group.channel_count


def _get_normalization_name(group: GroupFingerprint) -> str | None:
    """Return the channel name that selects the normalization of `group`, if it has one.

    Raises:
        PipelineError: If the channels of one file declare different normalizations.
    """
    modality = group.modality.casefold()
    names = set(modality.split()) if group.channel_count > 1 else {modality}
    if names.isdisjoint(_TRANSFORMS_BY_CHANNEL_NAME):
        return None
    if len(names) > 1:
        raise PipelineError(
            f"dataset.json names the channels of {group.name} '{group.modality}', but the channels "
            "of one file share their normalization. Use one name, or one file for each channel."
        )
    return names.pop()


def _plan_declared_transforms(group: GroupFingerprint, channel_name: str) -> TransformConfigs:
    comment = f"dataset.json names this channel {group.modality.split()[0]}"
    minimum, maximum = group.statistics.minimum, group.statistics.maximum
    if channel_name == "rgb_to_0_1" and (minimum < 0 or maximum > 255):
        raise PipelineError(
            f"{group.name} has values from {minimum:g} to {maximum:g}; expected 0 to 255, because "
            f"{comment}"
        )
    transforms = _TRANSFORMS_BY_CHANNEL_NAME[channel_name]
    configs = {name: CommentedValue(arguments, comment) for name, arguments in transforms.items()}
    return configs or {"Standardize": CommentedValue(..., f"No normalization: {comment}.")}


def detect_ct(group: GroupFingerprint) -> str | None:
    """Return the evidence that `group` is CT, or None. Precedence: modality, name, values."""
    for text, evidence in ((group.modality, "description"), (group.name, "name")):
        # The modality of a file with several channels has the name of each.
        if any(map(NEGATED_CT_PATTERN.fullmatch, (text, *text.split()))):
            return None
        words = set(split_words(text))
        if (is_ct := bool(words & _CT_WORDS)) != bool(words & _NON_CT_WORDS):
            return evidence if is_ct else None
    air_fraction = np.mean([all(map(_has_air_values, volume.moments)) for volume in group.volumes])
    return "values" if air_fraction >= 0.5 else None


def _plan_ct_transforms(
    group: GroupFingerprint, dataset: DatasetFingerprint, comment: str
) -> TransformConfigs:
    scope_options: dict[str, Any] = {"scope": "dataset"}
    clip_options: dict[str, Any] = {"min_value": "percentile:0.5", "max_value": "percentile:99.5"}
    # In an image with few distinct values, all labeled voxels may have the same value.
    histogram = group.statistics.histogram
    is_discrete = histogram and len(histogram.values) <= _MAX_DISCRETE_VALUES
    if dataset.is_segmentation and not is_discrete:
        scope_options["mask"] = dataset.target.name
        comment += ", fitted on the labeled voxels"
        scope_options |= {"ignore_label": dataset.ignore_label} if dataset.ignore_label else {}
        # Without a margin, lower intensities would be clipped to the minimum labeled intensity.
        clip_options["margin"] = 0.5
    elif _is_sparse(group):
        return {"Standardize": CommentedValue(scope_options, comment)}
    clip_config = CommentedValue(clip_options | scope_options, comment)
    return {"Clip": clip_config, "Standardize": CommentedValue(scope_options)}


def _has_air_values(moments: Statistics) -> bool:
    """Return whether the minimum is that of air, or the much lower padding of some scanners."""
    is_padded = moments.minimum < _PADDING_HU and moments.mean < _AIR_HU
    return moments.maximum > 0 and (is_padded or _PADDING_HU <= moments.minimum <= _AIR_HU)


def _is_quantitative(group: GroupFingerprint) -> bool:
    return not _QUANTITATIVE_WORDS.isdisjoint(split_words(f"{group.modality} {group.name}"))


def _is_sparse(group: GroupFingerprint) -> bool:
    """Return whether percentile clipping may remove every value above the minimum.

    By Cauchy-Schwarz, the fraction of such values is at least d² / (d² + variance), where
    d = mean - minimum.
    """
    return any(
        (1 - _SPARSE_FRACTION) * (moments.mean - moments.minimum) ** 2
        < _SPARSE_FRACTION * moments.variance
        for volume in group.volumes
        for moments in volume.moments
    )
