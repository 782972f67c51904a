"""Tests that training selects windows, and that `predict` uses them without changing the result."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CT_KEY,
    DATASET_KEY,
    build_model_overrides,
    create_phantom,
    load_checkpoint,
    load_member_weights,
    read_sitk_voxels,
    write_config,
    write_exact_model,
    write_sitk_image,
)

import pipeline
from pipeline.core.errors import PipelineError
from pipeline.inference.members import MemberNetworks

SHAPE = (40, 56, 48)
HELD_OUT_OVERRIDES = {
    f"{DATASET_KEY}.validation": 0.5,
    f"{DATASET_KEY}.Patch.sampling": "random",
    "Trainer.steps_per_epoch": 1,
}
# This network is exact on a training patch, and misses label 2 in any other window.
PATCH_BOUND_SOURCE = """
import torch
from exact import NearestLevel

class PatchBound(NearestLevel):
    def forward(self, image):
        return super().forward(image if image.shape[2:] == (16, 16, 16) else image.clamp(max=200))
"""
FAILING_SOURCE = """
import torch
from exact import NearestLevel

networks = set()

class Failing(NearestLevel):
    def forward(self, image):
        networks.add(self)
        if {condition}:
            raise MemoryError
        return super().forward(image)
"""


def write_case(directory, seed, shape=SHAPE, corner=(4, 6, 2)):
    """Write a small phantom in a volume of air, and return its labels."""
    image, labels = np.full(shape, -1000, np.int16), np.zeros(shape, np.uint8)
    slices = tuple(slice(start, start + 12) for start in corner)
    image[slices], labels[slices] = create_phantom(seed, (12, 12, 12))
    write_sitk_image(directory / "CT.mha", image)
    write_sitk_image(directory / "SEG.mha", labels)
    return labels


@pytest.fixture
def exact_overrides(tmp_path):
    for seed in range(4):
        write_case(tmp_path / "dataset" / f"case{seed}", seed)
    pipeline.prepare("dataset")
    return write_exact_model(tmp_path) | HELD_OUT_OVERRIDES


@pytest.fixture
def voxel_counts(monkeypatch):
    """Records the number of voxels in each batch of windows."""
    counts, original_predict_batch = [], MemberNetworks.predict_batch

    def record_batch(networks, member_index, inputs):
        counts.append(inputs[0].numel())
        return original_predict_batch(networks, member_index, inputs)

    monkeypatch.setattr(MemberNetworks, "predict_batch", record_batch)
    return counts


def read_windows(model_path):
    (settings,) = load_checkpoint(model_path)["signature"]["windows"]
    return settings


def predict_new_case(model_path, voxel_counts, output_directory, **options):
    """Return the network's work on a case unlike the held-out ones, after checking its labels."""
    expected_labels = write_case(Path("new/scan"), 9, (45, 50, 61), (30, 11, 44))
    voxel_counts.clear()
    paths = pipeline.predict("new", model_path, output_directory, trust_code=True, **options)
    np.testing.assert_array_equal(read_sitk_voxels(paths["scan"]), expected_labels)
    return sum(voxel_counts)


def test_selected_windows_give_the_same_labels_with_less_work(
    tmp_path, exact_overrides, voxel_counts
):
    model_path = pipeline.train(write_config(tmp_path, exact_overrides))
    settings = read_windows(model_path)
    assert settings["case_count"] == 2 and -1000 < settings["body_threshold"] < 150
    summary = json.loads(Path("Checkpoints/RUN/scores.json").read_text())
    assert (summary["windows"], summary["rows"]["member 0"]["mean"]) == ([settings], 1)
    manual_work = predict_new_case(model_path, voxel_counts, "manual", overlap=0.5)
    assert manual_work == 5 * 6 * 7 * 16**3
    assert predict_new_case(model_path, voxel_counts, "selected") < manual_work / 10


def test_windows_that_score_worse_are_not_selected(tmp_path, exact_overrides, voxel_counts):
    (tmp_path / "patch_bound.py").write_text(PATCH_BOUND_SOURCE)
    overrides = exact_overrides | build_model_overrides(
        "patch_bound:PatchBound", levels=[0, 150, 300]
    )
    model_path = pipeline.train(write_config(tmp_path, overrides))
    assert read_windows(model_path)["size_multiples"] == [0, 0, 0]
    predict_new_case(model_path, voxel_counts, "out")


