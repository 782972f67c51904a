"""The files that a release stored remain usable in every later release.

tests/released/<version> contains the files that the release stored, and the results that it
computed from them. Never modify them. tests/released/generate.py writes those of a new release.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import monai
import numpy as np
import pytest
import torch
from helpers import (
    DATASET_KEY,
    create_phantom,
    load_checkpoint,
    load_member_weights,
    read_metrics,
    read_sitk_voxels,
    read_volume,
)
from transform_outputs import increment_version

import pipeline
from pipeline import PipelineError
from pipeline.io.files import lock_directory
from pipeline.io.store.metadata import write_group_attributes
from pipeline.strategies.ensemble import load_ensemble
from pipeline.transforms.versions import KERNEL_VERSIONS, TRANSFORM_VERSIONS
from pipeline.transforms.views import WarpView

RELEASES_DIRECTORY = Path(__file__).parents[1] / "released"
RUN_DIRECTORY = Path("Checkpoints/RUN")
FINAL_MODEL_PATH = RUN_DIRECTORY / "models/final.pth"
VOLUME_SHAPE = (6, 7, 8)


@pytest.fixture(params=sorted(filter(str.isdecimal, os.listdir(RELEASES_DIRECTORY))))
def release_files(request, tmp_path):
    """Copy the files of one release into the working directory."""
    shutil.copytree(RELEASES_DIRECTORY / request.param, tmp_path, dirs_exist_ok=True)


def test_store_has_original_voxels_and_spacing(release_files):
    store = pipeline.inspect("dataset.zarr", verify=True)
    for seed, case in enumerate(store.cases):
        for group, voxels in zip(("CT", "SEG"), create_phantom(seed, VOLUME_SHAPE), strict=True):
            volume = store.get_volume(case, group)
            np.testing.assert_array_equal(read_volume(volume)[0], voxels)
            assert volume.grid.spacing.tolist() == [2, 1, 0.5]


def test_model_predicts_recorded_probabilities(release_files):
    pipeline.predict("dataset.zarr", FINAL_MODEL_PATH, "out", probabilities=True, cpu=True)
    probabilities = read_sitk_voxels("out/case0/SEG_probabilities.mha")
    np.testing.assert_allclose(probabilities, read_sitk_voxels("probabilities.mha"), atol=1e-5)


def test_checkpoints_resume_to_recorded_weights(release_files):
    model_path = pipeline.resume("Config.yml", {"Trainer.epochs": 2}, cpu=1)
    for member_index in range(2):
        actual_weights = load_member_weights(model_path, member_index)
        expected_weights = load_member_weights("resumed.pth", member_index)
        torch.testing.assert_close(actual_weights, expected_weights, atol=1e-5, rtol=0)


def test_split_file_is_reused(release_files):
    split_path = RUN_DIRECTORY / "split_indices.json"
    overrides = {f"{DATASET_KEY}.split_indexfile": str(split_path), "Trainer.manual_seed": 5}
    expected_validation_cases = [
        split["validation_cases"] for split in json.loads(split_path.read_text())["members"]
    ]
    members = load_ensemble("Config.yml", overrides).members
    assert [member.validation for member in members] == expected_validation_cases


def test_newer_format_versions_are_reported(release_files):
    for path in (FINAL_MODEL_PATH, RUN_DIRECTORY / "checkpoints/checkpoint_1_member_0_full.pth"):
        torch.save({"version": 99, "content": load_checkpoint(path)}, path)
    with pytest.raises(PipelineError, match=r"model format 99.*Upgrade pipeline"):
        pipeline.predict("dataset.zarr", FINAL_MODEL_PATH, "out")
    with pytest.raises(PipelineError, match="model format 99"):
        pipeline.resume("Config.yml")
    write_group_attributes(Path("dataset.zarr"), {"version": 99})
    with pytest.raises(PipelineError, match=r"store format 99.*Upgrade pipeline"):
        pipeline.inspect("dataset.zarr")


def test_release_files_match_checksums(release_files):
    checksum_lines = Path("SHA256SUMS").read_text().splitlines()
    expected_digests = {
        name: digest for digest, name in (line.split("  ") for line in checksum_lines)
    }
    actual_digests = {
        name: hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in expected_digests
    }
    assert actual_digests == expected_digests


@pytest.fixture
def precomputed_store(release_files, monkeypatch):
    """Change to the directory `precomputed`, and set the code versions of its stored volumes."""
    os.chdir("precomputed")
    monkeypatch.setattr(monai, "__version__", "1.6.2")
    for kernel in KERNEL_VERSIONS:
        monkeypatch.setitem(KERNEL_VERSIONS, kernel, 1)
    for name, (_, kernels) in TRANSFORM_VERSIONS.items():
        monkeypatch.setitem(TRANSFORM_VERSIONS, name, (1, kernels))


def get_precomputed_groups():
    volumes = pipeline.inspect(config="Config.yml").requirements.volumes
    return {volume.group for volume in volumes if volume.is_precomputed}


def test_precomputed_volumes_are_not_recomputed(precomputed_store, monkeypatch):
    # Every transform chain of the fixture interpolates, so any recomputation would now fail.
    monkeypatch.setattr(WarpView, "read_into", None)
    expected_paths = sorted(Path("dataset.zarr/case0").iterdir())
    pipeline.inspect("dataset.zarr", verify=True)
    pipeline.prepare(config="Config.yml")
    assert sorted(Path("dataset.zarr/case0").iterdir()) == expected_paths
    assert get_precomputed_groups() == {"builtin", "monai", "user", "SEG"}
    batch = pipeline.loader("Config.yml").load_batch(0)
    with np.load("batch.npz") as expected_batch:
        np.testing.assert_equal(
            {name: batch[name].numpy() for name in expected_batch}, dict(expected_batch)
        )


@pytest.mark.parametrize(
    ("component", "expected_groups"),
    [
        ("OneHot", {"builtin", "monai", "user", "SEG"}),
        ("Dilate", {"builtin", "monai", "user"}),
        ("monai", {"builtin", "user", "SEG"}),
        ("adapter", {"builtin", "SEG"}),
        ("interpolation", set()),
        ("user code", set()),
    ],
)
def test_code_change_invalidates_dependent_precomputed_volumes(
    precomputed_store, monkeypatch, component, expected_groups
):
    if component == "user code":
        Path("stages.py").write_text(Path("stages.py").read_text() + "# edited\n")
    else:
        increment_version(monkeypatch, component)
    assert get_precomputed_groups() == expected_groups


def flatten_json(node, key_path=()):
    """Return the scalars of a JSON `node`, keyed by their paths of keys and indices."""
    if not isinstance(node, dict | list):
        return {key_path: node}
    scalars = {}
    for key, child_node in node.items() if isinstance(node, dict) else enumerate(node):
        scalars |= flatten_json(child_node, (*key_path, key))
    return scalars


def test_predictions_evaluate_to_recorded_metrics(release_files):
    expected_metrics = flatten_json(json.loads(Path("predictions/metrics.json").read_text()))
    pipeline.evaluate("predictions/out", "dataset.zarr", "scores")
    actual_metrics = flatten_json(json.loads(Path("scores/metrics.json").read_text()))
    # Later releases may add metrics, and they may reword the notes.
    key_paths = [key for key in expected_metrics if key[0] != "notes"]
    assert {key: actual_metrics[key] for key in key_paths} == pytest.approx(
        {key: expected_metrics[key] for key in key_paths}
    )


def test_completed_predictions_are_not_recomputed(release_files):
    options = {"members": [0], "mirror": "z", "cpu": True}
    arguments = "dataset.zarr", FINAL_MODEL_PATH, "predictions/out"
    prediction_paths = {
        case: Path("predictions/out", case, "SEG.mha") for case in ("case0", "case1")
    }
    os.utime(prediction_paths["case0"], (0, 0))
    expected_labels = read_sitk_voxels(prediction_paths["case1"])
    prediction_paths["case1"].unlink()
    assert pipeline.predict(*arguments, **options) == prediction_paths
    assert prediction_paths["case0"].stat().st_mtime == 0
    np.testing.assert_array_equal(read_sitk_voxels(prediction_paths["case1"]), expected_labels)
    with pytest.raises(PipelineError, match="another --mirror"):
        pipeline.predict(*arguments, **options | {"mirror": False})


@pytest.mark.parametrize("config_path", ["Config.yml", "Checkpoints/SEG/config.yml"])
def test_interrupted_run_resumes_to_recorded_weights(release_files, config_path):
    os.chdir("unfinished")
    (checkpoint_path,) = Path("Checkpoints/SEG/checkpoints").iterdir()
    checkpoint_weights = load_member_weights(checkpoint_path)
    expected_weights = load_member_weights("resumed.pth")
    actual_weights = load_member_weights(pipeline.resume(config_path, cpu=1))
    assert actual_weights.keys() == expected_weights.keys()

    def compute_distance(weights):
        return torch.cat(
            [(weights[name] - expected_weights[name]).flatten() for name in expected_weights]
        ).norm()

    # Muon and Adam amplify the rounding errors of small gradients, so norms are compared.
    assert compute_distance(actual_weights) < 0.01 * compute_distance(checkpoint_weights)
    assert [row["step"] for row in read_metrics("SEG")] == [10, 20]


def test_model_with_user_code_predicts_recorded_probabilities(release_files):
    arguments = "dataset.zarr", "user_code/resumed.pth", "out"
    with pytest.raises(PipelineError, match="--trust-code"):
        pipeline.predict(*arguments, cpu=True)
    pipeline.predict(*arguments, probabilities=True, trust_code=True, cpu=True)
    probabilities = read_sitk_voxels("out/case0/SEG_probabilities.mha")
    np.testing.assert_allclose(
        probabilities, read_sitk_voxels("user_code/probabilities.mha"), atol=1e-5
    )


@pytest.mark.parametrize("command", ["resume", "train --member 1"])
def test_partial_ensemble_with_user_code_is_completed(release_files, cli, command):
    os.chdir("user_code")
    finished_model_path = RUN_DIRECTORY / "models/member_0.pth"
    os.utime(finished_model_path, (0, 0))
    assert cli(*command.split(), "--config", "Config.yml", "--cpu", 1)[0] == 0
    assert finished_model_path.stat().st_mtime == 0
    actual_model, expected_model = load_checkpoint(FINAL_MODEL_PATH), load_checkpoint("resumed.pth")
    torch.testing.assert_close(actual_model["states"], expected_model["states"], atol=1e-5, rtol=0)


def test_member_job_runs_concurrently_with_job_of_release(release_files):
    os.chdir("user_code")
    expected_settings = (RUN_DIRECTORY / "settings.json").read_bytes()
    with lock_directory(RUN_DIRECTORY, lock_suffix="_0"):  # This simulates the job of member 0.
        with pytest.raises(PipelineError, match="another process is writing"):
            pipeline.train("Config.yml", {"Trainer.manual_seed": 1}, member=1, cpu=1)
        assert pipeline.train("Config.yml", member=1, cpu=1).name == "final.pth"
    assert (RUN_DIRECTORY / "settings.json").read_bytes() == expected_settings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"Trainer.ema_decay": 0.5}, r"Trainer\.ema_decay: saved 0\S*, current 0\.5"),
        ({f"{DATASET_KEY}.batch_size": 3}, "global batch size: saved 2, current 3"),
        (
            {f"{DATASET_KEY}.shuffle_window": None},
            "rank count with shuffle_window: saved 1, current null",
        ),
        (
            {"Trainer.manual_seed": 2},
            r'training cases of member 0: saved "1 \(case\d\), \w+", current',
        ),
        ({}, r"source files differ.*\n  loss\.py: saved"),
    ],
)
def test_resume_rejects_changes_to_released_run(release_files, overrides, message):
    os.chdir("user_code")
    Path("loss.py").write_text(Path("loss.py").read_text() + "# edited\n")
    with pytest.raises(PipelineError, match=message):
        pipeline.resume("Config.yml", overrides, member=1, cpu=1)
