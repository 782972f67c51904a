"""Matching each prediction with its reference: its case, group and labels."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.core.volume import Role, Volume
from pipeline.evaluation.patients import PatientAssignment, identify_patients
from pipeline.evaluation.prediction_files import (
    RecordedPredictions,
    RecordsByCase,
    find_input_scans,
    find_manifest,
    open_cases,
)
from pipeline.evaluation.structure_files import SourceGroup, StructureFiles
from pipeline.evaluation.structure_matching import StructureMatch
from pipeline.inference.records import CompletionRecord, PredictionManifest, compute_file_digest
from pipeline.io.case_source import CaseSource, get_role
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.naming import (
    match_label_values,
)
from pipeline.io.formats.registry import get_scan_extension
from pipeline.io.label_checks import check_declared_labels
from pipeline.io.paths import StorePath
from pipeline.io.pet_units import is_converted
from pipeline.io.segmentations.label_table import StructureTable
from pipeline.io.segmentations.rules import MissingStatus
from pipeline.io.selection import select_cases_from_option
from pipeline.io.store.store import Store
from pipeline.metrics.base import MetricSuite, VolumePair
from pipeline.metrics.scoring import ScoringRules
from pipeline.metrics.segmentation import remap_labels
from pipeline.tasks import get_task_class

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MatchedCases:
    """One set of predictions, and the references that they are compared with."""

    cases: list[str]
    predictions: CaseSource
    predicted_group: str
    reference: CaseSource
    reference_group: str
    role: Role
    manifest: PredictionManifest | None
    """The manifest, or None for files that `predict` did not write."""
    records: RecordsByCase
    input_scans: CaseSource
    """The images of the reference, which may be in another directory than its label maps."""
    patients: PatientAssignment
    scoring: ScoringRules
    predicted_names: dict[str, str]
    """The label names that the predictions declare, by value."""
    label_mapping: dict[int, int]
    """The predicted value for each reference value, where the same label name has two values."""
    structures: StructureMatch | None = None
    """If the reference consists of named structures, their match, instead of `label_mapping`."""
    predicted_files: StructureFiles | None = None
    reference_files: StructureFiles | None = None
    """The predictions and the reference, if they are segmentation files and not label maps."""

    @classmethod
    def from_paths(
        cls,
        path: Path,
        reference_path: StorePath | Store,
        selectors: Sequence[str],
        group: str | None,
        role: Role | None,
        infer_patients: bool = True,
        missing_structures: MissingStatus | None = None,
    ) -> Self:
        """Match predictions with references. The other arguments are the options of `evaluate`.

        Args:
            path: The predictions: an output directory of `predict` or of scans, or one scan.
            reference_path: A store, which may already be open, a directory of scans, or one scan.

        Raises:
            PipelineError: If a case is missing from either path, or the group is ambiguous.
        """
        has_scan_extension = bool(get_scan_extension(path))
        root, manifest = find_manifest(path)
        group = group or (manifest.reference_group if manifest else None)
        if manifest:
            predictions: CaseSource = RecordedPredictions.from_path(path, root, manifest)
        else:
            predictions = open_cases(path, group)
        if isinstance(reference_path, Store):
            reference: CaseSource = reference_path
            reference_path = reference_path.path
        else:
            reference = open_cases(reference_path, group)
        is_scan = (
            has_scan_extension and isinstance(predictions, SourceDataset) and predictions.cases
        )
        if is_scan and isinstance(reference, SourceDataset) and get_scan_extension(reference.path):
            # Two single scans form a pair, regardless of their names.
            reference.files = {predictions.cases[0]: reference.files[reference.cases[0]]}
        # Without a manifest of the requested cases, every reference case requires a prediction.
        if manifest and not selectors and root == path:
            cases = manifest.cases
        else:
            cases = select_cases_from_option(reference.cases, selectors)
        records: dict[str, CompletionRecord | None] = dict.fromkeys(cases)
        if manifest:
            directories = (manifest.locate_case(root, case).record_directory for case in cases)
            records.update(zip(cases, map(CompletionRecord.read_record, directories), strict=True))
        complete_cases = set(predictions.cases)
        for case, record in records.items():
            if manifest and not (record and record.is_complete):
                complete_cases.discard(case)
        if isinstance(predictions, SourceDataset):
            complete_cases -= predictions.errors_by_case.keys()
        _check_cases_exist(cases, complete_cases, f"{path} has no prediction")
        _check_cases_exist(cases, reference.cases, f"{reference_path} has no reference")

        group = group or _find_unique_group(reference, cases[0], role or "label")
        if group not in (groups := reference.list_groups(cases[0])):
            raise PipelineError(
                f"{reference_path} has no group '{group}' to compare with; its groups are "
                f"{format_names(groups)}. Select the reference group with --group."
            )
        if manifest:
            if role not in (None, manifest.role):
                raise PipelineError(f"--role {role}: the model predicts the role {manifest.role}")
            role, predicted_group = manifest.role, manifest.group
        else:
            role, predicted_group = role or get_role(reference, cases[0], group) or "label", group
            if group not in predictions.list_groups(cases[0]):
                predicted_group = _find_unique_group(predictions, cases[0], role)
        if isinstance(reference, Store):
            reference.prefetch_metadata(cases, [group])
            reference.check_up_to_date((case, group) for case in cases)
        if manifest and isinstance(predictions, RecordedPredictions):
            predictions.select_recorded_files(manifest, records)
        predicted_names = (manifest or predictions).label_names if role == "label" else {}
        if isinstance(predictions, Store) and role == "label":
            predicted_names = predictions.get_label_names(predicted_group)
        scoring, label_mapping = manifest.scoring if manifest else ScoringRules(), {}
        sides = SourceGroup(predictions, predicted_group), SourceGroup(reference, group)
        if predicted_files := StructureFiles.from_group(sides[0], sides[1], cases):
            predicted_names = predicted_files.table.label_names
        model_table = StructureTable.from_label_names(predicted_names if manifest else {})
        model_scoring, model_names = scoring if manifest else None, model_table.labels_by_name
        reference_files = StructureFiles.from_group(sides[1], sides[0], cases, model_names)
        if structures := StructureMatch.from_reference(
            sides[1], reference_files, cases, predicted_names, model_scoring, missing_structures
        ):
            scoring = structures.remove_structure_regions(scoring)
        else:
            with add_error_context(f"the label names of {reference_path} and {path} differ"):
                label_mapping = match_label_values(reference.label_names, predicted_names)
        return cls(
            cases=cases,
            predictions=predictions,
            predicted_group=predicted_group,
            reference=reference,
            reference_group=group,
            role=role,
            manifest=manifest,
            records=records,
            input_scans=find_input_scans(reference, records),
            patients=identify_patients(records, reference, infer_patients),
            scoring=scoring,
            label_mapping=label_mapping,
            structures=structures,
            predicted_names=predicted_names,
            predicted_files=predicted_files,
            reference_files=reference_files,
        )

    @property
    def name(self) -> str:
        return self.predictions.path.absolute().name

    @property
    def metrics(self) -> MetricSuite:
        return get_task_class(self.role).metrics

    @property
    def held_out_cases(self) -> list[str]:
        training_cases = set(self.patients.training_cases)
        return [case for case in self.cases if case not in training_cases]

    @property
    def label_names(self) -> dict[str, str]:
        """The name of each label, by its value in the predictions."""
        if self.structures:
            return self.structures.table.label_names
        reference_names = {
            str(self.label_mapping.get(int(value), value)): name
            for value, name in self.reference.label_names.items()
        }
        return self.predicted_names | reference_names

    @property
    def inputs_read_target(self) -> bool:
        """Whether the model's inputs were computed from the reference group."""
        if not ((manifest := self.manifest) and manifest.inputs_use_reference):
            return False
        return manifest.reference_group == self.reference_group

    def match_baseline(
        self,
        path: Path,
        reference_path: StorePath,
        infer_patients: bool,
        missing_structures: MissingStatus | None,
    ) -> Self:
        """Match a second set of predictions with the held-out cases, for a paired comparison."""
        cases, group, role = self.held_out_cases or self.cases, self.reference_group, self.role
        baseline = self.from_paths(
            path, reference_path, cases, group, role, infer_patients, missing_structures
        )
        if not set(self.held_out_cases) - set(baseline.patients.training_cases):
            raise PipelineError(f"no case is held out from both {self.name} and {baseline.name}")
        if baseline.manifest:
            scorings = self.scoring, baseline.scoring
            label_rules = [(scoring.label_mapping, scoring.ignored_labels) for scoring in scorings]
            if label_rules[0] != label_rules[1]:
                raise PipelineError(f"the models merge or ignore different labels: {label_rules}")
            if baseline.scoring.is_standardized != self.scoring.is_standardized:
                raise PipelineError(f"only one of {self.name} and {baseline.name} has z-scores")
        if label_mapping := match_label_values(baseline.label_names, self.label_names):
            raise PipelineError(f"the label values of {baseline.name} differ: {label_mapping}")
        return replace(baseline, scoring=self.scoring)

    def iter_warnings(self, allow_edited: bool) -> Iterator[str]:
        """Yield warnings about the scores, and reject edited predictions unless `allow_edited`."""
        name, manifest = self.name, self.manifest
        records = {case: record for case, record in self.records.items() if record}
        if not manifest:
            yield f"{name} has no record of its model, so its cases are treated as held out."
        if self.inputs_read_target:
            group = self.reference_group
            yield f"The inputs of {name} were computed from {group}, which inflates its scores."
        yield from self._iter_structure_warnings()
        if self.label_mapping:
            label_pairs = (f"{value} as {label}" for value, label in self.label_mapping.items())
            yield f"Reference labels are matched to {name} by name: {format_names(label_pairs)}."
        if related_cases := self.patients.related_cases:
            yield (
                f"{format_names(related_cases)} in {name} are treated as training cases, since "
                "they are other scans of training patients. If their names or PatientIDs only "
                "coincide with those of training cases, pass --no-infer-patients."
            )
        if edited_cases := [case for case in records if self._is_edited(case, records[case])]:
            note = f"{format_names(edited_cases)} in {name} were edited after they were predicted."
            if not allow_edited:
                raise PipelineError(
                    f"{note} Their scores would not be the model's. Exclude them with --cases, "
                    "restore them with `predict -y`, or pass --allow-edited."
                )
            yield note
        has_patient_keys = any(record.patient_keys for record in records.values())
        if manifest and not manifest.has_training_keys:
            yield (
                f"The model of {name} is imported, and does not record its training cases, so "
                "every case is treated as held out."
            )
        elif manifest and has_patient_keys and not manifest.has_patient_keys:
            yield (
                f"The model of {name} is from version 0.1.0, and records no patients. Other scans "
                "of its training patients are recognized only if its training cases are scored too."
            )
        if resampled_cases := [case for case in records if records[case].resampled_spacing]:
            yield (
                f"{format_names(resampled_cases)} in {name} had a spacing outside the "
                "training range, and were resampled for the network."
            )

    @contextmanager
    def open_pair(
        self, case: str, mask_group: str | None, scratch_directory: Path
    ) -> Iterator[VolumePair]:
        """Open the prediction and the reference of `case`, aligned for the task's metrics."""
        with ExitStack() as stack:

            def open_group(
                source: CaseSource, group: str, role: Role, files: StructureFiles | None = None
            ) -> Volume:
                if files:
                    return stack.enter_context(files.open_volume(case, scratch_directory))
                return stack.enter_context(source.open_volume(case, group, role, scratch_directory))

            reference = open_group(
                self.reference, self.reference_group, self.role, self.reference_files
            )
            if isinstance(self.reference, SourceDataset) and is_converted(reference.metadata):
                logger.warning("Note: the reference of %s is converted to SUV.", case)
            # The labels of a store were checked when it was prepared.
            if isinstance(self.reference, SourceDataset) and not self.reference_files:
                check_declared_labels(self.reference, self.reference_group, reference)
            prediction = open_group(
                self.predictions, self.predicted_group, self.role, self.predicted_files
            )
            reference = remap_labels(reference, self.label_mapping)
            if self.structures:
                reference = self.structures.convert_reference(case, reference)
            mask = open_group(self.reference, mask_group, "label") if mask_group else None
            yield self.metrics.align_volumes(prediction, reference, self.scoring, mask)

    @contextmanager
    def open_background_image(self, case: str, scratch_directory: Path) -> Iterator[Volume | None]:
        """Open an image to draw under the labels of `case`, if the reference has a readable one."""
        source, input_group = self.reference, self.manifest and self.manifest.input_group
        groups = source.list_groups(case) if self.role == "label" else []
        groups = [group for group in groups if group != self.reference_group]
        groups = [group for group in groups if get_role(source, case, group) != "label"]
        groups.sort(key=lambda group: group != input_group)
        with ExitStack() as stack:
            image = None
            with suppress(IndexError, PipelineError):
                image_context = source.open_volume(case, groups[0], "image", scratch_directory)
                image = stack.enter_context(image_context)
            yield image

    def _iter_structure_warnings(self) -> Iterator[str]:
        if files := self.predicted_files:
            yield from files.iter_warnings()
            if not (self.structures or self.reference.label_names):
                yield files.describe_value_match()
        if files := self.reference_files:
            yield from files.iter_warnings()
            if not (self.predicted_files or self.predicted_names):
                yield files.describe_value_match()
        elif self.structures and not self.predicted_names:
            yield self.structures.table.describe_value_match(self.reference.path.name)
        if self.structures:
            yield from self.structures.iter_warnings()

    def _is_edited(self, case: str, record: CompletionRecord) -> bool:
        """Return whether the scored file of `case` differs from the one that `predict` wrote."""
        if not (self.manifest and isinstance(self.predictions, SourceDataset)):
            return False
        path = self.predictions.get_scan_path(case, self.predicted_group)
        digest = record.digests.get(self.manifest.get_recorded_name(path))
        return bool(record.digests) and compute_file_digest(path) != digest


def _check_cases_exist(cases: list[str], available_cases: Collection[str], message: str) -> None:
    if missing_cases := sorted(set(cases).difference(available_cases)):
        case_list = format_names(missing_cases)
        raise PipelineError(f"{message} for {case_list}. To score a subset, pass --cases.")


def _find_unique_group(source: CaseSource, case: str, role: Role) -> str:
    """Return the only group of `case` or, if it has several, the only one with `role`."""
    candidates = groups = source.list_groups(case)
    if len(groups) > 1:
        candidates = [group for group in groups if get_role(source, case, group) == role]
    if len(candidates) != 1:
        raise PipelineError(
            f"{source.path} has the groups {format_names(groups)}. Select one with --group."
        )
    return candidates[0]
