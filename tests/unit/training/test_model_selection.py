"""A run that ends in a diverged state saves the weights with the best validation score."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CONV_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    assert_identical,
    build_gan_overrides,
    build_model_overrides,
    load_checkpoint,
    load_member_weights,
    read_metrics,
    write_config,
)

import pipeline
from pipeline.training.model_selection import (
    VALIDATION_DICE,
    DivergenceTracker,
    ValidatedWeights,
    has_diverged,
)
from pipeline.training.validation import Validator

RUN_DIRECTORY = Path("Checkpoints/RUN")
BASE_OVERRIDES = {
    f"{DATASET_KEY}.validation": "case3",
    "Trainer.epochs": 4,
    "Trainer.steps_per_epoch": 10,
    "Trainer.save_checkpoint_mode": "ALL",
    f"{DATASET_KEY}.Patch.sampling": "random",
}
DIVERGING_OVERRIDES = BASE_OVERRIDES | {
    f"{CONV_KEY}.optimizer": {"name": "SGD", "lr": 1, "weight_decay": 0.001},
    f"{CONV_KEY}.schedulers": {"StepLR": {"step_size": 3, "gamma": 2500}},
}
SYNTHESIS_OVERRIDES = {
    **build_model_overrides("Conv3d", in_channels=1, out_channels=1, kernel_size=1),
    f"{DATASET_KEY}.groups_src": {"CT": {"groups_dest": {"CT": {}, "copy": {"is_input": False}}}},
}
NO_VALIDATION_OVERRIDES = {f"{DATASET_KEY}.validation": None}
DELAYED_LOSS_CONFIG = {"start": 30, "schedulers": {"Constant": {"value": 1000}}}


def read_scores():
    return json.loads((RUN_DIRECTORY / "scores.json").read_text())


def read_selected_steps():
    return {selection["member"]: selection["step"] for selection in read_scores()["selections"]}


def load_checkpoint_weights(checkpoint_name):
    return load_member_weights(RUN_DIRECTORY / f"checkpoints/checkpoint_{checkpoint_name}.pth")


def mock_validation(monkeypatch, **values_by_metric):
    """Make successive validations return the listed values of each metric."""
    metric_rows = (
        {
            f"validation/{metric_name}": value
            for metric_name, value in zip(values_by_metric, row, strict=True)
        }
        for row in zip(*values_by_metric.values(), strict=True)
    )
    monkeypatch.setattr(Validator, "compute_metrics", lambda *_: next(metric_rows))


@pytest.mark.parametrize(
    ("metric", "best_value", "latest_value", "expected_divergence"),
    [
        (VALIDATION_DICE, 0.9, 0.75, False),
        (VALIDATION_DICE, 0.9, 0.7, True),
        (VALIDATION_DICE, 0.08, 0, False),
        ("loss", 80, 110, False),
        ("loss", 80, 130, True),
        ("loss", -0.9, -0.8, False),
        ("loss", -0.9, 0, True),
    ],
)
def test_divergence_thresholds(metric, best_value, latest_value, expected_divergence):
    assert has_diverged(metric, best_value, latest_value) == expected_divergence


@pytest.mark.parametrize("rank_count", [1, 2])
def test_diverged_run_produces_best_weights(tmp_path, store, capfd, rank_count):
    model_path = pipeline.train(write_config(tmp_path, DIVERGING_OVERRIDES), cpu=rank_count)
    best_dice, step = max((row[VALIDATION_DICE], row["step"]) for row in read_metrics())
    assert read_metrics()[-1][VALIDATION_DICE] < 0.5 < best_dice
    assert_identical(load_member_weights(model_path), load_checkpoint_weights(step // 10))
    scores, output = read_scores(), capfd.readouterr().out
    assert scores["rows"]["member 0"]["mean"] == pytest.approx(best_dice, abs=0.05)
    assert scores["selections"] == [
        {"member": 0, "reason": "divergence", "metric": VALIDATION_DICE, "step": step}
    ]
    assert "Member 0 diverged" in output
    assert "selected on the validation cases" in output


@pytest.mark.parametrize(
    ("overrides", "values_by_metric", "expected_epoch"),
    [
        ({}, {"dice": [0.5, 0.9, 0.9, 0.8], "loss": [1, 2, 9, 99]}, 4),
        ({}, {"dice": [0.9, 0, 0, 0.85]}, 4),
        ({"Trainer.ema_decay": 0.9}, {"dice": [0.5, 0.9, 0.8, 0.1], "loss": [4, 3, 2, 1]}, 2),
        (SYNTHESIS_OVERRIDES, {"copy/L1Loss": [9, 2, 3, 2.5], "loss": [1, 2, 9, 99]}, 4),
        (SYNTHESIS_OVERRIDES, {"copy/L1Loss": [9, 2, 3, 8]}, 2),
    ],
)
def test_earlier_weights_are_selected_only_after_divergence(
    tmp_path, store, monkeypatch, overrides, values_by_metric, expected_epoch
):
    mock_validation(monkeypatch, **values_by_metric)
    model_path = pipeline.train(write_config(tmp_path, BASE_OVERRIDES | overrides))
    assert_identical(load_member_weights(model_path), load_checkpoint_weights(expected_epoch))
    assert read_selected_steps() == ({} if expected_epoch == 4 else {0: 10 * expected_epoch})


@pytest.mark.parametrize(
    ("strategy_config", "dice_values", "checkpoint_names", "expected_steps"),
    [
        (
            {"strategy_type": "deep_ensemble", "n_models": 2},
            [0.2, 0.3, 0.4, 0.5, 0.8, 0.9, 0.8, 0],
            ["4_member_0", "2_member_1"],
            {1: 20},
        ),
        (
            {"strategy_type": "snapshot_ensemble", "n_snapshots": 2},
            [0.5, 0, 0.8, 0.9],
            ["1_member_0", "4_member_1"],
            {0: 10},
        ),
    ],
)
def test_divergence_is_detected_per_member(
    tmp_path, store, monkeypatch, strategy_config, dice_values, checkpoint_names, expected_steps
):
    mock_validation(monkeypatch, dice=dice_values)
    model_path = pipeline.train(
        write_config(tmp_path, BASE_OVERRIDES | {"strategy": strategy_config})
    )
    for index, checkpoint_name in enumerate(checkpoint_names):
        assert_identical(
            load_member_weights(model_path, index), load_checkpoint_weights(checkpoint_name)
        )
    assert read_selected_steps() == expected_steps


@pytest.mark.parametrize("has_tracker_state", [True, False])
@pytest.mark.parametrize("epoch_count", [3, 4])
def test_resume_retains_best_weights(tmp_path, store, has_tracker_state, epoch_count):
    config_path = write_config(tmp_path, DIVERGING_OVERRIDES)
    pipeline.train(config_path, {"Trainer.epochs": epoch_count})
    if not has_tracker_state:  # A checkpoint of an earlier release lacks this key.
        checkpoint_path = RUN_DIRECTORY / f"checkpoints/checkpoint_{epoch_count}_full.pth"
        checkpoint = load_checkpoint(checkpoint_path)
        del checkpoint["training_state"]["trainer_states"][0]["divergence"]
        torch.save(checkpoint, checkpoint_path)
    model_path = pipeline.resume(config_path, {"Trainer.epochs": epoch_count + 1})
    step = read_selected_steps()[0]
    assert read_metrics()[step // 10 - 1][VALIDATION_DICE] > 0.9
    assert_identical(load_member_weights(model_path), load_checkpoint_weights(step // 10))


@pytest.mark.parametrize(
    ("losses", "expected_step"),
    [
        ([1.32, 0.32, 0.13, 8796], 2),
        ([1.32, 0.32, 0.13, 1.2], 2),
        ([1.32, 0.32, 0.13, 100, 200, 300], 2),
        ([1.32, 5000, 0.5, 0.32, 0.13, 90], 4),
        ([1.32, 0.32, 0.13, 9000, 2000, 8000, 1000, 7000], 2),
        ([-0.1, -0.9, 0], 1),
        ([1.32, 0.32, 0.13, 0.4], None),
        ([1.32, 0.13, 8796, 0.2], None),
        ([0.002, 0, 0.01], None),
        ([0.1, -0.01, 0.02], None),
        ([-0.1, -0.9, -0.7], None),
        ([*np.random.default_rng(0).uniform(0.05, 1, 200).tolist(), 1.5], None),
    ],
)
def test_training_loss_thresholds(losses, expected_step):
    tracker = DivergenceTracker()
    for step, loss in enumerate(losses):
        tracker_state, tracker = tracker.state_dict(), DivergenceTracker()
        tracker.load_state_dict(tracker_state)
        tracker.record_metric("train/SEG/DiceCE", ValidatedWeights(step, loss, {}), 0)
    assert (tracker.fallbacks[0].step if tracker.fallbacks else None) == expected_step


def test_divergence_without_validation_produces_best_weights(tmp_path, store):
    config_path = write_config(tmp_path, DIVERGING_OVERRIDES | NO_VALIDATION_OVERRIDES)
    model_path = pipeline.train(config_path)
    step = min(read_metrics(), key=lambda row: row["train/loss"])["step"]
    assert read_selected_steps() == {0: step}
    assert_identical(load_member_weights(model_path), load_checkpoint_weights(step // 10))


@pytest.mark.parametrize(
    "overrides",
    [
        build_gan_overrides(0.01, 0.001),
        {LOSSES_KEY: {"MSELoss": DELAYED_LOSS_CONFIG, "CrossEntropyLoss": {}}},
    ],
)
def test_adversarial_and_delayed_losses_do_not_count_as_divergence(tmp_path, store, overrides):
    pipeline.train(write_config(tmp_path, BASE_OVERRIDES | NO_VALIDATION_OVERRIDES | overrides))
    assert read_selected_steps() == {}


@pytest.mark.parametrize("rank_count", [1, 2])
def test_non_finite_loss_error_names_best_checkpoint(tmp_path, store, rank_count):
    overrides = {f"{CONV_KEY}.schedulers": {"StepLR": {"step_size": 3, "gamma": 1e30}}}
    with pytest.raises(pipeline.PipelineError, match="best checkpoint is") as error:
        pipeline.train(write_config(tmp_path, DIVERGING_OVERRIDES | overrides), cpu=rank_count)
    checkpoint_path = Path(re.search(r"best checkpoint is (\S+),", str(error.value))[1])
    best_epoch = min(read_metrics(), key=lambda row: row["validation/loss"])["epoch"]
    assert checkpoint_path.name == f"checkpoint_{best_epoch}.pth"
    assert len(pipeline.predict("dataset", checkpoint_path, "output")) == 4
