"""The OME-Zarr format, versions 0.4 and 0.5. tensorstore reads the voxels."""

import math
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.geometry import AXIS_DIRECTIONS, Box, Grid, Matrix, build_affine
from pipeline.core.statistics import Array
from pipeline.core.volume import Role, SourceMetadata, Volume
from pipeline.io.files import list_visible_entries, read_json, write_atomically
from pipeline.io.formats.base import ScanReader, ScanWriter, VolumeContext
from pipeline.io.formats.voxels import check_limits, parse_length_unit, require_finite, round_labels
from pipeline.io.store.access import format_tensorstore_error, open_array
from pipeline.io.store.metadata import OME_ORIENTATIONS
from pipeline.io.store.volume import StoredVolume
from pipeline.io.store.writer import DEFAULT_PATCH_SHAPE, write_stored_volume

_MAX_CHUNK_BYTES = 1 << 31
_DTYPE_PROMOTIONS = {"bool": "uint8", "float16": "float32"}
_LETTERS_BY_ORIENTATION = {orientation: letter for letter, orientation in OME_ORIENTATIONS.items()}


class OmeZarrReader(ScanReader):
    """Reads an OME-Zarr image that this package or another program has written."""

    extensions, output_extension = (".ome.zarr", ".zarr"), ".zarr"

    def can_read(self, path: Path) -> bool:
        return path.name.lower().endswith(self.extensions)

    def is_scan(self, path: Path) -> bool:
        return not path.is_dir() or is_ome_zarr_image(path)

    def list_files(self, path: Path) -> list[Path]:
        if not path.is_dir():
            return super().list_files(path)
        return sorted(filter(Path.is_file, path.rglob("*")))

    def open_volume(self, path: Path, role: Role, scratch_directory: Path | None) -> VolumeContext:
        try:
            attributes = _read_attributes(path)
            if _is_collection(attributes):
                attributes = _read_attributes(path := _find_single_image(path))
            if "pipeline" not in attributes:
                multiscale = attributes.get("ome", attributes)["multiscales"][0]
                return nullcontext(round_labels(_OmeZarrVolume(path, multiscale, role)))
        except (LookupError, TypeError, AttributeError) as error:
            raise PipelineError(f"not an OME-Zarr 0.4 or 0.5 image ({error!r})") from None
        except ValueError as error:
            cause = format_tensorstore_error(error)  # A valid array can have an unknown codec.
            raise PipelineError(f"cannot open the image ({cause})") from None
        _check_level_path(path / "0", path)
        volume = StoredVolume(path)  # The `pipeline` attribute has the full affine, unlike `ome`.
        if volume.role != role:
            raise PipelineError(f"the image was written with the role {volume.role}, not {role}")
        return nullcontext(volume)


class OmeZarrWriter(ScanWriter):
    """Writes an OME-Zarr 0.5 image with the layout of a stored volume."""

    extension, is_interleaved = ".zarr", False

    def write_volume(self, volume: Volume, path: Path, metadata: SourceMetadata) -> None:
        with write_atomically(path) as partial_path:
            write_stored_volume(volume, partial_path, DEFAULT_PATCH_SHAPE, {"name": path.name})


def is_ome_zarr_image(directory: Path) -> bool:
    """Return whether `directory` is an image, even a corrupt one, as opposed to a store."""
    with suppress(PipelineError, AttributeError):
        attributes = _read_attributes(directory)
        return "multiscales" in attributes.get("ome", attributes) or _is_collection(attributes)
    return (directory / ".zattrs").exists() or (directory / "0").is_dir()


