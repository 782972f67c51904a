"""Training on a target whose transform chain changes the role of its source group."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CONV_KEY,
    DATASET_KEY,
    SEG_KEY,
    create_phantom,
    read_metrics,
    write_config,
    write_dataset,
    write_sitk_image,
)

import pipeline

SCORES_PATH = Path("Checkpoints/RUN/scores.json")
THRESHOLD_TRANSFORMS = [
    {"ThresholdIntensity": {"threshold": 75, "above": True, "cval": 0}},
    {"ThresholdIntensity": {"threshold": 75, "above": False, "cval": 1}},
    {"TensorCast": {"dtype": "uint8", "role": "label"}},
]


def write_threshold_config(directory, scale, overrides):
    """Write a dataset and a config whose target is a threshold of the image group MR."""
    dataset_directory = write_dataset(directory / "dataset")
    for seed in range(4):
        write_sitk_image(dataset_directory / f"case{seed}/MR.mha", create_phantom(seed)[0] * scale)
    pipeline.prepare(dataset_directory)
    source_groups = {
        "CT": {"groups_dest": {"CT": {"transforms": {"Standardize": {}}}}},
        "MR": {"groups_dest": {"SEG": {"is_input": False, "transforms": THRESHOLD_TRANSFORMS}}},
    }
    dataset_overrides = {
        f"{DATASET_KEY}.groups_src": source_groups,
        f"{DATASET_KEY}.validation": "case3",
    }
    return write_config(directory, dataset_overrides | overrides)


@pytest.mark.parametrize("scale", [1, np.float32(1.001)], ids=["integers", "floats"])
def test_label_target_from_an_image_is_trained_without_case_scores(tmp_path, capsys, scale):
    overrides = {
        "Trainer.epochs": 2,
        "Trainer.whole_case_validation": True,
        "Trainer.EarlyStopping": {"monitor": "case_dice"},
    }
    assert pipeline.train(write_threshold_config(tmp_path, scale, overrides), cpu=1).exists()
    assert json.loads(SCORES_PATH.read_text())["rows"] == {}
    metric_names = {name for row in read_metrics() for name in row}
    assert "validation/dice" in metric_names
    assert "validation/case_dice" not in metric_names
    output = capsys.readouterr().out
    assert output.count("its source group MR has the role image") == 1
    assert "whole-case" not in output


def test_invalid_scores_of_an_earlier_release_are_not_reported(tmp_path):
    pipeline.train(config_path := write_threshold_config(tmp_path, 1, {}), cpu=1)
    outcome_paths = [
        path for path in SCORES_PATH.parent.rglob("*.json") if '"scores"' in path.read_text()
    ]
    (outcome_path,) = outcome_paths
    outcome_record = json.loads(outcome_path.read_text()) | {"scores": [{"case3": {"all": 36.4}}]}
    outcome_path.write_text(json.dumps(outcome_record))
    SCORES_PATH.unlink()
    pipeline.resume(config_path, cpu=1)
    assert json.loads(SCORES_PATH.read_text())["rows"] == {}


def test_image_target_from_a_label_map_is_trained_without_case_scores(tmp_path, store, capsys):
    overrides = {
        f"{SEG_KEY}.transforms": {"TensorCast": {"role": "image"}},
        f"{CONV_KEY}.out_channels": 1,
        f"{DATASET_KEY}.validation": "case3",
    }
    assert pipeline.train(write_config(tmp_path, overrides), cpu=1).exists()
    assert json.loads(SCORES_PATH.read_text())["rows"] == {}
    assert "its source group SEG has the role label" in capsys.readouterr().out
