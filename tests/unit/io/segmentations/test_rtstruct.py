"""Tests of the RTSTRUCT reader, against matplotlib, contourpy and IBSI's rasterizations."""

from pathlib import Path

import contourpy
import matplotlib.path
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scan_helpers import build_dicom_item
from segmentation_helpers import (
    AXIAL_GRID,
    GRIDS,
    SHAPE,
    build_contour,
    read_masks,
    write_dicom_file,
    write_rtstruct,
)

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Grid
from pipeline.core.volume import SourceMetadata
from pipeline.io.formats.registry import read_header
from pipeline.io.segmentations.registry import is_segmentation, read_segmentation_header
from pipeline.io.segmentations.structures import Structure


def build_square(start, stop, margin=0.5):
    """Return the outline of the pixels from `start` to `stop` along both axes."""
    low, high = start - margin, stop - 1 + margin
    return [(low, low), (low, high), (high, high), (high, low)]


def build_mask(planes, start, stop):
    mask = np.zeros(SHAPE, bool)
    mask[planes, start:stop, start:stop] = True
    return mask


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_concave_polygons_match_matplotlib(grid):
    generator, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 11, endpoint=False)
    directions = np.column_stack([np.sin(angles), np.cos(angles)])
    # The offsets keep the edges farther from the pixel centers than the rounding error.
    polygons = (6 + generator.uniform(2, 9, (8, 11, 1)) * directions).round()
    polygons += [0.37, 0.19]
    contours = [build_contour(z, polygon, grid) for z, polygon in enumerate(polygons)]
    masks, warnings = read_masks(write_rtstruct({"GTV": contours}), grid)
    centers = np.indices(SHAPE[1:]).reshape(2, -1).T
    expected = [matplotlib.path.Path(polygon).contains_points(centers) for polygon in polygons]
    np.testing.assert_array_equal(masks["GTV"], np.reshape(expected, SHAPE))
    assert "'GTV' was clipped" in warnings


