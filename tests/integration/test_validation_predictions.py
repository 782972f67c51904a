"""A run writes the predictions that `predict` gives with the members that held out each case."""

import base64
import errno
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    write_config,
    write_dataset,
)

import pipeline
from pipeline import PipelineError

RUN_DIRECTORY = Path("Checkpoints/RUN")
MODEL_PATH, VALIDATION_DIRECTORY = RUN_DIRECTORY / "models/final.pth", RUN_DIRECTORY / "validation"
SUPERSEDED_DIRECTORY = RUN_DIRECTORY / "models/superseded_1"
SHAPE = (6, 7, 8)
OVERRIDES = {
    "Trainer.save_validation": True,
    f"{DATASET_KEY}.Patch.patch_size": [8, 8, 8],
    f"{DATASET_KEY}.validation": ["case2", "case3"],
    f"{CT_KEY}.transforms": {"Standardize": {"scope": "dataset"}},
}
THRESHOLD_TRANSFORMS = [
    {"ThresholdIntensity": {"threshold": 75, "above": True, "cval": 0}},
    {"ThresholdIntensity": {"threshold": 75, "above": False, "cval": 1}},
    {"TensorCast": {"dtype": "uint8", "role": "label"}},
]
KFOLD_OVERRIDES = {
    "strategy": {"strategy_type": "kfold", "n_splits": 2},
    f"{DATASET_KEY}.validation": None,
}


@pytest.fixture
def store(tmp_path):
    dataset = write_dataset(tmp_path / "dataset", 4, ".nii.gz", SHAPE, **OBLIQUE_GEOMETRY)
    return pipeline.prepare(dataset)


@pytest.fixture
def skip_figures(monkeypatch):
    """Replace the figures of the report, which take most of the time of a tiny run."""
    for name in ("evaluator.render_overlay", "report.render_distributions"):
        monkeypatch.setattr(f"pipeline.evaluation.{name}", lambda *_: b"")


def train_run(overrides=None, **options):
    config_path = write_config(Path.cwd(), OVERRIDES | (overrides or {}))
    return pipeline.train(config_path, **{"cpu": 1} | options)


def read_json(path):
    return json.loads(path.read_text())


def read_files(directory, pattern="**/*.*"):
    paths = filter(Path.is_file, directory.glob(pattern))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def assert_predictions_match_predict(source, file_name="SEG.nii.gz"):
    """Compare the files with those of `predict`, and return the members of each held-out case."""
    split_record, members_by_case = read_json(RUN_DIRECTORY / "split_indices.json"), {}
    for case in split_record["cases"]:
        splits = enumerate(split_record["members"])
        if members := [index for index, split in splits if case not in split["train_cases"]]:
            members_by_case[case], output = members, f"expected/{case}"
            paths = pipeline.predict(source, MODEL_PATH, output, cases=[case], members=members)
            actual_path = VALIDATION_DIRECTORY / case / file_name
            assert actual_path.read_bytes() == paths[case].read_bytes()
    assert {path.name for path in VALIDATION_DIRECTORY.glob("*/")} == members_by_case.keys()
    return members_by_case


@pytest.mark.parametrize(
    ("strategy", "member_counts"),
    [
        ({"strategy_type": "single"}, {1}),
        ({"strategy_type": "kfold", "n_splits": 3}, {1, 3}),
        ({"strategy_type": "bootstrap", "n_models": 3}, None),
        ({"strategy_type": "deep_ensemble", "n_models": 2}, {2}),
        ({"strategy_type": "snapshot_ensemble", "n_snapshots": 2}, {2}),
    ],
)
def test_predictions_equal_those_of_members_that_held_out_case(
    store, skip_figures, strategy, member_counts
):
    overrides = {"strategy": strategy, f"{DATASET_KEY}.validation": "case3", "Trainer.epochs": 2}
    train_run(overrides | {f"{CONV_KEY}.optimizer.lr": 0.2})
    members_by_case = assert_predictions_match_predict(store)
    actual_counts = set(map(len, members_by_case.values()))
    assert actual_counts == member_counts if member_counts else len(actual_counts) > 1
    metrics = read_json(VALIDATION_DIRECTORY / "metrics.json")
    assert metrics["held_out"]["cases"] == len(members_by_case)
    assert metrics == pipeline.evaluate(VALIDATION_DIRECTORY, store, "scores")
    assert not (RUN_DIRECTORY / ".prediction_cache").exists()


