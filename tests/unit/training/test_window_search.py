"""Tests of the order in which windows are tried, and of the rule that accepts them."""

import numpy as np
import pytest

from pipeline.core.geometry import Box
from pipeline.inference.foreground import CellMap
from pipeline.metrics.base import METRICS
from pipeline.training.window_search import CaseSurvey, WindowSearch

SHAPE, PATCH_SHAPE = (48, 64, 64), (16, 16, 16)
CASES = [f"case{index:02}" for index in range(20)]
BASELINE_SCORES = {"1": 0.9, "2": 0.8}


def create_survey(body_slices=..., label_slices=..., label_intensity=100):
    intensities, labels = np.full(SHAPE, -1000.0), np.zeros(SHAPE)
    intensities[body_slices], labels[label_slices] = 0, 1
    intensities[label_slices] = label_intensity
    intensity_maxima, label_maxima = (
        CellMap.from_maxima([(Box.from_shape(SHAPE), values)], SHAPE, PATCH_SHAPE)
        for values in (intensities, labels)
    )
    return CaseSurvey(SHAPE, PATCH_SHAPE, intensity_maxima, label_maxima.apply_threshold(0))


def run_search(
    compute_scores, survey=None, multiples=(4, 4, 4), metric="dice", cost_factor=1, **fields
):
    """Return the selected settings, and the number of cases that each candidate predicted."""
    survey, case_counts = survey or create_survey(), {}

    def score_cases(settings, cases):
        case_counts[str(settings)] = case_counts.get(str(settings), 0) + len(cases)
        scores = {case: BASELINE_SCORES | compute_scores(settings, case) for case in cases}
        factor = cost_factor if settings.has_first_pass else 1
        return scores, factor * len(cases) * survey.estimate_cost(settings)

    surveys, baseline_scores = dict.fromkeys(CASES, survey), dict.fromkeys(CASES, BASELINE_SCORES)
    search = WindowSearch(surveys, baseline_scores, METRICS[metric], score_cases)
    selection = search._replace(**fields).select_settings(multiples, 1 << 19)
    return selection and selection[0], list(case_counts.values())


def test_one_window_is_selected_if_it_scores_equally():
    settings, case_counts = run_search(lambda *_: {})
    assert (settings.size_multiples, settings.case_count, case_counts) == ([4, 4, 4], 20, [20])
    assert settings.relative_cost == pytest.approx(48 * 64 * 64 / (5 * 7 * 7 * 16**3))


def test_gain_of_one_label_does_not_offset_the_loss_of_another():
    settings, case_counts = run_search(
        lambda settings, _: {"1": 0.99, "2": 0.798} if settings.size_multiples[0] else {}
    )
    assert settings.size_multiples == [0, 4, 4]
    assert max(case_counts[:-1]) < 20  # A candidate that is clearly worse is stopped early.


def test_skipping_alone_is_tried_after_all_layouts_have_failed():
    survey = create_survey(np.s_[:, 16:40, 16:40], np.s_[:, 16:40, 16:40], label_intensity=0)
    settings, _ = run_search(
        lambda settings, case: {"1": 0.0} if settings.overlap and case == CASES[-1] else {}, survey
    )
    assert (settings.overlap, settings.body_threshold) == (None, -500)


def test_false_positive_of_a_new_label_in_one_case_is_worse():
    settings, _ = run_search(lambda _, case: {"3": 0.0} if case == CASES[-1] else {})
    assert settings is None


def test_lower_error_is_better():
    assert run_search(lambda *_: {"1": 0.7}, metric="mae")[0] is not None
    assert run_search(lambda *_: {"1": 0.91}, metric="mae")[0] is None


def test_body_threshold_is_between_air_and_the_darkest_label():
    survey = create_survey(np.s_[:, 16:40, 16:40], np.s_[:, 16:40, 20:36], label_intensity=-200)
    settings, _ = run_search(lambda *_: {}, survey, (0, 0, 0))
    assert (settings.body_threshold, settings.has_first_pass) == (-600, False)


def test_no_body_threshold_is_used_if_a_label_is_as_dark_as_air():
    survey = create_survey(np.s_[:, 16:40, 16:40], np.s_[:, 20:36, 20:36], label_intensity=-1000)
    assert run_search(lambda *_: {}, survey, (0, 0, 0))[0].body_threshold is None


@pytest.mark.parametrize(("cost_factor", "has_first_pass"), [(1, True), (5, False)])
def test_first_pass_is_selected_by_its_measured_cost(cost_factor, has_first_pass):
    survey = create_survey(label_slices=np.s_[:4, :4, :4], label_intensity=0)
    settings, _ = run_search(
        lambda settings, _: {"1": 0.5} if settings.overlap and settings.overlap[0] < 0.25 else {},
        survey,
        (0, 0, 0),
        cost_factor=cost_factor,
    )
    assert settings.has_first_pass == has_first_pass


def test_removed_false_positive_does_not_offset_a_missed_label():
    baseline_scores = dict.fromkeys(CASES, BASELINE_SCORES)
    baseline_scores[CASES[0]] = BASELINE_SCORES | {"3": 0.0}
    baseline_scores[CASES[1]] = BASELINE_SCORES | {"3": 0.8}
    settings, _ = run_search(
        lambda _, case: {"3": 0.0} if case == CASES[1] else {}, baseline_scores=baseline_scores
    )
    assert settings is None


def test_nan_score_is_worse():
    assert run_search(lambda *_: {"1": np.nan}, metric="mae")[0] is None


def test_dice_of_zero_is_no_evidence():
    survey = create_survey(label_slices=np.s_[:4, :4, :4], label_intensity=0)

    def select_settings(baseline_row):
        return run_search(
            lambda settings, _: (
                {"1": 0.0} if settings.overlap and settings.overlap[0] < 0.5 else {}
            ),
            survey,
            (0, 0, 0),
            baseline_scores=dict.fromkeys(CASES, baseline_row),
        )[0]

    assert select_settings(BASELINE_SCORES).has_first_pass
    assert select_settings({"1": 0.9, "2": 0.0}) is None
    assert select_settings({"1": 0.0, "2": 0.0}) is None


def test_body_threshold_is_below_the_labels_of_training_cases():
    slices = np.s_[:, 16:40, 16:40], np.s_[:, 16:40, 20:36]
    survey, training_survey = create_survey(*slices), create_survey(*slices, label_intensity=-800)
    settings, _ = run_search(lambda *_: {}, survey, (0, 0, 0), training_surveys=[training_survey])
    assert settings.body_threshold == -900


def test_windows_are_at_most_twice_as_large_as_the_scored_ones():
    assert run_search(lambda *_: {})[0].max_voxels == 2 * 48 * 64 * 64
