"""The position of each DICOM frame, and the regular grid on which the frames of a series lie."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Matrix, build_affine
from pipeline.io.formats.dicom_values import FrameAttributes

# The tolerance is a fraction of the slice spacing. Headers round their positions, and a missing
# slice causes a deviation of at least a third.
_POSITION_TOLERANCE = 0.15
_MIN_SLICE_DISTANCE = 1e-3
_MAX_THICKNESS_CHANGES = 4  # More changes indicate two interleaved reconstructions.
_AXIAL_ORIENTATION = (1, 0, 0, 0, 1, 0)
_SPACING_KEYWORDS = (
    *("PixelSpacing", "ImagerPixelSpacing"),
    *("ImagePlanePixelSpacing", "NominalScannedPixelSpacing"),
)


@dataclass(frozen=True, slots=True)
class FramePlane:
    """The geometry of one frame."""

    name: str
    """The name of the frame in messages."""
    position: Matrix | None
    axes: Matrix
    """The world displacements of one pixel along a row and along a column."""
    thickness: float
    instance_number: int | None
    is_in_patient_space: bool
    """Whether the header declares the position and the orientation."""
    notes: tuple[str, ...]
    """The assumptions that replace missing values."""


@dataclass(frozen=True)
class SliceStack:
    """The grid of a series along its slice axis."""

    affine: Matrix
    sort_indices: list[int]
    """The indices of the frames in ascending z."""
    z_indices: list[float]
    """The grid coordinate of each sorted frame. They are 0, 1, 2... if the spacing is even."""
    notes: tuple[str, ...] = ()

    @property
    def plane_count(self) -> int:
        return round(self.z_indices[-1]) + 1

    @property
    def is_resampled(self) -> bool:
        return self.z_indices != list(range(len(self.z_indices)))


def compute_normals(planes: Sequence[FramePlane]) -> Matrix:
    """Return the unit normal of each plane, or zeros if its axes are parallel."""
    normals = np.cross(*np.stack([plane.axes for plane in planes], axis=1))
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    return np.asarray(normals / np.where(lengths, lengths, 1))


def iter_planes(
    file_name: str, header: Any, frames: Sequence[FrameAttributes]
) -> Iterator[FramePlane]:
    """Yield the plane of each frame of a file."""
    detector = (header.get("DetectorInformationSequence") or [{}])[0]  # SPECT has its plane here.
    offsets, file_notes = None, list[str]()
    if len(frames) > 1 and not frames[0].get("PlanePositionSequence"):
        offsets = _read_frame_offsets(header, frames, file_notes)
    instance_number = header.get("InstanceNumber") if len(frames) == 1 else None
    for index, frame in enumerate(frames):
        position, orientation = (
            frame.get(keyword) or detector.get(keyword) or None
            for keyword in ("ImagePositionPatient", "ImageOrientationPatient")
        )
        is_in_patient_space = bool(position and orientation and not file_notes)
        directions = np.array(orientation or _AXIAL_ORIENTATION, float).reshape(2, 3)
        if position is not None:
            position = np.array(position, float).reshape(3)
        if offsets is not None:
            origin = 0 if position is None else position
            position = origin + offsets[index] * np.cross(*directions)
        notes = file_notes.copy()
        row_spacing, column_spacing = _read_pixel_spacing(frame, notes)
        yield FramePlane(
            file_name if len(frames) == 1 else f"frame {index + 1} of {file_name}",
            position,
            directions * [[column_spacing], [row_spacing]],
            float(frame.get("SliceThickness", 1)) or 1,
            int(instance_number) if isinstance(instance_number, int) else None,
            is_in_patient_space,
            tuple(notes),
        )


def stack_planes(planes: Sequence[FramePlane]) -> SliceStack:
    """Sort parallel planes along their normal. Gantry tilt becomes shear.

    A complete series with several slice spacings gets a grid at the smallest of them.

    Raises:
        PipelineError: If a plane has no position, two have the same one, or one is missing.
    """
    middle_plane = planes[len(planes) // 2]
    normal, pixel_axes = compute_normals([middle_plane])[0], middle_plane.axes[::-1]
    if len(planes) == 1:
        matrix = np.stack([normal * middle_plane.thickness, *pixel_axes], axis=1)
        origin = 0.0 if middle_plane.position is None else middle_plane.position
        return SliceStack(build_affine(matrix, origin), [0], [0])
    if any(plane.position is None for plane in planes):
        raise PipelineError("the slices have no ImagePositionPatient, so their order is unknown")
    positions = np.array([plane.position for plane in planes])
    sort_indices = np.argsort(positions @ normal, kind="stable").tolist()
    planes, positions = [planes[index] for index in sort_indices], positions[sort_indices]
    heights = (positions - positions[0]) @ normal
    if (distances := np.diff(heights)).min() < _MIN_SLICE_DISTANCE:
        index = int(distances.argmin())
        raise PipelineError(
            f"{planes[index].name} and {planes[index + 1].name} have the same position. Each slice "
            "or frame needs a distinct position; remove all but one echo, phase or copy."
        )

    def build_stack(z_indices: Matrix, *notes: str) -> SliceStack | None:
        """Return the stack, unless a plane is not at its coordinate in `z_indices`."""
        step = (positions[-1] - positions[0]) / z_indices[-1]
        residuals = np.linalg.norm(positions - positions[0] - np.outer(z_indices, step), axis=1)
        if not residuals.max() <= _POSITION_TOLERANCE * np.linalg.norm(step):
            return None
        affine = build_affine(np.stack([step, *pixel_axes], axis=1), positions[0])
        return SliceStack(affine, sort_indices, z_indices.tolist(), notes)

    if stack := build_stack(np.arange(len(planes), dtype=float)):
        return stack
    if np.isfinite(distances).all() and _is_complete(planes, distances):
        spacing = heights[-1] / round(heights[-1] / _select_spacing(distances))
        note = (
            f"the slices are {distances.min():.3g} to {distances.max():.3g} mm apart, and are "
            f"resampled to {spacing:.3g} mm"
        )
        if stack := build_stack(np.round(heights / spacing, 4), note):
            return stack
    index = int(np.abs(distances - np.median(distances)).argmax())
    raise PipelineError(
        f"the slices are not evenly spaced: {planes[index].name} and {planes[index + 1].name} are "
        f"{distances[index]:.3g} mm apart, and the median is {np.median(distances):.3g} mm. "
        "A slice may be missing."
    )


def _read_frame_offsets(header: Any, frames: Sequence[FrameAttributes], notes: list[str]) -> Matrix:
    """Return the offsets along the normal of frames that share one position."""
    if offsets := header.get("GridFrameOffsetVector"):  # RT Dose.
        return np.asarray(np.array(offsets, float) - float(offsets[0]))
    spacing = frames[0].get("SpacingBetweenSlices")
    if not (spacing or "FrameTime" in header or "FrameTimeVector" in header):
        spacing = frames[0].get("SliceThickness")
    is_projection = header.get("Modality") == "NM" and "SliceVector" not in header
    if not spacing or (is_projection and "RECON TOMO" not in header.get("ImageType", "")):
        notes.append("the frames have no slice positions, and are stacked in order, 1 mm apart")
        return np.arange(len(frames), dtype=float)
    slice_numbers = header.get("SliceVector") or range(1, len(frames) + 1)
    return np.asarray((np.array(slice_numbers) - 1) * float(spacing))  # The spacing has a sign.


def _read_pixel_spacing(frame: FrameAttributes, notes: list[str]) -> tuple[float, float]:
    """Return the spacing of rows and of columns. Scanners write 0 for an unknown spacing."""
    zero_keyword = None
    for keyword in _SPACING_KEYWORDS:
        if (spacing := frame.get(keyword)) is not None:
            row_spacing, column_spacing = map(float, spacing)
            if row_spacing and column_spacing:
                return row_spacing, column_spacing
            zero_keyword = zero_keyword or keyword
    if zero_keyword:
        notes.append(f"{zero_keyword} is 0, so a pixel spacing of 1 mm is assumed")
    return 1, 1


def _is_complete(planes: Sequence[FramePlane], distances: Matrix) -> bool:
    """Return whether the thicknesses or the instance numbers show that no slice is missing."""
    thicknesses = np.array([plane.thickness for plane in planes])
    if 0 < np.count_nonzero(np.diff(thicknesses)) <= _MAX_THICKNESS_CHANGES:
        ratios = distances / np.maximum(thicknesses[:-1], thicknesses[1:])
        if ratios.max() <= (1 + _POSITION_TOLERANCE) * np.median(ratios):
            return True
    # An export may renumber the slices, so one distance above both of its neighbors is still a gap.
    number_steps = set(np.diff([plane.instance_number or 0 for plane in planes]).tolist())
    padded_distances = np.pad(distances, 1)
    limits = (1 + _POSITION_TOLERANCE) * np.maximum(padded_distances[:-2], padded_distances[2:])
    return number_steps in ({1}, {-1}) and bool((distances <= limits).all())


def _select_spacing(distances: Matrix) -> float:
    """Return the smallest distance that repeats, which excludes the joint of two acquisitions."""
    is_repeated = np.isclose(distances[:-1], distances[1:], rtol=_POSITION_TOLERANCE)
    return float(min(distances[1:][is_repeated], default=np.median(distances)))
