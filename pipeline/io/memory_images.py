"""Images of other libraries as volumes, and results as images of the same kind and geometry.

A library is never imported to test a type: if it has not been imported, no value has its types.
"""

__lazy_modules__ = ["nibabel.arrayproxy"]

import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import ArrayLike

from pipeline.core.errors import PipelineError, wrap_external_errors
from pipeline.core.geometry import LPS_TO_RAS, Box, Grid, Matrix, build_affine
from pipeline.core.statistics import Array
from pipeline.core.volume import Role, SourceMetadata, Volume
from pipeline.io.formats.nifti import read_nifti_grid, to_ras_xyz
from pipeline.io.formats.voxels import ValueScaling, check_limits, require_finite, round_labels

_DICOM_MODALITY_TAG = "0008|0060"
# These NIfTI fields describe the intensities of the input, which a result does not have.
_INTENSITY_FIELDS = ("cal_min", "cal_max", "intent_code", "intent_p1", "intent_p2", "intent_p3")


class MemoryImage(ABC):
    """An image of another library, whose voxels are read in place and never modified.

    Attributes:
        file_path: The file from which the image was loaded, if the library records it.
    """

    file_path: Path | None = None

    def __init__(self, voxels: Array, affine: Matrix) -> None:
        self._voxels, self._grid = voxels, Grid(voxels.shape[1:], affine)
        self._scaling, self._metadata = ValueScaling(), SourceMetadata()
        check_limits(len(voxels), self._grid.shape, _get_supported_dtype(voxels.dtype))

    def open_volume(self, role: Role, name: str) -> Volume:
        """Return the image as a volume. `name` identifies it in the error for a NaN."""
        volume = _MemoryVolume(self._voxels, self._grid, self._scaling, role, name)
        volume.metadata = self._metadata
        return round_labels(volume)

    @abstractmethod
    def convert_result(self, voxels: Array) -> Any:
        """Return c, z, y, x `voxels` on the grid of this image as an image of the same kind."""


def wrap_image(image: object, affine: ArrayLike | None) -> MemoryImage:
    """Wrap a SimpleITK or NIfTI image, a MetaTensor, or an array or a tensor with its `affine`.

    Raises:
        PipelineError: If `image` has another type or is invalid, or `affine` does not apply.
    """
    if requires_affine(image):
        if affine is None:
            raise PipelineError(
                "an array has no geometry: pass affine=, the 4x4 matrix that maps an index "
                "x, y, z to RAS millimeters, as in nibabel"
            )
        if isinstance(image, np.ndarray):
            return _ArrayImage(image, affine)
        return _Tensor(image, affine)
    if _is_instance(image, "monai.data.meta_tensor", "MetaTensor"):
        return _MetaTensor(image)
    if _is_instance(image, "SimpleITK", "Image"):
        return _SimpleItkImage(image)
    if _is_instance(image, "nibabel.nifti1", "Nifti1Pair"):  # The base class of all NIfTI images.
        return _NiftiImage(image)
    raise PipelineError(
        "expected a path, a SimpleITK image, a NIfTI image of nibabel, a MetaTensor, or an array "
        f"or a tensor with affine=; got {type(image).__name__}"
    )


def requires_affine(image: object) -> bool:
    """Return whether `image` is an array or a tensor that has no geometry of its own."""
    is_array = isinstance(image, np.ndarray) or _is_instance(image, "torch", "Tensor")
    return is_array and not _is_instance(image, "monai.data.meta_tensor", "MetaTensor")


def create_simpleitk_image(voxels: Array, grid: Grid, dimension_count: int) -> Any:
    """Convert c, z, y, x `voxels`. The image is 2D if its source is, and lies in the xy plane."""
    is_2d = dimension_count == 2 and not grid.affine[2, 1:3].any()
    axes, spacing = slice(2 if is_2d else 3), grid.spacing[::-1]
    direction = (grid.affine[:3, 2::-1] / spacing)[axes, axes]
    return _build_simpleitk_image(voxels, spacing[axes], grid.affine[axes, 3], direction)


