"""The networks that can be planned, each with a model of its cost."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from pipeline.config.model_schema import get_class_name
from pipeline.config.yaml_text import CommentedValue, collapse_equal_values
from pipeline.core.geometry import Shape
from pipeline.models.network import Network
from pipeline.planning.budget import MIN_BATCH_SIZE

_MAX_FILTERS_2D, _MAX_FILTERS_3D = 512, 320
# On a few small patches, the optimizer's update of wider levels would dominate a step.
_MAX_SLICE_WIDTH_RATIO = 6
_LOSS_TENSOR_COUNT = 8  # The tensors with the size of the logits that a step retains.
_PARAMETER_COPIES = 5  # weights, gradient, momentum, EMA and validation copy
# The backward pass also holds gradients and workspaces, in addition to the saved tensors.
_ACTIVATION_MEMORY_FACTOR = 1.5
# Instance normalization is used if the patch reaches this voxel count or this fraction of a case.
_INSTANCE_NORM_VOXELS, _INSTANCE_NORM_FRACTION = 64**3, 1 / 3
_DEEP_SUPERVISION_MIN_LEVELS = 5
# These are the residual blocks at each level of nnU-Net's ResEnc presets (Isensee et al. 2024).
_DEEP_ENCODER_BLOCK_COUNTS = 1, 3, 4, 6, 6, 6, 6


class UNetLevel(NamedTuple):
    """One resolution level of a U-Net. Its stride is relative to the previous level."""

    stride: Shape
    kernel: Shape


@dataclass(frozen=True)
class NetworkSpec(ABC):
    """The size of a network and of its input batch, with a model of their cost."""

    patch_shape: Shape
    """The patch shape without the singleton axis of 2D data."""
    levels: Sequence[UNetLevel]
    width: int
    """The number of filters at the first level."""
    in_channels: int
    out_channels: int
    batch_size: int = MIN_BATCH_SIZE

    classpath: ClassVar[str]
    min_feature_map_extent: ClassVar[int]
    is_first_layer_strided: ClassVar[bool]
    is_segmentation: ClassVar[bool] = True
    widths: ClassVar[tuple[int, ...]] = 48, 32, 24, 16, 8
    """The candidates for `width`. Tensor cores and SIMD registers need multiples of 8."""
    level_tensor_count: ClassVar[int] = 14
    """The number of tensors with the size of a level's output that a step retains."""
    patch_voxels_factor: ClassVar[float] = 1
    """The multiplier of the budget's patch size."""
    step_flops_factor: ClassVar[float] = 1
    """The multiplier of the budget's cost of a step."""
    learning_rate_factor: ClassVar[float] = 1
    foreground_fraction: ClassVar[float] = 0.5
    """The fraction of a segmentation's patches that are sampled on a label."""

    @abstractmethod
    def build_arguments(self, patch_fraction: float) -> dict[str, Any]:
        """Return the constructor arguments for a patch that covers `patch_fraction` of a case."""

    @abstractmethod
    def _iter_convolutions(self) -> Iterator[tuple[int, int]]:
        """Yield each convolution's parameter count and the number of voxels it is applied at."""

    @property
    def class_name(self) -> str:
        return self.classpath.partition(":")[2]

    @property
    def step_flops(self) -> int:
        """The FLOPs of a forward pass and a backward pass, which has twice the cost."""
        return 6 * self.batch_size * sum(map(math.prod, self._iter_convolutions()))

    @property
    def parameter_count(self) -> int:
        return sum(parameter_count for parameter_count, _ in self._iter_convolutions())

    def estimate_memory(self, use_autocast: bool) -> int:
        """Return the peak memory of a training step in bytes."""
        voxels = self._level_voxels
        feature_map_voxels = [*voxels[1:], voxels[-1]] if self.is_first_layer_strided else voxels
        feature_count = sum(map(operator.mul, self._filters, feature_map_voxels))
        return estimate_step_memory(self, self.level_tensor_count * feature_count, use_autocast)

    @property
    def _max_filters(self) -> int:
        return _MAX_FILTERS_3D if len(self.patch_shape) == 3 else _MAX_FILTERS_2D

    @cached_property
    def _filters(self) -> list[int]:
        return [min(self.width << index, self._max_filters) for index in range(len(self.levels))]

    @cached_property
    def _level_voxels(self) -> list[int]:
        total_strides = np.cumprod([math.prod(level.stride) for level in self.levels]).tolist()
        return [math.prod(self.patch_shape) // stride for stride in total_strides]

    @property
    def _strides(self) -> list[Any]:
        return [collapse_equal_values(level.stride) for level in self.levels]


def estimate_step_memory(spec: "PlannedNetwork", feature_count: int, use_autocast: bool) -> int:
    """Return the peak bytes of a step that retains `feature_count` activations for each patch."""
    channel_count = 2 * spec.in_channels + _LOSS_TENSOR_COUNT * spec.out_channels
    feature_bytes = feature_count * (2 if use_autocast else 4)
    sample_bytes = feature_bytes + 4 * channel_count * math.prod(spec.patch_shape)
    return spec.batch_size * sample_bytes + 4 * _PARAMETER_COPIES * spec.parameter_count


class SegmentationSpec(NetworkSpec):
    """A U-Net whose first level has the resolution of the patch."""

    min_feature_map_extent = 4
    is_first_layer_strided = False

    def build_arguments(self, patch_fraction: float) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "filters": self._filters,
            "kernel_size": [collapse_equal_values(level.kernel) for level in self.levels],
            "strides": self._strides,
            "norm_name": ["instance", {"affine": True}],
        }
        is_small_patch = math.prod(self.patch_shape) < _INSTANCE_NORM_VOXELS
        if is_small_patch and patch_fraction < _INSTANCE_NORM_FRACTION:
            arguments["norm_name"] = CommentedValue("batch", "too small a patch for instance norm")
        return arguments


