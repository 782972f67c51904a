"""The options of `Resample` that resample one axis at a time, against SciPy and torch."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import OBLIQUE_GEOMETRY, assert_regions_match, create_context, read_volume
from resizing_helpers import find_thick_axis, resize_channels
from scipy import ndimage

from pipeline.core.geometry import Box, Grid, apply_affine, build_affine
from pipeline.core.volume import ArrayVolume
from pipeline.transforms import Resample

ORDERS = {"nearest": 0, "linear": 1, "cubic": 3}
FMA_TARGETS = ("AVX2", "AVX512")
IDENTITY = np.eye(3)


def create_volume(voxels, spacing=(1, 1, 1), role="image", direction=IDENTITY):
    """Return c, z, y, x `voxels` as a volume with the z, y, x `spacing`."""
    grid = Grid(voxels.shape[1:], build_affine(direction[:, ::-1] * spacing, (3, -7, 11)))
    return ArrayVolume(voxels, grid, role)


def resample_volume(volume, spacing=None, **options):
    """Apply `Resample` with a z, y, x `spacing`, by default with `align: edges`."""
    spacing = None if spacing is None else list(map(float, spacing[::-1]))
    transform = Resample(spacing=spacing, **({"align": "edges"} | options))
    return transform.apply(volume, create_context())


@pytest.mark.parametrize("seed", range(60))
def test_random_volume_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    voxels = rng.integers(-500, 500, (rng.integers(1, 3), *rng.integers(1, 24, 3)), np.int16)
    spacing, target_spacing = rng.choice([0.75, 1, 1.5, 2, 3, 5], (2, 3))
    interpolation, thick_axis_interpolation = list(ORDERS)[seed % 3], list(ORDERS)[seed % 2]
    view = resample_volume(
        create_volume(voxels, spacing),
        target_spacing,
        interpolation=interpolation,
        anisotropy_threshold=3,
        thick_axis_interpolation=thick_axis_interpolation,
    )
    shape = [max(1, round(length)) for length in spacing / target_spacing * voxels.shape[1:]]
    thick_axis = find_thick_axis([spacing, target_spacing])
    expected = resize_channels(
        voxels, shape, ORDERS[interpolation], thick_axis, ORDERS[thick_axis_interpolation]
    )
    assert_regions_match(view, expected, tolerance=1e-6)


@pytest.mark.parametrize("thick_axis", [None, 0, 1, 2])
def test_large_volume_is_read_in_slabs_and_tiles(thick_axis):
    voxels = np.random.default_rng(0).random((1, 90, 95, 100), np.float32)
    spacing = [4 if axis == thick_axis else 1 for axis in range(3)]
    options = {"interpolation": "cubic", "anisotropy_threshold": 3}
    view = resample_volume(create_volume(voxels, spacing), shape=[41, 37, 43], **options)
    assert_regions_match(view, resize_channels(voxels, (41, 37, 43), 3, thick_axis), 1e-6)
    view = resample_volume(create_volume(voxels, spacing), shape=[170, 240, 250], **options)
    box = Box((80, 100, 110), (90, 130, 140))
    np.testing.assert_array_equal(read_volume(view)[box.slices], view.read(box))


def test_memory_of_a_block_is_estimated_and_independent_of_the_volume():
    voxels = np.broadcast_to(np.arange(400, dtype=np.int16), (1, 500, 400, 400))
    view = resample_volume(create_volume(voxels), (2, 2, 2), interpolation="cubic")
    view.read(Box.from_shape((2, 2, 2)))  # This compiles the kernel.
    tracemalloc.start()
    view.read(Box.from_shape(view.block_shape, (64, 0, 0)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < view.estimate_read_bytes(view.block_shape) < 64 << 20


def test_nearest_selects_the_slices_of_scipy_and_nearest_exact_those_of_torch():
    mismatch_count = 0
    for source_length, length in itertools.product((1, 2, 12, 14, 26), range(1, 50)):
        indices = np.arange(source_length, dtype=np.float32).reshape(1, -1, 1, 1)
        volume, shape = create_volume(indices, (5, 1, 1)), [length, 1, 1]
        options = {"shape": shape, "anisotropy_threshold": 3}
        expected_by_interpolation = {
            "nearest": resize_channels(indices, shape, 0),
            "nearest-exact": torch.nn.functional.interpolate(
                torch.from_numpy(indices)[None], shape, mode="nearest-exact"
            )[0].numpy(),
        }
        mismatch_count += not np.array_equal(*expected_by_interpolation.values())
        for interpolation, expected in expected_by_interpolation.items():
            view = resample_volume(volume, thick_axis_interpolation=interpolation, **options)
            # Without fused multiply-add, torch rounds a few ties differently.
            if interpolation == "nearest" or torch.backends.cpu.get_cpu_capability() in FMA_TARGETS:
                np.testing.assert_array_equal(read_volume(view), expected)
    assert mismatch_count


def test_label_map_uses_the_slices_of_its_image():
    labels = np.random.default_rng(0).integers(0, 5, (1, 14, 9, 8), np.uint8)
    options = {"interpolation": "cubic", "anisotropy_threshold": 3}
    view = resample_volume(create_volume(labels, (5, 1, 1), "label"), (3, 0.7, 2), **options)
    assert view.dtype == np.uint8
    assert_regions_match(view, resize_channels(labels, (23, 13, 4), 0), tolerance=0)


def test_edges_are_preserved_and_halves_round_to_even_on_an_oblique_grid():
    direction = OBLIQUE_GEOMETRY["direction"]
    volume = create_volume(np.zeros((1, 5, 7, 9), np.float32), (1, 1, 1), direction=direction)
    grid = resample_volume(volume, (2, 2, 2)).grid
    assert grid.shape == (2, 4, 4)
    edges = [
        apply_affine(affine, [[-0.5] * 3, np.subtract(shape, 0.5)])
        for affine, shape in ((grid.affine, grid.shape), (volume.grid.affine, volume.grid.shape))
    ]
    np.testing.assert_allclose(*edges)
    assert resample_volume(volume, (1.01, 0, 0.99)) is volume


def test_cubic_interpolation_with_the_center_preserved():
    voxels = np.random.default_rng(0).random((1, 9, 10, 11), np.float32)
    view = resample_volume(
        create_volume(voxels), (0.7, 1.3, 2), align="center", interpolation="cubic"
    )
    np.testing.assert_allclose(view.grid.spacing, (0.7, 1.3, 2))
    index_map = view.grid.compute_index_map(view.source.grid)
    expected = ndimage.affine_transform(
        voxels[0], index_map, output_shape=view.grid.shape, mode="nearest"
    )
    assert_regions_match(view, expected.clip(voxels.min(), voxels.max())[None], tolerance=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"like": "CT", "interpolation": "cubic"}, "need spacing or shape"),
        ({"spacing": 1, "thick_axis_interpolation": "linear"}, "requires `anisotropy_threshold`"),
        ({"spacing": 1, "anisotropy_threshold": -1}, "must be >= 0, got -1"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        Resample(**options)
