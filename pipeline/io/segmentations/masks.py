"""Bit-packed masks in a temporary file, and their placement on the grid of an image."""

__lazy_modules__ = ["scipy.ndimage"]

import io
import math
import tempfile
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.ndimage import affine_transform

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import (
    Box,
    Grid,
    Matrix,
    apply_affine,
    compute_covering_box,
    compute_enclosing_box,
    shrink_shape,
)
from pipeline.core.statistics import Array
from pipeline.core.volume import BLOCK_VOXELS, ArrayVolume
from pipeline.io.formats.voxels import CHUNK_BYTES
from pipeline.io.label_checks import check_label_geometry
from pipeline.io.segmentations.structures import Structure, StructureMask

_TILE_SHAPE = (32, 256, 256)
# The tolerances are in planes of the grid.
_SLICE_TOLERANCE = 0.25  # A contour or a frame within this distance of a slice lies on it.
_PLANE_TOLERANCE = 0.05  # Positions that differ by less are equal, since files round them.


class TileFile:
    """A thread-safe, append-only file that all masks of one segmentation share.

    It is in memory while it is small, and always if `scratch_directory` is None.
    """

    def __init__(self, scratch_directory: Path | None) -> None:
        max_bytes = 0 if scratch_directory is None else CHUNK_BYTES
        directory = str(scratch_directory)
        self._file = tempfile.SpooledTemporaryFile(max_bytes, dir=directory)  # noqa: SIM115
        self._lock = threading.Lock()

    def append_tile(self, voxels: Array) -> int:
        """Write a boolean array at one bit per voxel, and return its offset."""
        with self._lock:
            offset = self._file.seek(0, io.SEEK_END)
            try:
                self._file.write(np.packbits(voxels).tobytes())
            except OSError as error:  # The DICOM readers would report it as a corrupt input.
                raise PipelineError(f"cannot write a temporary file: {error.strerror}") from None
        return offset

    def read_tile(self, offset: int, box: Box) -> Array:
        with self._lock:
            self._file.seek(offset)
            bits = np.frombuffer(self._file.read(math.ceil(box.voxel_count / 8)), np.uint8)
        return np.unpackbits(bits, count=box.voxel_count).reshape(box.shape)

    def close(self) -> None:
        self._file.close()


class PackedMask(StructureMask):
    """A mask that is the union of the blocks that a reader has added. It starts empty."""

    def __init__(self, structure: Structure, grid: Grid, tile_file: TileFile) -> None:
        super().__init__(structure, grid, Box.from_shape((0, 0, 0)))
        self.tile_file = tile_file
        self._tiles_by_plane: dict[int, list[tuple[int, Box]]] = defaultdict(list)

    def add_block(self, start: Sequence[int], voxels: Array) -> None:
        """Add the foreground of a boolean z, y, x array whose first voxel has the index `start`."""
        block_box = Box.from_shape(voxels.shape, start)
        for box in block_box.iter_tiles(_TILE_SHAPE):
            tile = voxels[box.get_relative_slices(block_box)]
            if not (projection := tile.any(axis=0)).any():
                continue
            flags = tile.any(axis=(1, 2)), projection.any(axis=1), projection.any(axis=0)
            z, y, x = (np.flatnonzero(axis_flags).tolist() for axis_flags in flags)
            crop_box = Box((z[0], y[0], x[0]), (z[-1] + 1, y[-1] + 1, x[-1] + 1))
            offset = self.tile_file.append_tile(tile[crop_box.slices])
            tile_box = crop_box.add_offset(box.start)
            for plane in range(tile_box.start[0], tile_box.stop[0]):
                self._tiles_by_plane[plane].append((offset, tile_box))
            previous_box = self.bounding_box if self.bounding_box.voxel_count else tile_box
            self.bounding_box = Box(
                tuple(map(min, previous_box.start, tile_box.start)),
                tuple(map(max, previous_box.stop, tile_box.stop)),
            )

    def read(self, box: Box) -> Array:
        voxels = np.zeros((1, *box.shape), self.dtype)
        planes = range(box.start[0], box.stop[0])
        for offset, tile_box in {tile for z in planes for tile in self._tiles_by_plane.get(z, ())}:
            if (overlap := box & tile_box).voxel_count:
                tile = self.tile_file.read_tile(offset, tile_box)[
                    overlap.get_relative_slices(tile_box)
                ]
                voxels[overlap.get_relative_slices(box)] |= tile
        return voxels


