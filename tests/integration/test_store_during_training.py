"""A store that is prepared again, or that fails, while `train` reads it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    DATASET_KEY,
    assert_identical,
    load_member_weights,
    read_sitk_voxels,
    train_and_load_weights,
    write_config,
    write_dataset,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError
from pipeline.io.files import has_readers
from pipeline.io.store.conversion import convert_dataset
from pipeline.training.trainer import Trainer


def negate_validation_scan():
    path = Path("dataset/case3/CT.mha")
    write_sitk_image(path, -read_sitk_voxels(path))


def call_after_step(monkeypatch, step, callback):
    """Call `callback` after the optimizer step with the 1-based number `step`."""
    original_train_step = Trainer.train_step

    def run_step(trainer, batch):
        step_result = original_train_step(trainer, batch)
        if trainer.progress.step == step:
            callback()
        return step_result

    monkeypatch.setattr(Trainer, "train_step", run_step)


def test_prepare_replaces_no_volume_during_training(tmp_path, store, monkeypatch):
    def prepare_concurrently():
        assert convert_dataset(Path("dataset"), store).converted_cases == []
        write_dataset(Path("dataset"), ["new"])
        assert convert_dataset(Path("dataset"), store).converted_cases == ["new"]
        negate_validation_scan()
        with pytest.raises(PipelineError, match=r"running .* case3/CT would change.* -y"):
            pipeline.prepare("dataset")

    call_after_step(monkeypatch, 1, prepare_concurrently)
    pipeline.train(write_config(tmp_path, {f"{DATASET_KEY}.validation": "case3"}))
    assert Path("Checkpoints/RUN/scores.json").exists()
    assert convert_dataset(Path("dataset"), store).converted_cases == ["case3"]


def test_killed_process_holds_no_reader_lock(store):
    script = (
        "import pathlib, sys; from pipeline.io.files import hold_reader_lock\n"
        "with hold_reader_lock(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    pipe_options = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script, store], **pipe_options) as process:
        process.stdout.readline()
        assert has_readers(store)
        process.kill()
    assert not has_readers(store)


def test_scoring_error_names_the_saved_model(tmp_path, store, monkeypatch):
    def replace_scan():
        negate_validation_scan()
        pipeline.prepare("dataset", overwrite=True)

    call_after_step(monkeypatch, 1, replace_scan)
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.validation": "case3"})
    with pytest.raises(PipelineError, match=r"final\.pth is fully trained and saved") as error:
        pipeline.train(config_path)
    assert "again" not in str(error.value)
    assert len(pipeline.predict("dataset", "Checkpoints/RUN/models/final.pth", "output")) == 4
    replace_scan()  # The second negation restores the original values.
    pipeline.resume(config_path)
    assert Path("Checkpoints/RUN/scores.json").exists()


@pytest.mark.parametrize("failure_mode", ["truncation", "rename"])
def test_local_read_error_saves_a_checkpoint(tmp_path, store, monkeypatch, failure_mode):
    def corrupt_store():
        if failure_mode == "rename":
            store.rename("renamed.zarr")
        for path in store.glob("*/CT/0/c.*"):
            os.truncate(path, 10)

    overrides = {f"{DATASET_KEY}.use_cache": False, f"{DATASET_KEY}.num_workers": 0}
    expected_weights = train_and_load_weights(
        tmp_path, overrides | {"Trainer.train_name": "REFERENCE"}
    )
    shutil.copytree(store, "backup.zarr")
    call_after_step(monkeypatch, 3, corrupt_store)
    with pytest.raises(PipelineError, match="Step 3 is saved"):
        train_and_load_weights(tmp_path, overrides)
    shutil.copytree("backup.zarr", store, dirs_exist_ok=True)
    assert_identical(load_member_weights(pipeline.resume("Config.yml", cpu=1)), expected_weights)
