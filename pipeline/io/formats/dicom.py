"""The DICOM format: a series of slices, or one multi-frame file. pydicom parses the files."""

__lazy_modules__ = ["pydicom.uid"]

import hashlib
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.uid import UID

from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.core.geometry import Grid
from pipeline.core.statistics import Array
from pipeline.core.volume import Role, SourceMetadata, Volume
from pipeline.io.files import list_visible_entries
from pipeline.io.formats import dicom_values
from pipeline.io.formats.base import HeaderReader, VolumeContext
from pipeline.io.formats.dicom_files import (
    SeriesParser,
    get_patient_id,
    handle_pydicom_errors,
    is_dicom,
    is_localizer,
    read_dataset,
)
from pipeline.io.formats.dicom_geometry import (
    FramePlane,
    SliceStack,
    compute_normals,
    iter_planes,
    stack_planes,
)
from pipeline.io.formats.dicom_pixels import PixelData
from pipeline.io.formats.dicom_suv import PetCalibration, merge_calibrations, read_calibration
from pipeline.io.formats.dicom_values import FrameAttributes, ValueMapping
from pipeline.io.formats.streaming import open_streamed_voxels
from pipeline.io.formats.voxels import MAX_EXTENT, ImageHeader, require_regular_file
from pipeline.io.pet_units import convert_pet_values
from pipeline.io.sources import DicomSeries
from pipeline.runtime.resources import get_core_count

logger = logging.getLogger(__name__)

DICOM_EXTENSIONS = ("", ".dcm")
"""The values that `get_scan_extension` returns for DICOM files and directories."""
UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
"""The keys of `SourceMetadata.dicom_uids`."""

_NON_IMAGE_CLASS_PATTERN = re.compile(r"Segmentation|Spectroscopy")  # These also have Rows.
_MAX_DECODER_THREADS = 4  # `prepare` also converts several cases concurrently.
_MAX_LOCALIZER_COSINE = 0.9
_MIN_STACK_SIZE = 3


@dataclass(frozen=True, slots=True)
class _ImageFile:
    """The attributes that the frames of one file share."""

    pixel_data: PixelData
    series_uid: str
    class_uid: str
    instance_uid: str | None
    is_localizer: bool
    shape: tuple[int, int, int, int]
    """The numbers of rows, columns, stored samples, and channels after the image mapping."""
    metadata: SourceMetadata
    calibration: PetCalibration | None

    @property
    def path(self) -> Path:
        return self.pixel_data.path


@dataclass(frozen=True, slots=True)
class _Frame:
    """One 2D image of a DICOM file."""

    file: _ImageFile
    index: int
    plane: FramePlane
    label_mapping: ValueMapping
    image_mapping: ValueMapping


@dataclass(frozen=True)
class _SeriesPayload:
    """The sorted frames of a series, with the value mapping of each."""

    path: Path
    frames: Sequence[_Frame]
    mappings: Sequence[ValueMapping]
    stack: SliceStack
    is_label_map: bool

    def iter_bytes(self, header: ImageHeader) -> Iterator[bytes]:
        slices = self._iter_slices(header)
        if self.stack.is_resampled:
            slices = _resample_slices(slices, self.stack, self.is_label_map)
        return map(np.ndarray.tobytes, slices)

    def _iter_slices(self, header: ImageHeader) -> Iterator[Array]:
        read_slice, arguments = partial(self._read_slice, header), (self.frames, self.mappings)
        if len(self.frames) == 1 or not self.frames[0].file.pixel_data.is_compressed:
            yield from map(read_slice, *arguments)
            return
        thread_count = min(get_core_count(), _MAX_DECODER_THREADS)
        with ThreadPoolExecutor(thread_count) as executor:
            yield from executor.map(read_slice, *arguments, buffersize=2 * thread_count)

    def _read_slice(self, header: ImageHeader, frame: _Frame, mapping: ValueMapping) -> Array:
        with _add_file_context(frame.file.path, self.path), handle_pydicom_errors():
            voxels = mapping.map_pixels(frame.file.pixel_data.read_frame(frame.index), header.dtype)
            return voxels.reshape(*header.grid.shape[1:], header.channel_count)


