"""Excludes the structures that are not drawn in a case from the criteria of its samples.

Such a structure may be anywhere in the background, so masking voxels cannot exclude it. Instead,
the output is reduced to what the case's label map can confirm, before any criterion reads it:

- With a softmax, the probability of the structure is added to that of the background. This is the
  marginal loss of partially supervised segmentation.
- With sigmoids, the channel of the structure is set to a constant that equals its target.

A class map has one row for each sample, with the class that each class is labeled as in its case.
All operations have fixed shapes and read no values on the host.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.data.case import Case
from pipeline.data.chains import TransformChains
from pipeline.data.loader import Batch
from pipeline.metrics.scoring import map_undrawn_labels
from pipeline.models.model_file import TargetSpec
from pipeline.tasks.base import map_classes

CLASS_MAP_KEY = "/class_map"
"""The key of the class map in a batch. A group name cannot contain a slash."""
_MIN_PROBABILITY, _INACTIVE_LOGIT = 1e-20, -46.0


class ClassMaps:
    """The class map of each case in which some structures of the target are not drawn."""

    def __init__(self, target: TargetSpec, chains: TransformChains, cases: Sequence[Case]) -> None:
        chain, class_by_label = chains[target.group], target.class_by_label
        self._identity = list(range(len(target.output_labels)))
        self._rows_by_case: dict[str, list[int]] = {}
        for case in cases if class_by_label else ():
            undrawn_labels = case.open_source(chain.source_group).undrawn_labels
            labels = sorted({*undrawn_labels, *undrawn_labels.values()})
            pairs = zip(labels, chain.map_labels(labels) if labels else [], strict=True)
            classes = {
                source: class_by_label[label] for source, label in pairs if label in class_by_label
            }
            if replacements := map_undrawn_labels(undrawn_labels, classes):
                self._rows_by_case[case.name] = [replacements.get(i, i) for i in self._identity]

    def add_to_batch(self, batch: Batch) -> Batch:
        """Add the class map to `batch` in place, unless all structures are drawn in all cases."""
        if self._rows_by_case:
            rows = [
                self._rows_by_case.get(location.case, self._identity) for location in batch.cuts
            ]
            batch[CLASS_MAP_KEY] = torch.tensor(rows)
        return batch


def merge_softmax_channels(
    output: Tensor, target: Tensor, class_map: Tensor, is_probability: bool
) -> tuple[Tensor, Tensor]:
    """Return `output` and `target` with the classes of each sample merged by `class_map`."""
    classes = torch.arange(class_map.shape[1], device=class_map.device)
    weights = (class_map[:, None] == classes[:, None]).float()

    def merge_channels(tensor: Tensor) -> Tensor:
        return (weights @ tensor.float().flatten(2)).view(tensor.shape)

    if is_probability:
        output = merge_channels(output)
    else:
        output = merge_channels(output.float().softmax(1)).clamp(min=_MIN_PROBABILITY).log()
    is_one_hot = target.shape[1] > 1
    return output, merge_channels(target) if is_one_hot else map_classes(target, class_map)


def mask_sigmoid_channels(
    output: Tensor, target: Tensor, class_map: Tensor, region_matrix: Tensor, is_probability: bool
) -> tuple[Tensor, Tensor]:
    """Return `output` and `target` with the regions that `class_map` changes set to background."""
    is_drawn = (region_matrix[class_map] == region_matrix).all(1)
    is_drawn = is_drawn.view(*is_drawn.shape, *[1] * (output.ndim - 2))
    output = torch.where(is_drawn, output, 0 if is_probability else _INACTIVE_LOGIT)
    return output, target * is_drawn
