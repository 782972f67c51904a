"""Reads the results of training steps on the host: their metrics, and the cause of an error."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.data.sampling import PatchLocation
from pipeline.runtime.distributed import all_gather_object
from pipeline.tasks.base import NO_INVALID_LABEL, TargetEncoder
from pipeline.training.graph import InvalidLabels
from pipeline.training.model_selection import NonFiniteError
from pipeline.training.progress import MetricAccumulator
from pipeline.training.step import PhaseResult, StepResult


class _UnreadPhase(NamedTuple):
    step: int
    locations: Sequence[PatchLocation]
    is_data_finite: torch.Tensor
    result: PhaseResult


class StepResultQueue:
    """Stores the results of steps on the device, so that one read covers many steps.

    Args:
        encoder: Defines the valid labels, which error messages list.
    """

    def __init__(self, encoder: TargetEncoder) -> None:
        self._encoder, self._entries = encoder, list[_UnreadPhase]()

    def __len__(self) -> int:
        """Return the number of unread steps."""
        return self._entries[-1].step - self._entries[0].step + 1 if self._entries else 0

    def add_result(self, step: int, locations: Sequence[PatchLocation], result: StepResult) -> None:
        """Append the `result` of the 1-based `step`, whose samples are at `locations`."""
        for phase_result in result.phase_results:
            self._entries.append(_UnreadPhase(step, locations, result.is_data_finite, phase_result))

    def read_results(self, accumulator: MetricAccumulator, is_collective: bool = True) -> None:
        """Add the metrics of the unread steps to `accumulator`, or raise their first error.

        Args:
            accumulator: Receives the metrics of each step, in order.
            is_collective: Whether every rank makes this call. If not, an error lists only the
                samples of this rank.

        Raises:
            NonFiniteError: If a loss was NaN or infinite.
            PipelineError: If a batch had a label for which the network has no class.
        """
        if not self._entries:
            return
        error_flags = torch.stack([entry.result.has_error for entry in self._entries]).tolist()
        values = iter(torch.cat([entry.result.values for entry in self._entries]).tolist())
        for entry, has_error in zip(self._entries, error_flags, strict=True):
            result = entry.result
            loss, *term_values, _ = (next(values) for _ in range(len(result.values)))
            names = (result.metric_prefix + name for name in result.term_names)
            metrics = dict(zip(names, term_values, strict=True))
            if has_error:
                with add_error_context(f"step {entry.step}"):
                    raise self._create_error(entry, loss, metrics, is_collective)
            total = {f"{result.metric_prefix}loss": loss} if result.has_loss else {}
            accumulator.add_metrics(total | metrics, len(entry.locations))
        self._entries.clear()

    def _create_error(
        self, entry: _UnreadPhase, loss: float, metrics: Mapping[str, float], is_collective: bool
    ) -> PipelineError:
        """Return the error for an invalid label, or else for the non-finite `loss`.

        The latter lists the samples with non-finite data. If there are none, it lists the samples
        with a non-finite output, or else all samples.
        """

        def gather_items[T](items: list[T]) -> list[T]:
            items_by_rank = all_gather_object(items) if is_collective else [items]
            return [item for rank_items in items_by_rank for item in rank_items]

        result, locations = entry.result, list(entry.locations)
        message = format_label_error(result.invalid_labels, locations, self._encoder)
        if messages := gather_items([message] if message else []):
            return PipelineError(messages[0])
        if math.isfinite(loss):
            return PipelineError("a sample of another rank has a label that has no class")
        for is_finite in (entry.is_data_finite, result.is_output_finite):
            indices = [] if is_finite is None else (~is_finite).nonzero().flatten().tolist()
            if samples := gather_items([locations[index] for index in indices]):
                break
        else:
            samples = gather_items(locations)
        loss_names = (name for name, mean in metrics.items() if not math.isfinite(mean))
        return NonFiniteError(
            f"the loss is {loss} ({format_names(loss_names)}) on {format_names(samples)}. "
            "Lower the learning rate, or scale the inputs with Standardize."
        )


def format_label_error(
    invalid_labels: InvalidLabels, locations: Sequence[PatchLocation], encoder: TargetEncoder
) -> str | None:
    """Return the message for the first failed check in `invalid_labels`, if there is one."""
    for (group, class_count), labels in invalid_labels.items():
        valid_labels = encoder.valid_labels if group == encoder.target.group else range(class_count)
        for location, label in zip(locations, labels.tolist(), strict=True):
            if label != NO_INVALID_LABEL:
                return (
                    f"{group} has the label {label} in {location}, and the network has classes "
                    f"for {format_names(valid_labels, 12)}. Add output channels, or fix the "
                    "transforms."
                )
    return None
