"""Instance normalization that preserves the channels-last memory format, on any device.

torch's own converts to channels-first and back, which is slower than the normalization itself. Its
channels-last batch norm is not a substitute: on a CPU, the naive summation has a relative error of
0.2% on a 96³ patch. On a CPU, numba's kernels also apply a following leaky ReLU, and batch norm is
computed as the normalization of a single instance.
"""

__lazy_modules__ = ["pipeline.models.cpu_kernels"]

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.compilation import is_eager
from pipeline.models.cpu_kernels import (
    differentiate_rows,
    is_available,
    normalize_rows,
    run_kernel,
    sum_rows,
)

# For smaller tensors, the kernels do not repay the time to load numba.
_MIN_KERNEL_ELEMENTS = 1 << 15
# The kernels sum this many rows in float32, and the sums of these blocks are added in float64.
_BLOCK_ROW_COUNT = 64


class ChannelsLastInstanceNorm2d(nn.InstanceNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        if not supports_channels_last(self, input):
            return super().forward(input)
        return normalize_instances(input, self.weight, self.bias, self.eps)


class ChannelsLastInstanceNorm3d(nn.InstanceNorm3d):
    def forward(self, input: Tensor) -> Tensor:
        if not supports_channels_last(self, input):
            return super().forward(input)
        return normalize_instances(input, self.weight, self.bias, self.eps)


def supports_channels_last(layer: Any, input: Tensor) -> bool:
    """Return whether `input` is a channels-last batch with the axes and the device of `layer`."""
    is_2d = isinstance(layer, (nn.InstanceNorm2d, nn.BatchNorm2d))
    return (
        input.ndim == (4 if is_2d else 5)
        and input.is_contiguous(
            memory_format=torch.channels_last if is_2d else torch.channels_last_3d
        )
        and (layer.weight is None or layer.weight.device == input.device)
    )


def supports_fusion(input: Tensor) -> bool:
    """Return whether numba's kernels can normalize `input` together with a leaky ReLU."""
    return (
        is_eager()
        and type(input) is Tensor  # A subclass, such as a fake tensor, may have no values.
        and (input.is_cpu and input.dtype == torch.float32)
        and input.numel() >= _MIN_KERNEL_ELEMENTS
        and is_available()
    )


def normalize_instances(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    negative_slope: float = 1.0,
    inplace: bool = False,
) -> Tensor:
    """Return the result of `instance_norm`, with the dtype and the memory format of `input`.

    The arithmetic is at least float32. Under `torch.compile` it consists of elementary operations,
    which the compiler fuses with the following activation. An eager call saves only `input` and
    the statistics for the backward pass.

    Args:
        input: A batch in the channels-last format.
        weight: The scale of each channel, or None.
        bias: The shift of each channel, or None.
        eps: The value that is added to the variance.
        negative_slope: The slope of a leaky ReLU. Unless it is 1, `supports_fusion` must hold.
        inplace: Whether to overwrite `input`, which requires that gradients are disabled.
    """
    if torch.compiler.is_compiling():
        return _normalize(input, weight, bias, eps)
    arguments = weight, bias, eps, negative_slope, inplace, *_compute_moments(input.detach())
    output: Tensor = _InstanceNorm.apply(input, *arguments)
    return output


def normalize_batch(layer: Any, input: Tensor, negative_slope: float) -> Tensor:
    """Run a batch norm `layer` in training mode and a leaky ReLU, if `supports_fusion` holds."""
    instance = input.movedim(1, -1).flatten(0, 1)[None].movedim(-1, 1)
    mean, variance = _compute_moments(instance.detach())
    if layer.track_running_stats:
        layer.num_batches_tracked.add_(1)
        unbiased_variance = variance / (1 - layer.num_features / input.numel())
        # torch's batch norm does not increment the version counters of these buffers either.
        layer.running_mean.data.lerp_(mean.flatten(), layer.momentum)
        layer.running_var.data.lerp_(unbiased_variance.flatten(), layer.momentum)
    arguments = layer.weight, layer.bias, layer.eps, negative_slope, False, mean, variance
    output: Tensor = _InstanceNorm.apply(instance, *arguments)
    return output.movedim(1, -1).view_as(input.movedim(1, -1)).movedim(-1, 1)


def _normalize(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    voxels = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
    spatial_axes = tuple(range(1, input.ndim - 1))
    variance, mean = torch.var_mean(voxels, spatial_axes, correction=0, keepdim=True)
    output = (voxels - mean) * (variance + eps).rsqrt()
    output = output if weight is None else output * weight
    return (output if bias is None else output + bias).to(input.dtype).movedim(-1, 1)


def _compute_moments(input: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance of each instance and channel."""
    rows, width = _view_rows(input), input.shape[-1]
    if not supports_fusion(input):
        mean = _compute_channel_means(rows, width)
        return mean, _compute_channel_means((rows - _tile_row(mean, width)).square_(), width)
    # One pass suffices, because subtracting an estimate of the mean avoids cancellation.
    estimate = _compute_channel_means(rows[:, :: math.ceil(rows.shape[1] / 7)], width)
    offset, square = _average_terms(rows, None, [estimate] * 3, 1.0)
    return estimate + offset, (square - offset * offset).clamp_(min=0)


class _InstanceNorm(torch.autograd.Function):
    """Computes `_normalize` and a leaky ReLU with at most one temporary tensor.

    Statistics have the shape (batch, 1, channels). The full tensors are viewed as rows along the
    last spatial axis, which fill the SIMD registers even if there are few channels.
    """

    @staticmethod
    def forward(
        context: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, *arguments: Any
    ) -> Tensor:
        eps, slope, inplace, mean, variance = arguments
        rows, width = _view_rows(input), input.shape[-1]
        inverse_std = (variance + eps).rsqrt_()
        scale = inverse_std if weight is None else inverse_std * weight
        shift = -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)
        output = input.detach() if inplace else torch.empty_like(input)
        output_rows, context.eps, context.negative_slope = _view_rows(output), eps, slope
        context.is_fused = slope != 1 or supports_fusion(input)
        if context.is_fused:
            coefficients = _stack_coefficients([scale, shift], width)
            run_kernel(normalize_rows, rows, coefficients, slope, output_rows, inplace)
        else:
            torch.addcmul(_tile_row(shift, width), rows, _tile_row(scale, width), out=output_rows)
        context.save_for_backward(input, weight, bias, mean, inverse_std, scale, shift)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, mean, inverse_std, scale, shift = context.saved_tensors
        slope, mask = context.negative_slope, context.needs_input_grad
        if torch.is_grad_enabled():  # The operations below have no second derivative.
            output = nn.functional.leaky_relu(_normalize(input, weight, bias, context.eps), slope)
            sources = list(itertools.compress((input, weight, bias), mask))
            gradients = iter(torch.autograd.grad(output, sources, gradient, create_graph=True))
            return tuple(next(gradients) if is_needed else None for is_needed in mask)
        rows, width, is_fused = _view_rows(input), input.shape[-1], context.is_fused
        gradient_rows = _view_rows(gradient.movedim(1, -1).contiguous().movedim(-1, 1))
        if is_fused:
            statistics = [scale, shift, mean]
            bias_means, weight_means = _average_terms(rows, gradient_rows, statistics, slope)
        else:
            buffer = (rows - _tile_row(mean, width)).mul_(gradient_rows)
            weight_means = _compute_channel_means(buffer, width)
            bias_means = _compute_channel_means(gradient_rows, width)
        weight_means = weight_means * inverse_std

        # The input gradient is scale * gradient + factor * input + offset.
        factor = -scale * inverse_std * weight_means
        offset = -(scale * bias_means + factor * mean)
        output_rows = _view_rows(input_gradient := torch.empty_like(input))
        if is_fused:
            coefficients = _stack_coefficients([scale, shift, factor, offset], width)
            run_kernel(differentiate_rows, rows, gradient_rows, coefficients, slope, output_rows)
        else:
            torch.addcmul(_tile_row(offset, width), rows, _tile_row(factor, width), out=buffer)
            torch.addcmul(buffer, gradient_rows, _tile_row(scale, width), out=output_rows)
        voxel_count = math.prod(input.shape[2:])
        weight_gradient = None if weight is None else weight_means.sum((0, 1)) * voxel_count
        bias_gradient = None if bias is None else bias_means.sum((0, 1)) * voxel_count
        return input_gradient, weight_gradient, bias_gradient, *[None] * 5


def _average_terms(
    rows: Tensor, gradient: Tensor | None, statistics: list[Tensor], negative_slope: float
) -> Tensor:
    """Return the means of the two terms of `sum_rows`, for each instance and channel."""
    (batch_size, row_count, length), channel_count = rows.shape, statistics[0].shape[2]
    sums = rows.new_zeros(2, batch_size, math.ceil(row_count / _BLOCK_ROW_COUNT), length)
    coefficients = _stack_coefficients(statistics, width := length // channel_count)
    operands = rows, rows if gradient is None else gradient
    run_kernel(sum_rows, *operands, coefficients, negative_slope, sums, gradient is not None)
    totals = sums.view(2, batch_size, -1, channel_count).sum(2, keepdim=True, dtype=torch.float64)
    return (totals / (row_count * width)).float()


def _stack_coefficients(statistics: list[Tensor], width: int) -> Tensor:
    return torch.stack(statistics).expand(-1, -1, width, -1).flatten(2).contiguous()


def _view_rows(batch: Tensor) -> Tensor:
    """Return a view of the channels-last `batch` with the shape (batch, rows, width * channels)."""
    batch_size, channel_count, *outer_extents, width = batch.shape
    return batch.movedim(1, -1).view(batch_size, math.prod(outer_extents), width * channel_count)


def _compute_channel_means(rows: Tensor, width: int) -> Tensor:
    column_means = rows.mean(1, dtype=torch.promote_types(rows.dtype, torch.float32))
    return torch.unflatten(column_means, 1, (width, -1)).mean(1, keepdim=True)


def _tile_row(statistic: Tensor, width: int) -> Tensor:
    """Repeat `statistic` for the `width` voxels of a row."""
    return statistic.expand(-1, width, -1).flatten(1)[:, None]
