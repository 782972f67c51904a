"""The placement of windows, the blending of their outputs, and the skipping of background."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from .volumes import Array, Record

Slices = tuple[slice, ...]
_MIN_FOREGROUND_PROBABILITY, _MAX_CELL_COUNT = 0.1, 1 << 22
_FIRST_PASS_SETTINGS = {
    "placement": "even",
    "overlap": [0] * 3,
    "weights": "constant",
    "min_weight": 0,
}


class WindowPlan(NamedTuple):
    """The start indices of the windows on each axis, and the weight of each voxel of a window."""

    starts: Sequence[Sequence[int]]
    weights: Array


def plan_windows(settings: Record, shape: Sequence[int], patch: Sequence[int]) -> WindowPlan:
    """Return the windows that cover a volume of `shape`."""
    overlaps = [round(n * fraction) for n, fraction in zip(patch, settings["overlap"], strict=True)]
    lengths, counts = patch, []
    if settings["placement"] == "fewest_voxels":
        lengths, counts = _minimize_voxels(settings, shape, patch, overlaps)
    starts, profiles = [], []
    for axis, (extent, length) in enumerate(zip(shape, lengths, strict=True)):
        stride = max(1, length * (1 - settings["overlap"][axis]))
        last_start = extent - length if extent > length else -((length - extent) // 2)
        if settings["placement"] == "fixed_stride" or last_start <= 0:
            starts.append([*range(0, last_start, int(stride)), last_start])
        else:
            count = counts[axis] if counts else 1 + math.ceil(last_start / stride)
            starts.append(np.linspace(0, last_start, count).round().astype(int).tolist())
        profiles.append(_compute_profile(settings["weights"], length, overlaps[axis]))
    weights = np.maximum(reduce(np.multiply.outer, profiles), settings["min_weight"])
    return WindowPlan(starts, weights.astype(np.float32))


def _compute_profile(name: str, length: int, overlap: int) -> Array:
    """Return the weights along one axis of a window."""
    indices = np.arange(length)
    ramp = np.minimum((np.minimum(indices, indices[::-1]) + 0.5) / max(overlap, 0.5), 1)
    profiles: dict[str, Array] = {
        "constant": np.ones(length),
        "gaussian": np.exp(-32 * ((indices - (length - 1) / 2) / length) ** 2),
        "voxel_centered_gaussian": np.exp(-32 * ((indices - length // 2) / length) ** 2),
        "ramp": ramp**2,
        "step": np.where(ramp < 0.5, 1e-7, 1),
    }
    return profiles[name]


def _minimize_voxels(
    settings: Record, shape: Sequence[int], patch: Sequence[int], overlaps: Sequence[int]
) -> tuple[Any, ...]:
    """Return the lengths and the counts of the windows that have the fewest voxels in total."""
    axis_options = map(_list_axis_options, shape, patch, overlaps, settings["size_increments"])
    options = (tuple(zip(*axes, strict=True)) for axes in itertools.product(*axis_options))
    max_voxels = max(settings["max_voxels"], math.prod(patch))
    return min(
        (option for option in options if math.prod(option[0]) <= max_voxels),
        key=lambda option: math.prod(option[0]) * math.prod(option[1]),
    )


def _list_axis_options(
    extent: int, patch_length: int, overlap: int, increment: int
) -> list[tuple[int, int]]:
    """Return each window length on one axis, with the number of windows that it needs."""
    max_length = max(patch_length, extent + increment - 1) if increment else patch_length
    lengths = range(patch_length, max_length + 1, max(1, increment))
    return [(n, max(1, math.ceil((extent - overlap) / (n - overlap)))) for n in lengths]


class CellMask:
    """The cells of a volume that may contain foreground. Initially, these are all cells."""

    def __init__(self, shape: Sequence[int], patch: Sequence[int]) -> None:
        self._shape, self._patch = shape, patch
        self._cell_shape = np.minimum(np.maximum(np.array(patch) // 4, 4), patch)
        while math.prod(shape) > _MAX_CELL_COUNT * self._cell_shape.prod():
            self._cell_shape *= 2
        self._is_marked: Array = np.ones(-(-np.array(shape) // self._cell_shape), bool)

    def mark_body(self, is_body: Array) -> None:
        """Mark the cells with a voxel of `is_body`, and the cells between two of those."""
        if (cells := self._reduce_to_cells(is_body)).any():
            self._is_marked = cells.copy()
            for axis in range(3):
                has_successor = np.flip(np.logical_or.accumulate(np.flip(cells, axis), axis), axis)
                self._is_marked |= np.logical_or.accumulate(cells, axis) & has_successor

    def mark_foreground(self, predict_foreground: Callable[[Sequence[int]], Array]) -> None:
        """Mark the cells in which a first pass over the marked cells finds foreground.

        `predict_foreground` returns the z, y, x probabilities for the start of a patch.
        """
        plan = plan_windows(_FIRST_PASS_SETTINGS, self._shape, self._patch)
        is_foreground = np.zeros(self._shape, bool)
        for start in self.iter_windows(plan, "core"):
            slices, window_slices = intersect_window(start, self._patch, self._shape)
            probabilities = predict_foreground(start)[window_slices]
            is_foreground[slices] |= probabilities > _MIN_FOREGROUND_PROBABILITY
        self._is_marked = self._reduce_to_cells(is_foreground)

    def iter_windows(self, plan: WindowPlan, selection: str) -> Iterator[tuple[int, ...]]:
        """Yield the start of each window whose `selection`, core or extent, has a marked cell."""
        axes = []
        for starts, length, step in zip(
            plan.starts, plan.weights.shape, self._cell_shape, strict=True
        ):
            ranges = [(start, start + length) for start in starts]
            if selection == "core":
                midpoints = [(a + b + length) // 2 for a, b in itertools.pairwise(starts)]
                ranges = list(itertools.pairwise([0, *midpoints, starts[-1] + length]))
            cells = [slice(max(0, start) // step, -(-stop // step)) for start, stop in ranges]
            axes.append(list(zip(starts, cells, strict=True)))
        for window in itertools.product(*axes):
            start, cell_slices = zip(*window, strict=True)
            if self._is_marked[cell_slices].any():
                yield start

    def find_predicted_voxels(self) -> Array:
        """Return whether each voxel is in a marked cell or in a neighbor of one."""
        indices = (
            np.arange(n) // step for n, step in zip(self._shape, self._cell_shape, strict=True)
        )
        mask = ndimage.binary_dilation(self._is_marked, np.ones((3, 3, 3), bool))
        return np.asarray(mask[np.ix_(*indices)])

    def _reduce_to_cells(self, mask: Array) -> Array:
        for axis, step in enumerate(self._cell_shape):
            mask = np.logical_or.reduceat(mask, np.arange(0, mask.shape[axis], step), axis)
        return mask


def intersect_window(
    start: Sequence[int], window_shape: Sequence[int], shape: Sequence[int]
) -> tuple[Slices, Slices]:
    """Return the part of a window inside a volume, as slices of the volume and of the window."""
    lower, upper = np.maximum(start, 0), np.minimum(np.add(start, window_shape), shape)
    return tuple(map(slice, lower, upper)), tuple(map(slice, lower - start, upper - start))
