"""The interpretation of names: the role of a group, the modality of a scan, and label names.

A group's role is `image` or `label`, and never depends on its dtype. A modality is a family,
followed for MR by the declared sequences of its channels: "CT", "MR", "MR T1" or "MR FLAIR T2".
"""

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from pipeline.core.errors import FatalError, PipelineError, suggest_name
from pipeline.core.statistics import encode_run_lengths
from pipeline.core.volume import Role, Volume

_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LABEL_WORD_PATTERN = re.compile(r"(a?seg|segm|segmentation|label|labelmap|lbl|mask|annotation)s?")
_IMAGE_WORD = r"(image|img|scan|s?ct|cbct|cta|mri?|mra|t[12][a-z]{0,2}|flair|dwi|adc|pet|suv|dose)"
# The pattern must match the full name, because CT_GTV and T1_lesion may be masks.
_IMAGE_NAME_PATTERN = re.compile(rf"{_IMAGE_WORD}([-_. ]({_IMAGE_WORD}|\d+))*")
_MAX_LABEL_VALUES = 256

_DICOM_FAMILIES = {"CT": "CT", "MR": "MR", "PT": "PET", "NM": "NM", "US": "US"}
_DICOM_FAMILIES |= dict.fromkeys(["CR", "DX", "MG", "XA", "RF"], "X-ray")
_FAMILY_PATTERNS = {"CT": "s?ct|cbct|cta|cect|ncct", "MR": "(cine)?mri?|mra", "PET": "pet|suv"}
_FAMILY_PATTERNS |= {"NM": "spect", "US": "ultrasound", "X-ray": "xray|cxr"}
_SEQUENCE_PATTERNS = {"T1": "t1[wn]?", "T1CE": "t1w?(ce?|gd)", "T2": "t2w?"}
_SEQUENCE_PATTERNS |= {"FLAIR": "(t2w?)?flair|t2f|tirm|fluid", "DWI": "dwi", "ADC": "adc"}
_CONTRAST_WORDS = {"post", "contrast", "gad", "gd", "ce", "c", "km"}
# These patterns match nnU-Net's "nonCT", and a separated sequence suffix ("T2_FLAIR").
NEGATED_CT_PATTERN = re.compile(r"non?[-_ ]?ct", re.IGNORECASE)
_SUFFIX_PATTERN = re.compile(r"(?<![a-z0-9])(t1w?|t2w?)[-_ ](?=(ce?|gd|flair)(?![a-z0-9]))")


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a name: left, kidney and gtv for "leftKidney_GTV2"."""
    return [word.lower() for word in _WORD_PATTERN.findall(name)]


def parse_role_options(
    groups: Collection[str], label_groups: Collection[str], image_groups: Collection[str]
) -> dict[str, Role]:
    """Return the roles that --label and --image assign to `groups`."""
    roles: dict[str, Role] = {}
    groups_by_role: dict[Role, Collection[str]] = {"label": label_groups, "image": image_groups}
    for role, role_groups in groups_by_role.items():
        for name in role_groups:
            if name not in groups:
                raise PipelineError(f"--{role} {name}: no such group. {suggest_name(name, groups)}")
            if roles.setdefault(name, role) != role:
                raise PipelineError(f"{name} is passed to both --label and --image")
    return roles


def infer_role(group: str, declared_roles: Mapping[str, Role]) -> Role | None:
    """Return the declared role of a group, or else the role that its name implies, or None.

    A group without a role is an image, provided that it passes `check_not_label_like`.
    """
    if group in declared_roles:
        return declared_roles[group]
    if any(map(_LABEL_WORD_PATTERN.fullmatch, split_words(group))):
        return "label"
    return "image" if _IMAGE_NAME_PATTERN.fullmatch(group.lower()) else None


def check_not_label_like(group: str, volume: Volume) -> None:
    """Reject a volume with 2 to 8 distinct integers, or with up to 256 that form regions."""
    distinct_values: set[float] = set()
    run_count = voxel_count = 0
    for box in volume.iter_blocks():
        _, run_lengths, run_values = encode_run_lengths(volume.read(box))
        block_values = np.unique(run_values)
        distinct_values.update(block_values[: _MAX_LABEL_VALUES + 1].tolist())
        if len(distinct_values) > _MAX_LABEL_VALUES or (block_values % 1).any():
            return
        run_count += int(np.count_nonzero(run_values))
        voxel_count += run_lengths[run_values != 0].sum()
    value_count = len(distinct_values)
    if value_count > 1 and (value_count <= 8 or voxel_count >= 3 * run_count):
        raise FatalError(
            f"group '{group}' has only {value_count} integer values, like a label map, but its "
            f"name implies no role. Pass --label {group} or --image {group} to `pipeline prepare`."
        )


def infer_modality(dicom_modality: str | None, texts: Iterable[str]) -> str | None:
    """Return the declared modality, or None if nothing declares one.

    Args:
        dicom_modality: The header's Modality attribute, which overrides `texts`.
        texts: Descriptions and names, the most reliable first.
    """
    family = _DICOM_FAMILIES.get(dicom_modality or "")
    for text in texts:
        text = _SUFFIX_PATTERN.sub(r"\1", NEGATED_CT_PATTERN.sub(" ", text.lower()))
        words = re.findall(r"[a-z0-9]+", text)
        families = set(_match_words(words, _FAMILY_PATTERNS))
        sequences = _match_words(words, _SEQUENCE_PATTERNS)
        has_contrast = _CONTRAST_WORDS & {*words} and not {"pre", "no", "non"} & {*words}
        if sequences == ["T1"] and has_contrast:
            sequences = ["T1CE"]
        if len(families) > 1:  # "PET_CT" names the examination, and not this scan.
            continue
        family = family or min(families, default="MR" if sequences else None)
        if family == "MR" and sequences:
            return " ".join([family, *sequences])
    return family


def are_modalities_compatible(modality: str, other_modality: str) -> bool:
    """Return whether two modalities can be the same: "MR" can be "MR T1", but "MR T2" cannot."""
    subset, superset = sorted((modality.split(), other_modality.split()), key=len)
    # A file name such as "FLAIR_registered_to_T1" can denote any one of its sequences.
    return subset == superset or (len(subset) <= 2 and set(subset) <= set(superset))


def match_label_values(
    source_names: Mapping[str, str], target_names: Mapping[str, str]
) -> dict[int, int]:
    """Return the value in `target_names` of each label whose value in `source_names` differs.

    Both arguments map label values to names. Labels are matched by name, ignoring letter case,
    spaces and punctuation. The value 0 is always the background.

    Raises:
        PipelineError: If a label is not in `target_names`, but its value is.
    """
    target_keys = {value: _normalize_name(name) for value, name in target_names.items()}
    target_values = {name: value for value, name in target_keys.items()}
    label_mapping = {}
    for value, name in source_names.items():
        if value == "0" or target_keys.get(value) == (normalized_name := _normalize_name(name)):
            continue
        if normalized_name in target_values:
            label_mapping[int(value)] = int(target_values[normalized_name])
        elif value in target_names:
            raise PipelineError(
                f"label {value} is named '{name}' in one and '{target_names[value]}' in the other "
                "dataset. If they denote one structure, use one name in both dataset.json files."
            )
    return label_mapping


def _match_words(words: list[str], patterns: dict[str, str]) -> list[str]:
    return [name for word in words for name in patterns if re.fullmatch(patterns[name], word)]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())
