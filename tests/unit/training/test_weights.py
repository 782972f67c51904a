"""Early stopping and the exponential moving average of the weights."""

from pathlib import Path

import pytest
import torch
from helpers import (
    CONV_KEY,
    LOSSES_KEY,
    assert_identical,
    list_checkpoint_names,
    load_checkpoint,
    load_member_weights,
    read_metrics,
    train_and_load_weights,
)
from reference_loops import VALIDATION_OVERRIDES

from pipeline import PipelineError

CHECKPOINT_DIRECTORY = Path("Checkpoints/RUN/checkpoints")
# An epoch has 12 steps. Training passes batches of two samples, and validation single samples.
MOCK_SCORE_SOURCE = """
import torch

def MockScore(scores: list[float]):
    step_count = 0

    def compute_score(output, target):
        nonlocal step_count
        step_count += len(output) > 1
        return torch.tensor(float(scores[max(0, step_count // 12 - 1)]))

    return compute_score
"""


def load_checkpoint_weights(checkpoint_name):
    return load_member_weights(CHECKPOINT_DIRECTORY / f"checkpoint_{checkpoint_name}.pth")


@pytest.mark.parametrize(
    ("early_stopping_config", "last_epoch", "best_epoch"),
    [
        ({"patience": 2}, 4, 2),
        ({"patience": 3}, 7, 5),
        ({"patience": 2, "min_delta": 3}, 3, 2),
        ({"patience": 2, "mode": "max"}, 3, 1),
    ],
)
def test_early_stopping_ends_run_with_best_weights(
    tmp_path, store, early_stopping_config, last_epoch, best_epoch
):
    (tmp_path / "mock_score.py").write_text(MOCK_SCORE_SOURCE)
    score_config = {"is_loss": False, "scores": [5, 3, 4, 3, 1, 2, 2]}
    overrides = VALIDATION_OVERRIDES | {
        LOSSES_KEY: {"CrossEntropyLoss": {}, "mock_score:MockScore": score_config},
        "Trainer.epochs": 7,
        "Trainer.EarlyStopping": early_stopping_config | {"monitor": "SEG/MockScore"},
    }
    weights = train_and_load_weights(tmp_path, overrides)
    assert len(read_metrics()) == last_epoch
    assert list_checkpoint_names() == {str(best_epoch), str(last_epoch - 1), str(last_epoch)}
    assert_identical(weights, load_checkpoint_weights(best_epoch if last_epoch < 7 else last_epoch))


def test_monitored_metric_must_be_logged(tmp_path, store):
    overrides = VALIDATION_OVERRIDES | {"Trainer.EarlyStopping": {"monitor": "Dice"}}
    with pytest.raises(PipelineError, match=r"'Dice' is not logged. Did you mean 'dice'"):
        train_and_load_weights(tmp_path, overrides)


def test_ema_weights_are_validated_and_saved_as_model(tmp_path, store):
    overrides = VALIDATION_OVERRIDES | {
        f"{CONV_KEY}.optimizer.lr": 0.1,
        LOSSES_KEY: "CrossEntropyLoss",
    }
    checkpoint_overrides = {"Trainer.it_validation": 1, "Trainer.save_checkpoint_mode": "ALL"}
    train_and_load_weights(tmp_path, overrides | checkpoint_overrides)
    checkpoint_names = [*(f"0_step_{step}" for step in range(1, 12)), "1"]
    state_dicts = list(map(load_checkpoint_weights, checkpoint_names))
    ema_coefficients = torch.tensor([0.8**exponent for exponent in reversed(range(12))])
    expected_weights = {
        name: torch.stack([state_dict[name] for state_dict in state_dicts], -1)
        @ ema_coefficients
        / ema_coefficients.sum()
        for name in state_dicts[0]
    }
    actual_weights = train_and_load_weights(tmp_path, overrides | {"Trainer.ema_decay": 0.8})
    torch.testing.assert_close(actual_weights, expected_weights)

    ema_validation_loss = read_metrics()[0]["validation/loss"]
    checkpoint = load_checkpoint(CHECKPOINT_DIRECTORY / "checkpoint_1_full.pth")
    trainer_state = checkpoint["training_state"]["trainer_states"][0]
    assert_identical(dict(trainer_state["networks"][""]), state_dicts[-1])
    torch.save(expected_weights, "average.pth")
    overrides |= {f"{CONV_KEY}.initial_weights": "average.pth", f"{CONV_KEY}.optimizer.lr": 0}
    train_and_load_weights(tmp_path, overrides)
    assert ema_validation_loss == pytest.approx(read_metrics()[0]["validation/loss"])
