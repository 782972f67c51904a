"""The generated config reference, docs/reference.md."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.config import dataset_schema, model_schema, schema
from pipeline.config.fields import ConfigSection

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"
GENERATOR_PATH = DOCS_DIRECTORY / "generate_reference.py"


def test_reference_page_is_up_to_date():
    assert subprocess.run([sys.executable, GENERATOR_PATH, "--check"]).returncode == 0


@pytest.mark.parametrize("module", [schema, dataset_schema, model_schema])
def test_every_schema_section_is_documented(module):
    documented_sections = [schema.Config, *runpy.run_path(GENERATOR_PATH)["SECTIONS"].values()]
    for definition in vars(module).values():
        is_section = isinstance(definition, type) and issubclass(definition, ConfigSection)
        if is_section and definition.__module__ == module.__name__:
            assert any(issubclass(section, definition) for section in documented_sections)


def test_every_key_has_type_and_description():
    lines = (DOCS_DIRECTORY / "reference.md").read_text(encoding="utf-8").splitlines()
    table_rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:3] == "| `"
    ]
    assert len(table_rows) > 150
    for key, type_name, _default, description in table_rows:
        # An annotation of `Any` is formatted as "value".
        assert type_name not in ("", "value"), key
        assert re.fullmatch(r"[A-Z`]\S*( \S+){2,}\.", description), key
