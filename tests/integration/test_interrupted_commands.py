"""A kill, a full disk or a concurrent run leaves no incomplete output and loses no data."""

import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    load_checkpoint,
    read_sitk_voxels,
    start_forked_process,
    write_config,
    write_dataset,
)

import pipeline
from pipeline import PipelineError
from pipeline.io.store.store import Store

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ERROR_EXIT_CODE = 7
START_MARKER_PATH = Path("started")


def run_command_in_child(directory, max_file_bytes, command, *arguments):
    """Run a command. Writes beyond `max_file_bytes` fail, which simulates a full disk."""
    os.chdir(directory)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    START_MARKER_PATH.touch()
    try:
        getattr(pipeline, command)(*arguments)
    except (PipelineError, OSError):
        os._exit(ERROR_EXIT_CODE)


def run_command(directory, *command, max_file_bytes=None, kill_after_seconds=None):
    """Run a command in a child process, and return its exit code."""
    START_MARKER_PATH.unlink(missing_ok=True)
    process = start_forked_process(run_command_in_child, directory, max_file_bytes, *command)
    while kill_after_seconds is not None and not START_MARKER_PATH.exists():
        time.sleep(0.002)
    process.join(60 if kill_after_seconds is None else kill_after_seconds)
    process.kill()
    process.join()
    return process.exitcode


def iterate_interrupted_runs(directory, *command):
    """Yield after a complete run, after each of five kills, and after three file size limits."""
    assert run_command(directory, *command) == 0
    run_seconds = time.time() - START_MARKER_PATH.stat().st_mtime
    yield
    for duration_fraction in (0.3, 0.5, 0.6, 0.7, 0.8):
        exit_code = run_command(
            directory, *command, kill_after_seconds=duration_fraction * run_seconds
        )
        assert exit_code in (0, -signal.SIGKILL)
        yield
    for max_file_bytes in (100, 1500, 9000):
        assert run_command(directory, *command, max_file_bytes=max_file_bytes) == ERROR_EXIT_CODE
        yield


def test_interrupted_prepare_leaves_only_complete_cases(tmp_path):
    write_dataset(tmp_path / "dataset", 12)
    for _ in iterate_interrupted_runs(tmp_path, "prepare", "dataset"):
        for case_directory in Path("dataset.zarr").glob("case*"):
            for volume in Store(case_directory.parent).get_volumes(case_directory.name).values():
                volume.verify_integrity()
        pipeline.inspect(pipeline.prepare("dataset"), verify=True)
        assert not Path("dataset.zarr/.partial").exists()
        shutil.rmtree("dataset.zarr")


def test_interrupted_predict_leaves_only_complete_files(tmp_path, store):
    model_path = pipeline.train(write_config(tmp_path))
    reference_paths = pipeline.predict("dataset", model_path, "reference")
    expected_labels = {case: read_sitk_voxels(path) for case, path in reference_paths.items()}
    for _ in iterate_interrupted_runs(tmp_path, "predict", "dataset", model_path, "out"):
        for path in Path("out").glob("*/SEG.mha"):
            np.testing.assert_array_equal(read_sitk_voxels(path), expected_labels[path.parent.name])
        for case, path in pipeline.predict("dataset", model_path, "out").items():
            np.testing.assert_array_equal(read_sitk_voxels(path), expected_labels[case])
        assert not list(Path("out").rglob("*.partial"))
        shutil.rmtree("out")


def test_predict_removes_the_staging_directory_of_a_published_case(tmp_path, store):
    model_path = pipeline.train(write_config(tmp_path))
    pipeline.predict("dataset", model_path, "out")
    (staging_directory := Path("out/case0/.new.killed.partial")).mkdir()
    pipeline.predict("dataset", model_path, "out")
    assert not staging_directory.exists()


def test_full_disk_preserves_the_last_checkpoint(tmp_path, store):
    config_path, overrides = write_config(tmp_path), {"Trainer.epochs": 2}
    model_bytes = pipeline.train(config_path).read_bytes()
    exit_code = run_command(tmp_path, "resume", config_path, overrides, max_file_bytes=6000)
    assert exit_code == ERROR_EXIT_CODE
    run_directory = Path("Checkpoints/RUN")
    file_names = sorted(os.listdir(run_directory / "checkpoints"))
    assert file_names == ["checkpoint_1.pth", "checkpoint_1_full.pth"]
    assert (run_directory / "models/superseded_1/final.pth").read_bytes() == model_bytes
    pipeline.resume(config_path, overrides)
    checkpoint = load_checkpoint(run_directory / "checkpoints/checkpoint_2_full.pth")
    assert checkpoint["training_state"]["epochs"] == [2]


def test_concurrent_prepares_leave_a_valid_store(tmp_path):
    write_dataset(tmp_path / "dataset", 12)
    processes = [
        start_forked_process(run_command_in_child, tmp_path, None, "prepare", "dataset")
        for _ in range(3)
    ]
    for process in processes:
        process.join()
    assert {0} <= {process.exitcode for process in processes} <= {0, ERROR_EXIT_CODE}
    assert len(pipeline.inspect("dataset.zarr", verify=True).cases) == 12
