"""Converting PET volumes between SUV and their files' unit, and checking that units agree."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.geometry import Box
from pipeline.core.statistics import Array
from pipeline.core.volume import SourceMetadata, View, Volume

SUV = "SUVbw"
"""The standardized uptake value by body weight, in g/ml."""
ACTIVITY_UNIT = "Bq/ml"
UNCONVERTED = "unconverted"
"""The unit of a PET file's own values, where no record names it. It is usually Bq/ml."""

# An injection gives 1,000 to 5,000 Bq/ml per SUV. Values between the limits suggest neither unit.
_MAX_SUV_MEAN, _MAX_SUV = 10, 1000
_MIN_ACTIVITY_MEAN, _MIN_ACTIVITY_MAXIMUM = 30, 2000


class _ConvertedVolume(View):
    def __init__(self, source: Volume, factor: float, unit: str | None) -> None:
        super().__init__(source, dtype=np.float32)
        self.metadata, self._factor = replace(source.metadata, unit=unit), factor

    def read(self, box: Box) -> Array:
        return np.asarray(np.multiply(self.source.read(box), self._factor, dtype=np.float32))


def convert_pet_values(volume: Volume, use_suv: bool) -> Volume:
    """Return a PET image that has a `suv_factor` in SUV or in its files' unit, or else `volume`."""
    metadata = volume.metadata
    if metadata.suv_factor is None or use_suv == is_converted(metadata):
        return volume
    if isinstance(volume, _ConvertedVolume):  # This avoids a second rounding error.
        return volume.source
    if use_suv:
        return _ConvertedVolume(volume, metadata.suv_factor, SUV)
    return _ConvertedVolume(volume, 1 / metadata.suv_factor, metadata.source_unit)


def is_converted(metadata: SourceMetadata) -> bool:
    """Return whether a volume is in SUV, and its files are not."""
    return metadata.unit != metadata.source_unit


def get_unit(metadata: SourceMetadata) -> str | None:
    """Return the unit of a PET image, or None if it is another image or not from DICOM."""
    return metadata.unit or (UNCONVERTED if metadata.modality == "PT" else None)


def infer_unit(volumes: Iterable[Volume]) -> str | None:
    """Return SUV or `ACTIVITY_UNIT` if the values of all `volumes`, which are PET, suggest it."""
    units = set(map(_infer_volume_unit, volumes))
    return units.pop() if len(units) == 1 else None


def _infer_volume_unit(volume: Volume) -> str | None:
    if volume.channels > 1:  # Another channel may be a CT.
        return None
    (statistics,) = volume.compute_statistics()
    if statistics.mean > _MIN_ACTIVITY_MEAN and statistics.maximum > _MIN_ACTIVITY_MAXIMUM:
        return ACTIVITY_UNIT
    return SUV if 0 < statistics.mean < _MAX_SUV_MEAN and statistics.maximum < _MAX_SUV else None


def require_common_unit(group: str, metadata_by_case: Mapping[str, SourceMetadata]) -> str | None:
    """Return the unit that the cases of a group declare, or None if none does.

    Raises:
        PipelineError: If the units differ, as when only some headers allow the conversion to SUV.
    """
    cases_by_unit: dict[str, list[str]] = {}
    for case, metadata in metadata_by_case.items():
        if unit := get_unit(metadata):
            cases_by_unit.setdefault(unit, []).append(case)
    is_any_converted = any(map(is_converted, metadata_by_case.values()))
    if len(cases_by_unit.keys() - (set() if is_any_converted else {UNCONVERTED})) > 1:
        units = (f"{unit} in {format_names(cases, 3)}" for unit, cases in cases_by_unit.items())
        hint = ", or run `pipeline prepare` with --no-suv to keep the unit of the files"
        raise PipelineError(
            f"the values of {group} have different units: {'; '.join(units)}. Correct or remove "
            f"the cases whose headers allow no SUV{hint if is_any_converted else ''}."
        )
    return UNCONVERTED if UNCONVERTED in cases_by_unit else next(iter(cases_by_unit), None)
