"""The adapter from any deterministic callable to the `Transform` interface.

The adapter streams where streaming is known to be exact. Otherwise it reads the full volume. A
probe on a small phantom measures the transform's memory, and checks its determinism and its halo.
"""

__lazy_modules__ = ["pipeline.transforms.adapters.streaming"]

import inspect
import logging
import tracemalloc
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.core.errors import PipelineError, add_error_context
from pipeline.core.geometry import Box, Grid, Shape
from pipeline.core.statistics import Array
from pipeline.core.units import format_bytes
from pipeline.core.volume import Role, Volume
from pipeline.transforms.adapters.invocation import (
    ExternalCallable,
    TransformFactory,
    cast_output,
    get_image_singleton_axes,
    instantiate_by_role,
    is_monai_spatial,
    is_monai_transform,
    select_key_arguments,
)
from pipeline.transforms.adapters.streaming import create_streaming_adapter
from pipeline.transforms.base import Context, Transform
from pipeline.transforms.views import (
    FullVolumeView,
    NeighborhoodView,
    cast_volume,
    resample_to_grid,
)

logger = logging.getLogger(__name__)

GridFunction = Callable[[Array, Grid], tuple[Array, Grid]]
_PHANTOM_SHAPE = (40, 44, 48)
_REDUNDANT_TRANSFORMS = ("LoadImage", "EnsureChannelFirst", "EnsureType", "ToTensor")


def adapt_transform(
    definition: Any,
    arguments: Mapping[str, Any],
    groups: Sequence[str],
    factory: TransformFactory,
) -> Transform:
    """Build a `Transform` from a MONAI transform or a user's callable.

    Args:
        definition: The class or function.
        arguments: Its arguments from the config, which may include `halo` and `inverse`.
        groups: The destination group and the source group of the transform chain.
        factory: Instantiates `definition`.

    Raises:
        PipelineError: If the transform is random or redundant, or if an argument is invalid.
    """
    name, arguments = getattr(definition, "__name__", "the transform"), dict(arguments)
    halo, inverse, key = arguments.pop("halo", None), arguments.pop("inverse", True), None
    if not isinstance(inverse, bool):
        raise PipelineError(f"inverse: expected true or false, got {inverse!r}")
    if is_monai_transform(definition) and name.removesuffix("d") in _REDUNDANT_TRANSFORMS:
        raise PipelineError(f"remove {name}: volumes are already channel-first tensors")
    if is_monai_transform(definition, "RandomizableTrait"):
        raise PipelineError(f"{name} is random, so it belongs under `augmentations`")
    if is_monai_transform(definition, "MapTransform"):
        key = (arguments := select_key_arguments(arguments, groups))["keys"]
    if any(is_monai_transform(definition, base) for base in ("Orientation", "Orientationd")):
        # MONAI emits a FutureWarning unless the default `labels` is passed explicitly.
        parameter = inspect.signature(definition).parameters.get("labels")
        if parameter and parameter.default is None:
            arguments.setdefault("labels", None)
    functions = instantiate_by_role(definition, arguments, factory)
    if halo is None:
        halo = getattr(functions["image"], "halo", getattr(definition, "halo", None))
    other_keys = map(arguments.get, ("mask_key", "source_key"))
    adapter = TransformAdapter(
        {role: ExternalCallable(name, function, key) for role, function in functions.items()},
        None if halo is None else _parse_halo(halo),
        [other_key for other_key in other_keys if other_key and other_key != key],
        is_monai_spatial(definition),
        inverse,
    )
    if not is_monai_transform(definition):
        return adapter
    return create_streaming_adapter(definition, arguments, factory, adapter, inverse) or adapter


def _parse_halo(halo: Any) -> Shape:
    widths = list(halo) if isinstance(halo, Sequence) else [np.array(halo, object).tolist()] * 3
    if len(widths) != 3 or not all(type(width) is int and width >= 0 for width in widths):
        raise PipelineError(f"halo: expected one or three non-negative integers, got {halo!r}")
    return tuple(widths)


class ProbeResult(NamedTuple):
    """The properties of a transform, as measured on the phantom.

    Attributes:
        preserves_grid: Whether the output grid equals the input grid.
        channels: The number of output channels.
        copy_count: The peak memory, in float32 copies of the larger of the input and the output.
            The default applies to a transform that fails on the phantom.
    """

    preserves_grid: bool
    channels: int
    copy_count: float = 8


