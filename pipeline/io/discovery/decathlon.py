"""The layout of the Decathlon and nnU-Net: imagesTr, labelsTr and dataset.json."""

import re
from collections import Counter
from pathlib import Path

from pipeline.core.errors import PipelineError, format_names
from pipeline.io.discovery import dataset_json
from pipeline.io.discovery.dataset import LABEL_GROUP, SourceDataset
from pipeline.io.discovery.directory_tree import list_scans_or_rasters
from pipeline.io.formats.raster import RASTER_EXTENSIONS
from pipeline.io.formats.registry import get_scan_extension, get_scan_stem

CHANNEL_PATTERN = re.compile(r"(.+)_(\d{4})")
_SPLIT_NAME_PATTERN = re.compile(r"(images|labels)(T[rs]|Val?)")


def discover_decathlon(root_directory: Path) -> SourceDataset:
    """Find the cases of a Decathlon or nnU-Net dataset. For another layout, there are none."""
    dataset = SourceDataset(root_directory, unmatched_reason="they are not training cases")
    with dataset_json.open_description(root_directory) as description:
        _add_described_cases(dataset, description)
    dataset.required_groups = set(dataset.roles)
    return dataset


def _add_described_cases(dataset: SourceDataset, description: dataset_json.Description) -> None:
    """Add the cases that dataset.json lists, or else those in imagesTr and labelsTr."""
    root, entries, channel_count = dataset.path, dataset_json.parse_cases(description), 1
    directories = (root / "imagesTr", root / "labelsTr")
    image_paths, label_paths = map(list_scans_or_rasters, directories)
    # nnU-Net 1 lists names without the suffix _0000, which are not existing files.
    if entries and (not image_paths or any((root / paths[0]).exists() for _, paths, _ in entries)):
        entry_counts = Counter(case for case, _, _ in entries)
        if cases := [case for case in entry_counts if entry_counts[case] > 1]:
            raise PipelineError(f"{root}/dataset.json lists {format_names(cases)} more than once")
        images_by_case = {case: [root / path for path in paths] for case, paths, _ in entries}
        case_labels = [(case, root / label) for case, _, label in entries if label]
        for path in sorted(set(image_paths).difference(*images_by_case.values())):
            dataset.skip_files("dataset.json does not list them", path.name, [path])
    else:
        case_labels = [(get_scan_stem(path), path) for path in label_paths]
        images_by_stem = {get_scan_stem(path): path for path in image_paths}
        if any(case in images_by_stem for case, _ in case_labels):
            images_by_case = {stem: [path] for stem, path in images_by_stem.items()}
        else:
            images_by_case = group_channel_files(list(images_by_stem.values()))
            # One RGB raster file has the channels that `channel_names` lists as R, G and B.
            is_raster = all(get_scan_extension(path) in RASTER_EXTENSIONS for path in image_paths)
            has_one_file = len(images_by_case) == len(images_by_stem)
            if "channel_names" in description and not (is_raster and has_one_file):
                channel_count = len(dataset_json.parse_channels(description))
        cases_by_image = {path: case for case, paths in images_by_case.items() for path in paths}
        for path in image_paths:
            if (duplicate_path := images_by_stem[get_scan_stem(path)]) != path:
                message = f"{path} and {duplicate_path.name} have the same name; remove one"
                dataset.record_error(cases_by_image[duplicate_path], message)
    if not images_by_case:
        return
    if channel_count > 1:
        dataset.roles |= {f"image_{index:04}": "image" for index in range(channel_count)}
    has_channel_files = max(channel_count, *map(len, images_by_case.values())) > 1
    for case, paths in images_by_case.items():
        for index, path in enumerate(paths):
            group = get_channel_group(case, path, index) if has_channel_files else "image"
            dataset.add_scan(case, group, path)
            dataset.roles[group] = "image"
    for case, path in case_labels:
        dataset.add_scan(case, LABEL_GROUP, path)
        dataset.roles[LABEL_GROUP] = "label"
    declared_count = dataset_json.parse_integer(description.get("numTraining")) or 0
    if declared_count > (case_count := len(dataset.files)):
        message = f"dataset.json declares {declared_count} cases, and there are {case_count}"
        dataset.warnings.append(message)
    modalities = dataset_json.parse_channels(description)
    if has_channel_files:
        dataset.modalities |= {f"image_{index:04}": name for index, name in modalities.items()}
    elif modalities:  # One file contains all the channels.
        dataset.modalities["image"] = " ".join(modalities.values())
    dataset.label_names, dataset.declared_labels = dataset_json.parse_labels(description)
    dataset.regions, dataset.regions_class_order = dataset_json.parse_regions(description)


def apply_parent_description(dataset: SourceDataset, first_group: str) -> None:
    """Apply the dataset.json above imagesTs, labelsTs or a similar directory to its scans."""
    if (directory := _find_split_directory(dataset.path)) is None:
        return
    with dataset_json.open_description(directory.parent) as description:
        if directory.name.startswith("labels"):
            dataset.label_names, dataset.declared_labels = dataset_json.parse_labels(description)
            return
        modalities = dataset_json.parse_channels(description)
    dataset.modalities |= {f"image_{index:04}": name for index, name in modalities.items()}
    if not CHANNEL_PATTERN.fullmatch(first_group):
        dataset.modalities[first_group] = " ".join(modalities.values())


def find_images_directory(labels_path: Path) -> Path | None:
    """Return the sibling images directory of `labels_path`, such as imagesTs for labelsTs."""
    directory = _find_split_directory(labels_path)
    if directory is None or not directory.name.startswith("labels"):
        return None
    images_directory = directory.with_name(directory.name.replace("labels", "images"))
    return images_directory if images_directory.is_dir() else None


def group_channel_files(paths: list[Path]) -> dict[str, list[Path]]:
    """Group files by case. The suffix _0000 denotes a channel only if most names have one."""
    stems = {path: get_scan_stem(path) for path in paths}
    matches = {path: match for path in paths if (match := CHANNEL_PATTERN.fullmatch(stems[path]))}
    prefixes = {match[1] for match in matches.values()}
    first_channel_count = len({match[1] for match in matches.values() if match[2] == "0000"})
    has_channels = 2 * len(matches) > len(paths) and 2 * first_channel_count >= len(prefixes)
    scans_by_case: dict[str, list[Path]] = {}
    for path in paths:
        case = matches[path][1] if has_channels and path in matches else stems[path]
        scans_by_case.setdefault(case, []).append(path)
    return scans_by_case


def get_channel_group(case: str, path: Path, default_index: int) -> str:
    match = CHANNEL_PATTERN.fullmatch(get_scan_stem(path))
    return f"image_{int(match[2]) if match and match[1] == case else default_index:04}"


def _find_split_directory(input_path: Path) -> Path | None:
    candidates = (input_path.absolute(), input_path.absolute().parent)
    return next((path for path in candidates if _SPLIT_NAME_PATTERN.fullmatch(path.name)), None)
