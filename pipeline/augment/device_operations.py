"""The representation of the work that one group of a batch needs on its device.

An operation is prepared on the host with NumPy, on any thread. It then runs on all the samples that
it applies to at once, so the number of kernel launches does not depend on the batch size.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from pipeline.core.statistics import Array


class DeviceOperation(NamedTuple):
    """A tensor function, with the host arrays that it needs on the device."""

    function: Callable[..., Tensor]
    """Returns patches with the axes sample, c, z, y, x. It reads no tensor's value on the host."""
    arrays: Mapping[str, Array]
    """The keyword arguments of `function`, which receives them as tensors on the device."""


def stack_scalars(values: Sequence[ArrayLike], dtype: DTypeLike, axis_count: int) -> Array:
    """Stack one value per sample, and append `axis_count` axes of length 1 for broadcasting."""
    stacked = np.array(values, dtype)
    return stacked.reshape(*stacked.shape, *[1] * axis_count)
