"""Listing the files of a source directory."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.io.files import list_visible_entries
from pipeline.io.formats.registry import list_scans

MANIFEST_FILE = "predictions.json"


def has_manifest(directory: Path) -> bool:
    """Return whether `directory` is the output directory of `predict`."""
    return (directory / MANIFEST_FILE).exists()


def is_ignored_directory(directory: Path) -> bool:
    """Return whether `directory` is a Zarr group, a prediction directory or macOS metadata."""
    is_zarr = directory.suffix.lower() == ".zarr" or (directory / "zarr.json").exists()
    return is_zarr or directory.name == "__MACOSX" or has_manifest(directory)


def iter_directories(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield `directory` and its subdirectories. Links are followed, unless they form a cycle."""
    if (real_path := directory.resolve()) not in ancestors:
        yield directory
        for path in list_visible_entries(directory):
            if path.is_dir() and not is_ignored_directory(path):
                yield from iter_directories(path, ancestors | {real_path})


def list_scans_or_rasters(directory: Path) -> list[Path]:
    """Return the scans in `directory` or, if it has none, its PNG, BMP and TIFF files."""
    if not directory.is_dir():
        return []
    return list_scans(directory) or list_scans(directory, include_rasters=True)
