"""Criteria, their loss weights and their targets."""

import itertools
import math

import numpy as np
import pytest
import torch
from helpers import (
    CONSTANT_SGD_SETTINGS,
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    SEG_KEY,
    SMALL_NETWORK_ARGUMENTS,
    build_criteria,
    build_model_overrides,
    create_phantom,
    load_checkpoint,
    read_metrics,
    read_sitk_voxels,
    train_and_load_weights,
    write_config,
    write_sitk_image,
)
from monai.losses import DiceCELoss, DiceLoss
from monai.networks.nets import DynUNet
from reference_loops import (
    REFERENCE_LOOP_OVERRIDES,
    STEPS_PER_EPOCH,
    compute_cross_entropy,
    run_reference_loop,
    write_two_layer_network,
)
from torch import nn
from torch.nn import functional as F

import pipeline
from pipeline import PipelineError
from pipeline.tasks.losses import DiceCE

FIXED_STANDARDIZATION = {f"{CT_KEY}.transforms": {"Standardize": {"mean": 100, "std": 100}}}
MASKED_LOSS_SOURCE = """
import torch

class MaskedLoss(torch.nn.Module):
    def forward(self, output, target, mask):
        return ((output - target).abs() * (mask > 0)).sum() / (mask > 0).sum()
"""
INVALID_LABEL_SOURCE = """
import itertools

call_counter = itertools.count()

def shift_labels(labels):
    return labels + (7 if next(call_counter) > 45 else 0)
"""


def test_criteria_follow_their_step_ranges_weights_and_groups(tmp_path, store, monkeypatch):
    weight_schedulers = [
        {"Constant": {"nb_step": 3, "value": 2}},
        {"CosineAnnealing": {"start_value": 1, "eta_min": 0.2, "t_max": 10}},
    ]
    dice_arguments = {"to_onehot_y": True, "softmax": True}
    overrides = REFERENCE_LOOP_OVERRIDES | {
        LOSSES_KEY: {
            "CrossEntropyLoss": {"schedulers": weight_schedulers},
            "DiceLoss": dice_arguments | {"start": 4, "stop": 9, "group": 1},
            "MSELoss": {"is_loss": False},
        }
    }
    network = nn.Conv3d(1, 3, 1)

    def compute_loss(step, batch):
        logits, schedule_fraction = network(batch["CT"]), min(1, (step - 3) / 10)
        weight = 2 if step < 3 else 0.2 + 0.4 * (1 + math.cos(math.pi * schedule_fraction))
        dice_loss = DiceLoss(**dice_arguments)(logits, batch["SEG"])
        return weight * compute_cross_entropy(logits, batch) + (4 <= step <= 9) * dice_loss

    expected_weights = run_reference_loop(tmp_path, overrides, network, compute_loss)
    backward_call_count, original_backward = 0, torch.Tensor.backward

    def count_backward_call(tensor, **kwargs):
        nonlocal backward_call_count
        backward_call_count += "inputs" in kwargs  # Only the training step passes `inputs`.
        original_backward(tensor, **kwargs)

    monkeypatch.setattr(torch.Tensor, "backward", count_backward_call)
    torch.testing.assert_close(train_and_load_weights(tmp_path, overrides), expected_weights)
    assert backward_call_count == STEPS_PER_EPOCH + 6


