"""Decoding the stored pixels of a DICOM file, one frame at a time and in any order.

pydicom decodes uncompressed and RLE frames, JPEG-LS with pyjpegls, and 8-bit JPEG and JPEG 2000
with Pillow. The GDCM in SimpleITK decodes the rest, of which JPEG Lossless is the most common.
"""

__lazy_modules__ = ["pydicom", "pydicom.pixels.decoders.base", "pydicom.pixels.utils"]

import io
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmread, encaps, uid
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import as_pixel_options, get_expected_length

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Shape
from pipeline.core.statistics import Array
from pipeline.core.volume import LazyValue
from pipeline.io.formats.dicom_files import handle_pydicom_errors
from pipeline.io.formats.dicom_jpeg import check_jpeg_2000_frame, parse_jpeg_frame

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_ITEM_HEADER_BYTES = 8
# The tag, VR and undefined length of encapsulated PixelData, and the delimiter that ends it.
_PIXEL_DATA_START = bytes.fromhex("e07f1000 4f420000 ffffffff")
_PIXEL_DATA_END = bytes.fromhex("feffdde0 00000000")


class PixelData:
    """The location and encoding of a file's frames. It retains neither the file nor its header.

    Args:
        path: The DICOM file.
        header: The result of `read_dataset`, whose PixelData has not been accessed.
        allows_zero_padding: Whether up to one frame of zeros may follow the pixels.

    Raises:
        PipelineError: If the transfer syntax is unsupported, or the data has an incorrect length.
    """

    def __init__(self, path: Path, header: Any, allows_zero_padding: bool = False) -> None:
        self.path, self._syntax = path, header.file_meta.TransferSyntaxUID
        _check_transfer_syntax(self._syntax)
        if not (keyword := next((name for name in _PIXEL_KEYWORDS if name in header), None)):
            raise PipelineError("the file is corrupt or has only a header: PixelData is missing")
        element = header.get_item(keyword, keep_deferred=True)
        self._offset: int = element.value_tell
        self._options = as_pixel_options(header, pixel_keyword=keyword, pixel_vr=element.VR)
        if self.frame_count > 1:
            self._spans, self._inflated_data = LazyValue[list[range]](), LazyValue[bytes]()
        self.is_compressed: bool = self._syntax.is_compressed
        self.has_zero_padding = False
        """Whether the padding is long enough to be another row or column."""
        if self.is_compressed:
            return
        extra_bytes = element.length - (expected_bytes := get_expected_length(header))
        # Other padding is shorter than a row or a column, so that an off-by-one extent fails.
        if 0 <= extra_bytes < max(2, min(header.Rows, header.Columns)):
            return
        if allows_zero_padding and 0 < extra_bytes <= expected_bytes // self.frame_count:
            with self._open_data() as file:
                file.seek(expected_bytes, io.SEEK_CUR)
                self.has_zero_padding = file.read(extra_bytes) == bytes(extra_bytes)
        if not self.has_zero_padding:
            raise PipelineError(f"{keyword} has {element.length} bytes; expected {expected_bytes}")

    @property
    def frame_count(self) -> int:
        return int(self._options["number_of_frames"])

    def read_frame(self, index: int) -> Array:
        """Return the stored values of a frame, with color as RGB. This method is thread-safe."""
        with handle_pydicom_errors(), self._open_data() as file:
            if self.is_compressed:
                return _decode_frame(self._read_fragments(file, index), self._syntax, self._options)
            if self._options["bits_allocated"] == 1:
                return _read_bits(file, index, (self._options["rows"], self._options["columns"]))
            return _decode_with_pydicom(file, self._syntax, self._options, index)

    def _open_data(self) -> IO[bytes]:
        """Return a file that is positioned at the start of the pixel data."""
        if self._syntax == uid.DeflatedExplicitVRLittleEndian:
            # A series retains no inflated slices, and a multi-frame file is inflated only once.
            data = self._inflated_data if self.frame_count > 1 else LazyValue[bytes]()
            keyword = self._options["pixel_keyword"]
            return io.BytesIO(data.get_or_compute(lambda: dcmread(self.path)[keyword].value))
        file = self.path.open("rb")
        file.seek(self._offset)
        return file

    def _read_fragments(self, file: Any, index: int) -> bytes:
        if self.frame_count == 1:
            encaps.parse_basic_offsets(file)
            return b"".join(encaps.generate_fragments(file))
        span = self._spans.get_or_compute(lambda: self._find_spans(file))[index]
        file.seek(span.start)
        return b"".join(encaps.generate_fragments(file.read(len(span))))

    def _find_spans(self, file: Any) -> list[range]:
        """Return the file offsets of each frame's items. pydicom would search for every frame."""
        encaps.parse_basic_offsets(file)
        spans, offset = [], file.tell()
        file.seek(self._offset)
        for fragments in encaps.generate_fragmented_frames(file, number_of_frames=self.frame_count):
            byte_count = sum(_ITEM_HEADER_BYTES + len(fragment) for fragment in fragments)
            spans.append(range(offset, offset := offset + byte_count))
        if len(spans) != self.frame_count:
            raise PipelineError(f"PixelData has {len(spans)} frames; expected {self.frame_count}")
        return spans