@pytest.mark.parametrize("contour_type", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_contours_of_noise_with_holes_and_islands_reproduce_it(grid, contour_type):
    expected = np.random.default_rng(0).random(SHAPE) < 0.7
    expected[0] = (build_mask(0, 1, 12) ^ build_mask(0, 3, 10) ^ build_mask(0, 5, 8))[0]
    contours = [
        build_contour(z, line[:-1, ::-1] - 1, grid, contour_type)
        for z, plane in enumerate(expected)
        for line in contourpy.contour_generator(z=np.pad(plane, 1)).lines(0.5)
    ]
    masks, warnings = read_masks(write_rtstruct({"GTV": contours[::-1]}), grid)
    np.testing.assert_array_equal(masks["GTV"], expected)
    assert not warnings


def test_keyhole_excludes_the_inner_part():
    outer, inner = build_square(2, 10), build_square(4, 7)
    keyhole = [*outer, outer[0], inner[0], *inner[::-1]]
    masks, _ = read_masks(write_rtstruct({"ring": [build_contour(3, keyhole)]}))
    np.testing.assert_array_equal(masks["ring"], build_mask(3, 2, 10) ^ build_mask(3, 4, 7))


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_pixels_on_the_path_are_foreground(grid):
    outlines = [build_square(2, 10, margin=0), build_square(4, 8, margin=0), [(11, 11)]]
    path = write_rtstruct({"ring": [build_contour(3, outline, grid) for outline in outlines]})
    expected = build_mask(3, 2, 10) ^ build_mask(3, 5, 7) ^ build_mask(3, 11, 12)
    np.testing.assert_array_equal(read_masks(path, grid)[0]["ring"], expected)


def test_crossing_contours_are_united_unless_their_type_is_xor():
    outlines = build_square(1, 7), build_square(4, 9)
    masks, warnings = read_masks(
        write_rtstruct(
            {
                "union": [build_contour(3, outline) for outline in outlines],
                "xor": [
                    build_contour(3, item, contour_type="CLOSEDPLANAR_XOR") for item in outlines
                ],
                "repeated": [build_contour(3, outlines[0]), build_contour(3, outlines[0][::-1])],
            }
        )
    )
    np.testing.assert_array_equal(masks["union"], build_mask(3, 1, 7) | build_mask(3, 4, 9))
    np.testing.assert_array_equal(masks["xor"], build_mask(3, 1, 7) ^ build_mask(3, 4, 9))
    np.testing.assert_array_equal(masks["repeated"], build_mask(3, 1, 7))
    assert warnings == "'union' has contours that cross each other; their union is used."


def test_points_open_contours_and_empty_rois_are_reported():
    contours_by_name = {
        "isocenter": [build_contour(3, [(4, 4)], contour_type="POINT")],
        "wire": [build_contour(3, build_square(2, 9), contour_type="OPEN_PLANAR")],
        "unused": [],
    }
    masks, warnings = read_masks(write_rtstruct(contours_by_name))
    assert list(masks) == list(contours_by_name)
    assert not np.any(list(masks.values()))
    assert "'isocenter' has contours of type POINT (1)" in warnings
    assert "'wire' has contours of type OPEN_PLANAR (1)" in warnings
    assert "'unused' has no voxels" in warnings


@pytest.mark.parametrize(
    ("positions", "expected_planes", "expected_warning"),
    [
        ([2.1, 3.1], [2, 3], ""),
        ([1, 6], [1, 6], ""),
        ([1.9, 2.1], [2], "between the slices"),
        ([1, 3, 5], [1, 3, 5], "mostly not adjacent"),
        ([1.4, 2.4, 5.4], [1, 2, 5], "between the slices"),
        ([1.5, 2.5, 3.5], [1, 2, 3], "between the slices"),
        ([2, 2.5, 3, 3.5, 4], [2, 3, 4], "between the slices"),
        ([1.6, 4.1], [1, 2, 3, 4, 5], "between the slices"),
        ([6, 7, 8, 9], [6, 7], "2 of its 4 contours"),
    ],
)
def test_contours_are_assigned_to_slices(positions, expected_planes, expected_warning):
    contours = [build_contour(z, build_square(2, 9)) for z in positions]
    masks, warnings = read_masks(write_rtstruct({"GTV": contours}))
    np.testing.assert_array_equal(masks["GTV"], build_mask(expected_planes, 2, 9))
    assert expected_warning in warnings if expected_warning else not warnings


def test_contours_of_thick_slices_fill_a_resampled_series():
    frames = [[f"2.25.{z}", None, z] for z in (0, 1, 4, 7)]
    path = write_rtstruct({"GTV": [build_contour(z, build_square(2, 9)) for z in (1, 4)]})
    masks, warnings = read_masks(
        path, image_metadata=SourceMetadata(dicom_frames={"frames": frames})
    )
    np.testing.assert_array_equal(masks["GTV"], build_mask(slice(1, 6), 2, 9))
    assert not warnings


def test_contours_are_rasterized_on_a_grid_in_another_axis_order():
    grid = Grid((15, 13, 8), AXIAL_GRID.affine[:, [2, 1, 0, 3]])
    masks, _ = read_masks(write_rtstruct({"GTV": [build_contour(3, build_square(2, 9))]}), grid)
    np.testing.assert_array_equal(masks["GTV"], build_mask(3, 2, 9).T)


@pytest.mark.parametrize(
    ("z", "message"), [([1, 1, 5, 5], "crosses 4.0 slices"), (20, "outside the image")]
)
def test_contours_of_another_image_are_rejected_unless_excluded(z, message):
    path = write_rtstruct({"GTV": [build_contour(z, build_square(2, 9))], "unused": []})
    with pytest.raises(PipelineError, match=f"RS.dcm: .*{message}"):
        read_masks(path)
    selection = read_segmentation_header(path).structures[1:]
    assert list(read_masks(path, selection=selection)[0]) == ["unused"]


def test_roi_in_another_frame_of_reference_is_rejected():
    rois = [
        build_dicom_item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=uid)
        for number, name, uid in [(1, "a", "2.25.1"), (2, "b", "2.25.2")]
    ]
    with pytest.raises(PipelineError, match=r"'b' is in the frame of reference 2\.25\.2"):
        read_masks(write_rtstruct({"a": [], "b": []}, StructureSetROISequence=rois))


