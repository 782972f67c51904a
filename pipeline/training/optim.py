"""The optimizer of a network, with its learning-rate schedulers and its gradient scaler."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pipeline.config.fields import ComponentConfig, validate_section
from pipeline.config.instantiation import ClassResolver, instantiate_component, validate_arguments
from pipeline.config.model_schema import NetworkConfig, OptimizerConfig, SchedulerConfig
from pipeline.core.errors import (
    ErrorCollector,
    PipelineError,
    add_error_context,
    wrap_external_errors,
)
from pipeline.models.network import Network
from pipeline.training.muon import Muon

_OPTIMIZER_SEARCH_MODULES = ("pipeline.training.muon", "torch.optim", "monai.optimizers")
_SCHEDULER_SEARCH_MODULES = ("torch.optim.lr_scheduler", "monai.optimizers")
_SCHEDULER_KEYS = tuple(SchedulerConfig.model_fields)
# Fused SGD is excluded. Its momentum buffers are invalid if the first update is skipped, or if a
# parameter receives its first gradient in a later step.
_FUSED_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW)


def build_optimizer(
    config: OptimizerConfig, parameters: Sequence[Tensor], resolver: ClassResolver
) -> Optimizer:
    """Instantiate the optimizer of `parameters`, in its fused form if the config allows it."""
    with add_error_context("optimizer"):
        name, arguments = config.name, config.arguments
        factory = resolver.resolve_classpath(name, _OPTIMIZER_SEARCH_MODULES)
        if factory in _FUSED_OPTIMIZERS and not {"foreach", "differentiable"} & set(arguments):
            arguments.setdefault("fused", True)
        optimizer = instantiate_component(
            resolver, factory, arguments, parameters, sibling_keys=["name"]
        )
        if not isinstance(optimizer, Optimizer):
            raise PipelineError(f"{name} is not a torch optimizer")
    return optimizer


class NetworkOptimizer:
    """The optimization state of one network. `run_train_step` schedules the updates.

    Args:
        config: The config of the network.
        network: The network whose trainable parameters are optimized.
        resolver: The resolver for the class paths of the optimizer and the schedulers.
        steps_per_epoch: The interval of schedulers with `interval: epoch`.
        score_mode: "min" or "max", the default `mode` of `ReduceLROnPlateau`.

    Attributes:
        reads_error_flag: Whether each update reads the step's error flag on the host.
    """

    def __init__(
        self,
        config: NetworkConfig,
        network: Network,
        resolver: ClassResolver,
        steps_per_epoch: int,
        score_mode: str,
    ) -> None:
        parameters = [tensor for tensor in network.module.parameters() if tensor.requires_grad]
        is_float16 = network.compute_dtype == torch.float16
        optimizer = build_optimizer(config.optimizer, parameters, resolver)
        self.requires_closure = isinstance(optimizer, torch.optim.LBFGS)
        if self.requires_closure and (is_float16 or config.nb_batch_per_step > 1):
            settings = f"{network.compute_dtype}, nb_batch_per_step={config.nb_batch_per_step}"
            raise PipelineError(
                f"optimizer: LBFGS supports neither float16 nor accumulation: {settings}"
            )
        self.config, self.parameters, self.torch_optimizer = config, parameters, optimizer
        self._initial_learning_rate = float(optimizer.param_groups[0]["lr"])
        self.schedulers = SchedulerSequence(config, resolver, steps_per_epoch, score_mode)
        self.schedulers.attach_optimizer(optimizer)
        self.scaler = torch.GradScaler(network.device.type, enabled=is_float16)
        # This attribute declares support for `found_inf`; see `torch.amp.GradScaler.step`.
        self._can_skip_on_device = (
            getattr(optimizer, "_step_supports_amp_scaling", False)
            and len({parameter.device for parameter in parameters}) == 1
        )
        self.reads_error_flag = self.requires_closure or (
            network.device.type == "cpu" and not self._can_skip_on_device
        )
        self.learning_rate = 0.0
        """The effective learning rate of the last step."""

    @contextmanager
    def scale_learning_rate(self, factor: float) -> Iterator[None]:
        """Scale the learning rate temporarily, because schedulers read the unscaled value."""
        parameter_groups = self.torch_optimizer.param_groups
        learning_rates = [group["lr"] for group in parameter_groups]
        self.learning_rate = float(learning_rates[0] * factor)
        accepts_tensor = isinstance(self.torch_optimizer, (*_FUSED_OPTIMIZERS, Muon))
        for group in parameter_groups:
            group["lr"] = group["lr"] * factor
            if accepts_tensor and self._can_skip_on_device:
                group["lr"] = torch.full((), float(group["lr"]), device=self.parameters[0].device)
        yield
        for group, learning_rate in zip(parameter_groups, learning_rates, strict=True):
            group["lr"] = learning_rate

    def clip_gradients(self) -> None:
        """Unscale the gradients and limit their norm, if `gradient_clip` is set."""
        if max_norm := self.config.gradient_clip:
            self.scaler.unscale_(self.torch_optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters, max_norm)

    def update_parameters(self, should_skip: Tensor) -> None:
        """Clip the gradients and update, unless the boolean scalar `should_skip` is true.

        On an accelerator, an optimizer that cannot skip on the device updates in either case, so
        that the host does not wait. The caller must then not save the weights.
        """
        if not self._can_skip_on_device:
            if self.reads_error_flag and should_skip.item():
                return
        elif self.scaler.is_enabled():
            # The scaler overwrites `found_inf` with the result of its own check for overflow.
            gradients = (tensor.grad for tensor in self.parameters if tensor.grad is not None)
            next(gradients).masked_fill_(should_skip, math.inf)
        else:
            self.torch_optimizer.found_inf = should_skip.float()  # type: ignore[attr-defined]
        self.clip_gradients()
        self.scaler.step(self.torch_optimizer)
        self.scaler.update()

    def is_scheduled_to_zero(self, steps: Sequence[int]) -> bool:
        """Return whether the schedulers set the learning rate to 0 at all ascending `steps`."""
        dummy_optimizer = torch.optim.SGD([torch.zeros(1)], self._initial_learning_rate)
        with suppress(PipelineError):  # A scheduler may require the real optimizer.
            (schedulers := copy.copy(self.schedulers)).attach_optimizer(dummy_optimizer)
            for step in steps:
                schedulers.advance_to(step)
                if dummy_optimizer.param_groups[0]["lr"]:
                    return False
            return self._initial_learning_rate > 0
        return False

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.torch_optimizer.state_dict(),
            "schedulers": self.schedulers.state_dict(),
            "scaler": self.scaler.state_dict(),
            "gradients": [parameter.grad for parameter in self.parameters],
            "rate": self.learning_rate,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # Constructing a scheduler modifies the optimizer, so the optimizer is loaded second.
        self.schedulers.load_state_dict(state["schedulers"])
        self.torch_optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.learning_rate = state["rate"]
        # Fused optimizers iterate in memory order, and the saved memory format may differ.
        for tensor, gradient in zip(self.parameters, state["gradients"], strict=True):
            tensor.grad = None if gradient is None else torch.empty_like(tensor).copy_(gradient)
            for name, buffer in (buffers := self.torch_optimizer.state.get(tensor, {})).items():
                if isinstance(buffer, Tensor) and buffer.ndim > 1 and buffer.shape == tensor.shape:
                    buffers[name] = torch.empty_like(tensor, dtype=buffer.dtype).copy_(buffer)


class SchedulerSequence:
    """Runs learning-rate schedulers in consecutive windows.

    Each scheduler is constructed when its window starts, so its initial learning rate is the final
    learning rate of the previous window.
    """

    def __init__(
        self, config: NetworkConfig, resolver: ClassResolver, steps_per_epoch: int, score_mode: str
    ) -> None:
        self._resolver, self._windows = resolver, []
        self._steps_by_interval = {"epoch": steps_per_epoch, "step": config.nb_batch_per_step}
        errors = ErrorCollector()
        for component in config.schedulers:
            with errors.collect(key := f"schedulers.{component.name}"):
                factory = resolver.resolve_classpath(component.name, _SCHEDULER_SEARCH_MODULES)
                defaults = {"mode": score_mode} if factory is ReduceLROnPlateau else {}
                window = validate_section(SchedulerConfig, defaults | component.arguments)
                if factory is ReduceLROnPlateau and "interval" in component.arguments:
                    raise PipelineError("remove `interval`: this scheduler steps per validation")
                validate_arguments(resolver, factory, window.arguments, 1, _SCHEDULER_KEYS)
                self._windows.append((key, factory, window))
        errors.raise_errors()
        check_window_lengths(config.schedulers, [window.nb_step for *_, window in self._windows])
        self.names: list[str] = [factory.__name__ for _, factory, _ in self._windows]

    def attach_optimizer(self, optimizer: Optimizer) -> None:
        """Start the first window on `optimizer`. This must precede any other method call."""
        self._optimizer, self._position = optimizer, 0.0  # `position` of the last scheduler step
        # Construct the schedulers in reverse order, to validate their arguments before training.
        initial_groups = [dict(group) for group in optimizer.param_groups]
        for index in reversed(range(len(self._windows))):
            for group, initial_group in zip(optimizer.param_groups, initial_groups, strict=True):
                group.clear()
                group.update(initial_group)
            self._start_window(index)

    def advance_to(self, position: float) -> None:
        """Run every scheduler step that is due at the schedule position `position`."""
        while self._windows and not isinstance(self._scheduler, ReduceLROnPlateau):
            interval = self._windows[self._window_index][2].interval
            step_count = (
                interval if isinstance(interval, int) else self._steps_by_interval[interval]
            )
            if position < (next_position := self._position + step_count):
                return
            self._step_scheduler(next_position)

    def record_score(self, score: float, position: float) -> None:
        """Pass a validation score to the current scheduler, if it is `ReduceLROnPlateau`."""
        if self._windows and isinstance(self._scheduler, ReduceLROnPlateau):
            self._step_scheduler(position, score)

    def state_dict(self) -> dict[str, Any] | None:
        if not self._windows:
            return None
        state = {"window": self._window_index, "steps": self._step_count}
        return state | {"position": self._position, "scheduler": self._scheduler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if state:
            self._start_window(state["window"])
            self._scheduler.load_state_dict(state["scheduler"])
            self._step_count, self._position = state["steps"], state["position"]

    def _step_scheduler(self, position: float, *score: float) -> None:
        key, _, window = self._windows[self._window_index]
        with wrap_external_errors(key), ExitStack() as stack:
            if self._step_count == 0:
                # torch warns if the first scheduler step precedes the first optimizer step. That
                # order is correct when the losses of a network have a late `start`.
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)`")
            self._scheduler.step(*score)
        self._step_count, self._position = self._step_count + 1, position
        if self._step_count == window.nb_step and self._window_index + 1 < len(self._windows):
            self._start_window(self._window_index + 1)

    def _start_window(self, index: int) -> None:
        key, factory, window = self._windows[index]
        for group in self._optimizer.param_groups:
            group.pop("initial_lr", None)
        with add_error_context(key):
            self._scheduler = instantiate_component(
                self._resolver,
                factory,
                window.arguments,
                self._optimizer,
                sibling_keys=_SCHEDULER_KEYS,
            )
        self._window_index, self._step_count = index, 0


def compute_cosine_decay(fraction: float) -> float:
    """Return a half cosine that is 1 at `fraction` 0, and 0 at `fraction` 1 and above."""
    return (1 + math.cos(math.pi * min(1, fraction))) / 2


def check_window_lengths(schedulers: Sequence[ComponentConfig], step_counts: Sequence[int]) -> None:
    """Raise a PipelineError if a scheduler other than the last has no `nb_step`."""
    for scheduler, step_count in zip(schedulers[:-1], step_counts, strict=False):
        if not step_count:
            key = f"schedulers.{scheduler.name}.nb_step"
            raise PipelineError(f"{key}: another scheduler follows, so this key is required")
