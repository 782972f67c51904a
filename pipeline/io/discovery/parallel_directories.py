"""The layout with the sibling directories images/ and labels/, whose files are named by case."""

import re
from pathlib import Path

from pipeline.io.discovery.case_directories import find_mask_source
from pipeline.io.discovery.dataset import LABEL_GROUP, SourceDataset
from pipeline.io.discovery.decathlon import get_channel_group, group_channel_files
from pipeline.io.discovery.dicom_index import list_dicom_files
from pipeline.io.discovery.directory_tree import list_scans_or_rasters
from pipeline.io.discovery.naming import infer_role
from pipeline.io.files import list_visible_entries
from pipeline.io.formats.registry import get_scan_stem
from pipeline.io.sources import Source

_ROLE_WORD = r"(image|img|volume|scan|label|lbl|mask|seg|segmentation|annotation|gt)s?"
_ROLE_AFFIX_PATTERN = re.compile(
    rf"^{_ROLE_WORD}([-_. ]|(?=\d))|([-_. ]|(?<=\d)){_ROLE_WORD}$", re.IGNORECASE
)


def discover_parallel_directories(root_directory: Path) -> SourceDataset:
    """Pair the files of images/ with those of each sibling whose name implies a label map.

    The stems are equal, or differ only in a role word, as case7_image and case7_mask do.
    """
    dataset = SourceDataset(root_directory)
    directories = [path for path in list_visible_entries(root_directory) if path.is_dir()]
    if not (image_directories := [path for path in directories if path.name.lower() == "images"]):
        return dataset
    image_paths = list_scans_or_rasters(image_directories[0])
    label_directories = [path for path in directories if infer_role(path.name, {}) == "label"]
    if not (image_paths and label_directories):
        return dataset
    images_by_stem = group_channel_files(image_paths)
    cases = {stem: _ROLE_AFFIX_PATTERN.sub("", stem) or stem for stem in images_by_stem}
    if len(set(cases.values())) < len(cases):
        cases = {stem: stem for stem in cases}
    has_channel_files = any(
        len({*map(get_scan_stem, paths)}) > 1 for paths in images_by_stem.values()
    )
    for stem, paths in images_by_stem.items():
        for index, path in enumerate(paths):
            group = get_channel_group(stem, path, index) if has_channel_files else "image"
            dataset.add_scan(cases[stem], group, path)
            dataset.roles[group] = "image"
    for directory in label_directories:
        group = LABEL_GROUP if len(label_directories) == 1 else directory.name
        for stem, source in _list_label_sources(directory):
            case = cases.get(stem, _ROLE_AFFIX_PATTERN.sub("", stem) or stem)
            dataset.add_scan(case, group, source)
            dataset.roles[group] = "label"
    dataset.required_groups = {group for group, role in dataset.roles.items() if role == "image"}
    return dataset


def _list_label_sources(directory: Path) -> list[tuple[str, Source]]:
    """Return the stem and the source of each label map, DICOM file and directory of masks."""
    paths = sorted({*list_scans_or_rasters(directory), *list_dicom_files(directory)})
    sources: list[tuple[str, Source]] = [(get_scan_stem(path), path) for path in paths]
    for path in list_visible_entries(directory):
        if path not in paths and (source := find_mask_source(path, path.name)):
            sources.append((path.name, source))
    return sources