def iter_frames(path: Path, header: Any) -> Iterator[Array]:
    """Yield the stored values of each frame. `header` is the result of `read_dataset(path)`."""
    with handle_pydicom_errors():
        pixel_data = PixelData(path, header)
    yield from map(pixel_data.read_frame, range(pixel_data.frame_count))


@cache
def _check_transfer_syntax(syntax: Any) -> None:
    try:
        get_decoder(syntax)
    except NotImplementedError:
        raise PipelineError(
            f"the transfer syntax {syntax.name!r} is not supported. Export the file uncompressed."
        ) from None


def _read_bits(file: IO[bytes], index: int, shape: tuple[int, int]) -> Array:
    """Read a 1-bit frame. pydicom fails for one that does not start at a byte boundary."""
    bit_count = shape[0] * shape[1]
    byte_offset, bit_offset = divmod(index * bit_count, 8)
    file.seek(byte_offset, io.SEEK_CUR)
    data = np.frombuffer(file.read((bit_offset + bit_count + 7) // 8), np.uint8)
    return np.unpackbits(data, bitorder="little")[bit_offset:][:bit_count].reshape(shape)


def _decode_with_pydicom(source: Any, syntax: Any, options: Any, index: int = 0) -> Array:
    return get_decoder(syntax).as_array(source, index=index, **options)[0]


def _decode_frame(data: bytes, syntax: Any, options: dict[str, Any]) -> Array:
    options = options | {"number_of_frames": 1, "extended_offsets": None}
    shape = options["rows"], options["columns"], options["samples_per_pixel"]
    decode_with_plugin = partial(_decode_with_pydicom, encaps.encapsulate([data]), options=options)
    if syntax == uid.RLELossless:
        return decode_with_plugin(syntax)
    if syntax in uid.JPEG2000TransferSyntaxes:
        check_jpeg_2000_frame(data, shape)
        with suppress(RuntimeError):  # Pillow rejects deep color and some tiled frames.
            return decode_with_plugin(uid.JPEG2000)  # OpenJPEG also decodes High-Throughput frames.
        samples = _decode_with_gdcm(data, uid.JPEG2000, shape, options["bits_stored"])
    else:
        frame = parse_jpeg_frame(data, shape)
        is_8_bit_lossy = frame.precision == 8 and "JPEGLossless" not in syntax.keyword
        if is_8_bit_lossy or syntax in uid.JPEGLSTransferSyntaxes:
            return decode_with_plugin(syntax)
        samples = _decode_with_gdcm(data, syntax, shape, frame.precision)
        frame.check_lossless_length(samples)
    # As for an uncompressed frame, pydicom clears the unused bits and converts the color space.
    interpretation = options["photometric_interpretation"].removesuffix("_422")
    options |= {"photometric_interpretation": interpretation, "planar_configuration": 0}
    buffer = samples.astype(f"<u{options['bits_allocated'] // 8}", copy=False).tobytes()
    return _decode_with_pydicom(buffer, uid.ExplicitVRLittleEndian, options)


def _decode_with_gdcm(data: bytes, syntax: Any, shape: Shape, precision: int) -> Array:
    """Decode one frame. SimpleITK reads only files, so the frame is written to a temporary one."""
    import SimpleITK as sitk

    file_header = _build_file_header(syntax, shape, precision)
    items = encaps.encapsulate([data], has_bot=False)
    with tempfile.NamedTemporaryFile(suffix=".dcm", delete_on_close=False) as file:
        file.write(file_header + _PIXEL_DATA_START + items + _PIXEL_DATA_END)
        file.close()
        try:
            image = sitk.ReadImage(file.name, imageIO="GDCMImageIO")
        except RuntimeError:  # The message names only the temporary file and ITK's source code.
            raise ValueError("GDCM rejects a compressed frame") from None
    return sitk.GetArrayFromImage(image)


@cache
def _build_file_header(syntax: Any, shape: Shape, precision: int) -> bytes:
    """Return a header without sign, rescale or palette, so that GDCM returns the coded samples."""
    header = Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = syntax
    header.SOPClassUID, header.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "2.25.1"
    header.Rows, header.Columns, header.SamplesPerPixel = shape
    header.PhotometricInterpretation = "MONOCHROME2" if shape[2] == 1 else "RGB"
    header.BitsAllocated = 8 if precision <= 8 else 16 if precision <= 16 else 32
    if syntax == uid.JPEGExtended12Bit:  # GDCM would try its 16-bit decoder, which prints errors.
        header.BitsAllocated = 12
    header.BitsStored, header.HighBit = precision, precision - 1
    header.PixelRepresentation = header.PlanarConfiguration = 0
    header.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()
