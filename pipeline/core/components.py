"""The connected components of a label map, computed slab by slab in bounded memory.

A *run* is a maximal sequence of voxels along x with one non-zero label. Working on runs makes the
cost independent of the number of labels. A *fragment* is a connected component of a single slab.
"""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph"]

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from pipeline.core.geometry import compute_block_shape
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume


class _Runs(NamedTuple):
    """The runs of an array in raster order. Indices are flat, in the array padded by one voxel."""

    starts: Array
    stops: Array
    labels: Array
    fragments: Array
    """The fragment of each run. Fragments are numbered from 0, in raster order."""


class ConnectedComponents:
    """The connected components of each non-zero label of a label map.

    Component 0 is the background. The others are numbered in the raster order of their first
    voxels, regardless of `slab_voxels`. Only one slab is in memory at a time.

    Args:
        label_map: A volume with one channel. A slab must not change before it is read again.
        slab_voxels: The number of voxels in a slab, which has at least one plane.
        has_diagonals: Whether a voxel has 26 neighbors, or only the 6 with which it shares a face.

    Attributes:
        slabs: The boxes of consecutive z planes that cover the volume.
        labels: The label of each component.
        voxel_counts: The size of each component. It is 0 for the background.
    """

    def __init__(
        self, label_map: Volume, slab_voxels: int = 1 << 21, has_diagonals: bool = True
    ) -> None:
        self._has_diagonals = has_diagonals
        self._label_map, shape = label_map, label_map.grid.shape
        slab_shape = compute_block_shape(shape, (1, *shape[1:]), slab_voxels)
        self.slabs = list(label_map.grid.box.iter_tiles(slab_shape))
        # Fragment 0 is the background. The fragments of slab i are numbered from offsets[i].
        self._offsets = [1]
        labels, voxel_counts = [np.zeros(1, np.int64)], [np.zeros(1)]
        edges, last_plane, last_fragments = [np.zeros((2, 0), np.int64)], None, np.zeros(0, int)
        for slab in self.slabs:
            runs = _find_runs(voxels := label_map.read(slab)[0], has_diagonals)
            fragments = runs.fragments + self._offsets[-1]
            planes = runs.starts // ((shape[1] + 2) * (shape[2] + 2)) - 1
            if last_plane is not None and len(last_fragments):
                # The runs of these two planes are in the same order as in their slabs.
                boundary_fragments = np.concatenate([last_fragments, fragments[planes == 0]])
                _, _, _, run_edges = _connect_runs(np.stack([last_plane, voxels[0]]), has_diagonals)
                edges.append(_drop_repeated_edges(boundary_fragments[run_edges]))
            last_plane, last_fragments = voxels[-1], fragments[planes == len(voxels) - 1]
            voxel_counts.append(np.bincount(runs.fragments, runs.stops - runs.starts))
            labels.append(np.zeros(len(voxel_counts[-1]), np.int64))
            labels[-1][runs.fragments] = runs.labels
            self._offsets.append(self._offsets[-1] + len(labels[-1]))
        self._cached_runs = runs if len(self.slabs) == 1 else None
        self._components = _label_graph(np.concatenate(edges, axis=1), self._offsets[-1])
        sizes = np.bincount(self._components, np.concatenate(voxel_counts))
        self.voxel_counts: Array = sizes.astype(np.int64)
        self.labels: Array = np.zeros(len(sizes), np.int64)
        self.labels[self._components] = np.concatenate(labels)

    def list_slab_components(self, slab_index: int) -> Array:
        """Return the component of each fragment of a slab, without reading the slab."""
        return self._components[self._offsets[slab_index] : self._offsets[slab_index + 1]]

    def read_slab(self, slab_index: int) -> Array:
        """Return the component of each voxel of a slab, with the axes z, y, x."""
        padded_shape = self.slabs[slab_index].add_halo((1, 1, 1)).shape
        starts, components = self._read_segments(slab_index)
        lengths = np.diff(starts, append=np.prod(padded_shape))
        return np.repeat(components, lengths).reshape(padded_shape)[1:-1, 1:-1, 1:-1]

    def count_shared_voxels(self, other: "ConnectedComponents") -> "coo_array":
        """Return the size of the intersection of each component with each component of `other`.

        Both must have the same slabs. The row and the column of the background are empty.
        """
        assert self.slabs == other.slabs, "the components have different slabs"
        shape = len(self.labels), len(other.labels)
        voxel_counts = csr_array(shape, dtype=np.int64)
        for slab_index in self._iter_foreground_slabs(other):
            segments = self._read_segments(slab_index), other._read_segments(slab_index)
            # A stable sort merges two sorted arrays in linear time. Duplicates have a length of 0.
            starts = np.sort(np.concatenate([starts for starts, _ in segments]), kind="stable")
            rows, columns = (
                components[np.searchsorted(segment_starts, starts[:-1], "right") - 1]
                for segment_starts, components in segments
            )
            lengths = np.diff(starts) * ((rows != 0) & (columns != 0))
            voxel_counts = voxel_counts + csr_array((lengths, (rows, columns)), shape, np.int64)
        voxel_counts.eliminate_zeros()
        return voxel_counts.tocoo()

    def _iter_foreground_slabs(self, other: "ConnectedComponents") -> Iterator[int]:
        for index in range(len(self.slabs)):
            if len(self.list_slab_components(index)) and len(other.list_slab_components(index)):
                yield index

    def _read_segments(self, slab_index: int) -> tuple[Array, Array]:
        """Return the start and the component of the runs of a slab and of the gaps around them."""
        slab = self.slabs[slab_index]
        runs = self._cached_runs or _find_runs(self._label_map.read(slab)[0], self._has_diagonals)
        starts = np.zeros(2 * len(runs.starts) + 1, np.int64)
        starts[1::2], starts[2::2] = runs.starts, runs.stops
        components = np.zeros(len(starts), self._components.dtype)
        components[1::2] = self.list_slab_components(slab_index)[runs.fragments]
        return starts, components


