"""The selection of the component filters that improve held-out cases and preserve references.

docs/postprocessing.md states the rules.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple, Self

import numpy as np

from pipeline.core.components import ConnectedComponents
from pipeline.core.statistics import Array
from pipeline.core.units import round_to_significant_digits
from pipeline.core.volume import Volume
from pipeline.inference.postprocessing import ComponentTable
from pipeline.metrics.base import METRICS, REGION_PREFIX, LabelScores
from pipeline.metrics.segmentation import (
    LabelOverlap,
    LabelSelector,
    SegmentationMetrics,
    list_label_selectors,
    remap_labels,
)
from pipeline.models.model_file import ComponentFilter, TargetSpec
from pipeline.training.score_comparison import ScoreComparison

logger = logging.getLogger(__name__)

_IGNORED_LABEL = -1
_MIN_DICE_GAIN = 0.0002
# The candidates for a minimum size, in voxels of the median held-out case. The references must have
# no component below `_SIZE_MARGIN` times that size.
_MIN_SIZES_IN_VOXELS, _SIZE_MARGIN = (10, 100, 1000), 2
# A filter may remove stray voxels from a reference, up to this count and this fraction of its
# labels' voxels, in this fraction of the cases.
_MAX_STRAY_VOXELS, _MAX_STRAY_FRACTION, _MAX_STRAY_CASE_FRACTION = 10, 0.01, 0.05
# In a held-out case, a filter may remove this fraction of the predicted voxels in one reference
# component. This fraction of its labels' predicted voxels may be removed from ignored voxels.
_MAX_DETECTION_LOSS, _MAX_IGNORED_FRACTION = 0.5, 0.1


class CaseComponents(NamedTuple):
    """The intersections of a prediction's components with those of its reference.

    The arrays have one entry for each intersection, including those with the background.
    """

    table: ComponentTable
    """The components of the prediction."""
    predicted_components: Array
    reference_components: Array
    reference_labels: Array
    voxel_counts: Array
    label_selectors: Sequence[LabelSelector]

    @classmethod
    def from_volumes(cls, prediction: Volume, reference: Volume, target: TargetSpec) -> Self:
        """Analyze a prediction and its stored reference, on the grid on which they are scored."""
        # The scoring rules would erase the prediction in ignored voxels, which a filter does not.
        fields = {"label_mapping": _create_label_mapping(target), "ignored_labels": []}
        scoring = target.scoring.model_copy(update=fields)
        pair = SegmentationMetrics().align_volumes(prediction, reference, scoring)
        predicted, actual = map(ConnectedComponents, (pair.prediction, pair.reference))
        shared = predicted.count_shared_voxels(actual)
        predicted_indices, actual_indices = (np.arange(length) for length in shared.shape)
        rows = np.concatenate([shared.row, predicted_indices, np.zeros_like(actual_indices)])
        columns = np.concatenate([shared.col, np.zeros_like(predicted_indices), actual_indices])
        unmatched_counts = (
            predicted.voxel_counts - shared.sum(1),
            actual.voxel_counts - shared.sum(0),
        )
        voxel_counts = np.concatenate([shared.data, *unmatched_counts])
        table = ComponentTable.from_components(predicted, pair.prediction, _list_unions(target))
        selectors = list_label_selectors(pair)
        return cls(table, rows, columns, actual.labels[columns], voxel_counts, selectors)

    def compute_dice(self, filters: Sequence[ComponentFilter], target: TargetSpec) -> LabelScores:
        """Return the Dice of each label and each region after `filters`."""
        labels = self.table.labels.copy()
        for component_filter in filters:
            labels[self.table.find_removed_entries(component_filter)] = 0
        is_scored = self.reference_labels != _IGNORED_LABEL
        label_pair = (
            labels[self.predicted_components] * is_scored,
            self.reference_labels * is_scored,
        )
        scores = {
            str(label): dice
            for selector in self.label_selectors
            for label, dice in self._compute_dice(*map(selector, label_pair)).items()
        }
        for name, region_labels in target.scoring.regions.items():
            if region_scores := self._compute_dice(*np.isin(label_pair, region_labels)):
                scores[REGION_PREFIX + name] = region_scores[1]
        return scores

    def list_score_keys(self, labels: Sequence[int]) -> set[str]:
        """Return the keys of `compute_dice` for `labels`, or for the structures that they form."""
        selections = (selector(np.array(labels)) for selector in self.label_selectors)
        return {str(label) for selection in selections for label in selection if label}

    def loses_detection(self, component_filter: ComponentFilter) -> bool:
        """Return whether the filter removes a structure that is, or may be, in the reference."""
        is_removed = self.table.find_removed_entries(component_filter)[self.predicted_components]
        labels = self.table.labels[self.predicted_components]
        removed_counts, predicted_counts = self.voxel_counts * np.array([is_removed, labels != 0])
        ignored_count = removed_counts[self.reference_labels == _IGNORED_LABEL].sum()
        filtered_count = predicted_counts[np.isin(labels, component_filter.labels)].sum()
        removed_overlaps, overlaps = (
            np.bincount(self.reference_components, counts * (self.reference_labels > 0))
            for counts in (removed_counts, predicted_counts)
        )
        return bool(
            ignored_count > _MAX_IGNORED_FRACTION * filtered_count
            or (removed_overlaps > _MAX_DETECTION_LOSS * overlaps).any()
        )

    def _compute_dice(self, predicted_labels: Array, reference_labels: Array) -> dict[int, float]:
        def count_voxels(labels: Array) -> Counter[int]:
            values, indices = np.unique(labels, return_inverse=True)
            entries = zip(values, np.bincount(indices, self.voxel_counts), strict=True)
            return Counter({int(label): int(count) for label, count in entries if label})

        shared_labels = predicted_labels * (predicted_labels == reference_labels)
        counters = map(count_voxels, (predicted_labels, reference_labels, shared_labels))
        return LabelOverlap(*counters).compute_dice()


def analyze_reference(reference: Volume, target: TargetSpec) -> ComponentTable:
    """Return the components of a stored reference, with the labels of a prediction."""
    label_map = remap_labels(reference, _create_label_mapping(target))
    components = ConnectedComponents(label_map)
    return ComponentTable.from_components(components, label_map, _list_unions(target))


class FilterSearch(NamedTuple):
    """Tries component filters on the components of the held-out cases. It predicts nothing."""

    cases: Mapping[str, CaseComponents]
    patients: Mapping[str, Hashable]
    """The patient of each case."""
    target: TargetSpec
    get_references: Callable[[], Sequence[ComponentTable]]
    """Returns the references of all cases of the run. It is called only if a candidate helps."""

    def select_filters(self) -> list[ComponentFilter]:
        """Return each candidate that is safe, and improves on those selected before it."""
        filters: list[ComponentFilter] = []
        scores = {name: case.compute_dice([], self.target) for name, case in self.cases.items()}
        for candidate in self._iter_candidates():
            affected_cases = {
                name: case
                for name, case in self.cases.items()
                if case.table.find_removed_entries(candidate).any()
            }
            candidate_scores = scores | {
                name: case.compute_dice([*filters, candidate], self.target)
                for name, case in affected_cases.items()
            }
            comparison = ScoreComparison(scores, candidate_scores, METRICS["dice"])
            key_sets = (case.list_score_keys(candidate.labels) for case in self.cases.values())
            if not (
                comparison.is_significant(self.patients)
                and comparison.may_improve(_MIN_DICE_GAIN, sorted(set[str]().union(*key_sets)))
            ):
                logger.debug("Rejected the filter %s: it has no clear gain", candidate)
            elif any(case.loses_detection(candidate) for case in affected_cases.values()):
                logger.debug("Rejected the filter %s: it removes a detected structure", candidate)
            elif not self._preserves_references(candidate):
                logger.debug("Rejected the filter %s: it would change the references", candidate)
            else:
                if candidate.min_size:  # It subsumes a smaller minimum size.
                    filters = [f for f in filters if not f.min_size or f.labels != candidate.labels]
                filters, scores = [*filters, candidate], candidate_scores
        return filters

    def _iter_candidates(self) -> Iterator[ComponentFilter]:
        voxel_mm3 = median(case.table.voxel_mm3 for case in self.cases.values())
        sizes = [round_to_significant_digits(n * voxel_mm3, 1) for n in _MIN_SIZES_IN_VOXELS]
        for min_size in (None, *sizes):
            for labels in _list_unions(self.target):
                yield ComponentFilter(labels=list(labels), min_size=min_size)

    def _preserves_references(self, candidate: ComponentFilter) -> bool:
        """Return whether `candidate` removes at most stray voxels, from few references."""
        if candidate.min_size:
            candidate = candidate.model_copy(update={"min_size": _SIZE_MARGIN * candidate.min_size})
        references, affected_count = self.get_references(), 0
        for table in references:
            removed_count = table.voxel_counts[table.find_removed_entries(candidate)].sum()
            voxel_count = table.voxel_counts[np.isin(table.labels, candidate.labels)].sum()
            if removed_count > min(_MAX_STRAY_VOXELS, _MAX_STRAY_FRACTION * voxel_count):
                return False
            affected_count += bool(removed_count)
        return affected_count <= _MAX_STRAY_CASE_FRACTION * len(references)


def _list_unions(target: TargetSpec) -> list[tuple[int, ...]]:
    """Return the labels of the foreground, and then of each region or else of each label."""
    labels = target.list_foreground_labels()
    unions = target.scoring.regions.values() or ([label] for label in labels)
    return list(dict.fromkeys(tuple(union) for union in (labels, *unions) if 0 not in union))


def _create_label_mapping(target: TargetSpec) -> dict[int, int]:
    scoring = target.scoring
    return scoring.label_mapping | dict.fromkeys(scoring.ignored_labels, _IGNORED_LABEL)
