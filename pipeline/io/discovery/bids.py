"""The BIDS layout: sub-<label>/[ses-<label>/]<datatype>/, with label maps in derivatives/."""

import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.naming import infer_role
from pipeline.io.files import list_visible_entries
from pipeline.io.formats.nifti import NIFTI_EXTENSIONS
from pipeline.io.formats.registry import get_scan_extension, get_scan_stem, list_scans
from pipeline.io.sources import StructureSource

_DATATYPES = ("anat", "ct", "dwi", "perf", "pet")
_FILE_STEM_PATTERN = re.compile(r"(?P<case>sub-[^_]+(_ses-[^_]+)?)_(?P<group>.+)")
_STRUCTURE_PATTERN = re.compile(r"(?<![^_])label-([^_]+)_(?=(.*_)?(mask|seg)$)")
_SPACE_PATTERN = re.compile(r"(?<![^_])space-([^_]+)")
_LABEL_SUFFIXES = ("dseg", "msk", "roi", "lesion")


def discover_bids(root_directory: Path) -> SourceDataset:
    """Find the cases, which are subjects or sessions. A group is the remainder of a file name."""
    dataset = SourceDataset(root_directory)
    scans = [scan for scan in _iter_scans(root_directory) if scan[2].parent.name in _DATATYPES]
    # A subject's directory that has scans itself is a case in the layout <case>/<group>.
    if not scans or any(list_scans(path) for path in root_directory.glob("sub-*/")):
        return dataset
    for case, group, path in scans:
        dataset.add_scan(case, group, path)
        dataset.roles[group] = "label" if _is_label_group(group) else "image"
    _add_derivatives(dataset)
    return dataset


def _iter_scans(directory: Path) -> Iterator[tuple[str, str, Path]]:
    """Yield the case, the group and the path of each NIfTI file below the subject directories."""
    for path in sorted(directory.glob("sub-*/**/sub-*")):
        match = _FILE_STEM_PATTERN.fullmatch(get_scan_stem(path))
        if match and get_scan_extension(path) in NIFTI_EXTENSIONS:
            yield match["case"], match["group"], path


def _is_label_group(group: str) -> bool:
    suffix = group.rpartition("_")[2]
    return suffix.partition("-")[0] in _LABEL_SUFFIXES or infer_role(suffix, {}) == "label"


def _add_derivatives(dataset: SourceDataset) -> None:
    """Add the label maps that are in the space of their case's images.

    Masks that differ only in the entity `label-<name>` form one group. A group that several
    pipelines have gets the name of the pipeline as a prefix.
    """
    directory = dataset.path / "derivatives"
    paths: dict[tuple[str, str, str], dict[Path, str]] = {}
    for pipeline in [directory, *list_visible_entries(directory)] if directory.is_dir() else ():
        for case, group, path in _iter_scans(pipeline):
            if not (case in dataset.files and _is_label_group(group)):
                continue
            if not _is_native_space(group, dataset.list_groups(case)):
                dataset.skip_files("they are in another space than the images", path, [path])
                continue
            match = _STRUCTURE_PATTERN.search(group)
            key = pipeline.name, _STRUCTURE_PATTERN.sub("", group), case
            paths.setdefault(key, {})[path] = match[1] if match else ""
    pipelines_by_group: dict[str, set[str]] = {group: {""} for group in dataset.roles}
    for pipeline_name, group, _ in paths:
        pipelines_by_group.setdefault(group, set()).add(pipeline_name)
    for (pipeline_name, group, case), names_by_path in paths.items():
        name = f"{pipeline_name}_{group}" if len(pipelines_by_group[group]) > 1 else group
        dataset.roles[name] = "label"
        if masks := {path: mask_name for path, mask_name in names_by_path.items() if mask_name}:
            dataset.add_scan(case, name, StructureSource.from_masks(masks))
        for path in sorted(names_by_path.keys() - masks.keys()):
            dataset.add_scan(case, name, path)


def _is_native_space(group: str, image_groups: list[str]) -> bool:
    """Return whether the entity `space` is absent, or is a suffix or the space of an image."""
    if (match := _SPACE_PATTERN.search(group)) is None:
        return True
    image_words = {word for name in image_groups for word in name.split("_")}
    return match[1] in ("orig", "individual", "scanner") or not image_words.isdisjoint(
        match.group(0, 1)
    )
