"""Checks that reject configs whose run would finish without updates, or with an invalid loss."""

import itertools
from collections.abc import Iterable, Sequence

from pipeline.config.dataset_schema import DatasetConfig
from pipeline.config.model_schema import ModelConfig, NetworkConfig
from pipeline.config.schema import TrainerConfig
from pipeline.core.errors import PipelineError, format_names
from pipeline.data.case import Case
from pipeline.data.chains import TransformChains, get_input_names
from pipeline.models.model_file import Signature
from pipeline.models.network import Network
from pipeline.tasks import Task, create_task
from pipeline.tasks.losses import DiceCE
from pipeline.training.graph import MAIN_OUTPUT
from pipeline.training.objective import CriterionTerm
from pipeline.training.progress import TrainingProgress
from pipeline.training.step import Phase


def is_target_in_inputs(signature: Signature, chains: TransformChains) -> bool:
    """Return whether an input is computed from the target, which invalidates every score."""
    return chains[signature.dataset.target.group].source_group in signature.dataset.sources


def check_target_leak(signature: Signature, chains: TransformChains, config: DatasetConfig) -> None:
    """Reject inputs that read the target, unless the config allows it or reconstructs an image."""
    target = signature.dataset.target
    source_group = chains[target.group].source_group
    is_input = any(chains[name].source_group == source_group for name in get_input_names(chains))
    is_reconstruction = is_input and create_task(target).allows_reconstruction
    is_allowed = is_reconstruction or config.allow_target_in_inputs
    if is_target_in_inputs(signature, chains) and not is_allowed:
        raise PipelineError(
            f"an input or one of its transforms reads '{source_group}', the target. The target "
            "would leak into the network's input, and `predict` would need it too. Use another "
            "mask, or `scope: dataset` for statistics. If this is intended, set "
            "`Trainer.Dataset.allow_target_in_inputs: true`."
        )


def check_logit_losses(terms: Sequence[CriterionTerm], task: Task, network: Network) -> None:
    """Reject the default loss, which expects logits, for a network that returns probabilities."""
    activation = network.final_activations.get(True)
    for term in _select_label_terms(terms, task):
        if activation and isinstance(term.criterion, DiceCE):
            raise PipelineError(
                f"the network ends in a {activation}, and the default loss applies another. Return "
                "logits, or configure a loss for probabilities in outputs_criterions."
            )


def check_undrawn_targets(
    terms: Iterable[CriterionTerm], task: Task, chains: TransformChains, cases: Sequence[Case]
) -> None:
    """Reject a loss that would treat a structure that is not drawn as background."""
    for term in terms:
        is_class_target = task.predicts_classes and term.target_group == task.target.group
        if is_class_target or not (term.config.is_loss and term.target_group):
            continue
        group = chains[term.target_group].source_group
        if names := [case.name for case in cases if case.open_source(group).undrawn_labels]:
            raise PipelineError(
                f"{term.name} cannot exclude the structures of {group} that are not drawn in "
                f"{format_names(names, 3)}. Only a loss on the main network's label map can."
            )


def check_dice_activations(phase: Phase, task: Task) -> None:
    """Reject a criterion of MONAI's Dice family that would be computed on logits."""
    for term in _select_label_terms(phase.objective.terms, task):
        dice = getattr(term.criterion, "dice", term.criterion)
        activations = [getattr(dice, name, True) for name in ("softmax", "sigmoid", "other_act")]
        if not (phase.network.final_activations.get(True) or any(activations)):
            raise PipelineError(
                f"{term.name} expects probabilities, but the network does not end in a softmax or "
                "sigmoid. Set `softmax: true` or `sigmoid: true` on the criterion; or, if the "
                "network does return probabilities, `other_act: {classpath: Identity}`."
            )


def _select_label_terms(terms: Sequence[CriterionTerm], task: Task) -> list[CriterionTerm]:
    """Return the terms that compare the main output with a label target."""
    terms = [term for term in terms if task.predicts_classes and term.output == MAIN_OUTPUT]
    return [term for term in terms if term.target_group == task.target.group]


def check_scheduler_length(phase: Phase, progress: TrainingProgress) -> None:
    """Reject a learning rate of 0 for all remaining steps, or for the last `tail_length` steps."""
    total_steps = progress.total_steps
    tail_length = max(progress.steps_per_epoch, total_steps // 10)
    first_step = max(progress.step, total_steps - tail_length - 1)
    if phase.optimizer.is_scheduled_to_zero([first_step, total_steps - 1]):
        raise PipelineError(
            f"{phase.metric_prefix}schedulers: the learning rate is 0 from step {first_step + 1} "
            f"or earlier, until the run ends at step {total_steps}. Lower Trainer.epochs, or "
            "lengthen the scheduler in a new run, which may start from initial_weights."
        )


def check_snapshots(
    cycle_count: int, config: TrainerConfig, model: ModelConfig, progress: TrainingProgress
) -> None:
    """Reject settings that conflict with a schedule of `cycle_count` snapshot cycles."""
    if cycle_count == 1:
        return
    definitions = model.get_network_definitions().values()
    if config.EarlyStopping or any(definition.network.schedulers for _, definition in definitions):
        raise PipelineError(
            f"{cycle_count} snapshots determine the learning rate and the last step; remove "
            "schedulers and EarlyStopping"
        )
    if progress.total_steps < cycle_count * model.network.nb_batch_per_step:
        raise PipelineError(f"{progress.total_steps} steps are too few for {cycle_count} snapshots")


def find_last_weighted_step(
    terms: Sequence[CriterionTerm], config: NetworkConfig, progress: TrainingProgress
) -> int:
    """Return the latest of the final step and the window boundaries with a non-zero loss weight.

    Raises:
        PipelineError: If the run would never update the parameters.
    """
    total_steps = progress.total_steps
    boundaries = {total_steps - 1}
    for term in terms:
        window_ends = itertools.accumulate(step_count for step_count, _ in term.weight_windows)
        boundaries |= {term.config.start, term.config.stop or 0, *window_ends}
    for step in sorted(boundaries, reverse=True) if total_steps >= config.nb_batch_per_step else ():
        if step < total_steps and any(term.get_weight(step) for term in terms):
            return step
    raise PipelineError(
        f"no weight would change in the run's {total_steps} steps. Check nb_batch_per_step, and "
        "the losses' start, stop and schedulers, which all count from step 0."
    )