class DicomReader(HeaderReader):
    """Reads a directory of slices or a single file, and records the UIDs in the metadata."""

    extensions, output_extension = (".dcm",), ".mha"

    def is_scan(self, path: Path) -> bool:
        return read_series_uid(path) is not None

    def list_files(self, path: Path) -> list[Path]:
        """Also list files named like the slices, since a corrupt one may lack the DICM prefix."""
        if not path.is_dir():
            return super().list_files(path)
        file_paths = [entry for entry in list_visible_entries(path) if not entry.is_dir()]
        name_patterns = {file: re.sub(r"\d+", "0", file.name) for file in file_paths}
        dicom_patterns = {name_patterns[file] for file in file_paths if is_dicom(file)}
        return [
            file
            for file in file_paths
            if name_patterns[file] in dicom_patterns
            or not (file.suffix or require_regular_file(file).stat().st_size)
        ]

    def read_header(self, path: Path) -> ImageHeader:
        return self.read_series_header(self._list_series(path))

    def read_series_header(self, series: DicomSeries) -> ImageHeader:
        """Parse the headers of the files of `series` without reading their pixels."""
        return _parse_series(series, [])

    def open_volume(self, path: Path, role: Role, scratch_directory: Path | None) -> VolumeContext:
        return self.open_series(self._list_series(path), role, scratch_directory)

    @contextmanager
    def open_series(
        self, series: DicomSeries, role: Role, scratch_directory: Path | None
    ) -> Iterator[Volume]:
        """Open `series`, with PET in SUV if possible, and log each skipped file and assumption."""
        notes: list[str] = []
        header = _parse_series(series, notes)
        for note in notes:
            logger.warning("Note: %s: %s.", series, note)
        with open_streamed_voxels(header, role, scratch_directory) as volume:
            yield convert_pet_values(volume, use_suv=role == "image")

    def _list_series(self, path: Path) -> DicomSeries:
        return DicomSeries(path, tuple(self.list_files(path)))


def read_series_uid(path: Path) -> str | None:
    """Return the SeriesInstanceUID, or None for a non-image file such as a structure set.

    For a corrupt file the result is its path, so that it is treated as a separate series.
    """
    try:
        with handle_pydicom_errors():
            if _get_non_image_class(header := read_dataset(path)):
                return None
            return str(header.get("SeriesInstanceUID")) if "Rows" in header else str(path)
    except PipelineError:
        return str(path)


@cache
def hash_patient_id(patient_id: str) -> str:
    """Return 24 hex digits that replace a patient ID in stores, models and predictions.

    The hash is the same on every machine. IDs are short, so the function is scrypt, which makes
    enumerating them expensive. A known ID can still be verified against its hash.
    """
    id_bytes = patient_id.encode(errors="surrogatepass")
    return hashlib.scrypt(id_bytes, salt=b"pipeline patient", n=1 << 10, r=8, p=1, dklen=12).hex()


def read_metadata(header: Any) -> SourceMetadata:
    """Return the patient hash, the modality and the UIDs of a `pydicom.Dataset`."""
    patient_id = get_patient_id(header)
    uids = {keyword: str(uid) for keyword in UID_KEYWORDS if (uid := header.get(keyword))}
    modality = str(header.get("Modality") or "").strip().upper()
    patient_hash = None if patient_id is None else hash_patient_id(patient_id)
    return SourceMetadata(patient_hash, modality or None, dicom_uids=uids or None)


def _add_file_context(path: Path, series_path: Path) -> AbstractContextManager[object]:
    return nullcontext() if path == series_path else add_error_context(path.name)


def _get_non_image_class(header: Any) -> str | None:
    """Return the name of the SOP class, unless the file is an image or a truncated one."""
    sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    if not isinstance(sop_class, UID):
        return None
    if "Rows" in header:
        return sop_class.name if _NON_IMAGE_CLASS_PATTERN.search(sop_class.name) else None
    is_vendor_object = sop_class.is_private and "SeriesInstanceUID" in header
    is_standard_object = sop_class.keyword and "Image" not in sop_class.name
    return sop_class.name if is_vendor_object or is_standard_object else None


