"""Detects divergence at the end of a run, and records which weights were selected instead."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
from torch import Tensor

from pipeline.core.errors import PipelineError
from pipeline.models.model_file import StateDict

VALIDATION_DICE = "validation/dice"
# The thresholds greatly exceed the validation noise, because selection biases the score.
_MIN_DICE_DECREASE, _MIN_RELATIVE_DICE_DECREASE = 0.1, 0.2
_MIN_RELATIVE_LOSS_INCREASE = 0.5
# Each training loss is a mean over different samples, so it has additional thresholds.
_MIN_TRAINING_LOSS_INCREASE, _MIN_IMPROVEMENT_FRACTION, _MIN_NOISE_MULTIPLE = 0.1, 0.5, 10


class NonFiniteError(PipelineError):
    """The loss or the weights are NaN or infinite."""


class WeightSelection(TypedDict):
    """The stored record that a model contains the weights of `step` instead of the final weights.

    It is an element of `selections` in a member's outcome and in scores.json.
    """

    member: int
    reason: Literal["divergence", "early_stopping"]
    metric: str
    step: int


def format_selection(selection: WeightSelection) -> str:
    """Return the message that reports the selected weights and the reason for the selection."""
    reason_text = "diverged" if selection["reason"] == "divergence" else "stopped early"
    message = (
        f"Member {selection['member']} {reason_text}, so the model contains the weights of step "
        f"{selection['step']}, which had the best {selection['metric']}."
    )
    if "validation/" in selection["metric"]:
        message += " They were selected on the validation cases, so scores are biased upward."
    return message


class ValidatedWeights(NamedTuple):
    """The weights at `step` and the value of the tracked metric, stored as a tuple."""

    step: int
    metric_value: float
    weights: StateDict


def has_diverged(metric: str, best_value: float, latest_value: float) -> bool:
    """Return whether `latest_value` is worse than `best_value` by more than the threshold."""
    if metric == VALIDATION_DICE:
        threshold = max(_MIN_DICE_DECREASE, _MIN_RELATIVE_DICE_DECREASE * best_value)
        return best_value - latest_value > threshold
    return latest_value - best_value > _MIN_RELATIVE_LOSS_INCREASE * abs(best_value)


@dataclass
class DivergenceTracker:
    """Retains the best weights of a run, to replace the final weights if the run diverges.

    Attributes:
        best_weights: The weights with the best metric value so far.
        fallbacks: The replacement weights of each snapshot cycle whose latest value has diverged.
        training_losses: The history of the metric, in a run without validation cases.
    """

    best_weights: ValidatedWeights | None = None
    fallbacks: dict[int, ValidatedWeights] = field(default_factory=dict)
    training_losses: list[float] = field(default_factory=list)

    def record_metric(self, metric: str, candidate: ValidatedWeights, cycle_index: int) -> None:
        """Record the latest value of `metric`, measured in the snapshot cycle `cycle_index`."""
        self.fallbacks.pop(cycle_index, None)
        sign, metric_value = (1 if metric == VALIDATION_DICE else -1), candidate.metric_value
        if is_training_loss := metric.startswith("train/"):
            self.training_losses.append(metric_value)
        if (
            self.best_weights is None
            or sign * metric_value >= sign * self.best_weights.metric_value
        ):
            self.best_weights = candidate._replace(weights=_copy_weights_to_cpu(candidate.weights))
        elif has_diverged(metric, self.best_weights.metric_value, metric_value) and (
            not is_training_loss or _exceeds_training_noise(self.training_losses)
        ):
            self.fallbacks[cycle_index] = self.best_weights

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best_weights and tuple(self.best_weights),
            "fallbacks": {index: tuple(fallback) for index, fallback in self.fallbacks.items()},
            "training_losses": self.training_losses,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best_weights = state["best"] and ValidatedWeights(*state["best"])
        self.fallbacks = {
            index: ValidatedWeights(*fallback) for index, fallback in state["fallbacks"].items()
        }
        self.training_losses = list(state.get("training_losses", ()))


def _exceeds_training_noise(losses: Sequence[float]) -> bool:
    """Return whether the last element of `losses` is significantly above the minimum."""
    initial_loss, min_loss = losses[0], min(losses)
    # Trailing losses above the initial loss may be divergence, so the noise estimate omits them.
    end_index = max(index for index, loss in enumerate(losses[:-1]) if loss <= initial_loss) + 1
    noise = np.quantile(np.diff(losses[:end_index], prepend=initial_loss), 0.75, method="lower")
    return losses[-1] - min_loss > max(
        _MIN_TRAINING_LOSS_INCREASE,
        _MIN_IMPROVEMENT_FRACTION * (initial_loss - min_loss),
        _MIN_NOISE_MULTIPLE * float(noise),
    )


def _copy_weights_to_cpu(weights: StateDict) -> StateDict:
    """Copy a state dict with its metadata. The memo avoids GPU allocations in `deepcopy`."""
    tensors = (value for value in weights.values() if isinstance(value, Tensor))
    return copy.deepcopy(weights, {id(tensor): tensor.to("cpu", copy=True) for tensor in tensors})
