"""The translation of a model's network to a component of a MONAI bundle's config."""

import inspect
import re
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from pipeline.config.instantiation import ClassResolver, get_offline_arguments, validate_arguments
from pipeline.io.migration import Record
from pipeline.models.model_file import ModelSignature
from pipeline.models.network import NETWORK_SEARCH_MODULES

CONFIG_PREFIXES = ("$", "@", "%")
"""MONAI reads a string with one of these prefixes as an expression, a reference or a macro."""
_RESERVED_KEY_PATTERN = re.compile(r"_\w+_|.*(#|::).*", re.DOTALL)
_ABSOLUTE_PATH_PATTERN = re.compile(r"[/~]|[A-Za-z]:[/\\]")
_STANDALONE_MODULES = ("pipeline.models.unet", "pipeline.models.nnunet")


class NetworkTranslator:
    """Builds `network_def`, whose classes must be importable without this package.

    Attributes:
        component: The value of `network_def`.
        source_paths: The modules of this package that the bundle needs in scripts/.
        package_names: The top-level packages from which the bundle imports classes.
        problems: Each cause for which the bundle cannot have this network.
    """

    def __init__(
        self, signature: ModelSignature, resolver: ClassResolver, input_count: int
    ) -> None:
        self._resolver, self.problems = resolver, list[str]()
        self.source_paths, self.package_names = set[Path](), set[str]()
        self._local_names = {Path(name).parts[0].removesuffix(".py") for name in signature.code}
        factory = resolver.resolve_classpath(signature.classpath, NETWORK_SEARCH_MODULES)
        self.component = self._translate_component(factory, signature.arguments)
        if input_count > 1 and hasattr(factory, "forward"):
            try:
                inspect.signature(factory.forward).bind("self", "input")
            except TypeError:
                self.problems.append("the network takes each input as a separate argument")

    def _translate_component(self, factory: Any, arguments: Mapping[str, Any]) -> Record:
        component: Record = {"_target_": self._locate_class(factory)}
        values = validate_arguments(self._resolver, factory, arguments, 0, ())
        for name, value in (values | get_offline_arguments(factory)).items():
            if isinstance(nested := arguments.get(name), dict) and "classpath" in nested:
                nested = dict(nested)
                nested_class = self._resolver.resolve_classpath(
                    nested.pop("classpath"), ["torch.nn"]
                )
                component |= {name: self._translate_component(nested_class, nested)}
            else:
                component |= self._translate_value(name, {name: value})
        return component

    def _translate_value(self, name: str, value: Any) -> Any:
        """Return the JSON form of the argument `name`, or of a part of it."""
        match value:
            case Enum():
                return self._translate_value(name, value.value)
            case type():
                return {"_target_": "pydoc.locate", "path": self._locate_class(value)}
            case list() | tuple():
                return [self._translate_value(name, element) for element in value]
            case dict() if all(isinstance(key, str) for key in value):
                if any(map(_RESERVED_KEY_PATTERN.fullmatch, value)):
                    self.problems.append(
                        f"the network argument {name} has a key that MONAI reserves"
                    )
                return {key: self._translate_value(name, value[key]) for key in value}
            case str() if value.startswith(CONFIG_PREFIXES):
                self.problems.append(f"MONAI would evaluate the network argument {name}={value!r}")
            case str() if _ABSOLUTE_PATH_PATTERN.match(value):
                self.problems.append(f"the network argument {name} is a path of this machine")
            case str() | int() | float() | None:
                return value
            case _:
                self.problems.append(f"the network argument {name} has no JSON form")
        return None

    def _locate_class(self, target: Any) -> str:
        module_name, package_name = target.__module__, target.__module__.partition(".")[0]
        if module_name in _STANDALONE_MODULES:
            self.source_paths.add(path := Path(inspect.getfile(target)))
            return f"scripts.{path.stem}.{target.__name__}"
        if package_name.startswith("_local_") or package_name in self._local_names:
            self.problems.append(
                f"{target.__name__} is defined by embedded code; use --format onnx"
            )
        elif package_name == "pipeline":
            self.problems.append(f"{target.__name__} requires pipeline; use --format onnx")
        self.package_names.add(package_name)
        return f"{module_name}.{target.__name__}"
