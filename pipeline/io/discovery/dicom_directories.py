"""The DICOM files of the layouts whose directories and files name the cases and groups."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.io.discovery.case_names import create_pseudonyms
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.dicom_index import (
    DicomIndex,
    Series,
    index_files,
    list_dicom_files,
    sample_index,
)
from pipeline.io.discovery.directory_tree import is_ignored_directory, iter_directories
from pipeline.io.discovery.naming import infer_role
from pipeline.io.discovery.pairing import (
    add_label_groups,
    add_structure_source,
    find_images,
    find_referenced_series,
    list_images,
)
from pipeline.io.discovery.series_patterns import describe_ambiguity
from pipeline.io.files import list_visible_entries
from pipeline.io.formats.dicom import DICOM_EXTENSIONS
from pipeline.io.formats.registry import get_scan_extension, list_scan_files
from pipeline.io.sources import DicomSeries, Source, StructureSource

type GroupIndexes = Mapping[tuple[str, str, Path], DicomIndex]
"""The index of each DICOM file or directory of a dataset, by case, group and path."""


def index_groups(dataset: SourceDataset) -> GroupIndexes:
    return {
        (case, group, source): sample_index(source)
        for case, groups in dataset.files.items()
        for group, sources in groups.items()
        for source in sources
        if isinstance(source, Path) and get_scan_extension(source) in DICOM_EXTENSIONS
    }


def is_export(dataset: SourceDataset, indexes: GroupIndexes) -> bool:
    """Return whether <case>/<group> misdescribes the DICOM files of at least half of the cases."""
    invalid_cases = {case for (case, _, _), index in indexes.items() if len(index.images) > 1}
    images = [
        (case, group, index.images[0])
        for (case, group, _), index in indexes.items()
        if index.images
    ]
    # The directories are named after the series, such as "3 - Thorax", and differ between cases.
    expected_groups = dataset.compute_expected_groups() & {group for _, group, _ in images}
    for case, group, _ in images:
        is_complete = expected_groups and expected_groups <= dataset.files[case].keys()
        if not (is_complete or group in expected_groups or infer_role(group, {})):
            invalid_cases.add(case)
    # The directories are the series of one study, so one group would have several modalities.
    cases_by_study: dict[tuple[str, str], dict[str, tuple[str, str]]] = {}
    for case, group, series in images:
        if series.study_uid:
            cases_by_study.setdefault((series.study_uid, group), {})[case] = (
                series.modality,
                series.kind,
            )
    for types_by_case in cases_by_study.values():
        if len(set(types_by_case.values())) > 1:
            invalid_cases.update(types_by_case)
    # The images are nested more deeply.
    valid_cases = {case for case, _, _ in images} | {
        case for case in dataset.files if _has_other_image(dataset, case)
    }
    for directory in _list_directories(dataset.path):
        if directory.name not in valid_cases and any(
            index_files([path]).images for path in _iter_dicom_files(directory)
        ):
            invalid_cases.add(directory.name)
    return len(invalid_cases) >= max(1, len(valid_cases - invalid_cases))


def add_dicom_segmentations(dataset: SourceDataset, indexes: GroupIndexes) -> None:
    """Pair the RTSTRUCT and SEG files of a dataset with their images.

    A file that does not name its group is used only for a case that has no label map.
    """
    if indexes:
        series_by_source = pair_named_segmentations(dataset, indexes)
        add_label_groups(
            dataset, _find_other_segmentations(dataset, series_by_source), series_by_source
        )
        _replace_identifying_names(dataset, indexes)


def pair_named_segmentations(dataset: SourceDataset, indexes: GroupIndexes) -> dict[Source, Series]:
    """Separate the segmentations from the images, and return the series of each image.

    A SEG file or directory keeps its name as the group, as does an RTSTRUCT whose name implies
    a label map. Other DICOM files that are not images are removed from `dataset`.
    """
    series_by_source: dict[Source, Series] = {}
    named_segmentations = []
    for (case, group, path), index in indexes.items():
        sources = dataset.files[case][group]
        if len(series_list := index.main_images) > 1:
            problem = f"{path} contains {len(series_list)} series"
            dataset.errors_by_group[case, group] = describe_ambiguity(group, series_list, problem)
        elif series_list:
            sources[sources.index(path)] = source = _create_source(path, index, series_list[0])
            series_by_source[source] = series_list[0]
        elif index.series and not index.unreadable_files:
            dataset.remove_scan(case, group, path)
            has_seg = any(series.modality == "SEG" for series in index.segmentations)
            if index.segmentations and (has_seg or infer_role(group, dataset.roles) == "label"):
                named_segmentations.append((case, group, index.segmentations))
    references = find_referenced_series(
        (item for _, _, items in named_segmentations for item in items), series_by_source.values()
    )
    for case, group, segmentations in named_segmentations:
        case_images = list_images(dataset, case, series_by_source)
        if case_images or segmentations[0] not in references:  # Otherwise it is of another case.
            images = find_images(segmentations[0], case_images)
            image = images[0].source if images else None
            add_structure_source(dataset, case, group, segmentations, image)
            dataset.roles[group] = "label"
            for item in segmentations if case_images else ():
                if len(item_images := find_images(item, case_images)) != 1:
                    dataset.errors_by_group[case, group] = (
                        f"{item.files[0]} matches {len(item_images)} of the {len(case_images)} "
                        "images of the case by its references, PatientID and FrameOfReferenceUID; "
                        "expected 1"
                    )
                elif images and item_images != images:
                    dataset.errors_by_group[case, group] = (
                        f"{segmentations[0].files[0]} and {item.files[0]} refer to different "
                        "images. Move them to separate directories."
                    )
    dataset.files = {
        case: groups
        for case, groups in dataset.files.items()
        if groups or case in dataset.errors_by_case
    }
    return series_by_source


def _has_other_image(dataset: SourceDataset, case: str) -> bool:
    """Return whether `case` has an image that is not DICOM."""
    images = list_images(dataset, case, {})
    return any(get_scan_extension(image.source) not in DICOM_EXTENSIONS for image in images)


def _list_directories(root_directory: Path) -> list[Path]:
    entries = list_visible_entries(root_directory)
    return [path for path in entries if path.is_dir() and not is_ignored_directory(path)]


def _iter_dicom_files(directory: Path) -> Iterator[Path]:
    for subdirectory in iter_directories(directory):
        yield from list_dicom_files(subdirectory)


def _create_source(path: Path, index: DicomIndex, image: Series) -> Path | DicomSeries:
    """Return `path` if all its files are those of `image`, and a store may record its name."""
    other_files = {file for series in index.series if series is not image for file in series.files}
    if not (other_files or image.patient.is_disclosed_by(path.name)):
        return path
    return DicomSeries(
        path, tuple(file for file in list_scan_files(path) if file not in other_files)
    )


def _find_other_segmentations(
    dataset: SourceDataset, series_by_source: Mapping[Source, Series]
) -> dict[str, list[Series]]:
    """Return the unused segmentations of each case that has no label map.

    They are in the case's directory, or are outside every case and reference one of its images.
    """
    cases = [case for case in dataset.files if not dataset.has_label_map(case)]
    if not cases:
        return {}
    used_files = dataset.list_used_files()
    segmentations: dict[str, list[Series]] = {case: [] for case in cases}
    other_files = list_dicom_files(dataset.path)
    for directory in _list_directories(dataset.path):
        paths = (path for path in _iter_dicom_files(directory) if path not in used_files)
        if directory.name in segmentations:
            segmentations[directory.name] = index_files(paths).segmentations
        elif directory.name not in dataset.files:
            other_files += paths
    cases_by_series = {
        image.series: case
        for case in cases
        for image in list_images(dataset, case, series_by_source)
        if image.series
    }
    other_segmentations = index_files(other_files).segmentations
    for segmentation, series in find_referenced_series(
        other_segmentations, cases_by_series
    ).items():
        segmentations[cases_by_series[series]].append(segmentation)
    return segmentations


def _replace_identifying_names(dataset: SourceDataset, indexes: GroupIndexes) -> None:
    """Rename the cases of a clinical export whose directories are named after their patient.

    Without RTSTRUCT or SEG files, the directories are the user's own, and only a warning is added.
    """
    series_by_case = {
        case: series
        for (case, _, _), index in indexes.items()
        for series in index.images
        if series.patient.is_disclosed_by(case)
    }
    if not series_by_case:
        return
    problem = (
        f"{len(series_by_case)} directories in {dataset.path} contain the PatientName or "
        "PatientBirthDate of their files"
    )
    if _has_dicom_labels(dataset):
        for case, pseudonym in create_pseudonyms(series_by_case).items():
            dataset.rename_case(case, pseudonym)
        dataset.warnings.append(
            f"{problem}, so their cases are named after a hash of PatientID. `prepare --verbose` "
            "shows the path of each case."
        )
    else:
        dataset.warnings.append(
            f"{problem}, and so do the case names. Rename the directories, or pass --series, such "
            "as --series CT=CT, to name the cases without them."
        )


def _has_dicom_labels(dataset: SourceDataset) -> bool:
    return any(
        isinstance(source, StructureSource)
        and get_scan_extension(source.files[0]) in DICOM_EXTENSIONS
        for groups in dataset.files.values()
        for source, *_ in groups.values()
    )
