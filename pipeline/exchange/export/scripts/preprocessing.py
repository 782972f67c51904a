"""The conversion of a case's scans to the input of one member's network."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import ndimage

from .monai_transforms import apply_monai_transform
from .volumes import GRID_TOLERANCE, Array, Grid, Record, Volume, find_thick_axis, list_corners
from .zoom import zoom_volume


class Preprocessor:
    """Runs the steps of a description on one case. Each operation has a method `_apply_<name>`.

    Args:
        description: The content of description.json.
        scans: The scans as they are stored, by the name of their input.

    Raises:
        ValueError: If a scan has the wrong number of channels.
    """

    def __init__(self, description: Record, scans: Mapping[str, Volume]) -> None:
        self._description = description
        self._inputs: dict[str, Volume] = {}
        self._outputs: dict[str, Volume] = {}
        for entry in description["inputs"]:
            scan = scans[entry["name"]]
            if len(scan.voxels) != entry["channels"]:
                raise ValueError(
                    f"{entry['name']} has {len(scan.voxels)} channels; the model expects "
                    f"{entry['channels']}"
                )
            self._inputs[entry["name"]] = self._orient_scan(scan, entry["orientations"])

    def compute_network_inputs(self, member: Record) -> list[Volume]:
        """Return the volumes that the network of `member` reads, which have one grid."""
        for chain in member["preprocessing"]:
            volume = self._align_input(chain["input"])
            for step in chain["steps"]:
                volume = getattr(self, f"_apply_{step['operation']}")(volume, step)
            self._outputs[chain["name"]] = volume
        volumes = [self._outputs[name] for name in self._description["network"]["input_volumes"]]
        grid = volumes[0].grid
        for volume in volumes:
            index_map, _ = volume.grid.compute_index_map(grid)
            if volume.grid.shape != grid.shape or not np.array_equal(index_map, np.eye(4)):
                raise ValueError("the model expects inputs that have the same grid")
        return volumes

    def _orient_scan(self, scan: Volume, orientations: list[str]) -> Volume:
        grid, slice_axis = scan.grid, self._description["slice_axis"]
        acquisition_axis = None if slice_axis is None else find_thick_axis(grid.spacing)
        if 1 in grid.shape:
            acquisition_axis = grid.shape.index(1)
        for axes, flipped_axes in map(grid.find_reorientation, orientations):
            if axes[slice_axis or 0] == acquisition_axis:
                return scan.resample(grid.reorder_axes(axes, flipped_axes))
        is_single_slice = grid.shape[slice_axis or 0] == 1
        if not orientations or (is_single_slice and not self._description["reorients_slices"]):
            return scan
        return self._apply_reorient(scan, {"orientation": orientations[0]})

    def _align_input(self, name: str) -> Volume:
        volume, grid = self._inputs[name], next(iter(self._inputs.values())).grid
        return volume.resample(grid) if volume.grid.has_same_voxels(grid) else volume

    def _read_mask(self, mask: Record, grid: Grid) -> Array:
        """Return whether each voxel of `grid` is inside `mask`."""
        volumes = [self._inputs[name]._replace(role="label") for name in mask["inputs"]]
        mask_grid = volumes[0].grid if mask["fills_holes"] else grid
        voxels = np.concatenate([volume.resample(mask_grid).voxels for volume in volumes])
        is_inside: Any = ~np.isin(voxels, mask["outside_values"]).all(0)
        if mask["fills_holes"]:
            is_inside = ndimage.binary_fill_holes(is_inside)
        return np.asarray(
            Volume(is_inside[None], mask_grid.affine, "label").resample(grid).voxels[0]
        )

    def _select_voxels(self, volume: Volume, step: Record) -> Array:
        """Return the voxels from which `step` computes its statistics, as channel, voxel."""
        if step["mask"] is None:
            return volume.voxels.reshape(len(volume.voxels), -1)
        if not (is_inside := self._read_mask(step["mask"], volume.grid)).any():
            raise ValueError(f"the mask {step['mask']['inputs']} is empty")
        return volume.voxels[:, is_inside]

    def _apply_reorient(self, volume: Volume, step: Record) -> Volume:
        grid = volume.grid
        return volume.resample(grid.reorder_axes(*grid.find_reorientation(step["orientation"])))

    def _apply_reorder(self, volume: Volume, step: Record) -> Volume:
        return volume.resample(volume.grid.reorder_axes(step["axes"], step["flipped_axes"]))

    def _apply_crop(self, volume: Volume, step: Record) -> Volume:
        sources = (self._inputs[name] for name in step["inputs"])
        boxes = [box for source in sources if (box := _find_foreground(source, step, volume.grid))]
        if not boxes:
            return volume
        start, stop = np.min(boxes, 0)[0], np.max(boxes, 0)[1]
        start = np.maximum(start - step["margin"], 0)
        stop = np.minimum(stop + step["margin"], volume.grid.shape)
        if (stop <= start).any():
            raise ValueError(f"the foreground of {step['inputs']} does not overlap the volume")
        return volume.resample(volume.grid.get_subgrid(stop - start, start))

    def _apply_pad(self, volume: Volume, step: Record) -> Volume:
        def expand_per_axis(key: str, neutral_value: int) -> Array:
            values = np.full(3, step[key])
            if np.ndim(step[key]) == 0 and volume.grid.shape[0] == 1:
                values[0] = neutral_value
            return values

        before = expand_per_axis("before", 0)
        padded_shape = before + volume.grid.shape + expand_per_axis("after", 0)
        shape = np.maximum(padded_shape, expand_per_axis("min_shape", 1))
        shape += -shape % expand_per_axis("multiple_of", 1)
        grid = volume.grid.get_subgrid(shape, -before - (shape - padded_shape) // 2)
        return volume.resample(grid, step["value"])

    def _apply_resample(self, volume: Volume, step: Record) -> Volume:
        grid, spacing = volume.grid, np.array(step["spacing"])
        scale = np.where((spacing > 0) & np.greater(grid.shape, 1), spacing / grid.spacing, 1)
        shape = np.maximum(1, np.floor(grid.shape / scale + 0.5001))
        start = (np.subtract(grid.shape, 1) - scale * (shape - 1)) / 2
        return volume.resample(grid.get_subgrid(shape, start, scale))

    def _apply_resize(self, volume: Volume, step: Record) -> Volume:
        shape = np.where(step["shape"], step["shape"], volume.grid.shape)
        scale = volume.grid.shape / shape
        return volume.resample(volume.grid.get_subgrid(shape, (scale - 1) / 2, scale))

    def _apply_zoom(self, volume: Volume, step: Record) -> Volume:
        return zoom_volume(volume, step)

    def _apply_monai(self, volume: Volume, step: Record) -> Volume:
        return apply_monai_transform(volume, step)

    def _apply_resample_like(self, volume: Volume, step: Record) -> Volume:
        other = (
            self._align_input(step["input"]) if "input" in step else self._outputs[step["volume"]]
        )
        start, stop = _compute_covering_box(np.zeros(3), volume.grid.shape, volume.grid, other.grid)
        if (stop <= 0).any() or (start >= other.grid.shape).any():
            raise ValueError("the inputs do not overlap in world coordinates")
        return volume.resample(other.grid)

    def _apply_clip(self, volume: Volume, step: Record) -> Volume:
        voxels = self._select_voxels(volume, step)
        lower, upper = (
            np.percentile(voxels, bound["percentile"], 1) if isinstance(bound, dict) else bound
            for bound in (step["min"], step["max"])
        )
        lower, upper = _reshape_per_channel(lower), _reshape_per_channel(upper)
        margin = step["margin"] * (upper - lower)
        lower, upper = lower - margin, upper + margin
        if isinstance(step["max"], dict):
            upper = np.maximum(lower, upper)
        return volume._replace(voxels=volume.voxels.clip(lower, upper))

    def _apply_standardize(self, volume: Volume, step: Record) -> Volume:
        voxels = self._select_voxels(volume, step)
        mean = voxels.mean(1, np.float64) if step["mean"] is None else step["mean"]
        std = voxels.std(1, np.float64) if step["std"] is None else step["std"]
        return _rescale_values(volume, mean, std)

    def _apply_normalize(self, volume: Volume, step: Record) -> Volume:
        voxels = self._select_voxels(volume, step)
        lower = voxels.min(1) if step["source_min"] is None else step["source_min"]
        upper = voxels.max(1) if step["source_max"] is None else step["source_max"]
        width = np.subtract(upper, lower) / (step["max"] - step["min"])
        return _rescale_values(volume, lower, width, step["min"])

    def _apply_mask(self, volume: Volume, step: Record) -> Volume:
        background = _reshape_per_channel(volume.compute_background(step["value"]))
        is_inside = self._read_mask(step["mask"], volume.grid)
        return volume._replace(voxels=np.where(is_inside, volume.voxels, background))

    def _apply_map_labels(self, volume: Volume, step: Record) -> Volume:
        voxels = volume.voxels * step["retains_others"]
        for label, new_label in step["pairs"]:
            voxels[volume.voxels == label] = new_label
        return volume._replace(voxels=voxels)

    def _apply_one_hot(self, volume: Volume, step: Record) -> Volume:
        voxels = volume.voxels == _reshape_per_channel(range(step["class_count"]))
        if not voxels.any(0).all():
            raise ValueError(f"expected labels from 0 to {step['class_count'] - 1}")
        return volume._replace(voxels=voxels.astype(np.float32), role="one_hot")


def _find_foreground(source: Volume, step: Record, grid: Grid) -> tuple[Array, Array] | None:
    """Return the start and the stop in `grid` of the foreground of `source`, if it has any."""
    threshold = (
        source.compute_background().min() if step["threshold"] is None else step["threshold"]
    )
    is_foreground = (source.voxels != 0 if step["is_nonzero"] else source.voxels > threshold).any(0)
    if not is_foreground.any():
        return None
    planes = [np.flatnonzero(is_foreground.any(axes)) for axes in ((1, 2), (0, 2), (0, 1))]
    first, last = np.transpose([indices[[0, -1]] for indices in planes])
    return _compute_covering_box(first, last + 1, source.grid, grid)


def _compute_covering_box(start: Any, stop: Any, grid: Grid, other: Grid) -> tuple[Array, Array]:
    """Return the start and the stop of the voxels of `other` that intersect a box of `grid`."""
    corners = list_corners(np.subtract(start, 0.5), np.subtract(stop, 0.5))
    indices = np.linalg.solve(other.affine, grid.affine @ corners)[:3] + 0.5
    start = np.floor(indices.min(1) + GRID_TOLERANCE)
    return start, np.maximum(start + 1, np.ceil(indices.max(1) - GRID_TOLERANCE))


def _reshape_per_channel(values: Any) -> Array:
    return np.asarray(values, np.float32).reshape(-1, 1, 1, 1)


def _rescale_values(volume: Volume, center: Any, width: Any, shift: float = 0) -> Volume:
    center, width = _reshape_per_channel(center), _reshape_per_channel(width)
    return volume._replace(voxels=(volume.voxels - center) / (width + (width == 0)) + shift)
