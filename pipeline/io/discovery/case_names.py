"""The names of the cases in a DICOM export, which contain no patient name or birth date."""

import os
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

from pipeline.io.discovery.dataset import describe_invalid_name
from pipeline.io.discovery.dicom_index import Series
from pipeline.io.discovery.naming import infer_role
from pipeline.io.formats.dicom import hash_patient_id

type Study = Sequence[Series]
"""The image series of one case."""

_PATIENT_HASH_LENGTH, _UID_HASH_LENGTH = 12, 6


def get_patient_key(series: Series) -> str:
    """Return PatientID or, if that is a placeholder, a UID that identifies the study."""
    return series.patient.patient_id or series.study_uid or series.uid


def name_cases(root_directory: Path, studies: Sequence[Study]) -> dict[str, Study]:
    """Name each study after its patient's directory, or else after the hash of its PatientID.

    If a patient has several studies, the study's directory or the hash of its UID is appended.
    """
    series_by_patient: dict[str, list[Series]] = {}
    for study in studies:
        series_by_patient.setdefault(get_patient_key(study[0]), []).extend(study)
    patient_directories = _find_exclusive_directories(root_directory, series_by_patient)
    study_directories = _find_exclusive_directories(root_directory, dict(enumerate(studies)))
    root_name = Path(os.path.abspath(root_directory)).name  # noqa: PTH100 - Links stay unresolved.
    studies_by_name: dict[str, Study] = {}
    for index, study in enumerate(studies):
        patient_key, study_name = get_patient_key(study[0]), study_directories.get(index)
        patient_name = patient_directories.get(patient_key)
        if len(studies) == 1 and _is_valid_case_name(root_name, study):
            patient_name = root_name if root_name == patient_key else patient_name or root_name
        patient_hash, study_hash = (
            _hash_patient(study[0]),
            _hash_uid(study[0].study_uid or study[0].uid),
        )
        if len(study) == len(series_by_patient[patient_key]):
            name = patient_name or patient_hash
        elif study_name and not patient_name:
            name = study_name
        else:
            name = f"{patient_name or patient_hash}_{study_name or study_hash}"
        studies_by_name[f"{name}_{study_hash}" if name in studies_by_name else name] = study
    return studies_by_name


def create_pseudonyms(series_by_case: Mapping[str, Series]) -> dict[str, str]:
    """Return a name for each case that depends only on the hash of its PatientID and its UIDs."""
    case_counts = Counter(map(get_patient_key, series_by_case.values()))
    pseudonyms = {}
    for case, series in series_by_case.items():
        suffix = f"_{_hash_uid(series.uid)}" * (case_counts[get_patient_key(series)] > 1)
        pseudonyms[case] = _hash_patient(series) + suffix
    return pseudonyms


def _hash_patient(series: Series) -> str:
    return f"patient-{hash_patient_id(get_patient_key(series))[:_PATIENT_HASH_LENGTH]}"


def _hash_uid(uid: str) -> str:
    return hash_patient_id(uid)[:_UID_HASH_LENGTH]


def _find_exclusive_directories[Key: Hashable](
    root_directory: Path, series_by_key: Mapping[Key, Sequence[Series]]
) -> dict[Key, str]:
    """Return a directory name that is in the path of all files of a key, and of no other file.

    A name that equals PatientID is preferred, and then the outermost one.
    """
    paths_by_key = {
        key: sorted(
            directory.relative_to(root_directory).parts
            for directory in {file.parent for series in series_list for file in series.files}
        )
        for key, series_list in series_by_key.items()
    }
    key_counts = Counter(
        name
        for paths in paths_by_key.values()
        for name in {name.casefold() for path in paths for name in path}
    )
    names_by_key = {}
    for key, paths in paths_by_key.items():
        names = [
            name
            for name in paths[0]
            if key_counts[name.casefold()] == 1 and all(name in path for path in paths)
            if _is_valid_case_name(name, series_by_key[key])
        ]
        if names:
            patient_id = series_by_key[key][0].patient.patient_id
            names_by_key[key] = patient_id if patient_id and patient_id in names else names[0]
    return names_by_key


def _is_valid_case_name(name: str, series_list: Sequence[Series]) -> bool:
    is_generic = name.casefold() in ("dicom", "images") or infer_role(name, {}) == "image"
    is_identifying = any(series.patient.is_disclosed_by(name) for series in series_list)
    return not (is_generic or is_identifying or describe_invalid_name(name))
