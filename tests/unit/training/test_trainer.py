"""The keys under `Trainer` that control the seed, the duration and the checkpoints of a run."""

import itertools
import json
import time
from pathlib import Path

import torch
from helpers import (
    CONV_KEY,
    LOSSES_KEY,
    assert_identical,
    build_model_overrides,
    list_checkpoint_names,
    read_metrics,
    train_and_load_weights,
    write_config,
)
from reference_loops import UNET_ARGUMENTS, VALIDATION_OVERRIDES, override_compile_arguments

import pipeline


def test_seed_determines_weights_and_generated_seed_is_recorded(tmp_path, store):
    def train_with_seed(seed):
        return train_and_load_weights(tmp_path, {"Trainer.manual_seed": seed})

    weights = train_with_seed(1)
    assert_identical(train_with_seed(1), weights)
    assert not torch.equal(train_with_seed(2)["weight"], weights["weight"])
    weights = train_with_seed(None)
    settings = json.loads(Path("Checkpoints/RUN/settings.json").read_text())
    assert_identical(train_with_seed(settings["config"]["Trainer.manual_seed"]), weights)


def test_it_validation_sets_validation_and_checkpoint_steps(tmp_path, store):
    overrides = {
        "Trainer.epochs": 2,
        "Trainer.it_validation": 7,
        "Trainer.save_checkpoint_mode": "ALL",
    }
    train_and_load_weights(tmp_path, VALIDATION_OVERRIDES | overrides)
    metric_records = read_metrics()
    assert [record["step"] for record in metric_records] == [7, 12, 14, 21, 24]
    assert [record["step"] for record in metric_records if "validation/loss" in record] == [
        7,
        14,
        21,
        24,
    ]
    assert list_checkpoint_names() == {"0_step_7", "1_step_14", "1_step_21", "2"}


def test_checkpoint_mode_and_interval_select_retained_checkpoints(tmp_path, store):
    overrides = VALIDATION_OVERRIDES | {
        "Trainer.epochs": 5,
        LOSSES_KEY: "CrossEntropyLoss",
        # The loss increases, so the first checkpoint is the best.
        f"{CONV_KEY}.optimizer": {"name": "SGD", "lr": 0.1, "maximize": True},
    }
    train_and_load_weights(tmp_path, overrides)
    assert list_checkpoint_names() == {"1", "4", "5"}
    train_and_load_weights(tmp_path, overrides | {"Trainer.save_checkpoint_mode": "ALL"})
    assert list_checkpoint_names() == {"1", "2", "3", "4", "5"}
    overrides = {
        "Trainer.epochs": 7,
        "strategy.checkpoint_interval": 3,
        f"{CONV_KEY}.optimizer.lr": 0.1,
    }
    train_and_load_weights(tmp_path, overrides)
    assert list_checkpoint_names() == {"3", "6", "7"}
    assert len(list(Path("Checkpoints/RUN/checkpoints").iterdir())) == 6


def test_checkpoint_every_saves_between_validations(tmp_path, store):
    train_and_load_weights(tmp_path, {"Trainer.checkpoint_every": "1e-6s"})
    assert list_checkpoint_names() == {"0_step_15", "1"}


def test_max_time_shortens_learning_rate_schedule(tmp_path, store, monkeypatch):
    seconds_counter = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: next(seconds_counter))
    pipeline.train(write_config(tmp_path, {"Trainer.epochs": 1000, "Trainer.max_time": "5min"}))
    learning_rates = [record["train/learning_rate"] for record in read_metrics()]
    assert 1 < len(learning_rates) < 20
    assert learning_rates[-1] < 0.1 * learning_rates[0]


def test_compile_runs_every_training_step_through_torch_compile(tmp_path, store, monkeypatch):
    call_count = 0

    def compile_graph(graph, _example_inputs, **_options):
        def run_graph(*inputs):
            nonlocal call_count
            call_count += 1
            return graph(*inputs)

        return run_graph

    override_compile_arguments(monkeypatch, backend=compile_graph)
    overrides = build_model_overrides("UNet", **UNET_ARGUMENTS | {"dropout": 0})
    overrides |= VALIDATION_OVERRIDES
    compiled_weights = train_and_load_weights(tmp_path, overrides | {"Trainer.compile": True})
    assert call_count == 12 + 1  # One call is the comparison with the eager function.
    assert_identical(compiled_weights, train_and_load_weights(tmp_path, overrides))
