"""The record of a run's validation directory, which separates its files from those of the user."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from pipeline.core.errors import PipelineError
from pipeline.inference.records import (
    CompletionRecord,
    MarkerRecord,
    PredictionManifest,
    compute_file_digest,
)
from pipeline.io.migration import StoredFormat

VALIDATION_DIRECTORY_NAME = "validation"
MEMBER_OPTION = "the members that held out each case"
"""The `member` option in the directory's manifest. No value of `predict --member` equals it."""


class ValidationRecord(MarkerRecord):
    """Lists the files of a complete validation directory."""

    FILE = ".validation.json"
    FORMAT = StoredFormat("validation record")

    digests: dict[str, str]
    """The SHA-256 of each prediction and report file, by its path relative to the directory."""

    @classmethod
    def from_paths(cls, directory: Path, paths: Iterable[Path]) -> Self:
        """Return the record of `paths`, which are in `directory`."""
        names = {path: path.relative_to(directory).as_posix() for path in paths}
        return cls(digests={name: compute_file_digest(path) for path, name in names.items()})


def read_validation_manifest(directory: Path) -> PredictionManifest | None:
    """Return the manifest of `directory` if it is readable and training wrote it, not `predict`."""
    with suppress(PipelineError):
        manifest = PredictionManifest.read_record(directory)
        if manifest and manifest.options.get("member") == MEMBER_OPTION:
            return manifest
    return None


def is_complete(directory: Path) -> bool:
    """Return whether the writing of `directory` has finished, and all of its files exist."""
    record = ValidationRecord.read_record(directory)
    return record is not None and all((directory / name).exists() for name in record.digests)


def list_user_files(directory: Path) -> list[Path]:
    """Return the entries of a validation directory that training did not write in this form."""
    if not directory.is_dir():
        return [directory] if directory.exists() else []
    if not read_validation_manifest(directory):
        return sorted(directory.iterdir())
    record = ValidationRecord.read_record(directory)
    expected_digests = set(record.digests.items() if record else ())
    paths = []
    for entry in sorted(directory.iterdir()):
        paths += sorted(entry.iterdir()) if entry.is_dir() else [entry]
        # After an interruption, only the record of each case has the digests of its files.
        if case_record := CompletionRecord.read_record(entry):
            case_digests = (*case_record.digests.items(), *case_record.pending_digests.items())
            expected_digests |= {(f"{entry.name}/{name}", digest) for name, digest in case_digests}
    expected_names = {name for name, _ in expected_digests}
    record_names = (PredictionManifest.FILE, CompletionRecord.FILE, ValidationRecord.FILE)

    def is_user_file(path: Path) -> bool:
        if path.name in record_names or path.match(".*.partial"):
            return False
        name = path.relative_to(directory).as_posix()
        is_expected = name in expected_names and path.exists()
        return not (is_expected and (name, compute_file_digest(path)) in expected_digests)

    return list(filter(is_user_file, paths))
