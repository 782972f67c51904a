"""Grouping of cases into patients. Cases that share any patient key belong to one patient."""

__lazy_modules__ = ["pipeline.config.schema", "pipeline.data.case_index"]

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from pipeline.config.fields import ConfigSection
from pipeline.config.schema import StrategyConfig
from pipeline.core.errors import PipelineError, add_error_context
from pipeline.data.case_index import CaseIndex
from pipeline.data.digests import find_duplicate_keys, matches_any_key
from pipeline.io.formats.dicom import hash_patient_id
from pipeline.strategies.case_table import read_case_table
from pipeline.strategies.member import Patient

INFERRED_KEY_PREFIXES = ("dicom:", "name:")
_CRITERIA_BY_KEY_PREFIX = {
    "dicom": "DICOM PatientID",
    "name": "case name",
    "pattern": "patient_pattern",
    "table": "patient_column",
    "voxels": "equal voxel values",
}
_PATIENT_PREFIX = r"(?:.*?[-_ ])??(?:patient|pat|subject|subj|sub)"
_TIMEPOINT_PATTERN = "frame|ses|session|visit|day|week|month|tp|timepoint|phase|fraction"
_SCAN_TYPE_PATTERN = "ed|es|pre|post|baseline|followup|left|right|ct|mri?|pet"
_CASE_NAME_PATTERNS = (
    rf"{_PATIENT_PREFIX}[-_ ](?:\d\d?|19\d\d|20\d\d)[-_]\d{{3,5}}(?![a-z0-9])",  # SUBJ-01-003
    r"(?:.*?[-_ ])??sub-[a-z0-9]+",  # BIDS: sub-01_ses-2
    rf"{_PATIENT_PREFIX}[-_ ]?\d+(?![a-z0-9])",  # patient001_frame12
    r"(?:brats-[a-z]+-\d{5}|upenn-gbm-\d{5}|oas\d_\d{4})(?=[-_])",  # BraTS-GLI-00012-001
    rf".*?\d[a-z]*(?=[-_ ](?:{_TIMEPOINT_PATTERN})[-_ ]?\d)",  # case123_day20
    rf".*\d(?=(?:[-_ ][sl]a)?[-_ ](?:{_SCAN_TYPE_PATTERN})$)",  # 001_SA_ED
)


class PatientRule(ConfigSection):
    """The rule by which a run identifies patients, as its model file stores it."""

    infer_patients: Annotated[bool, Field(alias="automatic")] = True
    """Whether DICOM's PatientID and the naming conventions are used."""
    pattern: str | None = None
    """The config's `patient_pattern`."""
    table: dict[str, str] = {}
    """The hash of each value in `patient_column`, by the hash of the case name."""

    def compute_keys(
        self,
        case: str,
        dicom_hashes: Iterable[str | None],
        encode: Callable[[str], str] = hash_patient_id,
    ) -> set[str]:
        """Return the patient keys of `case`, given the `patient_hash` of each of its inputs.

        Keys that are only compared, and never stored, can skip the hash with `encode=str`.
        """
        keys = set()
        if self.infer_patients:
            keys |= {f"dicom:{dicom_hash}" for dicom_hash in dicom_hashes if dicom_hash}
            if prefix := infer_patient_from_name(case):
                keys.add(f"name:{encode(prefix)}")
        if self.pattern and (patient_id := _match_patient_pattern(self.pattern, case)):
            keys.add(f"pattern:{encode(patient_id)}")
        if self.table and (patient_hash := self.table.get(_hash_case_name(case))):
            keys.add(f"table:{patient_hash}")
        return keys


class PatientGrouping(NamedTuple):
    """The patient and stratum of each case, and how they were determined."""

    rule: PatientRule
    patients: dict[str, Patient]
    strata: dict[str, str]
    criteria: list[str]
    """The descriptions of the criteria that joined at least two cases."""


