"""The assembly of a model file from the parts that an importer has translated."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config.dataset_schema import PatchConfig
from pipeline.config.instantiation import ClassResolver
from pipeline.core.errors import PipelineError, format_names
from pipeline.data.chains import build_chains
from pipeline.models.model_file import (
    MODEL_FORMAT,
    ModelFile,
    ModelSignature,
    SourceSignature,
    StateDict,
    TargetSpec,
    WindowSettings,
    get_software_versions,
    parse_model,
)
from pipeline.models.network import NETWORK_SEARCH_MODULES, build_module_preserving_rng


def assemble_model(
    states: Sequence[StateDict],
    *,
    network: ModelSignature,
    sources: Mapping[str, SourceSignature],
    transforms: Mapping[str, Sequence[Any]],
    target: TargetSpec,
    label_names: Mapping[str, str],
    patch: PatchConfig,
    spacings: Sequence[Sequence[float]],
    windows: WindowSettings | None,
    **settings: Any,
) -> ModelFile:
    """Return a model that `predict` can load without `--trust-code`.

    Args:
        states: The state dict of each member.
        network: The class and the arguments of the network.
        sources: The input groups, in the order of the network's channels.
        transforms: The entries of the transform chain of each input group and of the target group.
        target: The meaning of the network's output.
        label_names: The name of each label value.
        patch: The training patch.
        spacings: The minimum and the maximum z, y, x spacing after the transforms.
        windows: The windows of every member.
        settings: Other fields of `Signature`.

    Raises:
        PipelineError: If a part is invalid or not allowlisted, or a state does not fit the network.
    """
    encoding = {
        group: {"groups_dest": {group: {"is_input": group in sources, "transforms": list(chain)}}}
        for group, chain in transforms.items()
    }
    dataset = {
        "sources": sources,
        "spacings": spacings,
        "patch": patch,
        "target": target,
        "label_names": label_names,
        "trained_on": [[]] * len(states),
        "patients": {},
    }
    signature = {
        "dataset": dataset,
        "model": network,
        "software": get_software_versions(),
        **settings,
    }
    signature |= {"encodings": [encoding] * len(states), "windows": [windows] * len(states)}
    model = parse_model(MODEL_FORMAT.add_version({"signature": signature, "states": list(states)}))
    resolver = ClassResolver(Path(), is_trusted=False)
    build_chains(model.signature.encodings[0], resolver)
    factory = resolver.resolve_classpath(network.classpath, NETWORK_SEARCH_MODULES)
    expected_state = build_module_preserving_rng(
        resolver, factory, network.arguments, "network"
    ).state_dict()
    for state in states:
        check_state(state, expected_state)
    return model


def check_state(state: StateDict, expected_state: StateDict) -> None:
    """Raise a PipelineError unless `state` has the keys and the shapes of `expected_state`."""
    keys_by_problem = {
        "missing": [key for key in expected_state if key not in state],
        "unexpected": [key for key in state if key not in expected_state],
        "of another shape": [
            key
            for key, tensor in expected_state.items()
            if key in state and getattr(state[key], "shape", None) != tensor.shape
        ],
    }
    problems = [f"{key}: {format_names(keys, 3)}" for key, keys in keys_by_problem.items() if keys]
    if problems:
        raise PipelineError(f"the weights do not match the network ({'; '.join(problems)})")
