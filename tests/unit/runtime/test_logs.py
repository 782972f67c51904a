"""The default log handler, and its interaction with an application's logging configuration."""

import logging
import subprocess
import sys
import threading

import pytest

from pipeline.runtime.logs import capture_log_messages

logger = logging.getLogger("pipeline.test")


@pytest.mark.parametrize(
    ("setup_code", "expected_stdout", "expected_stderr"),
    [
        ("import pipeline", "message\n", ""),
        ("logging.basicConfig(level='DEBUG'); import pipeline", "message\n", ""),
        ("import pipeline; logging.basicConfig(level='DEBUG')", "message\n", ""),
        ("logger.setLevel('WARNING'); import pipeline", "", ""),
        (
            "logger.addHandler(logging.StreamHandler()); logger.setLevel('INFO'); import pipeline",
            "",
            "message\n",
        ),
        (
            "import pipeline; logging.basicConfig(); logger.handlers.clear(); logger.propagate = 1",
            "",
            "INFO:pipeline:message\n",
        ),
    ],
)
def test_message_is_not_duplicated(setup_code, expected_stdout, expected_stderr):
    script = f"import logging; logger = logging.getLogger('pipeline'); {setup_code}"
    script += "; logger.debug('details'); logger.info('message')"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == (expected_stdout, expected_stderr)


def test_message_capture_applies_only_to_current_thread(capsys):
    with capture_log_messages() as messages:
        logger.warning("%d captured", 1)
        thread = threading.Thread(target=logger.info, args=["other thread"])
        thread.start()
        thread.join()
    logger.info("after capture")
    assert messages == [(logging.WARNING, "1 captured")]
    assert capsys.readouterr().out == "other thread\nafter capture\n"
