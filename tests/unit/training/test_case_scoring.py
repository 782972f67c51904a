"""The validation summary scores each case only with models that were not trained on its patient."""

import json
from pathlib import Path

import pytest
from helpers import CONV_KEY, DATASET_KEY, train_and_load_weights, write_dataset

import pipeline

RUN_DIRECTORY = Path("Checkpoints/RUN")


def read_score_rows():
    return json.loads((RUN_DIRECTORY / "scores.json").read_text())["rows"]


@pytest.mark.parametrize(
    ("strategy_type", "member_label", "row_name"),
    [("kfold", "fold 0", "out of fold"), ("bootstrap", "member 0", "out of bag")],
)
def test_summary_scores_only_held_out_cases(
    tmp_path, capsys, strategy_type, member_label, row_name
):
    pipeline.prepare(write_dataset(tmp_path / "dataset", 6))
    overrides = {
        "strategy.strategy_type": strategy_type,
        f"{DATASET_KEY}.validation": "case5",
        f"{CONV_KEY}.optimizer.lr": 0.05,
    }
    train_and_load_weights(tmp_path, overrides)
    summary_text = capsys.readouterr().out.partition("held-out cases")[2]
    assert all(label in summary_text for label in (member_label, "ensemble", row_name))
    score_rows, model_path = read_score_rows(), RUN_DIRECTORY / "models/final.pth"
    splits = json.loads((RUN_DIRECTORY / "split_indices.json").read_text())["members"]
    scored_case_count = 0
    for case in (f"case{index}" for index in range(6)):
        member_indices = [
            index for index, split in enumerate(splits) if case not in split["train_cases"]
        ]
        row_scores = (score_rows[name]["cases"] for name in (row_name, "ensemble"))
        case_scores = [scores[case] for scores in row_scores if case in scores]
        assert len(case_scores) == bool(member_indices)
        assert (case in score_rows["ensemble"]["cases"]) == (len(member_indices) == 3)
        if member_indices:
            pipeline.predict("dataset", model_path, case, cases=[case], members=member_indices)
            metrics = pipeline.evaluate(case, "dataset", "scores")["cases"][case]
            assert metrics["trained_on"] is False
            assert metrics["dice"] == pytest.approx(case_scores[0])
            scored_case_count += 1
    assert scored_case_count > 2


def test_training_patients_of_initial_weights_are_not_scored(tmp_path):
    cases = [f"P{patient:02}_{scan}" for patient in range(6) for scan in "abc"[: 1 + patient % 3]]
    pipeline.prepare(write_dataset(tmp_path / "dataset", cases, shape=(6, 6, 6)))
    train_and_load_weights(
        tmp_path, {"Trainer.train_name": "FIRST", f"{DATASET_KEY}.subset": ["P01_a", "P02_a"]}
    )
    overrides = {
        f"{CONV_KEY}.initial_weights": "Checkpoints/FIRST/models/final.pth",
        "strategy": {"strategy_type": "bootstrap", "patient_pattern": r"^(P\d+)_"},
    }
    train_and_load_weights(tmp_path, overrides)
    score_rows = read_score_rows()
    assert "member 0" in score_rows  # It is scored on the cases outside its bootstrap sample.
    assert not {"P01", "P02"} & {case[:3] for row in score_rows.values() for case in row["cases"]}
