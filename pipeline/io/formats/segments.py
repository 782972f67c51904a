"""The names and colors with which viewers show the labels of a result."""

import colorsys
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core.statistics import Array

_HUE_STEP = 0.618034  # With the golden ratio, consecutive labels have distinct hues.
_MAX_NAME_BYTES = 64  # The limit of DICOM's value representation LO.


class Segment(NamedTuple):
    """A named union of labels. Two segments overlap if they have a label in common."""

    name: str
    labels: Sequence[int]
    color: Sequence[int]
    """The red, green and blue components in sRGB, from 0 to 255."""

    def compute_mask(self, label_map: Array) -> Array:
        return np.isin(label_map, self.labels, kind="sort")


def compute_label_color(label: int) -> list[int]:
    """Return the default sRGB color of a label."""
    return list(map(round, colorsys.hsv_to_rgb(label * _HUE_STEP % 1, 0.8, 255)))


def build_segments(
    named_labels: Sequence[tuple[str, Sequence[int]]], colors: Mapping[str, Sequence[int]]
) -> list[Segment]:
    """Return a segment for each name and its labels, with a unique name that DICOM allows.

    Args:
        named_labels: The name and the labels of each segment.
        colors: The color for each name that does not have the default color.
    """
    segments: dict[str, Segment] = {}
    is_disjoint = all(len(labels) == 1 for _, labels in named_labels)
    for number, (name, labels) in enumerate(named_labels, 1):
        color = colors.get(name) or compute_label_color(labels[0] if is_disjoint else number)
        valid_name = _format_name(name, number, segments)
        segments[valid_name] = Segment(valid_name, labels, color)
    return list(segments.values())


def _format_name(name: str, number: int, used_names: Collection[str]) -> str:
    """Replace the characters that delimit values in DICOM and NRRD, and limit the length."""
    name = "".join(character if character.isprintable() else " " for character in name)
    encoded_name, suffix = name.replace("\\", "/").encode(), ""
    while True:
        prefix = encoded_name[: _MAX_NAME_BYTES - len(suffix)].decode(errors="ignore")
        if (candidate := (prefix + suffix).strip()) and candidate not in used_names:
            return candidate
        suffix += f" {number}"
