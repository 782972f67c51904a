"""The masks that transforms derive from the non-zero voxels of source groups."""

import zlib
from collections.abc import Sequence
from weakref import WeakKeyDictionary, ref

import numpy as np

from pipeline.core.components import ConnectedComponents
from pipeline.core.geometry import Box, Grid, Shape
from pipeline.core.statistics import Array
from pipeline.core.volume import LazyValue, Volume
from pipeline.transforms.base import Context
from pipeline.transforms.views import PointwiseView, resample_mask, resample_to_grid

MaskGroups = str | list[str]
"""One source group, or several whose masks are merged."""

# The chains of a case share their filled masks. An entry is deleted with its first source volume.
_filled_masks = WeakKeyDictionary[Volume, dict[tuple[ref[Volume], ...], LazyValue[list[bytes]]]]()


def list_mask_groups(groups: MaskGroups) -> list[str]:
    """Return `groups` as a list, or raise a ValueError if it is empty."""
    if not groups:
        raise ValueError(f"mask must name at least one source group, got {groups!r}")
    return [groups] if isinstance(groups, str) else groups


def build_mask(grid: Grid, context: Context, groups: MaskGroups, fill_holes: bool) -> Volume:
    """Return a volume on `grid` that is non-zero wherever a channel of any of `groups` is.

    With `fill_holes`, it is also non-zero in the regions that those voxels enclose.
    """
    sources = [context.get_source(group) for group in list_mask_groups(groups)]
    if fill_holes:
        return resample_mask(grid, _FilledMask(sources))
    return resample_mask(grid, sources[0]) if len(sources) == 1 else _UnionMask(sources, grid)


def find_nonzero_box(volume: Volume) -> Box | None:
    """Return the bounding box of the voxels that are non-zero in any channel, if there are any."""
    *blocks, last_block = volume.iter_blocks()
    bounding_box = None
    with volume.pin_buffers():
        # Opposite corners are read first. In a scan without a zero border, they are the only reads.
        for block in (last_block, *blocks):
            if bounding_box and block & bounding_box == block:
                continue
            is_nonzero = (volume.read(block) != 0).any(axis=0)
            projections = map(is_nonzero.any, ((1, 2), (0, 2), (0, 1)))
            z, y, x = (np.flatnonzero(projection).tolist() for projection in projections)
            if z:
                box = Box((z[0], y[0], x[0]), (z[-1] + 1, y[-1] + 1, x[-1] + 1))
                box = box.add_offset(block.start)
                bounding_box = box | (bounding_box or box)
    return bounding_box


class _UnionMask(Volume):
    """A label map on `grid` that is 1 where any channel of any of `sources` is non-zero."""

    def __init__(self, sources: Sequence[Volume], grid: Grid) -> None:
        super().__init__(grid, 1, np.uint8, "label")
        self._masks = [resample_mask(grid, source) for source in sources]

    def read(self, box: Box) -> Array:
        is_inside = np.zeros((1, *box.shape), bool)
        for mask in self._masks:
            is_inside |= (mask.read(box) != 0).any(axis=0)
        return is_inside.view(np.uint8)

    def estimate_read_bytes(self, shape: Shape) -> int:
        mask_bytes = max(mask.estimate_read_bytes(shape) for mask in self._masks)
        return 2 * (mask_bytes + self.compute_nbytes(shape))


class _FilledMask(Volume):
    """The union mask on the first source's grid, with its holes filled.

    A hole is a region of zeros from which no path through the faces of voxels leads to the edge of
    the volume. The first read finds the holes slab by slab, and stores each plane as compressed
    bits.
    """

    def __init__(self, sources: Sequence[Volume]) -> None:
        super().__init__(sources[0].grid, 1, np.uint8, "label")
        self._sources, masks = sources, _filled_masks.setdefault(sources[0], {})
        self._planes = masks.setdefault(tuple(map(ref, sources)), LazyValue())

    def read(self, box: Box) -> Array:
        planes, rows, columns = map(slice, box.start, box.stop)
        mask = np.empty((1, *box.shape), np.uint8)
        for index, plane in enumerate(self._planes.get_or_compute(self._fill_holes)[planes]):
            bits = np.frombuffer(zlib.decompress(plane), np.uint8).reshape(self.grid.shape[1], -1)
            mask[0, index] = np.unpackbits(bits[rows], axis=1)[:, columns]
        return mask

    def _fill_holes(self) -> list[bytes]:
        # A border of zeros connects all regions that reach the edge. They become component 1.
        padded_grid = self.grid.get_subgrid(self.grid.box.add_halo((1, 1, 1)))
        mask = resample_to_grid(_UnionMask(self._sources, self.grid), padded_grid)
        components = ConnectedComponents(PointwiseView(mask, np.logical_not), has_diagonals=False)
        return [
            zlib.compress(np.packbits(plane[1:-1, 1:-1] != 1, axis=1).tobytes(), level=1)
            for index in range(len(components.slabs))
            for plane in components.read_slab(index)
        ][1:-1]
