"""Tracks which weights a member's model contains: averaged, snapshot, best-scoring or last."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config.schema import EarlyStoppingConfig
from pipeline.core.errors import PipelineError, suggest_name
from pipeline.models.model_file import StateDict
from pipeline.training.model_selection import DivergenceTracker, ValidatedWeights, WeightSelection
from pipeline.training.progress import TrainingProgress


class ExponentialMovingAverage:
    """The bias-corrected exponential moving average of the weights of `module`.

    The coefficient of an update is `decay` times that of the next. The initial state's is 0.
    With a `decay` of 0, the average is the module's current weights and uses no extra memory.
    """

    def __init__(self, module: nn.Module, decay: float) -> None:
        self._module, self._decay = module, decay
        self._state = copy.deepcopy(module.state_dict()) if decay else {}
        self._getters = _create_tensor_getters(module)
        # A shared tensor has several names, and must be updated only once.
        names_by_address = {
            tensor.data_ptr(): name
            for name, tensor in self._state.items()
            if isinstance(tensor, Tensor)
        }
        self._batches = defaultdict[tuple[Any, ...], list[str]](list)
        for name in names_by_address.values():
            tensor = self._getters[name]()
            buffer_shape = None if isinstance(tensor, nn.Parameter) else tensor.shape
            self._batches[tensor.device, tensor.dtype, buffer_shape].append(name)
        device = next((key[0] for key in self._batches), None)
        self._update_count = torch.zeros((), dtype=torch.int64, device=device)

    @property
    def update_count(self) -> int:
        """The number of updates in the average. Reading it synchronizes with the device."""
        return int(self._update_count)

    @update_count.setter
    def update_count(self, count: int) -> None:
        self._update_count.fill_(count)

    @property
    def weights(self) -> StateDict:
        return self._state if self._decay and self.update_count else self._module.state_dict()

    @torch.no_grad()
    def update_average(self, found_inf: Tensor | None = None) -> None:
        """Add the module's current weights to the average, without reading a value on the host.

        Args:
            found_inf: The scalar flag that the optimizer received. If it is nonzero, the average
                and `update_count` do not change.
        """
        count = self._update_count
        is_valid = torch.ones_like(count) if found_inf is None else found_inf.to(count.device) == 0
        count.add_(is_valid)
        if not self._decay:
            return
        # This is (1 - decay) / (1 - decay ** count), without cancellation for a decay near 1.
        log_decay = math.log(self._decay)
        weight = is_valid * math.expm1(log_decay) / (count.clamp(min=1) * log_decay).expm1()
        for (device, dtype, buffer_shape), names in self._batches.items():
            averages = [self._state[name] for name in names]
            tensors = [self._getters[name]() for name in names]
            # Unlike parameters, buffers may be non-finite after a skipped step.
            if found_inf is not None and buffer_shape is not None:
                candidates = torch.stack(tensors), torch.stack(averages)
                tensors = list(torch.where(is_valid.to(device), *candidates))
            if dtype.is_floating_point:
                differences = torch._foreach_sub(tensors, averages)
                torch._foreach_mul_(differences, weight.to(device))
                torch._foreach_add_(averages, differences)
            else:
                torch._foreach_copy_(averages, tensors)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.update_count, "weights": self._state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.update_count = state["updates"]
        for name, tensor in self._state.items():
            if isinstance(tensor, Tensor):
                tensor.copy_(state["weights"][name])


def _create_tensor_getters(module: nn.Module) -> dict[str, Callable[[], Tensor]]:
    """Return, for each key of the state dict, a function that returns its current value.

    A reference to a buffer would not suffice, because a module may reassign it.
    """
    getters_by_id = {
        id(tensor): partial(getattr, layer, name)
        for layer in module.modules()
        for tensors in (layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
        for name, tensor in tensors
    }

    def compute_entry(key: str) -> Any:
        """Return an entry that a hook or `get_extra_state` computes."""
        return module.state_dict()[key]

    entries = module.state_dict(keep_vars=True).items()
    return {
        key: getters_by_id.get(id(value), partial(compute_entry, key)) for key, value in entries
    }


class EarlyStopping:
    """Tracks the score that selects the best checkpoint and, if configured, stops the run.

    Args:
        config: `Trainer.EarlyStopping`. With None, the score is the loss and the run never stops.
        metric_names: The metrics that the run will log, with validation metrics first.
    """

    def __init__(self, config: EarlyStoppingConfig | None, metric_names: Collection[str]) -> None:
        self.is_enabled, self._config = config is not None, config or EarlyStoppingConfig()
        self._mode = self.get_mode(config)
        monitor = self._config.monitor or ["loss"]
        self.monitored_metrics = [_resolve_metric_name(name, metric_names) for name in monitor]
        self._score_definition = [self.monitored_metrics, self._mode, self.is_enabled]
        self.best_score: float | None = None
        self.best_step = self._plateau_length = 0
        self._reference_score: float | None = None
        """The last score that was an improvement of more than `min_delta`."""

    @staticmethod
    def get_mode(config: EarlyStoppingConfig | None) -> str:
        """Return "max" if a higher score is better, and "min" otherwise."""
        if config and config.mode:
            return config.mode
        dice_flags = {name.endswith("dice") for name in config.monitor} if config else set()
        if config and len(dice_flags) > 1:
            raise PipelineError(
                f"Trainer.EarlyStopping.monitor: {config.monitor} mixes Dice with "
                "minimized metrics, so set `mode`"
            )
        return "max" if True in dice_flags else "min"

    @property
    def should_stop(self) -> bool:
        return self.is_enabled and self._plateau_length >= self._config.patience

    def record_metrics(self, metrics: Mapping[str, float], step: int) -> float | None:
        """Record and return the score, or return None if a monitored metric has no value yet."""
        score = sum(metrics.get(name, math.nan) for name in self.monitored_metrics)
        if math.isnan(score):
            return None
        sign, reference_score = 1 if self._mode == "max" else -1, self._reference_score
        if self.best_score is None or sign * (score - self.best_score) > 0:
            self.best_score, self.best_step = score, step
        if reference_score is None or sign * (score - reference_score) > self._config.min_delta:
            self._reference_score, self._plateau_length = score, 0
        else:
            self._plateau_length += 1
        return score

    def state_dict(self) -> dict[str, Any]:
        record = {"best": self.best_score, "best_step": self.best_step}
        record |= {"bar": self._reference_score, "misses": self._plateau_length}
        return {"of": self._score_definition, "record": record}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # Scores with another definition are not comparable.
        if state["of"] == self._score_definition:
            record = state["record"]
            self.best_score, self.best_step = record["best"], record["best_step"]
            self._reference_score, self._plateau_length = record["bar"], record["misses"]


def _resolve_metric_name(name: str, metric_names: Collection[str]) -> str:
    for full_name in (name, f"validation/{name}", f"train/{name}"):
        if full_name in metric_names:
            return full_name
    short_names = dict.fromkeys(full_name.partition("/")[2] for full_name in metric_names)
    raise PipelineError(
        f"Trainer.EarlyStopping.monitor: '{name}' is not logged. {suggest_name(name, short_names)}"
    )


@dataclass
class WeightTracker:
    """Stores the candidates for the final weights of the main network, and selects among them."""

    progress: TrainingProgress
    cycle_count: int
    """The number of snapshot cycles. It is 1 for a member without snapshots."""
    ema: ExponentialMovingAverage
    early_stopping: EarlyStopping
    divergence_metric: str
    divergence: DivergenceTracker = field(default_factory=DivergenceTracker)
    snapshots: list[tuple[int, StateDict]] = field(default_factory=list)
    """The last step and the weights of each completed cycle."""
    best_weights: StateDict | None = None
    """The weights with the best score. They are stored only if early stopping is enabled."""

    @property
    def is_cycle_end(self) -> bool:
        return bool(self.snapshots) and self.snapshots[-1][0] == self.progress.step

    @property
    def current_weights(self) -> StateDict:
        """The weights that validation and checkpoints use at the current step."""
        return self.snapshots[-1][1] if self.is_cycle_end else self.ema.weights

    def get_cycle_index(self, step: int) -> int:
        return sum(last_step < step for last_step, _ in self.snapshots)

    def take_snapshot_if_due(self) -> None:
        progress, cycle_count = self.progress, self.cycle_count
        threshold = progress.total_steps * (len(self.snapshots) + 1)
        if cycle_count > 1 and progress.schedule_position * cycle_count >= threshold:
            self.snapshots.append((progress.step, copy.deepcopy(self.ema.weights)))
            self.ema.update_count = 0

    def record_metrics(self, metrics: Mapping[str, float]) -> float | None:
        """Record the metrics of `current_weights`, and return their score if they have one."""
        step, early_stopping = self.progress.step, self.early_stopping
        self.track_divergence(metrics, step, self.current_weights)
        score = early_stopping.record_metrics(metrics, step)
        if score is not None and early_stopping.is_enabled and early_stopping.best_step == step:
            self.best_weights = copy.deepcopy(self.current_weights)
        return score

    def track_divergence(self, metrics: Mapping[str, float], step: int, weights: StateDict) -> None:
        if (metric_value := metrics.get(self.divergence_metric)) is not None:
            candidate = ValidatedWeights(step, metric_value, weights)
            self.divergence.record_metric(
                self.divergence_metric, candidate, self.get_cycle_index(step)
            )

    def select_weights(self, member_index: int) -> tuple[list[StateDict], list[WeightSelection]]:
        """Return the final weights of each cycle, and a record for those selected by score."""
        if (early_stopping := self.early_stopping).should_stop and self.best_weights:
            metric, step = " + ".join(early_stopping.monitored_metrics), early_stopping.best_step
            return [self.best_weights], [
                {"member": member_index, "reason": "early_stopping", "metric": metric, "step": step}
            ]
        states = [weights for _, weights in self.snapshots] or [self.current_weights]
        metric, records = self.divergence_metric, list[WeightSelection]()
        for cycle_index, (step, _, weights) in self.divergence.fallbacks.items():
            states[cycle_index], index = weights, member_index + cycle_index
            records += [{"member": index, "reason": "divergence", "metric": metric, "step": step}]
        return states, records

    def state_dict(self) -> dict[str, Any]:
        return {
            "average": self.ema.state_dict(),
            "scoreboard": self.early_stopping.state_dict(),
            "snapshots": self.snapshots,
            "best": self.best_weights,
            "divergence": self.divergence.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.ema.load_state_dict(state["average"])
        self.early_stopping.load_state_dict(state["scoreboard"])
        self.snapshots, self.best_weights = state["snapshots"], state["best"]
        if "divergence" in state:
            self.divergence.load_state_dict(state["divergence"])
