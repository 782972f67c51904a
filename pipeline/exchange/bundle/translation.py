"""The validation of a bundle's components, which collects all problems instead of the first."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from pipeline.config.fields import ConfigSection, to_list, validate_section
from pipeline.core.errors import PipelineError
from pipeline.exchange.bundle.config import Component, Unresolved, iter_unresolved

# The arguments for which MONAI's dictionary transforms accept one value for each of their keys.
_PER_KEY_ARGUMENTS = {
    *("mode", "padding_mode", "align_corners", "dtype", "scale_extent", "softmax", "sigmoid"),
    *("argmax", "to_onehot", "threshold", "rounding", "orig_keys", "nearest_interp"),
}


class Arguments(ConfigSection):
    """The arguments of a MONAI class. Each field has MONAI's default, and the supported values."""

    ignored_names: ClassVar[tuple[str, ...]] = ()
    """The arguments that do not change a mask. Their values may be any expression."""


class _ComposeArguments(Arguments):
    ignored_names = ("transforms", "log_stats")
    lazy: Literal[False] = False


@dataclass
class Translation:
    """Reads the components of a config, and records what cannot be translated.

    Attributes:
        problems: One line for each key that prevents the import.
        notes: The differences between the imported model and the bundle.
    """

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_problem(self, key: str, message: str) -> None:
        self.problems.append(f"{key}: {message}")

    @contextmanager
    def collect_errors(self, key: str) -> Iterator[None]:
        """Record each line of a `PipelineError` in the block as a problem of `key`."""
        try:
            yield
        except PipelineError as error:
            for line in str(error).splitlines():
                self.add_problem(key, line)

    def check_resolved(self, value: Any) -> bool:
        """Record each `Unresolved` in `value`, and return whether there is none."""
        for unresolved in (unresolved_values := list(iter_unresolved(value))):
            self.add_problem(unresolved.key, unresolved.reason)
        return not unresolved_values

    def read_component(self, value: Any, key: str) -> Component | None:
        """Return `value` if it is an enabled component. None is valid, and stands for no value."""
        if isinstance(value, Component):
            return (
                value if self.check_resolved(value.is_disabled) and not value.is_disabled else None
            )
        if value is not None and self.check_resolved(value):
            self.add_problem(key, "expected a mapping with a _target_")
        return None

    def select_arguments(
        self, component: Component, ignored_names: Collection[str]
    ) -> dict[str, Any] | None:
        """Return the arguments other than `ignored_names`, or None if one is unresolved."""
        items = component.arguments.items()
        arguments = {name: value for name, value in items if name not in ignored_names}
        for name, value in arguments.items():
            if isinstance(value, str) and value.lower() == "false":
                message = f"MONAI treats the string '{value}' as true; write true or false"
                self.add_problem(f"{component.key}#{name}", message)
        return arguments if self.check_resolved(arguments) else None

    def parse_arguments[A: Arguments](self, component: Component, schema: type[A]) -> A | None:
        """Return the validated arguments of `component`, or None if there is a problem."""
        problem_count = len(self.problems)
        unknown_names = component.arguments.keys() - schema.model_fields - {*schema.ignored_names}
        for name in sorted(unknown_names):
            if component.arguments[name] is not None:
                message = f"this argument of {component.class_name} is not supported"
                self.add_problem(f"{component.key}#{name}", message)
        arguments = self.select_arguments(component, {*schema.ignored_names, *unknown_names})
        result = None
        with self.collect_errors(f"{component.key} ({component.class_name})"):
            result = None if arguments is None else validate_section(schema, arguments)
        return result if len(self.problems) == problem_count else None

    def list_transforms(self, value: Any, key: str) -> list[Component]:
        """Return the enabled transforms in a transform, a list, or any nesting of `Compose`."""
        if isinstance(value, list):
            return [entry for element in value for entry in self.list_transforms(element, key)]
        if (component := self.read_component(value, key)) is None:
            return []
        if component.class_name != "Compose":
            return [component]
        self.parse_arguments(component, _ComposeArguments)
        return self.list_transforms(component.arguments.get("transforms"), component.key)

    def list_keys(self, transform: Component) -> list[str]:
        """Return the `keys` of a dictionary transform."""
        keys = to_list(transform.arguments.get("keys", []))
        return list(map(str, keys)) if self.check_resolved(keys) else []

    def reject_transform(self, transform: Component) -> None:
        reason = "is not in MONAI, and no script is imported"
        if "." not in transform.class_name:
            reason = "has no translation"
        self.add_problem(transform.key, f"the transform {transform.target} {reason}")


def select_key(transform: Component, key: str) -> Component:
    """Return the dictionary transform `transform` with only the arguments for one of its keys."""
    keys = list(map(str, to_list(transform.arguments["keys"])))
    arguments = {
        name: value[keys.index(key)]
        if name in _PER_KEY_ARGUMENTS and isinstance(value, list) and len(value) == len(keys)
        else value
        for name, value in transform.arguments.items()
        if name not in ("keys", "allow_missing_keys")
    }
    return replace(transform, arguments=arguments)


def is_irrelevant(transform: Component, keys: set[str]) -> bool:
    """Return whether `transform` is one of MONAI's, and changes only entries other than `keys`."""
    own_keys = to_list(transform.arguments.get("keys", []))
    if "." in transform.class_name or any(isinstance(key, Unresolved) for key in own_keys):
        return False
    output_keys = (transform.arguments.get(name) for name in ("name", "names", "output_key"))
    names = {str(name) for value in (own_keys, *output_keys) for name in to_list(value)}
    return bool(own_keys) and keys.isdisjoint(names)
