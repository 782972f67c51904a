"""The compilation of numba kernels."""

import tempfile

import numpy as np

from pipeline.core.jit import compile_kernel


def test_kernel_runs_without_a_writable_cache_directory(monkeypatch):
    def raise_permission_error(*args, **kwargs):
        raise PermissionError("read-only file system")

    def increment_first_value(values):
        values[0] += 1

    # numba tests each cache directory by creating a temporary file in it.
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_permission_error)
    kernel, values = compile_kernel(increment_first_value), np.zeros(1)
    kernel(values)
    assert (values[0], kernel.stats.cache_path) == (1, None)
