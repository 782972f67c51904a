"""The interface of a task, and the encoding of target groups for criteria."""

__lazy_modules__ = ["pipeline.models.model_file", "torch"]

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.model_schema import NetworkConfig
from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box, Grid
from pipeline.core.statistics import Array
from pipeline.core.volume import Role, Volume
from pipeline.data.case import Case
from pipeline.data.chains import TransformChain
from pipeline.metrics.base import MetricSuite
from pipeline.metrics.segmentation import LabelOverlap
from pipeline.models.model_file import TargetSpec

IGNORE_INDEX = -1
"""The class index of voxels that have the network's `ignore_label`."""
NO_INVALID_LABEL = -(1 << 63)
"""The result of a label check for a sample whose labels are all valid."""
PRIMARY_OUTPUT = ""
"""The output name of the prediction itself. Every other output is a named map."""


class OutputSpec(NamedTuple):
    """The type of one output volume of prediction."""

    channel_count: int
    dtype: np.dtype[Any]
    role: Role


class TargetData(NamedTuple):
    """The properties of the training data from which a task builds its `TargetSpec`."""

    chain: TransformChain
    network_config: NetworkConfig
    cases: Sequence[Case]
    """The cases of all members, which must use the same classes."""
    training_cases: Sequence[Case]
    case_by_label: Mapping[int, str]
    """For a label map, each label that a patch can contain, with one case that contains it."""


class TargetEncoder:
    """Converts groups to the inputs of criteria: images to floats, and labels to class indices.

    Args:
        target: Defines the class index of each label of the target group.
        label_groups: The groups that have the label role.
        device: The device of the returned tensors.

    Attributes:
        valid_labels: The labels that the target group may contain, in ascending order.
        region_matrix: `TargetSpec.region_matrix` on the device.
    """

    def __init__(
        self, target: TargetSpec, label_groups: Collection[str], device: torch.device
    ) -> None:
        self.target, self._label_groups, self._device = target, label_groups, device
        class_by_label = dict(target.class_by_label)
        if target.ignore_label is not None:
            class_by_label[target.ignore_label] = IGNORE_INDEX
        self.valid_labels = labels = sorted(class_by_label)
        self._is_identity = class_by_label == {label: label for label in range(len(labels))}
        self._labels = torch.tensor(labels, device=device)
        self._classes = torch.tensor([class_by_label[label] for label in labels], device=device)
        self.region_matrix = torch.tensor(target.region_matrix, dtype=torch.float32, device=device)

    def encode_group(self, tensor: Tensor, group: str) -> tuple[Tensor, Tensor | None]:
        """Return `tensor` on the device, with the target's labels mapped to class indices.

        The second value is None unless `group` is a label map and the target. Then it contains,
        for each sample, a label that has no class, or `NO_INVALID_LABEL`. Such a label is encoded
        as an arbitrary class, so the caller must check this value.
        """
        tensor = tensor.to(self._device)
        if group not in self._label_groups:
            return tensor.float(), None
        labels = tensor.long() if tensor.is_floating_point() else tensor
        if group != self.target.group or self.target.one_hot:
            return labels, None
        if self._is_identity:
            return clamp_labels(labels, len(self.valid_labels))
        labels = labels.long().contiguous()
        indices = torch.bucketize(labels, self._labels).clamp(max=len(self.valid_labels) - 1)
        invalid_labels = torch.where(self._labels[indices] == labels, NO_INVALID_LABEL, labels)
        return self._classes[indices], invalid_labels.flatten(1).amax(1)

    def encode_regions(self, classes: Tensor) -> Tensor:
        """Convert class indices to one binary channel per region."""
        return self.region_matrix.to(classes.device)[classes[:, 0].long()].movedim(-1, 1)


