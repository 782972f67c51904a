"""Tests that rerunning `predict` or `evaluate` deletes no data that cannot be recomputed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    create_phantom,
    read_sitk_voxels,
    write_config,
    write_dataset,
    write_exact_model,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError

PREDICTION_PATH = Path("out/case0/SEG.mha")


@pytest.fixture
def predict_case(tmp_path, store):
    """Predicts case0 into "out" once, and provides a function that repeats the prediction."""
    model_path = pipeline.train(write_config(tmp_path, write_exact_model(tmp_path)), cpu=1)

    def run_predict(source="dataset", **options):
        return pipeline.predict(
            source, model_path, "out", cases=["case0"], cpu=True, trust_code=True, **options
        )

    run_predict()
    return run_predict


def write_edited_mask(path):
    labels = create_phantom(0)[1]
    labels[:2] = 2
    write_sitk_image(path, labels)
    return path.read_bytes()


@pytest.mark.parametrize("options", [{"probabilities": True}, {"format": "nrrd"}, {}])
def test_rerun_preserves_edited_masks(predict_case, options):
    expected_contents = {
        path: write_edited_mask(path)
        for path in (PREDICTION_PATH, PREDICTION_PATH.with_suffix(".nii"))
    }
    predict_case(**options)
    assert {path: path.read_bytes() for path in expected_contents} == expected_contents


def test_evaluate_scores_the_prediction_and_rejects_an_edit(predict_case):
    write_edited_mask(PREDICTION_PATH.with_suffix(".nii"))
    scores = pipeline.evaluate("out", "dataset", "scores")
    assert (scores["trained_on"]["mean"], scores["notes"]) == (1, [])
    write_edited_mask(PREDICTION_PATH)
    with pytest.raises(PipelineError, match=r"case0 in out were edited.*--allow-edited"):
        pipeline.evaluate("out", "dataset", "scores")
    scores = pipeline.evaluate("out", "dataset", "scores", allow_edited=True)
    assert "were edited" in scores["notes"][0]


def test_prediction_of_overwritten_input_is_moved_to_superseded_directory(predict_case):
    write_sitk_image(Path("dataset/case0/CT.mha"), create_phantom(9)[0])
    predict_case()
    np.testing.assert_array_equal(read_sitk_voxels(PREDICTION_PATH), create_phantom(9)[1])
    np.testing.assert_array_equal(
        read_sitk_voxels("out/case0/superseded_1/SEG.mha"), create_phantom(0)[1]
    )
    assert pipeline.evaluate("out", "dataset", "scores")["held_out"]["cases"] == 1


def test_edit_is_preserved_if_only_the_input_mtime_changed(predict_case):
    expected_bytes = write_edited_mask(PREDICTION_PATH)
    os.utime("dataset/case0/CT.mha", (1, 1))
    predict_case()
    assert PREDICTION_PATH.read_bytes() == expected_bytes


def test_edit_of_changed_input_is_replaced_only_with_overwrite(predict_case):
    expected_bytes = write_edited_mask(PREDICTION_PATH)
    write_sitk_image(Path("dataset/case0/CT.mha"), create_phantom(9)[0])
    with pytest.raises(PipelineError, match=r"SEG\.mha in out/case0 was edited.*-y"):
        predict_case()
    assert PREDICTION_PATH.read_bytes() == expected_bytes
    with pytest.raises(PipelineError, match="no prediction for case0"):
        pipeline.evaluate("out", "dataset", "scores")
    predict_case(overwrite=True)
    np.testing.assert_array_equal(read_sitk_voxels(PREDICTION_PATH), create_phantom(9)[1])


def test_user_file_with_the_name_of_a_new_output_is_preserved(predict_case):
    expected_bytes = write_edited_mask(path := PREDICTION_PATH.with_suffix(".nrrd"))
    with pytest.raises(PipelineError, match="not written by `predict`"):
        predict_case(format="nrrd")
    assert path.read_bytes() == expected_bytes
    assert sorted(os.listdir(PREDICTION_PATH.parent)) == [".finished.json", "SEG.mha", "SEG.nrrd"]


def test_prediction_of_deleted_scan_is_preserved_and_moved_scan_is_accepted(predict_case):
    shutil.copytree("dataset", "moved")
    shutil.rmtree("dataset")
    predict_case("moved")
    shutil.rmtree("moved")
    write_dataset(Path("other"), ["unused", "case0"])
    with pytest.raises(PipelineError, match="has the same name"):
        predict_case("other")
    np.testing.assert_array_equal(read_sitk_voxels(PREDICTION_PATH), create_phantom(0)[1])


def test_rerun_recovers_from_failure_between_two_renames(predict_case, monkeypatch):
    write_sitk_image(Path("dataset/case0/CT.mha"), create_phantom(9)[0])
    original_replace = Path.replace

    def fail_on_probabilities(path, target):
        if Path(target) == PREDICTION_PATH.with_name("SEG_probabilities.mha"):
            raise OSError("rename failed")
        return original_replace(path, target)

    with (
        monkeypatch.context() as patch_context,
        pytest.raises(PipelineError, match="rename failed"),
    ):
        patch_context.setattr(Path, "replace", fail_on_probabilities)
        predict_case(probabilities=True)
    write_sitk_image(Path("dataset/case0/CT.mha"), create_phantom(8)[0])
    predict_case()
    np.testing.assert_array_equal(read_sitk_voxels(PREDICTION_PATH), create_phantom(8)[1])


def read_score_files():
    return {path.name: path.read_bytes() for path in Path("scores").iterdir()}


def test_scores_of_deleted_predictions_are_replaced_only_with_overwrite(tmp_path):
    for directory_name in ("reference", "first", "second"):
        write_dataset(tmp_path / directory_name, 2)
    for directory_name in ("second", "first"):
        pipeline.evaluate(directory_name, "reference", "scores")
    expected_contents = read_score_files()
    shutil.rmtree("first")
    with pytest.raises(PipelineError, match=r"cannot be computed again.*-y"):
        pipeline.evaluate("second", "reference", "scores")
    assert read_score_files() == expected_contents
    assert (
        pipeline.evaluate("second", "reference", "scores", overwrite=True)["predictions"]
        == "second"
    )


def test_failed_evaluation_leaves_all_previous_files_unchanged(tmp_path, monkeypatch):
    dataset_path = write_dataset(tmp_path / "dataset", 2)
    pipeline.evaluate(dataset_path, dataset_path, "scores")
    expected_contents, original_write_text = read_score_files(), Path.write_text

    def fail_on_report(path, *arguments, **options):
        if "report.html" in path.name:
            raise OSError("No space left on device")
        return original_write_text(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", fail_on_report)
    with pytest.raises(OSError, match="No space"):
        pipeline.evaluate(dataset_path, dataset_path, "scores", cases=["case1"])
    assert read_score_files() == expected_contents
