"""The training step, compared with reference torch loops."""

import copy
import re
import signal

import pytest
import torch
from helpers import (
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    SMALL_NETWORK_ARGUMENTS,
    assert_identical,
    build_gan_overrides,
    build_model_overrides,
    list_checkpoint_names,
    load_checkpoint,
    load_member_weights,
    read_metrics,
    train_and_load_weights,
    write_config,
)
from monai.losses import DiceLoss
from reference_loops import (
    REFERENCE_LOOP_OVERRIDES,
    compute_cross_entropy,
    create_trainer,
    run_reference_loop,
)
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

import pipeline
from pipeline import PipelineError
from pipeline.training.trainer import Trainer


def test_training_equals_reference_torch_loop(tmp_path, store):
    overrides = {
        f"{CONV_KEY}.optimizer": {"name": "SGD", "lr": 0.1, "momentum": 0.9},
        LOSSES_KEY: {
            "torch:nn:CrossEntropyLoss": None,
            "monai.losses:DiceLoss": {"to_onehot_y": True, "softmax": True},
            "MSELoss": {"is_loss": False},
        },
        "Trainer.epochs": 2,
    }
    config_path = write_config(tmp_path, overrides)
    network = nn.Conv3d(1, 3, 1)
    initial_model_path = pipeline.train(config_path, {f"{CONV_KEY}.optimizer.lr": 0}, cpu=True)
    network.load_state_dict(load_member_weights(initial_model_path))
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    scheduler = lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=32)
    loader = pipeline.loader(config_path)
    for batch in [*loader, *loader]:
        logits = network(batch["CT"])
        loss = compute_cross_entropy(logits, batch)
        (loss + DiceLoss(to_onehot_y=True, softmax=True)(logits, batch["SEG"])).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    actual_weights = load_member_weights(pipeline.train(config_path, overwrite=True, cpu=True))
    torch.testing.assert_close(actual_weights, dict(network.state_dict()))
    assert read_metrics()[-1]["train/SEG/MSELoss"] > 0


def test_gan_equals_two_optimizer_loop(tmp_path, store):
    def train_networks(overrides):
        train_and_load_weights(tmp_path, overrides)
        checkpoint = load_checkpoint("Checkpoints/RUN/checkpoints/checkpoint_1_full.pth")
        trainer_state = checkpoint["training_state"]["trainer_states"][0]
        return [dict(state_dict) for state_dict in trainer_state["networks"].values()]

    networks = generator, critic = nn.Conv3d(1, 1, 1), nn.Conv3d(2, 1, 4, 4)
    for network, state_dict in zip(
        networks, train_networks(build_gan_overrides(0, 0)), strict=True
    ):
        network.load_state_dict(state_dict)
    generator_optimizer = torch.optim.SGD(generator.parameters(), 0.1)
    critic_optimizer = torch.optim.SGD(critic.parameters(), 0.002)
    for batch in pipeline.loader(write_config(tmp_path, build_gan_overrides())):
        inputs, target = batch["CT"], batch["copy"]
        output = generator(inputs)
        generator_optimizer.zero_grad()
        adversarial_loss = (critic(torch.cat([inputs, output], 1)) - 1).square().mean()
        (F.l1_loss(output, target) + adversarial_loss).backward()
        generator_optimizer.step()
        critic_optimizer.zero_grad()
        real_scores = critic(torch.cat([inputs, target], 1))
        fake_scores = critic(torch.cat([inputs, output.detach()], 1))
        ((real_scores - 1).square().mean() + fake_scores.square().mean()).backward()
        critic_optimizer.step()
    expected_weights = [dict(network.state_dict()) for network in networks]
    torch.testing.assert_close(train_networks(build_gan_overrides(0.1, 0.002)), expected_weights)
    assert {"train/Critic/loss", "train/fake/1/MSELoss"} <= read_metrics()[0].keys()


def test_gradients_are_accumulated_and_clipped(tmp_path, store):
    overrides = REFERENCE_LOOP_OVERRIDES | {
        f"{CONV_KEY}.nb_batch_per_step": 4,
        f"{CONV_KEY}.gradient_clip": 0.05,
    }
    network = nn.Conv3d(1, 3, 1)

    def compute_loss(_, batch):
        return compute_cross_entropy(network(batch["CT"]), batch) / 4

    def should_update(step):
        return step % 4 == 3 and nn.utils.clip_grad_norm_(network.parameters(), 0.05) > 0.05

    expected_weights = run_reference_loop(tmp_path, overrides, network, compute_loss, should_update)
    torch.testing.assert_close(train_and_load_weights(tmp_path, overrides), expected_weights)


