"""A DICOM export in any directory structure, whose cases and groups follow from the headers."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pipeline.core.errors import PipelineError, format_names
from pipeline.io.discovery.case_directories import add_scan_files
from pipeline.io.discovery.case_names import Study, get_patient_key, name_cases
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.dicom_index import DicomIndex, Series, index_files
from pipeline.io.discovery.directory_tree import iter_directories
from pipeline.io.discovery.naming import are_modalities_compatible, infer_modality, infer_role
from pipeline.io.discovery.pairing import (
    add_label_groups,
    find_referenced_series,
    list_images,
    pair_files_by_grid,
)
from pipeline.io.discovery.series_patterns import SeriesPatterns, describe_ambiguity, match_series
from pipeline.io.formats.dicom import DICOM_EXTENSIONS
from pipeline.io.formats.registry import get_scan_extension, list_scan_files
from pipeline.io.sources import Source

_GROUPS_BY_MODALITY = {"PT": "PET", "": "image", "OT": "image"}


def discover_export(
    root_directory: Path, patterns: SeriesPatterns, is_for_training: bool = False
) -> SourceDataset:
    """Find the cases of a DICOM export. A case is one study, and a group is one series.

    Args:
        root_directory: The directory that contains the DICOM files, at any depth.
        patterns: The groups to use. By default, each modality is a group.
        is_for_training: Whether to skip a study without segmentations if another study of the
            patient or most cases have some, and to report the cases that lack a modality.

    Raises:
        PipelineError: If one of `patterns` matches no series.
    """
    dataset = SourceDataset(root_directory, is_export=True)
    index = _index_export(dataset)
    _check_patterns_match(root_directory, patterns, index)
    label_patterns = {group: patterns[group] for group in patterns if _is_label_group(group)}
    image_patterns = {group: patterns[group] for group in patterns if group not in label_patterns}
    studies = name_cases(root_directory, _group_studies(index.images))
    references = find_referenced_series(index.segmentations, index.images)
    segmentations = _assign_segmentations(studies, index.segmentations, references)
    if is_for_training:
        _remove_unlabeled_studies(dataset, studies, segmentations)
    label_candidates: dict[str | None, dict[str, list[Series]]] = {
        group: {case: match_series(group, pattern, segmentations[case]) for case in studies}
        for group, pattern in label_patterns.items()
    } or {None: segmentations}

    series_by_source: dict[Source, Series] = {}
    for case, study in studies.items():
        case_segmentations = [item for items in label_candidates.values() for item in items[case]]
        labeled_series = {references[item] for item in case_segmentations if item in references}
        series_by_source |= _add_images(dataset, case, study, image_patterns, labeled_series)
        if case in dataset.files and (root_directory / case).is_dir():
            add_scan_files(dataset, root_directory / case, include_dicom=False)
    used_images = set(series_by_source.values())
    for group, candidates in label_candidates.items():
        selection = {
            case: [
                item
                for item in candidates[case]
                if references.get(item) in used_images or item not in references
            ]
            for case in dataset.files
        }
        add_label_groups(dataset, selection, series_by_source, group)
    pair_files_by_grid(dataset)
    if is_for_training:
        _remove_unlabeled_cases(dataset, series_by_source)
    dataset.required_groups = set(image_patterns)
    _record_unused_series(dataset, index, patterns)
    _warn_about_unregistered_series(dataset, series_by_source)
    if is_for_training:
        _warn_about_missing_modalities(dataset)
        _warn_about_mixed_sequences(dataset, series_by_source)
    return dataset


def _is_label_group(group: str) -> bool:
    return infer_role(group, {}) == "label"


def _index_export(dataset: SourceDataset) -> DicomIndex:
    """Index all DICOM files of `dataset`, and record those that belong to no series."""
    paths = tuple(
        path
        for directory in iter_directories(dataset.path)
        for path in list_scan_files(directory)
        if get_scan_extension(path) in DICOM_EXTENSIONS
    )
    index = _index_files_once(paths, hash(tuple(map(_get_file_version, paths))))
    for path in index.unreadable_files:
        reason = "they have no readable DICOM header, so a series may lack slices"
        dataset.skip_files(reason, path, [path])
    for path in index.duplicate_files:
        dataset.skip_files("they are copies of other files", path, [path])
    return index


def _get_file_version(path: Path) -> tuple[int, ...]:
    with suppress(OSError):  # `index_files` reports the file as unreadable.
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return ()


@lru_cache(maxsize=1)
def _index_files_once(paths: tuple[Path, ...], version_hash: int) -> DicomIndex:
    """Index `paths`. A command discovers its source repeatedly, so the result is cached.

    An unreadable file joins the only image series of its directory, which the reader then
    rejects. Otherwise that series could lack its first or last slice unnoticed.
    """
    index = index_files(paths)
    images_by_directory: dict[Path, set[Series]] = {}
    for series in index.images:
        for path in series.files:
            images_by_directory.setdefault(path.parent, set()).add(series)
    for path in list(index.unreadable_files):
        if len(images := images_by_directory.get(path.parent, set())) == 1:
            next(iter(images)).files.append(path)
            index.unreadable_files.remove(path)
    return index


def _check_patterns_match(
    root_directory: Path, patterns: SeriesPatterns, index: DicomIndex
) -> None:
    for group, pattern in patterns.items():
        candidates = index.segmentations if _is_label_group(group) else index.images
        if not match_series(group, pattern, candidates):
            kind = "RTSTRUCT or SEG file" if _is_label_group(group) else "DICOM image series"
            raise PipelineError(
                f"--series {group}={pattern} matches no {kind} in {root_directory}, which has "
                f"{format_names(candidates)}"
            )


def _group_studies(images: Sequence[Series]) -> list[list[Series]]:
    """Group series by study, and merge the studies of a patient that are registered.

    Such studies share a frame of reference and no modality, as a planning CT and an MR do.
    """
    series_by_study: dict[tuple[str, str], list[Series]] = {}
    for series in images:
        series_by_study.setdefault((get_patient_key(series), series.study_uid), []).append(series)
    studies_by_patient: dict[str, list[list[Series]]] = {}
    for (patient_key, _), study in sorted(series_by_study.items()):
        studies = studies_by_patient.setdefault(patient_key, [])
        if registered_studies := [other for other in studies if _are_registered(study, other)]:
            registered_studies[0].extend(study)
        else:
            studies.append(study)
    return [study for studies in studies_by_patient.values() for study in studies]


def _are_registered(study: Study, other_study: Study) -> bool:
    modalities, other_modalities = (
        {series.modality for series in items if series.kind == "primary"}
        for items in (study, other_study)
    )
    has_common_frame = _get_frame_uids(study) & _get_frame_uids(other_study)
    return bool(has_common_frame) and modalities.isdisjoint(other_modalities)


def _get_frame_uids(study: Study) -> set[str]:
    return {series.frame_of_reference_uid for series in study} - {""}


def _assign_segmentations(
    studies: dict[str, Study], segmentations: Sequence[Series], references: dict[Series, Series]
) -> dict[str, list[Series]]:
    """Return the segmentations of each case: by reference, by study, or by frame of reference."""
    cases_by_series = {series: case for case, study in studies.items() for series in study}
    cases_by_uid: dict[tuple[str | None, str], set[str]] = {}
    for series, case in cases_by_series.items():
        for uid in filter(None, (series.study_uid, series.frame_of_reference_uid)):
            cases_by_uid.setdefault((series.patient.patient_id, uid), set()).add(case)
    segmentations_by_case: dict[str, list[Series]] = {case: [] for case in studies}
    for item in segmentations:
        case_sets = [{cases_by_series[references[item]]} if item in references else set()]
        for uid in (item.study_uid, item.frame_of_reference_uid):
            case_sets.append(cases_by_uid.get((item.patient.patient_id, uid), set()))
        if unique_cases := [min(cases) for cases in case_sets if len(cases) == 1]:
            segmentations_by_case[unique_cases[0]].append(item)
    return segmentations_by_case


def _remove_unlabeled_studies(
    dataset: SourceDataset, studies: dict[str, Study], segmentations: dict[str, list[Series]]
) -> None:
    labeled_patients = {
        get_patient_key(studies[case][0]) for case in studies if segmentations[case]
    }
    for case in [case for case in studies if not segmentations[case]]:
        if get_patient_key(studies[case][0]) in labeled_patients:
            for series in studies.pop(case):
                reason = "their study has no contours, unlike another study of the patient"
                dataset.skip_files(reason, series, series.files)


def _remove_unlabeled_cases(dataset: SourceDataset, series_by_source: dict[Source, Series]) -> None:
    """Skip the cases without a label map if most have one. Their files may be hard to move."""
    cases = [case for case in dataset.cases if not dataset.has_label_map(case)]
    for case in cases if 2 * len(cases) < len(dataset.cases) else ():
        for image in list_images(dataset, case, series_by_source):
            reason = "their study has no selected contours, unlike most studies"
            dataset.skip_files(reason, image.series or image.source, list_scan_files(image.source))
        del dataset.files[case]


def _add_images(
    dataset: SourceDataset,
    case: str,
    study: Study,
    patterns: SeriesPatterns,
    labeled_series: set[Series],
) -> dict[Source, Series]:
    """Add the image groups of a case. Of several series, those with contours are preferred."""
    candidates_by_group = {group: match_series(group, patterns[group], study) for group in patterns}
    for series in () if patterns else study:
        if series.kind == "primary" or series in labeled_series:
            group = _GROUPS_BY_MODALITY.get(series.modality, series.modality)
            candidates_by_group.setdefault(group, []).append(series)
    series_by_source: dict[Source, Series] = {}
    for group, matches in candidates_by_group.items():
        primary_matches = [series for series in matches if series.kind == "primary"] or matches
        candidates = [series for series in matches if series in labeled_series] or primary_matches
        for series in candidates:
            dataset.add_scan(case, group, source := series.create_source())
            dataset.roles[group], series_by_source[source] = "image", series
        if len(candidates) > 1:
            dataset.errors_by_group[case, group] = describe_ambiguity(group, candidates)
    return series_by_source


def _warn_about_unregistered_series(dataset: SourceDataset, series: dict[Source, Series]) -> None:
    def count_frames(case: str) -> int:
        images = list_images(dataset, case, series)
        return len(_get_frame_uids([image.series for image in images if image.series]))

    ambiguous_cases = {case for case, _ in dataset.errors_by_group}
    cases = [case for case in dataset.cases if case not in ambiguous_cases]
    if cases := [case for case in cases if count_frames(case) > 1]:
        dataset.warnings.append(
            f"The series of {format_names(cases)} have different frames of reference, so they may "
            "not be aligned. Register them before using them as inputs of one network."
        )


def _warn_about_missing_modalities(dataset: SourceDataset) -> None:
    for group in sorted(dataset.compute_expected_groups() - dataset.required_groups):
        cases = [case for case in dataset.cases if group not in dataset.files[case]]
        if cases and dataset.roles.get(group) == "image":
            dataset.warnings.append(
                f"There is no {group} series for {format_names(cases)}. To use only some groups, "
                "name each with --series GROUP=MODALITY."
            )


def _warn_about_mixed_sequences(dataset: SourceDataset, series: dict[Source, Series]) -> None:
    """Report a group such as MR whose series are T1 in some cases and T2 in others."""
    cases_by_group: dict[str, dict[str, list[str]]] = {}
    for case in dataset.cases:
        for image in list_images(dataset, case, series):
            if image.series and (case, image.group) not in dataset.errors_by_group:
                modality = infer_modality(image.series.modality, [image.series.description])
                cases_by_modality = cases_by_group.setdefault(image.group, {})
                cases_by_modality.setdefault(modality or "", []).append(case)
    for group, cases in cases_by_group.items():
        pairs = itertools.combinations(cases, 2)
        if not all(itertools.starmap(are_modalities_compatible, pairs)):
            phrases = (f"{name} ({format_names(cases[name], 3)})" for name in cases if name)
            dataset.warnings.append(
                f"The series of the group {group} differ by their descriptions: "
                f"{format_names(phrases)}. To separate them, pass --series GROUP=PATTERN."
            )


def _record_unused_series(
    dataset: SourceDataset, index: DicomIndex, patterns: SeriesPatterns
) -> None:
    known_files = dataset.list_used_files() | dataset.list_skipped_files()
    reasons = {
        "primary": "another series of their study and modality has the contours",
        "auxiliary": "they are localizers, screen captures or doses, which only --series selects",
        "segmentation": "they refer to no series that is used",
        "other": "they are neither images nor contours",
    }
    if patterns:
        reasons["primary"] = "--series selects other series, or another series has the contours"
        reasons["segmentation"] = "--series selects neither them nor their image"
    for series in index.series:
        if series.files[0] not in known_files:
            dataset.skip_files(reasons[series.kind], series, series.files)
