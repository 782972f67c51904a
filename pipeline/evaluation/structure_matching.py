"""Matching the named structures of a reference with the labels of the predictions."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.volume import Volume
from pipeline.evaluation.structure_files import SourceGroup, StructureFiles
from pipeline.io.segmentations.label_table import StructureTable
from pipeline.io.segmentations.rules import (
    MissingStatus,
    StatusesByName,
    describe_undeclared_structures,
    normalize_structure_name,
)
from pipeline.io.store.store import Store
from pipeline.metrics.scoring import ScoringRules
from pipeline.metrics.segmentation import remap_labels

_SYNONYMS_HINT = "To declare synonyms, run `pipeline prepare --structures`, and pass the store."


@dataclass(frozen=True)
class StructureMatch:
    """The structures of the predictions and of the reference, with the predictions' values."""

    table: StructureTable
    label_mapping: dict[int, int]
    """The value in `table` of each reference value that differs from it."""
    statuses_by_case: Mapping[str, StatusesByName]
    """The predicted structures that each reference case lacks."""
    unscored_names: Sequence[str]
    """The structures of the reference that the model does not predict."""

    @classmethod
    def from_reference(
        cls,
        reference: SourceGroup,
        files: StructureFiles | None,
        cases: Sequence[str],
        predicted_names: Mapping[str, str],
        model_scoring: ScoringRules | None,
        default_status: MissingStatus | None,
    ) -> Self | None:
        """Match the structures by name. Return None if the reference has no named structures.

        Args:
            reference: The reference group.
            files: Its structures, if it consists of segmentation files.
            cases: The cases to score.
            predicted_names: The name of each predicted value. If empty, values are matched.
            model_scoring: The rules of the model, or None if `predict` did not write the files.
            default_status: The status of a missing structure for which no store declares one.

        Raises:
            PipelineError: If a case lacks a predicted structure whose status is not declared, or
                the reference has none of the model's structures.
        """
        source, group = reference
        stored_table = source.structure_tables.get(group) if isinstance(source, Store) else None
        if not (reference_table := files.table if files else stored_table):
            return None
        predicted_table = reference_table
        if predicted_names:
            predicted_table = StructureTable.from_label_names(predicted_names)
        names = _list_scored_names(predicted_table, model_scoring or ScoringRules())
        reference_names = files.list_names() if files else list(reference_table.labels_by_name)
        unscored_names = []
        if is_model_table := bool(model_scoring and predicted_names):
            unscored_names = [name for name in reference_names if name not in predicted_table]
        if unscored_names and unscored_names == reference_names:
            raise PipelineError(
                f"{source.path} has the structures {format_names(reference_names, 40)}, and the "
                f"model predicts {format_names(names, 40)}. {_SYNONYMS_HINT}"
            )
        statuses_by_case = {
            case: {
                name: status or default_status
                for name, status in _list_missing(reference, files, case, names).items()
            }
            for case in cases
        }
        if description := describe_undeclared_structures(statuses_by_case):
            raise PipelineError(
                f"Some cases of {source.path} lack a structure that is predicted: {description}. "
                "Pass `--missing-structures absent` to score its prediction as a false positive, "
                f"or `--missing-structures not-drawn` to exclude it there. {_SYNONYMS_HINT}"
            )
        table, label_mapping = predicted_table.merge_table(reference_table, is_model_table)
        label_mapping = {old: new for old, new in label_mapping.items() if old != new}
        return cls(table, label_mapping, statuses_by_case, unscored_names)

    def convert_reference(self, case: str, reference: Volume) -> Volume:
        """Return the label map of `case` with the values, overlaps and statuses of this match."""
        reference = copy.copy(remap_labels(reference, self.label_mapping))  # A store caches it.
        reference.undrawn_labels = self.table.find_undrawn_labels(self.statuses_by_case[case])
        reference.labels_by_structure = self.table.labels_by_structure
        return reference

    def remove_structure_regions(self, scoring: ScoringRules) -> ScoringRules:
        """Return `scoring` without the regions that would repeat the scores of a structure."""
        if scoring.label_mapping:  # The model merges labels, so a region may be another union.
            return scoring
        regions = {
            name: labels
            for name, labels in scoring.regions.items()
            if not set(labels) <= set(self.table.regions.get(name, ()))
        }
        return scoring.model_copy(update={"regions": regions})

    def iter_warnings(self) -> Iterator[str]:
        if self.unscored_names:
            names = format_names(self.unscored_names, 40)
            yield f"Not scored, because the model does not predict them: {names}."
        undrawn_names = dict.fromkeys(
            name
            for statuses in self.statuses_by_case.values()
            for name, status in statuses.items()
            if status == "not-drawn"
        )
        if undrawn_names:
            names = format_names(undrawn_names, 40)
            yield f"Scored only in the cases in which they are drawn: {names}."


def _list_scored_names(table: StructureTable, scoring: ScoringRules) -> list[str]:
    """Return the structures of `table` that the model neither ignores nor maps to 0."""
    return [
        name
        for name, label in table.labels_by_name.items()
        if label not in scoring.ignored_labels and scoring.label_mapping.get(label, label)
    ]


def _list_missing(
    reference: SourceGroup, files: StructureFiles | None, case: str, names: Sequence[str]
) -> StatusesByName:
    """Return each of `names` that `case` lacks, with the status that its store declares."""
    if isinstance(reference.source, Store):
        return reference.source.list_missing_structures(case, reference.group, names)
    assert files is not None
    drawn_keys = files.surveys[case].drawn_keys
    return {name: None for name in names if normalize_structure_name(name) not in drawn_keys}