def test_criteria_apply_to_submodules_and_several_targets(tmp_path, store):
    criteria = build_criteria(
        {
            "output": {"SEG": "CrossEntropyLoss", "0.5": "L1Loss"},
            "body:0": {"SEG": "CrossEntropyLoss", "None": "std_loss:StdLoss"},
        }
    )
    (tmp_path / "std_loss.py").write_text(
        "def StdLoss():\n    return lambda output: output.std()\n"
    )
    overrides, network = write_two_layer_network(tmp_path, outputs_criterions=criteria)

    def compute_loss(_, batch):
        features, output = network.body[0](batch["CT"]), network(batch["CT"])
        downsampled_batch = {"SEG": batch["SEG"][..., 1::2, 1::2, 1::2]}
        return (
            compute_cross_entropy(output, batch)
            + (output - 0.5).abs().mean()
            + compute_cross_entropy(features, downsampled_batch)
            + features.std()
        )

    expected_weights = run_reference_loop(tmp_path, overrides, network, compute_loss)
    torch.testing.assert_close(train_and_load_weights(tmp_path, overrides), expected_weights)
    assert {"train/body:0/SEG/CrossEntropyLoss", "train/0.5/L1Loss"} <= read_metrics()[0].keys()


@pytest.mark.parametrize("criterion", ["L1Loss", "masked_loss:MaskedLoss"])
def test_second_target_is_mask_or_argument(tmp_path, store, criterion):
    (tmp_path / "masked_loss.py").write_text(MASKED_LOSS_SOURCE)
    overrides = REFERENCE_LOOP_OVERRIDES | {
        f"{CONV_KEY}.out_channels": 1,
        f"{CONV_KEY}.outputs_criterions": build_criteria({"output": {"copy;SEG": criterion}}),
        f"{DATASET_KEY}.groups_src.CT.groups_dest.copy": {"is_input": False},
        f"{DATASET_KEY}.Patch": {},
    }
    del overrides[LOSSES_KEY]
    network = nn.Conv3d(1, 1, 1)

    def compute_loss(_, batch):
        return (network(batch["CT"]) - batch["copy"])[batch["SEG"] > 0].abs().mean()

    expected_weights = run_reference_loop(tmp_path, overrides, network, compute_loss)
    torch.testing.assert_close(train_and_load_weights(tmp_path, overrides), expected_weights)


