"""Stored records remain readable after new format versions, config keys and defaults."""

import json
from pathlib import Path

import pytest
from helpers import (
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    assert_identical,
    load_member_weights,
    train_and_load_weights,
    write_config,
)
from pydantic.fields import FieldInfo

import pipeline
from pipeline import PipelineError
from pipeline.config.dataset_schema import (
    DatasetConfig,
    DestinationGroupConfig,
    PatchConfig,
    SourceGroupConfig,
)
from pipeline.config.model_schema import ModelConfig, NetworkConfig, NetworkDefinition
from pipeline.config.schema import Config, EarlyStoppingConfig, TrainerConfig
from pipeline.core.errors import CorruptDataError
from pipeline.inference.records import CompletionRecord, PredictionManifest
from pipeline.io.migration import NewerFormatError, StoredFormat
from pipeline.io.store.metadata import STORE_FORMAT
from pipeline.models.model_file import MODEL_FORMAT
from pipeline.strategies.split_file import SPLIT_FORMAT
from pipeline.training.run_directory import OUTCOME_FORMAT
from pipeline.training.settings import FORMER_DEFAULTS, SETTINGS_FORMAT, RunSettings

RUN_DIRECTORY = Path("Checkpoints/RUN")
CONSTANT_RATE_OVERRIDES = {f"{CONV_KEY}.schedulers": "ConstantLR"}
TWO_EPOCH_OVERRIDES = {"Trainer.epochs": 2}
EXAMPLE_FORMAT = StoredFormat(
    "example", [lambda record: {"b": record["a"]}, lambda record: {"c": record["b"]}]
)
# Each section precedes the sections that contain it, which is the order of rebuilding.
CONFIG_SECTIONS = [
    DestinationGroupConfig,
    SourceGroupConfig,
    PatchConfig,
    DatasetConfig,
    NetworkConfig,
    NetworkDefinition,
    ModelConfig,
    EarlyStoppingConfig,
    TrainerConfig,
    Config,
]


@pytest.mark.parametrize(
    "record", [{"a": 7}, {"version": 1, "a": 7}, {"version": 2, "b": 7}, {"version": 3, "c": 7}]
)
def test_older_records_are_migrated_one_version_at_a_time(record):
    assert EXAMPLE_FORMAT.upgrade_record(record) == {"c": 7}


@pytest.mark.parametrize(
    "content",
    [[], {"version": 2}, *({"version": version, "a": 7} for version in (0, "1", 1.0, True, None))],
)
def test_invalid_records_are_rejected(content):
    with pytest.raises(CorruptDataError, match="invalid example"):
        EXAMPLE_FORMAT.upgrade_record(content)


@pytest.mark.parametrize(
    ("path", "command"),
    [
        (RUN_DIRECTORY / "settings.json", "resume"),
        (RUN_DIRECTORY / "models/member_0.json", "resume"),
        (Path("out/predictions.json"), "predict"),
        (Path("out/case0/.finished.json"), "predict"),
    ],
)
def test_newer_records_are_rejected_and_not_modified(tmp_path, store, path, command):
    model_path = pipeline.train(config_path := write_config(tmp_path), cpu=1)
    pipeline.predict(store, model_path, "out", cpu=True)
    path.write_text(content := json.dumps({"version": 99}))
    arguments = {"resume": [config_path], "predict": [store, model_path, "out"]}[command]
    with pytest.raises(
        PipelineError, match=rf"{path.name}: unsupported .* format 99.*Upgrade pipeline"
    ):
        getattr(pipeline, command)(*arguments, cpu=1)
    assert path.read_text() == content


def test_every_reader_applies_new_migration(tmp_path, store, monkeypatch):
    model_path = pipeline.train(config_path := write_config(tmp_path), cpu=1)
    pipeline.predict(store, model_path, "out", cpu=True)
    stored_formats = [STORE_FORMAT, MODEL_FORMAT, SPLIT_FORMAT, SETTINGS_FORMAT, OUTCOME_FORMAT]
    stored_formats += [PredictionManifest.FORMAT, CompletionRecord.FORMAT]
    migrated_names = set()
    for stored_format in stored_formats:

        def migrate_record(record, name=stored_format.name):
            migrated_names.add(name)
            return record

        migrations = [*stored_format.migrations, migrate_record]
        monkeypatch.setitem(vars(stored_format), "migrations", migrations)
    pipeline.predict(store, model_path, "out", cpu=True)
    split_path = RUN_DIRECTORY / "split_indices.json"
    pipeline.resume(config_path, {f"{DATASET_KEY}.split_indexfile": str(split_path)}, cpu=1)
    assert migrated_names == {stored_format.name for stored_format in stored_formats}


def test_format_1_settings_of_snapshot_ensemble_are_migrated():
    settings = RunSettings.from_record(
        {
            "Trainer.Dataset.groups_src, in order": ["T1 of case x"],
            "the batch size over all ranks": 4,
            "the length of the snapshots' run": [6, "1h"],
            "CT of case a (1), b": "0123",
            "the validation cases of member 0": "1 (a (1), b), 4567",
        }
    )
    assert settings.to_dict() == {
        "config": {"Trainer.Dataset.groups_src": ["T1 of case x"]},
        "global_batch_size": 4,
        "rank_count": None,
        "snapshot_schedule": {"epochs": 6, "max_time": "1h"},
        "volume_digests": {"a (1), b": {"CT": "0123"}},
        "splits": {"0": {"validation": {"count": 1, "digest": "4567", "preview": "a (1), b"}}},
    }


