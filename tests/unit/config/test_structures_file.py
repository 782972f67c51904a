"""The forms of the file that `prepare --structures` reads."""

import pytest
from structure_helpers import write_structures_file

from pipeline.config.structures_file import load_structure_rules
from pipeline.core.errors import PipelineError
from pipeline.io.segmentations.rules import StructureRule, StructureRules


@pytest.mark.parametrize(
    "text",
    [
        "liver: [Leber, 1.10]\n11:",
        "\ufeffliver:\r\n  - Leber\r\n  - 1.10\r\n11: []\r\n",
        '{"liver": {"names": ["Leber", "1.10"]}, "11": null}',
    ],
)
def test_equivalent_files_give_the_same_rules(text):
    expected = {"liver": StructureRule(["Leber", "1.10"]), "11": StructureRule()}
    assert load_structure_rules(write_structures_file(text)) == expected


def test_list_selects_names():
    assert [*load_structure_rules(write_structures_file("- liver\n- 11"))] == ["liver", "11"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected one line for each structure"),
        ("liver,Leber\nspleen,Milz", "expected one line for each structure"),
        ("Lung_L:\nlung l:", "are the same structure"),
        ("liver: {name: Leber}", "liver: name: unknown key. Did you mean 'names'"),
        ("liver: {missing: ignore}", "'absent' or 'not-drawn'"),
    ],
)
def test_invalid_file_is_rejected(text, message):
    with pytest.raises(PipelineError, match=message):
        load_structure_rules(write_structures_file(text))


def test_listed_name_takes_precedence_over_the_name_of_another_structure():
    rules = StructureRules({"GTV": StructureRule(["GTVp"]), "all": StructureRule(["gtv", "GTVp"])})
    assert (rules.select_keys("GTV"), rules.select_keys("gtvp")) == (["all"], ["gtv", "all"])
