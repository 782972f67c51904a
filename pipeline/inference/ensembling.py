"""The combination of the members' outputs into a prediction and its uncertainty maps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import entr

from pipeline.core.errors import PipelineError, suggest_name
from pipeline.core.geometry import Box, Grid
from pipeline.core.statistics import Array
from pipeline.data.chains import TransformChain
from pipeline.inference.resampling import BlockResampler, ResizedInput
from pipeline.inference.sliding_window import SlidingWindowAggregator
from pipeline.tasks.base import PRIMARY_OUTPUT, OutputSpec, Task, compute_argmax

BLOCK_BYTES = 48 << 20
"""The memory that combining one block of the prediction may use on a CPU."""
_GPU_BLOCK_FACTOR = 10  # On a GPU, launching the kernels of smaller blocks would dominate.
_MIN_PRUNED_UPSAMPLING = 2  # Below this ratio of voxel counts, pruning saves less than it costs.
_COMBINATION_RULES: Sequence[str] = ("mean", "median", "vote")
_OUTPUT_MAP_NAMES = ("probabilities", "deviation", "entropy", "mutual_information")
MEMBER_SPREAD_MAPS = frozenset({"deviation", "mutual_information"})
"""The maps that measure the differences between members."""
_CLASS_SCORE_OPTIONS = ("vote", "probabilities", "entropy", "mutual_information")


class MemberOutput(NamedTuple):
    """The blended output of one member in one case, on the grid of its network's input."""

    aggregator: SlidingWindowAggregator
    task: Task
    """The task of the member's model. Models may differ in their final activation."""
    target_chain: TransformChain
    resized_input: ResizedInput | None = None
    """The view that resized the first input, which specifies how the output is interpolated."""


class _MemberReader:
    """Reads the output of one member in each of `blocks` of `grid`, in order.

    Attributes:
        fill_values: The c, 1, 1, 1 output at voxels without a prediction.
    """

    def __init__(self, output: MemberOutput, grid: Grid, blocks: Sequence[Box]) -> None:
        aggregator, network_task, chain, resized_input = output
        self.task = network_task.get_inverted_task()
        fill_values = self.task.get_fill_values()
        self.fill_values = aggregator.layout.weights.new_tensor(fill_values).view(-1, 1, 1, 1)
        self._resampler = BlockResampler(aggregator.grid, grid, resized_input)
        boxes = [self._resampler.find_network_box(block) for block in blocks]
        invert_transforms = partial(network_task.invert_transforms, chain, aggregator.grid)
        self._values = aggregator.read_boxes(boxes, self.fill_values, invert_transforms)
        self._boxes_and_blocks = zip(boxes, blocks, strict=True)

    def read_next_block(self, checksums: list[Tensor]) -> Tensor:
        """Return the next block, or `fill_values` if it has no prediction.

        For a block with a prediction, a scalar is appended to `checksums`, which is finite if
        the network's output is.
        """
        values, box, block = self._read_next_box(checksums)
        if values is None:
            return self.fill_values
        return self._resampler.resample_block(values, box, block, self.fill_values)

    def decode_next_block(self, checksums: list[Tensor]) -> Tensor:
        """Return the prediction for `read_next_block`, interpolating only the channels it needs."""
        values, box, block = self._read_next_box(checksums)
        task, fill = self.task, self.fill_values
        if values is None:
            return task.decode_output(fill)
        # Pruning reads values on the host. On a GPU, that wait costs more than the interpolation.
        if values.is_cpu and block.voxel_count >= _MIN_PRUNED_UPSAMPLING * box.voxel_count:
            task, channels = task.prune_channels(values)
            if len(channels) < len(values):
                values, fill = values.transpose(0, 1)[:, channels].transpose(0, 1), fill[channels]
                if len(channels) == 1:
                    return task.decode_output(fill)
        return task.decode_output(self._resampler.resample_block(values, box, block, fill))

    def _read_next_box(self, checksums: list[Tensor]) -> tuple[Tensor | None, Box, Box]:
        if (values := next(self._values)) is not None:
            checksums.append(values.sum())
        return values, *next(self._boxes_and_blocks)


