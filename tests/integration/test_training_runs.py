"""Complete training runs: their output files, their replacement, and the example configs."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import (
    CONFIG_DIRECTORY,
    CONV_KEY,
    DATASET_KEY,
    assert_identical,
    build_criteria,
    load_member_weights,
    read_metrics,
    read_sitk_voxels,
    write_config,
    write_dataset,
    write_sitk_image,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline
from pipeline import PipelineError


def test_run_writes_records_and_is_reproducible_from_saved_config(tmp_path, store, cli):
    overrides = {"Trainer.manual_seed": None, f"{DATASET_KEY}.validation": 0.25}
    config_path = write_config(tmp_path, overrides)
    config_bytes = config_path.read_bytes()
    exit_code, output = cli(
        "TRAIN", "--config", config_path, "--set", "Trainer.epochs=2", "--cpu", 1
    )
    assert (exit_code, config_path.read_bytes()) == (0, config_bytes)
    for expected_text in (
        "Epoch 2/2",
        "loss",
        "patches/s",
        "data wait",
        "iB",
        "validation loss",
        "Dice",
    ):
        assert expected_text in output
    run_directory = tmp_path / "Checkpoints" / "RUN"
    (split,) = json.loads((run_directory / "split_indices.json").read_text())["members"]
    assert sorted(split["train"] + split["validation"]) == [0, 1, 2, 3]
    assert split["validation_cases"] == [f"case{split['validation'][0]}"]
    event_accumulator = EventAccumulator("Statistics/RUN").Reload()
    losses = [event.value for event in event_accumulator.Scalars("validation/loss")]
    assert losses == pytest.approx([record["validation/loss"] for record in read_metrics()])
    model_path = pipeline.train(
        run_directory / "config.yml", checkpoints_dir="second_run", cpu=True, overwrite=True
    )
    expected_weights = load_member_weights(run_directory / "models" / "final.pth")
    assert_identical(load_member_weights(model_path), expected_weights)


def test_existing_run_is_replaced_only_by_valid_run_with_overwrite(tmp_path, store):
    config_path = write_config(tmp_path)
    model_path = pipeline.train(config_path)
    original_bytes = model_path.read_bytes()
    with pytest.raises(PipelineError, match="Pass -y"):
        pipeline.train(config_path)
    with pytest.raises(PipelineError, match="network fails"):
        pipeline.train(config_path, {f"{CONV_KEY}.in_channels": 2}, overwrite=True)
    with pytest.raises(PipelineError, match="step 1: training failed"):
        pipeline.train(config_path, {f"{CONV_KEY}.optimizer.name": "SparseAdam"}, overwrite=True)
    with pytest.raises(PipelineError, match=r"metrics\.jsonl is from an earlier run"):
        pipeline.train(config_path, checkpoints_dir="second_run")
    assert (model_path.read_bytes(), len(read_metrics())) == (original_bytes, 1)
    pipeline.train(config_path, {"Trainer.manual_seed": 1}, overwrite=True)
    assert model_path.read_bytes() != original_bytes
    assert len(read_metrics()) == 1


@pytest.mark.parametrize(
    "config_name", ["segmentation", "segmentation_2.5d", "synthesis", "synthesis_gan"]
)
def test_example_config_trains_and_predicts(tmp_path, config_name):
    dataset_directory = write_dataset(tmp_path / "dataset", 4)
    for index in range(4):
        case_directory = dataset_directory / f"case{index}"
        ct_voxels = read_sitk_voxels(case_directory / "CT.mha")
        write_sitk_image(case_directory / "CT_image.mha", ct_voxels)
        mr_voxels = 400 - ct_voxels[2:, :20, 3:]  # The MR covers only a part of the CT.
        write_sitk_image(case_directory / "MR_T1_image.mha", mr_voxels, origin=(3, 0, 2))
    overrides = {
        f"{DATASET_KEY}.dataset_filenames": [pipeline.prepare(dataset_directory)],
        f"{DATASET_KEY}.Patch.patch_size": [1 if "2.5d" in config_name else 16, 32, 32],
        "Trainer.train_name": "RUN",
        "Trainer.epochs": 1,
        "Trainer.steps_per_epoch": 2,
    }
    model_path = pipeline.train(CONFIG_DIRECTORY / f"{config_name}.yml", overrides)
    pipeline.predict(dataset_directory, model_path, "predictions")
    scores = json.loads(Path("Checkpoints/RUN/scores.json").read_text())
    summary = pipeline.evaluate("predictions", dataset_directory, "scores")
    assert summary["held_out"]["mean"] == pytest.approx(scores["rows"]["member 0"]["mean"])


def test_reference_config_snippets_train_and_resume_unchanged(tmp_path, store, cli):
    shutil.copy(CONFIG_DIRECTORY / "UNet.yml", tmp_path)
    (tmp_path / "dataset").rename(tmp_path / "Dataset")
    loss_config = {"is_loss": True, "schedulers": {"Constant": {"nb_step": 0, "value": 1}}}
    standardize_arguments = {
        "lazy": False,
        "mean": "None",
        "std": "None",
        "mask": "None",
        "inverse": False,
    }
    ct_config = {
        "transforms": {"Standardize": standardize_arguments},
        "patch_transforms": "None",
        "is_input": True,
    }
    network_config = {
        "optimizer": {"name": "AdamW", "lr": 0.001},
        "outputs_criterions": build_criteria(
            {"UNetBlock_0:Head:Conv": {"SEG": {"torch:nn:CrossEntropyLoss": loss_config}}}
        ),
    }
    group_configs = {
        "CT": {"groups_dest": {"CT": ct_config}},
        "SEG": {"groups_dest": {"SEG": {"is_input": False}}},
    }
    trainer_config = {
        "Model": {"classpath": "UNet.yml", "UNet": network_config},
        "Dataset": {"dataset_filenames": ["default|./Dataset:mha"], "groups_src": group_configs},
        "train_name": "SEG_BASELINE",
        "epochs": 5,
    }
    config_text = yaml.safe_dump({"Trainer": trainer_config}, sort_keys=False).replace(
        "'None'", "None"
    )
    (tmp_path / "Config.yml").write_text(config_text)
    directory_options = "--checkpoints-dir", "./Models", "--statistics-dir", "./Statistics"
    assert cli("TRAIN", "-y", "--cpu", 1, "--config", "Config.yml", *directory_options)[0] == 0
    checkpoint_path = "Models/SEG_BASELINE/checkpoints/checkpoint_5.pth"
    resume_options = "--set", "Trainer.epochs=6", "--model", checkpoint_path
    assert (
        cli("RESUME", "-y", "--config", "Config.yml", *resume_options, *directory_options)[0] == 0
    )
    losses = [record["train/SEG/CrossEntropyLoss"] for record in read_metrics("SEG_BASELINE")]
    assert len(losses) == 6
    assert losses[-1] < losses[0]
