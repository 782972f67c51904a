"""One member's part in the prediction of one case: the windows that it runs, and their blend."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.core.geometry import Box, Shape
from pipeline.core.statistics import Array
from pipeline.inference.ensembling import MemberOutput
from pipeline.inference.foreground import CellMap, find_body
from pipeline.inference.inputs import WindowReader
from pipeline.inference.members import MemberNetworks
from pipeline.inference.resampling import ResizedInput
from pipeline.inference.sliding_window import SlidingWindowAggregator
from pipeline.inference.tensor_cache import SpillingTensorCache
from pipeline.inference.window_plan import (
    FIRST_PASS_SETTINGS,
    ManualWindows,
    WindowSpec,
    plan_windows,
)
from pipeline.tasks.base import Task
from pipeline.transforms.adapters.spacing import find_spacing_inverse
from pipeline.transforms.resizing import find_resized_view

# This is far below the probability of a predicted label, so that a first pass has a high recall.
_MIN_FOREGROUND_PROBABILITY = 0.1


@dataclass
class MemberRun:
    """Selects and predicts the windows of one member in one case.

    Attributes:
        member_index: The index of the member in its model.
        networks: The networks of that model.
        task: The task of that model.
        window_spec: The settings of the windows.
        reader: The member's inputs.
        averaged_indices: Other members of the model, whose logits are averaged with this one's.
        check_cancellation: Is called before each batch, and raises to cancel the case.
        voxel_count: The number of voxels that have passed through the network.
    """

    member_index: int
    networks: MemberNetworks
    task: Task
    window_spec: WindowSpec
    reader: WindowReader
    averaged_indices: Sequence[int] = ()
    check_cancellation: Callable[[], None] = lambda: None
    voxel_count: int = 0

    def create_output(self, cache: SpillingTensorCache, device: torch.device) -> MemberOutput:
        """Locate the foreground, and return the output, whose windows run when it is read."""
        extractor, target = self.reader.extractor, self.task.target
        plan = plan_windows(self.window_spec, extractor.grid.shape, extractor.patch_shape)
        foreground = self._find_foreground()
        window_count = len(plan.list_windows(foreground)) * (1 + len(self.averaged_indices))
        self.networks.expect_windows(plan.window_shape, window_count)
        layout = plan.create_layout(foreground, device)
        batch_size = self.networks.get_batch_size(plan.window_shape)
        aggregator = SlidingWindowAggregator(
            extractor.grid, target.channels, layout, self._predict_windows, batch_size, cache
        )
        target_chain = extractor.case.chains[target.group]
        return MemberOutput(aggregator, self.task, target_chain, self._find_resized_input())

    def compute_max_window_shape(self) -> Shape:
        """Return the shape of the windows in a case that is much larger than a patch."""
        patch_shape = self.reader.extractor.patch_shape
        shape = tuple(16 * length for length in patch_shape)
        return plan_windows(self.window_spec, shape, patch_shape).window_shape

    def _find_resized_input(self) -> ResizedInput | None:
        case, group = self.reader.extractor.case, next(iter(self.reader.extractor.volumes))
        volume, transforms = case.get_output(group), case.chains[group].transforms
        if any(entry.config.name.endswith(("Spacing", "Spacingd")) for entry in transforms):
            return find_spacing_inverse(volume, is_nearest=self.task.target.inversion == "labels")
        return find_resized_view(volume)

    def _predict_windows(self, windows: Sequence[Box]) -> Tensor:
        output = self._run_member(self.member_index, windows)
        if not self.averaged_indices:
            return output
        output = output.float()
        for member_index in self.averaged_indices:
            output += self._run_member(member_index, windows)
        return output.div_(1 + len(self.averaged_indices))

    def _run_member(self, member_index: int, windows: Sequence[Box]) -> Tensor:
        self.check_cancellation()
        self.voxel_count += sum(window.voxel_count for window in windows)
        return self.networks.predict_batch(member_index, self.reader.read_windows(windows))

    def _find_foreground(self) -> CellMap | None:
        """Return the cells that may have foreground, or None if nothing is skipped."""
        if isinstance(spec := self.window_spec, ManualWindows):
            return None
        extractor, mask = self.reader.extractor, None
        shapes = extractor.grid.shape, extractor.patch_shape
        if spec.body_threshold is not None:
            maxima = CellMap.from_volume(self.reader.get_first_input(), extractor.patch_shape)
            mask = find_body(maxima, spec.body_threshold)
        if spec.has_first_pass:
            windows = plan_windows(FIRST_PASS_SETTINGS, *shapes).list_windows(mask)
            maxima = CellMap.from_maxima(self._iter_foreground_probabilities(windows), *shapes)
            mask = maxima.apply_threshold(_MIN_FOREGROUND_PROBABILITY)
        return mask

    def _iter_foreground_probabilities(self, windows: list[Box]) -> Iterator[tuple[Box, Array]]:
        extractor = self.reader.extractor
        self.networks.expect_windows(extractor.patch_shape, len(windows))
        batch_size = self.networks.get_batch_size(extractor.patch_shape)
        for batch in itertools.batched(windows, batch_size):
            for window, output in zip(batch, self._predict_windows(batch), strict=True):
                box = window & extractor.grid.box
                scores = self.task.compute_scores(output[box.get_relative_slices(window)].float())
                yield box, (1 - scores[0]).cpu().numpy()
