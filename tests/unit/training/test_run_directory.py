"""A finished model is retained until its replacement is saved, and only -y removes it."""

import errno
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import write_config

import pipeline
from pipeline import PipelineError

MODEL_DIRECTORY = Path("Checkpoints/RUN/models")
SUPERSEDED_DIRECTORY = MODEL_DIRECTORY / "superseded_1"
ENSEMBLE_OVERRIDES = {"strategy": {"strategy_type": "deep_ensemble", "n_models": 2}}


def read_models(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.pth")}


@contextmanager
def inject_disk_full_error(function_name):
    """Patch `pipeline.training.<function_name>` to raise ENOSPC; the block must propagate it."""

    def raise_disk_full_error(*_):
        raise OSError(errno.ENOSPC, "disk full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"pipeline.training.{function_name}", raise_disk_full_error)
        with pytest.raises(OSError, match="disk full"):
            yield


@pytest.mark.parametrize("overrides", [{}, ENSEMBLE_OVERRIDES])
@pytest.mark.parametrize(
    "function_name",
    ["run_directory.write_split_file", "checkpointing.save_model", "ensemble_runner.save_model"],
)
def test_overwrite_retains_models_until_replaced(tmp_path, store, overrides, function_name):
    pipeline.train(config_path := write_config(tmp_path, overrides))
    expected_models, seed_override = read_models(MODEL_DIRECTORY), {"Trainer.manual_seed": 1}
    for _ in range(2):
        with inject_disk_full_error(function_name):
            pipeline.train(config_path, seed_override, overwrite=True)
        assert read_models(SUPERSEDED_DIRECTORY) == expected_models
        assert read_models(MODEL_DIRECTORY) == {}
    assert "manual_seed: 0" in (SUPERSEDED_DIRECTORY / "config.yml").read_text()
    assert (SUPERSEDED_DIRECTORY / "scores.json").exists()
    assert pipeline.resume(config_path, seed_override).read_bytes() != expected_models["final.pth"]
    assert read_models(SUPERSEDED_DIRECTORY) == expected_models
    pipeline.train(config_path, overwrite=True)
    assert list(MODEL_DIRECTORY.glob("superseded_*")) == []


def test_member_overwrite_retains_models_until_merged(tmp_path, store):
    pipeline.train(config_path := write_config(tmp_path, ENSEMBLE_OVERRIDES))
    expected_models = read_models(MODEL_DIRECTORY)
    with inject_disk_full_error("ensemble_runner.merge_models"):
        pipeline.train(config_path, member=1, overwrite=True)
    assert read_models(MODEL_DIRECTORY).keys() == {"member_0.pth", "member_1.pth"}
    del expected_models["member_0.pth"]
    assert read_models(SUPERSEDED_DIRECTORY) == expected_models
    assert pipeline.train(config_path, member=0, overwrite=True) == MODEL_DIRECTORY / "final.pth"
    assert list(MODEL_DIRECTORY.glob("superseded_*")) == [SUPERSEDED_DIRECTORY]


@pytest.mark.parametrize("overrides", [{}, ENSEMBLE_OVERRIDES])
def test_resume_retains_earlier_models(tmp_path, store, overrides):
    pipeline.train(config_path := write_config(tmp_path, overrides))
    expected_models = read_models(MODEL_DIRECTORY)
    assert (
        pipeline.resume(config_path, {"Trainer.epochs": 2}).read_bytes()
        != expected_models["final.pth"]
    )
    assert read_models(SUPERSEDED_DIRECTORY) == expected_models


def test_member_job_without_overwrite_retains_final_model(tmp_path, store):
    config_path = write_config(tmp_path, ENSEMBLE_OVERRIDES)
    expected_model_bytes = pipeline.train(config_path).read_bytes()
    with pytest.raises(PipelineError, match="Pass -y"):
        pipeline.train(config_path, member=0)
    for directory in ("Statistics", MODEL_DIRECTORY.with_name("checkpoints")):
        shutil.rmtree(directory)
    for path in MODEL_DIRECTORY.glob("member_*"):
        path.unlink()
    pipeline.train(config_path, member=0)
    assert (SUPERSEDED_DIRECTORY / "final.pth").read_bytes() == expected_model_bytes
