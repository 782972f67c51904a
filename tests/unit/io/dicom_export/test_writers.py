"""Tests of the DICOM writers, against highdicom's reader, matplotlib's polygons and SimpleITK."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_export_helpers import (
    PATIENT,
    create_labels,
    read_rtstruct_masks,
    read_seg_masks,
    read_slices,
    write_oblique_series,
)
from helpers import assert_grid_matches_image
from matplotlib.path import Path as Polygon

from pipeline import PipelineError
from pipeline.core.volume import ArrayVolume
from pipeline.io.dicom_export.formats import DICOM_FORMATS
from pipeline.io.dicom_export.polygons import trace_polygons
from pipeline.io.dicom_export.source_series import SourceFrame, SourceSeries, read_series_attributes
from pipeline.io.formats.registry import read_header
from pipeline.io.formats.segments import build_segments

LABELS = create_labels()
SEGMENTS = build_segments([("Lésion", [1, 2]), ("core", [2]), ("empty", [3])], {"core": [9, 8, 7]})
READERS = {"dicom-seg": read_seg_masks, "rtstruct": read_rtstruct_masks}


def write_result(format_name, voxels, source_fields=None, **attributes):
    header = read_header(directory := write_oblique_series(Path("source"), LABELS, **attributes))
    series_attributes = read_series_attributes(directory, header.metadata)
    source = SourceSeries.from_metadata(header.metadata, series_attributes)
    dicom_format, source = DICOM_FORMATS[format_name], replace(source, **source_fields or {})
    volume = ArrayVolume(voxels[None], header.grid, dicom_format.role)
    dicom_format.write_volume(volume, path := Path("result"), source, SEGMENTS)
    return sorted(path.iterdir()) if path.is_dir() else [path]


@pytest.mark.parametrize("labels", [LABELS, 0 * LABELS], ids=["phantom", "empty"])
@pytest.mark.parametrize("format_name", READERS)
def test_segments_read_back_to_the_same_masks(format_name, labels):
    (path,) = write_result(format_name, labels)
    expected = {"Lésion": labels > 0, "core": labels == 2, "empty": labels == 3}
    np.testing.assert_equal(READERS[format_name](path, read_slices("source")), expected)


@pytest.mark.parametrize("patient_name", [PATIENT["PatientName"], "山田^太郎"])
@pytest.mark.parametrize("format_name", DICOM_FORMATS)
def test_result_is_a_new_series_of_the_source_patient_and_study(format_name, patient_name):
    paths = write_result(format_name, LABELS, PatientName=patient_name)
    results, slices = list(map(pydicom.dcmread, paths)), read_slices("source")
    for keyword in [*PATIENT, "StudyInstanceUID", "FrameOfReferenceUID", "StudyDate"]:
        assert {str(item.get(keyword)) for item in results} == {str(slices[0].get(keyword))}
    assert len({item.SeriesInstanceUID for item in results + slices}) == 2
    assert len({item.SOPInstanceUID for item in results + slices}) == len(results + slices)
    assert results[-1].file_meta.MediaStorageSOPInstanceUID == results[-1].SOPInstanceUID


@pytest.mark.filterwarnings("ignore:The value length")
def test_invalid_attribute_is_copied_only_if_it_identifies_the_patient():
    attributes = {"StudyID": "s" * 17, "PatientID": "p" * 65, "PatientWeight": 70.5}
    dataset = pydicom.dcmread(*write_result("rtstruct", LABELS, **attributes))
    assert [dataset.get(keyword) for keyword in attributes] == ["", "p" * 65, 70.5]


@pytest.mark.parametrize("format_name", READERS)
def test_frames_of_a_multi_frame_source_are_referenced_by_number(format_name):
    frames = [SourceFrame("1.2.3", 6 - z, z) for z in range(6)]
    source_fields = {"frames": frames, "class_uid": pydicom.uid.EnhancedCTImageStorage}
    dataset = pydicom.dcmread(*write_result(format_name, LABELS, source_fields))
    if format_name == "rtstruct":
        contours = dataset.ROIContourSequence[1].ContourSequence
        references = [contour.ContourImageSequence[0] for contour in contours]
    else:
        groups = dataset.PerFrameFunctionalGroupsSequence[-3:]
        references = [item.DerivationImageSequence[0].SourceImageSequence[0] for item in groups]
    assert {item.ReferencedSOPInstanceUID for item in references} == {"1.2.3"}
    assert sorted(item.ReferencedFrameNumber for item in references) == [1, 4, 5]


def test_synthetic_ct_has_the_grid_and_the_rounded_values():
    voxels = np.random.default_rng(0).uniform(-1024, 3000, LABELS.shape).astype(np.float32)
    write_result("dicom", voxels)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("result"))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), np.rint(voxels))
    assert_grid_matches_image(read_header(Path("source")).grid, image)


@pytest.mark.parametrize("value", [np.nan, 40000])
def test_synthetic_ct_rejects_values_outside_16_bits(value):
    with pytest.raises(PipelineError, match="expected Hounsfield units"):
        write_result("dicom", np.full(LABELS.shape, value, np.float32))


@pytest.mark.parametrize("density", [0.3, 0.6, 0.9])
def test_polygons_contain_exactly_the_pixels_of_a_random_mask(density):
    mask = np.random.default_rng(0).random((30, 40)) < density
    pixel_centers, polygons = np.indices(mask.shape).reshape(2, -1).T, list(trace_polygons(mask))
    counts = sum(Polygon(polygon).contains_points(pixel_centers) * 1 for polygon in polygons)
    np.testing.assert_array_equal(counts.reshape(mask.shape), mask)


def test_segment_names_are_unique_and_valid_in_dicom():
    names = ["a\\b\nc", "é" * 40, "é" * 41, ""]
    segments = build_segments([(name, [1]) for name in names], {})
    assert [segment.name for segment in segments] == ["a/b c", "é" * 32, "é" * 31 + " 3", "4"]


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="requires dicom3tools")
@pytest.mark.parametrize("format_name", DICOM_FORMATS)
def test_dciodvfy_reports_no_error(format_name):
    report = subprocess.run(["dciodvfy", write_result(format_name, LABELS)[0]], capture_output=True)
    assert not [line for line in report.stderr.splitlines() if line.startswith(b"Error")]
