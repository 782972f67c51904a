"""The built-in intensity augmentations as torch operations on a batch.

Each `_prepare` function receives the drawn parameters of each sample, the c, z, y, x shape of a
patch and its spatial axes. No operation is a matrix product or a convolution, which TF32 would
round to 11 bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.augment import intensity, spatial
from pipeline.augment.base import Augmentation, GroupInfo
from pipeline.augment.device_operations import DeviceOperation, stack_scalars
from pipeline.augment.intensity import Parameters, ParametricIntensity
from pipeline.core.geometry import Shape
from pipeline.core.statistics import Array

type _Samples = Sequence[Parameters]
type _Axes = Sequence[int]

_VOXEL_DIMS = (2, 3, 4)
_BLUR_RADIUS_IN_SIGMAS = 4  # SciPy's default


def supports_device(augmentation: Augmentation) -> bool:
    """Return whether `augmentation` is built in. A subclass may override any behavior."""
    definition = type(augmentation)
    return definition in _PREPARE_FUNCTIONS or definition.__module__ == spatial.__name__


def prepare_intensity(
    augmentation: ParametricIntensity,
    seeds: Sequence[int],
    group: GroupInfo,
    shape: Shape,
    axes: _Axes,
) -> DeviceOperation:
    """Draw the parameters of some samples, and return the operation that applies them.

    Args:
        augmentation: An augmentation for which `supports_device` is true.
        seeds: The seed of `augmentation` for each sample.
        group: The group to augment.
        shape: The c, z, y, x shape of one patch.
        axes: The spatial axes of the patch.

    Returns:
        An operation whose first argument is the float32 patches, which it may overwrite.
    """
    samples = [augmentation.draw_parameters(np.random.default_rng(seed), group) for seed in seeds]
    return _PREPARE_FUNCTIONS[type(augmentation)](augmentation, samples, shape, axes)


def _stack_parameter(samples: _Samples, name: str) -> Array:
    return stack_scalars([parameters[name] for parameters in samples], np.float32, 4)


def _prepare_noise(_: Any, samples: _Samples, shape: Shape, axes: _Axes) -> DeviceOperation:
    indices = [intensity.draw_noise_indices(entry["seed"], math.prod(shape)) for entry in samples]
    arrays = {
        "indices": np.concatenate(indices).view(np.int16),  # torch has few uint16 operations.
        "quantiles": intensity.compute_normal_quantiles(),
        "std": _stack_parameter(samples, "std"),
    }
    return DeviceOperation(_add_noise, arrays)


def _add_noise(patches: Tensor, indices: Tensor, quantiles: Tensor, std: Tensor) -> Tensor:
    noise = quantiles.index_select(0, indices.int() & 0xFFFF).view(patches.shape)
    return patches.addcmul_(noise, std)


def _prepare_blur(_: Any, samples: _Samples, shape: Shape, axes: _Axes) -> DeviceOperation:
    sigmas = np.array([parameters["sigma"] for parameters in samples])
    radii = (_BLUR_RADIUS_IN_SIGMAS * sigmas + 0.5).astype(int)
    max_radius = int(radii.max())
    distances = np.abs(np.arange(-max_radius, max_radius + 1))[:, None]
    weights = np.exp(-0.5 * (distances / np.maximum(sigmas, 1e-15)) ** 2) * (distances <= radii)
    padded_indices = [_compute_padded_indices(shape[axis + 1], max_radius) for axis in axes]
    arrays = {
        "weights": stack_scalars(weights / weights.sum(axis=0), np.float32, 4),
        "padded_indices": np.concatenate([np.empty(0, np.int64), *padded_indices]),
    }
    return DeviceOperation(partial(_blur_patches, axes=axes), arrays)


@lru_cache(maxsize=64)
def _compute_padded_indices(length: int, radius: int) -> Array:
    return np.pad(np.arange(length), radius, "symmetric")  # SciPy calls this mode `reflect`.


def _blur_patches(patches: Tensor, weights: Tensor, padded_indices: Tensor, axes: _Axes) -> Tensor:
    start, tap_weights = 0, weights.unbind()
    for dim in (axis + 2 for axis in axes):
        length = patches.shape[dim]
        stop = start + length + len(tap_weights) - 1
        padded, start = patches.index_select(dim, padded_indices[start:stop]), stop
        patches = torch.zeros_like(patches)
        taps = padded.unfold(dim, len(tap_weights), 1).unbind(-1)
        for tap, weight in zip(taps, tap_weights, strict=True):
            patches.addcmul_(tap, weight)
    return patches


def _prepare_brightness(_: Any, samples: _Samples, shape: Shape, axes: _Axes) -> DeviceOperation:
    arrays = {name: _stack_parameter(samples, name) for name in ("factor", "shift")}
    return DeviceOperation(_change_brightness, arrays)


def _change_brightness(patches: Tensor, factor: Tensor, shift: Tensor) -> Tensor:
    return patches.mul_(factor).add_(shift)


def _prepare_contrast(_: Any, samples: _Samples, shape: Shape, axes: _Axes) -> DeviceOperation:
    return DeviceOperation(_change_contrast, {"factor": _stack_parameter(samples, "factor")})


def _change_contrast(patches: Tensor, factor: Tensor) -> Tensor:
    (minimum, maximum), mean = _compute_range(patches), patches.mean(_VOXEL_DIMS, keepdim=True)
    return patches.mul_(factor).add_(mean * (1 - factor)).clamp_(minimum, maximum)


def _compute_range(patches: Tensor) -> tuple[Tensor, Tensor]:
    return patches.amin(_VOXEL_DIMS, keepdim=True), patches.amax(_VOXEL_DIMS, keepdim=True)


def _prepare_gamma(
    augmentation: intensity.Gamma, samples: _Samples, shape: Shape, axes: _Axes
) -> DeviceOperation:
    function = partial(_apply_gamma, invert=augmentation.invert)
    return DeviceOperation(function, {"gamma": _stack_parameter(samples, "gamma")})


def _apply_gamma(patches: Tensor, gamma: Tensor, invert: bool) -> Tensor:
    start_value, end_value = _compute_range(patches)[:: -1 if invert else 1]
    value_range = end_value - start_value
    divisor = value_range.masked_fill(value_range == 0, 1)  # A constant channel is unchanged.
    return patches.sub_(start_value).div_(divisor).pow_(gamma).mul_(value_range).add_(start_value)


def _prepare_low_resolution(
    _: Any, samples: _Samples, shape: Shape, axes: _Axes
) -> DeviceOperation:
    """Concatenate the tables of all axes, as (sample, position)."""
    table_shape = (len(samples), sum(shape[axis + 1] for axis in axes))
    indices, fractions = np.empty((2, *table_shape), np.int64), np.empty(table_shape, np.float32)
    for sample_index, parameters in enumerate(samples):
        start = 0
        for length in (shape[axis + 1] for axis in axes):
            *neighbors, weights = intensity.find_retained_neighbors(length, parameters["zoom"])
            indices[:, sample_index, start : start + length] = neighbors
            fractions[sample_index, start : start + length] = weights
            start += length
    arrays: dict[str, Array] = {"indices": indices, "fractions": fractions}
    return DeviceOperation(partial(_reduce_resolution, axes=axes), arrays)


def _reduce_resolution(patches: Tensor, indices: Tensor, fractions: Tensor, axes: _Axes) -> Tensor:
    start = 0
    for dim in (axis + 2 for axis in axes):
        length = patches.shape[dim]
        table_shape = (len(patches), *[1] * (dim - 1), length, *[1] * (4 - dim))
        lower, upper = (
            patches.gather(dim, table.reshape(table_shape).expand_as(patches))
            for table in indices.narrow(2, start, length).unbind()
        )
        patches = lower.lerp_(upper, fractions.narrow(1, start, length).reshape(table_shape))
        start += length
    return patches


_PREPARE_FUNCTIONS: dict[type, Callable[[Any, _Samples, Shape, _Axes], DeviceOperation]] = {
    intensity.GaussianNoise: _prepare_noise,
    intensity.GaussianBlur: _prepare_blur,
    intensity.Brightness: _prepare_brightness,
    intensity.Contrast: _prepare_contrast,
    intensity.Gamma: _prepare_gamma,
    intensity.LowResolution: _prepare_low_resolution,
}
