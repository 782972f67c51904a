"""The metrics of label maps, and the counts of their overlap."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box, Grid, compute_covering_box
from pipeline.core.statistics import Array, Statistics
from pipeline.core.volume import Volume
from pipeline.metrics.base import (
    REGION_PREFIX,
    CaseMetrics,
    LabelScores,
    MetricOptions,
    MetricSuite,
    VolumePair,
    compute_ratios,
)
from pipeline.metrics.lesions import LESION_PREFIX, count_detections
from pipeline.metrics.scoring import ScoringRules, map_undrawn_labels
from pipeline.metrics.surfaces import compute_surface_metrics
from pipeline.transforms import RemapLabel
from pipeline.transforms.views import MaskedView, PointwiseView

_MAX_LABEL_COUNT = 2000
_SCORE_KEYS = (
    *("dice", "iou", "hd95", "mean_surface_distance", "surface_dice"),
    *("volume_error", "predicted_ml", "reference_ml"),
    *("sensitivity", "precision", "area_weighted_surface_dice"),
    *("lesion_true_positives", "lesion_false_positives", "lesion_false_negatives"),
    *("lesion_sensitivity", "lesion_precision", "lesion_f1"),
)
"""The keys of a case, in the order of the columns of metrics.csv. New keys are appended."""

type LabelSelector = Callable[[Array], Array]
"""Converts labels to those that are scored. Overlapping structures need one selector each."""


@dataclass(frozen=True)
class LabelOverlap:
    """The voxel count of each non-zero label in a prediction, in its reference, and in both."""

    prediction: Counter[int] = field(default_factory=Counter)
    reference: Counter[int] = field(default_factory=Counter)
    intersection: Counter[int] = field(default_factory=Counter)

    @staticmethod
    def from_arrays(prediction: Array, reference: Array) -> "LabelOverlap":
        is_foreground = (prediction != 0) | (reference != 0)
        prediction, reference = prediction[is_foreground], reference[is_foreground]
        intersection = reference[prediction == reference]
        return LabelOverlap(*map(_count_labels, (prediction, reference, intersection)))

    def __add__(self, other: "LabelOverlap") -> "LabelOverlap":
        return LabelOverlap(*map(Counter.__add__, vars(self).values(), vars(other).values()))

    def compute_dice(self) -> dict[int, float]:
        """Return the Dice of each label in either map. A label in only one of them scores 0."""
        size_sums = sorted((self.prediction + self.reference).items())
        return {label: 2 * self.intersection[label] / size_sum for label, size_sum in size_sums}


def _count_labels(labels: Array) -> Counter[int]:
    if not labels.size:
        return Counter()
    histogram = Statistics.from_labels(labels).histogram
    assert histogram is not None
    fractional_count = np.count_nonzero(histogram.values % 1)
    if fractional_count or len(histogram.values) > _MAX_LABEL_COUNT:
        raise PipelineError(
            f"the volume is not a label map: expected at most {_MAX_LABEL_COUNT:,} distinct "
            f"integers, got {len(histogram.values):,} values, including {fractional_count:,} "
            "fractional values. For images, pass --role image."
        )
    label_counts = zip(*histogram, strict=True)
    return Counter({int(label): int(voxel_count) for label, voxel_count in label_counts if label})


class SegmentationMetrics(MetricSuite):
    """Overlap, surface, volume and lesion-wise metrics, for each label and each region."""

    primary_metric = "dice"

    def compute_primary_metric(self, pair: VolumePair) -> LabelScores:
        scores = _count_overlap(pair, list_label_selectors(pair)).compute_dice()
        return {str(label): dice for label, dice in scores.items()}

    def compute_metrics(self, pair: VolumePair, options: MetricOptions) -> CaseMetrics:
        scores_by_label: dict[int, dict[str, float]] = {}
        for selector in list_label_selectors(pair):
            scores_by_label |= _compute_label_scores(pair, selector, options.tolerance)
        rows = {str(label): scores_by_label[label] for label in sorted(scores_by_label)}
        for region_name, labels in options.regions.items():
            if not _is_region_drawn(labels, pair.undrawn_labels):
                continue
            selector = partial(_merge_labels, members=labels, label=1)
            if scores_by_label := _compute_label_scores(pair, selector, options.tolerance):
                rows[REGION_PREFIX + region_name] = scores_by_label[1]
        return {
            key: {label: scores[key] for label, scores in rows.items() if key in scores}
            for key in (_SCORE_KEYS if rows else [self.primary_metric])
        }

    def _apply_scoring_rules(self, pair: VolumePair, scoring: ScoringRules) -> VolumePair:
        """Set masked and ignored voxels to 0, and apply the model's label mapping.

        A structure that is not drawn in the reference is removed from the prediction.
        """
        prediction, reference, masks = pair.prediction, pair.reference, [pair.mask]
        if reference.channels > 1:
            raise PipelineError(f"expected a label map with 1 channel, got {reference.channels}")
        if scoring.ignored_labels:
            is_scored = partial(np.isin, test_elements=scoring.ignored_labels, invert=True)
            masks.append(PointwiseView(reference, is_scored, np.bool_))
        for mask in filter(None, masks):
            prediction, reference = MaskedView(prediction, mask, 0), MaskedView(reference, mask, 0)
        reference = remap_labels(reference, scoring.label_mapping)
        labels = {*pair.undrawn_labels, *pair.undrawn_labels.values()} - {*scoring.ignored_labels}
        output_labels = {label: scoring.label_mapping.get(label, label) for label in labels}
        undrawn_labels = map_undrawn_labels(pair.undrawn_labels, output_labels)
        views = remap_labels(prediction, undrawn_labels), remap_labels(reference, undrawn_labels)
        structures, remapped_labels = pair.labels_by_structure, scoring.label_mapping.keys()
        if any(remapped_labels & {*members} for members in structures.values()):
            structures = {}  # The model predicts other unions of labels than the structures.
        return VolumePair(*views, None, undrawn_labels, structures)

    def _accepts_grids(self, prediction_grid: Grid, reference_grid: Grid) -> bool:
        """Accept a reference that is a crop of the prediction's grid."""
        is_aligned = reference_grid.compute_integer_index_map(prediction_grid) is not None
        corners = reference_grid.box.get_corners()
        return is_aligned and prediction_grid.contains_voxels(reference_grid, corners)

    def _select_common_grid(self, prediction_grid: Grid, reference_grid: Grid) -> Grid:
        """Extend the reference's grid to cover both, since voxels outside a grid are background."""
        box = compute_covering_box(prediction_grid.box, prediction_grid, reference_grid)
        start, stop = np.minimum(box.start, 0), np.maximum(box.stop, reference_grid.shape)
        return reference_grid.get_subgrid(Box.from_shape(stop - start, start))


