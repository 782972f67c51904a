"""The translation of a bundle's postprocessing to the decoding of a network's output."""

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import PositiveInt

from pipeline.config.fields import to_list
from pipeline.core.errors import PipelineError
from pipeline.exchange.bundle.config import Component, Unresolved
from pipeline.exchange.bundle.preprocessing import TARGET_GROUP
from pipeline.exchange.bundle.translation import Arguments, Translation, is_irrelevant, select_key
from pipeline.metrics.scoring import ScoringRules
from pipeline.models.model_file import ComponentFilter, Inversion, TargetSpec
from pipeline.models.network import FinalActivation

OUTPUT_KEY = "pred"
"""The entry in which MONAI's evaluator stores the network's output."""
_CONVERSION_TRANSFORMS = ("EnsureTyped", "ToTensord", "ToDeviced", "ToNumpyd")


class _ActivationArguments(Arguments):
    softmax: bool = False
    sigmoid: bool = False
    dim: Literal[0] = 0


class _DiscretizationArguments(Arguments):
    ignored_names = ("dtype",)
    argmax: bool = False
    threshold: float | None = None
    to_onehot: int | None = None
    dim: Literal[0] = 0
    keepdim: Literal[True] = True


class _InversionArguments(Arguments):
    ignored_names = (
        *("transform", "meta_keys", "orig_meta_keys", "meta_key_postfix"),
        *("to_tensor", "device"),
    )
    orig_keys: str
    nearest_interp: bool = True


class _ComponentArguments(Arguments):
    ignored_names = ("is_onehot",)
    applied_labels: PositiveInt | list[PositiveInt] | None = None
    independent: bool = True
    connectivity: Literal[3] | None = None
    num_components: Literal[1] = 1


@dataclass
class Postprocessing:
    """The operations that the bundle applies to the network's output, as far as they are read.

    Attributes:
        activation: The activation before the discretization.
        is_discrete: Whether an argmax or a threshold has been applied.
        threshold: The threshold, or None for an argmax.
        region_labels: The label of each thresholded channel, by ascending priority.
        inversion: What `Invertd` resamples, or None if it has not been applied.
        filters: The arguments of each `KeepLargestConnectedComponentd`.
    """

    activation: FinalActivation = None
    is_discrete: bool = False
    threshold: float | None = None
    region_labels: dict[int, int] = field(default_factory=dict)
    inversion: Inversion | None = None
    filters: list[_ComponentArguments] = field(default_factory=list)

    def create_target(
        self,
        channel_count: int,
        final_activation: FinalActivation,
        channel_names: Mapping[str, str],
    ) -> tuple[TargetSpec, dict[str, str]]:
        """Return the target and its label names, for a network with these properties.

        Raises:
            PipelineError: If the operations do not convert the network's output to a label map.
        """
        if final_activation and self.activation:
            raise PipelineError(f"Activationsd follows the network's own {final_activation}")
        fields: dict[str, Any] = {"inversion": self.inversion or "labels"}
        if self.threshold is None:
            if channel_count == 1:
                raise PipelineError("argmax requires at least 2 channels, and the network has 1")
            if "sigmoid" in (
                final_activation,
                self.inversion == "probabilities" and self.activation,
            ):
                raise PipelineError("an argmax of sigmoid probabilities is not supported")
            labels, label_names = list(range(channel_count)), dict(channel_names)
        else:
            activation = self.activation or final_activation
            labels, label_names, region_fields = self._describe_regions(
                channel_count, channel_names
            )
            fields |= region_fields | {"threshold": _convert_threshold(self.threshold, activation)}
        target = TargetSpec(
            group=TARGET_GROUP,
            channels=channel_count,
            class_by_label={label: index for index, label in enumerate(labels)},
            output_labels=labels,
            final_activation=final_activation,
            **fields,
        )
        return target, {key: label_names[key] for key in map(str, labels) if key in label_names}

    def create_filters(self, target: TargetSpec) -> list[ComponentFilter]:
        """Return the component filters, without the labels that `target` does not have."""
        filters, foreground_labels = [], target.list_foreground_labels()
        for stage, arguments in enumerate(self.filters):
            applied_labels = to_list(arguments.applied_labels or foreground_labels)
            labels = [label for label in foreground_labels if label in applied_labels]
            unions = [[label] for label in labels] if arguments.independent else [labels]
            filters += [ComponentFilter(labels=union, stage=stage) for union in unions if union]
        return filters

    def _describe_regions(
        self, channel_count: int, channel_names: Mapping[str, str]
    ) -> tuple[list[int], dict[str, str], dict[str, Any]]:
        """Return the labels, their names and the fields of the target for thresholded channels."""
        if not self.region_labels and channel_count == 1:
            name = channel_names.get("1") or channel_names.get("0", "background")
            return (
                [0, 1],
                {"1": name} if name != "background" else {},
                {"region_matrix": [[0], [1]]},
            )
        if sorted(self.region_labels) != list(range(channel_count)):
            raise PipelineError(
                f"the bundle writes {channel_count} binary masks, and a prediction is one label "
                "map. Add a Lambdad that assigns each channel a label, such as `$lambda x: "
                "torch.where(x[[1]] > 0, 2, torch.where(x[[0]] > 0, 1, 0))`"
            )
        # A channel is assumed to contain those of a higher priority, as a tumor contains its core.
        order = list(self.region_labels.values())
        members = {channel: order[index:] for index, channel in enumerate(self.region_labels)}
        labels = sorted({0, *order})
        regions = {
            channel_names.get(str(channel), f"channel_{channel}"): sorted(set(members[channel]))
            for channel in range(channel_count)
        }
        matrix = [[int(label in members[c]) for c in range(channel_count)] for label in labels]
        fields = {"region_matrix": matrix, "region_labels": self.region_labels}
        return labels, {}, fields | {"scoring": ScoringRules(regions=regions)}