def clamp_labels(labels: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Clamp `labels` to [0, class_count), because an invalid index on a GPU aborts the process.

    The second value contains an out-of-range label of each sample, or `NO_INVALID_LABEL`.
    """
    axes = list(range(1, labels.ndim))
    minimum, maximum = labels.amin(axes).long(), labels.amax(axes).long()
    invalid_labels = torch.where(maximum < class_count, NO_INVALID_LABEL, maximum)
    clamped_labels = labels.clamp(0, min(class_count - 1, torch.iinfo(labels.dtype).max))
    return clamped_labels, torch.where(minimum < 0, minimum, invalid_labels)


def map_classes(classes: Tensor, class_map: Tensor) -> Tensor:
    """Replace class k of sample i by `class_map[i, k]`. `IGNORE_INDEX` is preserved."""
    mapped_classes = class_map.gather(1, classes.long().clamp(min=0).flatten(1))
    return torch.where(classes < 0, classes, mapped_classes.view(classes.shape))


def compute_argmax(scores: Tensor) -> Tensor:
    """Return the index of the first maximum along axis 0."""
    if scores.device.type != "cpu" or scores.stride(0) == 1:
        return scores.argmax(0)
    # On a CPU, `argmax` is scalar code. Channels-last pooling is vectorized, and 10 times as fast.
    axes = sorted(range(scores.ndim), key=scores.stride, reverse=True)
    scores, class_axis = scores.permute(axes), axes.index(0)
    outer_shape, (class_count, *inner_shape) = scores.shape[:class_axis], scores.shape[class_axis:]
    images = scores.reshape(math.prod(outer_shape), class_count, 1, -1).movedim(-1, 1)
    _, indices = nn.functional.max_pool2d(images, (class_count, 1), return_indices=True)
    return indices.view(*outer_shape, 1, *inner_shape).movedim(tuple(range(len(axes))), axes)[0]


class _BoxVolume(Volume):
    """A volume of which only the voxels in `box` are known."""

    def __init__(self, grid: Grid, box: Box, values: Tensor) -> None:
        super().__init__(grid, len(values), np.float32, "image")
        self._box, self._values = box, values

    def read(self, box: Box) -> Array:
        if box & self._box != box:
            raise PipelineError(
                f"the inverse of a target transform reads {box} to compute {self._box}. Its `undo` "
                "must compute each voxel from the same voxel of the prediction."
            )
        return self._values[box.get_relative_slices(self._box)].cpu().numpy().copy()


class Task(ABC):
    """Encapsulates the logic that depends on the type of a network's target.

    A subclass defines the target encoding, the default loss, the decoding of outputs and the
    metrics. The default methods treat each output channel as a value to regress. To add a task,
    subclass this and list the subclass in `pipeline.tasks`.

    Args:
        target: The stored form of the task.
    """

    role: ClassVar[Role]
    """The role of the target group and of predictions."""
    metrics: ClassVar[MetricSuite]
    """The metrics that are computed on full cases."""
    patch_metrics: ClassVar[tuple[str, ...]] = ()
    """The metrics that validation on patches reports in addition to the criteria."""
    predicts_classes: ClassVar[bool] = False
    """Whether the outputs are class scores, which activation checks, votes and entropy require."""
    allows_reconstruction: ClassVar[bool] = False
    """Whether the source of the target may also be the source of an input."""

    def __init__(self, target: TargetSpec) -> None:
        self.target = target

    @staticmethod
    @abstractmethod
    def complete_target(target: TargetSpec, target_data: TargetData) -> TargetSpec:
        """Return a copy of `target` with the fields that are specific to this task."""

    @abstractmethod
    def create_default_loss(self) -> nn.Module:
        """Return the criterion that is used if the config has no `outputs_criterions`."""

    def create_encoder(self, label_groups: Collection[str], device: torch.device) -> TargetEncoder:
        """Return the encoder of a batch's groups. `label_groups` have the label role."""
        return TargetEncoder(self.target, label_groups, device)

    def count_overlap(
        self, output: Tensor, encoded_target: Tensor, class_map: Tensor | None = None
    ) -> LabelOverlap:
        """Return the voxel counts of a batch for the validation Dice, if the task has classes.

        `class_map` is applied to the prediction and the target by `map_classes`.
        """
        return LabelOverlap()

    def render_output(self, output: Tensor) -> Tensor:
        """Convert one c, z, y, x output on the CPU to a z, y, x image for TensorBoard."""
        return output[len(output) // 2]

    def get_fill_values(self) -> list[float]:
        """Return each channel's output outside the network's input, for example outside a crop."""
        return [self.target.fill_value] * self.target.channels

    def get_output_spec(self, name: str) -> OutputSpec:
        """Return the type of `PRIMARY_OUTPUT` or of the map `name`."""
        return OutputSpec(self.target.channels, np.dtype(np.float32), "image")

    def invert_transforms(
        self, chain: TransformChain, grid: Grid, output: Tensor, box: Box
    ) -> Tensor:
        """Convert the `output` in `box` of `grid` to the values that are resampled and decoded."""
        volume = _BoxVolume(grid, box, output)
        view = chain.invert_prediction(volume)
        return output if view is volume else output.new_tensor(view.read(box))

    def get_inverted_task(self) -> "Task":
        """Return the task whose network's output is the result of `invert_transforms`."""
        return self

    def compute_scores(self, output: Tensor) -> Tensor:
        """Convert one member's c, z, y, x output to the values that are combined over members."""
        return output

    def decode_scores(self, scores: Tensor) -> Tensor:
        """Convert combined scores to the voxels of the prediction, in any dtype that holds them."""
        return scores

    def decode_output(self, output: Tensor) -> Tensor:
        """Return the prediction of a single member, without computing its scores."""
        return output

    def prune_channels(self, output: Tensor) -> tuple["Task", list[int]]:
        """Return a task that decodes any interpolation of `output` equally, and its channels."""
        return self, list(range(len(output)))

    def reduce_variance(self, variance: Tensor) -> Tensor:
        """Reduce the variance of the members' scores to the channels of the deviation map."""
        return variance
