"""The planner's cost model, compared with the network that it describes."""

import math
import pkgutil

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline import PipelineError
from pipeline.config.yaml_text import CommentedValue
from pipeline.planning.architecture import plan_network
from pipeline.planning.budget import ComputeBudget, Hardware
from pipeline.planning.network_specs import (
    CompactUNetSpec,
    DeepEncoderUNetSpec,
    DynUNetSpec,
    UNetSpec,
)
from pipeline.planning.spacing import TargetGeometry
from pipeline.tasks.losses import DiceCE

CPU_HARDWARE = Hardware("2 CPU cores", 74e9, 4 << 30, is_gpu=False, use_autocast=False)
GPU_HARDWARE = Hardware.from_gpu(24 << 30)
DAY_SECONDS = 86400
SPEC_CLASSES = [CompactUNetSpec, DynUNetSpec, DeepEncoderUNetSpec, UNetSpec]


def plan_test_network(
    shape,
    spacing=(1, 1, 1),
    hardware=CPU_HARDWARE,
    budget_seconds=120,
    channel_counts=(1, 3),
    case_count=100,
    spec_class=DynUNetSpec,
):
    spacing = np.array(spacing, float)
    extent = spacing * shape * (np.array(shape) > 1)
    geometry = TargetGeometry("RAS", False, ["median"] * 3, np.ones(3), spacing, extent)
    budget = ComputeBudget(hardware, budget_seconds)
    return plan_network(spec_class, geometry, budget, channel_counts, case_count)


def build_module(spec):
    """Build the network without its deep supervision heads, whose cost is negligible."""
    arguments = {
        name: argument.value if isinstance(argument, CommentedValue) else argument
        for name, argument in spec.build_arguments(patch_fraction=0).items()
        if not name.startswith("deep_")
    }
    module_class = pkgutil.resolve_name(spec.classpath)
    return module_class(len(spec.patch_shape), spec.in_channels, spec.out_channels, **arguments)


@pytest.mark.parametrize("seed", range(60))
def test_planned_network_accepts_its_patch_at_the_estimated_cost(seed):
    rng = np.random.default_rng(seed)
    shape = np.exp(rng.uniform(0.7, 7, 3)).astype(int)
    shape[0] = 1 if seed % 4 == 0 else shape[0]
    spacing = np.exp(rng.uniform(-1, 2, 3) * (seed % 3 > 0))
    hardware = [CPU_HARDWARE, GPU_HARDWARE, Hardware.from_gpu(2 << 30)][rng.integers(3)]
    spec_class = SPEC_CLASSES[rng.integers(len(SPEC_CLASSES))]
    channel_counts = int(rng.integers(1, 5)), int(rng.choice([1, 2, 14, 105]))
    budget_seconds = np.exp(rng.uniform(0, 13))
    spec = plan_test_network(
        shape, spacing, hardware, budget_seconds, channel_counts, spec_class=spec_class
    )
    with torch.device("meta"), FlopCounterMode(display=False) as flop_counter:
        module = build_module(spec)
        output = module(torch.zeros(spec.batch_size, channel_counts[0], *spec.patch_shape))
    assert output.shape == (spec.batch_size, channel_counts[1], *spec.patch_shape)
    assert 3 * flop_counter.get_total_flops() == spec.step_flops
    kernels = [parameter for parameter in module.parameters() if parameter.ndim > 1]
    assert sum(kernel.numel() for kernel in kernels) == spec.parameter_count
    hidden_widths = {width for kernel in kernels for width in kernel.shape[:2]} - set(
        channel_counts
    )
    assert all(width % 8 == 0 for width in hidden_widths)
    assert spec.estimate_memory(hardware.use_autocast) <= hardware.memory_bytes
    assert spec.batch_size >= 2 and min(spec.patch_shape) > 1


