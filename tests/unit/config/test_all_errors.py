"""One run reports every error of a config, and no error that another one has caused."""

import re

import pytest
from helpers import (
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    SEG_KEY,
    build_criteria,
    build_gan_overrides,
    write_config,
)

import pipeline
from pipeline import PipelineError

AUGMENTATIONS_KEY = f"{DATASET_KEY}.augmentations.list.data_augmentations"
# Each entry has an override with one error, and the pattern of its message.
SCHEMA_ERRORS = [
    ("Trainer.epoch", 2, r"Trainer\.epoch: unknown key. Did you mean 'epochs'"),
    ("Trainer.autocats", True, r"Trainer\.autocats: unknown key. Did you mean 'autocast'"),
    ("Trainer.ema_decay", 2, r"Trainer\.ema_decay: .*less than 1"),
    ("Trainer.steps_per_epoch", 5, "Trainer: steps_per_epoch 5 requires `sampling: random`"),
    (f"{DATASET_KEY}.Patch.foreground", 0.5, r"Dataset\.Patch: foreground \(0\.5\) requires"),
    (f"{DATASET_KEY}.Patch.extend_slice", 2, r"Dataset\.Patch: extend_slice requires"),
    (f"{SEG_KEY}.transform", {}, r"SEG\.transform: unknown key. Did you mean 'transforms'"),
    (f"{CONV_KEY}.warmup_steps", -1, r"Conv3d\.warmup_steps: .*greater than or equal to 0"),
]
COMPONENT_ERRORS = [
    (f"{CT_KEY}.transforms.Standardise", {}, r"Standardise: .*Did you mean 'Standardize'"),
    (f"{CT_KEY}.transforms.Clip.min", 0, r"transforms\.Clip: min: .*'min_value'"),
    (f"{CT_KEY}.transforms.Clip.lazy", 3, r"transforms\.Clip: lazy: expected bool"),
    (f"{SEG_KEY}.transforms.OneHot", {}, "OneHot: num_classes: this key is required"),
    (f"{AUGMENTATIONS_KEY}.Rotate.degree", 5, "Rotate: degree: .*'degrees'"),
    (f"{AUGMENTATIONS_KEY}.Gamma.groups", ["TC"], "Gamma: groups: there is no group 'TC'"),
    (f"{CONV_KEY}.strides", 1, "Conv3d: strides: .*'stride'"),
    (f"{CONV_KEY}.bias", 3, "Conv3d: bias: expected bool"),
    (f"{CONV_KEY}.freeze", "encoder", r"Conv3d\.freeze: there is no module 'encoder'"),
    (f"{CONV_KEY}.optimizer.rl", 1, "Conv3d: optimizer: rl: unknown key"),
    (f"{CONV_KEY}.schedulers.StepLR", {"nb_step": 1}, "StepLR: step_size: this key is required"),
    (f"{CONV_KEY}.schedulers.Warmup", {}, "Warmup: .*Use the network's `warmup_steps`"),
    (f"{LOSSES_KEY}.L1Loss.reducton", "sum", "L1Loss: reducton: .*'reduction'"),
    (f"{LOSSES_KEY}.L1Loss.start", -1, "L1Loss: start: .*greater than or equal to 0"),
    (f"{LOSSES_KEY}.L1Loss.schedulers.Constnat", {}, "Constnat: .*Did you mean 'Constant'"),
    (f"{LOSSES_KEY}.MSELos", {}, "MSELos: .*Did you mean 'MSELoss'"),
    (
        f"{CONV_KEY}.outputs_criterions.outptu",
        build_criteria({"output": {"SEG": "L1Loss"}})["output"],
        "outputs_criterions.outptu: there is no module 'outptu'. Did you mean 'output'",
    ),
    ("Trainer.data_log", ["SGE/IMAGES/1"], r"Trainer\.data_log: SGE: .*Did you mean 'SEG'"),
    ("Trainer.gradient_checkpoints", ["block"], "gradient_checkpoints: there is no module 'block'"),
    ("Trainer.EarlyStopping.monitor", ["dise"], "monitor: 'dise' .*Did you mean 'dice'"),
    ("strategy.n_split", 2, "strategy: n_split: unknown key"),
]


def collect_messages(directory, overrides):
    with pytest.raises(PipelineError) as error_info:
        pipeline.train(write_config(directory, overrides))
    assert not (directory / "Checkpoints").exists()
    header, *messages = str(error_info.value).split("\n- ")
    assert header.endswith(f"Config.yml has {len(messages)} errors:")
    return messages


def assert_each_pattern_matches_once(messages, patterns):
    for pattern in patterns:
        assert sum(bool(re.search(pattern, message)) for message in messages) == 1, pattern
    assert len(messages) == len(patterns), messages


@pytest.mark.parametrize(
    "entries",
    [SCHEMA_ERRORS + COMPONENT_ERRORS, COMPONENT_ERRORS, COMPONENT_ERRORS[6:]],
    ids=["schema", "transforms", "network"],
)
def test_every_error_is_reported_once_whichever_stage_fails_first(tmp_path, store, entries):
    messages = collect_messages(tmp_path, {key: value for key, value, _ in entries})
    assert_each_pattern_matches_once(messages, [pattern for *_, pattern in entries])


def test_error_in_data_is_reported_with_errors_in_config(tmp_path):
    messages = collect_messages(tmp_path, {f"{CONV_KEY}.optimizer.rl": 1})
    assert_each_pattern_matches_once(messages, ["rl: unknown key", r"dataset\.zarr is missing"])


def test_invalid_value_causes_no_conflict_with_its_default(tmp_path, store):
    patch_config = {"patch_size": [1, "wide", 16], "extend_slice": 2}
    overrides = {f"{DATASET_KEY}.Patch": patch_config, "Trainer.epochs": 0}
    messages = collect_messages(tmp_path, overrides)
    assert_each_pattern_matches_once(messages, [r"patch_size\.1: ", r"Trainer\.epochs: "])


def test_valid_auxiliary_network_adds_no_error(tmp_path, store):
    overrides = build_gan_overrides() | {"Trainer.epoch": 1, "Trainer.epochs": 0}
    messages = collect_messages(tmp_path, overrides)
    assert_each_pattern_matches_once(messages, [r"Trainer\.epoch: ", r"Trainer\.epochs: "])


def test_loader_reports_errors_of_all_transforms(tmp_path, store):
    entries = COMPONENT_ERRORS[:4]
    with pytest.raises(PipelineError) as error_info:
        pipeline.loader(write_config(tmp_path, {key: value for key, value, _ in entries}))
    assert_each_pattern_matches_once(error_info.value.messages, [entry[2] for entry in entries])
