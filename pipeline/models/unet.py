"""The segmentation network that `init` plans for short and for very long runs.

Exported bundles contain a copy of this module, so it imports only torch and MONAI.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from monai.networks.blocks import Convolution
from monai.networks.layers.factories import Conv
from torch import Tensor, nn

_NEGATIVE_SLOPE = 0.01


class ResidualUNet(nn.Module):
    """A U-Net with residual blocks in its encoder, and one convolution per level in its decoder.

    With the defaults, a step has about half the operations of a `DynUNet` with the same filters.

    Args:
        spatial_dims: The number of spatial axes.
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        filters: The number of channels at each level.
        kernel_size: The kernel size at each level, for all axes or for each.
        strides: The stride of each level relative to the previous one. The first must be 1.
        block_counts: The number of residual blocks that follow the first convolution of each level.
            The default is one.
        block_depth: The number of convolutions in a residual block.
        concatenate_skips: Whether the decoder concatenates a skip connection instead of adding it.
        norm_name: The normalization, as MONAI's networks name it.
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
        block_counts: Sequence[int] | None = None,
        block_depth: int = 1,
        concatenate_skips: bool = False,
        norm_name: Any = "batch",
        deep_supr_num: int = 0,
    ) -> None:
        super().__init__()
        level_count = len(filters)
        block_counts = [1] * level_count if block_counts is None else block_counts
        if level_count < 2 or {*map(len, (kernel_size, strides, block_counts))} != {level_count}:
            raise ValueError(
                "filters, kernel_size, strides and block_counts must have one entry for each of at "
                "least 2 levels"
            )
        if min(block_counts) < 0 or block_depth < 1:
            raise ValueError(f"{block_counts=} must be at least 0, and {block_depth=} at least 1")
        if not 0 <= deep_supr_num <= level_count - 2:
            raise ValueError(f"deep_supr_num is {deep_supr_num}; expected 0 to {level_count - 2}")
        self.concatenate_skips = concatenate_skips
        self.encoder, self.upsamplers = nn.ModuleList(), nn.ModuleList()
        self.decoder = nn.ModuleList()
        for index, width in enumerate(filters):
            create_layer = partial(
                Convolution,
                spatial_dims,
                out_channels=width,
                kernel_size=kernel_size[index],
                act=("leakyrelu", {"negative_slope": _NEGATIVE_SLOPE, "inplace": True}),
                norm=norm_name,
                bias=False,
            )
            previous_width = filters[index - 1] if index else in_channels
            level = nn.Sequential(create_layer(previous_width, strides=strides[index]))
            for _ in range(block_counts[index]):
                level.append(_ResidualBlock(*(create_layer(width) for _ in range(block_depth))))
            self.encoder.append(level)
            if index + 1 < level_count:
                stride, upsampler_class = strides[index + 1], Conv[Conv.CONVTRANS, spatial_dims]
                self.upsamplers.append(
                    upsampler_class(filters[index + 1], width, stride, stride, bias=False)
                )
                self.decoder.append(create_layer(2 * width if concatenate_skips else width))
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
            features = self._merge_skip(self.upsamplers[index](features), skips.pop())
            features = self.decoder[index](features)
            if index < head_count:
                outputs.insert(0, self.heads[index](features))
        return outputs if head_count > 1 else outputs[0]

    def _merge_skip(self, features: Tensor, skip: Tensor) -> Tensor:
        return torch.cat([features, skip], 1) if self.concatenate_skips else features + skip


class _ResidualBlock(nn.Sequential):
    def forward(self, input: Tensor) -> Any:
        return input + super().forward(input)  # type: ignore[no-untyped-call]
