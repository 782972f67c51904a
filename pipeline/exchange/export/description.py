"""The description of an exported model: everything that a prediction needs besides the network.

It is independent of the export's format, and contains nothing that identifies a training case.
"""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import yaml
from pydantic import BaseModel

from pipeline.data.alignment import find_slice_axis, find_thick_axis
from pipeline.data.patches import get_singleton_axes
from pipeline.exchange.export.steps import REORDERING_OPERATIONS, ChainTranslator, get_operation
from pipeline.inference.input_names import get_training_modalities
from pipeline.io.migration import Record, StoredFormat
from pipeline.models.model_file import DatasetSignature, Signature, WindowSettings
from pipeline.tasks import create_task
from pipeline.tasks.base import PRIMARY_OUTPUT

DESCRIPTION_FORMAT = StoredFormat("export description")

# The fields that an export reproduces, or that do not affect a prediction. Any other field must
# have its default value, so that a setting that is added to the model file is never ignored.
_KNOWN_FIELDS = {
    "Signature": "dataset model encodings windows mirror_axes component_filters averages_logits "
    "padding_mode imported_from software",
    "ModelSignature": "classpath arguments patch autocast uses_cuda_float16 code",
    "DatasetSignature": "sources spacings patch target label_names label_colors training_keys "
    "patient_rule",
    "SourceSignature": "role channels orientations modalities unit",
    "PatchConfig": "patch_size overlap pad_value extend_slice sampling foreground",
    "TargetSpec": "group channels class_by_label output_labels region_matrix region_labels "
    "ignore_label one_hot final_activation fill_value scoring threshold inversion",
    "WindowSettings": "overlap convention is_blended max_voxels size_multiples body_threshold "
    "has_first_pass case_count relative_cost",
    "ComponentFilter": "labels min_size stage keeps_ties",
}
# By convention: the placement, the weights with and without `is_blended`, and the minimum weight.
_WINDOW_RULES = {
    "pipeline": ("fewest_voxels", "ramp", "step", 0),
    "monai": ("fixed_stride", "gaussian", "constant", 1e-3),
    "nnunet": ("even", "voxel_centered_gaussian", "constant", 2**-24 / 10),
}


