"""DICOM value mappings, compared with SimpleITK, pydicom and the standard's formulas."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
from helpers import read_sitk_voxels, write_dicom_series
from pydicom.pixels import apply_color_lut, apply_modality_lut, convert_color_space
from scan_helpers import (
    MONOCHROME1_ATTRIBUTES,
    RESCALE_ATTRIBUTES,
    build_dicom_item,
    build_real_world_item,
)

from pipeline.io.formats.registry import open_scan

STORED_PIXELS = np.random.default_rng(0).integers(0, 200, (3, 6, 8)).astype("u2")
TWELVE_BIT_ATTRIBUTES = {"BitsStored": 12, "HighBit": 11}


def read_voxels(path, role="image"):
    with open_scan(path, role, path.parent) as volume:
        return volume.read(volume.grid.box).squeeze()


def write_slice(pixels=STORED_PIXELS[0], **attributes):
    return write_dicom_series(Path("scan"), pixels[None], **attributes) / "0.dcm"


def build_modality_lut(table, first_value=0, bit_count=16):
    lut_item = pydicom.Dataset()
    lut_item.add_new(
        "LUTDescriptor", "SS" if first_value < 0 else "US", [len(table), first_value, bit_count]
    )
    lut_item.add_new("LUTData", "OW", table.astype("<u2").tobytes())
    return {"ModalityLUTSequence": [lut_item]}


def build_palette(dtype):
    attributes = {"PhotometricInterpretation": "PALETTE COLOR"}
    color_tables = np.random.default_rng(1).integers(
        np.iinfo(dtype).max, size=(3, 256), dtype=dtype
    )
    for color, table in zip(("Red", "Green", "Blue"), color_tables, strict=True):
        attributes[f"{color}PaletteColorLookupTableDescriptor"] = [256, 0, 8 * table.itemsize]
        attributes[f"{color}PaletteColorLookupTableData"] = table.tobytes()
    return attributes, color_tables


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2"])
@pytest.mark.parametrize(
    "attributes", [{}, RESCALE_ATTRIBUTES, {"PresentationLUTShape": "INVERSE"}]
)
def test_monochrome1_is_inverted_once_as_in_simpleitk(dtype, attributes):
    pixels = STORED_PIXELS[0].astype(dtype) - (100 if dtype == "i2" else 0)
    path = write_slice(pixels, **MONOCHROME1_ATTRIBUTES, **attributes)
    np.testing.assert_array_equal(read_voxels(path), read_sitk_voxels(path)[0])


@pytest.mark.parametrize(
    ("attributes", "expected_voxels"),
    [
        (MONOCHROME1_ATTRIBUTES | TWELVE_BIT_ATTRIBUTES, 4095 - STORED_PIXELS),
        ({"PresentationLUTShape": "INVERSE"} | TWELVE_BIT_ATTRIBUTES, 4095 - STORED_PIXELS),
        (
            MONOCHROME1_ATTRIBUTES | TWELVE_BIT_ATTRIBUTES | RESCALE_ATTRIBUTES,
            (4095.0 - STORED_PIXELS) * 2 - 100,
        ),
        (
            MONOCHROME1_ATTRIBUTES | RESCALE_ATTRIBUTES | {"Modality": "CT"},
            STORED_PIXELS * 2.0 - 100,
        ),
        (
            MONOCHROME1_ATTRIBUTES | RESCALE_ATTRIBUTES | {"Modality": "PT", "Units": "BQML"},
            STORED_PIXELS * 2.0 - 100,
        ),
        ({"WindowCenter": 50, "WindowWidth": 20}, STORED_PIXELS),
        (
            MONOCHROME1_ATTRIBUTES | TWELVE_BIT_ATTRIBUTES | {"RescaleSlope": lambda z: z + 1},
            3 * 4095 - STORED_PIXELS * np.reshape([1, 2, 3], (3, 1, 1)),
        ),
        (
            MONOCHROME1_ATTRIBUTES | build_modality_lut(np.arange(200) * 3, bit_count=10),
            1023 - 3 * STORED_PIXELS,
        ),
    ],
)
def test_inversion_follows_the_rescale_and_preserves_physical_units(attributes, expected_voxels):
    path = write_dicom_series(Path("scan"), STORED_PIXELS, **attributes)
    np.testing.assert_array_equal(read_voxels(path), expected_voxels)


@pytest.mark.parametrize(("dtype", "first_value"), [("u2", 20), ("i2", -50)])
def test_modality_lut_matches_pydicom(dtype, first_value):
    pixels = STORED_PIXELS[0].astype(dtype) + min(0, 2 * first_value)
    path = write_slice(pixels, **build_modality_lut(np.arange(120) ** 2, first_value))
    expected_voxels = apply_modality_lut(pixels, pydicom.dcmread(path))
    np.testing.assert_array_equal(read_voxels(path), expected_voxels)


SUV_MAPPING_ITEM = build_real_world_item(0.001, unit="g/ml{SUVbw}")


@pytest.mark.parametrize(
    ("mapping_items", "attributes", "expected_voxels"),
    [
        ([build_real_world_item(0.5, 3)], MONOCHROME1_ATTRIBUTES, STORED_PIXELS * 0.5 + 3),
        (
            [build_real_world_item(first_value=10, last_value=109, table=np.sqrt(np.arange(100)))],
            {},
            np.sqrt(STORED_PIXELS.clip(10, 109) - 10.0),
        ),
        (
            [build_real_world_item(0.5, last_value=99), build_real_world_item(4, first_value=100)],
            {},
            STORED_PIXELS * np.where(STORED_PIXELS < 100, 0.5, 4),
        ),
        ([SUV_MAPPING_ITEM, build_real_world_item(7, unit="Bq/ml")], {}, STORED_PIXELS * 7),
        ([SUV_MAPPING_ITEM], {"Units": "BQML"}, STORED_PIXELS * 2.0 - 100),
        ([SUV_MAPPING_ITEM], {}, STORED_PIXELS * 0.001),
    ],
)
def test_real_world_mapping_replaces_the_rescale(mapping_items, attributes, expected_voxels):
    path = write_dicom_series(
        Path("scan"),
        STORED_PIXELS,
        RealWorldValueMappingSequence=mapping_items,
        **RESCALE_ATTRIBUTES,
        **attributes,
    )
    np.testing.assert_allclose(read_voxels(path), expected_voxels, rtol=1e-6)


@pytest.mark.parametrize("is_float", [False, True])
def test_per_frame_mapping_overrides_shared_mapping(is_float):
    frame_groups = [
        build_dicom_item(PlanePositionSequence=[build_dicom_item(ImagePositionPatient=[0, 0, z])])
        for z in (2, 1, 0)
    ]
    frame_groups[0].RealWorldValueMappingSequence = [build_real_world_item(0.25)]
    frame_groups[1].PixelValueTransformationSequence = [
        build_dicom_item(RescaleSlope=5, RescaleIntercept=0)
    ]
    header = pydicom.dcmread(path := write_slice())
    header.NumberOfFrames, header.PerFrameFunctionalGroupsSequence = 3, frame_groups
    header.SharedFunctionalGroupsSequence = [
        build_dicom_item(PixelValueTransformationSequence=[build_dicom_item(**RESCALE_ATTRIBUTES)])
    ]
    header.PixelData = (pixels := STORED_PIXELS).tobytes()
    if is_float:
        del header.PixelData, header.BitsStored, header.HighBit, header.PixelRepresentation
        header.BitsAllocated, pixels = 32, STORED_PIXELS.astype("f4") / 8
        header.FloatPixelData = pixels.tobytes()
    header.save_as(path)
    expected_voxels = [pixels[2] * 2.0 - 100, pixels[1] * 5, pixels[0] * 0.25]
    np.testing.assert_array_equal(read_voxels(path), expected_voxels)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_palette_color_is_read_as_rgb(dtype):
    attributes, color_tables = build_palette(dtype)
    path = write_slice(pixels := STORED_PIXELS[0].astype("u1"), **attributes)
    np.testing.assert_array_equal(read_voxels(path), color_tables[:, pixels])
    expected_voxels = apply_color_lut(pixels, pydicom.dcmread(path))
    np.testing.assert_array_equal(np.moveaxis(read_voxels(path), 0, -1), expected_voxels)


@pytest.mark.parametrize("interpretation", ["YBR_FULL", "YBR_FULL_422"])
def test_ybr_is_read_as_rgb(interpretation):
    rgb = np.moveaxis(STORED_PIXELS.astype("u1"), 0, -1).repeat(2, axis=1)
    ybr = convert_color_space(rgb, "RGB", "YBR_FULL")
    header = pydicom.dcmread(path := write_slice())
    header.set_pixel_data(ybr, interpretation, 8)
    header.save_as(path)
    np.testing.assert_allclose(np.moveaxis(read_voxels(path), 0, -1).astype(int), rgb, atol=2)


@pytest.mark.parametrize(
    "attributes",
    [
        MONOCHROME1_ATTRIBUTES,
        build_palette("u2")[0],
        build_modality_lut(np.arange(200) * 3),
        {"RealWorldValueMappingSequence": [build_real_world_item(0.5)]},
    ],
)
def test_label_map_preserves_its_values(attributes):
    path = write_dicom_series(Path("scan"), STORED_PIXELS, **attributes)
    np.testing.assert_array_equal(read_voxels(path, "label"), STORED_PIXELS)