def test_report_has_learning_curves_and_marks_selected_settings(store):
    early_stopping = {"patience": 1, "min_delta": 100}
    train_run(
        {
            "Trainer.epochs": 3,
            "Trainer.EarlyStopping": early_stopping,
            "Trainer.plot_progress": True,
        }
    )
    report = (VALIDATION_DIRECTORY / "report.html").read_text()
    assert "after selection" in report
    assert base64.b64encode((RUN_DIRECTORY / "progress.png").read_bytes()).decode() in report
    assert read_json(VALIDATION_DIRECTORY / "metrics.json")["selected_on_cases"] == ["weights"]
    metrics = pipeline.evaluate(VALIDATION_DIRECTORY, store, "scores")
    assert metrics["selected_on_cases"] == ["weights"]
    with pytest.raises(PipelineError, match="predicted with another --member"):
        pipeline.predict(store, MODEL_PATH, VALIDATION_DIRECTORY)


def test_member_jobs_reuse_predictions_of_their_scores(store, skip_figures):
    def count_forward_calls(**options):
        calls = []
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(None)):
            train_run(overrides | options.pop("overrides", {}), **options)
        return len(calls)

    overrides = KFOLD_OVERRIDES | {"Trainer.tune_windows": False}
    disabled = {"Trainer.train_name": "DISABLED", "Trainer.save_validation": False}
    expected_count = count_forward_calls(overrides=disabled)
    assert not Path("Checkpoints/DISABLED/validation").exists()
    call_count = count_forward_calls(member=1)
    assert not VALIDATION_DIRECTORY.exists()
    assert call_count + count_forward_calls(member=0) == expected_count
    assert len(assert_predictions_match_predict(store)) == 4


def test_corrupt_cached_predictions_are_recomputed(store, skip_figures):
    train_run(KFOLD_OVERRIDES, member=1)
    paths = list((RUN_DIRECTORY / ".prediction_cache").iterdir())
    assert len(paths) > 1
    for index, path in enumerate(paths):
        content = path.read_bytes()
        path.write_bytes(content[:-12] + (bytes(12) if index % 2 else b""))
    train_run(KFOLD_OVERRIDES, member=0)
    assert_predictions_match_predict(store)


def test_images_and_labels_in_different_stores(tmp_path, store, skip_figures):
    for group, other_group in (("CT", "SEG"), ("SEG", "CT")):
        ignored_files = shutil.ignore_patterns(f"{other_group}.*")
        pipeline.prepare(shutil.copytree("dataset", tmp_path / group, ignore=ignored_files))
    train_run({f"{DATASET_KEY}.dataset_filenames": ["SEG.zarr", "CT.zarr"]})
    assert_predictions_match_predict("CT.zarr")
    expected_scores = pipeline.evaluate(VALIDATION_DIRECTORY, store, "scores")["cases"]
    assert read_json(VALIDATION_DIRECTORY / "metrics.json")["cases"] == expected_scores


@pytest.mark.parametrize("has_reference", [True, False])
def test_image_targets_and_derived_targets_are_predicted(store, skip_figures, has_reference):
    for case in (f"case{index}" for index in range(4)):
        shutil.copyfile(f"dataset/{case}/CT.nii.gz", f"dataset/{case}/MR.nii.gz")
    pipeline.prepare("dataset")
    transforms = {"Standardize": {"scope": "dataset"}} if has_reference else THRESHOLD_TRANSFORMS
    source_groups = {
        "CT": {"groups_dest": {"CT": {}}},
        "MR": {"groups_dest": {"target": {"is_input": False, "transforms": transforms}}},
    }
    config_path = write_config(Path.cwd(), OVERRIDES | {f"{DATASET_KEY}.groups_src": source_groups})
    pipeline.train(config_path, {f"{CONV_KEY}.out_channels": 1 if has_reference else 2}, cpu=1)
    assert_predictions_match_predict(store, "target.nii.gz")
    assert (VALIDATION_DIRECTORY / "metrics.json").exists() == has_reference


