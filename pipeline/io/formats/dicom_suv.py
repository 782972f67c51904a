"""The unit of a DICOM PET series, and its factor to the standardized uptake value (SUV).

The SUV by body weight is the activity concentration, times the patient's mass, divided by the
injected dose after its decay until the time to which the image is decay-corrected.
"""

__lazy_modules__ = ["pydicom.valuerep"]

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any

from pydicom.valuerep import DT, TM

from pipeline.core.errors import PipelineError, format_names
from pipeline.io.formats.dicom_values import FrameAttributes, read_real_world_unit
from pipeline.io.pet_units import ACTIVITY_UNIT, SUV

_COUNTS_UNIT = "CNTS"
_WEIGHT_RANGE_KG, _DOSE_RANGE_BQ, _HALF_LIFE_RANGE_SECONDS = (0.01, 500), (1e5, 1e11), (1, 1e8)
_MAX_HALF_LIFE_COUNT = 6
_MAX_EARLY_START = timedelta(minutes=10)  # A dynamic scan starts before the injection.
_DAY = timedelta(days=1)
_FACTOR_TOLERANCE = 1e-3
_PHILIPS_SUV_FACTOR = (0x7053, 0x00, "Philips PET Private Group")
_GE_SCAN_TIME = (0x0009, 0x0D, "GEMS_PETD_01")


@dataclass(frozen=True, slots=True)
class PetCalibration:
    """The unit of a PET file or series, with either its factor to SUV or why it has none."""

    unit: str
    suv_factor: float | None = None
    failure_cause: str | None = None


class _UnusableHeaderError(Exception):
    """An attribute that the SUV requires is missing or implausible."""


def read_calibration(header: Any, frame: FrameAttributes, uses_rescale: bool) -> PetCalibration:
    """Return the calibration of a PET file. No cause contains a date or the patient's weight.

    Args:
        header: The file's `pydicom.Dataset`.
        frame: The attributes of its first frame.
        uses_rescale: Whether the values are those of the rescale, whose unit is Units, as opposed
            to those of a Real World Value Mapping.
    """
    rescale_unit = header.get("Units") if uses_rescale else None
    unit = str(rescale_unit or read_real_world_unit(header, frame) or "an undeclared unit")
    if unit == "GML":
        unit = f"SUV{str(header.get('SUVType') or 'BW').lower()}"
    if "SUV" in unit:
        return PetCalibration(SUV if SUV in unit else unit)
    unit = ACTIVITY_UNIT if unit == "BQML" else unit
    try:
        return PetCalibration(unit, _compute_suv_factor(header, frame, unit))
    except _UnusableHeaderError as error:
        return PetCalibration(unit, failure_cause=str(error))
    except (ValueError, TypeError, OverflowError):
        return PetCalibration(unit, failure_cause="a date, a time or a number is malformed")


def merge_calibrations(calibrations: Sequence[PetCalibration]) -> PetCalibration:
    """Return the calibration of a series, which has a factor only if all of its files agree."""
    if len(units := sorted({entry.unit for entry in calibrations})) > 1:
        raise PipelineError(f"the slices have different units: {format_names(units)}")
    if failure := next((entry for entry in calibrations if entry.failure_cause), None):
        return failure
    factors = [entry.suv_factor or 1 for entry in calibrations]
    if max(factors) > (1 + _FACTOR_TOLERANCE) * min(factors):
        cause = "the slices differ in their dose, weight or time of decay correction"
        return PetCalibration(calibrations[0].unit, failure_cause=cause)
    return calibrations[0]


def _compute_suv_factor(header: Any, frame: FrameAttributes, unit: str) -> float:
    if "ATTN" not in (header.get("CorrectedImage") or "ATTN"):
        raise _UnusableHeaderError("CorrectedImage has no attenuation correction")
    if unit == _COUNTS_UNIT and (factor := float(_get_private(header, *_PHILIPS_SUV_FACTOR))) > 0:
        return factor
    if unit != ACTIVITY_UNIT:
        raise _UnusableHeaderError("Units is not BQML")
    tracer = (header.get("RadiopharmaceuticalInformationSequence") or [{}])[0]
    weight_kg = _require_number(header, "PatientWeight", _WEIGHT_RANGE_KG)
    dose = _require_number(tracer, "RadionuclideTotalDose", (0, _DOSE_RANGE_BQ[1]))
    if dose < _DOSE_RANGE_BQ[0] and not header.get("Units"):
        dose *= 1e6  # An Enhanced PET file has no Units, and has the dose in MBq.
    if dose < _DOSE_RANGE_BQ[0]:
        raise _UnusableHeaderError(f"RadionuclideTotalDose is {dose:g}; expected a value in Bq")
    if header.get("DecayCorrection") == "ADMIN":
        return 1000 * weight_kg / dose
    half_life = _require_number(tracer, "RadionuclideHalfLife", _HALF_LIFE_RANGE_SECONDS)
    if header.get("DecayCorrection") == "NONE":
        activity_time = _compute_mean_activity_time(header, half_life)
    else:
        activity_time = _read_correction_time(header, frame)
    delay = _compute_delay(tracer, activity_time, half_life)
    if not -_MAX_EARLY_START.total_seconds() <= delay <= _MAX_HALF_LIFE_COUNT * half_life:
        raise _UnusableHeaderError(f"the scan starts {delay / 3600:.3g} hours after the injection")
    return float(1000 * weight_kg / (dose * 2 ** (-delay / half_life)))


