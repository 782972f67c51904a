"""The selection of the fastest windows with which a trained member scores no worse."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pipeline.core.geometry import Shape
from pipeline.inference.foreground import CellMap, find_body
from pipeline.inference.window_plan import (
    FIRST_PASS_SETTINGS,
    ManualWindows,
    WindowSpec,
    plan_windows,
)
from pipeline.metrics.base import LabelScores, MetricInfo
from pipeline.models.model_file import WindowSettings
from pipeline.training.case_scoring import ScoresByCase
from pipeline.training.score_comparison import ScoreComparison, iter_chunks

logger = logging.getLogger(__name__)

_SCORE_TOLERANCE = 0.001  # This is a fraction of a label's mean score.
_OVERLAPS = (0.125, 0.25, 0.5)
# A candidate must cost at most this fraction of the simpler setting that it would replace.
_MAX_COST_RATIO = 0.85
# No further layout is tried once the search has cost this many predictions of all cases.
_MAX_SEARCH_COST = 2
# A window may have this multiple of the voxels of the largest one that was scored.
_MAX_EXTRAPOLATION_FACTOR = 2


class CaseSurvey(NamedTuple):
    """The properties of a transformed case that determine the cost of its windows."""

    shape: Shape
    patch_shape: Shape
    intensity_maxima: CellMap | None
    """The maxima of the first input. It is None for a label map, or without `label_mask`."""
    label_mask: CellMap | None
    """The cells in which the reference has a label. It is None if the task has no background."""

    def estimate_cost(self, spec: WindowSpec) -> int:
        """Return the number of voxels that pass through the network."""
        cost, mask = 0, None
        if isinstance(spec, WindowSettings) and self.label_mask:
            if spec.body_threshold is not None and self.intensity_maxima:
                mask = find_body(self.intensity_maxima, spec.body_threshold)
            if spec.has_first_pass:
                first_pass = plan_windows(FIRST_PASS_SETTINGS, self.shape, self.patch_shape)
                cost, mask = first_pass.count_voxels(mask), self.label_mask.dilate_mask()
        return cost + plan_windows(spec, self.shape, self.patch_shape).count_voxels(mask)


class WindowSearch(NamedTuple):
    """Tries window settings on held-out cases, from the cheapest to the most expensive.

    The cost is counted and not timed, so that a run selects the same windows on every machine.
    """

    surveys: Mapping[str, CaseSurvey]
    baseline_scores: ScoresByCase
    """The scores with half-overlapping patches."""
    metric: MetricInfo
    score_cases: Callable[[WindowSettings, Sequence[str]], tuple[ScoresByCase, int]]
    """Returns the scores of some cases, and the number of voxels that the network received."""
    training_surveys: Iterable[CaseSurvey] = ()
    """Further cases whose labels the body mask must include."""

    def select_settings(
        self, size_multiples: Sequence[int], max_voxels: int
    ) -> tuple[WindowSettings, ScoresByCase] | None:
        """Return the cheapest settings that score no worse and their scores, if there are any."""
        if not any(self._list_detection_flags()):  # No candidate can score worse than a Dice of 0.
            return None
        baseline_cost, search_cost = self._sum_costs(ManualWindows()), 0
        candidates = self._iter_candidates(size_multiples, max_voxels)
        # Of the candidates that have the same cost, the last one has the largest overlap.
        candidates_by_cost = {self._sum_costs(settings): settings for settings in candidates}
        selection, max_cost = None, _MAX_COST_RATIO * baseline_cost
        for estimated_cost, settings in sorted(candidates_by_cost.items()):
            # Skipping alone rarely changes a score, so it is tried even after many failures.
            is_exhausted = settings.overlap and search_cost > _MAX_SEARCH_COST * baseline_cost
            if estimated_cost > max_cost or is_exhausted:
                continue
            settings = self._limit_window_size(settings)
            # A first pass may find more foreground than the estimate assumes.
            scores, cost, worse_labels = self._score_candidate(settings)
            relative_cost = cost / baseline_cost
            settings = _replace(settings, case_count=len(scores), relative_cost=relative_cost)
            logger.debug("Tried the windows %s. Worse labels: %s", settings, worse_labels)
            if not worse_labels and cost <= max_cost:
                selection, max_cost = (settings, scores), _MAX_COST_RATIO * cost
            search_cost += cost
        return selection

    def _iter_candidates(
        self, size_multiples: Sequence[int], max_voxels: int
    ) -> Iterator[WindowSettings]:
        body_threshold = self._compute_body_threshold()
        # The scores cannot show that a first pass misses a label whose Dice is already 0.
        allows_first_pass = all(self._list_detection_flags())
        patch_shape = next(iter(self.surveys.values())).patch_shape
        # A network may depend on the patch's length on some axes, and tolerate growth on others.
        axis_options = (dict.fromkeys([multiple, 0]) for multiple in size_multiples)
        layouts = (
            WindowSettings(
                overlap=[overlap if length > 1 else 0 for length in patch_shape],
                max_voxels=max_voxels if any(multiples) else 0,
                size_multiples=multiples,
            )
            for overlap, *multiples in itertools.product(_OVERLAPS, *axis_options)
        )
        for settings in (*layouts, WindowSettings(overlap=None)):
            masked_settings = _replace(settings, body_threshold=body_threshold)
            settings = masked_settings if self._is_cheaper(masked_settings, settings) else settings
            yield settings
            two_pass_settings = _replace(settings, has_first_pass=True)
            if allows_first_pass and self._is_cheaper(two_pass_settings, settings):
                yield two_pass_settings

    def _list_detection_flags(self) -> list[bool]:
        """Return, for each label, whether some baseline score is better than the worst possible."""
        rows, has_worst_score = self.baseline_scores.values(), bool(self.metric.perfect_value)
        labels = {label for row in rows for label in row}
        return [not has_worst_score or any(row.get(label) for row in rows) for label in labels]

    def _limit_window_size(self, settings: WindowSettings) -> WindowSettings:
        """Return settings whose windows are never much larger than in the held-out cases."""
        surveys = self.surveys.values()
        plans = (plan_windows(settings, case.shape, case.patch_shape) for case in surveys)
        max_voxels = _MAX_EXTRAPOLATION_FACTOR * max(math.prod(plan.window_shape) for plan in plans)
        return _replace(settings, max_voxels=min(settings.max_voxels, max_voxels))

    def _compute_body_threshold(self) -> float | None:
        """Return the midpoint between the darkest cell and the darkest cell that has a label."""
        surveys = (*self.surveys.values(), *self.training_surveys)
        cell_maps = [(case.intensity_maxima, case.label_mask) for case in surveys]
        arrays = [(maxima.values, mask.values) for maxima, mask in cell_maps if maxima and mask]
        minimum = min((maxima.min() for maxima, _ in arrays), default=math.inf)
        label_minima = [maxima[mask].min() for maxima, mask in arrays if mask.any()]
        label_minimum = min(label_minima, default=minimum)
        threshold = float(minimum + label_minimum) / 2
        return threshold if minimum < threshold < label_minimum else None

    def _is_cheaper(self, settings: WindowSettings, simpler_settings: WindowSettings) -> bool:
        return self._sum_costs(settings) <= _MAX_COST_RATIO * self._sum_costs(simpler_settings)

    def _sum_costs(self, spec: WindowSpec) -> int:
        return sum(survey.estimate_cost(spec) for survey in self.surveys.values())

    def _score_candidate(self, settings: WindowSettings) -> tuple[ScoresByCase, int, list[str]]:
        """Score growing chunks of cases until a label is clearly worse.

        Returns:
            The scores, their cost, and the labels that are worse.
        """
        scores, cost, worse_labels = dict[str, LabelScores](), 0, list[str]()
        for chunk in iter_chunks(list(self.surveys)):
            chunk_scores, chunk_cost = self.score_cases(settings, chunk)
            scores, cost = scores | chunk_scores, cost + chunk_cost
            comparison = ScoreComparison(self.baseline_scores, scores, self.metric)
            if worse_labels := comparison.find_worse_labels(_SCORE_TOLERANCE):
                break
        return scores, cost, worse_labels


def _replace(settings: WindowSettings, **fields: object) -> WindowSettings:
    return settings.model_copy(update=fields)
