"""The raster formats PNG, BMP and TIFF, with the conventions of nnU-Net. Pillow decodes them.

These files have no patient geometry. A page is a slice on LPS axes at the origin, and the spacing
is 1 mm unless a JSON document declares that of a TIFF file.
"""

__lazy_modules__ = ["PIL.Image", "PIL.TiffImagePlugin"]

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import PIL.Image
from PIL.TiffImagePlugin import AppendingTiffWriter

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.geometry import Grid, build_affine
from pipeline.core.statistics import Array
from pipeline.core.volume import Role, SourceMetadata, Volume, compute_label_values
from pipeline.io.files import read_json, write_atomically
from pipeline.io.formats.base import HeaderReader, ScanWriter
from pipeline.io.formats.voxels import ImageHeader

TIFF_EXTENSIONS = (".tif", ".tiff")
RASTER_EXTENSIONS = (".png", ".bmp", *TIFF_EXTENSIONS)

_SUPPORTED_MODES = ("1", "L", "LA", "P", "I;16", "I;16B", "I", "F", "RGB", "RGBA")
_SUPPORTED_PIXELS_HINT = "expected grayscale pixels of up to 32 bits, a palette, RGB or RGBA"
_CONVERSION_HINT = "Convert the file to NIfTI or OME-Zarr"
# The numbers of TIFF tags.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _DESCRIPTION, _SAMPLES_PER_PIXEL = 258, 262, 270, 277
_SAMPLE_FORMAT = 339
_WHITE_IS_ZERO = 0
_DTYPE_KINDS_BY_SAMPLE_FORMAT = {1: "u", 2: "i", 3: "f"}
# ImageJ and OME-TIFF declare the axes of a stack in the description of its first page.
_AXIS_EXTENT_PATTERN = re.compile(r'\b(images|channels|slices|frames|Size[CZT])="?(\d{1,9})')


class RasterReader(HeaderReader):
    """Reads a 2D PNG, BMP or TIFF image, or a TIFF file with one page for each slice."""

    extensions, output_extension = RASTER_EXTENSIONS, ".mha"

    def list_files(self, path: Path) -> list[Path]:
        return [*super().list_files(path), *_list_spacing_files(path)]

    def read_header(self, path: Path) -> ImageHeader:
        with _open_image(path) as image:
            if (raw_mode := _get_raw_mode(image)) == "LA;16B" or image.mode not in _SUPPORTED_MODES:
                raise PipelineError(f"unsupported pixels ({raw_mode}); {_SUPPORTED_PIXELS_HINT}")
            shape = getattr(image, "n_frames", 1), image.height, image.width
            if image.format == "TIFF":
                _check_tiff_axes(image, shape)
            grid = _build_grid(shape, _read_spacing(path, image))
            dtype, channel_count = _get_dtype(image), _count_channels(image)
        metadata = SourceMetadata(dimension_count=2 if shape[0] == 1 else 3)
        label_header = ImageHeader(grid, 1, dtype, [_Pages(path, "label")], metadata, True)
        payloads = [_Pages(path, "image")]
        return replace(
            label_header, channel_count=channel_count, payloads=payloads, label_header=label_header
        )


class RasterWriter(ScanWriter):
    """Writes a label map as PNG, BMP or TIFF. A TIFF file has its spacing in its description."""

    is_interleaved = False

    def __init__(self, extension: str) -> None:
        self.extension = extension

    def write_volume(self, volume: Volume, path: Path, metadata: SourceMetadata) -> None:
        grid, is_tiff = volume.grid, self.extension in TIFF_EXTENSIONS
        shape, spacing = grid.shape, grid.spacing.tolist() if is_tiff else [1.0] * 3
        if not grid.is_equivalent(_build_grid(shape if is_tiff else (1, *shape[1:]), spacing)):
            raise PipelineError(
                f"{self.extension} cannot store the geometry of this scan ({grid}). Specify "
                "another --format."
            )
        max_label = 255 if self.extension == ".bmp" else 65535
        is_label_map = volume.role == "label" and volume.channels == 1
        labels = compute_label_values(volume) if is_label_map else []
        if not labels or labels[0] < 0 or labels[-1] > max_label:
            raise PipelineError(
                f"{self.extension} is written only for label maps with values from 0 to "
                f"{max_label}. Specify another --format."
            )
        dtype, boxes = np.min_scalar_type(labels[-1]), grid.box.iter_tiles((1, *shape[1:]))
        pages = (PIL.Image.fromarray(volume.read(box)[0, 0].astype(dtype)) for box in boxes)
        with write_atomically(path) as partial_path, partial_path.open("w+b") as file:
            if is_tiff:
                description = {"shape": shape[1:] if shape[0] == 1 else shape, "spacing": spacing}
                _write_tiff_pages(file, pages, json.dumps(description))
            else:
                next(pages).save(file, self.extension[1:])


