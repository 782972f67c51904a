"""The conversion of DICOM PET to SUV, compared with the formula applied to SimpleITK's values."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from helpers import read_sitk_voxels
from pet_helpers import SUV_FACTOR, write_pet_series
from scan_helpers import build_real_world_item, create_noise, read_scan

from pipeline import PipelineError
from pipeline.io.formats.registry import open_scan

PIXELS = create_noise("uint16")[:3]


def read_activity(directory):
    file_names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))
    return read_sitk_voxels(sitk.ReadImage(file_names, sitk.sitkFloat64))


@pytest.mark.parametrize(
    ("tracer", "attributes", "factor"),
    [
        ({}, {}, SUV_FACTOR),
        ({}, {"RescaleSlope": lambda z: 0.5 + z}, SUV_FACTOR),
        ({"RadiopharmaceuticalStartTime": "233000"}, {"SeriesTime": "003000"}, SUV_FACTOR),
        ({"RadiopharmaceuticalStartDateTime": "19990101090000.00+0100"}, {}, SUV_FACTOR),
        ({}, {"DecayCorrection": "ADMIN"}, 70e3 / 350e6),
        (
            {"RadionuclideHalfLife": 72 * 3600, "RadiopharmaceuticalStartDateTime": "202003011000"},
            {},
            2 * 70e3 / 350e6,
        ),
        (
            {"RadionuclideTotalDose": 350},
            {
                "Units": None,
                "DecayCorrection": None,
                "DecayCorrectionDateTime": "20200304100000",
                "RealWorldValueMappingSequence": [build_real_world_item(2.5, unit="Bq/ml")],
            },
            SUV_FACTOR,
        ),
        ({}, {"Units": "GML"}, 1),
        (
            {},
            {
                "DecayCorrection": "NONE",
                "AcquisitionDate": "20200304",
                "AcquisitionTime": "100000",
                "ActualFrameDuration": 600_000,
            },
            SUV_FACTOR / np.mean(0.5 ** ((np.arange(600) + 0.5) / 6586.2)),
        ),
    ],
)
def test_values_are_in_suv(tracer, attributes, factor, caplog):
    directory = write_pet_series(Path("scan"), PIXELS, tracer, **attributes)
    with open_scan(directory, "image", None) as volume:
        np.testing.assert_allclose(volume.load_voxels()[0], read_activity(directory) * factor, 1e-6)
        assert (volume.metadata.unit, caplog.text) == ("SUVbw", "")


@pytest.mark.parametrize(
    ("attributes", "element", "factor"),
    [
        ({"Units": "CNTS"}, (0x7053, "Philips PET Private Group", 0, "DS", 0.002), 0.002),
        ({"SeriesTime": "150000"}, (9, "GEMS_PETD_01", 13, "DT", "20200304100000"), SUV_FACTOR),
    ],
)
def test_private_attributes_of_philips_and_ge(attributes, element, factor):
    directory = write_pet_series(Path("scan"), PIXELS, **attributes)
    for path in directory.iterdir():
        dataset = pydicom.dcmread(path)
        dataset.private_block(*element[:2], create=True).add_new(*element[2:])
        dataset.save_as(path)
    np.testing.assert_allclose(read_scan(directory)[0][0], PIXELS * 2.5 * factor, 1e-6)


@pytest.mark.parametrize(
    ("tracer", "attributes", "cause"),
    [
        ({}, {"PatientWeight": None}, "PatientWeight is missing"),
        ({}, {"PatientWeight": 70000}, "PatientWeight is not from"),
        ({}, {"PatientWeight": lambda z: 70 + z}, "the slices differ"),
        ({"RadionuclideTotalDose": 350}, {}, "RadionuclideTotalDose is 350"),
        ({"RadiopharmaceuticalStartTime": None}, {}, "RadiopharmaceuticalStartTime is missing"),
        ({"RadiopharmaceuticalStartTime": "000000"}, {}, "the injection time is 00:00:00"),
        ({"RadiopharmaceuticalStartTime": "120000"}, {}, "the scan starts 22 hours after"),
        ({"RadionuclideHalfLife": 282276}, {}, "RadiopharmaceuticalStartDateTime is missing"),
        ({}, {"SeriesTime": "150000"}, "SeriesTime is later"),
        ({}, {"DecayCorrection": "NONE"}, "DecayCorrection is NONE"),
        ({}, {"CorrectedImage": ["DECY"]}, "CorrectedImage has no attenuation"),
        ({}, {"Units": "CNTS"}, "Units is not BQML"),
    ],
)
def test_unusable_header_keeps_its_unit_and_is_reported(tracer, attributes, cause, caplog):
    directory = write_pet_series(Path("scan"), PIXELS, tracer, **attributes)
    np.testing.assert_allclose(read_scan(directory)[0][0], read_activity(directory))
    assert f"the SUV is unknown, because {cause}" in caplog.text


def test_label_map_is_not_converted():
    directory = write_pet_series(Path("scan"), PIXELS, RescaleSlope=1)
    with open_scan(directory, "label", None) as volume:
        np.testing.assert_array_equal(volume.load_voxels()[0], PIXELS)


def test_slices_with_different_units_are_rejected():
    with pytest.raises(PipelineError, match="different units: Bq/ml, SUVbw"):
        read_scan(write_pet_series(Path("scan"), PIXELS, Units=lambda z: "GML" if z else "BQML"))
