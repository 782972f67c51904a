"""Reading one volume of a store, and the digest and shard stamps that identify its voxels.

A stamp is a magic number followed by a hash of the voxel digest and the chunk layout.
"""

import hashlib
import itertools
import math
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from pipeline.core.errors import CorruptDataError, PipelineError
from pipeline.core.geometry import Box, Grid, Shape, compute_block_shape
from pipeline.core.statistics import Array, Statistics
from pipeline.core.volume import (
    BLOCK_VOXELS,
    LazyValue,
    Volume,
    find_occupied_planes,
    reshape_per_channel,
)
from pipeline.io.migration import Record
from pipeline.io.paths import StorePath
from pipeline.io.segmentations.label_table import StructureTable
from pipeline.io.store.access import (
    StoreUnreachableError,
    call_with_retries,
    format_tensorstore_error,
    open_array,
    read_zarr_json,
)
from pipeline.io.store.metadata import (
    StoredStructures,
    build_format_1_ome_metadata,
    build_ome_metadata,
    create_corruption_error,
    parse_source_metadata,
    parse_statistics,
    read_group_attributes,
)

_MAX_CACHED_HISTOGRAM_BINS = 256
_RENAME_TIMEOUT_SECONDS = 1.0
_STAMP_MAGIC, _STAMP_BYTES = b"pipeline", 24


class VolumeReplacedError(PipelineError):
    """The voxels, the grid or the role of a stored volume changed after it was opened."""


READ_ERRORS = (CorruptDataError, StoreUnreachableError, VolumeReplacedError)


class VoxelHasher:
    """Computes a digest of a volume's voxels that does not depend on the file format."""

    def __init__(self, volume: Volume) -> None:
        self._plane_checksums = np.zeros((volume.channels, volume.grid.shape[0]), "<u4")
        self._prefix = f"{volume.dtype.name}{list(volume.grid.shape)}".encode()

    def add_block(self, box: Box, voxels: Array) -> None:
        """Add the next block in z, y, x order. `box` must span the full x extent."""
        channels = np.ascontiguousarray(voxels)
        for checksums, channel in zip(self._plane_checksums, channels, strict=True):
            for z, rows in enumerate(channel, box.start[0]):
                checksums[z] = isal_zlib.crc32(rows, int(checksums[z]))

    def compute_digest(self) -> str:
        return hashlib.sha256(self._prefix + self._plane_checksums.tobytes()).hexdigest()[:32]


def compute_voxel_digest(volume: Volume) -> str:
    """Read all voxels of `volume`, and return the digest that a stored copy of it has."""
    hasher, shape = VoxelHasher(volume), volume.grid.shape
    # Blocks are aligned to the source's chunks, which would otherwise be decoded once per plane.
    *_, source_volume = volume.iter_lineage()
    alignment = (*getattr(source_volume, "chunk_shape", (1, 1))[:2], shape[2])
    for box in volume.grid.box.iter_tiles(compute_block_shape(shape, alignment, 8 * BLOCK_VOXELS)):
        hasher.add_block(box, volume.read(box))
    return hasher.compute_digest()


