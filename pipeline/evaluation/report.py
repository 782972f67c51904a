"""The output of `evaluate`: metrics.json, metrics.csv, report.html and the printed summary."""

import csv
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from pipeline.core.errors import PipelineError
from pipeline.evaluation.figures import render_distributions
from pipeline.evaluation.pages import render_page
from pipeline.evaluation.statistics import RESAMPLE_COUNT
from pipeline.evaluation.tables import (
    Results,
    build_case_mean_table,
    build_comparison_table,
    build_console_tables,
    build_csv_table,
    build_report_tables,
    format_label,
)
from pipeline.io.files import read_json, write_atomically
from pipeline.io.paths import is_uri
from pipeline.metrics.base import INPUTS_READ_TARGET, METRICS, compute_macro_mean
from pipeline.metrics.lesions import MIN_LESION_IOU
from pipeline.runtime.console import log_table

logger = logging.getLogger(__name__)

REPORT_FILES = ("metrics.json", "metrics.csv", "report.html")
_SUBSET_TITLES = {"held_out": "held-out cases", "trained_on": "cases the model trained on"}
_PLOTTED_METRICS = ("dice", "hd95", "surface_dice", "mae", "psnr", "ssim")
_MAX_PLOTTED_LABELS = 200


def check_replaceable(directory: Path, paths: Sequence[str], overwrite: bool) -> None:
    """Reject replacing another program's files, or scores that cannot be recomputed.

    Args:
        directory: The output directory.
        paths: The absolute paths of the predictions and the reference that this run scores.
        overwrite: Whether any file may be replaced.
    """
    existing_paths = [directory / name for name in REPORT_FILES if (directory / name).exists()]
    if subdirectories := [path for path in existing_paths if path.is_dir()]:
        raise PipelineError(f"{subdirectories[0]} is a directory. Choose another --output.")
    if overwrite or not existing_paths:
        return
    existing_results = None
    with suppress(PipelineError):
        existing_results = read_json(directory / REPORT_FILES[0])
    if not (isinstance(existing_results, dict) and "reference_group" in existing_results):
        raise PipelineError(
            f"{existing_paths[0]} was not created by this command. Choose another --output."
        )
    if "paths" in existing_results:
        local_paths = [path for path in existing_results["paths"] if not is_uri(path)]
        missing_paths = [path for path in local_paths if not Path(path).exists()]
    else:  # Version 0.1.0 recorded only the name of the predictions.
        missing_paths = list({existing_results["predictions"]} - {Path(paths[0]).name})
    if missing_paths:
        raise PipelineError(
            f"{directory} has scores that cannot be computed again, because {missing_paths[0]} "
            "was not found. Choose another --output, or pass -y to replace them."
        )


def write_report(
    directory: Path,
    results: Results,
    overlays: Mapping[str, bytes],
    learning_curves: bytes | None = None,
) -> None:
    """Write all three files before replacing any, so that a failure modifies none of them.

    Args:
        directory: The output directory.
        results: The content of metrics.json. Its optional key `selected_on_cases` lists what was
            selected on the held-out cases, whose scores are then marked as after selection.
        overlays: The PNG overlay of each case that `select_examples` returns.
        learning_curves: The PNG of the learning curves of the run that made the predictions.
    """
    html = _render_html(results, overlays, learning_curves)
    header, rows = build_csv_table(results)
    with ExitStack() as stack:
        contexts = (write_atomically(directory / name) for name in REPORT_FILES)
        json_path, csv_path, html_path = map(stack.enter_context, contexts)
        json_path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        with csv_path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([header, *rows])
        html_path.write_text(html, encoding="utf-8", errors="replace")


