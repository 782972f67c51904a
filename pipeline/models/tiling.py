"""Window layouts for weighted blending, and the differentiable tiling of a network's `Patch`."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.config.model_schema import ModelPatchConfig
from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box, Shape, format_shape
from pipeline.core.windows import compute_window_weights
from pipeline.data import patches
from pipeline.data.loader import squeeze_singleton_axes, unsqueeze_singleton_axes

NetworkOutputs = dict[str, list[Tensor]]
"""Maps a module path, or "" for the return value, to its output and deep-supervision heads."""


class WindowLayout:
    """The overlapping windows that cover a volume, and their blending weights.

    A blended value is the weighted sum of the window outputs, divided by the sum of the weights.
    `Tiling` accumulates the weighted sum in one tensor that has gradients, and
    `SlidingWindowAggregator` accumulates it in cells that it can free or spill to disk.

    Args:
        weights: The positive weight of each voxel of a window.
        starts: The start indices of the windows on each axis.
    """

    def __init__(self, weights: Tensor, starts: Sequence[Sequence[int]]) -> None:
        self.weights, self.starts = weights, starts
        self.window_shape: Shape = tuple(weights.shape)

    def iter_windows(self, box: Box) -> Iterator[Box]:
        """Return the windows that intersect `box`, in lexicographic order of their starts."""
        axes = zip(self.starts, self.window_shape, box.start, box.stop, strict=True)
        starts_by_axis = (
            [start for start in starts if box_start - length < start < box_stop]
            for starts, length, box_start, box_stop in axes
        )
        return map(partial(Box.from_shape, self.window_shape), itertools.product(*starts_by_axis))

    def get_weights(self, window: Box, region: Box) -> Tensor:
        """Return the weights of `window` in `region`, which must be inside it."""
        return self.weights[region.get_relative_slices(window)]

    def sum_weights(self, box: Box) -> Tensor:
        """Return the sum of all windows' weights at each voxel of `box`."""
        weight_sum = self.weights.new_zeros(box.shape)
        for window in self.iter_windows(box):
            region = box & window
            weight_sum[region.get_relative_slices(box)] += self.get_weights(window, region)
        return weight_sum


class Tile(NamedTuple):
    """The outputs of one tile, as a `TileCallback` receives them."""

    outputs: NetworkOutputs
    crop_tensor: Callable[[Tensor], Tensor]
    """Crops a tensor that has the shape of the full patch to this tile."""
    voxel_fraction: float
    """The voxel count of this tile, divided by the total over all tiles."""


TileCallback = Callable[[Tile], NetworkOutputs]
"""Returns the outputs to blend for a tile: its `outputs`, or detached copies of them."""


class _TilePlan(NamedTuple):
    """The tiles of one input shape."""

    windows: list[Box]
    layout: WindowLayout
    weight_sum: Tensor


