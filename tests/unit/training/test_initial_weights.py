"""The loading of `initial_weights` into a network with other channels, and frozen modules."""

from pathlib import Path

import pytest
import torch
from helpers import (
    CONV_KEY,
    DATASET_KEY,
    assert_identical,
    build_model_overrides,
    load_member_weights,
    train_and_load_weights,
    write_config,
)
from monai.networks.nets import DynUNet, SegResNet, UNet, VNet
from torch import nn

import pipeline
from pipeline.config.instantiation import ClassResolver
from pipeline.config.model_schema import NetworkConfig
from pipeline.core.errors import PipelineError
from pipeline.models.unet import ResidualUNet
from pipeline.training.freezing import freeze_modules
from pipeline.training.initial_weights import build_channel_mappings, load_initial_weights

LEVEL_ARGUMENTS = {"filters": [8, 8, 8], "kernel_size": [3, 3, 3], "strides": [1, 2, 2]}
DYNUNET_ARGUMENTS = LEVEL_ARGUMENTS | {"upsample_kernel_size": [2, 2], "deep_supervision": True}
ARGUMENTS_BY_CLASS = {
    ResidualUNet: LEVEL_ARGUMENTS | {"deep_supr_num": 1},
    DynUNet: DYNUNET_ARGUMENTS | {"res_block": True},
    SegResNet: {"blocks_down": [1, 1], "blocks_up": [1]},
    UNet: {"channels": [8, 8], "strides": [2], "num_res_units": 2},
}
UNET_KEY = "Trainer.Model.ResidualUNet"


def create_network_pair(network_class, source_counts, counts, **keys):
    """Return a random network, and one with other channel counts that has loaded its weights."""

    def build_arguments(in_channels, out_channels):
        channels = {"spatial_dims": 2, "in_channels": in_channels, "out_channels": out_channels}
        return channels | ARGUMENTS_BY_CLASS.get(network_class, {})

    source = network_class(**build_arguments(*source_counts))
    for parameter in source.parameters():  # Biases are often initialized to 0.
        parameter.data += 0.1 * torch.randn_like(parameter)
    module = network_class(**(arguments := build_arguments(*counts)))
    config = NetworkConfig.model_validate({"initial_weights": "source.pth", **keys})
    freeze_modules(module, config.freeze)
    mappings = build_channel_mappings(
        config, module, ClassResolver(Path()), network_class, arguments
    )
    load_initial_weights(module, config, source.state_dict(), mappings)
    return source, module


def compute_heads(module, images):
    """Return the training outputs, stacked along the batch axis at the input's resolution."""
    output = module.train()(images)
    heads = (
        output if isinstance(output, list) else output.unbind(1) if output.ndim == 5 else [output]
    )
    return torch.cat([nn.functional.interpolate(head, images.shape[2:]) for head in heads])


