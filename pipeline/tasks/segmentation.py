"""Segmentation: the prediction of a label map, and the mapping between labels and classes."""

__lazy_modules__ = ["pipeline.models.model_file", "pipeline.tasks.losses", "torch"]

import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.geometry import Box, Grid
from pipeline.core.volume import compute_label_values, select_label_dtype
from pipeline.data.chains import TransformChain
from pipeline.metrics.scoring import ScoringRules
from pipeline.metrics.segmentation import LabelOverlap, SegmentationMetrics
from pipeline.models.model_file import TargetSpec
from pipeline.tasks.base import (
    IGNORE_INDEX,
    PRIMARY_OUTPUT,
    OutputSpec,
    TargetData,
    Task,
    compute_argmax,
    map_classes,
)
from pipeline.tasks.losses import DiceCE

_SATURATED_LOGIT = 40.0
_PRUNING_MARGIN = 1e-3  # This exceeds the rounding error of an interpolation.


class SegmentationTask(Task):
    """Classifies each voxel. Members are combined as class probabilities."""

    role = "label"
    metrics = SegmentationMetrics()
    patch_metrics = ("dice",)
    predicts_classes = True

    @staticmethod
    def complete_target(target: TargetSpec, target_data: TargetData) -> TargetSpec:
        chain, network_config, cases, _, case_by_label = target_data
        regions, ignore_label = network_config.regions, network_config.ignore_label
        if regions:
            class_by_label, matrix = _assign_region_classes(regions.values(), case_by_label)
        else:
            labels = _assign_class_labels(target, case_by_label)
            class_by_label = {label: index for index, label in enumerate(labels)}
            matrix = [[0], [1]] if target.channels == 1 else []
        volumes = (case.open_source(chain.source_group) for case in cases)
        label_sets = (compute_label_values(volume) for volume in volumes if volume.role == "label")
        source_labels = sorted({label for label_set in label_sets for label in label_set})
        chain_mapping = dict(zip(source_labels, chain.map_labels(source_labels), strict=True))
        first_labels = {index: label for label, index in reversed(class_by_label.items())}
        class_labels = [first_labels[index] for index in sorted(first_labels)]
        output_labels = _select_output_labels(class_labels, chain_mapping)
        output_mapping = {label: output_labels[index] for label, index in class_by_label.items()}
        label_mapping, ignored_labels = {}, []
        for source_label, training_label in chain_mapping.items():
            if training_label == ignore_label:
                ignored_labels.append(source_label)
            elif source_label != output_mapping.get(training_label, training_label):
                label_mapping[source_label] = output_mapping.get(training_label, training_label)
        scoring = ScoringRules(
            label_mapping=label_mapping,
            ignored_labels=ignored_labels or ([ignore_label] if ignore_label else []),
            regions={
                name: sorted({output_mapping[label] for label in regions[name]}) for name in regions
            },
            has_different_grid=target.scoring.has_different_grid,
        )
        fields = dict(target, class_by_label=class_by_label, region_matrix=matrix, scoring=scoring)
        return TargetSpec.model_validate(fields | {"output_labels": output_labels})

    def create_default_loss(self) -> nn.Module:
        return DiceCE(sigmoid=bool(self.target.region_matrix))

    def count_overlap(
        self, output: Tensor, encoded_target: Tensor, class_map: Tensor | None = None
    ) -> LabelOverlap:
        classes = encoded_target.cpu()
        tensors = [
            self._predict_classes(output.transpose(0, 1)).cpu(),
            classes.argmax(1) if self.target.one_hot else classes[:, 0],
        ]
        if class_map is not None:
            tensors = [map_classes(tensor, class_map.cpu()) for tensor in tensors]
        predicted, reference = (tensor.numpy() for tensor in tensors)
        if self.target.ignore_label is not None:
            predicted, reference = np.where(reference == IGNORE_INDEX, 0, [predicted, reference])
        return LabelOverlap.from_arrays(predicted, reference)

    def render_output(self, output: Tensor) -> Tensor:
        return self._predict_classes(output).float()

    def get_fill_values(self) -> list[float]:
        # The background has probability 1: no region is active, or only channel 0 is active.
        target, logit = self.target, _SATURATED_LOGIT
        on_value, off_value = (1.0, 0.0) if target.final_activation else (logit, -logit)
        first_value = off_value if target.region_matrix else on_value
        return [first_value] + [off_value] * (target.channels - 1)

    def get_output_spec(self, name: str) -> OutputSpec:
        labels = self.target.output_labels
        if name == PRIMARY_OUTPUT:
            return OutputSpec(1, select_label_dtype(min(labels), max(labels)), "label")
        channel_count = len(labels) if name == "probabilities" else 1
        return OutputSpec(channel_count, np.dtype(np.float32), "image")

    def invert_transforms(
        self, chain: TransformChain, grid: Grid, output: Tensor, box: Box
    ) -> Tensor:
        # The class scores are resampled, because resampled labels would have staircase artifacts.
        if self.target.inversion != "probabilities":
            return output
        return output.sigmoid_() if self.target.region_matrix else self.compute_scores(output)

    def get_inverted_task(self) -> Task:
        if self.target.inversion != "probabilities":
            return self
        activation = "sigmoid" if self.target.region_matrix else "softmax"
        return SegmentationTask(self.target.model_copy(update={"final_activation": activation}))

    def compute_scores(self, output: Tensor) -> Tensor:
        logits = self._compute_logits(output)
        # `softmax` would copy the class axis to the front in memory, and is slower on a CPU.
        scores = (logits - logits.amax(0, keepdim=True)).exp_()
        return scores.div_(scores.sum(0, keepdim=True))

    def decode_scores(self, scores: Tensor) -> Tensor:
        classes, labels = compute_argmax(scores)[None], tuple(self.target.output_labels)
        dtype = torch.uint8 if 0 <= min(labels) <= max(labels) < 256 else torch.int64
        if labels == tuple(range(len(labels))):
            return classes.to(dtype)
        return _get_constant(labels, dtype, classes.device)[classes]

    def decode_output(self, output: Tensor) -> Tensor:
        return self.decode_scores(self._compute_logits(output))

    def prune_channels(self, output: Tensor) -> tuple[Task, list[int]]:
        if self.target.region_matrix:
            return super().prune_channels(output)
        # A class that is below another class at every voxel is also below it between the voxels.
        planes = output.transpose(0, 1)
        leading_class = int(planes[::4, :, ::4].sum((0, 2, 3)).argmax())
        margins = (planes - planes[:, leading_class, None]).amax((2, 3)).amax(0).tolist()
        # The background is retained, because it is the class outside the network's grid.
        channels = [i for i, margin in enumerate(margins) if not i or margin > -_PRUNING_MARGIN]
        labels = [self.target.output_labels[channel] for channel in channels]
        return SegmentationTask(self.target.model_copy(update={"output_labels": labels})), channels

    def reduce_variance(self, variance: Tensor) -> Tensor:
        return variance.mean(0, keepdim=True)

    def _predict_classes(self, output: Tensor) -> Tensor:
        return compute_argmax(self._compute_logits(output))

    def _compute_logits(self, output: Tensor) -> Tensor:
        """Convert the network's channels, on axis 0, to one logit per class."""
        activation, matrix = self.target.final_activation, self.target.region_matrix
        if activation:
            probabilities = output.clamp(min=1e-30)
            output = probabilities.log() if activation == "softmax" else probabilities.logit(1e-7)
        if not matrix:
            return output
        if (threshold := self.target.threshold) != 0.5:
            output = output - math.log(threshold / (1 - threshold))
        if self.target.region_labels:
            return _compute_ordered_logits(output, self.target)
        # With independent sigmoids, the log-odds of a class is the sum of its channels' logits.
        weights = _get_constant(tuple(map(tuple, matrix)), output.dtype, output.device)
        return torch.einsum("kc,c...->k...", weights, output)