@pytest.mark.parametrize(
    "overrides",
    [
        build_model_overrides(
            "monai.networks.nets:DynUNet",
            **SMALL_NETWORK_ARGUMENTS,
            kernel_size=[3] * 4,
            strides=[1, 2, 2, 2],
            upsample_kernel_size=[2] * 3,
            filters=[4] * 4,
            deep_supervision=True,
        ),
        build_model_overrides(
            "SegResNetDS",
            **SMALL_NETWORK_ARGUMENTS,
            init_filters=4,
            blocks_down=[1, 1, 1],
            dsdepth=2,
        ),
        build_model_overrides(
            "UNet", **SMALL_NETWORK_ARGUMENTS | {"spatial_dims": 2}, channels=[4, 8], strides=[2]
        )
        | {f"{DATASET_KEY}.Patch.patch_size": [1, 24, 28]},
        {f"{CONV_KEY}.optimizer": {"name": "LBFGS", "lr": 0.1, "max_iter": 2}},
        {f"{CONV_KEY}.optimizer": {"name": "Novograd", "lr": 0.1}},
        {LOSSES_KEY: "BCEWithLogitsLoss"},
        {LOSSES_KEY: {"FocalLoss": {"to_onehot_y": True, "reduction": "none"}}},
        {"Trainer.autocast": True},
    ],
)
def test_loss_decreases_with_each_network_criterion_and_optimizer(tmp_path, store, overrides):
    pipeline.train(write_config(tmp_path, overrides | {"Trainer.epochs": 2}))
    assert read_metrics()[1]["train/loss"] < read_metrics()[0]["train/loss"]


def test_non_finite_loss_error_names_step_and_case(tmp_path, store):
    overrides = {
        f"{CT_KEY}.transforms": {"Standardize": {"mean": 0, "std": 1e-30}},
        LOSSES_KEY: "MSELoss",
    }
    with pytest.raises(PipelineError, match=r"step 1: the loss is inf .* on case case\d at \["):
        pipeline.train(write_config(tmp_path, overrides))
    assert not (tmp_path / "Checkpoints" / "RUN" / "models").exists()


@pytest.mark.parametrize("optimizer_name", ["AdamW", "Muon", "SGD", "LBFGS"])
@pytest.mark.parametrize(
    ("group", "invalid_value", "message"),
    [("CT", torch.nan, r"the loss is nan \(SEG/DiceCE\) on"), ("SEG", 9, "SEG has the label 9 in")],
)
def test_error_names_step_and_sample_and_stops_updates(
    tmp_path, store, optimizer_name, group, invalid_value, message
):
    overrides = {f"{CONV_KEY}.optimizer.name": optimizer_name, "Trainer.ema_decay": 0.9}
    trainer = create_trainer(write_config(tmp_path, overrides))
    batches = [trainer.training_loader.load_batch(step) for step in range(4)]
    batches[1][group][1, 0, 3, 4, 5] = invalid_value

    def copy_weights():
        modules = [trainer.graph.main_network.module.state_dict()]
        return copy.deepcopy([*modules, trainer.weight_tracker.ema.weights])

    trainer.train_step(batches[0])
    expected_weights = copy_weights()
    location = re.escape(str(batches[1].cuts[1]))
    with pytest.raises(PipelineError, match=rf"^step 2: {message} {location}[.,] [La]"):
        for batch in batches[1:]:
            trainer.train_step(batch)
        trainer.read_step_results()
    assert trainer.progress.step == (4 if optimizer_name in ("AdamW", "Muon") else 2)
    assert_identical(copy_weights(), expected_weights)


def test_float16_step_skips_update_after_invalid_label(tmp_path, store, monkeypatch):
    monkeypatch.setattr("pipeline.models.network.select_autocast_dtype", lambda _: torch.float16)
    overrides = {"Trainer.autocast": True, f"{CONV_KEY}.gradient_clip": 1}
    trainer = create_trainer(write_config(tmp_path, overrides))
    weight, batch = trainer.graph.main_network.module.weight, trainer.training_loader.load_batch(0)
    initial_weight = weight.clone()
    for _ in range(5):  # The scaler may skip the first updates.
        trainer.train_step(batch)
    expected_weight = weight.clone()
    assert not expected_weight.equal(initial_weight)
    batch["SEG"][0, 0, 0, 0, 0] = 9
    trainer.train_step(batch)
    assert_identical(weight, expected_weight)
    with pytest.raises(PipelineError, match="step 6: SEG has the label 9"):
        trainer.read_step_results()


def test_unread_error_prevents_checkpoint_after_stop_signal(tmp_path, store, monkeypatch):
    original_train_step = Trainer.train_step

    def run_step(trainer, batch):
        if trainer.progress.step == 2:
            batch["CT"].fill_(torch.nan)
            signal.raise_signal(signal.SIGTERM)
        original_train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", run_step)
    with pytest.raises(PipelineError, match="step 3: the loss is nan"):
        pipeline.train(write_config(tmp_path))
    assert not list_checkpoint_names()
