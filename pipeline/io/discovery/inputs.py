"""The inputs of `predict` and `evaluate`: a dataset, one case, or scans named after their case."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from pipeline.core.errors import PipelineError, format_names
from pipeline.io.discovery.case_directories import get_group_name
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.decathlon import (
    CHANNEL_PATTERN,
    apply_parent_description,
    get_channel_group,
    group_channel_files,
)
from pipeline.io.discovery.dicom_directories import index_groups, pair_named_segmentations
from pipeline.io.discovery.dicom_export import discover_export
from pipeline.io.discovery.dicom_index import sample_index
from pipeline.io.discovery.directory_tree import has_manifest, list_scans_or_rasters
from pipeline.io.discovery.layouts import (
    SUPPORTED_LAYOUTS_HINT,
    check_source_directory,
    discover_named_layout,
)
from pipeline.io.discovery.naming import infer_role
from pipeline.io.discovery.pairing import pair_files_by_grid
from pipeline.io.formats import registry
from pipeline.io.formats.registry import get_scan_extension, get_scan_stem, list_scans
from pipeline.io.segmentations.registry import is_segmentation


def discover_inputs(path: Path, groups: Sequence[str]) -> SourceDataset:
    """Find the cases in a dataset, a flat directory of scans, one case's directory or one scan.

    Args:
        path: The file or directory.
        groups: The groups to assign to scans whose layout does not name their group.

    Raises:
        PipelineError: If `path` has no scans, or mixes two layouts.
    """
    absolute_path = Path(os.path.abspath(path))  # noqa: PTH100 - `resolve` would follow links.
    is_file = path.is_file() or bool(get_scan_extension(path))
    if not is_file:
        check_source_directory(path)
    if is_scan := is_single_scan(path):
        scan_paths, case = [absolute_path], absolute_path.parent.name
    else:
        scan_paths, case = list_scans(path), absolute_path.name
    # A DICOM directory that is named after a group is a scan of one case, and not a case itself.
    if not (is_file or _is_single_case(scan_paths, case, groups)):
        if (dataset := _discover_nested_cases(path, groups[0], is_scan)).cases:
            return dataset
        scan_paths = scan_paths or list_scans_or_rasters(path)
    dataset = SourceDataset(path)
    apply_parent_description(dataset, groups[0])
    if _is_single_case(scan_paths, case, groups):
        for scan in scan_paths:
            dataset.add_scan(case, get_group_name(scan, case), scan)
    else:
        _add_flat_cases(dataset, scan_paths, groups)
    if not any(map(has_manifest, (absolute_path, *absolute_path.parents[:2]))):
        pair_named_segmentations(dataset, index_groups(dataset))
        pair_files_by_grid(dataset)
    if not dataset.cases:
        raise PipelineError(f"{path} contains no scans. {SUPPORTED_LAYOUTS_HINT}")
    return dataset


def discover_scans(
    paths: Sequence[Path], groups: Sequence[str], known_groups: Collection[str]
) -> list[SourceDataset]:
    """Find the cases of several scans in one directory, without omitting any of them.

    Args:
        paths: The absolute paths of the scans.
        groups: The groups to assign to scans that are named after their case.
        known_groups: Scans with these names form one case, which is named after the directory.

    Raises:
        PipelineError: If two scans have the same stem, or they are slices of a DICOM series.
    """
    directory, paths_by_stem = paths[0].parent, dict[str, Path]()
    for path in paths:
        if (other_path := paths_by_stem.setdefault(get_scan_stem(path), path)) != path:
            raise PipelineError(f"{other_path} and {path} have the same case name; pass only one")
    if registry.has_dicom_slices(directory) and not set(paths) <= set(list_scans(directory)):
        raise PipelineError(
            f"{directory} contains a DICOM series. Pass the directory as the input."
        )
    directory_case, flat_cases = datasets = [SourceDataset(paths[0]), SourceDataset(paths[0])]
    for dataset in datasets:
        apply_parent_description(dataset, groups[0])
    flat_paths = []
    for path in paths:
        if (group := get_group_name(path, directory.name)) in known_groups:
            directory_case.add_scan(directory.name, group, path)
        else:
            flat_paths.append(path)
    _add_flat_cases(flat_cases, flat_paths, groups)
    for dataset in datasets:
        pair_named_segmentations(dataset, index_groups(dataset))
    return datasets


def is_single_scan(path: Path) -> bool:
    """Return whether `path` is a file, an OME-Zarr image or the directory of a DICOM series."""
    if path.is_file() or get_scan_extension(path):
        return True
    has_slices = path.is_dir() and registry.has_dicom_slices(path)
    return has_slices and len(sample_index(path).images) <= 1


def _is_single_case(scan_paths: Sequence[Path], case: str, groups: Sequence[str]) -> bool:
    return any(get_group_name(path, case) in groups for path in scan_paths)


def _discover_nested_cases(directory: Path, series_group: str, is_scan: bool) -> SourceDataset:
    """Find the cases of a named layout or else, unless `directory` has scans, of a DICOM export."""
    dataset = discover_named_layout(directory, series_group)
    paths = [path for path in list_scans(directory) if get_scan_extension(path)]
    if dataset.cases and not dataset.required_groups and len(paths) > 1:
        file_names = format_names((path.name for path in paths), 3)
        raise PipelineError(
            f"{directory} contains both case directories ({format_names(dataset.cases, 3)}) "
            f"and scan files ({file_names}). Use only one of the layouts."
        )
    if dataset.cases or is_scan or not all(map(_is_label_file, paths)):
        return dataset
    return discover_export(directory, {})


def _is_label_file(path: Path) -> bool:
    return infer_role(get_scan_stem(path), {}) == "label" or is_segmentation(path)


def _add_flat_cases(dataset: SourceDataset, scan_paths: list[Path], groups: Sequence[str]) -> None:
    """Add scans that are named after their case, optionally with a channel suffix."""
    scans_by_case = group_channel_files(scan_paths)
    expects_channels = CHANNEL_PATTERN.fullmatch(groups[0])
    has_unique_stems = len(set(map(get_scan_stem, scan_paths))) == len(scan_paths)
    # Channels that dataset.json describes can be matched with groups of other names.
    channel_groups = {
        get_channel_group(case, path, 0) for case in scans_by_case for path in scans_by_case[case]
    }
    has_described_channels = len(channel_groups) > 1 and channel_groups <= dataset.modalities.keys()
    has_channels = expects_channels or has_described_channels
    if len(scans_by_case) == 1 < len(scan_paths) and has_unique_stems and not has_channels:
        # Here names such as case_0000 and case_0001 denote cases, and not the channels of one case.
        scans_by_case = {get_scan_stem(scan_path): [scan_path] for scan_path in scan_paths}
    for case, paths in scans_by_case.items():
        case_groups = [get_channel_group(case, path, 0) for path in paths]
        if len(paths) == len(groups) == 1 and not has_channels:
            case_groups = list(groups)
        elif set(groups).isdisjoint(case_groups) and not has_described_channels:
            raise PipelineError(
                f"{dataset.path} has {format_names(path.name for path in paths)} for '{case}', and "
                f"the required groups are {format_names(groups)}. Use the layout <case>/<group>."
            )
        for group, path in zip(case_groups, paths, strict=True):
            dataset.add_scan(case, group, path)
