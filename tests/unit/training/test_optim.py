"""Optimizers and learning-rate schedulers."""

import math

import pytest
import torch
from helpers import (
    CONV_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    build_criteria,
    read_metrics,
    train_and_load_weights,
    write_config,
)
from reference_loops import (
    REFERENCE_LOOP_OVERRIDES,
    STEPS_PER_EPOCH,
    compute_cross_entropy,
    compute_initial_weights,
    write_two_layer_network,
)
from torch import nn
from torch.optim import lr_scheduler

import pipeline
from pipeline.config.instantiation import ClassResolver
from pipeline.config.loading import load_config
from pipeline.models.network import Network
from pipeline.training.optim import NetworkOptimizer


def collect_learning_rates(directory, overrides, epoch_count):
    """Train for `epoch_count` epochs of two steps, and return the learning rate of each step."""
    schedule_overrides = {
        "Trainer.it_validation": 1,
        "strategy.checkpoint_interval": 100,
        f"{DATASET_KEY}.Patch.sampling": "random",
        "Trainer.steps_per_epoch": 2,
        "Trainer.epochs": epoch_count,
    }
    train_and_load_weights(directory, REFERENCE_LOOP_OVERRIDES | schedule_overrides | overrides)
    return [record["train/learning_rate"] for record in read_metrics()]


def test_schedulers_run_in_sequence_with_warmup(tmp_path, store):
    schedulers = {
        "StepLR": {"step_size": 1, "gamma": 0.5, "nb_step": 2},
        "torch.optim.lr_scheduler:CosineAnnealingLR": {"T_max": 4, "interval": "step"},
    }
    overrides = {f"{CONV_KEY}.schedulers": schedulers, f"{CONV_KEY}.warmup_steps": 3}
    cosine_learning_rates = [0.025 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    expected_learning_rates = [0.1 / 3, 0.2 / 3, 0.05, 0.05, *cosine_learning_rates]
    assert collect_learning_rates(tmp_path, overrides, 4) == pytest.approx(expected_learning_rates)


def test_one_cycle_scheduler_also_sets_momentum(tmp_path, store):
    scheduler_arguments = {"max_lr": 0.2, "total_steps": STEPS_PER_EPOCH}
    network = nn.Conv3d(1, 3, 1)
    network.load_state_dict(compute_initial_weights(tmp_path, REFERENCE_LOOP_OVERRIDES))
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    scheduler = lr_scheduler.OneCycleLR(optimizer, **scheduler_arguments)
    for batch in pipeline.loader(write_config(tmp_path)):
        optimizer.zero_grad()
        compute_cross_entropy(network(batch["CT"]), batch).backward()
        optimizer.step()
        scheduler.step()
    overrides = {
        f"{CONV_KEY}.schedulers": {"OneCycleLR": scheduler_arguments | {"interval": "step"}}
    }
    actual_weights = train_and_load_weights(tmp_path, REFERENCE_LOOP_OVERRIDES | overrides)
    torch.testing.assert_close(actual_weights, dict(network.state_dict()))


def test_plateau_scheduler_receives_validation_score(tmp_path, store):
    schedulers = {"ReduceLROnPlateau": {"patience": 0, "factor": 0.5, "threshold": 0.9}}
    learning_rates = collect_learning_rates(tmp_path, {f"{CONV_KEY}.schedulers": schedulers}, 2)
    assert learning_rates == pytest.approx([0.1, 0.1, 0.05, 0.025])


def test_scheduler_step_before_first_update_does_not_warn(tmp_path, store, recwarn):
    overrides = {
        LOSSES_KEY: {"CrossEntropyLoss": {"start": 3}},
        f"{CONV_KEY}.schedulers": {"ConstantLR": {"interval": "step"}},
    }
    train_and_load_weights(tmp_path, overrides)
    assert not any("lr_scheduler.step()" in str(warning.message) for warning in recwarn)


def test_momentum_supports_parameters_with_late_first_gradient(tmp_path, store):
    criteria = build_criteria(
        {"body": {"SEG": "CrossEntropyLoss"}, "output": {"SEG": {"CrossEntropyLoss": {"start": 5}}}}
    )
    overrides, _ = write_two_layer_network(tmp_path, outputs_criterions=criteria)
    overrides |= {"Trainer.Model.TwoLayers.optimizer.momentum": 0.9, "Trainer.epochs": 2}
    train_and_load_weights(tmp_path, overrides)
    losses = [record["train/SEG/CrossEntropyLoss"] for record in read_metrics()]
    assert losses[1] < losses[0]


@pytest.mark.parametrize("optimizer_name", ["SGD", "RMSprop"])
def test_update_on_an_accelerator_reads_no_value_on_the_host(tmp_path, optimizer_name):
    """A meta tensor has no values, so any read raises."""
    overrides = {f"{CONV_KEY}.optimizer": {"name": optimizer_name, "momentum": 0.9}}
    config = load_config(write_config(tmp_path, overrides)).Trainer.Model.network
    network = Network(torch.nn.Linear(2, 2), torch.device("meta"), autocast=False)
    optimizer = NetworkOptimizer(config, network, ClassResolver(tmp_path), 1, "min")
    for parameter in optimizer.parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer.update_parameters(torch.zeros((), dtype=torch.bool, device="meta"))
    assert len(optimizer.torch_optimizer.state) == 2
    assert not optimizer.reads_error_flag