class _MemoryVolume(Volume):
    """Converts and checks each box of c, z, y, x `voxels` as the volume of a scan file does."""

    def __init__(
        self, voxels: Array, grid: Grid, scaling: ValueScaling, role: Role, name: str
    ) -> None:
        dtype = scaling.get_output_dtype(_get_supported_dtype(voxels.dtype))
        super().__init__(grid, len(voxels), dtype, role)
        self._voxels, self._scaling, self._name = voxels, scaling, name

    def read(self, box: Box) -> Array:
        voxels = np.array(self._voxels[box.slices], self.dtype, order="C")
        self._scaling.apply_in_place(voxels)
        return require_finite(voxels, box, self._name)


class _ArrayImage(MemoryImage):
    """An array with the axes x, y, or x, y, z, or x, y, z, c, and an affine to RAS."""

    def __init__(self, array: Array, affine: ArrayLike) -> None:
        if np.ma.is_masked(array):
            raise PipelineError("the array has masked values. Replace them with `array.filled`.")
        super().__init__(_to_czyx(array), to_ras_xyz(_parse_affine(affine)))
        self._is_2d = array.ndim == 2

    def convert_result(self, voxels: Array) -> Any:
        return _to_xyzc(voxels, self._is_2d)


class _Tensor(_ArrayImage):
    """A tensor with the axes of an array. A result is on the same device."""

    def __init__(self, tensor: Any, affine: ArrayLike) -> None:
        super().__init__(_to_numpy(tensor), affine)
        self._device = tensor.device

    def convert_result(self, voxels: Array) -> Any:
        return sys.modules["torch"].from_numpy(super().convert_result(voxels)).to(self._device)


class _MetaTensor(MemoryImage):
    """MONAI's tensor with the axes c, x, y, z. Its affine maps to RAS, unless it declares LPS."""

    def __init__(self, tensor: Any) -> None:
        if tensor.ndim != 4:
            raise PipelineError(
                f"expected a MetaTensor with the axes c, x, y, z, got the shape {[*tensor.shape]}"
            )
        self._tensor, self._space = tensor, tensor.meta.get("space", "RAS")
        affine = _parse_affine(tensor.affine)
        ras_affine = LPS_TO_RAS @ affine if self._space == "LPS" else affine
        super().__init__(_to_numpy(tensor).swapaxes(1, 3), to_ras_xyz(ras_affine))

    def convert_result(self, voxels: Array) -> Any:
        source = self._tensor
        tensor = sys.modules["torch"].from_numpy(voxels.swapaxes(1, 3)).to(source.device)
        result = type(source)(tensor, affine=source.affine.clone())
        result.meta["space"] = self._space
        return result


class _NiftiImage(MemoryImage):
    """A nibabel image. Its geometry is that of the file that `nibabel.save` would write."""

    def __init__(self, image: Any) -> None:
        data = image.dataobj
        with wrap_external_errors("reading the nibabel image"):
            # The constructor copies the header, and updates it from a modified affine.
            self._template = type(image)(data, image.affine, image.header)
            slope, intercept = image.header.get_slope_inter()
            if isinstance(data, ArrayProxy):  # `nibabel.load` moves the scaling to the proxy.
                data, slope, intercept = data.get_unscaled(), data.slope, data.inter
        super().__init__(_to_czyx(data), read_nifti_grid(self._template.header).affine)
        self._scaling = ValueScaling(float(slope or 1), float(intercept or 0))
        self.file_path = Path(file_name) if (file_name := image.get_filename()) else None

    def convert_result(self, voxels: Array) -> Any:
        template, header = self._template, self._template.header.copy()
        header.set_data_dtype(voxels.dtype)
        header.extensions.clear()
        for field in _INTENSITY_FIELDS:
            header[field] = 0
        array = _to_xyzc(voxels, is_2d=template.ndim == 2)
        return type(template)(array, template.affine, header)


