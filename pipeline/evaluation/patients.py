"""The grouping of evaluated cases by patient, and the detection of training patients."""

from contextlib import suppress
from typing import NamedTuple

from pipeline.core.errors import PipelineError
from pipeline.evaluation.prediction_files import RecordsByCase
from pipeline.io.case_source import CaseSource
from pipeline.io.formats.dicom import DICOM_EXTENSIONS
from pipeline.io.formats.registry import get_scan_extension, read_header
from pipeline.io.sources import StructureSource
from pipeline.io.store.store import Store
from pipeline.strategies.member import Patient
from pipeline.strategies.patients import (
    INFERRED_KEY_PREFIXES,
    PatientRule,
    drop_placeholder_ids,
    group_cases,
)


class PatientAssignment(NamedTuple):
    patient_by_case: dict[str, Patient]
    training_cases: list[str]
    """The cases that the model trained on, and all other cases of their patients."""
    related_cases: list[str]
    """The subset of `training_cases` that shares only a patient with the training set."""


def identify_patients(
    records: RecordsByCase, reference: CaseSource, infer_patients: bool
) -> PatientAssignment:
    """Group the cases by patient, and find those whose patient was in the training set."""
    excluded_prefixes = () if infer_patients else INFERRED_KEY_PREFIXES
    keys_by_case, trained_cases, matched_cases = {}, set(), set()
    for case, record in records.items():
        if record and record.patient_keys is not None:
            keys = {*record.patient_keys, f"voxels:{sorted(record.input_digests.items())}"}
        else:
            patient_hashes = _read_patient_hashes(reference, case) if infer_patients else []
            keys = PatientRule().compute_keys(case, patient_hashes)
        keys_by_case[case] = {key for key in keys if not key.startswith(excluded_prefixes)}
        if record and record.is_training_scan:
            trained_cases.add(case)
        if record and keys_by_case[case].intersection(record.training_patient_keys):
            matched_cases.add(case)
    matched_cases |= trained_cases
    patients = group_cases(drop_placeholder_ids(keys_by_case))
    training_cases = [case for case in patients if matched_cases.intersection(patients[case])]
    related_cases = [case for case in training_cases if case not in trained_cases]
    return PatientAssignment(patients, training_cases, related_cases)


def _read_patient_hashes(source: CaseSource, case: str) -> list[str | None]:
    patient_hashes = []
    for group in source.list_groups(case):
        with suppress(PipelineError):  # A group that is not scored need not be readable.
            if isinstance(source, Store):
                patient_hashes.append(source.get_metadata(case, group).patient_hash)
            elif not isinstance(scan := source.get_source(case, group), StructureSource) and (
                get_scan_extension(scan) in DICOM_EXTENSIONS
            ):
                patient_hashes.append(read_header(scan).metadata.patient_hash)
    return patient_hashes
