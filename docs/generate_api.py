"""Generate docs/api.md from the signatures and docstrings of the public Python API.

With --check, exit with an error if the page is out of date instead of writing it.
"""

import ast
import inspect
import itertools
import re
import sys
import textwrap
from pathlib import Path
from pkgutil import resolve_name

INTRODUCTION_MARKDOWN = """\
`make docs` generates this page from the source. Modules and names that it does not list are
internal, and can change in any release. [Concepts](concepts.md) defines the terms.

```python
import pipeline

store = pipeline.prepare("dataset")
pipeline.init(store, "Config.yml", time="20min")
model = pipeline.train("Config.yml", {"Trainer.Dataset.batch_size": 4})
pipeline.predict("new_cases", model, "predictions")
metrics = pipeline.evaluate("predictions", "new_cases", "scores")
```

Messages are printed to standard output through the `logging` logger named `pipeline`. After
`import pipeline`, `logging.getLogger("pipeline").setLevel(logging.WARNING)` has the effect of
`--quiet`, and `logging.DEBUG` has that of `--verbose`. To send the messages to your application's
handlers instead, clear that logger's `handlers` and set its `propagate` attribute to `True`."""
COMMAND_NAMES = ("prepare", "inspect", "init", "train", "resume", "predict", "evaluate")
QUALIFIED_NAMES_BY_SECTION = {
    "Commands": [
        f"pipeline.{name}"
        for name in (*COMMAND_NAMES, "import_model", "export", "benchmark", "demo", "PipelineError")
    ],
    "Predicting in memory": ["pipeline.Predictor"],
    "Loading batches": ["pipeline.loader", "pipeline.data.loader.Batch"],
    "Custom transforms": [
        "pipeline.transforms.Transform",
        "pipeline.transforms.Context",
        "pipeline.transforms.GroupDependencies",
        "pipeline.core.volume.Volume",
    ],
    "Custom augmentations": ["pipeline.augment.Intensity", "pipeline.augment.Spatial"],
    "Custom strategies": ["pipeline.strategies.Study", "pipeline.strategies.Member"],
}
PUBLIC_METHODS_BY_CLASS = {
    "Predictor": ("predict", "predict_with_maps"),
    "Transform": ("apply", "get_dependencies", "needs_fit", "fit", "relabel", "undo"),
    "Volume": ("read",),
    "Intensity": ("apply",),
    "Spatial": ("matrix", "shifts", "reach"),
    "Study": ("train", "folds"),
}
CLASSES_WITH_SIGNATURES = ("Predictor",)
DOCSTRING_SECTION_PATTERN = re.compile(
    r"^(Args|Attributes|Returns|Raises):\n((?: +.*\n?)+)", re.MULTILINE
)
DOCSTRING_ENTRY_PATTERN = re.compile(r"^    ([\w*]+): (.*(?:\n     +.*)*)", re.MULTILINE)
SECTION_TITLES = {"Args": "Arguments"}


def format_entries(title, entries):
    list_items = (f"- `{name}`: {' '.join(description.split())}" for name, description in entries)
    return f"**{title}**\n\n" + "\n".join(list_items) + "\n"


def format_docstring(definition):
    """Convert the Google-style docstring of the AST node `definition` to Markdown."""

    def format_section(match):
        section_name, section_text = match.groups()
        if section_name == "Returns":
            return f"**Returns:** {' '.join(section_text.split())}\n"
        title = SECTION_TITLES.get(section_name, section_name)
        return format_entries(title, DOCSTRING_ENTRY_PATTERN.findall(section_text))

    return DOCSTRING_SECTION_PATTERN.sub(format_section, ast.get_docstring(definition))


def format_signature(function, name):
    """Format the AST node `function`, with one parameter per line if one line is too long."""
    parameter_text = ast.unparse(function.args).replace("'", '"').replace("=", " = ")
    return_type = ast.unparse(function.returns).strip("'")
    if len(name + parameter_text + return_type) > 94:
        multiline_parameters = re.sub(r", (?=\*|\w+: )", ",\n    ", parameter_text)
        parameter_text = f"\n    {multiline_parameters},\n"
    return f"```text\n{name}({parameter_text}) -> {return_type}\n```"


def parse_definition(definition):
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def iterate_definition_paragraphs(qualified_name):
    definition = resolve_name(qualified_name)
    node = parse_definition(definition)
    yield f"### {qualified_name}"
    if isinstance(node, ast.FunctionDef):
        yield format_signature(node, qualified_name)
    elif node.name in CLASSES_WITH_SIGNATURES:
        constructor = parse_definition(definition.__init__)
        del constructor.args.args[0]
        constructor.returns = ast.Name(node.name)
        yield format_signature(constructor, qualified_name)
    yield format_docstring(node)
    attribute_entries = [
        (field.target.id, docstring.value.value)
        for field, docstring in itertools.pairwise(node.body)
        if isinstance(field, ast.AnnAssign) and isinstance(docstring, ast.Expr)
    ]
    if attribute_entries:
        yield format_entries("Attributes", attribute_entries)
    for method_name in PUBLIC_METHODS_BY_CLASS.get(node.name, ()):
        method = getattr(definition, method_name)
        yield f"#### {node.name}.{method_name}"
        if isinstance(method, property):
            yield inspect.getdoc(method)
        else:
            method_node = parse_definition(method)
            yield format_signature(method_node, method_name)
            yield format_docstring(method_node)


def generate_page():
    paragraphs = ["# Python API", INTRODUCTION_MARKDOWN]
    for section_title, qualified_names in QUALIFIED_NAMES_BY_SECTION.items():
        paragraphs.append(f"## {section_title}")
        for qualified_name in qualified_names:
            paragraphs += iterate_definition_paragraphs(qualified_name)
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs) + "\n"


if __name__ == "__main__":
    page_path = Path(__file__).with_name("api.md")
    if "--check" not in sys.argv:
        page_path.write_text(generate_page(), encoding="utf-8")
    elif page_path.read_text(encoding="utf-8") != generate_page():
        sys.exit("docs/api.md is out of date: run `make docs`")
