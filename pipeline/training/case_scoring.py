"""Scores full held-out cases with the code of `predict`."""

import logging
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import (
    USER_ERRORS,
    PipelineError,
    add_error_context,
    format_exception,
    format_names,
)
from pipeline.core.volume import Volume
from pipeline.data.memory_plan import MemoryBudget
from pipeline.inference.predictor import CasePredictor, PredictionSettings
from pipeline.io.formats.base import ScratchVolume
from pipeline.metrics.base import INPUTS_READ_TARGET, METRICS, LabelScores, compute_macro_mean
from pipeline.models.model_file import ModelFile
from pipeline.runtime.console import create_progress_bar, log_table
from pipeline.runtime.distributed import all_gather_object, get_rank, get_world_size
from pipeline.runtime.signals import StopFlag
from pipeline.strategies import Member
from pipeline.strategies.ensemble import Ensemble
from pipeline.tasks import create_task
from pipeline.tasks.base import PRIMARY_OUTPUT
from pipeline.training.checks import is_target_in_inputs
from pipeline.training.prediction_cache import CachingPredictor

logger = logging.getLogger(__name__)

type ScoresByCase = dict[str, LabelScores]
type CasesByMembers = Mapping[tuple[int, ...], Sequence[str]]
"""Held-out cases, by the indices of all members that were not trained on their patient."""
# The key in scores.json of the row for the cases that only some members predict.
_ROW_NAME_BY_STRATEGY = {"kfold": "out of fold", "bootstrap": "out of bag"}


class SharedError(PipelineError):
    """An operation failed on some rank. Every rank raises this error, so they can all continue."""


@contextmanager
def share_errors() -> Iterator[None]:
    """Wait for all ranks, and raise a `SharedError` on each if the block raised on any of them.

    The block must contain no collective operation.
    """
    message = ""
    try:
        yield
    except Exception as error:
        message = (isinstance(error, USER_ERRORS) and str(error)) or format_exception(error)
    if message := max(all_gather_object(message)):
        raise SharedError(message)


@contextmanager
def log_selection_failure(consequence: str) -> Iterator[None]:
    """Replace a `SharedError` by a warning, because the model is valid without a selection."""
    try:
        yield
    except SharedError as error:
        logger.warning("Note: the model %s. %s", consequence, error)


