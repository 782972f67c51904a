"""The NRRD format (.nrrd and .nhdr). pynrrd parses the header."""

__lazy_modules__ = ["nrrd", "nrrd.reader"]

import io
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nrrd
import numpy as np
from nrrd.reader import _determine_datatype

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Grid, Matrix, build_affine
from pipeline.core.volume import SourceMetadata
from pipeline.io.formats import voxels
from pipeline.io.formats.base import HeaderReader
from pipeline.io.formats.voxels import MAX_HEADER_BYTES, EncodedPayload, Encoding, ImageHeader

_ENCODING_BY_NAME: dict[str, Encoding] = {"raw": "raw", "gzip": "zlib", "gz": "zlib"}
_ENCODING_BY_NAME |= {"bzip2": "bz2", "bz2": "bz2", "ascii": "text", "text": "text", "txt": "text"}
_LPS_SIGNS_BY_SPACE = {"ras": (-1, -1, 1), "las": (1, -1, 1)}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_MAX_DATA_FILES = 1 << 20


class NrrdReader(HeaderReader):
    """Reads NRRD files, including the segment names of a 3D Slicer segmentation."""

    extensions, detached_extension, output_extension = (".nrrd", ".nhdr"), ".nhdr", ".nrrd"

    @np.errstate(all="ignore")  # Grid rejects the NaN and infinity of a corrupt header.
    def read_header(self, path: Path) -> ImageHeader:
        with path.open("rb") as file:
            prefix = file.read(MAX_HEADER_BYTES)
        separator = re.search(rb"\n\r?\n", prefix)
        if not prefix.startswith(b"NRRD") or (not separator and len(prefix) == MAX_HEADER_BYTES):
            raise PipelineError(f"expected a NRRD header of up to {MAX_HEADER_BYTES:,} bytes")
        text_bytes, header_bytes = separator.span() if separator else (len(prefix), len(prefix))
        raw_lines = io.BytesIO(prefix[:text_bytes])
        lines = [line.decode(errors="surrogateescape").rstrip() for line in raw_lines]
        try:
            return _parse_header(path, lines, header_bytes)
        except KeyError as error:
            raise PipelineError(f"invalid NRRD header: {error} is missing or unknown") from None
        except (nrrd.NRRDError, ValueError, IndexError, TypeError, OverflowError) as error:
            raise PipelineError(f"invalid NRRD header ({error})") from None


def _parse_header(path: Path, lines: list[str], header_bytes: int) -> ImageHeader:
    is_list_field = [bool(re.match(r"data ?file: *LIST", line)) for line in lines]
    list_start = is_list_field.index(True) + 1 if any(is_list_field) else len(lines)
    # Omit the key-value pairs: pynrrd treats them as fields, and so rejects a repeated key.
    field_lines = (line for line in lines[:list_start] if ":=" not in line.partition(": ")[0])
    fields = {name.replace(" ", ""): value for name, value in nrrd.read_header(field_lines).items()}
    if fields["type"] == "block":
        raise PipelineError("unsupported type block; expected integers or real numbers")
    dtype, extents = _determine_datatype(fields), [int(extent) for extent in fields["sizes"]]
    spatial_axes, channel_axes = _classify_axes(fields, extents)

    if (encoding := _ENCODING_BY_NAME.get(fields["encoding"].lower())) is None:
        raise PipelineError(
            f"unsupported encoding '{fields['encoding']}'; expected raw, gzip, bzip2 or text"
        )
    data_paths = [path]
    if data_file := fields.get("datafile"):
        max_files = min(math.prod(extents[1:]), _MAX_DATA_FILES)
        data_paths = voxels.resolve_data_files(data_file, lines[list_start:], path, max_files)
    skip_bytes = max(voxels.SKIP_TO_END, fields.get("byteskip", 0))
    offset, line_count = 0 if data_file else header_bytes, fields.get("lineskip", 0)
    shape = (1, *(extents[axis] for axis in reversed(spatial_axes)))[-3:]
    offsets = {file: _skip_lines(file, offset, line_count) for file in data_paths}
    return ImageHeader(
        Grid(shape, _parse_affine(fields, spatial_axes)),
        math.prod(extents[axis] for axis in channel_axes),
        dtype,
        [EncodedPayload(file, encoding, offsets[file], skip_bytes) for file in data_paths],
        SourceMetadata(dimension_count=len(spatial_axes), segments=_parse_segments(lines) or None),
        is_interleaved=channel_axes < spatial_axes,
        allows_trailing_bytes=encoding == "raw",
    )


