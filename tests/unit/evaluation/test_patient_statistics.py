"""Tests that confidence intervals and p-values treat patients, not scans, as independent."""

import numpy as np
import pytest
from helpers import write_dataset
from scipy.stats import wilcoxon

import pipeline
from pipeline.evaluation.statistics import compare_metrics, summarize_metrics


def build_case_metrics(mae_values, repeat_count=1):
    return [{"mae": {"all": mae}} for mae in np.repeat(mae_values, repeat_count)]


def test_repeated_scans_change_neither_the_confidence_interval_nor_the_p_value():
    mae_values, baseline_mae_values = np.random.default_rng(0).uniform(0.5, 1, (2, 12))
    case_metrics, baseline_metrics = (
        build_case_metrics(mae_values, 5),
        build_case_metrics(baseline_mae_values, 5),
    )
    patient_indices = np.repeat(range(12), 5).tolist()
    expected_summary = summarize_metrics(build_case_metrics(mae_values), list(range(12)), "mae")[
        "overall"
    ]
    actual_summary = summarize_metrics(case_metrics, patient_indices, "mae")["overall"]
    assert actual_summary["mae"]["ci95"] == pytest.approx(expected_summary["mae"]["ci95"])
    comparison = compare_metrics(case_metrics, baseline_metrics, patient_indices, "mae")["overall"]
    assert comparison["mae"]["p"] == pytest.approx(wilcoxon(mae_values, baseline_mae_values).pvalue)


def test_evaluate_groups_third_party_predictions_by_patient(tmp_path):
    case_names = ["patient000_frame01", "patient000_frame12"]
    dataset_root = write_dataset(tmp_path / "dataset", case_names)
    metrics = pipeline.evaluate(dataset_root, dataset_root, "scores")
    assert metrics["patients"] == [case_names]
    assert metrics["held_out"]["overall"]["dice"]["ci95"] is None
