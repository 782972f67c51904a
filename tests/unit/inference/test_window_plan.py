"""Tests of the sizes, positions and weights of planned windows, and of the cells that mask them."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from pipeline.core.geometry import Box
from pipeline.inference.foreground import CellMap, find_body
from pipeline.inference.window_plan import ManualWindows, plan_windows
from pipeline.models.model_file import WindowSettings

CPU = torch.device("cpu")


def count_windows(extent, length, overlap):
    return next(n for n in itertools.count(1) if n * length - (n - 1) * overlap >= extent)


@pytest.mark.parametrize("seed", range(20))
def test_windows_cover_the_case_with_the_least_work(seed):
    random_generator = np.random.default_rng(seed)
    shape = tuple(random_generator.integers(1, 50, 3).tolist())
    patch_shape = tuple(random_generator.choice([1, 8, 16], 3).tolist())
    multiples = [int(random_generator.choice([0, 4])) * (length > 1) for length in patch_shape]
    fraction, max_voxels = random_generator.choice([0, 0.125, 0.5]), 12_000
    settings = WindowSettings(
        overlap=[fraction] * 3, max_voxels=max_voxels, size_multiples=multiples
    )
    plan = plan_windows(settings, shape, patch_shape)

    overlaps = [int(fraction * length) for length in patch_shape]
    lengths = [range(n, 60, m) if m else [n] for n, m in zip(patch_shape, multiples, strict=True)]
    assert plan.count_voxels() == min(
        math.prod(window) * math.prod(map(count_windows, shape, window, overlaps))
        for window in itertools.product(*lengths)
        if math.prod(window) <= max_voxels
    )
    for starts, length, overlap in zip(plan.starts, plan.window_shape, overlaps, strict=True):
        assert all(np.diff(starts) <= length - overlap)
    assert plan.create_layout(None, CPU).sum_weights(Box.from_shape(shape)).min() > 0


def test_masked_layout_predicts_the_foreground_and_its_neighbors_only():
    shape, patch_shape = (40, 50, 45), (16, 16, 16)
    labels = np.zeros(shape)
    labels[3:9, 30:33, 41:] = labels[25, 8, 20] = 1
    foreground = CellMap.from_maxima([(Box.from_shape(shape), labels)], shape, patch_shape)
    plan = plan_windows(WindowSettings(overlap=[0.25] * 3), shape, patch_shape)
    layout = plan.create_layout(foreground.apply_threshold(0), CPU)
    is_predicted = layout.sum_weights(Box.from_shape(shape)).numpy() > 0
    assert is_predicted[ndimage.maximum_filter(labels, 5) > 0].all()
    assert not is_predicted[ndimage.maximum_filter(labels, 15) == 0].any()
    assert len(list(layout.iter_windows(Box.from_shape(shape)))) <= 8 < len(plan.list_windows())


def test_first_pass_alone_preserves_the_weights_of_half_overlapping_patches_in_the_foreground():
    box, patch_shape = Box.from_shape((40, 50, 45)), (16, 16, 16)
    labels = np.zeros(box.shape)
    labels[3:9, 30:33, 41:] = labels[25, 8, 20] = 1
    foreground = CellMap.from_maxima([(box, labels)], box.shape, patch_shape).apply_threshold(0)
    plan = plan_windows(WindowSettings(overlap=None, has_first_pass=True), box.shape, patch_shape)
    full_plan = plan_windows(ManualWindows(), box.shape, patch_shape)
    actual = plan.create_layout(foreground, CPU).sum_weights(box)
    expected = full_plan.create_layout(None, CPU).sum_weights(box)
    np.testing.assert_array_equal(actual[labels > 0], expected[labels > 0])
    assert plan.count_voxels(foreground) < full_plan.count_voxels() / 4


def test_cell_maxima_do_not_depend_on_the_blocks():
    values = np.random.default_rng(0).normal(size=(9, 22, 31)).astype(np.float32)
    blocks = [
        (box, values[box.slices]) for box in Box.from_shape(values.shape).iter_tiles((4, 7, 9))
    ]
    cell_map = CellMap.from_maxima(blocks, values.shape, (1, 16, 24))
    assert cell_map.cell_shape == (1, 4, 6)
    for z, y, x in np.ndindex(9, 6, 6):
        assert cell_map.values[z, y, x] == values[z, 4 * y : 4 * y + 4, 6 * x : 6 * x + 6].max()


def test_dilation_equals_scipy():
    mask = np.random.default_rng(0).random((7, 9, 8)) > 0.97
    expected_mask = ndimage.binary_dilation(mask, np.ones((3, 3, 3)))
    np.testing.assert_array_equal(CellMap((1, 1, 1), mask).dilate_mask().values, expected_mask)


def test_body_includes_its_cavities_and_nan():
    intensities = np.full((8, 12, 12), -1000.0)
    intensities[:, 2:10, 3:9] = 40
    expected_mask = intensities > 0
    intensities[:, 4:8, 5:7] = -1000  # This cavity is open at both ends.
    intensities[0, 0, 0], expected_mask[0, 0, 0] = np.nan, True
    body = find_body(CellMap((1, 1, 1), intensities), -500)
    np.testing.assert_array_equal(body.values, expected_mask)


def test_scan_below_the_body_threshold_is_not_skipped():
    assert find_body(CellMap((1, 1, 1), np.zeros((3, 4, 5))), 10).values.all()
