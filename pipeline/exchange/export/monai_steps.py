"""The translation of a MONAI transform to a step that calls it on the full volume."""

import inspect
import json
import re
from collections.abc import Sequence
from importlib import metadata

import torch

from pipeline.config.fields import ComponentConfig
from pipeline.config.instantiation import ClassResolver, validate_arguments
from pipeline.core.errors import PipelineError
from pipeline.io.migration import Record
from pipeline.transforms.adapters.invocation import select_key_arguments

# These transforms preserve the channels, and their array and dictionary forms are equivalent.
_CLASSPATH_PATTERN = re.compile(
    r"(?:monai\.transforms[\w.]*[.:])?("
    r"ScaleIntensity|ScaleIntensityRange|ScaleIntensityRangePercentiles|NormalizeIntensity"
    r"|ClipIntensityPercentiles|ThresholdIntensity|ShiftIntensity|StdShiftIntensity|AdjustContrast"
    r"|HistogramNormalize|GaussianSmooth|GaussianSharpen|MedianSmooth"
    r"|Flip|Orientation|Spacing|CropForeground)d?"
)
_ADAPTER_ARGUMENTS = {"halo", "inverse"}
_UNSUPPORTED_ARGUMENTS = ("source_key", "mask_key", "factor_key", "lazy", "return_coords")


def find_monai_name(classpath: str) -> str | None:
    """Return the name of the array form of an exportable MONAI transform, or else None."""
    match = _CLASSPATH_PATTERN.fullmatch(classpath)
    return match[1] if match else None


def translate_monai_transform(
    config: ComponentConfig, groups: Sequence[str], role: str, resolver: ClassResolver
) -> Record:
    """Return the step for a transform that `find_monai_name` accepts.

    Args:
        config: The transform's entry in its chain.
        groups: The destination group and the source group of the chain.
        role: The role of the source group.
        resolver: An untrusted resolver.

    Raises:
        PipelineError: If an argument cannot be reproduced.
    """
    name, arguments = str(find_monai_name(config.name)), dict(config.arguments)
    array_class = resolver.resolve_classpath(name, ["monai.transforms"])
    definition = resolver.resolve_classpath(config.name, ["monai.transforms"])
    if definition is not array_class:
        arguments = select_key_arguments(arguments, groups)
        if arguments.get("source_key") == arguments["keys"]:
            del arguments["source_key"]
    for key in filter(arguments.get, _UNSUPPORTED_ARGUMENTS):
        raise PipelineError(f"has the unsupported argument {key}={arguments[key]}")
    if name != "Spacing" and arguments.get("dtype") not in (None, "float32", "float64"):
        raise PipelineError(f"has the unsupported argument dtype={arguments['dtype']}")
    if name == "Spacing" and (role != "image" or arguments.get("mode") in ("nearest", 0)):
        raise PipelineError("selects nearest neighbors, whose ties depend on rounding errors")
    if name == "Orientation":
        arguments.setdefault("labels", None)  # Otherwise, MONAI emits a FutureWarning.
    dictionary_names = set(inspect.signature(definition).parameters)
    dictionary_names -= inspect.signature(array_class).parameters.keys()
    for key in dictionary_names | _ADAPTER_ARGUMENTS:
        arguments.pop(key, None)
    values = validate_arguments(resolver, array_class, arguments, 0, ())
    try:
        values = json.loads(json.dumps(values, allow_nan=False, default=torch.Tensor.tolist))
    except (TypeError, ValueError):
        raise PipelineError("has an argument that has no JSON form") from None
    version = metadata.version("monai")
    return {"operation": "monai", "name": name, "arguments": values, "monai_version": version}
