"""A client of an ONNX export that follows only its JSON description, and imports no `pipeline`.

It shares no code with the bundle's scripts: the geometry is SimpleITK's, and the runtime OpenVINO.
It implements the operations that `init` plans, those of imported nnU-Net models, and MONAI's
transforms, without the inverse of a Spacing that is combined with a crop or a padding.
"""

import functools
import itertools
import json
import math
import sys
from functools import reduce

import numpy as np
import SimpleITK as sitk
import torch
from monai import data, transforms
from scipy import ndimage, special


@functools.cache
def _get_core():
    """Return one core for the process. A deleted one leaves a dangling alternate signal stack."""
    sys.modules["openvino_telemetry"] = None  # Otherwise, the import sends a usage event.
    import openvino

    return openvino.Core()


def predict_onnx(description_path, scan_paths):
    """Return the z, y, x prediction for the scans of one case, which have one channel each."""
    description = json.loads(description_path.read_text())
    output, network = description["output"], description["network"]
    scans = [sitk.ReadImage(path, sitk.sitkFloat32) for path in scan_paths]
    inputs = {
        entry["name"]: _orient_scan(scan, entry["orientations"], description["slice_axis"])
        for entry, scan in zip(description["inputs"], scans, strict=True)
    }
    results = []
    for member in description["members"]:
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        network_path = description_path.with_name(member["file"])
        runtime = _get_core().compile_model(network_path, "CPU", options)
        volumes, zooms = {}, {}
        for chain in member["preprocessing"]:
            image = inputs[chain["input"]]
            for step in chain["steps"]:
                if step["operation"] == "zoom":
                    zooms[chain["name"]] = image, step
                image = _apply_step(image, step, inputs, volumes)
            volumes[chain["name"]] = image
        images = [volumes[name] for name in network["input_volumes"]]
        values = _blend_windows(
            description, member, np.stack(list(map(_read_voxels, images))), runtime
        )
        channels = []
        for channel, fill_value in zip(values, output["fill_values"], strict=True):
            image = _replace_voxels(images[0], channel)
            if zoom := zooms.get(network["input_volumes"][0]):
                image = _replace_voxels(zoom[0], _zoom_voxels(channel, *zoom, is_inverse=True))
            channels.append(_sample_output(image, scans[0], fill_value))
        results.append(np.stack(channels))
    if output["type"] == "image":
        return np.mean(results, 0)[0]
    label_map = _decode_labels(results, output)
    for filters in description["component_filters"]:
        voxel_size = math.prod(scans[0].GetSpacing())
        label_map = label_map * np.all(
            [_find_retained_voxels(label_map, f, voxel_size) for f in filters], 0
        )
    return label_map


_read_voxels = sitk.GetArrayFromImage


def _replace_voxels(image, voxels):
    result = sitk.GetImageFromArray(voxels.astype(np.float32))
    result.CopyInformation(image)
    return result


def _orient_scan(scan, orientations, slice_axis):
    spacing = np.array(scan.GetSpacing()[::-1])
    candidates = [sitk.DICOMOrient(scan, code) for code in orientations]
    if slice_axis is not None and spacing.max() > 3 * np.median(spacing):
        candidates.sort(key=lambda image: np.argmax(image.GetSpacing()[::-1]) != slice_axis)
    return [*candidates, scan][0]


def _create_grid(image, shape, scale):
    """Return an image that has the center of `image`, and voxels `scale` times as large."""
    grid = sitk.Image(shape[::-1].astype(int).tolist(), sitk.sitkFloat32)
    start = (np.array(image.GetSize()[::-1]) - 1 - scale * (shape - 1)) / 2
    grid.SetOrigin(image.TransformContinuousIndexToPhysicalPoint(start[::-1].tolist()))
    grid.SetSpacing((image.GetSpacing() * scale[::-1]).tolist())
    grid.SetDirection(image.GetDirection())
    return grid


def _compute_positions(image, grid):
    """Return the z, y, x index in `image` of each voxel of `grid`."""
    origin, *neighbors = (
        np.array(
            image.TransformPhysicalPointToContinuousIndex(grid.TransformIndexToPhysicalPoint(index))
        )[::-1]
        for index in ((0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0))
    )
    indices = np.moveaxis(np.indices(grid.GetSize()[::-1]), 0, -1)
    return indices @ (np.array(neighbors) - origin) + origin


