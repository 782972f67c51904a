"""These tests train with two ranks, which are real processes that communicate over loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    DATASET_KEY,
    build_model_overrides,
    create_phantom,
    list_checkpoint_names,
    load_member_weights,
    read_metrics,
    train_and_load_weights,
    write_config,
    write_sitk_image,
)

import pipeline

NETWORK_SOURCE = """
import atexit, os, pathlib, signal
from torch import nn
from pipeline.data.loader import Loader
from pipeline.io.store.access import StoreUnreachableError

def iterate_batches_until_outage(*arguments, iterate_batches=Loader.iterate_batches):
    for index, batch in enumerate(iterate_batches(*arguments)):
        if index == 3:
            raise StoreUnreachableError("cannot read the store")
        yield batch

if os.environ.get("RANK", "") == os.environ.get("OUTAGE_RANK"):
    Loader.iterate_batches = iterate_batches_until_outage

@atexit.register
def write_thread_names():
    if "RANK" in os.environ:
        thread_names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
        pathlib.Path("threads_" + os.environ["RANK"]).write_text("".join(thread_names))

class Net(nn.Sequential):
    def __init__(self, failure_mode: str = ""):
        super().__init__(nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.Conv3d(4, 3, 1))
        self.unused_layer, self.failure_mode, self.call_count = nn.Identity(), failure_mode, 0
        self.unused_layer.weight = nn.Parameter(self[0].bias.detach().clone())

    def forward(self, inputs):
        self.call_count += 1
        if self.failure_mode and self.call_count > 8 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL) if self.failure_mode == "kill" else 1 / 0
        return super().forward(inputs)
