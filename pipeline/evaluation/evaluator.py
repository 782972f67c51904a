"""The scoring of matched cases, for `evaluate` and for the validation predictions of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError, format_case_errors
from pipeline.evaluation.figures import render_overlay
from pipeline.evaluation.input_checks import check_same_inputs
from pipeline.evaluation.matching import MatchedCases
from pipeline.evaluation.report import log_summary, select_examples, write_report
from pipeline.evaluation.statistics import compare_metrics, summarize_metrics
from pipeline.metrics.base import CaseMetrics, MetricOptions
from pipeline.runtime.executors import ProgressCallback, ThreadExecutor

_DEFAULT_TOLERANCE = 1.0


@dataclass(frozen=True)
class Evaluator:
    """Scores one set of predictions. The optional fields are the options of `evaluate`."""

    match: MatchedCases
    output_directory: Path
    mask: str | None = None
    tolerance: float | None = None
    data_range: float | None = None
    allow_other_inputs: bool = False
    allow_edited: bool = False

    def compute_results(
        self, paths: Sequence[str], baseline: MatchedCases | None = None
    ) -> dict[str, Any]:
        """Return the content of metrics.json.

        Args:
            paths: The absolute paths of the predictions, the reference and the baseline.
            baseline: A second set of predictions, for a paired comparison.

        Raises:
            PipelineError: If any case cannot be scored.
        """
        match = self.match
        matched_sets = [match, baseline] if baseline else [match]
        notes = [note for entry in matched_sets for note in entry.iter_warnings(self.allow_edited)]
        self.output_directory.mkdir(parents=True, exist_ok=True)
        tolerance = self.tolerance or _DEFAULT_TOLERANCE
        options = MetricOptions(match.scoring.regions, tolerance, self.data_range)
        case_scores = self._score_cases(match, options)
        metric, patient_by_case = match.metrics.primary_metric, match.patients.patient_by_case
        training_cases, patients = set(match.patients.training_cases), {*patient_by_case.values()}

        def select_subset(names: Sequence[str]) -> tuple[list[CaseMetrics], list[Any]]:
            return [case_scores[case] for case in names], [patient_by_case[case] for case in names]

        results: dict[str, Any] = {
            "metric": metric,
            "predictions": Path(paths[0]).name,
            "reference_group": match.reference_group,
            "settings": {"mask": self.mask, "tolerance": tolerance, "data_range": self.data_range},
            "notes": notes,
            "paths": list(paths),
            "inputs_read_target": any(entry.inputs_read_target for entry in matched_sets),
            "label_names": match.label_names,
            "patients": sorted(list(names) for names in patients if len(names) > 1),
        }
        if match.manifest and match.manifest.selected_on_cases:
            results["selected_on_cases"] = match.manifest.selected_on_cases
        for subset, is_trained_on in (("held_out", False), ("trained_on", True)):
            names = [case for case in case_scores if (case in training_cases) == is_trained_on]
            results[subset] = summarize_metrics(*select_subset(names), metric)
        case_flags = {case: {"trained_on": case in training_cases} for case in case_scores}
        results["cases"] = {case: {**case_flags[case], **row} for case, row in case_scores.items()}
        if baseline:
            baseline_scores = self._score_cases(baseline, options)
            rows, row_patients = select_subset(names := baseline.held_out_cases)
            baseline_rows = [baseline_scores[case] for case in names]
            comparison = compare_metrics(rows, baseline_rows, row_patients, metric)
            results["comparison"] = {"against": baseline.name} | comparison
        return results

    def write_results(
        self, results: Mapping[str, Any], learning_curves: bytes | None = None
    ) -> None:
        """Write metrics.json, metrics.csv and report.html, and log the summary."""
        overlays, directory = {}, self.output_directory
        for _, case, _ in select_examples(results):
            with (
                self.match.open_pair(case, self.mask, directory) as pair,
                self.match.open_background_image(case, directory) as background,
            ):
                overlays[case] = render_overlay(pair, background)
        write_report(directory, results, overlays, learning_curves)
        log_summary(directory, results)

    def _score_cases(self, match: MatchedCases, options: MetricOptions) -> dict[str, CaseMetrics]:
        def score_case(case: str, report_progress: ProgressCallback) -> CaseMetrics:
            if not self.allow_other_inputs:
                check_same_inputs(match, case, self.output_directory)
            with match.open_pair(case, self.mask, self.output_directory) as pair:
                metrics = match.metrics.compute_metrics(pair, options)
            report_progress(1)
            return metrics

        # The cases are scored sequentially, because the metrics of each use several threads.
        executor = ThreadExecutor()
        case_results = executor.map_cases("Evaluating", match.cases, score_case, worker_count=1)
        if case_results.errors:
            summary = f"in {match.predictions.path} could not be scored, so nothing was written"
            raise PipelineError(format_case_errors(case_results.errors, summary))
        return case_results.results
