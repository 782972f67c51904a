from dataclasses import dataclass

import numpy as np

from pipeline.augment import Intensity, Spatial
from pipeline.strategies import Member
from pipeline.transforms import Normalize, Transform


class Window(Transform):
    def apply(self, volume, context):
        return Normalize(source_min=-20, source_max=320).apply(volume, context)


@dataclass(frozen=True, kw_only=True)
class Jitter(Spatial):
    def matrix(self, random, frame):
        return np.eye(3) * random.uniform(0.9, 1.1)

    def shifts(self, random, frame):
        return np.full((3, 4, 4, 4), random.uniform(-0.2, 0.2), np.float32)

    @property
    def reach(self):
        return 1.1, 0.2


@dataclass(frozen=True, kw_only=True)
class Offset(Intensity):
    def apply(self, voxels, random, frame, group):
        voxels += random.uniform(-0.1, 0.1)


def cross_validate(study):
    assert study.train == list(study.cases) == list(study.patients)
    assert not study.validation and not study.strata
    folds = study.folds(2)
    first, second = (folds[index] for index in study.random.permutation(2))
    return [
        Member(first, second, fit_on="all but validation", snapshots=1),
        Member(train=second, validation=first, fit_on="train and validation"),
    ]
