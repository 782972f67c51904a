"""The scoring rules that a model file and a prediction manifest store for `evaluate`."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from pipeline.config.fields import ConfigSection


class ScoringRules(ConfigSection):
    """Defines how a stored reference is compared with a prediction. Aliases are the stored keys."""

    label_mapping: Annotated[dict[int, int], Field(alias="relabelled")] = {}
    """The predicted label for each reference label that the model merges or drops."""
    ignored_labels: Annotated[list[int], Field(alias="ignored")] = []
    """The reference labels whose voxels are excluded from every metric."""
    regions: dict[str, list[int]] = {}
    """The named unions of predicted labels that are also scored."""
    has_different_grid: Annotated[bool, Field(alias="other_grid")] = False
    """Whether the grid of a training target differed from the grid of its first input."""
    is_standardized: bool = False
    """Whether predictions are z-scores, in which case each reference is standardized too."""


def map_undrawn_labels(
    undrawn_labels: Mapping[int, int], mapping: Mapping[int, int]
) -> dict[int, int]:
    """Return `Volume.undrawn_labels` after `mapping`, omitting the labels that are not its keys.

    If `mapping` merges a drawn label with one that is not drawn, the result is not drawn either.
    """
    members_by_replacement: dict[int, set[int]] = {}
    for label, replacement in undrawn_labels.items():
        members = members_by_replacement.setdefault(replacement, set())
        members.update(mapping[value] for value in (label, replacement) if value in mapping)
    equivalence_classes: list[set[int]] = []
    for members in members_by_replacement.values():
        members = members.union(*(other for other in equivalence_classes if other & members))
        equivalence_classes = [other for other in equivalence_classes if not other & members]
        equivalence_classes.append(members)
    drawn_labels = {0} | {
        mapping[label]
        for label in set(undrawn_labels.values()) - {*undrawn_labels}
        if label in mapping
    }
    replacements: dict[int, int] = {}
    for members in filter(None, equivalence_classes):
        replacement = min(members & drawn_labels or members)
        replacements |= dict.fromkeys(members - (drawn_labels & {replacement}), replacement)
    return replacements
