"""The training plan, which combines the geometry, the network and the length of a run."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.config.schema import StrategyConfig
from pipeline.core.errors import format_names
from pipeline.core.geometry import Matrix, format_shape
from pipeline.core.units import format_bytes, round_to_significant_digits
from pipeline.data.alignment import find_thick_axis
from pipeline.data.case_index import CaseIndex
from pipeline.planning.architecture import plan_network
from pipeline.planning.budget import MIN_BATCH_SIZE, ComputeBudget, compute_learning_rate
from pipeline.planning.fingerprint import DatasetFingerprint
from pipeline.planning.network_specs import (
    CompactUNetSpec,
    DeepEncoderUNetSpec,
    DynUNetSpec,
    NetworkSpec,
    PlannedNetwork,
    SliceUNetSpec,
    UNetSpec,
)
from pipeline.planning.normalization import count_input_channels, has_arbitrary_target_scale
from pipeline.planning.regions import RegionPlan, plan_regions
from pipeline.planning.spacing import TargetGeometry, compute_median_grid
from pipeline.planning.speed import MeasuredSpeed, RecordedSpeed
from pipeline.strategies.member import Patient
from pipeline.strategies.patients import group_patients

VALIDATION_FRACTION = 0.2

# Cases are downsampled until the run samples this many times the voxels of one case, provided that
# the narrowest label retains the minimum width.
_MIN_SAMPLED_CASES, _MIN_SAMPLED_CASES_SLICEWISE, _MIN_LABEL_WIDTH_VOXELS = 300, 900, 4
_OVERFITTING_MIN_EPOCHS = 15
_MIN_TRAINING_STEPS = 100


@dataclass(frozen=True)
class TrainingPlan:
    """The training settings that follow from a dataset and a compute budget."""

    dataset: DatasetFingerprint
    budget: ComputeBudget
    speed_source: RecordedSpeed | MeasuredSpeed
    fold_count: int = 1
    """The number of members, each of which trains for the budget's time."""

    @property
    def run_name(self) -> str:
        return self.dataset.target.name

    @cached_property
    def case_index(self) -> CaseIndex:
        return CaseIndex({case: [self.dataset.store] for case in self.dataset.cases})

    @cached_property
    def patients(self) -> dict[str, Patient]:
        """The patient of each case, as training will infer it."""
        input_names = [group.name for group in self.dataset.inputs]
        return group_patients(StrategyConfig(), self.case_index, input_names).patients

    @property
    def validation_fraction(self) -> float:
        return 1 / self.fold_count if self.fold_count > 1 else VALIDATION_FRACTION

    @cached_property
    def geometry(self) -> TargetGeometry:
        """The geometry to train on. Synthesis is not downsampled, to preserve its resolution."""
        geometry = self._plan_geometry(self.dataset.is_segmentation and self.budget.is_short)
        # If downsampling has made the plane nearly as coarse as the slices, 3D is preferable.
        if geometry.is_slicewise and find_thick_axis(geometry.spacing) != geometry.slice_axis:
            return self._plan_geometry(prefers_slices=False)
        return geometry

    def _plan_geometry(self, prefers_slices: bool) -> TargetGeometry:
        budget = self.budget
        geometry = TargetGeometry.from_fingerprint(self.dataset, prefers_slices)
        pass_count = _MIN_SAMPLED_CASES_SLICEWISE if geometry.is_slicewise else _MIN_SAMPLED_CASES
        max_voxels = budget.target_steps * MIN_BATCH_SIZE * budget.patch_voxels / pass_count
        if not self.dataset.is_segmentation or geometry.shape.prod() <= max_voxels:
            return geometry
        max_spacing = self.dataset.compute_min_label_width() / _MIN_LABEL_WIDTH_VOXELS
        return geometry.increase_spacing(max_voxels, max_spacing)

    @cached_property
    def regions(self) -> RegionPlan:
        return plan_regions(self.dataset)

    @cached_property
    def network(self) -> PlannedNetwork:
        dataset, out_channels = self.dataset, self.dataset.target.channel_count
        if dataset.is_segmentation:
            out_channels = len(self.regions.labels_by_region) or 1 + len(dataset.labels)
        channel_counts = sum(map(count_input_channels, dataset.inputs)), out_channels
        spec_class, case_count = self._select_spec_class(), len(dataset.cases)
        return plan_network(spec_class, self.geometry, self.budget, channel_counts, case_count)

    def _select_spec_class(self) -> type[NetworkSpec]:
        if not self.dataset.is_segmentation:
            return UNetSpec
        if self.budget.is_short:
            return SliceUNetSpec if self.geometry.is_slicewise else CompactUNetSpec
        return DeepEncoderUNetSpec if self.budget.is_long else DynUNetSpec

    @cached_property
    def speed(self) -> RecordedSpeed:
        """The value of `--speed` that repeats this plan."""
        network_speed = self.speed_source.get_network_speed(self.network, self.patch_fraction)
        return RecordedSpeed(self.budget.hardware.flops_per_second, network_speed)

    @property
    def step_count(self) -> int:
        return self.budget.count_steps(self.network.step_flops, self.speed.network)

    @property
    def learning_rate(self) -> float:
        factor = self._select_spec_class().learning_rate_factor
        return round_to_significant_digits(factor * compute_learning_rate(self.step_count), 1)

    @property
    def patch_shape(self) -> list[int]:
        """The patch shape with all three axes."""
        extents = dict(zip(self.geometry.spatial_axes, self.network.patch_shape, strict=True))
        return [extents.get(axis, 1) for axis in range(3)]

    @property
    def patch_fraction(self) -> float:
        """The fraction of the median case that one patch covers."""
        case_shape = self.geometry.shape
        return float(np.minimum(self.patch_shape, case_shape).prod() / case_shape.prod())

    @property
    def effective_epochs(self) -> float:
        """The number of passes over the training cases that is equivalent to the run's patches."""
        case_count = len(self.dataset.cases) * (1 - self.validation_fraction)
        return self.step_count * self.network.batch_size * self.patch_fraction / case_count

    @property
    def may_overfit(self) -> bool:
        """Whether the run needs strong regularization, which otherwise only slows convergence.

        A slice-wise run always does, because most of its patches revisit the labeled slices.
        """
        return self.geometry.is_slicewise or self.effective_epochs >= _OVERFITTING_MIN_EPOCHS

    @property
    def is_augmented(self) -> bool:
        """Segmentation gains from light augmentation even in a few passes."""
        return self.dataset.is_segmentation or self.may_overfit

    @property
    def validation_cost_steps(self) -> float:
        """The duration of one validation, which has no backward pass, in training steps."""
        windows_per_case = np.ceil(self.geometry.shape / self.patch_shape).prod()
        window_count = windows_per_case * len(self.dataset.cases) * self.validation_fraction
        return float(window_count / self.network.batch_size / 3)

    @cached_property
    def summary_lines(self) -> list[str]:
        """The description of the plan that `init` prints and writes at the top of the config."""
        dataset, geometry, hardware = self.dataset, self.geometry, self.budget.hardware
        task_verb = "Segment" if dataset.is_segmentation else "Synthesize"
        input_names = " and ".join(group.name for group in dataset.inputs)
        target_text = dataset.target.name
        if regions := self.regions.labels_by_region:
            target_text += f" (regions: {format_names(regions)})"
        shape, spacing = compute_median_grid(dataset.inputs[0].grids)
        operations = "cropped and resampled" if geometry.should_crop else "resampled"
        lines = [
            f"{task_verb} {target_text} from {input_names}, with {len(dataset.cases)} "
            f"of the store's {len(dataset.store.cases)} cases.",
            f"The median case is {format_shape(shape.round())} voxels (z, y, x) of "
            f"{_format_spacing(spacing)} mm (x, y, z).",
            f"It is {operations} to {format_shape(geometry.shape.round())} voxels of "
            f"{_format_spacing(geometry.spacing)} mm.",
            f"On {hardware.name}: about {round_to_significant_digits(self.step_count, 2):,.0f} "
            f"steps, with {round_to_significant_digits(self.network.parameter_count, 2):,.0f} "
            f"parameters in {format_bytes(self.network.estimate_memory(hardware.use_autocast))}.",
            f"`init --speed {self.speed}` repeats this plan; the unit is GFLOP/s.",
        ]
        if self.fold_count > 1:
            total_minutes = self.fold_count * self.budget.seconds / 60
            lines.append(
                f"The time and the steps are per fold, so the {self.fold_count} folds train for "
                f"{round(total_minutes, 1):g} minutes in total."
            )
        return lines

    @cached_property
    def warnings(self) -> list[str]:
        """The warnings about the plan's limitations that `init` prints and writes."""
        dataset, target_name = self.dataset, self.dataset.target.name
        messages = list(self.regions.warnings)
        if self.step_count < _MIN_TRAINING_STEPS:
            messages.append(f"Note: {self.step_count} steps will not converge. Increase --time.")
        # `init` has rejected labels outside all inputs, but only the reference defines the grid.
        has_secondary_inputs = dataset.is_segmentation and len(dataset.inputs) > 1
        if has_secondary_inputs and (cases := dataset.find_cases_with_outside_labels()):
            messages.append(
                f"Note: {target_name} extends outside {dataset.inputs[0].name} in "
                f"{format_names(cases, 3)}. Training omits those voxels; they are false negatives."
            )
        if has_arbitrary_target_scale(dataset):
            messages.append(
                f"Note: the scale of {target_name} differs between cases, so predictions are "
                "z-scores, and are scored against each scan's z-scores."
            )
        return messages


def _format_spacing(spacing: Matrix) -> str:
    """Format a z, y, x spacing in the order x, y, z."""
    return format_shape([round_to_significant_digits(size_mm, 3) for size_mm in spacing[::-1]])
