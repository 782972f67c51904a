"""The parsed header of a scan file, and the voxel decoder that the file formats share.

Each reader of a file format produces an `ImageHeader`, which `open_voxels` opens as a volume.
"""

import bz2
import io
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Protocol

import numpy as np
from isal import isal_zlib

from pipeline.core.errors import PipelineError, add_error_context
from pipeline.core.geometry import Box, Grid, format_shape
from pipeline.core.statistics import Array
from pipeline.core.volume import LazyValue, Role, SourceMetadata, View, Volume

Encoding = Literal["raw", "zlib", "bz2", "text"]

READER_VERSION = 3
"""The version that each stored volume records. Version 0, which is not recorded, allowed any NIfTI
sform to override the qform and pixdim. Versions 0 and 1 applied no DICOM value mapping except the
rescale. Versions 0 to 2 ignored some geometry attributes of a single DICOM frame."""
MAX_EXTENT, MAX_VOXELS = 1 << 16, 1 << 40
MAX_HEADER_BYTES = 1 << 20
MAX_IN_MEMORY_BYTES = 32 << 20
"""Larger scans are decoded to a scratch file."""
SKIP_TO_END = -1
"""The value of `EncodedPayload.skip_bytes` for voxels that are the last bytes of the data."""
CHUNK_BYTES = 1 << 20

_MAX_TRAILING_BYTES = 4096  # Some programs write padding after the voxels.
_MAX_NUMBER_LENGTH = 400
# The minimum covers a case that lacks the largest labels of its dataset's scale.
_LABEL_TOLERANCE_RANGE = (0.05, 0.25)
_AUTODETECT_WBITS = 32 + 15  # Accept a zlib header or a gzip header.
# The maximum ratios of decoded size to file size. Deflate's limit is 1,032.
_MAX_EXPANSION_RATIOS = {"raw": 1, "zlib": 1040, "text": 8}
_RANGE_PATTERN = re.compile(r"([^%]*%0?\d?d[^%]*?)(?: +(-?\d+) +(-?\d+)(?: +(-?\d+)(?: +\d)?)?)?")
_MILLIMETERS_BY_UNIT = {"": 1.0, "pixel": 1.0, "mm": 1.0, "millimeter": 1.0, "angstrom": 1e-7}
_MILLIMETERS_BY_UNIT |= {"m": 1e3, "meter": 1e3, "cm": 10.0, "centimeter": 10.0}
_MILLIMETERS_BY_UNIT |= dict.fromkeys(["um", "\u00b5m", "\u03bcm", "micron", "micrometer"], 1e-3)
_MILLIMETERS_BY_UNIT |= {"nm": 1e-6, "nanometer": 1e-6}


class Payload(Protocol):
    """A file or frame that contains an equal fraction of a scan's voxels."""

    @property
    def path(self) -> Path: ...

    def iter_bytes(self, header: "ImageHeader") -> Iterator[bytes]:
        """Yield exactly `header.payload_bytes` decoded bytes.

        Raises:
            PipelineError: If the data is shorter, or longer than the header allows.
        """


@dataclass(frozen=True)
class EncodedPayload:
    """Voxels that a file stores as raw bytes, as a compressed stream or as text."""

    path: Path
    encoding: Encoding = "raw"
    file_offset: int = 0
    """The offset of the encoded data in the file."""
    skip_bytes: int = 0
    """The number of decoded bytes before the voxels, or `SKIP_TO_END`."""

    def compute_raw_offset(self, header: "ImageHeader") -> int:
        """Return the file offset of raw voxels, after checking the size of the file."""
        data_bytes = require_regular_file(self.path).stat().st_size - self.file_offset
        is_at_end = self.skip_bytes == SKIP_TO_END
        skip_bytes = max(0, data_bytes - header.payload_bytes) if is_at_end else self.skip_bytes
        _check_byte_count(data_bytes - skip_bytes, header)
        return self.file_offset + skip_bytes

    def iter_bytes(self, header: "ImageHeader") -> Iterator[bytes]:
        file_bytes = require_regular_file(self.path).stat().st_size
        byte_count = header.payload_bytes
        if file_bytes * _MAX_EXPANSION_RATIOS.get(self.encoding, byte_count) < byte_count:
            raise PipelineError(
                f"truncated file: {file_bytes:,} bytes cannot encode {byte_count:,} voxel bytes"
            )
        position = -self.skip_bytes
        if self.skip_bytes == SKIP_TO_END:
            position = min(0, byte_count - sum(map(len, self._iter_decoded(header.dtype))))
        # Decode to the end of the stream, because its checksum is verified only there.
        for chunk in self._iter_decoded(header.dtype):
            yield chunk[max(0, -position) : max(0, byte_count - position)]
            if (position := position + len(chunk)) > byte_count + header.max_trailing_bytes:
                break
        _check_byte_count(position, header)

    def _iter_decoded(self, dtype: np.dtype[Any]) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.file_offset)
            if self.encoding == "zlib":
                yield from _decompress_zlib(file)
            elif self.encoding == "text":
                yield from _parse_text_voxels(file, dtype)
            elif self.encoding == "raw":
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
            else:
                try:
                    with bz2.open(file) as stream:
                        yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
                except (OSError, EOFError) as error:
                    raise PipelineError(f"the compressed data is corrupt ({error})") from None


