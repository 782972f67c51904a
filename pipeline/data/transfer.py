"""The copy of a batch's arrays from the host to its device."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.statistics import Array
from pipeline.data.device_cache import to_torch_dtype

MAX_QUEUED_BATCHES = 3
"""The number of earlier batches whose steps the device may have queued during a copy."""


class DeviceTransfer:
    """Copies arrays on a separate stream, so that the copy overlaps with the previous step.

    Args:
        device: The destination. On the CPU, tensors are returned without a copy.
        pin_memory: Whether to copy NumPy arrays through page-locked memory, without which a copy
            blocks the host.
    """

    def __init__(self, device: torch.device, pin_memory: bool) -> None:
        self.device, self._pin_memory = device, pin_memory
        self._copy_stream = None if device.type == "cpu" else torch.Stream(device)
        self._step_events: deque[torch.Event] = deque()

    def copy_arrays(self, arrays: Iterable[Array | Tensor]) -> list[Tensor]:
        """Return the arrays of one batch on the device, for later work on the current stream.

        The NumPy arrays of each dtype are concatenated, because every copy has a fixed cost.
        """
        arrays, arrays_by_dtype = list(arrays), defaultdict[np.dtype[Any], list[Array]](list)
        for array in arrays:
            if not isinstance(array, Tensor):
                arrays_by_dtype[array.dtype].append(array)
        buffers = map(self._concatenate_arrays, arrays_by_dtype.values())
        tensors = (array for array in arrays if isinstance(array, Tensor))
        copies = iter(self._copy_tensors([*buffers, *tensors]))
        segments_by_dtype = {
            dtype: iter(next(copies).split_with_sizes([array.size for array in members]))
            for dtype, members in arrays_by_dtype.items()
        }
        return [
            next(copies)
            if isinstance(array, Tensor)
            else next(segments_by_dtype[array.dtype]).view(array.shape)
            for array in arrays
        ]

    def _concatenate_arrays(self, arrays: Sequence[Array]) -> Tensor:
        size, dtype = sum(array.size for array in arrays), to_torch_dtype(arrays[0].dtype)
        buffer = torch.empty(size, dtype=dtype, pin_memory=self._pin_memory)
        np.concatenate([array.ravel() for array in arrays], out=buffer.numpy())
        return buffer

    def _copy_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        if self._copy_stream is None:
            return tensors
        compute_stream = torch.accelerator.current_stream(self.device)

        # No step waits for the device, so the host could otherwise fill its memory with batches.
        self._step_events.append(compute_stream.record_event())
        if len(self._step_events) > MAX_QUEUED_BATCHES:
            self._step_events.popleft().synchronize()

        # torch's pinned allocator does not reuse a block until its copy has finished.
        with self._copy_stream:
            tensors = [tensor.to(self.device, non_blocking=True) for tensor in tensors]
        compute_stream.wait_event(self._copy_stream.record_event())
        for tensor in tensors:
            tensor.record_stream(compute_stream)  # A later copy must not overwrite it too early.
        return tensors
