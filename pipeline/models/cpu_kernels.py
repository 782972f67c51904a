"""The loops of layers on a CPU that would take several passes over memory as torch operations.

numba compiles each function on first use and caches it on disk. The last axis of every array is a
row of voxels with interleaved channels, which is long enough to fill the SIMD registers. For
normalization, `rows` has the shape (instances, rows, length), and `coefficients` stacks arrays of
shape (instances, length), starting with the scale and the shift.
"""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from pipeline.core.jit import compile_kernel
from pipeline.core.statistics import Array

# The adjoint of the output transform reads the inner 4 x 4 rows of a tile.
INPUT_TRANSFORM, OUTPUT_TRANSFORM, ADJOINT_TRANSFORM = range(3)
# The last interpolation point is infinity. Opposite values near 1 minimize the rounding error.
_A, _B = np.float32(0.625), np.float32(1.5)
INTERPOLATION_POINTS = 0, _A, -_A, _B, -_B
_SEGMENT_SIZE = 512

_compile_kernel = partial(compile_kernel, parallel=True, fastmath={"contract"})
_IMPORT_PID, _START_LOCK = os.getpid(), threading.Lock()


def is_available() -> bool:
    """Return whether the kernels can run on the threads of torch's OpenMP runtime."""
    # Only on Linux do both libraries use GNU OpenMP. numba terminates a forked process that runs a
    # parallel kernel after its parent.
    if sys.platform != "linux" or os.getpid() != _IMPORT_PID:
        return False
    with _START_LOCK:  # Other threading layers would compete with torch's threads, which spin.
        return _start_threading_layer() == "omp"


@cache
def _start_threading_layer() -> str:
    """Start numba's threading layer without side effects, and return its name."""
    # With a forking start method, numba would create a semaphore and a process that tracks it.
    start_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    # Starting the layer changes the calling thread's OpenMP thread count and nesting.
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(numba.get_num_threads)
    multiprocessing.set_start_method(start_method, force=True)
    future.result()
    return str(numba.threading_layer())  # type: ignore[attr-defined]


def run_kernel(kernel: Callable[..., None], *arguments: Any) -> None:
    """Call `kernel` with torch's number of threads, on views of the tensors among `arguments`."""
    max_thread_count = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    numba.set_num_threads(min(torch.get_num_threads(), max_thread_count))
    kernel(*(value.detach().numpy() if isinstance(value, Tensor) else value for value in arguments))


