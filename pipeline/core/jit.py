"""The compilation of numba kernels, which are cached on disk where that is possible."""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(function: Callable[..., None], **options: Any) -> Callable[..., None]:
    """Return `function` as a kernel that releases the GIL. `options` are those of `numba.njit`."""
    compile_function: Any = numba.njit
    try:
        kernel: Callable[..., None] = compile_function(function, nogil=True, cache=True, **options)
    except RuntimeError:  # Neither the package's directory nor the user's cache is writable.
        kernel = compile_function(function, nogil=True, **options)
    return kernel
