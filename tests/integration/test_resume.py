"""A resumed run equals an uninterrupted one."""

import itertools
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    assert_identical,
    build_gan_overrides,
    build_model_overrides,
    create_phantom,
    list_checkpoint_names,
    load_checkpoint,
    load_member_weights,
    read_metrics,
    start_forked_process,
    train_and_load_weights,
    write_config,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError
from pipeline.core.errors import RunInterruptedError
from pipeline.models.network import Network
from pipeline.training.trainer import Trainer
from pipeline.training.validation import Validator

RUN_DIRECTORY = Path("Checkpoints/RUN")
CHECKPOINT_DIRECTORY = RUN_DIRECTORY / "checkpoints"
FINAL_MODEL_PATH = RUN_DIRECTORY / "models/final.pth"
DROPOUT_NETWORK_SOURCE = """
from torch import nn

def Net():
    return nn.Sequential(
        nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.Dropout(0.2), nn.Conv3d(4, 3, 1)
    )
"""
TRAINER_OVERRIDES = {
    "Trainer.epochs": 3,
    "Trainer.steps_per_epoch": 10,
    "Trainer.it_validation": 7,
    "Trainer.checkpoint_every": "0.03s",
    "Trainer.ema_decay": 0.9,
    f"{DATASET_KEY}.Patch.sampling": "random",
    f"{DATASET_KEY}.validation": 0.25,
    f"{DATASET_KEY}.num_workers": 2,
    f"{DATASET_KEY}.use_cache": False,
    f"{DATASET_KEY}.augmentations.all.data_augmentations": ["Flip", "GaussianNoise"],
}
SCHEDULER_CONFIGS = {
    "LinearLR": {"nb_step": 4, "interval": "step"},
    "MultiStepLR": {"milestones": [1], "nb_step": 1},
    "ReduceLROnPlateau": {"patience": 0, "threshold": 0.5},
}


@pytest.fixture
def stateful_overrides(tmp_path, store):
    """These overrides enable each feature whose state a checkpoint must restore."""
    (tmp_path / "net.py").write_text(DROPOUT_NETWORK_SOURCE)
    return TRAINER_OVERRIDES | build_model_overrides(
        "net:Net",
        schedulers=SCHEDULER_CONFIGS,
        warmup_steps=3,
        nb_batch_per_step=3,
        gradient_clip=1,
    )


def read_run_results():
    """Return the final weights of each member and the logged metrics, without timings."""
    metric_rows = [
        {name: value for name, value in row.items() if name.startswith(("step", "train", "valid"))}
        for log_path in sorted(Path("Statistics/RUN").glob("**/metrics.jsonl"))
        for row in read_metrics(log_path.parent.relative_to("Statistics"))
    ]
    return [dict(state) for state in load_checkpoint(FINAL_MODEL_PATH)["states"]], metric_rows


def assert_run_results_equal(expected_results):
    (states, metric_rows), (expected_states, expected_rows) = read_run_results(), expected_results
    assert_identical(states, expected_states)
    assert metric_rows == expected_rows


def remove_run_outputs():
    for directory in ("Checkpoints", "Statistics"):
        shutil.rmtree(directory)


def run_training(directory):
    os.chdir(directory)
    pipeline.train("Config.yml", cpu=1)


def start_training_process(directory):
    """Start a process, and return it once it has initialized the run directory."""
    process = start_forked_process(run_training, directory)
    while process.is_alive() and not (RUN_DIRECTORY / "settings.json").exists():
        time.sleep(0.005)
    return process


def raise_signal_on_call(monkeypatch, target_class, method_name, call_number, signal_number):
    """Raise the signal at the start of one call of a method. The first call has number 1."""
    call_counter, original_method = itertools.count(1), getattr(target_class, method_name)

    def signal_and_call_method(*arguments):
        if next(call_counter) == call_number:
            signal.raise_signal(signal_number)
        return original_method(*arguments)

    monkeypatch.setattr(target_class, method_name, signal_and_call_method)


@pytest.mark.parametrize(
    ("scenario", "required_kill_count"), [("single", 10), ("gan", 1), ("ensemble", 2)]
)
def test_run_killed_at_random_time_resumes_bit_identically(
    tmp_path, stateful_overrides, scenario, required_kill_count
):
    ensemble_overrides = {"strategy.strategy_type": "bootstrap", "Trainer.epochs": 1}
    overrides = {
        "single": stateful_overrides,
        "gan": build_gan_overrides(0.01, 0.001) | TRAINER_OVERRIDES,
        "ensemble": stateful_overrides | ensemble_overrides,
    }[scenario]
    config_path = write_config(tmp_path, overrides)
    process, start_time = start_training_process(tmp_path), time.time()
    process.join()
    expected_results, duration_seconds = (
        read_run_results(),
        FINAL_MODEL_PATH.stat().st_mtime - start_time,
    )
    rng, kill_count = random.Random(0), 0
    while kill_count < required_kill_count:
        remove_run_outputs()
        process = start_training_process(tmp_path)
        time.sleep(rng.uniform(0, duration_seconds))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        kill_count += not FINAL_MODEL_PATH.exists()
        pipeline.resume(config_path, cpu=1)
        assert_run_results_equal(expected_results)


