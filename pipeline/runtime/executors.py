"""Executors that run a task on each case, on local threads or on a dask.distributed cluster."""

__lazy_modules__ = ["distributed", "importlib.metadata"]

import hashlib
import json
import logging
import pickle
import secrets
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, cast

from distributed import Client, KilledWorker

from pipeline.core.errors import USER_ERRORS, FatalError, PipelineError, format_exception
from pipeline.runtime.console import create_progress_bar
from pipeline.runtime.logs import LogMessages, capture_log_messages, get_log_level, set_log_level
from pipeline.runtime.resources import get_core_count

logger = logging.getLogger(__name__)

MAX_WORKERS = 8
"""The limit on the default worker count. Each worker allocates several copies of a shard."""
JOB_FILE_PREFIX = ".order-"
"""The prefix of the file that describes a running dask job, in the job's shared directory."""
CONNECT_TIMEOUT_SECONDS = 10.0
PAUSE_TIMEOUT_SECONDS = 30.0
"""The job fails if all dask workers are paused and idle for this duration."""
_POLL_INTERVAL_SECONDS = 1.0
_MAX_SCHEDULER_FILE_BYTES = 1 << 24
_DISTRIBUTION_NAME = "volume-pipeline"
_CRASH_MESSAGE = "every worker that ran this case died, possibly from memory exhaustion"

ProgressCallback = Callable[[float], None]
"""Reports the fraction of a case completed since the last call, or raises on cancellation."""
type CaseTask[T] = Callable[[str, ProgressCallback], T]
type CaseTaskFactory[T] = Callable[[], AbstractContextManager[CaseTask[T]]]


def map_in_threads[T, R](function: Callable[[T], R], arguments: Iterable[T]) -> list[R]:
    """Call `function` on each of `arguments` in a thread pool, and return the results in order."""
    if len(arguments := list(arguments)) == 1:  # Starting a thread would take longer.
        return [function(arguments[0])]
    with ThreadPoolExecutor(min(get_core_count(), MAX_WORKERS)) as executor:
        return list(executor.map(function, arguments))


@dataclass
class CaseResults[T]:
    """The return value of each successful case, and the error message of each failed case."""

    results: dict[str, T] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def record_error(self, case: str) -> Iterator[None]:
        """Record one of `USER_ERRORS` in the block instead of raising it, unless it is fatal."""
        try:
            yield
        except FatalError:
            raise
        except USER_ERRORS as error:
            logger.debug("Case %s failed with %r", case, error)
            self.errors[case] = str(error) or "out of memory"


@dataclass(frozen=True)
class _Job:
    """The arguments of `Executor.map_cases`, with their defaults resolved."""

    cases: Sequence[str]
    task: CaseTask[Any]
    task_factory: CaseTaskFactory[Any]
    worker_count: int
    shared_directory: Path | None
    advance_progress: Callable[[str, float], None]