@dataclass(frozen=True)
class ImageHeader:
    """The geometry, voxel encoding and metadata that a scan's header declares."""

    grid: Grid
    channel_count: int
    dtype: np.dtype[Any]
    payloads: Sequence[Payload]
    metadata: SourceMetadata
    is_interleaved: bool = False
    """Whether the channel axis is the innermost axis, as opposed to the outermost."""
    slope: float = 1.0
    intercept: float = 0.0
    allows_trailing_bytes: bool = True
    label_header: "ImageHeader | None" = None
    """The header for the role `label`, if the value mapping applies only to images."""

    def __post_init__(self) -> None:
        check_limits(self.channel_count, self.grid.shape, self.dtype)
        file_count = len(self.payloads)
        if not file_count or self.nbytes // self.dtype.itemsize % file_count:
            raise PipelineError(f"cannot divide shape {self.grid.shape} among {file_count} files")

    @property
    def nbytes(self) -> int:
        return self.channel_count * self.grid.box.voxel_count * self.dtype.itemsize

    @property
    def payload_bytes(self) -> int:
        return self.nbytes // len(self.payloads)

    @property
    def max_trailing_bytes(self) -> int:
        """The maximum padding, which is less than one slice so that an off-by-one extent fails."""
        if len(self.payloads) > 1:
            return _MAX_TRAILING_BYTES
        slice_bytes = self.nbytes // max(self.grid.shape)
        return min(_MAX_TRAILING_BYTES, slice_bytes - 1) if self.allows_trailing_bytes else 0


