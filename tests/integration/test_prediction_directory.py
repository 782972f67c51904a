"""Tests of the directory that `predict` writes and `evaluate` reads."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from helpers import DATASET_KEY, create_phantom, read_sitk_voxels, write_config, write_sitk_image

import pipeline
from pipeline import PipelineError


@pytest.fixture
def model_path(tmp_path, store):
    return pipeline.train(write_config(tmp_path, {f"{DATASET_KEY}.validation": "case3"}))


def test_every_input_type_produces_the_same_prediction(model_path):
    expected_labels = read_sitk_voxels(pipeline.predict("dataset", model_path, "out")["case2"])
    Path("scans").mkdir()
    shutil.copy("dataset/case2/CT.mha", "scans/case2_0000.mha")
    for index, path in enumerate(
        ["dataset.zarr", "dataset/case2", "scans", "scans/case2_0000.mha"]
    ):
        prediction_paths = pipeline.predict(path, model_path, f"out{index}")
        np.testing.assert_array_equal(read_sitk_voxels(prediction_paths["case2"]), expected_labels)


def test_every_output_format_contains_the_same_voxels(model_path):
    options = {"probabilities": True, "cases": ["case1"]}
    pipeline.predict("dataset", model_path, "out", **options)
    labels = read_sitk_voxels("out/case1/SEG.mha")
    probabilities = read_sitk_voxels("out/case1/SEG_probabilities.mha")
    expected_scores = pipeline.evaluate("out", "dataset", "scores")["cases"]
    pipeline.predict("dataset", model_path, "out", format="nii.gz", **options)
    np.testing.assert_array_equal(read_sitk_voxels("out/case1/SEG.nii.gz"), labels)
    nifti_probabilities = read_sitk_voxels("out/case1/SEG_probabilities.nii.gz")
    np.testing.assert_array_equal(np.moveaxis(nifti_probabilities, 0, -1), probabilities)
    pipeline.predict("dataset", model_path, "out", format="zarr", **options)
    np.testing.assert_array_equal(zarr.open_group("out/case1/SEG.zarr", mode="r")["0"][0], labels)
    expected_files = [".finished.json", "SEG.zarr", "SEG_probabilities.zarr"]
    assert sorted(os.listdir("out/case1")) == expected_files
    assert pipeline.evaluate("out", "dataset", "scores")["cases"] == expected_scores


def test_invalid_case_does_not_abort_the_remaining_cases(model_path, cli):
    Path("dataset/case1/CT.mha").write_text("not a scan")
    error_message, stdout = cli("predict", "dataset", "--model", model_path, "--output", "out")
    assert "3 predicted, 1 failed" in stdout
    assert "case1: " in error_message
    assert "no prediction for case1" in cli("evaluate", "out", "dataset", "--output", "scores")[0]


def test_predict_rejects_output_directory_with_unrelated_files(tmp_path, model_path):
    with pytest.raises(PipelineError, match="not created by this command"):
        pipeline.predict("dataset", model_path, "dataset")
    pipeline.predict("dataset", model_path, "out")
    other_model_path = pipeline.train(write_config(tmp_path, {"Trainer.train_name": "OTHER"}))
    with pytest.raises(PipelineError, match="another model's predictions"):
        pipeline.predict("dataset", other_model_path, "out")


def test_training_cases_are_scored_separately(model_path):
    Path("dataset/case0").rename("dataset/renamed")
    pipeline.predict("dataset", model_path, "out")
    scores = pipeline.evaluate("out", "dataset", "scores")
    assert [
        case for case, case_scores in scores["cases"].items() if not case_scores["trained_on"]
    ] == ["case3"]
    assert (scores["held_out"]["cases"], scores["trained_on"]["cases"]) == (1, 3)
    assert json.loads(Path("scores/metrics.json").read_text()) == scores
    assert b"case1" not in model_path.read_bytes()


def test_rerun_predicts_only_incomplete_or_changed_cases(tmp_path, model_path, cli):
    arguments = "predict", "dataset", "--model", model_path, "--output", "out"
    cli(*arguments)
    mtimes_by_path = {path: path.stat().st_mtime_ns for path in Path("out").glob("*/SEG.mha")}
    assert "0 predicted, 4 finished earlier" in cli(*arguments)[1]
    write_sitk_image(tmp_path / "dataset/case0/CT.mha", create_phantom(7)[0])
    Path("out/case1/SEG.mha").unlink()
    Path("out/case2/.finished.json").unlink()
    Path("out/case2/.SEG.mha.1.partial").touch()
    with pytest.raises(PipelineError, match="no prediction for case1, case2"):
        pipeline.evaluate("out", "dataset", "scores")
    assert "3 predicted, 1 finished earlier" in cli(*arguments)[1]
    unchanged_paths = [
        path for path, mtime in mtimes_by_path.items() if path.stat().st_mtime_ns == mtime
    ]
    assert unchanged_paths == [Path("out/case3/SEG.mha")]
    assert not list(Path("out").glob("**/*.partial"))
    assert "another --mirror" in cli(*arguments, "--mirror")[0]
    assert "4 predicted" in cli(*arguments, "--uncertainty", "entropy")[1]
    Path("out/case0/.finished.json").write_text("")
    Path("dataset/case1/CT.mha").rename("removed.mha")
    assert "3 predicted, 1 failed" in cli(*arguments, "--format", "nii")[1]
    assert sorted(os.listdir("out/case2"))[1:] == ["SEG.nii", "SEG_entropy.mha"]
    assert Path("out/case1/SEG.mha").exists()


def test_failed_case_remains_missing_and_name_collision_is_rejected(tmp_path, model_path):
    Path("dataset/case1/CT.mha").write_text("not a scan")
    with pytest.raises(PipelineError, match="could not be predicted"):
        pipeline.predict("dataset", model_path, "out")
    pipeline.predict("dataset", model_path, "out", cases=["case0"])
    with pytest.raises(PipelineError, match="no prediction for case1"):
        pipeline.evaluate("out", "dataset", "scores")
    other_scan_path = write_sitk_image(tmp_path / "other" / "case0.mha", create_phantom(8)[0])
    with pytest.raises(PipelineError, match="has the same name"):
        pipeline.predict(other_scan_path, model_path, "out")
    reference_path = write_sitk_image(tmp_path / "a_seg.mha", create_phantom(0)[1])
    scores = pipeline.evaluate("out/case0/SEG.mha", reference_path, "scores")
    assert (list(scores["cases"]), scores["trained_on"]["cases"]) == (["case0"], 1)
    for name in ("a.mha", "b.mha"):
        write_sitk_image(tmp_path / "dataset" / name, create_phantom(0)[0])
    with pytest.raises(PipelineError, match="both case directories"):
        pipeline.predict("dataset", model_path, "out")


def test_evaluate_rejects_outdated_prediction_and_different_group(model_path):
    pipeline.predict("dataset", model_path, "out")
    Path("dataset/case1/CT.mha").write_text("not a scan")
    with pytest.raises(PipelineError, match="could not be predicted"):
        pipeline.predict("dataset", model_path, "out")
    with pytest.raises(PipelineError, match="no prediction for case1"):
        pipeline.evaluate("out", "dataset", "scores")
    Path("metrics.csv").write_text("user data")
    with pytest.raises(PipelineError, match="not created by this command"):
        pipeline.evaluate("out", "dataset", ".", cases=["case0"])
    Path("dataset/case0/SEG.mha").rename("dataset/case0/body_mask.mha")
    with pytest.raises(PipelineError, match="no group 'SEG' to compare with"):
        pipeline.evaluate("out", "dataset", "scores", cases=["case0"])
