"""The correspondence between the groups of a store and the inputs of a source model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.config.fields import to_list
from pipeline.core.errors import format_names
from pipeline.data.chains import ConfiguredTransform
from pipeline.inference.input_names import get_training_modalities, infer_input_names
from pipeline.io.case_source import get_modality
from pipeline.io.store.store import Store
from pipeline.planning import normalization
from pipeline.planning.fingerprint import (
    DatasetFingerprint,
    GroupFingerprint,
    compute_dataset_fingerprint,
)
from pipeline.planning.source_model import SourceModel
from pipeline.transforms.intensity import StatisticsTransform

GROUP_ARGUMENTS = ("mask", "like", "keys", "source_key")
"""The arguments of transforms whose values are group names."""


def select_groups(
    store: Store, input_names: Sequence[str], target_name: str | None, source: SourceModel
) -> DatasetFingerprint:
    """Select the groups as without a model, but prefer its target and add its label-map inputs.

    The counterpart of the model's reference comes first, followed by its other inputs in order.
    """
    store_groups = {group for case in store.cases for group in store.list_groups(case)}
    model_target = source.chains[source.signature.dataset.target.group].source_group
    if not target_name and model_target in store_groups.difference(input_names):
        target_name = model_target
    dataset = compute_dataset_fingerprint(store, input_names, target_name)
    model_inputs = list(dict.fromkeys(chain.source_group for chain in source.input_chains))
    names = [group.name for group in dataset.inputs]
    if len(model_inputs) > 1:  # Inputs that match by position must not be reordered by their grid.
        specs, other_groups = source.signature.dataset.sources, store_groups - {dataset.target.name}
        label_maps = [
            name for name in model_inputs if specs[name].role == "label" and name in other_groups
        ]
        names = list(input_names or sorted({*names, *label_maps}))
        dataset = compute_dataset_fingerprint(store, names, dataset.target.name)
    groups = {group.name: group for group in dataset.inputs}
    matches = match_inputs(source, dataset)
    other_names = [name for name in names if name not in matches]
    references = [] if model_inputs[0] in matches.values() else other_names[:1]
    names = list(dict.fromkeys([*references, *matches, *other_names]))
    return replace(dataset, inputs=[groups[name] for name in names])


def match_inputs(source: SourceModel, dataset: DatasetFingerprint) -> dict[str, str]:
    """Return the model's input group for each input of `dataset` that has its name or modality."""
    specs, names = source.signature.dataset.sources, [group.name for group in dataset.inputs]
    model_groups = [chain.source_group for chain in source.input_chains]
    matches = {name: name for name in names if name in model_groups}
    other_specs = {group: specs[group] for group in model_groups if group not in matches}
    other_names = [name for name in names if name not in matches]
    inferred_names = infer_input_names(other_specs, other_names, dataset.store.modalities)
    matches |= {name: group for group, name in inferred_names.items()}
    return dict(sorted(matches.items(), key=lambda match: model_groups.index(match[1])))


def find_normalization_conflict(
    source: SourceModel, dataset: DatasetFingerprint, group: GroupFingerprint, model_group: str
) -> str | None:
    """Return why the normalization of `model_group` does not apply to `group`, or None."""
    spec = source.signature.dataset.sources[model_group]
    if spec.role != group.role:
        return f"its role is {group.role}, not {spec.role}"
    chains = (chain for chain in source.input_chains if chain.source_group == model_group)
    entries = [entry for chain in chains for entry in chain.all_transforms]
    if group.role == "label":
        class_counts = (entry.config.arguments.get("num_classes", np.inf) for entry in entries)
        is_covered = max(group.labels, default=0) < min(class_counts, default=np.inf)
        return None if is_covered else f"it has more labels than the model's {model_group}"
    if spec.channels != group.channel_count and any(map(_has_channel_values, entries)):
        return f"it has {group.channel_count} channels, not {spec.channels}"
    modalities = get_training_modalities(model_group, spec)
    expected_families = {modality.split()[0] for modality in modalities}
    families = _find_modality_families(dataset, group)
    if expected_families == {"CT"} and not families:
        return "neither its name nor its values indicate CT"
    if expected_families and families and families.isdisjoint(expected_families):
        return f"it is {format_names(sorted(families))}, not {format_names(modalities)}"
    return None


def _find_modality_families(dataset: DatasetFingerprint, group: GroupFingerprint) -> set[str]:
    store, cases = dataset.store, dataset.cases
    modalities = filter(None, (get_modality(store, case, group.name) for case in cases))
    families = {modality.split()[0] for modality in modalities}
    return families or ({"CT"} if normalization.detect_ct(group) else set())


def _has_channel_values(entry: ConfiguredTransform) -> bool:
    """Return whether `entry` is a normalization with different parameters for each channel."""
    values = (value for key, value in entry.config.arguments.items() if key not in GROUP_ARGUMENTS)
    is_normalization = isinstance(entry.transform, StatisticsTransform)
    return is_normalization and any(len(to_list(value)) > 1 for value in values)
