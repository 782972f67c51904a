"""Access to the files and arrays of a store: tensorstore, S3 retries and containment checks."""

__lazy_modules__ = ["tenacity", "tensorstore"]

import json
import logging
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import tensorstore as ts
from tenacity import RetryCallState, Retrying, retry_if_exception_message

from pipeline.core.errors import FatalError, PipelineError
from pipeline.io.files import read_json
from pipeline.io.paths import S3Path, StorePath
from pipeline.runtime.signals import is_stop_requested

logger = logging.getLogger(__name__)

_DATA_ERRORS = "DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "INVALID_ARGUMENT", "FAILED_PRECONDITION"
_TRANSIENT_ERROR_CODES = ("ABORTED", "UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
_HTTP_STATUS_PATTERN = re.compile(r"\[http_response_code='(\d+)'\]")
_HTTP_RANGE_NOT_SATISFIABLE = "416"
"""The HTTP status of a read beyond the end of a truncated object."""
RETRY_TIMEOUT_SECONDS = 180.0
"""The timeout for retries after transient S3 errors. It is long enough for a server to restart."""
_PROBE_TIMEOUT_SECONDS = 2
"""The retry timeout of the first request to a store, so that an invalid URI fails quickly."""

_outage_start_times: dict[tuple[str, str | None], float] = {}
"""The start of each outage, by bucket and endpoint. Threads share it, and time out together."""


class StoreUnreachableError(FatalError):
    """The S3 server did not respond or rejected a request. The stored data may be valid."""


def call_with_retries[T](
    path: StorePath,
    request: Callable[[], T],
    timeout_seconds: float | None = None,
    data_error_codes: tuple[str, ...] = _DATA_ERRORS,
) -> T:
    """Call `request`, retrying transient S3 errors until `timeout_seconds` has elapsed.

    tensorstore's built-in retries cannot be cancelled, and would restart in each thread.

    Args:
        path: The path that `request` reads. A request to a local path is called only once.
        request: A tensorstore operation, which reports errors as `ValueError`.
        timeout_seconds: The maximum duration of an outage. None is `RETRY_TIMEOUT_SECONDS`.
        data_error_codes: The status codes that indicate corrupt data, whose errors propagate.

    Raises:
        StoreUnreachableError: On timeout, on a stop signal, or on a non-transient error.
    """
    if isinstance(path, Path):
        return request()
    server = path.bucket, path.endpoint
    timeout = RETRY_TIMEOUT_SECONDS if timeout_seconds is None else timeout_seconds

    def get_outage_seconds(state: RetryCallState) -> float:
        return time.monotonic() - min(state.start_time, _outage_start_times.get(server, math.inf))

    def record_outage(state: RetryCallState) -> None:
        logger.debug("Attempt %d to read %s failed", state.attempt_number, path)
        now = time.monotonic()
        if _outage_start_times.setdefault(server, now) is now and timeout > _PROBE_TIMEOUT_SECONDS:
            logger.warning("Note: s3://%s does not respond. Retrying for %g s.", server[0], timeout)

    try:
        response = Retrying(
            retry=retry_if_exception_message(match="|".join(_TRANSIENT_ERROR_CODES)),
            stop=lambda state: is_stop_requested() or get_outage_seconds(state) >= timeout,
            wait=lambda state: min(2, get_outage_seconds(state) / 4),
            before_sleep=record_outage,
            reraise=True,
        )(request)
    except ValueError as error:
        # tensorstore reports a rejected request (HTTP 400, 307) with the code of invalid data.
        status_match = _HTTP_STATUS_PATTERN.search(str(error))
        is_rejected = status_match and status_match[1] != _HTTP_RANGE_NOT_SATISFIABLE
        if str(error).startswith(data_error_codes) and not is_rejected:
            raise
        http_code = f"HTTP {status_match[1]}: " if status_match else ""
        raise StoreUnreachableError(
            f"cannot read {path} ({http_code}{format_tensorstore_error(error)}). Check the URI, "
            "the credentials and, for a server other than Amazon's, AWS_ENDPOINT_URL."
        ) from None
    _outage_start_times.pop(server, None)
    return response


def format_tensorstore_error(error: ValueError) -> str:
    """Return tensorstore's message without the spec and the source locations that it appends."""
    suffix_pattern = r" \[(?:source locations|tensorstore_spec|os_error|http_response_)"
    return re.split(suffix_pattern, str(error))[0]


def read_zarr_json(directory: StorePath) -> Any:
    """Return the parsed metadata document of the Zarr group at `directory`."""
    if isinstance(directory, Path):
        return read_json(directory / "zarr.json")
    try:
        return json.loads(_download_zarr_json(directory))
    except ValueError:
        raise PipelineError(f"{directory}/zarr.json is missing or is not valid JSON") from None


def has_remote_group(path: S3Path) -> bool:
    """Return whether a Zarr group exists at `path`, with a short retry timeout."""
    return bool(_download_zarr_json(path, _PROBE_TIMEOUT_SECONDS))


def list_entry_names(directory: StorePath) -> set[str]:
    """Return the names of the entries of `directory`, or an empty set if it does not exist."""
    if isinstance(directory, Path):
        return set(os.listdir(directory)) if directory.is_dir() else set()  # noqa: PTH208
    keys = call_with_retries(directory, lambda: _open_kvstore(directory).list().result(), None, ())
    return {key.decode().partition("/")[0] for key in keys}


def open_array(directory: StorePath, spec: dict[str, Any], **options: Any) -> Any:
    """Open the array at `directory`, passing `spec` and `options` to `tensorstore.open`."""
    if isinstance(directory, S3Path):
        options["kvstore"] = _open_kvstore(directory)
    else:
        spec = spec | {"kvstore": {"driver": "file", "path": f"{directory.resolve()}/"}}
    return ts.open(spec, context=_get_context(), **options).result()


def _download_zarr_json(directory: S3Path, timeout_seconds: float | None = None) -> bytes:
    def read_object() -> bytes:
        return bytes(_open_kvstore(directory).read("zarr.json").result().value)

    return call_with_retries(directory, read_object, timeout_seconds, data_error_codes=())


def _open_kvstore(directory: S3Path) -> Any:
    return _open_bucket(directory.bucket, directory.endpoint) / (directory / "").key


@cache
def _open_bucket(bucket: str, endpoint: str | None) -> Any:
    """Open a bucket once, so that credentials are not resolved again for each volume."""
    # Without these timeouts, a read from a stalled connection blocks indefinitely.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "20")
    os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", "10")
    spec = {
        "driver": "s3",
        "bucket": bucket,
        "s3_request_retries": {"max_retries": 2, "initial_delay": "0.05s", "max_delay": "0.2s"},
        # The default chain also starts with the environment, but logs an error for each provider.
        "aws_credentials": {"type": "environment" if os.getenv("AWS_ACCESS_KEY_ID") else "default"},
    }
    if endpoint:  # Amazon S3 reports the region of a bucket, but other servers may not.
        spec["endpoint"] = endpoint.rstrip("/")
        spec["aws_region"] = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or ""
    return ts.KvStore.open(spec, context=_get_context()).result()


# A store may be untrusted. These two checks confine all reads and writes to its directory.


def check_entry_names(names: object, directory: StorePath) -> list[str]:
    """Return `names`, from the attributes of `directory`, if each is a valid directory name."""
    if not isinstance(names, list):
        raise PipelineError(f"{directory} has invalid attributes: expected a list, got {names!r}")
    for name in names:
        if not isinstance(name, str) or name[:1] in ("", ".") or set(name) & set("/\\\0"):
            raise PipelineError(f"{directory} lists {name!r}, which is not a directory name")
    return list(names)


def check_regular_entries(directory: StorePath, recursive: bool = True) -> None:
    """Reject symbolic links, pipes and devices in `directory`, which may itself be a link."""
    paths = [os.fspath(directory)] if isinstance(directory, Path) else []
    while paths:
        # A concurrent writer may remove a directory or an entry at any time.
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(paths.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    # Hidden directories are never read, and may be another user's temporary files.
                    paths += [entry.path] * (recursive and entry.name[0] != ".")
                elif not entry.is_file(follow_symlinks=False) and os.path.lexists(entry):
                    raise PipelineError(
                        f"{entry.path} is a symbolic link or a special file, which a store must "
                        "not contain. Remove it, or replace it with a copy of its target."
                    )


@cache
def _get_context() -> Any:
    # Cases are published by a rename and every chunk has a checksum, so no file needs an fsync.
    return ts.Context({"file_io_sync": False, "file_io_locking": {"mode": "none"}})
