"""Base classes and field types of the schema, and the formatting of validation errors."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from pipeline.config.yaml_text import FloatLiteral
from pipeline.core.errors import ErrorCollector, suggest_name

type _KeyPath = tuple[Any, ...]
_SKIP_CONFLICTS = "skip conflicts"


class UnknownKeysError(ValueError):
    """A section has unknown keys. The argument maps each of them to a suggestion."""


class ConfigSection(pydantic.BaseModel):
    """An immutable mapping with a fixed set of keys. An empty section has its default values.

    A field with an alias accepts its name or the alias, and is serialized under the alias.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, content: Any) -> Any:
        if isinstance(content, Mapping) and cls.model_config.get("extra") == "forbid":
            valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
            unknown_keys = [key for key in content if key not in (*valid_keys, *cls.model_fields)]
            if unknown_keys:
                raise UnknownKeysError(
                    {key: suggest_name(str(key), valid_keys) for key in unknown_keys}
                )
        return {} if content is None else content

    @pydantic.model_validator(mode="after")
    def _check_conflicts(self, info: pydantic.ValidationInfo) -> Self:
        if info.context != _SKIP_CONFLICTS and (conflict := next(self.find_conflicts(), None)):
            raise ValueError(conflict)
        return self

    def find_conflicts(self) -> Iterator[str]:
        """Yield a message for each combination of valid values that is invalid."""
        yield from ()

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="python")


def validate_section[S: ConfigSection](section_class: type[S], content: Any) -> S:
    """Validate `content`, or raise a `PipelineError` with one message for each invalid key."""
    errors = ErrorCollector()
    section = recover_section(section_class, content, errors)
    errors.raise_errors()
    assert section is not None, "a section without errors is valid"
    return section


def recover_section[S: ConfigSection](
    section_class: type[S], content: Any, errors: ErrorCollector, key: str = ""
) -> S | None:
    """Validate `content`, and add every error to `errors`, prefixed with the section's `key`.

    Pydantic does not check a section that has an unknown key, nor the conflicts of one that has an
    invalid value. Invalid keys are therefore removed, and the remainder is validated again.

    Returns:
        The section without its invalid keys, or None if a required key is missing or invalid.
    """
    with suppress(pydantic.ValidationError):
        return section_class.model_validate(content)

    def add_error(path: _KeyPath, message: str) -> None:
        dotted_key = ".".join(map(str, (key, *path) if key else path))
        errors.add_message(f"{dotted_key}: {message}" if dotted_key else message)

    removed_paths: list[_KeyPath] = []
    while () not in removed_paths:
        try:
            section = section_class.model_validate(content, context=_SKIP_CONFLICTS)
        except pydantic.ValidationError as error:
            failures = [failure for entry in error.errors() for failure in _describe_error(entry)]
            for path, message in failures:
                if not any(removed[: len(path)] == path for removed in removed_paths):
                    add_error(path, message)  # Otherwise, a removal has caused it.
            for path in {_find_existing_prefix(content, path) for path, _ in failures}:
                content = _remove_key(content, path)
                removed_paths.append(path)
            continue
        for path, subsection in _iterate_sections(section, ()):
            # A conflict that names a removed key concerns its default, and not the config's value.
            removed_keys = {keys[-1] for keys in removed_paths if keys[: len(path)] == path}
            for conflict in subsection.find_conflicts():
                if not removed_keys.intersection(re.findall(r"\w+", conflict)):
                    add_error(path, conflict)
        return section
    return None


def _describe_error(error: Any) -> list[tuple[_KeyPath, str]]:
    """Return the key path and the message of each error in an entry of a `ValidationError`."""
    path, cause = error["loc"], error.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeysError):
        return [((*path, key), f"unknown key. {hint}") for key, hint in cause.args[0].items()]
    message = str(cause or error["msg"])
    if error["type"] in ("model_type", "dict_type"):
        message = "expected a mapping, indented under this key"
    if error["type"] == "missing":
        message = "this key is required"
    elif not isinstance(error["input"], dict):
        message += f" (got {error['input']!r})"
    return [(path, message)]


