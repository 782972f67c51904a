"""Nearest-neighbor distances equal the minimum over all pairs of points."""

import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pipeline.core.geometry import Grid, build_affine
from pipeline.metrics.distances import NearestPointSearch, encode_points


@pytest.mark.parametrize("max_distance", [0.01, 1.01, 2.51, math.inf])
@pytest.mark.parametrize(
    "linear_map",
    [
        np.eye(3),
        np.diag([9, 4, 0.2]),
        np.diag([0.3, 0.5, 5]),
        [[1, 0, 0], [2.7, 0.9, 0], [0, 0, 2]],
    ],
    ids=["isotropic", "fine x", "fine z", "sheared"],
)
def test_distances_equal_pairwise_minimum(linear_map, max_distance):
    grid = Grid((9, 7, 8), build_affine(linear_map, 100))
    masks = np.random.default_rng(0).random((2, *np.add(grid.shape, 1))) < 0.08
    pair_distances = cdist(*(np.argwhere(mask) @ np.transpose(linear_map) for mask in masks))
    pair_distances[pair_distances > max_distance] = np.inf
    points = (encode_points(np.nonzero(mask), grid) for mask in masks)
    first, second = NearestPointSearch(grid, max_distance).compute_distances(*points)
    np.testing.assert_allclose(first, pair_distances.min(axis=1))
    np.testing.assert_allclose(second, pair_distances.min(axis=0))