def translate_postprocessing(
    translation: Translation,
    transforms: Sequence[Component],
    preprocessing: Any,
    spacing_mode: str | None,
) -> Postprocessing:
    """Translate the `transforms` that the bundle applies to the network's output.

    Args:
        translation: Receives the problems and the notes.
        transforms: The postprocessing transforms.
        preprocessing: The resolved preprocessing, which is the only transform that can be inverted.
        spacing_mode: The `mode` of the preprocessing's `Spacingd`, or None if there is none.
    """
    result, is_saved, problem_count = Postprocessing(), False, len(translation.problems)
    for transform in transforms:
        if is_irrelevant(transform, {OUTPUT_KEY}) or transform.class_name in _CONVERSION_TRANSFORMS:
            continue
        if "." in transform.class_name or "keys" not in transform.arguments:
            translation.reject_transform(transform)
        elif OUTPUT_KEY in translation.list_keys(transform):
            transform = select_key(transform, OUTPUT_KEY)
            with translation.collect_errors(transform.key):
                if is_saved:
                    raise PipelineError(f"{transform.class_name} after SaveImaged is not supported")
                if transform.class_name == "Invertd":
                    _apply_inversion(translation, transform, result, preprocessing, spacing_mode)
                elif not (is_saved := transform.class_name == "SaveImaged"):
                    _apply_transform(translation, transform, result)
                is_filter = transform.class_name == "KeepLargestConnectedComponentd"
                if is_filter and spacing_mode and not result.inversion:
                    raise PipelineError(
                        f"{transform.class_name} runs on the grid of Spacingd, and a model filters "
                        "on the scan's grid, where other voxels may be connected. Move it after an "
                        "Invertd, or remove it."
                    )
    if not result.is_discrete and len(translation.problems) == problem_count:
        message = "expected an AsDiscreted with argmax or threshold; only label maps are imported"
        translation.add_problem("postprocessing", message)
    if spacing_mode and not result.inversion:
        translation.notes.append(
            "The bundle has no Invertd. The model resamples its mask to the scan's grid by "
            "nearest neighbor."
        )
    return result


