"""Resolution of class paths, and instantiation with arguments checked against the signature."""

__lazy_modules__ = ["pipeline.transforms.base"]

import hashlib
import importlib
import inspect
import logging
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from inspect import Parameter
from pathlib import Path
from types import ModuleType, SimpleNamespace, UnionType
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from pipeline.config import konfai
from pipeline.config.fields import to_list
from pipeline.core.errors import (
    ErrorCollector,
    PipelineError,
    format_exception,
    suggest_name,
)
from pipeline.transforms.base import Transform

logger = logging.getLogger(__name__)

_LIBRARY_PACKAGES = ("torch", "monai", "pipeline")
# An untrusted model file may name only classes in these modules that derive from `Transform` or
# from one of these base classes, which are strings so that neither library has to be imported.
_ALLOWED_MODULES = (
    *("torch.nn.", "monai.networks.", "monai.transforms."),
    *(
        "pipeline.models.unet.",
        "pipeline.models.nnunet.",
        "pipeline.models.dints.",
        "pipeline.transforms.",
    ),
)
_ALLOWED_BASE_CLASSES = {"torch.nn.modules.module.Module", "monai.transforms.transform.Transform"}
# These classes access files or the network, or call a function that an argument names.
_DENIED_CLASS_NAMES = re.compile(
    "^(Load|Save|Write)|TorchIO|TorchVision|CuCIM|Lambda|DataStats|Parallel"
    "|Transchex|MultiModal|CellSam|MILModel|LPIPS|TextEncoder"
)
_OFFLINE_ARGUMENTS = {"pretrained": False, "pretrained_url": None}
_UNION_TYPES = (typing.Union, UnionType)  # They are the same class only from Python 3.14.