def _find_runs(voxels: Array, has_diagonals: bool) -> _Runs:
    starts, stops, labels, edges = _connect_runs(voxels, has_diagonals)
    return _Runs(starts, stops, labels, _label_graph(edges, len(starts)).astype(np.int64))


def _connect_runs(voxels: Array, has_diagonals: bool) -> tuple[Array, Array, Array, Array]:
    """Return the starts, stops and labels of the runs, and a 2 x n array of adjacent runs."""
    padded_voxels = np.pad(voxels, 1)
    (_, height, width), flat_voxels = padded_voxels.shape, padded_voxels.ravel()
    transitions = np.flatnonzero(flat_voxels[1:] != flat_voxels[:-1]) + 1
    indices = np.flatnonzero(flat_voxels[transitions])
    starts, stops = transitions[indices], transitions[indices + 1]
    labels, edges = flat_voxels[starts], []
    for z, y in set(itertools.product((-1, 0, 1), repeat=2)) - {(0, 0)}:
        if z and y and not has_diagonals:
            continue
        # If two runs are adjacent, the earlier one along x includes the x of the later one's start,
        # or is diagonal to it and ends directly before it.
        neighbors = starts + (z * height + y) * width
        if has_diagonals:
            neighbors -= flat_voxels[neighbors] != labels
        sources = np.flatnonzero(flat_voxels[neighbors] == labels)
        targets = np.searchsorted(starts, neighbors[sources], "right") - 1
        edges.append(np.array([sources, targets], np.int32))
    return starts, stops, labels, np.concatenate(edges, axis=1)


def _drop_repeated_edges(edges: Array) -> Array:
    """Return the distinct edges that connect two different nodes."""
    edges = edges[:, edges[0] != edges[1]]
    edges = edges[:, np.lexsort(edges)]
    return np.asarray(edges[:, np.diff(edges, prepend=-1).any(axis=0)])


def _label_graph(edges: Array, node_count: int) -> Array:
    """Return the connected component of each node, numbered in the order of their first nodes."""
    graph = coo_array((np.ones(edges.shape[1], bool), (edges[0], edges[1])), (node_count,) * 2)
    return connected_components(graph, directed=False)[1]