def _find_existing_prefix(content: Any, path: _KeyPath) -> _KeyPath:
    """Return the longest prefix of `path` that is a path of mapping keys in `content`."""
    if path and isinstance(content, Mapping) and path[0] in content:
        return (path[0], *_find_existing_prefix(content[path[0]], path[1:]))
    return ()


def _remove_key(content: Any, path: _KeyPath) -> Any:
    """Return a copy of `content` without the key at `path`."""
    if not path or path[0] not in content:
        return content
    if path[1:]:
        return {**content, path[0]: _remove_key(content[path[0]], path[1:])}
    return {key: value for key, value in content.items() if key != path[0]}


def _iterate_sections(node: Any, path: _KeyPath) -> Iterator[tuple[_KeyPath, ConfigSection]]:
    if isinstance(node, ConfigSection):
        yield path, node
    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    for key, child in dict(node).items() if isinstance(node, ConfigSection | dict) else ():
        yield from _iterate_sections(child, (*path, key))


def to_source_text(value: Any) -> Any:
    """Convert a path, or a value that YAML parsed as a number, back to its text."""
    if isinstance(value, FloatLiteral):
        return value.text
    return str(value) if isinstance(value, int | Path) and not isinstance(value, bool) else value


def to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def create_validator(parse_value: Callable[[Any], object]) -> AfterValidator:
    """Create a validator that checks a value with `parse_value`, but stores it unparsed."""

    def validate_value(value: Any) -> Any:
        if value is not None:
            parse_value(value)
        return _to_builtin_types(value)

    return AfterValidator(validate_value)


def _to_builtin_types(value: Any) -> Any:
    """Convert `value` to dicts, lists and built-in scalars, which a model file can store."""
    if isinstance(value, Mapping):
        return {str(key): _to_builtin_types(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin_types(element) for element in value]
    if isinstance(value, float):
        return float(value)
    if value is None or isinstance(value, int | str):
        return value
    raise ValueError("expected numbers, strings, lists or mappings")


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _check_file_name(file_name: str) -> None:
    if file_name in ("", ".", "..") or set(file_name) & set("/\\\0"):
        raise ValueError("expected a file name, which cannot be empty or contain a slash")


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
NonNegativeInt = Annotated[Integer, Field(ge=0)]
PositiveInt = Annotated[Integer, Field(ge=1)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
UnitInterval = Annotated[Number, Field(ge=0, le=1)]
String = Annotated[str, BeforeValidator(to_source_text)]
StringList = Annotated[list[String], BeforeValidator(lambda value: to_list(value or []))]
NonEmptyStrings = Annotated[list[String], BeforeValidator(to_list), Field(min_length=1)]
FileName = Annotated[String, create_validator(_check_file_name)]
ArgumentValue = Annotated[Any, BeforeValidator(_to_builtin_types)]


class SectionWithArguments(ConfigSection):
    """A section whose extra keys are arguments of a class, checked against its signature later."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, ArgumentValue] = Field(init=False)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.__pydantic_extra__)


class ComponentConfig(ConfigSection):
    """A transform, criterion or scheduler, written as `Name: {argument: value}` or as `Name`."""

    name: str
    arguments: dict[str, ArgumentValue]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _parse_entry(cls, entry: Any) -> dict[str, Any]:
        entry = {entry: None} if isinstance(entry, str) else entry
        if not isinstance(entry, Mapping) or len(entry) != 1:
            raise ValueError("expected one name, with its arguments indented under it")
        ((name, arguments),) = entry.items()
        if not isinstance(arguments, Mapping | None):
            raise ValueError(f"{name} takes its arguments by name, as {name}: {{argument: value}}")
        return {"name": name, "arguments": arguments or {}}

    @pydantic.model_serializer
    def _to_entry(self) -> dict[str, Any]:
        return {self.name: self.arguments}


def _to_component_list(components: Any) -> Any:
    if isinstance(components, Mapping):
        return [{name: arguments} for name, arguments in components.items()]
    return [] if components is None else to_list(components)


ComponentConfigs = Annotated[list[ComponentConfig], BeforeValidator(_to_component_list)]
