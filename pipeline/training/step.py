"""One training step, from the batch to the parameter update.

`run_train_step` lists the operations in order, and the functions below it follow that order. The
step takes and returns tensors, and reads none of their values, so the host can enqueue the next
step while the device runs this one. `pipeline.training.step_results` reads the results later.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.config.model_schema import MAIN_OUTPUT_NAME
from pipeline.core.errors import wrap_external_errors
from pipeline.data.sampling import create_random_generator
from pipeline.models.network import Network, move_to_device
from pipeline.models.tiling import NetworkOutputs, Tile, detach_outputs
from pipeline.runtime.distributed import all_reduce_sum, get_rank, get_world_size
from pipeline.tasks.base import NO_INVALID_LABEL
from pipeline.training.data_parallel import GradientReducer
from pipeline.training.graph import GraphEvaluator, InvalidLabels, NetworkGraph
from pipeline.training.objective import CriterionTerm, Objective, TermValues, map_tensors
from pipeline.training.optim import NetworkOptimizer, compute_cosine_decay
from pipeline.training.weights import WeightTracker

_STEP_RANDOM_STREAM = 100  # This differs from the stream indices that the samplers use.


@dataclass(frozen=True)
class Phase:
    """A network with its criteria and optimizer. Supervised training has one, and a GAN two."""

    metric_prefix: str
    network: Network
    objective: Objective
    optimizer: NetworkOptimizer
    gradient_reducer: GradientReducer


class ForwardInputs(NamedTuple):
    """The arguments of a phase's forward pass. A value that changes in every step is a tensor."""

    graph: NetworkGraph
    phase: Phase
    terms: list[CriterionTerm]
    """The criteria that are active in this step."""
    loss_weights: dict[str, Tensor]
    """The weight of each loss in `terms`, by name."""
    group_tensors: dict[str, Tensor]
    gradient_passes: list[str]
    """The passes that depend on the network of this phase."""
    cached_outputs: dict[str, NetworkOutputs]
    """The outputs that the previous phase has computed."""
    shared_passes: list[str]
    """The passes whose outputs the next phase can reuse."""


class ForwardOutputs(NamedTuple):
    """The results of a phase's forward pass. Only `group_losses` have gradients."""

    group_losses: list[Tensor]
    """The weighted sum of each loss `group`."""
    values: Tensor
    """The total loss, the value of each term, and the number of failed label checks."""
    invalid_labels: InvalidLabels
    is_output_finite: Tensor | None
    """Whether each sample's main output is finite, or None if no term depends on it."""
    shared_outputs: dict[str, NetworkOutputs]


type ForwardFunction = Callable[[ForwardInputs], ForwardOutputs]


class PhaseResult(NamedTuple):
    """The metrics of one phase, and the tensors that locate an error in this rank's samples."""

    metric_prefix: str
    term_names: list[str]
    has_loss: bool
    """Whether any loss has a non-zero weight."""
    values: Tensor
    """`ForwardOutputs.values`, averaged over the ranks."""
    has_error: Tensor
    """Whether the total loss is not finite or a label is invalid, on any rank."""
    invalid_labels: InvalidLabels
    is_output_finite: Tensor | None


class StepResult(NamedTuple):
    """The result of each phase, and whether the data of each sample is finite."""

    phase_results: list[PhaseResult]
    is_data_finite: Tensor


