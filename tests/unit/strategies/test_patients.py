"""Tests that no split separates the scans of one patient."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    CONV_KEY,
    DATASET_KEY,
    collect_patch_locations,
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
from pipeline.strategies.ensemble import load_ensemble
from pipeline.strategies.patients import infer_patient_from_name

FRAME_NAMES = [f"patient{patient:03}_frame{frame:02}" for patient in range(4) for frame in (1, 12)]


def list_patients(directory, overrides=None):
    pipeline.prepare(directory / "dataset")
    ensemble = load_ensemble(write_config(directory, overrides), None)
    return sorted(set(ensemble.study.patients.values()))


def write_dicom_case(directory, seed, patient_id):
    image, labels = create_phantom(seed)
    write_dicom_series(directory / "CT", image, slice_step=(0, 0, 2), PatientID=patient_id)
    series_reader = sitk.ImageSeriesReader()
    series_reader.SetFileNames(series_reader.GetGDCMSeriesFileNames(str(directory / "CT")))
    label_image = sitk.GetImageFromArray(labels)
    label_image.CopyInformation(series_reader.Execute())
    write_sitk_image(directory / "SEG.mha", label_image)


def list_cases_flagged_as_training(**options):
    """Evaluate the predictions in `out`, and return the cases whose `trained_on` is true."""
    metrics = pipeline.evaluate("out", "new", "scores", **options)
    return sorted(
        case for case, case_metrics in metrics["cases"].items() if case_metrics["trained_on"]
    )


@pytest.mark.parametrize(
    ("case_name", "expected_patient"),
    [
        ("patient001_frame12", "patient001"),
        ("Patient 7 left", "patient 7"),
        ("sub-01_ses-2_T1w", "sub-01"),
        ("sub-stroke0004", "sub-stroke0004"),
        ("siteA_sub-01_ses-2", "sitea_sub-01"),
        ("case123_day20", "case123"),
        ("BraTS-GLI-00012-001", "brats-gli-00012"),
        ("ES_patient001", "patient001"),
        ("001_SA_ED", "001"),
        ("OAS1_0001_MR2", "oas1_0001"),
        ("SUBJ-01-003_visit2", "subj-01-003"),
        ("patient_2019_001", "patient_2019_001"),
        ("patient_001_002", "patient_001"),
        ("case0", None),
        ("hippocampus_001", None),
        ("covid19_scan_01", None),
        ("case_2024_001", None),
    ],
)
def test_patient_is_inferred_from_naming_conventions(case_name, expected_patient):
    assert infer_patient_from_name(case_name) == expected_patient


def test_random_split_groups_by_patient_and_train_logs_the_grouping(tmp_path, capsys):
    pipeline.prepare(write_dataset(tmp_path / "dataset", FRAME_NAMES))
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.validation": 0.25})
    for seed in range(8):
        (member,) = load_ensemble(config_path, {"Trainer.manual_seed": seed}).members
        assert len(member.validation) == 2
        assert len({case[:10] for case in member.validation}) == 1
    pipeline.train(config_path, cpu=1)
    assert (
        "The 8 cases belong to 4 patients. They are grouped by case name" in capsys.readouterr().out
    )
    assert len(list_patients(tmp_path, {"strategy.infer_patients": False})) == 8


def test_explicit_split_that_separates_a_patient_is_rejected(tmp_path):
    write_dataset(tmp_path / "dataset", FRAME_NAMES)
    with pytest.raises(PipelineError, match=r"patient000_frame01 is held out.*infer_patients"):
        list_patients(tmp_path, {f"{DATASET_KEY}.validation": FRAME_NAMES[0]})


def test_split_does_not_separate_duplicate_scans(tmp_path):
    dataset_directory = write_dataset(tmp_path / "dataset")
    shutil.copytree(dataset_directory / "case1", dataset_directory / "copy")
    pipeline.prepare(dataset_directory)
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.validation": 0.5})
    for seed in range(6):
        locations = collect_patch_locations(
            pipeline.loader(config_path, {"Trainer.manual_seed": seed})
        )
        training_cases = {location.case for location in locations}
        assert ("case1" in training_cases) == ("copy" in training_cases)
    with pytest.raises(PipelineError, match="copy is held out, but case1 has the same voxels"):
        pipeline.loader(config_path, {f"{DATASET_KEY}.validation": "copy"})


@pytest.mark.parametrize(
    ("patient_ids", "expected_case_groups"),
    [
        (["MRN4711", "MRN0815", "MRN4711"], [("a", "c"), ("b",)]),
        (["STUDY-EXPORT"] * 3, [("a",), ("b",), ("c",)]),
    ],
)
def test_dicom_patient_ids_group_cases_unless_all_are_equal(
    tmp_path, patient_ids, expected_case_groups
):
    for seed, (case, patient_id) in enumerate(zip("abc", patient_ids, strict=True)):
        write_dicom_case(tmp_path / "dataset" / case, seed, patient_id)
    assert list_patients(tmp_path) == expected_case_groups
    signature = load_checkpoint(pipeline.train("Config.yml", cpu=1))["signature"]
    metadata_text = "".join(path.read_text() for path in Path("dataset.zarr").rglob("zarr.json"))
    assert patient_ids[0] not in metadata_text + str(signature)


def test_duplicates_are_detected_in_any_dtype_and_axis_order(tmp_path):
    dataset_directory = write_dataset(tmp_path / "dataset", ["a", "b", "c", "d"])
    voxels = read_sitk_voxels(dataset_directory / "a/CT.mha").astype(np.float32)
    write_sitk_image(dataset_directory / "b/CT.mha", voxels)
    write_sitk_image(
        dataset_directory / "c/CT.mha",
        sitk.DICOMOrient(sitk.ReadImage(dataset_directory / "a/CT.mha"), "RAS"),
    )
    write_sitk_image(dataset_directory / "d/CT.mha", voxels[::-1].copy())
    assert list_patients(tmp_path) == [("a", "b", "c"), ("d",)]


def test_evaluate_flags_a_cast_copy_and_another_scan_of_a_training_patient(tmp_path):
    pipeline.prepare(write_dataset(tmp_path / "dataset", ["patient001_frame01", "other"]))
    model_path = pipeline.train(write_config(tmp_path), cpu=1)
    # The first two phantoms have the seeds of the training cases, so they are removed.
    case_names = ["unused0", "unused1", "patient001_frame12", "patient002_frame01", "copy"]
    dataset_directory = write_dataset(tmp_path / "new", case_names)
    for case_name in case_names[:2]:
        shutil.rmtree(dataset_directory / case_name)
    voxels = read_sitk_voxels("dataset/other/CT.mha")
    write_sitk_image(dataset_directory / "copy/CT.mha", voxels.astype(np.float64))
    pipeline.predict(dataset_directory, model_path, "out", cpu=True)
    assert list_cases_flagged_as_training() == ["copy", "patient001_frame12"]
    assert list_cases_flagged_as_training(infer_patients=False) == ["copy"]


def test_evaluate_flags_a_training_scan_in_another_axis_order(tmp_path):
    dataset_directory = write_dataset(tmp_path / "dataset", ["a", "b", "c"])
    shutil.copytree(dataset_directory / "c", "new/copy")
    write_sitk_image(
        dataset_directory / "c/CT.mha",
        sitk.DICOMOrient(sitk.ReadImage(dataset_directory / "c/CT.mha"), "RAS"),
    )
    pipeline.prepare(dataset_directory)
    pipeline.predict("new", pipeline.train(write_config(tmp_path), cpu=1), "out", cpu=True)
    assert list_cases_flagged_as_training() == ["copy"]


def test_evaluate_flags_a_training_patient_by_patient_id(tmp_path):
    patient_ids = {"dataset/a": "MRN1", "dataset/b": "MRN2", "new/x": "MRN1", "new/y": "MRN4"}
    for seed, (case_path, patient_id) in enumerate(patient_ids.items()):
        write_dicom_case(tmp_path / case_path, seed, patient_id)
    pipeline.prepare("dataset")
    pipeline.predict("new", pipeline.train(write_config(tmp_path), cpu=1), "out", cpu=True)
    assert list_cases_flagged_as_training() == ["x"]


@pytest.mark.parametrize(
    "strategy_config",
    [{"patient_pattern": "^[a-z]+"}, {"case_table": "cases.csv", "patient_column": "patient"}],
)
def test_evaluate_applies_the_patient_grouping_of_the_training_config(tmp_path, strategy_config):
    Path("cases.csv").write_text("case,patient\nann1,A\nbo1,B\nann2,A\ncy1,C\n")
    dataset_directory = write_dataset(tmp_path / "new", ["ann1", "bo1", "ann2", "cy1"])
    Path("dataset").mkdir()
    for case in ("ann1", "bo1"):
        shutil.move(dataset_directory / case, tmp_path / "dataset" / case)
    pipeline.prepare("dataset")
    model_path = pipeline.train(write_config(tmp_path, {"strategy": strategy_config}), cpu=1)
    pipeline.predict(dataset_directory, model_path, "out", cpu=True)
    assert list_cases_flagged_as_training() == ["ann2"]


def test_fine_tuning_does_not_score_a_patient_of_the_initial_weights(tmp_path):
    pipeline.prepare(write_dataset(tmp_path / "dataset", FRAME_NAMES))
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.subset": FRAME_NAMES[0]})
    overrides = {
        "Trainer.train_name": "TUNED",
        f"{CONV_KEY}.initial_weights": str(pipeline.train(config_path, cpu=1)),
        f"{DATASET_KEY}.subset": f"~{FRAME_NAMES[0]}",
        f"{DATASET_KEY}.validation": FRAME_NAMES[1:4],
    }
    pipeline.train(write_config(tmp_path, overrides), cpu=1)
    scores = json.loads(Path("Checkpoints/TUNED/scores.json").read_text())
    assert list(scores["rows"]["member 0"]["cases"]) == FRAME_NAMES[2:4]
