"""The training speed of a device: measured and cached, or taken from an earlier plan."""

__lazy_modules__ = ["pipeline.planning.step_timing"]  # It imports MONAI.

import hashlib
import logging
import os
import platform
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Self

import torch

from pipeline.core.errors import PipelineError
from pipeline.core.units import round_to_significant_digits
from pipeline.io.files import read_json, write_json
from pipeline.planning.architecture import create_reference_network
from pipeline.planning.budget import is_autocast_faster
from pipeline.planning.contention import CpuContentionMonitor, describe_gpu_contention
from pipeline.planning.network_specs import PlannedNetwork
from pipeline.planning.step_timing import measure_step_seconds
from pipeline.runtime.resources import get_core_count

logger = logging.getLogger(__name__)

# These are the patch extent and the width of each reference network. A fast device needs a large
# one, because Python's overhead dominates a step that is shorter than the minimum.
_REFERENCE_SIZES = ((24, 16), (40, 24), (64, 32), (128, 32))
_MIN_STEP_SECONDS, _MAX_STEP_SECONDS = 0.04, 1.0
_MIN_GFLOPS, _MAX_GFLOPS = 1e-3, 1e7
# Not all contention can be detected, so a cached speed expires.
_MAX_CACHE_AGE_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class RecordedSpeed:
    """The value of `--speed`, in FLOP/s."""

    reference: float
    """The speed on a reference network, which determines the size of the planned network."""
    network: float | None = None
    """The speed on the planned network, which determines the step count, if it is known."""

    @classmethod
    def from_option(cls, option_name: str, text: str | float) -> Self:
        """Parse one or two comma-separated numbers of GFLOP/s.

        Raises:
            PipelineError: If `text` has another form, or a number is out of range.
        """
        with suppress(ValueError):
            numbers = [float(number) for number in str(text).split(",")]
            if len(numbers) <= 2 and all(_MIN_GFLOPS <= n <= _MAX_GFLOPS for n in numbers):
                return cls(*(round_to_significant_digits(number * 1e9, 6) for number in numbers))
        raise PipelineError(
            f"{option_name} {text}: expected `measure`, or the GFLOP/s that a config records, such "
            f"as 74 or 74,90, each from {_MIN_GFLOPS:g} to {_MAX_GFLOPS:,.0f}"
        )

    def __str__(self) -> str:
        return ",".join(f"{speed / 1e9:g}" for speed in (self.reference, self.network) if speed)

    def get_network_speed(self, spec: PlannedNetwork, patch_fraction: float) -> float | None:
        return self.network


class MeasuredSpeed:
    """The speed of a local device, with the interface of `RecordedSpeed`.

    Each result is cached by host, device, thread count, library versions and network. A result
    that was measured on a busy device is used with a warning, and is not cached.

    Args:
        device: The device to train on.
        use_cache: If false, cached results are measured again and replaced.

    Raises:
        MemoryError: If the smallest reference network exceeds the device's free memory.
    """

    def __init__(self, device: torch.device, use_cache: bool = True) -> None:
        self._device, self._use_cache = device, use_cache
        self._has_warned = False
        speeds = []
        for spec in (create_reference_network(*size) for size in _REFERENCE_SIZES):
            if (speed := self._measure_speed(spec, patch_fraction=0)) is None:
                break
            speeds.append(speed)
            if spec.step_flops / speed >= _MIN_STEP_SECONDS:
                break
        if not speeds:
            raise MemoryError(f"{device} has too little free memory to be timed; pass --speed")
        self.reference = speeds[-1]

    def get_network_speed(self, spec: PlannedNetwork, patch_fraction: float) -> float | None:
        """Return the FLOP/s on `spec`, or None if its steps are too long or too large to time."""
        is_brief = spec.step_flops / self.reference <= _MAX_STEP_SECONDS
        return self._measure_speed(spec, patch_fraction) if is_brief else None

    def _measure_speed(self, spec: PlannedNetwork, patch_fraction: float) -> float | None:
        """Return the FLOP/s with two significant digits, or None if the device is out of memory."""
        device, use_autocast = self._device, is_autocast_faster(self._device)
        key = repr([*_describe_environment(device), spec, spec.build_arguments(patch_fraction)])
        path = _get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
        if self._use_cache and (speed := _read_cached_speed(path)):
            return speed
        gpu_contention, cpu_monitor = self._gpu_contention, CpuContentionMonitor()
        try:
            step_seconds = measure_step_seconds(spec, patch_fraction, device, use_autocast)
        except torch.OutOfMemoryError:
            return None
        finally:
            torch.cuda.empty_cache()
        speed = round_to_significant_digits(spec.step_flops / step_seconds, 2)
        logger.debug("A step of %s takes %.3g s on %s", spec, step_seconds, device)
        if contention := gpu_contention or cpu_monitor.describe_contention():
            self._warn_about_contention(contention)
        else:
            with suppress(OSError):  # The home directory may be read-only.
                write_json(path, speed)
        return speed

    @cached_property
    def _gpu_contention(self) -> str | None:
        """The state of the GPU before the first measurement, which would itself count as use."""
        return describe_gpu_contention(self._device)

    def _warn_about_contention(self, contention: str) -> None:
        if not self._has_warned:
            logger.warning(
                "Note: the device was busy while it was timed (%s), so the plan may be too small "
                "for it. That speed is not cached. Run `init` again when it is idle, or pass "
                "--speed.",
                contention,
            )
        self._has_warned = True


def _read_cached_speed(path: Path) -> float | None:
    """Return the FLOP/s in `path`, or None if the file is missing, invalid or expired."""
    with suppress(PipelineError, OSError):
        speed, age_seconds = read_json(path), time.time() - path.stat().st_mtime
        is_valid = isinstance(speed, float) and _MIN_GFLOPS <= speed / 1e9 <= _MAX_GFLOPS
        if is_valid and age_seconds < _MAX_CACHE_AGE_SECONDS:
            return float(speed)
    return None


def _describe_environment(device: torch.device) -> list[object]:
    """Return everything other than the network that a cached speed depends on."""
    device_model = torch.backends.cpu.get_cpu_capability()
    if device.type == "cuda":
        device_model = torch.cuda.get_device_name(device)
    versions = [str(torch.__version__)]
    for package in ("monai", "volume-pipeline"):
        with suppress(PackageNotFoundError):  # A source checkout has no version.
            versions.append(version(package))
    thread_counts = torch.get_num_threads(), get_core_count()
    return [platform.node(), device.type, device_model, thread_counts, versions]


def _get_cache_directory() -> Path:
    # Unlike `Path.home`, `expanduser` does not raise in a container that has no home directory.
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root, "pipeline", "speed")