class ValueScaling(NamedTuple):
    """The linear map from the stored values of a scan to its intensities."""

    slope: float = 1.0
    intercept: float = 0.0

    def get_output_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype, in the native byte order, of scaled values of `dtype`."""
        return (dtype if self == (1, 0) else np.result_type(dtype, np.float32)).newbyteorder("=")

    def apply_in_place(self, voxels: Array) -> None:
        """Scale `voxels`, which must have the output dtype."""
        if self != (1, 0):
            with np.errstate(all="ignore"):
                voxels *= self.slope
                voxels += self.intercept


class _RoundedLabels(View):
    """A floating-point label map, with the rounding errors of an 8-bit scale removed.

    Programs that scale labels to 0..255 and back leave errors of up to 1/255 of the largest label.
    A value that is farther from an integer is not changed, so that it is still rejected.
    """

    def __init__(self, source: Volume) -> None:
        super().__init__(source)
        self.metadata, self._tolerance = source.metadata, LazyValue[float]()

    def read(self, box: Box) -> Array:
        voxels = self.source.read(box)
        integers = np.rint(voxels)
        if not np.array_equal(voxels, integers):
            tolerance = self._tolerance.get_or_compute(self._compute_tolerance)
            np.copyto(voxels, integers + 0.0, where=np.abs(voxels - integers) <= tolerance)
        return voxels

    def _compute_tolerance(self) -> float:
        max_label = self.source.compute_plane_maxima()[0].max()
        return float(np.clip(max_label / 255, *_LABEL_TOLERANCE_RANGE))


def round_labels(volume: Volume) -> Volume:
    """Return `volume`, with near-integer values rounded if it is a floating-point label map."""
    is_float_label_map = volume.role == "label" and volume.dtype.kind == "f"
    return _RoundedLabels(volume) if is_float_label_map else volume


class _DecodedVolume(Volume):
    """A volume over uncompressed voxels, which memory-maps only the planes that a box needs."""

    def __init__(self, header: ImageHeader, role: Role, file: IO[bytes], offset: int) -> None:
        self._scaling = ValueScaling(header.slope, header.intercept)
        dtype = self._scaling.get_output_dtype(header.dtype)
        super().__init__(header.grid, header.channel_count, dtype, role)
        self._header, self._file, self._offset = header, file, offset
        self.metadata = header.metadata

    def read(self, box: Box) -> Array:
        header, plane_slices = self._header, box.slices[2:]
        shape = (box.shape[0], *self.grid.shape[1:])
        voxels = np.empty((self.channels, *box.shape), self.dtype)
        if header.is_interleaved:
            planes = self._map_planes(box.start[0], (*shape, self.channels))
            voxels[...] = np.moveaxis(planes, -1, 0)[..., *plane_slices]
        else:
            for channel_index, channel_voxels in enumerate(voxels):
                planes = self._map_planes(channel_index * self.grid.shape[0] + box.start[0], shape)
                channel_voxels[...] = planes[..., *plane_slices]
        self._scaling.apply_in_place(voxels)
        return require_finite(voxels, box, header.payloads[0].path)

    def _map_planes(self, start_index: int, shape: tuple[int, ...]) -> Array:
        dtype = self._header.dtype
        offset = self._offset + start_index * math.prod(shape[1:]) * dtype.itemsize
        if isinstance(self._file, io.BytesIO):
            return np.ndarray(shape, dtype, self._file.getvalue(), offset)
        return np.memmap(self._file, dtype, "r", offset, shape)


@contextmanager
def open_voxels(
    header: ImageHeader, role: Role, scratch_directory: Path | None
) -> Iterator[Volume]:
    """Open the voxels that `header` describes as a volume.

    A single raw file is read in place. Any other scan is decoded once, to the end of its stream,
    which verifies its checksum.
    """
    if role == "label" and header.label_header:
        header = header.label_header
    payload, is_single_file = header.payloads[0], len(header.payloads) == 1
    if is_single_file and isinstance(payload, EncodedPayload) and payload.encoding == "raw":
        offset = payload.compute_raw_offset(header)
        with payload.path.open("rb") as raw_file:
            yield round_labels(_DecodedVolume(header, role, raw_file, offset))
        return
    is_small = scratch_directory is None or header.nbytes <= MAX_IN_MEMORY_BYTES
    with io.BytesIO() if is_small else tempfile.TemporaryFile(dir=scratch_directory) as file:
        for payload in header.payloads:
            with nullcontext() if is_single_file else add_error_context(payload.path.name):
                file.writelines(payload.iter_bytes(header))
        file.flush()
        yield round_labels(_DecodedVolume(header, role, file, 0))


def check_limits(channel_count: int, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    """Reject a header whose size or dtype is out of range, before anything is allocated."""
    extents = (channel_count, *shape)
    if min(extents) < 1 or max(extents) > MAX_EXTENT or math.prod(extents) > MAX_VOXELS:
        raise PipelineError(
            f"the header declares {channel_count} channels of {format_shape(shape)} voxels; each "
            f"number must be from 1 to {MAX_EXTENT}, and the limit is {MAX_VOXELS:,} in total"
        )
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise PipelineError(f"unsupported dtype {dtype}; expected integers or real numbers")


def parse_length_unit(unit: str) -> float:
    """Return the size in millimeters of a NRRD or OME-Zarr unit. An empty unit is 1 mm."""
    unit_name = unit.lower().replace("metre", "meter").removesuffix("s")
    if unit_name not in _MILLIMETERS_BY_UNIT:
        raise PipelineError(f"unknown unit of length '{unit}'; expected a metric unit such as mm")
    return _MILLIMETERS_BY_UNIT[unit_name]


def require_finite(voxels: Array, box: Box, path: Path | str) -> Array:
    """Return `voxels`, or raise an error with the index of the first non-finite value."""
    if voxels.dtype.kind == "f":
        # Training uses float32, in which larger values overflow to infinity.
        is_invalid = ~(np.abs(voxels) < 3e38) if voxels.itemsize > 4 else ~np.isfinite(voxels)
        if is_invalid.any():
            index = np.argwhere(is_invalid)[0, 1:] + box.start
            raise PipelineError(f"{path} contains NaN or infinity at z, y, x = {index.tolist()}")
    return voxels


def require_regular_file(path: Path) -> Path:
    """Return `path` if it is a regular file. A pipe or a device could block indefinitely."""
    if "\0" in str(path) or not path.is_file():
        cause = "a broken link" if path.is_symlink() else "missing, or is not a file"
        raise PipelineError(f"{str(path)!r} is {cause}")
    return path


def resolve_data_files(
    field_value: str, list_lines: Sequence[str], header_path: Path, max_files: int
) -> list[Path]:
    """Return the data files of a MetaImage or NRRD header.

    Args:
        field_value: A file name, `LIST`, or a pattern with a range, such as `s%03d.raw 1 40 1`.
        list_lines: The header lines that follow `LIST`.
        header_path: The header file, to whose directory the names are relative.
        max_files: The maximum plausible number of files, and the default end of a range.
    """
    file_names, match = [field_value], _RANGE_PATTERN.fullmatch(field_value)
    if re.fullmatch(r"(?i)LIST( +\dD?)?", field_value):
        file_names = [line.strip() for line in list_lines if line.strip()]
    elif match and not (header_path.parent / field_value).exists():
        start, end, step = int(match[2] or 1), int(match[3] or max_files), int(match[4] or 1)
        file_numbers = range(start, end + (1 if step > 0 else -1), step or 1)
        file_names = [match[1] % number for number in file_numbers[: max_files + 1]]
    return [header_path.parent / name for name in file_names]


def _check_byte_count(byte_count: int, header: ImageHeader) -> None:
    if (byte_count := max(0, byte_count)) < (expected_bytes := header.payload_bytes):
        raise PipelineError(f"truncated file: {byte_count:,} of {expected_bytes:,} voxel bytes")
    if byte_count > expected_bytes + header.max_trailing_bytes:
        raise PipelineError(
            f"the file contains more than {expected_bytes:,} voxel bytes: read {byte_count:,}"
        )


def _decompress_zlib(file: IO[bytes]) -> Iterator[bytes]:
    buffer = file.read(CHUNK_BYTES)
    try:
        while True:
            decoder = isal_zlib.decompressobj(_AUTODETECT_WBITS)
            while not decoder.eof:
                chunk = decoder.decompress(buffer, 4 * CHUNK_BYTES)
                buffer = decoder.unconsumed_tail or (b"" if decoder.eof else file.read(CHUNK_BYTES))
                if not (chunk or buffer or decoder.eof):
                    raise PipelineError("truncated file: the compressed stream has no end marker")
                yield chunk
            buffer = decoder.unused_data + file.read(CHUNK_BYTES)
            if not buffer.startswith(b"\x1f\x8b"):  # Parallel gzip tools concatenate streams.
                return
    except isal_zlib.error as error:  # type: ignore[misc]  # The stub declares an instance.
        raise PipelineError(f"the compressed data is corrupt ({error})") from None


def _parse_text_voxels(file: IO[bytes], dtype: np.dtype[Any]) -> Iterator[bytes]:
    parse_number, remainder = float if dtype.kind == "f" else int, b""
    while (chunk := file.read(CHUNK_BYTES)) or remainder:
        tokens = (text := remainder + chunk).replace(b",", b" ").split()
        remainder = tokens.pop() if chunk and tokens and text.endswith(tokens[-1]) else b""
        try:
            if len(remainder) > _MAX_NUMBER_LENGTH:
                raise ValueError(f"a number is longer than {_MAX_NUMBER_LENGTH} characters")
            with np.errstate(over="ignore"):  # `require_finite` reports infinity with its index.
                values = np.array(list(map(parse_number, tokens)), dtype)
        except (ValueError, OverflowError) as error:
            raise PipelineError(f"cannot parse the voxels as {dtype.name}: {error!s:.80}") from None
        yield values.tobytes()