def _compute_ordered_logits(region_logits: Tensor, target: TargetSpec) -> Tensor:
    """Return class logits that are positive only for the label of the last positive region.

    The logit of a class is half its margin to the nearest threshold, so that a softmax at the
    boundary between two classes equals the sigmoid of the region that separates them.
    """
    margins: dict[int, Tensor] = {}
    later_margin = torch.full_like(region_logits[0], torch.inf)  # No later region is positive.
    for channel, label in reversed(target.region_labels.items()):
        margin = region_logits[channel].minimum(later_margin)
        margins[label] = margin.maximum(margins[label]) if label in margins else margin
        later_margin = later_margin.minimum(-region_logits[channel])
    return torch.stack([margins.get(label, later_margin) for label in target.output_labels]).div_(2)


@lru_cache
def _get_constant(values: tuple[object, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `values` on `device`. The result is cached, because an upload waits for the device."""
    return torch.tensor(values, dtype=dtype, device=device)


def _assign_class_labels(target: TargetSpec, case_by_label: Mapping[int, str]) -> list[int]:
    """Return the label of each class.

    Class k is label k if all labels are in range. Otherwise, non-contiguous labels such as
    1, 2, 5 get consecutive classes.
    """
    group, labels, class_count = target.group, sorted({0, *case_by_label}), max(2, target.channels)
    if labels[0] < 0:
        raise PipelineError(
            f"case {case_by_label[labels[0]]}: {group} contains the negative label {labels[0]}, "
            "which cannot be a class. To exclude its voxels, set it as the network's ignore_label."
        )
    if labels[-1] < class_count:
        return list(range(class_count))
    if len(labels) == class_count:
        return labels
    raise PipelineError(
        f"{group} contains {len(labels)} labels, background included ({format_names(labels, 12)}), "
        f"and the network has {target.channels} output channels. Set them to {len(labels)}, or fix "
        f"case {case_by_label[labels[-1]]}, which contains the label {labels[-1]}."
    )


def _assign_region_classes(
    regions: Collection[Collection[int]], labels: Collection[int]
) -> tuple[dict[int, int], list[list[int]]]:
    """Return the class of each label, and the region matrix.

    Labels that belong to exactly the same regions share a class.
    """
    all_labels = sorted({0, *labels, *(label for region in regions for label in region)}, key=abs)
    rows = [tuple(int(label in region) for region in regions) for label in all_labels]
    matrix = list(dict.fromkeys(rows))
    return dict(zip(all_labels, map(matrix.index, rows), strict=True)), list(map(list, matrix))


def _select_output_labels(labels: Sequence[int], chain_mapping: Mapping[int, int]) -> list[int]:
    """Map training labels back to source labels by inverting `chain_mapping`.

    A merged label has no unique source value, so it retains its training value. If that value
    collides with the source value of another label, all labels retain their training values.
    """
    output_labels = []
    for label in labels:
        source_labels = [source for source in chain_mapping if chain_mapping[source] == label]
        output_labels.append(source_labels[0] if len(source_labels) == 1 and label else label)
    return output_labels if len(set(output_labels)) == len(labels) else list(labels)