def _write_tiff_pages(file: IO[bytes], pages: Iterable[Any], description: str) -> None:
    """Write one page at a time. Pillow's `save_all` would hold all of them in memory."""
    options = {"description": description}
    with AppendingTiffWriter(file) as writer:
        for page in pages:
            page.save(writer, "TIFF", compression="tiff_adobe_deflate", **options)
            writer.newFrame()
            options = {}  # tifffile reads each page with a description as a new stack.


@dataclass(frozen=True)
class _Pages:
    """The payload of a raster file, which is decoded one page at a time."""

    path: Path
    role: Role

    def iter_bytes(self, header: ImageHeader) -> Iterator[bytes]:
        with _open_image(self.path) as image:
            image.verify()  # Decoding alone does not check the checksums of a PNG file.
        with _open_image(self.path) as image:
            first_layout = image.size, image.mode, _get_dtype(image).name
            for page_index in range(header.grid.shape[0]):
                image.seek(page_index)
                if (layout := (image.size, image.mode, _get_dtype(image).name)) != first_layout:
                    raise PipelineError(
                        f"unsupported pages: page {page_index} has the size and type {layout}, and "
                        f"page 0 has {first_layout}. {_CONVERSION_HINT}"
                    )
                pixels = _decode_page(image, self.path, self.role).astype(header.dtype, copy=False)
                if pixels.shape[2] != header.channel_count:
                    raise PipelineError(f"unsupported pages: page {page_index} has another palette")
                yield pixels.tobytes()
            if image.format == "TIFF" and image.tag_v2.next:  # Pillow only warns, and stops.
                raise PipelineError(f"truncated file: the tags of page {page_index} are incomplete")


@contextmanager
def _open_image(path: Path) -> Iterator[Any]:
    """Open a file lazily, and report the errors of Pillow in the block as `PipelineError`."""
    with path.open("rb") as file:
        try:
            yield PIL.Image.open(file, formats=["PNG", "BMP", "TIFF"])
        except PIL.UnidentifiedImageError:
            raise PipelineError(
                f"found no supported PNG, BMP or TIFF header; {_SUPPORTED_PIXELS_HINT}"
            ) from None
        except PIL.Image.DecompressionBombError:
            max_pixels = 2 * (PIL.Image.MAX_IMAGE_PIXELS or 0)
            raise PipelineError(
                f"a page exceeds {max_pixels:,} pixels. {_CONVERSION_HINT}"
            ) from None
        except (PipelineError, MemoryError):
            raise
        except Exception as error:  # The decoders have no common exception type.
            raise PipelineError(f"cannot decode the pixels ({error})") from None


def _decode_page(image: Any, path: Path, role: Role) -> Array:
    """Return the current page with the axes y, x, c."""
    if _has_16_bit_color(image):
        import SimpleITK as sitk  # Pillow discards the low byte of each sample.

        # SimpleITK aborts the process on a path that is not UTF-8, for which `encode` raises.
        file_name = str(path).encode().decode()
        pixels = sitk.GetArrayFromImage(sitk.ReadImage(file_name, imageIO=f"{image.format}ImageIO"))
        pixels = pixels[..., : _count_channels(image)]
    else:
        pixels = np.asarray(image)
    if _get_tag(image, _PHOTOMETRIC) == _WHITE_IS_ZERO and image.mode in ("1", "L"):
        pixels = ~pixels  # Pillow inverts these for display, and tifffile writes masks this way.
    if image.mode == "P":
        colors = _get_palette(image)
        # A PNG optimizer replaces gray values with a palette of them, in any order.
        has_gray_levels = colors.shape[1] == 1 and len(np.unique(colors)) == len(colors)
        if role == "image" or (has_gray_levels and colors.ravel().tolist() != [0, 255]):
            pixels = colors[pixels]
    pixels = np.atleast_3d(pixels)
    return _merge_label_channels(pixels) if role == "label" else pixels


def _merge_label_channels(pixels: Array) -> Array:
    """Return the gray channel of a label map that was saved as RGB, or with transparency."""
    labels, has_alpha = pixels[..., :1], pixels.shape[2] in (2, 4)
    colors = pixels[..., : pixels.shape[2] - has_alpha]
    background_alpha = pixels[..., -1:][labels == 0] if has_alpha else np.empty(0)
    if (colors[..., 1:] != labels).any() or len(np.unique(background_alpha)) > 1:
        raise PipelineError(
            "the label map has colors or transparency instead of label values. Save it as "
            "grayscale or with a palette"
        )
    return labels


def _get_palette(image: Any) -> Array:
    """Return a row for each palette entry, with one column if all are gray, and else three."""
    colors = np.array(image.getpalette() or [0] * 768, np.uint8).reshape(-1, 3)
    return colors[:, :1] if (colors == colors[:, :1]).all() else colors


def _get_tag(image: Any, number: int, default: Any = None) -> Any:
    """Return the first value of a TIFF tag. Other formats have no tags."""
    value = getattr(image, "tag_v2", {}).get(number, default)
    return value[0] if isinstance(value, tuple) else value


