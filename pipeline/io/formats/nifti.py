"""The NIfTI-1 and NIfTI-2 formats (.nii, .nii.gz, and .hdr with .img). nibabel parses the header.

The sform, qform and pixdim are resolved to one affine as ITK resolves them; docs/scans.md tabulates
the precedence. A form is a matrix that maps the index x, y, z to RAS.
"""

__lazy_modules__ = [
    "nibabel.nifti1",
    "nibabel.nifti2",
    "nibabel.quaternions",
    "nibabel.spatialimages",
]

import gzip
import math
import shutil
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.quaternions import quat2mat
from nibabel.spatialimages import HeaderDataError

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import LPS_TO_RAS, Grid, Matrix, build_affine, format_shape
from pipeline.core.volume import SourceMetadata
from pipeline.io.formats.base import HeaderReader, ScratchVolume, SequentialWriter
from pipeline.io.formats.voxels import EncodedPayload, Encoding, ImageHeader

NIFTI_EXTENSIONS = (".nii.gz", ".nii", ".hdr")

_FORM_FIELDS = ["pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"]
_FORM_FIELDS += ["quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"]
# The keys are the spatial bits of xyzt_units for meters and micrometers.
_MILLIMETERS_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}
_SCANNER_CODE = 1
# ITK uses `_ITK_TOLERANCE` for orthogonality and equality of forms, and `_MIN_QUATERN_A_SQUARED`
# to detect a rotation by 180 degrees.
_ITK_TOLERANCE = 1e-4
_MIN_QUATERN_A_SQUARED = 1e-7
_FLOAT32_TOLERANCE = 1e-6
_SPACING_TOLERANCE = 0.01  # The relative tolerance between pixdim and a sheared sform.


class NiftiReader(HeaderReader):
    """Reads NIfTI files, and records their geometry fields in the metadata."""

    extensions, detached_extension, output_extension = NIFTI_EXTENSIONS, ".hdr", ".nii"

    @np.errstate(all="ignore")  # Grid rejects the NaN and infinity of a corrupt header.
    def read_header(self, path: Path) -> ImageHeader:
        header = _read_nibabel_header(path, encoding := _detect_encoding(path))
        try:
            shape, dtype = header.get_data_shape(), header.get_data_dtype()
            if not np.isfinite(header["scl_inter"]):
                header["scl_inter"] = 0
            slope, intercept = header.get_slope_inter()
            offset = header.get_data_offset()
        except (HeaderDataError, KeyError, ValueError, OverflowError) as error:
            raise PipelineError(f"invalid NIfTI header ({error})") from None
        color_count = len(dtype.names or ())
        if len(shape) < 2 or sum(extent > 1 for extent in (*shape[3:], color_count)) > 1:
            raise PipelineError(f"shape {shape}; expected 2D or 3D, with one channel axis")
        data_path, min_offset = path, header.single_vox_offset
        if path.suffix.lower() == self.detached_extension:
            (data_path, encoding), min_offset = _find_data_file(path), 0
        # JSON has no NaN or infinity, which in these fields mean the same as 0.
        values = (np.nan_to_num(header[name], posinf=0, neginf=0).tolist() for name in _FORM_FIELDS)
        geometry = dict(zip(_FORM_FIELDS, values, strict=True))
        return ImageHeader(
            read_nifti_grid(header),
            color_count or math.prod(shape[3:]),
            np.dtype(np.uint8) if color_count else dtype,
            [EncodedPayload(data_path, encoding, skip_bytes=max(offset, min_offset))],
            SourceMetadata(dimension_count=min(len(shape), 3), nifti_geometry=geometry),
            is_interleaved=bool(color_count),
            slope=slope or 1.0,
            intercept=intercept or 0.0,
        )


class NiftiWriter(SequentialWriter):
    """Writes a .nii or .nii.gz file.

    The geometry of a NIfTI source is copied field by field. Programs disagree on whether the qform
    or the sform takes precedence, and each must compute one affine for the source and the output.
    """

    is_interleaved = False

    def __init__(self, extension: str) -> None:
        self.extension = extension

    def write_file(self, file: IO[bytes], volume: ScratchVolume, metadata: SourceMetadata) -> None:
        shape = volume.grid.shape[::-1]
        header_class: Any = Nifti1Header if max(shape) < 1 << 15 else Nifti2Header
        header = header_class(endianness="<")
        header.set_data_dtype(volume.dtype)
        axis_count = metadata.dimension_count if shape[2] == 1 else 3
        header.set_data_shape((*shape, volume.channels)[: 4 if volume.channels > 1 else axis_count])
        for field, value in (geometry := metadata.nifti_geometry or {}).items():
            if field in _FORM_FIELDS:
                header[field] = value
        # Rounding a NIfTI-2 quaternion to float32 can change the affine.
        if not geometry or not read_nifti_grid(header).is_equivalent(volume.grid):
            _set_geometry(header, volume.grid)
        is_compressed = self.extension.endswith(".gz")
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) if is_compressed else file as stream:
            header.write_to(stream)
            shutil.copyfileobj(volume.file, stream)


