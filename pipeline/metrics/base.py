"""The interface of a task's metrics, and the pair of aligned volumes that they compare.

docs/evaluation.md defines each metric.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar, NamedTuple

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box, Grid, compute_block_shape, has_overlap
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume
from pipeline.metrics.scoring import ScoringRules
from pipeline.runtime.executors import map_in_threads
from pipeline.transforms import Context, Standardize
from pipeline.transforms.views import resample_mask, resample_to_grid

LabelScores = dict[str, float]
"""One metric by label, for each label for which it is defined. An image has "all"."""
CaseMetrics = dict[str, LabelScores]
"""The scores of one case, by metric name."""


class MetricInfo(NamedTuple):
    title: str
    perfect_value: float
    """The score of an exact prediction. It is 0 if and only if lower scores are better."""


METRICS = {
    "dice": MetricInfo("Dice", 1),
    "iou": MetricInfo("IoU", 1),
    "sensitivity": MetricInfo("Sensitivity", 1),
    "precision": MetricInfo("Precision", 1),
    "hd95": MetricInfo("HD95 (mm)", 0),
    "mean_surface_distance": MetricInfo("Average surface distance (mm)", 0),
    "surface_dice": MetricInfo("Surface Dice", 1),
    "area_weighted_surface_dice": MetricInfo("Area-weighted surface Dice", 1),
    "volume_error": MetricInfo("Volume error (mL)", 0),
    "lesion_sensitivity": MetricInfo("Lesion sensitivity", 1),
    "lesion_precision": MetricInfo("Lesion precision", 1),
    "lesion_f1": MetricInfo("Lesion F1", 1),
    "mae": MetricInfo("MAE", 0),
    "psnr": MetricInfo("PSNR (dB)", 100.0),
    "ssim": MetricInfo("SSIM", 1),
}
REGION_PREFIX = "region "
"""The prefix of the score key of a union of labels, which is excluded from the macro mean."""
INPUTS_READ_TARGET = "target leakage: the inputs depend on the target"
"""The annotation on the scores of a model whose inputs were computed from its target."""
MAX_BLOCK_VOXELS = 1 << 21


class MetricOptions(NamedTuple):
    regions: Mapping[str, list[int]]
    """The unions of labels that are scored in addition to each label, by name."""
    tolerance: float
    """The tolerance of surface Dice, in millimeters."""
    data_range: float | None
    """The data range of PSNR and SSIM. None is the range of the reference's compared voxels."""


@dataclass(frozen=True)
class VolumePair:
    """A prediction and its reference on one grid.

    An excluded voxel is 0 in both label maps. For images, it is 0 in `mask` or NaN in `reference`.
    """

    prediction: Volume
    reference: Volume
    mask: Volume | None = None
    undrawn_labels: Mapping[int, int] = field(default_factory=dict)
    """The labels that have no score, because they include a structure that is not drawn."""
    labels_by_structure: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The labels that are scored together as one structure, by the label of that structure."""

    def read_block(self, box: Box) -> tuple[Array, Array]:
        """Return the voxels of the prediction and of the reference in `box`."""
        return self.prediction.read(box), self.reference.read(box)

    def map_blocks[R](self, function: Callable[[Box], R]) -> list[R]:
        """Call `function` in parallel on boxes that cover the grid, and return results in order."""
        grid = self.reference.grid
        block_shape = compute_block_shape(grid.shape, (32, 32, 32), MAX_BLOCK_VOXELS)
        return map_in_threads(function, grid.box.iter_tiles(block_shape))


class MetricSuite(ABC):
    """The metrics of one task type. Instances are stateless."""

    primary_metric: ClassVar[str]
    """The key in `METRICS` by which cases and models are ranked."""

    def align_volumes(
        self,
        prediction: Volume,
        reference: Volume,
        scoring: ScoringRules,
        mask: Volume | None = None,
    ) -> VolumePair:
        """Return views of `prediction` and `reference` on a common grid.

        Args:
            prediction: The predicted volume.
            reference: The reference volume, as stored.
            scoring: The model's rules for comparing `prediction` with `reference`.
            mask: A label map whose non-zero voxels are the only ones compared.

        Raises:
            PipelineError: If the channels or the grids are incompatible, or the mask is empty.
        """
        if scoring.is_standardized:
            reference = _standardize_image(reference)
        grid = reference.grid
        is_same_grid = prediction.grid.has_same_voxels(grid)
        can_resample = scoring.has_different_grid and has_overlap(prediction.grid, grid)
        is_comparable = is_same_grid or can_resample or self._accepts_grids(prediction.grid, grid)
        if prediction.channels != reference.channels or not is_comparable:
            raise PipelineError(
                f"grid or channel mismatch: the prediction has {prediction.channels} channels on "
                f"{prediction.grid}; the reference has {reference.channels} on {grid}"
            )
        grid = grid if is_same_grid else self._select_common_grid(prediction.grid, grid)
        if mask is not None:
            if not has_overlap(mask.grid, grid):
                raise PipelineError(f"the mask ({mask.grid}) is outside the reference ({grid})")
            mask = resample_mask(grid, mask)
            if not any(mask.read(box).any() for box in mask.iter_blocks()):
                raise PipelineError(f"the mask has no non-zero voxel inside the reference ({grid})")
        views = resample_to_grid(prediction, grid), resample_to_grid(reference, grid, np.nan)
        return self._apply_scoring_rules(
            VolumePair(*views, mask, reference.undrawn_labels, reference.labels_by_structure),
            scoring,
        )

    @abstractmethod
    def compute_primary_metric(self, pair: VolumePair) -> LabelScores:
        """Compute only `primary_metric`, which is much faster than `compute_metrics`."""

    @abstractmethod
    def compute_metrics(self, pair: VolumePair, options: MetricOptions) -> CaseMetrics:
        """Compute all metrics of a pair that `align_volumes` returned."""

    def _apply_scoring_rules(self, pair: VolumePair, scoring: ScoringRules) -> VolumePair:
        """Apply the rules that are specific to the task to a pair on one grid."""
        return pair

    def _accepts_grids(self, prediction_grid: Grid, reference_grid: Grid) -> bool:
        """Return whether two different grids are comparable even if the model expects one grid."""
        return False

    def _select_common_grid(self, prediction_grid: Grid, reference_grid: Grid) -> Grid:
        """Return the grid on which volumes with two different grids are compared.

        The default is the prediction's, since an image has no values outside its extent.
        """
        return prediction_grid


def compute_macro_mean(case_scores: Iterable[LabelScores]) -> float | None:
    """Return the mean over labels of each label's mean over the cases that have a score for it."""
    scores_by_label: dict[str, list[float]] = {}
    for scores in case_scores:
        for label, score in scores.items():
            if not label.startswith(REGION_PREFIX):
                scores_by_label.setdefault(label, []).append(score)
    return fmean(map(fmean, scores_by_label.values())) if scores_by_label else None


def compute_ratios(numerator: float, **denominators: float) -> dict[str, float]:
    """Divide `numerator` by each denominator. A ratio is undefined and omitted if that is 0."""
    return {name: numerator / value for name, value in denominators.items() if value}


def _standardize_image(image: Volume) -> Volume:
    context = Context(lambda _: image, lambda _: image, lambda _: image, "", budget_bytes=0)
    return Standardize().apply(image, context)
