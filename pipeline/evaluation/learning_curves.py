"""The learning curves of a run, drawn from the metrics.jsonl of each member."""

__lazy_modules__ = ["matplotlib.figure", "matplotlib.lines", "pipeline.evaluation.figures"]

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pipeline.evaluation.figures import encode_png
from pipeline.io.files import write_atomically
from pipeline.metrics.base import INPUTS_READ_TARGET

_PANEL_TITLES = {
    "train/loss": "Training loss",
    "validation/loss": "Validation loss",
    "validation/dice": "Validation Dice of patches",
    "validation/case_dice": "Validation Dice of whole cases",
    "validation/case_mae": "Validation MAE of whole cases",
    "train/learning_rate": "Learning rate",
}
_MAX_MARKER_COUNT = 30
_LEGEND_COLUMN_COUNT = 7
_Log = list[dict[str, float]]


def write_learning_curves(path: Path, log_paths: Mapping[str, Path]) -> bytes | None:
    """Draw a panel for each logged metric with a curve for each member, and write it as a PNG.

    Args:
        path: The PNG file, which is replaced atomically.
        log_paths: The metrics.jsonl of each member, by its name in the legend. A log may be
            missing, or be written by another job at the same time.

    Returns:
        The content of `path`. A curve needs two values. If there is no curve, nothing is written
        and the result is None.
    """
    logs = {name: log for name, log_path in log_paths.items() if (log := _read_log(log_path))}
    keys = [
        key
        for key in _PANEL_TITLES
        if any(sum(key in record for record in log) > 1 for log in logs.values())
    ]
    if not keys:
        return None
    png = encode_png(_draw_figure(logs, keys))
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(png)
    return png


def _read_log(path: Path) -> _Log:
    records = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # The line is truncated, or is still being written.
                records.append(json.loads(line))
    return records


def _draw_figure(logs: Mapping[str, _Log], keys: Sequence[str]) -> "Figure":
    column_count, row_count = min(2, len(keys)), math.ceil(len(keys) / 2)
    legend_row_count = math.ceil(len(logs) / _LEGEND_COLUMN_COUNT) if len(logs) > 1 else 0
    # The margins are explicit, in inches, because an automatic layout draws the figure twice.
    top_margin, bottom_margin = 0.6, 0.6 + 0.25 * legend_row_count
    height = 2.9 * row_count + bottom_margin
    figure = Figure(figsize=(10, height))
    figure.subplots_adjust(left=0.08, right=0.98, wspace=0.2, hspace=0.4)
    figure.subplots_adjust(bottom=bottom_margin / height, top=1 - top_margin / height)
    last_step = max(log[-1]["step"] for log in logs.values())
    for panel_index, key in enumerate(keys, 1):
        panel = figure.add_subplot(row_count, column_count, panel_index)
        for index, log in enumerate(logs.values()):
            records = [record for record in log if key in record]
            steps, values = ([record[name] for record in records] for name in ("step", key))
            marker = "." if len(records) <= _MAX_MARKER_COUNT else ""
            panel.plot(steps, values, color=f"C{index}", marker=marker, linewidth=1.2)
        panel.set(xlabel="Step", xlim=(0, 1.03 * last_step))
        panel.set_title(_PANEL_TITLES[key], fontsize=11, y=1)
        panel.locator_params(nbins=5)
        panel.ticklabel_format(axis="y", scilimits=(-3, 5), useOffset=False)
        panel.grid(alpha=0.3)
    if legend_row_count:
        lines = [Line2D([], [], color=f"C{index}", label=name) for index, name in enumerate(logs)]
        figure.legend(handles=lines, loc="lower center", ncols=_LEGEND_COLUMN_COUNT, frameon=False)
    if any("validation/inputs_read_target" in record for log in logs.values() for record in log):
        figure.suptitle(INPUTS_READ_TARGET.capitalize(), y=1 - 0.05 / height, fontsize=11)
    return figure