def test_run_without_held_out_cases_has_no_validation_directory(store):
    train_run({f"{DATASET_KEY}.validation": None})
    assert not VALIDATION_DIRECTORY.exists()


@pytest.mark.parametrize(
    "function_name", ["inference.writer.publish_files", "evaluation.evaluator.write_report"]
)
def test_resume_completes_directory_after_failure(store, skip_figures, capsys, function_name):
    def raise_disk_full_error(*_):
        raise OSError(errno.ENOSPC, "disk full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"pipeline.{function_name}", raise_disk_full_error)
        expected_model_bytes = train_run(KFOLD_OVERRIDES).read_bytes()
    output = " ".join("".join(capsys.readouterr()).split())
    assert re.search(r"validation is incomplete.*resume.*disk full", output)
    assert train_run(KFOLD_OVERRIDES, resume=True).read_bytes() == expected_model_bytes
    assert_predictions_match_predict(store)
    assert (VALIDATION_DIRECTORY / "report.html").exists()
    assert not SUPERSEDED_DIRECTORY.exists()


def test_undefined_metric_is_only_a_warning(store, monkeypatch, capsys):
    def reject_case(*_):
        raise PipelineError("the metric is undefined")

    monkeypatch.setattr("pipeline.evaluation.matching.MatchedCases.open_pair", reject_case)
    train_run()
    assert "the metric is undefined" in "".join(capsys.readouterr())
    assert not (VALIDATION_DIRECTORY / "metrics.json").exists()
    assert len(assert_predictions_match_predict(store)) == 2


def test_resume_never_replaces_edited_file(store, skip_figures):
    train_run()
    (VALIDATION_DIRECTORY / "metrics.csv").write_text("edited")
    expected_files = read_files(VALIDATION_DIRECTORY)
    train_run(resume=True)
    assert read_files(VALIDATION_DIRECTORY) == expected_files
    (VALIDATION_DIRECTORY / "report.html").unlink()
    train_run(resume=True)
    assert (VALIDATION_DIRECTORY / "report.html").exists()
    assert (SUPERSEDED_DIRECTORY / "validation/metrics.csv").read_text() == "edited"


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_output_of_predict_is_neither_reused_nor_removed(store, skip_figures, option):
    train_run(KFOLD_OVERRIDES | {"Trainer.save_validation": False})
    pipeline.predict(store, MODEL_PATH, VALIDATION_DIRECTORY)
    expected_files = read_files(VALIDATION_DIRECTORY)
    train_run(KFOLD_OVERRIDES, **{option: True})
    assert read_files(SUPERSEDED_DIRECTORY / "validation") == expected_files
    assert read_json(VALIDATION_DIRECTORY / "metrics.json")["held_out"]["cases"] == 4


def test_early_stopping_is_marked_without_a_recorded_selection(store, skip_figures):
    train_run({"Trainer.EarlyStopping": {}})
    assert read_json(VALIDATION_DIRECTORY / "metrics.json")["selected_on_cases"] == ["weights"]


def test_longer_training_supersedes_predictions(store, skip_figures):
    train_run()
    expected_files = read_files(VALIDATION_DIRECTORY)
    train_run({"Trainer.epochs": 2}, resume=True)
    assert read_files(SUPERSEDED_DIRECTORY / "validation") == expected_files
    assert_predictions_match_predict(store)


@pytest.mark.parametrize("edited_name", [None, "case2/SEG.nii.gz", "metrics.csv", "notes.txt"])
def test_overwrite_removes_earlier_results_unless_edited(store, skip_figures, edited_name):
    train_run()
    if edited_name:
        (VALIDATION_DIRECTORY / edited_name).write_text("edited")
    train_run({f"{DATASET_KEY}.validation": "case0"}, overwrite=True)
    assert list(assert_predictions_match_predict(store)) == ["case0"]
    if edited_name:
        assert (SUPERSEDED_DIRECTORY / "validation" / edited_name).read_text() == "edited"
    else:
        assert not SUPERSEDED_DIRECTORY.exists()
