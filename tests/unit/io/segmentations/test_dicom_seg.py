"""Tests of the DICOM SEG reader, against files that highdicom writes."""

from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.sr.coding import Code
from scan_helpers import build_dicom_item
from segmentation_helpers import (
    AXIAL_GRID,
    GRIDS,
    OBLIQUE_GRID,
    SHAPE,
    read_masks,
    write_seg,
)

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box, Grid, apply_affine, build_affine
from pipeline.core.volume import SourceMetadata
from pipeline.io.segmentations.registry import is_segmentation, read_segmentation_header

COLOR = (200, 30, 90)


def create_masks(shape=SHAPE):
    """Return two overlapping masks, which are empty on most planes."""
    liver, lesion = np.random.default_rng(0).random((2, *shape)) < 0.4
    liver[[0, 2, 3, 4, 5, 7]], lesion[[0, 1, 2, 3, 4, 5]] = False, False
    return {"liver": liver, "lesion": lesion}


def assert_masks_equal(masks, expected_masks):
    assert list(masks) == list(expected_masks)
    np.testing.assert_array_equal(list(masks.values()), list(expected_masks.values()))


def write_with_highdicom(pixels, names, segmentation_type, **options):
    """Write a segmentation of a series on `OBLIQUE_GRID`."""
    grid, code = OBLIQUE_GRID, Code("85756007", "SCT", "Tissue")
    blank_keywords = "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID"
    images = [
        build_dicom_item(
            **dict.fromkeys([*blank_keywords.split(), "StudyDate", "StudyTime"], ""),
            SOPClassUID=pydicom.uid.CTImageStorage,
            SOPInstanceUID=f"2.25.1{z}",
            StudyInstanceUID="2.25.1",
            SeriesInstanceUID="2.25.2",
            FrameOfReferenceUID="2.25.3",
            Modality="CT",
            Rows=SHAPE[1],
            Columns=SHAPE[2],
            PixelSpacing=[0.9, 0.7],
            SliceThickness=2.5,
            ImagePositionPatient=apply_affine(grid.affine, [z, 0, 0]).round(6).tolist(),
            ImageOrientationPatient=(grid.affine[:3, :3] / grid.spacing)
            .T[[2, 1]]
            .round(9)
            .ravel()
            .tolist(),
        )
        for z in range(SHAPE[0])
    ]
    color = highdicom.color.CIELabColor.from_rgb(*COLOR)
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, code, code, "MANUAL", display_color=color)
        for number, name in enumerate(names, 1)
    ]
    arguments = images, pixels, segmentation_type, descriptions, "2.25.4", 1, "2.25.5", 1, *"abcd"
    highdicom.seg.Segmentation(*arguments, **options).save_as("SEG.dcm")
    return Path("SEG.dcm")


@pytest.mark.parametrize(
    ("segmentation_type", "syntax"),
    [
        ("BINARY", pydicom.uid.ExplicitVRLittleEndian),
        ("BINARY", pydicom.uid.ImplicitVRLittleEndian),
        ("FRACTIONAL", pydicom.uid.RLELossless),
        ("LABELMAP", pydicom.uid.ExplicitVRLittleEndian),
        ("LABELMAP", pydicom.uid.JPEGLSLossless),
    ],
)
def test_segmentation_of_highdicom_is_reproduced(segmentation_type, syntax):
    expected = create_masks()
    if segmentation_type == "LABELMAP":
        expected["liver"] &= ~expected["lesion"]
    pixels = np.stack(list(expected.values()), axis=-1)
    path = write_with_highdicom(pixels, expected, segmentation_type, transfer_syntax_uid=syntax)
    masks, warnings = read_masks(path, OBLIQUE_GRID)
    assert_masks_equal(masks, expected)
    assert not warnings
    assert is_segmentation(path)
    header = read_segmentation_header(path)
    assert [(item.value, item.color) for item in header.structures] == [(1, COLOR), (2, COLOR)]
    assert header.referenced_series_uids == {"2.25.2"}
    assert "2.25.16" in header.referenced_instance_uids
    assert header.metadata.dicom_uids["FrameOfReferenceUID"] == "2.25.3"


def test_fractional_segment_is_thresholded_at_one_half():
    probabilities = np.random.default_rng(0).choice([0, 0.2, 0.49, 0.51, 1], SHAPE)
    path = write_with_highdicom(probabilities[..., None], ["liver"], "FRACTIONAL")
    masks, warnings = read_masks(path, OBLIQUE_GRID)
    assert_masks_equal(masks, {"liver": probabilities > 0.5})
    assert "thresholded" in warnings


@pytest.mark.parametrize("measures", [{}, {"SliceThickness": 5}, {"SpacingBetweenSlices": 2.5}])
@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_omitted_and_unaligned_frames_are_placed_by_position(grid, measures):
    expected = create_masks() | {"unused": np.zeros(SHAPE, bool)}
    masks, warnings = read_masks(write_seg(expected, grid, measures=measures), grid)
    assert_masks_equal(masks, expected)
    assert warnings == "'unused' has no voxels on the image's grid."


def test_deflated_file_is_read():
    path = write_seg(expected := create_masks(), syntax=pydicom.uid.DeflatedExplicitVRLittleEndian)
    assert_masks_equal(read_masks(path)[0], expected)