def _get_raw_mode(image: Any) -> str:
    """Return Pillow's name for the pixel layout in the file. The page must not be decoded yet."""
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, str) else str(arguments[0])


def _has_16_bit_color(image: Any) -> bool:
    return image.mode[:3] == "RGB" and image.format != "BMP" and ";16" in _get_raw_mode(image)


def _count_channels(image: Any) -> int:
    return int(_get_palette(image).shape[1]) if image.mode == "P" else len(image.getbands())


def _get_dtype(image: Any) -> np.dtype[Any]:
    """Return the dtype in the file. Pillow's modes do not represent the sign of all integers."""
    is_16_bit = image.mode.startswith("I;16") or _has_16_bit_color(image)
    bit_count = _get_tag(image, _BITS_PER_SAMPLE, 16 if is_16_bit else 8)
    kind = _DTYPE_KINDS_BY_SAMPLE_FORMAT[_get_tag(image, _SAMPLE_FORMAT, 1)]
    return np.dtype(f"{kind}{math.ceil(bit_count / 8)}")


def _check_tiff_axes(image: Any, shape: tuple[int, ...]) -> None:
    """Reject a TIFF file whose pages are not exactly the slices of one volume."""
    band_count, description = len(image.getbands()), str(_get_tag(image, _DESCRIPTION))
    if (sample_count := _get_tag(image, _SAMPLES_PER_PIXEL, band_count)) != band_count:
        raise PipelineError(f"unsupported {sample_count} samples per pixel. {_CONVERSION_HINT}")
    if shape[0] > 1 and _has_16_bit_color(image):
        raise PipelineError(f"unsupported stack of 16-bit color pages. {_CONVERSION_HINT}")
    extents = {name: int(extent) for name, extent in _AXIS_EXTENT_PATTERN.findall(description)}
    channel_count, *stack_extents = (
        extents.get(imagej_name, extents.get(f"Size{axis}", 1))
        for imagej_name, axis in (("channels", "C"), ("slices", "Z"), ("frames", "T"))
    )
    if extents and (
        channel_count > band_count
        or min(stack_extents) > 1
        or extents.get("images", max(stack_extents)) != shape[0]
    ):
        declared_axes = format_names(f"{name}={extent}" for name, extent in extents.items())
    elif (array_shape := _parse_description(image).get("shape")) and (
        [extent for extent in array_shape if extent != 1]
        != [extent for extent in (*shape, band_count) if extent != 1]
    ):
        declared_axes = f"the shape {array_shape}"
    else:
        return
    raise PipelineError(
        f"the TIFF description declares {declared_axes}, and the file has {shape[0]} pages of "
        f"{band_count} channels; expected one page for each slice. Save each channel as a file "
        "with grayscale pages"
    )


def _parse_description(image: Any) -> dict[str, Any]:
    """Return the JSON object in a TIFF description, as tifffile and `RasterWriter` write it."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(_get_tag(image, _DESCRIPTION)))
    return {}


def _list_spacing_files(path: Path) -> list[Path]:
    """Return the JSON files that can have the spacing of a TIFF file, in order of precedence.

    They are named after the file, or after its case, without the channel suffix. The last one is in
    the parallel directory of images or labels, so that both files of a case get one spacing.
    """
    if path.suffix.lower() not in TIFF_EXTENSIONS:
        return []
    directory, stems = path.absolute().parent, [path.stem, re.sub(r"_\d{4}$", "", path.stem)]
    candidates = [directory / f"{stem}.json" for stem in stems]
    for prefix, other_prefix in (("images", "labels"), ("labels", "images")):
        if directory.name.startswith(prefix):
            other_directory = directory.with_name(directory.name.replace(prefix, other_prefix, 1))
            candidates += [other_directory / f"{stem}.json" for stem in stems]
    return list(filter(Path.is_file, dict.fromkeys(candidates)))


def _read_spacing(path: Path, image: Any) -> list[float]:
    """Return the spacing along z, y and x."""
    for json_path in _list_spacing_files(path):
        if isinstance(document := read_json(json_path), dict) and "spacing" in document:
            if not _is_spacing(spacing := document["spacing"]):
                raise PipelineError(
                    f"{json_path} has spacing={spacing!r:.80}; expected three positive numbers, "
                    "for z, y and x"
                )
            return list(spacing)
    spacing = _parse_description(image).get("spacing")
    return list(spacing) if spacing and _is_spacing(spacing) else [1.0] * 3


def _is_spacing(value: object) -> bool:
    if not isinstance(value, list) or len(value) != 3:
        return False
    return all(isinstance(length, int | float) and 0 < length < 1e12 for length in value)


def _build_grid(shape: tuple[int, ...], spacing: list[float]) -> Grid:
    return Grid(shape, build_affine(np.diag(spacing)[::-1]))
