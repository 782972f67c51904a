"""Compiles the forward pass of each phase with its losses, and checks it against the eager one.

torch derives the backward pass from the same graph, and caches the generated code on disk.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pipeline.config.schema import TrainerConfig
from pipeline.core.errors import PipelineError
from pipeline.models.compilation import format_compile_error, supports_compilation
from pipeline.runtime.distributed import all_gather_object, get_world_size
from pipeline.training.data_parallel import create_compile_backend
from pipeline.training.dry_run import run_trial
from pipeline.training.progress import TrainingProgress
from pipeline.training.step import (
    ForwardFunction,
    ForwardInputs,
    ForwardOutputs,
    Phase,
    run_forward,
)

logger = logging.getLogger(__name__)

# These estimate the shortest run that saves more time than one compilation takes.
_MIN_AUTO_STEPS = 5000
_MIN_AUTO_SECONDS = 300
# A CUDA graph is warmed up in the first call, recorded in the second, and replayed in the third.
_CUDA_GRAPH_CALL_COUNT = 3
_VALUE_ABSOLUTE_TOLERANCE = 1e-3


class _Tolerance(NamedTuple):
    """The relative errors that rounding explains. Fused kernels round fewer values."""

    value: float
    gradient: float


_FLOAT32_TOLERANCE = _Tolerance(value=0.005, gradient=0.1)  # This allows for TF32.
_AUTOCAST_TOLERANCE = _Tolerance(value=0.03, gradient=0.3)


def is_compilation_profitable(
    device: torch.device, progress: TrainingProgress, member_count: int, tile_count: int
) -> bool:
    """Return whether `compile: auto` compiles.

    Args:
        device: The device of the networks. Only a CUDA device that Triton supports qualifies.
        progress: The position and the limits of this member's run.
        member_count: The number of members, which share the compiled code.
        tile_count: The number of network calls in a pass. The graph contains each of them.
    """
    if not supports_compilation(device):
        return False
    run_count = member_count - progress.completed_fraction
    return (
        run_count * progress.total_steps >= _MIN_AUTO_STEPS * tile_count
        and run_count * progress.max_seconds >= _MIN_AUTO_SECONDS * tile_count
    )


class ForwardCompiler:
    """Provides the forward function of a member's steps, which is compiled if possible.

    Args:
        config: `Trainer`, of which `compile` selects whether to compile.
        phases: The phases of each step.
        progress: The progress of the run. It is read in the first step, after a resume.
        member_count: The number of members of the run.
        has_cuda_graph_memory: Whether the device has enough memory for CUDA graphs.

    Attributes:
        is_enabled: Whether compiled code is in use. It is false before the first step.
    """

    def __init__(
        self,
        config: TrainerConfig,
        phases: Sequence[Phase],
        progress: TrainingProgress,
        member_count: int,
        has_cuda_graph_memory: bool,
    ) -> None:
        self._config, self._phases, self._progress = config, phases, progress
        self._member_count, self._device = member_count, phases[0].network.device
        self._has_fixed_shapes = 0 not in config.Dataset.Patch.patch_size
        # A replay overwrites the gradients of the previous one, so they cannot be accumulated.
        self._uses_cuda_graphs = (
            self._device.type == "cuda"
            and has_cuda_graph_memory
            and self._has_fixed_shapes
            and not config.gpu_checkpoints
            and get_world_size() == 1
            and all(phase.optimizer.config.nb_batch_per_step == 1 for phase in phases)
        )
        self._compiled_function: ForwardFunction = run_forward
        self._verified_keys: set[tuple[object, ...]] = set()
        self._first_shapes: dict[tuple[object, ...], torch.Size] = {}
        self.is_enabled = self._is_initialized = False

    def run_forward(self, inputs: ForwardInputs) -> ForwardOutputs:
        """Return `run_forward(inputs)`. Every rank must make the same calls.

        Each new graph is first compared with the eager function. If it fails or differs, this and
        all later calls run eagerly, and a warning states the cause.

        Raises:
            PipelineError: If there are several ranks and the compiled backward pass fails.
        """
        if not self._is_initialized:
            self._initialize_function(inputs)
        if not (self.is_enabled and inputs.loss_weights):
            return run_forward(inputs)
        key = self._create_verification_key(inputs)
        requires_trial = key not in self._verified_keys
        if not self._has_fixed_shapes:  # A trial is collective, and shapes differ between ranks.
            requires_trial = any(all_gather_object(requires_trial))
        if requires_trial:
            self._verified_keys.add(key)
            if cause := next(
                filter(None, all_gather_object(self._compare_functions(inputs))), None
            ):
                self._disable_compilation(cause)
                return run_forward(inputs)
        try:
            return self._call_compiled_function(inputs)
        except Exception as error:  # A new patch shape causes another compilation, which may fail.
            if get_world_size() > 1:
                raise  # The other ranks may already be waiting in a later collective.
            cause = format_compile_error(error)
        # The traceback no longer references the tensors of the failed call, so they can be freed.
        self._disable_compilation()
        outputs = run_forward(inputs)  # An error that is not due to compilation recurs here.
        _log_fallback(cause)
        return outputs

    def release_memory(self) -> None:
        """Free the memory pool of the CUDA graphs. A later step would compile again."""
        if self._uses_cuda_graphs and self._verified_keys:
            torch.compiler.reset()

    def _create_verification_key(self, inputs: ForwardInputs) -> tuple[object, ...]:
        """Return a key that changes if `inputs` need another graph."""
        shape = next(iter(inputs.group_tensors.values())).shape
        term_names = tuple(term.name for term in inputs.terms)
        key = inputs.phase.metric_prefix, term_names, tuple(inputs.cached_outputs), shape[0]
        # torch compiles again when the size of an axis first changes, and makes that axis dynamic.
        first_shape = self._first_shapes.setdefault(key, shape)
        return *key, *(size != first for size, first in zip(shape, first_shape, strict=True))

    def _initialize_function(self, inputs: ForwardInputs) -> None:
        self._is_initialized, is_requested = True, self._config.compile is True
        if self._config.compile == "auto":
            tilings = (network.tiling for network in inputs.graph.networks.values())
            tile_count = max([1, *(tiling.tile_count for tiling in tilings if tiling)])
            is_static = self._has_fixed_shapes and not self._config.gpu_checkpoints
            is_requested = is_static and is_compilation_profitable(
                self._device, self._progress, self._member_count, tile_count
            )
        if not all(all_gather_object(is_requested)):
            return
        terms = (term for phase in self._phases for term in phase.objective.terms)
        if any(phase.optimizer.requires_closure for phase in self._phases):
            return self._disable_compilation("LBFGS reads each loss on the host")
        if any(term.config.accumulation for term in terms):
            return self._disable_compilation("`accumulation` runs a backward pass for each tile")
        logger.info("Compiling the training step. Set `compile: false` to start without it.")
        # The graphs of earlier members would count toward torch's recompilation limit. The cache
        # on disk is not affected.
        torch.compiler.reset()
        # With `fallback_random`, dropout draws the same numbers as in the eager function.
        options: dict[str, Any] = {
            "fallback_random": True,
            "triton.cudagraphs": self._uses_cuda_graphs,
        }
        is_dynamic = False if self._has_fixed_shapes else None
        try:
            self._compiled_function = torch.compile(
                run_forward, backend=create_compile_backend(), dynamic=is_dynamic, options=options
            )
        except RuntimeError as error:  # torch rejects some Python versions and platforms.
            return self._disable_compilation(format_compile_error(error))
        self.is_enabled = True

    def _disable_compilation(self, cause: str | None = None) -> None:
        if cause:
            _log_fallback(cause)
        self.is_enabled = False
        self.release_memory()

    def _call_compiled_function(self, inputs: ForwardInputs) -> ForwardOutputs:
        if self._uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        # The next replay of a CUDA graph overwrites its outputs.
        outputs: ForwardOutputs = tree_map_only(
            Tensor, Tensor.clone, self._compiled_function(inputs)
        )
        return outputs

    def _compare_functions(self, inputs: ForwardInputs) -> str | None:
        """Return why the compiled function cannot replace the eager one, or None if it can."""
        has_forward_finished, cause = False, None

        def run_compiled_forward(inputs: ForwardInputs) -> ForwardOutputs:
            nonlocal has_forward_finished
            outputs = self._call_compiled_function(inputs)
            has_forward_finished = True
            return outputs

        expected = run_trial(run_forward, inputs)
        try:
            for _ in range(_CUDA_GRAPH_CALL_COUNT if self._uses_cuda_graphs else 1):
                actual = run_trial(run_compiled_forward, inputs)
        except Exception as error:
            cause = format_compile_error(error)
        if cause:
            if get_world_size() > 1:
                if has_forward_finished:  # A retry would repeat the forward pass's collectives.
                    raise PipelineError(f"in the backward pass, {cause}. Set `compile: false`.")
                # If only this rank failed, the others are waiting in the collectives of the loss.
                run_trial(run_forward, inputs)
            return cause
        if not expected.gradient.isfinite().all():
            return "the eager gradient is not finite, so the compiled one cannot be checked"
        dtypes = {network.compute_dtype for network in inputs.graph.networks.values()}
        tolerance = _FLOAT32_TOLERANCE if dtypes == {torch.float32} else _AUTOCAST_TOLERANCE
        names = ["loss", *(term.name for term in inputs.terms), "count of invalid labels"]
        rows = zip(names, actual.values.tolist(), expected.values.tolist(), strict=True)
        for name, value, expected_value in rows:
            is_close = math.isclose(
                value, expected_value, rel_tol=tolerance.value, abs_tol=_VALUE_ABSOLUTE_TOLERANCE
            )
            if not (is_close or (math.isnan(value) and math.isnan(expected_value))):
                return f"the compiled {name} is {value:.6g}, and the eager one {expected_value:.6g}"
        error_norm, norm = (actual.gradient - expected.gradient).norm(), expected.gradient.norm()
        if not error_norm <= tolerance.gradient * norm:
            return f"the compiled gradient differs from the eager one by {error_norm / norm:.0%}"
        return None


def _log_fallback(cause: str) -> None:
    logger.warning("Note: training continues without compilation, because %s.", cause)