def to_ras_xyz(affine: Matrix) -> Matrix:
    """Convert an affine from z, y, x -> LPS to NIfTI's and MONAI's x, y, z -> RAS, or back."""
    return LPS_TO_RAS @ affine[:, [2, 1, 0, 3]]


def _detect_encoding(path: Path) -> Encoding:
    """Return the encoding by content. ITK also reads a .nii.gz file that is not compressed."""
    with path.open("rb") as file:
        return "zlib" if file.read(2) == b"\x1f\x8b" else "raw"


def _find_data_file(header_path: Path) -> tuple[Path, Encoding]:
    """Return the .img file of a .hdr file, or else its .img.gz file, with the encoding."""
    raw_path, gzip_path = (
        header_path.with_suffix(suffix.upper() if header_path.suffix.isupper() else suffix)
        for suffix in (".img", ".img.gz")
    )
    is_compressed = gzip_path.exists() and not raw_path.exists()
    return (gzip_path, "zlib") if is_compressed else (raw_path, "raw")


def _read_nibabel_header(path: Path, encoding: Encoding) -> Any:
    try:
        with path.open("rb") if encoding == "raw" else gzip.open(path) as file:
            prefix = file.read(Nifti2Header.sizeof_hdr)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise PipelineError(f"the compressed data is corrupt ({error})") from None
    header_class: Any = Nifti1Header if Nifti1Header.may_contain_header(prefix) else Nifti2Header
    if header_class.may_contain_header(prefix):
        header = header_class(prefix[: header_class.sizeof_hdr], check=False)
        if header["magic"].item().startswith((b"n+", b"ni")):
            return header
    hint = ". Analyze files are unsupported, because they do not define left and right"
    raise PipelineError(f"expected a NIfTI header{hint if path.suffix.lower() == '.hdr' else ''}")


def read_nifti_grid(header: Any) -> Grid:
    """Return the grid that a nibabel NIfTI-1 or NIfTI-2 header declares."""
    shape = (1, *header.get_data_shape()[:3][::-1])[-3:]
    return Grid(shape, to_ras_xyz(_resolve_affine(header)))


def _set_geometry(header: Any, grid: Grid) -> None:
    header.set_qform(to_ras_xyz(grid.affine), code="scanner")
    header.set_sform(to_ras_xyz(grid.affine), code="scanner")
    header.set_xyzt_units("mm")
    if not read_nifti_grid(header).is_equivalent(grid):
        # A qform cannot represent shear, and would take precedence over the sheared sform.
        header["qform_code"] = 0


@np.errstate(all="ignore")  # This function or Grid rejects the NaN of a corrupt header.
def _resolve_affine(header: Any) -> Matrix:
    """Return the affine of a nibabel NIfTI-1 or NIfTI-2 header, in millimeters.

    Raises:
        PipelineError: If the fields conflict, and ITK's result is arbitrary or an error.
    """
    pixdim = _replace_non_finite(header["pixdim"][1:4])
    shape = np.append(header["dim"][1:3], header["dim"][3] if header["dim"][0] > 2 else 1)
    spacing = np.where(pixdim == 0, 1, pixdim)  # A negative value reverses its axis.
    qform = _read_qform(header) if header["qform_code"] > 0 else None
    if header["sform_code"] > 0:
        sform = np.vstack([header["srow_x"], header["srow_y"], header["srow_z"], [0.0, 0, 0, 1]])
        if qform is None and shape[2] == 1 and not sform[:3, 2].any():
            normal = np.cross(sform[:3, 0], sform[:3, 1])
            sform[:3, 2] = normal * abs(spacing[2]) / np.linalg.norm(normal)
        if qform is None and not _is_orthogonal(sform):
            _check_sheared_sform(header, sform, pixdim, shape)
            affine = sform
        else:
            _check_pixdim_is_set(header, sform, pixdim, shape)
            form = sform if qform is None else _select_form(header, sform, qform, spacing)
            affine = _set_spacing(form, spacing)
    else:
        affine = _set_spacing(LPS_TO_RAS if qform is None else qform, spacing)
    affine[:3] *= _MILLIMETERS_BY_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
    return affine


def _read_qform(header: Any) -> Matrix:
    """Return the qform's rotation and origin, with unit spacing."""
    quatern_bcd = _replace_non_finite([header[f"quatern_{name}"] for name in "bcd"])
    # Rounding can raise the norm above 1, which nibabel's get_qform rejects; quat2mat normalizes.
    a_squared = 1 - quatern_bcd @ quatern_bcd
    quatern_a = math.sqrt(a_squared) if a_squared >= _MIN_QUATERN_A_SQUARED else 0
    rotation = quat2mat([quatern_a, *quatern_bcd])
    qfac = -1 if -math.inf < header["pixdim"][0] < 0 else 1
    origin = _replace_non_finite([header[f"qoffset_{axis}"] for axis in "xyz"])
    return build_affine(rotation * [1, 1, qfac], origin)


