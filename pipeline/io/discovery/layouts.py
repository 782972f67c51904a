"""The detection of a dataset's layout."""

from pathlib import Path

from pipeline.core.errors import PipelineError, format_names
from pipeline.io.discovery.bids import discover_bids
from pipeline.io.discovery.case_directories import discover_case_directories
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.decathlon import discover_decathlon
from pipeline.io.discovery.dicom_directories import add_dicom_segmentations, index_groups, is_export
from pipeline.io.discovery.dicom_export import discover_export
from pipeline.io.discovery.directory_tree import has_manifest
from pipeline.io.discovery.pairing import pair_files_by_grid
from pipeline.io.discovery.parallel_directories import discover_parallel_directories
from pipeline.io.discovery.series_patterns import SeriesPatterns
from pipeline.io.formats.raster import RASTER_EXTENSIONS
from pipeline.io.formats.registry import INPUT_EXTENSIONS

_VOLUME_EXTENSIONS = [name for name in INPUT_EXTENSIONS if name not in RASTER_EXTENSIONS]
SUPPORTED_LAYOUTS_HINT = (
    f"Expected <case>/<group> scans ({format_names(_VOLUME_EXTENSIONS, 20)}, or a directory of "
    "DICOM slices); a DICOM export; images/ and labels/; BIDS; or imagesTr and labelsTr as in the "
    "Decathlon and nnU-Net."
)


def discover_dataset(
    root_directory: Path, series_patterns: SeriesPatterns | None = None
) -> SourceDataset:
    """Find the cases and groups of a dataset, without reading any voxels.

    Args:
        root_directory: The dataset's directory.
        series_patterns: The value of --series. With it, the dataset is read as a DICOM export.

    Returns:
        The dataset. It has no cases if `root_directory` has no supported layout.

    Raises:
        PipelineError: If `root_directory` is not a directory, its dataset.json is invalid, or a
            pattern matches no series.
    """
    check_source_directory(root_directory)
    if not series_patterns and (dataset := discover_named_layout(root_directory)).cases:
        return dataset
    return discover_export(root_directory, series_patterns or {}, is_for_training=True)


def discover_named_layout(root_directory: Path, series_group: str = "image") -> SourceDataset:
    """Find the cases of a layout in which paths name the cases and groups.

    Args:
        root_directory: The dataset's directory.
        series_group: The group name for DICOM slices that are directly in a case's directory.

    Returns:
        The dataset. It has no cases if `root_directory` has no such layout.
    """
    if (dataset := discover_decathlon(root_directory)).cases:
        return dataset
    for discover_layout in (discover_bids, discover_parallel_directories):
        if (dataset := discover_layout(root_directory)).cases:
            indexes = index_groups(dataset)
            break
    else:
        dataset = discover_case_directories(root_directory, series_group)
        if has_manifest(root_directory):  # The manifest names the labels of predictions.
            return dataset
        if not dataset.cases or is_export(dataset, indexes := index_groups(dataset)):
            return SourceDataset(root_directory)
    add_dicom_segmentations(dataset, indexes)
    pair_files_by_grid(dataset)
    return dataset


def check_source_directory(path: Path) -> None:
    if not path.is_dir():
        raise PipelineError(f"{path} is {'not a directory' if path.exists() else 'missing'}")
