"""The network of models that are imported from nnU-Net.

Exported bundles contain a copy of this module, so it imports only torch and MONAI.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from monai.networks.blocks import Convolution
from monai.networks.layers.factories import Conv, Pool
from monai.networks.layers.utils import get_act_layer
from torch import Tensor, nn

_NEGATIVE_SLOPE = 0.01


class NnUNet(nn.Module):
    """A U-Net that computes the function of nnU-Net's `PlainConvUNet` or `ResidualEncoderUNet`.

    Every list and every `ModuleList` is ordered from the finest level to the coarsest.

    Args:
        spatial_dims: The number of spatial axes.
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        filters: The number of channels at each level.
        kernel_size: The kernel size at each level, for all axes or for each.
        strides: The stride of each level relative to the previous one. The first must be 1.
        encoder_depths: The number of convolutions, or of residual blocks, at each level.
        decoder_depths: The number of convolutions at each level but the coarsest.
        residual_encoder: Whether the encoder is one convolution followed by residual blocks.
        norm_name: The normalization, as MONAI's networks name it.
        act_name: The activation, as MONAI's networks name it.
        bias: Whether the convolutions have a bias. The heads always have one.
        deep_supr_num: The number of coarser outputs that follow the main one in training.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        filters: Sequence[int],
        kernel_size: Sequence[int | Sequence[int]],
        strides: Sequence[int | Sequence[int]],
        encoder_depths: Sequence[int],
        decoder_depths: Sequence[int],
        residual_encoder: bool = False,
        norm_name: Any = ("instance", {"affine": True}),
        act_name: Any = ("leakyrelu", {"inplace": True}),
        bias: bool = True,
        deep_supr_num: int = 0,
    ) -> None:
        super().__init__()
        level_count = len(filters)
        lengths = {len(kernel_size), len(strides), len(encoder_depths), len(decoder_depths) + 1}
        if level_count < 2 or lengths != {level_count}:
            raise ValueError(
                "filters, kernel_size, strides and encoder_depths must have one entry for each of "
                "at least 2 levels, and decoder_depths must have one entry fewer"
            )
        if min(*encoder_depths, *decoder_depths) < 1:
            raise ValueError(f"depths must be positive, got {encoder_depths} and {decoder_depths}")
        if not 0 <= deep_supr_num <= level_count - 2:
            raise ValueError(f"deep_supr_num is {deep_supr_num}; expected 0 to {level_count - 2}")
        self.encoder, self.upsamplers = nn.ModuleList(), nn.ModuleList()
        self.decoder = nn.ModuleList()
        channel_count = in_channels
        for index, width in enumerate(filters):
            arguments: dict[str, Any] = {
                "out_channels": width,
                "kernel_size": kernel_size[index],
                "act": act_name,
                "norm": norm_name,
                "bias": bias,
            }
            create_layer = partial(Convolution, spatial_dims, **arguments)
            level = nn.Sequential()
            create_block: Callable[..., nn.Module] = create_layer
            if residual_encoder:
                create_block = partial(_ResidualBlock, create_layer, act_name)
                if not index:
                    level.append(create_layer(in_channels=channel_count))
                    channel_count = width
            level.append(create_block(channel_count, strides=strides[index]))
            level.extend(create_block(width) for _ in range(encoder_depths[index] - 1))
            self.encoder.append(level)
            channel_count = width
            if index + 1 < level_count:
                stride, upsampler_class = strides[index + 1], Conv[Conv.CONVTRANS, spatial_dims]
                self.upsamplers.append(
                    upsampler_class(filters[index + 1], width, stride, stride, bias=bias)
                )
                layers = nn.ModuleList([SkipConvolution(spatial_dims, 2 * width, **arguments)])
                layers.extend(
                    create_layer(in_channels=width) for _ in range(decoder_depths[index] - 1)
                )
                self.decoder.append(layers)
        self.heads = nn.ModuleList(
            Conv[Conv.CONV, spatial_dims](width, out_channels, kernel_size=1)
            for width in filters[: 1 + deep_supr_num]
        )
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_normal_(parameter, a=_NEGATIVE_SLOPE)

    def forward(self, input: Tensor) -> Tensor | list[Tensor]:
        """Return the logits. With deep supervision in training, return a list, finest first."""
        features, skips = input, []
        for level in self.encoder:
            skips.append(features := level(features))
        skips.pop()
        head_count = len(self.heads) if self.training else 1
        outputs: list[Tensor] = []
        for index in reversed(range(len(self.decoder))):
            # A Sequential would keep its inputs alive until its last layer returns.
            first_layer, *other_layers = self.decoder[index].children()
            features = self.upsamplers[index](features)
            features = first_layer(features, skips.pop())
            for layer in other_layers:
                features = layer(features)
            if index < head_count:
                outputs.insert(0, self.heads[index](features))
        return outputs if head_count > 1 else outputs[0]


class SkipConvolution(Convolution):
    """A convolution of the concatenation of two inputs, which a fused kernel need not compute."""

    def forward(self, input: Tensor, skip: Tensor) -> Any:  # type: ignore[override]
        return super().forward(torch.cat([input, skip], 1))  # type: ignore[no-untyped-call]


class _ResidualBlock(nn.Module):
    """Two convolutions, and a shortcut that pools and projects its input to their output shape."""

    def __init__(
        self,
        create_layer: Callable[..., Convolution],
        act_name: Any,
        in_channels: int,
        strides: int | Sequence[int] = 1,
    ) -> None:
        super().__init__()
        self.conv1 = create_layer(in_channels, strides=strides)
        self.conv2 = create_layer(self.conv1.out_channels, act=None)
        self.pool: nn.Module = nn.Identity()
        self.projection: nn.Module = nn.Identity()
        if (strides if isinstance(strides, int) else max(strides)) > 1:
            self.pool = Pool[Pool.AVG, self.conv1.spatial_dims](strides)
        if in_channels != self.conv1.out_channels:
            self.projection = create_layer(in_channels, kernel_size=1, act=None, bias=False)
        self.activation = get_act_layer(act_name)

    def forward(self, input: Tensor) -> Any:
        return self.activation(self.conv2(self.conv1(input)) + self.projection(self.pool(input)))