@dataclass(frozen=True)
class ClassResolver:
    """Resolves the class paths of one config or model file, and imports its local modules.

    Attributes:
        directory: The directory that contains the local modules.
        is_trusted: If false, only allowlisted classes of torch, MONAI and pipeline are resolved.
    """

    directory: Path
    is_trusted: bool = True
    _local_files: dict[str, Path] = field(default_factory=dict)

    @staticmethod
    def from_embedded_sources(
        sources: Mapping[str, str], directory: Path, is_trusted: bool
    ) -> "ClassResolver":
        """Extract the source files of a model file to `directory`, but only if `is_trusted`.

        `sources` maps each relative path to the file's bytes, decoded as Latin-1.
        """
        for name, source_text in sources.items() if is_trusted else ():
            if not (path := (directory / name).resolve()).is_relative_to(directory.resolve()):
                raise PipelineError(f"the model file has code at '{name}', outside its directory")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source_text.encode("latin-1"))
        return ClassResolver(directory, is_trusted)

    def resolve_classpath(self, classpath: str, search_modules: Sequence[str]) -> Any:
        """Import and return the class or function that `classpath` names.

        Args:
            classpath: `a.b:C`, `a:b:C` or `a.b.C`, which are equivalent, or an unqualified name.
            search_modules: The modules in which an unqualified name is looked up, in order.

        Raises:
            PipelineError: If the import fails, or the name does not exist or is not allowed.
        """
        module_name, _, name = classpath.replace(".py:", ":").replace(":", ".").rpartition(".")
        module_name = module_name.replace("/", ".").lstrip(".")
        if module_name and not (self.is_trusted or f"{module_name}.".startswith(_ALLOWED_MODULES)):
            raise _create_untrusted_error(classpath)
        module_names = [module_name] if module_name else search_modules
        class_names: list[str] = []
        for module in map(self._import_module, module_names):
            if callable(target := getattr(module, name, None)):
                if not self.is_trusted and not _is_allowed_class(target):
                    raise _create_untrusted_error(classpath)
                logger.debug("Resolved %s in module %s", classpath, module.__name__)
                return target
            class_names += [attribute for attribute in dir(module) if attribute[0].isupper()]
        suggestion = konfai.CLASS_HINTS.get(classpath) or suggest_name(name, class_names)
        raise PipelineError(f"there is no '{name}' in {' or '.join(module_names)}. {suggestion}")

    def resolve_class_argument(self, classpath: str) -> type:
        """Return a class that is passed as an argument, such as the type of a network's layers.

        Its recipient instantiates it with arguments that are not checked. An untrusted model file
        may therefore pass only the layers of torch, which cannot download or call anything.
        """
        target = self.resolve_classpath(classpath, ["torch.nn"])
        if not isinstance(target, type):
            raise PipelineError(f"expected a class, but '{classpath}' is a {type(target).__name__}")
        if not (self.is_trusted or target.__module__.startswith("torch.nn.modules.")):
            raise _create_untrusted_error(classpath)
        return target

    def read_local_sources(self) -> dict[str, bytes]:
        """Read the local modules that have been imported, by their path within `directory`."""
        paths = sorted(set(self._local_files.values()))
        return {path.relative_to(self.directory).as_posix(): path.read_bytes() for path in paths}

    def allow_local_imports(self, target: Any) -> AbstractContextManager[None]:
        """Allow `target` to import local modules during a call, if its own module is local."""
        is_local = getattr(target, "__module__", "").startswith(self._package_name)
        return self._track_local_imports() if is_local else nullcontext()

    @property
    def _package_name(self) -> str:
        """A package name unique to `directory`, so that two directories can have a model.py."""
        return f"_local_{hashlib.sha256(bytes(self.directory)).hexdigest()[:12]}"

    def _has_local_module(self, module_name: str) -> bool:
        path = self.directory / module_name
        return Path(f"{path}.py").is_file() or any(path.glob("*.py"))

    def _import_module(self, module_name: str) -> ModuleType:
        root_name = module_name.partition(".")[0]
        try:
            if root_name in _LIBRARY_PACKAGES or not self._has_local_module(root_name):
                return importlib.import_module(module_name)
            return self._import_local_module(module_name)
        except Exception as error:
            hint = f" Local modules must be in {self.directory}." * isinstance(error, ImportError)
            message = f"cannot import {module_name}: {format_exception(error)}.{hint}"
            raise PipelineError(message) from error

    def _import_local_module(self, module_name: str) -> ModuleType:
        package_name = self._package_name
        if not self._local_files:  # Reimport, as the files may have changed since an earlier run.
            for name in [name for name in sys.modules if name.startswith(package_name)]:
                del sys.modules[name]
        spec = ModuleSpec(package_name, None, is_package=True)
        spec.submodule_search_locations = [str(self.directory)]
        sys.modules.setdefault(package_name, module_from_spec(spec))
        importlib.invalidate_caches()
        with self._track_local_imports():
            return importlib.import_module(f"{package_name}.{module_name}")

    @contextmanager
    def _track_local_imports(self) -> Iterator[None]:
        """Add `directory` to `sys.path`, and record the local modules that the block imports."""
        package_name, previous_modules = self._package_name, set(sys.modules)
        sys.path.insert(0, str(self.directory))
        try:
            yield
        finally:
            sys.path.remove(str(self.directory))
            for module_name in set(sys.modules) - previous_modules:
                path = Path(vars(sys.modules[module_name]).get("__file__") or "")
                root_name = module_name.removeprefix(f"{package_name}.").partition(".")[0]
                is_local_file = path.suffix == ".py" and path.is_relative_to(self.directory)
                if is_local_file and self._has_local_module(root_name):
                    self._local_files[module_name] = path
                    if not module_name.startswith(package_name):
                        del sys.modules[module_name]


def _is_allowed_class(target: Any) -> bool:
    if not isinstance(target, type) or _DENIED_CLASS_NAMES.search(target.__name__):
        return False
    module_prefix = f"{target.__module__}."
    if module_prefix.startswith("monai.transforms.utility."):
        return True  # MapLabelValue and others in this module have no base class.
    base_names = {f"{base.__module__}.{base.__name__}" for base in target.__mro__}
    has_allowed_base = bool(base_names & _ALLOWED_BASE_CLASSES) or issubclass(target, Transform)
    return has_allowed_base and module_prefix.startswith(_ALLOWED_MODULES)


