"""Metrics compare corresponding voxels, scans and labels. Target leakage is rejected or marked."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    CT_KEY,
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    SEG_KEY,
    convert_to_sitk_image,
    create_phantom,
    read_metrics,
    write_config,
    write_dataset,
    write_dicom_series,
    write_exact_model,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError
from pipeline.io.discovery.naming import infer_modality

ORGAN_SLICES = np.s_[4:10, 5:13, 2:10]
NNUNET_GROUPS = {
    "image": {"groups_dest": {"image": {}}},
    "label": {"groups_dest": {"label": {"is_input": False}}},
}


def train_exact_model(directory, overrides=None):
    config_path = write_config(directory, write_exact_model(directory) | (overrides or {}))
    return pipeline.train(config_path, cpu=1)


def run_prediction(source, model_path, output_directory="out", **options):
    return pipeline.predict(
        source, model_path, output_directory, cpu=True, trust_code=True, **options
    )


def create_organ_mask():
    mask = np.zeros((20, 24, 28), np.uint8)
    mask[ORGAN_SLICES] = 1
    return mask


def write_cropped_mask(path):
    write_sitk_image(
        path, convert_to_sitk_image(create_organ_mask(), **OBLIQUE_GEOMETRY)[ORGAN_SLICES[::-1]]
    )


def test_false_positives_outside_a_cropped_reference_are_counted(tmp_path):
    # The image has a second structure of the organ's size, so the correct Dice is 2/3.
    structure_mask = create_organ_mask() | np.roll(create_organ_mask(), 14, axis=2)
    for seed in range(2):
        noise = np.random.default_rng(seed).integers(-20, 20, structure_mask.shape)
        image = (150 * structure_mask + noise).astype(np.int16)
        write_sitk_image(Path(f"dataset/case{seed}/CT.mha"), image, **OBLIQUE_GEOMETRY)
        write_cropped_mask(Path(f"dataset/case{seed}/SEG.mha"))
    pipeline.prepare("dataset")
    overrides = {
        f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
        f"{DATASET_KEY}.validation": "case1",
    }
    run_prediction("dataset", train_exact_model(tmp_path, overrides))
    summary = json.loads(Path("Checkpoints/RUN/scores.json").read_text())
    assert summary["rows"]["member 0"]["mean"] == pytest.approx(2 / 3)
    assert pipeline.evaluate("out", "dataset", "scores")["held_out"]["mean"] == pytest.approx(2 / 3)


def test_cropped_and_full_references_have_equal_metrics(tmp_path):
    prediction = np.roll(create_organ_mask(), (1, 3), axis=(0, 2))
    write_sitk_image(Path("predictions/a.mha"), prediction, **OBLIQUE_GEOMETRY)
    write_sitk_image(Path("full/a.mha"), create_organ_mask(), **OBLIQUE_GEOMETRY)
    write_cropped_mask(Path("cropped/a.mha"))
    full_metrics = pipeline.evaluate("predictions", "full", "scores")["cases"]["a"]
    cropped_metrics = pipeline.evaluate("predictions", "cropped", "scores")["cases"]["a"]
    for metric in ("dice", "hd95", "surface_dice", "predicted_ml"):
        assert cropped_metrics[metric] == pytest.approx(full_metrics[metric])


@pytest.mark.parametrize(
    "overrides",
    [
        {f"{CT_KEY}.transforms": {"Mask": {"mask": "SEG"}}},
        {f"{CT_KEY}.patch_transforms": {"Standardize": {"mask": "SEG"}}},
        {
            f"{DATASET_KEY}.groups_src.SEG.groups_dest.prior": {},
            "Trainer.Model.Conv3d.in_channels": 2,
        },
    ],
)
def test_input_that_reads_the_target_is_rejected(tmp_path, store, overrides):
    with pytest.raises(PipelineError, match=r"reads 'SEG', the target.*allow_target_in_inputs"):
        pipeline.train(write_config(tmp_path, overrides), cpu=1)
    assert not Path("Checkpoints").exists()


def test_allowed_target_leakage_is_marked_in_every_score(tmp_path, store, capsys):
    overrides = {
        f"{CT_KEY}.transforms": {"Mask": {"mask": "SEG"}},
        f"{DATASET_KEY}.validation": "case1",
        f"{DATASET_KEY}.allow_target_in_inputs": True,
    }
    run_prediction(store, train_exact_model(tmp_path, overrides))
    assert pipeline.evaluate("out", store, "scores")["inputs_read_target"] is True
    assert read_metrics()[-1]["validation/inputs_read_target"] == 1
    assert json.loads(Path("Checkpoints/RUN/scores.json").read_text())["inputs_read_target"] is True
    assert "inputs_read_target" in Path("scores/metrics.csv").read_text()
    assert "the inputs depend on the target" in Path("scores/report.html").read_text()
    lines = capsys.readouterr().out.splitlines()
    score_lines = [line for line in lines if line.strip().startswith(("Epoch", "Mean", "held-out"))]
    assert len(score_lines) == 4
    assert all("the inputs depend on the target" in line for line in score_lines)


@pytest.mark.parametrize("uses_store", [False, True])
def test_reference_with_equal_names_but_different_scans_is_rejected(tmp_path, store, uses_store):
    run_prediction(store if uses_store else "dataset", train_exact_model(tmp_path), cases=["case0"])
    image, labels = create_phantom(0)
    reoriented_image = sitk.DICOMOrient(convert_to_sitk_image(image.astype(np.float32)), "RAS")
    write_sitk_image(Path("copy/case0/CT.nii"), reoriented_image)
    write_sitk_image(Path("copy/case0/SEG.nii"), labels)
    write_sitk_image(Path("masks/case0.nii"), labels)
    for reference in ("dataset", store, "copy", "masks"):
        assert pipeline.evaluate("out", reference, "scores")["trained_on"]["mean"] == 1
    other_root = write_dataset(tmp_path / "other", ["unused", "case0"])
    message = r"case0: the case was predicted from.*different voxel values"
    for reference in (other_root, pipeline.prepare(other_root)):
        with pytest.raises(PipelineError, match=message):
            pipeline.evaluate("out", reference, "scores")
    metrics = pipeline.evaluate("out", other_root, "scores", allow_other_inputs=True)
    assert metrics["trained_on"]["mean"] < 1


def write_nnunet_dataset(root, label_values, modality="CT", seed=0):
    image, class_indices = create_phantom(seed)
    labels = np.array([0, *label_values.values()], np.uint8)[class_indices]
    write_sitk_image(root / "imagesTr/a_0000.nii.gz", image)
    write_sitk_image(root / "labelsTr/a.nii.gz", labels)
    dataset_json = {"channel_names": {"0": modality}, "labels": {"background": 0} | label_values}
    (root / "dataset.json").write_text(json.dumps(dataset_json))
    return root


def train_on_nnunet_dataset(directory, modality="CT"):
    root = write_nnunet_dataset(directory / "dataset", {"liver": 1, "spleen": 2}, modality)
    pipeline.prepare(root)
    return train_exact_model(directory, {f"{DATASET_KEY}.groups_src": NNUNET_GROUPS})


def test_reference_labels_are_matched_by_name(tmp_path):
    root = write_nnunet_dataset(tmp_path / "swapped", {"Liver": 2, "spleen": 1}, seed=1)
    run_prediction(root, train_on_nnunet_dataset(tmp_path))
    metrics = pipeline.evaluate("out", root, "scores")
    assert metrics["cases"]["a"]["dice"] == {"1": 1, "2": 1}
    assert metrics["label_names"]["2"] == "spleen"
    assert pipeline.evaluate("out", root / "labelsTr", "scores")["cases"] == metrics["cases"]
    other_root = write_nnunet_dataset(tmp_path / "other", {"kidney": 1, "spleen": 2}, seed=1)
    with pytest.raises(PipelineError, match="label 1 is named 'kidney' in one and 'liver'"):
        pipeline.evaluate("out", other_root, "scores")


def test_nnunet_reference_is_validated_from_its_root_and_its_label_directory(tmp_path, store):
    write_sitk_image(Path("new/a/CT.mha"), create_phantom(1)[0])
    run_prediction(Path("new"), train_exact_model(tmp_path))
    matching_root = write_nnunet_dataset(Path("seed1"), {"liver": 1, "spleen": 2}, seed=1)
    other_root = write_nnunet_dataset(Path("seed2"), {"liver": 1, "spleen": 2}, seed=2)
    for subdirectory in ("", "labelsTr"):
        metrics = pipeline.evaluate("out", matching_root / subdirectory, "scores", group="label")
        assert metrics["trained_on"]["mean"] == 1
        with pytest.raises(PipelineError, match="different voxel values"):
            pipeline.evaluate("out", other_root / subdirectory, "scores", group="label")
    write_sitk_image(matching_root / "labelsTr/a.nii.gz", 2 * create_phantom(1)[1])
    with pytest.raises(PipelineError, match="does not declare: 4"):
        pipeline.evaluate("out", matching_root, "scores", group="label")


def test_unnamed_label_values_are_matched_by_region_membership(tmp_path):
    class_indices = create_phantom(0, labels=(1, 2, 3))[1]
    for name, core_value, label_values in (
        ("predicted", 2, [0, 1, 2, 3]),
        ("reference", 1, [0, 2, 1, 3]),
    ):
        write_sitk_image(
            Path(name, "labelsTs/a.nii.gz"), np.array(label_values, np.uint8)[class_indices]
        )
        regions = {"background": 0, "tumor": [1, 2, 3], "core": [core_value, 3], "enhancing": 3}
        Path(name, "dataset.json").write_text(json.dumps({"labels": regions}))
    metrics = pipeline.evaluate("predicted/labelsTs", "reference/labelsTs", "scores")
    assert metrics["held_out"]["mean"] == 1


@pytest.mark.parametrize(
    ("header_modality", "name_hints", "expected_modality"),
    [
        (None, ["CT"], "CT"),
        (None, ["", "sub-01_T1w"], "MR T1"),
        (None, ["T2_FLAIR"], "MR FLAIR"),
        (None, ["FLAIR T1w t1gd T2w"], "MR FLAIR T1 T1CE T2"),
        (None, ["sub-01_ce-gad_T1w"], "MR T1CE"),
        (None, ["T1_pre_contrast"], "MR T1"),
        (None, ["cineMRI"], "MR"),
        (None, ["CT_T1"], "CT"),
        ("PT", ["CT"], "PET"),
        ("MR", ["T2"], "MR T2"),
        *((None, [name], None) for name in ("nonCT", "PET_CT", "image", "pt01", "rectum_003")),
    ],
)
def test_modality_is_inferred_from_header_and_names(header_modality, name_hints, expected_modality):
    assert infer_modality(header_modality, name_hints) == expected_modality


def test_input_with_a_different_modality_is_rejected(tmp_path):
    model_path, image = train_on_nnunet_dataset(tmp_path, "T1"), create_phantom(1)[0]
    t2_root = write_nnunet_dataset(Path("nnunet"), {"liver": 1, "spleen": 2}, "T2")
    sources = [
        ("CT", write_sitk_image(Path("files/liver_CT.nii.gz"), image)),
        ("MR T2", t2_root),
        ("PET", write_dicom_series(Path("series"), image, Modality="PT")),
        ("MR T2", t2_root / "imagesTr"),
        ("MR T2", pipeline.prepare(t2_root)),
    ]
    for index, (modality, source) in enumerate(sources):
        with pytest.raises(PipelineError, match=f"declares {modality}, .* on MR T1"):
            run_prediction(source, model_path, f"out{index}")
        assert run_prediction(source, model_path, f"out{index}", ignore_modality=True)
    for name in ("knee_MRI", "knee_T1w", "T1_registered_to_FLAIR", "knee"):
        path = write_sitk_image(Path(f"compatible/{name}.mha"), image)
        assert run_prediction(path, model_path)[name].exists()
