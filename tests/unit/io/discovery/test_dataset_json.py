"""The parsing of dataset.json, for each notation of integers and direction of mappings."""

import json
from pathlib import Path

import pytest

from pipeline import PipelineError
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.layouts import discover_dataset

INTEGER_FORMATTERS = [int, float, str, "{:02}".format, " {}".format, "{}.0".format]


def discover_dataset_with_json(root: Path, dataset_json: object) -> SourceDataset:
    for relative_path in ("imagesTr/a_0000.nii", "imagesTr/a_0001.nii", "labelsTr/a.nii"):
        (root / relative_path).parent.mkdir(exist_ok=True)
        (root / relative_path).touch()
    json_text = dataset_json if isinstance(dataset_json, str) else json.dumps(dataset_json)
    (root / "dataset.json").write_text(json_text)
    return discover_dataset(root)


@pytest.mark.parametrize("format_integer", INTEGER_FORMATTERS)
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("label_names", [("background", "liver", "11"), ("0", "12", "11")])
def test_integer_format_and_direction_do_not_change_the_result(
    tmp_path, format_integer, is_reversed, label_names
):
    def build_mapping(values):
        pairs = [(format_integer(index), name) for index, name in enumerate(values)]
        return dict(pair[::-1] if is_reversed else pair for pair in reversed(pairs))

    dataset_json = {
        "labels": build_mapping(label_names),
        "channel_names": build_mapping(["CT", "PET"]),
        "numTraining": format_integer(3),
    }
    dataset = discover_dataset_with_json(tmp_path, dataset_json)
    assert dataset.label_names == {"0": label_names[0], "1": label_names[1], "2": label_names[2]}
    assert dataset.declared_labels == {0, 1, 2}
    assert dataset.modalities == {"image_0000": "CT", "image_0001": "PET"}
    assert dataset.warnings == ["dataset.json declares 3 cases, and there are 1"]


@pytest.mark.parametrize(
    ("labels", "expected_names", "expected_values"),
    [
        (
            {"all": [1, "02", 4.0], "core": [2, 4], "rim": ["4"]},
            {"1": "part of all", "2": "part of all and core", "4": "rim"},
            {0, 1, 2, 4},
        ),
        ({"0": "background", "1": 11}, {"0": "background", "1": "11"}, {0, 1}),
        ({"1": "liver", "01": "liver", "liver": 1}, {"1": "liver"}, {0, 1}),
        (["background", "liver"], {"0": "background", "1": "liver"}, {0, 1}),
        ({}, {}, None),
        (None, {}, None),
    ],
)
def test_label_names_and_declared_values_are_parsed(
    tmp_path, labels, expected_names, expected_values
):
    dataset = discover_dataset_with_json(tmp_path, {"labels": labels})
    assert (dataset.label_names, dataset.declared_labels) == (expected_names, expected_values)


@pytest.mark.parametrize(
    ("json_entry", "message"),
    [
        ('"labels": {"1": "liver", "01": "spleen"}', "1 the names 'liver' and 'spleen'"),
        ('"labels": {"1": "liver", "1": "spleen"}', "1 the names 'liver' and 'spleen'"),
        ('"labels": {"liver": 1, "spleen": 1.0}', "1 the names 'liver' and 'spleen'"),
        ('"labels": {"liver": 1, "liver": 2}', r"'liver' the values \[1\] and \[2\]"),
        ('"labels": {"liver": 1.5}', "no integer in the entry 'liver': 1.5"),
        ('"labels": {"1": 2, "2": 1}', "which numbers are names"),
        ('"channel_names": {"0": "CT", "00": "PET"}', "0 the names 'CT' and 'PET'"),
    ],
)
def test_conflicting_entries_are_rejected(tmp_path, json_entry, message):
    with pytest.raises(PipelineError, match=f"dataset.json.*{message}"):
        discover_dataset_with_json(tmp_path, f"{{{json_entry}}}")


@pytest.mark.parametrize("file_stem", ["a", "a_0000"])
def test_image_in_two_formats_fails_only_its_case(tmp_path, file_stem):
    (tmp_path / "imagesTr").mkdir()
    (tmp_path / "labelsTr").mkdir()
    for file_name in (f"{file_stem}.nii", f"{file_stem}.nii.gz", f"b{file_stem[1:]}.nii"):
        (tmp_path / "imagesTr" / file_name).touch()
        (tmp_path / "labelsTr" / f"{file_name[0]}.nii").touch()
    dataset = discover_dataset(tmp_path)
    assert dataset.get_scan_path("b", "image").name == f"b{file_stem[1:]}.nii"
    with pytest.raises(PipelineError, match="same name; remove one"):
        dataset.get_scan_path("a", "image")


def test_several_values_may_share_a_name_where_values_are_the_keys(tmp_path):
    labels = {"0": "background", "3": "unused", "4": "unused"}
    assert discover_dataset_with_json(tmp_path, {"labels": labels}).declared_labels == {0, 3, 4}
