"""The matching of a model's input groups with groups that have other names."""

import re
import shlex
from collections.abc import Collection, Mapping

from pipeline.core.errors import format_names
from pipeline.io.discovery.naming import infer_modality, infer_role
from pipeline.models.model_file import SourceSignature

# These words, such as nnU-Net's image_0000, do not identify the content of a scan.
_GENERIC_WORD_PATTERN = re.compile(r"(?<![a-z0-9])(image_\d{4}|images?|img|scan)(?![a-z0-9])")


def get_training_modalities(group: str, source: SourceSignature) -> list[str]:
    """Return the modalities of an image input. In model format 1, only its name declares one."""
    if source.role == "label":
        return []
    return source.modalities or [*filter(None, [infer_modality(None, [group])])]


def infer_input_names(
    sources: Mapping[str, SourceSignature], names: Collection[str], descriptions: Mapping[str, str]
) -> dict[str, str]:
    """Return the entry of `names` for each group of `sources` that has a one-to-one match.

    Args:
        sources: The input groups of one model that are not assigned yet.
        names: The available groups that are not assigned yet.
        descriptions: The modality that dataset.json declares, by entry of `names`.
    """
    titles = {name: name if _get_keywords(name) else descriptions.get(name, "") for name in names}
    candidates = {group: _find_candidates(group, sources[group], titles) for group in sources}
    matched_names = [name for group_names in candidates.values() for name in group_names]
    return {
        group: group_names[0]
        for group, group_names in candidates.items()
        if len(group_names) == 1 == matched_names.count(group_names[0])
    }


def describe_missing_inputs(
    sources: Mapping[str, SourceSignature], input_names: Mapping[str, str], names: Collection[str]
) -> str:
    """Return the error for the values of `input_names` that are not in `names`."""
    missing_groups = [group for group in sources if input_names[group] not in names]
    unused_names = sorted(set(names) - {input_names[group] for group in sources})
    descriptions, options = [], []
    for group in missing_groups:
        modalities = get_training_modalities(group, source := sources[group])
        modality_text = f" ({format_names(modalities)})" if modalities else ""
        descriptions.append(f"'{input_names[group]}'{modality_text}")
        candidates = [name for name in unused_names if infer_role(name, {}) in (source.role, None)]
        if len(missing_groups) > 1 and len(candidates) > 1:
            candidates = ["GROUP"]
        values = (shlex.quote(f"{group}={name}") for name in candidates[:4] or ["GROUP"])
        options.append(" or ".join(f"--input {value}" for value in values))
    return (
        f"no scan for group {' and '.join(descriptions)}; the input has "
        f"{format_names(sorted(names))}. To read a group of another name, pass {' '.join(options)}."
    )


def _find_candidates(group: str, source: SourceSignature, titles: Mapping[str, str]) -> list[str]:
    """Return the names whose title has the keywords of `group`, or else states its modality."""
    if keywords := _get_keywords(group):
        # CT_image is not a label map, even if the model has a label map named CT.
        names = [name for name in titles if infer_role(name, {}) in (source.role, None)]
        return [name for name in names if _get_keywords(titles[name]) == keywords]
    if len(modalities := get_training_modalities(group, source)) != 1:
        return []
    modality = modalities[0]
    names = [name for name in titles if infer_modality(None, [titles[name]]) == modality]
    names = [name for name in names if infer_role(name, {}) != "label"]
    if len(names) == 1:
        # T1_lesion may be a mask, and CBCT has the modality CT without being equivalent to it.
        keywords, has_sequence = _get_keywords(titles[names[0]]), " " in modality
        is_exact = len(keywords) == 1 if has_sequence else keywords == [modality.lower()]
        return names if is_exact else []
    return names


def _get_keywords(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _GENERIC_WORD_PATTERN.sub(" ", name.casefold()))
