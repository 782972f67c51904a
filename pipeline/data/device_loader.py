"""The loader that delivers batches on a device, and augments them there.

Its workers use only NumPy. They draw the parameters, and read the voxels of the volumes that are
not on the device. Every call to the device is made by the consumer's thread, so that none can
interrupt the capture of a CUDA graph.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.augment.base import Augmentation, GroupInfo, PatchAugmentation
from pipeline.augment.device_intensity import prepare_intensity, supports_device
from pipeline.augment.device_operations import DeviceOperation
from pipeline.augment.intensity import ParametricIntensity
from pipeline.core.errors import add_error_context
from pipeline.core.statistics import Array
from pipeline.data.chains import TransformChain
from pipeline.data.device_cache import DeviceVolume, to_torch_dtype
from pipeline.data.loader import Batch, Loader
from pipeline.data.patch_extractor import PatchExtractor, TensorSpec
from pipeline.data.sampling import PatchLocation, SampleIndex
from pipeline.data.transfer import DeviceTransfer
from pipeline.data.warp_sources import Patch, WarpSourceCollector, get_source_size_factor


def find_cpu_reason(
    chain: TransformChain, spec: TensorSpec, augmentations: Sequence[Augmentation]
) -> str | None:
    """Return why a group must be extracted and augmented on the CPU, or None if it need not be."""
    if chain.patch_transforms:
        return "it has patch_transforms"
    is_rounded = spec.role == "image" and not np.can_cast(spec.dtype, np.float32)
    if is_rounded or (spec.dtype.kind == "u" and spec.dtype.itemsize > 1):
        return f"its dtype is {spec.dtype.name}"
    group = GroupInfo(chain.name, spec.role, chain.is_input)
    for augmentation in augmentations:
        applies = not isinstance(augmentation, PatchAugmentation) or augmentation.applies_to(group)
        if applies and not supports_device(augmentation):
            return f"{augmentation.get_class_name()} is not a built-in augmentation"
    return None


def get_working_dtype(spec: TensorSpec) -> np.dtype[Any]:
    """Return the dtype of a group's patches until they have been augmented."""
    return np.dtype(np.float32) if spec.role == "image" else spec.dtype


class _Stage(NamedTuple):
    """An operation on some samples of one group."""

    sample_indices: list[int]
    operation: DeviceOperation
    cache: Tensor | None = None
    """The device cache that a warp reads, or None if it reads the group's source buffer."""


class _HostBatch(Batch):
    """A batch before its copy. For a device group, it contains at most a source buffer."""

    extractors: list[PatchExtractor]
    """The extractor of each sample when the batch was allocated."""
    warps: dict[str, list[_Stage]]
    """The stages that create the patches of each device group."""
    updates: dict[str, list[_Stage]]
    """The stages that then modify those patches, in order."""


