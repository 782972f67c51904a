"""Bootstrap intervals and paired comparisons equal those of SciPy."""

from pathlib import Path

import numpy as np
import pytest
from helpers import create_phantom, write_sitk_image
from scipy import stats

import pipeline
from pipeline import PipelineError
from pipeline.evaluation.statistics import compare_metrics, run_signed_rank_test, summarize_metrics


def list_dice_scores(metrics):
    return np.array([row["dice"]["1"] for row in metrics["cases"].values()])


def test_intervals_and_paired_comparison_equal_scipy(capsys):
    rng = np.random.default_rng(0)
    for index in range(25):
        labels = create_phantom(index, (12, 30, 12), labels=(1,))[1]
        write_sitk_image(Path(f"reference/c{index:02}.mha"), labels)
        for directory_name, error_rate in (("model", 0.2), ("baseline", 0.3)):
            is_correct = rng.random(labels.shape) > rng.uniform(0, 2 * error_rate)
            write_sitk_image(Path(f"{directory_name}/c{index:02}.mha"), labels * is_correct)
    baseline_dice = list_dice_scores(pipeline.evaluate("baseline", "reference", "scores"))
    metrics = pipeline.evaluate("model", "reference", "scores", compare="baseline")
    model_dice = list_dice_scores(metrics)
    for section, scores in (("held_out", model_dice), ("comparison", model_dice - baseline_dice)):
        bootstrap_result = stats.bootstrap([scores], np.mean, method="percentile", random_state=1)
        estimate, tolerance = metrics[section]["overall"]["dice"], 0.3 * stats.sem(scores)
        assert estimate["mean"] == pytest.approx(scores.mean())
        assert estimate["std"] == pytest.approx(stats.tstd(scores))
        assert estimate["ci95"] == pytest.approx(
            bootstrap_result.confidence_interval, abs=tolerance
        )
    comparison, improved_case_count = (
        metrics["comparison"]["overall"],
        sum(model_dice > baseline_dice),
    )
    assert comparison["dice"]["p"] == pytest.approx(
        stats.wilcoxon(model_dice, baseline_dice).pvalue
    )
    assert (
        comparison["dice"]["better"] == comparison["volume_error"]["better"] == improved_case_count
    )
    assert "model minus baseline, on the 25 cases" in capsys.readouterr().out
    Path("baseline/c03.mha").unlink()
    with pytest.raises(PipelineError, match="--compare: baseline has no prediction for c03"):
        pipeline.evaluate("model", "reference", "scores", compare="baseline")


def test_paired_comparison_penalizes_a_false_positive_label():
    labels = create_phantom(0, labels=(1,))[1]
    write_sitk_image(Path("reference/a.mha"), labels)
    write_sitk_image(Path("model/a.mha"), labels)
    write_sitk_image(Path("baseline/a.mha"), np.where(labels, 1, 2).astype(np.uint8))
    comparison = pipeline.evaluate("model", "reference", "scores", compare="baseline")["comparison"]
    assert [row["dice"]["mean"] for row in comparison["labels"].values()] == [0, 1]


def test_signed_rank_test_is_exact_with_ties():
    differences = np.array([0.1, 0.2, 0.3, 1, 1, 1, 1, 1, -1])
    scipy_result = stats.wilcoxon(differences, method=stats.PermutationMethod(n_resamples=np.inf))
    test_result = run_signed_rank_test(differences, np.arange(len(differences)))
    assert test_result["p"] == pytest.approx(scipy_result.pvalue)


def test_labels_and_regions_have_separate_means():
    cases = [
        {"dice": {"1": 0.2, "2": 0.4, "region a": 0.9, "region b": 0.7}},
        {"dice": {"1": 0.6, "region a": 0.5}},
    ]
    summary = summarize_metrics(cases, ["first", "second"], "dice")
    assert (summary["mean"], summary["region_mean"]) == pytest.approx((0.4, 0.7))
    assert summary["overall"]["dice"]["std"] == pytest.approx(stats.tstd([0.3, 0.6]))
    assert summary["region_overall"]["dice"]["std"] == pytest.approx(stats.tstd([0.8, 0.5]))
    assert summary["labels"]["2"]["dice"]["std"] is None


def test_paired_comparison_excludes_undefined_precision():
    missed = {"dice": {"1": 0.0}, "precision": {}}
    detected = {"dice": {"1": 0.8}, "precision": {"1": 0.75}}
    false_positive, empty = {"dice": {"1": 0.0}, "precision": {"1": 0.0}}, {"dice": {}}
    comparison = compare_metrics([missed, empty], [detected, false_positive], [0, 1], "dice")
    precision = comparison["overall"]["precision"]
    assert (precision["mean"], precision["better"], precision["worse"]) == (1, 1, 0)
