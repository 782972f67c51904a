"""The structure of a JPEG, JPEG-LS or JPEG 2000 frame, for detecting corruption.

libjpeg decodes a corrupt frame to incorrect pixels, and reports it only on the C standard error.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Shape
from pipeline.core.statistics import Array

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_JPEG_2000_START = b"\xff\x4f\xff\x51"  # The markers SOC and SIZ (ITU-T T.800 A.5.1).
_LOSSLESS_FRAME, _HUFFMAN_TABLES, _START_OF_SCAN, _RESTART_INTERVAL = 0xC3, 0xC4, 0xDA, 0xDD
_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {_HUFFMAN_TABLES, 0xC8, 0xCC}
_MAX_CODE_LENGTH = 16
_MAX_PADDING_BYTES = 4  # Some encoders flush a whole word before the end marker.
_PREDICTORS: dict[int, Callable[[Array, Array, Array], Array]] = {  # ITU-T T.81 Table H.1.
    1: lambda left, above, diagonal: left,
    2: lambda left, above, diagonal: above,
    3: lambda left, above, diagonal: diagonal,
    4: lambda left, above, diagonal: left + above - diagonal,
    5: lambda left, above, diagonal: left + ((above - diagonal) >> 1),
    6: lambda left, above, diagonal: above + ((left - diagonal) >> 1),
    7: lambda left, above, diagonal: (left + above) >> 1,
}


@dataclass(frozen=True)
class JpegFrame:
    """The marker segments of a frame up to its first scan, and the data that follows them."""

    precision: int
    shape: Shape
    """The numbers of rows, columns and components."""
    segments: dict[int, bytes]
    """The concatenated content of the segments of each marker."""
    coded_data: bytes

    def check_lossless_length(self, samples: Array) -> None:
        """Reject decoded `samples` whose Huffman codes do not add up to `coded_data`.

        Only a lossless frame with one scan, no restart intervals and no point transform is checked.
        """
        component_count, *selectors, predictor, _, point_transform = self.segments[_START_OF_SCAN]
        is_single_scan = component_count == self.shape[2] and _LOSSLESS_FRAME in self.segments
        if not is_single_scan or point_transform or any(self.segments.get(_RESTART_INTERVAL, b"")):
            return
        bit_counts_by_table, bit_count = _parse_bit_counts(self.segments[_HUFFMAN_TABLES]), 0
        components = np.moveaxis(samples.reshape(self.shape), -1, 0)
        for component, selector in zip(components, selectors[1::2], strict=True):
            differences = _compute_differences(component, predictor, self.precision)
            bit_counts = bit_counts_by_table[selector >> 4].take(_get_categories())
            bit_count += int(bit_counts.take(differences).sum(dtype=np.uint64))
        # Each 0xFF is either a fill byte before the end marker, or is followed by a stuffed zero.
        byte_count = np.count_nonzero(np.frombuffer(self.coded_data, np.uint8) != 0xFF)
        if not 0 <= byte_count - (expected_bytes := -(-bit_count // 8)) <= _MAX_PADDING_BYTES:
            raise PipelineError(
                f"the file is corrupt: a JPEG frame has {byte_count:,} bytes of codes, but its "
                f"pixels account for {expected_bytes:,}"
            )


def check_jpeg_2000_frame(data: bytes, expected_shape: Shape) -> None:
    """Check that a JPEG 2000 frame has an end marker, and the size that the file declares."""
    offset = data.index(_JPEG_2000_START)
    _find_end_marker(data, offset)
    x_stop, y_stop, x_start, y_start, count = struct.unpack_from(">8x4I16xH", data, offset)
    _check_shape((y_stop - y_start, x_stop - x_start, count), expected_shape)


def parse_jpeg_frame(data: bytes, expected_shape: Shape) -> JpegFrame:
    """Parse a JPEG or JPEG-LS frame, and check its end marker and its size."""
    segments: dict[int, bytes] = {}
    offset = data.index(_START_OF_IMAGE) + 2
    while _START_OF_SCAN not in segments:
        offset = data.index(b"\xff", offset)
        marker, length = struct.unpack_from(">BH", data, offset + 1)
        if marker == 0xFF:  # A fill byte.
            offset += 1
            continue
        segments[marker] = segments.get(marker, b"") + data[offset + 4 : offset + 2 + length]
        offset += 2 + length
    coded_data = data[offset : _find_end_marker(data, offset)]
    (frame_marker,) = _FRAME_MARKERS & segments.keys()
    precision, *shape = struct.unpack_from(">BHHB", segments[frame_marker])
    _check_shape(tuple(shape), expected_shape)
    return JpegFrame(precision, expected_shape, segments, coded_data)


def _find_end_marker(data: bytes, start_offset: int) -> int:
    if (offset := data.rfind(_END_OF_IMAGE, start_offset)) < 0:
        raise PipelineError("the file is corrupt: a frame is truncated, and has no end marker")
    return offset


def _check_shape(shape: Shape, expected_shape: Shape) -> None:
    if shape != expected_shape:
        raise PipelineError(
            f"a compressed frame has the shape {shape}, but Rows, Columns and SamplesPerPixel are "
            f"{expected_shape}"
        )


def _parse_bit_counts(segment: bytes) -> dict[int, Array]:
    """Return the number of bits that encode a difference, by Huffman table and by category."""
    bit_counts_by_table = {}
    while segment:
        code_counts = list(segment[1 : 1 + _MAX_CODE_LENGTH])
        code_lengths = np.repeat(np.arange(1, 1 + _MAX_CODE_LENGTH), code_counts)
        end_offset = 1 + _MAX_CODE_LENGTH + len(code_lengths)
        categories = np.frombuffer(segment[1 + _MAX_CODE_LENGTH : end_offset], np.uint8)
        bit_counts = bit_counts_by_table[segment[0]] = np.zeros(256, np.uint8)
        bit_counts[categories] = code_lengths + categories % 16  # Category 16 has no extra bits.
        segment = segment[end_offset:]
    return bit_counts_by_table


@cache
def _get_categories() -> Array:
    """Return the bit length of the magnitude of each difference modulo 2**16."""
    magnitudes = np.minimum(np.arange(1 << 16), np.arange(1 << 16, 0, -1))
    return np.asarray(np.frexp(magnitudes)[1], np.intp)


def _compute_differences(component: Array, predictor: int, precision: int) -> Array:
    """Return each sample minus its prediction, modulo 2**16."""
    samples = component.astype(np.int32 if predictor > 4 else np.uint16, copy=False)
    predictions = np.empty(samples.shape, np.uint16)
    predictions[0, 0] = 1 << precision - 1
    predictions[0, 1:], predictions[1:, 0] = samples[0, :-1], samples[:-1, 0]
    neighbors = samples[1:, :-1], samples[:-1, 1:], samples[:-1, :-1]
    predictions[1:, 1:] = _PREDICTORS[predictor](*neighbors)
    return np.subtract(component, predictions, out=predictions)
