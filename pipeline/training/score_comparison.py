"""The paired comparison of a candidate setting with a baseline on held-out cases."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from pipeline.metrics.base import LabelScores, MetricInfo

_FIRST_CHUNK_SIZE, _REJECTION_STANDARD_ERRORS = 6, 2
_SIGNIFICANCE_LEVEL = 0.05


def iter_chunks(cases: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield `cases` in growing chunks, so that a candidate can be rejected after few cases."""
    start = 0
    while chunk := cases[start : start + max(_FIRST_CHUNK_SIZE, start)]:
        yield chunk
        start += len(chunk)


class ScoreComparison(NamedTuple):
    """Compares a candidate's `scores` with `baseline_scores`, both by case.

    While `scores` has only a part of the cases, a candidate is rejected only if it clearly fails.
    """

    baseline_scores: Mapping[str, LabelScores]
    scores: Mapping[str, LabelScores]
    metric: MetricInfo

    def find_worse_labels(self, tolerance: float = 0) -> list[str]:
        """Return the labels whose mean score is worse by more than the fraction `tolerance`."""
        worse_labels = []
        case_pairs = [(self.baseline_scores[case], row) for case, row in self.scores.items()]
        for label in sorted({label for pair in case_pairs for row in pair for label in row}):
            # A label has no score where neither the prediction nor the reference contains it. A new
            # false positive is a loss, but a removed one is no gain that could offset a miss.
            pairs = [
                (value := baseline.get(label, self.metric.perfect_value), row.get(label, value))
                for baseline, row in case_pairs
                if label in baseline or label in row
            ]
            gains = [self._compute_gain(*pair) for pair in pairs]
            max_loss = tolerance * fmean(baseline_score for baseline_score, _ in pairs)
            if not self._estimate_max_mean(gains) >= -max_loss:  # NaN is worse.
                worse_labels.append(label)
        return worse_labels

    def may_improve(self, min_gain: float, labels: Collection[str] | None = None) -> bool:
        """Return whether the mean gain in `labels` may reach `min_gain`, with no label worse."""
        gains = list(self._compute_case_gains(labels).values())
        return self._estimate_max_mean(gains) >= min_gain and not self.find_worse_labels()

    def is_significant(self, patients: Mapping[str, Hashable]) -> bool:
        """Return whether more patients improve than worsen, by a one-sided sign test.

        Args:
            patients: The patient of each case. The cases of one patient are not independent.
        """
        gain_by_patient: dict[Hashable, float] = {}
        for case, gain in self._compute_case_gains(None).items():
            gain_by_patient[patients[case]] = gain_by_patient.get(patients[case], 0) + gain
        counts = Counter(gain > 0 for gain in gain_by_patient.values() if gain)
        tail_count = sum(math.comb(counts.total(), count) for count in range(counts[False] + 1))
        return tail_count / (1 << counts.total()) <= _SIGNIFICANCE_LEVEL

    def _compute_case_gains(self, labels: Collection[str] | None) -> dict[str, float]:
        """Return the mean gain in `labels` of each case that has a score for one of them."""
        case_gains, perfect_value = {}, self.metric.perfect_value
        for case, row in self.scores.items():
            baseline = self.baseline_scores[case]
            if gains := [
                self._compute_gain(
                    baseline.get(label, perfect_value), row.get(label, perfect_value)
                )
                for label in (baseline | row if labels is None else labels)
                if label in baseline or label in row
            ]:
                case_gains[case] = fmean(gains)
        return case_gains

    def _compute_gain(self, baseline_score: float, score: float) -> float:
        return score - baseline_score if self.metric.perfect_value else baseline_score - score

    def _estimate_max_mean(self, gains: Sequence[float]) -> float:
        """Return the mean of `gains`, or an upper confidence bound if some cases are unscored."""
        if len(self.scores) == len(self.baseline_scores):
            return fmean(gains or [0])
        if len(gains) < 2:
            return fmean(gains or [0]) + math.inf  # NaN remains NaN.
        standard_error = float(np.std(gains, ddof=1)) / math.sqrt(len(gains))
        return fmean(gains) + _REJECTION_STANDARD_ERRORS * standard_error
