"""The warnings that name the files of a dataset that no case uses."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from pipeline.core.errors import escape_line, format_names
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.directory_tree import MANIFEST_FILE, is_ignored_directory
from pipeline.io.files import list_visible_entries
from pipeline.io.formats.dicom_files import is_dicom
from pipeline.io.formats.registry import get_scan_extension

logger = logging.getLogger(__name__)

_MAX_NAME_COUNT = 20
_DESCRIPTION_FILES = ("dataset.json", "splits_final.json", MANIFEST_FILE)


def describe_unused_files(dataset: SourceDataset) -> list[str]:
    """Return one warning for each reason why files are not used, and log each path as debug.

    A directory in which no file is used is named instead of its files.
    """
    skipped_files = {reason: dict(files) for reason, files in dataset.skipped_files.items()}
    known_paths = dataset.list_used_files() | dataset.list_skipped_files()
    known_paths |= {dataset.path / name for name in (*_DESCRIPTION_FILES, *dataset.errors_by_case)}
    known_paths = {path.absolute() for path in known_paths}
    root_directory = dataset.path.absolute()
    ancestors = {
        parent
        for directory in {path.parent for path in known_paths}
        for parent in (directory, *directory.parents)
    }
    for path in _iter_other_paths(root_directory, known_paths, ancestors):
        is_scan_like = path.is_dir() or get_scan_extension(path) or is_dicom(path)
        reason = dataset.unmatched_reason if is_scan_like else "they are not scans"
        skipped_files.setdefault(reason, {})[str(path.relative_to(root_directory))] = [path]
    messages = []
    for reason, names in skipped_files.items():
        for path in itertools.chain(*names.values()):
            logger.debug("Not used: %s", escape_line(path))
        hint = ". --verbose names all of them." if len(names) > _MAX_NAME_COUNT else ""
        messages.append(f"Not used, because {reason}: {format_names(names, _MAX_NAME_COUNT)}{hint}")
    return messages


def _iter_other_paths(
    directory: Path, known_paths: set[Path], ancestors: set[Path]
) -> Iterator[Path]:
    for path in list_visible_entries(directory) if directory.is_dir() else ():
        if path in known_paths or path.name == "__MACOSX":
            continue
        if path in ancestors:
            yield from _iter_other_paths(path, known_paths, ancestors)
        elif get_scan_extension(path) or not (path.is_dir() and is_ignored_directory(path)):
            yield path
