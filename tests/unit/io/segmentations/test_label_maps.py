"""Tests of the readers of 3D Slicer segmentations and mask files, which pynrrd and ITK write."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from segmentation_helpers import (
    AXIAL_GRID,
    OBLIQUE_GRID,
    SHAPE,
    read_masks,
    write_slicer_segmentation,
)

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box, Grid, build_affine
from pipeline.io.formats.registry import read_header
from pipeline.io.segmentations.registry import (
    is_segmentation,
    open_structure_masks,
    read_segmentation_header,
)
from pipeline.io.segmentations.structures import Structure

SEGMENTS = [("liver", 0, 2), ("spleen", 0, 1), ("lesion", 1, 1), ("unused", 1, 2)]


def create_layers(shape=SHAPE):
    generator = np.random.default_rng(0)
    return np.array([generator.integers(0, 3, shape), generator.integers(0, 2, shape)])


def write_mask(path, voxels):
    sitk.WriteImage(sitk.GetImageFromArray(voxels), path)
    return Path(path)


@pytest.mark.parametrize("box", [AXIAL_GRID.box, Box((2, 3, 1), (5, 9, 14))], ids=str)
def test_layers_are_split_and_padded_to_the_image(box):
    layers = np.zeros((2, *SHAPE))
    layers[box.slices] = create_layers(box.shape)
    path = write_slicer_segmentation(layers[box.slices], SEGMENTS, OBLIQUE_GRID.get_subgrid(box))
    masks, warnings = read_masks(path, OBLIQUE_GRID)
    for name, layer, value in SEGMENTS:
        np.testing.assert_array_equal(masks[name], layers[layer] == value)
    assert warnings == "'unused' has no voxels on the image's grid."


def test_header_has_values_layers_and_colors():
    path = write_slicer_segmentation(create_layers(), SEGMENTS, Segment2_Color="1 0.501961 0.0")
    header = read_segmentation_header(path)
    assert is_segmentation(path)
    assert header.structures[1:3] == (
        Structure("spleen", 1),
        Structure("lesion", 1, (255, 128, 0), 1),
    )
    assert list(read_masks(path, selection=header.structures[2:3])[0]) == ["lesion"]


@pytest.mark.parametrize("segments", [SEGMENTS, []])
def test_single_voxel_is_an_empty_segmentation(segments):
    path = write_slicer_segmentation(np.zeros((1, 1, 1, 1)), segments, Grid((1, 1, 1), np.eye(4)))
    masks, _ = read_masks(path)
    assert is_segmentation(path)
    assert len(masks) == len(segments)
    assert not np.any(list(masks.values()))


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        (SEGMENTS[1:], "no segment declares: 2"),
        ([*SEGMENTS, ("kidney", 2, 1)], "'kidney' has LabelValue 1 in Layer 2"),
        ([*SEGMENTS, ("kidney", 0, 1)], "'kidney' has LabelValue 1 in Layer 0"),
    ],
)
def test_segments_that_do_not_match_the_voxels_are_rejected(segments, message):
    with pytest.raises(PipelineError, match=message):
        read_masks(write_slicer_segmentation(create_layers(), segments))


@pytest.mark.parametrize("name", ["liver.nii.gz", "liver.mha", "liver.nrrd"])
def test_mask_file_is_one_structure(name):
    expected = create_layers()[1]
    path = write_mask(name, (255 * expected).astype("u1"))
    assert not is_segmentation(path)
    assert read_segmentation_header(path).structures == (Structure("liver"),)
    np.testing.assert_array_equal(read_masks(path, read_header(path).grid)[0]["liver"], expected)


def test_mask_on_another_grid_matches_the_resampling_of_itk():
    image = sitk.Image(70, 60, 40, sitk.sitkUInt8)
    mask = sitk.GetImageFromArray(create_layers()[1].astype("u1"))
    mask.SetSpacing((1.7, 2.3, 0.63))
    mask.SetOrigin((25.1, 10.2, 15.3))
    mask.SetDirection(sitk.VersorTransform((1, 2, 3), 0.4).GetMatrix())
    sitk.WriteImage(mask, "liver.mha")
    sitk.WriteImage(image, "image.mha")
    masks, warnings = read_masks("liver.mha", read_header(Path("image.mha")).grid)
    expected = sitk.Resample(mask, image, interpolator=sitk.sitkNearestNeighbor)
    np.testing.assert_array_equal(masks["liver"], sitk.GetArrayFromImage(expected))
    assert "resampled from another grid" in warnings


def test_mask_file_with_several_labels_is_rejected():
    path = write_mask("liver.mha", create_layers()[0].astype("u1"))
    with pytest.raises(PipelineError, match=r"liver\.mha: .* has the values 1, 2"):
        read_masks(path, read_header(path).grid)


def test_memory_is_a_fraction_of_the_mask():
    voxels = np.ones((160, 512, 512), "u1")
    voxels[:, ::7, 100:] = 0
    path = write_mask("body.mha", voxels)
    grid = Grid((170, 520, 530), read_header(path).grid.affine @ build_affine(offset=-3))
    tracemalloc.start()
    try:
        with open_structure_masks(path, grid, Path()) as (mask,):
            voxel_count = sum(np.count_nonzero(mask.read(box)) for box in mask.iter_blocks())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert voxel_count == np.count_nonzero(voxels)
    assert mask.bounding_box == Box.from_shape(voxels.shape, (3, 3, 3))
    assert peak_bytes < voxels.nbytes / 8
