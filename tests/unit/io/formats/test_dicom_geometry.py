"""Irregular DICOM series and multi-frame files, compared with SimpleITK and SciPy."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from helpers import assert_grid_matches_image, read_sitk_voxels, write_dicom_series
from scan_helpers import build_dicom_item, create_noise, read_scan
from scipy.interpolate import make_interp_spline

from pipeline import PipelineError
from pipeline.io.formats.registry import open_scan, read_header

VOXELS = create_noise("uint16")
HEIGHTS = [0, 2, 4, 6, 8, 11, 15, 19, 23]
THICKNESSES = [2] * 5 + [4] * 4


def write_uneven_series(heights=HEIGHTS, thicknesses=THICKNESSES, **attributes):
    attributes["ImagePositionPatient"] = lambda z: [0, 0, heights[z]]
    attributes["SliceThickness"] = lambda z: thicknesses[z]
    return write_dicom_series(Path("scan"), VOXELS[: len(heights)], **attributes)


def write_frames(**attributes):
    attributes |= {"NumberOfFrames": len(VOXELS), "PixelData": VOXELS.tobytes()}
    return write_dicom_series(Path("scan"), VOXELS[:1], **attributes) / "0.dcm"


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]},
    ],
)
def test_localizer_is_skipped_and_named(attributes, caplog):
    directory = write_dicom_series(Path("scan"), VOXELS, (0, 0, 2), SeriesInstanceUID="1.2")
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    attributes |= {"SeriesInstanceUID": "1.2", "name_template": "scout.dcm"}
    voxels, grid = read_scan(write_dicom_series(directory, VOXELS[:1, :5], **attributes))
    np.testing.assert_array_equal(voxels[0], read_sitk_voxels(image))
    assert_grid_matches_image(grid, image)
    assert "skipped the localizers scout.dcm" in caplog.text
    assert read_header(directory / "scout.dcm").grid.shape == (1, 5, 11)


def test_file_that_is_not_an_image_is_named_and_not_called_corrupt(caplog):
    directory = write_dicom_series(Path("scan"), VOXELS)
    attributes = {"SOPClassUID": pydicom.uid.MRSpectroscopyStorage, "name_template": "mrs.dcm"}
    read_scan(write_dicom_series(directory, VOXELS[:1], **attributes))
    assert "not slices of the image: mrs.dcm (MR Spectroscopy Storage)" in caplog.text
    with pytest.raises(PipelineError, match=r"no DICOM image was found, only mrs.dcm \(MR Spec"):
        read_scan(directory / "mrs.dcm")


@pytest.mark.parametrize(
    "attributes", [{}, {"thicknesses": [2] * 9, "InstanceNumber": lambda z: 9 - z}]
)
def test_complete_series_with_two_spacings_is_resampled(attributes, caplog):
    voxels, grid = read_scan(directory := write_uneven_series(**attributes))
    grid_heights = np.linspace(0, 23, 13)
    np.testing.assert_allclose(grid.affine[:3, 0], [0, 0, 23 / 12])
    expected_voxels = make_interp_spline(HEIGHTS, VOXELS, k=1)(grid_heights)
    np.testing.assert_allclose(voxels[0], expected_voxels, atol=0.6)
    assert "2 to 4 mm apart, and are resampled to 1.92 mm" in caplog.text
    with open_scan(directory, "label", None) as labels:
        indices = np.abs(grid_heights[:, None] - HEIGHTS).argmin(axis=1)
        np.testing.assert_array_equal(labels.load_voxels()[0], VOXELS[indices])
        z_indices = [z_index for *_, z_index in labels.metadata.dicom_frames["frames"]]
        np.testing.assert_allclose(np.multiply(z_indices, 23 / 12), HEIGHTS, atol=1e-3)


@pytest.mark.parametrize("missing_index", range(1, 8))
def test_missing_slice_among_two_thicknesses_is_rejected(missing_index):
    arguments = (np.delete(values, missing_index).tolist() for values in (HEIGHTS, THICKNESSES))
    with pytest.raises(PipelineError, match="A slice may be missing"):
        read_scan(write_uneven_series(*arguments))


def test_missing_slice_in_a_renumbered_series_is_rejected():
    with pytest.raises(PipelineError, match="A slice may be missing"):
        read_scan(write_uneven_series([0, 2, 4, 8, 10], [2] * 5, InstanceNumber=lambda z: z + 1))


def test_cone_beam_ct_in_one_file_matches_simpleitk():
    voxels, grid = read_scan(path := write_frames(SpacingBetweenSlices=0.3, SliceThickness=0.3))
    np.testing.assert_array_equal(voxels[0], read_sitk_voxels(path))
    assert_grid_matches_image(grid, sitk.ReadImage(path))
    assert [row[1:] for row in read_header(path).metadata.dicom_frames["frames"]][-1] == [9, 8]


@pytest.mark.parametrize("spacing", [4, -4])
def test_spect_matches_simpleitk_in_world_space(spacing):
    plane = {"ImagePositionPatient": [-10, -20, 100], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    path = write_frames(
        SOPClassUID=pydicom.uid.NuclearMedicineImageStorage,
        Modality="NM",
        DetectorInformationSequence=[build_dicom_item(**plane)],
        SpacingBetweenSlices=spacing,
        SliceVector=list(range(1, 10)),
        **dict.fromkeys(plane),
    )
    (voxels, grid), image = read_scan(path), sitk.ReadImage(path)
    for z in range(len(VOXELS)):
        position = (grid.affine @ [z, 2, 5, 1])[:3]
        assert voxels[0, z, 2, 5] == image[image.TransformPhysicalPointToIndex(position)]
    assert grid.affine[2, 3] == min(100, 100 + 8 * spacing)


def test_gated_spect_is_rejected():
    path = write_frames(Modality="NM", SpacingBetweenSlices=4, SliceVector=[1, 2, 3] * 3)
    with pytest.raises(PipelineError, match=r"frame 1 of 0.dcm and frame 4 .* the same position"):
        read_scan(path)


def test_cine_frames_are_stacked_with_a_note(caplog):
    voxels, grid = read_scan(write_frames(Modality="US", FrameTime=33, SliceThickness=5))
    np.testing.assert_array_equal(voxels[0], VOXELS)
    assert grid.spacing[0] == 1
    assert "have no slice positions" in caplog.text


@pytest.mark.parametrize("imager_spacing", [None, [0.2, 0.3]])
def test_zero_pixel_spacing_is_unknown(imager_spacing, caplog):
    attributes = {"PixelSpacing": [0, 0], "ImagerPixelSpacing": imager_spacing}
    voxels, grid = read_scan(write_dicom_series(Path("scan"), VOXELS[:1], **attributes))
    np.testing.assert_array_equal(voxels[0], read_sitk_voxels("scan/0.dcm"))
    np.testing.assert_allclose(grid.spacing[1:], imager_spacing or [1, 1])
    assert ("PixelSpacing is 0" in caplog.text) == (imager_spacing is None)


def test_multi_frame_header_is_parsed_once(monkeypatch):
    path, read_partial, calls = write_frames(SliceThickness=1), pydicom.filereader.read_partial, []

    def count_and_read(*arguments, **options):
        calls.append(arguments)
        return read_partial(*arguments, **options)

    monkeypatch.setattr(pydicom.filereader, "read_partial", count_and_read)
    read_scan(path)
    assert len(calls) == 1
