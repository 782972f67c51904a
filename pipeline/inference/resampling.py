"""The interpolation of a network's output on the grid of the prediction, block by block."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.core.geometry import (
    Box,
    Grid,
    Matrix,
    apply_affine,
    compute_covering_box,
    compute_enclosing_box,
    shrink_shape,
)
from pipeline.models.tiling import WindowLayout
from pipeline.transforms.adapters.spacing import SpacingInverse
from pipeline.transforms.resizing import ResizedView

_POSITION_DECIMALS = 6  # Without rounding, a position of 1 + 1e-15 would need the voxel 2.
_POSITION_TOLERANCE = 1e-4  # In voxels.

type ResizedInput = ResizedView | SpacingInverse


class BlockResampler:
    """Resamples tensors from `network_grid` to `output_grid`.

    If the axes of both grids are parallel in any order, one axis is interpolated at a time, which
    is several times faster than gathering eight neighbors. Positions are fractional
    indices of `network_grid`, and an `axis` is one of that grid.

    Args:
        network_grid: The grid of the network's input.
        output_grid: The grid of the prediction.
        resized_input: The view that resized the network's input, if one did. It specifies the
            interpolation along each axis, which is otherwise linear.
    """

    def __init__(
        self, network_grid: Grid, output_grid: Grid, resized_input: ResizedInput | None = None
    ) -> None:
        self._network_grid, self._output_grid = network_grid, output_grid
        integer_map = output_grid.compute_integer_index_map(network_grid)
        exact_map = output_grid.compute_index_map(network_grid)
        self._index_map = exact_map if integer_map is None else integer_map
        # A resampled grid has an integer shape, so it may end slightly before the edge of its
        # source. Its edge values extend by this margin.
        margin = 1.0 if integer_map is None else 0.0
        self._oblique_mode = "bilinear"
        if isinstance(resized_input, SpacingInverse):
            margin *= 1 - 2 * _POSITION_TOLERANCE  # The next voxel outside a crop is background.
            self._oblique_mode = "nearest" if resized_input.is_nearest else "bilinear"
        self._min_position, self._max_positions = -margin, np.add(network_grid.shape, margin - 1)
        linear_map, center = self._index_map[:3, :3], (np.array(output_grid.shape) - 1) / 2
        self._output_axes = max(
            itertools.permutations(range(3)),
            key=lambda axes: abs(linear_map[range(3), axes].prod()),
        )
        self._slopes = linear_map[range(3), self._output_axes]
        oblique_terms = linear_map.copy()
        oblique_terms[range(3), self._output_axes] = 0
        self._is_separable = (np.abs(oblique_terms) @ center).max() < _POSITION_TOLERANCE
        offsets = self._index_map[:3, 3] + oblique_terms @ center
        # For each axis, the positions of the output voxels on a line through the center.
        self._positions = [
            (slope * np.arange(output_grid.shape[output_axis]) + offset).round(_POSITION_DECIMALS)
            for slope, offset, output_axis in zip(
                self._slopes, offsets, self._output_axes, strict=True
            )
        ]
        if resized_input and self._is_separable:
            self._invert_resizing(resized_input)
        self._neighbors: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}

    def split_into_blocks(self, layout: WindowLayout, max_voxels: int) -> list[Box]:
        """Partition the output grid into blocks of at most about `max_voxels` network voxels.

        The blocks are grouped into tiles that end where a window starts, and the tiles have the
        order of the windows. A window's output is therefore consumed as early as possible.
        """
        shape = self._network_grid.shape
        extents = compute_covering_box(
            self._output_grid.box, self._output_grid, self._network_grid
        ).shape
        strides = [
            int(max(np.diff(starts), default=length))
            for starts, length in zip(layout.starts, shape, strict=True)
        ]
        tile_shape = list(strides)
        while 2 * math.prod(map(min, tile_shape, extents)) <= max_voxels and (
            short_axes := [axis for axis in (2, 1, 0) if tile_shape[axis] < extents[axis]]
        ):
            tile_shape[min(short_axes, key=tile_shape.__getitem__)] *= 2
        block_shape = shrink_shape(tuple(map(min, tile_shape, extents)), max_voxels)
        tiles_by_axis = []
        for axis, starts in enumerate(layout.starts):
            step = tile_shape[axis] // strides[axis]
            tiles_by_axis.append(self._split_axis(axis, starts[step::step], block_shape[axis]))
        # Partial sums span the cross-section of the outermost axis, and a row along the innermost.
        axis_order = sorted(range(3), key=lambda axis: -len(tiles_by_axis[axis]))
        indices = [axis_order.index(axis) for axis in np.argsort(self._output_axes)]
        return [
            Box(*zip(*(ranges[index] for index in indices), strict=True))
            for tile in itertools.product(*(tiles_by_axis[axis] for axis in axis_order))
            for ranges in itertools.product(*tile)
        ]

    def find_network_box(self, block: Box) -> Box:
        """Return the network voxels that `block` needs. The box is empty if it needs none."""
        if self._is_separable:
            points = np.array([self._get_positions(axis, block)[[0, -1]] for axis in range(3)]).T
        else:
            points = apply_affine(self._index_map, block.get_corners()).round(_POSITION_DECIMALS)
        if ((points.max(0) < self._min_position) | (points.min(0) > self._max_positions)).any():
            return Box.from_shape((0, 0, 0))
        return compute_enclosing_box(points.clip(0, np.subtract(self._network_grid.shape, 1)))

    def resample_block(self, values: Tensor, box: Box, block: Box, fill_values: Tensor) -> Tensor:
        """Return the c, z, y, x values in `block`.

        Args:
            values: The values in `box`, which may be overwritten. The memory order z, c, y, x is
                the fastest.
            box: The result of `find_network_box` for `block`.
            block: A box of the output grid.
            fill_values: The c, 1, 1, 1 values outside the network's grid.
        """
        if not self._is_separable:
            return self._resample_oblique_block(values, box, block, fill_values)
        # Downsample first. Then start with x, which needs a transposed copy of the values.
        for axis in sorted((2, 1, 0), key=lambda axis: bool(abs(self._slopes[axis]) <= 1)):
            values = self._interpolate_axis(values, axis, box, block)
        for axis in range(3):
            positions = self._get_positions(axis, block)
            is_inside = (positions >= self._min_position) & (positions <= self._max_positions[axis])
            if not is_inside.all():
                planes = values.movedim(axis + 1, 1)
                start = int(is_inside.argmax())
                planes[:, :start] = planes[:, start + int(is_inside.sum()) :] = fill_values
        return values.permute(0, *(np.argsort(self._output_axes) + 1).tolist())

    def _invert_resizing(self, view: ResizedInput) -> None:
        """Use the positions of `view`, if no other transform has interpolated the input.

        Output voxels outside the source of `view`, as after a crop, are mapped beyond the margin.
        """
        to_source = self._output_grid.compute_integer_index_map(view.source.grid)
        to_network = view.grid.compute_integer_index_map(self._network_grid)
        if to_source is None or to_network is None:
            return
        for axis, output_axis in enumerate(self._output_axes):
            view_axis = int(np.abs(to_network[axis, :3]).argmax())
            indices = np.arange(self._output_grid.shape[output_axis])
            indices = to_source[view_axis, output_axis] * indices + to_source[view_axis, 3]
            table = np.r_[-np.inf, view.compute_inverse_positions(view_axis), np.inf]
            positions = table.take(indices.astype(int) + 1, mode="clip").round(_POSITION_DECIMALS)
            positions = to_network[axis, view_axis] * positions + to_network[axis, 3]
            self._positions[axis] = positions.clip(-2, self._network_grid.shape[axis] + 1)

    def _get_positions(self, axis: int, block: Box) -> Matrix:
        output_axis = self._output_axes[axis]
        return np.asarray(self._positions[axis][block.start[output_axis] : block.stop[output_axis]])

    def _split_axis(
        self, axis: int, tile_starts: Sequence[int], block_length: int
    ) -> list[list[tuple[int, int]]]:
        """Return the output index ranges of the blocks of each tile, by ascending position."""
        positions = self._positions[axis]
        indices = np.arange(len(positions))[:: int(np.sign(self._slopes[axis]))]
        # A voxel belongs to the tile of its upper neighbor, so it needs no window of a later tile.
        tile_indices = np.searchsorted(tile_starts, np.ceil(positions[indices]), "right")
        voxel_length = np.linalg.norm(self._index_map[:3, self._output_axes[axis]])
        max_length = math.ceil(block_length / voxel_length) + 1
        return [
            [
                (int(block.min()), int(block.max()) + 1)
                for block in np.array_split(tile, math.ceil(len(tile) / max_length))
            ]
            for tile in np.split(indices, np.flatnonzero(np.diff(tile_indices)) + 1)
        ]

    def _interpolate_axis(self, values: Tensor, axis: int, box: Box, block: Box) -> Tensor:
        positions = self._get_positions(axis, block)
        indices = np.arange(box.start[axis], box.stop[axis])
        if np.array_equal(positions, indices):
            return values
        if np.array_equal(positions, indices[::-1]):
            return values.flip(axis + 1)
        key = axis, block.start[self._output_axes[axis]], len(positions)
        if key not in self._neighbors:  # Each upload would wait for the device.
            fractions, lower = np.modf(positions.clip(indices[0], indices[-1]) - indices[0])
            self._neighbors[key] = (
                values.new_tensor(np.c_[lower, lower + (fractions > 0)], dtype=torch.int32),
                values.new_tensor(np.c_[1 - fractions, fractions]),
            )
        planes = values.transpose(0, 1)
        if axis == 2:  # Slices of the last dimension would be single elements.
            return _blend_slices(planes.mT, 2, *self._neighbors[key]).mT.transpose(0, 1)
        return _blend_slices(planes, 2 * axis, *self._neighbors[key]).transpose(0, 1)

    def _resample_oblique_block(
        self, values: Tensor, box: Box, block: Box, fill_values: Tensor
    ) -> Tensor:
        ranges = (torch.arange(length, device=values.device).float() for length in block.shape)
        z, y, x = torch.meshgrid(*ranges, indexing="ij")
        # Positions relative to `box` are small, so float32 represents them accurately.
        origin = apply_affine(self._index_map, block.start) - box.start
        coordinates, is_inside = [], torch.ones_like(z, dtype=torch.bool)
        for axis, (z_slope, y_slope, x_slope) in enumerate(self._index_map[:3, :3].tolist()):
            positions = z_slope * z + y_slope * y + x_slope * x + float(origin[axis])
            is_inside &= positions >= self._min_position - box.start[axis] - _POSITION_TOLERANCE
            max_position = float(self._max_positions[axis])
            is_inside &= positions <= max_position - box.start[axis] + _POSITION_TOLERANCE
            coordinates.append((2 * positions + 1) / box.shape[axis] - 1)
        sample_points = torch.stack(coordinates[::-1], -1)
        (values,) = nn.functional.grid_sample(
            values[None], sample_points[None], self._oblique_mode, "border", align_corners=False
        )
        return values.where(is_inside, fill_values)


def _blend_slices(tensor: Tensor, dim: int, indices: Tensor, weights: Tensor) -> Tensor:
    """Return weighted sums of slices along `dim`, one for each row of `indices` and `weights`.

    `embedding_bag` does this in one pass. `index_select` and `lerp` take twice as long on a CPU.
    """
    outer_shape, (length, *inner_shape) = tensor.shape[:dim], tensor.shape[dim:]
    rows = tensor.reshape(-1, math.prod(inner_shape)).contiguous()
    offsets = torch.arange(0, len(rows), length, dtype=indices.dtype, device=indices.device)
    sums = nn.functional.embedding_bag(
        (offsets[:, None] + indices.flatten()).view(-1, indices.shape[1]),
        rows,
        mode="sum",
        per_sample_weights=weights.repeat(len(offsets), 1),
    )
    return sums.view(*outer_shape, len(indices), *inner_shape)
