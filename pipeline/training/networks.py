"""Builds the networks of a run: their modules, initial weights, devices and memory format."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from pipeline.config import konfai
from pipeline.config.dataset_schema import PatchConfig
from pipeline.config.instantiation import ClassResolver, inspect_parameters, instantiate_component
from pipeline.config.model_schema import MAIN_OUTPUT_NAME, ModelConfig, NetworkConfig
from pipeline.config.schema import TrainerConfig
from pipeline.core.errors import (
    ErrorCollector,
    PipelineError,
    add_error_context,
    wrap_external_errors,
)
from pipeline.core.geometry import format_shape
from pipeline.data.chains import get_input_names
from pipeline.data.data_module import DataModule
from pipeline.data.loader import Batch
from pipeline.data.patches import get_singleton_axes
from pipeline.models.checkpoints import load_checkpoint
from pipeline.models.layers import convert_module, replace_modules, to_channels_last_layer
from pipeline.models.network import NETWORK_SEARCH_MODULES, Network, build_module, preserve_buffers
from pipeline.models.tiling import Tiling
from pipeline.runtime.distributed import all_gather_object, get_world_size
from pipeline.strategies import Member
from pipeline.strategies.ensemble import Ensemble
from pipeline.tasks.analysis import TargetAnalyzer
from pipeline.training.data_parallel import broadcast_weights, convert_sync_batch_norm
from pipeline.training.freezing import freeze_modules
from pipeline.training.graph import GraphEvaluator, NetworkGraph
from pipeline.training.initial_weights import (
    build_channel_mappings,
    load_initial_weights,
    select_initial_weights,
)
from pipeline.training.step import set_global_seed

logger = logging.getLogger(__name__)

_AUTO_ARGUMENT = "auto"


def build_graph(
    ensemble: Ensemble,
    model: ModelConfig,
    data_module: DataModule,
    analyzer: TargetAnalyzer,
    member: Member,
    device: torch.device,
    is_resume: bool,
) -> tuple[NetworkGraph, dict[str, Any], list[str]]:
    """Instantiate every network of `model` on `device`, with the same weights on every rank.

    Args:
        ensemble: The source of the run's config and of the class resolver.
        model: The definitions of the networks.
        data_module: Determines `in_channels: auto` for the main network.
        analyzer: Determines `out_channels: auto` for the main network.
        member: Its seed initializes the parameters, and its index selects from `initial_weights`.
        device: The device of the networks.
        is_resume: Whether a checkpoint will be loaded, in which case `initial_weights` is not read.

    Returns:
        The graph, the constructor arguments of the main network with every `auto` resolved, and the
        keys of the cases that `initial_weights` was trained on.
    """
    input_specs = (data_module.tensor_specs[name] for name in get_input_names(data_module.chains))
    channel_counts = {"in_channels": sum(spec.channel_count for spec in input_specs)}
    if model.network.arguments.get("out_channels") == _AUTO_ARGUMENT:
        channel_counts["out_channels"] = analyzer.channel_count
    set_global_seed(member.seed)  # This follows the analysis, which may run random user transforms.
    networks, arguments, case_keys = {}, {}, []
    trainer, patch = ensemble.config.Trainer, ensemble.config.Trainer.Dataset.Patch
    for name, (key, definition) in model.get_network_definitions().items():
        channels = {} if name else channel_counts
        config, resolver = definition.network, ensemble.resolver
        module, tiling, arguments[name] = instantiate_network(
            definition.classpath, config, key, patch, channels, resolver
        )
        _initialize_layers(module, ensemble)
        module = convert_sync_batch_norm(module)
        networks[name] = Network(module, device, trainer.autocast, tiling, trainer.channels_last)
        with add_error_context(f"{key}.freeze"):
            freeze_modules(module, config.freeze)
        if config.initial_weights and not is_resume:
            case_keys += _load_weights(ensemble, model, name, member, module, arguments[name])
        broadcast_weights(module)
    case_keys = all_gather_object(case_keys)[0]
    graph = NetworkGraph(model, networks, data_module.chains, errors := ErrorCollector())
    errors.raise_errors()
    return graph, arguments[""], case_keys


def instantiate_network(
    classpath: str,
    config: NetworkConfig,
    key: str,
    patch: PatchConfig,
    channel_counts: Mapping[str, int],
    resolver: ClassResolver,
) -> tuple[nn.Module, Tiling | None, dict[str, Any]]:
    """Return the module of the section at `key`, its tiling and its resolved arguments."""
    with add_error_context(f"{key.rpartition('.')[0]}.classpath"):
        try:
            factory = resolver.resolve_classpath(classpath, NETWORK_SEARCH_MODULES)
        except PipelineError as error:
            if not isinstance(error.__cause__, ModuleNotFoundError):
                raise
            raise PipelineError(f"{error} {konfai.NETWORK_HINT}") from error
    tiling = Tiling(config.Patch, get_singleton_axes(patch)) if config.Patch else None
    if tiling and get_world_size() > 1 and 0 in patch.patch_size:
        raise PipelineError(
            f"{key}.Patch: ranks need the same number of tiles; set Dataset.Patch on every axis "
            f"(got patch_size={patch.patch_size})"
        )
    spatial_dims = 3 - len(tiling.singleton_axes if tiling else get_singleton_axes(patch))
    auto_values = {"spatial_dims": spatial_dims, **channel_counts}
    if tiling and "in_channels" in auto_values:
        auto_values["in_channels"] *= 1 + tiling.config.extend_slice
    arguments = {
        name: auto_values.get(name, argument) if argument == _AUTO_ARGUMENT else argument
        for name, argument in config.arguments.items()
    }
    errors = ErrorCollector()
    if (dim := config.dim) is not None:
        if dim != spatial_dims or arguments.get("spatial_dims", dim) != dim:
            errors.add_message(
                f"{key}.dim is {dim}, but the patch has {spatial_dims} axes longer than 1, and "
                f"spatial_dims is {arguments.get('spatial_dims', 'not set')}"
            )
        parameters = inspect_parameters(factory)[0]
        arguments |= {name: dim for name in ("dim", "spatial_dims") if name in parameters}
    with errors.collect():
        module = build_module(resolver, factory, arguments, key)
    errors.raise_errors()
    return module, tiling, arguments


def _initialize_layers(module: nn.Module, ensemble: Ensemble) -> None:
    config, resolver = ensemble.config.strategy, ensemble.resolver
    for layer in module.modules():
        if not isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            continue
        if config.weight_init != "default":
            with add_error_context("strategy.weight_init_params"):
                initializer = getattr(nn.init, f"{config.weight_init}_")
                instantiate_component(
                    resolver, initializer, config.weight_init_params or {}, layer.weight
                )
        if config.bias_init and layer.bias is not None:
            getattr(nn.init, f"{config.bias_init}_")(layer.bias)


def _load_weights(
    ensemble: Ensemble,
    model: ModelConfig,
    network_name: str,
    member: Member,
    module: nn.Module,
    arguments: Mapping[str, Any],
) -> list[str]:
    """Load `initial_weights` into `module`, and return the keys of their training cases."""
    key, definition = model.get_network_definitions()[network_name]
    config, resolver = definition.network, ensemble.resolver
    factory = resolver.resolve_classpath(definition.classpath, NETWORK_SEARCH_MODULES)
    with add_error_context(key):
        mappings = build_channel_mappings(config, module, resolver, factory, arguments)
    with add_error_context(f"{key}.initial_weights"):
        content = load_checkpoint(path := Path(str(config.initial_weights)))
        with add_error_context(str(path)):
            state, training_keys = select_initial_weights(
                content, module, network_name, member.index, ensemble.model_count
            )
            load_initial_weights(module, config, state, mappings)
    return training_keys


def prepare_networks(
    graph: NetworkGraph, config: TrainerConfig, devices: Sequence[torch.device], batch: Batch
) -> int:
    """Run each network on `batch`, and set its devices, recomputation and memory format.

    Returns:
        The number of output channels of the main network.
    """
    main_network, evaluator = graph.main_network, GraphEvaluator(graph, batch)
    inputs = evaluator.get_inputs(MAIN_OUTPUT_NAME)
    if (output := main_network.run_inference(inputs)).shape[2:] != inputs[0].shape[2:]:
        raise PipelineError(
            f"the network maps a batch of {format_shape(inputs[0].shape)} to "
            f"{format_shape(output.shape)}; its output must have the spatial shape of the patch"
        )
    # Apply both settings before any pass with gradients, which may otherwise run out of memory.
    if config.gpu_checkpoints:
        with add_error_context("Trainer.gpu_checkpoints"):
            split_across_devices(main_network, config.gpu_checkpoints, devices, inputs)
    for path in config.gradient_checkpoints:
        with add_error_context("Trainer.gradient_checkpoints"):
            _enable_recomputation(*find_checkpointed_module(graph, path))
    for network in graph.networks.values():
        network.module.eval()
    pass_names = {network: name for name, network in graph.networks_by_pass.items()}
    for network, name in pass_names.items():
        with add_error_context(f"the pass '{name}'") if name != MAIN_OUTPUT_NAME else nullcontext():
            with wrap_external_errors("one of its inputs"):
                inputs = evaluator.get_inputs(name)
            network.select_memory_format(inputs)
        if network is main_network and network.has_auxiliary_outputs:
            logger.warning("Note: the network returns auxiliary outputs, which are not used.")
    return output.shape[1]


def find_checkpointed_module(graph: NetworkGraph, path: str) -> tuple[Network, nn.Module]:
    """Return the network and the module at `path`, which may start with the name of a network."""
    name, _, module_path = path.partition(":")
    network = graph.networks.get(name, graph.main_network)
    return network, network.get_submodule(module_path if name in graph.networks else path)


def _enable_recomputation(network: Network, source_module: nn.Module) -> None:
    """Recompute the activations of `source_module` in the backward pass.

    The module is replaced by an instance of a subclass and not by a wrapper, so module paths, hooks
    and `state_dict` keys do not change.
    """

    class CheckpointedModule(type(to_channels_last_layer(source_module))):  # type: ignore[misc]
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            base_forward, call_counter = super().forward, itertools.count()

            # torch.compile rejects a general `context_fn`, so this function detects recomputation.
            def run_forward(*args: Any) -> Any:
                # A compiled graph is traced once, and updates the buffers once.
                if torch.compiler.is_compiling() or next(call_counter) == 0:
                    return base_forward(*args, **kwargs)
                # Batch norm would otherwise count the batch again in each backward pass.
                with preserve_buffers(self), network.forward_context():
                    return base_forward(*args, **kwargs)

            return checkpoint(run_forward, *args, use_reentrant=False)

    replacements = {source_module: convert_module(source_module, CheckpointedModule)}
    replace_modules(network.module, lambda module: replacements.get(module, module))


def split_across_devices(
    network: Network, paths: Sequence[str], devices: Sequence[torch.device], inputs: list[Tensor]
) -> None:
    """Assign modules to `devices` in execution order, changing device at each module in `paths`."""
    pending_paths = {network.get_submodule(path): path for path in paths}
    devices_by_module: dict[nn.Module, torch.device] = {}

    def assign_device(module: nn.Module, _inputs: Any) -> None:
        pending_paths.pop(module, None)
        devices_by_module.setdefault(module, devices[len(paths) - len(pending_paths)])

    with ExitStack() as stack, preserve_buffers(network.module), torch.no_grad():
        for module in network.module.modules():
            stack.enter_context(module.register_forward_pre_hook(assign_device))
        network.module.train()
        network(inputs)
    if pending_paths:
        raise PipelineError(f"the module '{pending_paths.popitem()[1]}' does not run")
    for module, device in devices_by_module.items():  # A submodule overrides its parent's device.
        module.to(device)
    network.forward_context = partial(_DeviceTransferMode, devices)


class _DeviceTransferMode(TorchFunctionMode):
    """Runs each operation on the last of `devices` that stores one of its operands.

    Activations therefore move to the device of the parameters, and a skip connection is transferred
    where it is used.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._device_indices = {device: index for index, device in enumerate(devices)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        devices = {tensor.device for tensor in tensors} & self._device_indices.keys()
        if len(devices) > 1 and (name := getattr(func, "__name__", "")) not in ("to", "copy_"):
            device = max(devices, key=self._device_indices.__getitem__)
            if name.endswith("_"):  # The first operand of an in-place operation cannot move.
                device = tensors[0].device
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return func(*args, **(kwargs or {}))
