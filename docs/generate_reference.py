"""Generate docs/reference.md from the schema and the built-in components.

With --check, exit with an error if the page is out of date instead of writing it.
"""

import ast
import dataclasses
import inspect
import itertools
import json
import re
import sys
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType

from pipeline import augment, transforms
from pipeline.config import dataset_schema, model_schema, schema
from pipeline.config.fields import ComponentConfig, ConfigSection
from pipeline.strategies import builtin

INTRODUCTION_MARKDOWN = """\
This page lists every config key with its type and its default. `make docs` generates it from the
source. [config.md](config.md) describes how a file is read.

A *section* is a mapping whose keys have a table on this page. A list of *components* names classes
with their arguments. It is written either as a mapping, `{Name: {argument: value}}`, or as a list
of such entries. A *selector* is a string or an integer."""
NETWORK_KEY = "Trainer.Model.<Class>"
SECTIONS = {
    "Trainer": schema.TrainerConfig,
    "Trainer.EarlyStopping": schema.EarlyStoppingConfig,
    "Trainer.Model": model_schema.ModelConfig,
    NETWORK_KEY: model_schema.NetworkConfig,
    f"{NETWORK_KEY}.optimizer": model_schema.OptimizerConfig,
    f"{NETWORK_KEY}.schedulers.<Scheduler>": model_schema.SchedulerConfig,
    f"{NETWORK_KEY}.Patch": model_schema.ModelPatchConfig,
    f"{NETWORK_KEY}.outputs_criterions.<output>": model_schema.OutputCriteriaConfig,
    "targets_criterions.<target>": model_schema.TargetCriteriaConfig,
    "criterions_loader.<Criterion>": model_schema.CriterionConfig,
    "<Criterion>.schedulers.<Scheduler>": model_schema.LossWeightConfig,
    "<network file>.yml": model_schema.NetworkFileConfig,
    "Trainer.Dataset": dataset_schema.DatasetConfig,
    "Trainer.Dataset.Patch": dataset_schema.PatchConfig,
    "Trainer.Dataset.augmentations.<name>": dataset_schema.AugmentationListConfig,
    "Trainer.Dataset.groups_src.<group>": dataset_schema.SourceGroupConfig,
    "groups_dest.<name>": dataset_schema.DestinationGroupConfig,
    "strategy": schema.StrategyConfig,
}
# A function validates these keys, so their annotations do not state what they accept.
TYPE_DESCRIPTIONS_BY_KEY = {
    "max_time": "duration or null",
    "checkpoint_every": "duration or null",
    "memory_budget": "size, `auto` or null",
    "overlap": "number, percentage, list of these, or null",
    "subset": "selector, list of selectors or null",
    "validation": "number, selector, list of selectors or null",
}
SCALAR_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    NoneType: "null",
}
BOUND_SYMBOLS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
ARGUMENT_SECTION_PATTERN = re.compile(r"^(?:Args|Attributes):\n((?: +.*\n?)+)", re.MULTILINE)


def join_alternatives(names):
    *leading_names, last_name = dict.fromkeys(names)
    separator = ", or " if " " in "".join(leading_names[-1:]) else " or "
    return ", ".join(leading_names) + separator + last_name if leading_names else last_name


def format_bounds(metadata):
    """Format the numeric constraints in the metadata of an `Annotated` type."""
    constraints = [
        constraint for entry in metadata for constraint in getattr(entry, "metadata", [entry])
    ]
    bound_texts = [
        f" {symbol} {'2⁶³' if bound == 1 << 63 else bound}"
        for constraint in constraints
        for name, symbol in BOUND_SYMBOLS.items()
        if (bound := getattr(constraint, name, None)) is not None
    ]
    return " and".join(bound_texts)


def format_type(type_hint):
    """Describe a type hint in terms of YAML values. Raises KeyError for an unsupported type."""
    type_hint = type_hint.__value__ if isinstance(type_hint, typing.TypeAliasType) else type_hint
    origin, type_arguments = typing.get_origin(type_hint), typing.get_args(type_hint)
    if origin is typing.Annotated:
        return format_type(type_arguments[0]) + format_bounds(type_arguments[1:])
    if origin is typing.Literal:
        return join_alternatives(f"`{value}`" for value in type_arguments)
    if origin is typing.Union:
        type_names = [format_type(argument) for argument in type_arguments]
        type_names = [
            type_name
            for type_name in type_names
            if type_name != "integer" or "number" not in type_names
        ]
        return join_alternatives(type_name.replace("` or `", "`, `") for type_name in type_names)
    if origin is tuple and ... not in type_arguments:
        return f"[{', '.join(map(format_type, type_arguments))}]"
    if origin in (list, tuple, Sequence):
        return f"list of {format_element_type(type_arguments[0])}"
    if origin in (dict, Mapping):
        return f"mapping of {' to '.join(map(format_element_type, type_arguments))}"
    if isinstance(type_hint, type) and issubclass(type_hint, ConfigSection):
        return "component" if type_hint is ComponentConfig else "section"
    return "value" if type_hint is typing.Any else SCALAR_TYPE_NAMES[type_hint]


