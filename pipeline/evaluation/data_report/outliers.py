"""The distributions of a group's measurements over its cases, and the cases that deviate."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from pipeline.core.errors import format_names
from pipeline.core.geometry import format_shape
from pipeline.core.statistics import Array
from pipeline.evaluation.data_report.measurements import (
    FOREGROUND,
    MAX_LABEL_COUNT,
    PERCENTS,
    ImageMeasurements,
    LabelMeasurements,
    Measurements,
)
from pipeline.io.discovery.naming import are_modalities_compatible

MIN_CASE_COUNT = 5
"""The number of values that a numeric comparison needs."""
LABEL_CHART = "label volume and position"
"""The description of the chart whose first panel has the size of each label."""
_FENCE_FACTOR = 3  # Tukey's outer fences, in interquartile ranges.
_RARE_FRACTION, _USUAL_FRACTION = 0.1, 0.75
# The minimum deviations of an outlier from the median: as factors, and then as differences.
_SPACING_FACTOR, _SIZE_FACTOR, _VOLUME_FACTOR, _MEAN_FACTOR, _RANGE_FACTOR = 1.5, 2, 3, 3, 4
_POSITION_DIFFERENCE, _NEGATIVE_DIFFERENCE = 0.2, 0.25


class Check(Enum):
    """The kinds of outlier, the most likely error first."""

    UNREADABLE = "Cannot be read"
    MISSING_GROUP = "Missing group"
    EMPTY = "Empty label map or image"
    MODALITY = "Another modality"
    DUPLICATE = "Duplicate image"
    POSITION = "Label position"
    LABELS = "Missing or unexpected label"
    VOLUME = "Label volume"
    SPACING = "Spacing"
    SIZE = "Field of view"
    INTENSITY = "Intensity scale"


class Finding(NamedTuple):
    """One reason for which a case is an outlier."""

    check: Check
    case: str
    group: str
    message: str
    label_title: str = FOREGROUND
    """The label through which the overlay's planes pass."""


class Distribution(NamedTuple):
    """The values of one quantity in the cases that have it, and a flag for each outlier."""

    values: Array
    is_outlier: Array


type Chart = dict[str, dict[str, Distribution]]
"""The distributions of one figure, by panel title and then by row title."""


@dataclass
class GroupAnalysis:
    """The measurements of one group by case, its charts by description, and its findings."""

    group: str
    measurements: Mapping[str, Measurements]
    charts: dict[str, Chart] = field(default_factory=lambda: defaultdict(lambda: defaultdict(dict)))
    findings: list[Finding] = field(default_factory=list)

    def add_finding(
        self, check: Check, case: str, message: str, label_title: str = FOREGROUND
    ) -> None:
        self.findings.append(Finding(check, case, self.group, message, label_title))


def analyze_groups(measurements: Mapping[str, Mapping[str, Measurements]]) -> list[GroupAnalysis]:
    """Compare the cases of each group. `measurements` is indexed by case and then by group."""
    analyses = []
    for group in sorted({group for groups in measurements.values() for group in groups}):
        entries = {case: groups[group] for case, groups in measurements.items() if group in groups}
        analyses.append(analysis := GroupAnalysis(group, entries))
        if 2 * len(entries) > len(measurements):
            for case in sorted(measurements.keys() - entries.keys()):
                analysis.add_finding(Check.MISSING_GROUP, case, "Most cases have this group.")
        if images := {c: e for c, e in entries.items() if isinstance(e, ImageMeasurements)}:
            _compare_declarations(analysis, images)
            _compare_geometry(analysis, images)
            _compare_intensities(analysis, images)
            _find_duplicates(analysis, images)
        if label_maps := {c: e for c, e in entries.items() if isinstance(e, LabelMeasurements)}:
            _compare_labels(analysis, label_maps)
    return analyses


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or as an integer if it has more."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _flag_outliers(values: Array, min_deviation: float) -> Array:
    """Flag the values that are beyond Tukey's outer fences, and far from the median."""
    if len(values) < MIN_CASE_COUNT:
        return np.zeros(len(values), bool)
    # Interpolation would let an outlier shift a quartile of a small sample.
    lower = np.quantile(values, 0.25, method="higher")
    upper = np.quantile(values, 0.75, method="lower")
    margin, deviations = _FENCE_FACTOR * (upper - lower), np.abs(values - np.median(values))
    is_outside = (values < lower - margin) | (values > upper + margin)
    # Many deviating cases are a subgroup, such as a second protocol, unless they deviate greatly.
    if (is_outside & (deviations > min_deviation)).sum() > max(2, _RARE_FRACTION * len(values)):
        min_deviation *= 2
    return np.asarray(is_outside & (deviations > min_deviation))


