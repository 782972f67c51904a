"""The plan of a run that starts from a trained model, and so inherits its network and geometry."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.core.geometry import compute_orientation
from pipeline.core.units import format_bytes, round_to_significant_digits
from pipeline.data.patches import get_singleton_axes
from pipeline.models.channels import ChannelKind, find_channel_argument
from pipeline.planning import channel_mapping
from pipeline.planning.architecture import compute_max_batch_size
from pipeline.planning.budget import MIN_BATCH_SIZE, compute_learning_rate
from pipeline.planning.channel_mapping import OutputChannel
from pipeline.planning.inherited_transforms import InheritedTransforms
from pipeline.planning.network_specs import PretrainedSpec, SliceUNetSpec, UNetSpec
from pipeline.planning.plan import VALIDATION_FRACTION, TrainingPlan
from pipeline.planning.regions import RegionPlan, plan_regions
from pipeline.planning.source_model import SourceModel, measure_network_cost
from pipeline.planning.spacing import TargetGeometry
from pipeline.strategies.member import Study
from pipeline.strategies.patients import find_training_cases

# These multiply the learning rate for random weights. A new output channel needs the higher one.
_LEARNING_RATE_FACTOR, _NEW_OUTPUT_LEARNING_RATE_FACTOR = 0.2, 0.4


@dataclass(frozen=True, kw_only=True)
class FineTuningPlan(TrainingPlan):
    """The training settings that follow from a source model, a dataset and a compute budget."""

    source: SourceModel

    @property
    def run_name(self) -> str:
        """A name other than that of the source's run, which training would replace."""
        stem = f"{self.dataset.target.name}_fine_tuned"
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in self.source.path.resolve().parts)

    @cached_property
    def transforms(self) -> InheritedTransforms:
        return InheritedTransforms(self.source, self.dataset)

    @cached_property
    def geometry(self) -> TargetGeometry:
        grids = [volumes[0].grid for volumes in self.transforms.sample_inputs]
        shape = np.median([grid.shape for grid in grids], axis=0)
        spacing = np.median([grid.spacing for grid in grids], axis=0)
        patch = self.source.signature.dataset.patch
        singleton_axes = get_singleton_axes(patch)
        if any(
            length > 1 == extent for length, extent in zip(patch.patch_size, shape, strict=True)
        ):
            raise PipelineError(
                f"{self.source.path} has the patch size {patch.patch_size}, but the median case of "
                f"{self.dataset.inputs[0].name} has the shape {shape.astype(int).tolist()} after "
                "the model's transforms. A 2D image cannot train a network on its missing axis."
            )
        orientations = set(map(compute_orientation, grids))
        return TargetGeometry(
            orientation=orientations.pop() if len(orientations) == 1 else None,
            should_crop=any(
                entry.name == "Crop" for entry in self.transforms.input_chains[0][0].transforms
            ),
            spacing_statistics=[],
            spacing_factor=np.ones(3),
            base_spacing=spacing,
            extent=np.where(shape > 1, shape * spacing, 0),
            slice_axis=next((axis for axis in singleton_axes if shape[axis] > 1), None),
        )

    @property
    def patch_shape(self) -> list[int]:
        """The model's patch size, with the first case's extent for an axis whose size is 0."""
        patch_size = self.source.signature.dataset.patch.patch_size
        shape = self.transforms.sample_inputs[0][0].grid.shape
        return [length or extent for length, extent in zip(patch_size, shape, strict=True)]

    @cached_property
    def regions(self) -> RegionPlan:
        regions = plan_regions(self.dataset)
        if regions.labels_by_region or not self.dataset.is_segmentation:
            return regions
        inherited_regions = channel_mapping.inherit_regions(
            self.dataset, self.source.signature.dataset
        )
        return inherited_regions if inherited_regions.labels_by_region else regions

    @cached_property
    def outputs(self) -> list[OutputChannel]:
        """The output channels of a segmentation. The list is empty for synthesis."""
        if not self.dataset.is_segmentation:
            return []
        return channel_mapping.list_dataset_outputs(
            self.dataset, self.regions, self.source.signature.dataset
        )

    @cached_property
    def output_mapping(self) -> list[int | None] | None:
        """The value of `initial_output_channels`, or None if the model's head is unchanged."""
        model = self.source.signature.dataset
        if self.transforms.target_chain:
            return None
        if not self.dataset.is_segmentation:
            return [None] * self.dataset.target.channel_count
        indices = channel_mapping.map_outputs(
            self.outputs, channel_mapping.list_model_outputs(model)
        )
        return None if indices == list(range(model.target.channels)) else indices

    @cached_property
    def input_mapping(self) -> list[list[int]] | None:
        """The value of `initial_input_channels`, or None if the input weights are unchanged."""
        entries, signature = channel_mapping.map_inputs(self.transforms), self.source.signature
        is_identity = entries == [[index] for index in range(len(entries))]
        if is_identity and len(self.transforms.input_chains) >= len(self.source.input_chains):
            return None
        patches = filter(None, (signature.dataset.patch, signature.model.patch))
        return channel_mapping.expand_slices(
            entries, math.prod(1 + patch.extend_slice for patch in patches)
        )

    @cached_property
    def network(self) -> PretrainedSpec:
        source, patch = self.source, self.source.signature.dataset.patch
        arguments = self._build_arguments()
        singleton_axes = get_singleton_axes(patch)
        patch_shape = tuple(
            length for axis, length in enumerate(self.patch_shape) if axis not in singleton_axes
        )
        channel_counts = [
            (1 + patch.extend_slice) * volume.channels
            for volume in self.transforms.sample_inputs[0]
        ]
        build_network = partial(source.build_network, arguments)
        cost = measure_network_cost(
            build_network, [(count, *patch_shape) for count in channel_counts]
        )
        spec = PretrainedSpec(
            source.signature.model.classpath,
            arguments,
            patch_shape,
            channel_counts,
            len(self.outputs) or self.dataset.target.channel_count,
            self.dataset.is_segmentation,
            cost,
            build_network,
            foreground_fraction=patch.foreground or PretrainedSpec.foreground_fraction,
        )
        return self._select_batch_size(spec)

    def _build_arguments(self) -> dict[str, Any]:
        """Return the model's arguments with the new channel counts."""
        source, arguments = self.source, self.source.arguments
        mappings: dict[ChannelKind, list[Any] | None] = {
            "input": self.input_mapping,
            "output": self.output_mapping,
        }
        for kind, mapping in mappings.items():
            if mapping is not None:
                with add_error_context(str(source.path)):
                    name, _ = find_channel_argument(source.factory, arguments, kind)
                arguments[name] = len(mapping)
        return arguments

    def _select_batch_size(self, spec: PretrainedSpec) -> PretrainedSpec:
        """Return `spec` with the largest batch that the budget's step and the memory allow."""
        hardware, step_flops = self.budget.hardware, self.budget.step_flops
        min_size = MIN_BATCH_SIZE
        if len(spec.patch_shape) == 2 and self.budget.is_short:
            step_flops *= SliceUNetSpec.step_flops_factor
            min_size = SliceUNetSpec.batch_size if spec.cost.has_batch_norm else min_size
        patch_count = len(self.dataset.cases) / self.patch_fraction
        batch_size = max(
            min_size, min(compute_max_batch_size(patch_count), int(step_flops / spec.step_flops))
        )
        if 0 in self.source.signature.dataset.patch.patch_size:
            batch_size = 1  # Full cases differ in shape.
        for size in range(batch_size, 0, -1):
            candidate = replace(spec, batch_size=size)
            if candidate.estimate_memory(hardware.use_autocast) <= hardware.memory_bytes:
                return candidate
        min_memory = format_bytes(spec.estimate_memory(hardware.use_autocast))
        raise PipelineError(
            f"not enough memory on {hardware.name}: one patch of {self.source.path} needs "
            f"{min_memory}, and {format_bytes(hardware.memory_bytes)} are available to the network"
        )

    @property
    def learning_rate(self) -> float:
        has_new_output = None in (self.output_mapping or ())
        factor = _NEW_OUTPUT_LEARNING_RATE_FACTOR if has_new_output else _LEARNING_RATE_FACTOR
        factor *= 1 if self.dataset.is_segmentation else UNetSpec.learning_rate_factor
        return round_to_significant_digits(factor * compute_learning_rate(self.step_count), 1)

    @cached_property
    def training_keys(self) -> set[str]:
        """The keys of the cases that trained the members from which the run starts."""
        dataset = self.source.signature.dataset
        if len(dataset.training_keys) == self.fold_count:  # Each fold has its own member.
            return dataset.collect_training_keys()
        return set(dataset.training_keys[0])

    @cached_property
    def seen_cases(self) -> set[str]:
        """The cases whose scan or patient the model was trained on."""
        rule = self.source.signature.dataset.patient_rule
        groups = [group.name for group in self.dataset.inputs]
        cases = find_training_cases(
            self.case_index, rule, groups, self.training_keys, self.dataset.cases
        )
        return {related_case for case in cases for related_case in self.patients[case]}

    @cached_property
    def unseen_validation_cases(self) -> list[str]:
        """The cases to hold out if the model was trained on some others: none of those."""
        study = Study(self.dataset.cases, self.patients, {}, np.random.default_rng(0))
        patients = study.shuffle_patients(set(study.cases) - self.seen_cases)
        patient_count = max(1, round(VALIDATION_FRACTION * len(set(self.patients.values()))))
        return sorted(case for patient in patients[:patient_count] for case in patient)

    @cached_property
    def summary_lines(self) -> list[str]:
        task_line, *lines = super().summary_lines
        member_count, source_text = len(self.source.model.states), self.source.path.name
        if member_count > 1:
            is_paired = member_count == self.fold_count
            source_text = f"{'each member' if is_paired else 'member 0'} of {source_text}"
        return [
            task_line,
            f"Fine-tune {source_text}, with its {self.network.class_name} and its preprocessing.",
            *self._describe_inputs(),
            self._describe_outputs(),
            *lines,
        ]

    def _describe_inputs(self) -> list[str]:
        pairs = self.transforms.model_groups.items()
        lines = []
        if renamed_groups := [f"{name} for {group}" for name, group in pairs if name != group]:
            lines.append(f"The inputs replace those of the model: {format_names(renamed_groups)}.")
        if self.input_mapping:
            lines.append(
                "The input channels differ, so the model's input weights are redistributed."
            )
        return lines

    def _describe_outputs(self) -> str:
        if (indices := self.output_mapping) is None:
            return "The model predicts the same target, so its head is retained."
        if all(index is None for index in indices):
            model_outputs = channel_mapping.list_model_outputs(self.source.signature.dataset)
            description = format_names(model_outputs) if model_outputs else "another target"
            return f"The head is new, because the model predicts {description}."
        pairs = list(zip(self.outputs, indices, strict=True))
        retained_names = format_names(output for output, index in pairs if index is not None)
        new_names = [output for output, index in pairs if index is None]
        return f"The head retains {retained_names}" + (
            f", and is new for {format_names(new_names)}." if new_names else "."
        )

    @cached_property
    def warnings(self) -> list[str]:
        messages = [*super().warnings, *self.transforms.warnings]
        model_outputs = channel_mapping.list_model_outputs(self.source.signature.dataset)
        has_names = [
            any(output.name for output in outputs if output.label != 0)
            for outputs in (self.outputs, model_outputs)
        ]
        if (
            self.outputs
            and model_outputs
            and has_names[0] != has_names[1]
            and any(self.output_mapping or [True])
        ):
            messages.append(
                f"Note: the {'model' if has_names[0] else 'store'} has no label names, so labels "
                "are matched by value. If they differ in meaning, edit initial_output_channels."
            )
        if not self.training_keys:
            messages.append(
                "Note: the model does not record its training cases. If the store has any of "
                "their patients, exclude those from `validation`, or the scores will be too high."
            )
        elif seen_cases := sorted(self.seen_cases):
            consequence = "Validation uses only other patients."
            if self.fold_count > 1:
                consequence = (
                    "A fold is scored only on patients that its initial weights have not seen."
                )
            elif not self.unseen_validation_cases:
                consequence = "No other patient remains, so there is no validation."
            elif len(seen_cases) + len(self.unseen_validation_cases) == len(self.dataset.cases):
                consequence = (
                    "All other cases are held out, so the run trains on no new case. To train on "
                    "some, remove them from `validation`."
                )
            messages.append(
                f"Note: the model was trained on the patients of {len(seen_cases)} cases "
                f"({format_names(seen_cases, 3)}). {consequence}"
            )
        return messages
