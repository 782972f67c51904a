"""Slab-wise connected components equal those of SciPy on the full array."""

import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

from pipeline.core.components import ConnectedComponents
from pipeline.core.geometry import Grid
from pipeline.core.volume import ArrayVolume


def find_components(labels, plane_count):
    volume = ArrayVolume(labels[None], Grid(labels.shape, np.eye(4)), "label")
    return ConnectedComponents(volume, plane_count * labels[0].size)


def label_with_scipy(labels):
    """Return the components of all labels, numbered in the raster order of their first voxels."""
    components = np.zeros(labels.shape, int)
    for label in np.unique(labels[labels != 0]):
        label_components = ndimage.label(labels == label, np.ones((3, 3, 3)))[0]
        components += np.where(label_components, label_components + components.max(), 0)
    order = dict.fromkeys([0, *components.ravel().tolist()])
    return np.argsort(list(order))[components]


def create_labels(seed, shape, density):
    probabilities = [1 - density, density / 2, density / 2]
    return np.random.default_rng(seed).choice(np.int16([0, -3, 900]), shape, p=probabilities)


@pytest.mark.parametrize("plane_count", [1, 4, 100])
@pytest.mark.parametrize("density", [0, 0.02, 0.2, 1])
@pytest.mark.parametrize("shape", [(13, 14, 15), (1, 20, 20), (30, 1, 2)])
def test_components_and_intersections_equal_scipy(shape, density, plane_count):
    labels, other_labels = create_labels(0, shape, density), create_labels(1, shape, 0.3)
    expected, other_expected = label_with_scipy(labels), label_with_scipy(other_labels)
    components = find_components(labels, plane_count)
    slabs = [components.read_slab(index) for index in range(len(components.slabs))]
    np.testing.assert_array_equal(np.concatenate(slabs), expected)
    np.testing.assert_array_equal(components.labels[expected], labels)
    assert components.voxel_counts.tolist() == [0, *np.bincount(expected.ravel())[1:]]
    for index, slab in enumerate(slabs):
        assert set(components.list_slab_components(index)) == set(slab[slab != 0])

    expected_counts = np.zeros((expected.max() + 1, other_expected.max() + 1), int)
    np.add.at(expected_counts, (expected, other_expected), (labels != 0) & (other_labels != 0))
    actual_counts = components.count_shared_voxels(find_components(other_labels, plane_count))
    np.testing.assert_array_equal(actual_counts.toarray(), expected_counts)


def test_memory_is_a_fraction_of_the_volume():
    labels = np.zeros((256, 256, 256), np.uint8)
    labels[10:-10, 20:90, 30:200] = 1
    find_components(labels[:12], 4)  # The first call imports SciPy's modules.
    tracemalloc.start()
    components = find_components(labels, 4)
    voxel_count = components.count_shared_voxels(components).sum()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert voxel_count == labels.sum()
    assert peak_bytes < labels.nbytes / 4
