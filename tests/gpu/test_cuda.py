"""The tests that need a GPU. docs/training.md states which of them have run on one.

They read and write files with nibabel, so that they run on hosts without SimpleITK.
"""

import nibabel
import numpy as np
import pytest
import torch
from helpers import (
    CONSTANT_SGD_SETTINGS,
    DATASET_KEY,
    SMALL_NETWORK_ARGUMENTS,
    build_gan_overrides,
    build_model_overrides,
    create_phantom,
    load_member_weights,
    read_metrics,
    write_config,
)
from reference_loops import create_trainer

import pipeline
from pipeline.data.device_cache import measure_device_memory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
requires_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
UNET_OVERRIDES = build_model_overrides(
    "UNet",
    **SMALL_NETWORK_ARGUMENTS,
    **CONSTANT_SGD_SETTINGS,
    channels=[4, 8, 8],
    strides=[2, 2],
    norm="batch",
)


def write_nifti_case(directory, **voxels_by_group):
    directory.mkdir(parents=True)
    for group, voxels in voxels_by_group.items():
        nibabel.save(nibabel.Nifti1Image(voxels.T, np.eye(4)), directory / f"{group}.nii")


@pytest.fixture
def store(tmp_path):
    for seed in range(4):
        image, labels = create_phantom(seed)
        write_nifti_case(tmp_path / "dataset" / f"case{seed}", CT=image, SEG=labels)
    return pipeline.prepare(tmp_path / "dataset")


def train_on_device(directory, overrides, **options):
    """Return the final weights. Without `cpu` or `gpu` in `options`, the run selects a GPU."""
    config_path = write_config(directory, overrides)
    return load_member_weights(pipeline.train(config_path, overwrite=True, **options))


def assert_close_across_devices(actual, expected_weights):
    torch.testing.assert_close(actual, expected_weights, atol=3e-2, rtol=3e-2)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"Trainer.autocast": True, f"{DATASET_KEY}.pin_memory": True},
        {"Trainer.compile": True},
        {"Trainer.gradient_checkpoints": "model:1", "Trainer.ema_decay": 0.5},
    ],
)
def test_gpu_is_default_device_and_matches_cpu(tmp_path, store, overrides):
    overrides = UNET_OVERRIDES | overrides
    expected_weights = train_on_device(tmp_path, overrides | {"Trainer.compile": False}, cpu=1)
    assert_close_across_devices(train_on_device(tmp_path, overrides), expected_weights)
    assert read_metrics()[0]["memory/gpu_bytes"] > 0


