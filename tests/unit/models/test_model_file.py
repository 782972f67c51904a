"""Tests that loading a model file detects corruption and runs no untrusted code."""

import os
from pathlib import Path

import pytest
import torch
from helpers import (
    SMALL_NETWORK_ARGUMENTS,
    build_model_overrides,
    load_checkpoint,
    load_member_weights,
    write_config,
    write_exact_model,
)
from monai.networks.nets import FlexibleUNet

import pipeline
from pipeline import PipelineError
from pipeline.config.instantiation import ClassResolver, validate_arguments

UNET_ARGUMENTS = SMALL_NETWORK_ARGUMENTS | {"out_channels": 5, "channels": [4, 8], "strides": [2]}
# Each payload below would create this directory if it ran.
MARKER_DIRECTORY = "marker"
MKDIR_ARGUMENT = {"classpath": "os:mkdir", "path": MARKER_DIRECTORY}


@pytest.fixture
def model_path(tmp_path, store):
    return pipeline.train(write_config(tmp_path))


@pytest.fixture
def unet_model_path(tmp_path, store):
    return pipeline.train(write_config(tmp_path, build_model_overrides("UNet", **UNET_ARGUMENTS)))


def assert_rejected_without_running_code(model_path, checkpoint, error_pattern, **options):
    torch.save(checkpoint, model_path)
    with pytest.raises(PipelineError, match=error_pattern):
        pipeline.predict("dataset", model_path, "out", **options)
    assert not Path(MARKER_DIRECTORY).exists()


@pytest.mark.parametrize(
    "classpath", ["os:mkdir", "torch:load", "torch.nn.modules.module:warnings"]
)
def test_non_network_classpath_is_rejected(model_path, classpath):
    checkpoint = load_checkpoint(model_path)
    checkpoint["signature"]["model"] |= {
        "classpath": classpath,
        "arguments": {"path": MARKER_DIRECTORY},
    }
    assert_rejected_without_running_code(model_path, checkpoint, r"--trust-code|there is no")


@pytest.mark.parametrize(
    "model_fields",
    [
        {"classpath": "os:system", "arguments": {"command": f"mkdir {MARKER_DIRECTORY}"}},
        {"classpath": "torch.nn.modules.module.warnings.sys:exit"},
        {"classpath": "monai.networks.utils:convert_to_torchscript"},
        {
            "classpath": "custom:Net",
            "code": {"custom.py": f"import os; os.mkdir('{MARKER_DIRECTORY}')"},
        },
        {"classpath": "monai.networks.nets:TorchVisionFCModel", "arguments": {}},
        {"arguments": UNET_ARGUMENTS | {"act": MKDIR_ARGUMENT}},
    ],
)
def test_untrusted_network_runs_no_code(unet_model_path, model_fields):
    checkpoint = load_checkpoint(unet_model_path)
    checkpoint["signature"]["model"] |= model_fields
    error_pattern = r"--trust-code|there is no|cannot import"
    assert_rejected_without_running_code(unet_model_path, checkpoint, error_pattern)


@pytest.mark.parametrize(
    "transform",
    [
        {"os:mkdir": {"path": MARKER_DIRECTORY}},
        {"Lambda": {"func": MKDIR_ARGUMENT}},
        {"SaveImage": {"output_dir": MARKER_DIRECTORY}},
        {"DataStats": {"name": MARKER_DIRECTORY}},
        {"TorchVision": {"name": "Lambda"}},
        {"monai.transforms.utility.array:logging": {}},
    ],
)
def test_untrusted_transform_runs_no_code(model_path, transform):
    checkpoint = load_checkpoint(model_path)
    checkpoint["signature"]["encodings"][0]["CT"]["groups_dest"]["CT"]["transforms"] = [transform]
    error_pattern = r"--trust-code|there is no|cannot import"
    assert_rejected_without_running_code(model_path, checkpoint, error_pattern)


def test_pickled_object_is_never_instantiated(model_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (MARKER_DIRECTORY,)

    checkpoint = load_checkpoint(model_path) | {"states": [MkdirPayload()]}
    error_pattern = "only tensors and built-in types"
    assert_rejected_without_running_code(model_path, checkpoint, error_pattern, trust_code=True)


def test_local_network_requires_trust_code(tmp_path, store):
    model_path = pipeline.train(write_config(tmp_path, write_exact_model(tmp_path)))
    with pytest.raises(PipelineError, match="--trust-code"):
        pipeline.predict("dataset", model_path, "out")


def test_untrusted_network_downloads_no_pretrained_weights(tmp_path):
    resolver = ClassResolver(tmp_path, is_trusted=False)
    arguments = {"in_channels": 1, "out_channels": 2, "backbone": "resnet10", "pretrained": True}
    assert validate_arguments(resolver, FlexibleUNet, arguments, 0, [])["pretrained"] is False


def test_target_group_cannot_escape_the_output_directory(model_path):
    checkpoint = load_checkpoint(model_path)
    checkpoint["signature"]["dataset"]["target"]["group"] = "../../SEG"
    torch.save(checkpoint, model_path)
    with pytest.raises(PipelineError, match=r"target\.group.*cannot be empty or contain a slash"):
        pipeline.predict("dataset", model_path, "out")


def test_corrupt_or_truncated_model_file_is_rejected(model_path):
    file_bytes = bytearray(model_path.read_bytes())
    weight_bytes = load_member_weights(model_path)["weight"].numpy().tobytes()
    file_bytes[file_bytes.index(weight_bytes)] ^= 1
    for invalid_bytes, error_pattern in (
        (file_bytes, "is corrupt"),
        (file_bytes[:-30], "is truncated"),
    ):
        model_path.write_bytes(invalid_bytes)
        with pytest.raises(PipelineError, match=error_pattern):
            pipeline.predict("dataset", model_path, "out")