def test_newer_store_is_not_reported_as_corrupt(store):
    metadata = json.loads((store / "zarr.json").read_text())
    for version, error_type in [
        (STORE_FORMAT.version + 1, NewerFormatError),
        ("2", CorruptDataError),
    ]:
        metadata["attributes"]["pipeline"]["version"] = version
        (store / "zarr.json").write_text(json.dumps(metadata))
        with pytest.raises(error_type):
            pipeline.inspect(store)


def test_overwrite_replaces_unreadable_settings(tmp_path, store):
    expected_weights = train_and_load_weights(tmp_path, {})
    (RUN_DIRECTORY / "settings.json").write_text("{")
    assert_identical(train_and_load_weights(tmp_path, {}), expected_weights)
    assert json.loads((RUN_DIRECTORY / "settings.json").read_text())["global_batch_size"] == 2


@pytest.fixture
def set_default():
    """Provide a function that adds a key to a section of the schema, or changes its default."""

    def rebuild_schema():
        for section in CONFIG_SECTIONS:
            section.model_rebuild(force=True)

    def set_field_default(section, name, default):
        field = FieldInfo.from_annotated_attribute(type(default), default)
        monkeypatch.setitem(section.model_fields, name, field)
        rebuild_schema()

    with pytest.MonkeyPatch.context() as monkeypatch:
        yield set_field_default
    rebuild_schema()


@pytest.mark.parametrize(
    ("section", "key"),
    [
        (TrainerConfig, "Trainer.new_key"),
        (NetworkConfig, f"{CONV_KEY}.new_key"),
        (DestinationGroupConfig, f"{CT_KEY}.new_key"),
    ],
)
def test_key_missing_from_saved_run_has_its_default(tmp_path, store, set_default, section, key):
    expected_weights = train_and_load_weights(
        tmp_path, CONSTANT_RATE_OVERRIDES | TWO_EPOCH_OVERRIDES
    )
    train_and_load_weights(tmp_path, CONSTANT_RATE_OVERRIDES)
    set_default(section, "new_key", 3)
    with pytest.raises(PipelineError, match=f"{key}: saved 3, current 4"):
        pipeline.resume("Config.yml", TWO_EPOCH_OVERRIDES | {key: 4}, cpu=1)
    model_path = pipeline.resume("Config.yml", TWO_EPOCH_OVERRIDES, cpu=1)
    assert_identical(load_member_weights(model_path), expected_weights)


def test_member_jobs_before_and_after_new_keys_form_one_ensemble(tmp_path, store, set_default):
    overrides = {"strategy": {"strategy_type": "kfold", "n_splits": 2}, "Trainer.EarlyStopping": {}}
    pipeline.train(config_path := write_config(tmp_path, overrides), member=0, cpu=1)
    set_default(TrainerConfig, "new_key", 3)
    set_default(EarlyStoppingConfig, "new_key", 3)
    assert pipeline.train(config_path, member=1, cpu=1).name == "final.pth"


def test_changed_default_of_mutable_key_is_accepted(tmp_path, store, set_default, cli):
    train_and_load_weights(tmp_path, {})
    set_default(TrainerConfig, "compile", True)
    exit_code, output = cli("resume", "--config", "Config.yml", "--cpu", 1)
    assert exit_code == 0
    assert "is already finished" in output


def test_resume_applies_former_default_of_compared_key(
    tmp_path, store, set_default, monkeypatch, capsys
):
    expected_weights = train_and_load_weights(
        tmp_path, CONSTANT_RATE_OVERRIDES | TWO_EPOCH_OVERRIDES
    )
    train_and_load_weights(tmp_path, CONSTANT_RATE_OVERRIDES)
    set_default(NetworkConfig, "warmup_steps", 100)
    set_default(TrainerConfig, "new_key", 3)
    with pytest.raises(PipelineError, match="warmup_steps: saved 0, current 100"):
        pipeline.resume("Config.yml", TWO_EPOCH_OVERRIDES, cpu=1)
    monkeypatch.setitem(FORMER_DEFAULTS, "Trainer.Model.*.warmup_steps", 0)
    monkeypatch.setitem(FORMER_DEFAULTS, "Trainer.new_key", 2)
    model_path = pipeline.resume("Config.yml", TWO_EPOCH_OVERRIDES, cpu=1)
    assert_identical(load_member_weights(model_path), expected_weights)
    assert "'Trainer.new_key': 2" in capsys.readouterr().out


def test_empty_mapping_is_not_treated_as_missing_key(tmp_path, store):
    expected_weights = train_and_load_weights(tmp_path, {"strategy.weight_init_params": {}})
    assert_identical(load_member_weights(pipeline.resume("Config.yml", cpu=1)), expected_weights)