def _sample_image(image, positions, margin, background):
    voxels = ndimage.map_coordinates(
        _read_voxels(image), np.moveaxis(positions, -1, 0), order=1, mode="nearest"
    )
    center = (np.array(image.GetSize()[::-1]) - 1) / 2
    return np.where((abs(positions - center) > center + margin + 1e-6).any(-1), background, voxels)


def _sample_output(image, grid, fill_value):
    positions = _compute_positions(image, grid)
    if abs(positions - positions.round()).max() <= 0.02:
        return _sample_image(image, positions.round(), 0, fill_value)
    return _sample_image(image, positions, 1, fill_value)


def _read_mask(mask, inputs, image):
    scans = (
        sitk.Resample(inputs[name], image, interpolator=sitk.sitkNearestNeighbor)
        for name in mask["inputs"]
    )
    is_inside = np.any([~np.isin(_read_voxels(scan), mask["outside_values"]) for scan in scans], 0)
    return ndimage.binary_fill_holes(is_inside) if mask["fills_holes"] else is_inside


def _apply_step(image, step, inputs, volumes):
    voxels, spacing = _read_voxels(image), np.array(image.GetSpacing()[::-1])
    is_inside = _read_mask(step["mask"], inputs, image) if step.get("mask") else ...
    sample = voxels[is_inside].astype(float)
    match step["operation"]:
        case "reorient":
            return sitk.DICOMOrient(image, step["orientation"])
        case "reorder":
            image = sitk.PermuteAxes(image, [2 - axis for axis in step["axes"][::-1]])
            return sitk.Flip(image, [axis in step["flipped_axes"] for axis in (2, 1, 0)])
        case "crop":
            indices = []
            for name in step["inputs"]:
                source = _read_voxels(inputs[name])
                threshold = source.min() if step["threshold"] is None else step["threshold"]
                is_foreground = source != 0 if step["is_nonzero"] else source > threshold
                indices += [_compute_positions(image, inputs[name])[is_foreground].round()]
            start = (np.concatenate(indices).min(0) - step["margin"]).clip(0).astype(int)
            stop = (np.concatenate(indices).max(0) + 1 + step["margin"]).astype(int)
            return image[tuple(map(slice, start.tolist(), stop.tolist()))[::-1]]
        case "resample" | "resample_like":
            if (grid := volumes.get(step.get("volume"))) is None:
                scale = np.where(step["spacing"], step["spacing"] / spacing, 1)
                grid = _create_grid(image, np.floor(voxels.shape / scale + 0.5001), scale)
            positions = _compute_positions(image, grid)
            return _replace_voxels(grid, _sample_image(image, positions, 0.5, voxels.min()))
        case "zoom":
            shape = np.array((zoomed := _zoom_voxels(voxels, image, step)).shape)
            return _replace_voxels(_create_grid(image, shape, voxels.shape / shape), zoomed)
        case "clip":
            bounds = step["min"], step["max"]
            lower, upper = (
                np.percentile(sample, b["percentile"]) if isinstance(b, dict) else np.array(b)
                for b in bounds
            )
            margin = step["margin"] * (upper - lower)
            return _replace_voxels(image, voxels.clip(lower - margin, upper + margin))
        case "standardize":
            mean = sample.mean() if step["mean"] is None else step["mean"]
            return _replace_voxels(image, (voxels - mean) / (step["std"] or sample.std()))
        case "normalize":
            lower = sample.min() if step["source_min"] is None else np.array(step["source_min"])
            upper = sample.max() if step["source_max"] is None else np.array(step["source_max"])
            fractions = (voxels - lower) / (upper - lower)
            return _replace_voxels(image, step["min"] + fractions * (step["max"] - step["min"]))
        case "mask":
            return _replace_voxels(image, np.where(is_inside, voxels, step["value"]))
        case "monai":
            return _apply_monai_transform(image, step)
    raise NotImplementedError(step["operation"])


def _apply_monai_transform(image, step):
    signs, affine = np.array([[-1], [-1], [1]]), np.eye(4)
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3] = signs * np.c_[axes, image.GetOrigin()]
    tensor = data.MetaTensor(_read_voxels(image).T[None], torch.from_numpy(affine))
    output = getattr(transforms, step["name"])(**step["arguments"])(tensor)
    axes, origin = np.hsplit(signs * output.affine.numpy()[:3], [3])
    result = sitk.GetImageFromArray(output.numpy()[0].T)
    result.SetOrigin(origin.ravel())
    result.SetSpacing(np.linalg.norm(axes, axis=0))
    result.SetDirection((axes / result.GetSpacing()).ravel())
    return result


