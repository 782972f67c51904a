"""Learning curves show the logged values of every member."""

import json
import math
from pathlib import Path

from helpers import write_config
from matplotlib.figure import Figure

import pipeline
from pipeline.evaluation.learning_curves import write_learning_curves


def write_log(name, *records, suffix=""):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records) + suffix)
    return Path(name)


def test_curves_have_the_values_of_complete_records(monkeypatch):
    figures, save_figure = [], Figure.savefig

    def record_figure(figure, *arguments, **options):
        figures.append(figure)
        save_figure(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    first_records = (
        {"step": 5, "train/loss": 0.9, "validation/dice": 0.5},
        {"step": 10, "train/loss": 0.4, "validation/dice": 0.7, "validation/loss": 0.6},
    )
    log_paths = {
        "member 0": write_log("0.jsonl", *first_records, suffix='{"step": 15, "train/lo'),
        "member 1": Path("missing.jsonl"),
        "member 2": write_log("2.jsonl", {"step": 5, "train/loss": math.inf}),
    }
    png = write_learning_curves(Path("progress.png"), log_paths)
    assert png.startswith(b"\x89PNG") and Path("progress.png").read_bytes() == png
    (figure,) = figures
    assert {
        panel.get_title(): [line.get_xydata().tolist() for line in panel.lines]
        for panel in figure.axes
    } == {
        "Training loss": [[[5, 0.9], [10, 0.4]], [[5, math.inf]]],
        "Validation Dice of patches": [[[5, 0.5], [10, 0.7]], []],
    }
    assert [text.get_text() for text in figure.legends[0].texts] == ["member 0", "member 2"]


def test_single_record_writes_no_figure():
    log_paths = {"member 0": write_log("0.jsonl", {"step": 5, "train/loss": 0.9})}
    assert write_learning_curves(Path("progress.png"), log_paths) is None
    assert not Path("progress.png").exists()


def test_curves_are_refreshed_during_training(tmp_path, store, monkeypatch):
    record_counts = []

    def count_records(path, log_paths):
        record_counts.extend(len(log.read_text().splitlines()) for log in log_paths.values())

    monkeypatch.setattr("pipeline.training.trainer.PLOT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("pipeline.training.run_directory.write_learning_curves", count_records)
    pipeline.train(write_config(tmp_path, {"Trainer.epochs": 2, "Trainer.plot_progress": True}))
    assert record_counts == [1, 2, 2]
