"""Tests of combining members. The expected values are computed from the member outputs."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    build_model_overrides,
    read_sitk_voxels,
    write_config,
    write_dataset,
)
from scipy.stats import entropy

import pipeline
from pipeline import PipelineError

KFOLD_OVERRIDES = {"strategy.strategy_type": "kfold"}


def predict_outputs(model_path, output_directory, **options):
    """Predict case0, and return the voxels of each output file by its stem."""
    pipeline.predict("dataset/case0", model_path, output_directory, **options)
    paths = Path(output_directory, "case0").glob("*.mha")
    return {path.stem: read_sitk_voxels(path) for path in paths}


def test_labels_are_combined_as_probabilities_on_the_source_grid(tmp_path):
    (dataset_directory := tmp_path / "dataset").mkdir()
    for index, spacing in enumerate((1, 1.3, 1.7)):  # Each fold has a different median spacing.
        write_dataset(tmp_path / str(index), index + 1, labels=(2, 9), spacing=(spacing,) * 3)
        (tmp_path / str(index) / f"case{index}").rename(dataset_directory / f"case{index}")
    pipeline.prepare(dataset_directory)
    chain_overrides = {
        f"{CT_KEY}.transforms": {
            "Resample": {"spacing": "median"},
            "Standardize": {"scope": "dataset"},
        },
        f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
    }
    model_path = pipeline.train(write_config(tmp_path, KFOLD_OVERRIDES | chain_overrides))
    member_outputs = [
        predict_outputs(model_path, f"member{index}", members=[index], probabilities=True)
        for index in range(3)
    ]
    probabilities = np.stack([outputs["SEG_probabilities"] for outputs in member_outputs])
    label_values, mean_probabilities = np.array([0, 2, 9]), probabilities.mean(0)
    assert np.abs(probabilities[0] - probabilities[1]).max() > 0.1

    map_names = ["deviation", "entropy", "mutual_information"]
    combined_outputs = predict_outputs(
        model_path, "mean", probabilities=True, uncertainty=map_names
    )
    np.testing.assert_allclose(combined_outputs["SEG_probabilities"], mean_probabilities, atol=1e-6)
    assert (combined_outputs["SEG"] != label_values[mean_probabilities.argmax(-1)]).mean() < 1e-3
    deviation = np.sqrt(probabilities.var(0).mean(-1))
    np.testing.assert_allclose(combined_outputs["SEG_deviation"], deviation, atol=1e-5)
    np.testing.assert_allclose(
        combined_outputs["SEG_entropy"], entropy(mean_probabilities, axis=-1), atol=1e-5
    )
    mutual_information = entropy(mean_probabilities, axis=-1) - entropy(
        probabilities, axis=-1
    ).mean(0)
    np.testing.assert_allclose(
        combined_outputs["SEG_mutual_information"], mutual_information, atol=1e-5
    )

    expected_labels = label_values[np.median(probabilities, 0).argmax(-1)]
    assert (
        predict_outputs(model_path, "median", combine="median")["SEG"] != expected_labels
    ).mean() < 1e-3
    vote_counts = (probabilities.argmax(-1)[..., None] == np.arange(3)).sum(0)
    expected_labels = label_values[
        np.where(vote_counts == vote_counts.max(-1, keepdims=True), mean_probabilities, 0).argmax(
            -1
        )
    ]
    assert (
        predict_outputs(model_path, "vote", combine="vote")["SEG"] != expected_labels
    ).mean() < 1e-3
    with pytest.raises(PipelineError, match="predicted with another --combine"):
        predict_outputs(model_path, "vote")
    with pytest.raises(PipelineError, match="requires at least 2 members, got 1"):
        predict_outputs(model_path, "single", members=[1], uncertainty=["deviation"])
    with pytest.raises(PipelineError, match="no member 3"):
        predict_outputs(model_path, "single", members=[3])


def test_images_are_combined_in_source_units(tmp_path, store):
    target_config = {"is_input": False, "transforms": {"Standardize": {"scope": "dataset"}}}
    overrides = build_model_overrides("Conv3d", in_channels=1, out_channels=1, kernel_size=1) | {
        f"{DATASET_KEY}.groups_src": {
            "CT": {"groups_dest": {"CT": {"transforms": "Standardize"}, "copy": target_config}}
        },
        f"{CONV_KEY}.optimizer.lr": 0.01,
    }
    model_path = pipeline.train(write_config(tmp_path, KFOLD_OVERRIDES | overrides))
    member_outputs = [
        predict_outputs(model_path, f"member{index}", members=[index]) for index in range(3)
    ]
    member_images = np.stack([output["copy"] for output in member_outputs])
    combined_outputs = predict_outputs(model_path, "mean", uncertainty=["deviation"])
    np.testing.assert_allclose(combined_outputs["copy"], member_images.mean(0), atol=1e-3)
    np.testing.assert_allclose(combined_outputs["copy_deviation"], member_images.std(0), atol=1e-3)
    combined_outputs = predict_outputs(model_path, "median", combine="median")
    np.testing.assert_allclose(combined_outputs["copy"], np.median(member_images, 0), atol=1e-3)
    with pytest.raises(PipelineError, match="'vote' requires labels"):
        predict_outputs(model_path, "vote", combine="vote")
