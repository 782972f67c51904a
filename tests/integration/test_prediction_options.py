"""Tests of lists of inputs, `--flat`, `--input`, `--window`, and several models or devices."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    DATASET_KEY,
    build_model_overrides,
    convert_to_sitk_image,
    create_phantom,
    load_checkpoint,
    read_sitk_voxels,
    write_config,
    write_dataset,
    write_dicom_series,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError

CASES = [f"case{index}" for index in range(4)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Models by name. `ct` trains on case0 and case1, and `image` on case2, with other inputs."""
    directory = tmp_path_factory.mktemp("models")
    write_dataset(directory / "dataset")
    for case in CASES:
        case_directory = directory / "dataset" / case
        shutil.copy(case_directory / "CT.mha", case_directory / "CT_image.mha")

    def train_model(name, group, cases, kernel_size):
        transforms = {"transforms": {"Standardize": {}}}
        sources = {group: {"groups_dest": {group: transforms}}}
        sources["SEG"] = {"groups_dest": {"SEG": {"is_input": False}}}
        arguments = {"in_channels": 1, "out_channels": 3, "padding": kernel_size // 2}
        overrides = build_model_overrides("torch.nn:Conv3d", kernel_size=kernel_size, **arguments)
        overrides |= {f"{DATASET_KEY}.groups_src": sources, f"{DATASET_KEY}.subset": cases}
        overrides["Trainer.train_name"] = name
        return pipeline.train(write_config(directory, overrides), cpu=1).absolute()

    with chdir(directory):
        pipeline.prepare("dataset")
        return {
            "ct": train_model("ct", "CT", CASES[:2], 1),
            "image": train_model("image", "CT_image", CASES[2:3], 3),
        }


@pytest.fixture
def scans():
    """Write the directory `dataset`, and return the paths of copies of its images in `scans`."""
    write_dataset(Path("dataset"))
    Path("scans").mkdir()
    return [Path(shutil.copy(f"dataset/{case}/CT.mha", f"scans/{case}.mha")) for case in CASES]


def read_predictions(paths_by_case):
    return {case: read_sitk_voxels(path).tolist() for case, path in paths_by_case.items()}


def list_visible_files(directory):
    paths = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if not path.parts[0].startswith("."))


def write_modified_model(path, modify_signature):
    content = load_checkpoint(path)
    modify_signature(content["signature"])
    torch.save(content, "modified.pth")
    return "modified.pth"


def test_list_of_inputs_equals_their_directory(models, scans, cli):
    expected_labels = read_predictions(pipeline.predict("dataset", models["ct"], "expected"))
    inputs = [scans[0], "dataset/case1", scans[2], "dataset/case3/CT.mha", scans[0].absolute()]
    assert cli("predict", *inputs, "--model", models["ct"], "--output", "out")[0] == 0
    assert read_predictions({case: f"out/{case}/SEG.mha" for case in CASES}) == expected_labels


@pytest.mark.parametrize(
    "other_path", ["dataset/case0/CT.mha", "scans/case0.nii.gz", "dataset/CASE0.mha"]
)
def test_inputs_with_the_same_case_name_are_rejected(models, scans, other_path):
    write_sitk_image(Path(other_path), create_phantom(9)[0])
    with pytest.raises(PipelineError, match="same case name") as error_info:
        pipeline.predict([scans[0], other_path], models["ct"], "out")
    assert str(scans[0]) in str(error_info.value)
    assert other_path in str(error_info.value)
    assert not Path("out").exists()


def test_invalid_inputs_are_rejected(models, scans):
    image = convert_to_sitk_image(voxels := create_phantom(0)[0])
    for value in (image, voxels, [image], {"CT": image}):
        with pytest.raises(PipelineError, match=r"pipeline\.Predictor"):
            pipeline.predict(value, models["ct"], "out")
    with pytest.raises(PipelineError, match="expected a dict"):
        pipeline.predict(scans, models["ct"], "out", inputs=["CT=CBCT"])
    slice_paths = list(write_dicom_series(Path("series"), voxels[:3]).iterdir())
    for paths, message in [
        ([], "at least one path"),
        ([scans[0], "absent.mha"], "absent.mha is missing"),
        (slice_paths, "contains a DICOM series"),
    ]:
        with pytest.raises(PipelineError, match=message):
            pipeline.predict(paths, models["ct"], "out")