@pytest.mark.parametrize(
    ("target_class", "method_name", "call_number", "signal_number", "checkpoint_name"),
    [
        (Trainer, "train_step", 11, signal.SIGTERM, "1_step_11"),
        (Trainer, "train_step", 20, signal.SIGINT, "2"),
        (Validator, "compute_metrics", 2, signal.SIGTERM, "1_step_14"),
        (Validator, "compute_metrics", 5, signal.SIGINT, "3"),
    ],
)
def test_signal_saves_checkpoint_of_current_step(
    tmp_path,
    stateful_overrides,
    cli,
    monkeypatch,
    target_class,
    method_name,
    call_number,
    signal_number,
    checkpoint_name,
):
    config_path = write_config(tmp_path, stateful_overrides | {"Trainer.checkpoint_every": None})
    pipeline.train(config_path, cpu=1)
    expected_results, cli_options = read_run_results(), ("--config", config_path, "--cpu", 1)
    raise_signal_on_call(monkeypatch, target_class, method_name, call_number, signal_number)
    assert cli("train", *cli_options, "-y")[0] == 128 + signal_number
    assert checkpoint_name in list_checkpoint_names()
    assert not FINAL_MODEL_PATH.exists()
    assert cli("resume", *cli_options, "--set", f"{DATASET_KEY}.num_workers=0")[0] == 0
    assert_run_results_equal(expected_results)


def test_resume_restores_snapshots_and_generated_seed(tmp_path, store, monkeypatch):
    overrides = {"strategy.strategy_type": "snapshot_ensemble", "Trainer.manual_seed": None}
    config_path = write_config(tmp_path, TRAINER_OVERRIDES | overrides)
    raise_signal_on_call(monkeypatch, Trainer, "train_step", 20, signal.SIGTERM)
    with pytest.raises(RunInterruptedError):
        pipeline.train(config_path)
    pipeline.resume(config_path)
    resumed_results = read_run_results()
    pipeline.train(RUN_DIRECTORY / "config.yml", overwrite=True)
    assert_run_results_equal(resumed_results)


@pytest.mark.parametrize("corruption", ["bit_flip", "truncated", "empty"])
def test_resume_uses_previous_checkpoint_when_latest_is_corrupt(
    tmp_path, store, capsys, corruption
):
    config_path = write_config(tmp_path, {"Trainer.epochs": 3})
    expected_weights = load_member_weights(pipeline.train(config_path))
    latest_path = CHECKPOINT_DIRECTORY / "checkpoint_3_full.pth"
    content = bytearray(latest_path.read_bytes())
    content[content.index(expected_weights["weight"].numpy().tobytes())] ^= 1
    corrupt_contents = {"bit_flip": content, "truncated": content[:-99], "empty": b""}
    latest_path.write_bytes(corrupt_contents[corruption])
    assert_identical(load_member_weights(pipeline.resume(config_path)), expected_weights)
    output = capsys.readouterr().out
    assert re.search(r"checkpoint_3_full\.pth: the file is (corrupt|truncated)", output)
    assert "Resuming after step 32" in output
    for path in CHECKPOINT_DIRECTORY.glob("*_full.pth"):
        path.write_bytes(b"")
    with pytest.raises(PipelineError, match="no valid _full checkpoint"):
        pipeline.resume(config_path)


def test_resume_accepts_more_epochs_and_reports_other_changes(tmp_path, store, capsys):
    scheduler_override = {f"{CONV_KEY}.schedulers": "ConstantLR"}
    expected_weights = train_and_load_weights(tmp_path, scheduler_override | {"Trainer.epochs": 3})
    train_and_load_weights(tmp_path, scheduler_override | {"Trainer.epochs": 2})
    config_path = write_config(tmp_path, scheduler_override | {"Trainer.epochs": 3})
    for overrides, message in [
        ({f"{CONV_KEY}.bias": False}, "Conv3d.bias: saved absent, current false"),
        ({f"{CONV_KEY}.optimizer.lr": 0.5}, "optimizer.lr: saved absent, current 0.5"),
        ({f"{DATASET_KEY}.batch_size": 4}, "global batch size: saved 2, current 4"),
        ({f"{DATASET_KEY}.subset": "0:3"}, r"CT of case case3: saved \"\w+\", current absent"),
        (
            {f"{DATASET_KEY}.validation": "case1"},
            r"validation cases of member 0: saved \"0 .* current \"1 \(case1",
        ),
        ({f"{CT_KEY}.transforms": "Normalize"}, "saved .*Standardize.*current .*Normalize"),
        ({"Trainer.epochs": 1}, "1 equals 16 steps, but the checkpoint is already at step 32"),
        ({"Trainer.train_name": "TYPO"}, "there is no run in"),
    ]:
        with pytest.raises(PipelineError, match=message):
            pipeline.resume(config_path, overrides)
    assert_identical(load_member_weights(pipeline.resume(config_path)), expected_weights)
    assert [row["epoch"] for row in read_metrics()] == [1, 2, 3]
    pipeline.resume(config_path)
    assert "RUN is already finished" in capsys.readouterr().out
    write_sitk_image(tmp_path / "dataset/case2/SEG.mha", create_phantom(9)[1])
    pipeline.prepare("dataset")
    with pytest.raises(PipelineError, match="SEG of case case2: saved"):
        pipeline.resume(config_path, {"Trainer.epochs": 4})


