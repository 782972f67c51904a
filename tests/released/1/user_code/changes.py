# changes.py
from dataclasses import dataclass

from pipeline.augment import Intensity


@dataclass(frozen=True, kw_only=True)
class Invert(Intensity):
    def apply(self, voxels, random, frame, group):
        voxels *= -random.uniform(0.9, 1.1)
