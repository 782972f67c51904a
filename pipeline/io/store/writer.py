"""Writing a volume as an OME-Zarr 0.5 image, with the statistics that training needs.

docs/formats.md describes the layout and the attributes.
"""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box, Shape, compute_block_shape
from pipeline.core.statistics import Array, Statistics, encode_run_lengths, merge_statistics
from pipeline.core.volume import PlaneMaxima, Volume
from pipeline.io.formats.voxels import READER_VERSION
from pipeline.io.migration import Record
from pipeline.io.store.access import format_tensorstore_error, open_array
from pipeline.io.store.metadata import (
    StoredStructures,
    build_ome_metadata,
    serialize_source_metadata,
    serialize_statistics,
    write_group_attributes,
)
from pipeline.io.store.volume import ShardedArray, StoredVolume, VoxelHasher
from pipeline.runtime.executors import ProgressCallback

DEFAULT_PATCH_SHAPE = (64, 64, 64)
MAX_SHARD_BYTES = 32 << 20
WRITER_BYTES = 5 * MAX_SHARD_BYTES
"""The peak memory of writing one volume: a shard as read, as chunks, and compressed."""
# A random patch decodes entire chunks, so small chunks decode fewer unused voxels. However, each
# chunk has a fixed overhead, which dominates for label maps.
_CHUNK_VOXELS_BY_ROLE = {"image": 32**3, "label": 64**3}
_MAX_LABEL_COUNT = 1 << 16
_MIN_SAMPLES_PER_LABEL, _MAX_SAMPLES_PER_LABEL, _TOTAL_SAMPLE_COUNT = 4, 512, 4096


class InvalidLabelMapError(PipelineError):
    """A volume with the role `label` has values that cannot be labels."""


def compute_chunk_shape(patch_shape: Shape, volume: Volume) -> Shape:
    """Return a chunk shape that divides `patch_shape`, so that grid patches read entire chunks."""
    lengths = zip(patch_shape, shape := volume.grid.shape, strict=True)
    chunk_shape = [length or min(extent, 256) for length, extent in lengths]
    while math.prod(map(min, chunk_shape, shape)) > _CHUNK_VOXELS_BY_ROLE[volume.role] * 1.5:
        for axis in sorted(range(3), key=lambda axis: -chunk_shape[axis]):
            factor = next((prime for prime in (2, 3, 5, 7) if chunk_shape[axis] % prime == 0), None)
            if factor and chunk_shape[axis] // factor >= 8:
                chunk_shape[axis] //= factor
                break
        else:
            break
    return tuple(map(min, chunk_shape, shape))


def write_stored_volume(
    volume: Volume,
    directory: Path,
    patch_shape: Shape,
    fingerprint: Record,
    report_progress: ProgressCallback = lambda _: None,
    structures: StoredStructures | None = None,
) -> None:
    """Write `volume` one shard at a time, accumulating its digest and statistics in the same pass.

    Args:
        volume: The volume to write.
        directory: The directory of the new image.
        patch_shape: The shape that the chunks must divide.
        fingerprint: A JSON object that identifies the source of the voxels.
        report_progress: A callback that receives the fraction of the voxels in each shard.
        structures: The structures from which a label map was drawn.

    Raises:
        InvalidLabelMapError: If a label map has fractional values or too many distinct values.
    """
    grid, chunk_shape = volume.grid, compute_chunk_shape(patch_shape, volume)
    alignment = (*chunk_shape[:2], math.ceil(grid.shape[2] / chunk_shape[2]) * chunk_shape[2])
    max_shard_voxels = MAX_SHARD_BYTES // (volume.channels * volume.dtype.itemsize)
    shard_shape = compute_block_shape(grid.shape, alignment, max_shard_voxels)
    spec = {
        "driver": "zarr3",
        "metadata": _build_array_metadata(volume, chunk_shape, shard_shape),
        "store_data_equal_to_fill_value": True,  # A missing chunk then always means corruption.
    }
    accumulator, hasher = StatisticsAccumulator(volume), VoxelHasher(volume)

    def write_shard(box: Box) -> None:
        voxels = volume.read(box)
        future = array[box.slices].write(voxels, can_reference_source_data_indefinitely=True)
        try:  # Update `accumulator` and `hasher` while tensorstore compresses the shard.
            accumulator.add_block(box, voxels)
            hasher.add_block(box, voxels)
        finally:
            future.result()

    try:
        array = open_array(directory / "0", spec, create=True)
        for box in grid.box.iter_tiles(shard_shape):
            write_shard(box)
            report_progress(box.voxel_count / grid.box.voxel_count)
    except ValueError as error:
        cause = format_tensorstore_error(error)
        raise PipelineError(f"cannot write {directory}: {cause}") from None
    shards = ShardedArray(array, directory / "0", digest := hasher.compute_digest())
    for shard_name in shards.iter_shard_names(grid.box):
        shards.write_stamp(shard_name)
    record = {
        "role": volume.role,
        "shape": [volume.channels, *grid.shape],
        "dtype": volume.dtype.name,
        "affine": grid.affine.tolist(),
        "chunk": chunk_shape,
        "fingerprint": fingerprint,
        "reader_version": READER_VERSION,
        **serialize_source_metadata(volume.metadata),
        "digest": digest,
        "is_stamped": True,
        "stored_bytes": measure_stored_bytes(directory),
        **accumulator.to_record(),
        **({"structures": structures.to_record()} if structures else {}),
    }
    image_name = directory.name.lstrip(".").partition(".zarr")[0]
    ome_metadata = build_ome_metadata(volume, image_name, accumulator.statistics)
    write_group_attributes(directory, record, ome=ome_metadata)


