"""The cache of transformed volumes in device memory, and the measurement of its budget."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.core.geometry import Box
from pipeline.core.statistics import Array
from pipeline.core.volume import InPlaceVolume, Volume, reshape_per_channel

_RESERVED_BYTES = 1 << 30
# The pool of a CUDA graph retains a step's activations, and eager passes allocate outside it.
_CUDA_GRAPH_PEAK_FACTOR = 3


class DeviceVolume(InPlaceVolume):
    """A copy of a volume in device memory. Reading it on the host waits for the device.

    Args:
        source: The volume whose properties are copied. `copy_voxels` copies its voxels.
        storage: The flattened volumes of one group, with the axes channel, voxel. They share one
            tensor so that one operation reads the patches of a batch from all its cases.
        storage_offset: The index of this volume's first voxel in `storage`.
    """

    def __init__(self, source: Volume, storage: Tensor, storage_offset: int) -> None:
        super().__init__(source.grid, source.channels, source.dtype, source.role)
        self.is_one_hot = source.is_one_hot
        self.storage, self.storage_offset = storage, storage_offset
        voxels = storage.narrow(1, storage_offset, source.grid.box.voxel_count)
        self._voxels, self._block_minima = voxels.unflatten(1, source.grid.shape), list[Array]()

    def copy_voxels(self, source: Volume) -> None:
        """Copy `source` block by block, so that the host never stores the full volume."""
        for box in source.iter_blocks():
            source.read_into(box, block := np.empty((self.channels, *box.shape), self.dtype))
            self._block_minima.append(block.min(axis=(1, 2, 3)))
            self._voxels[box.slices].copy_(torch.from_numpy(block).to(self.storage.dtype))

    def read_into(self, box: Box, out: Array) -> None:
        out[...] = self._voxels[box.slices].cpu().numpy()

    def _find_minimum(self) -> Array:
        return reshape_per_channel(np.min(self._block_minima, axis=0), self.dtype)


def allocate_device_volumes(
    sources: Mapping[str, Volume], dtype: np.dtype[Any], device: torch.device
) -> dict[str, DeviceVolume]:
    """Return an uninitialized copy of each of `sources`, which have the same channel count."""
    channel_count = next(iter(sources.values())).channels
    voxel_count = sum(math.prod(source.grid.shape) for source in sources.values())
    storage = torch.empty((channel_count, voxel_count), dtype=to_torch_dtype(dtype), device=device)
    volumes, storage_offset = {}, 0
    for name, source in sources.items():
        volumes[name] = DeviceVolume(source, storage, storage_offset)
        storage_offset += source.grid.box.voxel_count
    return volumes


@cache
def to_torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    torch_dtype: torch.dtype = getattr(torch, dtype.name)
    return torch_dtype


class DeviceMemory(NamedTuple):
    """The memory of a device, as measured by a dry run of the forward and backward passes."""

    free_bytes: int
    """The free memory after the dry run."""
    peak_bytes: int
    """The peak memory during the dry run."""

    @property
    def can_fit_cuda_graphs(self) -> bool:
        return _CUDA_GRAPH_PEAK_FACTOR * self.peak_bytes <= self.free_bytes

    @property
    def cache_budget_bytes(self) -> int:
        """The bytes that the cache may use. If CUDA graphs fit, they still fit with the cache.

        The margin is for memory that a dry run does not allocate: the optimizer's state, the pool
        of a CUDA graph, validation, and other processes.
        """
        budget_bytes = max(0, self.free_bytes - 2 * self.peak_bytes - _RESERVED_BYTES) // 2
        if self.can_fit_cuda_graphs:
            return min(budget_bytes, self.free_bytes - _CUDA_GRAPH_PEAK_FACTOR * self.peak_bytes)
        return budget_bytes


def measure_device_memory(device: torch.device, run_passes: Callable[[], None]) -> DeviceMemory:
    """Return the memory of a CUDA device, with the peak of the second of two `run_passes` calls.

    In the first call, cuDNN benchmarks its algorithms with workspaces that may fill the device.
    """
    run_passes()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    run_passes()
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return DeviceMemory(free_bytes, torch.cuda.max_memory_reserved(device))