@wrap_external_errors("training")
def run_train_step(
    batch: Mapping[str, Tensor],
    graph: NetworkGraph,
    phases: Sequence[Phase],
    tracker: WeightTracker,
    seed: int,
    has_failed: Tensor,
    forward_function: ForwardFunction,
) -> StepResult:
    """Train every phase on one batch.

    Args:
        batch: The samples of this rank, on any device.
        graph: The networks and their passes.
        phases: The networks to train, in order. The first is the main network.
        tracker: The moving average, the snapshot cycles and the progress of the run. The caller
            increments `tracker.progress.step` afterwards.
        seed: The seed of the member.
        has_failed: A boolean scalar on the device, which a non-finite loss or an invalid label
            sets in place. From then on, updates are skipped; see `update_parameters`.
        forward_function: `run_forward`, or its compiled equivalent.

    Returns:
        The metrics and the error flags, on the device.
    """
    progress, step, device = tracker.progress, tracker.progress.step, graph.main_network.device

    # Dropout depends only on the seed, the step and the rank, so checkpoints need no RNG state.
    generator = create_random_generator(seed, _STEP_RANDOM_STREAM, step, get_rank())
    set_global_seed(int(generator.integers(1 << 32)))

    group_tensors = {group: move_to_device(tensor, device) for group, tensor in batch.items()}
    step_result = StepResult([], _find_finite_samples(list(group_tensors.values())))

    # Without schedulers the learning rate decays linearly, or by a cosine in each snapshot cycle.
    cycle_fraction = progress.completed_fraction * tracker.cycle_count - len(tracker.snapshots)
    decay = compute_cosine_decay(cycle_fraction) if tracker.cycle_count > 1 else 1 - cycle_fraction

    shared_outputs: dict[str, NetworkOutputs] = {}
    for phase, next_phase in zip(phases, [*phases[1:], None], strict=True):
        optimizer, config = phase.optimizer, phase.optimizer.config
        inputs = _create_inputs(graph, phase, next_phase, group_tensors, shared_outputs, step)

        # Step the schedulers. The warmup and the decay scale their learning rate for this step.
        optimizer.schedulers.advance_to(progress.schedule_position)
        warmup_factor = min(1, (step + 1) / (config.warmup_steps or 1))
        with optimizer.scale_learning_rate(warmup_factor * (1 if config.schedulers else decay)):
            # Run the forward pass, the losses, the backward pass and the gradient reduction.
            run_phase = _run_closure_update if optimizer.requires_closure else _compute_gradients
            result, shared_outputs = run_phase(inputs, forward_function, step)
            step_result.phase_results.append(result)
            has_failed.logical_or_(result.has_error)

            if not optimizer.requires_closure:
                has_gradients = any(tensor.grad is not None for tensor in optimizer.parameters)
                if (step + 1) % config.nb_batch_per_step or not has_gradients:
                    continue  # The gradients accumulate until the next update.
                optimizer.update_parameters(should_skip=has_failed)
        optimizer.torch_optimizer.zero_grad()

        # Update the exponential moving average of the main network's weights.
        if phase.network is graph.main_network:
            tracker.ema.update_average(has_failed.float())
    return step_result


