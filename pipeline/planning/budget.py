"""The compute budget: the FLOPs available in the training time, and their allocation.

The step count, the patch size and the network's width each follow a power law of the total, fitted
through two reference runs: the best run of two minutes on two CPU cores, and nnU-Net's default of
250,000 steps on patches of 128³. `pipeline.planning.speed` measures the speed of a device.
"""

import math
import operator
from dataclasses import dataclass
from typing import Self

import torch

from pipeline.core.units import format_bytes
from pipeline.models.devices import select_autocast_dtype
from pipeline.runtime.resources import get_available_memory, get_core_count

MAX_STEPS, MIN_BATCH_SIZE = 250_000, 2

# Each tuple contains the values of the two reference runs.
_REFERENCE_FLOPS, _REFERENCE_STEPS = (9e12, 1.4e18), (1400, MAX_STEPS)
_REFERENCE_STEP_FLOPS = tuple(map(operator.truediv, _REFERENCE_FLOPS, _REFERENCE_STEPS))
_REFERENCE_VOXELS, _REFERENCE_LEARNING_RATES = (12_000, 128**3), (1e-2, 1e-3)
_SHORT_RUN_MAX_VOXELS = 48**3
# A step with a deep encoder costs about this many times as much as one of nnU-Net's default.
_LONG_RUN_MIN_FLOPS = 1.6 * _REFERENCE_FLOPS[1]
_LONG_RUN_MIN_BYTES = 10 << 30

REMOTE_GPU_FLOPS = 20e12
"""The assumed FLOP/s of a GPU that cannot be timed."""


@dataclass(frozen=True)
class Hardware:
    """The capabilities of a training device."""

    name: str
    flops_per_second: float
    """The speed of training on a reference network."""
    memory_bytes: int
    """The memory that the network may use."""
    is_gpu: bool
    use_autocast: bool
    """Whether the device is faster in half precision."""

    @classmethod
    def from_device(cls, device: torch.device, flops_per_second: float) -> Self:
        """Describe a local device."""
        use_autocast = is_autocast_faster(device)
        if device.type == "cuda":
            total_bytes = torch.cuda.get_device_properties(device).total_memory
            return cls.from_gpu(total_bytes, flops_per_second, use_autocast)
        core_count = min(torch.get_num_threads(), get_core_count())
        name = "1 CPU core" if core_count == 1 else f"{core_count} CPU cores"
        name = "Apple's MPS" if device.type == "mps" else name
        # By default, cached volumes may use the remaining memory.
        memory_bytes = get_available_memory()[0] // 5
        return cls(name, flops_per_second, memory_bytes, is_gpu=False, use_autocast=use_autocast)

    @classmethod
    def from_gpu(
        cls, total_bytes: int, flops_per_second: float = REMOTE_GPU_FLOPS, use_autocast: bool = True
    ) -> Self:
        """Describe a GPU, which need not be local."""
        # Reserve memory for fragmentation and for the CUDA context.
        memory_bytes = int(0.8 * total_bytes) - (512 << 20)
        name = f"a GPU of {format_bytes(total_bytes)}"
        return cls(name, flops_per_second, memory_bytes, is_gpu=True, use_autocast=use_autocast)

    @property
    def min_step_seconds(self) -> float:
        """The Python overhead of a step, which is independent of the network's size."""
        return 0.05 if self.is_gpu else 0.02


@dataclass(frozen=True)
class ComputeBudget:
    """A device and a training time, and the sizes that they imply."""

    hardware: Hardware
    seconds: float

    @property
    def target_steps(self) -> float:
        """The intended number of steps. The selected network may allow more."""
        total_flops = self.hardware.flops_per_second * self.seconds
        step_count = _interpolate_power_law(total_flops, _REFERENCE_FLOPS, _REFERENCE_STEPS)
        return min(step_count, MAX_STEPS, self.seconds / self.hardware.min_step_seconds)

    @property
    def step_flops(self) -> float:
        return self.hardware.flops_per_second * self.seconds / self.target_steps

    @property
    def patch_voxels(self) -> float:
        return _interpolate_power_law(self.step_flops, _REFERENCE_STEP_FLOPS, _REFERENCE_VOXELS)

    @property
    def is_short(self) -> bool:
        """Whether a step allows only small patches, for which a compact network is better."""
        return self.patch_voxels < _SHORT_RUN_MAX_VOXELS

    @property
    def is_long(self) -> bool:
        """Whether the time and the memory allow `MAX_STEPS` with a deep encoder on 128³ voxels."""
        has_time = self.hardware.flops_per_second * self.seconds >= _LONG_RUN_MIN_FLOPS
        return has_time and self.hardware.memory_bytes >= _LONG_RUN_MIN_BYTES

    def count_steps(self, step_flops: float, network_speed: float | None = None) -> int:
        """Return the number of steps of `step_flops` operations that run within `seconds`.

        `network_speed` is the measured FLOP/s of those steps, which includes Python's overhead.
        """
        hardware = self.hardware
        step_seconds = max(step_flops / hardware.flops_per_second, hardware.min_step_seconds)
        step_seconds = step_flops / network_speed if network_speed else step_seconds
        return max(1, min(MAX_STEPS, round(self.seconds / step_seconds)))


def is_autocast_faster(device: torch.device) -> bool:
    """Return whether `device` is a GPU with tensor cores, or a CPU with bfloat16."""
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).major >= 7)
    return select_autocast_dtype(device) != torch.float32


def compute_learning_rate(step_count: int) -> float:
    """Return the initial learning rate for a run of `step_count` steps."""
    learning_rate = _interpolate_power_law(step_count, _REFERENCE_STEPS, _REFERENCE_LEARNING_RATES)
    return min(_REFERENCE_LEARNING_RATES[0], learning_rate)


def _interpolate_power_law(x: float, xs: tuple[float, ...], ys: tuple[float, ...]) -> float:
    """Evaluate at `x` the power law through the two points that `xs` and `ys` define."""
    return ys[0] * math.pow(ys[1] / ys[0], math.log(x / xs[0], xs[1] / xs[0]))
