"""The constructor arguments that set a network's channel counts."""

from collections.abc import Mapping
from typing import Any, Literal

from pipeline.config.instantiation import inspect_parameters
from pipeline.core.errors import PipelineError, format_names

type ChannelKind = Literal["input", "output"]

_ARGUMENT_NAMES: dict[ChannelKind, list[str]] = {
    "input": ["in_channels", "input_channels", "n_input_channels", "in_chans", "n_channels"],
    "output": ["out_channels", "num_classes", "output_channels", "n_classes", "classes"],
}


def find_channel_argument(
    factory: Any, arguments: Mapping[str, Any], kind: ChannelKind
) -> tuple[str, int]:
    """Return the name and the value of the argument that sets a channel count.

    Args:
        factory: The class or function that creates the network.
        arguments: Its arguments, which override its default values.
        kind: The channels to look up.

    Raises:
        PipelineError: If no integer argument has one of the conventional names.
    """
    parameters, _ = inspect_parameters(factory)
    values = {name: parameter.default for name, parameter in parameters.items()} | dict(arguments)
    for name in _ARGUMENT_NAMES[kind]:
        if type(values.get(name)) is int:
            return name, values[name]
    raise PipelineError(
        f"the {kind} channels of {factory.__name__} cannot be adapted, because it has none of the "
        f"integer arguments {format_names(_ARGUMENT_NAMES[kind])}"
    )
