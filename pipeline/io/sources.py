"""The files from which one volume is read. Discovery creates these values, and readers open them.

They are immutable and picklable, and hold no header value other than UIDs.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class DicomSeries:
    """The image files of one DICOM series, which may share directories with other files."""

    path: Path
    """The only file, or else the innermost directory that contains all `files`."""
    files: tuple[Path, ...]

    def __str__(self) -> str:
        return str(self.path)


type ScanSource = Path | DicomSeries
"""A path is a scan file, an OME-Zarr image, or a directory that contains one DICOM series."""


@dataclass(frozen=True)
class StructureSource:
    """The files with the named structures of one label map, and the image that they refer to."""

    path: Path
    """The only file, or else the innermost directory that contains all `files`."""
    files: tuple[Path, ...]
    """RTSTRUCT, DICOM SEG or .seg.nrrd files, or one mask file for each structure."""
    image: ScanSource | None
    """The scan on whose grid the label map lies, or None if the case has no such scan."""
    mask_names: tuple[str, ...] = ()
    """If `files` are masks, the structure name of each. Other files name their structures."""

    @classmethod
    def from_masks(cls, names_by_path: Mapping[Path, str]) -> Self:
        """Create a source without an image from the structure name of each mask file."""
        paths = tuple(names_by_path)
        return cls(find_common_path(paths), paths, None, tuple(names_by_path.values()))

    def __str__(self) -> str:
        return str(self.path)


type Source = ScanSource | StructureSource


def get_source_path(source: Source) -> Path:
    """Return the path that represents `source` in messages and records."""
    return source if isinstance(source, Path) else source.path


def get_source_name(source: Source) -> str:
    """Return the file name that a store records. Exports often name paths after the patient."""
    if isinstance(source, DicomSeries):
        return "series.dcm"
    is_renamed = isinstance(source, StructureSource) and source.path.suffix.lower() != ".nrrd"
    return "structures" if is_renamed else get_source_path(source).name


def find_common_path(paths: Iterable[Path]) -> Path:
    """Return the only path, or else the innermost directory that contains all `paths`."""
    return Path(os.path.commonpath(list(paths)))
