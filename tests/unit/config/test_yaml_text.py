"""Parsing and writing of the config's YAML dialect."""

import pytest
import yaml

from pipeline import PipelineError
from pipeline.config.yaml_text import CommentedValue, dump_commented_yaml, dump_yaml, parse_yaml


def test_ambiguous_scalars_are_strings_and_round_trip():
    yaml_text = "[1e-3, None, 010, 008, no, 10:20, 2024_01, 2024-01-05, '7', 7, true, -2.5]"
    ambiguous_strings = ["010", "008", "no", "10:20", "2024_01", "2024-01-05", "7"]
    expected_values = [0.001, None, *ambiguous_strings, 7, True, -2.5]
    assert parse_yaml(yaml_text) == expected_values
    expected_values += ["1e3", "None", 1e-9]
    assert parse_yaml(dump_yaml(expected_values)) == expected_values


def test_merge_keys_are_supported():
    assert parse_yaml("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}")["b"] == {"p": 1, "q": 3}


def test_alias_expansion_is_bounded():
    lines = [f"a{depth}: &a{depth} [{', '.join([f'*a{depth - 1}'] * 9)}]" for depth in range(1, 12)]
    with pytest.raises(PipelineError, match="values"):
        parse_yaml("\n".join(["a0: &a0 1", *lines]))


def test_duplicate_key_error_names_its_path():
    with pytest.raises(PipelineError, match=r"line 4: a\.transforms\.Clip is a duplicate key"):
        parse_yaml("a:\n  transforms:\n    Clip: {}\n    Clip: {}\n")


@pytest.mark.parametrize("yaml_text", ["a:\n  b:\xa01\n", "a:\n\xa0\xa0b: 1\n"])
def test_no_break_space_error_names_its_line(yaml_text):
    with pytest.raises(PipelineError, match="line 2 has a no-break space"):
        parse_yaml(yaml_text)


def test_comments_are_inline_unless_line_is_too_long():
    patch_size, long_comment = [1, 2], "x" * 90
    section = {
        "omitted": CommentedValue(..., "two\nlines"),
        "optimizer": CommentedValue({"lr": 1e-5}, "short"),
        "commented_size": CommentedValue(patch_size, long_comment),
        "plain_size": patch_size,
        "empty": CommentedValue({}, "no keys"),
    }
    assert dump_commented_yaml({"section": section}, "heading").splitlines() == [
        "# heading",
        "section:",
        "  # two lines",
        "  optimizer: {lr: 1.0e-05} # short",
        f"  # {long_comment}",
        "  commented_size: [1, 2]",
        "  plain_size: [1, 2]",
        "  empty: {} # no keys",
    ]


def test_single_entry_mapping_in_list_has_braces():
    yaml_text = dump_commented_yaml({"norm_name": ["instance", {"affine": True}]})
    assert yaml_text == "norm_name: [instance, {affine: true}]\n"


@pytest.mark.parametrize("parse_text", [parse_yaml, yaml.safe_load])
@pytest.mark.parametrize("name", ["no", "010", "1e3", "None", "", "a: b", "a?b", "a #b", "é\n\x1b"])
def test_commented_yaml_round_trips_ambiguous_names(parse_text, name):
    values = [name, {name: None}, 1e-9]
    yaml_text = dump_commented_yaml({"section": {name: CommentedValue(values, name)}})
    assert parse_text(yaml_text) == {"section": {name: values}}
