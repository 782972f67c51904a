"""Instantiation of the transform chains and augmentation lists of a config.

Training and prediction use the same chains.
"""

__lazy_modules__ = ["pipeline.augment.adapter", "pipeline.transforms.adapters.adapter"]

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.augment.adapter import adapt_random_transform
from pipeline.augment.base import Augmentation
from pipeline.config.dataset_schema import DatasetConfig, DestinationGroupConfig, SourceGroupConfigs
from pipeline.config.fields import ComponentConfig, to_list
from pipeline.config.instantiation import ClassResolver, instantiate_component, validate_arguments
from pipeline.core.errors import ErrorCollector, PipelineError, add_error_context, suggest_name
from pipeline.core.volume import Volume
from pipeline.transforms import Context, Transform
from pipeline.transforms.adapters.adapter import adapt_transform
from pipeline.transforms.intensity import StatisticsTransform
from pipeline.transforms.versions import Versions, get_format_1_digest, get_versions

TRANSFORM_MODULES = ("pipeline.transforms", "monai.transforms")
_AUGMENTATION_MODULES = ("pipeline.augment", "monai.transforms")
_ADAPTER_KEYS = ("halo", "inverse")


@dataclass(frozen=True)
class ConfiguredTransform:
    """An instantiated transform, with the config entry that defines it."""

    config_key: str
    """The dotted key of the entry, for error messages."""
    config: ComponentConfig
    transform: Transform
    versions: Versions
    format_1_digest: str | None
    """The source digest that format 1 keys have instead of `versions`, or None if outdated."""

    @staticmethod
    def from_config(
        key: str, config: ComponentConfig, group_names: Sequence[str], resolver: ClassResolver
    ) -> "ConfiguredTransform":
        """Instantiate `config` for the chain with the destination and source `group_names`."""
        with add_error_context(key):
            factory = resolver.resolve_classpath(config.name, TRANSFORM_MODULES)
            if isinstance(factory, type) and issubclass(factory, Transform):
                transform = instantiate_component(resolver, factory, config.arguments)
            else:
                bind_arguments = partial(_bind_arguments, resolver)
                transform = adapt_transform(factory, config.arguments, group_names, bind_arguments)
        versions, digest = get_versions(factory), get_format_1_digest(factory)
        return ConfiguredTransform(key, config, transform, versions, digest)

    @property
    def is_lazy(self) -> bool:
        """Whether the transform only records parameters for a later transform of its type."""
        return getattr(self.transform, "lazy", False)

    def apply(self, volume: Volume, context: Context) -> Volume:
        with add_error_context(self.config_key):
            return self.transform.apply(volume, context)


@dataclass(frozen=True)
class TransformChain:
    """The transforms that compute one destination group from one source group."""

    name: str
    """The name of the destination group."""
    source_group: str
    is_input: bool
    transforms: tuple[ConfiguredTransform, ...]
    patch_transforms: tuple[ConfiguredTransform, ...]
    code_digest: str = ""
    """A digest of the local files that any chain imports."""
    config_directory: Path = Path()

    @property
    def all_transforms(self) -> tuple[ConfiguredTransform, ...]:
        return self.transforms + self.patch_transforms

    def count_transforms_before(self, transform_name: str | None) -> int:
        """Return the index of `transform_name` in `transforms`, or their count if it is absent."""
        transform_names = [entry.config.name for entry in self.transforms]
        return [*transform_names, transform_name].index(transform_name)

    def invert_prediction(self, prediction: Volume) -> Volume:
        """Map the values of `prediction` back to the units of the source group."""
        keyed_transforms = []
        lazy_transforms: dict[type, Any] = {}
        for entry in self.all_transforms:
            transform = entry.transform
            if entry.is_lazy:
                lazy_transforms[type(transform)] = transform
            elif isinstance(transform, StatisticsTransform) and transform.uses_lazy_parameters:
                lazy_transform = lazy_transforms.get(type(transform), transform)
                transform = transform.copy_with_parameters(lazy_transform)
            keyed_transforms.append((entry.config_key, transform))
        for config_key, transform in reversed(keyed_transforms):
            with add_error_context(config_key):
                prediction = transform.undo(prediction)
        return prediction

    def map_labels(self, labels: Sequence[int], patch_only: bool = False) -> list[int]:
        """Return `labels` after all transforms or, with `patch_only`, after `patch_transforms`."""
        label_values = np.array(labels, np.int64)
        for entry in self.patch_transforms if patch_only else self.all_transforms:
            label_values = entry.transform.relabel(label_values)
        return [int(label) for label in label_values]


