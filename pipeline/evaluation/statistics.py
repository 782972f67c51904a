"""Statistics over cases: means with their spread and intervals, and paired comparisons."""

__lazy_modules__ = ["scipy.stats"]

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.stats import rankdata, wilcoxon

from pipeline.core.statistics import Array
from pipeline.io.migration import Record
from pipeline.metrics.base import METRICS, REGION_PREFIX, CaseMetrics, compute_macro_mean
from pipeline.metrics.lesions import LESION_PREFIX, DetectionCounts

RESAMPLE_COUNT = 2000
_MAX_EXACT_TEST_SIZE = 60


def summarize_metrics(
    cases: Sequence[CaseMetrics], patients: Sequence[Hashable], primary_metric: str
) -> Record:
    """Return the `held_out` or `trained_on` section of metrics.json.

    Args:
        cases: The metrics of each case.
        patients: The patient of each case. The bootstrap resamples patients, not cases.
        primary_metric: The metric that determines the labels and the `mean` key.
    """
    labels, bootstrap = _list_labels(cases, primary_metric), _Bootstrap(patients)
    section, rows = _create_section(labels)
    for label, row in section["labels"].items():
        row["cases"] = sum(label in case[primary_metric] for case in cases)
        if primary_metric == "dice":
            for key, volume_key in (("missed", "predicted_ml"), ("invented", "reference_ml")):
                row[key] = sum(case.get(volume_key, {}).get(label) == 0 for case in cases)
            row["lesions"] = _pool_lesions(cases, label)
    for metric in _list_metrics(cases):
        scores = _build_score_matrix(cases, metric, labels)
        for row, columns in rows:
            row[metric] = bootstrap.estimate_mean(scores[:, columns])
        for row, column in zip(section["labels"].values(), scores.T, strict=True):
            row[metric]["median"] = None if np.isnan(column).all() else float(np.nanmedian(column))
    means = {"mean": compute_macro_mean(case[primary_metric] for case in cases)}
    if "region_overall" in section:
        means["region_mean"] = section["region_overall"][primary_metric]["mean"]
    return {"cases": len(cases), "patients": len(set(patients)), **means, **section}


def compare_metrics(
    cases: Sequence[CaseMetrics],
    baseline_cases: Sequence[CaseMetrics],
    patients: Sequence[Hashable],
    primary_metric: str,
) -> Record:
    """Return the `comparison` section of metrics.json: `cases` minus `baseline_cases`, paired.

    If a label is a false positive of only one prediction, the other prediction is assigned
    `perfect_value` for that label. Otherwise that error would be missing from the comparison.
    A pair in which a score is undefined for any other reason is excluded.
    """
    all_cases, bootstrap = [*cases, *baseline_cases], _Bootstrap(patients)
    section, rows = _create_section(labels := _list_labels(all_cases, primary_metric))

    def build_score_pairs(metric: str) -> Array:
        return _build_score_matrix(all_cases, metric, labels).reshape(2, len(cases), len(labels))

    is_absent = np.isnan(build_score_pairs(primary_metric))
    for metric in _list_metrics(all_cases):
        perfect_value = METRICS[metric].perfect_value
        differences = np.subtract(*np.where(is_absent, perfect_value, build_score_pairs(metric)))
        differences[is_absent.all(axis=0)] = np.nan
        for row, columns in rows:
            improvements = _average_columns(differences[:, columns]) * (1 if perfect_value else -1)
            test_result = run_signed_rank_test(improvements, bootstrap.patient_indices)
            row[metric] = bootstrap.estimate_mean(differences[:, columns]) | test_result
    return {"cases": len(cases), **section}


def run_signed_rank_test(differences: Array, patient_indices: Array) -> Record:
    """Count the better and worse cases, and apply Wilcoxon's test to each patient's mean.

    A positive value in `differences` is an improvement, and NaN is ignored.
    """
    is_finite = np.isfinite(differences)
    improvements, indices = differences[is_finite], patient_indices[is_finite]
    patient_means = np.bincount(indices, improvements) / np.bincount(indices).clip(min=1)
    patient_means = patient_means[patient_means != 0]
    if len(patient_means) <= _MAX_EXACT_TEST_SIZE:
        p_value = _compute_exact_p_value(patient_means)
    else:
        p_value = float(wilcoxon(patient_means).pvalue)
    return {"better": int(sum(improvements > 0)), "worse": int(sum(improvements < 0)), "p": p_value}