def measure_stored_bytes(directory: Path) -> int:
    """Return the total size of the shard files of the image at `directory`."""
    return sum(shard.stat().st_size for shard in (directory / "0").glob("c.*"))


def has_all_shards(volume: StoredVolume, directory: Path) -> bool:
    """Return whether the array files of `volume`, at `directory`, have their recorded size."""
    has_metadata = (directory / "0/zarr.json").exists()
    return has_metadata and measure_stored_bytes(directory) == volume.stored_bytes


def _build_array_metadata(volume: Volume, chunk_shape: Shape, shard_shape: Shape) -> Record:
    def build_entry(name: str, **configuration: Any) -> Record:
        return {"name": name, "configuration": configuration}

    bytes_codec, checksum_codec = build_entry("bytes", endian="little"), {"name": "crc32c"}
    blosc_options = {"shuffle": "shuffle", "typesize": volume.dtype.itemsize, "blocksize": 0}
    blosc_codec = build_entry("blosc", cname="lz4", clevel=5, **blosc_options)
    sharding_codec = build_entry(
        "sharding_indexed",
        chunk_shape=[1, *chunk_shape],
        codecs=[bytes_codec, blosc_codec, checksum_codec],
        index_codecs=[bytes_codec, checksum_codec],
    )
    return {
        "shape": [volume.channels, *volume.grid.shape],
        "data_type": volume.dtype.name,
        "dimension_names": list("czyx"),
        "chunk_grid": build_entry("regular", chunk_shape=[volume.channels, *shard_shape]),
        # This separator creates no subdirectories, which count toward inode quotas.
        "chunk_key_encoding": build_entry("default", separator="."),
        "codecs": [sharding_codec],
    }


class StatisticsAccumulator:
    """Accumulates channel statistics, plane maxima and a uniform sample of each label's voxels."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._generator = np.random.default_rng(0)
        self._samples: dict[int, tuple[Array, Array]] = {}
        """The sort keys and flat voxel indices of each label's sample, in ascending key order."""
        self._run_counts: Counter[int] = Counter()
        """The number of runs along x, by label."""
        self._plane_maxima = PlaneMaxima(volume.grid.shape)
        self.statistics = [Statistics()] * volume.channels

    def add_block(self, box: Box, voxels: Array) -> None:
        if self._volume.role == "image":
            block_statistics = [Statistics.from_array(channel) for channel in voxels]
        else:
            block_statistics = [self._add_labels(box, channel) for channel in voxels]
        self.statistics = merge_statistics([self.statistics, block_statistics])
        self._plane_maxima.add_block(box, voxels)

    def to_record(self) -> Record:
        """Return the stored attributes for all blocks that were added."""
        labels = sorted(self._samples)
        max_count = max(_MIN_SAMPLES_PER_LABEL, _TOTAL_SAMPLE_COUNT // max(1, len(labels)))
        return {
            "statistics": list(map(serialize_statistics, self.statistics)),
            "profiles": [maxima.tolist() for maxima in self._plane_maxima.maxima],
            "foreground": {label: self._samples[label][1][:max_count].tolist() for label in labels},
            "runs": dict(self._run_counts),
        }

    def _add_labels(self, box: Box, voxels: Array) -> Statistics:
        starts, lengths, values = encode_run_lengths(voxels)
        if values.dtype.kind == "f" and (fractions := values[values != np.rint(values)]).size:
            raise InvalidLabelMapError(f"the volume has fractions such as {fractions[0]:g}")
        sort_order = np.argsort(values, kind="stable")
        labels, offsets = np.unique(values[sort_order], return_index=True)
        all_labels = self._samples.keys() | set(labels[: _MAX_LABEL_COUNT + 1].tolist())
        if len(all_labels) > _MAX_LABEL_COUNT:
            raise InvalidLabelMapError(f"the volume has over {_MAX_LABEL_COUNT} distinct values")
        for label, run_indices in zip(labels, np.split(sort_order, offsets[1:]), strict=True):
            if label:
                self._run_counts[int(label)] += len(run_indices)
                self._sample_voxels(int(label), box, starts[run_indices], lengths[run_indices])
        return Statistics.from_counts(values, lengths)

    def _sample_voxels(self, label: int, box: Box, starts: Array, lengths: Array) -> None:
        # Reservoir sampling: conceptually each voxel draws an exponential key, and the smallest
        # keys are retained. Their increments are also exponential, so only those are drawn.
        run_ends = np.cumsum(lengths)
        sample_count = min(_MAX_SAMPLES_PER_LABEL, int(run_ends[-1]))
        rates = run_ends[-1] - np.arange(sample_count)
        sort_keys = np.cumsum(self._generator.exponential(size=sample_count) / rates)
        ranks = self._generator.choice(run_ends[-1], sample_count, replace=False)
        run_indices = np.searchsorted(run_ends, ranks, side="right")
        offsets = np.unravel_index((starts + lengths - run_ends)[run_indices] + ranks, box.shape)
        coordinates = tuple(map(np.add, offsets, box.start))
        indices = np.ravel_multi_index(coordinates, self._volume.grid.shape)
        if label in self._samples:
            sort_keys = np.concatenate([sort_keys, self._samples[label][0]])
            indices = np.concatenate([indices, self._samples[label][1]])
        sort_order = np.argsort(sort_keys)[:_MAX_SAMPLES_PER_LABEL]
        self._samples[label] = sort_keys[sort_order], indices[sort_order]