@pytest.mark.parametrize("spec_class", SPEC_CLASSES)
def test_memory_estimate_bounds_the_allocations_of_a_step(spec_class):
    spec = plan_test_network((40, 40, 40), channel_counts=(1, 14), spec_class=spec_class)
    module, inputs = build_module(spec), torch.zeros(spec.batch_size, 1, *spec.patch_shape)
    with torch.profiler.profile(profile_memory=True) as profile:
        DiceCE()(module(inputs), inputs.byte()).backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak_bytes = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    # The weights predate the profile. The momentum, the EMA and a validation copy are not created.
    peak_bytes += 4 * sum(parameter.nbytes for parameter in module.parameters())
    assert peak_bytes < spec.estimate_memory(use_autocast=False) < 2 * peak_bytes


def test_larger_budget_increases_the_network_size_and_the_step_count():
    budget_arguments = [
        (CPU_HARDWARE, 20),
        (CPU_HARDWARE, 120),
        (CPU_HARDWARE, 1200),
        (GPU_HARDWARE, 1200),
        (GPU_HARDWARE, DAY_SECONDS),
    ]
    specs = [
        plan_test_network((300, 300, 300), (1, 1, 1), *arguments) for arguments in budget_arguments
    ]
    step_flops = [spec.step_flops for spec in specs]
    step_counts = [
        ComputeBudget(*arguments).count_steps(flops)
        for arguments, flops in zip(budget_arguments, step_flops, strict=True)
    ]
    assert step_counts == sorted(set(step_counts))
    assert step_flops == sorted(set(step_flops))
    assert specs[1].parameter_count < 1e6 and step_counts[1] > 500
    assert specs[-1].parameter_count > 15e6 and math.prod(specs[-1].patch_shape) > 100**3


def test_less_memory_reduces_the_patch_size_and_insufficient_memory_is_rejected():
    gpus = [Hardware.from_gpu(gibibytes << 30) for gibibytes in (2, 4, 24)]
    specs = [
        plan_test_network((300, 300, 300), hardware=gpu, budget_seconds=DAY_SECONDS) for gpu in gpus
    ]
    voxel_counts = [math.prod(spec.patch_shape) for spec in specs]
    assert voxel_counts == sorted(set(voxel_counts))
    with pytest.raises(PipelineError, match="not enough memory"):
        plan_test_network((300, 300, 300), hardware=Hardware.from_gpu(512 << 20))


def test_low_resolution_axis_is_not_downsampled_until_the_spacing_is_nearly_isotropic():
    levels = plan_test_network((24, 320, 320), (4, 0.6, 0.6), GPU_HARDWARE, DAY_SECONDS).levels
    assert [level.kernel[0] for level in levels[:3]] == [1, 1, 3]
    assert [level.stride for level in levels[1:4]] == [(1, 2, 2), (1, 2, 2), (2, 2, 2)]


@pytest.mark.parametrize(("case_count", "expected_batch_size"), [(200, 10), (10, 2)])
def test_batch_size_of_small_cases_depends_on_the_case_count(case_count, expected_batch_size):
    spec = plan_test_network(
        (32, 48, 32), hardware=GPU_HARDWARE, budget_seconds=DAY_SECONDS, case_count=case_count
    )
    assert (spec.patch_shape, spec.batch_size) == ((32, 48, 32), expected_batch_size)


def test_deep_encoder_has_the_size_of_the_resenc_presets():
    """ResEnc M has about 102 million parameters for six isotropic levels."""
    hardware = Hardware.from_gpu(80 << 30, flops_per_second=100e12)
    specs = [
        plan_test_network(
            (400,) * 3, (1, 1, 1), hardware, hours * 3600, spec_class=DeepEncoderUNetSpec
        )
        for hours in (7, 48)
    ]
    assert [spec.patch_shape for spec in specs] == [(128,) * 3, (192,) * 3]
    assert specs[0].parameter_count == pytest.approx(102e6, rel=0.15)