def log_summary(directory: Path, results: Results) -> None:
    """Log the summary tables, the comparison and the notes."""
    metric = results["metric"]
    for subset in reversed(_SUBSET_TITLES):
        if (summary := results[subset])["overall"]:
            for table in build_console_tables(results, subset):
                log_table(*table)
            title, description = METRICS[metric].title, _describe_subset(results, subset)
            for key, scope in (("overall", ""), ("region_overall", " over regions")):
                if estimate := summary.get(key, {}).get(metric):
                    bounds = estimate["ci95"]
                    ci_text = f" (95% CI {bounds[0]:.4f} to {bounds[1]:.4f})" if bounds else ""
                    message_args = title, scope, estimate["mean"], description, ci_text
                    logger.info("Mean %s%s %.4f on %s%s", *message_args)
    if (comparison := results.get("comparison")) and comparison["overall"]:
        names = results["predictions"], comparison["against"]
        message = "%s minus %s, on the %d cases that neither trained on%s:"
        logger.info(message, *names, comparison["cases"], _describe_selection(results))
        log_table(*build_comparison_table(results, [metric]))
    for note in results["notes"]:
        logger.warning("Note: %s", note)
    group, file_names = results["reference_group"], ", ".join(REPORT_FILES)
    logger.info("Scored against %s. Wrote %s in %s", group, file_names, directory)


def select_examples(results: Results) -> list[tuple[str, str, float]]:
    """Return the title, name and score of the worst, the median and the best case.

    The examples are selected from the held-out cases, if there are any.
    """
    metric, is_trained_on = results["metric"], not results["held_out"]["cases"]
    scores = {
        case: mean
        for case, row in results["cases"].items()
        if row["trained_on"] == is_trained_on
        if (mean := compute_macro_mean([row[metric]])) is not None
    }
    ranking = sorted(scores, key=scores.__getitem__, reverse=not METRICS[metric].perfect_value)
    ranks = {"Worst": 0, "Median": len(ranking) // 2, "Best": -1}
    if len(ranking) < 3:
        ranks = [{}, {"The only case": 0}, {"Worst": 0, "Best": 1}][len(ranking)]
    return [(title, ranking[rank], scores[ranking[rank]]) for title, rank in ranks.items()]


def _render_html(
    results: Results, overlays: Mapping[str, bytes], learning_curves: bytes | None
) -> str:
    subset_sections = []
    for subset in _SUBSET_TITLES:
        if (summary := results[subset])["overall"]:
            is_trained_on = subset == "trained_on"
            rows = [row for row in results["cases"].values() if row["trained_on"] == is_trained_on]
            metrics = [metric for metric in _PLOTTED_METRICS if metric in summary["overall"]]
            labels = list(summary["labels"])[:_MAX_PLOTTED_LABELS]
            label_titles = {label: format_label(results, label) for label in labels}
            tables = build_report_tables(results, subset)
            png = render_distributions(rows, metrics, label_titles)
            subset_sections.append((_describe_subset(results, subset), tables, png))
    comparison = results.get("comparison")
    return render_page(
        "report.html",
        results=results,
        subsets=subset_sections,
        selection=_describe_selection(results),
        comparison_table=comparison and build_comparison_table(results, comparison["overall"]),
        learning_curves=learning_curves,
        examples=select_examples(results),
        overlays=overlays,
        metric_title=METRICS[results["metric"]].title,
        case_table=build_case_mean_table(results),
        resample_count=RESAMPLE_COUNT,
        min_lesion_iou=MIN_LESION_IOU,
    )


def _describe_subset(results: Results, subset: str) -> str:
    """Return a heading such as "40 held-out cases from 20 patients"."""
    case_count, patient_count = results[subset]["cases"], results[subset]["patients"]
    patient_text = f" from {patient_count} patients" if patient_count < case_count else ""
    selection = _describe_selection(results) if subset == "held_out" else ""
    annotation = f" ({INPUTS_READ_TARGET})" if results["inputs_read_target"] else ""
    return f"{case_count} {_SUBSET_TITLES[subset]}{patient_text}{selection}{annotation}"


def _describe_selection(results: Results) -> str:
    """Return a suffix such as ", after selection of mirroring", or "" if nothing was selected."""
    if not (names := results.get("selected_on_cases")):
        return ""
    name_list = f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
    return f", after selection of {name_list}"