def place_mask(source: PackedMask, grid: Grid) -> PackedMask:
    """Return `source` on `grid`, by nearest neighbor. Voxels that `source` lacks are background.

    Raises:
        PipelineError: If `source` has foreground outside `grid`.
    """
    if source.grid.is_equivalent(grid):
        source.grid = grid
        return source
    mask = PackedMask(source.structure, grid, source.tile_file)
    mask.warnings = source.warnings
    if not source.bounding_box.voxel_count:
        return mask
    image = ArrayVolume(np.broadcast_to(np.uint8(0), (1, *grid.shape)), grid, "image")
    check_label_geometry({f"'{source.structure.name}'": source, "the referenced image": image})
    integer_map = grid.compute_integer_index_map(source.grid)
    index_map = grid.compute_index_map(source.grid) if integer_map is None else integer_map
    if integer_map is None:
        mask.warnings.append(
            f"'{source.structure.name}' was resampled from another grid ({source.grid}) to that "
            "of the image."
        )
    # A finer source needs smaller blocks, so that the source voxels of one block are bounded.
    scale = max(1, abs(np.linalg.det(index_map)))
    target_box = compute_covering_box(source.bounding_box, source.grid, grid) & grid.box
    if target_box.voxel_count:
        for box in target_box.iter_tiles(shrink_shape(target_box.shape, int(BLOCK_VOXELS / scale))):
            mask.add_block(box.start, _resample_block(source, index_map, box) > 0)
    return mask


def are_on_slices(positions: Matrix, slice_indices: Matrix) -> bool:
    """Return whether each position that is within the image lies on a slice of its own."""
    is_inside = (positions >= slice_indices[0] - 0.5) & (positions <= slice_indices[-1] + 0.5)
    slices = slice_indices[find_nearest(positions[is_inside], slice_indices)]
    is_near = np.abs(positions[is_inside] - slices) <= _SLICE_TOLERANCE
    return bool(is_near.all() and np.diff(slices).all())


def assign_planes(
    positions: Matrix, slice_indices: Matrix, plane_count: int, thickness: float | None
) -> list[Array]:
    """Return the planes of a grid that each of several parallel 2D masks covers.

    Args:
        positions: The ascending positions of the masks along the plane axis, in planes.
        slice_indices: The positions of the image's acquired slices, in planes.
        plane_count: The number of planes. It exceeds the slice count if a series was resampled.
        thickness: The extent of each mask in planes, or None if each covers one acquired slice.
    """
    planes = np.arange(plane_count, dtype=float)
    if thickness is None:
        samples, max_distance = slice_indices[find_nearest(planes, slice_indices)], 0.5
    else:  # The shift assigns a plane at the boundary of two masks to exactly one of them.
        samples, max_distance = planes + _PLANE_TOLERANCE, (thickness + _PLANE_TOLERANCE) / 2
    nearest_indices = find_nearest(samples, positions)
    is_covered = np.abs(samples - positions[nearest_indices]) <= max_distance
    return [
        np.flatnonzero(is_covered & (nearest_indices == index)) for index in range(len(positions))
    ]


def group_positions(positions: Matrix) -> tuple[Matrix, Array]:
    """Return the distinct positions in ascending order, and the index of each input among them."""
    sorted_positions = np.sort(positions)
    is_distinct = np.diff(sorted_positions, prepend=-np.inf) > _PLANE_TOLERANCE
    distinct_positions = sorted_positions[is_distinct]
    return distinct_positions, np.searchsorted(distinct_positions, positions, "right") - 1


def find_nearest(positions: Matrix, candidates: Matrix) -> Array:
    """Return the index of the nearest of the ascending `candidates` for each position."""
    return np.asarray(np.searchsorted((candidates[1:] + candidates[:-1]) / 2, positions))


def _resample_block(source: PackedMask, index_map: Matrix, box: Box) -> Array:
    linear_map, start = index_map[:3, :3], apply_affine(index_map, box.start)
    if np.array_equal(linear_map, np.eye(3)) and np.array_equal(start, np.rint(start)):
        return np.asarray(source.read_padded(Box.from_shape(box.shape, start))[0])
    corners = apply_affine(index_map, box.get_corners())
    source_box = compute_enclosing_box(corners) & source.bounding_box
    if not source_box.voxel_count:
        return np.zeros(box.shape, source.dtype)
    # The addend rounds a position between two voxels in the same direction in every block.
    offset, voxels = start - source_box.start + 1e-6, source.read(source_box)[0]
    return affine_transform(voxels, linear_map, offset, box.shape, order=0, mode="grid-constant")