def test_finished_run_without_checkpoints_is_not_retrained(tmp_path, store):
    config_path = write_config(tmp_path)
    expected_outputs = pipeline.train(config_path).read_bytes(), read_metrics()
    shutil.rmtree(CHECKPOINT_DIRECTORY)
    with pytest.raises(PipelineError, match=r"final\.pth as its initial_weights"):
        pipeline.resume(config_path, {"Trainer.epochs": 2})
    assert (pipeline.resume(config_path).read_bytes(), read_metrics()) == expected_outputs


def test_resume_rejects_reordered_criteria(tmp_path, store):
    loss_configs = {"CrossEntropyLoss": {}, "Dice": {"to_onehot_y": True, "softmax": True}}
    pipeline.train(write_config(tmp_path, {LOSSES_KEY: loss_configs}))
    config_path = write_config(tmp_path, {LOSSES_KEY: dict(reversed(loss_configs.items()))})
    with pytest.raises(PipelineError, match=r"criterions_loader: saved ...Cross"):
        pipeline.resume(config_path, {"Trainer.epochs": 4})


def test_resume_rejects_modified_source_file(tmp_path, stateful_overrides):
    pipeline.train(config_path := write_config(tmp_path, stateful_overrides))
    (tmp_path / "net.py").write_text(DROPOUT_NETWORK_SOURCE.replace("0.2", "0.5"))
    with pytest.raises(PipelineError, match=r"source files differ.*\n  net\.py: saved"):
        pipeline.resume(config_path, {"Trainer.epochs": 4})


def test_resume_never_deletes_permanent_checkpoints(tmp_path, store):
    config_path = write_config(tmp_path, {"Trainer.epochs": 4, f"{CONV_KEY}.optimizer.lr": 0.1})
    pipeline.train(config_path, {"Trainer.save_checkpoint_mode": "ALL"})
    pipeline.resume(config_path, {"Trainer.epochs": 8})
    assert list_checkpoint_names() == {"1", "2", "3", "4", "7", "8"}
    content_by_name = {path.name: path.read_bytes() for path in CHECKPOINT_DIRECTORY.iterdir()}
    checkpoint_path = CHECKPOINT_DIRECTORY / "checkpoint_2.pth"
    pipeline.resume(config_path, {"Trainer.epochs": 9}, model=checkpoint_path)
    contents = {path.read_bytes() for path in CHECKPOINT_DIRECTORY.glob("**/*.pth")}
    assert [name for name, content in content_by_name.items() if content not in contents] == []
    assert [row["epoch"] for row in read_metrics()] == list(range(1, 10))


def test_two_processes_cannot_write_to_one_run(tmp_path, store):
    config_path = write_config(tmp_path, {"Trainer.epochs": 10_000})
    process = start_training_process(tmp_path)
    try:
        with pytest.raises(PipelineError, match="another process is writing"):
            pipeline.resume(config_path)
        with pytest.raises(PipelineError, match="another process is writing"):
            pipeline.train(config_path, {"Trainer.manual_seed": 1}, overwrite=True)
    finally:
        process.kill()
        process.join()


def test_resume_with_different_memory_format_restores_optimizer_state(tmp_path, store, monkeypatch):
    network_source = DROPOUT_NETWORK_SOURCE.replace("1)\n", "3, padding=1)\n").replace("0.2", "0")
    (tmp_path / "net.py").write_text(network_source)
    overrides = build_model_overrides("net:Net", schedulers="ConstantLR") | {"Trainer.epochs": 2}
    config_path = write_config(tmp_path, overrides)
    expected_weights = load_member_weights(pipeline.train(config_path))
    pipeline.train(config_path, {"Trainer.epochs": 1}, overwrite=True)
    monkeypatch.setattr(Network, "select_memory_format", lambda *_: None)
    resumed_weights = load_member_weights(pipeline.resume(config_path))
    torch.testing.assert_close(
        resumed_weights["3.weight"], expected_weights["3.weight"], atol=1e-4, rtol=0
    )
