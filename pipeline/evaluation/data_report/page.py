"""The data report's page. Its tables and figures have limits, so that its size is bounded."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.core.errors import PipelineError, escape_line, format_names
from pipeline.evaluation.data_report.figures import render_case_overlay, render_chart
from pipeline.evaluation.data_report.measurements import (
    FOREGROUND,
    ImageMeasurements,
    LabelMeasurements,
    Measurements,
    list_label_sets,
    measure_case,
)
from pipeline.evaluation.data_report.outliers import (
    LABEL_CHART,
    MIN_CASE_COUNT,
    Chart,
    Check,
    Finding,
    GroupAnalysis,
    analyze_groups,
    format_number,
)
from pipeline.evaluation.pages import render_page
from pipeline.evaluation.tables import Table
from pipeline.io.files import write_atomically
from pipeline.io.store.store import Store
from pipeline.runtime.executors import ThreadExecutor

logger = logging.getLogger(__name__)

_REPORT_FILE = "report.html"
_GENERATOR_TAG = b'<meta name="generator" content="pipeline inspect">'
_MAX_TABLE_CASES, _MAX_CASE_FINDINGS, _MAX_PLOTTED_GROUPS = 500, 5, 12
_MAX_OUTLIER_OVERLAYS, _MAX_EXAMPLE_OVERLAYS, _EXAMPLES_PER_GROUP = 16, 12, 4


class _Overlay(NamedTuple):
    """A volume to draw, the label through which its planes pass, and the text below it."""

    case: str
    group: str
    label_title: str = FOREGROUND
    description: str = ""


def write_data_report(
    store: Store, directory: Path, known_errors: Mapping[str, str]
) -> dict[str, str]:
    """Measure the cases of `store`, and write report.html. Outliers raise no error.

    Args:
        store: The store to describe.
        directory: The output directory.
        known_errors: The error of each case that is already known to be unreadable.

    Returns:
        The error of each unreadable case. The page lists these cases too.

    Raises:
        PipelineError: If the page would replace a file that another command has written.
    """
    _check_replaceable(path := directory / _REPORT_FILE)
    cases = [case for case in store.cases if case not in known_errors]
    outcome = ThreadExecutor().map_cases(
        "Measuring", cases, lambda case, _: measure_case(store, case)
    )
    measurements, errors = outcome.results, {**known_errors, **outcome.errors}
    analyses = analyze_groups(measurements)
    findings = [finding for analysis in analyses for finding in analysis.findings]
    findings.sort(key=lambda finding: list(Check).index(finding.check))

    def render_overlays(overlays: Iterable[_Overlay]) -> Iterator[tuple[str, str, bytes]]:
        for overlay in overlays:
            try:
                yield _render_overlay(store, overlay, measurements[overlay.case])
            except PipelineError as error:
                errors[overlay.case] = str(error)

    outlier_overlays = list(render_overlays(_select_outliers(findings)))
    example_overlays = list(render_overlays(_select_examples(analyses, findings)))
    findings[:0] = [Finding(Check.UNREADABLE, case, "", error) for case, error in errors.items()]
    outliers = list(dict.fromkeys(finding.case for finding in findings))
    summary = f"Outliers: {len(outliers):,} of {len(store.cases):,} cases."
    if len(measurements) < MIN_CASE_COUNT:
        summary += f" With fewer than {MIN_CASE_COUNT} cases, no values are compared."
    check_table = _build_check_table(findings)
    html = render_page(
        "data_report.html",
        store_name=store.path.name,
        summary=summary,
        group_table=_build_group_table(analyses),
        check_table=check_table,
        outlier_table=_build_outlier_table(findings, outliers[:_MAX_TABLE_CASES]),
        other_outliers=outliers[_MAX_TABLE_CASES:],
        outlier_overlays=outlier_overlays,
        example_overlays=example_overlays,
        sections=list(map(_build_section, analyses[:_MAX_PLOTTED_GROUPS])),
        omitted_groups=[analysis.group for analysis in analyses[_MAX_PLOTTED_GROUPS:]],
        min_case_count=MIN_CASE_COUNT,
    )
    with write_atomically(path) as partial_path:
        partial_path.write_text(html, encoding="utf-8", errors="replace")
    logger.info("\n%s", summary)
    for title, _, case_names in check_table[1]:
        logger.info("  %s: %s", title, case_names)
    logger.info("Wrote %s", path)
    return errors


def _check_replaceable(path: Path) -> None:
    if path.parent.exists() and not path.parent.is_dir():
        raise PipelineError(f"--report {path.parent}: expected a directory, and found a file")
    if path.exists():
        with path.open("rb") as file:
            if _GENERATOR_TAG not in file.read(1024):
                raise PipelineError(
                    f"{path} was not created by this command. Choose another --report."
                )


def _select_outliers(findings: Sequence[Finding]) -> list[_Overlay]:
    """Select the volumes to draw, alternating between the checks so that each has examples."""
    messages, findings_by_check = defaultdict(list), defaultdict(list)
    for finding in findings:
        messages[finding.case, finding.group].append(finding.message)
        if len(messages[finding.case, finding.group]) == 1 and finding.check != Check.MISSING_GROUP:
            findings_by_check[finding.check].append(finding)
    rounds = itertools.zip_longest(*findings_by_check.values())
    selection = itertools.islice(filter(None, itertools.chain(*rounds)), _MAX_OUTLIER_OVERLAYS)
    return [
        _Overlay(case, group, label_title, _join_messages(messages[case, group], " "))
        for _, case, group, _, label_title in selection
    ]


def _select_examples(
    analyses: Sequence[GroupAnalysis], findings: Sequence[Finding]
) -> list[_Overlay]:
    """Select evenly spaced cases without findings, of each label map and unannotated image."""
    outliers = {finding.case for finding in findings}
    entries = (entry for analysis in analyses for entry in analysis.measurements.values())
    annotated_groups = {
        entry.image_group for entry in entries if isinstance(entry, LabelMeasurements)
    }
    analyses = [analysis for analysis in analyses if analysis.group not in annotated_groups]
    overlays = []
    for analysis in analyses[:_MAX_EXAMPLE_OVERLAYS]:
        cases = [case for case in analysis.measurements if case not in outliers]
        max_count = min(_EXAMPLES_PER_GROUP, max(1, _MAX_EXAMPLE_OVERLAYS // len(analyses)))
        for index in np.linspace(0, len(cases) - 1, min(max_count, len(cases)), dtype=int):
            overlays.append(_Overlay(cases[index], analysis.group))
    return overlays


def _render_overlay(
    store: Store, overlay: _Overlay, measurements: Mapping[str, Measurements]
) -> tuple[str, str, bytes]:
    """Return the caption, the description and the PNG of a group with its image or label map."""
    case, group, label_title, description = overlay
    pairs: list[tuple[str | None, str | None]] = [
        (entry.image_group, name)
        for name, entry in measurements.items()
        if isinstance(entry, LabelMeasurements) and group in (name, entry.image_group)
    ]
    groups = pairs[0] if pairs else (group, None)
    image, label_map = (store.get_volume(case, name) if name else None for name in groups)
    labels = label_map.read_foreground_samples() if label_map else {}
    center_labels = list_label_sets(store, label_group := groups[1] or group, labels)[label_title]
    png = render_case_overlay(image, label_map, store.get_label_names(label_group), center_labels)
    return f"{case}: {' with '.join(filter(None, groups))}", description, png


def _build_section(analysis: GroupAnalysis) -> tuple[str, list[tuple[str, bytes]], Table | None]:
    """Return the name of a group, its figures, and the table of its labels, if it has any."""
    figures = [
        (f"The {description} of {analysis.group}", render_chart(chart))
        for description, chart in analysis.charts.items()
    ]
    label_chart = analysis.charts.get(LABEL_CHART)
    return analysis.group, figures, _build_label_table(label_chart) if label_chart else None


def _build_label_table(chart: Chart) -> Table:
    size_title, distributions = next(iter(chart.items()))
    rows = [
        [title, len(values), *map(format_number, np.percentile(values, [0, 50, 100]))]
        for title, (values, _) in distributions.items()
    ]
    return ["label", "cases", f"{size_title}: minimum", "median", "maximum"], rows


def _build_group_table(analyses: Sequence[GroupAnalysis]) -> Table:
    def format_counts(values: Iterable[object]) -> str:
        counts = Counter(filter(None, values)).most_common()
        return ", ".join(f"{value} ({count})" for value, count in counts[:8])

    rows = []
    for analysis in analyses:
        entries = analysis.measurements.values()
        images = [entry for entry in entries if isinstance(entry, ImageMeasurements)]
        columns = zip(*((e.modality, e.channel_count, e.orientation) for e in images), strict=True)
        cells = list(map(format_counts, columns)) or [""] * 3
        rows.append([analysis.group, "image" if images else "label", len(entries), *cells])
    return ["group", "role", "cases", "modality (cases)", "channels (cases)", "axes (cases)"], rows


def _build_check_table(findings: Sequence[Finding]) -> Table:
    cases_by_check = defaultdict[Check, dict[str, None]](dict)
    for finding in findings:
        cases_by_check[finding.check][finding.case] = None
    rows = [
        [check.value, len(cases), format_names(cases, 5)] for check, cases in cases_by_check.items()
    ]
    return ["check", "cases", "names"], rows


def _build_outlier_table(findings: Sequence[Finding], cases: Sequence[str]) -> Table:
    messages = defaultdict(list)
    for _, case, group, message, _ in findings:
        messages[case].append(escape_line(f"{group}: {message}" if group else message))
    return ["case", "findings"], [[case, _join_messages(messages[case], "\n")] for case in cases]


def _join_messages(messages: Sequence[str], separator: str) -> str:
    omitted_count = len(messages) - _MAX_CASE_FINDINGS
    suffix = [f"Further findings: {omitted_count}."] if omitted_count > 0 else []
    return separator.join([*messages[:_MAX_CASE_FINDINGS], *suffix])
