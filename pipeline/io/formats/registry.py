"""The registry of readers and writers, and the functions that dispatch to them by path."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.core.geometry import Grid
from pipeline.core.volume import Role, SourceMetadata, Volume
from pipeline.io.files import list_visible_entries
from pipeline.io.formats.base import HeaderReader, ScanReader, ScanWriter, VolumeContext
from pipeline.io.formats.dicom import DICOM_EXTENSIONS, DicomReader, read_series_uid
from pipeline.io.formats.dicom_files import is_dicom
from pipeline.io.formats.metaimage import MetaImageReader, MetaImageWriter
from pipeline.io.formats.nifti import NIFTI_EXTENSIONS, NiftiReader, NiftiWriter
from pipeline.io.formats.nrrd import NrrdReader
from pipeline.io.formats.nrrd_writer import NrrdWriter
from pipeline.io.formats.ome_zarr import OmeZarrReader, OmeZarrWriter
from pipeline.io.formats.raster import RASTER_EXTENSIONS, RasterReader, RasterWriter
from pipeline.io.formats.voxels import ImageHeader, require_regular_file
from pipeline.io.sources import DicomSeries, ScanSource, Source, get_source_path

logger = logging.getLogger(__name__)

_DICOM_READER = DicomReader()
_DICOM_SAMPLE_SIZE = 8  # The number of files that `has_dicom_slices` parses in a directory.

READERS = (
    MetaImageReader(),
    NiftiReader(),
    NrrdReader(),
    _DICOM_READER,
    OmeZarrReader(),
    RasterReader(),
)
"""The readers, in order of precedence."""
WRITERS = (
    MetaImageWriter(),
    *map(NiftiWriter, [".nii", ".nii.gz"]),
    NrrdWriter(),
    OmeZarrWriter(),
    *map(RasterWriter, RASTER_EXTENSIONS),
)
INPUT_EXTENSIONS = tuple(extension for reader in READERS for extension in reader.extensions)
OUTPUT_EXTENSIONS = tuple(writer.extension for writer in WRITERS)


def get_reader(path: Path) -> ScanReader:
    """Return the reader for `path`. The fallback is DICOM, whose files can have any name."""
    return next((reader for reader in READERS if reader.can_read(path)), _DICOM_READER)


def get_writer(path: Path) -> ScanWriter:
    """Return the writer for an output path."""
    return WRITERS[OUTPUT_EXTENSIONS.index(get_output_extension(path))]


def get_scan_extension(source: Source) -> str:
    """Return the scan extension of the path of `source` in lowercase, or "" if it has none."""
    return next(filter(get_source_path(source).name.lower().endswith, INPUT_EXTENSIONS), "")


def get_scan_stem(path: Path) -> str:
    """Return the file name without its scan extension."""
    return path.name[: len(path.name) - len(get_scan_extension(path))]


def get_output_extension(path: Path) -> str:
    """Return the extension of an output that is computed from the scan at `path`."""
    extension = get_scan_extension(path)
    return extension if extension in OUTPUT_EXTENSIONS else get_reader(path).output_extension


def is_interleaved_format(path: Path) -> bool:
    """Return whether the output format of `path` has the channel axis innermost."""
    return get_writer(path).is_interleaved


def can_have_metadata(path: Path, grid: Grid) -> bool:
    """Return whether the scan at `path` can have metadata that store format 1 omits."""
    extension = get_scan_extension(path)
    may_be_2d = grid.shape[0] == 1 and extension not in OmeZarrReader.extensions
    return may_be_2d or extension in (*DICOM_EXTENSIONS, *NIFTI_EXTENSIONS)


def list_scan_files(source: Source) -> list[Path]:
    """Return all the files that a scan consists of, excluding an image that it refers to."""
    if isinstance(source, Path):
        return get_reader(source).list_files(source)
    if isinstance(source, DicomSeries):
        return list(source.files)
    return [file for path in source.files for file in list_scan_files(path)]


def list_scans(directory: Path, include_rasters: bool = False) -> list[Path]:
    """Return the scan files, OME-Zarr images and DICOM series directories in `directory`.

    DICOM slices that are directly in `directory` are excluded, since they form a single scan.
    PNG, BMP and TIFF files need `include_rasters`, since those beside other scans are screenshots.
    """
    has_slices = has_dicom_slices(directory)

    def is_scan(path: Path) -> bool:
        if not (get_scan_extension(path) or path.is_dir()):
            return False
        if get_scan_extension(path) in RASTER_EXTENSIONS and not path.is_dir():
            return include_rasters
        if (reader := get_reader(path)) is _DICOM_READER and path.is_dir():
            return bool(_sample_dicom_files(path))
        return not (has_slices and reader is _DICOM_READER) and reader.is_scan(path)

    return list(filter(is_scan, list_visible_entries(directory)))


def has_dicom_slices(directory: Path) -> bool:
    """Return whether the DICOM files in `directory` are slices of a series, not separate scans."""
    if len(paths := _sample_dicom_files(directory)) < 2:
        return False
    series_uids = list(filter(None, map(read_series_uid, paths)))
    return len(set(series_uids)) < len(series_uids)


def read_header(source: ScanSource) -> ImageHeader:
    """Parse the header of a scan without reading its voxels.

    Raises:
        PipelineError: If the scan is missing or corrupt, or its format has no header.
    """
    if isinstance(source, DicomSeries):
        return _DICOM_READER.read_series_header(source)
    if not isinstance(reader := _get_checked_reader(source), HeaderReader):
        raise PipelineError(f"the format {get_scan_extension(source)} has no header; use open_scan")
    return reader.read_header(source)


def describe_scan(
    source: ScanSource, scratch_directory: Path | None
) -> tuple[Grid, SourceMetadata]:
    """Return the grid and the metadata of a scan, from its header if the format has one."""
    if isinstance(source, DicomSeries) or isinstance(get_reader(source), HeaderReader):
        with add_error_context(str(source)):
            header = read_header(source)
        return header.grid, header.metadata
    with open_scan(source, "image", scratch_directory) as volume:
        return volume.grid, volume.metadata


@contextmanager
def open_scan(source: ScanSource, role: Role, scratch_directory: Path | None) -> Iterator[Volume]:
    """Open a scan of any supported format as a volume.

    Args:
        source: A scan file, an OME-Zarr image, a directory of DICOM slices or a DICOM series.
        role: The role of the volume. DICOM value mappings apply only to the role `image`.
        scratch_directory: The directory into which a large compressed scan is decoded.

    Raises:
        PipelineError: If the scan is missing, corrupt or in an unsupported format.
    """
    with ExitStack() as stack:
        with add_error_context(str(source)):
            if isinstance(source, DicomSeries):
                context: VolumeContext = _DICOM_READER.open_series(source, role, scratch_directory)
            else:
                reader = _get_checked_reader(source)
                logger.debug("Opening %s with %s", source, type(reader).__name__)
                context = reader.open_volume(source, role, scratch_directory)
            volume = stack.enter_context(context)
        yield volume


def write_scan(volume: Volume, path: Path, source_metadata: SourceMetadata | None = None) -> None:
    """Write a volume atomically, in the format that the extension of `path` selects.

    Args:
        volume: The volume to write. It is read block by block.
        path: The output path, which ends with one of `OUTPUT_EXTENSIONS`.
        source_metadata: The metadata of a scan on the same grid, which the output header copies.
    """
    get_writer(path).write_volume(volume, path, source_metadata or SourceMetadata())


def _get_checked_reader(path: Path) -> ScanReader:
    if not (path.is_dir() or get_scan_extension(require_regular_file(path)) or is_dicom(path)):
        extensions = format_names(INPUT_EXTENSIONS, 20)
        raise PipelineError(f"unknown format {path.suffix!r}; expected one of {extensions}")
    return get_reader(path)


def _sample_dicom_files(directory: Path) -> list[Path]:
    entries = list_visible_entries(directory)
    candidates = (path for path in entries if get_scan_extension(path) in DICOM_EXTENSIONS)
    return list(itertools.islice(filter(is_dicom, candidates), _DICOM_SAMPLE_SIZE))
