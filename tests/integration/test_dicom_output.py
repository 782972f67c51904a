"""Tests of `predict` and `evaluate` with the DICOM formats, and with named NRRD segments."""

import contextlib
import shutil
from pathlib import Path

import nrrd
import numpy as np
import pydicom
import pytest
import torch
from dicom_export_helpers import (
    PATIENT,
    create_labels,
    read_rtstruct_masks,
    read_seg_masks,
    read_slices,
    write_oblique_series,
)
from helpers import CT_KEY, DATASET_KEY, build_model_overrides, load_checkpoint, write_config

import pipeline
from pipeline import PipelineError
from pipeline.core.volume import ArrayVolume
from pipeline.io.formats.registry import read_header, write_scan

LABELS = create_labels()
NETWORK_SOURCE = """
import torch

class Thresholds(torch.nn.Module):
    def __init__(self, thresholds: list[float], regions=None):
        super().__init__()
        self.thresholds, self.gain = thresholds, torch.nn.Parameter(torch.zeros(()))

    def forward(self, image):
        return torch.cat([image - value for value in self.thresholds], 1) + 0 * self.gain
"""


@pytest.fixture(scope="module")
def training_directory(tmp_path_factory):
    """A DICOM dataset, its store, an exact region model, and a model that subtracts 75 HU."""
    with contextlib.chdir(directory := tmp_path_factory.mktemp("training")):
        for case, labels in [("a", LABELS), ("b", LABELS[::-1])]:
            series = write_oblique_series(Path("dataset", case, "CT"), 150.0 * labels)
            grid = read_header(series).grid
            write_scan(ArrayVolume(labels[None], grid, "label"), series.with_name("SEG.mha"))
            write_scan(
                ArrayVolume(labels[None] * 150.0, grid, "image"), series.with_name("sCT.mha")
            )
        pipeline.prepare("dataset")
        Path("network.py").write_text(NETWORK_SOURCE)
        common = {f"{CT_KEY}.transforms": None, f"{DATASET_KEY}.Patch.patch_size": [4, 16, 16]}
        regions = {"whole": [1, 2], "core": [2]}
        model = build_model_overrides("network:Thresholds", thresholds=[75, 225], regions=regions)
        content = load_checkpoint(pipeline.train(write_config(directory, common | model)))
        content["signature"]["dataset"]["label_names"] = {"1": "rim", "2": "center"}
        content["signature"]["dataset"]["label_colors"] = {"rim": [255, 0, 51]}
        torch.save(content, "labels.pth")
        groups = {"CT": {"groups_dest": {"CT": {}}}}
        groups["sCT"] = {"groups_dest": {"sCT": {"is_input": False}}}
        model = build_model_overrides("network:Thresholds", thresholds=[75])
        overrides = common | model | {f"{DATASET_KEY}.groups_src": groups}
        config_path = write_config(directory, overrides | {"Trainer.train_name": "IMAGE"})
        shutil.copy(pipeline.train(config_path), "image.pth")
    return directory


@pytest.fixture
def predict(training_directory):
    shutil.copytree(training_directory / "dataset", "dataset")

    def predict_cases(source, format_name, model_name="labels", **options):
        model_path = training_directory / f"{model_name}.pth"
        options |= {"format": format_name, "trust_code": True}
        return pipeline.predict(source, model_path, "out", **options)

    return predict_cases


def compute_scores(path="out", **options):
    return pipeline.evaluate(path, "dataset", "scores", **options)["cases"]


@pytest.mark.parametrize("flat", [False, True])
def test_every_format_has_the_same_regions_and_scores(predict, flat):
    predict("dataset", None, flat=flat)
    expected_scores, slices = compute_scores(), read_slices("dataset/a/CT")
    for name, read_masks in [("dicom-seg", read_seg_masks), ("rtstruct", read_rtstruct_masks)]:
        path = predict("dataset", name, flat=flat, probabilities=True)["a"]
        expected_masks = {"whole": LABELS > 0, "core": LABELS == 2}
        np.testing.assert_equal(read_masks(path, slices), expected_masks)
        assert compute_scores() == expected_scores
    assert compute_scores(path, cases=["a"]) == {"a": expected_scores["a"]}
    nested_names = ["out/a/SEG.rtstruct.dcm", "out/a/SEG_probabilities.mha"]
    flat_names = ["out/SEG_probabilities/a.mha", "out/a.rtstruct.dcm"]
    actual_paths = sorted(Path("out").rglob("a.*") if flat else Path("out/a").glob("SEG*"))
    assert actual_paths == list(map(Path, flat_names if flat else nested_names))


