"""Crops, masks and statistics from the non-zero voxels of several groups, against SciPy."""

import gc
import weakref

import numpy as np
import pytest
from helpers import assert_regions_match, create_context, read_volume
from scipy import ndimage

from pipeline.core.geometry import Grid, build_affine
from pipeline.core.volume import ArrayVolume
from pipeline.transforms import Crop, Mask, Standardize

GROUPS = ["CT", "MR"]


def create_volumes(seed, shape, density):
    """Return two groups of signed noise, with zeros in their borders and at random voxels."""
    rng, volumes = np.random.default_rng(seed), {}
    for channel_count, group in enumerate(GROUPS, 1):
        voxels = rng.standard_normal((channel_count, *shape), np.float32)
        voxels *= rng.random(voxels.shape, np.float32) < density
        for axis, (start, stop) in enumerate(rng.integers(0, 3, (3, 2)), 1):
            planes = np.moveaxis(voxels, axis, 0)
            planes[:start] = planes[len(planes) - stop :] = 0
        volumes[group] = ArrayVolume(voxels, Grid(shape, np.eye(4)), "image")
    return volumes


def find_nonzero_voxels(volumes):
    return np.concatenate([volume.voxels for volume in volumes.values()]).any(axis=0)


@pytest.mark.parametrize("density", [1e-6, 1e-5, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_crop_is_the_box_of_all_nonzero_channels(seed, density):
    volumes = create_volumes(seed, (70, 70, 300), density)
    context = create_context(volumes.__getitem__)
    view = Crop(mask=GROUPS, nonzero=True).apply(volumes["MR"], context)
    (slices,) = ndimage.find_objects(find_nonzero_voxels(volumes).astype(np.uint8))
    np.testing.assert_array_equal(read_volume(view), volumes["MR"].voxels[:, *slices])


def test_volume_of_zeros_is_not_cropped():
    volumes = create_volumes(0, (5, 6, 7), density=0)
    context = create_context(volumes.__getitem__)
    assert Crop(nonzero=True).apply(volumes["CT"], context) is volumes["CT"]


@pytest.mark.parametrize("fill_holes", [False, True])
@pytest.mark.parametrize(
    ("seed", "shape"), [*enumerate([(11, 13, 17)] * 6), (6, (1, 20, 20)), (7, (20, 400, 300))]
)
def test_standardization_within_the_nonzero_mask(seed, shape, fill_holes):
    volumes = create_volumes(seed + 5, shape, density=0.35)
    volumes["CT"].voxels[:, 0, 5:9, 5:9] = [0, 7, 0, -3]
    is_inside = find_nonzero_voxels(volumes)
    is_inside = ndimage.binary_fill_holes(is_inside) if fill_holes else is_inside
    view, context = volumes["CT"], create_context(volumes.__getitem__)
    values = view.voxels[0, is_inside].astype(float)
    expected = (view.voxels - values.mean()) / values.std() * is_inside
    for transform_class in (Standardize, Mask):
        view = transform_class(mask=GROUPS, fill_holes=fill_holes).apply(view, context)
    assert_regions_match(view, expected, tolerance=1e-6)


def test_filled_mask_follows_its_source_to_another_grid_and_is_freed():
    shell = np.pad(np.pad(np.zeros((3, 3, 3), np.uint8), 1, constant_values=1), 1)[None]
    volumes = {"ROI": ArrayVolume(shell, Grid((7, 7, 7), np.eye(4)), "label")}
    grid = Grid((4, 7, 7), build_affine(offset=(2, 0, 0)))
    image = ArrayVolume(np.ones((1, *grid.shape), np.float32), grid, "image")
    view = Mask(mask="ROI", fill_holes=True).apply(image, create_context(volumes.__getitem__))
    np.testing.assert_array_equal(read_volume(view)[0], ndimage.binary_fill_holes(shell[0])[2:6])
    source_reference = weakref.ref(volumes.pop("ROI"))
    del view
    gc.collect()
    assert source_reference() is None


def test_fitted_statistics_need_no_mask():
    volumes = create_volumes(0, (11, 13, 17), density=0.35)
    transform = Standardize(mask=GROUPS, fill_holes=True, scope="dataset")
    arguments = transform.fit([(volumes["CT"], create_context(volumes.__getitem__))])
    values = volumes["CT"].voxels[0, ndimage.binary_fill_holes(find_nonzero_voxels(volumes))]
    assert Standardize(**(vars(transform) | arguments)).std == pytest.approx([values.std()])


@pytest.mark.parametrize(
    ("transform_class", "options", "message"),
    [
        (Crop, {"nonzero": True, "threshold": 0}, "threshold=0 has no effect"),
        (Mask, {"mask": []}, "at least one source group"),
        (Standardize, {"fill_holes": True}, "requires `mask`"),
        (Standardize, {"mask": GROUPS, "ignore_label": 2}, "requires one mask group"),
    ],
)
def test_invalid_options_are_rejected(transform_class, options, message):
    with pytest.raises(ValueError, match=message):
        transform_class(**options)