def _compare_ratios(values: Array, min_factor: float) -> Distribution:
    return Distribution(values, _flag_outliers(np.log(values), np.log(min_factor)))


def _iter_outliers(
    cases: Sequence[str], distributions: Sequence[Distribution]
) -> Iterator[tuple[str, Array, Array]]:
    """Yield each case that is an outlier in any distribution, its values, and their medians."""
    values, flags = (np.transpose(arrays) for arrays in zip(*distributions, strict=True))
    medians = np.median(values, axis=0)
    return (
        (cases[index], values[index], medians)
        for index in np.flatnonzero(flags.any(axis=1)).tolist()
    )


def _compare_declarations(analysis: GroupAnalysis, images: Mapping[str, ImageMeasurements]) -> None:
    modalities = Counter(filter(None, (image.modality for image in images.values())))
    usual_modality = max(modalities, key=modalities.__getitem__, default="")
    ((usual_count, _),) = Counter(image.channel_count for image in images.values()).most_common(1)
    for case, image in images.items():
        if image.modality and not are_modalities_compatible(image.modality, usual_modality):
            message = f"The modality is {image.modality}; the most common is {usual_modality}."
            analysis.add_finding(Check.MODALITY, case, message)
        if (count := image.channel_count) != usual_count:
            message = f"The channel count is {count}; the most common is {usual_count}."
            analysis.add_finding(Check.MODALITY, case, message)


def _compare_geometry(analysis: GroupAnalysis, images: Mapping[str, ImageMeasurements]) -> None:
    shapes = np.array([image.shape for image in images.values()])
    spacings = np.array([image.spacing for image in images.values()])
    axes = {"zyx"[axis]: axis for axis in (2, 1, 0) if shapes[:, axis].max() > 1} or {"x": 2}
    chart = analysis.charts["spacing and size"]
    for check, table, min_factor in (
        (Check.SPACING, spacings, _SPACING_FACTOR),
        (Check.SIZE, shapes * spacings, _SIZE_FACTOR),
    ):
        rows = {name: _compare_ratios(table[:, axis], min_factor) for name, axis in axes.items()}
        chart[f"{check.value} (mm)"] = rows
        for case, *vectors in _iter_outliers(list(images), list(rows.values())):
            actual, usual = (format_shape(vector.tolist()) for vector in vectors)
            message = f"The {check.value.lower()} is {actual} mm; the median is {usual} mm."
            analysis.add_finding(check, case, message)
    no_outliers = np.zeros(len(images), bool)
    for name, axis in axes.items():
        chart["Size (voxels)"][name] = Distribution(shapes[:, axis], no_outliers)


def _compare_intensities(analysis: GroupAnalysis, images: Mapping[str, ImageMeasurements]) -> None:
    for case in (case for case in images if images[case].is_constant):
        analysis.add_finding(Check.EMPTY, case, "All voxels of the image have the same value.")
    channel_count = max(len(image.percentiles) for image in images.values())
    for channel in range(channel_count):
        cases = [case for case in images if channel < len(images[case].percentiles)]
        table = np.array([images[case].percentiles[channel] for case in cases])
        means = np.array([images[case].means[channel] for case in cases])
        has_other_shape, has_other_scale = _flag_intensities(table[:, 0], means, table[:, -1])
        # The scale of MR is arbitrary, and is normalized for each case.
        is_mr = np.array([(images[case].modality or "").startswith("MR") for case in cases])
        is_outlier = has_other_shape | (has_other_scale & ~is_mr)
        row_title = f"channel {channel}" if channel_count > 1 else "intensity"
        usual = "{} to {}, median {}".format(*map(format_number, np.median(table, 0)[[0, 2, 1]]))
        for index in np.flatnonzero(is_outlier):
            actual = "{} to {}, median {}".format(*map(format_number, table[index, [0, 2, 1]]))
            message = f"The {row_title} range is {actual}; the usual range is {usual}."
            if has_other_shape[index]:
                message += " The histogram suggests another modality or preprocessing."
            check = Check.MODALITY if has_other_shape[index] else Check.INTENSITY
            analysis.add_finding(check, cases[index], message)
        for percent, values in zip(PERCENTS, table.T, strict=True):
            panel = analysis.charts["intensity"][f"Percentile {percent:g}"]
            panel[row_title] = Distribution(values, is_outlier)


