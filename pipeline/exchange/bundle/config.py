"""A bundle's config as data, with its references and macros resolved.

No `$` expression is compiled or executed. Its syntax tree is compared with a fixed list of idioms,
and any other expression becomes an `Unresolved` value, which is an error only where it is needed.
"""

import ast
import itertools
import os
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.config.yaml_text import MAX_NODES, parse_yaml
from pipeline.core.errors import PipelineError, add_error_context
from pipeline.io.files import read_json, read_text
from pipeline.models.checkpoints import load_checkpoint

type _Key = tuple[str, ...]

CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
_MAX_DEPTH, _MAX_MESSAGE_LENGTH = 60, 100
_SEPARATOR_PATTERN = re.compile(r"#|::")
_REFERENCE_PATTERN = re.compile(r"@((?:#|::)*\w+(?:(?:#|::)\w+)*)")
_MACRO_PATTERN = re.compile(r"%(?:(.+?\.(?:json|ya?ml))(?:#|::|$))?(.*)", re.DOTALL)
_CONSTANT_PATTERN = re.compile(
    r"(?:monai\.utils\.(?:enums\.)?)?CommonKeys\.(IMAGE|LABEL|PRED)"
    r"|(?:torch|np|numpy)\.(b?float\d*|half|double|u?int\d+|long)"
)
_RESERVED_KEYS = ("_target_", "_disabled_", "_requires_", "_desc_")


@dataclass(frozen=True)
class Component:
    """A mapping with a `_target_`, which MONAI would instantiate."""

    key: str
    target: str
    arguments: dict[str, Any]
    is_disabled: Any = False
    """A boolean, or an `Unresolved` expression."""

    @property
    def class_name(self) -> str:
        """The name of a MONAI class without its module. Any other target is not changed."""
        name = self.target.rpartition(".")[2] if self.target.startswith("monai.") else self.target
        return re.sub(r"(?<=[a-z])(D|Dict)$", "d", name)


@dataclass(frozen=True)
class Invocation:
    """A statement that runs a component, such as `$@evaluator.run()`."""

    component: Component


@dataclass(frozen=True)
class Unresolved:
    """A value that cannot be determined without running code."""

    key: str
    reason: str
    syntax_tree: ast.expr | None = field(default=None, compare=False)
    uses_component: bool = False
    """Whether the expression refers to a component, which it could modify."""


class _UnknownIdiomError(Exception):
    """An expression matches no idiom. The argument is the operand that caused this, if any."""


def read_config_file(path: Path) -> dict[str, Any]:
    """Parse a JSON or YAML file that contains a mapping."""
    if path.suffix == ".json":
        content = read_json(path)
    else:
        text = read_text(path)
        with add_error_context(str(path)):
            content = parse_yaml(text)
    if not isinstance(content, dict):
        raise PipelineError(f"{path} must contain a mapping, got {type(content).__name__}")
    return content


def iter_unresolved(value: Any) -> Iterator[Unresolved]:
    """Yield each `Unresolved` in the lists and mappings of `value`, but not in its components."""
    if isinstance(value, Unresolved):
        yield value
    elif isinstance(value, list | dict):
        for element in value.values() if isinstance(value, dict) else value:
            yield from iter_unresolved(element)