def _compute_mean_activity_time(header: Any, half_life: float) -> datetime:
    """Return the time at which the activity equals its mean over an uncorrected acquisition."""
    keywords = ("AcquisitionDate", "AcquisitionTime", "ActualFrameDuration")
    if keyword := next((name for name in keywords if not header.get(name)), None):
        raise _UnusableHeaderError(f"DecayCorrection is NONE, and {keyword} is missing")
    decay_rate, duration = math.log(2) / half_life, header.ActualFrameDuration / 1000
    mean_fraction = -math.expm1(-decay_rate * duration) / (decay_rate * duration)
    start_time = _parse_date_time(f"{header.AcquisitionDate}{header.AcquisitionTime}")
    return start_time + timedelta(seconds=-math.log(mean_fraction) / decay_rate)


def _read_correction_time(header: Any, frame: FrameAttributes) -> datetime:
    """Return the time to which the activity is decay-corrected."""
    if correction_time := frame.get("DecayCorrectionDateTime"):
        return _parse_date_time(correction_time)
    if (correction := header.get("DecayCorrection") or "missing") != "START":
        raise _UnusableHeaderError(
            f"DecayCorrection is {correction}; expected START, ADMIN or NONE"
        )
    if scan_time := _get_private(header, *_GE_SCAN_TIME):
        return _parse_date_time(scan_time)
    if not header.get("SeriesTime"):
        raise _UnusableHeaderError("SeriesTime is missing")
    series_date = header.get("SeriesDate") or header.get("AcquisitionDate") or f"{date.max:%Y}0101"
    series_time = _parse_date_time(f"{series_date}{header.SeriesTime}")
    if time_text := header.get("AcquisitionTime"):
        date_text = header.get("AcquisitionDate") or series_date
        # A workstation that derives a series replaces SeriesTime with its own time.
        if series_time - _parse_date_time(f"{date_text}{time_text}") > timedelta(seconds=1):
            raise _UnusableHeaderError("SeriesTime is later than AcquisitionTime")
    return series_time


def _compute_delay(tracer: Any, correction_time: datetime, half_life: float) -> float:
    """Return the seconds from the injection to `correction_time`."""
    is_short_lived = _MAX_HALF_LIFE_COUNT * half_life < _DAY.total_seconds()
    date_time = str(tracer.get("RadiopharmaceuticalStartDateTime") or "")
    if len(date_time) > len("YYYYMMDD"):
        injection_time = _parse_date_time(date_time)
    elif is_short_lived and (time := TM(str(tracer.get("RadiopharmaceuticalStartTime") or ""))):
        injection_time = datetime.combine(correction_time, time)
    else:
        keyword = f"RadiopharmaceuticalStart{'' if is_short_lived else 'Date'}Time"
        raise _UnusableHeaderError(f"{keyword} is missing")
    if injection_time.time() == datetime.min.time():
        raise _UnusableHeaderError("the injection time is 00:00:00, as after anonymization")
    delay = correction_time - injection_time
    if is_short_lived:  # Anonymization shifts some dates and not others, so only times are used.
        delay = (delay + _MAX_EARLY_START) % _DAY - _MAX_EARLY_START
    return delay.total_seconds()


def _parse_date_time(value: object) -> datetime:
    """Return the local time of a DT value. Only some values of a file have a UTC offset."""
    parsed = DT(str(value).replace(":", ""))
    return datetime.combine(parsed.date(), parsed.time())


def _require_number(dataset: Any, keyword: str, bounds: tuple[float, float]) -> float:
    if not (value := dataset.get(keyword)):
        raise _UnusableHeaderError(f"{keyword} is missing")
    if not bounds[0] <= float(value) <= bounds[1]:
        raise _UnusableHeaderError(f"{keyword} is not from {bounds[0]:g} to {bounds[1]:g}")
    return float(value)


def _get_private(header: Any, group: int, element_offset: int, creator: str) -> Any:
    """Return the value of a private element, as text if its VR is unknown, or 0 if it is absent."""
    with suppress(KeyError):
        value = header.get_private_item(group, element_offset, creator).value or 0
        return value.decode().strip("\0 ") if isinstance(value, bytes) else value
    return 0
