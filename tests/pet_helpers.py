"""A DICOM PET series whose headers allow the conversion to SUV."""

from helpers import write_dicom_series
from pydicom.uid import PositronEmissionTomographyImageStorage
from scan_helpers import build_dicom_item

SUV_FACTOR = 70e3 / (350e6 * 0.5 ** (3600 / 6586.2))
"""The factor for 70 kg, and 350 MBq of fluorine-18 that are injected one hour before the scan."""

_TRACER_ATTRIBUTES = {
    "RadionuclideTotalDose": 350e6,
    "RadionuclideHalfLife": 6586.2,
    "RadiopharmaceuticalStartTime": "090000",
}
_SERIES_ATTRIBUTES = {
    "SOPClassUID": PositronEmissionTomographyImageStorage,
    "Modality": "PT",
    "Units": "BQML",
    "CorrectedImage": ["DECY", "ATTN"],
    "DecayCorrection": "START",
    "PatientWeight": 70,
    "SeriesDate": "20200304",
    "SeriesTime": "100000",
    "AcquisitionTime": lambda z: f"10{z:02}00",
    "RescaleSlope": 2.5,
    "RescaleIntercept": 0,
}


def write_pet_series(directory, pixels, tracer=None, **attributes):
    """Write a series. `tracer` overrides the attributes of the radiopharmaceutical."""
    tracer_item = build_dicom_item(**_TRACER_ATTRIBUTES | (tracer or {}))
    attributes = _SERIES_ATTRIBUTES | attributes
    attributes["RadiopharmaceuticalInformationSequence"] = [tracer_item]
    return write_dicom_series(directory, pixels, (0, 0, 2), **attributes)
