"""The size, the positions and the weights of the windows that a member predicts in one case."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pipeline.core.geometry import Box, Shape
from pipeline.core.statistics import Array
from pipeline.core.windows import (
    compute_nnunet_weights,
    compute_ramp_weights,
    compute_window_starts,
    compute_window_weights,
)
from pipeline.inference.foreground import CellMap
from pipeline.models.model_file import WindowConvention, WindowSettings
from pipeline.models.tiling import WindowLayout

FIRST_PASS_SETTINGS = WindowSettings(overlap=[0, 0, 0])
"""The windows of the pass that locates the foreground: the fewest patches that cover a case."""


@dataclass(frozen=True)
class ManualWindows:
    """The values of `--window` and `--overlap`, which replace the windows of a member."""

    size: Sequence[int] | None = None
    """The z, y, x size of a window. None is the training patch."""
    overlap: float = 0.5
    convention: WindowConvention = "monai"
    """The tool whose positions and Gaussian weights the windows have."""


type WindowSpec = ManualWindows | WindowSettings


def select_window_spec(manual: ManualWindows | None, stored: WindowSettings | None) -> WindowSpec:
    """Return the windows of a member. Manual windows retain nnU-Net's positions and weights."""
    if manual and stored and stored.convention == "nnunet":
        return replace(manual, convention=stored.convention)
    return manual or stored or ManualWindows()


@dataclass(frozen=True)
class WindowPlan:
    """The windows of one case, without their weights. It allocates nothing on a device."""

    window_shape: Shape
    starts: Sequence[Sequence[int]]
    """The start indices of the windows on each axis."""
    compute_weights: Callable[[Shape], Array]
    """Returns the blending weights for `window_shape`."""
    preserves_blend: bool = False
    """Whether every window that intersects the foreground runs, and not only the nearest ones."""

    def list_windows(self, foreground: CellMap | None = None) -> list[Box]:
        """Return the windows, or only those that the cells of `foreground` need."""
        is_selected = self._select_windows(foreground).ravel()
        starts = itertools.compress(itertools.product(*self.starts), is_selected)
        return [Box.from_shape(self.window_shape, start) for start in starts]

    def count_voxels(self, foreground: CellMap | None = None) -> int:
        """Return the number of voxels that pass through the network."""
        return int(self._select_windows(foreground).sum()) * math.prod(self.window_shape)

    def create_layout(self, foreground: CellMap | None, device: torch.device) -> WindowLayout:
        """Return the windows with their weights, limited to the surroundings of `foreground`."""
        weight_tensor = torch.from_numpy(self.compute_weights(self.window_shape)).to(device)
        if foreground is None:
            return WindowLayout(weight_tensor, self.starts)
        windows, mask = self.list_windows(foreground), foreground.dilate_mask()
        return _MaskedLayout(weight_tensor, self.starts, windows, mask)

    def _select_windows(self, foreground: CellMap | None) -> Array:
        """Return a flag for each window, indexed by its position on each axis."""
        if foreground is None:
            return np.ones([len(starts) for starts in self.starts], bool)
        list_ranges = _list_extents if self.preserves_blend else _list_cores
        return foreground.intersect_boxes(map(list_ranges, self.starts, self.window_shape))


