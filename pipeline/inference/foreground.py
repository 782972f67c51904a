"""Coarse maps of where a case may have foreground, outside which no window has to run."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipeline.core.geometry import Box, Shape
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume

_CELLS_PER_PATCH_AXIS, _MIN_CELL_EXTENT, _MAX_CELL_COUNT = 4, 4, 1 << 22


@dataclass(frozen=True)
class CellMap:
    """One value for each cell of a volume. A cell is a quarter of a patch long on each axis."""

    cell_shape: Shape
    values: Array

    @classmethod
    def from_maxima(cls, blocks: Iterable[tuple[Box, Array]], shape: Shape, patch: Shape) -> Self:
        """Return the maximum of each cell, or -inf where no block covers it.

        Args:
            blocks: Boxes inside the volume, each with its z, y, x values.
            shape: The shape of the volume.
            patch: The shape of a training patch.
        """
        cell_shape = np.maximum(np.array(patch) // _CELLS_PER_PATCH_AXIS, _MIN_CELL_EXTENT)
        cell_shape = np.minimum(cell_shape, patch)
        while math.prod(shape) > _MAX_CELL_COUNT * cell_shape.prod():
            cell_shape *= 2
        maxima = np.full(-(-np.array(shape) // cell_shape), -np.inf, np.float32)
        cell_map = cls(tuple(cell_shape.tolist()), maxima)
        for box, values in blocks:
            cells = cell_map._find_cells(box)
            for axis, extent in enumerate(cell_shape):
                boundaries = np.arange(cells.start[axis], cells.stop[axis]) * extent
                values = np.maximum.reduceat(values, (boundaries - box.start[axis]).clip(0), axis)
            maxima[cells.slices] = np.maximum(maxima[cells.slices], values)
        return cell_map

    @classmethod
    def from_volume(cls, volume: Volume, patch: Shape) -> Self:
        """Return the maximum of the first channel of `volume` in each cell."""
        blocks = ((box, volume.read(box)[0]) for box in volume.iter_blocks())
        with volume.pin_buffers():
            return cls.from_maxima(blocks, volume.grid.shape, patch)

    def apply_threshold(self, threshold: float) -> "CellMap":
        """Return the mask of the cells whose value exceeds `threshold` or is NaN."""
        return CellMap(self.cell_shape, ~(self.values <= threshold))

    def fill_cavities(self) -> "CellMap":
        """Return this mask with each cell that lies between two of its cells on some axis."""
        mask = self.values.copy()
        for axis in range(3):
            has_predecessor = np.logical_or.accumulate(self.values, axis)
            has_successor = np.logical_or.accumulate(np.flip(self.values, axis), axis)
            mask |= has_predecessor & np.flip(has_successor, axis)
        return CellMap(self.cell_shape, mask)

    def dilate_mask(self) -> "CellMap":
        """Return this mask with the 26 neighbors of each of its cells."""
        mask = self.values.copy()
        for axis in range(3):
            planes = np.moveaxis(mask, axis, 0)
            planes[1:] |= planes[:-1]
            planes[:-1] |= planes[1:]
        return CellMap(self.cell_shape, mask)

    def intersect_boxes(self, ranges_by_axis: Iterable[Iterable[tuple[int, int]]]) -> Array:
        """Return whether this mask intersects each product of one voxel range per axis."""
        mask = self.values
        for extent, ranges in zip(self.cell_shape, ranges_by_axis, strict=True):
            slabs = (mask[max(0, start) // extent : -(-stop // extent)] for start, stop in ranges)
            mask = np.stack([slab.any(0) for slab in slabs], -1)  # The next axis becomes the first.
        return mask

    def read_voxels(self, box: Box) -> Array:
        """Return the value of its cell for each voxel of `box`."""
        axes = zip(box.start, box.stop, self.cell_shape, strict=True)
        values = self.values
        for axis, (start, stop, extent) in enumerate(axes):
            values = values.take(np.arange(start, stop) // extent, axis)
        return values

    def _find_cells(self, box: Box) -> Box:
        starts = (max(0, start // n) for start, n in zip(box.start, self.cell_shape, strict=True))
        stops = (-(-stop // n) for stop, n in zip(box.stop, self.cell_shape, strict=True))
        return Box(tuple(starts), tuple(stops))


def find_body(intensity_maxima: CellMap, threshold: float) -> CellMap:
    """Return the mask of the cells with an intensity above `threshold`, and of their cavities.

    If there is no such cell, the scan is unlike the training cases, and the mask has every cell.
    """
    mask = intensity_maxima.apply_threshold(threshold).fill_cavities()
    return mask if mask.values.any() else CellMap(mask.cell_shape, ~mask.values)
