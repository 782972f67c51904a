"""The named tensors of a training step: the groups of the batch and the outputs of the networks.

A pass is one call of a network. The main network has the pass `output`, and the `passes` key of
any network defines more.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.config.model_schema import MAIN_OUTPUT_NAME, ModelConfig
from pipeline.core.errors import ErrorCollector, PipelineError
from pipeline.data.chains import TransformChains, get_input_names
from pipeline.models.network import FinalActivation, Network
from pipeline.models.tiling import NetworkOutputs, TileCallback


class TensorReference(NamedTuple):
    """Identifies a group of the batch, or the output of a module in one pass."""

    pass_name: str | None
    """The name of the pass, or None for a group."""
    path: str
    """The group name or the module path. An empty path is the return value of the network."""

    def __str__(self) -> str:
        prefix = "" if self.pass_name == MAIN_OUTPUT_NAME else self.pass_name
        return ":".join(filter(None, [prefix, self.path])) or MAIN_OUTPUT_NAME


type InvalidLabels = dict[tuple[str, int], Tensor]
"""Maps a group and its class count to an invalid label of each sample, or `NO_INVALID_LABEL`."""

MAIN_OUTPUT = TensorReference(MAIN_OUTPUT_NAME, "")


class NetworkGraph:
    """The dependency graph of the passes that a model config defines.

    Args:
        config: The definitions of the networks and their passes.
        networks: The networks by name.
        chains: The transform chains, which define the groups.
        errors: Receives the errors of the passes. The graph is then valid only for resolving names.

    Attributes:
        networks: The networks by name. The name of the main network is the empty string.
        networks_by_pass: The network that each pass calls.
        inputs_by_pass: The tensors that each pass receives.
        upstream_networks: For each pass, every network that its outputs depend on.
    """

    def __init__(
        self,
        config: ModelConfig,
        networks: Mapping[str, Network],
        chains: TransformChains,
        errors: ErrorCollector,
    ) -> None:
        self.networks, self.main_network, self.groups = networks, networks[""], list(chains)
        self.networks_by_pass = {MAIN_OUTPUT_NAME: self.main_network}
        self._aliases_by_network, pass_configs = {}, []
        for network_name, (key, definition) in config.get_network_definitions().items():
            self._aliases_by_network[networks[network_name]] = definition.network.output_names
            for name, input_names in definition.network.passes.items():
                if name in self.networks_by_pass or name in chains or ":" in name:
                    errors.add_message(
                        f"{key}.passes.{name}: the name is already used by a pass or a group, or "
                        "contains a colon. Rename the pass."
                    )
                    continue
                self.networks_by_pass[name] = networks[network_name]
                pass_configs.append((name, f"{key}.passes.{name}", input_names))
        main_inputs = [TensorReference(None, group) for group in get_input_names(chains)]
        self.inputs_by_pass = {MAIN_OUTPUT_NAME: main_inputs}
        for name, key, input_names in pass_configs:
            self.inputs_by_pass[name] = []
            for input_name in input_names:
                with errors.collect(key):
                    self.inputs_by_pass[name].append(self.resolve_tensor(input_name))
        with errors.collect():
            self.upstream_networks = {
                name: self._find_networks(name) for name in self.inputs_by_pass
            }

    def resolve_tensor(self, name: str, include_groups: bool = True) -> TensorReference:
        """Resolve a tensor name from the config, and register a hook if it names a module.

        `CT` is a group, `a:b` is a module of the main network, and `fake:a:b` is a module in the
        pass `fake`.
        """
        groups = self.groups if include_groups else []
        if name in groups:
            return TensorReference(None, name)
        pass_name, _, path = name.partition(":")
        if pass_name not in self.networks_by_pass:
            pass_name, path = MAIN_OUTPUT_NAME, name
        aliases = self._aliases_by_network[self.networks_by_pass[pass_name]]
        path = aliases.get(path, path).replace(".", ":")
        if path in ("", MAIN_OUTPUT_NAME):
            return TensorReference(pass_name, "")
        other_names = [*self.networks_by_pass, *groups] if pass_name == MAIN_OUTPUT_NAME else []
        self.networks_by_pass[pass_name].register_output_hook(path, [*other_names, *aliases])
        return TensorReference(pass_name, path)

    def list_dependent_passes(self, network: Network) -> list[str]:
        """Return the names of the passes whose outputs depend on `network`."""
        return [name for name, networks in self.upstream_networks.items() if network in networks]

    def _find_networks(self, pass_name: str, dependents: tuple[str, ...] = ()) -> set[Network]:
        """Return the networks that the outputs of `pass_name` depend on."""
        if pass_name in dependents:
            raise PipelineError(f"the passes {' and '.join(dependents)} form a dependency cycle")
        networks = {self.networks_by_pass[pass_name]}
        for reference in self.inputs_by_pass[pass_name]:
            if reference.pass_name:
                networks |= self._find_networks(reference.pass_name, (*dependents, pass_name))
        return networks


class GraphEvaluator:
    """Computes the tensors of one batch on first access, and caches them.

    Args:
        graph: The networks and their passes.
        group_tensors: The tensors of the batch, by group.
        gradient_passes: The names of the passes that run with gradients enabled.
        cached_outputs: The outputs of the passes that have already run, by pass name.

    Attributes:
        outputs_by_pass: The outputs of the passes that have run.
        encoded_targets: A cache of groups in the encoding that criteria receive.
        invalid_labels: The results of the label checks that the criteria have run.
    """

    def __init__(
        self,
        graph: NetworkGraph,
        group_tensors: Mapping[str, Tensor],
        gradient_passes: Collection[str] = (),
        cached_outputs: Mapping[str, NetworkOutputs] | None = None,
    ) -> None:
        self.group_tensors, self._graph = group_tensors, graph
        self._gradient_passes = gradient_passes
        self.outputs_by_pass = {} if cached_outputs is None else dict(cached_outputs)
        self.encoded_targets: dict[str, Tensor] = {}
        self.invalid_labels: InvalidLabels = {}

    def has_tensor(self, reference: TensorReference) -> bool:
        """Return False for a module that did not run. Some modules run only in training mode."""
        return reference.pass_name is None or reference.path in self.run_pass(reference.pass_name)

    def get_heads(self, reference: TensorReference) -> list[Tensor]:
        """Return the referenced tensor, followed by its deep-supervision heads."""
        if reference.pass_name is None:
            return [self.group_tensors[reference.path]]
        if not self.has_tensor(reference):
            raise PipelineError(f"the module '{reference}' does not run, so it has no output")
        network = self._graph.networks_by_pass[reference.pass_name]
        if network.has_auxiliary_outputs and reference != MAIN_OUTPUT and not reference.path:
            last_child_name, _ = [*network.module.named_children()][-1]
            raise PipelineError(
                f"'{reference}' is several tensors. Select one by its module path, such as "
                f"'{reference}:{last_child_name}'."
            )
        return self.run_pass(reference.pass_name)[reference.path]

    def get_final_activation(self, reference: TensorReference) -> FinalActivation:
        """Return the last operation of the network of `reference`, in its current mode."""
        network = self._graph.networks_by_pass[str(reference.pass_name)]
        return network.final_activations.get(network.module.training)

    def get_inputs(self, pass_name: str) -> list[Tensor]:
        return [self.get_heads(reference)[0] for reference in self._graph.inputs_by_pass[pass_name]]

    def run_pass(self, pass_name: str, tile_callback: TileCallback | None = None) -> NetworkOutputs:
        """Return the outputs of a pass. With `tile_callback`, cached outputs are recomputed."""
        if pass_name not in self.outputs_by_pass or tile_callback:
            inputs, network = self.get_inputs(pass_name), self._graph.networks_by_pass[pass_name]
            with torch.set_grad_enabled(pass_name in self._gradient_passes):
                self.outputs_by_pass[pass_name] = network.compute_outputs(inputs, tile_callback)
        return self.outputs_by_pass[pass_name]
