"""The construction, initial weights, devices and activation checkpointing of networks."""

import json
import shutil

import pytest
import torch
import yaml
from helpers import (
    CONSTANT_SGD_SETTINGS,
    CONV_KEY,
    DATASET_KEY,
    SMALL_NETWORK_ARGUMENTS,
    assert_identical,
    build_criteria,
    build_model_overrides,
    load_member_weights,
    train_and_load_weights,
    write_config,
)
from monai.networks.nets import UNet
from reference_loops import UNET_ARGUMENTS, override_compile_arguments, write_two_layer_network

import pipeline
from pipeline import PipelineError
from pipeline.models.network import Network
from pipeline.training.networks import split_across_devices

UNET_OVERRIDES = build_model_overrides("UNet", **UNET_ARGUMENTS)
TWO_INPUT_NETWORK_SOURCE = """
import pathlib
import torch

class TwoInputConv(torch.nn.Conv3d):
    def forward(self, first_input, second_input):
        features = super().forward(first_input - second_input)
        pathlib.Path("bit_count.txt").write_text(str(torch.finfo(features.dtype).bits))
        if not self.training:
            return features
        return features.view(-1).view(features.shape)  # This fails in channels-last format.
"""


def test_network_file_provides_defaults_that_config_overrides(tmp_path, store):
    (network_directory := tmp_path / "networks").mkdir()
    arguments = {"in_channels": "auto", "out_channels": "auto", "kernel_size": 1, "bias": False}
    network_file_text = yaml.safe_dump({"classpath": "Conv3d", "arguments": arguments})
    (network_directory / "Tiny.yml").write_text(network_file_text)
    model_config = {"classpath": "networks/Tiny.yml", "Tiny": {"kernel_size": 3, "padding": 1}}
    weights = train_and_load_weights(tmp_path, {"Trainer.Model": model_config})
    assert {name: tensor.shape for name, tensor in weights.items()} == {"weight": (3, 1, 3, 3, 3)}
    shutil.rmtree(network_directory)  # The saved config of the run does not need the file.
    model_path = pipeline.train("Checkpoints/RUN/config.yml", overwrite=True, cpu=1)
    assert_identical(load_member_weights(model_path), weights)


def test_monai_strides_may_differ_by_axis(tmp_path, store):
    overrides = build_model_overrides(
        "UNet", **SMALL_NETWORK_ARGUMENTS, channels=[4, 4, 4], strides=[[1, 2, 2], 2]
    )
    patch_overrides = {f"{DATASET_KEY}.Patch.patch_size": [6, 16, 16]}
    assert train_and_load_weights(tmp_path, overrides | patch_overrides)
    overrides["Trainer.Model.UNet.strides"] = [[1, 2.5, 2], 2]
    with pytest.raises(PipelineError, match="strides: expected"):
        train_and_load_weights(tmp_path, overrides)


def test_dim_is_passed_to_network_and_checked_against_patch(tmp_path, store):
    train_and_load_weights(tmp_path, write_two_layer_network(tmp_path, dim=3)[0])
    assert (tmp_path / "dim.txt").read_text() == "3"
    overrides = build_model_overrides(
        "UNet", in_channels=1, out_channels=3, channels=[2, 4], strides=[2], dim=2
    )
    patch_overrides = {f"{DATASET_KEY}.Patch.patch_size": [1, 24, 28]}
    weights = train_and_load_weights(tmp_path, overrides | patch_overrides)
    assert weights["model.0.conv.weight"].ndim == 4
    with pytest.raises(PipelineError, match="dim is 2, but the patch has 3 axes"):
        train_and_load_weights(tmp_path, overrides)


@pytest.mark.parametrize(("autocast", "bit_count"), [(False, "32"), (True, "16")])
def test_local_network_with_two_inputs_runs_in_mixed_precision(
    tmp_path, store, monkeypatch, autocast, bit_count
):
    monkeypatch.setattr("pipeline.models.network.select_autocast_dtype", lambda _: torch.bfloat16)
    (tmp_path / "network.py").write_text(TWO_INPUT_NETWORK_SOURCE)
    overrides = build_model_overrides(
        "network:TwoInputConv", in_channels=1, out_channels=3, kernel_size=3, padding=1
    )
    overrides[f"{DATASET_KEY}.groups_src.CT.groups_dest.second.transforms"] = "Normalize"
    pipeline.train(write_config(tmp_path, overrides | {"Trainer.autocast": autocast}))
    assert (tmp_path / "bit_count.txt").read_text() == bit_count


def test_initial_weights_are_loaded_and_their_training_cases_not_scored(tmp_path, store, capsys):
    overrides, _ = write_two_layer_network(tmp_path)
    pretraining_overrides = {"Trainer.train_name": "FIRST", f"{DATASET_KEY}.subset": "0:3"}
    initial_weights = train_and_load_weights(tmp_path, overrides | pretraining_overrides)
    overrides |= {
        "Trainer.Model.TwoLayers.initial_weights": "Checkpoints/FIRST/models/final.pth",
        "Trainer.Model.TwoLayers.optimizer": {"lr": 0},
        "Trainer.manual_seed": 5,
        f"{DATASET_KEY}.validation": "2:4",
    }
    assert_identical(train_and_load_weights(tmp_path, overrides), initial_weights)
    scores = json.loads((tmp_path / "Checkpoints/RUN/scores.json").read_text())
    assert list(scores["rows"]["member 0"]["cases"]) == ["case3"]

    torch.save(initial_weights | {"head.bias": torch.zeros(9)}, tmp_path / "state_dict.pth")
    overrides["Trainer.Model.TwoLayers.initial_weights"] = "state_dict.pth"
    weights = train_and_load_weights(tmp_path, overrides)
    changed_names = [
        name for name in initial_weights if not initial_weights[name].equal(weights[name])
    ]
    assert changed_names == ["head.bias"]
    assert "no matching tensor for head.bias" in capsys.readouterr().out
    with pytest.raises(PipelineError, match="from another network"):
        train_and_load_weights(tmp_path, {f"{CONV_KEY}.initial_weights": "state_dict.pth"})


