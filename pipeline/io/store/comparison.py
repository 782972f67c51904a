"""Whether a stored volume still equals the scan from which it was converted."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from pipeline.core.errors import PipelineError, add_error_context
from pipeline.core.geometry import Grid, compute_orientation
from pipeline.core.volume import Volume
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.formats.dicom import DICOM_EXTENSIONS
from pipeline.io.formats.nifti import NIFTI_EXTENSIONS
from pipeline.io.formats.registry import (
    get_scan_extension,
    list_scan_files,
    open_scan,
    read_header,
)
from pipeline.io.migration import Record
from pipeline.io.paths import StorePath
from pipeline.io.pet_units import convert_pet_values, is_converted
from pipeline.io.sources import ScanSource, Source, StructureSource, get_source_name
from pipeline.io.store.access import (
    StoreUnreachableError,
)
from pipeline.io.store.volume import StoredVolume, compute_voxel_digest

# The first values of READER_VERSION that read each correctly: NIfTI geometry, DICOM values, and the
# geometry of a single DICOM frame.
_NIFTI_GEOMETRY_VERSION, _DICOM_VALUES_VERSION, _DICOM_FRAME_VERSION = 1, 2, 3


def compute_file_fingerprint(source: Source) -> Record:
    """Return the name, sizes and timestamps of a scan's files, which change when the scan does.

    The change time detects tools that restore the modification time.
    """
    file_stats = map(Path.stat, list_scan_files(source))
    file_rows = [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in file_stats]
    if len(file_rows) > 2:  # A DICOM series or a Zarr image can have thousands of files.
        file_rows = [[sum(column) for column in zip(*file_rows, strict=True)]]
    return {"name": get_source_name(source), "files": file_rows}


def compute_content_digest(source: StructureSource) -> str:
    """Return a hash of the files of `source`, and of the structure names that their paths give."""
    hasher = hashlib.sha256(repr(source.mask_names).encode())
    for path in list_scan_files(source):
        with path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:32]


def is_unchanged(volume: StoredVolume, source: Source, compare_grids: bool = True) -> bool:
    """Return whether `source` has the voxels and the grid of `volume`."""
    if volume.fingerprint == compute_file_fingerprint(source):
        return True
    # Copying a dataset changes the timestamps of its files, so compare the content.
    if isinstance(source, StructureSource):
        digest = volume.structures and volume.structures.content_digest
        return digest == compute_content_digest(source)
    with _open_source(volume, source) as scan:
        has_same_grid = not compare_grids or scan.grid.is_equivalent(volume.grid)
        return has_same_grid and compute_voxel_digest(scan) == volume.digest


def has_common_scan(dataset: SourceDataset, store_path: StorePath, cases: Iterable[str]) -> bool:
    """Return whether `dataset` has a scan from which one of `cases` in the store was converted.

    The caller must have checked the directories of `cases` for symbolic links.
    """
    modified_scans = []
    for case in cases:
        for group in dataset.files.get(case, ()):
            try:
                volume = StoredVolume(store_path / case / group)
                source = dataset.get_source(case, group)
                if compute_file_fingerprint(source) == volume.fingerprint:
                    return True
                if not isinstance(source, StructureSource):
                    modified_scans.append((volume, source))
            except StoreUnreachableError:
                raise
            except (PipelineError, OSError):
                continue
    for volume, source in modified_scans:
        # Unrelated datasets can have equal constant volumes, such as empty label maps.
        if any(moments.minimum < moments.maximum for moments in volume.moments):
            with suppress(PipelineError, OSError), _open_source(volume, source) as scan:
                has_same_shape = scan.grid.shape == volume.grid.shape
                if has_same_shape and compute_voxel_digest(scan) == volume.digest:
                    return True
    return False


@contextmanager
def _open_source(volume: StoredVolume, source: ScanSource) -> Iterator[Volume]:
    with open_scan(source, volume.role, Path(tempfile.gettempdir())) as scan:
        yield convert_pet_values(scan, use_suv=is_converted(volume.metadata))


def describe_reader_mismatch(volume: StoredVolume, source: Source) -> str | None:
    """Return how `volume` differs from what the current reader returns for its source, or None.

    The header is read only if the reader of its format has changed since `volume` was converted.
    """
    if isinstance(source, StructureSource):
        return None if volume.structures else "stored without matching its structures by name"
    extension = get_scan_extension(source)
    with add_error_context(str(source)):
        if volume.reader_version < _NIFTI_GEOMETRY_VERSION and extension in NIFTI_EXTENSIONS:
            return _describe_grid_mismatch(volume.grid, read_header(source).grid)
        if extension not in DICOM_EXTENSIONS:
            return None
        is_outdated = volume.reader_version < _DICOM_VALUES_VERSION and volume.role == "image"
        if is_outdated and read_header(source).label_header:
            return "stored without its DICOM value mapping (inversion or real-world values)"
        if volume.reader_version < _DICOM_FRAME_VERSION and volume.grid.shape[0] == 1:
            return _describe_grid_mismatch(volume.grid, read_header(source).grid)
    return None


def _describe_grid_mismatch(stored_grid: Grid, source_grid: Grid) -> str | None:
    if np.array_equal(source_grid.affine, stored_grid.affine):  # Fast path for equal affines.
        return None
    # `is_equivalent` compares corners, which do not depend on the spacing of a single slice.
    has_same_spacing = np.allclose(source_grid.spacing, stored_grid.spacing, rtol=0.01, atol=0)
    if source_grid.is_equivalent(stored_grid) and has_same_spacing:
        return None
    return (
        f"stored as {stored_grid}, orientation {compute_orientation(stored_grid)}; "
        f"the source has {source_grid}, orientation {compute_orientation(source_grid)}"
    )
