"""The cases and groups of BIDS, parallel directories, directories of masks and raster images."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from discovery_helpers import (
    build_study,
    format_warnings,
    list_groups_by_case,
    write_contours,
    write_series,
)
from helpers import write_sitk_image
from PIL import Image
from segmentation_helpers import AXIAL_GRID, SHAPE, write_slicer_segmentation

from pipeline import PipelineError
from pipeline.io.discovery.inputs import discover_inputs
from pipeline.io.discovery.layouts import discover_dataset
from pipeline.io.sources import StructureSource

ROOT = Path("dataset")


def write_files(*names):
    """Write an image of ones for each name, or an empty file if the name is not that of a scan."""
    for path in (ROOT / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".png", ".bmp", ".tif"):
            Image.fromarray(np.ones((4, 5), "u1")).save(path)
        elif path.suffix in (".gz", ".mha", ".mhd"):
            write_sitk_image(path, np.ones((2, 4, 5), "u1"))
        else:
            path.touch()


def test_bids_sessions_are_cases_with_the_label_maps_of_derivatives():
    for directory, case in {"sub-1/ses-a": "sub-1_ses-a", "sub-2": "sub-2"}.items():
        prefix = f"{directory}/anat/{case}"
        write_files(
            f"{prefix}_T1w.nii.gz",
            f"{prefix}_T1w.json",
            f"{prefix}_acq-fast_FLAIR.nii.gz",
            f"{directory}/func/{case}_task-rest_bold.nii.gz",
            f"derivatives/manual/{prefix}_dseg.nii.gz",
            f"derivatives/manual/{prefix}_label-liver_mask.nii.gz",
            f"derivatives/manual/{prefix}_label-spleen_mask.nii.gz",
            f"derivatives/auto/{prefix}_dseg.nii.gz",
            f"derivatives/auto/{prefix}_space-MNI152_dseg.nii.gz",
            f"derivatives/auto/{prefix}_label-GM_probseg.nii.gz",
        )
    dataset = discover_dataset(ROOT)
    expected_groups = ["T1w", "acq-fast_FLAIR", "auto_dseg", "manual_dseg", "mask"]
    assert list_groups_by_case(dataset) == dict.fromkeys(["sub-1_ses-a", "sub-2"], expected_groups)
    assert [dataset.roles[group] for group in expected_groups] == ["image"] * 2 + ["label"] * 3
    masks = dataset.get_source("sub-2", "mask")
    assert (masks.mask_names, masks.image.name) == (("liver", "spleen"), "sub-2_T1w.nii.gz")
    for name in ("sub-2_space-MNI152_dseg", "sub-2_label-GM_probseg", "sub-2/func", "2_T1w.json"):
        assert name in format_warnings(dataset)


def test_subject_directories_that_have_scans_are_case_directories():
    write_files("sub-1/CT.mha", "sub-1/anat/sub-1_T1w.nii.gz")
    assert list_groups_by_case(discover_dataset(ROOT)) == {"sub-1": ["CT"]}


@pytest.mark.parametrize(
    ("image_name", "label_name", "expected_case"),
    [
        ("images/a7.mha", "labels/a7.nii.gz", "a7"),
        ("Images/a7_image.mha", "Masks/a7_mask.mha", "a7"),
        ("images/img0007.mha", "labels/label0007.mha", "0007"),
        ("images/a7_0000.png", "labels/a7.png", "a7"),
        ("images/a7.mha", "labels/a7/liver.mha", "a7"),
    ],
)
def test_parallel_directories_are_paired_by_stem(image_name, label_name, expected_case):
    write_files(image_name, label_name, image_name.replace("7", "8"), label_name.replace("7", "8"))
    dataset = discover_dataset(ROOT)
    assert list(list_groups_by_case(dataset).values()) == [["image", "label"]] * 2
    assert dataset.get_scan_path(expected_case, "image") == ROOT / image_name
    assert dataset.get_scan_path(expected_case, "label") == ROOT / label_name
    assert format_warnings(dataset) == ""


def test_parallel_label_without_an_image_is_an_incomplete_case():
    write_files("images/a.mha", "labels/a.mha", "labels/b.mha", "labels/c.mha")
    dataset = discover_dataset(ROOT)
    assert (dataset.cases, dataset.compute_expected_groups()) == ([*"abc"], {"image", "label"})


def test_parallel_structure_sets_are_paired_by_name_or_by_reference():
    for case, file_name in {"a": "a.dcm", "b": "RS.7.dcm"}.items():
        uid = write_series(ROOT / "images" / case, study := build_study(f"P{case}"))
        write_contours(ROOT / "labels" / file_name, study, uid)
    dataset = discover_dataset(ROOT)
    images = {case: dataset.get_source(case, "label").image for case in dataset.cases}
    assert images == {case: ROOT / "images" / case for case in "ab"}


def test_directory_of_masks_is_one_group_unless_the_case_has_a_label_map():
    mask_names = ("a/segmentations/liver.nii.gz", "a/segmentations/a_spleen.nii.gz")
    write_files("a/ct.nii.gz", *mask_names)
    source = discover_dataset(ROOT).get_source("a", "segmentations")
    assert dict(zip(source.mask_names, source.files, strict=True)) == {
        "liver": ROOT / mask_names[0],
        "spleen": ROOT / mask_names[1],
    }
    assert source.image == ROOT / "a/ct.nii.gz"
    write_files("a/label.nii.gz")
    dataset = discover_dataset(ROOT)
    assert dataset.list_groups("a") == ["ct", "label"]
    assert "a/segmentations" in format_warnings(dataset)


def test_slicer_segmentation_is_paired_with_the_image_that_it_is_aligned_with():
    write_files("a/CT.mha")
    geometry = {"spacing": (0.7, 0.9, 2.5), "origin": AXIAL_GRID.affine[:3, 3] - (7, 0, 0)}
    image_path = write_sitk_image(ROOT / "a/MR.mha", np.ones(SHAPE, "u1"), **geometry)
    path = ROOT / "a/tumor.seg.nrrd"
    write_slicer_segmentation([np.ones(SHAPE)], [("tumor", 0, 1)], path=path)
    source = discover_dataset(ROOT).get_source("a", "tumor.seg")
    assert source == StructureSource(path, (path,), image_path)


@pytest.mark.parametrize(("value", "expected_type"), [(1, Path), (2, StructureSource)])
def test_plain_nrrd_files_are_named_structures_only_if_their_values_differ(value, expected_type):
    for case, case_value in {"a": 1, "b": value}.items():
        write_files(f"{case}/CT.mha")
        layers, path = [np.full(SHAPE, case_value)], ROOT / case / "label.nrrd"
        write_slicer_segmentation(layers, [("tumor", 0, case_value)], path=path)
    assert isinstance(discover_dataset(ROOT).get_source("a", "label"), expected_type)


@pytest.mark.parametrize("extension", [".png", ".bmp", ".tif"])
def test_raster_images_in_the_nnunet_layout_have_all_channels_in_one_file(extension):
    names = ("imagesTr/a_0000", "labelsTr/a", "imagesTs/b_0000", "imagesTs/c_0000")
    write_files(*(name + extension for name in names))
    (ROOT / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate("RGB"))}))
    dataset = discover_dataset(ROOT)
    assert list_groups_by_case(dataset) == {"a": ["image", "label"]}
    assert dataset.compute_expected_groups() == {"image", "label"}
    assert format_warnings(dataset) == "Not used, because they are not training cases: imagesTs"
    assert discover_inputs(ROOT / "imagesTs", ["image"]).cases == ["b", "c"]


def test_every_unused_file_is_named(caplog):
    names = ["a/preview.png", "figures", *(f"a/{index:02}.txt" for index in range(25))]
    write_files("a/CT.mhd", "figures/plot.png", *(name for name in names if "." in name))
    dataset = discover_dataset(ROOT)
    assert list_groups_by_case(dataset) == {"a": ["CT"]}
    logger = logging.getLogger("pipeline.io.discovery.unused_files")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.DEBUG, logger.name):
        warnings = format_warnings(dataset)
    logger.removeHandler(caplog.handler)
    assert "and 5 more. --verbose names all of them." in warnings
    assert all(name in warnings + caplog.text for name in names)
    assert "CT.raw" not in warnings + caplog.text


def test_series_option_is_rejected_for_a_dataset_without_dicom():
    write_files("a/CT.mha")
    with pytest.raises(PipelineError, match="matches no DICOM image series"):
        discover_dataset(ROOT, {"CT": "*"})
