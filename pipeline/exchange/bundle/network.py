"""The translation of a bundle's network and of its inferer."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import nn

from pipeline.config.instantiation import ClassResolver, get_offline_arguments
from pipeline.core.errors import PipelineError
from pipeline.core.geometry import format_shape
from pipeline.exchange.bundle.config import Component
from pipeline.exchange.bundle.translation import Arguments, Translation
from pipeline.models.model_file import ModelSignature, PaddingMode, WindowSettings
from pipeline.models.network import (
    NETWORK_SEARCH_MODULES,
    FinalActivation,
    Network,
    build_module_preserving_rng,
)

_PROBE_LENGTH = 64
_PADDING_MODES: dict[str, PaddingMode] = {
    "constant": "constant",
    "replicate": "edge",
    "reflect": "reflect",
    "circular": "wrap",
}
_Overlap = Annotated[float, Field(ge=0, lt=1)]


class _InfererArguments(Arguments):
    ignored_names = (
        *("sw_batch_size", "sw_device", "device", "progress", "cache_roi_weight_map"),
        *("cpu_thresh", "buffer_steps", "buffer_dim"),
    )
    roi_size: int | Annotated[list[int | None], Field(min_length=2, max_length=3)]
    overlap: _Overlap | list[_Overlap] = 0.25
    mode: Literal["constant", "gaussian"] = "constant"
    sigma_scale: Annotated[float, Field(ge=0.125, le=0.125)] = 0.125
    padding_mode: Literal["constant", "replicate", "reflect", "circular"] = "constant"
    cval: float = 0
    with_coord: Literal[False] = False


class _SliceInfererArguments(_InfererArguments):
    spatial_dim: Literal[0, 1, 2] = 0


class Inferer(NamedTuple):
    """The translated inferer. Each list is in MONAI's axis order."""

    window_shape: list[int]
    """A 0 is the full extent, and a 1 marks the axis that a 2D network does not receive."""
    settings: WindowSettings
    pad_value: float
    padding_mode: PaddingMode


def translate_inferer(
    translation: Translation, inferer: Component | None, spatial_dims: int
) -> Inferer | None:
    """Translate `inferer`, or MONAI's default inferer if it is None."""
    arguments: _InfererArguments | None
    match inferer and inferer.class_name:
        case None | "SimpleInferer":
            arguments = _InfererArguments(roi_size=0)
            translation.notes.append(
                "The bundle has no sliding window, so the memory of a prediction grows with the "
                "scan. To limit it, pass --window to predict."
            )
        case "SlidingWindowInferer" | "SlidingWindowInfererAdapt" | "SliceInferer" if inferer:
            is_sliced = inferer.class_name == "SliceInferer"
            schema = _SliceInfererArguments if is_sliced else _InfererArguments
            arguments = translation.parse_arguments(inferer, schema)
        case _:
            assert inferer
            translation.add_problem(inferer.key, f"the inferer {inferer.target} has no translation")
            return None
    if arguments is None:
        return None
    roi_size, overlap = arguments.roi_size, arguments.overlap
    lengths = [roi_size] * spatial_dims if isinstance(roi_size, int) else roi_size
    window_shape = [max(0, length or 0) for length in lengths]
    if len(window_shape) == 2:
        window_shape.insert(getattr(arguments, "spatial_dim", 2), 1)
    overlaps = [*overlap, 0.0][:3] if isinstance(overlap, list) else [overlap] * 3
    if len(overlaps) != 3 or len(window_shape) != 3:
        translation.add_problem("inferer", f"expected 2 or 3 axes, got {roi_size=} and {overlap=}")
        return None
    is_gaussian = arguments.mode == "gaussian"
    settings = WindowSettings(overlap=overlaps, convention="monai", is_blended=is_gaussian)
    return Inferer(window_shape, settings, arguments.cval, _PADDING_MODES[arguments.padding_mode])


def translate_network(
    translation: Translation, network: Component
) -> tuple[ModelSignature, nn.Module] | None:
    """Return the signature of `network` and an instance, or None if there is a problem."""
    problem_count, resolver = len(translation.problems), ClassResolver(Path(), is_trusted=False)
    arguments = _convert_module(translation, network, resolver)
    classpath = arguments.pop("classpath")
    if len(translation.problems) > problem_count:
        return None
    if network.class_name == "SwinUNETR":
        arguments.pop("img_size", None)  # MONAI 1.5 removed it. It never affected the weights.
    match network.class_name, network.arguments.get("dints_space"):
        case "DiNTS", Component(class_name="TopologyInstance"):
            del arguments["dints_space"]["classpath"]
            classpath = "pipeline.models.dints:SearchedDiNTS"
    with translation.collect_errors(network.key):
        factory = resolver.resolve_classpath(classpath, NETWORK_SEARCH_MODULES)
        module = build_module_preserving_rng(resolver, factory, arguments, network.class_name)
        # A bundle's `amp` applies only on CUDA, whereas autocast would also apply on a CPU.
        fields: dict[str, Any] = {"patch": None, "autocast": False, "code": {}}
        return ModelSignature(classpath=classpath, arguments=arguments, **fields), module
    return None


def probe_network(
    module: nn.Module, channel_count: int, window_shape: list[int]
) -> tuple[int, FinalActivation]:
    """Run `module` once, and return its number of output channels and its final activation.

    Raises:
        PipelineError: If the network rejects a window, or its output has another shape.
    """
    network = Network(module, torch.device("cpu"), autocast=False)
    shape = [length or _PROBE_LENGTH for length in window_shape if length != 1]
    small_shape = [min(length, _PROBE_LENGTH) for length in shape]
    try:
        output = network.run_inference([torch.zeros(1, channel_count, *small_shape)])
    except PipelineError:  # A transformer may accept only the size of the window.
        output = network.run_inference([torch.zeros(1, channel_count, *(small_shape := shape))])
    if list(output.shape[2:]) != small_shape:
        raise PipelineError(
            f"the network maps a window of {format_shape(small_shape)} to an output of "
            f"{format_shape(output.shape)}; expected one value for each voxel and channel"
        )
    return output.shape[1], network.final_activations.get(False)


def _convert_module(
    translation: Translation, module: Component, resolver: ClassResolver
) -> dict[str, Any]:
    """Return the arguments of `module` and its `classpath`, as a config writes a nested module."""
    classpath = module.target if "." in module.target else f"monai.networks.nets.{module.target}"
    arguments = translation.select_arguments(module, ["device"]) or {}
    try:  # The model file contains all weights, so not even `--trust-code` may download any.
        arguments |= get_offline_arguments(resolver.resolve_classpath(classpath, ()))
    except PipelineError:
        message = f"{module.target} is not an allowlisted network of MONAI or torch"
        translation.add_problem(module.key, f"{message}, and no script is imported")
    for name, value in module.arguments.items():
        if isinstance(value, Component):
            arguments[name] = _convert_module(translation, value, resolver)
        elif _contains_component(value):
            translation.add_problem(f"{module.key}#{name}", "a list of modules is not supported")
    return {"classpath": classpath, **arguments}


def _contains_component(value: Any) -> bool:
    elements = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, list | dict)
    return any(map(_contains_component, elements)) if is_container else isinstance(value, Component)