def _classify_axes(fields: Mapping[str, Any], extents: list[int]) -> tuple[list[int], list[int]]:
    """Return the spatial axes, and a list of at most one channel axis."""
    if len(extents) != fields["dimension"]:
        raise ValueError(f"sizes {extents} does not match dimension {fields['dimension']}")
    axes = range(len(extents))
    if (directions := fields.get("spacedirections")) is not None:
        is_spatial = [vector is not None and not np.isnan(vector).all() for vector in directions]
    else:
        axis_kinds = fields.get("kinds", ["domain"] * 3 + ["list"] * len(extents))
        is_spatial = [axis_kind.lower() in _SPATIAL_KINDS for axis_kind in axis_kinds]
    spatial_axes = [axis for axis in axes if is_spatial[axis]]
    if directions is not None:  # ITK gives the fourth axis of a 4D image a direction too.
        spatial_axes = spatial_axes[:3]
    channel_axes = [axis for axis in axes if axis not in spatial_axes and extents[axis] != 1]
    is_supported = len(spatial_axes) in (2, 3) and len(channel_axes) <= 1
    if not is_supported or any(spatial_axes[0] < axis < spatial_axes[-1] for axis in channel_axes):
        raise PipelineError(f"sizes: {extents}; expected 2D or 3D, with channels first or last")
    return spatial_axes, channel_axes


def _parse_affine(fields: Mapping[str, Any], spatial_axes: list[int]) -> Matrix:
    axes, origin = np.eye(3), np.zeros(3)
    if "spacedirections" in fields:
        for column, axis in enumerate(spatial_axes):
            axes[:, column] = [*fields["spacedirections"][axis], 0][:3]
        if any(np.any(fields["spacedirections"][axis][3:]) for axis in spatial_axes):
            raise PipelineError("unsupported space directions: x, y and z must be the first axes")
        origin[:] = [*fields.get("spaceorigin", origin), 0][:3]
        if len(spatial_axes) == 2 and (normal := np.cross(axes[:, 0], axes[:, 1])).any():
            axes[:, 2] = normal / np.linalg.norm(normal)
    else:
        centerings = fields.get("centerings", fields.get("centers", "").split())
        for column, axis in enumerate(spatial_axes):
            spacing = fields["spacings"][axis] if "spacings" in fields else np.nan
            axis_min = fields["axismins"][axis] if "axismins" in fields else np.nan
            axes[column, column] = spacing = 1 if np.isnan(spacing) else spacing
            is_cell_centered = centerings[axis : axis + 1] != ["node"]
            origin[column] = 0 if np.isnan(axis_min) else axis_min + is_cell_centered * spacing / 2
    axis_unit = fields["units"][spatial_axes[0]] if "units" in fields else ""
    unit_size_mm = voxels.parse_length_unit(fields.get("spaceunits", [axis_unit])[0])
    space = fields.get("space", "").lower()
    space_code = "".join(word[0] for word in space.split("-")) if "-" in space else space
    scale = np.multiply(_LPS_SIGNS_BY_SPACE.get(space_code[:3], (1, 1, 1)), unit_size_mm)
    return build_affine((scale[:, None] * axes)[:, ::-1], scale * origin)


def _parse_segments(lines: Sequence[str]) -> list[dict[str, Any]]:
    """Return the name, label value, layer and color of each segment that 3D Slicer has declared."""
    text = "\n".join(lines).encode(errors="surrogateescape").decode(errors="replace")
    labels = dict(re.findall(r"(?m)^Segment(\d+)_LabelValue:= *(\d{1,18})$", text))
    layers = dict(re.findall(r"(?m)^Segment(\d+)_Layer:= *(\d{1,18})$", text))
    color_pattern = r"(?m)^Segment(\d+)_Color:= *" + " +".join([r"([01](?:\.\d*)?)"] * 3) + "$"
    colors = {
        key: {"color": [min(255, round(255 * float(component))) for component in components]}
        for key, *components in re.findall(color_pattern, text)
    }
    # Before Slicer 4.11, each segment was a binary mask in a separate layer.
    return [
        {"name": name, "label_value": int(labels.get(key, 1)), "layer": int(layers.get(key, key))}
        | colors.get(key, {})
        for key, name in re.findall(r"(?m)^Segment(\d{1,9})_Name:= *(.*)", text)
    ]


def _skip_lines(path: Path, offset: int, line_count: int) -> int:
    """Return the file offset that is `line_count` lines after `offset`."""
    if not line_count:
        return offset
    with voxels.require_regular_file(path).open("rb") as file:
        file.seek(offset)
        lines = io.BytesIO(file.read(MAX_HEADER_BYTES))
    return offset + sum(map(len, itertools.islice(lines, line_count)))
