"""The network's `regions` for overlapping structures, or for the regions of dataset.json."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.core.errors import PipelineError, format_names
from pipeline.io.discovery.dataset import LABEL_GROUP
from pipeline.io.discovery.dataset_json import REGION_PART_PREFIX
from pipeline.planning.fingerprint import DatasetFingerprint


@dataclass(frozen=True)
class RegionPlan:
    """The settings that train the regions of a dataset. They are empty if it has none."""

    labels_by_region: Mapping[str, list[int]] = field(default_factory=dict)
    """The labels of each output channel, after `label_mapping`."""
    label_mapping: Mapping[int, int] = field(default_factory=dict)
    """The labels to merge, so that predictions have the values of `regions_class_order`."""
    warnings: Sequence[str] = ()
    origin: str = "from dataset.json"
    """The reason for the regions, for a comment in the config."""


def plan_regions(dataset: DatasetFingerprint) -> RegionPlan:
    """Return the settings for the target's overlapping structures or declared regions.

    Raises:
        PipelineError: If a region contains the background or the ignore label, or if
            `regions_class_order` does not have one integer for each region.
    """
    if table := dataset.store.structure_tables.get(dataset.target.name):
        # A value that no case has, such as a tumor outside its organ, must not be predicted.
        target_labels = set(dataset.labels)
        occurring_labels = {
            name: sorted(target_labels & {*ids}) for name, ids in table.regions.items()
        }
        structure_regions = {name: ids for name, ids in occurring_labels.items() if ids}
        return RegionPlan(structure_regions, origin="the structures overlap")
    if not dataset.is_segmentation or dataset.target.name != LABEL_GROUP:
        return RegionPlan()
    description = dataset.store.description
    if (regions := description.regions) is None:
        return RegionPlan(warnings=_describe_unknown_regions(description.label_names))
    _check_region_labels(regions, dataset.ignore_label)
    class_order = _validate_class_order(description.regions_class_order, regions)
    if not class_order:
        return RegionPlan(regions)
    label_mapping: dict[int, int] = {}
    conflicts = []
    for indices, labels in _group_labels_by_regions(regions).items():
        # nnU-Net writes the regions in order, so the last region of a voxel determines its label.
        if (output_label := class_order[indices[-1]]) not in labels:
            conflicts.append(f"{labels[0]} instead of {output_label}")
        elif output_label != labels[0]:  # By default, the smallest label represents its group.
            label_mapping |= {label: output_label for label in labels if label != output_label}
    labels_by_region = {
        name: [label for label in labels if label not in label_mapping]
        for name, labels in regions.items()
    }
    warning = (
        f"Note: regions_class_order {class_order} would move voxels to other regions, so "
        f"predictions have the label {format_names(conflicts)}."
    )
    return RegionPlan(labels_by_region, label_mapping, [warning] if conflicts else [])


def _check_region_labels(regions: Mapping[str, list[int]], ignore_label: int | None) -> None:
    for name, labels in regions.items():
        if name == "ignore" or min(labels) <= 0 or ignore_label in labels:
            raise PipelineError(
                f"dataset.json declares the region '{name}': {labels}. A region must have only "
                "labels above 0 that are not ignored, and `ignore` must be a single label."
            )


def _validate_class_order(class_order: list[int | None], regions: Collection[str]) -> list[int]:
    if class_order and (None in class_order or len(class_order) != len(regions)):
        raise PipelineError(
            f"in dataset.json, regions_class_order is {class_order}; expected one integer for "
            f"each of the regions {format_names(regions)}"
        )
    return [label for label in class_order if label is not None]


def _group_labels_by_regions(regions: Mapping[str, list[int]]) -> dict[tuple[int, ...], list[int]]:
    """Group the labels that no region distinguishes. Each key has the indices of their regions."""
    label_groups = defaultdict(list)
    for label in sorted(set().union(*regions.values())):
        indices = (index for index, labels in enumerate(regions.values()) if label in labels)
        label_groups[tuple(indices)].append(label)
    return label_groups


def _describe_unknown_regions(label_names: Mapping[str, str]) -> list[str]:
    """Return a warning if the label names in a store of format 1 or 2 imply regions."""
    if not any(name.startswith(REGION_PART_PREFIX) for name in label_names.values()):
        return []
    return [
        "Note: an earlier release prepared this store without the regions of its dataset.json, "
        "which was not found. Each label is a separate class; to train regions, prepare it again."
    ]
