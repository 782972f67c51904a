"""The handler and the level of the `pipeline` logger, the parent of every module's logger."""

__lazy_modules__ = ["pipeline.runtime.console"]

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pipeline.runtime.console import console_handler

LogMessages = list[tuple[int, str]]
"""The level and the formatted message of each log record."""

_package_logger = logging.getLogger("pipeline")
_captured_messages: ContextVar[LogMessages | None] = ContextVar("messages", default=None)


class _DefaultHandler(logging.Handler):
    """Prints a record unless it is being captured. rich is imported for the first record."""

    def emit(self, record: logging.LogRecord) -> None:
        if (messages := _captured_messages.get()) is None:
            console_handler.handle(record)
        else:
            messages.append((record.levelno, record.getMessage()))


def install_default_handler() -> None:
    """Print this package's log records on stdout, unless its logger already has a handler.

    Records do not propagate, so a handler on the root logger does not duplicate them.
    """
    if not _package_logger.handlers:
        _package_logger.addHandler(_DefaultHandler())
        _package_logger.setLevel(_package_logger.level or logging.INFO)
        _package_logger.propagate = False


def get_log_level() -> int:
    return _package_logger.getEffectiveLevel()


def set_log_level(level: int) -> None:
    """Set the level for this process. A child process does not inherit it."""
    _package_logger.setLevel(level)


@contextmanager
def capture_log_messages() -> Iterator[LogMessages]:
    """Collect the current thread's messages instead of printing them, for another process."""
    token = _captured_messages.set(messages := LogMessages())
    try:
        yield messages
    finally:
        _captured_messages.reset(token)