class BundleConfig:
    """Resolves the values of the config at `path`, in the bundle at `directory`."""

    def __init__(self, directory: Path, path: Path) -> None:
        self._directory = directory
        self._content = read_config_file(path) | {"bundle_root": "."}
        self._read_config, self._load_checkpoint = cache(read_config_file), cache(load_checkpoint)
        self._value_counter = itertools.count()  # References can expand a file exponentially.

    def __contains__(self, key: str) -> bool:
        return key in self._content

    def resolve_key(self, *alternative_keys: str) -> Any:
        """Return the value of the first of the top-level keys that exists, or None."""
        key = next(filter(self.__contains__, alternative_keys), None)
        return None if key is None else self._resolve_value(self._content[key], (key,), 0)

    def resolve_path(self, path_text: str) -> Path:
        """Return the path of a file that the config names, which must be inside the bundle."""
        path = Path(os.path.normpath(path_text))
        if path.is_absolute() or ".." in path.parts or "\0" in path_text:
            raise PipelineError(f"{path_text} is outside the bundle; make it relative to its root")
        return self._directory / path

    def _resolve_value(self, value: Any, key: _Key, depth: int) -> Any:
        key_text = "#".join(key)
        if depth > _MAX_DEPTH or next(self._value_counter) > MAX_NODES:
            raise PipelineError(
                f"{key_text}: the references are circular, or expand to more than {_MAX_DEPTH} "
                f"levels or {MAX_NODES:,} values"
            )
        if isinstance(value, list):
            elements = enumerate(value)
            return [self._resolve_value(child, (*key, str(i)), depth + 1) for i, child in elements]
        if isinstance(value, dict):
            entries = {
                name: self._resolve_value(child, (*key, name), depth + 1)
                for name, child in value.items()
                if name not in ("_requires_", "_desc_")
            }
            return _create_component(key_text, entries) if "_target_" in entries else entries
        try:
            if isinstance(value, str) and value.startswith("%"):
                return self._resolve_value(self._expand_macro(value, key), key, depth + 1)
            if isinstance(value, str) and value.startswith("@"):
                return self._resolve_reference(value[1:], key, depth)
            if isinstance(value, str) and value.startswith("$"):
                return self._resolve_expression(value[1:], key, depth)
        except LookupError as error:
            return Unresolved(key_text, f"{value} refers to {error.args[0]}, which does not exist")
        return value

    def _resolve_reference(self, reference: str, key: _Key, depth: int) -> Any:
        target_key = _parse_reference(reference, key)
        return self._resolve_value(self._look_up(self._content, target_key), target_key, depth + 1)

    def _expand_macro(self, macro: str, key: _Key) -> Any:
        file_name, reference = next(_MACRO_PATTERN.finditer(macro)).groups()
        if not file_name:
            return self._look_up(self._content, _parse_reference(reference, key))
        content = self._read_config(self.resolve_path(file_name))
        return self._look_up(content, _parse_reference(reference, ()) if reference else ())

    def _look_up(self, content: Any, key: _Key) -> Any:
        """Return the unresolved value at `key`, whose parents may be macros."""
        for index, name in enumerate(key):
            if isinstance(content, str) and content.startswith("%"):
                content = self._expand_macro(content, key[:index])
            if isinstance(content, list):
                content = {str(position): child for position, child in enumerate(content)}
            if not isinstance(content, dict) or name not in content:
                raise LookupError("#".join(key))
            content = content[name]
        return content

    def _resolve_expression(self, text: str, key: _Key, depth: int) -> Any:
        operands: dict[str, Any] = {}

        def replace_reference(match: re.Match[str]) -> str:
            name = f"_operand_{len(operands)}"
            operands[name] = self._resolve_reference(match[1], key, depth)
            return name

        source, tree = _REFERENCE_PATTERN.sub(replace_reference, text).strip(), None
        try:
            tree = ast.parse(source, mode="eval").body
            return self._match_idiom(tree, operands)
        except (_UnknownIdiomError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            causes = list(iter_unresolved(list(error.args)))
        uses_component = any(isinstance(value, Component) for value in operands.values())
        if causes and not uses_component:
            return causes[0]
        text = textwrap.shorten(f"${text}", _MAX_MESSAGE_LENGTH, placeholder=" ...")
        reason = f"the expression {text} is not evaluated; replace it with its value"
        return Unresolved("#".join(key), reason, tree, uses_component)

    def _match_idiom(self, node: ast.expr, operands: dict[str, Any]) -> Any:
        """Return the value that the idiom `node` denotes. An operand in it may be `Unresolved`."""

        def match_child[T](child: ast.expr, expected_types: type[T] | tuple[type[T], ...]) -> T:
            if not isinstance(value := self._match_idiom(child, operands), expected_types):
                raise _UnknownIdiomError(value)
            return value

        match node:
            case ast.Name(id=name) if name in operands:
                return operands[name]
            case ast.Constant(value=None | int() | float() | str() as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as number)):
                return -number
            case ast.List(elts=elements) | ast.Tuple(elts=elements):
                return [self._match_idiom(element, operands) for element in elements]
            case ast.Attribute() if constant := _CONSTANT_PATTERN.fullmatch(ast.unparse(node)):
                return (constant[1] or constant[2]).lower()
            case ast.IfExp(test, body, orelse):
                return self._match_idiom(body if match_child(test, bool) else orelse, operands)
            case ast.BinOp(left, ast.Add(), right):  # This joins paths or lists of transforms.
                prefix: Any = match_child(left, (str, list))
                if len(result := prefix + match_child(right, type(prefix))) <= MAX_NODES:
                    return result
            case ast.Subscript(container, ast.Constant(value=str() as name)):
                if name in (mapping := match_child(container, dict)):
                    return mapping[name]
            case ast.Call(ast.Attribute(value=receiver, attr="to"), [device], []):
                if not re.search("float|half|double", repr(_get_operand(device, operands))):
                    return match_child(receiver, Component)
            case ast.Call(ast.Attribute(value=receiver, attr="cuda" | "cpu" | "eval"), [], []):
                return match_child(receiver, Component)
            case ast.Call(ast.Attribute(value=receiver, attr="run" | "attach")):
                return Invocation(match_child(receiver, Component))
            case ast.Call(ast.Name(id=name) as receiver) if name in operands:
                return Invocation(match_child(receiver, Component))
            case ast.Call(function, [argument, *other_arguments]):
                match ast.unparse(function):
                    case "len":
                        return len(match_child(argument, list))
                    case "os.path.join":
                        children = argument, *other_arguments
                        return Path(*(match_child(child, str) for child in children)).as_posix()
                    case "torch.from_numpy":
                        return match_child(argument, list)
                    case "torch.load":
                        return self._read_arrays(match_child(argument, str))
        raise _UnknownIdiomError

    def _read_arrays(self, path_text: str) -> dict[str, Any]:
        """Return the arrays in a torch file, such as the result of a DiNTS search, as lists."""
        content = self._load_checkpoint(self.resolve_path(path_text))
        arrays = content.items() if isinstance(content, dict) else ()
        return {name: array.tolist() for name, array in arrays if hasattr(array, "tolist")}


def _get_operand(node: ast.expr, operands: dict[str, Any]) -> Any:
    """Return the value of a reference, or the source text of any other `node`."""
    return operands.get(source := ast.unparse(node), source)


def _parse_reference(reference: str, key: _Key) -> _Key:
    """Return the absolute key of `reference`. Each leading separator ascends from `key`."""
    names = _SEPARATOR_PATTERN.split(reference)
    level_count = sum(1 for _ in itertools.takewhile(lambda name: not name, names))
    return (*key[:-level_count], *names[level_count:])


def _create_component(key: str, entries: dict[str, Any]) -> Component | Unresolved:
    if not isinstance(target := entries["_target_"], str):
        return Unresolved(f"{key}#_target_", "expected the name of a class")
    is_disabled = entries.get("_disabled_", False)
    if isinstance(is_disabled, str):
        is_disabled = is_disabled.strip().lower() == "true"
    arguments = {name: value for name, value in entries.items() if name not in _RESERVED_KEYS}
    if arguments.get("_mode_") == "default":
        del arguments["_mode_"]
    return Component(key, target, arguments, is_disabled)
