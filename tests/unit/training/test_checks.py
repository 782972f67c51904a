"""Invalid training configs are rejected before the first step."""

import copy

import pytest
from helpers import (
    CONV_KEY,
    LOSSES_KEY,
    assert_identical,
    build_criteria,
    build_model_overrides,
    train_and_load_weights,
    write_config,
)
from reference_loops import UNET_ARGUMENTS, create_trainer, write_two_layer_network

import pipeline
from pipeline import PipelineError
from pipeline.training.dry_run import dry_run_backward
from pipeline.training.trainer import Trainer


def build_criterion_settings(output_name, criterion):
    return {"outputs_criterions": build_criteria({output_name: {"SEG": criterion}})}


@pytest.mark.parametrize(
    ("network_settings", "error_pattern"),
    [
        (build_criterion_settings("body:7", "L1Loss"), "output, body, body:0, body:1, head"),
        (build_criterion_settings("unused", "L1Loss"), "'unused' does not run"),
        (build_criterion_settings("output", {"L1Loss": {"accumulation": True}}), "has none"),
        (
            build_criterion_settings("output", {"L1Loss": {"start": 2, "stop": 1}}),
            "less than start",
        ),
        (
            {"schedulers": ["ConstantLR", "LinearLR"]},
            "ConstantLR.nb_step: another scheduler follows",
        ),
        (
            {"schedulers": [{"ConstantLR": {"nb_step": 9}}, "StepLR"]},
            "step_size: this key is required",
        ),
        ({"passes": {"a": ["b"], "b": ["a"]}}, "a and b form a dependency cycle"),
        ({"regions": {"all": [1, 2]}}, "1 regions, and the network returns 3"),
        ({"initial_weights": "missing.pth"}, "initial_weights: .*no such file"),
    ],
)
def test_invalid_network_settings_are_rejected_before_first_step(
    tmp_path, store, network_settings, error_pattern
):
    overrides, _ = write_two_layer_network(tmp_path)
    overrides["Trainer.Model"]["TwoLayers"] |= network_settings
    with pytest.raises(PipelineError, match=error_pattern):
        train_and_load_weights(tmp_path, overrides)
    assert not (tmp_path / "Checkpoints").exists()


@pytest.mark.parametrize(
    "overrides", [{LOSSES_KEY: {"L1Loss": {"start": 16}}}, {f"{CONV_KEY}.nb_batch_per_step": 17}]
)
def test_run_without_parameter_updates_is_rejected(tmp_path, store, overrides):
    with pytest.raises(PipelineError, match="no weight would change in the run's 16 steps"):
        train_and_load_weights(tmp_path, overrides)


def test_dice_loss_on_logits_is_rejected_only_in_new_runs(tmp_path, store, monkeypatch):
    config_path = write_config(tmp_path, {LOSSES_KEY: {"DiceLoss": {"to_onehot_y": True}}})
    with pytest.raises(PipelineError, match="SEG/DiceLoss expects probabilities"):
        pipeline.train(config_path)
    with monkeypatch.context() as patch:  # This simulates a run of a release without the check.
        patch.setattr(Trainer, "check_probability_losses", lambda _: None)
        pipeline.train(config_path)
    pipeline.resume(config_path, {"Trainer.epochs": 2})
    overrides = {f"{LOSSES_KEY}.DiceLoss.other_act": {"classpath": "Identity"}}
    pipeline.train(config_path, overrides, overwrite=True)


def test_scheduler_that_ends_at_zero_must_span_run(tmp_path, store):
    schedulers = {"PolynomialLR": {"total_iters": 2}}
    config_path = write_config(tmp_path, {f"{CONV_KEY}.schedulers": schedulers})
    with pytest.raises(PipelineError, match="learning rate is 0 from step 48"):
        pipeline.train(config_path, {"Trainer.epochs": 4})
    model_path = pipeline.train(config_path, {"Trainer.epochs": 2})
    with pytest.raises(PipelineError, match="learning rate is 0 from step 33"):
        pipeline.resume(config_path, {"Trainer.epochs": 3})
    assert model_path.exists()


@pytest.mark.parametrize("has_tiles", [False, True])
def test_backward_dry_run_reaches_parameters_and_changes_no_state(tmp_path, store, has_tiles):
    criteria = {"output": {"SEG": {"CrossEntropyLoss": {"accumulation": True}}}}
    tile_settings = {
        "Patch": {"patch_size": [8, 8, 8]},
        "outputs_criterions": build_criteria(criteria),
    }
    overrides = build_model_overrides(
        "UNet", **UNET_ARGUMENTS, **tile_settings if has_tiles else {}
    )
    trainer = create_trainer(write_config(tmp_path, overrides))
    module, gradients = trainer.graph.main_network.module, []
    expected_state = copy.deepcopy(module.state_dict())
    next(module.parameters()).register_hook(gradients.append)
    dry_run_backward(trainer.phases[0], trainer.graph, trainer.training_loader.load_batch(0))
    assert len(gradients) == (trainer.graph.main_network.tiling.tile_count if has_tiles else 1)
    assert all(parameter.grad is None for parameter in module.parameters())
    assert_identical(module.state_dict(), expected_state)