def _zoom_voxels(voxels, image, step, is_inverse=False):
    """Resample `voxels` from the grid of `image` to the spacing of `step`, or back."""
    spacing, shape = np.array(image.GetSpacing()[::-1]), np.array(image.GetSize()[::-1])
    spacings = [spacing, np.where(step["spacing"], step["spacing"], spacing)]
    orders = {"nearest": 0, "linear": 1, "cubic": 3}
    order = 1 if is_inverse else orders[step["interpolation"]]
    shape = shape if is_inverse else np.round(spacing / spacings[1] * shape)
    threshold = step["anisotropy_threshold"] or math.inf
    anisotropic = [s for s in spacings[:: -1 if is_inverse else 1] if s.max() / s.min() > threshold]

    def resize(array, new_shape, order):
        factors = np.divide(new_shape, array.shape)
        zoomed = ndimage.zoom(array, factors, order=order, mode="nearest", grid_mode=True)
        return zoomed.clip(array.min(), array.max())

    if not anisotropic or (anisotropic[0] == anisotropic[0].max()).sum() > 1:
        return resize(voxels, shape, order)
    axis = anisotropic[0].argmax()
    planes = [
        resize(plane, np.delete(shape, axis), order) for plane in np.moveaxis(voxels, axis, 0)
    ]
    return resize(np.stack(planes, axis), shape, orders[step["thick_axis_interpolation"]])