@dataclass(frozen=True)
class EnsembleCombiner:
    """Combines the scores of the members, one block at a time.

    Raises:
        PipelineError: If `combination_rule` or a map name is unknown or unsupported by the task.
    """

    task: Task
    member_count: int
    combination_rule: str = "mean"
    """The value of `--combine`."""
    map_names: Sequence[str] = ()
    """The names of the maps to compute in addition to the prediction."""

    def __post_init__(self) -> None:
        option_values = [("--combine", self.combination_rule, _COMBINATION_RULES)]
        option_values += [("--uncertainty", name, _OUTPUT_MAP_NAMES) for name in self.map_names]
        for option, name, choices in option_values:
            if name not in choices:
                raise PipelineError(f"{option} {name} is invalid. {suggest_name(name, choices)}")
            if name in _CLASS_SCORE_OPTIONS and not self.task.predicts_classes:
                raise PipelineError(f"'{name}' requires labels, but the model predicts an image")
            if self.member_count == 1 and name in MEMBER_SPREAD_MAPS:
                raise PipelineError(f"'{name}' requires at least 2 members, got 1")

    @property
    def output_specs(self) -> dict[str, OutputSpec]:
        """The types of the prediction and of each map, by output name."""
        return {name: self.task.get_output_spec(name) for name in (PRIMARY_OUTPUT, *self.map_names)}

    @property
    def _needs_scores(self) -> bool:
        return self.member_count > 1 or bool(self.map_names)

    def iter_blocks(
        self, outputs: Sequence[MemberOutput], grid: Grid
    ) -> Iterator[tuple[Box, dict[str, Array]]]:
        """Yield disjoint blocks that cover `grid`, with their read-only voxels by output name.

        A block is computed on the device of the networks, and the host waits for it once. The
        blocks do not depend on the memory budget, so neither does the order of any sum.

        Raises:
            PipelineError: If the output of a network is not finite.
        """
        blocks, specs = self._split_into_blocks(outputs, grid), self.output_specs
        readers = [_MemberReader(output, grid, blocks) for output in outputs]
        for block in blocks:
            voxels_by_name = {}
            for name, voxels in self._compute_block(readers, block).items():
                shape = len(voxels), *block.shape
                voxels_by_name[name] = np.broadcast_to(np.asarray(voxels, specs[name].dtype), shape)
            yield block, voxels_by_name

    def _split_into_blocks(self, outputs: Sequence[MemberOutput], grid: Grid) -> list[Box]:
        score_count = max(self.task.target.channels, len(self.task.target.output_labels))
        copy_count = 6 if self._needs_scores else 2
        copy_count += self.member_count if self.combination_rule == "median" else 0
        voxel_bytes = 4 * (copy_count * score_count + 6)  # 6 for the weights and class indices
        aggregator = outputs[0].aggregator
        is_cpu = aggregator.layout.weights.device.type == "cpu"
        max_voxels = max(512, BLOCK_BYTES * (1 if is_cpu else _GPU_BLOCK_FACTOR) // voxel_bytes)
        # The limit applies on the finest grid.
        grids = [grid, *(output.aggregator.grid for output in outputs)]
        ratio = min(other.spacing.prod() for other in grids) / aggregator.grid.spacing.prod()
        resampler = BlockResampler(aggregator.grid, grid)
        return resampler.split_into_blocks(aggregator.layout, round(max_voxels * ratio))

    def _compute_block(self, readers: Sequence[_MemberReader], block: Box) -> dict[str, Array]:
        """Return the next block of each output. If no member predicts it, it has a single voxel."""
        checksums: list[Tensor] = []
        if self._needs_scores:
            tensors = self._combine_scores(
                reader.task.compute_scores(reader.read_next_block(checksums)) for reader in readers
            )
        else:
            (reader,) = readers
            tensors = {PRIMARY_OUTPUT: reader.decode_next_block(checksums)}
        if checksums and not torch.stack(checksums).isfinite().all():
            raise PipelineError(f"the network's output is NaN or infinite within {block}")
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def _combine_scores(self, member_scores: Iterable[Tensor]) -> dict[str, Tensor]:
        """Return the prediction and each map, from scores that are broadcastable to one shape."""
        mean, squared_deviations, votes, mean_entropy = (torch.zeros(()) for _ in range(4))
        sorted_scores: list[Tensor] = []
        for sample_count, scores in enumerate(member_scores, 1):
            previous_mean = mean
            mean = scores if sample_count == 1 else mean.lerp(scores, 1 / sample_count)
            if "deviation" in self.map_names:  # Welford's online variance update.
                squared_deviations = squared_deviations + (scores - previous_mean) * (scores - mean)
            if "mutual_information" in self.map_names:
                mean_entropy = mean_entropy + entr(scores).sum(0, keepdim=True) / self.member_count
            if self.combination_rule == "vote":
                class_indices = compute_argmax(scores)[None]
                votes = votes + torch.zeros_like(scores).scatter_(0, class_indices, 1)
            if self.combination_rule == "median":
                _insert_sorted(sorted_scores, scores)
        ensemble_scores = scores = mean
        if self.combination_rule == "median":
            middle = self.member_count // 2
            ensemble_scores = scores = sorted_scores[middle].lerp(sorted_scores[-1 - middle], 0.5)
        if self.combination_rule == "vote":  # The mean breaks ties.
            ensemble_scores, scores = votes / self.member_count, votes + mean / 2
        variance = squared_deviations.clamp(min=0) / self.member_count
        map_functions: dict[str, Callable[[], Tensor]] = {
            "probabilities": lambda: ensemble_scores / ensemble_scores.sum(0).clamp(min=1e-30),
            "deviation": lambda: self.task.reduce_variance(variance).sqrt(),
            "entropy": lambda: entr(mean).sum(0, keepdim=True),
            "mutual_information": lambda: (entr(mean).sum(0) - mean_entropy).clamp(min=0),
        }
        output_maps = {name: map_functions[name]() for name in self.map_names}
        return {PRIMARY_OUTPUT: self.task.decode_scores(scores)} | output_maps


def _insert_sorted(tensors: list[Tensor], new_tensor: Tensor) -> None:
    """Insert into a list that is sorted at each element. Unlike `torch.sort`, this vectorizes."""
    for index, tensor in enumerate(tensors):
        tensors[index], new_tensor = tensor.minimum(new_tensor), tensor.maximum(new_tensor)
    tensors.append(new_tensor)