class Executor(ABC):
    """Runs a task on each case, with a progress bar, and continues after a case fails."""

    is_remote = False
    """Whether the tasks run in other processes."""

    def map_cases[T](
        self,
        title: str,
        cases: Sequence[str],
        task: CaseTask[T],
        *,
        worker_count: int | None = None,
        worker_limit: int | None = None,
        shared_directory: Path | None = None,
        task_factory: CaseTaskFactory[T] | None = None,
    ) -> CaseResults[T]:
        """Call `task(case, report_progress)` for each case.

        Args:
            title: The label of the progress bar.
            cases: The case names, in the order of the results.
            task: The function to call. A remote executor may call it more than once for a case.
            worker_count: The number of concurrent cases per process. The default is `MAX_WORKERS`,
                or the core count if that is lower and the executor is local.
            worker_limit: An upper bound on `worker_count`, such as the limit that memory imposes.
            shared_directory: A directory that the caller has locked and that all workers can read.
                Only a remote executor uses it, and requires it.
            task_factory: A picklable function that builds the task once on each remote worker.
                Without it, `task` itself is pickled.

        Returns:
            The results, and the message of each case that raised one of `USER_ERRORS`.

        Raises:
            FatalError: If a task raises `FatalError`. The remaining cases are cancelled.
        """
        default_count = MAX_WORKERS if self.is_remote else min(get_core_count(), MAX_WORKERS)
        worker_count = min(worker_count or default_count, worker_limit or sys.maxsize)
        factory: Any = task_factory or partial(nullcontext, task)
        logger.debug("%s: %d cases, worker_count=%d per process", title, len(cases), worker_count)
        with track_progress(title, len(cases)) as advance_progress:
            job = _Job(cases, task, factory, worker_count, shared_directory, advance_progress)
            outcomes = self._run_job(job)
        return CaseResults(
            {case: result for outcome in outcomes for case, result in outcome.results.items()},
            {case: message for outcome in outcomes for case, message in outcome.errors.items()},
        )

    @abstractmethod
    def _run_job(self, job: _Job) -> list[CaseResults[Any]]:
        """Return the result of each case, in the order of `job.cases`."""


class ThreadExecutor(Executor):
    """Runs cases on a thread pool, or in the calling thread if there is only one worker."""

    def _run_job(self, job: _Job) -> list[CaseResults[Any]]:
        cancel_event = threading.Event()

        def process_case(case: str) -> CaseResults[Any]:
            def report_progress(fraction: float) -> None:
                if cancel_event.is_set():
                    raise FatalError(f"the job was cancelled during case {case}")
                job.advance_progress(case, fraction)

            return _run_task(job.task, case, report_progress)

        if job.worker_count == 1:
            return list(map(process_case, job.cases))
        with ThreadPoolExecutor(job.worker_count) as thread_pool:
            try:
                futures = [thread_pool.submit(process_case, case) for case in job.cases]
                for future in as_completed(futures):
                    future.result()
            finally:
                cancel_event.set()
        return [future.result() for future in futures]


@dataclass(frozen=True)
class DaskExecutor(Executor):
    """Runs cases on the workers of the scheduler that `client` is connected to.

    The task factory is pickled to a job file in the shared directory, and each dask task contains
    only the path of that file and a case name. A worker that cannot read the directory therefore
    reports an error, and deleting the file cancels the job on every worker. dask reruns the cases
    of a crashed worker, which is safe because the output of each case is written atomically.
    """

    client: Any
    is_remote = True

    def _run_job(self, job: _Job) -> list[CaseResults[Any]]:
        outcomes: dict[str, CaseResults[Any] | None] = {}
        with self._publish_job(job) as job_path:
            for case, outcome in self._iter_results(job_path, job.cases):
                outcomes[case] = outcome
                job.advance_progress(case, 1)
            # dask fails all the cases that a crashed worker was running, so retry each separately.
            for case in [case for case, outcome in outcomes.items() if not outcome]:
                logger.debug("Retrying case %s in isolation, because its worker crashed", case)
                outcomes.update(self._iter_results(job_path, [case]))
        return [outcomes[case] or CaseResults({}, {case: _CRASH_MESSAGE}) for case in job.cases]

    @contextmanager
    def _publish_job(self, job: _Job) -> Iterator[Path]:
        """Write the job file. On exit, delete it and make the workers release the job."""
        assert job.shared_directory is not None, "DaskExecutor requires shared_directory"
        payload = pickle.dumps((secrets.token_hex(), job.task_factory, job.worker_count))
        job_path = job.shared_directory.absolute() / _compute_job_name(payload)
        job_path.write_bytes(payload)
        try:
            yield job_path
        finally:
            job_path.unlink()
            if self.client.status == "running":
                with suppress(OSError):
                    self.client.run(_schedule_job_cleanup, wait=False, on_error="ignore")

    def _iter_results(
        self, job_path: Path, cases: Sequence[str]
    ) -> Iterator[tuple[str, CaseResults[Any] | None]]:
        """Yield each case and its result in order of completion, or None after a crash."""
        run_case = partial(_run_remote_case, job_path, version(_DISTRIBUTION_NAME), get_log_level())
        futures = self.client.map(run_case, cases, key="case", pure=False)
        pending_cases, completion_queue = dict(zip(futures, cases, strict=True)), SimpleQueue[Any]()
        for future in futures:
            future.add_done_callback(completion_queue.put)
        try:
            while pending_cases:
                case = pending_cases.pop(future := self._wait_for_future(completion_queue))
                outcome = _fetch_result(future, case)
                future.release()  # Otherwise dask reruns the case if its worker crashes later.
                yield case, outcome
        finally:
            for future in pending_cases:
                future.release()

    def _wait_for_future(self, completion_queue: SimpleQueue[Any]) -> Any:
        """Return the next completed future, and report missing or paused workers meanwhile.

        dask itself waits indefinitely, without a message, when no worker can run a task.
        """
        paused_seconds, has_warned = 0.0, False
        while True:
            with suppress(Empty):
                return completion_queue.get(timeout=_POLL_INTERVAL_SECONDS)
            if self.client.status != "running":
                continue  # The client either reconnects or cancels its futures.
            workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
            if not (workers or has_warned):
                logger.warning("The scheduler has no workers. Waiting for one to connect.")
            has_warned, is_stalled = not workers, workers and all(map(_is_paused_and_idle, workers))
            paused_seconds = paused_seconds + _POLL_INTERVAL_SECONDS if is_stalled else 0
            if paused_seconds > PAUSE_TIMEOUT_SECONDS:
                raise PipelineError(
                    f"dask has paused every worker for {paused_seconds:.0f} s, because of high "
                    "memory use. Restart the workers with a higher --memory-limit (0 is unlimited)."
                )


