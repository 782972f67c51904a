"""The members of an ensemble are trained in one job or in several, and are then merged."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    NEAREST_LEVEL_SOURCE,
    assert_identical,
    create_phantom,
    list_checkpoint_names,
    load_checkpoint,
    load_member_weights,
    read_metrics,
    train_and_load_weights,
    write_config,
    write_exact_model,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError

RUN_DIRECTORY = Path("Checkpoints/RUN")
CHECKPOINT_DIRECTORY = RUN_DIRECTORY / "checkpoints"
FINAL_MODEL_PATH = RUN_DIRECTORY / "models/final.pth"
FITTED_TRANSFORM_OVERRIDES = {f"{CT_KEY}.transforms": {"Standardize": {"scope": "dataset"}}}


def build_strategy_overrides(strategy_type, **arguments):
    return {"strategy": {"strategy_type": strategy_type, **arguments}}


def read_splits():
    return json.loads((RUN_DIRECTORY / "split_indices.json").read_text())["members"]


def load_encodings():
    return load_checkpoint(FINAL_MODEL_PATH)["signature"]["encodings"]


def get_fitted_mean(encoding):
    (transform,) = encoding["CT"]["groups_dest"]["CT"]["transforms"]
    return np.ravel(transform["Standardize"]["mean"])


@pytest.mark.parametrize("encoding", ["per_fold", "shared"])
def test_validation_voxels_affect_fold_only_with_shared_encoding(tmp_path, store, encoding):
    overrides = build_strategy_overrides("kfold", n_splits=2, encoding=encoding)
    overrides |= FITTED_TRANSFORM_OVERRIDES
    original_weights = train_and_load_weights(tmp_path, overrides)
    original_encodings, split = load_encodings(), read_splits()[0]
    is_per_fold = encoding == "per_fold"
    fitted_cases = split["train_cases"] if is_per_fold else [f"case{index}" for index in range(4)]
    expected_mean = np.mean([create_phantom(int(case[-1]))[0] for case in fitted_cases])
    assert get_fitted_mean(original_encodings[0]) == pytest.approx([expected_mean])
    for seed, case in enumerate(split["validation_cases"], 50):
        image, labels = create_phantom(seed, (18, 30, 20))
        write_sitk_image(tmp_path / "dataset" / case / "CT.mha", image * 3)
        write_sitk_image(tmp_path / "dataset" / case / "SEG.mha", labels)
    pipeline.prepare("dataset")
    weights, encodings = train_and_load_weights(tmp_path, overrides), load_encodings()
    assert (encodings[0] == original_encodings[0]) == is_per_fold
    assert torch.equal(weights["weight"], original_weights["weight"]) == is_per_fold
    assert encodings[1] != original_encodings[1]


def test_bootstrap_members_share_encoding_of_training_subset(tmp_path, store):
    overrides = FITTED_TRANSFORM_OVERRIDES | build_strategy_overrides("bootstrap")
    train_and_load_weights(tmp_path, overrides | {f"{DATASET_KEY}.validation": "case3"})
    expected_mean = np.mean([create_phantom(index)[0] for index in range(3)])
    for encoding in load_encodings():
        assert get_fitted_mean(encoding) == pytest.approx([expected_mean])


def test_separate_member_jobs_equal_one_sequential_job(tmp_path, store, cli):
    overrides = FITTED_TRANSFORM_OVERRIDES | build_strategy_overrides("kfold")
    config_path, scores_path = write_config(tmp_path, overrides), RUN_DIRECTORY / "scores.json"
    expected_checkpoint = load_checkpoint(pipeline.train(config_path))
    expected_scores = scores_path.read_text()
    assert len({state["weight"].sum().item() for state in expected_checkpoint["states"]}) == 3
    with pytest.raises(PipelineError, match="Pass -y"):
        pipeline.train(config_path, member=1)
    pipeline.train(config_path, {"Trainer.manual_seed": 9}, overwrite=True)
    with pytest.raises(PipelineError, match="manual_seed: saved 9, current 0"):
        pipeline.train(config_path, member=2, overwrite=True)
    for directory in ("Checkpoints", "Statistics"):
        shutil.rmtree(directory)
    assert pipeline.train(config_path, member=2).name == "member_2.pth"
    _, output = cli("train", "--config", config_path, "--member", 0)
    assert output.endswith("still needs these members: 1\n")
    assert not FINAL_MODEL_PATH.exists()
    merged_checkpoint = load_checkpoint(pipeline.train(config_path, member=1))
    assert_identical(merged_checkpoint["states"], expected_checkpoint["states"])
    assert merged_checkpoint["signature"] == expected_checkpoint["signature"]
    assert scores_path.read_text() == expected_scores
    with pytest.raises(PipelineError, match="no member 3"):
        pipeline.train(config_path, member=3)
    with pytest.raises(PipelineError, match=r"needs Trainer\.manual_seed"):
        pipeline.train(config_path, {"Trainer.manual_seed": None}, member=0)


def test_ensemble_checkpoints_contain_all_members(tmp_path, store):
    overrides = build_strategy_overrides("deep_ensemble", n_models=2, checkpoint_interval=2) | {
        f"{CONV_KEY}.schedulers": {"StepLR": {"step_size": 1}},
        f"{CONV_KEY}.warmup_steps": 2,
        "Trainer.epochs": 4,
    }
    train_and_load_weights(tmp_path, overrides)
    assert list_checkpoint_names() >= {
        f"{epoch}{suffix}" for epoch in (2, 4) for suffix in ("", "_member_0", "_member_1")
    }
    checkpoint = load_checkpoint(CHECKPOINT_DIRECTORY / "checkpoint_2.pth")
    final_model = load_checkpoint(FINAL_MODEL_PATH)
    assert checkpoint.keys() == final_model.keys() == {"version", "signature", "states"}
    setting_keys = {"windows", "mirror_axes", "component_filters", "padding_mode"}
    setting_keys |= {"averages_logits", "imported_from", "software"}
    assert checkpoint["signature"].keys() == {"dataset", "model", "encodings", *setting_keys}
    member_weights = load_member_weights(CHECKPOINT_DIRECTORY / "checkpoint_2_member_1.pth")
    assert_identical(dict(checkpoint["states"][1]), member_weights)
    full_checkpoint_path = CHECKPOINT_DIRECTORY / "checkpoint_2_full.pth"
    training_state = load_checkpoint(full_checkpoint_path)["training_state"]
    assert training_state["epochs"] == [2, 2]
    component_names = ("optimizer", "epoch_scheduler", "warmup_scheduler")
    assert [training_state[f"{name}_signature"] for name in component_names] == [
        "AdamW",
        "StepLR",
        "linear",
    ]
    assert [len(training_state[f"{name}_states"]) for name in component_names] == [2, 2, 2]
    assert training_state["optimizer_states"][1]["state"][0]["step"] == 32
    resumed_model_path = pipeline.resume("Config.yml", model=full_checkpoint_path)
    assert_identical(load_checkpoint(resumed_model_path)["states"], final_model["states"])


def test_snapshots_are_saved_at_end_of_cosine_cycles(tmp_path, store):
    overrides = build_strategy_overrides("snapshot_ensemble", n_snapshots=2) | {
        "Trainer.it_validation": 1,
        "Trainer.save_checkpoint_mode": "ALL",
    }
    train_and_load_weights(tmp_path, overrides)
    cycle_learning_rates = [1e-3 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]
    assert [row["train/learning_rate"] for row in read_metrics()] == pytest.approx(
        cycle_learning_rates * 2
    )
    for index, checkpoint_name in enumerate(["0_step_8_member_0", "1_member_1"]):
        expected_weights = load_member_weights(
            CHECKPOINT_DIRECTORY / f"checkpoint_{checkpoint_name}.pth"
        )
        assert_identical(load_member_weights(FINAL_MODEL_PATH, index), expected_weights)
    assert len(read_splits()) == 2
    with pytest.raises(PipelineError, match="snapshot schedule: saved"):
        pipeline.resume("Config.yml", {"Trainer.epochs": 2})
    with pytest.raises(PipelineError, match="remove schedulers"):
        train_and_load_weights(tmp_path, overrides | {f"{CONV_KEY}.schedulers": "ConstantLR"})


def test_members_with_different_code_are_not_merged(tmp_path, store):
    overrides = write_exact_model(tmp_path) | build_strategy_overrides("deep_ensemble", n_models=2)
    pipeline.train(config_path := write_config(tmp_path, overrides), member=0)
    (tmp_path / "exact.py").write_text(NEAREST_LEVEL_SOURCE + "# edited\n")
    with pytest.raises(PipelineError, match=r"source files differ.*\n  exact\.py: saved"):
        pipeline.resume(config_path)
    assert (RUN_DIRECTORY / "exact.py").read_text() == NEAREST_LEVEL_SOURCE
