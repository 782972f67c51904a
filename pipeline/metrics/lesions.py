"""Lesion-wise detection. A lesion is a connected component of one label."""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph"]

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from pipeline.core.components import ConnectedComponents
from pipeline.metrics.base import VolumePair, compute_ratios
from pipeline.runtime.executors import map_in_threads

MIN_LESION_IOU = 0.1
"""The intersection over union from which a predicted and a reference lesion can be matched."""
LESION_PREFIX = "lesion_"
"""The prefix of the keys of `DetectionCounts.to_scores` in the metrics of a case."""


class DetectionCounts(NamedTuple):
    """The numbers of matched pairs, unmatched predicted lesions and unmatched reference lesions."""

    true_positives: int
    false_positives: int
    false_negatives: int

    def to_scores(self) -> dict[str, float]:
        """Return the counts, and those of sensitivity, precision and F1 that are defined."""
        predicted_count = self.true_positives + self.false_positives
        reference_count = self.true_positives + self.false_negatives
        return self._asdict() | compute_ratios(
            self.true_positives,
            sensitivity=reference_count,
            precision=predicted_count,
            f1=(predicted_count + reference_count) / 2,
        )


def count_detections(pair: VolumePair, labels: Iterable[int]) -> dict[int, DetectionCounts]:
    """Match the lesions of each of `labels` one to one, in as many pairs as possible."""
    predicted, reference = map_in_threads(ConnectedComponents, (pair.prediction, pair.reference))
    intersections = predicted.count_shared_voxels(reference)
    rows, columns = intersections.coords
    unions = predicted.voxel_counts[rows] + reference.voxel_counts[columns] - intersections.data
    has_same_label = predicted.labels[rows] == reference.labels[columns]
    candidates = np.flatnonzero(has_same_label & (intersections.data / unions >= MIN_LESION_IOU))
    edges = rows[candidates], columns[candidates]
    graph = csr_array((np.ones(len(candidates), bool), edges), intersections.shape)
    is_detected = maximum_bipartite_matching(graph, perm_type="row") >= 0
    match_counts, predicted_counts, reference_counts = (
        Counter(lesion_labels.tolist())
        for lesion_labels in (reference.labels[is_detected], predicted.labels, reference.labels)
    )
    return {
        label: DetectionCounts(
            match_counts[label],
            predicted_counts[label] - match_counts[label],
            reference_counts[label] - match_counts[label],
        )
        for label in labels
    }
