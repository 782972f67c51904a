"""Loads `initial_weights` into a network, and adapts them to other input or output channels."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.config.fields import to_list
from pipeline.config.instantiation import ClassResolver
from pipeline.config.model_schema import NetworkConfig
from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.models.channels import ChannelKind, find_channel_argument
from pipeline.models.model_file import StateDict, parse_model
from pipeline.models.network import build_module_preserving_rng
from pipeline.models.state_dicts import unwrap_state_dict

logger = logging.getLogger(__name__)


class ChannelMapping(NamedTuple):
    """Defines the weights of each input or output channel by the channels of the source network."""

    kind: ChannelKind
    source_channels: Sequence[Sequence[int]]
    """The source's channels for each channel. A channel without any is initialized randomly."""
    axes: Mapping[str, Sequence[int]]
    """For each key of the state dict, the axes whose length depends on the channel count."""

    def map_axis(self, tensor: Tensor, axis: int) -> Tensor:
        """Return `tensor` with the network's channels on `axis`. A new channel is NaN."""
        indices = [index for entry in self.source_channels for index in entry]
        if max(indices, default=0) >= tensor.shape[axis]:
            raise PipelineError(
                f"initial_{self.kind}_channels has the index {max(indices)}, but the file's "
                f"network has {tensor.shape[axis]} {self.kind} channels"
            )
        matrix = torch.zeros(len(self.source_channels), tensor.shape[axis])
        for row, entry in zip(matrix, self.source_channels, strict=True):
            row[list(entry)] = 1
        if self.kind == "input" and axis == 1:
            # A layer sums over this axis, so the copies of a weight must add up to the original.
            matrix /= matrix.sum(0).clamp(min=1)
        else:
            matrix /= matrix.sum(1, keepdim=True)
        return (tensor.float().movedim(axis, -1) @ matrix.T).movedim(-1, axis)


def build_channel_mappings(
    config: NetworkConfig,
    module: nn.Module,
    resolver: ClassResolver,
    factory: Any,
    arguments: Mapping[str, Any],
) -> list[ChannelMapping]:
    """Return the mappings of `initial_input_channels` and `initial_output_channels`.

    A second network with another channel count shows which tensors depend on that count. These
    include residual shortcuts from the input and deep-supervision heads, in any architecture.
    """
    entries_by_kind: dict[ChannelKind, Sequence[Any] | None] = {
        "input": config.initial_input_channels,
        "output": config.initial_output_channels,
    }
    mappings = []
    for kind, entries in entries_by_kind.items():
        if entries is None:
            continue
        with add_error_context(f"initial_{kind}_channels"):
            name, count = find_channel_argument(factory, arguments, kind)
            if len(entries) != count:
                raise PipelineError(f"expected one entry for each of {name}={count}, got {entries}")
            variant = _build_variant(resolver, factory, {**arguments, name: count}, name)
        source_channels: list[list[int]] = [
            [] if entry is None else to_list(entry) for entry in entries
        ]
        axes = _find_resized_axes(module.state_dict(), variant.state_dict())
        mappings.append(ChannelMapping(kind, source_channels, axes))
    return mappings


def _build_variant(
    resolver: ClassResolver, factory: Any, arguments: Mapping[str, Any], name: str
) -> nn.Module:
    """Build the network with a larger value of the argument `name`."""
    with suppress(PipelineError):  # VNet, for example, requires a divisor of 16.
        return build_module_preserving_rng(
            resolver, factory, {**arguments, name: arguments[name] + 1}, name
        )
    return build_module_preserving_rng(
        resolver, factory, {**arguments, name: 2 * arguments[name]}, name
    )


def _find_resized_axes(state: StateDict, other_state: StateDict) -> dict[str, list[int]]:
    return {
        key: [axis for axis, length in enumerate(tensor.shape) if length != other.shape[axis]]
        for key, tensor in state.items()
        if isinstance(tensor, Tensor) and (other := other_state.get(key)) is not None
    }


def select_initial_weights(
    content: Any, module: nn.Module, network_name: str, member_index: int, model_count: int
) -> tuple[StateDict, list[str]]:
    """Return the state dict for one network of a member, and the keys of its training cases.

    If the file's `content` is a model of `model_count` members, the member at `member_index` is
    selected, and otherwise member 0.
    """
    if not (isinstance(content, Mapping) and "signature" in content):
        return unwrap_state_dict(content, module.state_dict().keys()), []
    model = parse_model(content)
    index = member_index if len(model.states) == model_count else 0
    state = model.states[index]
    if network_name and model.training_state:
        state = model.training_state["trainer_states"][index]["networks"].get(network_name, state)
    return state, model.signature.dataset.training_keys[index]


def load_initial_weights(
    module: nn.Module, config: NetworkConfig, state: StateDict, mappings: Sequence[ChannelMapping]
) -> None:
    """Load the tensors of `state` that match `module` by name and, after `mappings`, by shape.

    Raises:
        PipelineError: If most parameters have no match, or a frozen parameter has none.
    """
    current_state, matches = module.state_dict(), {}
    for key, tensor in current_state.items():
        if not (isinstance(tensor, Tensor) and isinstance(state.get(key), Tensor)):
            continue
        if (source := _map_channels(key, state[key], tensor.shape, mappings)) is not None:
            matches[key] = source
    parameters = dict(module.named_parameters())
    missing_parameters = [key for key in parameters if key not in matches]
    missing_count = sum(parameters[key].numel() for key in missing_parameters)
    if 2 * missing_count >= sum(tensor.numel() for tensor in parameters.values()):
        raise PipelineError(
            "most of the network's parameters have no match by name and shape, such as "
            f"{format_names(missing_parameters, 3)}. The file is from another network. To plan a "
            "config with the network of a model file, run `pipeline init STORE --from-model MODEL`."
        )
    new_keys = set(missing_parameters)
    for key in {key for mapping in mappings for key in matches if mapping.axes.get(key)}:
        if (is_new := matches[key].isnan()).any():
            matches[key] = torch.where(is_new, current_state[key].cpu(), matches[key])
            new_keys.add(key)
    frozen_keys = [key for key in parameters if not parameters[key].requires_grad]
    if config.freeze and (random_keys := sorted(new_keys.intersection(frozen_keys))):
        raise PipelineError(
            f"the file has no weights for {format_names(random_keys, 3)}, and `freeze` would "
            "retain their random initial values. Remove their module from `freeze`."
        )
    module.load_state_dict(matches, strict=False)
    if missing_keys := [key for key in current_state if key not in matches]:
        message = "Note: %s has no matching tensor for %s."
        logger.warning(message, config.initial_weights, format_names(missing_keys))


def _map_channels(
    key: str, tensor: Tensor, shape: torch.Size, mappings: Sequence[ChannelMapping]
) -> Tensor | None:
    """Return the source's `tensor` for the entry `key` of `shape`, or None if it does not match."""
    for mapping in mappings:
        for axis in mapping.axes.get(key, ()):
            if tensor.ndim != len(shape) or shape[axis] != len(mapping.source_channels):
                return None  # The axis also has other features, in an unknown order.
            tensor = mapping.map_axis(tensor, axis)
    return tensor if tensor.shape == shape else None