TransformChains = Mapping[str, TransformChain]
"""Transform chains by destination group."""


def build_chains(group_configs: SourceGroupConfigs, resolver: ClassResolver) -> TransformChains:
    """Instantiate and validate the transform chains of a config.

    Args:
        group_configs: The `Trainer.Dataset.groups_src` section.
        resolver: Resolves the class paths of the transforms.

    Raises:
        PipelineError: If a transform is unknown, has invalid arguments, or would have no effect.
    """
    chains, errors = [], ErrorCollector()
    for source_group, source_config in group_configs.items():
        for name, config in source_config.groups_dest.items():
            with errors.collect():
                chains.append(_build_chain(name, source_group, config, resolver))
    errors.raise_errors()
    _check_dictionary_keys(chains)
    code_digest = hashlib.sha256(repr(resolver.read_local_sources()).encode()).hexdigest()
    return {
        chain.name: replace(chain, code_digest=code_digest, config_directory=resolver.directory)
        for chain in chains
    }


def serialize_chains(chains: TransformChains) -> dict[str, Any]:
    """Return the `groups_src` section from which `build_chains` would build `chains`."""
    groups: dict[str, Any] = {}
    for chain in chains.values():
        groups.setdefault(chain.source_group, {"groups_dest": {}})["groups_dest"][chain.name] = {
            "is_input": chain.is_input,
            "transforms": [entry.config.to_dict() for entry in chain.transforms],
            "patch_transforms": [entry.config.to_dict() for entry in chain.patch_transforms],
        }
    return groups


def get_input_names(chains: TransformChains) -> list[str]:
    """Return the destination groups that are inputs of the network."""
    return [chain.name for chain in chains.values() if chain.is_input]


def _bind_arguments(resolver: ClassResolver, factory: Any, arguments: Mapping[str, Any]) -> Any:
    """Instantiate a class, or bind all but the first parameter of a function."""
    if isinstance(factory, type):
        return instantiate_component(resolver, factory, arguments, sibling_keys=_ADAPTER_KEYS)
    return partial(factory, **validate_arguments(resolver, factory, arguments, 1, _ADAPTER_KEYS))


def _build_chain(
    chain_name: str, source_group: str, config: DestinationGroupConfig, resolver: ClassResolver
) -> TransformChain:
    errors, group_names = ErrorCollector(), (chain_name, source_group)

    def build_section(section: str) -> Iterator[ConfiguredTransform]:
        key = f"Trainer.Dataset.groups_src.{source_group}.groups_dest.{chain_name}.{section}"
        for entry in getattr(config, section):
            with errors.collect():
                entry_key = f"{key}.{entry.name}"
                yield ConfiguredTransform.from_config(entry_key, entry, group_names, resolver)

    transforms = tuple(build_section("transforms"))
    patch_transforms = tuple(build_section("patch_transforms"))
    errors.raise_errors()
    for index, entry in enumerate(entries := transforms + patch_transforms):
        if entry.is_lazy and not any(
            type(transform) is type(entry.transform)
            for transform in (later_entry.transform for later_entry in entries[index + 1 :])
            if isinstance(transform, StatisticsTransform) and transform.uses_lazy_parameters
        ):
            raise PipelineError(
                f"{entry.config_key}: `lazy` only records statistics, and no later transform uses "
                "them. Repeat this transform, without values, mask or scope, where it should apply."
            )
        if entry.transform.needs_fit and index >= len(transforms):
            raise PipelineError(
                f"{entry.config_key}: a transform that needs fitting must be in `transforms`"
            )
    return TransformChain(chain_name, source_group, config.is_input, transforms, patch_transforms)


