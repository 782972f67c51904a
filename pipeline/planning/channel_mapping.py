"""The correspondence between the channels of a source model and those of its fine-tuned network."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline.core.errors import PipelineError
from pipeline.models.model_file import DatasetSignature
from pipeline.planning.fingerprint import DatasetFingerprint
from pipeline.planning.inherited_transforms import InheritedTransforms
from pipeline.planning.regions import RegionPlan


class OutputChannel(NamedTuple):
    """The meaning of one output channel of a segmentation network."""

    label: int | None
    """The label value, or None for a region."""
    name: str | None
    is_sigmoid: bool

    def __str__(self) -> str:
        return self.name or (f"label {self.label}" if self.label else "background")

    def is_equivalent(self, other: "OutputChannel") -> bool:
        """Compare the names. Labels are compared by value only if one of them has no name."""
        if self.is_sigmoid != other.is_sigmoid:
            return False
        if self.name and other.name and 0 not in (self.label, other.label):
            return _normalize_name(self.name) == _normalize_name(other.name)
        return self.label is not None and self.label == other.label


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


def list_model_outputs(model: DatasetSignature) -> list[OutputChannel]:
    """Return the output channels of a model. The list is empty for synthesis."""
    target, is_sigmoid = model.target, bool(model.target.region_matrix)
    if is_sigmoid and len(target.scoring.regions) == target.channels:
        return [OutputChannel(None, name, True) for name in target.scoring.regions]
    labels = target.output_labels
    if is_sigmoid:  # Each channel denotes the first class that activates it.
        columns = zip(*target.region_matrix, strict=True)
        labels = [labels[column.index(1)] if 1 in column else 0 for column in columns]
    return [OutputChannel(label, model.label_names.get(str(label)), is_sigmoid) for label in labels]


def list_dataset_outputs(
    dataset: DatasetFingerprint, regions: RegionPlan, model: DatasetSignature
) -> list[OutputChannel]:
    """Return the output channels for `dataset`. One label has one channel if it does in `model`."""
    if regions.labels_by_region:
        return [OutputChannel(None, name, True) for name in regions.labels_by_region]
    names = dataset.store.get_label_names(dataset.target.name)
    is_sigmoid = len(dataset.labels) == len(list_model_outputs(model)) == 1
    labels = dataset.labels if is_sigmoid else [0, *dataset.labels]
    return [OutputChannel(label, names.get(str(label)), is_sigmoid) for label in labels]


def inherit_regions(dataset: DatasetFingerprint, model: DatasetSignature) -> RegionPlan:
    """Return the model's regions if `dataset` has the labels that they consist of, or none."""
    regions = model.target.scoring.regions
    names = dataset.store.get_label_names(dataset.target.name)
    has_same_labels = set().union(*regions.values()) == set(dataset.labels) and all(
        OutputChannel(label, names.get(str(label)), False).is_equivalent(
            OutputChannel(label, model.label_names.get(str(label)), False)
        )
        for label in dataset.labels
    )
    return RegionPlan(regions if has_same_labels else {}, origin="from the model")


def map_outputs(
    outputs: Sequence[OutputChannel], model_outputs: Sequence[OutputChannel]
) -> list[int | None]:
    """Return the model's channel for each of `outputs`, or None for one that the model lacks."""
    indices = [
        next(
            (index for index, other in enumerate(model_outputs) if output.is_equivalent(other)),
            None,
        )
        for output in outputs
    ]
    # The background is the complement of the other labels, so it has no meaning of its own.
    has_common_label = any(
        output.label != 0 and index is not None
        for output, index in zip(outputs, indices, strict=True)
    )
    return indices if has_common_label else [None] * len(outputs)


def map_inputs(transforms: InheritedTransforms) -> list[list[int]]:
    """Return the model's input channels whose weights each input channel receives.

    Inputs that match by name have the weights of their counterpart. The other channels of both
    sides are paired in order, and the shorter list is repeated. No image channel of the model is
    discarded, so the activations of the first layer retain their scale.
    """
    sources = transforms.source.signature.dataset.sources
    counts, model_counts = _count_input_channels(transforms)
    model_indices, indices = _assign_indices(model_counts), _assign_indices(counts)
    entries: list[list[int]] = [[] for _ in range(sum(counts.values()))]

    def pair_channels(channels: Sequence[int], model_channels: Sequence[int]) -> None:
        for index in range(max(len(channels), len(model_channels)) if model_channels else 0):
            entries[channels[index % len(channels)]].append(
                model_channels[index % len(model_channels)]
            )

    for chain, model_chain in transforms.input_chains:
        if chain.group.name in transforms.matches:
            pair_channels(indices[chain.name], model_indices[model_chain.name])
    used_channels = {index for entry in entries for index in entry}
    unused_channels = [
        index
        for chain in transforms.source.input_chains
        for index in model_indices[chain.name]
        if index not in used_channels
    ]
    if new_channels := [index for index, entry in enumerate(entries) if not entry]:
        pair_channels(new_channels, unused_channels or sorted(used_channels))
    else:
        image_chains = (
            chain
            for chain in transforms.source.input_chains
            if sources[chain.source_group].role == "image"
        )
        image_channels = {index for chain in image_chains for index in model_indices[chain.name]}
        pair_channels(
            next(iter(indices.values())),
            [index for index in unused_channels if index in image_channels],
        )
    return [sorted(set(entry)) for entry in entries]


def expand_slices(entries: Sequence[Sequence[int]], slice_count: int) -> list[list[int]]:
    """Convert a mapping of channels to that of a 2.5D network, which has `slice_count` of each."""
    offsets = range(slice_count)
    return [
        [index * slice_count + offset for index in entry] for entry in entries for offset in offsets
    ]


def _count_input_channels(transforms: InheritedTransforms) -> tuple[dict[str, int], dict[str, int]]:
    """Return the channel count after each input chain, of the new config and of the model."""
    sources, counts, model_counts = transforms.source.signature.dataset.sources, {}, {}
    for entry in transforms.source.input_chains:
        class_counts = (item.config.arguments.get("num_classes") for item in entry.all_transforms)
        model_counts[entry.name] = next(
            filter(None, class_counts), sources[entry.source_group].channels
        )
    volumes = zip(transforms.input_chains, transforms.sample_inputs[0], strict=True)
    for (chain, model_chain), volume in volumes:
        counts[chain.name], group = volume.channels, chain.group
        if group.role == "image" and volume.channels != group.channel_count:
            if (
                expected_count := sources[model_chain.source_group].channels
            ) != group.channel_count:
                raise PipelineError(
                    f"{group.name} has {group.channel_count} channels; expected {expected_count}, "
                    "because the model's transforms compute other channels from them"
                )
            model_counts[model_chain.name] = volume.channels
    return counts, model_counts


def _assign_indices(counts: Mapping[str, int]) -> dict[str, range]:
    """Return the channel indices of each group in their concatenation."""
    stops = itertools.accumulate(counts.values())
    return {
        name: range(stop - counts[name], stop) for name, stop in zip(counts, stops, strict=True)
    }
