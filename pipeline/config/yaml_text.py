"""Parsing and writing of the YAML dialect that configs use.

YAML 1.1 reads `1e-3` and `None` as strings, `010` as 8, `no` as false and `10:20` as 620, and a
duplicate key overwrites its earlier value. In this dialect, a scalar is a string unless it is
unambiguously a number, a boolean or null. The schema converts strings to other types as needed.
"""

__lazy_modules__ = ["ruamel.yaml", "ruamel.yaml.comments", "ruamel.yaml.representer"]

import io
import itertools
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.representer import RoundTripRepresenter

from pipeline.core.errors import PipelineError

MAX_CHARACTERS, MAX_DEPTH, MAX_NODES = 1 << 22, 40, 200_000
_MAX_LINE_LENGTH = 100
_INTEGER_PATTERN = re.compile(r"[-+]?(0|[1-9]\d{0,30})")
_FLOAT_PATTERN = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)")
_NO_BREAK_SPACE_PATTERN = re.compile(r"^(?:[ -]*|[^#\n]*:)\xa0", re.MULTILINE)
_VALUES_BY_KEYWORD = dict.fromkeys(["", "~", "null", "Null", "NULL", "None"]) | {
    convert_case(keyword): value
    for keyword, value in (("true", True), ("false", False), (".inf", 1e999), ("-.inf", -1e999))
    for convert_case in (str.lower, str.title, str.upper)
}


class FloatLiteral(float):
    """A float that retains its source text, because `1.10` or `1e3` may be a name."""

    def __init__(self, text: str) -> None:
        self.text = text


class CommentedValue(NamedTuple):
    """A value that is written on one line, with an optional comment.

    If `value` is `...`, the key is omitted and the comment is written above the next key.
    """

    value: Any
    comment: str = ""


def parse_yaml(text: str) -> Any:
    """Parse one YAML document into dicts, lists and scalars.

    Raises:
        PipelineError: If `text` is invalid, has a duplicate key, or exceeds a size limit.
    """
    if len(text) > MAX_CHARACTERS:
        raise PipelineError(f"the document has {len(text):,} characters, over {MAX_CHARACTERS:,}")
    if match := _NO_BREAK_SPACE_PATTERN.search(text):
        line_number = text.count("\n", 0, match.end()) + 1
        raise PipelineError(f"line {line_number} has a no-break space; replace it with a space")
    try:
        root_node = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        location = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        raise PipelineError(f"{location}not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise PipelineError(f"not valid YAML: {error}") from None
    value_counter = itertools.count(1)  # Aliases can expand a short file exponentially.

    def convert_node(node: yaml.Node, path: tuple[str, ...]) -> Any:
        if len(path) > MAX_DEPTH or next(value_counter) > MAX_NODES:
            raise PipelineError(f"the document exceeds {MAX_DEPTH} levels or {MAX_NODES:,} values")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _parse_unquoted_scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            children = enumerate(node.value)
            return [convert_node(child, (*path, str(index))) for index, child in children]
        entries: dict[str, Any] = {}
        for key, value_node in node.value:
            location = f"line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise PipelineError(f"{location}: expected a scalar key, got {type(key).__name__}")
            if key.value in entries:
                raise PipelineError(
                    f"{location}: {'.'.join((*path, key.value))} is a duplicate key. Remove one "
                    "or, to repeat a transform, write its chain as a list."
                )
            entries[key.value] = convert_node(value_node, (*path, key.value))
        merge_sources = entries.pop("<<", [])
        merged_entries: dict[str, Any] = {}
        for source in merge_sources if isinstance(merge_sources, list) else [merge_sources]:
            if not isinstance(source, dict):
                raise PipelineError(f"{'.'.join(path)}: << requires a mapping (got {source!r})")
            merged_entries |= {key: source[key] for key in source if key not in merged_entries}
        return merged_entries | entries

    return convert_node(root_node, ()) if root_node else None


def _parse_unquoted_scalar(text: str) -> Any:
    if text in _VALUES_BY_KEYWORD:
        return _VALUES_BY_KEYWORD[text]
    if _INTEGER_PATTERN.fullmatch(text):
        return int(text)
    return FloatLiteral(text) if _FLOAT_PATTERN.fullmatch(text) else text


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_string(self, value: str) -> yaml.ScalarNode:
        quote = None if isinstance(_parse_unquoted_scalar(value), str) else "'"
        style = quote if value.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)


_Dumper.add_representer(str, _Dumper.represent_string)
_DUMP_OPTIONS: dict[str, Any] = {"Dumper": _Dumper, "sort_keys": False, "allow_unicode": True}


def dump_yaml(content: Any) -> str:
    """Serialize `content` so that `parse_yaml` returns an equal value."""
    return str(yaml.dump(content, default_flow_style=None, **_DUMP_OPTIONS))


def dump_inline_yaml(content: Any) -> str:
    """Serialize `content` on one line, in flow style."""
    list_text = str(yaml.dump([content], default_flow_style=True, width=math.inf, **_DUMP_OPTIONS))
    return list_text.strip()[1:-1]


def collapse_equal_values(values: Sequence[Any]) -> Any:
    """Return a scalar if all per-axis `values` are equal, and otherwise a list."""
    return values[0] if len(set(values)) == 1 else list(values)


def dump_commented_yaml(content: Mapping[str, Any], *heading: str) -> str:
    """Serialize `content` with comments, for users to read and edit.

    Args:
        content: Nested mappings, which are written in block style. Lists and the value of a
            `CommentedValue` are written in flow style.
        heading: The comment lines at the top of the document.
    """

    class Representer(RoundTripRepresenter):
        def represent_data(self, data: Any) -> Any:
            """Format scalars like `dump_yaml`, as ruamel.yaml's YAML 1.2 rules differ from it."""
            self.represented_objects.clear()  # This disables anchors.
            node = super().represent_data(data)
            if isinstance(data, str):
                node.style = quote if (quote := dump_inline_yaml(data)[0]) in "'\"" else None
            elif isinstance(data, float | None):
                node.value = dump_inline_yaml(data)
            return node

    writer = YAML()
    writer.Representer, writer.width, writer.default_flow_style = Representer, sys.maxsize, True
    writer.brace_single_entry_mapping_in_flow_sequence = True
    writer.dump(_build_commented_map(content, 0, list(heading)), stream := io.StringIO())
    return stream.getvalue()


def _build_commented_map(content: Mapping[str, Any], indent: int, comments: list[str]) -> Any:
    """Convert `content` to a block mapping. `comments` are written above its first key."""
    mapping = CommentedMap()
    mapping.fa.set_block_style()
    for key, entry in content.items():
        value, comment = entry if isinstance(entry, CommentedValue) else (entry, "")
        if value is ...:
            comments.append(comment)
            continue
        is_block = isinstance(entry, Mapping) and entry
        mapping[key] = _build_commented_map(entry, indent + 2, []) if is_block else value
        line_text = comment and f"{dump_inline_yaml(key)}: {dump_inline_yaml(value)} # {comment}"
        if indent + len(line_text) > _MAX_LINE_LENGTH:
            comments.append(comment)
        elif comment:
            mapping.yaml_add_eol_comment(f"# {_sanitize_comment(comment)}", key, column=0)
        for comment in comments:
            mapping.yaml_set_comment_before_after_key(key, _sanitize_comment(comment), indent)
        comments = []
    return mapping


def _sanitize_comment(comment: str) -> str:
    """Replace non-printable characters, so that a newline in a name cannot end the comment."""
    return "".join(character if character.isprintable() else " " for character in comment)
