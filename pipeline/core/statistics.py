"""Statistics of voxel values that are computed block by block and then merged."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Reductions widen values to eight bytes. At this length, the copy stays in the CPU cache.
_CHUNK_LENGTH = 1 << 17


class Histogram(NamedTuple):
    """The distinct values in ascending order, and the number of voxels that have each."""

    values: Array
    counts: Array


@dataclass(frozen=True, eq=False)
class Statistics:
    """The statistics of one channel. Adding two instances merges them.

    Label maps and 8- and 16-bit images also have an exact histogram. The field names are the keys
    in a store's metadata.
    """

    count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    mean: float = 0.0
    variance: float = 0.0
    histogram: Histogram | None = None

    @property
    def std(self) -> float:
        return math.sqrt(self.variance)

    @staticmethod
    def from_array(voxels: Array) -> "Statistics":
        if voxels.dtype.kind not in "iu" or voxels.itemsize > 2:
            return sum(map(_compute_moments, _iter_chunks(voxels)), Statistics())
        counts = np.zeros(1 << 8 * voxels.itemsize, np.int64)
        for chunk in _iter_chunks(voxels):
            chunk_counts = np.bincount(chunk.view(f"u{voxels.itemsize}"))
            counts[: chunk_counts.size] += chunk_counts
        nonzero_bins = np.flatnonzero(counts)
        return Statistics.from_counts(nonzero_bins.astype(voxels.dtype), counts[nonzero_bins])

    @staticmethod
    def from_labels(voxels: Array) -> "Statistics":
        _, run_lengths, values = encode_run_lengths(voxels)
        return Statistics.from_counts(values, run_lengths)

    @staticmethod
    def from_counts(values: Array, counts: Array) -> "Statistics":
        """Compute statistics from `values`, which may be unsorted and repeated, and `counts`."""
        if not values.size:
            return Statistics()
        values, bin_indices = np.unique(values.astype(np.float64), return_inverse=True)
        counts = np.bincount(bin_indices, counts).astype(np.int64)
        mean = float(np.average(values, weights=counts))
        variance = float(np.average((values - mean) ** 2, weights=counts))
        (minimum, maximum), histogram = values[[0, -1]].tolist(), Histogram(values, counts)
        return Statistics(int(counts.sum()), minimum, maximum, mean, variance, histogram)

    def __add__(self, other: "Statistics") -> "Statistics":
        if not (self.count and other.count):
            return self if self.count else other
        if self.histogram and other.histogram:
            array_pairs = zip(self.histogram, other.histogram, strict=True)
            return Statistics.from_counts(*map(np.concatenate, array_pairs))
        total_count = self.count + other.count
        weight, mean_delta = other.count / total_count, other.mean - self.mean
        return Statistics(
            total_count,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.mean + weight * mean_delta,
            (1 - weight) * (self.variance + weight * mean_delta**2) + weight * other.variance,
        )


def merge_statistics(partial_results: Iterable[Sequence[Statistics]]) -> list[Statistics]:
    """Merge the per-channel statistics of several blocks or cases."""
    totals: list[Statistics] = []
    for channel_statistics in partial_results:
        totals = totals or [Statistics()] * len(channel_statistics)
        totals = [add(*pair) for pair in zip(totals, channel_statistics, strict=True)]
    return totals


def encode_run_lengths(voxels: Array) -> tuple[Array, Array, Array]:
    """Return the start, length and value of each run of equal values. A label map has few runs."""
    values = voxels.reshape(-1)
    is_run_start = np.ones(values.size, bool)
    np.not_equal(values[1:], values[:-1], out=is_run_start[1:])
    starts = np.flatnonzero(is_run_start)
    return starts, np.diff(starts, append=values.size), values[starts]


def compute_histogram_percentiles(histogram: Histogram, percents: Sequence[float]) -> Array:
    """Return `np.percentile` of the voxels that `histogram` counts."""
    cumulative_counts = np.cumsum(histogram.counts)
    ranks, weights = _compute_adjacent_ranks(int(cumulative_counts[-1]), percents)
    values = histogram.values[np.searchsorted(cumulative_counts, ranks, "right")]
    return np.asarray((values * weights).sum(1))


def compute_block_percentiles(
    iter_blocks: Callable[[], Iterable[Array]], percents: Sequence[float]
) -> Array:
    """Return `np.percentile` of all blocks as float32, in two passes and constant memory.

    Floats are mapped to order-preserving 32-bit keys. The first pass counts the high 16 bits,
    which determines the bucket of each requested rank. The second pass counts the low 16 bits
    within those buckets.

    Args:
        iter_blocks: A function that returns the blocks. It is called once per pass.
        percents: The percentiles to compute, from 0 to 100.
    """
    bin_count, sign_bit = 1 << 16, np.uint32(1 << 31)

    def iter_keys() -> Iterator[Array]:
        for block in iter_blocks():
            for chunk in _iter_chunks(block):
                bits = chunk.astype(np.float32).view(np.uint32)
                yield np.where(bits >= sign_bit, ~bits, bits | sign_bit)

    chunk_counts = (np.bincount(keys >> 16, minlength=bin_count) for keys in iter_keys())
    high_counts = sum(chunk_counts, np.zeros(bin_count, int))
    cumulative_counts = np.cumsum(high_counts)
    ranks, weights = _compute_adjacent_ranks(int(cumulative_counts[-1]), percents)
    buckets = np.searchsorted(cumulative_counts, ranks, "right")
    low_counts = {bucket: np.zeros(bin_count, int) for bucket in buckets.ravel().tolist()}
    for keys in iter_keys():
        for bucket, counts in low_counts.items():
            counts += np.bincount(keys[keys >> 16 == bucket] & (bin_count - 1), minlength=bin_count)
    keys = np.empty(ranks.shape, np.uint32)
    for index, rank in np.ndenumerate(ranks):
        bucket = int(buckets[index])
        rank_in_bucket = rank - (cumulative_counts[bucket] - high_counts[bucket])
        low_bits = np.searchsorted(low_counts[bucket].cumsum(), rank_in_bucket, "right")
        keys[index] = bucket * bin_count + low_bits
    values = np.where(keys >= sign_bit, keys ^ sign_bit, ~keys).view(np.float32)
    return np.asarray((values * weights).sum(1))


def _iter_chunks(voxels: Array) -> Iterator[Array]:
    values = voxels.reshape(-1)
    return (values[start : start + _CHUNK_LENGTH] for start in range(0, values.size, _CHUNK_LENGTH))


def _compute_moments(chunk: Array) -> Statistics:
    values = chunk.astype(np.float64)
    mean = float(values.mean())
    values -= mean
    variance = float(np.square(values, out=values).mean())
    return Statistics(chunk.size, float(chunk.min()), float(chunk.max()), mean, variance)


def _compute_adjacent_ranks(value_count: int, percents: Sequence[float]) -> tuple[Array, Array]:
    """Return the two ranks that each percentile lies between, and their weights."""
    positions = np.asarray(percents) / 100 * (value_count - 1)
    ranks = np.stack([np.floor(positions), np.ceil(positions)], axis=1).astype(np.int64)
    return ranks, np.stack([1 - positions % 1, positions % 1], axis=1)