def _create_untrusted_error(classpath: str) -> PipelineError:
    return PipelineError(
        f"the model uses '{classpath}', which is not an allowlisted network or transform of torch, "
        "MONAI or pipeline. It may run arbitrary code: pass --trust-code if you trust its author."
    )


def instantiate_component(
    resolver: ClassResolver,
    target: Any,
    arguments: Mapping[str, Any],
    *args: Any,
    sibling_keys: Sequence[str] = (),
) -> Any:
    """Validate `arguments`, and call `target(*args, **arguments)`.

    Args:
        resolver: The resolver that returned `target`. It also resolves nested class paths.
        target: A class or a function.
        arguments: The keyword arguments from the config.
        args: The positional arguments, such as the parameters for an optimizer.
        sibling_keys: The schema's keys in the same section, which are suggested for a typo.

    Raises:
        PipelineError: If an argument is unknown, missing or invalid, or if `target` raises.
    """
    kwargs = validate_arguments(resolver, target, arguments, len(args), sibling_keys)
    try:
        with resolver.allow_local_imports(target):
            return target(*args, **kwargs)
    except (ValueError, PipelineError) as error:
        raise PipelineError(str(error)) from error
    except Exception as error:
        parameters, _ = inspect_parameters(target)
        # Only the call determines whether the function that receives **kwargs accepts a key.
        for name in arguments.keys() - parameters:
            if f"unexpected keyword argument '{name}'" in str(error):
                message = _format_unknown_key(name, [*parameters, *sibling_keys])
                raise PipelineError(message) from error
        raise PipelineError(format_exception(error)) from error


def validate_arguments(
    resolver: ClassResolver,
    target: Any,
    arguments: Mapping[str, Any],
    positional_count: int,
    sibling_keys: Sequence[str],
) -> dict[str, Any]:
    """Check `arguments` against the parameters of `target` after the first `positional_count`.

    Returns:
        The arguments, converted to the types that the parameters are annotated with.
    """
    parameters, has_var_keyword = inspect_parameters(target)
    parameters = dict(list(parameters.items())[positional_count:])
    kwargs, errors = dict(arguments), ErrorCollector()
    for name, value in arguments.items():
        if name not in parameters and not has_var_keyword:
            errors.add_message(_format_unknown_key(name, [*parameters, *sibling_keys]))
            continue
        with errors.collect(name):
            if isinstance(value, dict) and "classpath" in value:  # The argument is itself a module.
                nested_class = resolver.resolve_classpath(value["classpath"], ["torch.nn"])
                nested_arguments = {key: value[key] for key in value if key != "classpath"}
                kwargs[name] = instantiate_component(resolver, nested_class, nested_arguments)
            elif classpath := _get_class_argument(value, parameters.get(name)):
                kwargs[name] = resolver.resolve_class_argument(classpath)
            elif name in parameters:
                kwargs[name] = _convert_argument(value, parameters[name])
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in kwargs:
            errors.add_message(f"{name}: this key is required")
    errors.raise_errors()
    if not resolver.is_trusted:  # A model file contains its weights, and must not download any.
        kwargs |= get_offline_arguments(target)
    return kwargs


def get_offline_arguments(target: Any) -> dict[str, Any]:
    """Return the arguments that prevent `target` from downloading pretrained weights."""
    parameters, _ = inspect_parameters(target)
    return {name: value for name, value in _OFFLINE_ARGUMENTS.items() if name in parameters}


def _get_class_argument(value: Any, parameter: Parameter | None) -> str | None:
    """Return the class path in `{class: path}`, or a string for a parameter of the type `type`."""
    if isinstance(value, dict) and value.keys() == {"class"}:
        return str(value["class"])
    hint = parameter.annotation if parameter else Any
    hints = typing.get_args(hint) if typing.get_origin(hint) in _UNION_TYPES else [hint]
    origins = {typing.get_origin(hint) or hint for hint in hints}
    return value if isinstance(value, str) and type in origins and str not in origins else None


