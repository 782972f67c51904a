"""The built-in intensity augmentations.

Their arguments are in the image's units after `transforms`. Statistics are computed per channel of
the patch.
"""

__lazy_modules__ = ["scipy.ndimage"]

import zlib
from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, lru_cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter

from pipeline.augment.base import GroupInfo, Intensity, PatchFrame, Range
from pipeline.core.statistics import Array

Parameters = dict[str, Any]


class ParametricIntensity(Intensity):
    """An intensity augmentation that draws all its parameters before it reads any voxel."""

    def draw_parameters(self, random: Generator, group: GroupInfo) -> Parameters:
        """Draw a uniform value from each range field, in the order of `range_limits`."""
        return {name: random.uniform(*getattr(self, name)) for name in self.range_limits}

    @abstractmethod
    def apply_parameters(self, voxels: Array, parameters: Parameters, axes: list[int]) -> None:
        """Modify `voxels` in place, deterministically. `axes` are the patch's spatial axes."""

    def apply(self, voxels: Array, random: Generator, frame: PatchFrame, group: GroupInfo) -> None:
        self.apply_parameters(voxels, self.draw_parameters(random, group), frame.spatial_axes)


@dataclass(frozen=True, kw_only=True)
class GaussianNoise(ParametricIntensity):
    """Add Gaussian noise. All groups share its standard deviation, but not its values."""

    std: Range = (0.0, 0.1)
    """The range of the standard deviation."""

    range_limits = {"std": (0, np.inf)}

    def draw_parameters(self, random: Generator, group: GroupInfo) -> Parameters:
        parameters = super().draw_parameters(random, group)
        parameters["seed"] = [int(random.integers(1 << 63)), zlib.crc32(group.name.encode())]
        return parameters

    def apply_parameters(self, voxels: Array, parameters: Parameters, axes: list[int]) -> None:
        # Indexing a quantile table with 16 random bits is several times faster than `normal()`.
        indices = draw_noise_indices(parameters["seed"], voxels.size)
        noise = compute_normal_quantiles().take(indices, mode="wrap")
        noise *= parameters["std"]
        voxels += noise.reshape(voxels.shape)


def draw_noise_indices(seed: list[int], value_count: int) -> Array:
    """Return `value_count` uniform uint16 indices into `compute_normal_quantiles()`."""
    random_bits = np.random.PCG64(seed).random_raw(-(-value_count // 4))
    return random_bits.astype("<u8", copy=False).view("<u2")[:value_count]


@cache
def compute_normal_quantiles() -> Array:
    probabilities = (np.arange(1 << 16) + 0.5) / (1 << 16)
    return np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())), np.float32)


@dataclass(frozen=True, kw_only=True)
class GaussianBlur(ParametricIntensity):
    """Blur with a Gaussian kernel."""

    sigma: Range = (0.5, 1.0)
    """The range of the kernel's standard deviation, in voxels."""

    range_limits = {"sigma": (0, np.inf)}

    def apply_parameters(self, voxels: Array, parameters: Parameters, axes: list[int]) -> None:
        array_axes = tuple(axis + 1 for axis in axes)
        gaussian_filter(voxels, parameters["sigma"], output=voxels, axes=array_axes)


@dataclass(frozen=True, kw_only=True)
class Brightness(ParametricIntensity):
    """Multiply by a factor, then add a shift."""

    factor: Range = (0.75, 1.25)
    """The range of the factor."""
    shift: Range = (0.0, 0.0)
    """The range of the shift."""

    range_limits = {"factor": (0, np.inf), "shift": (-np.inf, np.inf)}

    def apply_parameters(self, voxels: Array, parameters: Parameters, axes: list[int]) -> None:
        voxels *= parameters["factor"]
        voxels += parameters["shift"]


@dataclass(frozen=True, kw_only=True)
class Contrast(ParametricIntensity):
    """Scale values about their mean, and clip them to their original range."""

    factor: Range = (0.75, 1.25)
    """The range of the scale factor."""

    range_limits = {"factor": (0, np.inf)}

    def apply_parameters(self, voxels: Array, parameters: Parameters, axes: list[int]) -> None:
        for channel in voxels:
            minimum, mean, maximum = channel.min(), channel.mean(), channel.max()
            channel *= parameters["factor"]
            channel += mean * (1 - parameters["factor"])
            channel.clip(minimum, maximum, out=channel)


@dataclass(frozen=True, kw_only=True)
class Gamma(ParametricIntensity):
    """Apply a gamma curve that preserves the minimum and the maximum."""

    gamma: Range = (0.7, 1.5)
    """The range of the exponent."""
    invert: bool = False
    """Whether to apply the curve to the inverted image, and invert the result again."""

    range_limits = {"gamma": (0.1, 10)}

    def apply_parameters(self, voxels: Array, parameters: Parameters, axes: list[int]) -> None:
        for channel in voxels:
            start_value, end_value = (channel.min(), channel.max())[:: -1 if self.invert else 1]
            if start_value == end_value:
                continue
            channel -= start_value
            channel /= end_value - start_value
            with np.errstate(divide="ignore"):  # NumPy vectorizes exp and log, but not power
                np.log(channel, out=channel)
            channel *= parameters["gamma"]
            np.exp(channel, out=channel)
            channel *= end_value - start_value
            channel += start_value


@dataclass(frozen=True, kw_only=True)
class LowResolution(ParametricIntensity):
    """Subsample along each axis, then interpolate linearly to the original shape."""

    zoom: Range = (0.5, 1.0)
    """The range of the fraction of voxels that is retained along each axis."""

    range_limits = {"zoom": (0.01, 1)}

    def apply_parameters(self, voxels: Array, parameters: Parameters, axes: list[int]) -> None:
        output = voxels
        for axis in axes:
            length = voxels.shape[axis + 1]
            *neighbors, fractions = find_retained_neighbors(length, parameters["zoom"])
            lower_values, upper_values = [output.take(indices, axis + 1) for indices in neighbors]
            upper_values -= lower_values
            upper_values *= fractions.reshape(-1, *[1] * (2 - axis))
            output = np.add(lower_values, upper_values, out=lower_values)
        voxels[...] = output


def find_retained_neighbors(length: int, zoom: float) -> tuple[Array, Array, Array]:
    """Return each index's lower and upper retained neighbor, and the weight of the upper one."""
    return _compute_neighbor_tables(length, min(length, max(2, round(length * zoom))))


@lru_cache(maxsize=256)
def _compute_neighbor_tables(length: int, sample_count: int) -> tuple[Array, Array, Array]:
    indices = np.linspace(0, length - 1, sample_count).round().astype(int)
    positions = np.interp(np.arange(length), indices, np.arange(sample_count))
    lower, upper = np.floor(positions).astype(int), np.ceil(positions).astype(int)
    return indices[lower], indices[upper], (positions % 1).astype(np.float32)
