"""The MetaImage format (.mha and .mhd)."""

import math
from pathlib import Path
from typing import IO

import numpy as np
from isal import isal_zlib

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Grid, Matrix, build_affine
from pipeline.core.volume import SourceMetadata
from pipeline.io.formats import voxels
from pipeline.io.formats.base import HeaderReader, ScratchVolume, SequentialWriter
from pipeline.io.formats.voxels import MAX_HEADER_BYTES, EncodedPayload, Encoding, ImageHeader

_INTEGER_BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8}
_DTYPES_BY_ELEMENT_TYPE = {"MET_FLOAT": "f4", "MET_DOUBLE": "f8"}
_DTYPES_BY_ELEMENT_TYPE |= {f"MET_{name}": f"i{nbytes}" for name, nbytes in _INTEGER_BYTES.items()}
_DTYPES_BY_ELEMENT_TYPE |= {f"MET_U{name}": f"u{nbytes}" for name, nbytes in _INTEGER_BYTES.items()}


class _HeaderFields(dict[str, str]):
    """The fields of a header. Of the `aliases` of a field, the first that is set is parsed."""

    def parse_floats(self, *aliases: str, default: Matrix) -> Matrix:
        if (name := next((name for name in aliases if name in self), None)) is None:
            return default
        try:
            return np.array(self[name].split(), np.float64).reshape(default.shape)
        except ValueError:
            raise PipelineError(f"{name} = {self[name]}; expected {default.size} numbers") from None

    def parse_integers(self, name: str, value_count: int = 1, default: int = 0) -> list[int]:
        values = self.parse_floats(name, default=np.full(value_count, float(default)))
        if not (np.abs(values) < 1e18).all() or (values % 1).any():
            raise PipelineError(f"{name} = {self[name]}; expected integers")
        return [int(value) for value in values]

    def parse_bool(self, *aliases: str, default: str = "False") -> bool:
        return next((self[key] for key in aliases if key in self), default)[:1] in ("T", "t", "1")


class MetaImageReader(HeaderReader):
    """Reads raw, compressed and text MetaImage data, from the header file or detached files."""

    extensions, detached_extension, output_extension = (".mha", ".mhd"), ".mhd", ".mha"

    def read_header(self, path: Path) -> ImageHeader:
        fields, header_bytes, list_lines = _read_fields(path)
        (axis_count,) = fields.parse_integers("NDims")
        (channel_count,) = fields.parse_integers("ElementNumberOfChannels", default=1)
        if axis_count not in (2, 3, 4) or (axis_count == 4 and channel_count > 1):
            raise PipelineError(f"NDims = {axis_count}; expected 2D or 3D, with one channel axis")
        element_type = fields.get("ElementType", "").removesuffix("_ARRAY")
        if element_type not in _DTYPES_BY_ELEMENT_TYPE:
            raise PipelineError(f"ElementType '{element_type}' is not a numeric MetaImage type")
        is_big_endian = fields.parse_bool("BinaryDataByteOrderMSB", "ElementByteOrderMSB")
        dtype = np.dtype((">" if is_big_endian else "<") + _DTYPES_BY_ELEMENT_TYPE[element_type])
        extents = fields.parse_integers("DimSize", axis_count)
        grid = Grid((1, *reversed(extents[:3]))[-3:], _parse_affine(fields, axis_count))

        encoding: Encoding = "zlib" if fields.parse_bool("CompressedData") else "raw"
        encoding = encoding if fields.parse_bool("BinaryData", default="True") else "text"
        is_local = (data_file := fields["ElementDataFile"]).upper() == "LOCAL"
        (header_size,) = fields.parse_integers("HeaderSize")
        offset = header_size if header_size > 0 else header_bytes if is_local else 0
        skip_bytes = header_size if header_size == voxels.SKIP_TO_END and encoding == "raw" else 0
        data_paths, max_files = [path], min(voxels.MAX_EXTENT, max(1, extents[-1]))
        if not is_local:
            data_paths = voxels.resolve_data_files(data_file, list_lines, path, max_files)
        payloads = [EncodedPayload(file, encoding, offset, skip_bytes) for file in data_paths]
        channel_count *= math.prod(extents[3:])
        metadata = SourceMetadata(dimension_count=min(axis_count, 3))
        return ImageHeader(grid, channel_count, dtype, payloads, metadata, axis_count < 4)