@_compile_kernel
def transform_tiles(
    transform: int,
    source: Array,
    source_origins: Array,
    output: Array,
    output_origins: Array,
    bias: Array,
    negative_slope: float,
) -> None:
    """Apply one of Winograd's transforms along both axes of 6 x 6 tiles whose elements are rows.

    Args:
        transform: `INPUT_TRANSFORM`, `OUTPUT_TRANSFORM` or `ADJOINT_TRANSFORM`.
        source: An array with 4 axes, of which tiles span axes 1 and 2. It is padded with zeros.
        source_origins: The index of the first value of each tile in `source`.
        output: An array like `source`. Rows that are outside it are discarded.
        output_origins: The index of the first value of each tile in `output`.
        bias: A row that is added after `OUTPUT_TRANSFORM`. All rows have its length.
        negative_slope: The slope of the leaky ReLU that follows `OUTPUT_TRANSFORM`.
    """
    size, slope = 4 if transform == OUTPUT_TRANSFORM else 6, np.float32(negative_slope)
    segment_count = -(-len(bias) // _SEGMENT_SIZE)
    for task in numba.prange(len(source_origins) * segment_count):
        tile, segment = divmod(np.int64(task), segment_count)
        start = segment * _SEGMENT_SIZE
        biases = bias[start : start + _SEGMENT_SIZE]
        # The first 6 x 6 rows hold intermediate values, and the others replace rows in the padding.
        buffer = np.empty((1, 7, 6, len(biases) + 16), np.float32)
        padding = buffer[0, 6]
        padding[:] = 0
        n, z, y, x = source_origins[tile]
        for j in range(6):
            rows = _select_rows(source, n, z, y + j, x + start, 1, 0, padding)
            buffer_rows = _select_rows(buffer, 0, 0, j, 0, 1, 0, padding)
            _transform_rows(transform, rows, buffer_rows, len(biases))
        n, z, y, x = output_origins[tile]
        for i in range(size):
            rows = _select_rows(output, n, z + i, y, x + start, 0, 1, padding)
            buffer_rows = _select_rows(buffer, 0, i, 0, 0, 0, 1, padding)
            _transform_rows(transform, buffer_rows, rows, len(biases))
            for j in range(4 if transform == OUTPUT_TRANSFORM else 0):
                row = rows[j]
                for k in range(len(biases)):
                    row[k] = _apply_slope(row[k] + biases[k], row[k] + biases[k], slope)


@numba.njit()
def _select_rows(
    array: Array, n: int, z: int, y: int, x: int, z_step: int, y_step: int, padding: Array
) -> tuple[Array, ...]:
    """Return 6 consecutive rows of `array` from column `x`, or of `padding` outside it."""

    def select(index: int) -> Array:
        i, j = z + index * z_step, y + index * y_step
        is_inside = 0 <= i < array.shape[1] and 0 <= j < array.shape[2]
        row: Array = array[n, i, j][x:] if is_inside else padding[index]
        return row

    return select(0), select(1), select(2), select(3), select(4), select(5)


@numba.njit(fastmath={"contract"})
def _transform_rows(transform: int, source: Any, output: Any, length: int) -> None:
    (x0, x1, x2, x3, x4, x5), (y0, y1, y2, y3, y4, y5) = source, output
    a, b, a2, b2 = _A, _B, _A * _A, _B * _B
    if transform == INPUT_TRANSFORM:
        for k in range(length):
            even_a, odd_a = x4[k] - b2 * x2[k], x3[k] - b2 * x1[k]
            even_b, odd_b = x4[k] - a2 * x2[k], x3[k] - a2 * x1[k]
            y0[k], y5[k] = even_a - a2 * (x2[k] - b2 * x0[k]), x5[k] - b2 * x3[k] - a2 * odd_a
            y1[k], y2[k] = even_a + a * odd_a, even_a - a * odd_a
            y3[k], y4[k] = even_b + b * odd_b, even_b - b * odd_b
    elif transform == OUTPUT_TRANSFORM:
        for k in range(length):
            even_a, odd_a = x1[k] + x2[k], a * (x1[k] - x2[k])
            even_b, odd_b = x3[k] + x4[k], b * (x3[k] - x4[k])
            y0[k], y3[k] = x0[k] + even_a + even_b, x5[k] + a2 * odd_a + b2 * odd_b
            y1[k], y2[k] = odd_a + odd_b, a2 * even_a + b2 * even_b
    else:
        for k in range(length):
            even_a, odd_a = x1[k] + a2 * x3[k], x2[k] + a2 * x4[k]
            even_b, odd_b = x1[k] + b2 * x3[k], x2[k] + b2 * x4[k]
            y0[k], y5[k] = x1[k], x4[k]
            y1[k], y2[k] = even_a + a * odd_a, even_a - a * odd_a
            y3[k], y4[k] = even_b + b * odd_b, even_b - b * odd_b


@_compile_kernel
def normalize_rows(
    rows: Array, coefficients: Array, slope: float, output: Array, inplace: bool
) -> None:
    """Write `leaky_relu(rows * scale + shift, slope)`. `inplace` states that `output` is `rows`."""
    for task in numba.prange(len(rows) * rows.shape[1]):
        n, index = divmod(np.int64(task), rows.shape[1])
        row, scale, shift = output[n, index], coefficients[0, n], coefficients[1, n]
        # LLVM does not vectorize a loop that accesses the same memory through two arrays.
        for k in range(0 if inplace else len(row)):
            row[k] = rows[n, index, k]
        for k in range(len(row)):
            value = row[k] * scale[k] + shift[k]
            row[k] = _apply_slope(value, value, np.float32(slope))


@_compile_kernel
def sum_rows(
    rows: Array, gradient: Array, coefficients: Array, slope: float, sums: Array, is_gradient: bool
) -> None:
    """Add `u` and `u * (rows - mean)` to `sums`, whose axis 2 has one entry per block of rows.

    `u` is the gradient of the activation's input if `is_gradient`, and otherwise `rows - mean`.
    """
    row_count, block_count = rows.shape[1], sums.shape[2]
    for task in numba.prange(len(rows) * block_count):
        n, block = divmod(np.int64(task), block_count)
        scale, shift, mean = coefficients[0, n], coefficients[1, n], coefficients[2, n]
        first_sums, second_sums = sums[0, n, block], sums[1, n, block]
        start, stop = row_count * block // block_count, row_count * (block + 1) // block_count
        for index in range(start, stop):
            x, g = rows[n, index], gradient[n, index]
            for k in range(len(x)):
                term = _apply_slope(g[k], x[k] * scale[k] + shift[k], np.float32(slope))
                deviation = x[k] - mean[k]
                term = term if is_gradient else deviation
                first_sums[k] += term
                second_sums[k] += term * deviation


@_compile_kernel
def differentiate_rows(
    rows: Array, gradient: Array, coefficients: Array, slope: float, output: Array
) -> None:
    """Write `u * scale + rows * factor + offset`, with the `u` of `sum_rows` for a gradient."""
    for task in numba.prange(len(rows) * rows.shape[1]):
        n, index = divmod(np.int64(task), rows.shape[1])
        x, g, row = rows[n, index], gradient[n, index], output[n, index]
        scale, shift = coefficients[0, n], coefficients[1, n]
        factor, offset = coefficients[2, n], coefficients[3, n]
        for k in range(len(row)):
            term = _apply_slope(g[k], x[k] * scale[k] + shift[k], np.float32(slope))
            row[k] = term * scale[k] + x[k] * factor[k] + offset[k]


@numba.njit(inline="always")
def _apply_slope(value: Any, activation_input: Any, negative_slope: Any) -> Any:
    return value if activation_input > 0 else value * negative_slope
