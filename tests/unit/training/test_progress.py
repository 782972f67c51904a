"""The position of a run, as the console shows it."""

import math

import pytest

from pipeline.training.progress import TrainingProgress


@pytest.mark.parametrize(
    ("max_seconds", "step", "elapsed_seconds", "expected_text"),
    [
        (math.inf, 150, 62.0, "Epoch 2/32"),
        (120, 900, 62.9, "Epoch 9, 1:02/2:00"),
        (120, 1734, 120.04, "Epoch 18, 2:00/2:00"),
        (86400, 3200, 3725.0, "Epoch 32/32, 1:02:05/24:00:00"),
    ],
)
def test_position_shows_the_limit_that_ends_the_run(
    max_seconds, step, elapsed_seconds, expected_text
):
    progress = TrainingProgress(100, 32, max_seconds, step, elapsed_seconds)
    assert progress.format_position() == expected_text
