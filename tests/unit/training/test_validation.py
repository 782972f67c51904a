"""The validation metrics of patches and of whole cases."""

import re

import pytest
import torch
from helpers import (
    DATASET_KEY,
    LOSSES_KEY,
    build_model_overrides,
    read_metrics,
    train_and_load_weights,
    write_config,
)
from reference_loops import UNET_ARGUMENTS, VALIDATION_OVERRIDES, compute_cross_entropy

import pipeline


def test_validation_loss_is_mean_over_validation_patches(tmp_path, store):
    overrides = {LOSSES_KEY: "CrossEntropyLoss", f"{DATASET_KEY}.batch_size": 3}
    weights = train_and_load_weights(tmp_path, VALIDATION_OVERRIDES | overrides)
    batches = list(pipeline.loader(write_config(tmp_path, {f"{DATASET_KEY}.subset": "case3"})))
    patches = {group: torch.cat([batch[group] for batch in batches]) for group in ("CT", "SEG")}
    expected_loss = compute_cross_entropy(torch.conv3d(patches["CT"], **weights), patches)
    assert read_metrics()[0]["validation/loss"] == pytest.approx(expected_loss.item())


def test_validation_loss_excludes_patches_with_nan_criterion(tmp_path, store):
    overrides = {
        f"{DATASET_KEY}.Patch": {"patch_size": [8, 8, 8], "sampling": "random", "foreground": 1},
        "Trainer.steps_per_epoch": 3,
        "Trainer.epochs": 3,
        LOSSES_KEY: {"CrossEntropyLoss": {"ignore_index": 0, "stop": 7}},
    }
    train_and_load_weights(tmp_path, VALIDATION_OVERRIDES | overrides)
    assert read_metrics()[2]["validation/loss"] < read_metrics()[0]["validation/loss"]


def test_whole_case_validation_equals_predict_and_evaluate(tmp_path, store, capsys):
    overrides = build_model_overrides("UNet", **UNET_ARGUMENTS) | {
        f"{DATASET_KEY}.validation": "2:4",
        "Trainer.ema_decay": 0.5,
        "Trainer.whole_case_validation": True,
        "Trainer.tune_windows": False,  # Validation precedes the selection of windows.
    }
    train_and_load_weights(tmp_path, overrides)
    pipeline.predict("dataset", "Checkpoints/RUN/models/final.pth", "predictions")
    expected_dice = pipeline.evaluate("predictions", "dataset", "scores")["held_out"]["mean"]
    assert read_metrics()[0]["validation/case_dice"] == pytest.approx(expected_dice)
    assert re.search(rf"member 0 +2 +{expected_dice:.4f}", capsys.readouterr().out)
