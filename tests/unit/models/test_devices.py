"""Device selection, the torch thread count, and the keys that configure torch's backends."""

import pytest
import torch
from helpers import (
    CONSTANT_SGD_SETTINGS,
    assert_identical,
    build_model_overrides,
    load_member_weights,
    train_and_load_weights,
    write_config,
)

import pipeline
from pipeline.config.loading import load_config
from pipeline.core.errors import PipelineError, wrap_external_errors
from pipeline.models.devices import (
    configure_backends,
    select_autocast_dtype,
    select_devices,
    translate_mps_errors,
)

MPS_DEVICE = torch.device("mps", 0)
CONSTANT_RATE = {
    f"Trainer.Model.Conv3d.{key}": value for key, value in CONSTANT_SGD_SETTINGS.items()
}
UNPOOLING_NETWORK_SOURCE = """
import torch
from torch.nn import functional

class UnpoolingNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv3d(1, 3, 1)

    def forward(self, image):
        values, indices = functional.max_pool3d(image, 2, return_indices=True)
        return self.convolution(functional.max_unpool3d(values, indices, 2))
"""


def load_trainer_config(directory, **values):
    overrides = {f"Trainer.{key}": value for key, value in values.items()}
    return load_config(write_config(directory, overrides)).Trainer


def get_backend_flags():
    return {
        "benchmark": torch.backends.cudnn.benchmark,
        "convolution_tf32": torch.backends.cudnn.allow_tf32,
        "matmul_tf32": torch.backends.cuda.matmul.allow_tf32,
        "deterministic_mode": torch.get_deterministic_debug_mode(),
    }


def run_nondeterministic_operation():
    torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))


def test_torch_thread_count_follows_quota_unless_set(monkeypatch):
    thread_counts = [16]
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr("pipeline.models.devices.get_core_count", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", "16")
    select_devices(None, cpu=True)
    assert thread_counts == [16]
    monkeypatch.delenv("OMP_NUM_THREADS")
    select_devices(None, cpu=True)
    assert thread_counts == [16, 3]


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "cpu", "world_size", "expected_device"),
    [
        (False, True, False, 1, "mps:0"),
        (True, True, False, 1, "cuda:0"),
        (False, True, True, 1, "cpu"),
        (False, True, False, 2, "cpu"),
        (False, False, False, 1, "cpu"),
    ],
)
def test_default_device(monkeypatch, has_cuda, has_mps, cpu, world_size, expected_device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    assert select_devices(None, cpu) == [torch.device(expected_device)]


def test_mps_computes_in_float32():
    assert select_autocast_dtype(MPS_DEVICE) == torch.float32


@pytest.mark.parametrize("error_type", [NotImplementedError, RuntimeError, TypeError])
def test_mps_error_names_cpu_option(error_type):
    expected_pattern = "ConvTranspose 3D is not supported.*`--cpu 1`"
    error = error_type("ConvTranspose 3D is not supported on MPS")
    with pytest.raises(PipelineError, match=expected_pattern), translate_mps_errors(MPS_DEVICE):
        raise error
    with (
        pytest.raises(PipelineError, match=expected_pattern) as exception_info,
        translate_mps_errors(MPS_DEVICE),
        translate_mps_errors(MPS_DEVICE),
        wrap_external_errors("the network"),
    ):
        raise error
    assert str(exception_info.value).count("--cpu 1") == 1


@pytest.mark.parametrize(
    ("device", "error"),
    [(torch.device("cpu"), RuntimeError("failed")), (MPS_DEVICE, PipelineError("invalid key"))],
)
def test_error_unrelated_to_mps_is_unchanged(device, error):
    with pytest.raises(type(error)) as exception_info, translate_mps_errors(device):
        raise error
    assert exception_info.value is error


@pytest.mark.parametrize(
    ("values", "changed_flags"),
    [
        ({}, {"benchmark": True}),
        ({"Dataset.Patch.patch_size": [0, 16, 16]}, {}),
        ({"Dataset.Patch.patch_size": [0, 16, 16], "cudnn_benchmark": True}, {"benchmark": True}),
        ({"cudnn_benchmark": False}, {}),
        ({"allow_tf32": True}, {"benchmark": True, "matmul_tf32": True}),
        ({"allow_tf32": False}, {"benchmark": True, "convolution_tf32": False}),
        ({"deterministic": True, "cudnn_benchmark": True}, {"deterministic_mode": 2}),
    ],
)
def test_backend_flags_are_set_and_restored(tmp_path, values, changed_flags):
    config, initial_flags = load_trainer_config(tmp_path, **values), get_backend_flags()
    with pytest.raises(ZeroDivisionError), configure_backends(config):
        assert get_backend_flags() == initial_flags | changed_flags
        raise ZeroDivisionError
    assert get_backend_flags() == initial_flags


def test_nondeterministic_operation_is_rejected(tmp_path):
    config = load_trainer_config(tmp_path, deterministic=True)
    expected_pattern = r"^Trainer.deterministic: .* implementation of put_\. .*deterministic: false"
    with pytest.raises(PipelineError, match=expected_pattern), configure_backends(config):
        run_nondeterministic_operation()
    with (
        pytest.raises(PipelineError, match=expected_pattern),
        configure_backends(config),
        wrap_external_errors("the network"),
    ):
        run_nondeterministic_operation()
    with configure_backends(load_trainer_config(tmp_path)):
        run_nondeterministic_operation()


@pytest.mark.parametrize("value", [True, False, "auto"])
def test_compile_mode_is_parsed(tmp_path, value):
    config = load_trainer_config(tmp_path, compile=value)
    assert config.compile == config.to_dict()["compile"] == value


def test_invalid_compile_mode_is_rejected(tmp_path):
    with pytest.raises(PipelineError, match=r"Trainer.compile: expected true, false or auto"):
        load_trainer_config(tmp_path, compile="always")


def test_deterministic_training_rejects_nondeterministic_layer(tmp_path, store):
    (tmp_path / "unpooling.py").write_text(UNPOOLING_NETWORK_SOURCE)
    overrides = build_model_overrides("unpooling:UnpoolingNetwork")
    train_and_load_weights(tmp_path, overrides)
    with pytest.raises(PipelineError, match=r"^Trainer.deterministic: .* of max_unpooling3d"):
        train_and_load_weights(tmp_path, overrides | {"Trainer.deterministic": True})


def test_backend_keys_may_change_on_resume(tmp_path, store):
    expected_weights = train_and_load_weights(tmp_path, {"Trainer.epochs": 2} | CONSTANT_RATE)
    train_and_load_weights(tmp_path, CONSTANT_RATE)
    values = {"epochs": 2, "cudnn_benchmark": False, "allow_tf32": False, "deterministic": True}
    overrides = {f"Trainer.{key}": value for key, value in values.items()}
    model_path = pipeline.resume("Config.yml", overrides, cpu=1)
    assert_identical(load_member_weights(model_path), expected_weights)