def _format_unknown_key(key: str, valid_keys: Sequence[str]) -> str:
    return f"{key}: unknown key. {suggest_name(key, valid_keys)}"


def inspect_parameters(target: Any) -> tuple[dict[str, Parameter], bool]:
    """Return the named parameters of `target`, and whether it accepts **kwargs.

    Annotations are evaluated. If a constructor accepts **kwargs, the parameters of its base class
    are included as optional ones, because it may forward them.
    """
    functions = [target]
    if is_class := isinstance(target, type):
        functions = [
            vars(base)["__init__"]
            for base in target.__mro__[:-1]
            # `Module.__init__` declares **kwargs, but rejects every argument.
            if "__init__" in vars(base) and base.__module__ != "torch.nn.modules.module"
        ]
    parameters: dict[str, Parameter] = {}
    for depth, function in enumerate(functions):
        function_parameters = list(inspect.signature(function).parameters.values())[is_class:]
        for parameter in function_parameters:
            if parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
                hint = _get_type_hint(parameter, function)
                if depth and parameter.default is parameter.empty:  # The subclass may provide it.
                    parameter = parameter.replace(default=...)
                parameters.setdefault(parameter.name, parameter.replace(annotation=hint))
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in function_parameters):
            return parameters, depth > 0
    return parameters, bool(functions)


def _get_type_hint(parameter: Parameter, function: Any) -> Any:
    """Evaluate the annotation of `parameter`, or infer a type from its default value."""
    if parameter.annotation is parameter.empty:
        hints_by_type = {bool: bool, int: int | float | list[Any], float: float | list[Any]}
        return hints_by_type.get(type(parameter.default), Any)
    annotated_object = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        global_names = inspect.unwrap(function).__globals__
        return typing.get_type_hints(annotated_object, global_names, include_extras=True)["hint"]
    except (NameError, TypeError, AttributeError):  # The name is imported under TYPE_CHECKING.
        return Any


def _convert_argument(value: Any, parameter: Parameter) -> Any:
    hint = parameter.annotation
    if value is None and (parameter.default is None or hint not in (bool, int, float)):
        return None  # Libraries often accept None to omit a layer, although the hint excludes it.
    try:
        adapter = TypeAdapter(tuple[hint], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]
        (coerced_value,) = adapter.validate_python((value,))
    except (PydanticUserError, TypeError):
        return value
    except ValidationError as error:
        if typing.get_origin(hint) is typing.Annotated:
            raise PipelineError(f"{error.errors()[0]['msg']} (got {value!r})") from None
        coerced_value = value if _is_per_axis_list(value, hint) else _convert_to_tensor(value, hint)
    if coerced_value is None or _count_booleans(value) > _count_booleans(coerced_value):
        expected_type = inspect.formatannotation(hint).replace("collections.abc.", "")
        raise PipelineError(f"expected {expected_type} (got {value!r})")
    return value if isinstance(coerced_value, typing.Iterator) else coerced_value


def _is_per_axis_list(value: Any, hint: Any) -> bool:
    """Return whether `value` has per-axis strides, which MONAI accepts for `Sequence[int]`."""
    level_strides = value if isinstance(value, list) and hint == Sequence[int] else [None]
    return all(type(stride) is int for level in level_strides for stride in to_list(level))


def _convert_to_tensor(value: Any, hint: Any) -> Any:
    """Convert numbers, such as class weights, if `hint` allows a tensor. Otherwise return None."""
    torch = sys.modules.get("torch")
    if torch and torch.Tensor in (hint, *typing.get_args(hint)):
        numbers = value if isinstance(value, list) else [value]
        if all(type(number) in (int, float) for number in numbers):
            return torch.tensor(value, dtype=torch.float32)
    return None


def _count_booleans(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_count_booleans, value))
    return int(isinstance(value, bool))
