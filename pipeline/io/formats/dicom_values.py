"""DICOM's mappings from stored values to voxel values (PS3.3 C.7.6.3, C.7.6.16.2.11 and C.11)."""

__lazy_modules__ = ["pydicom", "pydicom.pixels.processing"]

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

from pipeline.core.statistics import Array

_FLOAT_RANGE = (-(2.0**63), 2.0**63)  # Symmetric, and wider than any integer dtype of a scan.


class FrameAttributes:
    """The attributes of one frame, looked up per frame, then shared, then at the file level."""

    def __init__(self, header: Any, index: int) -> None:
        groups = [*header.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1]]
        groups += header.get("SharedFunctionalGroupsSequence", [])
        sequences = (element.value for group in groups for element in group if element.VR == "SQ")
        self._datasets = [*(sequence[0] for sequence in sequences if sequence), *groups, header]

    def get(self, keyword: str, default: Any = None) -> Any:
        values = (dataset.get(keyword) for dataset in self._datasets)
        return next((value for value in values if value not in (None, "")), default)


@dataclass(frozen=True)
class ValueMapping:
    """The mapping of one frame, which applies `lookup`, if any, then `slope` and `intercept`."""

    input_range: tuple[float, float]
    """The minimum and maximum that `lookup` can return, or else the range of BitsStored."""
    slope: float = 1.0
    intercept: float = 0.0
    lookup: Callable[[Array], Array] | None = None
    needs_inversion: bool = False

    @property
    def output_bounds(self) -> list[float]:
        """The outputs at both ends of `input_range`, in either order."""
        return [bound * self.slope + self.intercept for bound in self.input_range]

    def map_pixels(self, pixels: Array, dtype: np.dtype[Any]) -> Array:
        """Return the mapped values in `dtype`, which must be from `select_dtype`."""
        values = self.lookup(pixels) if self.lookup else pixels
        if self.slope == 1 and dtype.kind != "f":  # The usual CT needs no float64 copy.
            return np.asarray(
                np.add(values, np.int64(self.intercept), dtype=dtype, casting="unsafe")
            )
        with np.errstate(all="ignore"):
            return (values * self.slope + self.intercept).astype(dtype)

    def resolve_inversion(self, offset: float) -> "ValueMapping":
        """Return a mapping to `offset` minus this output if `needs_inversion`, or else `self`."""
        if not self.needs_inversion:
            return self
        return ValueMapping(self.input_range, -self.slope, offset - self.intercept, self.lookup)


def read_mappings(header: Any, frame: FrameAttributes) -> tuple[ValueMapping, ValueMapping]:
    """Return the mappings of a frame as a label map and as an image."""
    rescale = _read_rescale(header, frame)
    return rescale, read_image_mapping(header, frame, rescale)


def read_image_mapping(header: Any, frame: FrameAttributes, rescale: ValueMapping) -> ValueMapping:
    """Return the mapping of an image. It equals `rescale` if no other mapping applies."""
    if header.PhotometricInterpretation == "PALETTE COLOR":
        maximum = np.iinfo(_apply_palette(header, np.zeros(1, int)).dtype).max
        return ValueMapping((0, maximum), lookup=partial(_apply_palette, header))
    if header.get("SamplesPerPixel", 1) > 1:  # pydicom decodes YBR to RGB.
        return rescale
    if entries := _select_real_world_entries(header, frame):
        if len(entries) > 1 or "RealWorldValueLUTData" in entries[0]:
            return ValueMapping(_FLOAT_RANGE, lookup=partial(_apply_real_world_entries, entries))
        slope, intercept = entries[0].RealWorldValueSlope, entries[0].RealWorldValueIntercept
        # Philips repeats the rescale here, with more digits than its decimal strings allow.
        if np.allclose((slope, intercept), (rescale.slope, rescale.intercept), rtol=1e-5, atol=0):
            return rescale
        return replace(rescale, slope=float(slope), intercept=float(intercept))
    mapping = rescale
    if lut_sequence := frame.get("ModalityLUTSequence"):
        mapping = _read_modality_lut(header, lut_sequence[0])
    is_monochrome1 = header.PhotometricInterpretation == "MONOCHROME1"
    is_inverted = is_monochrome1 or frame.get("PresentationLUTShape") == "INVERSE"
    return replace(mapping, needs_inversion=is_inverted and not _has_physical_unit(header, frame))


def read_real_world_unit(header: Any, frame: FrameAttributes) -> str:
    """Return the unit code of the Real World Value Mapping that applies, or an empty string."""
    return next(map(_get_unit, _select_real_world_entries(header, frame)), "")