@pytest.mark.parametrize("optimizer_name", ["AdamW", "Muon", "SGD"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_step_does_not_synchronize_and_reports_errors(tmp_path, store, optimizer_name, is_compiled):
    overrides = UNET_OVERRIDES | {
        "Trainer.Model.UNet.optimizer": {"name": optimizer_name},
        "Trainer.Model.UNet.dropout": 0.1,
        "Trainer.autocast": True,
        "Trainer.ema_decay": 0.9,
        "Trainer.compile": is_compiled,
    }
    trainer = create_trainer(write_config(tmp_path, overrides), device="cuda:0")
    batch = trainer.training_loader.load_batch(0)
    batch.update({group: tensor.cuda() for group, tensor in batch.items()})
    for _ in range(3):
        trainer.train_step(batch)
    assert trainer.is_compiled == is_compiled
    parameters = trainer.phases[0].optimizer.parameters
    expected_parameters = [parameter.clone() for parameter in parameters]
    batch["SEG"].fill_(9)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            trainer.train_step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(pipeline.PipelineError, match="step 4: SEG has the label 9"):
        trainer.read_step_results()
    if optimizer_name != "SGD":  # It cannot skip an update on the device.
        assert all(map(torch.equal, parameters, expected_parameters))


def test_compiled_gan_matches_eager_gan(tmp_path, store, capsys):
    overrides = build_gan_overrides(0.01, 0.001)
    expected_weights = train_on_device(tmp_path, overrides)
    actual_weights = train_on_device(tmp_path, overrides | {"Trainer.compile": True})
    assert "without compilation" not in capsys.readouterr().out
    assert_close_across_devices(actual_weights, expected_weights)


@pytest.mark.parametrize("target", ["SEG", "MR"])
def test_config_planned_for_one_day_fits_gpu_memory_limit(tmp_path, target):
    for seed in range(2):
        image, labels = create_phantom(seed, (160, 160, 160))
        write_nifti_case(tmp_path / "dataset" / f"case{seed}", CT=image, MR=-image, SEG=labels)
    store = pipeline.prepare("dataset")
    assert "On a GPU" in pipeline.init(store, target=target).read_text()
    config_path = pipeline.init(store, "day.yml", target=target, time="1d", gpu_memory="6GiB")
    # The workspaces of cuDNN's benchmarks grow with the free memory.
    overrides = {
        "Trainer.epochs": 1,
        "Trainer.steps_per_epoch": 5,
        "Trainer.cudnn_benchmark": False,
    }
    pipeline.train(config_path, overrides)
    assert 1 << 29 < torch.cuda.max_memory_allocated() < 5.5 * (1 << 30)


def test_init_times_the_gpu(tmp_path, store, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    config_text = pipeline.init(store, speed="measure").read_text()
    assert "On a GPU" in config_text and any((tmp_path / "cache/pipeline/speed").iterdir())


def test_measured_peak_excludes_the_first_pass():
    sizes = iter([1 << 30, 1 << 26])

    def run_passes():
        torch.empty(next(sizes), dtype=torch.uint8, device="cuda:0")

    memory = measure_device_memory(torch.device("cuda:0"), run_passes)
    assert 1 << 26 <= memory.peak_bytes - torch.cuda.memory_reserved() < 1 << 29


def test_float16_training_scales_clips_and_resumes(tmp_path, store, monkeypatch):
    overrides = build_gan_overrides(0.01, 0.001) | {"Trainer.Model.Conv3d.gradient_clip": 1}
    expected_weights = train_on_device(tmp_path, overrides | {"Trainer.epochs": 2}, cpu=1)
    monkeypatch.setattr("pipeline.models.network.select_autocast_dtype", lambda _: torch.float16)
    train_on_device(tmp_path, overrides | {"Trainer.autocast": True, "Trainer.epochs": 1})
    actual_weights = load_member_weights(pipeline.resume("Config.yml", {"Trainer.epochs": 2}))
    assert_close_across_devices(actual_weights, expected_weights)


def test_ensemble_prediction_on_gpu_matches_cpu(tmp_path, store):
    train_on_device(tmp_path, UNET_OVERRIDES | {"strategy.strategy_type": "deep_ensemble"})
    model_path, probabilities = "Checkpoints/RUN/models/final.pth", []
    for device_name, options in (("gpu", {"gpu": 0}), ("cpu", {"cpu": True})):
        pipeline.predict(
            "dataset/case0", model_path, device_name, probabilities=True, mirror=True, **options
        )
        probabilities.append(nibabel.load(f"{device_name}/case0/SEG_probabilities.nii").get_fdata())
    assert_close_across_devices(*probabilities)


@requires_two_gpus
def test_two_ranks_match_one_rank(tmp_path, store):
    expected_weights = train_on_device(
        tmp_path, UNET_OVERRIDES | {f"{DATASET_KEY}.batch_size": 4}, gpu=0
    )
    assert_close_across_devices(
        train_on_device(tmp_path, UNET_OVERRIDES, gpu=[0, 1]), expected_weights
    )


@requires_two_gpus
def test_network_split_across_two_gpus_matches_one_gpu(tmp_path, store):
    overrides = UNET_OVERRIDES | {"Trainer.gpu_checkpoints": "model:1:submodule:1"}
    expected_weights = train_on_device(tmp_path, UNET_OVERRIDES, gpu=0)
    assert_close_across_devices(train_on_device(tmp_path, overrides, gpu=[0, 1]), expected_weights)
