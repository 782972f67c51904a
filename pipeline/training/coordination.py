"""Asynchronous agreement between the ranks on elapsed time, stop signals and read failures."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from pipeline.runtime.distributed import (
    PendingReduction,
    RankCommunicationError,
    all_reduce_max,
    get_world_size,
    start_all_reduce_max,
)
from pipeline.runtime.signals import StopFlag


class RunStatus(NamedTuple):
    """The maxima over the ranks. `signal_number` is 0 if no rank has received a stop signal."""

    elapsed_seconds: float
    signal_number: int


class RankCoordinator:
    """Gives all ranks the same inputs for their decisions between steps, without a barrier.

    Before each step, a rank reads the batch of the following step and starts one all-reduce of its
    status. The result is needed only after the step, so the all-reduce runs concurrently with it.
    A read failure is therefore known on every rank before any rank starts the affected step.

    Args:
        stop_flag: The stop flag of this rank.
        start_time: The value of `time.perf_counter` at which the elapsed time was 0.
    """

    def __init__(self, stop_flag: StopFlag, start_time: float) -> None:
        self._stop_flag, self._start_time = stop_flag, start_time
        self._status_reduction: PendingReduction | None = None

    def iterate_batches[T](self, batches: Iterable[T]) -> Iterator[T]:
        """Yield each batch that all ranks have read. With one rank, nothing is read ahead.

        Only the first batch waits for the other ranks' reads.

        Args:
            batches: The batches of this rank. Every rank must have the same number.

        Raises:
            RankCommunicationError: Instead of the first batch that another rank could not read.
                That rank raises the error of `batches` at the same position.
        """
        if get_world_size() == 1:
            yield from batches
            return
        iterator = iter(batches)
        next_batch, read_error, reduction = self._read_next_batch(iterator)
        while not reduction.wait_for_result()[-1]:
            if (batch := next_batch) is None:
                return
            next_batch, read_error, reduction = self._read_next_batch(iterator)
            yield batch
        # Rank 0 saves the last step, so no rank may exit before all have completed its collectives.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        all_reduce_max([0])
        raise read_error or RankCommunicationError("another rank could not read its batch")

    def get_status(self) -> RunStatus:
        """Return the status at the start of the last step or, with one rank, the current status."""
        if self._status_reduction is None:
            return self._get_local_status()
        elapsed_seconds, signal_number, _ = self._status_reduction.wait_for_result().tolist()
        return RunStatus(elapsed_seconds, int(signal_number))

    def _get_local_status(self) -> RunStatus:
        return RunStatus(time.perf_counter() - self._start_time, self._stop_flag.signal)

    def _read_next_batch[T](
        self, iterator: Iterator[T]
    ) -> tuple[T | None, Exception | None, PendingReduction]:
        """Read a batch, and start reducing the status, followed by whether the read failed."""
        batch, read_error = None, None
        try:
            batch = next(iterator, None)
        except Exception as error:
            read_error = error
        status = [*self._get_local_status(), read_error is not None]
        self._status_reduction = start_all_reduce_max(status)
        return batch, read_error, self._status_reduction