@dataclass(frozen=True)
class TransformAdapter(Transform):
    """Runs a third-party transform on boxes if it has a halo, and otherwise on the full volume.

    Attributes:
        callables: The transform, configured for each role.
        halo: The number of additional voxels that the transform needs on each side, if declared.
        other_groups: The other source groups that a dictionary transform reads.
        is_spatial: Whether the transform may change only some grids, such as by padding.
        inverse: Whether predictions must be converted back to the units of its input.
    """

    callables: Mapping[Role, ExternalCallable]
    halo: Shape | None
    other_groups: Sequence[str]
    is_spatial: bool
    inverse: bool
    _probe_cache: dict[Any, ProbeResult] = field(default_factory=dict)

    def undo(self, prediction: Volume) -> Volume:
        if self.inverse and prediction.role == "image" and not self.is_spatial:
            raise PipelineError(
                "this transform has no inverse, so a prediction cannot be converted back to the "
                "target's units. Use Standardize or Normalize, or add `inverse: false`."
            )
        return prediction

    def relabel(self, labels: Array) -> Array:
        return labels if self.is_spatial else _probe_label_mapping(self.callables["label"], labels)

    def apply(self, volume: Volume, context: Context) -> Volume:
        role, singleton_axes = volume.role, get_image_singleton_axes(volume.grid)
        function, name = self.callables[role], self.callables[role].name
        volume = cast_volume(volume, np.float32) if role == "image" else volume
        other_volumes = {group: context.get_source(group) for group in self.other_groups}

        def run_transform(voxels: Array, grid: Grid) -> tuple[Array, Grid]:
            other_arrays = {
                group: resample_to_grid(other_volume, grid, 0).load_voxels()
                for group, other_volume in other_volumes.items()
            }
            return function(voxels, grid, singleton_axes, other_arrays)

        cache_key = (role, volume.channels, volume.dtype, singleton_axes)
        if cache_key not in self._probe_cache:
            self._probe_cache[cache_key] = _probe_transform(name, run_transform, volume, self.halo)
            logger.debug("Probed %s (halo=%s): %s", name, self.halo, self._probe_cache[cache_key])
        preserves_grid, channels, copy_count = self._probe_cache[cache_key]
        # A non-spatial transform may increase label values, as connected-component labeling does.
        dtype = volume.dtype if self.is_spatial else np.result_type(volume.dtype, np.int16)

        def transform_box(voxels: Array, grid: Grid) -> Array:
            return cast_output(name, run_transform(voxels, grid)[0], dtype, role)

        def create_full_view(grid: Grid, channels: int) -> FullVolumeView:
            def transform_volume(voxels: Array) -> Array:
                output, output_grid = run_transform(voxels, volume.grid)
                if len(output) != channels or not output_grid.is_equivalent(grid):
                    raise PipelineError(
                        f"{name} changes the grid or the channel count of some volumes but not of "
                        f"others, so its memory cannot be planned: expected {channels} channels "
                        f"on {grid}, got {len(output)} on {output_grid}"
                    )
                return cast_output(name, output, dtype, role)

            return FullVolumeView(volume, name, transform_volume, grid, channels, dtype, copy_count)

        if self.halo is not None:
            return NeighborhoodView(volume, transform_box, self.halo, dtype, channels, copy_count)
        view = create_full_view(volume.grid, channels)
        if preserves_grid and not self.is_spatial:
            return view
        # The output grid of this case is known only after running the transform.
        if (required_bytes := view.estimate_load_bytes()) > context.budget_bytes:
            raise PipelineError(
                f"{name} needs the full volume and {format_bytes(required_bytes)}, but the "
                f"memory budget is {format_bytes(context.budget_bytes)}. Increase memory_budget, "
                "or use a transform that streams."
            )
        with add_error_context("computing its output grid"):
            output, output_grid = run_transform(volume.load_voxels(), volume.grid)
        return create_full_view(output_grid, len(output))