class DynUNetSpec(SegmentationSpec):
    """The architecture of nnU-Net."""

    classpath = "monai.networks.nets:DynUNet"

    def build_arguments(self, patch_fraction: float) -> dict[str, Any]:
        arguments = super().build_arguments(patch_fraction)
        arguments["upsample_kernel_size"] = self._strides[1:]
        if len(self.levels) >= _DEEP_SUPERVISION_MIN_LEVELS:
            arguments |= {"deep_supervision": True, "deep_supr_num": 2, "deep_supr_output": "list"}
        return arguments

    def _iter_convolutions(self) -> Iterator[tuple[int, int]]:
        channels, voxels = [self.in_channels, *self._filters], self._level_voxels
        for index, level in enumerate(self.levels):
            in_filters, out_filters = channels[index : index + 2]
            kernel_voxels = math.prod(level.kernel)
            yield kernel_voxels * (in_filters + out_filters) * out_filters, voxels[index]
            if index:  # The decoder block uses the kernel of the lower-resolution level.
                yield math.prod(level.stride) * out_filters * in_filters, voxels[index]
                yield kernel_voxels * 3 * in_filters**2, voxels[index - 1]
        yield self._filters[0] * self.out_channels, voxels[0]


class ResidualUNetSpec(SegmentationSpec):
    """A configuration of `ResidualUNet`."""

    classpath = "pipeline.models.unet:ResidualUNet"
    block_depth: ClassVar[int] = 1
    concatenate_skips: ClassVar[bool] = False

    @property
    @abstractmethod
    def _block_counts(self) -> list[int]:
        """The number of residual blocks at each level."""

    def build_arguments(self, patch_fraction: float) -> dict[str, Any]:
        return super().build_arguments(patch_fraction) | {"block_counts": self._block_counts}

    def _iter_convolutions(self) -> Iterator[tuple[int, int]]:
        channels, voxels = [self.in_channels, *self._filters], self._level_voxels
        for index, level in enumerate(self.levels):
            in_filters, out_filters = channels[index : index + 2]
            kernel_voxels = math.prod(level.kernel)
            residual_filters = self.block_depth * self._block_counts[index] * out_filters
            yield kernel_voxels * (in_filters + residual_filters) * out_filters, voxels[index]
            if index:
                yield math.prod(level.stride) * out_filters * in_filters, voxels[index]
            if index + 1 < len(self.levels):
                decoder_filters = 2 * out_filters if self.concatenate_skips else out_filters
                yield kernel_voxels * decoder_filters * out_filters, voxels[index]
        yield self._filters[0] * self.out_channels, voxels[0]


class CompactUNetSpec(ResidualUNetSpec):
    """The network for short runs. It has fewer operations per voxel, and so a larger patch."""

    min_feature_map_extent = 5
    patch_voxels_factor = 1.25
    learning_rate_factor = 2.0
    foreground_fraction = 0.8

    @property
    def _block_counts(self) -> list[int]:
        """The last level has a second block in place of a decoder's convolution."""
        return [1] * (len(self.levels) - 1) + [2]


