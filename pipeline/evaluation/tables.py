"""The tables of the report, of the console and of metrics.csv, built from metrics.json."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.metrics.base import METRICS, REGION_PREFIX, compute_macro_mean

Results = Mapping[str, Any]
"""The content of metrics.json, or one of its sections."""
Table = tuple[list[str], list[list[Any]]]
"""A header and its rows."""

_UNDEFINED = "n/a"
_CASE_COLUMNS = {"cases": "cases", "missed": "missed", "invented": "false positive"}
_LESION_COLUMNS = {
    "true_positives": "true positives",
    "false_positives": "false positives",
    "false_negatives": "missed lesions",
    "sensitivity": "pooled sensitivity",
    "precision": "pooled precision",
    "f1": "pooled F1",
}
_REPORT_COLUMNS = {
    "dice": {
        "Overlap": [*_CASE_COLUMNS, "dice", "iou", "sensitivity", "precision"],
        "Surface and volume": [
            "hd95",
            "mean_surface_distance",
            "surface_dice",
            "area_weighted_surface_dice",
            "volume_error",
        ],
        "Lesion-wise detection": [
            *(f"lesions/{key}" for key in _LESION_COLUMNS),
            "lesion_sensitivity",
            "lesion_precision",
            "lesion_f1",
        ],
    },
    "mae": {"Intensity": ["cases", "mae", "psnr", "ssim"]},
}
"""For each primary metric, the columns of each table. A table fits the width of a printed page."""
_COLUMN_TITLES = {
    **_CASE_COLUMNS,
    **{f"lesions/{key}": title for key, title in _LESION_COLUMNS.items()},
    **{metric: info.title for metric, info in METRICS.items()},
}
_MONTH_PATTERN = "(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)"
_UNSAFE_CELL_PATTERN = re.compile(
    r"(?is)\s*[=+\-@].*|[\t\r].*|(?![1-9]\d{0,10}$)[\d.][\d\s.,:/e%+-]*|true|false"
    rf"|\d+[ /-]?{_MONTH_PATTERN}[ /-]?\d*|{_MONTH_PATTERN}[ /-]?\d+"
)
"""Text that a spreadsheet would run as a formula, or convert to a number, a date or a boolean."""


def build_report_tables(results: Results, subset: str) -> dict[str, Table]:
    """Return the tables with all scores of each label and their intervals, by title."""
    return {
        title: _build_label_table(results, subset, columns, include_intervals=True)
        for title, columns in _REPORT_COLUMNS[results["metric"]].items()
    }


def build_console_tables(results: Results, subset: str) -> list[Table]:
    """Return tables for 80 columns: the mean of each metric, and the main scores of each label."""
    rows = [
        [METRICS[metric].title, _format_spread(estimate), _format_interval(estimate)]
        for metric, estimate in results[subset]["overall"].items()
    ]
    tables: list[Table] = [(["metric", "mean ± SD", "95% CI"], rows)]
    if results["metric"] == "dice":
        columns = [*_CASE_COLUMNS, "dice", "hd95"]
        tables.append(_build_label_table(results, subset, columns, include_intervals=False))
    return tables


def build_comparison_table(results: Results, metrics: Sequence[str]) -> Table:
    rows = []
    for metric in metrics:
        for title, row in _iter_label_rows(results, "comparison"):
            estimate = row[metric]
            difference = f"{format_score(estimate['mean'])} {_format_interval(estimate)}".strip()
            test_result = estimate["better"], estimate["worse"], f"{estimate['p']:.2g}"
            rows.append([title, METRICS[metric].title, difference, *test_result])
    return ["label", "metric", "difference [95% CI]", "better", "worse", "p"], rows


def build_case_mean_table(results: Results) -> Table:
    rows_by_case = results["cases"]
    metrics = [metric for metric in METRICS if any(metric in row for row in rows_by_case.values())]
    rows = []
    for case, row in rows_by_case.items():
        means = (compute_macro_mean([row.get(metric, {})]) for metric in metrics)
        rows.append([case, "yes" if row["trained_on"] else "", *map(format_score, means)])
    return ["case", "trained on", *(METRICS[metric].title for metric in metrics)], rows


def build_csv_table(results: Results) -> Table:
    """Return a full-precision row for each case and label. A case without labels has one row."""
    column_keys = dict.fromkeys(key for row in results["cases"].values() for key in row)
    metrics = [key for key in column_keys if key != "trained_on"]
    flags, rows = {}, []
    for case, row in results["cases"].items():
        flags = {"trained_on": row["trained_on"]}
        if results["inputs_read_target"]:
            flags["inputs_read_target"] = True
        if results.get("selected_on_cases"):
            flags["after_selection"] = not row["trained_on"]
        case_cell = f"'{case}" if _UNSAFE_CELL_PATTERN.fullmatch(case) else case
        for label in row[results["metric"]] or [""]:
            scores = (row.get(metric, {}).get(label, "") for metric in metrics)
            rows.append([case_cell, label, *flags.values(), *scores])
    return ["case", "label", *flags, *metrics], rows


def format_label(results: Results, label: str) -> str:
    return f"{label} {results['label_names'].get(label, '')}".strip()


def format_score(score: float | None) -> str:
    return _UNDEFINED if score is None else f"{score:.{_count_decimals(score)}f}"


def _build_label_table(
    results: Results, subset: str, columns: Sequence[str], include_intervals: bool
) -> Table:
    def format_cell(row: Results, column: str) -> Any:
        if column in METRICS:
            estimate = row.get(column)  # It is absent if no case has a score.
            interval = _format_interval(estimate) if estimate and include_intervals else ""
            return f"{_format_spread(estimate)}\n{interval}".strip() if estimate else _UNDEFINED
        section, _, key = column.rpartition("/")
        value = (row.get(section, {}) if section else row).get(key, "")
        return value if isinstance(value, int | str) else format_score(value)

    rows = [
        [title, *(format_cell(row, column) for column in columns)]
        for title, row in _iter_label_rows(results, subset)
    ]
    return ["label", *(_COLUMN_TITLES[column] for column in columns)], rows


def _iter_label_rows(results: Results, section_key: str) -> Iterator[tuple[str, Results]]:
    """Yield a title and a row for each label and region, after the mean of each kind."""
    section = results[section_key]
    regions = [label for label in section["labels"] if label.startswith(REGION_PREFIX)]
    if len(section["labels"]) > 1:
        yield "mean", {"cases": section["cases"], **section["overall"]}
    for label, row in section["labels"].items():
        if len(regions) > 1 and label == regions[0]:
            yield "mean of regions", {"cases": section["cases"], **section["region_overall"]}
        yield format_label(results, label), row


def _format_spread(estimate: Results) -> str:
    """Format the mean and the standard deviation with the same number of decimals."""
    mean, deviation = estimate["mean"], estimate["std"]
    suffix = "" if deviation is None else f" ± {deviation:.{_count_decimals(mean)}f}"
    return format_score(mean) + suffix


def _format_interval(estimate: Results) -> str:
    return f"[{', '.join(map(format_score, estimate['ci95']))}]" if estimate["ci95"] else ""


def _count_decimals(score: float) -> int:
    return 3 if abs(score) < 1 else 2 if abs(score) < 100 else 1
