"""The translation of the labels and regions in nnU-Net's dataset.json to a `TargetSpec`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core.errors import PipelineError, format_names
from pipeline.io.discovery.dataset import LABEL_GROUP
from pipeline.io.discovery.dataset_json import Description, parse_labels, parse_regions
from pipeline.metrics.scoring import ScoringRules
from pipeline.models.model_file import TargetSpec


def translate_labels(description: Description) -> tuple[TargetSpec, dict[str, str]]:
    """Return the meaning of the network's output channels, and the name of each label value.

    Raises:
        PipelineError: If nnU-Net cannot train on the labels or the regions.
    """
    label_names, declared_labels = parse_labels(description)
    ignored_labels = [int(label) for label, name in label_names.items() if name == "ignore"]
    labels = sorted((declared_labels or set()).difference(ignored_labels))
    regions, class_order = parse_regions(description)
    fields: dict[str, Any]
    if regions:
        fields = _translate_regions(regions, class_order, labels)
    elif len(labels) > 1 and labels == list(range(len(labels))):
        classes = {label: label for label in labels}
        fields = {"channels": len(labels), "class_by_label": classes, "output_labels": labels}
    else:
        raise PipelineError(f"labels: expected 0, 1 and so on, got {format_names(labels)}")
    scoring = ScoringRules(**fields.pop("scoring", {}), ignored_labels=ignored_labels)
    ignore_label = next(iter(ignored_labels), None)
    target = TargetSpec(group=LABEL_GROUP, ignore_label=ignore_label, scoring=scoring, **fields)
    return target, label_names


def _translate_regions(
    regions: Mapping[str, list[int]], class_order: Sequence[int | None], labels: Sequence[int]
) -> dict[str, Any]:
    """Return the fields of `TargetSpec` for one sigmoid channel per region."""
    order = [label for label in class_order if label and label > 0]
    if not len(order) == len(class_order) == len(regions):
        raise PipelineError(
            f"regions_class_order is {list(class_order)}; expected a positive label for each of "
            f"the regions {format_names(regions)}"
        )
    if names := [name for name, region in regions.items() if min(region) <= 0]:
        raise PipelineError(f"a region with the background is not supported: {format_names(names)}")
    output_labels = sorted({0, *order})
    # A label that is never predicted is scored as the one that its last region is written as.
    mapping = {
        label: output_label
        for output_label, region in zip(order, regions.values(), strict=True)
        for label in region
        if label not in output_labels
    }
    scored_regions = {
        name: sorted({mapping.get(label, label) for label in regions[name]}) for name in regions
    }
    return {
        "channels": len(regions),
        "class_by_label": {n: output_labels.index(mapping.get(n, n)) for n in labels},
        "output_labels": output_labels,
        "region_matrix": [
            [int(n in ids) for ids in scored_regions.values()] for n in output_labels
        ],
        "region_labels": dict(enumerate(order)),
        "scoring": {"label_mapping": mapping, "regions": scored_regions},
    }
