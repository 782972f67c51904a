"""Loading of the file that `prepare --structures` reads. docs/structures.md describes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from pipeline.config.fields import ConfigSection, to_list, to_source_text, validate_section
from pipeline.config.yaml_text import parse_yaml
from pipeline.core.errors import PipelineError, add_error_context
from pipeline.io.files import read_text
from pipeline.io.segmentations.rules import MissingStatus, StructureRule, normalize_structure_name

type _Names = Annotated[
    list[Annotated[str, BeforeValidator(to_source_text)]], BeforeValidator(to_list)
]


class _RuleConfig(ConfigSection):
    names: _Names = []
    missing: MissingStatus | None = None
    absent_in: _Names = []


def load_structure_rules(path: Path) -> dict[str, StructureRule]:
    """Read a YAML or JSON file that maps each structure to the source names that denote it.

    Raises:
        PipelineError: If the file is invalid, or two of its keys are the same name.
    """
    text = read_text(path)
    with add_error_context(str(path)):
        content = parse_yaml(text)
        if isinstance(content, list) and not any(isinstance(item, dict | list) for item in content):
            content = dict.fromkeys(str(to_source_text(item)) for item in content)
        if not (content and isinstance(content, dict)):
            raise PipelineError(
                "expected one line for each structure, such as `liver: [Liver, Leber]`"
            )
        names_by_key: dict[str, str] = {}
        for name in content:
            if not (key := normalize_structure_name(name)):
                raise PipelineError(f"{name!r} is not a valid structure name")
            if names_by_key.setdefault(key, name) != name:
                raise PipelineError(f"'{names_by_key[key]}' and '{name}' are the same structure")
        return {name.strip(): _parse_rule(name, entry) for name, entry in content.items()}


def _parse_rule(name: str, entry: Any) -> StructureRule:
    section = entry if isinstance(entry, Mapping | None) else {"names": entry}
    with add_error_context(name):
        return StructureRule(**validate_section(_RuleConfig, section).to_dict())
