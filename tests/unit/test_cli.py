"""Argument parsing, log levels and error reporting of the command line."""

import inspect
import io
import logging
import subprocess
import sys
from unittest.mock import create_autospec

import pytest
from typer.main import get_command

import pipeline
from pipeline.cli import app

RAW_NAME, ESCAPED_NAME = "é\x1b[2J\x9b\r\x07\u202e[red]", r"é\x1b[2J\x9b\r\x07\u202e[red]"
COMMANDS = get_command(app).commands


@pytest.mark.parametrize(
    "arguments",
    [
        ("prepare", "missing"),
        ("prepare", "."),
        ("train", "--config", "missing.yml"),
        ("predict", ".", "--model", "missing.pth", "--output", "out"),
        ("evaluate", "missing", "missing", "--output", "out"),
    ],
)
def test_missing_input_fails_without_writing_files(tmp_path, cli, arguments):
    assert cli(*arguments)[0].startswith("Error: ")
    assert list(tmp_path.iterdir()) == []


def test_every_option_has_a_help_text():
    parameters = [(name, item) for name, command in COMMANDS.items() for item in command.params]
    options = [(name, item) for name, item in parameters if item.param_type_name == "option"]
    assert [(name, option.opts) for name, option in options if not option.help] == []


def test_every_single_valued_option_rejects_repetition(cli, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    options = [
        (command_name, parameter.opts, [2] * (parameter.nargs - 1))
        for command_name, command in COMMANDS.items()
        for parameter in command.params
        if parameter.param_type_name == "option" and not (parameter.multiple or parameter.is_flag)
    ]
    long_options = {(command_name, flags[0]) for command_name, flags, _ in options}
    assert {("init", "--target"), ("train", "--config")} <= long_options
    for command_name, flags, extra_values in options:
        arguments = [f"{flags[0].upper()}=1", *extra_values, flags[-1], 2, *extra_values]
        assert cli(command_name, *arguments)[0] == 2
        assert stderr.getvalue().endswith(f"{flags[-1]} takes one value, but occurs 2 times\n")


@pytest.mark.parametrize(
    ("command_line", "expected_keywords"),
    [
        ("prepare data", {"overwrite": False}),
        ("prepare data -y -y --label A --label B", {"overwrite": True, "labels": ["A", "B"]}),
        ("predict data --model m --output o", {"overwrite": False, "ignore_modality": False}),
        (
            "predict data --model m --output o --yes --ignore-modality",
            {"overwrite": True, "ignore_modality": True},
        ),
        ("predict data --model m --output o --mirror --mirror-axes zy", {"mirror": "zy"}),
        (
            "predict data --model m --output o --no-mirror --no-largest-component",
            {"mirror": False, "largest_component": False},
        ),
        (
            "predict data --model m --output o --largest-component-of 1,3 --min-component-size 0",
            {"largest_component": "1,3", "min_component_size": 0},
        ),
        ("predict --gpu 0 1 007 --model m --output o", {"gpu": [0, 1]}),
        (
            "evaluate a b --output o",
            {"overwrite": False, "infer_patients": True, "allow_other_inputs": False},
        ),
        (
            "evaluate a b --output o -y --no-infer-patients --allow-other-inputs",
            {"overwrite": True, "infer_patients": False, "allow_other_inputs": True},
        ),
        (
            "train -c c --gpu 0 1 --member 0 --set a=1 -y",
            {"gpu": [0, 1], "member": 0, "overrides": {"a": 1}, "overwrite": True},
        ),
        ("resume -c c --gpu 0 1 -y", {"gpu": [0, 1], "overwrite": False}),
    ],
)
def test_options_are_passed_as_keywords(cli, monkeypatch, command_line, expected_keywords):
    command_name, *arguments = command_line.split()
    actual_keywords = {}
    monkeypatch.setattr(pipeline, command_name, lambda **keywords: actual_keywords.update(keywords))
    assert cli(command_name, *arguments)[0] == 0
    assert {key: actual_keywords[key] for key in expected_keywords} == expected_keywords


@pytest.mark.parametrize("command_name", COMMANDS)
def test_every_option_matches_parameter_of_python_function(cli, monkeypatch, command_name):
    arguments = []
    for parameter in COMMANDS[command_name].params:
        if parameter.param_type_name == "argument":
            arguments.append("1")
        elif parameter.name != "verbose":
            is_mapping = parameter.name in ("settings", "input_names", "series")
            value_text = "key=1" if is_mapping else "1"
            values = [] if parameter.is_flag else [value_text] * parameter.nargs
            arguments += [parameter.opts[0], *values]
    function_name = "import_model" if command_name == "import" else command_name
    command_mock = create_autospec(getattr(pipeline, function_name))
    monkeypatch.setattr(pipeline, function_name, command_mock)
    assert cli(command_name, *arguments)[0] == 0
    keywords = command_mock.call_args.kwargs
    if command_name == "resume":  # `resume` forwards its keywords, except `model`, to `train`.
        assert keywords.keys() - inspect.signature(pipeline.train).parameters.keys() == {"model"}


@pytest.mark.parametrize(
    ("options", "expected_lines"),
    [
        ([], ["info", "warning"]),
        (["--quiet"], ["warning"]),
        (["--verbose"], ["debug", "info", "warning"]),
    ],
)
def test_log_level_applies_to_one_command(cli, monkeypatch, options, expected_lines):
    logger = logging.getLogger("pipeline.test")

    def log_at_each_level(**_):
        for level in (logging.DEBUG, logging.INFO, logging.WARNING):
            logger.log(level, logging.getLevelName(level).lower())

    monkeypatch.setattr(pipeline, "inspect", log_at_each_level)
    assert cli("inspect", *options)[1].splitlines() == expected_lines
    assert logger.getEffectiveLevel() == logging.INFO


def test_verbose_and_quiet_are_mutually_exclusive(cli):
    assert cli("inspect", "--verbose", "--quiet")[0] == 2


@pytest.mark.parametrize("error_type", ["OSError", "ValueError"])
def test_stderr_is_escaped(error_type):
    script = f"""
import sys, warnings, pipeline, pipeline.cli
def warn_and_raise(**_):
    warnings.warn({RAW_NAME!a})
    raise {error_type}({RAW_NAME!a})
pipeline.inspect, sys.argv = warn_and_raise, ["pipeline", "inspect"]
pipeline.cli.main()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert (process.returncode, "\x1b" in process.stderr) == (1, False)
    assert f"UserWarning: {ESCAPED_NAME}" in process.stderr
    assert process.stderr.endswith(f"Error: {ESCAPED_NAME}\n")
