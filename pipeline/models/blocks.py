"""Subclasses of network blocks that fuse convolution, normalization and activation on a CPU.

Fusion skips the calls of submodules, so a block whose submodules have hooks is not fused.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from monai.networks.blocks import ADN, Convolution, UnetBasicBlock, UnetUpBlock
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from pipeline.models.convolutions import ChannelsLastConv3d, supports_onednn
from pipeline.models.instance_norm import (
    ChannelsLastInstanceNorm2d,
    ChannelsLastInstanceNorm3d,
    normalize_batch,
    normalize_instances,
    supports_channels_last,
    supports_fusion,
)
from pipeline.models.nnunet import SkipConvolution

_BATCH_NORM_CLASSES = nn.BatchNorm2d, nn.BatchNorm3d
_NORM_CLASSES = *_BATCH_NORM_CLASSES, ChannelsLastInstanceNorm2d, ChannelsLastInstanceNorm3d


class _Convolution(Convolution):
    def forward(self, input: Tensor) -> Any:
        if _can_fuse(self, input):
            return _run_layers(self, [input])
        return Convolution.forward(self, input)


class _SkipConvolution(SkipConvolution):
    def forward(self, input: Tensor, skip: Tensor) -> Any:  # type: ignore[override]
        if _can_fuse(self, input):
            return _run_layers(self, [input, skip])
        return SkipConvolution.forward(self, input, skip)


class _UnetBasicBlock(UnetBasicBlock):
    def forward(self, inp: Tensor) -> Any:
        if _can_fuse(self, inp):
            return _run_layers(self, [inp])
        return UnetBasicBlock.forward(self, inp)


class _UnetUpBlock(UnetUpBlock):
    def forward(self, inp: Tensor, skip: Tensor) -> Any:
        if type(self.conv_block) is _UnetBasicBlock and _can_fuse(self, inp):
            return _run_layers(self.conv_block, [self.transp_conv(inp), skip])
        return UnetUpBlock.forward(self, inp, skip)


FUSED_BLOCK_CLASSES: dict[type, type[nn.Module]] = {
    Convolution: _Convolution,
    SkipConvolution: _SkipConvolution,
    UnetBasicBlock: _UnetBasicBlock,
    UnetUpBlock: _UnetUpBlock,
}


def _can_fuse(block: nn.Module, input: Tensor) -> bool:
    if torch.compiler.is_compiling() or not input.is_cpu:
        return False
    # torch has no public API that lists the hooks of a module.
    return not any(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        for module in block.modules()
        if module is not block
    )


def _iter_layers(block: Any) -> Iterator[nn.Module]:
    """Yield the layers that `block` applies in sequence, without those that have no effect."""
    is_basic_block = isinstance(block, _UnetBasicBlock)
    names = "conv1", "norm1", "lrelu", "conv2", "norm2", "lrelu"
    modules: Iterable[Any] = [getattr(block, name) for name in names] if is_basic_block else block
    for module in modules:
        if type(module) in (_Convolution, ADN):
            yield from _iter_layers(module)
        elif type(module) is not nn.Dropout or (module.training and module.p > 0):
            yield module


def _run_layers(block: nn.Module, inputs: list[Tensor]) -> Tensor:
    """Apply the layers of `block` to the concatenation of `inputs` along the channel axis."""
    layers: list[Any] = list(_iter_layers(block))
    is_inference, is_temporary = not torch.is_grad_enabled(), False
    while layers:
        layer = layers.pop(0)
        if is_inference and type(layer) is ChannelsLastConv3d and supports_onednn(layer, inputs):
            weight, bias = _fold_batch_norm(layer, layers)
            output = layer.run_fused(inputs, weight, bias, _pop_negative_slope(layers))
        elif len(inputs) > 1:
            output = layer(torch.cat(inputs, 1))
        elif not _can_fuse_norm(layer, inputs[0]):
            output = layer(inputs[0])
        elif type(layer) in _BATCH_NORM_CLASSES:
            output = normalize_batch(layer, inputs[0], _pop_negative_slope(layers))
        else:
            arguments = layer.weight, layer.bias, layer.eps, _pop_negative_slope(layers)
            output = normalize_instances(inputs[0], *arguments, is_inference and is_temporary)
        inputs, is_temporary = [output], isinstance(layer, nn.Conv3d | nn.ConvTranspose3d)
    return inputs[0]


def _can_fuse_norm(layer: Any, input: Tensor) -> bool:
    if type(layer) in _BATCH_NORM_CLASSES and (not layer.training or layer.momentum is None):
        return False
    return (
        type(layer) in _NORM_CLASSES
        and supports_channels_last(layer, input)
        and input.shape[1] == layer.num_features
        and supports_fusion(input)
    )


def _pop_negative_slope(layers: list[Any]) -> float:
    """Remove a leading leaky ReLU from `layers` and return its slope, or return 1."""
    layer = layers[0] if layers else None
    if type(layer) is nn.LeakyReLU:
        return float(layers.pop(0).negative_slope)
    if type(layer) is nn.PReLU and layer.num_parameters == 1 and not torch.is_grad_enabled():
        return float(layers.pop(0).weight)
    return 1.0


def _fold_batch_norm(convolution: nn.Conv3d, layers: list[Any]) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias, which absorb a leading eval-mode batch norm of `layers`."""
    norm = layers[0] if layers else None
    if type(norm) is not nn.BatchNorm3d or norm.training or norm.running_var is None:
        return convolution.weight, convolution.bias
    assert norm.running_mean is not None
    layers.pop(0)
    arguments = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    return fuse_conv_bn_weights(convolution.weight, convolution.bias, *arguments)
