"""The DICOM values of `predict --format`, and the names of their files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.volume import Role, Volume
from pipeline.io.dicom_export.ct import write_ct_series
from pipeline.io.dicom_export.rtstruct import write_rtstruct
from pipeline.io.dicom_export.seg import write_seg
from pipeline.io.dicom_export.source_series import SourceSeries
from pipeline.io.formats.registry import get_scan_extension
from pipeline.io.formats.segments import Segment


@dataclass(frozen=True)
class DicomFormat:
    """A format whose files refer to the images of a source series."""

    name: str
    extension: str
    """The extension of the file. It is empty for a directory."""
    role: Role
    write_volume: Callable[[Volume, Path, SourceSeries, Sequence[Segment]], None]


DICOM_FORMATS = {
    dicom_format.name: dicom_format
    for dicom_format in (
        DicomFormat("dicom-seg", ".seg.dcm", "label", write_seg),
        DicomFormat("rtstruct", ".rtstruct.dcm", "label", write_rtstruct),
        DicomFormat("dicom", "", "image", write_ct_series),
    )
}


def split_output_name(name: str) -> tuple[str, str]:
    """Return the stem and the extension of a result's file name, in any format."""
    extensions = [dicom_format.extension for dicom_format in DICOM_FORMATS.values()]
    extensions = [*filter(name.endswith, extensions), get_scan_extension(Path(name))]
    extension = max(extensions, key=len)
    return name[: len(name) - len(extension)], extension