def test_deep_supervision_halves_weight_of_each_head(tmp_path, store):
    network_arguments = SMALL_NETWORK_ARGUMENTS | {
        "kernel_size": [3] * 4,
        "strides": [1, 2, 2, 2],
        "upsample_kernel_size": [2] * 3,
        "filters": [2] * 4,
        "deep_supervision": True,
        "deep_supr_num": 2,
    }
    criteria = build_criteria({"output": {"SEG": "CrossEntropyLoss"}})
    overrides = build_model_overrides(
        "DynUNet", **network_arguments, **CONSTANT_SGD_SETTINGS, outputs_criterions=criteria
    )
    overrides[f"{DATASET_KEY}.subset"] = "case0"
    network = DynUNet(**network_arguments)

    def compute_loss(_, batch):
        losses = [compute_cross_entropy(head, batch) for head in network(batch["CT"]).unbind(1)]
        return sum(weight / 7 * loss for weight, loss in zip((4, 2, 1), losses, strict=True))

    expected_weights = run_reference_loop(tmp_path, overrides, network, compute_loss)
    actual_weights = train_and_load_weights(tmp_path, overrides)
    torch.testing.assert_close(actual_weights, expected_weights, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("channel_count", [1, 4])
def test_default_loss_equals_monai_dice_ce(channel_count):
    torch.manual_seed(0)
    logits = torch.randn(3, channel_count, 5, 6, 7)
    labels = torch.randint(max(2, channel_count), (3, 1, 5, 6, 7))
    is_binary = channel_count == 1
    reference_loss = DiceCELoss(
        include_background=is_binary,
        to_onehot_y=not is_binary,
        sigmoid=is_binary,
        softmax=not is_binary,
        batch=True,
    )
    expected_loss = reference_loss(logits, labels.float())
    torch.testing.assert_close(DiceCE()(logits, labels.byte()), expected_loss)


def test_ignore_label_is_excluded_from_losses_scores_and_sampling(tmp_path):
    for index in range(3):
        image, labels = create_phantom(index)
        labels[:, :9] = 255
        write_sitk_image(tmp_path / "dataset" / f"case{index}" / "CT.mha", image)
        write_sitk_image(tmp_path / "dataset" / f"case{index}" / "SEG.mha", labels)
    pipeline.prepare("dataset")
    overrides = REFERENCE_LOOP_OVERRIDES | {
        f"{CONV_KEY}.ignore_label": 255,
        f"{DATASET_KEY}.validation": "case2",
    }
    network = nn.Conv3d(1, 3, 1)

    def compute_loss(_, batch):
        return F.cross_entropy(network(batch["CT"]), batch["SEG"][:, 0].long(), ignore_index=255)

    expected_weights = run_reference_loop(tmp_path, overrides, network, compute_loss)
    torch.testing.assert_close(train_and_load_weights(tmp_path, overrides), expected_weights)

    default_loss_overrides = {
        f"{CONV_KEY}.outputs_criterions": None,
        f"{CONV_KEY}.optimizer": {"lr": 0.3},
        "Trainer.epochs": 12,
    }
    train_and_load_weights(tmp_path, overrides | default_loss_overrides | FIXED_STANDARDIZATION)
    assert read_metrics()[-1]["validation/dice"] == 1
    output_paths = pipeline.predict("dataset", "Checkpoints/RUN/models/final.pth", "predictions")
    np.testing.assert_array_equal(read_sitk_voxels(output_paths["case2"]), create_phantom(2)[1])
    assert pipeline.evaluate("predictions", "dataset", "scores")["held_out"]["mean"] == 1

    patch_config = {"patch_size": [2, 2, 2], "sampling": "random", "foreground": 1}
    config_path = write_config(tmp_path, overrides | {f"{DATASET_KEY}.Patch": patch_config})
    for batch in itertools.islice(pipeline.loader(config_path), 30):
        assert all(((patch > 0) & (patch < 255)).any() for patch in batch["SEG"])


def test_overlapping_regions_are_trained_and_decoded_to_labels(tmp_path, store):
    region_overrides = {
        f"{CONV_KEY}.regions": {"tumor": [1, 2], "core": 2},
        f"{CONV_KEY}.out_channels": "auto",
    }
    overrides = REFERENCE_LOOP_OVERRIDES | region_overrides | {LOSSES_KEY: "BCEWithLogitsLoss"}
    network = nn.Conv3d(1, 2, 1)

    def compute_loss(_, batch):
        region_masks = torch.cat([batch["SEG"] > 0, batch["SEG"] == 2], 1).float()
        return F.binary_cross_entropy_with_logits(network(batch["CT"]), region_masks)

    expected_weights = run_reference_loop(tmp_path, overrides, network, compute_loss)
    torch.testing.assert_close(train_and_load_weights(tmp_path, overrides), expected_weights)

    schedule_overrides = {f"{CONV_KEY}.optimizer": {"lr": 0.2}, "Trainer.epochs": 8}
    train_and_load_weights(tmp_path, region_overrides | FIXED_STANDARDIZATION | schedule_overrides)
    output_paths = pipeline.predict("dataset", "Checkpoints/RUN/models/final.pth", "predictions")
    np.testing.assert_array_equal(read_sitk_voxels(output_paths["case1"]), create_phantom(1)[1])


def test_out_of_range_label_in_patch_stops_run(tmp_path, store):
    (tmp_path / "invalid_labels.py").write_text(INVALID_LABEL_SOURCE)
    overrides = {
        f"{SEG_KEY}.patch_transforms": "invalid_labels:shift_labels",
        "Trainer.epochs": 3,
        f"{DATASET_KEY}.num_workers": 0,
    }
    error_pattern = r"step \d\d: SEG has the label [789] in case case\d at \["
    with pytest.raises(PipelineError, match=error_pattern):
        train_and_load_weights(tmp_path, overrides)
    checkpoint = load_checkpoint("Checkpoints/RUN/checkpoints/checkpoint_1_full.pth")
    assert checkpoint["training_state"]["epochs"] == [1]
