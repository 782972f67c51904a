"""Builds the trainer of one member from the config and the data, and validates both."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence

import torch

from pipeline.config.model_schema import ModelConfig
from pipeline.config.schema import TrainerConfig
from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.data.data_module import DataModule
from pipeline.data.device_cache import measure_device_memory
from pipeline.data.loader import Batch, Loader
from pipeline.data.memory_plan import log_memory_plan
from pipeline.models.model_file import Signature
from pipeline.runtime.distributed import get_rank, get_world_size
from pipeline.strategies import Member
from pipeline.strategies.ensemble import Ensemble
from pipeline.tasks import Task, create_task
from pipeline.tasks.analysis import TargetAnalyzer
from pipeline.tasks.base import TargetEncoder
from pipeline.training import checks
from pipeline.training.compilation import ForwardCompiler
from pipeline.training.data_parallel import GradientReducer
from pipeline.training.dry_run import dry_run_backward, dry_run_losses
from pipeline.training.graph import MAIN_OUTPUT, NetworkGraph
from pipeline.training.metric_logging import ImageLogger
from pipeline.training.model_selection import VALIDATION_DICE
from pipeline.training.networks import build_graph, prepare_networks
from pipeline.training.objective import CriterionTerm, Objective, build_terms, create_default_term
from pipeline.training.optim import NetworkOptimizer
from pipeline.training.progress import TrainingProgress, parse_time_limit
from pipeline.training.signature import build_signature
from pipeline.training.step import Phase
from pipeline.training.step_results import StepResultQueue
from pipeline.training.trainer import Trainer
from pipeline.training.undrawn import ClassMaps
from pipeline.training.validation import Validator
from pipeline.training.weights import EarlyStopping, ExponentialMovingAverage, WeightTracker

logger = logging.getLogger(__name__)


def build_trainer(
    ensemble: Ensemble,
    member: Member,
    devices: Sequence[torch.device],
    *,
    resumed_signature: Signature | None = None,
    is_dry_run: bool = False,
) -> Trainer:
    """Return the trainer of `member` at step 0. No file is written.

    Every network and criterion runs once on zeros, so that an invalid config fails before the
    cache is filled.

    Args:
        ensemble: The config, the cases and the members of the run.
        member: The member to train.
        devices: The devices of this rank. There are several only with `gpu_checkpoints`.
        resumed_signature: That of the checkpoint that will be loaded instead of `initial_weights`.
        is_dry_run: Whether to read no voxels and leave the cache empty.

    Raises:
        PipelineError: If the config is invalid for the data.
    """
    config, device = ensemble.config.Trainer, devices[0]
    if (model := config.Model) is None:
        raise PipelineError("Trainer.Model: this key is required")
    data_module = ensemble.create_data_module(member)
    data_module.set_device(device)
    chains, tensor_specs = data_module.chains, data_module.tensor_specs
    cases = data_module.open_all_cases()
    analyzer = TargetAnalyzer(model, data_module, cases, is_dry_run)

    # Build the networks, their criteria and the loaders.
    graph, network_arguments, inherited_keys = build_graph(
        ensemble, model, data_module, analyzer, member, device, resumed_signature is not None
    )
    terms = {
        name: build_terms(definition.network, key, graph, ensemble.resolver)
        for name, (key, definition) in model.get_network_definitions().items()
    }
    definitions = (definition for _, definition in model.get_network_definitions().values())
    if resumed_signature and any(definition.network.initial_weights for definition in definitions):
        inherited_keys = list(resumed_signature.dataset.collect_training_keys())
    validation_cases = _select_validation_cases(ensemble, member, set(inherited_keys))
    loader, validation_loader = data_module.create_loaders(
        get_rank(), get_world_size(), validation_cases
    )
    progress = TrainingProgress(len(loader), config.epochs, parse_time_limit(config.max_time))
    checks.check_snapshots(member.snapshots, config, model, progress)
    channel_count = prepare_networks(graph, config, devices, loader.create_zero_batch())

    # Derive the task and the model's signature from the data and the output channels.
    activation = graph.main_network.final_activations.get(False)
    task = create_task(target := analyzer.build_target(channel_count, activation, member.train))
    signature = build_signature(
        ensemble, member, data_module, target, network_arguments, inherited_keys
    )
    checks.check_target_leak(signature, chains, config.Dataset)
    terms[""] = terms[""] or [create_default_term(task)]
    checks.check_logit_losses(terms[""], task, graph.main_network)
    label_groups = [name for name, spec in tensor_specs.items() if spec.role == "label"]
    encoder = task.create_encoder(label_groups, device)
    class_maps = ClassMaps(target, chains, cases)
    checks.check_undrawn_targets(itertools.chain(*terms.values()), task, chains, cases)

    def create_zero_batch() -> Batch:
        return class_maps.add_to_batch(loader.create_zero_batch())

    phases = _build_phases(ensemble, model, graph, terms, encoder, loader, create_zero_batch)

    # Set up logging, validation and the selection of the final weights.
    image_logger = ImageLogger(config.data_log, graph, data_module, task)
    weight_step = checks.find_last_weighted_step(terms[""], model.network, progress)
    is_leaked, validator = checks.is_target_in_inputs(signature, chains), None
    if validation_loader is not None:
        validator = Validator(
            validation_loader, graph, phases, encoder, class_maps, weight_step, is_leaked
        )
    weight_tracker = _build_weight_tracker(config, member, progress, phases, task, bool(validator))

    has_graph_memory = False
    if not is_dry_run:
        if device.type == "cuda":
            has_graph_memory = _plan_device_memory(data_module, graph, phases, create_zero_batch)
        log_memory_plan(data_module.memory_plan, config.Dataset)
        data_module.fill_cache()
    return Trainer(
        config=ensemble.config,
        member=member,
        data_module=data_module,
        training_loader=loader,
        graph=graph,
        task=task,
        class_maps=class_maps,
        signature=signature,
        phases=phases,
        progress=progress,
        compiler=ForwardCompiler(config, phases, progress, len(ensemble.members), has_graph_memory),
        step_results=StepResultQueue(encoder),
        validator=validator,
        weight_tracker=weight_tracker,
        image_logger=image_logger,
    )


def _select_validation_cases(
    ensemble: Ensemble, member: Member, inherited_keys: set[str]
) -> Sequence[str]:
    """Omit the patients that `initial_weights` was trained on, unless no other patient remains."""
    if not (seen_cases := ensemble.find_seen_cases(member.validation, inherited_keys)):
        return member.validation
    unseen_cases = [case for case in member.validation if case not in seen_cases]
    consequence = "Validation and the final scores omit those cases."
    if not unseen_cases:
        consequence = (
            "No other case remains, so the logged validation metrics are too optimistic, as is any "
            "selection of weights by them. The final scores omit those cases."
        )
    message = "Note: initial_weights was trained on the patients of the validation cases %s. %s"
    logger.warning(message, format_names(seen_cases), consequence)
    return unseen_cases or member.validation


def _build_phases(
    ensemble: Ensemble,
    model: ModelConfig,
    graph: NetworkGraph,
    terms_by_network: Mapping[str, Sequence[CriterionTerm]],
    encoder: TargetEncoder,
    loader: Loader,
    create_zero_batch: Callable[[], Batch],
) -> list[Phase]:
    """Return a phase for each network that has criteria."""
    phases, score_mode = [], EarlyStopping.get_mode(ensemble.config.Trainer.EarlyStopping)
    for name, (key, definition) in model.get_network_definitions().items():
        if not (terms := terms_by_network[name]):
            continue
        with add_error_context(key):
            network = graph.networks[name]
            optimizer = NetworkOptimizer(
                definition.network, network, ensemble.resolver, len(loader), score_mode
            )
            objective = Objective(terms, encoder, network.device)
            reducer = GradientReducer(optimizer.parameters)
            phases.append(Phase(name and f"{name}/", network, objective, optimizer, reducer))
            dry_run_losses(phases[-1], graph, create_zero_batch())
    return phases


def _plan_device_memory(
    data_module: DataModule,
    graph: NetworkGraph,
    phases: Sequence[Phase],
    create_zero_batch: Callable[[], Batch],
) -> bool:
    """Assign the memory that a step does not need to the cache. Return whether CUDA graphs fit."""

    def run_passes() -> None:
        for phase in phases:
            dry_run_backward(phase, graph, create_zero_batch())

    memory = measure_device_memory(graph.main_network.device, run_passes)
    data_module.plan_device_cache(memory.cache_budget_bytes)
    return memory.can_fit_cuda_graphs


def _build_weight_tracker(
    config: TrainerConfig,
    member: Member,
    progress: TrainingProgress,
    phases: Sequence[Phase],
    task: Task,
    has_validation: bool,
) -> WeightTracker:
    metric_names = _list_metric_names(config, phases, task, has_validation)
    early_stopping = EarlyStopping(config.EarlyStopping, metric_names)
    logger.debug("The checkpoint score is the sum of %s", early_stopping.monitored_metrics)
    ema = ExponentialMovingAverage(phases[0].network.module, config.ema_decay)
    divergence_metric = _select_divergence_metric(phases[0].objective.terms, task, has_validation)
    return WeightTracker(progress, member.snapshots, ema, early_stopping, divergence_metric)


def _list_metric_names(
    config: TrainerConfig, phases: Sequence[Phase], task: Task, has_validation: bool
) -> list[str]:
    """Return the metrics that `EarlyStopping.monitor` may name, validation metrics first."""
    criterion_names = [
        phase.metric_prefix + name
        for phase in phases
        for name in ("loss", *(term.name for term in phase.objective.terms))
    ]
    validation_names = [*criterion_names, *task.patch_metrics] if has_validation else []
    if config.whole_case_validation:
        if not has_validation:
            raise PipelineError("Trainer.whole_case_validation: there are no validation cases")
        validation_names.append(f"case_{task.metrics.primary_metric}")
    training_names = [f"train/{name}" for name in criterion_names]
    return [f"validation/{name}" for name in validation_names] + training_names


def _select_divergence_metric(
    terms: Sequence[CriterionTerm], task: Task, has_validation: bool
) -> str:
    """Return Dice or a loss on the target, as the total may have adversarial or late terms."""
    group = task.target.group
    losses = [term for term in terms if term.config.is_loss and term.target_group == group]
    if not has_validation:
        losses.sort(key=lambda term: term.config.start)
        # No metric has an empty name, so without such a loss nothing is tracked.
        return next((f"train/{term.name}" for term in losses if term.config.stop is None), "")
    if "dice" in task.patch_metrics:
        return VALIDATION_DICE
    loss_names = (term.name for term in losses if term.output == MAIN_OUTPUT)
    return f"validation/{next(loss_names, 'loss')}"
