"""The versions of the code that computes a transform's output.

The versions are part of the cache key of a precomputed volume. Increment a version whenever a
change alters any output voxel, dtype or grid.
"""

import hashlib
import inspect
import sys
from pathlib import Path
from typing import Any

from pipeline import transforms

Versions = dict[str, int | str]
"""Maps each component to a built-in version number, a library version or a source digest."""

KERNEL_VERSIONS = {
    "views": 1,  # views.py, except WarpView, and masks.py
    "interpolation": 1,  # interpolation.py, resizing.py, and WarpView in views.py
    "statistics": 1,  # VoxelPopulation in intensity.py, and core/statistics.py
    "adapter": 1,  # adapters/
}
# Each built-in transform's version, and the kernels that it uses besides "views".
TRANSFORM_VERSIONS: dict[str, tuple[int, list[str]]] = {
    "Canonical": (1, []),
    "Clip": (1, ["interpolation", "statistics"]),
    "Coverage": (1, []),
    "Crop": (1, ["statistics"]),
    "Dilate": (1, []),
    "Flip": (1, []),
    "Mask": (1, ["interpolation", "statistics"]),
    "Normalize": (1, ["interpolation", "statistics"]),
    "OneHot": (1, []),
    "Padding": (1, ["statistics"]),
    "Permute": (1, []),
    "RemapLabel": (1, []),
    "Resample": (1, ["interpolation", "statistics"]),
    "SelectLabel": (1, []),
    "Standardize": (1, ["interpolation", "statistics"]),
    "TensorCast": (1, []),
}
# The versions of single views in adapters/streaming.py, if they are above that of "adapter".
_STREAMING_VERSIONS = {"Spacing": 2, "Spacingd": 2}

# Format 1 identified a transform by the SHA-256 of its source file. These values are frozen:
# a built-in transform that moves to another module must retain the digest of its original one.
_FORMAT_1_MONAI_VERSION = "1.6.2"
_FORMAT_1_DIGESTS_BY_MODULE = {
    "intensity": "fbbb22e17f0b4ceae53b9d17345974ecc13617a3219f10c5761a978acd43780a",
    "labels": "b9bd1975be727f3553a5672c2155184a7f6d6fc674734d0a7ea05def7cee4a7c",
    "spatial": "49483b38e44a63ebeaf60857551b22c0a4a1511b5fcea695e9bf2313673632fa",
}


def get_versions(definition: Any) -> Versions:
    """Return the versions of a transform's class or function, its base classes and its kernels."""
    if _is_builtin(definition):
        version, kernels = TRANSFORM_VERSIONS[definition.__name__]
        return {definition.__name__: version} | _get_kernel_versions(kernels)
    versions = _get_external_version(definition)
    if "monai" in versions and (name := definition.__name__) in _STREAMING_VERSIONS:
        versions[name] = _STREAMING_VERSIONS[name]
    bases = getattr(definition, "__mro__", ())[1:]
    for base in bases:
        if _is_builtin(base):
            versions |= get_versions(base)
        elif _get_package_name(base) == "monai":
            versions |= _get_external_version(base)
    # A Transform subclass may use any kernel, and so may the views that stream MONAI's transforms.
    is_subclass = transforms.Transform in bases
    kernels = ["interpolation", "statistics"] if is_subclass or "monai" in versions else []
    return versions | _get_kernel_versions(kernels if is_subclass else [*kernels, "adapter"])


def get_format_1_digest(definition: Any) -> str | None:
    """Return the digest that identified a transform in format 1, or None if it is outdated."""
    versions = get_versions(definition)
    is_incremented = any(isinstance(version, int) and version > 1 for version in versions.values())
    if is_incremented or versions.get("monai") not in (None, _FORMAT_1_MONAI_VERSION):
        return None
    if _is_builtin(definition):
        return _FORMAT_1_DIGESTS_BY_MODULE.get(definition.__module__.rpartition(".")[2])
    return _hash_source_file(definition)


def _is_builtin(definition: Any) -> bool:
    name = getattr(definition, "__name__", "")
    return name in TRANSFORM_VERSIONS and getattr(transforms, name) is definition


def _get_kernel_versions(kernels: list[str]) -> Versions:
    return {kernel: KERNEL_VERSIONS[kernel] for kernel in ("views", *kernels)}


def _get_external_version(definition: Any) -> Versions:
    """Return the `__version__` of an installed library, or the digest of any other source file."""
    package_name = _get_package_name(definition)
    package = sys.modules.get(package_name)
    path_parts = Path(getattr(package, "__file__", None) or "").parts
    version = getattr(package, "__version__", None)
    if version and {"site-packages", "dist-packages"}.intersection(path_parts):
        return {package_name: str(version)}
    return {"source": _hash_source_file(definition)}


def _get_package_name(definition: Any) -> str:
    return (getattr(definition, "__module__", None) or "").partition(".")[0]


def _hash_source_file(definition: Any) -> str:
    path = getattr(inspect.getmodule(definition), "__file__", None)
    return hashlib.sha256(Path(path).read_bytes() if path else b"").hexdigest()
