"""The user's rules for structures: which names are selected, and what a missing one means."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Literal, Self, get_args

from pipeline.core.errors import PipelineError, format_names
from pipeline.io.migration import Record

MissingStatus = Literal["absent", "not-drawn"]
"""Whether a structure that a case lacks is not in the image, or may be in it without a contour."""
type StatusesByName = dict[str, MissingStatus | None]
"""The structures that a case lacks, each with its status, or with None if none is declared."""


def normalize_structure_name(name: str) -> str:
    """Return the key by which names are matched: "Lung_L" and "lung  l" both give "lung l".

    Other punctuation is significant, because PTV-GTV and PTV+GTV are different structures.
    """
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def check_missing_status(status: object) -> None:
    """Reject an invalid value of --missing-structures."""
    if status not in (None, *get_args(MissingStatus)):
        raise PipelineError(f"--missing-structures {status}: expected absent or not-drawn")


def describe_undeclared_structures(statuses_by_case: Mapping[str, StatusesByName]) -> str:
    """Return a list of the missing structures that have no status, with their cases, or ""."""
    cases_by_name: dict[str, list[str]] = {}
    for case, statuses in statuses_by_case.items():
        for name in (name for name in statuses if statuses[name] is None):
            cases_by_name.setdefault(name, []).append(case)
    phrases = [f"'{name}' ({format_names(cases, 3)})" for name, cases in cases_by_name.items()]
    return format_names(phrases, 5) if phrases else ""


@dataclass(frozen=True)
class StructureRule:
    """One entry of a structures file. The field names are the stored keys."""

    names: list[str] = field(default_factory=list)
    """The names in the source files that denote the structure, in addition to its own name."""
    missing: MissingStatus | None = None
    absent_in: list[str] = field(default_factory=list)
    """The cases in which the structure is absent if it is missing, regardless of `missing`."""


@dataclass(frozen=True)
class StructureRules:
    """The values of `--structures` and `--missing-structures`."""

    rules_by_name: Mapping[str, StructureRule] = field(default_factory=dict)
    """The rule of each selected structure, in file order. If empty, every name is selected."""
    missing: MissingStatus | None = None
    """The status of a missing structure whose rule has none."""

    @classmethod
    def from_record(cls, record: Record) -> Self:
        rules = {name: StructureRule(**rule) for name, rule in record["rules_by_name"].items()}
        return cls(rules, record["missing"])

    def to_record(self) -> Record:
        return asdict(self)

    def apply_defaults(self, defaults: Self) -> Self:
        """Return a copy in which each option that is not set has its value in `defaults`."""
        rules_by_name = self.rules_by_name or defaults.rules_by_name
        return type(self)(rules_by_name, self.missing or defaults.missing)

    def select_keys(self, source_name: str) -> list[str]:
        """Return the normalized names of the structures that `source_name` is a part of."""
        key = normalize_structure_name(source_name)
        return self._keys_by_source_key.get(key, []) if self.rules_by_name else [key]

    def get_missing_status(self, name: str, case: str) -> MissingStatus | None:
        """Return the status of the structure `name` in a case that lacks it, if one is declared."""
        rule = self._rules_by_key.get(normalize_structure_name(name), StructureRule())
        return "absent" if case in rule.absent_in else rule.missing or self.missing

    @cached_property
    def _rules_by_key(self) -> dict[str, StructureRule]:
        return {normalize_structure_name(name): rule for name, rule in self.rules_by_name.items()}

    @cached_property
    def _keys_by_source_key(self) -> dict[str, list[str]]:
        listed_keys: dict[str, list[str]] = {}
        for name, rule in self.rules_by_name.items():
            for source_key in set(map(normalize_structure_name, rule.names)):
                listed_keys.setdefault(source_key, []).append(normalize_structure_name(name))
        own_keys = {key: [key] for key in self._rules_by_key}
        return own_keys | listed_keys
