"""Winograd's minimal filtering algorithm for 3 x 3 x 3 convolutions with stride 1 and padding 1.

F(4 x 4, 3 x 3) along the depth and height axes computes a tile of 4 x 4 output rows with 36
convolutions along the width axis instead of 144. Those are batched matrix products.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.statistics import Array
from pipeline.models.cpu_kernels import (
    ADJOINT_TRANSFORM,
    INPUT_TRANSFORM,
    INTERPOLATION_POINTS,
    OUTPUT_TRANSFORM,
    run_kernel,
    transform_tiles,
)

_TILE_SIZE, _POINT_COUNT = 4, 6
# Tiles are processed in chunks of about this many voxels per point, which stay in the cache.
_CHUNK_VOXELS_PER_THREAD = 400


def _build_weight_matrix() -> Tensor:
    """Return the coefficients of the 9 taps along depth and height, for each of the 36 points."""
    points = np.array(INTERPOLATION_POINTS, np.float64)
    denominators = (points[:, None] - points + np.eye(len(points))).prod(1, keepdims=True)
    matrix = np.vstack([np.vander(points, 3, increasing=True) / denominators, [0, 0, 1]])
    return torch.from_numpy(np.kron(matrix, matrix)).float()


_WEIGHT_MATRIX = _build_weight_matrix()


def convolve_winograd(
    inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None, negative_slope: float = 1.0
) -> Tensor:
    """Return the leaky ReLU of the convolution of the concatenated `inputs`, without autograd."""
    output = _create_batch(inputs[0], len(weight))
    weights = [_transform_weight(part) for part in weight.split([x.shape[1] for x in inputs], 1)]
    for chunk in _iter_chunks(output):
        points = [chunk.gather_tiles(input, INPUT_TRANSFORM) for input in inputs]
        chunk.scatter_tiles(_convolve_rows(points, weights), output, bias, negative_slope)
    return output


class WinogradConvolution(torch.autograd.Function):
    """Saves only its arguments for the backward pass, as `conv3d` does."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        return convolve_winograd([input], weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (input, weight), mask = context.saved_tensors, context.needs_input_grad
        if torch.is_grad_enabled():  # The operations below have no second derivative.
            arguments = [len(weight)], [1] * 3, [1] * 3, [1] * 3, False, [0] * 3, 1, mask
            return torch.ops.aten.convolution_backward(gradient, input, weight, *arguments)
        # The input gradient is a convolution with the adjoint weight. The gradient of that weight
        # is computed from the same transformed tiles.
        gradient = gradient.contiguous(memory_format=torch.channels_last_3d)
        adjoint_weight = _transform_weight(weight.transpose(0, 1).flip(2, 3, 4))
        adjoint_gradient = torch.zeros_like(adjoint_weight)
        input_gradient = _create_batch(input, input.shape[1]) if mask[0] else None
        for chunk in _iter_chunks(input):
            points = chunk.gather_tiles(gradient, INPUT_TRANSFORM)
            if input_gradient is not None:
                chunk.scatter_tiles(_convolve_rows([points], [adjoint_weight]), input_gradient)
            if mask[1]:
                input_points = chunk.gather_tiles(input, ADJOINT_TRANSFORM)[:, 1:-1]
                for tap, shifted_points in enumerate(_shift_rows(points)):
                    adjoint_gradient[tap].baddbmm_(shifted_points.mT, input_points)
        taps = _WEIGHT_MATRIX.T.flip(0) @ adjoint_gradient.flatten(2)
        weight_gradient = taps.view(3, 3, 3, *weight.shape[:2]).flip(0).permute(3, 4, 1, 2, 0)
        bias_gradient = gradient.sum((0, 2, 3, 4)) if mask[2] else None
        return input_gradient, weight_gradient if mask[1] else None, bias_gradient


def _create_batch(batch: Tensor, channel_count: int) -> Tensor:
    """Return an empty channels-last batch that differs from `batch` only by `channel_count`."""
    shape, memory_format = (len(batch), channel_count, *batch.shape[2:]), torch.channels_last_3d
    return torch.empty(shape, dtype=batch.dtype, device=batch.device, memory_format=memory_format)


def _transform_weight(weight: Tensor) -> Tensor:
    """Return a tensor of shape (taps along the width, points, input channels, output channels)."""
    taps = weight.permute(4, 2, 3, 1, 0).reshape(3, 9, -1)
    return (_WEIGHT_MATRIX @ taps).view(3, -1, weight.shape[1], len(weight))


def _shift_rows(points: Tensor) -> list[Tensor]:
    """Return the view of `points` that each tap along the width reads."""
    return [points[:, :-2], points[:, 1:-1], points[:, 2:]]


def _convolve_rows(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    (points, taps), *other_terms = (
        term
        for input, weight in zip(inputs, weights, strict=True)
        for term in zip(_shift_rows(input), weight, strict=True)
    )
    products = torch.bmm(points, taps)
    for points, taps in other_terms:
        products.baddbmm_(points, taps)
    return products


class _Chunk:
    """Converts tiles between a batch and a tensor of shape (points, voxels, channels).

    That tensor has the rows of all tiles in sequence, separated by one voxel of padding.

    Args:
        origins: The index (sample, z, y, 0) of the first voxel of each tile.
        width: The number of voxels in a row.
    """

    def __init__(self, origins: Array, width: int) -> None:
        self._origins, self._width = origins, width
        self._row_origins = np.outer(np.arange(len(origins)) * (width + 1), (0, 0, 0, 1))

    def gather_tiles(self, batch: Tensor, transform: int) -> Tensor:
        """Return the transformed tiles of `batch`, with a voxel of zeros around each row."""
        channel_count, voxel_count = batch.shape[1], len(self._origins) * (self._width + 1) + 1
        points = batch.new_empty(_POINT_COUNT**2, voxel_count, channel_count)
        points.numpy()[:, :: self._width + 1] = 0
        source = _view_rows(batch), self._origins - (0, 1, 1, 0)
        output = _view_grid(points), np.add(self._row_origins, (0, 0, 0, 1)) * channel_count
        bias = np.zeros(self._width * channel_count, np.float32)
        run_kernel(transform_tiles, transform, *source, *output, bias, 1.0)
        return points

    def scatter_tiles(
        self, points: Tensor, batch: Tensor, bias: Tensor | None = None, negative_slope: float = 1.0
    ) -> None:
        """Transform `points`, which has no padding at its ends, into the tiles of `batch`."""
        channel_count = batch.shape[1]
        source = _view_grid(points), self._row_origins * channel_count
        output = _view_rows(batch), self._origins
        bias = (batch.new_zeros(channel_count) if bias is None else bias).repeat(self._width)
        run_kernel(transform_tiles, OUTPUT_TRANSFORM, *source, *output, bias, negative_slope)


def _view_rows(batch: Tensor) -> Tensor:
    return batch.movedim(1, -1).flatten(3)


def _view_grid(points: Tensor) -> Tensor:
    return points.view(1, _POINT_COUNT, _POINT_COUNT, -1)


def _iter_chunks(batch: Tensor) -> Iterator[_Chunk]:
    batch_size, _, depth, height, width = batch.shape
    grid = np.mgrid[:batch_size, :depth:_TILE_SIZE, :height:_TILE_SIZE, :1]
    origins = grid.reshape(4, -1).T.copy()
    chunk_tile_count = math.ceil(_CHUNK_VOXELS_PER_THREAD * torch.get_num_threads() / width)
    for chunk_origins in np.array_split(origins, math.ceil(len(origins) / chunk_tile_count)):
        yield _Chunk(chunk_origins, width)
