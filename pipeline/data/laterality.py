"""The detection of labels that distinguish left from right. No voxels are read."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pipeline.core.geometry import apply_affine
from pipeline.core.volume import compute_label_values
from pipeline.io.discovery.naming import split_words
from pipeline.io.store.volume import StoredVolume

_LATERALITY_KEYWORDS = frozenset(split_words("left right l r lt rt lh rh links rechts sin dex"))
# A symmetric label has at least this fraction of its voxels on each side. Two symmetric labels have
# at most this mean normalized offset.
_SYMMETRY_THRESHOLD = 0.3
_MAX_SYMMETRIC_LABELS = 64


def detect_laterality(
    label_maps: Mapping[str, Sequence[StoredVolume]], label_names: Iterable[str]
) -> str | None:
    """Return why flipping could swap left and right labels, or None if all are symmetric.

    Args:
        label_maps: The volumes of each group that has the role "label", by group name.
        label_names: The names of the target's labels.
    """
    for name in (*label_maps, *label_names):
        if _LATERALITY_KEYWORDS.intersection(split_words(name)):
            return f"the name '{name}' specifies a side"
    return next(filter(None, map(_detect_laterality_by_position, label_maps.values())), None)


def _detect_laterality_by_position(volumes: Sequence[StoredVolume]) -> str | None:
    labels = sorted({label for volume in volumes for label in compute_label_values(volume)} - {0})
    if len(labels) > _MAX_SYMMETRIC_LABELS:
        return f"{len(labels)} labels probably include left and right pairs"
    # For each label and case, these are the fraction of voxels left of the scan's center, and the
    # mean and standard deviation of their x coordinate in voxels.
    left_fractions, means, stds = moments = np.full((3, len(labels), len(volumes)), np.nan)
    for case_index, volume in enumerate(volumes):
        grid = volume.grid
        center = apply_affine(grid.affine, grid.box.get_corners())[:, 0].mean()
        for label, indices in volume.read_foreground_samples().items():
            x = ((apply_affine(grid.affine, indices)[:, 0] - center) / grid.spacing.min()).round(3)
            left_fraction = (1 + np.sign(x).mean()) / 2
            moments[:, labels.index(label), case_index] = left_fraction, x.mean(), x.std()
    for index, label in enumerate(labels):
        if not _SYMMETRY_THRESHOLD <= np.nanmean(left_fractions[index]) <= 1 - _SYMMETRY_THRESHOLD:
            return f"label {label} is mostly on one side"
        for other_index in range(index):
            offsets = (means[index] - means[other_index]) / (stds[index] + stds[other_index] + 1)
            offsets = offsets[~np.isnan(offsets)]
            if not len(offsets) or abs(offsets.clip(-1, 1).mean()) > _SYMMETRY_THRESHOLD:
                return f"labels {labels[other_index]} and {label} may be a left and right pair"
    return None