@dataclass(eq=False, repr=False)
class DeviceLoader(Loader):
    """A `Loader` whose batches are on a device. They equal a `Loader`'s within rounding.

    Attributes:
        transfer: Copies arrays to the device.
        device_groups: The groups that are augmented on the device. The others are only copied.
    """

    transfer: DeviceTransfer = field(kw_only=True)
    device_groups: Collection[str] = field(kw_only=True)

    def create_zero_batch(self) -> Batch:
        batch = super().create_zero_batch()
        batch.update(zip(list(batch), self.transfer.copy_arrays(batch.values()), strict=True))
        return batch

    def _allocate_batch(self, samples: Sequence[SampleIndex]) -> Batch:
        cpu_groups = [name for name in self.tensor_specs if name not in self.device_groups]
        batch = _HostBatch(self._allocate_groups(samples, cpu_groups))
        batch.extractors = [self.patch_sampler.get_extractor(entry.case_index) for entry in samples]
        size_factor = get_source_size_factor(self.patch_sampler.augmentations.random_sampling)
        for name in self.device_groups:
            if sample_count := _count_host_samples(batch.extractors, name):
                channel_count, *shape = batch.extractors[0].compute_read_shape(name)
                # The pinned allocator caches blocks by size, so the size is constant.
                buffer_shape = len(samples), size_factor * channel_count * math.prod(shape)
                dtype = get_working_dtype(self.tensor_specs[name])
                buffer = self._allocate_tensor(buffer_shape, dtype)[:sample_count]
                batch[name] = buffer.view(channel_count, -1)
        return batch

    def _fill_batch(
        self,
        batch: Batch,
        samples: Sequence[SampleIndex],
        release_callbacks: Sequence[Callable[[], None]],
    ) -> Batch:
        assert isinstance(batch, _HostBatch)
        collectors = {name: self._create_collector(batch, name) for name in self.device_groups}
        outputs = {name: tensor.numpy() for name, tensor in batch.items() if name not in collectors}
        patches = []
        for index, (sample, extractor) in enumerate(zip(samples, batch.extractors, strict=True)):
            with add_error_context(f"case {extractor.case.name}"):
                patches.append(patch := Patch(extractor, *self.patch_sampler.select_patch(sample)))
                for name in self.tensor_specs:
                    if name in collectors:
                        collectors[name].add_patch(index, patch)
                    else:
                        out = outputs[name][index]
                        extractor.extract_patch(name, patch.box, out, patch.parameters)
            if release_callbacks:
                release_callbacks[index]()
        batch.cuts = [PatchLocation(patch.extractor.case.name, patch.box) for patch in patches]
        batch.warps, batch.updates = {}, {}
        for name, collector in collectors.items():
            batch.warps[name] = list(starmap(_Stage, collector.prepare_warps()))
            batch.updates[name] = list(self._prepare_updates(name, patches))
        return batch

    def _create_collector(self, batch: _HostBatch, name: str) -> WarpSourceCollector:
        dtype = get_working_dtype(self.tensor_specs[name])
        return WarpSourceCollector(
            name,
            batch.extractors[0].compute_frame_box(name),
            self.patch_sampler.config.Dataset.Patch,
            buffer=batch[name].numpy() if name in batch else np.empty((0, 0), dtype),
            host_sample_count=_count_host_samples(batch.extractors, name),
        )

    def _prepare_updates(self, name: str, patches: Sequence[Patch]) -> Iterator[_Stage]:
        """Yield a stage for each intensity augmentation that a sample drew, in config order."""
        extractor, spec = patches[0].extractor, self.tensor_specs[name]
        group = GroupInfo(name, spec.role, extractor.case.chains[name].is_input)
        seeds_by_id: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for index, (_, _, parameters) in enumerate(patches):
            for augmentation, seed in parameters.patch_augmentations if parameters else ():
                seeds_by_id[id(augmentation)][index] = seed
        shape = extractor.compute_read_shape(name)
        axes = [axis for axis in range(3) if axis not in self._singleton_axes]
        for entry in self.patch_sampler.augmentations.random_sampling:
            seeds = seeds_by_id.get(id(entry))
            if seeds and isinstance(entry, ParametricIntensity) and entry.applies_to(group):
                operation = prepare_intensity(entry, [*seeds.values()], group, shape, axes)
                yield _Stage(list(seeds), operation)
        if spec.is_one_hot and seeds_by_id:  # `PatchExtractor` does this for the same samples.
            sample_indices = sorted(set().union(*seeds_by_id.values()))
            yield _Stage(sample_indices, DeviceOperation(_set_background, {}))

    def _finish_batch(self, batch: Batch) -> Batch:
        """Copy the arrays of `batch`, and queue its stages on the current stream."""
        assert isinstance(batch, _HostBatch)
        sample_count, arrays = len(batch.cuts), list[Array | Tensor](batch.values())
        for name in batch.warps:
            for stage in (*batch.warps[name], *batch.updates[name]):
                arrays += [
                    np.array(stage.sample_indices, np.int64),
                    *stage.operation.arrays.values(),
                ]
        copies = iter(self.transfer.copy_arrays(arrays))
        tensors = {name: next(copies) for name in batch}
        for name, warps in batch.warps.items():
            buffer = tensors.get(name)
            tensors[name] = _run_stages(warps, batch.updates[name], buffer, copies, sample_count)

        # Flattening gives every batch the same strides, on which compiled code depends.
        device_batch, lengths = Batch(), enumerate(batch.extractors[0].patch_shape)
        spatial_shape = [length for axis, length in lengths if axis not in self._singleton_axes]
        for name, spec in self.tensor_specs.items():
            voxels = tensors[name].to(to_torch_dtype(spec.dtype)).view(-1)
            device_batch[name] = voxels.view(sample_count, spec.channel_count, *spatial_shape)
        device_batch.cuts = batch.cuts
        return device_batch


def _run_stages(
    warps: Sequence[_Stage],
    updates: Sequence[_Stage],
    buffer: Tensor | None,
    copies: Iterator[Tensor],
    sample_count: int,
) -> Tensor:
    """Return one group's patches. `copies` has each stage's sample indices, and then its arrays."""

    def run_operation(operation: DeviceOperation, input: Tensor | None) -> Tensor:
        return operation.function(input, **{key: next(copies) for key in operation.arrays})

    for warp in warps:
        indices = next(copies)
        output = run_operation(warp.operation, buffer if warp.cache is None else warp.cache)
        if warp is warps[0]:
            patches = output.new_empty((sample_count, *output.shape[1:]))
        patches.index_copy_(0, indices, output)
    for update in updates:
        indices = next(copies)
        patches.index_copy_(0, indices, run_operation(update.operation, patches[indices]))
    return patches


def _count_host_samples(extractors: Sequence[PatchExtractor], group_name: str) -> int:
    """Return the number of samples whose volume of `group_name` is not on the device."""
    return sum(not isinstance(entry.volumes[group_name], DeviceVolume) for entry in extractors)


def _set_background(patches: Tensor) -> Tensor:
    """Set the first channel of a one-hot label map where no other channel is set."""
    patches[:, 0] = torch.logical_not(patches[:, 1:].any(dim=1))
    return patches
