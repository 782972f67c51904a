"""Patch-based validation: the criteria and the Dice score over the validation cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from pipeline.core.errors import PipelineError
from pipeline.data.loader import Batch, Loader
from pipeline.metrics.segmentation import LabelOverlap
from pipeline.runtime.distributed import all_gather_object
from pipeline.runtime.signals import StopFlag
from pipeline.tasks import create_task
from pipeline.tasks.base import TargetEncoder
from pipeline.training.graph import MAIN_OUTPUT, GraphEvaluator, NetworkGraph
from pipeline.training.objective import encode_target
from pipeline.training.progress import MetricAccumulator
from pipeline.training.step import Phase
from pipeline.training.step_results import format_label_error
from pipeline.training.undrawn import CLASS_MAP_KEY, ClassMaps


@dataclass(frozen=True)
class Validator:
    """Evaluates the networks on the grid patches of the validation cases."""

    loader: Loader
    """The loader of this rank's cases. The ranks are disjoint, so each case is counted once."""
    graph: NetworkGraph
    phases: Sequence[Phase]
    encoder: TargetEncoder
    class_maps: ClassMaps
    loss_weight_step: int
    """Every validation uses the loss weights of this step, so that its scores are comparable."""
    is_target_in_inputs: bool

    @torch.no_grad()
    def compute_metrics(self, stop_flag: StopFlag) -> dict[str, float]:
        """Return the metrics over all ranks, with the prefix `validation/`.

        The mean of a criterion excludes patches for which it is NaN, for example because all their
        voxels are ignored. If `stop_flag` is set, the remaining batches are skipped.
        """
        accumulator, overlap = MetricAccumulator(), LabelOverlap()
        with self.loader:
            for batch in self.loader.iterate_batches(0, len(self.loader)):
                if stop_flag.signal:
                    break
                overlap += self._evaluate_batch(batch, accumulator)
        accumulators, overlaps = zip(*all_gather_object((accumulator, overlap)), strict=True)
        metrics = sum(accumulators, MetricAccumulator()).compute_means()
        if dice_by_label := sum(overlaps, LabelOverlap()).compute_dice():
            metrics["dice"] = fmean(dice_by_label.values())
        if self.is_target_in_inputs:
            metrics["inputs_read_target"] = 1.0
        return {f"validation/{name}": mean for name, mean in metrics.items()}

    def _evaluate_batch(self, batch: Batch, accumulator: MetricAccumulator) -> LabelOverlap:
        """Add the criterion values of each sample to `accumulator`, and count the label overlap."""
        evaluator = GraphEvaluator(self.graph, self.class_maps.add_to_batch(batch))
        output = evaluator.get_heads(MAIN_OUTPUT)[0].float()
        for location, sample in zip(batch.cuts, output, strict=True):
            if not sample.sum().isfinite():
                raise PipelineError(f"the network's output is NaN or infinite on {location}")
        for phase in self.phases:
            for metrics in phase.objective.compute_sample_values(evaluator, self.loss_weight_step):
                for name, tensor in metrics.items():
                    if not math.isnan(term_value := tensor.item()):
                        accumulator.add_metrics({phase.metric_prefix + name: term_value}, 1)
        target = encode_target(self.encoder, evaluator, self.encoder.target.group)
        if message := format_label_error(evaluator.invalid_labels, batch.cuts, self.encoder):
            raise PipelineError(message)
        task = create_task(self.encoder.target)
        return task.count_overlap(output, target, batch.get(CLASS_MAP_KEY))