def remap_labels(label_map: Volume, mapping: dict[int, int]) -> Volume:
    """Return a view of `label_map` in which each key of `mapping` is replaced by its value."""
    if not mapping:
        return label_map
    map_labels = RemapLabel(mapping=mapping).relabel
    return PointwiseView(label_map, map_labels, np.result_type(label_map.dtype, np.int32))


def list_label_selectors(pair: VolumePair) -> list[LabelSelector]:
    """Return a selector for all disjoint labels, and one for each structure that has overlaps.

    No selector returns the value of an overlap, or a structure that is not drawn.
    """
    structures, undrawn_labels = pair.labels_by_structure, pair.undrawn_labels
    excluded_labels = sorted(set(undrawn_labels).union(*structures.values()))
    return [
        partial(_remove_labels, members=excluded_labels) if excluded_labels else np.asarray,
        *(
            partial(_merge_labels, members=members, label=label)
            for label, members in structures.items()
            if _is_region_drawn(members, undrawn_labels)
        ),
    ]


def _remove_labels(labels: Array, members: Sequence[int]) -> Array:
    return np.where(np.isin(labels, members), 0, labels)


def _merge_labels(labels: Array, members: Sequence[int], label: int) -> Array:
    return np.asarray(np.isin(labels, members) * np.array(label, np.min_scalar_type(label)))


def _apply_selector(label_map: Volume, selector: LabelSelector) -> Volume:
    return PointwiseView(label_map, selector, selector(np.zeros(0, label_map.dtype)).dtype)


def _is_region_drawn(labels: Collection[int], undrawn_labels: Mapping[int, int]) -> bool:
    """Return whether the structures that are drawn determine which voxels are in the region."""
    return all((label in labels) == (other in labels) for label, other in undrawn_labels.items())


def _count_overlap(pair: VolumePair, selectors: Sequence[LabelSelector]) -> LabelOverlap:
    def count_block(box: Box) -> list[LabelOverlap]:
        prediction, reference = pair.read_block(box)
        return [
            LabelOverlap.from_arrays(selector(prediction), selector(reference))
            for selector in selectors
        ]

    return sum(itertools.chain(*pair.map_blocks(count_block)), LabelOverlap())


def _compute_label_scores(
    pair: VolumePair, selector: LabelSelector, tolerance: float
) -> dict[int, dict[str, float]]:
    """Return the scores that are defined for each selected label in either volume."""
    if selector is not np.asarray:
        pair = VolumePair(
            _apply_selector(pair.prediction, selector), _apply_selector(pair.reference, selector)
        )
    overlap = _count_overlap(pair, [np.asarray])
    if not (dice := overlap.compute_dice()):
        return {}
    surface_scores = compute_surface_metrics(pair, dice, tolerance)
    detections = count_detections(pair, dice)
    voxel_ml = abs(float(np.linalg.det(pair.reference.grid.affine))) / 1000

    def score_label(label: int) -> dict[str, float]:
        predicted_count, reference_count = overlap.prediction[label], overlap.reference[label]
        ratios = compute_ratios(
            overlap.intersection[label],
            iou=predicted_count + reference_count - overlap.intersection[label],
            sensitivity=reference_count,
            precision=predicted_count,
        )
        return {
            "dice": dice[label],
            "volume_error": abs(predicted_count - reference_count) * voxel_ml,
            "predicted_ml": predicted_count * voxel_ml,
            "reference_ml": reference_count * voxel_ml,
            **ratios,
            **surface_scores[label],
            **{LESION_PREFIX + key: score for key, score in detections[label].to_scores().items()},
        }

    return {label: score_label(label) for label in dice}