@contextmanager
def open_executor(scheduler: str | None) -> Iterator[Executor]:
    """Yield the executor that the `--scheduler` option selects.

    Args:
        scheduler: The address of a dask scheduler, the path of its scheduler file, or None to use
            threads in this process.

    Raises:
        PipelineError: If the address is invalid, or the connection fails.
    """
    if scheduler is None:
        yield ThreadExecutor()
        return
    address = _resolve_address(scheduler)
    with ExitStack() as stack:
        # dask's log of a lost connection would obscure the error message. Accessing `Client` runs
        # the lazy import, which resets the log level, before the level is changed.
        dask_logger = logging.getLogger(Client.__module__)
        stack.callback(dask_logger.setLevel, dask_logger.level)
        dask_logger.setLevel(logging.CRITICAL + 1)
        try:
            client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise PipelineError(
                f"--scheduler {scheduler}: cannot connect to a dask scheduler ({error})"
            ) from None
        logger.debug("Connected to the dask scheduler at %s", address)
        yield DaskExecutor(stack.enter_context(client))


def _run_task[T](task: CaseTask[T], case: str, report_progress: ProgressCallback) -> CaseResults[T]:
    """Run `task` unless the job is cancelled, and record a user error instead of raising it."""
    report_progress(0)
    outcome = CaseResults[T]()
    with outcome.record_error(case):
        outcome.results[case] = task(case, report_progress)
    return outcome


@contextmanager
def track_progress(title: str, case_count: int) -> Iterator[Callable[[str, float], None]]:
    """Show a progress bar, and yield the function that advances it by a fraction of a case."""
    with create_progress_bar() as progress_bar:
        task_id = progress_bar.add_task(title, total=case_count, detail="")
        yield lambda case, fraction: progress_bar.update(task_id, advance=fraction, detail=case)


def divide_progress(report_progress: ProgressCallback, step_count: int) -> ProgressCallback:
    """Return the progress callback for one of `step_count` equal steps of a case."""
    return lambda fraction: report_progress(fraction / step_count)


