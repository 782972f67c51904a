"""The blending of overlapping windows in bounded memory, on the device of the network."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.core.geometry import Box, Grid, Shape, Slices
from pipeline.inference.tensor_cache import SpillingTensorCache
from pipeline.models.tiling import WindowLayout

# With so few channels, broadcasting over those of a channels-last tensor does not vectorize.
_MAX_UNVECTORIZED_CHANNELS = 7

CellConverter = Callable[[Tensor, Box], Tensor]
"""Converts the blended c, z, y, x values of a box, voxel by voxel."""


class _Overlap(NamedTuple):
    """The intersection of a cell and a box, as slices relative to each."""

    cell: Shape
    cell_slices: Slices
    box_slices: Slices


def _intersect_intervals(
    boundaries: Sequence[int], start: int, stop: int
) -> list[tuple[int, slice, slice]]:
    """Return the fields of `_Overlap` on one axis, for each cell that a range intersects."""
    overlaps = []
    for index, (cell_start, cell_stop) in enumerate(itertools.pairwise(boundaries)):
        if (lower := max(start, cell_start)) < (upper := min(stop, cell_stop)):
            cell_slice = slice(lower - cell_start, upper - cell_start)
            overlaps.append((index, cell_slice, slice(lower - start, upper - start)))
    return overlaps


class _ReadSchedule:
    """The cells that a sequence of reads needs, and the read at which each window runs.

    Cells partition the grid. A cell is identified by its index on each axis.

    Attributes:
        boxes: The box of each read that intersects a window, by the index of the read.
        reads_by_cell: The indices of the reads that intersect each cell, in ascending order.
    """

    def __init__(self, layout: WindowLayout, boxes: Sequence[Box]) -> None:
        self._layout, self._read_count = layout, len(boxes)
        self.boxes = {
            read_index: box
            for read_index, box in enumerate(boxes)
            if box.voxel_count and any(layout.iter_windows(box))
        }
        # Reads without a window also bound cells, or one cell could span a large skipped region.
        nonempty_boxes = [box for box in boxes if box.voxel_count]
        self._boundaries = [self._select_boundaries(axis, nonempty_boxes) for axis in range(3)]
        # Windows share their ranges on each axis. Uncached, they dominate for small windows.
        self._intersectors = [
            cache(partial(_intersect_intervals, bounds)) for bounds in self._boundaries
        ]
        self.reads_by_cell = defaultdict[Shape, list[int]](list)
        for read_index, box in self.boxes.items():
            for cell, _, _ in self.iter_overlaps(box):
                self.reads_by_cell[cell].append(read_index)
        cell_counts = [max(0, len(boundaries) - 1) for boundaries in self._boundaries]
        self._first_reads = np.full(cell_counts, self._read_count)
        for cell, read_indices in self.reads_by_cell.items():
            self._first_reads[cell] = read_indices[0]

    def iter_overlaps(self, box: Box) -> Iterator[_Overlap]:
        """Yield the intersection of `box` with each cell."""
        for axis_overlaps in itertools.product(*self._intersect_axes(box)):
            cell, cell_slices, box_slices = zip(*axis_overlaps, strict=True)
            yield _Overlap(cell, (..., *cell_slices), (..., *box_slices))

    def get_cell_box(self, cell: Shape) -> Box:
        (z, y, x), (z_bounds, y_bounds, x_bounds) = cell, self._boundaries
        start = z_bounds[z], y_bounds[y], x_bounds[x]
        return Box(start, (z_bounds[z + 1], y_bounds[y + 1], x_bounds[x + 1]))

    def find_first_read(self, window: Box) -> int:
        """Return the index of the first read of a cell that `window` intersects."""
        z, y, x = (slice(cells[0][0], cells[-1][0] + 1) for cells in self._intersect_axes(window))
        return int(self._first_reads[z, y, x].min())

    def iter_windows(self) -> Iterator[tuple[int, Box]]:
        """Yield each required window once, with its first read, in the order of the reads."""
        for read_index, box in self.boxes.items():
            cells = [overlap.cell for overlap in self.iter_overlaps(box)]
            cover = Box(self.get_cell_box(cells[0]).start, self.get_cell_box(cells[-1]).stop)
            for window in self._layout.iter_windows(cover):
                if self.find_first_read(window) == read_index:
                    yield read_index, window

    def _intersect_axes(self, box: Box) -> Iterator[list[tuple[int, slice, slice]]]:
        return map(operator.call, self._intersectors, box.start, box.stop)

    def _select_boundaries(self, axis: int, boxes: Sequence[Box]) -> list[int]:
        """Return the boundaries of the cells on `axis`.

        Cells end where reads end, so that a read runs no window earlier than necessary. They also
        end where the windows of a read end, so that only the overlap remains in the cache.
        """
        if not boxes:
            return []
        starts, stops = self._layout.starts[axis], sorted({box.stop[axis] for box in boxes})
        min_length = max(box.shape[axis] for box in boxes) // 3  # Oblique reads end at any index.
        boundaries, window_stops = [min(box.start[axis] for box in boxes)], set()
        for stop in stops[:-1]:
            if stop - boundaries[-1] >= min_length or stop in starts:
                boundaries.append(stop)
                last_start = max((start for start in starts if start < stop), default=stop)
                window_stops.add(min(last_start + self._layout.window_shape[axis], stops[-1]))
        boundaries += [stop for stop in window_stops if stop > boundaries[0]]
        return sorted({*boundaries, stops[-1]})


class SlidingWindowAggregator:
    """Blends the outputs of overlapping windows for one sequence of reads.

    Each window runs once, in the batch of the first read that needs it. The weighted sums are
    accumulated in cells. The first read of a cell completes it, and only the regions that later
    reads need remain in the cache. Blending waits for the device only if the cache spills.

    Args:
        grid: The grid of the network's input.
        channel_count: The number of output channels.
        layout: The windows and their weights, on the device of the network's outputs.
        predict_windows: Returns the network's outputs for a batch of windows, in any float dtype.
        batch_size: The number of windows in every batch but the last.
        cache: The cache for the cells, which several aggregators may share.
    """

    def __init__(
        self,
        grid: Grid,
        channel_count: int,
        layout: WindowLayout,
        predict_windows: Callable[[Sequence[Box]], Tensor],
        batch_size: int,
        cache: SpillingTensorCache,
    ) -> None:
        self.grid, self.layout, self._channel_count = grid, layout, channel_count
        self._predict_windows, self._batch_size, self._cache = predict_windows, batch_size, cache
        self._schedule = _ReadSchedule(layout, [])
        # For each incomplete cell, the reads at which it is accessed, in descending order.
        self._pending_uses: dict[Shape, list[int]] = {}

    def read_boxes(
        self, boxes: Sequence[Box], fill_values: Tensor, convert_cell: CellConverter
    ) -> Iterator[Tensor | None]:
        """Yield the blended output in each box, or None if no window intersects the box.

        Args:
            boxes: The boxes to read, which must be inside the grid. They may overlap.
            fill_values: The c, 1, 1, 1 output at voxels where the sum of the weights is 0.
            convert_cell: Is applied to the blended output, but not to `fill_values`.

        Yields:
            A float32 tensor with the axes c, z, y, x, in the memory order z, c, y, x. That order is
            fast both to copy from channels-last cells and to reduce over the channels.
        """
        self._schedule = _ReadSchedule(self.layout, boxes)
        batches = itertools.batched(self._schedule.iter_windows(), self._batch_size)
        batch = next(batches, None)
        for read_index in range(len(boxes)):
            while batch and batch[0][0] <= read_index:
                self._run_batch([window for _, window in batch])
                batch = next(batches, None)
            is_predicted = read_index in self._schedule.boxes
            yield self._read_box(read_index, fill_values, convert_cell) if is_predicted else None

    def add_window(self, window: Box, output: Tensor) -> None:
        """Add the weighted `output` of `window` to each of its cells that will be read."""
        is_channels_last = output.stride(0) == 1
        weights = self._channels_last_weights if is_channels_last else self.layout.weights
        for cell, cell_slices, window_slices in self._schedule.iter_overlaps(window):
            if cell not in self._schedule.reads_by_cell:
                continue
            if (sums := self._cache.pop((self, cell))) is None:
                sums = self._create_cell(cell, is_channels_last)
            sums[cell_slices].addcmul_(output[window_slices], weights[window_slices])
            self._pending_uses[cell].pop()
            self._cache.put((self, cell), sums, next_use=self._pending_uses[cell][-1])

    @cached_property
    def _channels_last_weights(self) -> Tensor:
        if self._channel_count > _MAX_UNVECTORIZED_CHANNELS:
            return self.layout.weights
        return torch.stack([self.layout.weights] * self._channel_count, -1).movedim(-1, 0)

    def _run_batch(self, windows: Sequence[Box]) -> None:
        for window, output in zip(windows, self._predict_windows(windows), strict=True):
            self.add_window(window, output)

    def _create_cell(self, cell: Shape, is_channels_last: bool) -> Tensor:
        box, first_read = self._schedule.get_cell_box(cell), self._schedule.reads_by_cell[cell][0]
        window_uses = map(self._schedule.find_first_read, self.layout.iter_windows(box))
        self._pending_uses[cell] = sorted([first_read, *window_uses], reverse=True)
        memory_order = (1, 2, 3, 0) if is_channels_last else (0, 1, 2, 3)
        return self._allocate_values(box, memory_order).zero_()

    def _allocate_values(self, box: Box, memory_order: Shape) -> Tensor:
        shape, device = (self._channel_count, *box.shape), self.layout.weights.device
        return torch.empty_permuted(shape, memory_order, dtype=torch.float32, device=device)

    def _read_box(
        self, read_index: int, fill_values: Tensor, convert_cell: CellConverter
    ) -> Tensor:
        box = self._schedule.boxes[read_index]
        output = self._allocate_values(box, (1, 0, 2, 3))
        for cell, cell_slices, box_slices in self._schedule.iter_overlaps(box):
            if cell in self._pending_uses:
                values = self._complete_cell(cell, fill_values, convert_cell)[cell_slices]
            elif (region_values := self._cache.pop((self, cell, read_index))) is not None:
                values = region_values
            else:  # No window intersects the cell.
                values = fill_values
            output[box_slices] = values
        return output

    def _complete_cell(
        self, cell: Shape, fill_values: Tensor, convert_cell: CellConverter
    ) -> Tensor:
        """Return the blended values of a cell, and cache the regions that later reads need."""
        del self._pending_uses[cell]
        box, sums = self._schedule.get_cell_box(cell), self._cache.pop((self, cell))
        assert sums is not None
        if self._channel_count <= _MAX_UNVECTORIZED_CHANNELS:
            sums = sums.contiguous()
        weight_sum = self.layout.sum_weights(box)
        is_skipped = 1 - weight_sum.sign()  # Boolean masks are several times slower on a CPU.
        values = convert_cell(sums.div_(weight_sum + is_skipped), box)
        values.lerp_(fill_values, is_skipped)
        for read_index in self._schedule.reads_by_cell[cell][1:]:
            region = self._schedule.boxes[read_index] & box
            region_values = values[region.get_relative_slices(box)].clone()
            self._cache.put((self, cell, read_index), region_values, next_use=read_index)
        return values