def _parse_series(series: DicomSeries, notes: list[str]) -> ImageHeader:
    """Return the header of `series`, and append the messages for the user to `notes`."""
    frames = _remove_localizers(_read_series_frames(series, notes), notes)
    _check_single_volume(frames)
    stack = stack_planes([frame.plane for frame in frames])
    frames = [frames[index] for index in stack.sort_indices]
    notes += [*dict.fromkeys(note for frame in frames for note in frame.plane.notes), *stack.notes]
    if any(frame.file.pixel_data.has_zero_padding for frame in frames):
        notes.append("PixelData is longer than Rows and Columns imply, and its padding is ignored")
    metadata = _add_calibration(_merge_metadata(frames, stack), frames, notes)
    row_count, column_count, sample_count, image_channel_count = frames[0].file.shape
    grid = Grid((stack.plane_count, row_count, column_count), stack.affine)

    def build_header(mappings: list[ValueMapping], is_label_map: bool) -> ImageHeader:
        payload = _SeriesPayload(series.path, frames, mappings, stack, is_label_map)
        channel_count = sample_count if is_label_map else image_channel_count
        dtype = dicom_values.select_dtype(mappings)
        return ImageHeader(grid, channel_count, dtype, [payload], metadata, is_interleaved=True)

    label_mappings = [frame.label_mapping for frame in frames]
    image_mappings = dicom_values.apply_inversion([frame.image_mapping for frame in frames])
    header = build_header(image_mappings, is_label_map=False)
    if image_mappings == label_mappings and not stack.is_resampled:
        return header
    return replace(header, label_header=build_header(label_mappings, is_label_map=True))


def _read_series_frames(series: DicomSeries, notes: list[str]) -> list[_Frame]:
    frames, non_images, parser = [], [], SeriesParser()
    deduplicate = cache(lambda value: value)  # Equal values of different files share one object.
    for path in series.files:
        with _add_file_context(path, series.path), handle_pydicom_errors():
            if class_name := _get_non_image_class(header := parser.read_dataset(path)):
                non_images.append(f"{path.name} ({class_name})")
            else:
                frames += _parse_frames(path, header, deduplicate)
    if not frames:
        found_files = f", only {format_names(non_images)}" if non_images else ""
        raise PipelineError(f"no DICOM image was found{found_files}")
    if non_images:
        notes.append(f"these files are not slices of the image: {', '.join(non_images)}")
    return frames


def _parse_frames(path: Path, header: Any, deduplicate: Callable[[Any], Any]) -> list[_Frame]:
    if "MOSAIC" in (header.get("ImageType") or ""):
        raise PipelineError("ImageType MOSAIC is unsupported. Convert the mosaic to NIfTI.")
    if not 1 <= (frame_count := int(header.get("NumberOfFrames") or 1)) <= MAX_EXTENT:
        raise PipelineError(f"NumberOfFrames is {frame_count}; expected 1 to {MAX_EXTENT}")
    pixel_data = PixelData(path, header, allows_zero_padding=True)
    metadata = deduplicate(read_metadata(header))
    attributes = [FrameAttributes(header, index) for index in range(frame_count)]
    mappings = [deduplicate(dicom_values.read_mappings(header, frame)) for frame in attributes]
    sample_count, calibration = int(header.get("SamplesPerPixel", 1)), None
    channel_count = 3 if header.PhotometricInterpretation == "PALETTE COLOR" else sample_count
    if metadata.modality == "PT" and channel_count == 1:
        uses_rescale = mappings[0][0] == mappings[0][1]
        calibration = read_calibration(header, attributes[0], uses_rescale)
    file = _ImageFile(
        pixel_data,
        deduplicate(str(header.get("SeriesInstanceUID"))),
        deduplicate(str(header.get("SOPClassUID") or "")),
        str(header.get("SOPInstanceUID") or "") or None,
        is_localizer(header),
        deduplicate((int(header.Rows), int(header.Columns), sample_count, channel_count)),
        metadata,
        calibration,
    )
    planes = enumerate(iter_planes(path.name, header, attributes))
    return [_Frame(file, index, plane, *mappings[index]) for index, plane in planes]