def test_flat_directory_is_resumed_and_evaluated(models, scans, cli):
    expected_paths = pipeline.predict(scans, models["ct"], "nested")
    paths = pipeline.predict("scans", models["ct"], "scans/out", flat=True, probabilities=True)
    assert read_predictions(paths) == read_predictions(expected_paths)
    file_names = [f"{prefix}{case}.mha" for prefix in ("SEG_probabilities/", "") for case in CASES]
    assert list_visible_files("scans/out") == [*file_names, "predictions.json"]
    arguments = "predict", "scans", "--model", models["ct"], "--output"
    assert "0 predicted, 4 finished earlier" in cli(*arguments, "scans/out", "--flat")[1]
    assert "was predicted with --flat" in cli(*arguments, "scans/out")[0]
    assert "was predicted without --flat" in cli(*arguments, "nested", "--flat")[0]
    expected_scores = pipeline.evaluate("nested", "dataset", "nested_scores")["cases"]
    assert pipeline.evaluate("scans/out", "dataset", "scores")["cases"] == expected_scores
    file_scores = pipeline.evaluate(paths["case1"], "dataset/case1/SEG.mha", "file_scores")["cases"]
    assert file_scores == {"case1": expected_scores["case1"]}
    write_sitk_image(paths["case3"], create_phantom(0)[1])
    with pytest.raises(PipelineError, match="case3 in out were edited"):
        pipeline.evaluate("scans/out", "dataset", "edited_scores")


def test_flat_copy_without_records_names_them(models, scans):
    pipeline.predict(scans[:1], models["ct"], "out", flat=True)
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(PipelineError, match=r"copy lacks the hidden directory \.cases"):
        pipeline.evaluate("copy", "dataset", "scores")


def test_evaluate_ignores_added_file_with_case_prefix(models, scans):
    pipeline.predict(scans[:1], models["ct"], "out")
    shutil.copy("dataset/case1/SEG.mha", "out/case0/case0_SEG.mha")
    assert list(pipeline.evaluate("out", "dataset", "scores")["cases"]) == ["case0"]


def test_evaluate_accepts_input_from_another_group(models, scans):
    write_sitk_image(Path("dataset/case0/CT_arterial.mha"), create_phantom(9)[0])
    pipeline.predict("dataset/case0", models["ct"], "out", inputs={"CT": "CT_arterial"})
    assert list(pipeline.evaluate("out", "dataset", "scores")["cases"]) == ["case0"]
    Path("dataset/case0/CT_arterial.mha").unlink()
    with pytest.raises(PipelineError, match="has different voxel values"):
        pipeline.evaluate("out", "dataset", "other_scores")


def test_rerun_retains_that_the_reference_was_an_input(models, scans):
    pipeline.predict("dataset/case0", models["ct"], "out", inputs={"CT": "SEG"})
    pipeline.predict("dataset/case1", models["ct"], "out")
    scores = pipeline.evaluate("out", "dataset", "scores", allow_other_inputs=True)
    assert scores["inputs_read_target"]


def test_input_option_without_matching_scan_is_reported(models, scans, cli):
    arguments = "predict", "dataset/case0", "--model", models["image"], "--input"
    assert "no scan named TC" in cli(*arguments, "CT_image=TC", "--output", "misspelled")[1]
    assert "no scan named" not in cli(*arguments, "CT_image=CT", "--output", "out")[1]


def test_channels_of_images_directory_are_matched_by_description(models, scans):
    for channel, image in enumerate([create_phantom(9)[0], read_sitk_voxels(scans[0])]):
        write_sitk_image(Path(f"raw/imagesTs/case0_{channel:04}.mha"), image)
    Path("raw/dataset.json").write_text(json.dumps({"channel_names": {"0": "PET", "1": "CT"}}))
    expected_labels = read_predictions(pipeline.predict(scans[0], models["ct"], "expected"))
    for index, paths in enumerate(["raw/imagesTs", Path("raw/imagesTs").iterdir()]):
        predictions = pipeline.predict(paths, models["ct"], f"out{index}")
        assert read_predictions(predictions) == expected_labels


