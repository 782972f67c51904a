"""The derivation of the main network's `TargetSpec` from the config and the training data."""

from collections.abc import Sequence
from functools import cached_property

from pipeline.config.model_schema import MAIN_OUTPUT_NAME, ModelConfig
from pipeline.core.errors import PipelineError, format_names
from pipeline.core.volume import compute_label_values
from pipeline.data.case import Case
from pipeline.data.chains import TransformChains
from pipeline.data.data_module import DataModule
from pipeline.metrics.scoring import ScoringRules
from pipeline.models.model_file import TargetSpec
from pipeline.models.network import FinalActivation
from pipeline.tasks import get_task_class
from pipeline.tasks.base import TargetData


def find_target_group(model: ModelConfig, chains: TransformChains) -> str:
    """Return the group of the first loss, preferring a loss on the main output.

    If no loss names a group, the target is the only group with `is_input: false`.
    """
    config = model.network
    outputs = config.outputs_criterions or {}
    is_secondary = {key: config.output_names.get(key, key) != MAIN_OUTPUT_NAME for key in outputs}
    for output_name in sorted(outputs, key=is_secondary.__getitem__):
        for name, criteria in outputs[output_name].targets_criterions.items():
            is_loss = (entry.arguments.get("is_loss", True) for entry in criteria.criterions_loader)
            if any(is_loss) and (group := name.partition(";")[0].strip()) in chains:
                return group
    if len(groups := [chain.name for chain in chains.values() if not chain.is_input]) != 1:
        raise PipelineError(
            f"the groups with `is_input: false` are: {format_names(groups)}. "
            "Set it on exactly one group, or name the target in outputs_criterions."
        )
    return groups[0]


class TargetAnalyzer:
    """Validates the target group, and derives its channel count and its `TargetSpec`.

    Args:
        model: The config of the networks.
        data_module: The data of the member that is trained.
        cases: The cases of all members, which must use the same classes.
        is_dry_run: Whether to read the labels from stored statistics instead of voxels.

    Raises:
        PipelineError: If the target group is ambiguous or does not match the config.
    """

    def __init__(
        self, model: ModelConfig, data_module: DataModule, cases: Sequence[Case], is_dry_run: bool
    ) -> None:
        self._config, self._data_module = model.network, data_module
        self._cases, self._is_dry_run = cases, is_dry_run
        self.group = group = find_target_group(model, data_module.chains)
        self._chain = data_module.chains[group]
        self._tensor_spec = spec = data_module.tensor_specs[group]
        self._is_label_map = spec.role == "label" and not spec.is_one_hot
        if spec.role == "label" and self._chain.is_input:
            raise PipelineError(f"{group} is both the target and an input. Set `is_input: false`.")
        if self._is_label_map and spec.channel_count > 1:
            raise PipelineError(f"{group} has {spec.channel_count} channels; expected 1 for labels")
        if (self._config.regions or self._config.ignore_label) and not self._is_label_map:
            raise PipelineError(
                f"regions and ignore_label require a label map, and {group} is an image or one-hot"
            )

    @property
    def channel_count(self) -> int:
        """The value of `out_channels: auto`."""
        if not self._is_label_map:
            return self._tensor_spec.channel_count
        return len(self._config.regions) or max(2, len({0, *self._case_by_label}))

    def build_target(
        self, channel_count: int, final_activation: FinalActivation, training_cases: Sequence[str]
    ) -> TargetSpec:
        """Return the target of a network that has `channel_count` output channels.

        Raises:
            PipelineError: If `channel_count` does not match the data, or the target's transform
                chain cannot be inverted.
        """
        group, chain, config, spec = self.group, self._chain, self._config, self._tensor_spec
        # This rejects, before training, a transform that `predict` could not invert.
        chain.invert_prediction(self._cases[0].get_output(group))
        if (config.regions or not self._is_label_map) and channel_count != self.channel_count:
            hint = " If it is a label map, prepare it with --label." if spec.role == "image" else ""
            raise PipelineError(
                f"{group} has {self.channel_count} {'regions' if config.regions else 'channels'}, "
                f"and the network returns {channel_count}.{hint}"
            )
        has_same_grid = all(
            case.open_source(chain.source_group).grid.has_same_voxels(
                case.open_source(case.reference_group).grid
            )
            for case in self._cases
        )
        target = TargetSpec(
            group=group,
            channels=channel_count,
            ignore_label=config.ignore_label,
            one_hot=spec.is_one_hot,
            final_activation=final_activation,
            scoring=ScoringRules(has_different_grid=not has_same_grid),
        )
        cases = [self._data_module.extractors[name].case for name in training_cases]
        case_by_label = self._case_by_label if self._is_label_map else {}
        target_data = TargetData(chain, config, self._cases, cases, case_by_label)
        return get_task_class(spec.role).complete_target(target, target_data)

    @cached_property
    def _case_by_label(self) -> dict[int, str]:
        """Each label that a patch can contain, with one case that contains it."""
        case_by_label: dict[int, str] = {}
        for case in self._cases:
            extractor = self._data_module.extractors.get(case.name)  # Its volumes may be cached.
            volume = extractor.volumes[self.group] if extractor else case.get_output(self.group)
            volume = case.open_source(self._chain.source_group) if self._is_dry_run else volume
            labels = compute_label_values(volume) if volume.role == "label" else []
            for label in self._chain.map_labels(labels, patch_only=not self._is_dry_run):
                if label != self._config.ignore_label:
                    case_by_label.setdefault(label, case.name)
        return case_by_label
