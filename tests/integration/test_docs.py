"""The links, command options, code examples and API reference of the manual match the package."""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import pipeline
from pipeline.cli import app

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def find_code_blocks(page_path, language):
    return re.findall(rf"```{language}\n(.*?)```", page_path.read_text(), re.DOTALL)


def list_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_link_targets_and_command_options_exist(page_path):
    for relative_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.exists()
        if anchor:
            assert anchor in list_anchors(target_path)
    commands = get_command(app).commands
    shell_script = "".join(find_code_blocks(page_path, "sh")).replace("\\\n", "")
    for command_name, arguments in re.findall(r"^pipeline (\w+)(.*)", shell_script, re.MULTILINE):
        argument_text = " ".join(shlex.split(arguments, comments=True))
        documented_options = re.findall(r"(?<![\w-])--?[a-z][\w-]*", argument_text)
        options = commands[command_name].params
        valid_options = {name for option in options for name in option.opts + option.secondary_opts}
        assert set(documented_options) <= valid_options


def test_extension_examples_train_and_predict(store):
    page_path = REPOSITORY_ROOT / "docs/extending.md"
    for source_code in find_code_blocks(page_path, "python"):
        file_name = source_code.split()[1]
        Path(file_name).write_text(source_code)
    Path("Config.yml").write_text(find_code_blocks(page_path, "yaml")[0])
    model_path = pipeline.train("Config.yml")
    prediction_paths = pipeline.predict(
        store, model_path, "predictions", uncertainty=["deviation"], trust_code=True
    )
    assert len(prediction_paths) == 4


def test_api_reference_is_up_to_date():
    command = [sys.executable, REPOSITORY_ROOT / "docs/generate_api.py", "--check"]
    completed_process = subprocess.run(command, capture_output=True, text=True)
    assert completed_process.returncode == 0, completed_process.stderr


@pytest.mark.parametrize("function_name", sorted(set(pipeline.__all__) - {"PipelineError"}))
def test_api_reference_describes_every_parameter(function_name):
    page_text = (REPOSITORY_ROOT / "docs/api.md").read_text()
    section_text = page_text.split(f"### pipeline.{function_name}\n")[1].split("\n### ")[0]
    documented_names = re.findall(r"^- `\**(\w+)`: \S", section_text, re.MULTILINE)
    parameter_names = inspect.signature(getattr(pipeline, function_name)).parameters
    assert set(parameter_names) <= set(documented_names)