def test_gradient_checkpoints_save_fewer_tensors_and_preserve_weights(tmp_path, store):
    def train_and_count_saved_elements(module_paths):
        element_counts = []

        def record_tensor(tensor):
            element_counts.append(tensor.numel())
            return tensor

        overrides = UNET_OVERRIDES | {"Trainer.gradient_checkpoints": module_paths}
        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            return train_and_load_weights(tmp_path, overrides), sum(element_counts)

    expected_weights, baseline_element_count = train_and_count_saved_elements([])
    actual_weights, element_count = train_and_count_saved_elements(["model:0", "model:1"])
    assert_identical(
        actual_weights, expected_weights
    )  # This covers dropout and batch norm's running statistics.
    assert list(actual_weights) == list(expected_weights)
    assert element_count < 0.9 * baseline_element_count
    with pytest.raises(PipelineError, match="gradient_checkpoints: there is no module 'model:9'"):
        train_and_count_saved_elements("model:9")


def test_gradient_checkpoints_preserve_module_paths_of_criteria(tmp_path, store):
    criterion = {"SEG": "CrossEntropyLoss"}
    criteria = build_criteria({"output": criterion, "body": criterion, "body:0": criterion})
    overrides, _ = write_two_layer_network(tmp_path, outputs_criterions=criteria)
    expected_weights = train_and_load_weights(tmp_path, overrides)
    overrides["Trainer.gradient_checkpoints"] = ["body", "body:0", "head", "head"]
    assert_identical(train_and_load_weights(tmp_path, overrides), expected_weights)


@pytest.mark.parametrize("output_path", ["output", "model:0:conv"])
def test_gradient_checkpoints_with_compile_preserve_weights_and_buffers(
    tmp_path, store, monkeypatch, capsys, output_path
):
    # A hook inside a checkpointed module causes a graph break, after which the module runs eagerly.
    is_full_graph = output_path == "output"
    override_compile_arguments(monkeypatch, backend="aot_eager", fullgraph=is_full_graph)
    criteria = build_criteria(
        {output_path: {"0": "MSELoss"}} | {"output": {"SEG": "CrossEntropyLoss"}}
    )
    overrides = build_model_overrides(
        "UNet", **UNET_ARGUMENTS, **CONSTANT_SGD_SETTINGS, outputs_criterions=criteria
    )
    expected_weights = train_and_load_weights(tmp_path, overrides)
    overrides |= {"Trainer.compile": True, "Trainer.gradient_checkpoints": ["model:0", "model:1"]}
    actual_weights = train_and_load_weights(tmp_path, overrides)
    assert "without compilation" not in capsys.readouterr().out
    assert list(actual_weights) == list(expected_weights)
    torch.testing.assert_close(
        actual_weights, expected_weights
    )  # This includes batch norm's running statistics.


def test_gradient_checkpoints_also_limit_activation_memory_during_setup(tmp_path, store):
    class SavedTensor:
        current_bytes = peak_bytes = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            SavedTensor.current_bytes += tensor.nbytes
            SavedTensor.peak_bytes = max(SavedTensor.peak_bytes, SavedTensor.current_bytes)

        def __del__(self):
            SavedTensor.current_bytes -= self.tensor.nbytes

    def measure_peak_bytes(module_paths):
        SavedTensor.peak_bytes = 0
        overrides = build_model_overrides("UNet", **UNET_ARGUMENTS | {"channels": [32, 32, 32]})
        overrides["Trainer.gradient_checkpoints"] = module_paths
        with torch.autograd.graph.saved_tensors_hooks(SavedTensor, lambda handle: handle.tensor):
            train_and_load_weights(tmp_path, overrides)
        return SavedTensor.peak_bytes

    assert measure_peak_bytes(["model"]) < measure_peak_bytes([]) / 2


def test_gpu_checkpoints_move_later_modules_to_next_device(tmp_path, store):
    devices, inputs = [torch.device("cpu"), torch.device("meta")], [torch.zeros(2, 1, 8, 8, 8)]
    network = Network(UNet(**UNET_ARGUMENTS), devices[0], autocast=False)
    split_across_devices(network, ["model:1:submodule:1"], devices, inputs)
    cpu_module_names = {
        name.rpartition(".conv")[0]
        for name, parameter in network.module.named_parameters()
        if parameter.is_cpu
    }
    assert cpu_module_names - {""} == {"model.0", "model.1.submodule.0"}
    assert network(inputs)[0].is_meta  # The skip connections cross between the two devices.
    with pytest.raises(PipelineError, match="each rank needs 2 GPUs; this run has 0"):
        train_and_load_weights(tmp_path, UNET_OVERRIDES | {"Trainer.gpu_checkpoints": "model:1"})
