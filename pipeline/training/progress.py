"""The counters of a training run: its step, its elapsed time and the running means of metrics."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.core.units import format_duration, parse_seconds


@dataclass
class TrainingProgress:
    """The position of a run relative to its step limit and its time limit."""

    steps_per_epoch: int
    epoch_count: int
    max_seconds: float = math.inf
    step: int = 0
    """The number of completed steps."""
    elapsed_seconds: float = 0.0

    @property
    def total_steps(self) -> int:
        return self.epoch_count * self.steps_per_epoch

    @property
    def schedule_position(self) -> float:
        """The step that schedules use. It exceeds `step` if `max_seconds` will end the run."""
        step_by_time = self.total_steps * self.elapsed_seconds / self.max_seconds
        return min(self.total_steps, max(self.step, step_by_time))

    @property
    def completed_fraction(self) -> float:
        return self.schedule_position / self.total_steps

    @property
    def epoch(self) -> int:
        """The 1-based epoch of the last completed step."""
        return math.ceil(self.step / self.steps_per_epoch)

    @property
    def completed_epochs(self) -> int:
        return self.step // self.steps_per_epoch

    @property
    def is_epoch_end(self) -> bool:
        return self.step % self.steps_per_epoch == 0

    def format_position(self) -> str:
        """Return the epoch and the time, relative to their limits: "Epoch 9, 1:02/2:00".

        The epoch limit is omitted while the run is nearer to its time limit.
        """
        text = f"Epoch {self.epoch}"
        if self.step / self.total_steps >= self.elapsed_seconds / self.max_seconds:
            text += f"/{self.epoch_count}"
        if math.isfinite(self.max_seconds):
            text += f", {format_duration(self.elapsed_seconds)}/{format_duration(self.max_seconds)}"
        return text


@dataclass
class MetricAccumulator:
    """Accumulates the means of named metrics, weighted by sample count."""

    sums: dict[str, float] = field(default_factory=dict)
    sample_counts: Counter[str] = field(default_factory=Counter)

    def add_metrics(self, metrics: Mapping[str, float], sample_count: int) -> None:
        for name, mean in metrics.items():
            self.sums[name] = self.sums.get(name, 0.0) + mean * sample_count
            self.sample_counts[name] += sample_count

    def compute_means(self) -> dict[str, float]:
        return {name: total / self.sample_counts[name] for name, total in self.sums.items()}

    def __add__(self, other: "MetricAccumulator") -> "MetricAccumulator":
        metric_names = self.sums | other.sums
        sums = {name: self.sums.get(name, 0) + other.sums.get(name, 0) for name in metric_names}
        return MetricAccumulator(sums, self.sample_counts + other.sample_counts)


def parse_time_limit(duration: str | None) -> float:
    """Return `duration` in seconds, or infinity if it is None."""
    return parse_seconds(duration) if duration else math.inf