def test_flat_directory_loses_no_file(models, scans):
    options = {"flat": True, "probabilities": True}
    pipeline.predict(scans[:2], models["ct"], "out", **options)
    old_prediction = Path("out/case0.mha").read_bytes()
    for name in ("case1", "case2"):
        Path(f"out/{name}.mha").write_text("written by the user")
    for seed in (0, 1):
        write_sitk_image(scans[seed], create_phantom(seed + 10)[0])
    with pytest.raises(PipelineError, match=r"(?s)2 cases.*case1.mha in out.*case2.mha in out"):
        pipeline.predict(scans, models["ct"], "out", **options)
    assert {Path(f"out/case{index}.mha").read_text() for index in (1, 2)} == {"written by the user"}
    assert Path("out/superseded_1/case0.mha").read_bytes() == old_prediction
    assert os.listdir("out/SEG_probabilities/superseded_1") == ["case0.mha"]
    shutil.copy(scans[0], "out/scan.mha")
    Path("scan.mha").symlink_to("out/scan.mha")
    for path in ("out/scan.mha", "scan.mha"):
        with pytest.raises(PipelineError, match="is inside out"):
            pipeline.predict(path, models["ct"], "out", overwrite=True, **options)
    assert Path("out/scan.mha").read_bytes() == scans[0].read_bytes()


def test_input_names_are_matched_or_mapped(models, scans, cli):
    expected_labels = read_predictions(pipeline.predict(scans, models["image"], "expected"))
    arguments = "--model", models["image"], "--output"
    for index, path in enumerate(["dataset", pipeline.prepare("dataset"), "dataset/case1"]):
        assert "Reading CT as CT_image" in cli("predict", path, *arguments, f"out{index}")[1]
        assert read_sitk_voxels(f"out{index}/case1/SEG.mha").tolist() == expected_labels["case1"]
    shutil.copy("dataset/case1/CT.mha", "scans/CT.mha")
    assert "directory is one case: scans/case0.mha" in cli("predict", "scans", *arguments, "one")[1]
    for case in CASES:
        Path(f"dataset/{case}/CT.mha").rename(f"dataset/{case}/CBCT.mha")
    arguments = "predict", "dataset", *arguments, "out"
    assert "pass --input CT_image=CBCT." in cli(*arguments)[0]
    assert "Did you mean 'CT_image'" in cli(*arguments, "--input", "CT=CBCT")[0]
    assert "expected MODEL_GROUP=GROUP" in cli(*arguments, "--input", "CBCT")[0]
    assert cli(*arguments, "--input", "CT_image=CBCT")[0] == 0
    assert read_predictions({case: f"out/{case}/SEG.mha" for case in CASES}) == expected_labels


def test_nnunet_model_reads_files_named_after_its_modalities(tmp_path):
    for index, case in enumerate(CASES[:2]):
        images = [create_phantom(index + offset)[0] for offset in (0, 5)]
        for channel, (image, name) in enumerate(zip(images, ["T2", "T1"], strict=True)):
            write_sitk_image(Path(f"dataset/imagesTr/{case}_{channel:04}.mha"), image)
            write_sitk_image(Path(f"named/{case}/{name}.mha"), image)
        write_sitk_image(Path(f"dataset/labelsTr/{case}.mha"), create_phantom(index)[1])
    Path("dataset/dataset.json").write_text(json.dumps({"channel_names": {"0": "T2", "1": "T1"}}))
    pipeline.prepare("dataset")
    sources = {f"image_000{index}": {"groups_dest": {f"input{index}": {}}} for index in range(2)}
    sources["label"] = {"groups_dest": {"label": {"is_input": False}}}
    overrides = {f"{DATASET_KEY}.groups_src": sources, "Trainer.Model.Conv3d.in_channels": 2}
    model_path = pipeline.train(write_config(tmp_path, overrides), cpu=1)
    expected_labels = read_predictions(pipeline.predict("dataset/imagesTr", model_path, "expected"))
    patterns = ["named", "named/*", "named/*/*", "dataset/imagesTr/*"]
    for index, paths in enumerate(map(Path().glob, patterns)):
        predictions = pipeline.predict(paths, model_path, f"out{index}")
        assert read_predictions(predictions) == expected_labels