class MetaImageWriter(SequentialWriter):
    """Writes a compressed .mha file."""

    extension, is_interleaved = ".mha", True

    def write_file(self, file: IO[bytes], volume: ScratchVolume, metadata: SourceMetadata) -> None:
        is_in_xy_plane = not volume.grid.affine[2, 1:].any()  # A 2D header has no z components.
        axis_count = 2 if is_in_xy_plane and self.can_use_2d_header(volume.grid, metadata) else 3
        header_bytes = file.write(_format_header(volume, axis_count, compressed_bytes=0))
        compressor = isal_zlib.compressobj(1)
        while chunk := volume.file.read(voxels.CHUNK_BYTES):
            file.write(compressor.compress(chunk))
        file.write(compressor.flush())
        compressed_bytes = file.tell() - header_bytes
        file.seek(0)
        file.write(_format_header(volume, axis_count, compressed_bytes))


def _read_fields(path: Path) -> tuple[_HeaderFields, int, list[str]]:
    """Return the fields, the size of the header in bytes, and the lines that follow `LIST`."""
    fields = _HeaderFields()
    with path.open("rb") as file:
        while line := file.readline(MAX_HEADER_BYTES - file.tell()):
            name, _, value = line.decode("utf-8-sig", "surrogateescape").partition("=")
            fields[name.strip()] = value.strip()
            if (data_file := fields.get("ElementDataFile")) is not None:
                header_bytes, has_list = file.tell(), data_file.upper().startswith("LIST")
                file_list = file.read(MAX_HEADER_BYTES * has_list).decode(errors="surrogateescape")
                return fields, header_bytes, file_list.splitlines()
    raise PipelineError(f"not a MetaImage: no ElementDataFile within {MAX_HEADER_BYTES:,} bytes")


def _parse_affine(fields: _HeaderFields, axis_count: int) -> Matrix:
    identity, spatial_axes = np.eye(axis_count), slice(min(axis_count, 3))
    direction = fields.parse_floats("TransformMatrix", "Rotation", "Orientation", default=identity)
    spacing = fields.parse_floats("ElementSpacing", "ElementSize", default=np.ones(axis_count))
    offset = fields.parse_floats("Origin", "Offset", "Position", default=np.zeros(axis_count))
    axes, origin = np.eye(3), np.zeros(3)
    # The header lists the direction matrix column by column.
    axes[spatial_axes, spatial_axes] = (direction.T * spacing)[spatial_axes, spatial_axes]
    origin[spatial_axes] = offset[spatial_axes]
    return build_affine(axes[:, ::-1], origin)


def _format_header(volume: ScratchVolume, axis_count: int, compressed_bytes: int) -> bytes:
    def format_floats(values: Matrix) -> str:
        return " ".join(map(repr, values.ravel().tolist()))

    grid, spacing = volume.grid, volume.grid.spacing[::-1]
    direction = grid.affine[:3, 2::-1] / spacing
    element_types = {code: name for name, code in reversed(_DTYPES_BY_ELEMENT_TYPE.items())}
    fields = {
        "ObjectType": "Image",
        "NDims": axis_count,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": False,
        "CompressedData": True,
        # The fixed width allows the header to be overwritten once the size is known.
        "CompressedDataSize": f"{compressed_bytes:020}",
        "TransformMatrix": format_floats(direction[:axis_count, :axis_count].T),
        "Offset": format_floats(grid.affine[:axis_count, 3]),
        "ElementSpacing": format_floats(spacing[:axis_count]),
        "DimSize": " ".join(map(str, grid.shape[::-1][:axis_count])),
        "ElementNumberOfChannels": volume.channels,
        "ElementType": element_types[volume.dtype.str[1:]],
        "ElementDataFile": "LOCAL",
    }
    return "".join(f"{name} = {value}\n" for name, value in fields.items()).encode()
