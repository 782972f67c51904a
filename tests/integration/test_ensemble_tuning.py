"""Tests that training selects filters and mirroring, and that `predict` applies them."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CT_KEY,
    DATASET_KEY,
    build_model_overrides,
    load_checkpoint,
    read_sitk_voxels,
    write_config,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError

# This network misses the foreground at low x. The average with its flip along x is a threshold.
BIASED_SOURCE = """
import torch

class Biased(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.zeros(()))

    def forward(self, image):
        logit = image * torch.linspace(-1, 3, image.shape[-1]) - 75
        return torch.cat([torch.zeros_like(logit), logit], 1) * self.gain.exp()

class BiasedCopy(Biased):
    def forward(self, image):
        return super().forward(image)[:, 1:] + 75
"""
OVERRIDES = build_model_overrides("biased:Biased") | {
    f"{CT_KEY}.transforms": None,
    f"{DATASET_KEY}.validation": [f"case{index}" for index in range(10)],
    f"{DATASET_KEY}.Patch.sampling": "random",
    "Trainer.steps_per_epoch": 1,
    "Trainer.tune_windows": False,
    "strategy.infer_patients": False,
}
KFOLD_OVERRIDES = OVERRIDES | {
    "strategy.strategy_type": "kfold",
    "strategy.n_splits": 2,
    f"{DATASET_KEY}.validation": None,
}
LARGEST_FOREGROUND = [{"labels": [1], "min_size": None}]


def prepare_dataset(directory, x_slice=slice(3, 13)):
    """Prepare 12 cases with one box, and a bright spot that is not in the reference."""
    (directory / "biased.py").write_text(BIASED_SOURCE)
    for index in range(12):
        labels = np.zeros((16, 16, 16), np.uint8)
        labels[2:8, 2 : 6 + index % 4, x_slice] = 1
        image = 150.0 * labels + np.random.default_rng(index).uniform(-5, 5, labels.shape)
        image[12:14, 12:14, 12:14] = 150
        write_sitk_image(directory / f"dataset/case{index}/CT.mha", image.astype(np.int16))
        write_sitk_image(directory / f"dataset/case{index}/SEG.mha", labels)
    pipeline.prepare("dataset")


def read_settings(model_path):
    signature = load_checkpoint(model_path)["signature"]
    return signature["mirror_axes"], signature["component_filters"]


def test_selected_settings_are_stored_applied_and_reported(tmp_path, cli):
    prepare_dataset(tmp_path)
    config_path = write_config(tmp_path, OVERRIDES | {"Trainer.save_validation": True})
    exit_code, output = cli("train", "-c", config_path)
    model_path = Path("Checkpoints/RUN/models/final.pth")
    assert exit_code == 0 and read_settings(model_path) == ([2], LARGEST_FOREGROUND)
    assert "and 1.0000 after selection" in " ".join(output.split())
    summary = json.loads(Path("Checkpoints/RUN/scores.json").read_text())
    assert summary["rows"]["member 0"]["mean"] < summary["rows"]["after selection"]["mean"] == 1

    expected_labels = read_sitk_voxels(tmp_path / "dataset/case0/SEG.mha")
    validation_path = Path("Checkpoints/RUN/validation/case0/SEG.mha")
    np.testing.assert_array_equal(read_sitk_voxels(validation_path), expected_labels)
    for index, options in enumerate([{}, {"mirror": False}, {"largest_component": False}]):
        paths = pipeline.predict(
            "dataset/case0", model_path, f"{index}", trust_code=True, **options
        )
        assert np.array_equal(read_sitk_voxels(paths["case0"]), expected_labels) == (not options)

    pipeline.resume(config_path, overrides={"Trainer.tune_mirroring": False})
    assert read_settings(model_path) == ([], LARGEST_FOREGROUND)
    overrides = {"Trainer.tune_mirroring": False, "Trainer.tune_postprocessing": False}
    pipeline.resume(config_path, overrides=overrides)
    assert read_settings(model_path) == ([], [])


def test_folds_are_pooled_and_a_unilateral_label_is_not_mirrored(tmp_path):
    prepare_dataset(tmp_path, x_slice=slice(1, 8))
    model_path = pipeline.train(write_config(tmp_path, KFOLD_OVERRIDES))
    assert read_settings(model_path) == ([], LARGEST_FOREGROUND)


def test_cases_in_no_fold_are_not_used_for_selection(tmp_path):
    prepare_dataset(tmp_path, x_slice=slice(1, 8))
    pipeline.train(write_config(tmp_path, KFOLD_OVERRIDES | {f"{DATASET_KEY}.validation": "case0"}))
    rows = json.loads(Path("Checkpoints/RUN/scores.json").read_text())["rows"]
    assert list(rows["ensemble"]["cases"]) == ["case0"]
    assert rows["after selection"]["cases"].keys() == {f"case{index}" for index in range(1, 12)}


def test_resuming_finished_run_preserves_its_selection(tmp_path, monkeypatch):
    def interrupt_selection(*_):
        raise KeyboardInterrupt

    prepare_dataset(tmp_path, x_slice=slice(1, 8))
    model_path = pipeline.train(config_path := write_config(tmp_path, KFOLD_OVERRIDES))
    expected_bytes = model_path.read_bytes()
    assert pipeline.resume(config_path).read_bytes() == expected_bytes
    monkeypatch.setattr("pipeline.training.run_results.tune_ensemble", interrupt_selection)
    with pytest.raises(KeyboardInterrupt):
        pipeline.resume(config_path)
    assert read_settings(model_path) == ([], LARGEST_FOREGROUND)

    (tmp_path / "biased.py").write_text(BIASED_SOURCE.replace("- 75", "- 500"))
    with pytest.raises(PipelineError, match=r"source files differ.*\n  biased\.py: saved"):
        pipeline.resume(config_path)


def test_nine_held_out_patients_select_nothing(tmp_path):
    prepare_dataset(tmp_path)
    validation = {f"{DATASET_KEY}.validation": [f"case{i}" for i in range(9)]}
    assert read_settings(pipeline.train(write_config(tmp_path, OVERRIDES | validation))) == ([], [])


def test_image_target_is_mirrored_but_not_filtered(tmp_path):
    prepare_dataset(tmp_path)
    groups = {"CT": {"groups_dest": {"CT": {}, "copy": {"is_input": False}}}}
    overrides = OVERRIDES | build_model_overrides("biased:BiasedCopy")
    overrides |= {
        f"{DATASET_KEY}.groups_src": groups,
        f"{DATASET_KEY}.allow_target_in_inputs": True,
    }
    model_path = pipeline.train(write_config(tmp_path, overrides))
    assert read_settings(model_path) == ([2], [])
