"""The label values of named structures, which are equal in all cases of a group.

Each structure has a value for the voxels that only it contains. Each set of structures that share
a voxel has a further value, so a structure is the region of all values that include it.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from pipeline.core.errors import format_names
from pipeline.io.migration import Record
from pipeline.io.segmentations.rules import StatusesByName, normalize_structure_name

_OVERLAP_SEPARATOR = " & "
_MAX_SOURCE_VALUE = (1 << 15) - 1


@dataclass(frozen=True)
class StructureTable:
    """The structures that each label value denotes."""

    names_by_label: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """One name for the value of a structure, and several for the value of an overlap."""
    colors: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The red, green and blue components, from 0 to 255, of each structure that declares them."""

    @classmethod
    def from_record(cls, record: Record) -> Self:
        labels = {int(label): names for label, names in record["labels"].items()}
        return cls(labels, record["colors"])

    @classmethod
    def from_label_names(cls, label_names: Mapping[str, str]) -> Self:
        """Return the table whose `label_names` a model or a prediction directory records."""
        names = {int(label): name for label, name in label_names.items() if int(label)}
        return cls({label: _split_name(name, {*names.values()}) for label, name in names.items()})

    def __contains__(self, name: str) -> bool:
        return frozenset([normalize_structure_name(name)]) in self.labels_by_keys

    def to_record(self) -> Record:
        labels = {str(label): list(names) for label, names in self.names_by_label.items()}
        return {"labels": labels, "colors": dict(self.colors)}

    @cached_property
    def labels_by_name(self) -> dict[str, int]:
        """The value of each structure, for the voxels that no other structure contains."""
        return {names[0]: label for label, names in self.names_by_label.items() if len(names) == 1}

    @cached_property
    def labels_by_keys(self) -> dict[frozenset[str], int]:
        """The value of each set of normalized names."""
        entries = self.names_by_label.items()
        return {frozenset(map(normalize_structure_name, names)): label for label, names in entries}

    @property
    def label_names(self) -> dict[str, str]:
        """The name of each value, in the form that dataset.json has, such as "liver & tumor"."""
        entries = self.names_by_label.items()
        return {str(label): _OVERLAP_SEPARATOR.join(names) for label, names in entries}

    @cached_property
    def regions(self) -> dict[str, list[int]]:
        """The values that each structure consists of. It is empty if no structures overlap."""
        if len(self.labels_by_name) == len(self.names_by_label):
            return {}
        return {
            name: [label for label, names in self.names_by_label.items() if name in names]
            for name in self.labels_by_name
        }

    @property
    def labels_by_structure(self) -> dict[int, list[int]]:
        """The value of `Volume.labels_by_structure` for a label map with these values."""
        regions = self.regions.items()
        return {self.labels_by_name[name]: labels for name, labels in regions if len(labels) > 1}

    def describe_value_match(self, dataset_name: str) -> str:
        """Return a warning for a comparison with label maps that have no names."""
        pairs = (f"{name} as {label}" for name, label in self.labels_by_name.items())
        return f"The structures of {dataset_name} are matched by value: {format_names(pairs, 40)}."

    def find_undrawn_labels(self, statuses: StatusesByName) -> dict[int, int]:
        """Return `Volume.undrawn_labels` for a case that lacks the structures of `statuses`."""
        undrawn_keys = {
            normalize_structure_name(name) for name in statuses if statuses[name] != "absent"
        }
        labels_by_drawn_keys = {frozenset[str](): 0} | self.labels_by_keys
        return {
            label: labels_by_drawn_keys.setdefault(keys - undrawn_keys, label)
            for keys, label in self.labels_by_keys.items()
            if keys & undrawn_keys
        }

    def merge_table(self, other: Self, drop_unknown: bool) -> tuple[Self, dict[int, int]]:
        """Match the values of `other` with those of this table, by name.

        Args:
            other: The table whose values are mapped.
            drop_unknown: Whether a structure that only `other` has is omitted from its values.

        Returns:
            This table with a new value for each set of structures that it lacks, and the value in
            that table of each value of `other`.
        """
        names = (*other.labels_by_name, *self.labels_by_name)
        names_by_key = {normalize_structure_name(name): name for name in names}
        names_by_label, label_mapping = dict(self.names_by_label), {}
        labels_by_keys = {frozenset[str](): 0} | self.labels_by_keys
        for keys, label in other.labels_by_keys.items():
            keys = frozenset(key for key in keys if key in self or not drop_unknown)
            if keys not in labels_by_keys:
                new_label = max(names_by_label) + 1 if label in names_by_label else label
                names_by_label[new_label] = [names_by_key[key] for key in sorted(keys)]
                labels_by_keys[keys] = new_label
            label_mapping[label] = labels_by_keys[keys]
        return type(self)(names_by_label, self.colors), label_mapping


def _split_name(label_name: str, label_names: Collection[str]) -> list[str]:
    """Return the structures of a value. The name of a structure can contain the separator too."""
    names: list[str] = []
    pending_parts = []
    for part in label_name.split(_OVERLAP_SEPARATOR):
        pending_parts.append(part)
        if (name := _OVERLAP_SEPARATOR.join(pending_parts)) in label_names:
            names.append(name)
            pending_parts = []
    return [label_name] if pending_parts else names


def assign_label_values(
    source_values: Mapping[str, Collection[int | None]],
    overlaps: Iterable[frozenset[str]],
    previous_labels: Mapping[frozenset[str], int],
) -> dict[frozenset[str], int]:
    """Return a distinct positive value for each structure and each overlap, in ascending order.

    If the source files agree on the value of every structure, those values are used. Otherwise
    `previous_labels` take precedence, so that new cases do not renumber the existing ones.

    Args:
        source_values: The values that each structure has in the source files, by normalized name.
            Structures that need a new value are numbered in this order.
        overlaps: The sets of structures that share a voxel in any case.
        previous_labels: The values in the store that is being updated.
    """
    agreed_labels = {}
    for key, values in source_values.items():
        if len(values) == 1 and (value := next(iter(values))) and 0 < value <= _MAX_SOURCE_VALUE:
            agreed_labels[frozenset([key])] = value
    is_unanimous = len(set(agreed_labels.values())) == sum(map(bool, source_values.values()))
    key_sets = [frozenset([key]) for key in source_values] + sorted(set(overlaps), key=sorted)
    candidates = [agreed_labels, previous_labels][:: 1 if is_unanimous else -1]
    keys_by_label: dict[int, frozenset[str]] = {}
    pending_key_sets = dict.fromkeys(key_sets)
    for labels_by_keys in candidates:
        for keys, label in labels_by_keys.items():
            if keys in pending_key_sets and label not in keys_by_label:
                keys_by_label[label] = keys
                del pending_key_sets[keys]
    unused_labels = (label for label in itertools.count(1) if label not in keys_by_label)
    keys_by_label |= dict(zip(unused_labels, pending_key_sets, strict=False))
    return {keys_by_label[label]: label for label in sorted(keys_by_label)}
