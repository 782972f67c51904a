"""The `Volume` interface, through which scans, stores, transforms and predictions are read."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.geometry import Box, Grid, Shape, compute_block_shape
from pipeline.core.statistics import Array, Statistics, merge_statistics

PadValue = float | Sequence[float] | None
Role = Literal["image", "label"]
ROLES: tuple[Role, ...] = get_args(Role)

# Every pass over a volume uses the same block size, so that no sum depends on available memory.
BLOCK_UNIT_SHAPE, BLOCK_VOXELS = (32, 32, 32), 1 << 19


@dataclass(frozen=True)
class SourceMetadata:
    """The non-geometric fields of a scan's header. The field names are the stored keys."""

    patient_hash: str | None = None
    """The hash of DICOM's PatientID."""
    modality: str | None = None
    """DICOM's Modality, such as "CT" or "PT"."""
    dimension_count: int = 3
    """The number of spatial axes in the file: 2 or 3."""
    nifti_geometry: dict[str, Any] | None = field(default=None, hash=False)
    """A NIfTI header's sform, qform, pixdim and units, by field name."""
    dicom_uids: dict[str, str] | None = field(default=None, hash=False)
    """DICOM's StudyInstanceUID, SeriesInstanceUID and FrameOfReferenceUID, by keyword."""
    segments: list[dict[str, Any]] | None = field(default=None, hash=False)
    """The `name`, `label_value`, `layer` and optional `color` of each 3D Slicer segment."""
    dicom_frames: dict[str, Any] | None = field(default=None, compare=False)
    """The images that a DICOM result references. `class_uid` is their SOPClassUID. `frames` has
    the SOPInstanceUID, the frame number or None, and the possibly fractional z index of each."""
    unit: str | None = None
    """The unit of the voxels of a DICOM PET image, such as "SUVbw" or "Bq/ml"."""
    source_unit: str | None = None
    """The unit in the files of that image."""
    suv_factor: float | None = None
    """The SUV of one `source_unit`, if the headers allow a conversion."""


