"""Passes through the networks and the criteria that change no state of the run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.core.errors import PipelineError, wrap_external_errors
from pipeline.data.loader import Batch
from pipeline.models.network import preserve_buffers
from pipeline.training.graph import GraphEvaluator, NetworkGraph
from pipeline.training.step import ForwardFunction, ForwardInputs, Phase, run_tiled_forward

_LOSS_SCALE = 256.0  # This prevents the underflow of float16 gradients.


class TrialResult(NamedTuple):
    """The term values and the flattened gradient of one forward and backward pass."""

    values: Tensor
    gradient: Tensor


def run_trial(forward_function: ForwardFunction, inputs: ForwardInputs) -> TrialResult:
    """Run a forward and a backward pass that change no gradient, buffer or random generator."""
    phase, parameters = inputs.phase, inputs.phase.optimizer.parameters
    modules = nn.ModuleList([_collect_modules(inputs.graph), phase.objective.modules])
    devices = {parameter.device for parameter in modules.parameters()}
    with preserve_buffers(modules), _preserve_random_state(devices):
        outputs = forward_function(inputs)
        loss = sum(outputs.group_losses, torch.zeros(())) * _LOSS_SCALE
        if not loss.requires_grad:
            return TrialResult(outputs.values, torch.zeros(1))
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        rows = [gradient.flatten().to(phase.network.device) for gradient in gradients]
        return TrialResult(outputs.values, torch.cat(rows))


def dry_run_losses(phase: Phase, graph: NetworkGraph, batch: Batch) -> None:
    """Compute every criterion of `phase` once, ignoring its `start`."""
    modules = _collect_modules(graph)
    phase.network.module.train()
    evaluator, criteria = GraphEvaluator(graph, batch), phase.objective.modules
    with preserve_buffers(modules), preserve_buffers(criteria), wrap_external_errors("training"):
        for term in phase.objective.terms:
            upstream_networks = graph.upstream_networks[str(term.output.pass_name)]
            if term.config.is_loss and phase.network not in upstream_networks:
                raise PipelineError(f"'{term.output}' does not depend on this network's weights")
            for reference in (term.output, *term.target_references):
                evaluator.get_heads(reference)
        next(phase.objective.compute_sample_values(evaluator, 0))
    modules.eval()


@wrap_external_errors("training")
def dry_run_backward(phase: Phase, graph: NetworkGraph, batch: Batch) -> None:
    """Backpropagate every loss of `phase`, ignoring its `start`, to reach a step's peak memory."""
    terms = [term for term in phase.objective.terms if term.config.is_loss]
    weights = {term.name: torch.ones((), device=phase.network.device) for term in terms}
    passes = graph.list_dependent_passes(phase.network)
    modules = _collect_modules(graph).train()
    run_trial(run_tiled_forward, ForwardInputs(graph, phase, terms, weights, batch, passes, {}, []))
    modules.eval().zero_grad()  # A loss with `accumulation` has accumulated its gradients.


def _collect_modules(graph: NetworkGraph) -> nn.ModuleList:
    return nn.ModuleList(network.module for network in graph.networks.values())


@contextmanager
def _preserve_random_state(devices: set[torch.device]) -> Iterator[None]:
    accelerators = [device for device in devices if device.type != "cpu"]
    device_type = accelerators[0].type if accelerators else "cuda"
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(accelerators, device_type=device_type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002 - User code may call the legacy generator.