def _flag_intensities(lows: Array, means: Array, highs: Array) -> tuple[Array, Array]:
    """Flag the cases whose histogram has another shape, and those whose range has another scale."""
    has_range = highs > lows
    ranges = (highs - lows)[has_range]
    # Half of the range of CT is negative, and the mean of PET is near the bottom of its range.
    negative_fractions = lows[has_range].clip(max=0) / ranges
    mean_fractions = ((means - lows)[has_range] / ranges).clip(min=1e-3)
    has_other_shape, has_other_scale = np.zeros((2, len(lows)), bool)
    has_other_shape[has_range] = _flag_outliers(negative_fractions, _NEGATIVE_DIFFERENCE)
    has_other_shape[has_range] |= _compare_ratios(mean_fractions, _MEAN_FACTOR).is_outlier
    has_other_scale[has_range] = _compare_ratios(ranges, _RANGE_FACTOR).is_outlier
    return has_other_shape, has_other_scale


def _find_duplicates(analysis: GroupAnalysis, images: Mapping[str, ImageMeasurements]) -> None:
    cases_by_digest = defaultdict(list)
    for case, image in images.items():
        if not image.is_constant:
            cases_by_digest[image.digest].append(case)
    for first_case, *other_cases in cases_by_digest.values():
        for case in other_cases:
            analysis.add_finding(Check.DUPLICATE, case, f"The voxels equal those of {first_case}.")


def _compare_labels(analysis: GroupAnalysis, label_maps: Mapping[str, LabelMeasurements]) -> None:
    for case in (case for case in label_maps if not label_maps[case].titles):
        analysis.add_finding(Check.EMPTY, case, "The label map is empty.")
    label_maps = {case: entry for case, entry in label_maps.items() if entry.titles}
    counts = Counter(
        itertools.chain.from_iterable(entry.titles[1:] for entry in label_maps.values())
    )
    titles = sorted(counts, key=lambda title: (len(title.partition(" ")[0]), title))
    if len(titles) > MAX_LABEL_COUNT or any(len(e.titles) == 1 for e in label_maps.values()):
        titles = [FOREGROUND]
    else:
        _compare_label_sets(analysis, label_maps, {title: counts[title] for title in titles})
    is_2d = all(entry.is_2d for entry in label_maps.values())
    noun, unit = ("area", "mm²") if is_2d else ("volume", "mL")
    tables = [entry.values for entry in label_maps.values()]
    axes = [
        axis for axis in (2, 1, 0) if any((table[:, 1 + axis] != 0.5).any() for table in tables)
    ]
    for title in titles:
        chart = analysis.charts[LABEL_CHART]
        entries = {case: entry for case, entry in label_maps.items() if title in entry.titles}
        table = np.array([entry.values[entry.titles.index(title)] for entry in entries.values()])
        name = "the foreground" if title == FOREGROUND else f"label {title}"
        sizes = chart[f"{noun.title()} ({unit})"][title] = _compare_ratios(
            table[:, 0], _VOLUME_FACTOR
        )
        for case, (size,), (median,) in _iter_outliers(list(entries), [sizes]):
            actual, usual = format_number(size), format_number(median)
            message = f"The {noun} of {name} is {actual} {unit}; the median is {usual} {unit}."
            analysis.add_finding(Check.VOLUME, case, message, title)
        for axis in axes:
            values = table[:, 1 + axis]
            positions = Distribution(values, _flag_outliers(values, _POSITION_DIFFERENCE))
            chart[f"Position along {'zyx'[axis]}"][title] = positions
            for case, (position,), (median,) in _iter_outliers(list(entries), [positions]):
                message = (
                    f"The centroid of {name} is at {position:.0%} of the image along "
                    f"{'zyx'[axis]}; the median is {median:.0%}."
                )
                analysis.add_finding(Check.POSITION, case, message, title)


def _compare_label_sets(
    analysis: GroupAnalysis, label_maps: Mapping[str, LabelMeasurements], counts: Mapping[str, int]
) -> None:
    """Find the cases that lack a usual label, or have a rare label that has no name."""
    usual_titles = [title for title in counts if counts[title] >= _USUAL_FRACTION * len(label_maps)]
    max_rare_count = max(len(label_maps) >= MIN_CASE_COUNT, _RARE_FRACTION * len(label_maps))
    rare_titles = [
        title for title in counts if counts[title] <= max_rare_count and " " not in title
    ]
    for case, entry in label_maps.items():
        titles = set(entry.titles)
        missing_titles = [
            title
            for title in usual_titles
            if title not in titles and title.partition(" ")[2] not in entry.declared_missing_names
        ]
        if missing_titles:
            message = f"It lacks labels that most cases have: {format_names(missing_titles)}."
            analysis.add_finding(Check.LABELS, case, message)
        if unexpected_titles := [title for title in rare_titles if title in titles]:
            message = f"It has labels that few cases have: {format_names(unexpected_titles)}."
            analysis.add_finding(Check.LABELS, case, message, unexpected_titles[0])