class LazyValue[T]:
    """A value that one thread computes on first use, while other threads wait for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cached_values: list[T] = []

    def get_or_compute(self, factory: Callable[[], T]) -> T:
        if not self._cached_values:
            with self._lock:
                if not self._cached_values:
                    self._cached_values.append(factory())
        return self._cached_values[0]


class Volume(ABC):
    """A multi-channel array on a grid, of which any box can be read.

    Subclasses implement `read`. Constructing a volume reads no voxels, and reading is thread-safe.

    Args:
        grid: The shape and the affine.
        channels: The number of channels.
        dtype: The dtype of the arrays that `read` returns.
        role: "image" or "label", which selects the interpolation and the pad value.
    """

    is_expensive = False
    """Whether reading a precomputed copy would be much faster than reading this volume."""
    metadata = SourceMetadata()
    """The metadata of a scan file or of its stored copy. A view has the default."""
    undrawn_labels: Mapping[int, int] = MappingProxyType({})
    """For a label map in which some structures are not drawn, each value that includes such a
    structure, with the value that its voxels have instead. A view has the default."""
    labels_by_structure: Mapping[int, Sequence[int]] = MappingProxyType({})
    """For a label map with overlapping structures, the value of each such structure, with all
    values that include it. A view has the default."""

    def __init__(self, grid: Grid, channels: int, dtype: DTypeLike, role: Role) -> None:
        self.grid = grid
        self.channels = channels
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.role: Role = role
        self.is_one_hot = False
        """Whether this is a label map with one channel per label."""
        self.occupied_planes: Sequence[bytes] = ()
        """For each axis, a flag per plane that is 1 if it has non-zero voxels. Empty if unknown."""
        self._minimum = LazyValue[Array]()

    @abstractmethod
    def read(self, box: Box) -> Array:
        """Read the voxels of `box`, which must lie inside the grid.

        Returns:
            An array with the axes c, z, y, x, which the caller may modify.
        """

    def read_into(self, box: Box, out: Array) -> None:
        """Read `box` into `out`. Subclasses override this to avoid the intermediate copy."""
        out[...] = self.read(box)

    def read_padded(self, box: Box, pad_value: PadValue = None) -> Array:
        """Read a box that may extend beyond the grid, padded as `get_pad_value` specifies."""
        if box.is_inside(self.grid.shape):
            return self.read(box)
        voxels = np.empty((self.channels, *box.shape), self.get_padded_dtype(pad_value))
        self.read_padded_into(box, voxels, pad_value)
        return voxels

    def read_padded_into(self, box: Box, out: Array, pad_value: PadValue = None) -> None:
        if box.is_inside(self.grid.shape):
            return self.read_into(box, out)
        out[...] = self.get_pad_value(pad_value)
        if (intersection := box & self.grid.box).voxel_count:
            self.read_into(intersection, out[intersection.get_relative_slices(box)])

    def get_pad_value(self, pad_value: PadValue) -> Array:
        """Return the background of a label map. For an image, return `pad_value` or its minimum."""
        if self.role == "label":
            return reshape_per_channel([self.is_one_hot, *[0] * (self.channels - 1)], self.dtype)
        if pad_value is None:
            return self.get_minimum()
        return np.broadcast_to(reshape_per_channel(pad_value), (self.channels, 1, 1, 1))

    def get_padded_dtype(self, pad_value: PadValue) -> np.dtype[Any]:
        """Return a dtype that represents `pad_value`, so that -1 does not wrap to 255 in uint8."""
        has_explicit_value = self.role == "image" and pad_value is not None
        return np.result_type(self.dtype, np.float32) if has_explicit_value else self.dtype

    def is_all_zero(self, box: Box) -> bool:
        """Return whether `box` is all zeros according to `occupied_planes`, without a read."""
        axis_ranges = zip(self.occupied_planes, box.start, box.stop, strict=False)
        return any(1 not in flags[start:stop] for flags, start, stop in axis_ranges)

    def iter_lineage(self) -> Iterator["Volume"]:
        """Yield this volume, and then each volume upstream of it, nearest first."""
        yield self

    def pin_buffers(self) -> AbstractContextManager[object]:
        """Retain the results of upstream full-volume transforms across several reads."""
        return nullcontext()

    @property
    def nbytes(self) -> int:
        return self.compute_nbytes(self.grid.shape)

    def compute_nbytes(self, shape: Shape) -> int:
        """Return the size of the array that reading a box of `shape` returns."""
        return self.channels * math.prod(shape) * self.dtype.itemsize

    def estimate_read_bytes(self, shape: Shape) -> int:
        """Return the peak memory of reading a box of `shape`, including the result."""
        return self.compute_nbytes(shape)

    def estimate_pass_bytes(self) -> int:
        """Return the peak memory of a blockwise pass, including a reduction's temporary copies."""
        shape = self.block_shape
        return self.estimate_read_bytes(shape) + 8 * self.channels * math.prod(shape)

    @property
    def block_shape(self) -> Shape:
        shape = compute_block_shape(self.grid.shape, BLOCK_UNIT_SHAPE, BLOCK_VOXELS)
        return tuple(map(min, shape, self.grid.shape))

    def iter_blocks(self) -> Iterator[Box]:
        """Yield disjoint boxes of at most `block_shape` that cover the volume."""
        return self.grid.box.iter_tiles(self.block_shape)

    def load_voxels(self) -> Array:
        """Read the full volume block by block, so that no second full copy is allocated."""
        voxels = np.empty((self.channels, *self.grid.shape), self.dtype)
        with self.pin_buffers():
            for box in self.iter_blocks():
                self.read_into(box, voxels[box.slices])
        return voxels

    def compute_plane_maxima(self) -> list[Array]:
        """Return, for each axis, the maximum of each plane perpendicular to it."""
        plane_maxima = PlaneMaxima(self.grid.shape)
        with self.pin_buffers():
            for box in self.iter_blocks():
                plane_maxima.add_block(box, self.read(box))
        return plane_maxima.maxima

    def compute_statistics(self) -> list[Statistics]:
        """Return the statistics of each channel, reading the voxels only if necessary."""
        if statistics := self.get_known_statistics():
            return statistics
        reducer = Statistics.from_labels if self.role == "label" else Statistics.from_array
        with self.pin_buffers():
            return merge_statistics([*map(reducer, self.read(box))] for box in self.iter_blocks())

    def get_known_statistics(self) -> list[Statistics] | None:
        """Return the statistics if they are available without a pass over the voxels."""
        return None

    def get_minimum(self) -> Array:
        """Return the minimum of each channel, with the shape (c, 1, 1, 1). The result is cached."""
        return self._minimum.get_or_compute(self._find_minimum)

    def _find_minimum(self) -> Array:
        minima = [statistics.minimum for statistics in self.compute_statistics()]
        return reshape_per_channel(minima, self.dtype)