def _compute_exact_p_value(improvements: Array) -> float:
    """Enumerate all sign assignments. SciPy's exact test does not support tied ranks."""
    ranks = (2 * rankdata(np.abs(improvements))).astype(int)
    probabilities = np.ones(1)
    for rank in ranks:
        probabilities = (np.pad(probabilities, (0, rank)) + np.pad(probabilities, (rank, 0))) / 2
    statistic = min(ranks[improvements > 0].sum(), ranks[improvements < 0].sum())
    return min(1.0, 2 * float(probabilities[: statistic + 1].sum()))


def _list_labels(cases: Sequence[CaseMetrics], metric: str) -> list[str]:
    """Return the labels in numerical order, followed by the regions."""
    labels = dict.fromkeys(label for case in cases for label in case[metric])
    return sorted(labels, key=lambda key: (0, int(key)) if key.lstrip("-").isdigit() else (1, 0))


def _list_metrics(cases: Sequence[CaseMetrics]) -> list[str]:
    return [metric for metric in METRICS if any(case.get(metric) for case in cases)]


def _build_score_matrix(cases: Sequence[CaseMetrics], metric: str, labels: Sequence[str]) -> Array:
    """Return a row for each case and a column for each label, with NaN for an absent label."""
    rows = (case.get(metric, {}) for case in cases)
    return np.array([[row.get(label, np.nan) for label in labels] for row in rows])


def _create_section(labels: Sequence[str]) -> tuple[Record, list[tuple[Record, list[int]]]]:
    """Return a section with empty rows, and each row with the indices of the labels in its mean."""
    section: Record = {"overall": {}, "labels": {label: {} for label in labels}}
    rows = [(row, [index]) for index, row in enumerate(section["labels"].values())]
    is_region = np.array([label.startswith(REGION_PREFIX) for label in labels], bool)
    for key, is_included in (("overall", ~is_region), ("region_overall", is_region)):
        if is_included.any():
            rows.append((section.setdefault(key, {}), np.flatnonzero(is_included).tolist()))
    return section, rows


def _pool_lesions(cases: Sequence[CaseMetrics], label: str) -> Record:
    """Return the lesion counts of `label` summed over `cases`, and the scores of those sums."""
    keys = (LESION_PREFIX + field for field in DetectionCounts._fields)
    totals = (int(sum(case.get(key, {}).get(label, 0) for case in cases)) for key in keys)
    scores = DetectionCounts(*totals).to_scores()
    return scores | {key: scores.get(key) for key in ("sensitivity", "precision", "f1")}


class _Bootstrap:
    """Estimates means over cases, with intervals from fixed resamples of their patients."""

    def __init__(self, patients: Sequence[Hashable]) -> None:
        index_by_patient = {patient: index for index, patient in enumerate(dict.fromkeys(patients))}
        self.patient_indices = np.array([index_by_patient[name] for name in patients], np.int64)
        count = max(1, len(index_by_patient))
        probabilities = np.full(count, 1 / count)
        resamples = np.random.default_rng(0).multinomial(count, probabilities, RESAMPLE_COUNT)
        # The first row of weights gives the point estimates.
        self._weights = np.vstack([np.ones(count), resamples])[:, self.patient_indices]

    def estimate_mean(self, scores: Array) -> Record:
        """Return the mean over the columns of their means, its interval and the standard deviation.

        `scores` has a row for each case, with NaN for an undefined score. The standard deviation
        is that of each case's mean. A statistic is None if too few cases have a score.
        """
        has_score = ~np.isnan(scores)
        with np.errstate(invalid="ignore"):
            column_means = self._weights @ np.nan_to_num(scores) / (self._weights @ has_score)
        means, is_scored = _average_columns(column_means), has_score.any(axis=1)
        case_means, resampled_means = _average_columns(scores[is_scored]), means[1:]
        has_interval = len(set(self.patient_indices[is_scored])) > 1
        resampled_means = resampled_means[~np.isnan(resampled_means)]
        return {
            "mean": float(means[0]) if is_scored.any() else None,
            "std": float(case_means.std(ddof=1)) if len(case_means) > 1 else None,
            "ci95": np.percentile(resampled_means, [2.5, 97.5]).tolist() if has_interval else None,
        }


def _average_columns(scores: Array) -> Array:
    """Return the mean of the values in each row that are not NaN, or NaN if there are none."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(scores, axis=1) / (~np.isnan(scores)).sum(axis=1))