class ShardedArray:
    """An open tensorstore array, and the stamps that bind its shard files to one voxel digest.

    A stamp is stored between the chunks of a shard and its index, where Zarr permits gaps.
    """

    def __init__(self, array: Any, directory: StorePath, digest: str) -> None:
        self.array, self._directory = array, directory
        self._shard_shape = list(array.chunk_layout.write_chunk.shape)
        chunk_shape = list(array.chunk_layout.read_chunk.shape)
        self._index_bytes = 16 * (math.prod(self._shard_shape) // math.prod(chunk_shape)) + 4
        stamp_input = f"{digest} {self._shard_shape} {chunk_shape}".encode()
        self.stamp = (_STAMP_MAGIC + hashlib.sha256(stamp_input).digest())[:_STAMP_BYTES]

    def iter_shard_names(self, box: Box) -> Iterator[str]:
        """Yield the file name of each shard that `box` intersects."""
        spans = zip(box.start, box.stop, self._shard_shape[1:], strict=True)
        ranges = (range(start // extent, (stop - 1) // extent + 1) for start, stop, extent in spans)
        return (f"c.0.{z}.{y}.{x}" for z, y, x in itertools.product(*ranges))

    def write_stamp(self, shard_name: str) -> None:
        with open(f"{self._directory}/{shard_name}", "r+b") as file:  # noqa: PTH123
            index_offset = file.seek(-self._index_bytes, os.SEEK_END)
            shard_index = file.read()
            file.seek(index_offset)
            file.write(self.stamp + shard_index)

    def read_stamp(self, shard_name: str) -> tuple[bytes | None, object]:
        """Return the stamp, if there is one, and a generation that changes with the file."""
        tail_bytes = _STAMP_BYTES + self._index_bytes
        if isinstance(self._directory, os.PathLike):
            # Stamps are read per patch, and `os.read` is 10x faster than tensorstore or pathlib.
            descriptor = os.open(f"{self._directory}/{shard_name}", os.O_RDONLY)
            try:
                file_status = os.fstat(descriptor)
                os.lseek(descriptor, max(0, file_status.st_size - tail_bytes), os.SEEK_SET)
                stamp = os.read(descriptor, _STAMP_BYTES)
            finally:
                os.close(descriptor)
            generation: object = file_status.st_ino, file_status.st_size, file_status.st_mtime_ns
        else:
            kvstore, byte_range = self.array.kvstore, slice(-tail_bytes, None)
            response = call_with_retries(
                self._directory, lambda: kvstore.read(shard_name, byte_range=byte_range).result()
            )
            stamp, generation = bytes(response.value[:_STAMP_BYTES]), response.stamp.generation
        return (stamp if stamp.startswith(_STAMP_MAGIC) else None), generation


class StoredVolume(Volume):
    """A volume in a store. Every read returns the voxels that `digest` identifies, or raises.

    Large histograms and foreground samples are read on demand, so that an instance is small.

    Args:
        directory: The OME-Zarr image, such as `dataset.zarr/case0/CT`.

    Raises:
        CorruptDataError: If the attributes of the image are missing or invalid.
    """

    def __init__(self, directory: StorePath) -> None:
        record = read_group_attributes(directory)
        self.directory = directory
        try:
            channel_count, *shape = record["shape"]
            grid = Grid(tuple(shape), np.array(record["affine"], np.float64))
            super().__init__(grid, channel_count, record["dtype"], record["role"])
            self.chunk_shape: Shape = tuple(record["chunk"])
            self.fingerprint: Record = record["fingerprint"]
            self.reader_version: int = record.get("reader_version", 0)
            self.has_metadata = record["metadata"] is not None
            self.metadata = parse_source_metadata(record)
            structures = record.get("structures")
            self.structures = StoredStructures.from_record(structures) if structures else None
            self._is_stamped: bool = record["is_stamped"]
            self.digest: str = record["digest"]
            self.stored_bytes: int = record["stored_bytes"]
            statistics = list(map(parse_statistics, record["statistics"]))
            self.moments = [replace(moments, histogram=None) for moments in statistics]
            """The statistics of each channel, without the histogram."""
            moments = sum(self.moments, Statistics())
            if self.role == "label" and moments.minimum >= 0 < moments.maximum:
                self.occupied_planes = find_occupied_planes(record["profiles"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise create_corruption_error(directory, f"invalid attributes: {error!r}") from None
        histograms = filter(None, (entry.histogram for entry in statistics))
        bin_count = sum(len(histogram.values) for histogram in histograms)
        self._statistics = statistics if bin_count <= _MAX_CACHED_HISTOGRAM_BINS else None
        self._shards = LazyValue[ShardedArray]()
        self._generations: dict[str, object] = {}

    @property
    def identity(self) -> str:
        """A string that is equal for volumes with the same voxels, affine and role."""
        return _format_identity(self.digest, self.role, self.grid.affine)

    def check_identity(self, other_identity: str) -> None:
        """Raise `VolumeReplacedError` if the same directory was also read with another identity."""
        if other_identity != self.identity:
            raise VolumeReplacedError(
                f"{self.directory} was replaced after this command opened it, as `pipeline "
                f"prepare` does for a changed scan: {other_identity} differs from {self.identity}"
            )

    def has_values_of(self, table: StructureTable) -> bool:
        """Return whether each value of this label map denotes the same structures in `table`."""
        return self.structures is not None and all(
            table.labels_by_keys.get(keys) == label
            for label, keys in self.structures.keys_by_label.items()
        )

    def read(self, box: Box) -> Array:
        if self.is_all_zero(box):
            return np.zeros((self.channels, *box.shape), self.dtype)
        try:
            return self._read_verified_voxels(box)
        except CorruptDataError:
            # The same voxels may have been written again, possibly with another chunk shape.
            self._is_stamped = self._read_attributes()["is_stamped"]
            self._shards, self._generations = LazyValue[ShardedArray](), {}
            return self._read_verified_voxels(box)

    def estimate_read_bytes(self, shape: Shape) -> int:
        # All chunks that the box intersects may be in memory at once, compressed and decoded.
        max_counts = np.ceil(np.divide(self.grid.shape, self.chunk_shape))
        chunk_counts = np.ceil(np.subtract(shape, 1) / self.chunk_shape + 1).clip(max=max_counts)
        chunk_aligned_shape = tuple(map(int, chunk_counts * self.chunk_shape))
        return self.compute_nbytes(shape) + 2 * self.compute_nbytes(chunk_aligned_shape)

    def verify_integrity(self) -> None:
        """Read every chunk, including empty ones, and check the digest and the OME metadata."""
        self.occupied_planes = ()
        if (digest := compute_voxel_digest(self)) != self.digest:
            cause = f"the voxel digest is {digest}; expected {self.digest}"
            raise create_corruption_error(self.directory, cause)
        if read_zarr_json(self.directory)["attributes"].get("ome") not in (
            build_ome_metadata(self, self.directory.name, self.get_known_statistics()),
            build_format_1_ome_metadata(self.grid, self.directory.name),
        ):
            raise create_corruption_error(self.directory, "the OME metadata was modified")

    def compute_plane_maxima(self) -> list[Array]:
        return [np.array(maxima) for maxima in self._read_attributes()["profiles"]]

    def get_known_statistics(self) -> list[Statistics]:
        return [*(self._statistics or map(parse_statistics, self._read_attributes()["statistics"]))]

    def read_foreground_samples(self) -> dict[int, Array]:
        """Return the z, y, x indices of a uniform sample of voxels for each non-zero label."""
        return {
            int(label): np.stack(np.unravel_index(indices, self.grid.shape), axis=1)
            for label, indices in self._read_attributes()["foreground"].items()
        }

    def read_mean_run_lengths(self) -> dict[int, float]:
        """Return the mean run length along x, in voxels, of each non-zero label, if recorded."""
        histogram = sum(self.compute_statistics(), Statistics()).histogram
        voxel_counts = dict(zip(*histogram, strict=True)) if histogram else {}
        return {
            int(label): float(voxel_counts[int(label)] / run_count)
            for label, run_count in self._read_attributes().get("runs", {}).items()
        }

    def _find_minimum(self) -> Array:
        return reshape_per_channel([moments.minimum for moments in self.moments], self.dtype)

    def _read_attributes(self) -> Record:
        # The directory is missing between the two renames that replace its case.
        deadline = time.monotonic() + _RENAME_TIMEOUT_SECONDS
        while isinstance(self.directory, Path) and not self.directory.exists():
            if time.monotonic() > deadline:
                raise VolumeReplacedError(f"{self.directory} was removed after it was opened.")
            time.sleep(0.01)
        record = read_group_attributes(self.directory)
        self.check_identity(_format_identity(record["digest"], record["role"], record["affine"]))
        return record

    def _read_verified_voxels(self, box: Box) -> Array:
        path = self.directory
        try:
            shards = call_with_retries(path, lambda: self._shards.get_or_compute(self._open_shards))
            voxels = call_with_retries(path, lambda: shards.array[box.slices].read().result())
            for shard_name in shards.iter_shard_names(box):
                self._check_shard(shards, shard_name)
        except ValueError as error:
            raise create_corruption_error(path, format_tensorstore_error(error)) from None
        except FileNotFoundError as error:
            raise create_corruption_error(path, f"a shard is missing: {error.filename}") from None
        return np.asarray(voxels)

    def _check_shard(self, shards: ShardedArray, shard_name: str) -> None:
        stamp, generation = shards.read_stamp(shard_name)
        if stamp != (expected_stamp := shards.stamp if self._is_stamped else None):
            cause = f"{shard_name} belongs to another volume: {stamp=}, {expected_stamp=}"
            raise create_corruption_error(self.directory, cause)
        if not self._is_stamped and self._generations.get(shard_name) != generation:
            self._read_attributes()  # In format 1, only the attributes identify the voxels.
            self._generations[shard_name] = generation

    def _open_shards(self) -> ShardedArray:
        spec = {"driver": "zarr3", "fill_missing_data_reads": False}
        shape = [self.channels, *self.grid.shape]
        array = open_array(self.directory / "0", spec, read=True, shape=shape, dtype=self.dtype)
        return ShardedArray(array, self.directory / "0", self.digest)


def _format_identity(digest: str, role: str, affine: Any) -> str:
    return f"{digest} {role} {np.asarray(affine, np.float64).round(5).tolist()}"
