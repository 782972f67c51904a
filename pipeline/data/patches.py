"""The shapes and positions of the patches that a patch config defines for a volume."""

from collections.abc import Sequence

from pipeline.config.dataset_schema import TileConfig, compute_overlap_voxels
from pipeline.core.geometry import Box, Shape
from pipeline.core.statistics import Array
from pipeline.core.windows import compute_window_starts


def resolve_patch_shape(patch_config: TileConfig, shape: Shape) -> Shape:
    """Return `patch_size` with each 0 replaced by the extent of `shape` on that axis."""
    lengths_and_extents = zip(patch_config.patch_size, shape, strict=True)
    return tuple(length or extent for length, extent in lengths_and_extents)


def get_singleton_axes(patch_config: TileConfig) -> tuple[int, ...]:
    """Return the axes with a `patch_size` of 1, which are removed from the network's input."""
    return tuple(axis for axis, length in enumerate(patch_config.patch_size) if length == 1)


def add_context_slices(patch_config: TileConfig, box: Box) -> Box:
    """Return `box` extended by the `extend_slice` neighboring slices of a 2.5D input."""
    if not (slice_count := patch_config.extend_slice):
        return box
    start = (box.start[0] - slice_count // 2, *box.start[1:])
    return Box(start, (box.stop[0] + (slice_count + 1) // 2, *box.stop[1:]))


def compute_grid_starts(patch_config: TileConfig, shape: Shape) -> list[Sequence[int]]:
    """Return the tile starts on each axis. With an explicit overlap, a tile may exceed `shape`."""
    patch_shape = resolve_patch_shape(patch_config, shape)
    strides = (
        None if overlap is None else max(1, length - compute_overlap_voxels(overlap, length))
        for length, overlap in zip(patch_shape, patch_config.overlaps, strict=True)
    )
    return list(map(compute_window_starts, shape, patch_shape, strides))


def sample_patch_box(
    patch_shape: Shape,
    volume_shape: Shape,
    uniform_samples: Sequence[float],
    anchor_voxel: Array | None,
) -> Box:
    """Return a random patch that is inside the volume, or contains it on a shorter axis.

    Args:
        patch_shape: The shape of the box.
        volume_shape: The shape of the volume.
        uniform_samples: One random number in [0, 1) for each axis.
        anchor_voxel: If not None, a voxel index that the central half of the patch contains,
            unless the bounds of the volume prevent it.
    """
    start = []
    for axis, uniform_sample in enumerate(uniform_samples):
        length, extent = patch_shape[axis], volume_shape[axis]
        min_start, max_start = sorted((0, extent - length))
        if anchor_voxel is None or length >= extent:
            start.append(min_start + int(uniform_sample * (max_start - min_start + 1)))
        else:
            offset = length // 4 + int(uniform_sample * (length / 2))
            start.append(min(max_start, max(min_start, int(anchor_voxel[axis]) - offset)))
    return Box.from_shape(patch_shape, start)