def _place_windows(settings, shape, patch):
    """Return the starts on each axis, and the weights of a window."""
    overlaps = np.round(patch * settings["overlap"])
    increments, lengths = np.array(settings["size_increments"]), patch

    def count_windows(lengths):
        return np.ceil((shape - overlaps) / (lengths - overlaps)).clip(1)

    if settings["placement"] == "fewest_voxels":
        ranges = [
            range(1 + (n // step if step else 0)) for n, step in zip(shape, increments, strict=True)
        ]
        shapes = (patch + increments * factors for factors in itertools.product(*ranges))
        shapes = [patch, *(s for s in shapes if s.prod() <= settings["max_voxels"])]
        lengths = min(shapes, key=lambda s: (s * count_windows(s)).prod())
    starts, profiles = [], []
    for axis, (extent, length) in enumerate(zip(shape, lengths, strict=True)):
        stride, i = max(1, length * (1 - settings["overlap"][axis])), np.arange(length)
        count = count_windows(lengths)[axis]
        count = (
            1 + math.ceil((extent - length) / stride) if settings["placement"] == "even" else count
        )
        if length >= extent:
            starts.append([-((length - extent) // 2)])
        elif settings["placement"] == "fixed_stride":
            starts.append([*range(0, extent - length, int(stride)), extent - length])
        else:
            starts.append(np.linspace(0, extent - length, int(count)).round().astype(int))
        distance = np.minimum(i, length - 1 - i) + 0.5
        weights_by_name = {
            "constant": np.ones(length),
            "gaussian": np.exp(-32 * ((i - (length - 1) / 2) / length) ** 2),
            "voxel_centered_gaussian": np.exp(-32 * ((i - length // 2) / length) ** 2),
            "ramp": np.minimum(1, distance / max(overlaps[axis], 0.5)) ** 2,
            "step": np.where(distance < overlaps[axis] / 2, 1e-7, 1),
        }
        profiles.append(weights_by_name[settings["weights"]])
    return starts, reduce(np.multiply.outer, profiles).clip(settings["min_weight"])


def _iter_windows(starts, lengths, is_marked, selection):
    """Yield the start of each window whose core or extent has a voxel of `is_marked`."""
    for indices in itertools.product(*(range(len(axis_starts)) for axis_starts in starts)):
        slices = []
        for index, row, length in zip(indices, starts, lengths, strict=True):
            bounds = [0, *((a + b + length) // 2 for a, b in itertools.pairwise(row)), None]
            extent = max(0, row[index]), row[index] + length
            slices.append(slice(*(bounds[index : index + 2] if selection == "core" else extent)))
        if is_marked[tuple(slices)].any():
            yield np.array([row[index] for index, row in zip(indices, starts, strict=True)])


def _blend_windows(description, member, voxels, runtime):
    network, output, settings = description["network"], description["output"], member["windows"]
    shape, mirror_axes = np.array(voxels.shape[1:]), description["mirror_axes"]
    patch = np.where(network["patch_size"], network["patch_size"], shape)
    cell_indices = np.indices(shape) // np.minimum(patch, (patch // 4).clip(4))[:, None, None, None]
    cell_indices, removed_dims = tuple(cell_indices), tuple(2 + a for a in network["removed_axes"])

    def mark_cells(mask):
        cells = np.zeros([indices.max() + 1 for indices in cell_indices], bool)
        cells[tuple(indices[mask] for indices in cell_indices)] = True
        return cells

    def run_window(start, lengths):
        """Return the slices of the window in the volume and in the window, and its output."""
        lower, upper = start.clip(0), np.minimum(start + lengths, shape)
        outer, inner = ((..., *map(slice, lower - o, upper - o)) for o in (0, start))
        window = np.empty((1, len(voxels), *lengths), np.float32)
        pad_value = network["pad_value"]
        window[:] = voxels.min((1, 2, 3), keepdims=True) if pad_value is None else pad_value
        window[inner], outputs = voxels[outer], []
        for count in range(len(mirror_axes) + 1):
            for dims in itertools.combinations([2 + axis for axis in mirror_axes], count):
                batch = {network["input_name"]: np.flip(window, dims).squeeze(removed_dims).copy()}
                result = runtime(batch)[network["output_name"]]
                outputs.append(np.flip(np.expand_dims(result, removed_dims), dims)[0])
        return outer, inner, np.mean(outputs, 0)

    cells = mark_cells(np.ones(shape, bool))
    if settings["body_threshold"] is not None:
        cells = (body := mark_cells(voxels[0] > settings["body_threshold"])).copy()
        for axis in range(3):
            cells |= (body.cumsum(axis) > 0) & (body.cumsum(axis) < body.sum(axis, keepdims=True))
    if settings["has_first_pass"]:
        starts, _ = _place_windows(
            settings | {"placement": "even", "overlap": [0] * 3}, shape, patch
        )
        is_foreground = np.zeros(shape, bool)
        for start in _iter_windows(starts, patch, cells[cell_indices], "core"):
            outer, inner, values = run_window(start, patch)
            is_foreground[outer] |= (
                special.softmax(_compute_logits(values, output), 0)[0][inner] < 0.9
            )
        cells = mark_cells(is_foreground)
    starts, weights = _place_windows(settings, shape, patch)
    sums, weight_sum = np.zeros((len(output["fill_values"]), *shape)), np.zeros(shape)
    for start in _iter_windows(starts, weights.shape, cells[cell_indices], settings["selection"]):
        outer, inner, values = run_window(start, weights.shape)
        sums[outer] += (values * weights)[inner]
        weight_sum[outer] += weights[inner]
    is_predicted = ndimage.maximum_filter(cells, 3)[cell_indices] & (weight_sum > 0)
    values = (sums / weight_sum.clip(1e-300)).T * member["output_scale"] + member["output_offset"]
    if output["is_activated_after_blending"]:
        is_softmax = output["activation"] == "softmax"
        values = special.softmax(values, -1) if is_softmax else special.expit(values)
    return np.where(is_predicted.T[..., None], values, output["fill_values"]).T


def _compute_logits(values, output):
    inverses = {None: np.asarray, "softmax": np.log, "sigmoid": special.logit}
    with np.errstate(divide="ignore"):
        logits = inverses[output["activation"]](values).clip(-1e30, 1e30)
    logits = logits - special.logit(output["threshold"])
    return np.tensordot(output["class_matrix"], logits, 1) if output["class_matrix"] else logits


def _decode_labels(results, output):
    scores = _compute_logits(np.mean(results, 0), output)
    if output["average"] == "probabilities":
        scores = np.mean([special.softmax(_compute_logits(r, output), 0) for r in results], 0)
    if not output["region_order"]:
        return np.array([entry["value"] for entry in output["classes"]])[scores.argmax(0)]
    label_map = np.zeros(scores.shape[1:], int)
    for channel, label in output["region_order"]:
        label_map[scores[channel] > 0] = label
    return label_map


def _find_retained_voxels(label_map, component_filter, voxel_size):
    """Return whether `component_filter` retains each voxel."""
    mask = np.isin(label_map, component_filter["labels"])
    components = ndimage.label(mask, np.ones((3, 3, 3)))[0]
    sizes = np.bincount(components[mask], minlength=1)
    if component_filter["min_size"] is not None:
        return ~mask | (sizes[components] * voxel_size >= component_filter["min_size"] * (1 - 1e-5))
    is_largest = sizes[components] == sizes.max()
    return ~mask | (is_largest if component_filter["keeps_ties"] else components == sizes.argmax())