class InPlaceVolume(Volume):
    """A volume whose subclasses implement `read_into`, writing directly into the caller's array."""

    @abstractmethod
    def read_into(self, box: Box, out: Array) -> None: ...

    def read(self, box: Box) -> Array:
        self.read_into(box, voxels := np.empty((self.channels, *box.shape), self.dtype))
        return voxels


class ArrayVolume(InPlaceVolume):
    """A volume backed by an in-memory array with the axes c, z, y, x."""

    def __init__(self, voxels: Array, grid: Grid, role: Role) -> None:
        super().__init__(grid, len(voxels), voxels.dtype, role)
        self.voxels = voxels

    def read_into(self, box: Box, out: Array) -> None:
        if self.is_all_zero(box):
            return out.fill(0)
        copy_rows(self.voxels[box.slices], out)

    def _find_minimum(self) -> Array:
        return reshape_per_channel(self.voxels.min(axis=(1, 2, 3)), self.dtype)


class View(Volume):
    """A volume that is computed from `source` when it is read.

    Args:
        source: The input volume. `grid`, `channels`, `dtype` and `role` default to its values.
    """

    def __init__(
        self,
        source: Volume,
        grid: Grid | None = None,
        channels: int | None = None,
        dtype: DTypeLike | None = None,
        role: Role | None = None,
    ) -> None:
        dtype = source.dtype if dtype is None else dtype
        channels = channels or source.channels
        super().__init__(grid or source.grid, channels, dtype, role or source.role)
        self.source = source
        self.is_one_hot = source.is_one_hot and self.channels == source.channels

    def estimate_read_bytes(self, shape: Shape) -> int:
        return self.source.estimate_read_bytes(shape) + self.compute_nbytes(shape)

    def iter_lineage(self) -> Iterator[Volume]:
        yield self
        yield from self.source.iter_lineage()

    def pin_buffers(self) -> AbstractContextManager[object]:
        return self.source.pin_buffers()


class PlaneMaxima:
    """Accumulates the maximum of each plane, which determines any threshold's bounding box."""

    def __init__(self, shape: Shape) -> None:
        self.maxima = [np.full(extent, -np.inf) for extent in shape]

    def add_block(self, box: Box, voxels: Array) -> None:
        z_projection = voxels.max(axis=(0, 1))
        z_maxima = voxels.reshape(*voxels.shape[:2], -1).max(axis=(0, 2))
        block_maxima = z_maxima, z_projection.max(axis=1), z_projection.max(axis=0)
        for maxima, values, planes in zip(self.maxima, block_maxima, box.slices[1:], strict=True):
            maxima[planes] = np.maximum(maxima[planes], values)


def compute_bounding_box(volume: Volume, threshold: float) -> Box | None:
    """Return the bounding box of the voxels above `threshold`, or None if there are none."""
    plane_maxima = volume.compute_plane_maxima()
    z, y, x = (np.flatnonzero(maxima > threshold).tolist() for maxima in plane_maxima)
    return Box((z[0], y[0], x[0]), (z[-1] + 1, y[-1] + 1, x[-1] + 1)) if z else None


def find_occupied_planes(plane_maxima: Sequence[Iterable[float]]) -> list[bytes]:
    """Convert the plane maxima of a non-negative volume to `Volume.occupied_planes`."""
    return [bytes(bool(maximum > 0) for maximum in maxima) for maxima in plane_maxima]


def copy_rows(voxels: Array, out: Array) -> None:
    """Copy `voxels` into `out`. NumPy is a third faster with each row viewed as one element."""
    if out.dtype == voxels.dtype and out.strides[-1] == voxels.strides[-1] == out.itemsize:
        row_dtype = f"V{out.shape[-1] * out.itemsize}"
        out, voxels = out.view(row_dtype), voxels.view(row_dtype)
    out[...] = voxels


def reshape_per_channel(values: Any, dtype: DTypeLike = np.float32) -> Array:
    """Reshape a scalar, or one value per channel, so that it broadcasts over c, z, y, x."""
    return np.asarray(values, dtype).reshape(-1, 1, 1, 1)


def compute_label_values(volume: Volume) -> list[int]:
    """Return the values that occur in a label map, in ascending order."""
    histogram = sum(volume.compute_statistics(), Statistics()).histogram
    assert histogram is not None, "label maps always have a histogram"
    return [int(label) for label in histogram.values]


def select_label_dtype(minimum: float, maximum: float) -> np.dtype[Any]:
    """Return the narrowest integer dtype that torch supports and that can store the range."""
    for dtype in (np.uint8, np.int16, np.int32):
        if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
            return np.dtype(dtype)
    return np.dtype(np.int64)
