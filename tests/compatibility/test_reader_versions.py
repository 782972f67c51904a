"""Tests of stores that an earlier reader version converted with incorrect geometry or values."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import DATASET_KEY, create_phantom, write_config, write_dicom_series
from scan_helpers import (
    MONOCHROME1_ATTRIBUTES,
    RESCALE_ATTRIBUTES,
    UNIT_SFORM,
    build_real_world_item,
    convert_to_lps,
    write_nifti,
)

import pipeline
from pipeline import PipelineError
from pipeline.core.geometry import Grid
from pipeline.io.formats import dicom_values
from pipeline.io.formats.registry import read_header
from pipeline.io.store.comparison import describe_reader_mismatch
from pipeline.io.store.conversion import convert_dataset
from pipeline.io.store.metadata import (
    build_format_1_ome_metadata,
    read_group_attributes,
    write_group_attributes,
)
from pipeline.io.store.store import Store

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STORED_PIXELS = np.random.default_rng(0).integers(0, 200, (3, 6, 8)).astype("u2")


@pytest.fixture
def legacy_store():
    """A store from reader version 0, which used an sform that contradicts pixdim in `incorrect`."""
    sforms_by_case = {"correct": UNIT_SFORM * [1.5, 1.5, 10, 1], "incorrect": UNIT_SFORM}
    for seed, (case, sform) in enumerate(sforms_by_case.items()):
        for group, voxels in zip(("CT", "SEG"), create_phantom(seed), strict=True):
            path = f"dataset/{case}/{group}.nii"
            write_nifti(path, voxels, sform=sform, sform_code=2, spacing=(1.5, 1.5, 10))
    store = pipeline.prepare("dataset")
    for case, group in itertools.product(sforms_by_case, ("CT", "SEG")):
        attributes = read_group_attributes(store / case / group)
        grid = Grid(tuple(attributes["shape"][1:]), convert_to_lps(sforms_by_case[case]))
        attributes["affine"] = grid.affine.tolist()
        del attributes["reader_version"]
        write_group_attributes(
            store / case / group, attributes, ome=build_format_1_ome_metadata(grid, group)
        )
    return store


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_prepare_converts_only_the_cases_with_incorrect_geometry(legacy_store):
    expected_times = read_modification_times(legacy_store / "correct")
    conversion = convert_dataset(Path("dataset"), legacy_store)
    assert (conversion.converted_cases, conversion.unchanged_cases) == (["incorrect"], ["correct"])
    assert "1x1x1 mm" in conversion.warnings[0]
    assert Store(legacy_store).get_volume("incorrect", "SEG").grid.spacing.tolist() == [
        10,
        1.5,
        1.5,
    ]
    assert read_modification_times(legacy_store / "correct") == expected_times
    assert convert_dataset(Path("dataset"), legacy_store).converted_cases == []


def test_only_headers_of_legacy_volumes_are_reread(legacy_store, monkeypatch):
    pipeline.prepare("dataset")
    case_names = []

    def record_read(path):
        case_names.append(path.parent.name)
        return read_header(path)

    monkeypatch.setattr("pipeline.io.store.comparison.read_header", record_read)
    pipeline.prepare("dataset")
    assert case_names == ["correct", "correct"]


GEOMETRY_ERROR_PATTERN = (
    r"wrong geometry or values for incorrect/.*spacing 1x1x1 mm.*spacing 1.5x1.5x10 mm.*"
    r"Run `pipeline prepare \S*dataset --output \S*dataset.zarr`"
)


def test_commands_reject_incorrect_geometry_until_prepare(legacy_store, tmp_path):
    model_path = pipeline.train(
        write_config(tmp_path, {f"{DATASET_KEY}.subset": ["correct"]}), cpu=1
    )
    pipeline.predict("dataset", model_path, "predictions", cpu=True)
    command_functions = [
        lambda: pipeline.train(write_config(tmp_path, {"Trainer.train_name": "ALL"}), cpu=1),
        lambda: pipeline.predict(legacy_store, model_path, "from_store", cpu=True),
        lambda: pipeline.evaluate("predictions", legacy_store, "scores"),
        lambda: pipeline.init(legacy_store, "Planned.yml", cpu=True),
    ]
    for run_command in command_functions:
        with pytest.raises(PipelineError, match=GEOMETRY_ERROR_PATTERN):
            run_command()
    pipeline.prepare("dataset")
    for run_command in command_functions:
        assert run_command()


def test_incorrect_geometry_is_reported_for_a_copied_source(legacy_store):
    shutil.copytree(Path("dataset").rename("original"), "dataset")
    with pytest.raises(PipelineError, match=GEOMETRY_ERROR_PATTERN):
        Store(legacy_store).check_up_to_date([("correct", "CT"), ("incorrect", "CT")])


def test_training_on_the_source_directory_reports_the_correction(legacy_store, tmp_path, cli):
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.dataset_filenames": ["dataset"]})
    exit_code, output = cli("train", "--config", config_path, "--cpu", 1)
    assert exit_code == 0
    assert "Corrected the geometry" in output


@pytest.mark.parametrize("reader_version", [0, 1])
def test_only_volumes_with_incorrect_values_are_reconverted(monkeypatch, reader_version):
    attributes_by_case = {
        "inverted": MONOCHROME1_ATTRIBUTES,
        "mapped": {"RealWorldValueMappingSequence": [build_real_world_item(0.5)]},
        "philips": {
            "RescaleSlope": "1.333333",
            "RealWorldValueMappingSequence": [build_real_world_item(4 / 3)],
        },
        "plain": RESCALE_ATTRIBUTES,
    }
    for case, attributes in attributes_by_case.items():
        write_dicom_series(Path("dataset", case, "image"), STORED_PIXELS, **attributes)
        write_dicom_series(
            Path("dataset", case, "mask"), STORED_PIXELS % 2, **MONOCHROME1_ATTRIBUTES
        )
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr("pipeline.io.store.writer.READER_VERSION", reader_version)
        scoped_monkeypatch.setattr(
            dicom_values, "read_image_mapping", lambda header, frame, rescale: rescale
        )
        store = pipeline.prepare("dataset")
    Store(store).check_up_to_date([("plain", "image"), ("philips", "image"), ("inverted", "mask")])
    with pytest.raises(PipelineError, match=r"inverted/image.*value mapping.*pipeline prepare"):
        Store(store).check_up_to_date([("inverted", "image")])
    assert convert_dataset(Path("dataset"), store).converted_cases == ["inverted", "mapped"]
    volume = Store(store).get_volume("inverted", "image")
    np.testing.assert_array_equal(volume.read(volume.grid.box)[0], 65535 - STORED_PIXELS)
    assert describe_reader_mismatch(volume, Path("dataset/inverted/image")) is None