@pytest.mark.parametrize("network_class", ARGUMENTS_BY_CLASS)
def test_mapped_inputs_give_the_source_output_for_the_mean_image(network_class):
    source, module = create_network_pair(
        network_class, (3, 2), (4, 2), initial_input_channels=[1, [0, 2], 1, 1]
    )
    images = torch.randn(2, 4, 16, 16)
    source_images = torch.stack([images[:, 1], images[:, [0, 2, 3]].mean(1), images[:, 1]], 1)
    expected = compute_heads(source, source_images)
    torch.testing.assert_close(compute_heads(module, images), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("network_class", [ResidualUNet, DynUNet, SegResNet])
@pytest.mark.parametrize("channels", [[0, 2, None], [0, 2, None, None]])
def test_mapped_outputs_equal_those_of_the_source_in_every_head(network_class, channels):
    source, module = create_network_pair(
        network_class, (1, 3), (1, len(channels)), initial_output_channels=channels
    )
    images = torch.randn(2, 1, 16, 16)
    heads, source_heads = compute_heads(module, images), compute_heads(source, images)
    torch.testing.assert_close(heads[:, :2], source_heads[:, [0, 2]], atol=1e-4, rtol=1e-4)
    differences = (heads[:, 2, None] - source_heads).abs().amax((2, 3))
    assert differences.min() > 1e-2


def test_permuted_outputs_permute_a_head_of_several_layers():
    source, module = create_network_pair(UNet, (1, 3), (1, 3), initial_output_channels=[2, 0, 1])
    images = torch.randn(2, 1, 16, 16)
    torch.testing.assert_close(module(images), source(images)[:, [2, 0, 1]], atol=1e-4, rtol=1e-4)


def test_network_with_a_constraint_on_its_channel_count_is_adapted():
    source, module = create_network_pair(VNet, (1, 2), (2, 2), initial_input_channels=[0, 0])
    image = torch.randn(1, 1, 16, 16)
    output = module.eval().in_tr(image.repeat(1, 2, 1, 1))
    torch.testing.assert_close(output, source.eval().in_tr(image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"initial_output_channels": [0, 1]}, "one entry for each of out_channels=3"),
        ({"initial_output_channels": [0, 1, 2]}, "index 2, but the file's network has 2 output"),
        ({"initial_output_channels": [0, 1, None], "freeze": "heads"}, "no weights for heads.0"),
        ({"freeze": ["heads:0"]}, "no weights for heads.0"),
        ({"freeze": ["encodr"]}, "no module 'encodr' that has weights. Did you mean 'encoder'"),
        ({"freeze": ["encoder", "upsamplers", "decoder", "heads"]}, "includes all parameters"),
    ],
)
def test_invalid_keys_are_rejected(keys, message):
    with pytest.raises(PipelineError, match=message):
        create_network_pair(ResidualUNet, (1, 2), (1, 3), **keys)


def test_wrapped_state_dict_is_loaded(tmp_path, store):
    network = nn.Conv3d(1, 3, 1)
    torch.save({"epoch": 7, "model": nn.DataParallel(network).state_dict()}, "wrapped.pt")
    overrides = {f"{CONV_KEY}.initial_weights": "wrapped.pt", f"{CONV_KEY}.optimizer.lr": 0}
    assert_identical(train_and_load_weights(tmp_path, overrides), dict(network.cpu().state_dict()))


def test_frozen_modules_do_not_change_in_a_resumed_run(tmp_path, store):
    arguments = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3, **LEVEL_ARGUMENTS}
    source = ResidualUNet(**arguments)
    source(torch.randn(2, 1, 8, 8, 8))  # This changes the running statistics.
    torch.save(source_state := source.state_dict(), "source.pt")
    overrides = build_model_overrides("pipeline.models.unet:ResidualUNet", **arguments) | {
        f"{UNET_KEY}.initial_weights": "source.pt",
        f"{UNET_KEY}.freeze": ["encoder.0", "encoder:2", "upsamplers"],
        f"{UNET_KEY}.optimizer": {"name": "Muon", "lr": 0.01, "weight_decay": 1},
        f"{UNET_KEY}.schedulers": {"ConstantLR": {"factor": 1}},
        f"{DATASET_KEY}.Patch.sampling": "random",
        "Trainer.steps_per_epoch": 2,
        "Trainer.ema_decay": 0.9,
        "Trainer.gradient_checkpoints": ["encoder:2"],
    }
    weights = train_and_load_weights(tmp_path, overrides | {"Trainer.epochs": 2})
    frozen_keys = [
        key for key in weights if key.startswith(("encoder.0", "encoder.2", "upsamplers"))
    ]
    assert [key for key in weights if weights[key].equal(source_state[key])] == frozen_keys

    train_and_load_weights(tmp_path, overrides)
    model_path = pipeline.resume(write_config(tmp_path, overrides | {"Trainer.epochs": 2}), cpu=1)
    assert_identical(load_member_weights(model_path), weights)