def _apply_inversion(
    translation: Translation,
    transform: Component,
    result: Postprocessing,
    preprocessing: Any,
    spacing_mode: str | None,
) -> None:
    arguments = translation.parse_arguments(transform, _InversionArguments)
    is_nearest = not arguments or arguments.nearest_interp or spacing_mode != "bilinear"
    is_repeated, result.inversion = result.inversion is not None, "labels"
    if is_repeated:
        raise PipelineError("only one Invertd is supported")
    if transform.arguments.get("transform") != preprocessing:
        raise PipelineError("the `transform` of Invertd must be the preprocessing")
    if not is_nearest and result.is_discrete:
        raise PipelineError("Invertd would interpolate label values; set nearest_interp to true")
    if not is_nearest:
        result.inversion = "probabilities" if result.activation else "logits"


def _apply_transform(
    translation: Translation, transform: Component, result: Postprocessing
) -> None:
    match transform.class_name:
        case "Activationsd":
            if activation := translation.parse_arguments(transform, _ActivationArguments):
                names: list[FinalActivation] = [result.activation] if result.activation else []
                names += ["sigmoid"] if activation.sigmoid else []
                names += ["softmax"] if activation.softmax else []
                if len(names) > 1 or result.is_discrete:
                    raise PipelineError("only one activation is supported, before AsDiscreted")
                result.activation = next(iter(names), None)
        case "AsDiscreted":
            if discretization := translation.parse_arguments(transform, _DiscretizationArguments):
                has_threshold = discretization.threshold is not None
                if discretization.argmax + has_threshold + result.is_discrete != 1:
                    raise PipelineError("expected exactly one argmax or threshold")
                if has_threshold or discretization.argmax:
                    result.is_discrete, result.threshold = True, discretization.threshold
                if discretization.to_onehot:
                    translation.notes.append("The model writes a label map, not one-hot channels.")
        case "KeepLargestConnectedComponentd":
            if arguments := translation.parse_arguments(transform, _ComponentArguments):
                result.filters.append(arguments)
            if not result.is_discrete:
                raise PipelineError(f"{transform.class_name} must follow AsDiscreted")
        case "Lambdad" if transform.arguments.keys() == {"func"}:
            function = transform.arguments["func"]
            tree = function.syntax_tree if isinstance(function, Unresolved) else None
            is_expected = result.threshold is not None and not (
                result.region_labels or result.filters
            )
            if not (is_expected and (labels := _match_region_labels(tree))):
                raise PipelineError(
                    "the function of Lambdad is not evaluated. Only nested calls of torch.where "
                    "that assign labels to thresholded channels are recognized."
                )
            result.region_labels = labels
        case _:
            translation.reject_transform(transform)


def _match_region_labels(tree: ast.expr | None) -> dict[int, int]:
    """Return the labels in `lambda x: torch.where(x[[0]] > 0, 1, ...)`, by ascending priority."""
    if not (isinstance(tree, ast.Lambda) and len(tree.args.args) == 1):
        return {}
    labels: dict[int, int] = {}
    node = tree.body
    while True:
        match node:
            case ast.Constant(value=0):
                return dict(reversed(labels.items()))
            case ast.Call(
                ast.Attribute(ast.Name("torch"), "where"),
                [
                    ast.Compare(
                        ast.Subscript(ast.Name(name), ast.List([ast.Constant(int(channel))])),
                        [ast.Gt()],
                        [ast.Constant(0 | 0.5)],
                    ),
                    ast.Constant(int(label)),
                    alternative,
                ],
                [],
            ) if name == tree.args.args[0].arg and label > 0:
                labels.setdefault(channel, label)
                node = alternative
            case _:
                return {}


def _convert_threshold(threshold: float, activation: FinalActivation) -> float:
    """Return `threshold`, which applies to the result of `activation`, as a probability."""
    if activation == "softmax":
        raise PipelineError("a threshold of softmax probabilities is not supported; use argmax")
    probability = threshold if activation else (1 + math.tanh(threshold / 2)) / 2
    if not 0 < probability < 1:
        raise PipelineError(f"threshold {threshold} is outside the range of the network's output")
    return probability
