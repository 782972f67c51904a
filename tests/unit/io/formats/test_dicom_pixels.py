"""DICOM transfer syntaxes and their corruption, compared with SimpleITK and the encoders' input."""

import struct
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from helpers import read_sitk_voxels, write_dicom_series, write_sitk_image
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from scan_helpers import read_scan

from pipeline import PipelineError
from pipeline.core.geometry import Box
from pipeline.io.formats.dicom_files import read_dataset
from pipeline.io.formats.dicom_pixels import iter_frames
from pipeline.io.formats.registry import list_scans, open_scan

PIXELS = np.random.default_rng(0).integers(0, 4096, (5, 36, 40)).astype("u2")
SAMPLE_DIRECTORY = Path(pydicom.__file__).parent / "data" / "test_files"
COMPRESSED_SYNTAXES = [
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.RLELossless,
]


def encode_frame(pixels, syntax):
    if compressor := {uid.JPEGLosslessSV1: "JPEG", uid.JPEG2000Lossless: "JPEG2000"}.get(syntax):
        sitk.WriteImage(sitk.GetImageFromArray(pixels), "coded.dcm", True, compressor=compressor)
        dataset = pydicom.dcmread("coded.dcm")
    else:
        (dataset := pydicom.Dataset()).set_pixel_data(pixels, "MONOCHROME2", 16)
        dataset.compress(syntax)
    return next(generate_frames(dataset.PixelData, number_of_frames=1))


def encode_lossless_jpeg(pixels, predictor, precision):
    """Encode by ITU-T T.81 Annex H, with a 5-bit Huffman code for each category."""
    rows, bits = pixels.tolist(), ""
    for y, x in np.ndindex(pixels.shape):
        a, b, c = rows[y][x - 1], rows[y - 1][x], rows[y - 1][x - 1]
        predictions = [a, b, c, a + b - c, a + (b - c) // 2, b + (a - c) // 2, (a + b) // 2]
        prediction = predictions[predictor - 1] if x and y else a if x else b
        difference = rows[y][x] - (prediction if x or y else 2 ** (precision - 1))
        difference = (difference + 32767) % 65536 - 32767
        bits += f"{(category := abs(difference).bit_length()):05b}"
        if category % 16:
            bits += f"{(difference - (difference < 0)) % 2**category:0{category}b}"
    bits += "1" * (-len(bits) % 8)
    segments = {
        0xC3: struct.pack(">BHH4B", precision, *pixels.shape, 1, 1, 0x11, 0),
        0xC4: bytes([0] * 5 + [17] + [0] * 11 + [*range(17)]),
        0xDA: bytes([1, 1, 0, predictor, 0, 0]),
    }
    header = b"".join(struct.pack(">BBH", 255, k, len(v) + 2) + v for k, v in segments.items())
    codes = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    return b"\xff\xd8" + header + codes + b"\xff\xd9"


def replace_frames(path, frames, syntax, **options):
    dataset = pydicom.dcmread(path)
    dataset.file_meta.TransferSyntaxUID, dataset.PixelData = syntax, encapsulate(frames, **options)
    dataset["PixelData"].VR = "OB"
    dataset.save_as(path)
    return path


def write_slice(pixels=PIXELS[0], **attributes):
    return write_dicom_series(Path("scan"), pixels[None], **attributes) / "0.dcm"


@pytest.mark.parametrize("syntax", COMPRESSED_SYNTAXES)
@pytest.mark.parametrize("offset", [0, -2000])
def test_compressed_series_matches_simpleitk(syntax, offset):
    pixels = PIXELS.astype("i2") + offset if offset else PIXELS
    directory = write_dicom_series(Path("scan"), pixels, RescaleSlope=1, RescaleIntercept=-1024)
    for path in directory.iterdir():
        replace_frames(path, [encode_frame(pydicom.dcmread(path).pixel_array, syntax)], syntax)
    file_names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))
    np.testing.assert_array_equal(voxels := read_scan(directory)[0][0], pixels.astype(int) - 1024)
    np.testing.assert_array_equal(voxels, read_sitk_voxels(file_names))