class _OmeZarrVolume(Volume):
    """The highest-resolution level of a multiscale image."""

    def __init__(self, directory: Path, multiscale: Any, role: Role) -> None:
        driver = "zarr3" if (directory / "zarr.json").exists() else "zarr"
        level_path = directory / multiscale["datasets"][0]["path"]
        _check_level_path(level_path, directory)
        array = open_array(level_path, {"driver": driver}, read=True)
        spatial_axes = _find_spatial_axes(multiscale["axes"])
        non_spatial_axes = [axis for axis in range(array.rank) if axis not in spatial_axes]
        channel_extents = [array.shape[axis] for axis in non_spatial_axes if array.shape[axis] != 1]
        is_supported = len(spatial_axes) in (2, 3) and len(channel_extents) <= 1
        if len(multiscale["axes"]) != array.rank or not is_supported:
            raise PipelineError(f"shape {array.shape}; expected 2D or 3D, with one channel axis")
        shape = (1, *(array.shape[axis] for axis in spatial_axes))[-3:]
        dtype = np.dtype(_DTYPE_PROMOTIONS.get(array.dtype.name, array.dtype.name))
        check_limits(channel_count := math.prod(channel_extents), shape, dtype)
        chunk_shape = array.chunk_layout.read_chunk.shape or ()
        if math.prod(extent or 1 for extent in chunk_shape) * dtype.itemsize > _MAX_CHUNK_BYTES:
            raise PipelineError(f"chunks of shape {chunk_shape} exceed {_MAX_CHUNK_BYTES:,} bytes")
        grid = Grid(shape, _parse_affine(multiscale, spatial_axes))
        super().__init__(grid, channel_count, dtype, role)
        self._directory, self._dimension_count = directory, len(spatial_axes)
        self._array = array.transpose([*non_spatial_axes, *spatial_axes])

    def read(self, box: Box) -> Array:
        try:
            region = self._array[..., *box.slices[-self._dimension_count :]]
            voxels = region.read(order="C").result()
        except ValueError as error:
            cause = format_tensorstore_error(error)
            raise PipelineError(f"{self._directory} is corrupt ({cause})") from None
        voxels = voxels.reshape(self.channels, *box.shape).astype(self.dtype, copy=False)
        return require_finite(voxels, box, self._directory)


def _is_collection(attributes: Any) -> bool:
    """Return whether a group has the layout of bioformats2raw, with images in 0, 1 and so on."""
    fields = attributes.get("ome", attributes)
    return "bioformats2raw.layout" in fields and "multiscales" not in fields


def _find_single_image(collection: Path) -> Path:
    names = [path.name for path in list_visible_entries(collection) if path.is_dir()]
    if (names := [name for name in names if name != "OME"]) != ["0"]:
        raise PipelineError(
            f"unsupported bioformats2raw collection with the groups {format_names(names)}; "
            "expected the single image 0. Convert one image with `bioformats2raw --series N`, or "
            "link to its group with a name that ends in .zarr"
        )
    _check_level_path(collection / "0", collection)
    return collection / "0"


def _check_level_path(level_path: Path, directory: Path) -> None:
    if not level_path.resolve().is_relative_to(directory.resolve()):
        raise PipelineError(f"the dataset path {str(level_path)!r} is outside the image")


def _read_attributes(directory: Path) -> Any:
    if (directory / "zarr.json").exists():
        return read_json(directory / "zarr.json").get("attributes", {})
    return read_json(directory / ".zattrs")


def _find_spatial_axes(axes: Any) -> list[int]:
    """Return the indices of z, y and x: by name if the axes have these names, or else in order."""
    axis_names = {
        index: axis["name"].lower()
        for index, axis in enumerate(axes)
        if axis.get("type") == "space" or ("type" not in axis and axis["name"] in ("z", "y", "x"))
    }
    is_zyx = set(axis_names.values()) <= {"z", "y", "x"}
    return sorted(axis_names, key=axis_names.__getitem__, reverse=True) if is_zyx else [*axis_names]


def _parse_affine(multiscale: Any, spatial_axes: list[int]) -> Matrix:
    """Return the affine of the first level. Axes without an `orientation` are assumed LPS."""
    axes = multiscale["axes"]
    scale, offset = np.ones(len(axes)), np.zeros(len(axes))
    for node in (multiscale["datasets"][0], multiscale):
        for transform in node.get("coordinateTransformations", ()):
            if transform["type"] == "scale":
                scale, offset = scale * transform["scale"], offset * transform["scale"]
            elif transform["type"] != "identity":
                offset = offset + transform["translation"]
    matrix, origin = np.zeros((3, 3)), np.zeros(3)
    for column, index in enumerate(spatial_axes, 3 - len(spatial_axes)):
        orientation = (axes[index].get("orientation") or {}).get("value")
        axis_code = _LETTERS_BY_ORIENTATION[orientation] if orientation else "SPL"[column]
        row, sign = AXIS_DIRECTIONS[axis_code]
        unit_scale = sign * parse_length_unit(axes[index].get("unit") or "")
        matrix[row, column], origin[row] = unit_scale * scale[index], unit_scale * offset[index]
    if len(spatial_axes) == 2:
        matrix[:, 0] = ~matrix.any(axis=1)
    return build_affine(matrix, origin)
