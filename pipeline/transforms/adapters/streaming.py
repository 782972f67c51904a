"""Views that stream common MONAI transforms, and reproduce MONAI's full-volume result.

Intensity transforms use the statistics of the case and MONAI's arithmetic. Spatial transforms run
MONAI on a minimal proxy array to determine the output grid.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.networks.layers import gaussian_1d
from monai.transforms.utils import soft_clip
from scipy.ndimage import correlate1d

from pipeline.core.errors import PipelineError, wrap_external_errors
from pipeline.core.geometry import Box, Grid, Shape
from pipeline.core.statistics import Array
from pipeline.core.volume import (
    LazyValue,
    Role,
    View,
    Volume,
    compute_bounding_box,
    reshape_per_channel,
    select_label_dtype,
)
from pipeline.transforms.adapters.invocation import (
    ExternalCallable,
    TransformFactory,
    cast_output,
    get_image_singleton_axes,
    instantiate_by_role,
)
from pipeline.transforms.adapters.spacing import compute_spacing_grid, resample_index_ramp
from pipeline.transforms.base import Context, GroupDependencies, Transform, check_volume_role
from pipeline.transforms.intensity import VoxelPopulation
from pipeline.transforms.views import (
    NeighborhoodView,
    PointwiseView,
    WarpView,
    reorder_volume,
    resample_to_grid,
)

TensorFunction = Callable[[torch.Tensor], Any]
_UNIT_PRESERVING_TRANSFORMS = ("ThresholdIntensity", "ClipIntensityPercentiles", "GaussianSmooth")
_VALUE_MAPPING_TRANSFORMS = ("MapLabelValue", "ThresholdIntensity", "ScaleIntensityRange")


def create_streaming_adapter(
    definition: type,
    arguments: Mapping[str, Any],
    factory: TransformFactory,
    fallback: Transform,
    inverse: bool,
) -> Transform | None:
    """Return the adapter for a streamable MONAI class, in array or dictionary form, or None.

    A subclass may override any behavior, so it does not stream.
    """
    class_name = definition.__name__
    name = class_name if class_name in VIEW_BUILDERS else class_name.removesuffix("d")
    if name not in VIEW_BUILDERS or getattr(transforms, class_name, None) is not definition:
        return None
    array_class = getattr(transforms, name)
    parameters = inspect.signature(definition).parameters
    dictionary_parameters = parameters.keys() - inspect.signature(array_class).parameters.keys()
    source_key = arguments.get("source_key")
    source_key = None if source_key == arguments.get("keys") else source_key
    arguments = {key: arguments[key] for key in arguments if key not in dictionary_parameters}
    instances = instantiate_by_role(array_class, arguments, factory)
    return StreamingAdapter(name, instances, fallback, inverse, source_key)


@dataclass(frozen=True)
class StreamingAdapter(Transform):
    """Streams a MONAI transform.

    Attributes:
        name: The name of the transform's array form.
        instances: The array form, configured for each role.
        fallback: The full-volume adapter, for options that cannot be streamed.
        inverse: Whether predictions must be converted back to the units of the input.
        source_key: The other group whose foreground CropForegroundd crops to.
    """

    name: str
    instances: Mapping[Role, Any]
    fallback: Transform
    inverse: bool
    source_key: str | None

    def get_dependencies(self) -> GroupDependencies:
        return GroupDependencies(peer_inputs=[self.source_key] if self.source_key else ())

    def apply(self, volume: Volume, context: Context) -> Volume:
        transform = self.instances[volume.role]
        if self.source_key:
            view = _crop_foreground(transform, volume, context.get_peer_input(self.source_key))
        else:
            view = VIEW_BUILDERS[self.name](transform, volume)
        return view or self.fallback.apply(volume, context)

    def undo(self, prediction: Volume) -> Volume:
        """Invert a linear rescaling whose coefficients are fixed rather than measured."""
        is_unchanged = prediction.role == "label" or self.name in _UNIT_PRESERVING_TRANSFORMS
        if is_unchanged or not self.inverse:
            return prediction
        transform, slope, offset = self.instances["image"], None, None
        if self.name == "ScaleIntensityRange":
            output_range = transform.b_min, transform.b_max
            lower, upper = (0.0, 1.0) if None in output_range else output_range
            slope = (transform.a_max - transform.a_min) / (upper - lower)
            offset = transform.a_min - lower * slope
        elif self.name == "NormalizeIntensity" and not transform.nonzero:
            slope, offset = transform.divisor, transform.subtrahend
        if slope is None or offset is None:
            return self.fallback.undo(prediction)
        slopes, offsets = reshape_per_channel(slope), reshape_per_channel(offset)
        return PointwiseView(prediction, lambda voxels: voxels * slopes + offsets, np.float32)

    def relabel(self, labels: Array) -> Array:
        """Map label values. A one-hot channel is identified by its label, which is unchanged."""
        transform = self.instances["label"]
        is_rounding = self.name == "AsDiscrete" and not (transform.to_onehot or transform.argmax)
        if is_rounding or self.name in _VALUE_MAPPING_TRANSFORMS:
            return _call_on_array(self.name, transform, labels[None]).ravel().astype(np.int64)
        return labels


def _call_on_array(name: str, function: TensorFunction, voxels: Array) -> Array:
    with wrap_external_errors(name):
        return np.asarray(function(torch.from_numpy(voxels.astype(np.float32, copy=False))))


def _map_pointwise(
    transform: Any, volume: Volume, role: Role | None = None, dtype: Any = None
) -> Volume:
    name, role = type(transform).__name__, role or volume.role
    dtype = np.dtype(np.float32 if role == "image" else dtype or volume.dtype)
    channel_count = len(_call_on_array(name, transform, np.zeros((volume.channels, 1, 1, 1))))

    def map_voxels(voxels: Array) -> Array:
        return cast_output(name, _call_on_array(name, transform, voxels), dtype, role)

    return PointwiseView(volume, map_voxels, dtype, channel_count, role)


def _discretize_values(transform: Any, volume: Volume) -> Volume | None:
    if transform.kwargs.keys() - {"dtype"}:  # other kwargs may select a spatial axis
        return None
    is_binary = transform.to_onehot is not None or transform.threshold is not None
    if not (is_binary or transform.argmax or transform.rounding):
        return volume
    view = _map_pointwise(transform, volume, "label", np.uint8 if is_binary else np.int32)
    view.is_one_hot |= transform.to_onehot is not None
    return view


def _map_label_values(transform: Any, volume: Volume) -> Volume:
    dtype = select_label_dtype(min(0, *transform.target_labels), max(transform.target_labels))
    return _map_pointwise(transform, volume, dtype=np.result_type(volume.dtype, dtype))


def _build_statistics_view(
    transform: Any, volume: Volume, build_functions: Callable[[VoxelPopulation], Sequence[Any]]
) -> Volume:
    """Return a view that applies one function, or one per channel, built on the first read."""
    check_volume_role("image", volume)
    name, exclude_zeros = type(transform).__name__, getattr(transform, "nonzero", False)
    population = VoxelPopulation([(volume, None)], not transform.channel_wise, exclude_zeros)
    lazy_functions = LazyValue[Sequence[TensorFunction]]()

    def map_voxels(voxels: Array) -> Array:
        functions = lazy_functions.get_or_compute(partial(build_functions, population))
        channel_arrays = np.split(voxels, len(functions))
        return np.concatenate(list(map(partial(_call_on_array, name), functions, channel_arrays)))

    return PointwiseView(volume, map_voxels, np.float32)


def _normalize_intensity(transform: Any, volume: Volume) -> Volume | None:
    mean, std = transform.subtrahend, transform.divisor
    if any(np.ndim(value) != transform.channel_wise for value in (mean, std) if value is not None):
        return None

    def normalize_voxels(mean: float, std: float, voxels: torch.Tensor) -> torch.Tensor:
        output = (voxels - mean) / (std or 1.0)
        return torch.where(voxels != 0, output, voxels) if transform.nonzero else output

    def build_functions(population: VoxelPopulation) -> list[TensorFunction]:
        moments = population.compute_statistics() if mean is None or std is None else []
        means = [stats.mean for stats in moments] if mean is None else np.ravel(mean).tolist()
        stds = [stats.std for stats in moments] if std is None else np.ravel(std).tolist()
        if transform.channel_wise and not len(means) == len(stds) == volume.channels:
            message = f"NormalizeIntensity needs values for {volume.channels} channels"
            raise PipelineError(f"{message}, got subtrahend={mean} and divisor={std}")
        return [partial(normalize_voxels, *mean_std) for mean_std in zip(means, stds, strict=True)]

    return _build_statistics_view(transform, volume, build_functions)


def _scale_intensity(transform: Any, volume: Volume) -> Volume:
    lower, upper = transform.minv, transform.maxv
    if lower is None and upper is None:
        return _map_pointwise(transform, volume)

    def build_functions(population: VoxelPopulation) -> list[TensorFunction]:
        return [
            transforms.ScaleIntensityRange(moments.minimum, moments.maximum, lower, upper)
            if moments.minimum < moments.maximum
            else partial(torch.mul, other=1 if lower is None else lower)
            for moments in population.compute_statistics()
        ]

    return _build_statistics_view(transform, volume, build_functions)


def _scale_percentiles(transform: Any, volume: Volume) -> Volume:
    percents, lower, upper = (transform.lower, transform.upper), transform.b_min, transform.b_max
    if transform.relative:
        if lower is None or upper is None:
            raise PipelineError(f"`relative` needs b_min and b_max, got {lower} and {upper}")
        lower, upper = [lower + (upper - lower) * percent / 100 for percent in percents]

    def build_functions(population: VoxelPopulation) -> list[TensorFunction]:
        return [
            transforms.ScaleIntensityRange(a_min, a_max, lower, upper, clip=transform.clip)
            for a_min, a_max in population.compute_percentiles(percents).tolist()
        ]

    return _build_statistics_view(transform, volume, build_functions)


def _clip_percentiles(transform: Any, volume: Volume) -> Volume:
    percents = (transform.lower or 0, transform.upper or 0)

    def clip_voxels(bounds: list[float], voxels: torch.Tensor) -> Any:
        lower = None if transform.lower is None else bounds[0]
        upper = None if transform.upper is None else bounds[1]
        if transform.sharpness_factor is None:
            return voxels.clamp(lower, upper)
        # Use NumPy: with AVX-512, torch rounds the last elements of an array differently.
        return soft_clip(voxels.numpy(), transform.sharpness_factor, lower, upper)

    def build_functions(population: VoxelPopulation) -> list[TensorFunction]:
        bounds_by_channel = population.compute_percentiles(percents).tolist()
        return [partial(clip_voxels, bounds) for bounds in bounds_by_channel]

    return _build_statistics_view(transform, volume, build_functions)


def _expand_to_axes(name: str, values: Any, volume: Volume) -> dict[int, Any]:
    """Map each spatial axis to its value of MONAI's argument `name`, which is in x, y, z order."""
    axes = [axis for axis in (2, 1, 0) if axis not in get_image_singleton_axes(volume.grid)]
    if np.shape(values) not in ((), (len(axes),)):
        raise PipelineError(f"{name} needs one value or {len(axes)}, got {values}")
    return dict(zip(axes, np.broadcast_to(values, len(axes)).tolist(), strict=True))