def _probe_transform(
    name: str, function: GridFunction, volume: Volume, halo: Shape | None
) -> ProbeResult:
    """Run `function` on a phantom with the role, dtype and channels of `volume`.

    Returns:
        The measured properties, or defaults if `halo` is None and `function` fails on the phantom.

    Raises:
        PipelineError: If the function is random, or if `halo` is too small.
    """
    padded_shape = Box.from_shape(_PHANTOM_SHAPE).add_halo(halo or (0, 0, 0)).shape
    shape = tuple(np.where(np.equal(volume.grid.shape, 1), 1, padded_shape).tolist())
    grid, phantom = Grid(shape, volume.grid.affine), _create_phantom(volume, shape)
    try:
        output, output_grid = function(phantom.copy(), grid)
    except PipelineError:
        if halo is None:
            return ProbeResult(False, volume.channels)
        raise
    repeated_output, peak_bytes = _measure_peak_bytes(function, phantom.copy(), grid)
    if not np.array_equal(output, repeated_output, equal_nan=True):
        raise PipelineError(f"{name} is not deterministic. It belongs under `augmentations`.")
    preserves_grid = output_grid.is_equivalent(grid)
    if halo is not None:
        box = Box.from_shape(np.maximum(1, np.array(shape) // 4), np.array(shape) // 2)
        halo_box = box.add_halo(halo) & grid.box
        box_output, _ = function(phantom[halo_box.slices].copy(), grid.get_subgrid(halo_box))
        tolerance = 1e-4 * np.abs(output).max()
        if not preserves_grid or not np.allclose(
            box_output[box.get_relative_slices(halo_box)], output[box.slices], 1e-4, tolerance
        ):
            raise PipelineError(
                f"{name} declares halo={list(halo)}, but its output for a region differs from the "
                "same region of its full output. Increase `halo` or remove it."
            )
    # Add one copy for allocations inside libraries, which are not traced.
    copy_count = peak_bytes / (4 * max(phantom.size, output.size)) + 1
    return ProbeResult(preserves_grid, len(output), copy_count)


def _probe_label_mapping(function: GridFunction, labels: Array) -> Array:
    """Return the output for each of `labels`, or `labels` if the output depends on position."""
    label_values = np.union1d(labels, [0])
    shape = (1, 8, 16, 8 * len(label_values))
    indices = np.random.default_rng(0).permutation(np.arange(np.prod(shape)) % len(label_values))
    try:
        output, _ = function(label_values[indices].reshape(shape), Grid(shape[1:], np.eye(4)))
    except PipelineError:
        return labels
    if output.shape != shape:
        return labels
    lookup_table = np.zeros(len(label_values), np.int64)
    lookup_table[indices] = output.ravel()
    is_pointwise = lookup_table.any() and np.array_equal(lookup_table[indices], output.ravel())
    return lookup_table[np.searchsorted(label_values, labels)] if is_pointwise else labels


def _create_phantom(volume: Volume, shape: Shape) -> Array:
    noise = np.random.default_rng(0).random((volume.channels, *shape))
    if volume.role == "label":
        return (noise > 0.97).astype(volume.dtype)
    # The gradient makes a region's statistics differ from those of the full phantom.
    return np.asarray(noise * (20 + np.indices(shape).sum(axis=0)), volume.dtype)


def _measure_peak_bytes(function: GridFunction, voxels: Array, grid: Grid) -> tuple[Array, int]:
    """Return the output and the peak memory. tracemalloc traces NumPy's arrays, not torch's."""
    was_tracing = tracemalloc.is_tracing()
    with _TensorMemoryTracker() as tracker:
        torch.zeros(1)  # the first dispatch imports modules, whose memory must be excluded
        tracemalloc.start()
        tracemalloc.reset_peak()
        baseline_bytes, _ = tracemalloc.get_traced_memory()
        try:
            output, _ = function(voxels, grid)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            if not was_tracing:
                tracemalloc.stop()
    return output, peak_bytes - baseline_bytes + tracker.peak_bytes


class _TensorMemoryTracker(TorchDispatchMode):
    """Tracks the peak total size of the live storages that torch operators have allocated."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak_bytes = 0
        self._bytes_by_address: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        input_addresses = {storage.data_ptr() for storage in _collect_storages((args, kwargs))}
        for storage in _collect_storages(output):
            if (address := storage.data_ptr()) not in input_addresses:
                self._bytes_by_address[address] = storage.nbytes()
                weakref.finalize(storage, self._bytes_by_address.pop, address, None)
        self.peak_bytes = max(self.peak_bytes, sum(self._bytes_by_address.values()))
        return output


def _collect_storages(tree: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