def test_contour_of_more_than_64_kibibytes_is_read():
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    circle = 6 + 4.3 * np.column_stack([np.sin(angles), np.cos(angles)])
    with pytest.warns(UserWarning, match="from 'DS' to 'UN'"):
        path = write_rtstruct({"GTV": [build_contour(0, circle)]})
    expected = np.hypot(*(np.indices(SHAPE[1:]) - 6)) < 4.3
    np.testing.assert_array_equal(read_masks(path)[0]["GTV"][0], expected)


def test_header_has_names_colors_and_references():
    image = build_dicom_item(ReferencedSOPInstanceUID="2.25.4")
    series = build_dicom_item(SeriesInstanceUID="2.25.3", ContourImageSequence=[image])
    study = build_dicom_item(RTReferencedSeriesSequence=[series])
    frame = build_dicom_item(FrameOfReferenceUID="2.25.9", RTReferencedStudySequence=[study])
    attributes = {
        "ReferencedFrameOfReferenceSequence": [frame],
        "SpecificCharacterSet": "ISO_IR 100",
    }
    path = write_rtstruct({"H\xfcfte ": [], "": []}, "no_extension", **attributes)
    header = read_segmentation_header(path)
    assert is_segmentation(path)
    assert header.structures == (
        Structure("H\xfcfte", 1, (255, 1, 0)),
        Structure("ROI 2", 2, (255, 2, 0)),
    )
    assert header.metadata.dicom_uids == {"FrameOfReferenceUID": "2.25.9"}
    assert header.referenced_series_uids == {"2.25.3"}
    assert header.referenced_instance_uids == {"2.25.4"}


def test_plan_that_references_a_structure_set_is_not_a_segmentation():
    references = [build_dicom_item(ReferencedSOPClassUID=pydicom.uid.RTStructureSetStorage)]
    write_dicom_file("RP.dcm", pydicom.uid.RTPlanStorage, ReferencedStructureSetSequence=references)
    assert not any(map(is_segmentation, [Path("RP.dcm"), Path(), Path("missing.dcm")]))


@pytest.mark.parametrize("has_undefined_lengths", [False, True])
def test_truncated_file_is_rejected(has_undefined_lengths):
    contours = [build_contour(z, build_square(2, 9)) for z in range(8)]
    dataset = pydicom.dcmread(path := write_rtstruct({"a": contours, "b": contours}))
    for element in dataset.iterall():
        element.is_undefined_length = has_undefined_lengths and element.VR == "SQ"
    dataset.save_as(path)
    assert read_masks(path)[0]["a"].any()
    content = path.read_bytes()
    for byte_count in range(260, len(content), 22):
        path.write_bytes(content[:byte_count])
        assert is_segmentation(path)
        with pytest.raises(PipelineError):
            read_masks(path)


@pytest.mark.parametrize("modality", ["CT", "PET"])
@pytest.mark.parametrize("case", ["STS_002", "STS_008"])
def test_sarcoma_structure_sets_match_the_published_masks(public_data, case, modality):
    directory = public_data / "sarcoma-dicom" / case / modality
    grid = read_header(directory / "image").grid
    (mask,) = read_masks(directory / "mask/RS.dcm", grid)[0].values()
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory / "image")))
    reference = sitk.ReadImage(public_data / "sarcoma" / case / f"{modality}_mask.nii.gz")
    reference = sitk.Resample(reference, image, interpolator=sitk.sitkNearestNeighbor)
    expected = sitk.GetArrayFromImage(reference) > 0
    dice = 2 * (mask & expected).sum() / (mask.sum() + expected.sum())
    print(f"{case} {modality}: Dice {dice:.4f}")
    assert dice >= 0.99
