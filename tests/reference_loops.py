"""A reference PyTorch training loop, which is the oracle for the keys under `Trainer.Model`."""

import torch
from helpers import (
    CONSTANT_SGD_SETTINGS,
    CONV_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    SMALL_NETWORK_ARGUMENTS,
    build_model_overrides,
    train_and_load_weights,
    write_config,
)
from torch.nn import functional as F

import pipeline
from pipeline.strategies.ensemble import load_ensemble
from pipeline.training.builder import build_trainer

STEPS_PER_EPOCH = 16  # This is the epoch length of the base config.
REFERENCE_LOOP_OVERRIDES = {
    **{f"{CONV_KEY}.{key}": value for key, value in CONSTANT_SGD_SETTINGS.items()},
    LOSSES_KEY: "CrossEntropyLoss",
}
VALIDATION_OVERRIDES = {f"{DATASET_KEY}.validation": "case3"}
UNET_ARGUMENTS = SMALL_NETWORK_ARGUMENTS | {
    "channels": [2, 4, 4],
    "strides": [2, 2],
    "norm": "batch",
    "dropout": 0.2,
}
TWO_LAYER_SOURCE = """
import pathlib
import torch

class TwoLayers(torch.nn.Module):
    def __init__(self, dim: int = 0):
        super().__init__()
        pathlib.Path("dim.txt").write_text(str(dim))
        self.body = torch.nn.Sequential(torch.nn.Conv3d(1, 3, 2, 2), torch.nn.ReLU(inplace=True))
        self.head = torch.nn.ConvTranspose3d(3, 3, 2, 2)
        self.unused = torch.nn.Identity()

    def forward(self, inputs):
        return self.head(self.body(inputs))
"""


def create_trainer(config_path, overrides=None, device="cpu"):
    """Return the trainer of the first member, ready for calls of `train_step`."""
    ensemble = load_ensemble(config_path, overrides or {})
    trainer = build_trainer(ensemble, ensemble.members[0], [torch.device(device)])
    trainer.set_training_mode(training=True)
    return trainer


def override_compile_arguments(monkeypatch, **arguments):
    """Make `arguments` take precedence over the keyword arguments of each `torch.compile` call."""
    original_compile = torch.compile

    def compile_function(function, **caller_arguments):
        return original_compile(function, **caller_arguments | arguments)

    monkeypatch.setattr(torch, "compile", compile_function)


def compute_cross_entropy(logits, batch):
    return F.cross_entropy(logits, batch["SEG"][:, 0].long())


def compute_initial_weights(directory, overrides):
    """Return the initial weights of a config, by training it with a learning rate of 0."""
    class_name = next(name for name in ("TwoLayers", "DynUNet", "Conv3d") if name in str(overrides))
    optimizer_key = f"Trainer.Model.{class_name}.optimizer"
    return train_and_load_weights(directory, overrides | {optimizer_key: {"lr": 0}})


def run_reference_loop(directory, overrides, network, compute_loss, should_update=None):
    """Train `network` on the config's batches with SGD at a learning rate of 0.1.

    `compute_loss(step, batch)` returns the loss, and `should_update(step)` is called after each
    backward pass. Training starts from the config's initial weights, and the final weights are
    returned.
    """
    network.load_state_dict(compute_initial_weights(directory, overrides))
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for step, batch in enumerate(pipeline.loader(write_config(directory, overrides))):
        compute_loss(step, batch).backward()
        if should_update is None or should_update(step):
            optimizer.step()
            optimizer.zero_grad()
    return dict(network.state_dict())


def write_two_layer_network(directory, **settings):
    """Write `TwoLayers` to `directory`, and return its config overrides and an instance."""
    (directory / "network.py").write_text(TWO_LAYER_SOURCE)
    exec(TWO_LAYER_SOURCE, namespace := {})
    overrides = build_model_overrides("network:TwoLayers", **CONSTANT_SGD_SETTINGS, **settings)
    return overrides, namespace["TwoLayers"]()
