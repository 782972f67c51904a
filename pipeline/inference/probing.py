"""Measurements of the window sizes and overlaps that a network allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Shape
from pipeline.models.model_file import WindowSettings

_MAX_STRIDE = 64
_PERTURBATION_SCALE = 100
_MAX_EXACT_OVERLAP = 0.4  # A larger overlap saves too little over the default of a half.


@dataclass(frozen=True)
class NetworkProbe:
    """Runs one member's network on modified patches.

    Attributes:
        predict_batch: Returns the output for one tensor per input group.
        example_inputs: One training patch of each input group, as a batch.
        free_axes: The axes of z, y, x on which the patch has a fixed length above 1.
    """

    predict_batch: Callable[[Sequence[Tensor]], Tensor]
    example_inputs: Sequence[Tensor]
    free_axes: Sequence[int]

    @property
    def _patch_shape(self) -> Shape:
        return tuple(self.example_inputs[0].shape[2:])

    def find_size_multiples(self) -> list[int]:
        """Return the smallest power of 2 by which each axis of a window can grow, or 0."""
        multiples = [0, 0, 0]
        for axis in self.free_axes:
            multiple = math.gcd(self._patch_shape[axis], _MAX_STRIDE)
            while multiple and self._accepts_growth(axis, multiple):
                multiples[axis], multiple = multiple, multiple // 2
        return multiples

    def find_exact_windows(self) -> WindowSettings | None:
        """Return windows that overlap by twice the receptive radius, if that is a small overlap.

        Each voxel then has all the context that the network can see, so more overlap adds nothing.
        A network that normalizes or attends over its whole input has no such radius.
        """
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(tensor.shape, generator=generator) for tensor in self.example_inputs]
        output, overlaps = self.predict_batch(inputs), [0.5, 0.5, 0.5]
        for axis, length in enumerate(self._patch_shape):
            if axis in self.free_axes:
                overlaps[axis] = 2 * self._measure_radius(inputs, output, axis) / length
                if overlaps[axis] > _MAX_EXACT_OVERLAP:
                    return None
        return WindowSettings(overlap=overlaps, is_blended=False) if self.free_axes else None

    def _measure_radius(self, inputs: Sequence[Tensor], output: Tensor, axis: int) -> int:
        """Return the largest distance along `axis` at which an input voxel changes the output."""
        length, radius = self._patch_shape[axis], 0
        # The distance depends on the voxel's position relative to the network's strides, and is
        # at least as long as the largest stride. Each cut therefore tests one such position.
        for cut in range(length // 2, length):
            for start, stop in ((0, cut), (cut, length)):
                perturbed_inputs = [tensor.clone() for tensor in inputs]
                for tensor in perturbed_inputs:
                    tensor.narrow(2 + axis, start, stop - start).mul_(-_PERTURBATION_SCALE)
                is_changed = (self.predict_batch(perturbed_inputs) != output).movedim(2 + axis, 0)
                if not (indices := is_changed.flatten(1).any(1).nonzero().flatten().tolist()):
                    return length  # A saturated output does not reveal the receptive field.
                radius = max(radius, start - indices[0], indices[-1] + 1 - stop)
            if cut - length // 2 > radius or 2 * radius > _MAX_EXACT_OVERLAP * length:
                break
        return radius

    def _accepts_growth(self, axis: int, voxel_count: int) -> bool:
        # The patch is repeated, because a network may reject other values, such as invalid labels.
        indices = torch.arange((length := self._patch_shape[axis]) + voxel_count) % length
        inputs = [tensor.float().index_select(2 + axis, indices) for tensor in self.example_inputs]
        try:
            self.predict_batch(inputs)
        except PipelineError:
            return False
        return True