@pytest.mark.parametrize("predictor", range(1, 8))
@pytest.mark.parametrize("precision", [8, 12, 16])
def test_lossless_jpeg_with_any_predictor_and_precision(predictor, precision):
    pixels = np.random.default_rng(0).integers(0, 2**precision, (9, 8)).astype("u2")
    pixels[0, :2] = 0, 2 ** (precision - 1)
    path = write_slice(pixels, BitsStored=precision, HighBit=precision - 1)
    replace_frames(path, [encode_lossless_jpeg(pixels, predictor, precision)], uid.JPEGLossless)
    np.testing.assert_array_equal(read_scan(path)[0][0, 0], pixels)


def test_signed_12_bit_lossless_jpeg_is_sign_extended():
    pixels = PIXELS[0, :9, :8].astype("i2") - 2048
    path = write_slice(pixels, BitsStored=12, HighBit=11)
    replace_frames(path, [encode_lossless_jpeg(pixels & 4095, 1, 12)], uid.JPEGLosslessSV1)
    np.testing.assert_array_equal(read_scan(path)[0][0, 0], pixels)


@pytest.mark.parametrize(
    "file_name",
    [
        *("JPGExtended.dcm", "SC_rgb_jpeg_gdcm.dcm", "SC_rgb_jpeg_dcmtk.dcm", "JPEG2000.dcm"),
        *("GDCMJ2K_TextGBR.dcm", "JPEGLSNearLossless_16.dcm", "MR_small_bigendian.dcm"),
        "image_dfl.dcm",
    ],
)
def test_pydicom_sample_matches_simpleitk_without_output(file_name, capfd):
    voxels = np.moveaxis(read_scan(SAMPLE_DIRECTORY / file_name)[0], 0, -1)
    assert capfd.readouterr() == ("", "")
    expected_voxels = read_sitk_voxels(SAMPLE_DIRECTORY / file_name)
    np.testing.assert_array_equal(voxels.squeeze(), expected_voxels.squeeze())


@pytest.mark.parametrize(("fragment_count", "has_table"), [(1, False), (3, False), (3, True)])
def test_compressed_frames_are_read_in_spatial_order(fragment_count, has_table):
    path = write_slice(NumberOfFrames=len(PIXELS), SpacingBetweenSlices=-2)
    frames = [encode_frame(pixels, uid.JPEGLosslessSV1) for pixels in PIXELS]
    options = {"fragments_per_frame": fragment_count, "has_bot": has_table}
    replace_frames(path, frames, uid.JPEGLosslessSV1, **options)
    np.testing.assert_array_equal(read_scan(path)[0][0], PIXELS[::-1])
    with pytest.raises(PipelineError, match=r"4 frames; expected 5|corrupt"):
        read_scan(replace_frames(path, frames[1:], uid.JPEGLosslessSV1, **options))


@pytest.mark.parametrize("syntax", COMPRESSED_SYNTAXES)
@pytest.mark.parametrize("suffix", [b"", b"\xff\xd9"])
def test_truncated_frame_is_rejected(syntax, suffix):
    frame = encode_frame(PIXELS[0], syntax)
    with pytest.raises(PipelineError, match="corrupt"):
        read_scan(replace_frames(write_slice(), [frame[:1500] + suffix], syntax))


@pytest.mark.parametrize("syntax", COMPRESSED_SYNTAXES)
def test_truncated_file_is_rejected(syntax):
    path = replace_frames(write_slice(), [encode_frame(PIXELS[0], syntax)], syntax)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(PipelineError, match="corrupt"):
        read_scan(path)


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless])
@pytest.mark.parametrize("replacement", [b"", bytes(256), b"\x55" * 600], ids=len)
def test_frame_with_a_corrupt_block_is_rejected(syntax, replacement):
    frame = encode_frame(PIXELS[0], syntax)
    with pytest.raises(PipelineError, match="corrupt"):
        read_scan(replace_frames(write_slice(), [frame[:900] + replacement + frame[1156:]], syntax))


