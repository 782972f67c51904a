"""User-facing exceptions, and functions that format and escape their messages."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from traceback import extract_tb

# C0, DEL and C1; Unicode line separators and bidirectional overrides; undecodable file name bytes.
_CONTROL_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class PipelineError(Exception):
    """An error in the user's input. The message states the cause and, if possible, a remedy."""

    def __str__(self) -> str:
        return escape_text(str(self.args[0])) if self.args else ""

    @property
    def messages(self) -> list[str]:
        """One message for each independent error."""
        return [str(self)]


class MultipleErrors(PipelineError):
    """Several independent errors. Each argument is the message of one."""

    def __str__(self) -> str:
        return "\n".join(self.messages)

    @property
    def messages(self) -> list[str]:
        return [escape_text(message) for message in self.args]


class CorruptDataError(PipelineError):
    """A file written by this package is truncated or corrupt, as opposed to incompatible."""


class FatalError(PipelineError):
    """An error that affects every case, so the remaining cases are not processed."""


class RunInterruptedError(PipelineError):
    """A signal stopped a run. The arguments are the message and the signal number."""


USER_ERRORS = (PipelineError, OSError, MemoryError)
"""The exception types that are reported as a message, without a traceback."""


def escape_line(value: object) -> str:
    """Return `str(value)` with each control character, including newline, as a Python escape.

    Names come from files, and a terminal would interpret control sequences in them.
    """
    return _CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(value))


def escape_text(text: str) -> str:
    """Escape every control character in `text` except newline."""
    return "\n".join(map(escape_line, text.split("\n")))


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    """Prefix a `PipelineError` raised in the block with `context`: a key, a case or a path."""
    try:
        yield
    except PipelineError as error:
        messages = [f"{escape_line(context)}: {message}" for message in error.messages]
        error.args = (*messages, *error.args[len(messages) :])
        raise


class ErrorCollector:
    """Collects the errors of independent checks, so that they are reported together."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._first_error: PipelineError | None = None

    def add_message(self, message: str) -> None:
        if message not in self.messages:
            self.messages.append(message)

    @contextmanager
    def collect(self, context: str = "") -> Iterator[None]:
        """Record a `PipelineError` of the block, prefixed with `context`, and continue after it."""
        try:
            with add_error_context(context) if context else nullcontext():
                yield
        except PipelineError as error:
            self._first_error = self._first_error or error
            for message in error.messages:
                self.add_message(message)

    def raise_errors(self) -> None:
        """Raise the errors that have been collected, if there are any."""
        if len(self.messages) > 1:
            raise MultipleErrors(*self.messages) from self._first_error
        if self.messages:
            raise self._first_error or PipelineError(*self.messages)


@contextmanager
def wrap_external_errors(component_name: str) -> Iterator[None]:
    """Re-raise an exception from user or library code as a `PipelineError`."""
    try:
        yield
    except (PipelineError, MemoryError):
        raise
    except Exception as error:
        raise PipelineError(f"{component_name} failed: {format_exception(error)}") from error


def format_exception(error: Exception) -> str:
    """Format an exception from external code, with the file and line that raised it."""
    is_optional_import = type(error).__name__ == "OptionalImportError"  # MONAI defines this class.
    if is_optional_import and (match := re.search(r"No module named '(\w+)", str(error))):
        return f"MONAI requires the module {match[1]} for this class; install it with pip"
    stack = extract_tb(error.__traceback__)
    frames = [frame for frame in stack if "importlib" not in frame.filename]
    origin = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames[1:] else ""
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}{origin}"


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Join `names` with commas, and truncate the list after `max_count` of them."""
    escaped_names = [escape_line(name) for name in names]
    omitted_count = len(escaped_names) - max_count
    omitted_text = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(escaped_names[:max_count]) + omitted_text if escaped_names else "none"


def format_case_errors(errors_by_case: Mapping[str, str], summary: str) -> str:
    """Format the final error of a command that continues after a case fails."""
    count_text = "1 case" if len(errors_by_case) == 1 else f"{len(errors_by_case)} cases"
    lines = (f"  {escape_line(case)}: {message}" for case, message in errors_by_case.items())
    return "\n".join([f"{count_text} {summary}:", *lines])


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Suggest the valid name most similar to `name`, or list `valid_names` if none is similar."""
    names_by_key = {valid_name.casefold(): valid_name for valid_name in valid_names}
    token_matches = [key for key in names_by_key if name.casefold() in key.split("_")]
    find_matches = partial(get_close_matches, name.casefold(), names_by_key, n=1)
    if matches := find_matches(cutoff=0.8) or token_matches or find_matches():
        return f"Did you mean '{names_by_key[matches[0]]}'?"
    return f"Valid names: {format_names(names_by_key.values(), max_count=24)}."
