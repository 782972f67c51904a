"""The geometry, metadata and errors of the DICOM reader, compared with SimpleITK and pydicom."""

import json
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from helpers import (
    assert_grid_matches_image,
    convert_to_sitk_image,
    write_dicom_series,
    write_sitk_image,
)
from scan_helpers import create_noise, read_scan

import pipeline
from pipeline import PipelineError
from pipeline.core.volume import SourceMetadata
from pipeline.io.formats.dicom import hash_patient_id
from pipeline.io.formats.registry import read_header
from pipeline.io.store.store import Store


@pytest.mark.parametrize("name_template", ["{}.dcm", "IM{:04}", "1.2.840.{}"])
@pytest.mark.parametrize("slope", [1, lambda z: 0.5 + z])
def test_series_is_sorted_and_rescaled(tmp_path, name_template, slope):
    rescale_attributes = {"RescaleSlope": slope, "RescaleIntercept": -1024}
    directory = write_dicom_series(
        tmp_path / "CT", create_noise("uint16"), (0, 0, -2.5), name_template, **rescale_attributes
    )
    file_names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))
    image = sitk.ReadImage(file_names, sitk.sitkFloat32)
    (directory / "notes.txt").write_text("unrelated")
    voxels, grid = read_scan(directory)
    np.testing.assert_array_equal(voxels[0], sitk.GetArrayFromImage(image))
    assert_grid_matches_image(grid, image)


def test_compressed_series_with_gantry_tilt_preserves_slice_positions(tmp_path):
    directory = write_dicom_series(tmp_path / "CT", create_noise())
    for path in directory.iterdir():
        (dataset := pydicom.dcmread(path)).compress(pydicom.uid.RLELossless)
        dataset.save_as(path)
    voxels, grid = read_scan(directory)
    np.testing.assert_array_equal(voxels[0], create_noise())
    expected_position = [-20 + 2.4 - 0.7, -20 + 1.8, 0, 1]
    np.testing.assert_allclose(grid.affine @ [8, 1, 2, 1], expected_position, atol=1e-9)


def test_multi_frame_file_matches_simpleitk(tmp_path):
    image = convert_to_sitk_image(create_noise("uint16"), spacing=(0.5, 0.6, 2), origin=(1, 2, 3))
    voxels, grid = read_scan(write_sitk_image(tmp_path / "CT.dcm", image))
    np.testing.assert_array_equal(voxels[0], create_noise())
    assert_grid_matches_image(grid, image)


def truncate_file(path, end_offset):
    path.write_bytes(path.read_bytes()[:end_offset])


@pytest.mark.parametrize(
    ("corrupt_series", "message"),
    [
        (lambda paths: paths[4].unlink(), "not evenly spaced.*A slice may be missing"),
        (lambda paths: truncate_file(paths[0], 0), r"IM\d: the file is corrupt"),
        (lambda paths: truncate_file(paths[8], -9), r"IM\d: the file is corrupt"),
        (lambda paths: truncate_file(paths[0], 400), r"IM\d: the file is corrupt"),
        (lambda paths: shutil.copy(paths[2], paths[2].with_name("IM77")), "the same position"),
        (
            lambda paths: write_dicom_series(
                paths[0].parent, create_noise()[:2], name_template="B{}"
            ),
            "contains 2 series",
        ),
    ],
)
def test_incomplete_or_mixed_series_is_rejected(tmp_path, corrupt_series, message):
    directory = write_dicom_series(tmp_path / "CT", create_noise(), name_template="IM{}")
    paths = directory.iterdir()
    corrupt_series(sorted(paths, key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2]))
    with pytest.raises(PipelineError, match=message):
        read_scan(directory)


@pytest.mark.parametrize("patient_id", ["", "ANONYMOUS", "anon", "0", "000", "Unknown", "N/A"])
def test_placeholder_patient_id_has_no_hash(patient_id):
    attributes = {"PatientID": patient_id, "SeriesInstanceUID": "1.2"}
    path = write_dicom_series(Path("scan"), create_noise()[:1], **attributes) / "0.dcm"
    expected_metadata = SourceMetadata(None, "CT", dicom_uids={"SeriesInstanceUID": "1.2"})
    assert read_header(path).metadata == expected_metadata


def test_store_has_the_uids_and_the_patient_hash_but_no_name_id_or_date():
    identifiers = {"PatientID": " ANON4711 ", "PatientName": "Doe^Jane"}
    identifiers |= {"PatientBirthDate": "19470213", "StudyDate": "20190817"}
    uids = {"StudyInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.4"}
    directory = write_dicom_series(Path("dataset/a/CT"), create_noise(), **identifiers, **uids)
    uids["SeriesInstanceUID"] = pydicom.dcmread(directory / "0.dcm").SeriesInstanceUID
    expected_metadata = SourceMetadata(hash_patient_id("ANON4711"), "CT", dicom_uids=uids)
    metadata_record = json.loads(json.dumps(asdict(read_header(directory).metadata)))
    assert SourceMetadata(**metadata_record) == expected_metadata

    store_path = pipeline.prepare("dataset")
    shutil.rmtree("dataset")
    assert Store(store_path).get_metadata("a", "CT") == expected_metadata
    store_bytes = b"".join(path.read_bytes() for path in store_path.rglob("*") if path.is_file())
    assert not [text for text in identifiers.values() if text.strip().encode() in store_bytes]


def test_slices_of_two_patients_are_rejected_without_their_ids():
    path = write_dicom_series(Path("scan"), create_noise(), PatientID=lambda z: f"SECRET{z % 2}")
    with pytest.raises(PipelineError, match="slices of 2 patients") as error:
        read_header(path)
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize(
    ("attributes", "pydicom_message"),
    [
        ({"StudyInstanceUID": "1.02"}, "Invalid value"),
        ({"SpecificCharacterSet": "ISO IR 100"}, "ncoding|Character Set"),
    ],
)
def test_pydicom_warnings_are_suppressed_only_while_threads_read(attributes, pydicom_message):
    with warnings.catch_warnings(action="ignore"):
        directory = write_dicom_series(Path("scan"), create_noise(), **attributes)
    with warnings.catch_warnings(action="error"):
        expected_filters = list(warnings.filters)
        with ThreadPoolExecutor(4) as executor:
            for voxels, _ in executor.map(read_scan, [directory] * 12):
                np.testing.assert_array_equal(voxels[0], create_noise())
        assert warnings.filters == expected_filters
        with pytest.raises(UserWarning, match=pydicom_message):
            pydicom.dcmread(directory / "0.dcm").get("StudyInstanceUID")


def test_filter_that_a_user_adds_during_a_read_is_preserved(monkeypatch):
    def add_filter_and_read(*arguments, **options):
        warnings.filterwarnings("ignore", module="pydicom")
        return pydicom.dcmread(*arguments, **options)

    path = write_dicom_series(Path("scan"), create_noise()[:1]) / "0.dcm"
    monkeypatch.setattr("pipeline.io.formats.dicom_files.dcmread", add_filter_and_read)
    with warnings.catch_warnings():
        previous_filters = list(warnings.filters)
        read_header(path)
        assert warnings.filters[0][3].pattern == "pydicom"
        assert warnings.filters[1:] == previous_filters


def test_import_adds_no_pydicom_warning_filter():
    script = "import warnings, pipeline.io.formats.dicom; print(warnings.filters)"
    assert "pydicom" not in subprocess.check_output([sys.executable, "-c", script], text=True)
