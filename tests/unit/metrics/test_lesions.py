"""Lesion-wise detection follows its matching rule, and equals a dense implementation."""

import numpy as np
import pytest
from scipy import ndimage, optimize

from pipeline.core.geometry import Grid
from pipeline.core.volume import ArrayVolume
from pipeline.metrics.base import VolumePair
from pipeline.metrics.lesions import count_detections


def create_pair(*label_maps):
    grid = Grid(label_maps[0].shape, np.eye(4))
    return VolumePair(*(ArrayVolume(labels[None], grid, "label") for labels in label_maps))


def list_lesion_masks(mask):
    components, lesion_count = ndimage.label(mask, np.ones((3, 3, 3)))
    return components.ravel() == np.arange(1, lesion_count + 1)[:, None]


@pytest.mark.parametrize(
    ("prediction", "reference", "expected_counts"),
    [
        pytest.param("10000000000", "11111111110", (1, 0, 0), id="IoU of 0.1"),
        pytest.param("10000000000", "11111111111", (0, 1, 1), id="IoU below 0.1"),
        pytest.param("11111", "11011", (1, 0, 1), id="merged lesions"),
        pytest.param("11011", "11111", (1, 1, 0), id="split lesion"),
        pytest.param("10111111", "11111101", (2, 0, 0), id="greedy matching finds one pair"),
        pytest.param("22200", "11100", (0, 0, 1), id="other label"),
        pytest.param("10100", "00000", (0, 2, 0), id="empty reference"),
    ],
)
def test_matching_rule(prediction, reference, expected_counts):
    label_maps = (np.array([[list(row)]], np.uint8) for row in (prediction, reference))
    assert count_detections(create_pair(*label_maps), [1]) == {1: expected_counts}


@pytest.mark.parametrize("seed", range(3))
def test_counts_equal_dense_assignment(seed):
    rng, shape = np.random.default_rng(seed), (14, 15, 16)
    reference, noise = rng.choice(3, (2, *shape), p=[0.86, 0.07, 0.07])
    prediction = np.where(rng.random(shape) < 0.4, noise, reference)
    for label, counts in count_detections(create_pair(prediction, reference), [1, 2]).items():
        predicted, expected = (
            list_lesion_masks(labels == label) for labels in (prediction, reference)
        )
        intersections = predicted.astype(float) @ expected.T
        unions = predicted.sum(axis=1)[:, None] + expected.sum(axis=1) - intersections
        can_match = intersections / unions >= 0.1
        match_count = can_match[optimize.linear_sum_assignment(can_match, maximize=True)].sum()
        assert counts == (match_count, len(predicted) - match_count, len(expected) - match_count)
