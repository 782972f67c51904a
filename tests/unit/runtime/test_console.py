"""Rendering of log records, tables and progress bars."""

import io
import logging
import os
import subprocess
import sys

import pytest
from rich.console import Console

from pipeline.runtime.console import create_progress_bar, log_table

RAW_NAME, ESCAPED_NAME = "é\x1b[2J\x9b\r\x07\u202e[red]", r"é\x1b[2J\x9b\r\x07\u202e[red]"
TERMINAL_SCRIPT = """
import logging, sys
from pipeline.runtime.console import create_progress_bar, log_table

logger = logging.getLogger("pipeline")
logger.setLevel(sys.argv[1])
with create_progress_bar() as progress_bar:
    progress_bar.add_task("Converting", total=1, detail="")
    logger.warning("warning " * 20)
    log_table(["header"], [["cell " * 20]])
"""

logger = logging.getLogger("pipeline.test")


def test_messages_and_tables_are_escaped(capsys):
    logger.info("%s\nsecond line", RAW_NAME)
    log_table([RAW_NAME], [[RAW_NAME], ["a\nb"]])
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert lines == [ESCAPED_NAME, "second line", ESCAPED_NAME, ESCAPED_NAME, r"a\nb"]


@pytest.mark.parametrize("log_level", [logging.INFO, logging.WARNING])
def test_message_is_printed_verbatim_on_stdout(capsys, log_level):
    message = "100% [bold] :smile: GET " * 20
    logger.log(log_level, message)
    assert capsys.readouterr() == (f"{message}\n", "")


def test_progress_bar_is_escaped():
    progress_bar = create_progress_bar()
    progress_bar.add_task(RAW_NAME, total=1, detail=RAW_NAME)
    Console(file=(output := io.StringIO()), force_terminal=True, width=200).print(progress_bar)
    assert output.getvalue().count(ESCAPED_NAME) == 2


@pytest.mark.parametrize(("log_level", "is_info_enabled"), [("INFO", True), ("WARNING", False)])
def test_terminal_displays_progress_and_tables_only_at_info_level(log_level, is_info_enabled):
    environment = os.environ | {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "60"}
    command = [sys.executable, "-c", TERMINAL_SCRIPT, log_level]
    stdout = subprocess.check_output(command, env=environment, encoding="utf-8")
    assert stdout.count("warning " * 19) == 1
    assert ("Converting" in stdout) == is_info_enabled
    assert stdout.count("cell") == (20 if is_info_enabled else 0)
    assert "cell " * 15 not in stdout  # Tables wrap at the terminal width.
