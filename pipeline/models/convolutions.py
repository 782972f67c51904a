"""3D convolution layers that select a faster algorithm than torch's for float32 on a CPU."""

__lazy_modules__ = ["pipeline.models.cpu_kernels", "pipeline.models.winograd"]

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.compilation import is_eager
from pipeline.models.cpu_kernels import is_available
from pipeline.models.winograd import WinogradConvolution, convolve_winograd

# Below these sizes, the transforms of Winograd's algorithm cost more time than it saves. Without a
# backward pass it saves less, and must also repay the time to load numba.
_MIN_WINOGRAD_EXTENT, _MIN_TRAINING_CHANNELS, _MIN_TRAINING_VOXELS = 7, 16, 1000
_MIN_INFERENCE_CHANNELS, _MIN_INFERENCE_MULTIPLICATIONS = 32, 1.25e9
# The gain over oneDNN has been measured only with AVX2, and with at most this many threads.
_MAX_WINOGRAD_THREADS = 2
_SIMD_CHANNELS, _MAX_UNPADDED_CHANNELS = 8, 32


def supports_onednn(layer: nn.Conv3d | nn.ConvTranspose3d, inputs: Sequence[Tensor]) -> bool:
    """Return whether `layer` is called eagerly on a CPU, on float32 batches to concatenate."""
    return bool(
        is_eager()
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
        and all(input.ndim == 5 and type(input) is Tensor for input in inputs)
        and all(
            tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (*inputs, layer.weight)
        )
        and len({(len(input), input.shape[2:]) for input in inputs}) == 1
        and sum(input.shape[1] for input in inputs) == layer.in_channels
        # `apply_memory_format` reverts to torch's algorithms by making the weight channels-first.
        and layer.weight.is_contiguous(memory_format=torch.channels_last_3d)
    )


class ChannelsLastConv3d(nn.Conv3d):
    def forward(self, input: Tensor) -> Any:
        if not supports_onednn(self, [input]):
            return super().forward(input)
        if self._should_use_winograd([input]):
            return WinogradConvolution.apply(input, self.weight, self.bias)
        if self.training and self._is_dense([input], kernel_size=1):
            # On one thread, torch's pointwise kernel returns a channels-first gradient.
            weight = self.weight.flatten(1)
            return nn.functional.linear(input.movedim(1, -1), weight, self.bias).movedim(-1, 1)
        if len(input) != 1:
            return super().forward(input)
        return self._run_onednn(input, self.weight, self.bias)

    def run_fused(
        self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None, negative_slope: float
    ) -> Tensor:
        """Return the leaky ReLU of the convolution of the concatenated `inputs` with `weight`.

        `supports_onednn` must hold, and gradients must be disabled.
        """
        if self._should_use_winograd(inputs):
            return convolve_winograd(inputs, weight, bias, negative_slope)
        input = torch.cat(list(inputs), 1) if len(inputs) > 1 else inputs[0]
        output = self._run_onednn(input, weight, bias)
        return output if negative_slope == 1 else nn.functional.leaky_relu_(output, negative_slope)

    def _run_onednn(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # For a batch of one, torch would select a slower channels-first kernel instead of oneDNN.
        arguments: Any = self.padding, self.stride, self.dilation, self.groups
        return torch.mkldnn_convolution(input, weight, bias, *arguments)

    def _is_dense(self, inputs: Sequence[Tensor], kernel_size: int) -> bool:
        """Return whether this is a shape-preserving convolution of channels-last `inputs`."""
        return (
            (self.kernel_size, self.padding) == ((kernel_size,) * 3, (kernel_size // 2,) * 3)
            and (self.stride, self.dilation, self.groups) == ((1, 1, 1), (1, 1, 1), 1)
            and all(input.is_contiguous(memory_format=torch.channels_last_3d) for input in inputs)
        )

    def _should_use_winograd(self, inputs: Sequence[Tensor]) -> bool:
        batch_size, _, *shape = inputs[0].shape
        if torch.is_grad_enabled():
            is_large = batch_size * math.prod(shape) >= _MIN_TRAINING_VOXELS
        else:  # A prediction must not depend on the batch size.
            is_large = self.in_channels >= _MIN_INFERENCE_CHANNELS and (
                math.prod(shape) * self.weight.numel() >= _MIN_INFERENCE_MULTIPLICATIONS
            )
        return (
            is_large
            and self._is_dense(inputs, kernel_size=3)
            and min(self.in_channels, self.out_channels) >= _MIN_TRAINING_CHANNELS
            and min(shape) >= _MIN_WINOGRAD_EXTENT
            and torch.get_num_threads() <= _MAX_WINOGRAD_THREADS
            and torch.backends.cpu.get_cpu_capability() == "AVX2"
            and is_available()
        )


class ChannelsLastConvTranspose3d(nn.ConvTranspose3d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Any:
        if torch.is_grad_enabled() or output_size or not supports_onednn(self, [input]):
            return super().forward(input, output_size)
        # For a small batch of one, torch would select a kernel that is up to 10 times slower. No
        # public function calls oneDNN's. This operator is the one that `torch.compile` emits.
        arguments = self.padding, self.output_padding, self.stride, self.dilation, self.groups
        convolve = torch.ops.mkldnn._convolution_transpose_pointwise
        weight, bias, channel_count = self.weight, self.bias, self.out_channels
        # With 105 output channels, such as class scores, oneDNN takes a third longer than with 112.
        padding = (0, -channel_count % _SIMD_CHANNELS)
        if any(padding) and self.groups == 1 and channel_count > _MAX_UNPADDED_CHANNELS:
            weight = nn.functional.pad(weight.movedim(1, -1), padding).movedim(-1, 1)
            bias = None if bias is None else nn.functional.pad(bias, padding)
        return convolve(input, weight, bias, *arguments, "none", [], None)[:, :channel_count]
