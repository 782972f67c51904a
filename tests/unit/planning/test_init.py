"""The options and errors of `pipeline init`, and training with the config that it writes."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import (
    OBLIQUE_GEOMETRY,
    SEG_KEY,
    read_sitk_voxels,
    write_config,
    write_dataset,
)
from planning_helpers import (
    ONE_DAY_GPU_OPTIONS,
    create_cases,
    plan_config,
    read_validation_score,
    train_planned_config,
)

import pipeline
from pipeline import PipelineError
from pipeline.strategies.ensemble import load_ensemble

pytestmark = pytest.mark.usefixtures("fixed_hardware")


def test_readme_commands_train_and_predict_on_the_source_grid(cli):
    write_dataset(Path("dataset"), 6, labels=(3, 7), **OBLIQUE_GEOMETRY)
    assert cli("prepare", "dataset")[0] == 0
    exit_code, output = cli("init", "dataset.zarr", "--time", "20s")
    assert exit_code == 0 and "pipeline train --config Config.yml" in output
    assert len(Path("Config.yml").read_text().splitlines()) < 70
    model_path = train_planned_config(150)
    assert model_path == Path("Checkpoints/SEG/models/final.pth")
    assert read_validation_score(model_path) > 0.9
    output_paths = pipeline.predict("dataset", model_path, "predictions", cases=["case0"])
    expected_labels = read_sitk_voxels("dataset/case0/SEG.mha")
    assert (read_sitk_voxels(output_paths["case0"]) == expected_labels).mean() > 0.95


def test_plan_is_reproducible_and_reads_no_voxels(store):
    expected_config_text = pipeline.init(store).read_text()
    for array_directory in list(store.glob("*/*/0")):
        shutil.rmtree(array_directory)
    assert pipeline.init(store, overwrite=True).read_text() == expected_config_text


def test_summary_has_the_spacing_of_the_data_and_then_the_planned_spacing(capsys):
    slice_spacings = [4, 4, 8, 8, 8]
    cases = [create_cases(1, spacing=(0.5, 0.75, size))[0] for size in slice_spacings]
    plan_config(cases, **ONE_DAY_GPU_OPTIONS)
    for text in (capsys.readouterr().out, Path("Config.yml").read_text()):
        assert "is 20x24x28 voxels (z, y, x) of 0.5x0.75x8 mm" in text
        assert "resampled to 40x24x28 voxels of 0.5x0.75x4 mm" in text


def test_folds_hold_out_every_case_once_and_the_time_is_per_fold(cli, store):
    assert "2 folds train for 3 minutes" in cli("init", store, "--folds", 2, "--time", "90s")[1]
    ensemble = load_ensemble("Config.yml", None)
    first, second = ensemble.members
    assert (first.train, first.validation) == (second.validation, second.train)
    assert sorted(first.train + first.validation) == [f"case{index}" for index in range(4)]
    assert ensemble.config.Trainer.max_time == "90s"


@pytest.mark.parametrize("fold_count", [1, 2])
def test_split_file_of_nnunet_defines_the_folds(cli, store, fold_count):
    folds = [
        {"train": ["case0", "case1", "case2"], "val": ["case3"]},
        {"train": ["case1", "case3"], "val": ["case0", "case2"]},
    ][:fold_count]
    (split_path := Path("dataset/splits_final.json")).write_text(json.dumps(folds))
    assert f"--splits {split_path.resolve()}" in cli("init", store)[1]
    assert cli("init", store, "--splits", split_path, "--output", "plans/folds.yml")[0] == 0
    members = load_ensemble("plans/folds.yml", None).members
    assert [{"train": member.train, "val": member.validation} for member in members] == folds


def test_split_file_of_another_dataset_is_rejected_and_the_config_is_retained(store):
    Path("folds.json").write_text(json.dumps([{"train": ["case0"], "val": ["other"]}]))
    Path("Config.yml").write_text("original")
    with pytest.raises(PipelineError, match="no case other"):
        pipeline.init(store, splits="folds.json", overwrite=True)
    assert Path("Config.yml").read_text() == "original"


def test_labels_outside_the_inputs_are_rejected_as_in_training(tmp_path):
    cases = create_cases()
    for case in cases[1:3]:
        case["MR"] = case["CT"]  # `prepare` rejects labels that no image covers.
        case["CT"] = case["CT"][0][:4]
    error_pattern = r"2 cases .*\n  case1: .*outside every input image.*\n  case2: .*\n.*--input"
    with pytest.raises(PipelineError, match=error_pattern):
        plan_config(cases)
    assert not Path("Config.yml").exists()
    overrides = {f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}}}
    with pytest.raises(PipelineError, match=error_pattern):
        pipeline.train(write_config(tmp_path, overrides))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "these label maps: SEG, empty_mask. Specify with --target"),
        (["--target", "seg"], "--target seg: no such group. Did you mean 'SEG'"),
        (["--target", "SEG", "--input", "SEG"], "both --input and --target"),
        (["--target", "CT"], "no image to predict CT from"),
        (["--target", "empty_mask"], "has no foreground label in any case"),
        (["--time", "soon"], "--time soon: expected a duration"),
        (["--time", "0s"], "--time 0s: expected a duration"),
        (["--time", "20"], "add a unit"),
        (["--target", "SEG", "--gpu-memory", "100MB"], "not enough memory"),
        (["--gpu-memory", "8", "--cpu", "1"], "omit --gpu and --cpu"),
        (["--target", "SEG", "--gpu", "99"], "--gpu 99"),
        (["--output", "dataset"], "is a directory"),
        (["--folds", "1"], "--folds 1: expected an integer from 2"),
        (["--target", "SEG", "--folds", "3"], "2 cases belong to 2 patients"),
        (["--folds", "2", "--splits", "folds.json"], "omit --folds 2"),
        (["--splits", "folds.json"], "cannot read folds.json"),
    ],
)
def test_invalid_options_are_rejected_and_no_config_is_written(cli, arguments, expected_message):
    cases = [case | {"empty_mask": 0 * case["SEG"][0]} for case in create_cases(2)]
    plan_config(cases, target="SEG")
    Path("Config.yml").unlink()
    assert expected_message in cli("init", "dataset.zarr", *arguments)[0]
    assert not Path("Config.yml").exists()


def test_existing_config_is_replaced_only_with_overwrite(cli, store):
    Path("Config.yml").write_text("original")
    assert "exists" in cli("init", store)[0] and Path("Config.yml").read_text() == "original"
    assert cli("init", store, "-y")[0] == 0 and "Trainer" in Path("Config.yml").read_text()
