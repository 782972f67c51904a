"""The loader, whose worker threads prefetch batches of tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.buffer import VolumeBuffer
from pipeline.core.geometry import Box, Shape
from pipeline.data.memory_plan import MemoryPlan
from pipeline.data.patch_extractor import TensorSpec
from pipeline.data.patches import get_singleton_axes
from pipeline.data.sampling import BatchSampler, PatchLocation, PatchSampler, SampleIndex
from pipeline.transforms.views import find_full_volume_view

type _Callback = Callable[[], None]


class Batch(dict[str, Tensor]):
    """The tensors of one step, by destination group.

    Attributes:
        cuts: The case name (`case`) and the location (`box`) of each sample.
    """

    cuts: list[PatchLocation]


def squeeze_singleton_axes(patches: Tensor, axes: Sequence[int]) -> Tensor:
    """Remove the spatial `axes` (0 is z) from a tensor with the axes batch, channel, z, y, x."""
    return patches.squeeze([axis + 2 for axis in axes]) if axes else patches


def unsqueeze_singleton_axes(patches: Tensor, axes: Sequence[int]) -> Tensor:
    """Restore the spatial `axes` that `squeeze_singleton_axes` removed."""
    for axis in axes:
        patches = patches.unsqueeze(axis + 2)
    return patches


@dataclass(eq=False, repr=False)
class Loader(AbstractContextManager["Loader"]):
    """An iterable of batches, in which each iteration yields the next epoch.

    Use it as a context manager, or call `close`, to stop its worker threads.

    Attributes:
        batch_sampler: Computes the samples of each step.
        patch_sampler: Extracts the patches of each sample.
        tensor_specs: The channel count and dtype of each destination group.
        memory_plan: The worker count, the prefetch depth and the loading mode of each volume.
        buffer: The buffer of the volumes whose loading mode is `buffered`.
        epoch: The epoch that the next iteration yields. Assign it to select another epoch; the
            batches depend on no other state.
    """

    batch_sampler: BatchSampler
    patch_sampler: PatchSampler
    tensor_specs: Mapping[str, TensorSpec]
    memory_plan: MemoryPlan
    buffer: VolumeBuffer
    epoch: int = 0

    def __post_init__(self) -> None:
        self._singleton_axes = get_singleton_axes(self.patch_sampler.config.Dataset.Patch)
        self._executor: ThreadPoolExecutor | None = None
        self._futures: dict[int, Future[Batch]] = {}

    def __len__(self) -> int:
        return self.batch_sampler.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        self.epoch += 1
        return self.iterate_batches((self.epoch - 1) * len(self), self.epoch * len(self))

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers and discard prefetched batches. The next iteration restarts them."""
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
        self._executor = None
        self._futures.clear()

    def load_batch(self, step: int) -> Batch:
        """Load the batch of `step`, counted from the first epoch, on the calling thread."""
        samples = self.batch_sampler.compute_batch(step)
        return self._finish_batch(self._fill_batch(self._allocate_batch(samples), samples, ()))

    def create_zero_batch(self) -> Batch:
        """Return a batch of zeros, for a dry run of a network."""
        samples = [SampleIndex(0, 0, 0)] * self.batch_sampler.batch_size
        batch = self._allocate_groups(samples, self.tensor_specs)
        for tensor in batch.values():
            tensor.zero_()
        box = Box.from_shape(self.patch_sampler.get_extractor(0).patch_shape)
        batch.cuts = [PatchLocation("none", box)] * len(samples)
        return batch

    def iterate_batches(self, start_step: int, stop_step: int) -> Iterator[Batch]:
        """Yield the batches of `range(start_step, stop_step)`, prefetched by the workers."""
        if not (plan := self.memory_plan).worker_count:
            yield from map(self.load_batch, range(start_step, stop_step))
            return
        for step in range(start_step, stop_step):
            if next(iter(self._futures), step) != step:
                self.close()  # These batches were prefetched for an abandoned iteration.
            prefetch_stop = step + 1 + plan.prefetch_count
            if not plan.persistent_workers:
                prefetch_stop = min(prefetch_stop, stop_step)
            for prefetch_step in range(step + len(self._futures), prefetch_stop):
                self._futures[prefetch_step] = self._submit_batch(prefetch_step)
            yield self._finish_batch(self._futures.pop(step).result())
        if not plan.persistent_workers:
            self.close()

    def _submit_batch(self, step: int) -> Future[Batch]:
        plan, samples = self.memory_plan, self.batch_sampler.compute_batch(step)
        self._executor = self._executor or ThreadPoolExecutor(plan.worker_count, "pipeline-loader")
        release_callbacks = list(map(self._reserve_volumes, samples)) if plan.buffer_bytes else []
        batch = self._allocate_batch(samples)
        future = self._executor.submit(self._fill_batch, batch, samples, release_callbacks)
        future.add_done_callback(lambda _: [callback() for callback in release_callbacks])
        return future

    def _reserve_volumes(self, sample: SampleIndex) -> _Callback:
        """Reserve the buffer entries of `sample`, and return the function that releases them."""
        volumes = self.patch_sampler.get_extractor(sample.case_index).volumes.values()
        return self.buffer.reserve_entries(filter(None, map(find_full_volume_view, volumes)))

    def _allocate_batch(self, samples: Sequence[SampleIndex]) -> Batch:
        """Return an uninitialized batch.

        This runs on the consumer's thread, which reuses the memory that it has just freed. A
        worker's allocator would return that memory to the system, and page-fault it in again.
        """
        return self._allocate_groups(samples, self.tensor_specs)

    def _allocate_groups(self, samples: Sequence[SampleIndex], group_names: Iterable[str]) -> Batch:
        patch_shape = self.patch_sampler.get_extractor(samples[0].case_index).patch_shape
        batch = Batch()
        for name in group_names:
            spec = self.tensor_specs[name]
            shape = (len(samples), spec.channel_count, *patch_shape)
            tensor = self._allocate_tensor(shape, spec.dtype)
            batch[name] = squeeze_singleton_axes(tensor, self._singleton_axes)
        return batch

    def _allocate_tensor(self, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        if self.memory_plan.requirements.pin_memory:
            return torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)
        return torch.from_numpy(np.empty(shape, dtype))

    def _fill_batch(
        self, batch: Batch, samples: Sequence[SampleIndex], release_callbacks: Sequence[_Callback]
    ) -> Batch:
        batch.cuts, arrays = [], {name: tensor.numpy() for name, tensor in batch.items()}
        for index, sample in enumerate(samples):
            outputs = {name: array[index] for name, array in arrays.items()}
            batch.cuts.append(self.patch_sampler.extract_sample(sample, outputs))
            if release_callbacks:
                release_callbacks[index]()
        return batch

    def _finish_batch(self, batch: Batch) -> Batch:
        """Return the batch to deliver for a filled `batch`. This runs on the consumer's thread."""
        return batch