def group_patients(
    config: StrategyConfig, case_index: CaseIndex, input_groups: Sequence[str]
) -> PatientGrouping:
    """Group the cases by their inputs' voxel values and PatientIDs, their names and the case table.

    Args:
        config: The `strategy` section of the config.
        case_index: The cases to group.
        input_groups: The source groups of the network's inputs.

    Raises:
        PipelineError: If `patient_pattern` or `case_table` does not cover every case.
    """
    cases, pattern = case_index.case_names, config.patient_pattern
    for case in cases:
        if pattern is not None and not _match_patient_pattern(pattern, case):
            raise PipelineError(
                f"strategy.patient_pattern: '{pattern}' finds no patient in the case name '{case}'"
            )
    columns = {}
    if config.case_table:
        column_names = list(filter(None, (config.patient_column, config.stratify_column)))
        with add_error_context("strategy.case_table"):
            table_path = Path(config.case_table)
            columns = read_case_table(table_path, config.case_column, column_names, cases)
    patient_ids = columns.get(config.patient_column or "", {})
    table = {_hash_case_name(case): hash_patient_id(cell) for case, cell in patient_ids.items()}
    patient_rule = PatientRule(infer_patients=config.infer_patients, pattern=pattern, table=table)
    keys_by_case = collect_patient_keys(patient_rule, case_index, input_groups, encode=str)
    duplicate_keys = [find_duplicate_keys(case_index.open_volumes(group)) for group in input_groups]
    for case, keys in keys_by_case.items():
        keys.add(f"voxels:{[group_keys[case] for group_keys in duplicate_keys]}")
    key_counts = Counter(key for keys in keys_by_case.values() for key in keys)
    prefixes = {key.partition(":")[0] for key, case_count in key_counts.items() if case_count > 1}
    criteria = [text for prefix, text in _CRITERIA_BY_KEY_PREFIX.items() if prefix in prefixes]
    strata = columns.get(config.stratify_column or "", {})
    strata = {case: stratum for case, stratum in strata.items() if case in keys_by_case}
    return PatientGrouping(patient_rule, group_cases(keys_by_case), strata, criteria)


def collect_patient_keys(
    patient_rule: PatientRule,
    case_index: CaseIndex,
    input_groups: Sequence[str],
    encode: Callable[[str], str] = hash_patient_id,
) -> dict[str, set[str]]:
    """Return the patient keys of every case in `case_index`, without placeholder PatientIDs."""
    keys_by_case = {}
    for case in case_index.case_names:
        with add_error_context(f"case {case}"):
            dicom_hashes = (
                case_index.find_store(case, group).get_metadata(case, group).patient_hash
                for group in input_groups
            )
            keys_by_case[case] = patient_rule.compute_keys(case, dicom_hashes, encode)
    return drop_placeholder_ids(keys_by_case)


def find_training_cases(
    case_index: CaseIndex,
    patient_rule: PatientRule,
    input_groups: Sequence[str],
    training_keys: set[str],
    cases: Iterable[str],
) -> list[str]:
    """Return each of `cases` whose patient, or one of whose input scans, is in `training_keys`."""
    if not training_keys:
        return []
    patient_keys = collect_patient_keys(patient_rule, case_index, input_groups)
    return [
        case
        for case in cases
        if patient_keys[case] & training_keys
        or any(
            matches_any_key(case_index.open_volume(case, group), training_keys)
            for group in input_groups
        )
    ]


def infer_patient_from_name(case: str) -> str | None:
    """Return the prefix of a case name that identifies its patient, if it follows a convention."""
    normalized_name = re.sub(rf"^(?:{_SCAN_TYPE_PATTERN})[-_ ]", "", case.casefold())
    matches = (re.match(pattern, normalized_name) for pattern in _CASE_NAME_PATTERNS)
    return next((match[0] for match in matches if match), None)


def drop_placeholder_ids(keys_by_case: Mapping[str, set[str]]) -> dict[str, set[str]]:
    """Remove a PatientID that all DICOM cases (at least 2) share, as after anonymization."""
    id_sets = [{key for key in keys if key.startswith("dicom:")} for keys in keys_by_case.values()]
    id_sets = list(filter(None, id_sets))
    placeholders = set.intersection(*id_sets) if len(id_sets) > 1 else set()
    return {case: keys - placeholders for case, keys in keys_by_case.items()}


def group_cases(keys_by_case: Mapping[str, Collection[Hashable]]) -> dict[str, Patient]:
    """Return the patient of each case: its connected component in the graph of shared keys."""
    components = {case: {case} for case in keys_by_case}
    first_case_by_key: dict[Hashable, str] = {}
    for case, keys in keys_by_case.items():
        for key in keys:
            component = components[first_case_by_key.setdefault(key, case)]
            if component is not components[case]:
                component |= components[case]
                components |= dict.fromkeys(components[case], component)
    components_by_id = {id(component): component for component in components.values()}
    patients = {key: tuple(sorted(component)) for key, component in components_by_id.items()}
    return {case: patients[id(component)] for case, component in components.items()}


def _match_patient_pattern(pattern: str, case: str) -> str | None:
    """Return the first capture group of `pattern` in `case`, or the match if it has no group."""
    match = re.search(pattern, case)
    return match[min(1, match.re.groups)] if match else None


def _hash_case_name(case: str) -> str:
    return hash_patient_id(unicodedata.normalize("NFC", case))
