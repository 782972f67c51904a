"""The reader and the writer of PNG, BMP and TIFF, compared with SimpleITK."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import read_volume
from PIL import Image
from scan_helpers import create_noise, read_scan

from pipeline import PipelineError
from pipeline.core.geometry import Grid, build_affine
from pipeline.core.volume import ArrayVolume
from pipeline.io.formats.registry import list_scan_files, list_scans, open_scan, write_scan

LABELS = create_noise("uint8", (14, 11)) % 3
COLOR_PALETTE = [0, 0, 0, 255, 0, 0, 0, 200, 40]


def read_labels(path):
    with open_scan(Path(path), "label", None) as volume:
        (labels,) = read_volume(volume)
    return labels


def write_palette_image(path, palette, indices=LABELS):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    image.save(path)
    return Path(path)


def write_stack(path, pages, **options):
    Path(path).parent.mkdir(exist_ok=True)
    first_page, *other_pages = map(Image.fromarray, pages)
    first_page.save(path, save_all=True, append_images=other_pages, **options)
    return Path(path)


@pytest.mark.parametrize(
    ("extension", "dtype", "shape", "channel_count"),
    [
        *((".png", dtype, (14, 11), count) for dtype in ("u1", "u2") for count in (1, 3, 4)),
        (".png", "u1", (14, 11), 2),
        *((".bmp", "u1", (14, 11), count) for count in (1, 3)),
        *((".tif", dtype, (14, 11), 3) for dtype in ("u1", "u2")),
        *((".tiff", dtype, (5, 14, 11), 1) for dtype in ("u1", "i1", "u2", "i2", "f4")),
        (".tif", "u1", (5, 14, 11), 3),
    ],
)
@pytest.mark.parametrize("is_compressed", [False, True])
def test_file_from_simpleitk_is_read(extension, dtype, shape, channel_count, is_compressed):
    pixels = np.random.default_rng(0).integers(-30000, 30000, (*shape, channel_count)).astype(dtype)
    image = sitk.GetImageFromArray(pixels.squeeze(), isVector=channel_count > 1)
    image.SetSpacing([0.3] * len(shape))  # As in nnU-Net, the print resolution is no spacing.
    sitk.WriteImage(image, path := Path(f"x{extension}"), is_compressed)
    voxels, grid = read_scan(path)
    expected_voxels = np.moveaxis(pixels, -1, 0).reshape(channel_count, -1, 14, 11)
    np.testing.assert_array_equal(voxels, expected_voxels, strict=True)
    np.testing.assert_array_equal(grid.affine @ [1, 2, 3, 1], [3, 2, 1, 1])


@pytest.mark.parametrize("extension", [".png", ".bmp", ".tif"])
def test_palette_gives_indices_for_labels_and_colors_for_images(extension):
    path = write_palette_image(f"x{extension}", COLOR_PALETTE)
    np.testing.assert_array_equal(read_labels(path)[0], LABELS)
    expected_colors = np.reshape(COLOR_PALETTE, (3, 3))[LABELS]
    np.testing.assert_array_equal(np.moveaxis(read_scan(path)[0][:, 0], 0, -1), expected_colors)


def test_palette_of_gray_values_gives_the_labels_that_simpleitk_reads():
    path = write_palette_image("x.png", np.repeat([7, 0, 2], 3).tolist())
    expected_labels = np.atleast_3d(sitk.GetArrayFromImage(sitk.ReadImage(path)))[..., 0]
    np.testing.assert_array_equal(read_labels(path)[0], expected_labels)


@pytest.mark.parametrize("extension", [".png", ".bmp", ".tif"])
def test_binary_mask_has_the_labels_0_and_1(extension):
    Image.fromarray(LABELS > 0).save(f"x{extension}")
    write_palette_image(f"y{extension}", [0, 0, 0, 255, 255, 255], (LABELS > 0).view("u1"))
    for stem in "xy":
        np.testing.assert_array_equal(read_labels(stem + extension)[0], LABELS > 0)


def test_white_is_zero_tiff_keeps_its_stored_values():
    Image.fromarray(LABELS).save(path := Path("x.tif"))
    tag_prefix = b"\x06\x01\x03\x00\x01\x00\x00\x00"  # PhotometricInterpretation, one SHORT.
    content = path.read_bytes()
    assert tag_prefix + b"\x01" in content
    path.write_bytes(content.replace(tag_prefix + b"\x01", tag_prefix + b"\x00"))
    np.testing.assert_array_equal(read_labels(path)[0], LABELS)


@pytest.mark.parametrize("mode", ["LA", "RGB", "RGBA"])
def test_gray_label_map_with_several_channels_has_one(mode):
    Image.fromarray(LABELS).convert(mode).save("x.png")
    np.testing.assert_array_equal(read_labels("x.png")[0], LABELS)


@pytest.mark.parametrize("channel_index", [0, 3])
def test_label_map_in_a_color_or_alpha_channel_is_rejected(channel_index):
    pixels = np.zeros((*LABELS.shape, 4), "u1")
    pixels[..., channel_index] = LABELS
    Image.fromarray(pixels).save("x.png")
    with pytest.raises(PipelineError, match=r"x\.png: .*colors or transparency"):
        read_labels("x.png")


@pytest.mark.parametrize("directory", ["imagesTr", "labelsTr"])
def test_spacing_file_applies_to_the_image_and_the_label_map(directory):
    paths = [write_stack(name, [LABELS] * 3) for name in ("imagesTr/a_0001.tif", "labelsTr/a.tif")]
    json_path = Path(directory, "a.json").absolute()
    json_path.write_text('{"spacing": [5, 0.5, 0.25]}', encoding="utf-8-sig")
    for path in paths:
        np.testing.assert_array_equal(read_scan(path)[1].affine @ [1, 1, 1, 1], [0.25, 0.5, 5, 1])
        assert list_scan_files(path) == [path, json_path]


@pytest.mark.parametrize("spacing", [[1, 1], [1, 0, 1], ["1", 1, 1], 2, None])
def test_invalid_spacing_is_rejected(spacing):
    Path("a.json").write_text(json.dumps({"spacing": spacing}))
    with pytest.raises(PipelineError, match=r"a\.json has spacing=.*three positive numbers"):
        read_scan(write_stack("a.tif", [LABELS] * 3))


@pytest.mark.parametrize(
    "description",
    [
        "ImageJ=1.54\nimages=4\nchannels=2\nslices=2",
        "ImageJ=1.54\nimages=4\nframes=2\nslices=2",
        "ImageJ=1.54\nimages=9\nslices=9",
        '<OME><Pixels SizeC="2" SizeT="1" SizeZ="2"/></OME>',
        '{"shape": [2, 2, 14, 11]}',
    ],
)
def test_pages_that_are_not_slices_are_rejected(description):
    with pytest.raises(PipelineError, match="expected one page for each slice"):
        read_scan(write_stack("a.tif", [LABELS] * 4, description=description))


def test_valid_file_with_an_unsupported_layout_is_reported_as_unsupported():
    Image.new("CMYK", (4, 4)).save("cmyk.tif")
    for path in (Path("cmyk.tif"), write_stack("pyramid.tif", [LABELS, LABELS[::2, ::2]])):
        with pytest.raises(PipelineError, match=rf"{path}: unsupported"):
            read_scan(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("file_name", ["x.png", "x.bmp", "x.tif"])
def test_truncated_file_is_rejected(file_name):
    pixels = create_noise("uint8", (3, 14, 11) if file_name == "x.tif" else (14, 11))
    sitk.WriteImage(sitk.GetImageFromArray(pixels), path := Path(file_name))
    content = path.read_bytes()
    for fraction in (0, 0.1, 0.5, 0.8):
        path.write_bytes(content[: int(len(content) * fraction)])
        with pytest.raises(PipelineError, match=file_name):
            read_scan(path)


def test_flipped_bit_in_a_png_file_is_rejected():
    Image.fromarray(LABELS).save(path := Path("x.png"), compress_level=0)
    content = bytearray(path.read_bytes())
    content[100] ^= 1
    path.write_bytes(content)
    with pytest.raises(PipelineError, match="checksum"):
        read_scan(path)


def test_rasters_are_listed_only_on_request():
    Image.fromarray(LABELS).save("x.PNG")
    assert list_scans(Path()) == []
    assert list_scans(Path(), include_rasters=True) == [Path("x.PNG")]


@pytest.mark.parametrize(
    ("file_name", "spacing", "depth", "factor"),
    [("x.png", 1, 1, 1), ("x.png", 1, 1, 300), ("x.bmp", 1, 1, 1), ("x.tif", 0.5, 4, 300)],
)
def test_simpleitk_reads_a_written_label_map(file_name, spacing, depth, factor):
    labels = create_noise("int32", (1, depth, 14, 11)) * factor
    grid = Grid(labels.shape[1:], build_affine(np.diag([spacing**2, spacing, 1])[::-1]))
    write_scan(ArrayVolume(labels, grid, "label"), path := Path(file_name))
    pixels = sitk.GetArrayFromImage(sitk.ReadImage(path))
    np.testing.assert_array_equal(pixels.reshape(*labels.shape, -1)[..., 0], labels)
    np.testing.assert_array_equal(read_scan(path)[1].affine, grid.affine)


@pytest.mark.parametrize(
    ("file_name", "depth", "origin", "role", "message"),
    [
        ("x.png", 2, 0, "label", "cannot store the geometry"),
        ("x.tif", 2, 5, "label", "cannot store the geometry"),
        ("x.png", 1, 0, "image", "only for label maps"),
        ("x.bmp", 1, 0, "label", "from 0 to 255"),
    ],
)
def test_writer_rejects_what_the_format_would_lose(file_name, depth, origin, role, message):
    grid = Grid((depth, 3, 3), build_affine(np.eye(3)[::-1], origin))
    with pytest.raises(PipelineError, match=message):
        write_scan(ArrayVolume(np.full((1, *grid.shape), 256), grid, role), Path(file_name))
    assert not Path(file_name).exists()
