"""The extraction of a network's state dict from the checkpoint of another training program."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from pipeline.core.errors import PipelineError, format_names

# These are the keys of ignite and MONAI bundles, Lightning, torch's tutorials and nnU-Net.
_WRAPPER_KEYS = ("model", "state_dict", "model_state_dict", "network_weights", "network", "net")
# `DistributedDataParallel` and `torch.compile` add these components to every key.
_WRAPPER_PREFIXES = ("module", "_orig_mod")
_MAX_WRAPPER_DEPTH = 4


def unwrap_state_dict(checkpoint: Any, network_keys: Collection[str] = ()) -> dict[str, Any]:
    """Return the state dict in `checkpoint`, without the key prefixes of wrapper modules.

    Args:
        checkpoint: A state dict, or a mapping that has one under a key such as "model".
        network_keys: The state dict keys of the network to load, if they are known. A prefix that
            the network also has is then retained, and any other common prefix that prevents a
            match is removed, such as the attribute name in a Lightning module.

    Raises:
        PipelineError: If `checkpoint` contains no state dict.
    """
    state = checkpoint if isinstance(checkpoint, Mapping) else {}
    for _ in range(_MAX_WRAPPER_DEPTH):
        entries = (state.get(key) for key in _WRAPPER_KEYS)
        state = next((entry for entry in entries if isinstance(entry, Mapping)), state)
    if not any(isinstance(value, Tensor) for value in state.values()):
        raise PipelineError(
            "expected a state dict, or a mapping with one under any of the keys "
            f"{format_names(_WRAPPER_KEYS)} (got a {type(checkpoint).__name__} with the keys: "
            f"{format_names(state)})"
        )
    state = {str(key): value for key, value in state.items()}
    while state.keys().isdisjoint(network_keys):
        prefix = next(iter(state)).partition(".")[0]
        stripped_state = {key.removeprefix(f"{prefix}."): value for key, value in state.items()}
        is_common = all(key.startswith(f"{prefix}.") for key in state)
        is_wrapper = prefix in _WRAPPER_PREFIXES or stripped_state.keys() & network_keys
        if not (is_common and is_wrapper):
            break
        state = stripped_state
    return state
