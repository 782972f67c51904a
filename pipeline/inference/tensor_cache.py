"""A store of tensors in bounded memory that spills to a temporary file."""

import bisect
import itertools
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from io import BufferedRandom
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

_PAGE_BYTES = 256 << 10


class _SpilledTensor(NamedTuple):
    page_offsets: Sequence[int]
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device


class _SpillFile:
    """A temporary file of equal pages, so that a tensor of any size can reuse freed space."""

    def __init__(self, directory: Path | None) -> None:
        # Reads and writes that exceed the buffer bypass it, which saves a copy.
        file = tempfile.TemporaryFile(buffering=1 << 12, dir=directory)  # noqa: SIM115
        self._file = cast(BufferedRandom, file)
        self._free_offsets: list[int] = []
        self.size_bytes = 0

    def store_tensor(self, tensor: Tensor) -> _SpilledTensor:
        offsets = []
        for page in _iter_pages(tensor.cpu()):
            if not self._free_offsets:
                self._free_offsets.append(self.size_bytes)
                self.size_bytes += _PAGE_BYTES
            offsets.append(self._file.seek(self._free_offsets.pop()))
            self._file.write(page)
        return _SpilledTensor(offsets, tensor.shape, tensor.stride(), tensor.device)

    def load_tensor(self, entry: _SpilledTensor) -> Tensor:
        """Return the tensor of `entry`, and free its pages."""
        tensor = torch.empty_strided(entry.shape, entry.strides, dtype=torch.float32)
        for page, offset in zip(_iter_pages(tensor), entry.page_offsets, strict=True):
            self._file.seek(offset)
            self._file.readinto(page)
        self._free_offsets += reversed(entry.page_offsets)
        return tensor.to(entry.device)

    def close(self) -> None:
        self._file.close()


def _iter_pages(tensor: Tensor) -> Iterator[memoryview]:
    """Return views of the memory of a dense host tensor, one for each page."""
    memory = tensor.as_strided((tensor.numel(),), (1,)).numpy().data.cast("B")
    return (memory[start : start + _PAGE_BYTES] for start in range(0, len(memory), _PAGE_BYTES))


class SpillingTensorCache:
    """Holds float32 tensors until their next use, and spills those whose next use is the latest.

    An LRU policy would spill every tensor of a cyclic scan that exceeds the limit.

    Args:
        max_bytes: The limit of `resident_bytes`. A single tensor may exceed it.
        scratch_directory: The directory of the temporary file, which the first spill creates.
            None is the system's temporary directory.

    Attributes:
        resident_bytes: The total size of the tensors in memory.
    """

    def __init__(self, max_bytes: int, scratch_directory: Path | None) -> None:
        self._max_bytes, self.resident_bytes = max_bytes, 0
        self._scratch_directory, self._counter = scratch_directory, itertools.count()
        self._file: _SpillFile | None = None
        # An entry is the next use, a unique number and the key. The last entry is spilled first.
        self._spill_queue: list[tuple[int, int, Hashable]] = []
        self._resident_tensors: dict[Hashable, tuple[tuple[int, int], Tensor]] = {}
        self._spilled_tensors: dict[Hashable, _SpilledTensor] = {}

    @property
    def file_bytes(self) -> int:
        """The size of the temporary file."""
        return self._file.size_bytes if self._file else 0

    def put(self, key: Hashable, tensor: Tensor, next_use: int) -> None:
        """Take ownership of `tensor`, which must be dense in any axis order, under a new `key`."""
        priority = next_use, -next(self._counter)
        bisect.insort(self._spill_queue, (*priority, key))
        self._resident_tensors[key] = priority, tensor
        self.resident_bytes += tensor.nbytes
        while self.resident_bytes > self._max_bytes and len(self._spill_queue) > 1:
            self._file = self._file or _SpillFile(self._scratch_directory)
            *_, key = self._spill_queue[-1]
            self._spilled_tensors[key] = self._file.store_tensor(self._pop_resident_tensor(key))

    def pop(self, key: Hashable) -> Tensor | None:
        """Remove and return the tensor of `key`, with its original strides and device."""
        if self._file and key in self._spilled_tensors:
            return self._file.load_tensor(self._spilled_tensors.pop(key))
        return self._pop_resident_tensor(key) if key in self._resident_tensors else None

    def close(self) -> None:
        """Release the resident tensors and delete the temporary file."""
        self._resident_tensors.clear()
        if self._file:
            self._file.close()

    def _pop_resident_tensor(self, key: Hashable) -> Tensor:
        priority, tensor = self._resident_tensors.pop(key)
        del self._spill_queue[bisect.bisect_left(self._spill_queue, priority)]
        self.resident_bytes -= tensor.nbytes
        return tensor
