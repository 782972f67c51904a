"""Reading of small files, atomic writes, directory locks, and archiving of replaced results."""

import itertools
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline.core.errors import PipelineError, format_names
from pipeline.runtime.executors import JOB_FILE_PREFIX

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger(__name__)

MAX_TEXT_BYTES = 1 << 28
_WRITER_LOCK_NAME, _READER_LOCK_NAME = ".lock", ".readers"
LOCK_TIMEOUT_SECONDS = 600
"""The timeout for a lock whose holder may have terminated without releasing it."""


def read_text(path: Path) -> str:
    """Read a UTF-8 file of at most `MAX_TEXT_BYTES`, raising `PipelineError` on any failure."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise PipelineError(f"{path} exceeds the text limit of {MAX_TEXT_BYTES:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise PipelineError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise PipelineError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path, object_type: type[dict[str, Any]] | None = None) -> Any:
    """Parse a JSON file, constructing `object_type` from the key-value pairs of each object."""
    try:
        return json.loads(read_text(path), object_pairs_hook=object_type)
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{path} is not valid JSON: {error}") from None


def write_json(path: Path, content: object, indent: int | None = 2) -> None:
    """Write `content` to a JSON file atomically."""
    with write_atomically(path) as partial_path:
        partial_path.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")


@contextmanager
def write_atomically(path: Path, is_durable: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary path, which replaces `path` if the block raises no exception.

    Args:
        path: The file or directory to create or replace.
        is_durable: Whether to flush the file and the rename to disk, for crash safety.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial_path
        if is_durable:
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
        if partial_path.is_dir():
            remove_path(path)
        partial_path.replace(path)
        if is_durable:
            _sync_directory(path.parent)
    finally:
        remove_path(partial_path)


def _sync_directory(directory: Path) -> None:
    """Flush a rename to disk. Windows and some network file systems do not support this."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, pattern: str = "*") -> None:
    """Remove the temporary files of killed atomic writes to names that match `pattern`.

    The caller must be the only writer of these names.
    """
    for partial_path in directory.glob(f".{pattern}.*.partial"):
        remove_path(partial_path)


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` by name, except hidden ones such as .DS_Store and ._*."""
    return sorted(entry for entry in directory.iterdir() if not entry.name.startswith("."))


def check_output_file(path: Path, overwrite: bool, example_name: str) -> None:
    """Reject an `--output` that is a directory, or an existing file unless `overwrite` is set."""
    if path.is_dir():
        raise PipelineError(f"--output {path} is a directory; pass a file, such as {example_name}")
    if path.exists() and not overwrite:
        raise PipelineError(f"{path} exists. Choose another --output, or replace it with -y.")


def check_output_directory(directory: Path, marker_name: str) -> None:
    """Reject a non-empty output directory that lacks the command's marker file, `marker_name`."""
    has_no_marker = directory.exists() and not (directory / marker_name).exists()
    if has_no_marker and (directory.is_file() or list_visible_entries(directory)):
        raise PipelineError(
            f"{directory} exists and was not created by this command. Choose an empty directory."
        )


@contextmanager
def lock_directory(
    directory: Path, blocking: bool = False, lock_suffix: str = ""
) -> Iterator[None]:
    """Create `directory` and hold its exclusive writer lock.

    Args:
        directory: The directory to lock.
        blocking: Whether to wait for the current holder instead of raising `PipelineError`.
        lock_suffix: The suffix of an independent lock, for a writer of only some of the files.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with _acquire_lock(directory / (_WRITER_LOCK_NAME + lock_suffix), blocking):
        # Removing the job file of a killed command stops the dask workers that still run it.
        for job_file in directory.glob(f"{JOB_FILE_PREFIX}*"):
            job_file.unlink()
        yield


def _acquire_lock(path: Path, blocking: bool) -> AbstractContextManager[object]:
    # Without flock, filelock uses a marker file, and detects a stale one only on this host.
    lock = FileLock(path)
    while True:
        try:
            return lock.acquire(timeout=LOCK_TIMEOUT_SECONDS if blocking else 0)
        except Timeout as error:
            # The message names the holder only if filelock cannot check that it is running.
            if str(error) != str(Timeout(error.lock_file)):
                raise PipelineError(
                    f"{error} This file system does not support flock, so the lock may be stale. "
                    f"If no job is writing to {path.parent}, delete {path}."
                ) from None
            if not blocking:
                raise PipelineError(
                    f"another process is writing to {path.parent}; wait until it finishes"
                ) from None
        except OSError as error:
            raise PipelineError(f"cannot lock {path}: {error.strerror}") from None


@contextmanager
def hold_reader_lock(directory: Path) -> Iterator[None]:
    """Hold a shared lock, if `directory` is writable and its file system supports flock."""
    with ExitStack() as exit_stack:
        if sys.platform != "win32":
            with suppress(OSError):
                file = exit_stack.enter_context((directory / _READER_LOCK_NAME).open("a+b"))
                fcntl.flock(file, fcntl.LOCK_SH)
        yield


def has_readers(directory: Path) -> bool:
    """Return whether a running process is inside `hold_reader_lock(directory)`."""
    if sys.platform != "win32":
        for mode in ("r+b", "rb"):  # NFS needs write access, which another user's file may deny.
            with suppress(OSError), (directory / _READER_LOCK_NAME).open(mode) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
    return False


def create_superseded_directory(parent_directory: Path) -> Path:
    """Create the first unused `superseded_<n>` directory in `parent_directory`."""
    candidates = (parent_directory / f"superseded_{index}" for index in itertools.count(1))
    directory = next(path for path in candidates if not path.exists())
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def move_to_superseded(files: Iterable[Path], directory: Path | None = None) -> None:
    """Move `files` to `directory`, by default a new `superseded_<n>` in their parent directory."""
    if paths := list(files):
        directory = directory or create_superseded_directory(paths[0].parent)
        for path in paths:
            path.rename(directory / path.name)
        logger.warning("Moved %s to %s", format_names((path.name for path in paths), 4), directory)