@dataclass(frozen=True)
class SliceUNetSpec(CompactUNetSpec):
    """The 2D network for thick slices in short runs. It has more patches and more steps."""

    batch_size: int = 6

    min_feature_map_extent = 4
    patch_voxels_factor = 0.25
    step_flops_factor = 0.33
    learning_rate_factor = 1.6

    @property
    def _max_filters(self) -> int:
        return _MAX_SLICE_WIDTH_RATIO * self.width


class DeepEncoderUNetSpec(ResidualUNetSpec):
    """The network for long runs, with the depth and the width of nnU-Net's ResEnc presets."""

    widths = (32,)
    block_depth = 2
    concatenate_skips = True
    level_tensor_count = 22
    patch_voxels_factor = 0.7

    @property
    def _block_counts(self) -> list[int]:
        return list(_DEEP_ENCODER_BLOCK_COUNTS[: len(self.levels)])

    def build_arguments(self, patch_fraction: float) -> dict[str, Any]:
        arguments = super().build_arguments(patch_fraction)
        arguments |= {"block_depth": self.block_depth, "concatenate_skips": self.concatenate_skips}
        if len(self.levels) >= _DEEP_SUPERVISION_MIN_LEVELS:
            arguments["deep_supr_num"] = 2
        return arguments


class UNetSpec(NetworkSpec):
    """The network for synthesis. Unlike DynUNet it has biases, so it works without normalization.

    Its first layer is strided, which offsets the cost of the larger patch that a scan needs at its
    original spacing.
    """

    classpath = "monai.networks.nets:UNet"
    min_feature_map_extent = 8
    is_first_layer_strided = True
    is_segmentation = False
    patch_voxels_factor = 3
    learning_rate_factor = 0.5

    def build_arguments(self, patch_fraction: float) -> dict[str, Any]:
        return {
            "channels": self._filters,
            "strides": self._strides[1:],
            "num_res_units": 2,
            "norm": CommentedValue(None, "normalization would discard the absolute intensity"),
        }

    def _iter_convolutions(self) -> Iterator[tuple[int, int]]:
        *filters, bottleneck_width = self._filters
        kernel_voxels, voxels = 3 ** len(self.patch_shape), self._level_voxels
        for index, width in enumerate(filters):
            in_channels = filters[index - 1] if index else self.in_channels
            out_channels = filters[index - 1] if index else self.out_channels
            skip_channels = width + (bottleneck_width if index == len(filters) - 1 else width)
            channel_pairs = (2 * in_channels + width) * width + skip_channels * out_channels
            yield kernel_voxels * channel_pairs, voxels[index + 1]
            yield kernel_voxels * out_channels**2, voxels[index]
        yield kernel_voxels * (filters[-1] + bottleneck_width) * bottleneck_width, voxels[-1]
        if filters[-1] != bottleneck_width:  # The residual connection is a 1x1 convolution.
            yield filters[-1] * bottleneck_width, voxels[-1]


class NetworkCost(NamedTuple):
    """The properties of a network that are measured in a forward pass on one patch."""

    flops: int
    saved_element_count: int
    """The total size of the tensors that the backward pass requires, without the parameters."""
    parameter_count: int
    has_batch_norm: bool
    module_names: list[str]
    """The children of the network that have parameters."""


@dataclass(frozen=True)
class PretrainedSpec:
    """The network of a source model and its input batch, with the interface of a `NetworkSpec`."""

    classpath: str
    arguments: Mapping[str, Any]
    patch_shape: Shape
    """The patch shape without its singleton axes."""
    input_channel_counts: Sequence[int]
    out_channels: int
    is_segmentation: bool
    cost: NetworkCost
    build_network: Callable[[torch.device, bool], Network] = field(repr=False)
    """Returns the network on a device, with or without autocast."""
    batch_size: int = 1
    foreground_fraction: float = 0.5

    def build_arguments(self, patch_fraction: float) -> dict[str, Any]:
        return dict(self.arguments)

    @property
    def class_name(self) -> str:
        return get_class_name(self.classpath)

    @property
    def in_channels(self) -> int:
        return sum(self.input_channel_counts)

    @property
    def step_flops(self) -> int:
        return 3 * self.batch_size * max(1, self.cost.flops)

    @property
    def parameter_count(self) -> int:
        return self.cost.parameter_count

    def estimate_memory(self, use_autocast: bool) -> int:
        """Return the peak memory of a training step in bytes."""
        feature_count = round(_ACTIVATION_MEMORY_FACTOR * self.cost.saved_element_count)
        return estimate_step_memory(self, feature_count, use_autocast)


type PlannedNetwork = NetworkSpec | PretrainedSpec
