"""Paths of stores: a local directory, or an `s3://` URI."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.core.errors import PipelineError

# One slash after the scheme also matches, because `Path` collapses repeated slashes.
_URI_PATTERN = re.compile(r"([a-z][a-z0-9]+):/+(.*)", re.I | re.S)


@dataclass(frozen=True)
class S3Path:
    """A read-only key prefix in an S3 bucket, with a subset of the interface of `Path`."""

    bucket: str
    key: str
    endpoint: str | None
    """The URL of the server, or None for Amazon S3."""

    def __truediv__(self, name: str) -> "S3Path":
        return replace(self, key=f"{self.key}/{name}".lstrip("/"))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def absolute(self) -> "S3Path":
        return self


StorePath = Path | S3Path


def is_uri(path: str | StorePath) -> bool:
    return bool(_URI_PATTERN.fullmatch(str(path)))


def parse_store_path(path: str | Path) -> StorePath:
    """Return an `S3Path` for an `s3://` URI and a `Path` for a local path; reject other URIs."""
    if not (match := _URI_PATTERN.fullmatch(str(path))):
        return Path(path)
    bucket, _, key = match[2].strip("/").partition("/")
    if match[1].lower() != "s3" or not bucket:
        raise PipelineError(f"{match[1]}://{match[2]} is neither a directory nor s3://BUCKET/STORE")
    return S3Path(bucket, key, os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL"))


def require_local_path(path: str | StorePath) -> Path:
    """Return `path` as a `Path`, rejecting a URI, which would name a directory called "s3:"."""
    if match := _URI_PATTERN.fullmatch(str(path)):
        raise PipelineError(
            f"{match[1]}://{match[2]}: this path must be on a file system. Only a prepared store "
            "can be read from S3; upload one with `aws s3 sync`."
        )
    return Path(str(path))
