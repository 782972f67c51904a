"""The criteria of a network: how the config defines them, and how their values are computed."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from pipeline.config import konfai
from pipeline.config.fields import ComponentConfig, recover_section, validate_section
from pipeline.config.instantiation import ClassResolver, instantiate_component
from pipeline.config.model_schema import (
    CriterionConfig,
    LossWeightConfig,
    NetworkConfig,
    get_class_name,
)
from pipeline.core.errors import (
    ErrorCollector,
    PipelineError,
    format_exception,
    suggest_name,
)
from pipeline.core.geometry import format_shape
from pipeline.tasks import Task
from pipeline.tasks.base import IGNORE_INDEX, TargetEncoder, clamp_labels
from pipeline.tasks.losses import DiceCE
from pipeline.training.graph import MAIN_OUTPUT, GraphEvaluator, NetworkGraph, TensorReference
from pipeline.training.masking import create_masked_criterion, encode_one_hot, select_voxels
from pipeline.training.optim import check_window_lengths, compute_cosine_decay
from pipeline.training.undrawn import CLASS_MAP_KEY, mask_sigmoid_channels, merge_softmax_channels

type WeightSchedule = Callable[[int], float]
type TermValues = dict[str, Tensor]
type TargetValues = Sequence[Tensor | float]

_CRITERION_SEARCH_MODULES = ("monai.losses", "torch.nn")
_CLASS_INDEX_CRITERIA = (nn.CrossEntropyLoss, nn.NLLLoss)
# This pattern matches the MONAI criteria that read the neighborhood of a voxel.
_SPATIAL_NAME_PATTERN = "Hausdorff|SSIM|clDice|NACL|Perceptual|LocalNormalized|Spectral"


def _build_constant_weight(value: float = 1.0) -> WeightSchedule:
    return lambda _: value


def _build_cosine_weight(
    start_value: float = 1.0, eta_min: float = 1e-5, t_max: Annotated[int, Field(ge=1)] = 100
) -> WeightSchedule:
    return lambda step: eta_min + (start_value - eta_min) * compute_cosine_decay(step / t_max)


_WEIGHT_SCHEDULES = {"Constant": _build_constant_weight, "CosineAnnealing": _build_cosine_weight}


@dataclass
class CriterionTerm:
    """A criterion with the output and the targets that it compares."""

    name: str
    output: TensorReference
    targets: Sequence[TensorReference | float]
    criterion: Any
    config: CriterionConfig
    weight_windows: Sequence[tuple[int, WeightSchedule]] = ()
    """The step count and the schedule of each consecutive window."""
    has_mask: bool = field(init=False)
    """Whether the second target is a mask, because the criterion has no parameter for it."""

    def __post_init__(self) -> None:
        self.has_mask = len(self.targets) == 2 and not _accepts_second_target(self.criterion)

    def is_active(self, step: int) -> bool:
        return self.config.start <= step and (self.config.stop is None or step <= self.config.stop)

    def get_weight(self, step: int) -> float:
        if not (self.config.is_loss and self.is_active(step)):
            return 0.0
        for step_count, schedule in self.weight_windows[:-1]:
            if step < step_count:
                return schedule(step)
            step -= step_count
        return self.weight_windows[-1][1](step) if self.weight_windows else 1.0

    @property
    def target_references(self) -> list[TensorReference]:
        return [target for target in self.targets if isinstance(target, TensorReference)]

    @property
    def target_group(self) -> str | None:
        """The name of the first target if it is a group, and None otherwise."""
        target = self.targets[0] if self.targets else None
        return target.path if isinstance(target, TensorReference) and not target.pass_name else None


def _accepts_second_target(criterion: Any) -> bool:
    signature = inspect.signature(getattr(criterion, "forward", criterion))
    return not isinstance(criterion, DiceCE) and any(
        parameter.kind is parameter.VAR_POSITIONAL
        or (index >= 2 and parameter.default in (parameter.empty, None))
        for index, parameter in enumerate(signature.parameters.values())
    )


def build_terms(
    config: NetworkConfig, key: str, graph: NetworkGraph, resolver: ClassResolver
) -> list[CriterionTerm]:
    """Instantiate the `outputs_criterions` of the network whose config is at `key`."""
    terms: list[CriterionTerm] = []
    errors = ErrorCollector()
    for output_name, output_config in (config.outputs_criterions or {}).items():
        output = MAIN_OUTPUT  # The criteria of an unknown output or target are checked too.
        with errors.collect(output_key := f"{key}.outputs_criterions.{output_name}"):
            output = graph.resolve_tensor(output_name, include_groups=False)
        name_prefix = "" if output == MAIN_OUTPUT else f"{output}/"
        for target_names, target_config in output_config.targets_criterions.items():
            target_key, targets = f"{output_key}.targets_criterions.{target_names}", []
            for name in [] if target_names in ("None", "null") else target_names.split(";"):
                with errors.collect(target_key):
                    targets.append(_parse_target(name.strip(), graph))
            for component in target_config.criterions_loader:
                name = f"{name_prefix}{target_names}/{get_class_name(component.name)}"
                if any(term.name == name for term in terms):
                    name += f"_{len(terms)}"
                with errors.collect(f"{target_key}.criterions_loader.{component.name}"):
                    criterion, options, windows = _build_criterion(component, resolver)
                    terms.append(CriterionTerm(name, output, targets, criterion, options, windows))
                    if options.accumulation:
                        _check_accumulation(terms[-1], graph)
    errors.raise_errors()
    if terms and not any(term.config.is_loss for term in terms):
        raise PipelineError(
            f"{key}.outputs_criterions: every criterion has `is_loss: false`, so there is no loss"
        )
    return terms


def create_default_term(task: Task) -> CriterionTerm:
    """Return the term that applies the default loss of `task` to the main output."""
    loss, group = task.create_default_loss(), task.target.group
    name, targets = f"{group}/{type(loss).__name__}", [TensorReference(None, group)]
    return CriterionTerm(name, MAIN_OUTPUT, targets, loss, CriterionConfig())


def _parse_target(name: str, graph: NetworkGraph) -> TensorReference | float:
    with suppress(ValueError):
        if name not in graph.groups and math.isfinite(float(name)):
            return float(name)
    return graph.resolve_tensor(name)


def _build_criterion(
    component: ComponentConfig, resolver: ClassResolver
) -> tuple[Any, CriterionConfig, list[tuple[int, WeightSchedule]]]:
    """Return the criterion, its config and its weight windows."""
    errors, name = ErrorCollector(), konfai.CRITERION_ALIASES.get(component.name, component.name)
    config = recover_section(CriterionConfig, component.arguments, errors) or CriterionConfig()
    sibling_keys, windows = list(CriterionConfig.model_fields), []
    with errors.collect():
        # Look in torch.nn first, because importing MONAI takes seconds.
        factory = DiceCE if name == DiceCE.__name__ else getattr(nn, name, None)
        factory = factory or resolver.resolve_classpath(name, _CRITERION_SEARCH_MODULES)
        criterion = instantiate_component(
            resolver, factory, config.arguments, sibling_keys=sibling_keys
        )
    for scheduler in config.schedulers:
        with errors.collect(f"schedulers.{scheduler.name}"):
            if scheduler.name not in _WEIGHT_SCHEDULES:
                suggestion = suggest_name(scheduler.name, _WEIGHT_SCHEDULES)
                raise PipelineError(f"unknown weight scheduler. {suggestion}")
            window = validate_section(LossWeightConfig, scheduler.arguments)
            factory = _WEIGHT_SCHEDULES[scheduler.name]
            schedule = instantiate_component(
                resolver, factory, window.arguments, sibling_keys=["nb_step"]
            )
            windows.append((window.nb_step, schedule))
    errors.raise_errors()
    check_window_lengths(config.schedulers, [step_count for step_count, _ in windows])
    return criterion, config, windows


def _check_accumulation(term: CriterionTerm, graph: NetworkGraph) -> None:
    if graph.networks_by_pass[str(term.output.pass_name)].tiling is None:
        raise PipelineError(
            "accumulation: this key applies to the tiles of the network's `Patch`, and the network "
            "has none. To accumulate over batches, use nb_batch_per_step."
        )
    if any(target.pass_name == term.output.pass_name for target in term.target_references):
        raise PipelineError(
            "accumulation: the target must be complete before the first tile runs, so it cannot "
            f"be an output of the same pass, '{term.output.pass_name}'"
        )


class _TargetMismatchError(Exception):
    """The shape or the encoding of a target is invalid for a criterion."""


class Objective:
    """Computes the values of one network's criterion terms.

    Attributes:
        terms: The losses, and the criteria that are only logged.
        modules: The criteria that are torch modules. Checkpoints store their state.
    """

    def __init__(
        self, terms: Sequence[CriterionTerm], encoder: TargetEncoder, device: torch.device
    ) -> None:
        self.terms, self._encoder, self._device = terms, encoder, device
        modules = (term.criterion for term in terms if isinstance(term.criterion, nn.Module))
        self.modules = nn.ModuleList(modules).to(device)
        for term in terms:
            is_spatial = re.search(_SPATIAL_NAME_PATTERN, type(term.criterion).__name__)
            if is_spatial and (term.has_mask or self._has_ignore_label(term)):
                raise PipelineError(f"{term.name} needs full patches; use no mask or ignore_label")
        self._masked_criteria = {
            term.name: create_masked_criterion(term.criterion)
            for term in terms
            if term.has_mask or self._has_ignore_label(term)
        }

    def get_targets(self, term: CriterionTerm, evaluator: GraphEvaluator) -> TargetValues:
        """Return the targets of `term`: encoded groups, detached outputs and constants."""

        def get_target(target: TensorReference | float) -> Tensor | float:
            if not isinstance(target, TensorReference):
                return target
            if target.pass_name is not None:
                return evaluator.get_heads(target)[0].detach()
            return encode_target(self._encoder, evaluator, target.path)

        return [get_target(target) for target in term.targets]

    def compute_value(
        self,
        term: CriterionTerm,
        heads: Sequence[Tensor],
        targets: TargetValues,
        evaluator: GraphEvaluator,
        samples: slice = slice(None),
    ) -> Tensor:
        """Return the weighted mean of `term` over `heads`. The weight halves with each head.

        `heads` and `targets` contain the `samples` of the batch of `evaluator`.
        """
        weights, head_values = [0.5**level for level in range(len(heads))], []
        for head, weight in zip(heads, weights, strict=True):
            head = (head if term.config.is_loss else head.detach()).to(self._device)
            # DiceCE converts 16-bit logits itself, without a float32 copy.
            head = head if isinstance(term.criterion, DiceCE) else head.float()
            head_targets = [_resize_target(target, head) for target in targets]
            try:
                loss = self._call_criterion(term, head, head_targets, evaluator, samples)
            except (PipelineError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                target_shapes = " and ".join(format_shape(target.shape) for target in head_targets)
                cause = error if type(error) is _TargetMismatchError else format_exception(error)
                raise PipelineError(
                    f"{term.name} fails on an output of {format_shape(head.shape)} and a target "
                    f"of {target_shapes or 'nothing'}: {cause}"
                ) from error
            loss = torch.as_tensor(loss, dtype=torch.float32, device=self._device)
            head_values.append(loss.mean() * (weight / sum(weights)))
        return torch.stack(head_values).sum()

    def compute_sample_values(self, evaluator: GraphEvaluator, step: int) -> Iterator[TermValues]:
        """Yield the values of all terms for each sample, with the loss weights of `step`.

        Samples are evaluated separately so that their mean depends on neither the batch size nor
        the number of ranks.
        """
        operands = [
            (term, evaluator.get_heads(term.output)[0], self.get_targets(term, evaluator))
            for term in self.terms
            if all(map(evaluator.has_tensor, (term.output, *term.target_references)))
        ]
        for index in range(len(next(iter(evaluator.group_tensors.values())))):
            term_values, get_sample = {}, itemgetter(sample := slice(index, index + 1))
            for term, head, targets in operands:
                heads, targets = [get_sample(head)], map_tensors(get_sample, targets)
                term_values[term.name] = self.compute_value(term, heads, targets, evaluator, sample)
            weights = {term.name: term.get_weight(step) for term, *_ in operands}
            losses = [term_values[name] * weight for name, weight in weights.items() if weight]
            yield ({"loss": torch.stack(losses).sum()} if losses else {}) | term_values

    def _call_criterion(
        self,
        term: CriterionTerm,
        head: Tensor,
        targets: list[Tensor],
        evaluator: GraphEvaluator,
        samples: slice,
    ) -> Any:
        """Apply the masks, convert the target to the encoding of the criterion, and call it."""
        criterion, spec, group = term.criterion, self._encoder.target, str(term.target_group)
        if not targets:
            return criterion(head)
        is_main_target = term.target_group == spec.group
        has_class_indices = not targets[0].is_floating_point() and targets[0].shape[1] == 1
        if has_class_indices and not is_main_target and head.shape[1] > 1:
            # `targets[0]` may be a tile or a sample, and the check covers the entire batch.
            if (key := (group, head.shape[1])) not in evaluator.invalid_labels:
                labels = evaluator.encoded_targets[group]
                evaluator.invalid_labels[key] = clamp_labels(labels, head.shape[1])[1]
            targets[0] = clamp_labels(targets[0], head.shape[1])[0]

        masks = [targets.pop().bool().any(1, keepdim=True)] if term.has_mask else []
        masks += [targets[0][:, :1] != IGNORE_INDEX] if self._has_ignore_label(term) else []
        mask = masks[0] & masks[-1] if masks else None
        if is_main_target and CLASS_MAP_KEY in evaluator.group_tensors:
            head, targets[0] = self._exclude_undrawn(term, head, targets[0], evaluator, samples)
            has_class_indices = has_class_indices and not targets[0].is_floating_point()
        masked_criterion = self._masked_criteria.get(term.name)
        if mask is not None and masked_criterion is None:
            # The shapes now depend on the mask, so the host waits for the device.
            head, *targets = [select_voxels(tensor, mask) for tensor in (head, *targets)]
            if not head.numel():
                return head.sum()
        elif mask is not None:
            targets[0] = torch.where(mask, targets[0], 0)

        target, *extra_targets = targets
        uses_sigmoid = is_main_target and bool(spec.region_matrix)
        if uses_sigmoid and has_class_indices and head.shape[1] == spec.channels:
            target, has_class_indices = self._encoder.encode_regions(target), False
        has_class_indices = has_class_indices and head.shape[1] > 1
        if isinstance(criterion, _CLASS_INDEX_CRITERIA):
            if head.shape[1] == 1 or uses_sigmoid:
                raise _TargetMismatchError("needs exclusive channels; use BCEWithLogitsLoss")
            target = target[:, 0].long() if has_class_indices else target.float()
        elif type(criterion).__module__.startswith("torch."):  # torch losses broadcast silently.
            target = encode_one_hot(target, head.shape[1]) if has_class_indices else target.float()
            if target.shape != head.shape:
                raise _TargetMismatchError(f"channels differ: {head.shape[1]} != {target.shape[1]}")
        elif not isinstance(criterion, DiceCE):
            target = target.float()
        if mask is not None and masked_criterion is not None:
            return masked_criterion(head, target, mask)
        return criterion(head, target, *[tensor.float() for tensor in extra_targets])

    def _exclude_undrawn(
        self,
        term: CriterionTerm,
        head: Tensor,
        target: Tensor,
        evaluator: GraphEvaluator,
        samples: slice,
    ) -> tuple[Tensor, Tensor]:
        """Return `head` and `target` without the structures that are not drawn in each sample."""
        encoder, is_probability = self._encoder, bool(evaluator.get_final_activation(term.output))
        if head.shape[1] != encoder.target.channels or (is_probability and term.output.path):
            raise _TargetMismatchError(
                "structures that are not drawn can be excluded only from the network's output, or "
                "from a module that returns the same logits"
            )
        class_map = evaluator.group_tensors[CLASS_MAP_KEY][samples].to(head.device)
        if not encoder.target.region_matrix:
            return merge_softmax_channels(head, target, class_map, is_probability)
        regions, matrix = encoder.encode_regions(target), encoder.region_matrix.to(head.device)
        return mask_sigmoid_channels(head, regions, class_map, matrix, is_probability)

    def _has_ignore_label(self, term: CriterionTerm) -> bool:
        spec = self._encoder.target
        return term.target_group == spec.group and spec.ignore_label is not None


def encode_target(encoder: TargetEncoder, evaluator: GraphEvaluator, group: str) -> Tensor:
    """Return the encoded `group`. `evaluator` caches it, with the result of its label check."""
    if group not in evaluator.encoded_targets:
        target, invalid_labels = encoder.encode_group(evaluator.group_tensors[group], group)
        evaluator.encoded_targets[group] = target
        if invalid_labels is not None:
            evaluator.invalid_labels[group, len(encoder.valid_labels)] = invalid_labels
    return evaluator.encoded_targets[group]


def map_tensors(function: Callable[[Tensor], Tensor], targets: TargetValues) -> TargetValues:
    """Apply `function` to the tensors in `targets`, and return the constants unchanged."""
    return [function(target) if isinstance(target, Tensor) else target for target in targets]


def _resize_target(target: Tensor | float, head: Tensor) -> Tensor:
    """Resize `target` to `head`, by nearest neighbor for labels and by area mean for images."""
    if not isinstance(target, Tensor):
        return torch.full_like(head, target, dtype=torch.float32)
    target = target.to(head.device)
    if target.shape[2:] == head.shape[2:] or target.ndim != head.ndim:
        return target
    mode = "area" if target.is_floating_point() else "nearest-exact"
    return nn.functional.interpolate(target.float(), head.shape[2:], mode=mode).to(target.dtype)
