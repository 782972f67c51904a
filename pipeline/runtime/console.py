"""Rendering of log records, tables and progress bars with rich.

Names come from users' files, so markup is disabled and control characters are escaped.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from rich import progress
from rich.console import Console, ConsoleRenderable
from rich.logging import RichHandler
from rich.table import Column, Table
from rich.text import Text

from pipeline.core.errors import escape_line, escape_text

logger = logging.getLogger(__name__)

_PLAIN_TEXT_OPTIONS: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
_console = Console(**_PLAIN_TEXT_OPTIONS, soft_wrap=True)


class _MessageHandler(RichHandler):
    """Prints only the message of a record, without rich's time, level and path columns."""

    def render(self, *, record: logging.LogRecord, **_options: Any) -> ConsoleRenderable:
        table: Table | None = getattr(record, "table", None)
        if table is not None and self.console.is_terminal:
            return table
        return Text(escape_text(self.format(record)))


class _EscapedColumn(progress.TextColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(escape_line(self.text_format.format(task=task)))


console_handler = _MessageHandler(console=_console)


def log_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Log a table at INFO level. It is wrapped on a terminal, but not in a file or a pipe."""
    columns = (Column(escape_line(name), overflow="fold") for name in header)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_line, row))
    segments = Console(**_PLAIN_TEXT_OPTIONS, width=1000).render(table)
    text = "".join(segment.text for segment in segments).removesuffix("\n")
    logger.info("%s", text, extra={"table": table})


def create_progress_bar() -> progress.Progress:
    """Create a transient progress bar, whose tasks need a `detail` field.

    It is displayed only on a terminal, and only if INFO records are enabled.
    """
    return progress.Progress(
        _EscapedColumn("{task.description}"),
        progress.BarColumn(bar_width=None),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        _EscapedColumn("{task.fields[detail]}"),
        console=_console,
        transient=True,
        refresh_per_second=4,
        disable=not (_console.is_terminal and logger.isEnabledFor(logging.INFO)),
    )
