"""Sampling: the samples of each step, and the patch of each sample.

Both are pure functions of the seed and an index, so any thread may compute any batch.
"""

import bisect
import hashlib
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from pipeline.augment.base import PatchFrame
from pipeline.augment.parameters import AugmentationParameters
from pipeline.config.schema import TrainerConfig
from pipeline.core.errors import add_error_context
from pipeline.core.geometry import Box, apply_affine
from pipeline.core.statistics import Array
from pipeline.core.volume import LazyValue
from pipeline.data.case import Case
from pipeline.data.chains import AugmentationLists
from pipeline.data.patch_extractor import PatchExtractor
from pipeline.data.patches import add_context_slices, get_singleton_axes, sample_patch_box
from pipeline.io.store.volume import StoredVolume

_CASE_ORDER_STREAM, _SAMPLE_ORDER_STREAM, _LOCATION_STREAM, _AUGMENTATION_STREAM = range(4)
_DEFAULT_FOREGROUND_FRACTION = 1 / 3
_DEFAULT_STEPS_PER_EPOCH = 250


def create_random_generator(seed: int, *key: int) -> np.random.Generator:
    """Return an independent random stream for each `key`.

    `key` is a spawn key because, as entropy values, (7, 1) and (7, 1, 0) would collide.
    """
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def permute_index(index: int, item_count: int, round_keys: Sequence[int]) -> int:
    """Return the position of `index` in a permutation of `item_count` items, in constant memory.

    A Feistel network with `round_keys` permutes the next power of four. Repeating it until
    the result is below `item_count` (cycle walking) permutes the range.
    """
    bit_count = max(2, ((item_count - 1).bit_length() + 1) // 2)
    mask = (1 << bit_count) - 1
    while True:
        left, right = index >> bit_count, index & mask
        for key in round_keys:
            round_hash = (right + key) * 0x9E3779B97F4A7C15 % (1 << 64)
            round_hash = (round_hash ^ round_hash >> 29) * 0xBF58476D1CE4E5B9 >> 32
            left, right = right, left ^ round_hash & mask
        if (index := left << bit_count | right) < item_count:
            return index


class SampleIndex(NamedTuple):
    """Identifies one sample of a run."""

    epoch: int
    case_index: int
    patch_index: int
    """The index among the samples of this case in this epoch."""


class _EpochOrder(NamedTuple):
    """The samples of one epoch, concatenated case by case."""

    case_indices: list[int]
    case_offsets: list[int]
    """The offset of each case's first sample, followed by the total sample count."""
    window_offsets: list[int]
    """The offset of each of this rank's shuffle windows, followed by the end of the last."""
    permutation_keys: list[int]


@dataclass(frozen=True, eq=False)
class BatchSampler:
    """Computes the sample indices of each step of one rank.

    The ranks divide each shuffled batch, so together they equal one rank with a larger batch. With
    `shuffle_window`, each rank is assigned a contiguous range of the epoch, so that a case is
    loaded by only one rank. All ranks have the same sample count, so some may repeat a sample.
    """

    seed: int
    sample_counts: Sequence[int]
    """The number of samples of each case in an epoch."""
    extra_sample_count: int
    """The number of cases with one extra sample. The extra samples rotate between epochs."""
    batch_size: int
    shuffle: bool = False
    shuffle_window: int | None = None
    rank: int = 0
    world_size: int = 1

    @cached_property
    def samples_per_epoch(self) -> int:
        return math.ceil((sum(self.sample_counts) + self.extra_sample_count) / self.world_size)

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch, of which the last may be incomplete."""
        return math.ceil(self.samples_per_epoch / self.batch_size)

    def compute_batch(self, step: int) -> list[SampleIndex]:
        """Return the samples of `step`, which counts from the start of the first epoch."""
        epoch, step = divmod(step, self.steps_per_epoch)
        order, start = _compute_epoch_order(self, epoch), step * self.batch_size
        batch_size = min(self.batch_size, self.samples_per_epoch - start)
        total_count, samples = order.case_offsets[-1], []
        for index in range(batch_size):
            if order.window_offsets:
                offset = _permute_within_window(order, start + index)
            else:
                offset = (start * self.world_size + self.rank * batch_size + index) % total_count
                if self.shuffle:
                    offset = permute_index(offset, total_count, order.permutation_keys)
            position = bisect.bisect_right(order.case_offsets, offset) - 1
            patch_index = offset - order.case_offsets[position]
            samples.append(SampleIndex(epoch, order.case_indices[position], patch_index))
        return samples


def _permute_within_window(order: _EpochOrder, index: int) -> int:
    """Return the offset in the epoch of this rank's sample `index`."""
    offset = min(order.window_offsets[0] + index, order.window_offsets[-1] - 1)
    window_index = bisect.bisect_right(order.window_offsets, offset) - 1
    start, stop = order.window_offsets[window_index : window_index + 2]
    round_keys = [key + start for key in order.permutation_keys]
    return start + permute_index(offset - start, stop - start, round_keys)


@lru_cache(maxsize=8)
def _compute_epoch_order(sampler: BatchSampler, epoch: int) -> _EpochOrder:
    sample_counts, extra_count = np.array(sampler.sample_counts), sampler.extra_sample_count
    rotation = np.arange(len(sample_counts))
    if sampler.shuffle:
        rotation = create_random_generator(sampler.seed, _CASE_ORDER_STREAM).permutation(rotation)
    sample_counts[np.roll(rotation, -epoch * extra_count)[:extra_count]] += 1
    generator = create_random_generator(sampler.seed, _SAMPLE_ORDER_STREAM, epoch)
    case_indices = np.flatnonzero(sample_counts)
    if sampler.shuffle:
        case_indices = generator.permutation(case_indices)
    case_offsets = [0, *itertools.accumulate(sample_counts[case_indices].tolist())]
    window_offsets = []
    if (window_size := sampler.shuffle_window) and window_size < len(sample_counts):
        start = case_offsets[-1] * sampler.rank // sampler.world_size
        stop = max(start + 1, case_offsets[-1] * (sampler.rank + 1) // sampler.world_size)
        inner_offsets = [offset for offset in case_offsets if start < offset < stop]
        window_offsets = [start, *inner_offsets[window_size - 1 :: window_size], stop]
    round_keys = generator.integers(1 << 63, size=6).tolist()
    return _EpochOrder(case_indices.tolist(), case_offsets, window_offsets, round_keys)


@dataclass(frozen=True)
class PatchLocation:
    """The case name and the box of a patch."""

    case: str
    box: Box

    def __str__(self) -> str:
        return f"case {self.case} at {self.box}"


def find_foreground_group(case: Case) -> str | None:
    """Return the label map whose foreground is oversampled, preferring a target to an input."""
    chains = sorted(case.chains.values(), key=lambda chain: chain.is_input)
    roles = {chain.name: case.open_source(chain.source_group).role for chain in chains}
    return next((name for name, role in roles.items() if role == "label"), None)


@dataclass
class PatchSampler:
    """Selects the location and the augmentation of each sample, and extracts its patches."""

    config: TrainerConfig
    extractors: Mapping[str, PatchExtractor]
    """The extractors by case name, looked up per sample so that a later `fill_cache` applies."""
    augmentations: AugmentationLists
    case_names: Sequence[str]
    """The names that `SampleIndex.case_index` refers to, which may repeat."""
    seed: int
    is_training: bool

    def __post_init__(self) -> None:
        if not (self.is_training or self.config.Dataset.validation_augmentations):
            self.augmentations = AugmentationLists()
        self._is_random = self.is_training and self.config.Dataset.Patch.sampling == "random"
        self._foreground_group = find_foreground_group(self.get_extractor(0).case)
        self._foreground_voxels = [LazyValue[list[Array]]() for _ in self.case_names]

    def create_batch_sampler(self, rank: int, world_size: int) -> BatchSampler:
        """Return the order in which `rank` iterates over the samples of this sampler."""
        config, pass_count = self.config.Dataset, len(self.augmentations.grid_passes)
        sample_counts = [self.extractors[name].tile_count * pass_count for name in self.case_names]
        if not self.is_training:  # Each rank validates complete cases, in order.
            for index in range(len(sample_counts)):
                sample_counts[index] *= index % world_size == rank
            return BatchSampler(self.seed, sample_counts, 0, config.batch_size)
        extra_count, step_count = 0, self.config.steps_per_epoch or _DEFAULT_STEPS_PER_EPOCH
        if self._is_random:
            total_count = step_count * config.batch_size * world_size
            base_count, extra_count = divmod(total_count, len(sample_counts))
            sample_counts = [base_count] * len(sample_counts)
        order_args = (config.shuffle, config.shuffle_window, rank, world_size)
        return BatchSampler(self.seed, sample_counts, extra_count, config.batch_size, *order_args)

    def get_extractor(self, case_index: int) -> PatchExtractor:
        return self.extractors[self.case_names[case_index]]

    def extract_sample(self, sample: SampleIndex, outputs: Mapping[str, Array]) -> PatchLocation:
        """Write each group's patch of `sample` to its array in `outputs`."""
        extractor = self.get_extractor(sample.case_index)
        with add_error_context(f"case {extractor.case.name}"):
            box, parameters = self.select_patch(sample)
            for name, out in outputs.items():
                extractor.extract_patch(name, box, out, parameters)
        return PatchLocation(extractor.case.name, box)

    def select_patch(self, sample: SampleIndex) -> tuple[Box, AugmentationParameters | None]:
        """Return the location of `sample`, and its augmentation parameters if it has any."""
        config, extractor = self.config.Dataset, self.get_extractor(sample.case_index)
        if self._is_random:
            box = self._sample_box(extractor, sample)
            augmentations = self.augmentations.random_sampling
        else:
            pass_index, tile_index = divmod(sample.patch_index, extractor.tile_count)
            box = extractor.get_tile(tile_index)
            augmentations = self.augmentations.grid_passes[pass_index]
        if not augmentations:
            return box, None
        is_epoch_dependent = self.is_training and config.inline_augmentations
        key = sample if is_epoch_dependent else sample._replace(epoch=0)
        generator = create_random_generator(self.seed, _AUGMENTATION_STREAM, *key)
        grid = extractor.grid.get_subgrid(add_context_slices(config.Patch, box))
        frame = PatchFrame(grid, get_singleton_axes(config.Patch))
        return box, AugmentationParameters.from_generator(augmentations, generator, frame)

    def _sample_box(self, extractor: PatchExtractor, sample: SampleIndex) -> Box:
        foreground_draw, label_draw, voxel_draw, *axis_draws = _draw_uniforms(self.seed, sample)
        probability, anchor = self.config.Dataset.Patch.foreground, None
        probability = _DEFAULT_FOREGROUND_FRACTION if probability is None else probability
        if self._foreground_group and foreground_draw < probability:
            read_voxels = partial(self._read_foreground_voxels, extractor, self._foreground_group)
            lazy_voxels = self._foreground_voxels[sample.case_index]
            if label_voxels := lazy_voxels.get_or_compute(read_voxels):
                # All labels of the case are equally likely, regardless of their size.
                voxels = label_voxels[int(label_draw * len(label_voxels))]
                anchor = voxels[int(voxel_draw * len(voxels))]
        return sample_patch_box(extractor.patch_shape, extractor.grid.shape, axis_draws, anchor)

    def _read_foreground_voxels(self, extractor: PatchExtractor, group: str) -> list[Array]:
        """Return the voxels that `prepare` sampled, on the output grid, as one array per label."""
        chain, grid = extractor.case.chains[group], extractor.grid
        source = extractor.case.open_source(chain.source_group)
        assert isinstance(source, StoredVolume)
        samples, index_map = source.read_foreground_samples(), source.grid.compute_index_map(grid)
        ignore_label = self.config.Model and self.config.Model.network.ignore_label
        voxels_by_label: dict[int, list[Array]] = {}
        for label, voxels in zip(chain.map_labels(list(samples)), samples.values(), strict=True):
            voxels = np.rint(apply_affine(index_map, voxels)).astype(np.int32)
            voxels = voxels[((voxels >= 0) & (voxels < grid.shape)).all(axis=1)]
            if label not in (0, ignore_label) and len(voxels):
                voxels_by_label.setdefault(label, []).append(voxels)
        return [np.concatenate(arrays) for arrays in voxels_by_label.values()]


def _draw_uniforms(seed: int, sample: SampleIndex) -> list[float]:
    """Return six uniform values in [0, 1).

    They are derived from a hash, because creating a generator would add 25% to the time per patch.
    """
    digest = hashlib.blake2b(struct.pack("<5Q", seed, _LOCATION_STREAM, *sample), digest_size=48)
    return [(bits >> 11) / (1 << 53) for bits in struct.unpack("<6Q", digest.digest())]