def _resolve_address(scheduler: str) -> str:
    """Return a non-empty address, because dask starts a local cluster if it is passed none."""
    address, path = scheduler, Path(scheduler)
    if path.is_file():
        address = ""
        with path.open("rb") as file, suppress(ValueError, TypeError, KeyError, RecursionError):
            address = str(json.loads(file.read(_MAX_SCHEDULER_FILE_BYTES))["address"])
    if ":" not in address:
        raise PipelineError(
            f"--scheduler {scheduler}: expected an address such as tcp://node1:8786, or a JSON "
            "scheduler file that contains one"
        )
    return address


def _is_paused_and_idle(worker: dict[str, Any]) -> bool:
    """Return whether `worker` makes no progress. A paused worker completes its current case."""
    return worker["status"] == "paused" and not worker["metrics"]["task_counts"].get("executing")


def _fetch_result(future: Any, case: str) -> CaseResults[Any] | None:
    """Return the result of `future`, and log the messages that its worker captured."""
    try:
        outcome, log_messages = cast(tuple[CaseResults[Any], LogMessages], future.result())
    except KilledWorker:
        return None
    except CancelledError:
        raise PipelineError("the scheduler disconnected. Rerun the command to continue.") from None
    except PipelineError:
        raise
    except Exception as error:
        raise PipelineError(
            f"case {case} failed on the cluster: {format_exception(error)}. The scheduler and the "
            "workers need the same packages as this command."
        ) from error
    for level, message in log_messages:
        logger.log(level, "%s", message)
    return outcome


def _compute_job_name(payload: bytes) -> str:
    """Name a job file by its digest, so that a worker detects a modified file."""
    return JOB_FILE_PREFIX + hashlib.sha256(payload).hexdigest()


# The following code runs on the dask workers.


@dataclass(frozen=True)
class _WorkerJob:
    task: CaseTask[Any]
    semaphore: threading.Semaphore
    exit_stack: ExitStack


_worker_jobs: dict[Path, _WorkerJob] = {}
_worker_jobs_lock = threading.RLock()


def _run_remote_case(
    job_path: Path, client_version: str, log_level: int, case: str
) -> tuple[CaseResults[Any], LogMessages]:
    def check_not_cancelled(_fraction: float) -> None:
        if not job_path.exists():
            raise FatalError(f"the job was cancelled: {job_path} no longer exists")

    if (worker_version := version(_DISTRIBUTION_NAME)) != client_version:
        raise FatalError(f"a worker has pipeline {worker_version}; install {client_version}")
    set_log_level(min(log_level, get_log_level()))  # Each client filters by its level.
    with capture_log_messages() as messages:
        job = _load_job(job_path)
        with job.semaphore:
            return _run_task(job.task, case, check_not_cancelled), messages


def _load_job(path: Path) -> _WorkerJob:
    """Return the job that the file at `path` describes, and build its task on first use."""
    with _worker_jobs_lock:
        if path not in _worker_jobs:
            _close_finished_jobs()
            if not path.is_file() or _compute_job_name(payload := path.read_bytes()) != path.name:
                raise FatalError(
                    f"a worker cannot read the job file in {path.parent}. All workers need the "
                    "same files at the same paths."
                )
            _, task_factory, worker_count = pickle.loads(payload)
            task = (exit_stack := ExitStack()).enter_context(task_factory())
            _worker_jobs[path] = _WorkerJob(task, threading.Semaphore(worker_count), exit_stack)
        return _worker_jobs[path]


def _close_finished_jobs() -> None:
    with _worker_jobs_lock:
        for job_path in [job_path for job_path in _worker_jobs if not job_path.exists()]:
            _worker_jobs.pop(job_path).exit_stack.close()


async def _schedule_job_cleanup() -> None:
    """Free the memory of finished jobs, such as a model, without blocking the event loop."""
    threading.Thread(target=_close_finished_jobs).start()
