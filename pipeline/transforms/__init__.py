"""The built-in transforms, which a config names without a module, and their base class."""

from pipeline.transforms.base import Context, GroupDependencies, Transform
from pipeline.transforms.intensity import Clip, Normalize, Standardize
from pipeline.transforms.labels import (
    Coverage,
    Dilate,
    Mask,
    OneHot,
    RemapLabel,
    SelectLabel,
    TensorCast,
)
from pipeline.transforms.spatial import Canonical, Crop, Flip, Padding, Permute, Resample

__all__ = [
    "Canonical",
    "Clip",
    "Context",
    "Coverage",
    "Crop",
    "Dilate",
    "Flip",
    "GroupDependencies",
    "Mask",
    "Normalize",
    "OneHot",
    "Padding",
    "Permute",
    "RemapLabel",
    "Resample",
    "SelectLabel",
    "Standardize",
    "TensorCast",
    "Transform",
]
