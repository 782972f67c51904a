"""Loading of config files, overrides and relative paths."""

import pytest
from helpers import CT_KEY, collect_patch_locations, write_config, write_dataset

import pipeline
from pipeline import PipelineError
from pipeline.config.loading import load_config, parse_overrides


def test_numeric_names_retain_their_text(tmp_path):
    override_texts = ["Trainer.Dataset.validation=[010, 1.10, 1e3]", "Trainer.train_name=2.50"]
    trainer_config = load_config(write_config(tmp_path), parse_overrides(override_texts)).Trainer
    assert (trainer_config.Dataset.validation, trainer_config.train_name) == (
        ["010", "1.10", "1e3"],
        "2.50",
    )


def test_override_supports_dotted_keys_and_list_indices(tmp_path):
    config_path = write_config(tmp_path, {f"{CT_KEY}.transforms": [{"a.b:C": {"x": 1}}]})
    config = load_config(config_path, parse_overrides([f"{CT_KEY}.transforms.0.a.b:C.x=1e-2"]))
    (transform,) = config.Trainer.Dataset.groups_src["CT"].groups_dest["CT"].transforms
    assert transform.arguments == {"x": 0.01}


def test_override_must_not_discard_earlier_override():
    parsed_overrides = parse_overrides(["a.b=1", "a.b=1", "a.bc=2", "a.b.c=3"])
    assert parsed_overrides == {"a.b": 1, "a.bc": 2, "a.b.c": 3}
    for conflicting_override in ("a.b=2", " a.b =2", "a={c: 1}"):
        with pytest.raises(PipelineError, match=r"discard the earlier --set a\.b=1"):
            parse_overrides(["a.b=1", conflicting_override])


def test_byte_order_mark_and_crlf_are_ignored(tmp_path):
    config_path = write_config(tmp_path)
    expected_config = load_config(config_path).to_dict()
    config_path.write_bytes(b"\xef\xbb\xbf" + config_path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_config(config_path).to_dict() == expected_config


def test_paths_are_relative_to_config_file(tmp_path):
    pipeline.prepare(write_dataset(tmp_path / "project" / "dataset"))
    (tmp_path / "project" / "validation.txt").write_text("case1\n")
    config_path = write_config(
        tmp_path / "project", {"Trainer.Dataset.validation": "validation.txt"}
    )
    locations = collect_patch_locations(pipeline.loader(config_path))
    assert {location.case for location in locations} == {"case0", "case2", "case3"}