def apply_inversion(mappings: Sequence[ValueMapping]) -> list[ValueMapping]:
    """Invert each mapping that has `needs_inversion`, about their joint output range's center."""
    inverted_mappings = (mapping for mapping in mappings if mapping.needs_inversion)
    bounds = [bound for mapping in inverted_mappings for bound in mapping.output_bounds]
    offset = min(bounds, default=0) + max(bounds, default=0)
    return [mapping.resolve_inversion(offset) for mapping in mappings]


def select_dtype(mappings: Sequence[ValueMapping]) -> np.dtype[Any]:
    """Return the narrowest dtype that represents every value that `mappings` can return."""
    bounds = [bound for mapping in mappings for bound in mapping.output_bounds]
    is_integral = all(mapping.slope % 1 == 0 and mapping.intercept % 1 == 0 for mapping in mappings)
    for dtype in (np.uint8, np.int16, np.uint16, np.int32) if is_integral else ():
        if np.iinfo(dtype).min <= min(bounds) and max(bounds) <= np.iinfo(dtype).max:
            return np.dtype(dtype)
    return np.dtype(np.float32)


def _read_rescale(header: Any, frame: FrameAttributes) -> ValueMapping:
    """Return the linear rescale, which applies to every label map and to most images."""
    input_range = _FLOAT_RANGE
    if "PixelData" in header:
        value_count = 2.0 ** min(64, int(header.get("BitsStored", 64)))
        minimum = -value_count / 2 if header.get("PixelRepresentation") else 0
        input_range = (minimum, minimum + value_count - 1)
    slope = float(frame.get("RescaleSlope", frame.get("DoseGridScaling", 1)))
    return ValueMapping(input_range, slope, float(frame.get("RescaleIntercept", 0)))


def _has_physical_unit(header: Any, frame: FrameAttributes) -> bool:
    """Return whether the rescale yields Hounsfield units (the default of CT), activity or dose."""
    is_rescaled_ct = header.get("Modality") == "CT" and frame.get("RescaleIntercept") is not None
    rescale_type = frame.get("RescaleType", "HU" if is_rescaled_ct else None)
    return rescale_type == "HU" or bool(header.get("Units") or header.get("DoseUnits"))


def _apply_palette(header: Any, pixels: Array) -> Array:
    return apply_color_lut(pixels, header)[..., :3]  # Drop the alpha channel.


def _read_modality_lut(header: Any, lut_item: Any) -> ValueMapping:
    entry_count, first_value, bit_count = lut_item.LUTDescriptor
    # pydicom uses the bit depth as a dtype, which fails for radiographs with 10 to 15 bits.
    widened_item, dataset = Dataset(), Dataset()
    widened_item.add_new("LUTDescriptor", "US", [entry_count, 0, 16])
    widened_item.add(lut_item["LUTData"])
    dataset.file_meta, dataset.ModalityLUTSequence = header.file_meta, [widened_item]

    def apply_table(pixels: Array) -> Array:
        return apply_modality_lut(pixels.astype(np.int64) - first_value, dataset)

    return ValueMapping((0, 2**bit_count - 1), lookup=apply_table)


def _select_real_world_entries(header: Any, frame: FrameAttributes) -> list[Any]:
    """Return the entries of one quantity: the first, unless it is SUV and the file has another."""
    entries = frame.get("RealWorldValueMappingSequence", [])
    non_suv_entries = [entry for entry in entries if "SUV" not in _get_unit(entry).upper()]
    if non_suv_entries or header.get("Units"):  # Units is the unit of a PET slice's rescale.
        entries = non_suv_entries
    return [entry for entry in entries if _get_unit(entry) == _get_unit(entries[0])]


def _get_unit(entry: Any) -> str:
    unit_codes = entry.get("MeasurementUnitsCodeSequence")
    return str(unit_codes[0].get("CodeValue")) if unit_codes else ""


def _apply_real_world_entries(entries: Sequence[Any], pixels: Array) -> Array:
    """Map each stored value by the first entry whose range is nearest to it."""
    stored_values = pixels.astype(np.float64)
    real_values, min_distance = stored_values, np.full(stored_values.shape, math.inf)
    for entry in entries:
        keywords = ("RealWorldValueFirstValueMapped", "RealWorldValueLastValueMapped")
        bounds = [entry.get(f"DoubleFloat{keyword}", entry.get(keyword)) for keyword in keywords]
        clipped_values = stored_values.clip(*bounds)
        if "RealWorldValueLUTData" in entry:
            indices = (clipped_values - bounds[0]).astype(int)
            entry_values = np.array(entry.RealWorldValueLUTData, ndmin=1)[indices]
        else:
            entry_values = stored_values * entry.RealWorldValueSlope + entry.RealWorldValueIntercept
        distance = np.abs(stored_values - clipped_values)
        real_values = np.where(distance < min_distance, entry_values, real_values)
        min_distance = np.minimum(distance, min_distance)
    return real_values