def _select_form(header: Any, sform: Matrix, qform: Matrix, spacing: Matrix) -> Matrix:
    """Return the form that determines the direction and origin. `qform` has unit spacing."""
    if not _is_orthogonal(sform):
        return qform
    if header["sform_code"] == _SCANNER_CODE:
        return sform
    if np.abs(_set_spacing(sform, np.ones(3)) - qform).max() <= _ITK_TOLERANCE:
        return sform  # The forms are equal, and a matrix is more precise than a quaternion.
    # ITK compares the forms by an SVD without its right factor. If they differ only in the sign
    # or order of their axes, the signs that its SVD routine returns decide which one it uses.
    scaled_qform = _set_spacing(qform, np.abs(spacing))
    index_map = np.linalg.solve(scaled_qform[:3, :3], sform[:3, :3])
    permutation = np.rint(index_map)
    if (
        np.abs(sform[:3, 3] - qform[:3, 3]).max() <= _ITK_TOLERANCE
        and np.abs(index_map - permutation).max() <= 10 * _ITK_TOLERANCE
        and np.array_equal(permutation @ permutation.T, np.eye(3))
        and not np.array_equal(permutation, np.eye(3))
    ):
        raise PipelineError(
            f"the {_format_form(header, 'sform', sform)} and the "
            f"{_format_form(header, 'qform', scaled_qform)} have the same origin but reversed or "
            "swapped axes, so the orientation is ambiguous. Set the code of the wrong form to 0."
        )
    return qform


def _check_pixdim_is_set(header: Any, sform: Matrix, pixdim: Matrix, shape: Matrix) -> None:
    """Reject a `pixdim` of 0, which defaults to 1, if `sform` declares a different spacing."""
    if pixdim.all() or not _is_invertible(sform):
        return
    sform_spacing = _compute_spacing(sform)
    if ((pixdim == 0) & (shape > 1) & (np.abs(sform_spacing - 1) > _ITK_TOLERANCE)).any():
        raise PipelineError(
            f"{_format_pixdim(header)} has no valid spacing for an axis, for which ITK assumes 1, "
            f"but the sform has spacing {format_shape(sform_spacing)}. Set pixdim to match."
        )


def _check_sheared_sform(header: Any, sform: Matrix, pixdim: Matrix, shape: Matrix) -> None:
    """Accept an sform that ITK rejects, if it is invertible and `pixdim` does not contradict it."""
    if not _is_invertible(sform):
        raise PipelineError(
            f"the {_format_form(header, 'sform', sform)} is singular or not finite, and qform_code="
            f"{header['qform_code']}. Write a valid sform, or set sform_code to 0 to use pixdim."
        )
    axis_lengths = _compute_spacing(sform)
    # For a tilted gantry, pixdim is either `axis_lengths` or `plane_distances`.
    plane_distances = 1 / np.linalg.norm(np.linalg.inv(sform[:3, :3]), axis=1)
    is_close = np.isclose(pixdim, [axis_lengths, plane_distances], rtol=_SPACING_TOLERANCE, atol=0)
    if not (is_close.any(axis=0) | (pixdim == 0) | (shape == 1)).all():
        raise PipelineError(
            f"the sform (sform_code={header['sform_code']}) is sheared and has spacing "
            f"{format_shape(axis_lengths)}, which contradicts {_format_pixdim(header)}, and "
            f"qform_code={header['qform_code']}. Write the true spacing to the sform and pixdim."
        )


def _set_spacing(form: Matrix, spacing: Matrix) -> Matrix:
    """Return `form` with axis lengths `spacing`, ignoring differences that are rounding errors."""
    scale_factors = spacing / _compute_spacing(form)
    scale_factors[np.abs(scale_factors - 1) <= _FLOAT32_TOLERANCE] = 1
    return build_affine(form[:3, :3] * scale_factors, form[:3, 3])


def _compute_spacing(form: Matrix) -> Matrix:
    return np.asarray(np.linalg.norm(form[:3, :3], axis=0))


def _is_orthogonal(form: Matrix) -> bool:
    direction = form[:3, :3] / _compute_spacing(form)
    deviation = np.abs(direction @ direction.T - np.eye(3)).max()
    return bool(deviation <= _ITK_TOLERANCE and np.isfinite(form).all())


def _is_invertible(form: Matrix) -> bool:
    determinant = np.linalg.det(form[:3, :3] / _compute_spacing(form))
    return bool(abs(determinant) > _FLOAT32_TOLERANCE and np.isfinite(form).all())


def _replace_non_finite(values: Any) -> Matrix:
    """Return `values` as float64, with 0 for NaN and infinity."""
    return np.nan_to_num(np.asarray(values, np.float64), posinf=0, neginf=0)


def _format_form(header: Any, name: str, form: Matrix) -> str:
    return f"{name} {(form[:3].round(4) + 0).tolist()} ({name}_code={header[f'{name}_code']})"


def _format_pixdim(header: Any) -> str:
    return f"pixdim[1:4]=[{', '.join(f'{value:.6g}' for value in header['pixdim'][1:4])}]"