def test_several_models_form_an_ensemble(models, scans, cli):
    probabilities = []
    for name, path in models.items():
        pipeline.predict("dataset", path, name, probabilities=True)
        probabilities.append(read_sitk_voxels(f"{name}/case3/SEG_probabilities.mha"))
    arguments = "predict", "scans", "--probabilities", "--model", *models.values(), "--output"
    assert cli(*arguments, "both")[0] == cli(*arguments, "second", "--member", 1)[0] == 0
    for name, expected in [("both", np.mean(probabilities, axis=0)), ("second", probabilities[1])]:
        actual = read_sitk_voxels(f"{name}/case3/SEG_probabilities.mha")
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    scores = pipeline.evaluate("both", "dataset", "scores")["cases"]
    assert [case for case in scores if scores[case]["trained_on"]] == CASES[:3]
    assert "no member 2; expected 0 to 1" in cli(*arguments, "out", "--member", 2)[0]
    assert "another model's predictions" in cli(*arguments, "ct")[0]
    assert "specified twice" in cli(*arguments, "out", "--model", models["ct"])[0]


@pytest.mark.parametrize(
    ("modify_signature", "message"),
    [
        (lambda s: s["dataset"]["target"].update(written=[0, 1, 5]), r"labels: \[0, 1, 2\] in"),
        (lambda s: s["dataset"].update(label_names={"2": "liver"}), "name of label 2: .*'liver'"),
        (lambda s: s["dataset"]["target"].update(classes={}, written=[]), "role of the target"),
        (
            lambda s: s["dataset"]["sources"]["CT"].update(modalities=["MR"]),
            "modality of the input",
        ),
    ],
)
def test_incompatible_models_are_rejected(models, modify_signature, message):
    model_paths = [models["ct"], write_modified_model(models["ct"], modify_signature)]
    with pytest.raises(PipelineError, match=f"differ in the {message}"):
        pipeline.predict("dataset", model_paths, "out")


def test_manual_windows_equal_monai_and_are_recorded(models, scans, cli):
    from monai.inferers import sliding_window_inference

    arguments = "predict", scans[3], "--model", models["image"], "--output", "out"
    arguments += ("--probabilities",)
    assert cli(*arguments, "--window", 8, 12, 20, "--overlap", 0.25)[0] == 0
    network = torch.nn.Conv3d(1, 3, 3, padding=1).requires_grad_(False)
    network.load_state_dict(load_checkpoint(models["image"])["states"][0])
    image = torch.from_numpy(read_sitk_voxels(scans[3]))[None, None].float()
    image = (image - image.mean()) / image.std(correction=0)
    logits = sliding_window_inference(image, (8, 12, 20), 1, network, 0.25, "gaussian")
    actual = read_sitk_voxels("out/case3/SEG_probabilities.mha")
    np.testing.assert_allclose(actual, logits[0].softmax(0).movedim(0, -1), atol=1e-3)
    assert "another --window ([8, 12, 20]), --overlap (0.25)" in cli(*arguments)[0]
    assert "another --overlap (0.25)" in cli(*arguments, "--window", 8, 12, 20)[0]


def test_invalid_windows_are_rejected(models):
    for overlap in (-0.1, 1, float("nan"), "0.5"):
        with pytest.raises(PipelineError, match=r"--overlap .*expected a fraction"):
            pipeline.predict("dataset", models["ct"], "out", overlap=overlap)
    for window in (8, (8, 8), (0, 8, 8), (8.5, 8, 8)):
        with pytest.raises(PipelineError, match=r"--window .*expected 3 positive integers"):
            pipeline.predict("dataset", models["ct"], "out", window=window)
    model_path = write_modified_model(
        models["ct"], lambda signature: signature["dataset"]["patch"].update(patch_size=[1, 8, 8])
    )
    with pytest.raises(PipelineError, match="expected the size 1 along z"):
        pipeline.predict("dataset", model_path, "out", window=(2, 8, 8))


def test_two_devices_equal_one(models, scans, monkeypatch):
    expected_labels = read_predictions(pipeline.predict(scans, models["image"], "expected"))
    with pytest.raises(PipelineError, match="each worker uses one GPU"):
        pipeline.predict(scans, models["image"], "out", gpu=[0, 1], scheduler="scheduler.json")
    monkeypatch.setattr(
        "pipeline.commands.predict.select_devices",
        lambda gpus, _: [torch.device("cpu")] * len(gpus),
    )
    paths = pipeline.predict(scans, models["image"], "out", gpu=[0, 1])
    assert read_predictions(paths) == expected_labels
