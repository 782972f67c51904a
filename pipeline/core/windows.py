"""The positions and blending weights of windows that cover a volume."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Literal

import numpy as np

from pipeline.core.geometry import Shape
from pipeline.core.statistics import Array

WeightMode = Literal["Mean", "Cosinus", "Gaussian"]
_WEIGHT_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "Mean": np.ones_like,
    "Cosinus": lambda offset: np.cos(np.pi * offset) ** 2,
    "Gaussian": lambda offset: np.exp(-0.5 * (8 * offset) ** 2),
}
_MIN_WEIGHT, _NEGLIGIBLE_WEIGHT = 1e-3, 1e-7
_MIN_NNUNET_WEIGHT = 2**-24 / 10  # nnU-Net stores 10 times the weights as float16.


def compute_window_starts(
    extent: int, window_size: int, stride: int | None, clamp_last: bool = False
) -> Sequence[int]:
    """Return the start indices of the windows that cover one axis.

    Args:
        extent: The length of the axis in voxels.
        window_size: The length of a window. A window that is at least `extent` long is centered.
        stride: The distance between starts. None spaces the minimum number of windows evenly.
        clamp_last: Whether the last window is shifted to end at `extent` instead of exceeding it.
    """
    last_start = extent - window_size
    if last_start <= 0:
        return [-(-last_start // 2)]
    if stride is None:
        window_count = math.ceil(extent / window_size)
        return list(np.linspace(0, last_start, window_count, dtype=int).tolist())
    starts = range(0, last_start + stride, stride)
    return [*starts[:-1], last_start] if clamp_last else starts


def compute_window_weights(window_shape: Shape, mode: WeightMode) -> Array:
    """Return the positive float32 blending weight of each voxel of a window."""
    offsets = [(np.arange(length) + 0.5) / length - 0.5 for length in window_shape]
    weights: Array = reduce(np.multiply.outer, map(_WEIGHT_FUNCTIONS[mode], offsets))
    return np.maximum(weights, _MIN_WEIGHT).astype(np.float32)


def compute_nnunet_weights(window_shape: Shape) -> Array:
    """Return nnU-Net's float32 Gaussian weights, which peak at the index `length // 2`."""
    offsets = [(np.arange(length) - length // 2) / length for length in window_shape]
    weights: Array = reduce(np.multiply.outer, map(_WEIGHT_FUNCTIONS["Gaussian"], offsets))
    return np.maximum(weights, _MIN_NNUNET_WEIGHT).astype(np.float32)


def compute_ramp_weights(window_shape: Shape, overlaps: Sequence[int], is_blended: bool) -> Array:
    """Return float32 weights that rise from each face of a window over its overlap, in voxels.

    Unless `is_blended`, the weights are negligible in the outer half of the overlap.
    """
    profiles: list[Array] = []
    for length, overlap in zip(window_shape, overlaps, strict=True):
        distances = np.minimum(np.arange(length), np.arange(length)[::-1]) + 0.5
        ramp = np.minimum(distances / max(overlap, 0.5), 1)
        profiles.append(ramp**2 if is_blended else np.where(ramp < 0.5, _NEGLIGIBLE_WEIGHT, 1))
    weights: Array = reduce(np.multiply.outer, (row.astype(np.float32) for row in profiles))
    return weights