def set_global_seed(seed: int) -> None:
    """Seed the global random generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - User code may call the legacy generator.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def _find_finite_samples(tensors: Sequence[Tensor]) -> Tensor:
    """Return whether each sample is finite in all `tensors`, without a mask for each voxel."""
    is_finite = torch.ones(len(tensors[0]), dtype=torch.bool, device=tensors[0].device)
    for tensor in tensors:
        if tensor.is_floating_point():
            axes = list(range(1, tensor.ndim))
            is_finite = is_finite & tensor.amin(axes).isfinite() & tensor.amax(axes).isfinite()
    return is_finite


def _create_inputs(
    graph: NetworkGraph,
    phase: Phase,
    next_phase: Phase | None,
    group_tensors: dict[str, Tensor],
    cached_outputs: dict[str, NetworkOutputs],
    step: int,
) -> ForwardInputs:
    terms = [term for term in phase.objective.terms if term.is_active(step)]
    loss_weights = {
        term.name: torch.full((), float(term.get_weight(step)), device=graph.main_network.device)
        for term in terms
        if term.config.is_loss
    }
    shared_passes = [
        name
        for name, networks in graph.upstream_networks.items()
        if next_phase and next_phase.network not in networks
    ]
    gradient_passes = graph.list_dependent_passes(phase.network)
    return ForwardInputs(
        graph,
        phase,
        terms,
        loss_weights,
        group_tensors,
        gradient_passes,
        cached_outputs,
        shared_passes,
    )


def _compute_gradients(
    inputs: ForwardInputs, forward_function: ForwardFunction, step: int
) -> tuple[PhaseResult, dict[str, NetworkOutputs]]:
    """Backpropagate the losses, and reduce the gradients and the metrics over the ranks."""
    phase, terms = inputs.phase, inputs.terms
    has_tile_terms = any(term.config.accumulation for term in terms)
    outputs = run_tiled_forward(inputs) if has_tile_terms else forward_function(inputs)
    _backpropagate(phase, outputs.group_losses, retain_graph=False, is_final=True)
    # Reduce between updates too, so that all ranks have the gradients that rank 0 checkpoints.
    if inputs.loss_weights:
        phase.gradient_reducer.finish_reduction()
    values = all_reduce_sum(outputs.values) / get_world_size()
    result = PhaseResult(
        metric_prefix=phase.metric_prefix,
        term_names=[term.name for term in terms],
        has_loss=any(term.get_weight(step) for term in terms),
        values=values,
        has_error=~values[0].isfinite() | (values[-1] > 0),
        invalid_labels=outputs.invalid_labels,
        is_output_finite=outputs.is_output_finite,
    )
    return result, outputs.shared_outputs


def run_forward(inputs: ForwardInputs) -> ForwardOutputs:
    """Run the networks and the criteria of one phase. `torch.compile` traces this function."""
    return _compute_patch_losses(inputs, _create_evaluator(inputs), {})


def _create_evaluator(inputs: ForwardInputs) -> GraphEvaluator:
    return GraphEvaluator(
        inputs.graph, inputs.group_tensors, inputs.gradient_passes, inputs.cached_outputs
    )


def _compute_patch_losses(
    inputs: ForwardInputs, evaluator: GraphEvaluator, tile_values: TermValues
) -> ForwardOutputs:
    """Compute the terms that are not in `tile_values`, and collect the results of all terms."""
    objective, patch_values = inputs.phase.objective, {}
    for term in inputs.terms:
        if term.name not in tile_values:
            heads = evaluator.get_heads(term.output)  # The first access runs the forward pass.
            targets = objective.get_targets(term, evaluator)
            patch_values[term.name] = objective.compute_value(term, heads, targets, evaluator)

    term_values = {**tile_values, **patch_values}
    total_loss = failed_check_count = torch.zeros((), device=inputs.graph.main_network.device)
    for name, weight in inputs.loss_weights.items():
        total_loss = total_loss + torch.where(weight == 0, 0, weight * term_values[name].detach())
    for labels in evaluator.invalid_labels.values():
        failed_check_count = failed_check_count + (labels != NO_INVALID_LABEL).sum()
    detached_values = [term_values[term.name].detach() for term in inputs.terms]

    outputs_by_pass, is_output_finite = evaluator.outputs_by_pass, None
    if MAIN_OUTPUT_NAME in outputs_by_pass:
        is_output_finite = _find_finite_samples([outputs_by_pass[MAIN_OUTPUT_NAME][""][0].detach()])
    shared_passes = [name for name in inputs.shared_passes if name in outputs_by_pass]
    return ForwardOutputs(
        group_losses=_sum_group_losses(inputs, patch_values),
        values=torch.stack([total_loss, *detached_values, failed_check_count]),
        invalid_labels=evaluator.invalid_labels,
        is_output_finite=is_output_finite,
        shared_outputs={name: detach_outputs(outputs_by_pass[name]) for name in shared_passes},
    )


def run_tiled_forward(inputs: ForwardInputs) -> ForwardOutputs:
    """Backpropagate the losses with `accumulation` after each tile, which frees its graph.

    Without such losses, this equals `run_forward`.
    """
    evaluator, objective = _create_evaluator(inputs), inputs.phase.objective
    tile_terms = [term for term in inputs.terms if term.config.accumulation]
    patch_terms = [term for term in inputs.terms if not term.config.accumulation]
    has_later_loss = any(term.config.is_loss for term in patch_terms)
    value_sums: TermValues = {}

    def backpropagate_tile(tile: Tile) -> NetworkOutputs:
        """Backpropagate the `pass_terms` of the current iteration of the loop below."""
        tile_values = {}
        for term, targets in zip(pass_terms, patch_targets, strict=True):
            heads, targets = tile.outputs[term.output.path], map_tensors(tile.crop_tensor, targets)
            value = objective.compute_value(term, heads, targets, evaluator) * tile.voxel_fraction
            tile_values[term.name] = value
            value_sums[term.name] = value_sums.get(term.name, 0) + value.detach()
        # A later pass or loss may backpropagate through this tile, or through its input.
        is_reused = has_later_loss or len(pass_terms) < len(tile_terms)
        group_losses = _sum_group_losses(inputs, tile_values)
        _backpropagate(inputs.phase, group_losses, is_reused or has_input_gradient, is_final=False)
        return tile.outputs if is_reused else detach_outputs(tile.outputs)

    for pass_name in dict.fromkeys(str(term.output.pass_name) for term in tile_terms):
        pass_terms = [term for term in tile_terms if term.output.pass_name == pass_name]
        has_input_gradient = any(tensor.requires_grad for tensor in evaluator.get_inputs(pass_name))
        patch_targets = [objective.get_targets(term, evaluator) for term in pass_terms]
        evaluator.run_pass(pass_name, backpropagate_tile)
    return _compute_patch_losses(inputs, evaluator, value_sums)


def _sum_group_losses(inputs: ForwardInputs, term_values: TermValues) -> list[Tensor]:
    """Return the weighted sum of `term_values` for each loss `group`, in ascending order."""
    losses_by_group: dict[int, Tensor] = {}
    for term in inputs.terms:
        if term.config.is_loss and term.name in term_values:
            # A compiled graph has one backward function for all of its outputs.
            group = 0 if torch.compiler.is_compiling() else term.config.group
            loss = term_values[term.name] * inputs.loss_weights[term.name]
            losses_by_group[group] = losses_by_group.get(group, 0) + loss
    return [losses_by_group[group] for group in sorted(losses_by_group)]


def _backpropagate(
    phase: Phase, losses: Sequence[Tensor], retain_graph: bool, is_final: bool
) -> None:
    """Run one backward pass for each loss. `is_final` means that this phase runs no later one."""
    optimizer, losses = phase.optimizer, [loss for loss in losses if loss.requires_grad]
    for loss in losses:
        if is_final and loss is losses[-1]:
            phase.gradient_reducer.start_reduction()
        scaled_loss = optimizer.scaler.scale(loss / optimizer.config.nb_batch_per_step)
        is_retained = retain_graph or loss is not losses[-1]
        scaled_loss.backward(retain_graph=is_retained, inputs=optimizer.parameters)


def _run_closure_update(
    inputs: ForwardInputs, forward_function: ForwardFunction, step: int
) -> tuple[PhaseResult, dict[str, NetworkOutputs]]:
    """Update with LBFGS, which reads several losses on the host. Return the last result."""
    optimizer, results = inputs.phase.optimizer, []

    def compute_loss() -> float:
        optimizer.torch_optimizer.zero_grad()
        results.append(_compute_gradients(inputs, forward_function, step))
        if (result := results[-1][0]).has_error.item():
            raise _UpdateAbortedError
        optimizer.clip_gradients()
        return result.values[0].item()

    with suppress(_UpdateAbortedError):
        optimizer.torch_optimizer.step(compute_loss)
    return results[-1]


class _UpdateAbortedError(Exception):
    """Exits the iterations of LBFGS after an error, which the result of the phase reports."""
