"""The last stage of a run, which selects the component filters and the mirror axes of its model.

docs/postprocessing.md states the rules and their cost.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from pipeline.core.volume import Volume
from pipeline.data.laterality import detect_laterality
from pipeline.data.patches import get_singleton_axes
from pipeline.inference.postprocessing import ComponentTable
from pipeline.metrics.base import METRICS, LabelScores, compute_macro_mean
from pipeline.models.model_file import ModelFile
from pipeline.strategies import Member
from pipeline.tasks import create_task
from pipeline.training.case_scoring import (
    CasesByMembers,
    CaseScorer,
    ScoresByCase,
    log_selection_failure,
)
from pipeline.training.filter_search import CaseComponents, FilterSearch, analyze_reference
from pipeline.training.score_comparison import ScoreComparison, iter_chunks

logger = logging.getLogger(__name__)

_MIN_PATIENT_COUNT = 10
# Each mirror axis doubles the prediction time. These are its minimum gains.
_MIN_MIRROR_DICE_GAIN, _MIN_MIRROR_ERROR_REDUCTION = 0.005, 0.02


class TuningResult(NamedTuple):
    """A model with its selected settings, and the held-out scores that selected them."""

    model: ModelFile
    scores: ScoresByCase


def tune_ensemble(
    scorer: CaseScorer, model: ModelFile, cases_by_members: CasesByMembers
) -> TuningResult | None:
    """Select filters and mirror axes for `model`, which has none. Every rank must call this.

    Args:
        scorer: The scorer of the run.
        model: All members of the run, with their windows.
        cases_by_members: The held-out cases, by the indices of the members that predict them.

    Returns:
        The selection, or None if no setting was selected.
    """
    cases_by_members = _exclude_test_cases(scorer.ensemble.members, cases_by_members)
    patients = scorer.ensemble.study.patients
    held_out_patients = {patients[case] for cases in cases_by_members.values() for case in cases}
    if len(held_out_patients) >= _MIN_PATIENT_COUNT and scorer.has_reference(model):
        with log_selection_failure(
            "has no component filters or mirroring, because their selection failed"
        ):
            return _EnsembleTuner(scorer, model, cases_by_members).tune_model()
    return None


def _exclude_test_cases(
    members: Sequence[Member], cases_by_members: CasesByMembers
) -> CasesByMembers:
    """Exclude the cases that are in no split, unless a member has no validation cases.

    Training has not used them, so they remain an unbiased test set of the final model.
    """
    if not all(member.validation for member in members):
        return cases_by_members
    split_cases = {case for member in members for case in (*member.train, *member.validation)}
    return {
        indices: [case for case in cases if case in split_cases]
        for indices, cases in cases_by_members.items()
    }


class _EnsembleTuner:
    def __init__(
        self, scorer: CaseScorer, model: ModelFile, cases_by_members: CasesByMembers
    ) -> None:
        self._scorer = replace(scorer, should_share_errors=True)
        self._model, self._cases_by_members = model, cases_by_members
        self._cases = [case for cases in cases_by_members.values() for case in cases]
        self._ensemble, self._dataset = scorer.ensemble, model.signature.dataset
        self._target, self._task = self._dataset.target, create_task(self._dataset.target)
        self._metric = METRICS[self._task.metrics.primary_metric]
        self._reference_group = self._ensemble.chains[self._target.group].source_group

    def tune_model(self) -> TuningResult | None:
        # The filters come first, so that mirroring is not selected for errors that they remove.
        config = self._ensemble.config.Trainer
        mirror_axes = self._list_mirror_candidates() if config.tune_mirroring else []
        if config.tune_postprocessing and self._can_select_filters():
            selection = self._select_filters()
        elif mirror_axes:
            scores = self._score_cases(self._model, self._cases)
            selection = TuningResult(self._model, scores)
        else:
            return None
        for axis in mirror_axes:
            selection = self._try_mirror_axis(selection, axis)
        signature = selection.model.signature
        if signature.component_filters or signature.mirror_axes:
            return selection
        logger.info("No post-processing or mirroring was selected on the held-out cases.")
        return None

    def _can_select_filters(self) -> bool:
        if self._task.role != "label":
            return False
        references = self._ensemble.case_index.open_volumes(self._reference_group).values()
        # A filter could remove a structure without lowering the score of a case that omits it.
        if has_undrawn_labels := any(volume.undrawn_labels for volume in references):
            logger.info("Component filters are not tried, because some structures are not drawn.")
        return not has_undrawn_labels

    def _select_filters(self) -> TuningResult:
        analyze_case = partial(CaseComponents.from_volumes, target=self._target)
        cases = self._map_predictions("Selecting filters", self._model, self._cases, analyze_case)
        patients = self._ensemble.study.patients
        search = FilterSearch(cases, patients, self._target, cache(self._analyze_references))
        filters = search.select_filters()
        baseline_scores, scores = (
            {name: case.compute_dice(case_filters, self._target) for name, case in cases.items()}
            for case_filters in ([], filters)
        )
        if filters:
            self._log_selection(self._dataset.describe_filters(filters), baseline_scores, scores)
        model = self._model.replace_settings(component_filters=filters)
        return TuningResult(model, scores)

    def _analyze_references(self) -> list[ComponentTable]:
        def analyze_case(case: str) -> ComponentTable:
            reference = self._ensemble.case_index.open_volume(case, self._reference_group)
            return analyze_reference(reference, self._target)

        cases = self._ensemble.study.cases
        return list(self._scorer.map_cases("Checking references", cases, analyze_case).values())

    def _list_mirror_candidates(self) -> list[int]:
        """Return the axes of the patch from x to z, or none if a label has a laterality."""
        is_segmentation = self._task.role == "label"
        groups = [
            group for group, source in self._dataset.sources.items() if source.role == "label"
        ]
        label_maps = {
            group: list(self._ensemble.case_index.open_volumes(group, skip_missing=True).values())
            for group in [self._reference_group] * is_segmentation + groups
        }
        label_names = self._dataset.label_names.values() if is_segmentation else ()
        # A flip of any axis reverses the handedness of the anatomy.
        if reason := detect_laterality(label_maps, label_names):
            logger.info("Mirroring is not tried, because %s.", reason)
            return []
        return [axis for axis in (2, 1, 0) if axis not in get_singleton_axes(self._dataset.patch)]

    def _try_mirror_axis(self, selection: TuningResult, axis: int) -> TuningResult:
        """Return `selection` with the mirror axis `axis` if that has a clear gain."""
        mirror_axes = sorted([*selection.model.signature.mirror_axes, axis])
        model = selection.model.replace_settings(mirror_axes=mirror_axes)
        min_gain, scores = _MIN_MIRROR_DICE_GAIN, dict[str, LabelScores]()
        if not self._metric.perfect_value:
            mean_error = compute_macro_mean(selection.scores.values()) or 0
            min_gain = _MIN_MIRROR_ERROR_REDUCTION * mean_error
        comparison = ScoreComparison(selection.scores, scores, self._metric)
        for chunk in iter_chunks(self._cases):
            scores.update(self._score_cases(model, chunk))
            if not comparison.may_improve(min_gain):
                logger.debug("Rejected the mirror axes %s after %d cases", mirror_axes, len(scores))
                return selection
        if not comparison.is_significant(self._ensemble.study.patients):
            return selection
        description = f"mirroring along {'zyx'[axis]}, which doubles the prediction time"
        self._log_selection(description, selection.scores, scores)
        return TuningResult(model, scores)

    def _score_cases(self, model: ModelFile, cases: Sequence[str]) -> ScoresByCase:
        """Return the scores of `cases` with the mirror axes and the filters of `model`."""

        def score_case(prediction: Volume, reference: Volume) -> LabelScores:
            target, metrics = self._target, self._task.metrics
            if self._task.role == "label":
                case = CaseComponents.from_volumes(prediction, reference, target)
                return case.compute_dice(model.signature.component_filters, target)
            pair = metrics.align_volumes(prediction, reference, target.scoring)
            return metrics.compute_primary_metric(pair)

        return self._map_predictions("Selecting mirroring", model, cases, score_case)

    def _map_predictions[T](
        self,
        title: str,
        model: ModelFile,
        cases: Sequence[str],
        function: Callable[[Volume, Volume], T],
    ) -> dict[str, T]:
        """Call `function` on each case's reference and its prediction by the held-out members."""
        results: dict[str, T] = {}
        for indices, held_out_cases in self._cases_by_members.items():
            if member_cases := [case for case in held_out_cases if case in cases]:
                members = model.select_members(indices)
                results |= self._scorer.map_predictions(title, members, member_cases, function)[0]
        return results

    def _log_selection(
        self, description: str, baseline_scores: ScoresByCase, scores: ScoresByCase
    ) -> None:
        logger.info(
            "Selected %s. The %s on %d held-out cases is %.4f before and %.4f after selection.",
            description,
            self._metric.title,
            len(scores),
            *(compute_macro_mean(row.values()) or 0 for row in (baseline_scores, scores)),
        )
