"""Full-volume references for resampling with `align: edges`, computed with SciPy."""

import numpy as np
from scipy import ndimage


def find_thick_axis(spacings, threshold=3):
    """Return the only axis with the largest spacing in the first anisotropic one of `spacings`."""
    for spacing in map(list, spacings):
        if max(spacing) / min(spacing) > threshold:
            return spacing.index(max(spacing)) if spacing.count(max(spacing)) == 1 else None
    return None


def zoom_and_clip(voxels, shape, order):
    factors = np.divide(shape, voxels.shape)
    result = ndimage.zoom(
        voxels.astype(float), factors, order=order, mode="nearest", grid_mode=True
    )
    return result.clip(voxels.min(), voxels.max())


def resize_channels(voxels, shape, order, thick_axis=None, thick_axis_order=0):
    """Resize c, z, y, x `voxels` to `shape`, slice by slice if there is a `thick_axis`."""
    if thick_axis is None:
        return np.stack([zoom_and_clip(channel, shape, order) for channel in voxels])
    slice_shape = np.delete(shape, thick_axis)
    channels = [
        np.stack([zoom_and_clip(plane, slice_shape, order) for plane in planes], thick_axis)
        for planes in np.moveaxis(voxels, thick_axis + 1, 1)
    ]
    return resize_channels(channels, shape, thick_axis_order)
