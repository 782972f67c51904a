"""The CSV file and the HTML report are complete, and treat case names as plain text."""

import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import create_phantom, write_dataset, write_sitk_image

import pipeline
from pipeline.evaluation.report import log_summary, select_examples, write_report
from pipeline.evaluation.statistics import summarize_metrics


def read_csv_rows():
    with Path("scores/metrics.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_false_negative_and_false_positive_labels_score_zero():
    background, foreground = np.zeros((4, 4, 4), np.uint8), np.ones((4, 4, 4), np.uint8)
    masks_by_case = {
        "=correct": (foreground, foreground),
        "false_negative": (background, foreground),
        "false_positive": (foreground, background),
        "empty": (background, background),
    }
    for case, (prediction, reference) in masks_by_case.items():
        write_sitk_image(Path(f"predictions/{case}.mha"), prediction)
        write_sitk_image(Path(f"reference/{case}.mha"), reference)
    metrics = pipeline.evaluate("predictions", "reference", "scores")
    (summary,) = metrics["held_out"]["labels"].values()
    assert (summary["cases"], summary["missed"], summary["invented"]) == (3, 1, 1)
    assert summary["dice"]["mean"] == summary["surface_dice"]["mean"] == pytest.approx(1 / 3)
    assert summary["hd95"]["mean"] == pytest.approx(2 / 3 * 48**0.5)
    assert summary["area_weighted_surface_dice"]["mean"] == pytest.approx(1 / 3)
    assert summary["sensitivity"]["mean"] == summary["precision"]["mean"] == 0.5
    assert {row["case"]: (row["sensitivity"], row["precision"]) for row in read_csv_rows()} == {
        "'=correct": ("1.0", "1.0"),
        "false_positive": ("", "0.0"),
        "false_negative": ("0.0", ""),
        "empty": ("", ""),
    }
    dice_by_case = {row["case"]: row["dice"] for row in read_csv_rows()}
    assert dice_by_case == {
        "'=correct": "1.0",
        "false_positive": "0.0",
        "false_negative": "0.0",
        "empty": "",
    }


def test_report_is_self_contained_and_escapes_case_names():
    case_names = ["<img src=x onerror=alert(1)>", '"a,b";=1+1', "007", "12", "SEPT2", "é $x^$ & co"]
    write_dataset(Path("dataset"), case_names)
    for seed, case in enumerate(case_names):
        labels = np.roll(create_phantom(seed)[1], seed, 1)
        write_sitk_image(Path("predictions", case, "SEG.mha"), labels)
    pipeline.evaluate("predictions", "dataset", "scores")
    elements, text_nodes, html_parser = [], [], HTMLParser()
    html_parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes)))
    html_parser.handle_data = text_nodes.append
    html_parser.feed(Path("scores/report.html").read_text(encoding="utf-8"))
    assert set(case_names) <= set(text_nodes)
    assert f"Best: {case_names[0]} (Dice 1.00)" in text_nodes
    assert sum(bool(re.match("(Worst|Median): ", text)) for text in text_nodes) == 2
    resource_attributes = [
        attributes for tag, attributes in elements if tag in ("img", "script", "link")
    ]
    assert [attributes.get("src", "")[:15] for attributes in resource_attributes] == [
        "data:image/png;"
    ] * 4
    expected_case_names = {f"'{case}" if case in ("007", "SEPT2") else case for case in case_names}
    assert {row["case"] for row in read_csv_rows()} == expected_case_names


def evaluate_rows(**rows_by_case):
    """Evaluate label maps of one row, given as the digits of the prediction and the reference."""
    for case, rows in rows_by_case.items():
        for directory, row in zip(("predictions", "reference"), rows, strict=True):
            write_sitk_image(Path(f"{directory}/{case}.mha"), np.array([[list(row)] * 2], np.uint8))
    return pipeline.evaluate("predictions", "reference", "scores")


def test_lesion_scores_are_pooled_and_averaged(capsys):
    results = evaluate_rows(a=("1010101", "1010100"), b=("0000000", "1100022"))
    first_label, missed_label = results["held_out"]["labels"].values()
    assert first_label["lesions"] == {
        **{"true_positives": 3, "false_positives": 1, "false_negatives": 1},
        **{"sensitivity": 0.75, "precision": 0.75, "f1": 0.75},
    }
    means = [first_label[f"lesion_{name}"]["mean"] for name in ("sensitivity", "precision", "f1")]
    assert means == pytest.approx([1 / 2, 3 / 4, 3 / 7])
    assert missed_label["lesions"]["precision"] is None
    assert missed_label["precision"] == dict.fromkeys(("mean", "std", "ci95", "median"))
    assert "NaN" not in json.dumps(results)
    assert list(read_csv_rows()[0])[:11] == [
        *("case", "label", "trained_on", "dice", "iou", "hd95", "mean_surface_distance"),
        *("surface_dice", "volume_error", "predicted_ml", "reference_ml"),
    ]
    assert "0.429 ± 0.606" in Path("scores/report.html").read_text(encoding="utf-8")
    table_lines = [line for line in capsys.readouterr().out.splitlines() if "±" in line]
    assert table_lines and max(map(len, table_lines)) <= 80


def test_report_marks_selection_and_embeds_learning_curves(capsys):
    results = evaluate_rows(a=("000", "110"))
    assert "selection" not in Path("scores/report.html").read_text(encoding="utf-8")
    results["selected_on_cases"] = ["windows", "mirroring", "post-processing"]
    overlays = {case: b"" for _, case, _ in select_examples(results)}
    write_report(Path("scores"), results, overlays, learning_curves=b"curves")
    log_summary(Path("scores"), results)
    heading = "held-out cases, after selection of windows, mirroring and post-processing"
    html = Path("scores/report.html").read_text(encoding="utf-8")
    assert heading in html and heading in capsys.readouterr().out
    assert "base64,Y3VydmVz" in html
    assert [row["after_selection"] for row in read_csv_rows()] == ["True"]


def test_summary_has_the_mean_over_regions(capsys):
    results = evaluate_rows(a=("110", "110"))
    dice = {"1": 1.0, "region a": 0.5, "region b": 0.25}
    results["held_out"] = summarize_metrics([{"dice": dice}], ["a"], "dice")
    log_summary(Path("scores"), results)
    output = capsys.readouterr().out
    assert "Mean Dice over regions 0.3750" in output
    assert re.search(r"mean of regions +1 +0\.375", output)