def describe_model(signature: Signature, file_names: Sequence[str]) -> tuple[Record, list[str]]:
    """Return the description of a model, and each cause for which it would be inexact.

    Args:
        signature: The metadata of the model.
        file_names: The file that has the network of each member.
    """
    dataset, problems = signature.dataset, _list_problems(signature)
    members = []
    for name, encoding, settings in zip(
        file_names, signature.encodings, signature.windows, strict=True
    ):
        translator = ChainTranslator(encoding, dataset)
        member: Record = {"file": name, "preprocessing": translator.translate_inputs()}
        member |= {"windows": _describe_windows(settings), **translator.compute_output_scaling()}
        members.append(member)
        problems += translator.problems
        operations = (get_operation(step) for c in member["preprocessing"] for step in c["steps"])
        if dataset.target.inversion == "labels" and "Spacing" in operations:
            problems.append(
                "Spacing is inverted by nearest neighbor, whose ties depend on rounding errors"
            )
    slice_axis, filters = find_slice_axis(dataset.patch), signature.component_filters
    removed_axes = list(get_singleton_axes(dataset.patch))
    slice_count = dataset.patch.extend_slice
    channel_counts = _count_channels(members[0], translator.input_names, dataset)
    description = {
        "inputs": [
            {"name": name, **source.to_dict(), "modalities": get_training_modalities(name, source)}
            for name, source in dataset.sources.items()
        ],
        "slice_axis": find_thick_axis(dataset.spacings[0]) if slice_axis is None else slice_axis,
        "reorients_slices": signature.imported_from is not None,
        "spacing_range": _describe_spacing_range(dataset, members[0]),
        "network": {
            "input_volumes": translator.input_names,
            "input_channels": [count * (1 + slice_count) for count in channel_counts],
            "patch_size": dataset.patch.patch_size,
            "removed_axes": removed_axes,
            "context_slices": [slice_count // 2, (slice_count + 1) // 2],
            "pad_value": dataset.patch.pad_value,
            "pad_mode": signature.padding_mode,
        },
        "members": members,
        "mirror_axes": sorted(set(signature.mirror_axes).difference(removed_axes)),
        "output": _describe_output(signature),
        "component_filters": [
            [
                {"labels": entry.labels, "min_size": entry.min_size, "keeps_ties": entry.keeps_ties}
                for entry in filters
                if entry.stage == stage
            ]
            for stage in sorted({entry.stage for entry in filters})
        ],
    }
    description = DESCRIPTION_FORMAT.add_version(description | _select_definitions(members))
    return description, list(dict.fromkeys(problems))


def _list_problems(signature: Signature) -> list[str]:
    """Return the settings other than transforms that an export cannot reproduce."""
    problems = [
        f"the setting {name}={getattr(section, name)!r} has no counterpart in an export"
        for section in _iter_sections(signature)
        for name, field in type(section).model_fields.items()
        if name not in _KNOWN_FIELDS[type(section).__name__].split()
        and getattr(section, name) != field.default
    ]
    if signature.model.patch:
        problems.append("the network's own Patch splits each window into tiles")
    has_first_pass = any(settings and settings.has_first_pass for settings in signature.windows)
    needs_probabilities = has_first_pass or _averages_probabilities(signature)
    if signature.dataset.target.region_labels and needs_probabilities:
        problems.append("ordered regions are combined with a first pass or a mean of probabilities")
    if signature.dataset.target.inversion == "probabilities" and has_first_pass:
        problems.append("a first pass is combined with an activation after the blending")
    members = list(zip(signature.encodings, signature.windows, strict=True))
    if signature.averages_logits and members.count(members[0]) < len(members):
        problems.append("members whose logits are averaged differ in their transforms or windows")
    return problems


def _iter_sections(value: Any) -> Iterator[BaseModel]:
    """Yield each section in `value` whose class has an entry in `_KNOWN_FIELDS`."""
    if type(value).__name__ in _KNOWN_FIELDS:
        yield value
        value = dict(value)
    if isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _iter_sections(element)


def _averages_probabilities(signature: Signature) -> bool:
    is_ensemble = len(signature.encodings) > 1
    return bool(
        is_ensemble and signature.dataset.target.output_labels and not signature.averages_logits
    )


def _count_channels(member: Record, names: Sequence[str], dataset: DatasetSignature) -> list[int]:
    counts = {}
    for chain in member["preprocessing"]:
        class_counts = (step["class_count"] for step in chain["steps"] if "class_count" in step)
        counts[chain["name"]] = next(class_counts, dataset.sources[chain["input"]].channels)
    return [counts[name] for name in names]


def _describe_spacing_range(dataset: DatasetSignature, member: Record) -> list[list[float] | None]:
    """Return the training spacings of each axis on which `predict` corrects another spacing."""
    bounds: list[list[float] | None] = list(map(list, zip(*dataset.spacings, strict=True)))
    for axis in get_singleton_axes(dataset.patch):
        if axis or not dataset.patch.extend_slice:
            bounds[axis] = None
    steps = member["preprocessing"][0]["steps"]
    for step in reversed(steps):  # The spacing of a scan does not affect an axis that a step sets.
        if get_operation(step) in REORDERING_OPERATIONS:
            break
        sizes = step.get("spacing") or step.get("shape") or [0] * 3
        bounds = [None if size else pair for size, pair in zip(sizes, bounds, strict=True)]
    return bounds


def _describe_windows(settings: WindowSettings | None) -> Record:
    settings = settings or WindowSettings(overlap=None)
    is_default = settings.overlap is None
    placement, blended, unblended, min_weight = _WINDOW_RULES[
        "monai" if is_default else settings.convention
    ]
    can_grow = placement == "fewest_voxels"
    return {
        "placement": placement,
        "overlap": settings.overlap or [0.5] * 3,
        "size_increments": settings.size_multiples if can_grow else [0] * 3,
        "max_voxels": settings.max_voxels if can_grow else 0,
        "weights": blended if settings.is_blended or is_default else unblended,
        "min_weight": min_weight,
        "body_threshold": settings.body_threshold,
        "has_first_pass": settings.has_first_pass,
        "selection": "extent" if is_default and settings.has_first_pass else "core",
    }


def _describe_output(signature: Signature) -> Record:
    dataset, target = signature.dataset, signature.dataset.target
    task = create_task(target).get_inverted_task()
    names = {label: dataset.label_names.get(str(label)) for label in target.output_labels}
    return {
        "name": target.group,
        "type": "labels" if target.output_labels else "image",
        "dtype": task.get_output_spec(PRIMARY_OUTPUT).dtype.name,
        "fill_values": task.get_fill_values(),
        "average": "probabilities" if _averages_probabilities(signature) else "outputs",
        "activation": task.target.final_activation,
        "is_activated_after_blending": target.inversion == "probabilities",
        "threshold": target.threshold,
        "class_matrix": None if target.region_labels else target.region_matrix or None,
        "region_order": list(map(list, target.region_labels.items())) or None,
        "classes": [
            {"value": label, "name": name, "color": dataset.label_colors.get(name or "")}
            for label, name in names.items()
        ],
        "regions": [{"name": name, "labels": ids} for name, ids in target.scoring.regions.items()],
        "is_z_score": target.scoring.is_standardized,
    }


def _select_definitions(members: Sequence[Record]) -> Record:
    """Return the procedure, and the definition of each operation and window rule of `members`."""
    text = files("pipeline.exchange.export").joinpath("definitions.yml").read_text("utf-8")
    content, names = yaml.safe_load(text), set[str]()
    for member in members:
        windows = member["windows"]
        names |= {windows["placement"], windows["weights"]}
        if windows["has_first_pass"] or windows["body_threshold"] is not None:
            names |= {"skipping", "even"}
        for step in (step for chain in member["preprocessing"] for step in chain["steps"]):
            names |= {step["operation"], *["mask_object"] * bool(step.get("mask"))}
    definitions = {name: text for name, text in content["definitions"].items() if name in names}
    return {**content, "definitions": definitions}
