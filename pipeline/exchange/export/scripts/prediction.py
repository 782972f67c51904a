"""The prediction of one case by all members, from its scans to the filtered result."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from scipy import ndimage, special

from .monai_transforms import SPACING_MARGIN, invert_spacing
from .preprocessing import Preprocessor
from .volumes import Array, Grid, Record, Volume, find_outside, interpolate_voxels
from .windows import CellMask, intersect_window, plan_windows

NetworkFunction = Callable[[Array], Array]
"""Maps a batch of windows to the output of one member's network."""

_MAX_SPACING_RATIO = 1.25


def predict_case(
    description: Record, scans: Mapping[str, Volume], get_network: Callable[[int], NetworkFunction]
) -> Array:
    """Return the c, z, y, x prediction on the grid of the first scan.

    Args:
        description: The content of description.json.
        scans: The scans as they are stored, by the name of their input.
        get_network: Returns the network of a member, given its index.

    Raises:
        ValueError: If the scans do not fit the model, or the network's output is not finite.
    """
    preprocessor, output = Preprocessor(description, scans), description["output"]
    grid = scans[description["inputs"][0]["name"]].grid
    averages_probabilities = output["average"] == "probabilities"
    total = np.zeros((), np.float32)
    for index, member in enumerate(description["members"]):
        volumes = preprocessor.compute_network_inputs(member)
        _check_spacing(volumes[0].grid, description["spacing_range"])
        values = _MemberRun(description, member, volumes, get_network(index)).blend_windows()
        values = _resample_output(values, volumes[0], grid, output["fill_values"])
        total = total + (
            _compute_probabilities(values, output) if averages_probabilities else values
        )
    if not np.isfinite(total).all():
        raise ValueError("the network's output is NaN or infinite")
    total /= len(description["members"])
    if output["type"] == "image":
        return total
    label_map = _decode_labels(total, output)
    for filters in description["component_filters"]:
        is_removed = [_find_removed_voxels(label_map, grid, entry) for entry in filters]
        label_map[np.any(is_removed, 0)] = 0
    return label_map[None]


class _MemberRun:
    """Runs the windows of one member on its preprocessed `volumes`."""

    def __init__(
        self, description: Record, member: Record, volumes: list[Volume], network: NetworkFunction
    ) -> None:
        self._description, self._member, self._network = description, member, network
        self._voxels = np.concatenate([volume.voxels for volume in volumes], dtype=np.float32)
        pad_value = description["network"]["pad_value"]
        self._pad_values = np.concatenate([v.compute_background(pad_value) for v in volumes])
        self._shape = volumes[0].grid.shape
        patch_size = description["network"]["patch_size"]
        self._patch = np.where(patch_size, patch_size, self._shape).tolist()

    def blend_windows(self) -> Array:
        """Return the output on the grid of the network's input, in the units of the result."""
        settings, output = self._member["windows"], self._description["output"]
        cells = CellMask(self._shape, self._patch)
        if settings["body_threshold"] is not None:
            cells.mark_body(self._voxels[0] > settings["body_threshold"])
        if settings["has_first_pass"]:
            cells.mark_foreground(self._predict_foreground)
        plan = plan_windows(settings, self._shape, self._patch)
        sums = np.zeros((len(output["fill_values"]), *self._shape), np.float32)
        weight_sum = np.zeros(self._shape, np.float32)
        for start in cells.iter_windows(plan, settings["selection"]):
            slices, window_slices = intersect_window(start, plan.weights.shape, self._shape)
            values = self._predict_window(start, plan.weights.shape) * plan.weights
            sums[(slice(None), *slices)] += values[(slice(None), *window_slices)]
            weight_sum[slices] += plan.weights[window_slices]
        is_predicted = cells.find_predicted_voxels() & (weight_sum > 0)
        np.divide(sums, weight_sum, out=sums, where=is_predicted)
        sums *= np.reshape(self._member["output_scale"], (-1, 1, 1, 1))
        sums += np.reshape(self._member["output_offset"], (-1, 1, 1, 1))
        if output["is_activated_after_blending"]:
            is_softmax = output["activation"] == "softmax"
            sums = special.softmax(sums, 0) if is_softmax else special.expit(sums)
        sums[:, ~is_predicted] = np.reshape(output["fill_values"], (-1, 1))
        return sums

    def _predict_foreground(self, start: Sequence[int]) -> Array:
        values = self._predict_window(start, self._patch)
        return np.asarray(1 - _compute_probabilities(values, self._description["output"])[0])

    def _predict_window(self, start: Sequence[int], shape: Sequence[int]) -> Array:
        """Return the c, z, y, x output, averaged over the flips of the window."""
        network, mirror_axes = self._description["network"], self._description["mirror_axes"]
        window = self._read_window(start, shape).reshape(-1, *shape)
        removed_axes = tuple(axis + 1 for axis in network["removed_axes"])
        outputs = []
        for flags in itertools.product((False, True), repeat=len(mirror_axes)):
            axes = tuple(axis + 1 for axis in itertools.compress(mirror_axes, flags))
            output = self._network(np.flip(window, axes).squeeze(removed_axes)[None].copy())
            outputs.append(np.flip(np.expand_dims(output[0], removed_axes), axes))
        return np.asarray(sum(outputs) / len(outputs))

    def _read_window(self, start: Sequence[int], shape: Sequence[int]) -> Array:
        before, after = self._description["network"]["context_slices"]
        start, shape = (start[0] - before, *start[1:]), (shape[0] + before + after, *shape[1:])
        window = np.empty((len(self._voxels), *shape), np.float32)
        window[...] = self._pad_values.reshape(-1, 1, 1, 1)
        slices, window_slices = intersect_window(start, shape, self._shape)
        voxels = self._voxels[(slice(None), *slices)]
        if (mode := self._description["network"]["pad_mode"]) != "constant":
            widths = [(s.start, n - s.stop) for s, n in zip(window_slices, shape, strict=True)]
            return np.asarray(np.pad(voxels, [(0, 0), *widths], mode))
        window[(slice(None), *window_slices)] = voxels
        return window