def _check_dictionary_keys(chains: Sequence[TransformChain]) -> None:
    """Validate `keys`, given that a dictionary transform changes only the group of its chain."""
    transform_names: dict[str, set[str]] = {}
    for chain in chains:
        for group in (chain.name, chain.source_group):
            entry_names = (entry.config.name for entry in chain.all_transforms)
            transform_names.setdefault(group, set()).update(entry_names)
    for entry in (entry for chain in chains for entry in chain.all_transforms):
        with add_error_context(f"{entry.config_key}: keys"):
            for key in map(str, to_list(entry.config.arguments.get("keys", []))):
                if key not in transform_names:
                    raise PipelineError(f"no group '{key}'. {suggest_name(key, transform_names)}")
                if entry.config.name not in transform_names[key]:
                    raise PipelineError(
                        f"{key} would not be changed. Add {entry.config.name} to its chain."
                    )


@dataclass(frozen=True)
class AugmentationLists:
    """The instantiated `Trainer.Dataset.augmentations`, arranged for each sampling mode."""

    random_sampling: Sequence[Augmentation] = ()
    """The augmentations of a randomly sampled patch: those of all lists."""
    grid_passes: Sequence[Sequence[Augmentation]] = ((),)
    """The augmentations of each pass over a grid of patches. The first pass has none."""

    @staticmethod
    def from_config(
        config: DatasetConfig, chains: TransformChains, resolver: ClassResolver
    ) -> "AugmentationLists":
        """Instantiate `config.augmentations`, which may refer to the groups of `chains`."""
        random_sampling: list[Augmentation] = []
        grid_passes: list[Sequence[Augmentation]] = [()]
        errors = ErrorCollector()
        for name, list_config in config.augmentations.items():
            key, augmentations = f"Trainer.Dataset.augmentations.{name}.data_augmentations", []
            for entry in list_config.data_augmentations:
                with errors.collect(f"{key}.{entry.name}"):
                    augmentations.append(_build_augmentation(entry, list(chains), resolver))
            random_sampling += augmentations
            grid_passes += [augmentations] * list_config.nb
        errors.raise_errors()
        return AugmentationLists(random_sampling, grid_passes)

    def check_intensity_groups(self, volumes: Mapping[str, Volume]) -> None:
        """Raise if an intensity augmentation names one of the label maps in `volumes`."""
        label_groups = {group for group, volume in volumes.items() if volume.role == "label"}
        for augmentation in self.random_sampling:
            if conflicts := label_groups.intersection(getattr(augmentation, "groups", None) or ()):
                raise PipelineError(
                    f"Trainer.Dataset.augmentations: {conflicts.pop()} is a label map, which "
                    "intensity augmentations do not change. Remove it from `groups` or `keys`."
                )


def _build_augmentation(
    config: ComponentConfig, groups: Sequence[str], resolver: ClassResolver
) -> Augmentation:
    factory = resolver.resolve_classpath(config.name, _AUGMENTATION_MODULES)
    if not (isinstance(factory, type) and issubclass(factory, Augmentation)):
        create_instance = partial(instantiate_component, resolver)
        return adapt_random_transform(factory, config.arguments, groups, create_instance)
    augmentation: Augmentation = instantiate_component(resolver, factory, config.arguments)
    for name in getattr(augmentation, "groups", None) or ():
        if name not in groups:
            raise PipelineError(f"groups: there is no group '{name}'. {suggest_name(name, groups)}")
    return augmentation