"""
SGD_CONFIG = {"name": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


@pytest.fixture
def base_overrides(tmp_path):
    """Prepare cases of 8, 4, 12, 2, 8, 4 and 2 tiles, and hold out the last three."""
    shapes = [(20, 24, 28), (16, 24, 28), (40, 24, 28), (16, 16, 20)]
    for index, shape in enumerate([*shapes, *shapes[:2], shapes[3]]):
        for group, voxels in zip(("CT", "SEG"), create_phantom(index, shape), strict=True):
            write_sitk_image(tmp_path / "dataset" / f"case{index}" / f"{group}.mha", voxels)
    pipeline.prepare("dataset")
    (tmp_path / "net.py").write_text(NETWORK_SOURCE)
    return {f"{DATASET_KEY}.validation": "4:7", "Trainer.epochs": 2, "Trainer.ema_decay": 0.5}


def build_train_command(config_path, rank_count=2):
    arguments = "train", "--config", str(config_path), "--cpu", str(rank_count)
    return [sys.executable, "-m", "pipeline", *arguments]


def read_case_scores():
    return json.loads(Path("Checkpoints/RUN/scores.json").read_text())["rows"]["member 0"]["cases"]


def wait_for_checkpoint(launcher):
    while launcher.poll() is None and not list_checkpoint_names():
        time.sleep(0.02)


def test_two_ranks_equal_one_rank_at_same_global_batch_size(tmp_path, base_overrides):
    overrides = base_overrides | build_model_overrides(
        "net:Net", optimizer=SGD_CONFIG, nb_batch_per_step=2, gradient_clip=0.5
    )
    expected_weights = train_and_load_weights(
        tmp_path, overrides | {f"{DATASET_KEY}.batch_size": 4}
    )
    expected_rows, expected_scores = read_metrics(), read_case_scores()
    config_path = write_config(tmp_path, overrides | {"Trainer.save_validation": True})
    model_path = pipeline.train(config_path, cpu=2, overwrite=True)
    torch.testing.assert_close(
        load_member_weights(model_path), expected_weights, atol=2e-5, rtol=1e-4
    )
    for expected_row, row in zip(expected_rows, read_metrics(), strict=True):
        for name in ("step", "train/loss", "validation/loss", "validation/dice"):
            assert row[name] == pytest.approx(expected_row[name], abs=1e-4)
    assert read_case_scores() == {
        case: pytest.approx(dice, abs=1e-3) for case, dice in expected_scores.items()
    }
    # Each rank writes the validation predictions of some cases.
    rows = json.loads(Path("Checkpoints/RUN/validation/metrics.json").read_text())["cases"]
    assert len(rows) > 1
    assert {case: row["dice"] for case, row in rows.items()} == read_case_scores()
    # An unjoined Gloo thread intermittently aborts the process during interpreter shutdown.
    for rank in (0, 1):
        assert "gloo" not in Path(f"threads_{rank}").read_text()


def test_torchrun_with_shuffle_window_max_time_and_generated_seed(tmp_path, base_overrides):
    overrides = {
        f"{DATASET_KEY}.shuffle_window": 2,
        f"{DATASET_KEY}.batch_size": 3,
        f"{DATASET_KEY}.validation": "case6",  # There are fewer validation cases than ranks.
        "Trainer.manual_seed": None,
        "Trainer.epochs": 1000,
        "Trainer.max_time": "2s",
    }
    config_path = write_config(tmp_path, base_overrides | overrides)
    torchrun_arguments = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun_arguments += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun_arguments += ["--local-addr", "127.0.0.1"]
    executable, *train_arguments = build_train_command(config_path, rank_count=1)
    process = subprocess.run(
        [executable, *torchrun_arguments, *train_arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("on 2 ranks") == 1
    assert read_metrics()[0]["step"] == 7  # There are 38 tiles, and the global batch size is 6.
    assert list(read_case_scores()) == ["case6"]


@pytest.mark.parametrize(
    ("failure_mode", "message"),
    [("kill", "rank 1 was killed by SIGKILL"), ("raise", r"rank 1: step \d: .*ZeroDivisionError")],
)
def test_rank_failure_is_reported_with_its_cause(tmp_path, base_overrides, failure_mode, message):
    overrides = base_overrides | build_model_overrides("net:Net", failure_mode=failure_mode)
    command = build_train_command(write_config(tmp_path, overrides))
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 1
    assert re.search(f"Error: {message}", process.stderr)
    assert "Traceback" not in process.stderr


def test_store_outage_on_another_rank_saves_checkpoint(tmp_path, base_overrides, monkeypatch):
    config_path = write_config(tmp_path, base_overrides | build_model_overrides("net:Net"))
    monkeypatch.setenv("OUTAGE_RANK", "1")
    with pytest.raises(pipeline.PipelineError, match="rank 1: cannot read the store"):
        pipeline.train(config_path, cpu=2)
    assert list_checkpoint_names() == {"0_step_3"}


def test_process_group_error_is_reported_and_process_state_restored(tmp_path, store, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    for name in ("OMP_NUM_THREADS", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"):
        monkeypatch.delenv(name, raising=False)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    message = r"cannot initialize the process group: .*missing0.*GLOO_SOCKET_IFNAME=missing0"
    with pytest.raises(pipeline.PipelineError, match=message):
        pipeline.train(write_config(tmp_path), cpu=2)
    assert os.environ["GLOO_SOCKET_IFNAME"] == "missing0"
    assert not {"OMP_NUM_THREADS", "TORCHELASTIC_SIGNALS_TO_HANDLE"} & os.environ.keys()
    assert "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" not in os.environ
    assert signal.getsignal(signal.SIGTERM) == sigterm_handler


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_ranks_exit_with_launcher_and_one_rank_resumes(tmp_path, base_overrides, signal_number):
    config_path = write_config(tmp_path, base_overrides | {"Trainer.epochs": 10_000})
    launcher = subprocess.Popen(build_train_command(config_path))
    wait_for_checkpoint(launcher)
    rank_processes = psutil.Process(launcher.pid).children()
    launcher.send_signal(signal_number)
    assert launcher.wait(60) == (143 if signal_number == signal.SIGTERM else -9)
    remaining_processes = psutil.wait_procs(rank_processes, timeout=5)[1]
    assert len(rank_processes) == 2
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in remaining_processes)
    epoch_count = read_metrics()[-1]["epoch"] + 2
    overrides = {"Trainer.epochs": epoch_count, f"{DATASET_KEY}.batch_size": 4}
    pipeline.resume(config_path, overrides, cpu=1)
    assert [row["epoch"] for row in read_metrics()] == list(range(1, epoch_count + 1))


def test_sighup_is_ignored_under_nohup(tmp_path, base_overrides):
    overrides = base_overrides | {"Trainer.epochs": 1000, "Trainer.max_time": "3s"}
    launcher = subprocess.Popen(["nohup", *build_train_command(write_config(tmp_path, overrides))])
    wait_for_checkpoint(launcher)
    launcher.send_signal(signal.SIGHUP)
    assert launcher.wait(60) == 0


def test_gpu_option_accepts_several_indices(cli, monkeypatch):
    train_options = {}
    monkeypatch.setattr(
        pipeline, "train", lambda *_, **options: train_options.update(options), raising=False
    )
    cli("train", "--gpu", 0, 1, 3, "--config", "Config.yml")
    assert train_options["gpu"] == [0, 1, 3]
    # The benchmark command accepts only one index.
    assert cli("benchmark", "--gpu", 0, 1, "--config", "Config.yml")[0] == 2