@pytest.mark.parametrize("flat", [False, True])
def test_synthetic_ct_is_resumed_and_scored(predict, flat):
    predict("dataset", None, "image", flat=flat)
    expected_scores = compute_scores()
    slices = read_slices(directory := predict("dataset", "dicom", "image", flat=flat)["a"])
    assert directory == Path("out/a" if flat else "out/a/sCT")
    np.testing.assert_array_equal([item.pixel_array for item in slices], 150.0 * LABELS - 75)
    assert compute_scores() == expected_scores
    assert read_slices(predict("dataset", "dicom", "image", flat=flat)["a"]) == slices


def test_rerun_keeps_uids_and_edits_until_overwrite(predict):
    dataset = pydicom.dcmread(path := predict("dataset", "rtstruct")["a"])
    unedited_content = Path("out/b/SEG.rtstruct.dcm").read_bytes()
    dataset.StructureSetROISequence[0].ROIName = "renamed"
    dataset.save_as(path)
    assert pydicom.dcmread(predict("dataset", "rtstruct")["a"]) == dataset
    with pytest.raises(PipelineError, match="edited after they were predicted"):
        compute_scores()
    with pytest.raises(PipelineError, match="structures whole are missing"):
        compute_scores(allow_edited=True)
    predict("dataset", "rtstruct", overwrite=True)
    assert pydicom.dcmread(path).SOPInstanceUID != dataset.SOPInstanceUID
    assert Path("out/b/SEG.rtstruct.dcm").read_bytes() == unedited_content


def test_store_reads_patient_attributes_from_its_source_if_it_is_found(predict, caplog):
    store_path, slices = pipeline.prepare("dataset"), read_slices("dataset/a/CT")
    Path("dataset").rename("archive")
    dataset = pydicom.dcmread(path := predict(store_path, "rtstruct")["a"])
    assert (dataset.PatientName, dataset.StudyInstanceUID) == ("", slices[0].StudyInstanceUID)
    np.testing.assert_array_equal(read_rtstruct_masks(path, slices)["core"], LABELS == 2)
    assert "The results of a, b have no patient name" in caplog.text
    for old_name, new_name in [("archive", "dataset"), ("dataset", "archive")]:
        caplog.clear()
        Path(old_name).rename(new_name)
        dataset = pydicom.dcmread(predict(store_path, "rtstruct")["a"])
        assert {keyword: dataset.get(keyword) for keyword in PATIENT} == PATIENT
        assert "no patient name" not in caplog.text


def test_only_dicom_files_contain_patient_attributes(predict, training_directory):
    predict("dataset", "dicom-seg")
    paths = [*training_directory.rglob("*"), *Path("out").rglob("*")]
    for path in (path for path in paths if path.is_file() and path.suffix != ".dcm"):
        for text in ("ller^Zo", PATIENT["PatientID"], PATIENT["PatientBirthDate"]):
            assert text.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("source", "format_name", "model_name", "message"),
    [
        ("dataset/a/sCT.mha", "rtstruct", "labels", "the input 'CT' of sCT is not DICOM"),
        ("dataset", "dicom", "labels", "predicts labels; use dicom-seg or rtstruct"),
        ("dataset", "dicom-seg", "image", "predicts an image; use dicom"),
        ("dataset", "dicomseg", "labels", "Did you mean 'dicom-seg'"),
    ],
)
def test_unsuitable_format_is_rejected_first(predict, source, format_name, model_name, message):
    with pytest.raises(PipelineError, match=message):
        predict(source, format_name, model_name)
    assert not Path("out").exists()


def test_series_without_frame_of_reference_is_rejected(predict):
    write_oblique_series(Path("series"), LABELS, FrameOfReferenceUID="")
    with pytest.raises(PipelineError, match="has no FrameOfReferenceUID"):
        predict("series", "dicom-seg")


def test_nrrd_has_the_segment_names_and_colors_of_slicer(predict):
    voxels, header = nrrd.read(str(predict("dataset", "nrrd")["a"]), index_order="C")
    np.testing.assert_array_equal(voxels, LABELS)
    fields = [[header[f"Segment{i}_{key}"] for i in (0, 1)] for key in ("Name", "LabelValue")]
    assert fields == [["rim", "center"], ["1", "2"]]
    assert header["Segment0_Color"] == "1 0 0.2" != header["Segment1_Color"]
    assert set(compute_scores()["a"]["dice"].values()) == {1}