def test_first_pass_finds_foreground_anywhere_for_every_budget(
    tmp_path, exact_overrides, voxel_counts
):
    overrides = exact_overrides | {"Trainer.tune_windows": False}
    content = load_checkpoint(pipeline.train(write_config(tmp_path, overrides)))
    assert content["signature"]["windows"] == [None]
    content["signature"]["windows"] = [{"overlap": [0.5] * 3, "has_first_pass": True}]
    torch.save(content, "two_pass.pth")
    for budget in ("64GiB", "1MiB"):
        options = {"memory_budget": budget, "probabilities": True}
        work = predict_new_case("two_pass.pth", voxel_counts, budget, **options)
        assert work < 0.7 * 5 * 6 * 7 * 16**3
    paths = (f"{budget}/scan/SEG_probabilities.mha" for budget in ("64GiB", "1MiB"))
    np.testing.assert_array_equal(*map(read_sitk_voxels, paths))


def test_label_that_no_held_out_case_has_prevents_the_search(tmp_path, exact_overrides):
    for case in ("case2", "case3"):
        path = tmp_path / "dataset" / case / "SEG.mha"
        write_sitk_image(path, read_sitk_voxels(path).clip(max=1))
    pipeline.prepare("dataset")
    Path("held_out.txt").write_text("case2\ncase3\n")
    overrides = exact_overrides | {f"{DATASET_KEY}.validation": "held_out.txt"}
    settings = read_windows(pipeline.train(write_config(tmp_path, overrides)))
    assert (settings["case_count"], settings["body_threshold"]) == (0, None)


def test_without_held_out_cases_the_result_equals_one_pass_over_the_scan(tmp_path, store):
    conv_arguments = {"in_channels": 1, "out_channels": 3, "kernel_size": 5, "padding": 2}
    overrides = build_model_overrides("Conv3d", **conv_arguments)
    model_path = pipeline.train(write_config(tmp_path, overrides))
    assert read_windows(model_path)["overlap"] == [0.25] * 3
    image = create_phantom(9, (30, 45, 37))[0]
    pipeline.predict(
        write_sitk_image(tmp_path / "new.mha", image), model_path, "out", probabilities=True
    )
    batch = torch.tensor((image - image.mean()) / image.std()).float()[None]
    logits = torch.conv3d(batch, **load_member_weights(model_path), padding=2)
    probabilities = read_sitk_voxels("out/new/SEG_probabilities.mha")
    np.testing.assert_allclose(probabilities, logits.softmax(0).movedim(0, -1), atol=2e-5)


def test_patch_transforms_keep_half_overlap_without_held_out_cases(tmp_path, store):
    overrides = {f"{CT_KEY}.patch_transforms": {"Standardize": {}}}
    assert read_windows(pipeline.train(write_config(tmp_path, overrides))) is None


@pytest.mark.parametrize(
    ("condition", "validation", "rank_count"),
    [
        ("-9 < image.min() < 0", None, 1),  # The probe of the receptive field.
        ("image[0].numel() > 16**3", 0.5, 1),  # The probe of the sizes.
        # A candidate on one rank. The first two networks are for the training and the baseline.
        ("len(networks) > 2 and torch.distributed.get_rank()", 0.5, 2),
    ],
)
def test_failed_selection_does_not_fail_the_training(
    tmp_path, exact_overrides, condition, validation, rank_count
):
    source = FAILING_SOURCE.format(condition=condition)
    (tmp_path / "failing.py").write_text(source)
    overrides = exact_overrides | build_model_overrides("failing:Failing", levels=[0, 150, 300])
    overrides[f"{DATASET_KEY}.validation"] = validation
    assert read_windows(pipeline.train(write_config(tmp_path, overrides), cpu=rank_count)) is None
    rows = json.loads(Path("Checkpoints/RUN/scores.json").read_text())["rows"]
    assert [row["mean"] for row in rows.values()] == ([1] if validation else [])


def test_invalid_stored_windows_are_rejected(tmp_path, store):
    content = load_checkpoint(pipeline.train(write_config(tmp_path, {})))
    dataset = content["signature"]["dataset"]
    dataset["patch"]["patch_size"], dataset["target"]["written"] = [1, 16, 16], []
    invalid_values = {"max_voxels": 1 << 40, "size_multiples": [1] * 3, "has_first_pass": True}
    for key, value in invalid_values.items():
        content["signature"]["windows"] = [{"overlap": [0.5] * 3, key: value}]
        torch.save(content, f"{key}.pth")
        with pytest.raises(PipelineError, match=f"windows.*{key}"):
            pipeline.predict("dataset", f"{key}.pth", "out")


def test_label_map_as_the_input_has_no_body_threshold(tmp_path, exact_overrides):
    for seed in range(4):
        image = read_sitk_voxels(tmp_path / "dataset" / f"case{seed}" / "SEG.mha")
        write_sitk_image(tmp_path / "dataset" / f"case{seed}" / "CT.mha", image)
    pipeline.prepare("dataset", labels=["CT", "SEG"])
    overrides = exact_overrides | build_model_overrides("exact:NearestLevel", levels=[0, 1, 2])
    settings = read_windows(pipeline.train(write_config(tmp_path, overrides)))
    assert (settings["case_count"], settings["body_threshold"]) == (2, None)
