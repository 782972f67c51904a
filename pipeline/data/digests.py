"""Identification of a scan by its voxel values, independently of its dtype and axis order."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.geometry import compute_orientation
from pipeline.core.volume import Volume
from pipeline.io.store.volume import StoredVolume, compute_voxel_digest
from pipeline.transforms.views import cast_volume, reorient_volume

_DTYPE_PREFIX, _ORIENTATION_PREFIX = "dtype:", "orientation:"
_COMMON_DTYPES = ("uint8", "int16", "uint16", "int32", "float32", "float64")


def compute_value_digest(volume: Volume) -> str:
    """Return a digest of the values as float32, in LPS axis order."""
    return _compute_digest(reorient_volume(volume, "LPS"), np.float32)


def find_duplicate_keys(volumes: Mapping[str, StoredVolume]) -> dict[str, str]:
    """Return a key for each case, which is equal for volumes with equal values.

    Voxels are read only where the statistics match a volume with another dtype or axis order.
    """
    cases_by_statistics = defaultdict(list)
    for case, volume in volumes.items():
        extrema = np.array([(stats.minimum, stats.maximum) for stats in volume.moments], "float32")
        cases_by_statistics[volume.grid.box.voxel_count, extrema.tobytes()].append(case)
    keys_by_case = {case: volume.digest for case, volume in volumes.items()}
    for cases in cases_by_statistics.values():
        cases.sort(key=lambda case: volumes[case].moments[0].mean)
        for previous_case, case in itertools.pairwise(cases):
            pair = volumes[previous_case], volumes[case]
            if pair[0].digest == pair[1].digest or (
                _have_close_moments(*pair) and len(set(map(compute_value_digest, pair))) == 1
            ):
                keys_by_case[case] = keys_by_case[previous_case]
    return keys_by_case


def collect_volume_keys(volumes: Iterable[StoredVolume]) -> set[str]:
    """Return the keys by which `matches_any_key` recognizes `volumes`."""
    keys = set()
    for volume in volumes:
        orientation_key = _ORIENTATION_PREFIX + compute_orientation(volume.grid)
        keys |= {volume.digest, _DTYPE_PREFIX + volume.dtype.name, orientation_key}
    return keys


def matches_any_key(
    volume: Volume, keys: Collection[str], orientations: Iterable[str] = ()
) -> bool:
    """Return whether `volume` has the values of a volume from which `keys` were collected.

    A digest depends on the dtype and the axis order, so it is computed for each pair in `keys`.
    The keys of model format 1 list neither, so `orientations` and the common dtypes are tried.
    """
    if not keys:
        return False
    dtypes = [volume.dtype.name, *(_select_keys(keys, _DTYPE_PREFIX) or _COMMON_DTYPES)]
    orientations = sorted({*orientations, *_select_keys(keys, _ORIENTATION_PREFIX)})
    views = [volume, *(reorient_volume(volume, orientation) for orientation in orientations)]
    view_dtype_pairs = dict.fromkeys(itertools.product(views, dtypes))
    return any(_compute_digest(view, dtype) in keys for view, dtype in view_dtype_pairs)


def has_patient_keys(keys: Collection[str]) -> bool:
    """Return False for the keys of model format 1, which are only digests."""
    return bool(_select_keys(keys, _DTYPE_PREFIX))


def _select_keys(keys: Collection[str], prefix: str) -> list[str]:
    return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))


def _compute_digest(volume: Volume, dtype: DTypeLike) -> str:
    if isinstance(volume, StoredVolume) and volume.dtype == dtype:
        return volume.digest
    with np.errstate(invalid="ignore"):  # Values outside the range of `dtype` match no digest.
        return compute_voxel_digest(cast_volume(volume, dtype))


def _have_close_moments(volume: StoredVolume, other_volume: StoredVolume) -> bool:
    return all(
        math.isclose(left.variance, right.variance, rel_tol=1e-6)
        and math.isclose(left.mean, right.mean, rel_tol=1e-6, abs_tol=1e-6 * left.std)
        for left, right in zip(volume.moments, other_volume.moments, strict=True)
    )
