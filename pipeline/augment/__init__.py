"""The built-in augmentations, which a config names without a module, and their base classes."""

from pipeline.augment.base import Intensity, Spatial
from pipeline.augment.intensity import (
    Brightness,
    Contrast,
    Gamma,
    GaussianBlur,
    GaussianNoise,
    LowResolution,
)
from pipeline.augment.spatial import Elastic, Flip, QuarterTurn, Rotate, Scale

__all__ = [
    "Brightness",
    "Contrast",
    "Elastic",
    "Flip",
    "Gamma",
    "GaussianBlur",
    "GaussianNoise",
    "Intensity",
    "LowResolution",
    "QuarterTurn",
    "Rotate",
    "Scale",
    "Spatial",
]