def format_element_type(type_hint):
    """Describe the elements of a collection in the plural."""
    type_name = format_type(type_hint)
    return f"({type_name})" if " or " in type_name else re.sub(r"^\w+", r"\g<0>s", type_name)


def format_row(key, type_name, default, description):
    if default in (dataclasses.MISSING, inspect.Parameter.empty):
        default_text = "required"
    elif isinstance(default, ConfigSection):
        default_text = ""
    else:
        default_text = f"`{json.dumps(default)}`".replace('"', "")
    return f"| `{key}` | {type_name} | {default_text} | {' '.join((description or '').split())} |"


def format_table(rows):
    header = ["| Key | Type | Default | Description |", "|---|---|---|---|"]
    return "\n".join([*header, *rows]) if rows else ""


def format_section_table(section_class):
    type_hints, rows = typing.get_type_hints(section_class, include_extras=True), []
    for key, field in section_class.model_fields.items():
        default = dataclasses.MISSING if field.is_required() else field.default
        type_name = TYPE_DESCRIPTIONS_BY_KEY.get(key) or format_type(type_hints[key])
        rows.append(format_row(key, type_name, default, field.description))
    return format_table(rows)


def read_parameter_descriptions(component):
    """Return each parameter's attribute docstring, or its entry under `Args:` or `Attributes:`."""
    descriptions = {}
    base_classes = filter(dataclasses.is_dataclass, reversed(getattr(component, "__mro__", ())))
    for definition in (*base_classes, component):
        for section_text in ARGUMENT_SECTION_PATTERN.findall(inspect.getdoc(definition) or ""):
            descriptions |= dict(re.findall(r"^    (\w+): (.*(?:\n     +.*)*)", section_text, re.M))
        statements = ast.parse(inspect.getsource(definition)).body[0].body
        for field, docstring in itertools.pairwise(statements):
            if isinstance(field, ast.AnnAssign) and isinstance(docstring, ast.Expr):
                descriptions[field.target.id] = docstring.value.value
    return descriptions


def format_component(component, skip_count=0):
    """Document a class or a function, except for its first `skip_count` parameters."""
    summary = re.split(r"\n\n(?:Args|Attributes|Returns|Raises):", inspect.getdoc(component))[0]
    type_hints = typing.get_type_hints(component, include_extras=True)
    descriptions = read_parameter_descriptions(component)
    parameters = list(inspect.signature(component).parameters.items())[skip_count:]
    rows = [
        format_row(name, format_type(type_hints[name]), parameter.default, descriptions.get(name))
        for name, parameter in parameters
    ]
    return f"### {component.__name__}\n\n{summary}\n\n{format_table(rows)}"


def list_subclasses(package, *base_classes):
    exports = [getattr(package, name) for name in package.__all__]
    return [
        export
        for export in exports
        if issubclass(export, base_classes) and export not in base_classes
    ]


def generate_page():
    paragraphs = [
        "# Config reference",
        INTRODUCTION_MARKDOWN,
        "## Top level",
        format_section_table(schema.Config),
        *(
            f"## `{key}`\n\n{format_section_table(section_class)}"
            for key, section_class in SECTIONS.items()
        ),
        "## Strategies",
        *(format_component(getattr(builtin, name), skip_count=1) for name in builtin.__all__),
        "## Transforms",
        *map(format_component, list_subclasses(transforms, transforms.Transform)),
        "## Augmentations",
        *map(format_component, list_subclasses(augment, augment.Spatial, augment.Intensity)),
    ]
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs) + "\n"


if __name__ == "__main__":
    page_path = Path(__file__).with_name("reference.md")
    if "--check" not in sys.argv:
        page_path.write_text(generate_page(), encoding="utf-8")
    elif page_path.read_text(encoding="utf-8") != generate_page():
        sys.exit("docs/reference.md is out of date: run `make docs`")
