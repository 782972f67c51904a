"""The layout with one directory for each case: <case>/<group>."""

import re
from pathlib import Path

from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.dicom_index import list_dicom_files
from pipeline.io.discovery.directory_tree import has_manifest, is_ignored_directory
from pipeline.io.discovery.naming import infer_role, split_words
from pipeline.io.files import list_visible_entries
from pipeline.io.formats.dicom import DICOM_EXTENSIONS
from pipeline.io.formats.registry import (
    get_scan_extension,
    get_scan_stem,
    has_dicom_slices,
    list_scans,
)
from pipeline.io.segmentations.registry import is_segmentation
from pipeline.io.sources import Source, StructureSource

_STRUCTURE_DIRECTORY_NAMES = ("structures", "contours", "organs", "rois")


def discover_case_directories(root_directory: Path, series_group: str) -> SourceDataset:
    """Find the cases and groups by their names. `series_group` names the slices of a case."""
    reason = "they are not <case>/<group> scans"
    dataset = SourceDataset(root_directory, unmatched_reason=reason)
    for path in list_visible_entries(root_directory):
        if not path.exists():
            dataset.record_error(path.name, f"{path} is a broken link")
        # The files of `predict --flat` are not a case.
        elif path.is_dir() and not get_scan_extension(path) and not has_manifest(path):
            _add_case_directory(dataset, path, series_group)
    return dataset if any(dataset.files.values()) else SourceDataset(root_directory)


def add_scan_files(dataset: SourceDataset, directory: Path, include_dicom: bool = True) -> None:
    """Add the scans in a case's directory and, if none is a label map, its directories of masks."""
    case = directory.name
    for path in list_scans(directory):
        if include_dicom or get_scan_extension(path) not in DICOM_EXTENSIONS:
            dataset.add_scan(case, get_group_name(path, case), path)
    if dataset.has_label_map(case):
        return
    for path in list_visible_entries(directory):
        group = get_group_name(path, case)
        is_named_as_masks = (
            group.lower() in _STRUCTURE_DIRECTORY_NAMES or infer_role(group, {}) == "label"
        )
        if is_named_as_masks and (source := find_mask_source(path, case)):
            dataset.add_scan(case, group, source)
            dataset.roles[group] = "label"


def find_mask_source(directory: Path, case: str) -> Source | None:
    """Return the masks in `directory`, each named after its structure, or None if it has none.

    A single file with a name such as seg.nii.gz is a label map, and not the mask of a structure.
    """
    if get_scan_extension(directory) or not directory.is_dir():
        return None
    paths = [
        path for path in list_scans(directory) if get_scan_extension(path) not in DICOM_EXTENSIONS
    ]
    names_by_path = {path: get_group_name(path, case) for path in paths}
    if len(paths) == 1 and _is_label_map_name(names_by_path[paths[0]], case):
        return paths[0]
    if paths and all(map(is_segmentation, paths)):
        return StructureSource(directory, tuple(paths), None)
    return StructureSource.from_masks(names_by_path) if paths else None


def get_group_name(path: Path, case: str) -> str:
    """Return the stem of `path` without the case name as a prefix, which BraTS files have."""
    return re.sub(f"^{re.escape(case)}[-_](?=[^.])", "", get_scan_stem(path))


def _is_label_map_name(name: str, case: str) -> bool:
    """Return whether `name` is the case name or one role word, unlike liver or liver_mask."""
    return name == case or (len(split_words(name)) == 1 and infer_role(name, {}) == "label")


def _add_case_directory(dataset: SourceDataset, directory: Path, series_group: str) -> None:
    case = directory.name
    if has_slices := has_dicom_slices(directory):
        dataset.add_scan(case, series_group, directory)
    add_scan_files(dataset, directory)
    scans = [path for paths in dataset.files.get(case, {}).values() for path in paths]
    for path in () if has_slices else list_dicom_files(directory):
        if path not in scans and is_segmentation(path):
            dataset.add_scan(case, get_group_name(path, case), path)
    if case in dataset.files or is_ignored_directory(directory):
        return
    entries = list_visible_entries(directory)
    nested_paths = [path for path in entries if _has_scans(path, max_depth=3)]
    if nested_paths or not entries:
        cause = (
            f"scans are nested too deeply: {nested_paths[0]}" if entries else "directory is empty"
        )
        dataset.record_error(case, f"the {cause}. Fix the case, or move it out of {dataset.path}.")


def _has_scans(path: Path, max_depth: int) -> bool:
    if not (max_depth and path.is_dir()):
        return False
    entries = list_visible_entries(path)
    return bool(list_scans(path)) or any(_has_scans(entry, max_depth - 1) for entry in entries)