def _remove_localizers(frames: list[_Frame], notes: list[str]) -> list[_Frame]:
    """Remove the frames that are marked as localizers, and one file that intersects the others."""
    slices = [frame for frame in frames if not frame.file.is_localizer] or frames
    if len(slices) > _MIN_STACK_SIZE:
        normals = compute_normals([frame.plane for frame in slices])
        cosines = np.abs(normals @ np.median(normals, axis=0))
        indices = np.flatnonzero(cosines < _MAX_LOCALIZER_COSINE)
        if len(indices) == 1 and slices[indices[0]].file.pixel_data.frame_count == 1:
            slices = slices[: indices[0]] + slices[indices[0] + 1 :]
    if paths := {frame.file.path for frame in frames} - {frame.file.path for frame in slices}:
        notes.append(f"skipped the localizers {', '.join(sorted(path.name for path in paths))}")
    return slices


def _check_single_volume(frames: Sequence[_Frame]) -> None:
    if len(slice_counts := Counter(frame.file.series_uid for frame in frames)) > 1:
        raise PipelineError(
            f"the directory contains {len(slice_counts)} series, of "
            f"{format_names(slice_counts.values())} slices. Move each to a separate directory."
        )
    middle = frames[len(frames) // 2]
    axes = np.array([frame.plane.axes for frame in frames])
    has_same_axes = np.isclose(axes, middle.plane.axes, atol=1e-3).all(axis=(1, 2))
    for frame, is_parallel in zip(frames, has_same_axes, strict=True):
        if frame.file.shape != middle.file.shape or not is_parallel:
            raise PipelineError(
                f"{frame.plane.name} has shape {frame.file.shape} and pixel axes "
                f"{frame.plane.axes.tolist()}, but {middle.plane.name} has {middle.file.shape} and "
                f"{middle.plane.axes.tolist()}. Move each stack of slices to a separate directory."
            )


def _merge_metadata(frames: Sequence[_Frame], stack: SliceStack) -> SourceMetadata:
    files = [frame.file for frame in frames]
    file_names_by_patient = {file.metadata.patient_hash: file.path.name for file in files}
    file_names_by_patient.pop(None, None)
    if len(file_names_by_patient) > 1:
        raise PipelineError(
            f"the series has slices of {len(file_names_by_patient)} patients: PatientID differs "
            f"between {format_names(file_names_by_patient.values())}. Separate them by patient."
        )
    metadata = replace(files[0].metadata, patient_hash=next(iter(file_names_by_patient), None))
    if not all(frame.file.instance_uid and frame.plane.is_in_patient_space for frame in frames):
        return metadata
    references = [
        [file.instance_uid, frame.index + 1 if file.pixel_data.frame_count > 1 else None, z_index]
        for file, frame, z_index in zip(files, frames, stack.z_indices, strict=True)
    ]
    return replace(metadata, dicom_frames={"class_uid": files[0].class_uid, "frames": references})


def _add_calibration(
    metadata: SourceMetadata, frames: Sequence[_Frame], notes: list[str]
) -> SourceMetadata:
    """Add the unit and the SUV factor of a PET series to `metadata`."""
    if not (calibrations := [frame.file.calibration for frame in frames if frame.file.calibration]):
        return metadata
    calibration = merge_calibrations(calibrations)
    unit, cause = calibration.unit, calibration.failure_cause
    if cause:
        notes.append(f"the values are in {unit}, and the SUV is unknown, because {cause}")
    return replace(metadata, unit=unit, source_unit=unit, suv_factor=calibration.suv_factor)


def _resample_slices(
    slices: Iterator[Array], stack: SliceStack, is_label_map: bool
) -> Iterator[Array]:
    """Yield each plane of the grid: the nearest slice of a label map, else a linear blend."""
    z = 0
    for (start, lower), (stop, upper) in itertools.pairwise(
        zip(stack.z_indices, slices, strict=True)
    ):
        while z <= stop:
            weight = (z - start) / (stop - start)
            if is_label_map or weight in (0, 1):
                yield upper if weight > 0.5 else lower
            else:
                blend = lower * (1 - weight) + upper * weight
                yield (blend if lower.dtype.kind == "f" else np.rint(blend)).astype(lower.dtype)
            z += 1
