"""The duration of a training step of a network on a local device."""

import itertools
import pkgutil
from time import perf_counter

import torch

from pipeline.config.yaml_text import CommentedValue
from pipeline.models.devices import translate_mps_errors
from pipeline.models.layers import apply_memory_format
from pipeline.models.network import Network
from pipeline.planning.network_specs import NetworkSpec, PlannedNetwork, PretrainedSpec
from pipeline.runtime.resources import configure_cpu_allocator
from pipeline.tasks.losses import DiceCE
from pipeline.training.muon import Muon

_MIN_STEP_COUNT, _MAX_STEP_COUNT, _TIMEOUT_SECONDS = 3, 20, 1.5


def measure_step_seconds(
    spec: PlannedNetwork, patch_fraction: float, device: torch.device, use_autocast: bool
) -> float:
    """Train `spec` on one random batch, and return the lower quartile of the step durations.

    Another process can only lengthen a step, so a disturbance of up to two thirds of the steps has
    no effect. The first step, which compiles kernels and allocates memory, is not timed.

    Args:
        spec: The network and its batch.
        patch_fraction: The fraction of a case that a patch covers, which selects the normalization.
        device: The device to train on.
        use_autocast: Whether to use mixed precision.
    """
    if device.type != "cuda":
        configure_cpu_allocator()
    with torch.random.fork_rng(devices=[]), translate_mps_errors(device):
        if isinstance(spec, PretrainedSpec):
            network = spec.build_network(device, use_autocast)
            channel_counts = spec.input_channel_counts
        else:
            network = Network(_build_module(spec, patch_fraction), device, use_autocast)
            channel_counts = [spec.in_channels]
        images = [
            torch.randn(spec.batch_size, count, *spec.patch_shape).to(device)
            for count in channel_counts
        ]
        if isinstance(spec, PretrainedSpec):  # It may not support the channels-last format.
            network.select_memory_format(images)
            network.module.train()
        else:
            network.module = apply_memory_format(network.module, network.prefers_channels_last)
        targets = torch.rand(spec.batch_size, spec.out_channels, *spec.patch_shape).to(device)
        criterion = DiceCE() if spec.is_segmentation else torch.nn.L1Loss()
        optimizer = Muon(network.module.parameters(), lr=1e-3)

        def run_step() -> float:
            """Return the time at which the device has finished the step."""
            criterion(network(images)[0], targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            next(network.module.parameters()).detach().sum().item()
            return perf_counter()

        times = [run_step()]
        for step_count in range(1, _MAX_STEP_COUNT + 1):
            times.append(run_step())
            if step_count >= _MIN_STEP_COUNT and times[-1] - times[0] > _TIMEOUT_SECONDS:
                break
    durations = sorted(end - start for start, end in itertools.pairwise(times))
    return durations[len(durations) // 4]


def _build_module(spec: NetworkSpec, patch_fraction: float) -> torch.nn.Module:
    arguments = {
        name: argument.value if isinstance(argument, CommentedValue) else argument
        for name, argument in spec.build_arguments(patch_fraction).items()
    }
    module: torch.nn.Module = pkgutil.resolve_name(spec.classpath)(
        len(spec.patch_shape), spec.in_channels, spec.out_channels, **arguments
    )
    return module