class _SimpleItkImage(MemoryImage):
    """A 2D or 3D image with scalar or vector pixels, or a 4D one whose last axis is channels."""

    def __init__(self, image: Any) -> None:
        self._image = image  # The view below does not own its memory.
        dimension_count, size = image.GetDimension(), image.GetSize()
        with wrap_external_errors("reading the SimpleITK image"):
            array = sys.modules["SimpleITK"].GetArrayViewFromImage(image)
        # The result has the axes of the image, from x on, and then the components.
        array = np.moveaxis(array.reshape(*size[::-1], -1), -1, 0).T
        voxels = _to_czyx(array, dimension_count)
        axes = slice(min(dimension_count, 3))
        direction = np.reshape(image.GetDirection(), (dimension_count,) * 2)[axes, axes]
        self._geometry = np.array(image.GetSpacing()[axes]), image.GetOrigin()[axes], direction
        linear_map, origin = np.eye(3), np.zeros(3)
        linear_map[axes, axes], origin[axes] = direction * self._geometry[0], self._geometry[1]
        super().__init__(voxels, build_affine(linear_map[:, ::-1], origin))
        if image.HasMetaDataKey(_DICOM_MODALITY_TAG):
            self._metadata = SourceMetadata(modality=image.GetMetaData(_DICOM_MODALITY_TAG).strip())

    def convert_result(self, voxels: Array) -> Any:
        return _build_simpleitk_image(voxels, *self._geometry)


def _build_simpleitk_image(voxels: Array, spacing: Matrix, origin: Any, direction: Matrix) -> Any:
    import SimpleITK  # Importing it takes time and memory that no other feature needs.

    array = np.moveaxis(voxels[:, 0] if len(spacing) == 2 else voxels, 0, -1)
    is_vector = len(voxels) > 1
    image: Any = SimpleITK.GetImageFromArray(array if is_vector else array[..., 0], is_vector)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(list(map(float, origin)))
    image.SetDirection(direction.ravel().tolist())
    return image


def _to_czyx(array: Array, spatial_axis_count: int = 3) -> Array:
    """Return a c, z, y, x view of an array that has x, y, z, and then at most one channel axis."""
    shape, spatial_axis_count = array.shape, min(array.ndim, spatial_axis_count, 3)
    if array.dtype.names:  # NIfTI stores colors as records.
        array = structured_to_unstructured(array)
    channel_extents = array.shape[spatial_axis_count:]
    if len(shape) < 2 or sum(extent > 1 for extent in channel_extents) > 1 or not array.size:
        raise PipelineError(f"shape {shape}; expected 2D or 3D, with one channel axis")
    return np.asarray(array).reshape(*(*shape[:spatial_axis_count], 1)[:3], -1).T


def _to_xyzc(voxels: Array, is_2d: bool) -> Array:
    """Reverse the axes of c, z, y, x `voxels`. A single channel has the axes of its source."""
    if len(voxels) == 1:
        voxels = voxels[0, 0] if is_2d else voxels[0]
    return voxels.T


def _to_numpy(tensor: Any) -> Array:
    """Return `tensor` on the host. NumPy has no bfloat16, so 16-bit floats become float32."""
    tensor = tensor.detach().as_subclass(sys.modules["torch"].Tensor).cpu()
    is_half = tensor.is_floating_point() and tensor.element_size() < 4
    array: Array = (tensor.float() if is_half else tensor).numpy()
    return array


def _parse_affine(affine: Any) -> Matrix:
    try:
        is_tensor = _is_instance(affine, "torch", "Tensor")
        matrix = np.array(_to_numpy(affine) if is_tensor else affine, np.float64)
    except (TypeError, ValueError):
        raise PipelineError(f"affine: expected a 4x4 matrix, got {type(affine).__name__}") from None
    if matrix.shape != (4, 4) or not np.allclose(matrix[3], [0, 0, 0, 1]):
        raise PipelineError(
            f"affine: expected a 4x4 matrix whose last row is 0, 0, 0, 1; got {matrix.tolist()}"
        )
    return matrix


def _get_supported_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Replace the dtypes that no scan file has with the narrowest ones that include them."""
    return np.dtype({"b1": np.uint8, "f2": np.float32}.get(dtype.str[1:], dtype))


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))