def _check_spacing(grid: Grid, spacing_range: Sequence[Sequence[float] | None]) -> None:
    bounds = {
        axis: pair for axis, pair in enumerate(spacing_range) if pair and grid.shape[axis] > 1
    }
    spacings = grid.spacing[list(bounds)], list(bounds.values())
    if 1 in grid.shape and any(map(partial(np.allclose, b=1), spacings)):
        return  # In a 2D image, 1 mm is a placeholder.
    for axis, (minimum, maximum) in bounds.items():
        if not minimum / _MAX_SPACING_RATIO <= grid.spacing[axis] <= maximum * _MAX_SPACING_RATIO:
            raise ValueError(
                f"the preprocessed scan has a spacing of {grid.spacing[axis]:g} mm along "
                f"{'zyx'[axis]}, and the model was trained on {minimum:g} to {maximum:g} mm. "
                "Resample the scan to that range."
            )


def _resample_output(values: Array, source: Volume, grid: Grid, fill_values: list[float]) -> Array:
    """Return the output `values` for the network's first input, `source`, on the scan's `grid`."""
    volume = source.invert_zoom(values) if source.invert_zoom else Volume(values, source.affine)
    margin = 1.0
    if source.spacing_grids:
        volume, margin = invert_spacing(volume, *source.spacing_grids, fill_values), SPACING_MARGIN
    index_map, is_exact = grid.compute_index_map(volume.grid)
    values = interpolate_voxels(volume.voxels, index_map, grid.shape, int(not is_exact))
    is_outside = find_outside(index_map, grid.shape, volume.grid.shape, 0 if is_exact else margin)
    values[:, is_outside] = np.reshape(fill_values, (-1, 1))
    return values


def _compute_logits(values: Array, output: Record) -> Array:
    """Convert the network's channels to one logit for each class."""
    if output["activation"] == "softmax":
        values = np.log(values.clip(1e-30))
    elif output["activation"] == "sigmoid":
        values = special.logit(values.clip(1e-7, 1 - 1e-7))
    values = values - float(special.logit(output["threshold"]))
    if not output["class_matrix"]:
        return values
    return np.tensordot(np.array(output["class_matrix"], np.float32), values, 1)


def _compute_probabilities(values: Array, output: Record) -> Array:
    return np.asarray(special.softmax(_compute_logits(values, output), 0))


def _decode_labels(values: Array, output: Record) -> Array:
    labels = np.array([entry["value"] for entry in output["classes"]], output["dtype"])
    if output["average"] == "probabilities":
        return np.asarray(labels[values.argmax(0)])
    if not output["region_order"]:
        return np.asarray(labels[_compute_logits(values, output).argmax(0)])
    label_map = np.zeros(values.shape[1:], labels.dtype)
    for channel, label in output["region_order"]:
        label_map[_compute_logits(values[channel], output) > 0] = label
    return label_map


def _find_removed_voxels(label_map: Array, grid: Grid, component_filter: Record) -> Array:
    components, _ = ndimage.label(np.isin(label_map, component_filter["labels"]), np.ones((3,) * 3))
    sizes = np.bincount(components.ravel())
    sizes[0] = 0
    if (min_size := component_filter["min_size"]) is not None:
        is_removed = sizes * abs(np.linalg.det(grid.affine)) < min_size * (1 - 1e-5)
    elif component_filter["keeps_ties"]:
        is_removed = sizes < sizes.max()
    else:
        is_removed = np.arange(len(sizes)) != sizes.argmax()
    return np.asarray(is_removed[components] & (components > 0))