@dataclass
class CaseScorer:
    """Scores models on full cases. The cases are sharded, so every rank must call each method.

    Attributes:
        ensemble: The run whose cases are scored.
        device: The device of this rank.
        scratch_directory: The directory for intermediate results that exceed the memory budget.
        cache_directory: The directory in which predictions are cached, or None to cache none.
        should_share_errors: Whether an exception in a case becomes a `SharedError`.
    """

    ensemble: Ensemble
    device: torch.device
    scratch_directory: Path
    cache_directory: Path | None = None
    should_share_errors: bool = False
    _logged_warnings: set[str] = field(default_factory=set)

    def compute_validation_metrics(
        self, member: Member, model: ModelFile, stop_flag: StopFlag
    ) -> dict[str, float]:
        """Return the mean score on the member's validation cases, keyed by its name in the logs."""
        cases = self._filter_cases(model, member.validation)
        case_scores, _ = self.score_cases(model, cases, stop_flag)
        mean_score = compute_macro_mean(case_scores.values())
        metric_name = f"validation/case_{_get_primary_metric(model)}"
        return {} if mean_score is None else {metric_name: mean_score}

    def list_held_out_cases(self, member: Member, model: ModelFile) -> list[str]:
        """Return the member's validation cases or, without any, those of all held-out patients."""
        study = self.ensemble.study
        related_cases = study.get_related_cases(member.train)
        cases = member.validation or study.exclude_cases(study.cases, related_cases)
        return self._filter_cases(model, cases)

    def group_held_out_cases(self, model: ModelFile) -> CasesByMembers:
        """Return the held-out cases of the final `model`, even if they have no reference."""
        ensemble, all_indices = self.ensemble, range(len(model.states))
        training_cases = (ensemble.get_member(index).train for index in all_indices)
        excluded_cases = list(map(ensemble.study.get_related_cases, training_cases))
        candidates: dict[tuple[int, ...], list[str]] = {}
        for case in ensemble.study.cases:
            if indices := tuple(
                index for index in all_indices if case not in excluded_cases[index]
            ):
                candidates.setdefault(indices, []).append(case)
        return {
            indices: cases
            for indices in sorted(candidates, key=len)
            if (
                cases := self._exclude_pretraining_cases(
                    model.select_members(indices), candidates[indices]
                )
            )
        }

    def summarize_ensemble(
        self,
        model: ModelFile,
        member_scores: Sequence[ScoresByCase],
        cases_by_members: CasesByMembers,
    ) -> dict[str, Any]:
        """Return the content of scores.json, given the result of `group_held_out_cases`."""
        ensemble, member_count = self.ensemble, len(model.states)
        if not self.has_reference(model):  # An earlier release may have stored invalid scores.
            member_scores, cases_by_members = [], {}
        rows = {f"member {index}": scores for index, scores in enumerate(member_scores)}
        strategy_type = ensemble.config.strategy.strategy_type
        partial_row_name = _ROW_NAME_BY_STRATEGY.get(strategy_type, "out of sample")
        for indices, cases in cases_by_members.items() if member_count > 1 else ():
            cached_scores = member_scores[indices[0]] if len(indices) == 1 else {}
            unscored_cases = [case for case in cases if case not in cached_scores]
            scores, _ = self.score_cases(model.select_members(indices), unscored_cases)
            scores |= {case: cached_scores[case] for case in cases if case in cached_scores}
            row_name = "ensemble" if len(indices) == member_count else partial_row_name
            rows.setdefault(row_name, {}).update(scores)
        return {
            "metric": _get_primary_metric(model),
            "inputs_read_target": is_target_in_inputs(model.signature, ensemble.chains),
            "rows": {name: summarize_scores(row) for name, row in rows.items() if row},
        }

    def log_summary(self, summary: Mapping[str, Any]) -> None:
        """Log the result of `summarize_ensemble` as a table."""
        member_term = self.ensemble.member_term
        annotation = f" ({INPUTS_READ_TARGET})" if summary["inputs_read_target"] else ""
        rows = []
        for row_name, row in summary["rows"].items():
            mean_text = "no labels" if row["mean"] is None else f"{row['mean']:.4f}"
            rows.append([row_name.replace("member", member_term), len(row["cases"]), mean_text])
        if rows:
            title = METRICS[summary["metric"]].title
            log_table(["", "held-out cases", f"whole-case {title}{annotation}"], rows)

    def score_cases(
        self, model: ModelFile, cases: Sequence[str], stop_flag: StopFlag | None = None
    ) -> tuple[ScoresByCase, int]:
        """Return the scores of `cases`, and the number of voxels that the networks received."""
        target = model.signature.dataset.target
        metrics = create_task(target).metrics

        def score_case(prediction: Volume, reference: Volume) -> LabelScores:
            volume_pair = metrics.align_volumes(prediction, reference, target.scoring)
            return metrics.compute_primary_metric(volume_pair)

        return self.map_predictions("Scoring cases", model, cases, score_case, stop_flag)

    def map_predictions[T](
        self,
        title: str,
        model: ModelFile,
        cases: Sequence[str],
        function: Callable[[ScratchVolume, Volume], T],
        stop_flag: StopFlag | None = None,
    ) -> tuple[dict[str, T], int]:
        """Call `function` on the prediction before post-processing and the reference of each case.

        Returns:
            The results of all ranks, and the number of voxels that the networks received.
        """
        if not cases:
            return {}, 0
        ensemble, dataset = self.ensemble, model.signature.dataset
        # A rank on another machine has no run directory yet.
        self.scratch_directory.mkdir(parents=True, exist_ok=True)
        reference_group = ensemble.chains[dataset.target.group].source_group
        groups, predictor = (*dataset.sources, reference_group), self.create_predictor(model)

        def process_case(case: str) -> T:
            volumes = {group: ensemble.case_index.open_volume(case, group) for group in groups}
            with (
                predictor.open_case(case, volumes, self.scratch_directory) as open_case,
                predictor.predict_case(open_case) as outputs,
            ):
                return function(outputs[PRIMARY_OUTPUT], volumes[reference_group])

        results = self.map_cases(title, cases, process_case, stop_flag)
        return results, sum(all_gather_object(predictor.voxel_count))

    def create_predictor(self, model: ModelFile) -> CasePredictor:
        """Return a predictor that has the default options of `predict`, on this rank's device."""
        budget = MemoryBudget.from_config(self.ensemble.config.Trainer.Dataset)
        settings = PredictionSettings(max_cache_bytes=budget.usable_bytes // 8)
        resolver = self.ensemble.resolver
        if self.cache_directory is None:
            return CasePredictor([(model, resolver)], self.device, settings)
        return CachingPredictor(model, resolver, self.device, settings, self.cache_directory)

    def map_cases[T](
        self,
        title: str,
        cases: Sequence[str],
        function: Callable[[str], T],
        stop_flag: StopFlag | None = None,
    ) -> dict[str, T]:
        """Call `function` on this rank's shard of `cases`, and return the results of all ranks."""
        local_cases, local_results = cases[get_rank() :: get_world_size()], {}
        error_context = share_errors() if self.should_share_errors else nullcontext()
        with error_context, create_progress_bar() as progress_bar:
            task_id = progress_bar.add_task(title, total=len(local_cases), detail="")
            for case in local_cases:
                if stop_flag and stop_flag.signal:
                    break
                with add_error_context(f"case {case}"):
                    local_results[case] = function(case)
                progress_bar.advance(task_id)
        return dict(sorted(ChainMap(*all_gather_object(local_results)).items()))

    def has_reference(self, model: ModelFile) -> bool:
        """Return whether the target's source group has the role of a prediction, and warn if not.

        If a transform chain changes the role, for example by thresholding an image, no stored
        volume is comparable with a prediction.
        """
        ensemble, target = self.ensemble, model.signature.dataset.target
        group, target_role = ensemble.chains[target.group].source_group, create_task(target).role
        source_role = ensemble.case_index.open_volume(ensemble.study.cases[0], group).role
        if source_role != target_role:
            self._warn_once(
                f"Full cases are not scored: the target {target.group} has the role {target_role}, "
                f"but its source group {group} has the role {source_role}. To compute or monitor "
                f"case scores, prepare the target as a source group with the role {target_role}."
            )
        return source_role == target_role

    def _filter_cases(self, model: ModelFile, cases: Sequence[str]) -> list[str]:
        """Return the cases on which `model` has a valid score, and warn about the others."""
        is_scored = bool(cases) and self.has_reference(model)
        return self._exclude_pretraining_cases(model, cases) if is_scored else []

    def _exclude_pretraining_cases(self, model: ModelFile, cases: Sequence[str]) -> list[str]:
        """Return `cases` minus those whose patient was used to train the initial weights."""
        ensemble, training_keys = self.ensemble, model.signature.dataset.collect_training_keys()
        if excluded_cases := ensemble.find_seen_cases(cases, training_keys):
            case_names = format_names(excluded_cases)
            self._warn_once(f"Not scored (patients used to train initial_weights): {case_names}")
        return ensemble.study.exclude_cases(cases, excluded_cases)

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning("%s", message)


def summarize_scores(scores: ScoresByCase) -> dict[str, Any]:
    """Return one row of scores.json."""
    return {"mean": compute_macro_mean(scores.values()), "cases": dict(sorted(scores.items()))}


def _get_primary_metric(model: ModelFile) -> str:
    return create_task(model.signature.dataset.target).metrics.primary_metric
