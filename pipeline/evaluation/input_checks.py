"""Checking that a prediction was computed from the scans that its reference has."""

from functools import partial
from pathlib import Path

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.volume import Volume
from pipeline.data.digests import compute_value_digest, matches_any_key
from pipeline.evaluation.matching import MatchedCases
from pipeline.inference.records import CompletionRecord
from pipeline.io.case_source import CaseSource, get_modality, get_role, get_scan_identity
from pipeline.io.discovery.naming import (
    are_modalities_compatible,
    infer_modality,
)
from pipeline.io.formats.registry import open_scan
from pipeline.io.pet_units import convert_pet_values
from pipeline.io.store.comparison import compute_file_fingerprint
from pipeline.io.store.store import Store


def check_same_inputs(matched_cases: MatchedCases, case: str, scratch_directory: Path) -> None:
    """Reject a reference whose input scans differ in value from the model's inputs."""
    scans, record = matched_cases.input_scans, matched_cases.records[case]
    reference_group = matched_cases.reference_group
    if record is None:
        return

    def is_same_input(group: str, input_group: str) -> bool:
        if get_scan_identity(scans, case, group) == record.input_identities[input_group]:
            return True
        role = scans.get_volume(case, group).role if isinstance(scans, Store) else "image"
        with scans.open_volume(case, group, role, scratch_directory) as volume:
            return _has_recorded_values(volume, record, input_group, scratch_directory)

    groups = scans.list_groups(case) if isinstance(scans, Store) or case in scans.files else []
    groups_by_input = {group: [group] for group in record.input_identities if group in groups}
    if not groups_by_input:  # The reference may have the first input under another name.
        input_group = next(iter(record.input_identities))
        other_groups = (group for group in groups if group != reference_group)
        is_compatible = partial(_is_compatible_image, scans, case, input_group)
        groups_by_input[input_group] = list(filter(is_compatible, other_groups))
    for input_group, scan_groups in groups_by_input.items():
        # With `predict --input`, the input is not the group of the same name.
        other_groups = (name for name in groups if name not in scan_groups)
        names = scan_groups + [name for name in other_groups if name != reference_group]
        if scan_groups and not any(is_same_input(name, input_group) for name in names):
            raise PipelineError(
                f"the case was predicted from {record.source}, but {format_names(scan_groups)} "
                f"in {scans.path} has different voxel values. Check the reference, or predict "
                "again. If the inputs differ intentionally, pass --allow-other-inputs."
            )


def _is_compatible_image(scans: CaseSource, case: str, input_group: str, group: str) -> bool:
    if get_role(scans, case, group) != "image":
        return False
    input_modality, modality = infer_modality(None, [input_group]), get_modality(scans, case, group)
    return not (input_modality and modality) or are_modalities_compatible(input_modality, modality)


def _has_recorded_values(
    volume: Volume, record: CompletionRecord, group: str, scratch_directory: Path
) -> bool:
    if group in record.input_digests:
        # A model reads PET in the unit of its training cases.
        views = dict.fromkeys(convert_pet_values(volume, use_suv) for use_suv in (True, False))
        return record.input_digests[group] in map(compute_value_digest, views)
    # A record of format 1 has either a stored volume's digest, or a file's size and timestamps.
    if isinstance(identity := record.input_identities[group], str):
        return matches_any_key(volume, identity.split()[:1])
    source_path = Path(record.source)
    if not (source_path.exists() and compute_file_fingerprint(source_path) == identity):
        return True
    with open_scan(source_path, "image", scratch_directory) as source_volume:
        return compute_value_digest(volume) == compute_value_digest(source_volume)