def _smooth_intensity(transform: Any, volume: Volume) -> Volume:
    check_volume_role("image", volume)
    kernels = {
        axis: gaussian_1d(torch.tensor(sigma), truncated=4.0, approx=transform.approx).numpy()
        for axis, sigma in _expand_to_axes("sigma", transform.sigma, volume).items()
    }

    def smooth_voxels(voxels: Array, _: Grid) -> Array:
        # Use SciPy: the rounding of torch's convolution depends on the shape of the box.
        voxels = voxels.astype(np.float32, copy=False)
        for axis, kernel in kernels.items():
            voxels = correlate1d(voxels, kernel, axis + 1, mode="constant")
        return voxels

    halo = tuple(len(kernels[axis]) // 2 if axis in kernels else 0 for axis in range(3))
    return NeighborhoodView(volume, smooth_voxels, halo, np.float32)


def _run_on_proxy(transform: Any, volume: Volume, proxy: Array) -> tuple[Array, Grid]:
    """Run `transform` on the z, y, x array `proxy`, with the affine of `volume`."""
    grid, axes = Grid(proxy.shape, volume.grid.affine), get_image_singleton_axes(volume.grid)
    return ExternalCallable(type(transform).__name__, transform)(proxy[None], grid, axes)


def _reorder_axes(transform: Any, volume: Volume) -> Volume:
    _, grid = _run_on_proxy(transform, volume, np.zeros(np.minimum(2, volume.grid.shape)))
    index_map = grid.compute_index_map(volume.grid)[:3, :3]
    axes = np.abs(index_map).argmax(axis=0)
    return reorder_volume(volume, axes.tolist(), (index_map[axes, range(3)] < 0).tolist())


def _resample_spacing(transform: Any, volume: Volume) -> Volume | None:
    mode, directions = transform.sp_resample.mode, volume.grid.affine[:3, :3] / volume.grid.spacing
    if (
        mode not in ("bilinear", "nearest")
        or transform.sp_resample.padding_mode != "border"
        or transform.diagonal
        or transform.scale_extent
        or transform.recompute_affine
        or not np.allclose(directions.T @ directions, np.eye(3), atol=1e-4)
    ):
        return None
    _, proxy_grid = _run_on_proxy(transform, volume, np.zeros(np.minimum(2, volume.grid.shape)))
    # `min_pixdim` and `max_pixdim` may retain the spacing of an axis, which MONAI writes as -1.
    # It measures the spacing of a 2D image in the projection to the first two world axes.
    affines = np.stack([volume.grid.affine, proxy_grid.affine])
    world_axis_count = 2 if volume.grid.shape[0] == 1 else 3
    is_retained = np.isclose(*np.linalg.norm(affines[:, :world_axis_count, 2::-1], axis=1))
    pixdim = np.r_[transform.pixdim, transform.pixdim[[-1, -1]]]
    grid = compute_spacing_grid(volume.grid, np.where(is_retained, -1, pixdim[:3]))
    resample_ramp = partial(resample_index_ramp, align_corners=transform.sp_resample.align_corners)
    ramps, (grid, *_) = zip(*(resample_ramp(volume.grid, grid, n) for n in range(3)), strict=True)
    if mode == "nearest":
        return _GatherView(volume, grid, [ramp.astype(np.intp) for ramp in ramps])
    return WarpView(volume, grid, margin=math.inf)


class _GatherView(View):
    """A view that gathers the source's planes at non-decreasing `indices` along each axis."""

    is_expensive = True

    def __init__(self, source: Volume, grid: Grid, indices: Sequence[Array]) -> None:
        super().__init__(source, grid)
        self._indices = indices

    def read(self, box: Box) -> Array:
        indices_by_axis = [self._indices[axis][box.slices[axis + 1]] for axis in range(3)]
        start = tuple(int(indices[0]) for indices in indices_by_axis)
        stop = tuple(int(indices[-1]) + 1 for indices in indices_by_axis)
        voxels = self.source.read(Box(start, stop))
        for axis, indices in enumerate(indices_by_axis, 1):
            voxels = voxels.take(indices - indices[0], axis)
        return voxels

    def estimate_read_bytes(self, shape: Shape) -> int:
        span = np.ceil(np.multiply(shape, self.source.grid.shape) / self.grid.shape).astype(int) + 2
        source_shape = tuple(np.minimum(span, self.source.grid.shape).tolist())
        copy_bytes = self.compute_nbytes(tuple(map(max, source_shape, shape)))
        return self.source.estimate_read_bytes(source_shape) + 2 * copy_bytes


def _crop_foreground(transform: Any, volume: Volume, mask: Volume | None = None) -> Volume | None:
    if (
        getattr(transform.select_fn, "__name__", "") != "is_positive"
        or transform.channel_indices is not None
        or transform.padder.mode != "constant"
    ):
        return None
    if mask and not mask.grid.is_equivalent(volume.grid):
        raise PipelineError(f"source_key has the grid {mask.grid}, expected {volume.grid}")
    if (box := compute_bounding_box(mask or volume, 0)) is None:
        raise PipelineError("there is no foreground, so MONAI would return an empty volume")
    margins = _expand_to_axes("margin", transform.margin, volume)
    divisors = _expand_to_axes("k_divisible", transform.k_divisible, volume)
    box = box.add_halo(tuple(margins.get(axis, 0) for axis in range(3)))
    if transform.allow_smaller:
        box &= volume.grid.box
    padding = np.negative(box.shape) % [max(1, divisors.get(axis, 1)) for axis in range(3)]
    grid = volume.grid.get_subgrid(Box.from_shape(box.shape + padding, box.start - padding // 2))
    return resample_to_grid(volume, grid, transform.padder.kwargs.get("value", 0))


VIEW_BUILDERS: dict[str, Callable[[Any, Volume], Volume | None]] = {
    "ScaleIntensityRange": _map_pointwise,
    "ThresholdIntensity": _map_pointwise,
    "AsDiscrete": _discretize_values,
    "MapLabelValue": _map_label_values,
    "NormalizeIntensity": _normalize_intensity,
    "ScaleIntensity": _scale_intensity,
    "ScaleIntensityRangePercentiles": _scale_percentiles,
    "ClipIntensityPercentiles": _clip_percentiles,
    "GaussianSmooth": _smooth_intensity,
    "Flip": _reorder_axes,
    "Orientation": _reorder_axes,
    "Spacing": _resample_spacing,
    "CropForeground": _crop_foreground,
}
"""Each function builds the view of one array transform, or returns None if it cannot stream."""