def plan_windows(spec: WindowSpec, shape: Shape, patch_shape: Shape) -> WindowPlan:
    """Return the windows that cover a transformed case of `shape`."""
    if isinstance(spec, ManualWindows):
        window_shape = tuple(spec.size or patch_shape)
        return _plan_fixed_windows(spec.convention, shape, window_shape, [spec.overlap] * 3)
    if spec.overlap is None:
        # A first pass marks only the labels, whereas a body mask has a wide margin around most.
        plan = plan_windows(ManualWindows(), shape, patch_shape)
        return replace(plan, preserves_blend=spec.has_first_pass)
    if spec.convention != "pipeline":
        plan = _plan_fixed_windows(spec.convention, shape, patch_shape, spec.overlap)
        compute_constant_weights = partial(compute_window_weights, mode="Mean")
        return plan if spec.is_blended else replace(plan, compute_weights=compute_constant_weights)
    overlaps = [round(n * fraction) for n, fraction in zip(patch_shape, spec.overlap, strict=True)]
    max_voxels = max(spec.max_voxels, math.prod(patch_shape))
    axis_options = map(_list_axis_options, shape, patch_shape, overlaps, spec.size_multiples)
    options = (tuple(zip(*axes, strict=True)) for axes in itertools.product(*axis_options))
    window_shape, counts = min(
        (option for option in options if math.prod(option[0]) <= max_voxels),
        key=lambda option: math.prod(option[0]) * math.prod(option[1]),
    )
    starts = list(map(_space_evenly, shape, window_shape, counts))
    compute_weights = partial(compute_ramp_weights, overlaps=overlaps, is_blended=spec.is_blended)
    return WindowPlan(window_shape, starts, compute_weights)


def _plan_fixed_windows(
    convention: WindowConvention, shape: Shape, window_shape: Shape, overlaps: Sequence[float]
) -> WindowPlan:
    """Return windows of `window_shape` with the positions and Gaussian weights of another tool."""
    strides = [
        max(1, length * (1 - overlap))
        for length, overlap in zip(window_shape, overlaps, strict=True)
    ]
    axes = zip(shape, window_shape, strides, strict=True)
    if convention == "nnunet":
        starts = [
            _space_evenly(extent, length, 1 + max(0, math.ceil((extent - length) / stride)))
            for extent, length, stride in axes
        ]
        return WindowPlan(window_shape, starts, compute_nnunet_weights)
    starts = [
        compute_window_starts(extent, length, int(stride), clamp_last=True)
        for extent, length, stride in axes
    ]
    return WindowPlan(window_shape, starts, partial(compute_window_weights, mode="Gaussian"))


class _MaskedLayout(WindowLayout):
    """A layout that has only `windows`, and whose weights are 0 outside `mask`."""

    def __init__(
        self, weights: Tensor, starts: Sequence[Sequence[int]], windows: list[Box], mask: CellMap
    ) -> None:
        super().__init__(weights, starts)
        self._windows, self._mask = set(windows), mask

    def iter_windows(self, box: Box) -> Iterator[Box]:
        return filter(self._windows.__contains__, super().iter_windows(box))

    def sum_weights(self, box: Box) -> Tensor:
        mask = torch.from_numpy(self._mask.read_voxels(box))
        return super().sum_weights(box).mul_(mask.to(self.weights.device, non_blocking=True))


def _list_axis_options(
    extent: int, patch_length: int, overlap: int, multiple: int
) -> list[tuple[int, int]]:
    """Return each useful window length on one axis, with the number of windows that it needs."""
    max_length = max(patch_length, extent + multiple - 1) if multiple else patch_length
    lengths_by_count: dict[int, int] = {}
    for length in range(patch_length, max_length + 1, max(1, multiple)):
        window_count = max(1, math.ceil((extent - overlap) / (length - overlap)))
        lengths_by_count.setdefault(window_count, length)
    return [(length, count) for count, length in lengths_by_count.items()]


def _space_evenly(extent: int, length: int, count: int) -> Sequence[int]:
    if count == 1:
        return compute_window_starts(extent, length, None)
    return list(np.linspace(0, extent - length, count).round().astype(int).tolist())


def _list_extents(starts: Sequence[int], length: int) -> list[tuple[int, int]]:
    return [(start, start + length) for start in starts]


def _list_cores(starts: Sequence[int], length: int) -> list[tuple[int, int]]:
    """Return, for each window, the range of indices whose nearest window it is."""
    midpoints = [(first + second + length) // 2 for first, second in itertools.pairwise(starts)]
    return list(itertools.pairwise([0, *midpoints, starts[-1] + length]))
