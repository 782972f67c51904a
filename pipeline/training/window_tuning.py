"""The last stage of a member's training, which selects its windows and scores it with them."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pipeline.core.geometry import Box
from pipeline.core.volume import compute_label_values
from pipeline.inference.foreground import CellMap
from pipeline.inference.inputs import Preprocessor, WindowReader
from pipeline.inference.members import MemberNetworks
from pipeline.inference.probing import NetworkProbe
from pipeline.metrics.base import METRICS, compute_macro_mean
from pipeline.models.model_file import ModelFile, WindowSettings, merge_models
from pipeline.strategies import Member
from pipeline.tasks import create_task
from pipeline.training.case_scoring import CaseScorer, ScoresByCase, log_selection_failure
from pipeline.training.window_search import CaseSurvey, WindowSearch
from pipeline.transforms.views import resample_mask

logger = logging.getLogger(__name__)

_MIN_CASE_COUNT, _MAX_SURVEYED_TRAINING_CASES = 2, 32
# These limit the size of an enlarged window, and thereby the memory of a forward pass.
_MAX_WINDOW_VOXELS, _MAX_OUTPUT_VALUES = 1 << 19, 1 << 23
_FAILURE_NOTE = "keeps half-overlapping patches, because the selection of its windows failed"


def tune_member(
    scorer: CaseScorer, member: Member, model: ModelFile
) -> tuple[ModelFile, list[ScoresByCase]]:
    """Return `model` with the windows of each snapshot, and the held-out scores with them.

    Every rank must call this function.
    """
    cases = scorer.list_held_out_cases(member, model)
    snapshots = (model.select_members([index]) for index in range(member.snapshots))
    results = [_WindowTuner(scorer, member, snapshot).tune_model(cases) for snapshot in snapshots]
    return merge_models([snapshot for snapshot, _ in results]), [scores for _, scores in results]


class _WindowTuner:
    """Selects the windows of a model that has one member."""

    def __init__(self, scorer: CaseScorer, member: Member, model: ModelFile) -> None:
        self._scorer, self._member, self._model = scorer, member, model
        self._search_scorer = replace(scorer, should_share_errors=True)
        self._ensemble, self._dataset = scorer.ensemble, model.signature.dataset
        self._task = create_task(self._dataset.target)
        self._reference_group = self._ensemble.chains[self._dataset.target.group].source_group
        self._preprocessor = Preprocessor(model.signature, self._ensemble.resolver)

    def tune_model(self, cases: Sequence[str]) -> tuple[ModelFile, ScoresByCase]:
        """Return the model with its windows, and its scores on the held-out `cases`."""
        settings, is_enabled = None, self._ensemble.config.Trainer.tune_windows
        if is_enabled and len(cases) >= _MIN_CASE_COUNT and self._contain_all_labels(cases):
            baseline_scores, _ = self._scorer.score_cases(self._model, cases)
            with log_selection_failure(_FAILURE_NOTE):
                return self._search_windows(baseline_scores)
            return self._model, baseline_scores
        if is_enabled and self._can_measure_receptive_field():
            with log_selection_failure(_FAILURE_NOTE):
                settings = self._run_probe(NetworkProbe.find_exact_windows)
        model = self._model.replace_windows([settings])
        return model, self._scorer.score_cases(model, cases)[0]

    def _search_windows(self, baseline_scores: ScoresByCase) -> tuple[ModelFile, ScoresByCase]:
        survey_cases = partial(self._search_scorer.map_cases, "Selecting windows")
        cases = list(baseline_scores)
        surveys = survey_cases(cases, self._survey_case)
        may_mask_body = surveys[cases[0]].intensity_maxima is not None
        training_cases = sorted(set(self._member.train)) if may_mask_body else []
        stride = 1 + len(training_cases) // _MAX_SURVEYED_TRAINING_CASES
        training_surveys = survey_cases(training_cases[::stride], self._survey_case).values()
        max_voxels = min(_MAX_WINDOW_VOXELS, _MAX_OUTPUT_VALUES // self._dataset.target.channels)
        patch_voxels = math.prod(surveys[cases[0]].patch_shape)
        size_multiples = [0, 0, 0]
        # A network with its own `Patch` would split a larger window again.
        if 2 * patch_voxels <= max_voxels and not self._model.signature.model.patch:
            size_multiples = self._run_probe(NetworkProbe.find_size_multiples)
        metric = METRICS[self._task.metrics.primary_metric]
        search = WindowSearch(surveys, baseline_scores, metric, self._score_cases, training_surveys)
        if not (selection := search.select_settings(size_multiples, max_voxels)):
            return self._model, baseline_scores
        settings, scores = selection
        logger.info(
            "Selected windows that need %.0f%% of the work of half-overlapping patches. Their %s "
            "on %d held-out cases is %.4f, against %.4f.",
            100 * (settings.relative_cost or 0),
            metric.title,
            len(cases),
            *(compute_macro_mean(row.values()) or 0 for row in (scores, baseline_scores)),
        )
        return self._model.replace_windows([settings]), scores

    def _contain_all_labels(self, cases: Sequence[str]) -> bool:
        """Return whether `cases` can show the effect of a setting on each training label."""

        def collect_labels(cases: Sequence[str]) -> set[int]:
            open_volume = self._ensemble.case_index.open_volume
            volumes = (open_volume(case, self._reference_group) for case in cases)
            return {label for volume in volumes for label in compute_label_values(volume)}

        if self._task.role != "label":
            return True
        return collect_labels(self._member.train) <= collect_labels(cases)

    def _can_measure_receptive_field(self) -> bool:
        # Random values are not valid labels, and a patch transform may use its window's statistics.
        has_label_input = any(source.role == "label" for source in self._dataset.sources.values())
        chains = self._preprocessor.chains[0].values()
        has_patch_transform = any(chain.is_input and chain.patch_transforms for chain in chains)
        return not (has_label_input or has_patch_transform)

    def _run_probe[T](self, measure: Callable[[NetworkProbe], T]) -> T:
        """Call `measure` on one rank, and return its result on every rank."""
        (measurement,) = self._search_scorer.map_cases(
            "Probing", self._member.train[:1], lambda case: measure(self._create_probe(case))
        ).values()
        return measurement

    def _create_probe(self, case: str) -> NetworkProbe:
        reader = self._open_reader(case)
        inputs = reader.read_windows([Box.from_shape(reader.extractor.patch_shape)])
        networks = MemberNetworks(self._model, self._scorer.device, self._ensemble.resolver)
        axes = [axis for axis, length in enumerate(self._dataset.patch.patch_size) if length > 1]
        return NetworkProbe(partial(networks.predict_batch, 0), inputs, axes)

    def _survey_case(self, case: str) -> CaseSurvey:
        reader = self._open_reader(case)
        grid, patch_shape = reader.extractor.grid, reader.extractor.patch_shape
        if not self._task.predicts_classes:
            return CaseSurvey(grid.shape, patch_shape, None, None)
        reference = self._ensemble.case_index.open_volume(case, self._reference_group)
        label_maxima = CellMap.from_volume(resample_mask(grid, reference), patch_shape)
        volume = reader.get_first_input()
        maxima = CellMap.from_volume(volume, patch_shape) if volume.role == "image" else None
        return CaseSurvey(grid.shape, patch_shape, maxima, label_maxima.apply_threshold(0))

    def _open_reader(self, case: str) -> WindowReader:
        open_volume = self._ensemble.case_index.open_volume
        volumes = {group: open_volume(case, group) for group in self._dataset.sources}
        return WindowReader(self._preprocessor.create_extractors(case, volumes)[0])

    def _score_cases(
        self, settings: WindowSettings, cases: Sequence[str]
    ) -> tuple[ScoresByCase, int]:
        return self._search_scorer.score_cases(self._model.replace_windows([settings]), cases)
