"""The loading of other tools' checkpoints, without executing code from them."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from pipeline.core.errors import PipelineError, add_error_context
from pipeline.models.model_file import verify_archive


def _validate_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a new dtype, because a pickle can give one the fields or flags of an object dtype."""
    if dtype.kind not in "biufU":
        raise PipelineError(f"the file contains NumPy values of the unsupported dtype {dtype.str}")
    return np.dtype(dtype.str)


def _decode_scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, _validate_dtype(dtype), count=1).item()


class _PickledArray(np.ndarray[Any, Any]):
    """Replaces `ndarray`, whose constructor can interpret bytes as pointers to objects."""

    def __new__(cls, *_: object) -> Self:
        return super().__new__(cls, 0)

    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, is_fortran_order, data = state
        super().__setstate__((version, shape, _validate_dtype(dtype), is_fortran_order, data))


NUMPY_GLOBALS: dict[str, Any] = {
    "numpy.dtype": np.dtype,
    "numpy.ndarray": _PickledArray,
    **{f"numpy.{core}.multiarray._reconstruct": _PickledArray for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _decode_scalar for core in ("core", "_core")},
}
"""The callables that unpickle numbers of NumPy 1 and 2, by the name that a pickle stores. A scalar
is loaded as a built-in value."""
_DTYPE_CLASSES = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}


def load_checkpoint(path: Path) -> Any:
    """Load a torch file that has only tensors, built-in types and NumPy numbers.

    Raises:
        PipelineError: If the file is missing or corrupt, or contains any other object.
    """
    safe_globals = [(target, name) for name, target in NUMPY_GLOBALS.items()]
    with add_error_context(str(path)):
        if not path.is_file():
            raise PipelineError("no such file")
        try:
            if is_archive := zipfile.is_zipfile(path):
                verify_archive(path)
            with torch.serialization.safe_globals([*safe_globals, *_DTYPE_CLASSES]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
        except (PipelineError, PermissionError, MemoryError):
            raise
        except Exception as error:  # An invalid pickle can raise an exception of any type.
            match = re.search(r"GLOBAL (\S+)", str(error))
            if match and isinstance(error, pickle.UnpicklingError):
                raise PipelineError(
                    f"the file contains {match[1]}, whose loading could run code. Only tensors, "
                    "built-in types and NumPy numbers are loaded."
                ) from None
            raise PipelineError("the file is truncated, or is not a torch checkpoint") from None
