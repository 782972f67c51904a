"""The reading and coloring of the planes that the overlays of both reports show."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps

from pipeline.core.geometry import Box, Grid
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume

PLANE_NAMES = ("Axial", "Coronal", "Sagittal")
"""The name of the plane perpendicular to each axis of a volume in LPS orientation."""
MAX_PLANE_CHANNELS = 4
_MAX_PLANE_EXTENT, _TILE_EXTENT = 512, 512
_LABEL_COLORS = np.array([*colormaps["tab10"](range(7)), *colormaps["tab20b"](range(0, 20, 2))])


def list_plane_axes(grid: Grid) -> list[int]:
    """Return the axes whose planes are 2D: all three for a volume, and one for a slice."""
    return [axis for axis in range(3) if min(np.delete(grid.shape, axis)) > 1] or [0]


def read_plane(volume: Volume, axis: int, index: int) -> Array:
    """Read a plane of any size in bounded memory, subsampled, with superior at the top.

    Returns:
        An array with the axes c, row, column. It has at most `MAX_PLANE_CHANNELS` channels.
    """
    shape, start = list(volume.grid.shape), [0, 0, 0]
    shape[axis], start[axis] = 1, index
    strides = np.array([math.ceil(extent / _MAX_PLANE_EXTENT) for extent in shape])
    channel_count = min(volume.channels, MAX_PLANE_CHANNELS)
    plane = np.empty((channel_count, *-(-np.array(shape) // strides)), volume.dtype)
    steps = [slice(None, None, stride) for stride in strides]
    tile_shape = tuple((_TILE_EXTENT // strides * strides).tolist())
    for tile in Box.from_shape(shape, start).iter_tiles(tile_shape):
        voxels = volume.read(tile)[:channel_count, *steps]
        offset = np.subtract(tile.start, start) // strides
        plane[Box.from_shape(voxels.shape[1:], offset).slices] = voxels
    return np.asarray(plane.take(0, axis + 1)[:, :: -1 if axis else 1])


def compute_display_range(planes: Sequence[Array]) -> tuple[float, float]:
    """Return the intensities to display as black and as white."""
    minimum, maximum = np.nanpercentile(np.concatenate(planes, axis=None), [1, 99.5]).tolist()
    return minimum, maximum if maximum > minimum else minimum + 1


def colorize_labels(labels: Array) -> Array:
    """Return the translucent RGBA color of each label. The background is transparent."""
    colors = _LABEL_COLORS[(labels.astype(np.int64) - 1) % len(_LABEL_COLORS)]
    colors[..., 3] = 0.55 * (labels != 0)
    return np.asarray(colors)
