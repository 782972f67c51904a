"""The selection of the patch shape, the network's size and the batch size for a compute budget."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Matrix, Shape
from pipeline.core.units import format_bytes
from pipeline.planning.budget import ComputeBudget
from pipeline.planning.network_specs import DynUNetSpec, NetworkSpec, UNetLevel
from pipeline.planning.spacing import TargetGeometry

_MIN_LEVELS = 3  # DynUNet requires at least 3 levels.
_MAX_LEVELS_2D, _MAX_LEVELS_3D = 7, 6
_DEFAULT_WIDTH = 32
# Patch sizes are discrete, so the nearest size may exceed the target by up to this factor.
_PATCH_VOXELS_TOLERANCE = 1.25
_MIN_PATCH_EXTENT, _MAX_PATCH_VOXELS = 16, 192**3
_MAX_BATCH_SIZE, _MAX_BATCH_FRACTION = 64, 0.05  # The fraction refers to the voxels of all cases.


def plan_network(
    spec_class: type[NetworkSpec],
    geometry: TargetGeometry,
    budget: ComputeBudget,
    channel_counts: tuple[int, int],
    case_count: int,
) -> NetworkSpec:
    """Select the largest patch, then width, then batch size that the time and the memory allow.

    Args:
        spec_class: The architecture.
        geometry: The geometry of the median case.
        budget: The device and the training time.
        channel_counts: The numbers of input and output channels.
        case_count: The number of cases, which limits the batch size.

    Raises:
        PipelineError: If the smallest network exceeds the device's memory.
    """
    hardware, axes = budget.hardware, geometry.spatial_axes
    step_flops = spec_class.step_flops_factor * budget.step_flops

    def is_within_memory(spec: NetworkSpec) -> bool:
        return spec.estimate_memory(hardware.use_autocast) <= hardware.memory_bytes

    shape, spacing = geometry.shape[axes], geometry.spacing[axes]
    min_extent, widths = spec_class.min_feature_map_extent, spec_class.widths
    max_voxels = min(spec_class.patch_voxels_factor * budget.patch_voxels, _MAX_PATCH_VOXELS)
    for patch_shape, levels in _iter_patches(shape, spacing, max_voxels, min_extent):
        specs = [spec_class(patch_shape, levels, width, *channel_counts) for width in widths]
        flop_errors = [abs(math.log(spec.step_flops / step_flops)) for spec in specs]
        specs = specs[flop_errors.index(min(flop_errors)) :]
        # If memory is insufficient, shrink the patch before reducing the default width.
        if is_within_memory(next(spec for spec in specs if spec.width <= _DEFAULT_WIDTH)):
            break
    if (network := next(filter(is_within_memory, specs), None)) is None:
        min_memory = format_bytes(specs[-1].estimate_memory(hardware.use_autocast))
        raise PipelineError(f"not enough memory on {hardware.name}: the minimum is {min_memory}")
    max_batch_size = compute_max_batch_size(case_count * shape.prod() / math.prod(patch_shape))
    for batch_size in range(max_batch_size, network.batch_size, -1):
        spec = replace(network, batch_size=batch_size)
        if spec.step_flops <= step_flops and is_within_memory(spec):
            return spec
    return network


def compute_max_batch_size(patch_count: float) -> int:
    """Return the largest useful batch for a dataset with the voxels of `patch_count` patches."""
    return int(min(_MAX_BATCH_SIZE, _MAX_BATCH_FRACTION * patch_count))


def create_reference_network(patch_extent: int, width: int) -> NetworkSpec:
    """Return a segmentation network for cubic patches, on which a device is timed."""
    levels = _plan_levels(np.full(3, patch_extent), np.ones(3), DynUNetSpec.min_feature_map_extent)
    return DynUNetSpec((patch_extent,) * 3, levels, width, in_channels=1, out_channels=3)


def _iter_patches(
    shape: Matrix, spacing: Matrix, max_voxels: float, min_feature_map_extent: int
) -> Iterator[tuple[Shape, list[UNetLevel]]]:
    """Yield decreasing patch shapes within `max_voxels`, with the aspect ratio of the case.

    For an elongated or thin case, the ratio is that of its intersection with a cube, limited to
    8 times `max_voxels`.
    """
    cube_extent = (shape * spacing).max()
    while (initial_shape := np.minimum(shape, cube_extent / spacing)).prod() > 8 * max_voxels:
        cube_extent *= 0.98
    min_shape = np.minimum(shape, _MIN_PATCH_EXTENT * spacing.min() / spacing).clip(min=2)
    previous_shape = None
    for iteration in itertools.count():
        target_shape = np.maximum(min_shape, initial_shape * 0.98**iteration)
        levels = _plan_levels(target_shape, spacing, min_feature_map_extent)
        total_stride = np.prod([level.stride for level in levels], axis=0)
        # Round up in the first iteration, so that a full case needs only one window.
        map_shape = np.ceil(target_shape / total_stride - (0.5 if iteration else 0.01)).clip(min=1)
        map_shape[map_shape.argmax()] += (map_shape == 1).all()  # Normalization needs two voxels.
        patch_shape = tuple((map_shape * total_stride).astype(int).tolist())
        is_minimal = (target_shape == min_shape).all()
        is_within_limit = math.prod(patch_shape) <= _PATCH_VOXELS_TOLERANCE * max_voxels
        if patch_shape != previous_shape and (is_within_limit or is_minimal):
            yield (previous_shape := patch_shape), levels
        if is_minimal:
            return


def _plan_levels(shape: Matrix, spacing: Matrix, min_feature_map_extent: int) -> list[UNetLevel]:
    """Halve at each level the axes within twice the finest spacing, down to the minimum extent.

    A low-resolution axis is neither halved nor convolved until the others have a similar spacing.
    """
    stride, is_convolved = np.ones(len(shape), int), np.zeros(len(shape), bool)
    max_levels = _MAX_LEVELS_3D if len(shape) == 3 else _MAX_LEVELS_2D
    levels: list[UNetLevel] = []
    while True:
        is_convolved |= (spacing < 2 * spacing.min()) | (stride == 2)
        kernel = np.where(is_convolved, 3, 1)
        levels.append(UNetLevel(tuple(stride.tolist()), tuple(kernel.tolist())))
        can_halve = shape >= 2 * min_feature_map_extent
        if len(levels) < _MIN_LEVELS and not can_halve.any():
            can_halve = shape == shape.max()
        if len(levels) == max_levels or not can_halve.any():
            return levels
        stride = np.where(can_halve & (spacing < 2 * spacing[can_halve].min()), 2, 1)
        shape, spacing = shape / stride, spacing * stride
