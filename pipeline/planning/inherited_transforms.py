"""The transform chains that present a store's groups as a source model expects them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.config.dataset_schema import SourceGroupConfig
from pipeline.config.fields import to_list, validate_section
from pipeline.core.errors import PipelineError, add_error_context
from pipeline.core.geometry import Grid
from pipeline.core.units import round_to_significant_digits
from pipeline.core.volume import Volume
from pipeline.data.alignment import SpacingRange, exceeds_spacing_tolerance
from pipeline.data.case import Case
from pipeline.data.chains import (
    TRANSFORM_MODULES,
    ConfiguredTransform,
    TransformChain,
    build_chains,
)
from pipeline.planning import normalization
from pipeline.planning.fingerprint import DatasetFingerprint, GroupFingerprint
from pipeline.planning.input_matching import (
    GROUP_ARGUMENTS,
    find_normalization_conflict,
    match_inputs,
)
from pipeline.planning.planned_chains import (
    PlannedChain,
    PlannedTransform,
    convert_transform_configs,
)
from pipeline.planning.source_model import SourceModel
from pipeline.runtime.resources import get_available_memory
from pipeline.transforms.intensity import StatisticsTransform
from pipeline.transforms.views import reorient_volume

_GEOMETRIC_MODULES = (
    "pipeline.transforms.spatial",
    "monai.transforms.spatial",
    "monai.transforms.croppad",
)
_ORIENTATION_NAMES = ("Canonical", "Orientation", "Orientationd")
_SAMPLE_CASE_COUNT = 9


@dataclass(frozen=True)
class InheritedTransforms:
    """Derives the chains of a fine-tuning config from those of its source model.

    The reference input always has the model's geometric transforms. A group also has the model's
    normalization, unless that was defined for another modality, role or channel count.
    """

    source: SourceModel
    dataset: DatasetFingerprint

    @cached_property
    def matches(self) -> dict[str, str]:
        return match_inputs(self.source, self.dataset)

    @cached_property
    def model_groups(self) -> dict[str, str]:
        """The model's input group that corresponds to each input, by name or else by position."""
        groups = list(dict.fromkeys(chain.source_group for chain in self.source.input_chains))
        other_groups = [group for group in groups if group not in self.matches.values()]
        candidates = itertools.cycle(other_groups or groups)
        names = (group.name for group in self.dataset.inputs)
        return {name: self.matches.get(name) or next(candidates) for name in names}

    @cached_property
    def input_chains(self) -> list[tuple[PlannedChain, TransformChain]]:
        """Each input chain, with the model's chain that it is derived from."""
        return [
            (self._plan_input(name, group, model_chain), model_chain)
            for name, group, model_chain in self._destinations
        ]

    @cached_property
    def warnings(self) -> list[str]:
        return [
            f"Note: {group.name} is not normalized like the model's input, because {conflict}."
            for group in self.dataset.inputs
            if (conflict := self._find_conflict(group, self.model_groups[group.name]))
        ]

    @cached_property
    def target_chain(self) -> TransformChain | None:
        """The model's target chain, if the model already synthesizes the target of the dataset."""
        target, model_target = self.dataset.target, self.source.signature.dataset.target
        chain = self.source.chains[model_target.group]
        if self.dataset.is_segmentation or model_target.output_labels:
            return None
        is_same_group = (
            chain.source_group == target.name and model_target.channels == target.channel_count
        )
        # A fixed scale cannot represent a target whose scale differs between the cases.
        has_valid_scale = (
            model_target.scoring.is_standardized
            or not normalization.has_arbitrary_target_scale(self.dataset)
        )
        return chain if is_same_group and has_valid_scale else None

    def plan_target(self, label_mapping: Mapping[int, int]) -> PlannedChain:
        """Return the target's chain. `label_mapping` merges labels of a segmentation."""
        group = self.dataset.target
        if chain := self.target_chain:
            entries = [
                entry for entry in self._copy_transforms(chain.transforms) if not entry.is_geometric
            ]
            return PlannedChain(
                group.name,
                group,
                self._align(group, entries),
                self._copy_transforms(chain.patch_transforms),
            )
        entries = convert_transform_configs(normalization.plan_target_transforms(self.dataset))
        if label_mapping:
            entries.append(PlannedTransform("RemapLabel", {"mapping": label_mapping}))
        return PlannedChain(group.name, group, self._align(group, entries))

    @property
    def alignment(self) -> PlannedTransform:
        """The transform that resamples a group to the grid of the first input."""
        return PlannedTransform("Resample", {"like": self._destinations[0][0]}, is_geometric=True)

    @cached_property
    def sample_inputs(self) -> list[list[Volume]]:
        """The transformed inputs of a few cases, for their grids and channel counts."""
        groups: dict[str, Any] = {}
        for chain, _ in self.input_chains:
            # A transform that needs fitting is a planned normalization, and preserves the grid.
            entries = [
                entry for entry in chain.transforms if entry.arguments.get("scope") != "dataset"
            ]
            section = {"transforms": [{entry.name: entry.arguments} for entry in entries]}
            groups.setdefault(chain.group.name, {})[chain.name] = section
        configs = {
            name: validate_section(SourceGroupConfig, {"groups_dest": groups[name]})
            for name in groups
        }
        chains, cases = build_chains(configs, self.source.resolver), self.dataset.cases
        samples, budget_bytes = [], get_available_memory()[0] // 2
        for name in cases[:: -(-len(cases) // _SAMPLE_CASE_COUNT)]:
            case = Case(name, chains, partial(self.dataset.store.get_volume, name), budget_bytes)
            with add_error_context(f"case {name}"):
                samples.append([case.get_output(chain_name) for chain_name in chains])
        return samples

    @cached_property
    def _destinations(self) -> list[tuple[str, GroupFingerprint, TransformChain]]:
        """The name, the source group and the model's chain of each input chain."""
        destinations = []
        for group in self.dataset.inputs:
            model_group = self.model_groups[group.name]
            chains = [
                chain for chain in self.source.input_chains if chain.source_group == model_group
            ]
            if len(chains) == 1 or self._find_conflict(group, model_group):
                destinations.append((group.name, group, chains[0]))
            else:
                destinations += [(f"{group.name}_{chain.name}", group, chain) for chain in chains]
        return destinations

    def _plan_input(
        self, name: str, group: GroupFingerprint, chain: TransformChain
    ) -> PlannedChain:
        is_reference = name == self._destinations[0][0]
        was_reference = chain is self.source.input_chains[0]
        if self._find_conflict(group, chain.source_group):
            entries = convert_transform_configs(
                normalization.plan_input_transforms(group, self.dataset)
            )
            patch_entries = []
        else:
            entries = self._copy_transforms(chain.transforms)
            patch_entries = self._copy_transforms(chain.patch_transforms)
            if is_reference and was_reference:
                return PlannedChain(name, group, self._reference_transforms, patch_entries)
            if not (is_reference or was_reference or self._repeats_geometry(group)):
                both_chains = (*entries, *self._reference_transforms)
                if not any("like" in entry.arguments for entry in both_chains):
                    entries.append(self.alignment)
                return PlannedChain(name, group, entries, patch_entries)
        entries = [entry for entry in entries if not entry.is_geometric]
        entries = self._add_geometry(entries) if is_reference else self._align(group, entries)
        return PlannedChain(name, group, entries, patch_entries)

    @cached_property
    def _reference_transforms(self) -> list[PlannedTransform]:
        """The model's first chain, with the orientation and spacing that `predict` adds."""
        chain, signature = self.source.input_chains[0], self.source.signature.dataset
        entries = self._copy_transforms(chain.transforms)
        geometric_names = {entry.name for entry in entries if entry.is_geometric}
        volumes: Sequence[Volume] = self.dataset.inputs[0].volumes
        orientations = signature.sources[chain.source_group].orientations
        is_oriented = any(name.endswith(_ORIENTATION_NAMES) for name in geometric_names)
        if len(orientations) == 1 and not is_oriented:
            arguments = {"orientation": orientations[0]}
            entries.insert(
                0, PlannedTransform("Canonical", arguments, "the model's orientation", True)
            )
            volumes = [reorient_volume(volume, orientations[0]) for volume in volumes]
        is_3d = all(1 not in volume.grid.shape for volume in volumes)
        if signature.spacings and is_3d and geometric_names <= {"Crop", "Padding", "Flip"}:
            minimum, maximum = np.array(signature.spacings)
            spacing_range = SpacingRange(minimum, maximum, signature.patch)
            factors = np.array([spacing_range.compute_factors(volume.grid) for volume in volumes])
            if exceeds_spacing_tolerance(np.median(factors, axis=0)):
                spacing = np.median(factors * [volume.grid.spacing for volume in volumes], axis=0)
                spacing[(factors == 1).all(axis=0)] = 0
                values = [
                    round_to_significant_digits(float(size), 4) if size else 0
                    for size in spacing[::-1]
                ]
                entries.append(
                    PlannedTransform("Resample", {"spacing": values}, "the model's spacing", True)
                )
        return entries

    def _add_geometry(self, entries: Sequence[PlannedTransform]) -> list[PlannedTransform]:
        """Return the reference's chain, with `entries` in place of its normalization."""
        chain = self._reference_transforms
        index = next((index for index, entry in enumerate(chain) if not entry.is_geometric), 0)
        return [*chain[:index], *entries, *(entry for entry in chain[index:] if entry.is_geometric)]

    def _align(
        self, group: GroupFingerprint, entries: Sequence[PlannedTransform]
    ) -> list[PlannedTransform]:
        """Return `entries` with the transforms that give `group` the reference's grid."""
        if self._repeats_geometry(group):
            return self._add_geometry(entries)
        return [self.alignment, *entries] if group.role == "label" else [*entries, self.alignment]

    def _repeats_geometry(self, group: GroupFingerprint) -> bool:
        """Return whether `group` needs the reference's resampling to select the same slices."""
        has_rule = any("align" in entry.arguments for entry in self._reference_transforms)
        return has_rule and all(
            map(Grid.has_same_voxels, group.grids, self.dataset.inputs[0].grids)
        )

    def _find_conflict(self, group: GroupFingerprint, model_group: str) -> str | None:
        return find_normalization_conflict(self.source, self.dataset, group, model_group)

    def _copy_transforms(self, entries: Sequence[ConfiguredTransform]) -> list[PlannedTransform]:
        """Return the model's `entries` with the group names of the dataset."""
        transforms = []
        for entry in entries:
            arguments = {
                key: self._rename_groups(key, value) if key in GROUP_ARGUMENTS and value else value
                for key, value in entry.config.arguments.items()
                if not _is_default_argument(entry, key, value)
            }
            factory = self.source.resolver.resolve_classpath(entry.config.name, TRANSFORM_MODULES)
            is_geometric = factory.__module__.startswith(_GEOMETRIC_MODULES)
            transforms.append(PlannedTransform(entry.config.name, arguments, "", is_geometric))
        return transforms

    def _rename_groups(self, key: str, value: Any) -> Any:
        """Translate an argument that names one or more groups of the model."""
        if key == "like":
            names = [name for name, _, chain in self._destinations if chain.name == value]
            if names or value in self.source.chains:
                return [*names, self._destinations[0][0]][0]
        if not all(isinstance(name, str) for name in to_list(value)):
            return value
        names_by_group = {chain.name: chain.source_group for chain in self.source.input_chains}
        names = []
        for name in to_list(value):
            model_group = names_by_group.get(name, name)
            if model_group in names_by_group.values():
                counterparts = [new for new, old in self.model_groups.items() if old == model_group]
                names += counterparts or [self.dataset.inputs[0].name]
            elif all(name in self.dataset.store.list_groups(case) for case in self.dataset.cases):
                names.append(name)
            else:
                raise PipelineError(
                    f"{self.source.path}: the model's transforms read the group '{name}', which "
                    "not every case of the store has"
                )
        return list(dict.fromkeys(names)) if isinstance(value, list) else names[0]


def _is_default_argument(entry: ConfiguredTransform, key: str, value: Any) -> bool:
    """Return whether an argument of a built-in normalization only repeats its default value."""
    transform_class = type(entry.transform)
    return (
        issubclass(transform_class, StatisticsTransform)
        and getattr(transform_class, key, ...) == value
    )