@pytest.mark.parametrize("syntax", COMPRESSED_SYNTAXES[:3])
def test_frame_with_another_shape_than_its_header_is_rejected(syntax):
    path = replace_frames(write_slice(PIXELS[0].T), [encode_frame(PIXELS[0], syntax)], syntax)
    with pytest.raises(PipelineError, match=r"shape \(36, 40, 1\)"):
        read_scan(path)


@pytest.mark.parametrize("syntax", [uid.MPEG4HP41, "1.2.840.10008.1.2.4.110"])
def test_unsupported_transfer_syntax_is_not_called_corrupt(syntax):
    path = replace_frames(write_slice(), [bytes(64)], uid.JPEGLosslessSV1)
    path.write_bytes(
        path.read_bytes().replace(
            b"UI\x16\0" + uid.JPEGLosslessSV1.encode(), b"UI\x18\0" + syntax.encode() + b"\0"
        )
    )
    with pytest.raises(PipelineError, match=r"transfer syntax .* is not supported") as error:
        read_scan(path)
    assert "corrupt" not in error.value.args[0].partition(": ")[2]


@pytest.mark.parametrize(("is_implicit", "order"), [(True, "<"), (False, "<"), (False, ">")])
def test_series_without_preamble_or_suffix(is_implicit, order):
    directory = write_dicom_series(Path("scan"), PIXELS, name_template="IM{}")
    for path in directory.iterdir():
        dataset = pydicom.dcmread(path)
        dataset.PixelData = dataset.pixel_array.astype(f"{order}u2").tobytes()
        del dataset.file_meta
        dataset.preamble, encoding = (
            None,
            {"implicit_vr": is_implicit, "little_endian": order == "<"},
        )
        list(dataset)  # Convert the raw elements, which have the previous encoding.
        pydicom.dcmwrite(path, dataset, force_encoding=True, **encoding)
    np.testing.assert_array_equal(read_scan(directory)[0][0], PIXELS)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_unaligned_1_bit_frames_match_pydicom(syntax):
    bits = (PIXELS[:, :5, :7] % 2).astype("u1")
    dataset = pydicom.dcmread(path := write_slice(bits[0], NumberOfFrames=len(bits)))
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = 1, 1, 0
    dataset.PixelData, dataset.file_meta.TransferSyntaxUID = pydicom.pixels.pack_bits(bits), syntax
    dataset.save_as(path)
    np.testing.assert_array_equal(list(iter_frames(path, read_dataset(path))), dataset.pixel_array)


def test_large_series_is_decoded_to_a_scratch_file_only_for_random_access(monkeypatch):
    for module_name in ("streaming", "voxels"):
        monkeypatch.setattr(f"pipeline.io.formats.{module_name}.MAX_IN_MEMORY_BYTES", 0)
    directory = write_dicom_series(Path("scan"), PIXELS)
    with open_scan(directory, "image", Path("scratch")) as volume:
        slabs = [volume.read(box)[0] for box in volume.grid.box.iter_tiles((2, 36, 40))]
        np.testing.assert_array_equal(np.concatenate(slabs), PIXELS)
        Path("scratch").mkdir()
        box = Box((1, 2, 3), (4, 9, 8))
        np.testing.assert_array_equal(volume.read(box), PIXELS[None][box.slices])


def test_zero_padding_matches_simpleitk_and_is_reported(caplog):
    path = SAMPLE_DIRECTORY / "MR_small_padded.dcm"
    np.testing.assert_array_equal(read_scan(path)[0][0], read_sitk_voxels(path))
    assert "its padding is ignored" in caplog.text


def test_raw_voxels_that_start_like_an_element_are_not_dicom():
    voxels = PIXELS.copy()
    voxels[0, 0, :4] = 8, 5, 10, 0
    Path("dataset/a").mkdir(parents=True)
    write_sitk_image(Path("dataset/a/MR.mhd"), voxels)
    assert list_scans(Path("dataset")) == []
