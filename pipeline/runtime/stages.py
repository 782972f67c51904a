"""Pipelined execution of cases in three stages: read, compute on a device, and write."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from pipeline.core.errors import FatalError
from pipeline.runtime.executors import CaseResults, ProgressCallback, track_progress

type StagedTask[T] = Callable[[str, ProgressCallback], Generator[None, None, T]]
"""A generator function that yields before and after it uses its device, and returns its result.
Each stage may run on a different thread."""


class _CancelledError(FatalError):
    """Another thread has failed or was interrupted, and raises the cause."""


def run_stages[T](task: StagedTask[T], case: str, report_progress: ProgressCallback) -> T:
    """Run all stages of `case` in the calling thread."""
    stages = task(case, report_progress)
    try:
        while True:
            next(stages)
    except StopIteration as stop:
        result: T = stop.value
        return result


def map_staged_cases[T](
    title: str, cases: Sequence[str], tasks: Sequence[StagedTask[T]], overlap_stages: bool
) -> CaseResults[T]:
    """Process each case with the first of `tasks` that is idle, and continue after a case fails.

    All compute stages of a task run on one thread, because each thread that runs a network has its
    own OpenMP team and malloc arena. For the first task, this is the calling thread, so Ctrl-C
    interrupts it immediately.

    Args:
        title: The label of the progress bar.
        cases: The case names, in the order of the results.
        tasks: One task per device.
        overlap_stages: Whether each task reads its next case and writes its previous case while it
            computes. It then has at most three cases open.

    Raises:
        FatalError: If a task raises `FatalError`. The remaining cases are cancelled.
    """
    with track_progress(title, len(cases)) as advance_progress:
        job = _StagedJob[T](cases, advance_progress, overlap_stages)
        try:
            with ThreadPoolExecutor(len(tasks)) as thread_pool:
                try:
                    futures = [thread_pool.submit(job.run_task, task) for task in tasks[1:]]
                    job.run_task(tasks[0])
                    for future in futures:
                        future.result()
                finally:
                    job.cancel_event.set()
        finally:
            job.close_cases()
    results, errors = job.outcomes.results, job.outcomes.errors
    return CaseResults(
        {case: results[case] for case in cases if case in results},
        {case: errors[case] for case in cases if case in errors},
    )


class _StagedJob[T]:
    """The state that the threads of `map_staged_cases` share."""

    def __init__(
        self,
        cases: Sequence[str],
        advance_progress: Callable[[str, float], None],
        overlap_stages: bool,
    ) -> None:
        self.outcomes, self.cancel_event = CaseResults[T](), threading.Event()
        self._pending_cases, self._advance_progress = deque(cases), advance_progress
        self._overlap_stages = overlap_stages
        self._open_cases: dict[str, Generator[None, None, T]] = {}

    def run_task(self, task: StagedTask[T]) -> None:
        """Process pending cases until none is left, or the job is cancelled."""
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            try:
                if self._overlap_stages:
                    self._run_overlapped(task, reader, writer)
                else:
                    self._run_sequentially(task)
            except _CancelledError:
                pass
            except BaseException:
                self.cancel_event.set()
                raise

    def close_cases(self) -> None:
        """Release the files of the cases that were cancelled between two stages."""
        for stages in list(self._open_cases.values()):
            with suppress(ValueError):  # After a second Ctrl-C, a stage may still be running.
                stages.close()

    def _run_sequentially(self, task: StagedTask[T]) -> None:
        while (case := self._read_next_case(task)) is not None:
            if self._run_stage(case):
                self._run_stage(case)

    def _run_overlapped(
        self, task: StagedTask[T], reader: ThreadPoolExecutor, writer: ThreadPoolExecutor
    ) -> None:
        case = self._read_next_case(task)
        pending_write: Future[bool] | None = None
        while case is not None:
            pending_read = reader.submit(self._read_next_case, task)
            if self._run_stage(case):
                if pending_write:
                    pending_write.result()
                pending_write = writer.submit(self._run_stage, case)
            case = pending_read.result()
        if pending_write:
            pending_write.result()

    def _read_next_case(self, task: StagedTask[T]) -> str | None:
        """Run the first stage of pending cases, and return the first case that has a second one."""
        while True:
            try:
                case = self._pending_cases.popleft()
            except IndexError:
                return None
            self._open_cases[case] = task(case, partial(self._report_progress, case))
            if self._run_stage(case):
                return case

    def _run_stage(self, case: str) -> bool:
        """Run the next stage of `case`, and return whether it has another one."""
        self._report_progress(case, 0)
        with self.outcomes.record_error(case):
            try:
                next(self._open_cases[case])
            except StopIteration as stop:
                self.outcomes.results[case] = stop.value
            else:
                return True
        del self._open_cases[case]
        return False

    def _report_progress(self, case: str, fraction: float) -> None:
        if self.cancel_event.is_set():
            raise _CancelledError(f"the job was cancelled during case {case}")
        if fraction:
            self._advance_progress(case, fraction)