def test_cropped_and_flipped_frames_are_reordered():
    expected, box = np.zeros(SHAPE, bool), Box((0, 2, 3), (8, 9, 12))
    expected[box.slices] = cropped_mask = create_masks(box.shape)["liver"]
    flip = build_affine(np.diag([1, -1, 1]), (0, 6, 0))
    grid = Grid(box.shape, AXIAL_GRID.get_subgrid(box).affine @ flip)
    masks, warnings = read_masks(write_seg({"liver": cropped_mask[:, ::-1]}, grid))
    assert_masks_equal(masks, {"liver": expected})
    assert not warnings


def test_sagittal_frames_are_placed_on_an_axial_grid():
    grid = Grid(SHAPE[::-1], AXIAL_GRID.affine[:, [2, 1, 0, 3]])
    path = write_seg({"liver": (expected := create_masks()["liver"]).T}, grid)
    assert_masks_equal(read_masks(path)[0], {"liver": expected})


@pytest.mark.parametrize("keyword", ["SpacingBetweenSlices", "SliceThickness"])
def test_coarser_frames_cover_several_slices(keyword):
    grid = Grid((2, 4, 5), AXIAL_GRID.affine @ build_affine(3 * np.eye(3), 1))
    mask, expected = np.random.default_rng(0).random(grid.shape) < 0.5, np.zeros(SHAPE, bool)
    expected[:6, :12] = np.kron(mask, np.ones((3, 3, 3)))
    path = write_seg({"liver": mask}, grid, measures={keyword: 7.5})
    masks, warnings = read_masks(path)
    assert_masks_equal(masks, {"liver": expected})
    assert "resampled from another grid" in warnings


def test_finer_frames_are_sampled_at_the_slices():
    grid = Grid((15, *SHAPE[1:]), AXIAL_GRID.affine @ np.diag([0.5, 1, 1, 1]))
    mask = create_masks(grid.shape)["liver"]
    masks, warnings = read_masks(
        write_seg({"liver": mask}, grid, measures={"SpacingBetweenSlices": 1.25})
    )
    assert "each slice has the nearest frame" in warnings
    assert_masks_equal(masks, {"liver": mask[::2]})


def test_frames_that_are_oblique_to_the_image_are_resampled():
    rotation = OBLIQUE_GRID.affine @ np.linalg.inv(AXIAL_GRID.affine)
    grid = Grid(
        (8, 4, 4),
        build_affine(rotation[:3, :3] * 0.8, apply_affine(AXIAL_GRID.affine, [2, 4, 5]))
        @ np.eye(4)[:, [2, 1, 0, 3]],
    )
    mask = create_masks(grid.shape)["liver"]
    masks, _ = read_masks(write_seg({"liver": mask}, grid, measures={"SpacingBetweenSlices": 0.8}))
    indices = apply_affine(AXIAL_GRID.compute_index_map(grid), np.argwhere(np.ones(SHAPE)))
    expected = np.pad(mask, 40)[*np.rint(indices + 40).astype(int).T].reshape(SHAPE)
    assert expected.any()
    assert_masks_equal(masks, {"liver": expected})


def test_frames_of_thick_slices_fill_a_resampled_series():
    mask, slice_indices = np.zeros(SHAPE, bool), (0, 1, 4, 7)
    mask[[1, 4]] = np.random.default_rng(0).random((2, *SHAPE[1:])) < 0.5
    metadata = SourceMetadata(dicom_frames={"frames": [["2.25.1", z, z] for z in slice_indices]})
    masks, _ = read_masks(write_seg({"liver": mask}), image_metadata=metadata)
    assert_masks_equal(masks, {"liver": mask[[0, 1, 1, 4, 4, 4, 7, 7]]})


@pytest.mark.parametrize("offset", [(2, 0, 0), (0, 5, 0), (50, 0, 0)])
def test_foreground_outside_the_image_is_rejected(offset):
    path = write_seg(create_masks(), AXIAL_GRID.get_subgrid(Box.from_shape(SHAPE, offset)))
    with pytest.raises(PipelineError, match=r"SEG\.dcm: 'liver' .* outside every image"):
        read_masks(path)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"SegmentSequence": [build_dicom_item(SegmentNumber=1)]}, "ReferencedSegmentNumber 2"),
        ({"SegmentSequence": [build_dicom_item(SegmentNumber=1)] * 2}, "SegmentNumber repeats"),
        ({"SegmentationType": "HEIGHTMAP"}, "SegmentationType is HEIGHTMAP"),
        ({"SharedFunctionalGroupsSequence": []}, "ImageOrientationPatient None"),
        ({"NumberOfFrames": 3}, "has 4 items"),
        ({"PixelData": bytes(40)}, r"SEG\.dcm"),
    ],
)
def test_invalid_file_is_rejected(attributes, message):
    with pytest.raises(PipelineError, match=message):
        read_masks(write_seg(create_masks(), **attributes))


@pytest.mark.parametrize("name", ["binary", "binary_overlap", "binary_fractional"])
def test_public_files_match_highdicom(public_data, name):
    path = public_data / f"formats/dicom/highdicom/seg_image_ct_{name}.dcm"
    volume = highdicom.seg.segread(path).get_volume()
    masks, _ = read_masks(path, Grid(volume.spatial_shape, volume.affine))
    np.testing.assert_array_equal(np.stack(list(masks.values()), axis=-1), volume.array >= 0.5)