@dataclass
class Tiling:
    """Runs a network on the tiles of a batch and blends the outputs, preserving gradients."""

    config: ModelPatchConfig
    squeezed_axes: tuple[int, ...]
    """The axes of z, y, x that the batch does not have."""
    # The last plan is cached, so that a step neither copies weights to the device nor traces NumPy.
    _plan: _TilePlan | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def tile_count(self) -> int:
        """The number of tiles in the last call of `run_tiles`."""
        return len(self._plan.windows) if self._plan else 0

    @property
    def singleton_axes(self) -> list[int]:
        """The axes of z, y, x that the network's input does not have."""
        return sorted({*self.squeezed_axes, *patches.get_singleton_axes(self.config)})

    def run_tiles(
        self,
        inputs: Sequence[Tensor],
        network: Callable[[Sequence[Tensor]], NetworkOutputs],
        tile_callback: TileCallback | None,
    ) -> NetworkOutputs:
        """Call `network` on each tile of `inputs`, and return the blended outputs."""
        axes = self.squeezed_axes
        volumes = [unsqueeze_singleton_axes(tensor, axes) for tensor in inputs]
        bounds, device = Box.from_shape(volumes[0].shape[2:]), volumes[0].device
        plan = self._plan
        if (
            plan is None
            or plan.weight_sum.shape != bounds.shape
            or plan.weight_sum.device != device
        ):
            plan = self._plan = self._create_plan(bounds, device)
        windows, layout = plan.windows, plan.layout
        total_voxels = sum((window & bounds).voxel_count for window in windows)
        weighted_sums: NetworkOutputs = {}
        for window in windows:
            region = window & bounds
            tiles = [self._extract_tile(volume, window) for volume in volumes]
            outputs = {
                path: [self._align_head(head, window, region) for head in heads]
                for path, heads in network(tiles).items()
            }
            if tile_callback:
                crop_fn = partial(self._crop_tensor, region)
                outputs = tile_callback(Tile(outputs, crop_fn, region.voxel_count / total_voxels))
            weights = layout.get_weights(window, region)
            for path, heads in outputs.items():
                if path not in weighted_sums:
                    shapes = [(*head.shape[:2], *bounds.shape) for head in heads]
                    weighted_sums[path] = [weights.new_zeros(shape) for shape in shapes]
                for head_sum, head in zip(weighted_sums[path], heads, strict=True):
                    head_sum[region.slices] += (
                        unsqueeze_singleton_axes(head.to(device), axes) * weights
                    )
        return {
            path: [
                squeeze_singleton_axes(head_sum / plan.weight_sum, axes) for head_sum in head_sums
            ]
            for path, head_sums in weighted_sums.items()
        }

    def _create_plan(self, bounds: Box, device: torch.device) -> _TilePlan:
        axes, tile_shape = (
            self.squeezed_axes,
            patches.resolve_patch_shape(self.config, bounds.shape),
        )
        if any(tile_shape[axis] > 1 for axis in axes):
            raise PipelineError(
                f"the network's Patch, {format_shape(tile_shape)}, has an axis that the batch does "
                f"not have. Set patch_size to 1 on the axes {list(axes)}, as in Dataset.Patch."
            )
        starts = patches.compute_grid_starts(self.config, bounds.shape)
        weights = compute_window_weights(tile_shape, self.config.patch_combine or "Mean")
        layout = WindowLayout(torch.from_numpy(weights).to(device), starts)
        return _TilePlan(list(layout.iter_windows(bounds)), layout, layout.sum_weights(bounds))

    def _extract_tile(self, volume: Tensor, window: Box) -> Tensor:
        """Return the network input for `window`, padded where it exceeds `volume`."""
        input_box = patches.add_context_slices(self.config, window)
        region = input_box & Box.from_shape(volume.shape[2:])
        tile = volume[region.slices]
        if region != input_box:
            pad_value: float | Tensor | None = self.config.pad_value
            if pad_value is None:
                pad_value = volume.detach().amin((2, 3, 4), keepdim=True)
            padded_tile = volume.new_zeros(*volume.shape[:2], *input_box.shape) + pad_value
            padded_tile[region.get_relative_slices(input_box)] = tile
            tile = padded_tile
        return squeeze_singleton_axes(
            tile.reshape(len(tile), -1, *window.shape), self.singleton_axes
        )

    def _crop_tensor(self, region: Box, tensor: Tensor) -> Tensor:
        volume = unsqueeze_singleton_axes(tensor, self.squeezed_axes)
        return squeeze_singleton_axes(volume[region.slices], self.squeezed_axes)

    def _align_head(self, head: Tensor, window: Box, region: Box) -> Tensor:
        """Upsample a low-resolution head to the shape of `window`, and crop it to `region`."""
        if head.ndim + len(self.singleton_axes) != 5:
            raise PipelineError(
                f"a tile's output has the shape {format_shape(head.shape)}, which cannot be "
                "blended: expected a batch axis, a channel axis and the tile's spatial axes"
            )
        head = unsqueeze_singleton_axes(head, self.singleton_axes)
        if math.prod(head.shape[2:]) != window.voxel_count:
            head = nn.functional.interpolate(head, window.shape, mode="nearest-exact")
        return squeeze_singleton_axes(head[region.get_relative_slices(window)], self.squeezed_axes)


def detach_outputs(outputs: NetworkOutputs) -> NetworkOutputs:
    """Return `outputs` with every head detached from the autograd graph."""
    return {path: [head.detach() for head in heads] for path, heads in outputs.items()}
