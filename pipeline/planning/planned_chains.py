"""The transform chains of a fine-tuning plan, and their form in its config."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.config.yaml_text import CommentedValue
from pipeline.planning.fingerprint import GroupFingerprint
from pipeline.planning.normalization import TransformConfigs


class PlannedTransform(NamedTuple):
    """An entry of a planned transform chain."""

    name: str
    arguments: Mapping[str, Any]
    comment: str = ""
    is_geometric: bool = False


class PlannedChain(NamedTuple):
    """A destination group of the new config."""

    name: str
    group: GroupFingerprint
    transforms: Sequence[PlannedTransform]
    patch_transforms: Sequence[PlannedTransform] = ()

    def format_section(self, is_input: bool) -> dict[str, Any]:
        """Return the entry of `groups_dest`."""
        section = {"is_input": is_input, "transforms": _format_transforms(self.transforms)}
        if self.patch_transforms:
            section["patch_transforms"] = _format_transforms(self.patch_transforms)
        return section


def _format_transforms(entries: Sequence[PlannedTransform]) -> Any:
    """Return a commented mapping or, if a transform is repeated, a list."""
    transforms = {entry.name: CommentedValue(entry.arguments, entry.comment) for entry in entries}
    if len(transforms) == len(entries):
        return transforms
    return [{entry.name: entry.arguments} for entry in entries]


def convert_transform_configs(configs: TransformConfigs) -> list[PlannedTransform]:
    """Return the entries of a planned normalization, without those that are only a comment."""
    return [
        PlannedTransform(name, *config)
        for name, config in configs.items()
        if config.value is not ...
    ]
