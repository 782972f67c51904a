"""Instantiates the components of a config without data, to collect their errors.

Each function that builds a part of a run is called without the results of the others.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import get_args

import torch
from torch import nn

from pipeline.config import konfai
from pipeline.config.dataset_schema import DatasetConfig, PatchConfig
from pipeline.config.fields import recover_section
from pipeline.config.instantiation import ClassResolver, validate_arguments
from pipeline.config.model_schema import (
    ModelConfig,
    NetworkConfig,
    NetworkDefinition,
    is_network_file,
)
from pipeline.config.schema import Config, DataLogEntry, EarlyStoppingConfig, StrategyConfig
from pipeline.core.errors import ErrorCollector, PipelineError, suggest_name
from pipeline.core.volume import Role
from pipeline.data.chains import AugmentationLists, TransformChain, TransformChains, build_chains
from pipeline.models.network import Network
from pipeline.strategies.ensemble import resolve_strategy
from pipeline.tasks import get_task_class
from pipeline.training.freezing import freeze_modules
from pipeline.training.graph import NetworkGraph
from pipeline.training.networks import find_checkpointed_module, instantiate_network
from pipeline.training.objective import build_terms
from pipeline.training.optim import SchedulerSequence, build_optimizer
from pipeline.training.weights import EarlyStopping

_CPU = torch.device("cpu")
_PLACEHOLDER_CHANNELS = {"in_channels": 1, "out_channels": 2}


def check_components(config: Config, errors: ErrorCollector) -> None:
    """Add the errors of the transforms, the strategy and the networks of `config` to `errors`."""
    trainer_config, dataset_config = config.Trainer, config.Trainer.Dataset
    resolver, chains = ClassResolver(config.directory), _create_empty_chains(dataset_config)
    with errors.collect():
        build_chains(dataset_config.groups_src, resolver)
    with errors.collect():
        AugmentationLists.from_config(dataset_config, chains, resolver)
    with errors.collect():
        strategy = resolve_strategy(config.strategy, resolver)
        with errors.collect("strategy"):
            sibling_keys = list(StrategyConfig.model_fields)
            validate_arguments(resolver, strategy, config.strategy.arguments, 1, sibling_keys)
    with errors.collect():
        EarlyStopping.get_mode(trainer_config.EarlyStopping)
    for name in (trainer_config.EarlyStopping or EarlyStoppingConfig()).monitor:
        if "/" not in name:  # Any other name depends on the criteria.
            with errors.collect():
                EarlyStopping(EarlyStoppingConfig(monitor=[name]), _list_task_metrics())
    if trainer_config.Model is None:
        return
    graph = _check_model(trainer_config.Model, dataset_config.Patch, chains, resolver, errors)
    for entry in map(DataLogEntry.from_string, trainer_config.data_log):
        with errors.collect(f"Trainer.data_log: {entry.tensor_name}"):
            graph.resolve_tensor(entry.tensor_name)
    for path in trainer_config.gradient_checkpoints:
        with errors.collect("Trainer.gradient_checkpoints"):
            find_checkpointed_module(graph, path)
    for path in trainer_config.gpu_checkpoints:
        with errors.collect("Trainer.gpu_checkpoints"):
            graph.main_network.get_submodule(path)


def _list_task_metrics() -> list[str]:
    """Return the metrics that a run of any task may log, besides those of its criteria."""
    names = ["loss"]
    for task_class in map(get_task_class, get_args(Role)):
        names += [*task_class.patch_metrics, f"case_{task_class.metrics.primary_metric}"]
    return [f"validation/{name}" for name in names]


def _create_empty_chains(config: DatasetConfig) -> TransformChains:
    return {
        name: TransformChain(name, source_group, group_config.is_input, (), ())
        for source_group, source_config in config.groups_src.items()
        for name, group_config in source_config.groups_dest.items()
    }


def _check_model(
    model: ModelConfig,
    patch: PatchConfig,
    chains: TransformChains,
    resolver: ClassResolver,
    errors: ErrorCollector,
) -> NetworkGraph:
    """Check the networks with their criteria and optimizers, and return their graph."""
    networks, configs = {}, {}
    for name, (key, definition) in model.get_network_definitions().items():
        networks[name] = _build_network(definition, key, patch, resolver, errors)
        configs[key] = definition.network
        if not isinstance(networks[name], _UnbuiltNetwork):
            with errors.collect(f"{key}.freeze"):
                freeze_modules(networks[name].module, definition.network.freeze)
        for nested_name, section in konfai.find_subnetworks(definition.network.arguments).items():
            nested_key = f"{key}.{nested_name}"
            if nested_config := recover_section(NetworkConfig, section, errors, nested_key):
                configs[nested_key] = nested_config
    graph = NetworkGraph(model, networks, chains, errors)
    for key, config in configs.items():
        with errors.collect():
            build_terms(config, key, graph, resolver)
        parameters = [torch.zeros(2, 2, requires_grad=True)]
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(parameters)
        with errors.collect(key):
            optimizer = build_optimizer(config.optimizer, parameters, resolver)
        with errors.collect(key):
            SchedulerSequence(config, resolver, 1, "min").attach_optimizer(optimizer)
    return graph


def _build_network(
    definition: NetworkDefinition,
    key: str,
    patch: PatchConfig,
    resolver: ClassResolver,
    errors: ErrorCollector,
) -> Network:
    """Build a network, if necessary without its invalid arguments, for the names of its modules."""
    classpath, config = definition.classpath, definition.network
    if is_network_file(classpath):  # Reading the file has failed.
        return _UnbuiltNetwork(nn.Identity(), _CPU, autocast=False)
    channels = _PLACEHOLDER_CHANNELS if isinstance(definition, ModelConfig) else {}
    with errors.collect():
        module, tiling, _ = instantiate_network(classpath, config, key, patch, channels, resolver)
        return Network(module, _CPU, False, tiling)
    valid_values = {
        name: value
        for name, value in config
        if not any(message.startswith(f"{key}: {name}: ") for message in errors.messages)
    }
    config = NetworkConfig.model_construct(**valid_values | {"dim": None})
    with suppress(PipelineError):
        module, tiling, _ = instantiate_network(classpath, config, key, patch, channels, resolver)
        return Network(module, _CPU, False, tiling)
    return _UnbuiltNetwork(nn.Identity(), _CPU, autocast=False)


class _UnbuiltNetwork(Network):
    """A placeholder for a network that cannot be instantiated, so that its modules are unknown."""

    def get_submodule(self, path: str, additional_names: Sequence[str] = ()) -> nn.Module:
        message = (
            "this name cannot be checked until the network is built. Unless it is a module path of "
            "that network, write `output` for the network's result, or the name of a pass."
        )
        hint = suggest_name(path, additional_names)
        raise PipelineError(f"{message} {hint}" if hint.startswith("Did") else message)
