"""Escaping of control characters in error messages."""

from pipeline import PipelineError
from pipeline.core.errors import escape_line, format_case_errors, format_names


def test_error_messages_are_escaped():
    assert str(PipelineError("é\x1b[2J\x9b\r\x07\u202e[red]")) == r"é\x1b[2J\x9b\r\x07\u202e[red]"
    assert format_names(["a\nb"]) == r"a\nb"
    assert format_case_errors({"a\nb": "cause"}, "failed") == "1 case failed:\n  a\\nb: cause"
    assert escape_line("\udcff") == r"\udcff"  # This is an undecodable byte of a file name.
