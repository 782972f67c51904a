"""Synthesis: the prediction of an image."""

__lazy_modules__ = ["pipeline.models.model_file", "torch"]

import numpy as np
from torch import nn

from pipeline.metrics.synthesis import SynthesisMetrics
from pipeline.models.model_file import TargetSpec
from pipeline.tasks.base import TargetData, Task
from pipeline.transforms import Standardize


class SynthesisTask(Task):
    """Regresses an image. Members are combined in the units of the source group."""

    role = "image"
    metrics = SynthesisMetrics()
    allows_reconstruction = True

    @staticmethod
    def complete_target(target: TargetSpec, target_data: TargetData) -> TargetSpec:
        group = target_data.chain.source_group
        volumes = (case.open_source(group) for case in target_data.training_cases)
        minimum = float(min(np.min(volume.get_minimum()) for volume in volumes))
        transforms = (entry.transform for entry in target_data.chain.transforms)
        is_standardized = Standardize(inverse=False) in transforms
        scoring = target.scoring.model_copy(update={"is_standardized": is_standardized})
        return TargetSpec(
            group=target.group, channels=target.channels, fill_value=minimum, scoring=scoring
        )

    def create_default_loss(self) -> nn.Module:
        return nn.L1Loss()
