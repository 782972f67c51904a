"""A thread-safe FIFO cache of full volumes, bounded in bytes and in entries."""

import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pipeline.core.statistics import Array
from pipeline.core.volume import LazyValue


@dataclass
class _BufferEntry:
    nbytes: int
    reader_count: int = 0
    voxels: LazyValue[Array] = field(default_factory=LazyValue)


class VolumeBuffer:
    """A FIFO cache of voxel arrays that the worker threads of one rank share.

    Workers run out of order, so a later sample could evict an entry before an earlier sample has
    read it. Samples therefore reserve their entries in sampling order, and an eviction waits for
    earlier reservations. The earliest sample has no earlier reservation, so no deadlock occurs.

    Args:
        max_bytes: The limit on the total size of the entries.
        max_entries: The limit on the number of entries. With 0, an entry is evicted as soon as it
            has no readers.
        max_concurrent_loads: The number of entries that may be loading at the same time.

    Attributes:
        load_counts: The number of loads of each key.
    """

    def __init__(
        self, max_bytes: int = 0, max_entries: int = 0, max_concurrent_loads: int = 1
    ) -> None:
        self._max_bytes, self._max_entries = max_bytes, max_entries
        self._load_semaphore = threading.Semaphore(max_concurrent_loads)
        self._condition = threading.Condition()
        self._entries: dict[Hashable, _BufferEntry] = {}
        self._reservations: defaultdict[Hashable, set[int]] = defaultdict(set)
        self._sequence_numbers = itertools.count()
        self.load_counts: Counter[Hashable] = Counter()

    @contextmanager
    def acquire_entry(
        self, key: Hashable, nbytes: int, load_array: Callable[[], Array]
    ) -> Iterator[Array]:
        """Yield the array for `key`, and protect it from eviction until the block exits.

        On a cache miss, wait until `nbytes` are available, and then call `load_array`.
        """

        def load_voxels() -> Array:
            with self._load_semaphore:
                self.load_counts[key] += 1
                return load_array()

        with self._condition:
            self._condition.wait_for(lambda: key in self._entries or self._try_evict(key, nbytes))
            entry = self._entries.setdefault(key, _BufferEntry(nbytes))
            entry.reader_count += 1
        try:
            yield entry.voxels.get_or_compute(load_voxels)
        finally:
            with self._condition:
                entry.reader_count -= 1
                if not entry.reader_count and not self._max_entries:
                    del self._entries[key]
                self._condition.notify_all()

    def clear_entries(self) -> None:
        """Evict every entry. No thread may be reading one."""
        with self._condition:
            self._entries.clear()

    def reserve_entries(self, keys: Iterable[Hashable]) -> Callable[[], None]:
        """Reserve `keys` for the next sample, and return an idempotent function to release them."""
        with self._condition:
            sequence_number = next(self._sequence_numbers)
            reservation_sets = [self._reservations[key] for key in keys]
            for reservations in reservation_sets:
                reservations.add(sequence_number)

        def release_entries() -> None:
            with self._condition:
                for reservations in reservation_sets:
                    reservations.discard(sequence_number)
                self._condition.notify_all()

        return release_entries

    def _try_evict(self, key: Hashable, nbytes: int) -> bool:
        """Evict the oldest entries until `nbytes` are free. Return False at an entry in use."""
        sequence_number = min(self._reservations[key], default=-1)
        while self._entries and (
            len(self._entries) >= self._max_entries
            or nbytes + sum(entry.nbytes for entry in self._entries.values()) > self._max_bytes
        ):
            oldest_key = next(iter(self._entries))
            is_reserved = min(self._reservations[oldest_key], default=math.inf) < sequence_number
            if is_reserved or self._entries[oldest_key].reader_count:
                return False
            del self._entries[oldest_key]
        return True
