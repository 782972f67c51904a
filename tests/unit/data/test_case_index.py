"""Tests of dataset roots, case selection and the consistency checks between roots."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CT_KEY,
    DATASET_KEY,
    collect_patch_locations,
    collect_samples,
    create_phantom,
    write_config,
    write_dataset,
    write_sitk_image,
)
from loader_helpers import build_dataset_overrides

import pipeline
from pipeline import PipelineError
from pipeline.strategies.ensemble import load_ensemble

DATASET_ROOTS_KEY = f"{DATASET_KEY}.dataset_filenames"


def list_training_cases(directory, overrides):
    loader = pipeline.loader(write_config(directory, overrides))
    return sorted({location.case for location in collect_patch_locations(loader)})


def test_roots_form_a_union_or_intersection_and_may_contain_different_groups(tmp_path):
    write_dataset(tmp_path / "one", ["a", "b", "c"])
    write_dataset(tmp_path / "two", ["a", "x"], ".nii.gz")
    overrides = {DATASET_ROOTS_KEY: ["one:mha", "default|two:a:nii.gz"]}
    assert list_training_cases(tmp_path, overrides) == ["a", "b", "c", "x"]
    assert list_training_cases(tmp_path, {DATASET_ROOTS_KEY: ["one", "two.zarr:i"]}) == ["a"]
    for case, seed in (("a", 0), ("c", 2)):
        write_sitk_image(tmp_path / "masks" / case / "ROI_mask.mha", create_phantom(seed)[1])
    overrides = {
        DATASET_ROOTS_KEY: ["one", "masks:i:mha"],
        f"{CT_KEY}.transforms": {"Mask": {"mask": "ROI_mask"}},
    }
    assert list_training_cases(tmp_path, overrides) == ["a", "c"]
    write_dataset(tmp_path / "other", ["z", "a"])
    for roots, message in (
        (["one", "other"], "each have a different CT"),
        (["one:nii"], r"no \.nii scans; it has mha"),
        (["one.zarr:mha"], "is a store"),
        (["masks", "other:i", "one.zarr:i", "missing"], "missing is missing"),
    ):
        with pytest.raises(PipelineError, match=message):
            list_training_cases(tmp_path, {DATASET_ROOTS_KEY: roots})


def test_scan_directory_is_converted_on_first_use_and_updated_later(tmp_path):
    dataset_root = write_dataset(tmp_path / "dataset", 2)
    config_path = write_config(tmp_path, {DATASET_ROOTS_KEY: "./dataset:mha"})
    assert any(patch["SEG"].any() for _, patch in collect_samples(pipeline.loader(config_path)))
    for case in ("case0", "case1"):
        write_sitk_image(dataset_root / case / "SEG.mha", np.zeros((20, 24, 28), np.uint8))
    assert not any(patch["SEG"].any() for _, patch in collect_samples(pipeline.loader(config_path)))
    (dataset_root / "case1" / "CT.mha").write_text("corrupt")
    with pytest.raises(PipelineError, match=r"case1: .*not a MetaImage"):
        pipeline.loader(config_path)
    assert len(pipeline.loader(config_path, {f"{DATASET_KEY}.subset": "case0"})) == 4


@pytest.mark.parametrize(
    ("subset", "validation", "expected_indices"),
    [
        (None, "case1", [0, 2, 3]),
        ("1:4", [0], [2, 3]),
        (["~case0"], "cases.txt", [1, 3]),
        ([0, 1, "case2"], "~cases.txt", [2]),
        (None, ["0:1", "case3"], [1, 2]),
    ],
)
def test_validation_selects_within_subset(tmp_path, store, subset, validation, expected_indices):
    (tmp_path / "cases.txt").write_text("case2\n")
    overrides = build_dataset_overrides(subset=subset, validation=validation)
    expected_cases = [f"case{index}" for index in expected_indices]
    assert list_training_cases(tmp_path, overrides) == expected_cases


def test_case_list_is_not_resolved_against_the_working_directory(tmp_path):
    pipeline.prepare(write_dataset(tmp_path / "project" / "dataset"))
    (tmp_path / "cases.txt").write_text("case2\n")
    with pytest.raises(PipelineError, match="neither a case nor a file"):
        list_training_cases(tmp_path / "project", {f"{DATASET_KEY}.validation": "cases.txt"})


def write_nnunet_root(root_name, label_values, modality):
    image, label_map = create_phantom(ord(root_name), (4, 4, 4), tuple(label_values.values()))
    write_sitk_image(Path(root_name, "imagesTr", f"{root_name}_0000.mha"), image)
    write_sitk_image(Path(root_name, "labelsTr", f"{root_name}.mha"), label_map)
    dataset_json = {"channel_names": {"0": modality}, "labels": {"background": 0} | label_values}
    Path(root_name, "dataset.json").write_text(json.dumps(dataset_json))


def index_two_roots(label_values, modality, group_names=("image", "label")):
    """Return the case index of a fixed root A and a root B with `label_values` and `modality`."""
    write_nnunet_root("A", {"liver": 1, "spleen": 2}, "MRI")
    write_nnunet_root("B", label_values, modality)
    group_configs = {
        name: {"groups_dest": {name: {"is_input": name == "image"}}} for name in group_names
    }
    overrides = build_dataset_overrides(dataset_filenames=["A", "B"], groups_src=group_configs)
    return load_ensemble(write_config(Path.cwd(), overrides), None).case_index


@pytest.mark.parametrize(
    ("label_values", "modality", "message"),
    [
        ({"spleen": 1, "liver": 2}, "MRI", "'liver' is 1 and 2"),
        ({"spleen": 3}, "MRI", "'spleen' is 2 and 3"),
        ({"kidney": 1}, "MRI", "'liver' in one and 'kidney' in the other"),
        ({"liver": 1}, "CT", "image is declared as MR and as CT"),
    ],
)
def test_roots_with_conflicting_metadata_are_rejected(label_values, modality, message):
    with pytest.raises(PipelineError, match=rf"A\.zarr and .*B\.zarr.*{message}"):
        index_two_roots(label_values, modality)


def test_label_names_are_merged_from_all_roots():
    label_names = index_two_roots({"liver": 1, "kidney": 3}, "T2").label_names
    assert label_names == {"0": "background", "1": "liver", "2": "spleen", "3": "kidney"}


def test_label_names_of_an_unused_group_may_conflict():
    assert index_two_roots({"kidney": 1}, "MRI", group_names=["image"]).case_names == ["A", "B"]
