"""The buffer of full volumes."""

import weakref

import numpy as np

from pipeline.core.buffer import VolumeBuffer


def test_clear_entries_frees_the_buffered_arrays():
    buffer = VolumeBuffer(max_bytes=100, max_entries=2)
    with buffer.acquire_entry("case", 8, lambda: np.zeros(1)) as voxels:
        array_reference = weakref.ref(voxels)
    del voxels
    assert array_reference() is not None
    buffer.clear_entries()
    assert array_reference() is None
