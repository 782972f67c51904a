"""KonfAI's keys have their effect, or are rejected with their counterpart."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CONFIG_DIRECTORY,
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    SEG_KEY,
    assert_identical,
    build_criteria,
    build_model_overrides,
    collect_samples,
    create_phantom,
    load_member_weights,
    read_metrics,
    train_and_load_weights,
    write_config,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError
from pipeline.config.loading import load_config

AUGMENTATIONS_KEY = f"{DATASET_KEY}.augmentations.list.data_augmentations"
SINGLE_CASE_OVERRIDES = {
    f"{DATASET_KEY}.subset": "case0",
    f"{DATASET_KEY}.Patch": None,
    f"{CT_KEY}.transforms": None,
}
LAYOUT_NETWORK_SOURCE = """
import torch

class Net(torch.nn.Conv2d):
    def __init__(self, is_channels_last: bool = False, uses_view: bool = False):
        super().__init__(1, 4, 1)
        self.head = torch.nn.Conv2d(4, 3, 3, padding=1)
        self.is_channels_last, self.uses_view = is_channels_last, uses_view

    def forward(self, input):
        if self.training:
            assert self.head.weight.is_contiguous() != self.is_channels_last or self.uses_view
        output = self.head(super().forward(input))
        return output.view(-1).view(output.shape) if self.uses_view else output
"""


def load_single_case(directory, overrides):
    config_path = write_config(directory, SINGLE_CASE_OVERRIDES | overrides)
    ((_, arrays),) = collect_samples(pipeline.loader(config_path))
    return arrays["CT"][0], arrays["SEG"][0]


@pytest.mark.parametrize(
    ("konfai_overrides", "native_overrides"),
    [
        ({"Trainer.torch_compile": False}, {"Trainer.compile": False}),
        ({"Trainer.it_lr_update": None, f"{DATASET_KEY}.filter": None}, {}),
        ({"Trainer.Model.allow_head_resize": False, "Trainer.Model.pretrained_from": None}, {}),
        ({f"{CONV_KEY}.{key}": None for key in ("yaml_str", "ModelPatch")}, {}),
        ({f"{CONV_KEY}.init_type": "normal", f"{CONV_KEY}.init_gain": 0.02}, {}),
        ({f"{DATASET_KEY}.Patch.{key}": None for key in ("mask", "max_voxels")}, {}),
        (
            {f"{CONV_KEY}.ModelPatch.patch_size": [8, 8, 8]},
            {f"{CONV_KEY}.Patch.patch_size": [8, 8, 8]},
        ),
        (
            {f"{CONV_KEY}.schedulers.StepLR": {"step_size": 2, "verbose": "deprecated"}},
            {f"{CONV_KEY}.schedulers.StepLR": {"step_size": 2}},
        ),
        (
            {f"{CT_KEY}.transforms": {"Resample": {"spacing": 2, "align": "extent", "fill": 0.0}}},
            {f"{CT_KEY}.transforms": {"Resample": {"spacing": 2, "align": "edges"}}},
        ),
        (
            {f"{CT_KEY}.transforms": {"konfai.data.transform:Clip": {}, "Clip#2": None}},
            {f"{CT_KEY}.transforms": ["Clip", "Clip"]},
        ),
        (
            {f"{CONV_KEY}.schedulers": "ConstantLR", "Trainer.it_lr_update": 4},
            {f"{CONV_KEY}.schedulers.ConstantLR.interval": 4},
        ),
        (
            {f"{AUGMENTATIONS_KEY}.Rotate": {"a_min": -9, "a_max": 9, "in_plane": True}},
            {f"{AUGMENTATIONS_KEY}.Rotate": {"degrees": [9, 0, 0]}},
        ),
        (
            {f"{AUGMENTATIONS_KEY}.ContrastAroundMean": {"factor_min": 0.5}},
            {f"{AUGMENTATIONS_KEY}.Contrast": {"factor": [0.5, 1.25]}},
        ),
        (
            {f"{AUGMENTATIONS_KEY}.Elastix": {"max_displacement": 2}},
            {f"{AUGMENTATIONS_KEY}.Elastic": {"grid_spacing": 16, "max_displacement": 2}},
        ),
    ],
)
def test_konfai_keys_equal_their_counterparts(tmp_path, konfai_overrides, native_overrides):
    expected_config = load_config(write_config(tmp_path, native_overrides)).to_dict()
    assert load_config(write_config(tmp_path, konfai_overrides)).to_dict() == expected_config


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({f"{DATASET_KEY}.filter": "adults"}, r"Dataset\.filter: .*`subset`"),
        ({f"{DATASET_KEY}.Patch.mask": "SEG"}, r"Patch\.mask: .*Crop"),
        ({f"{CONV_KEY}.yaml_str": "name: Net"}, r"Conv3d\.yaml_str: .*network file"),
        ({"Trainer.Model.pretrained_from": {"checkpoint": "a.pt"}}, "`initial_weights`"),
        ({"Trainer.torch_compile": True, "Trainer.compile": False}, "are the same key"),
        ({"Trainer.it_lr_update": 5}, r"it_lr_update: .*Conv3d has none"),
        (
            {"Trainer.it_lr_update": 5, f"{CONV_KEY}.schedulers.ReduceLROnPlateau": {}},
            "Set it_validation: 5",
        ),
        ({f"{CT_KEY}.transforms.Normalize.channels": [0]}, r"Normalize\.channels: "),
        ({f"{CT_KEY}.transforms.Padding.mode": "reflect"}, "Padding: mode: .*BorderPad"),
        ({f"{CT_KEY}.transforms.Crop.inverse": False}, r"Crop\.inverse: .*grid of the input"),
        (
            {
                f"{CT_KEY}.transforms": {"Clip": {"max_value": "max", "save_clip_max": True}},
                f"{CT_KEY}.patch_transforms": {"Normalize": {}},
            },
            "save_clip_max: .*lazy: true",
        ),
        ({f"{AUGMENTATIONS_KEY}.Rotate": {"a_min": 0, "a_max": 20}}, "Use `degrees`"),
        ({f"{AUGMENTATIONS_KEY}.Scale.s_std": 0.2}, "Use `factor"),
        ({f"{LOSSES_KEY}.Dice.labels": None}, r"Dice\.labels: .*DiceLoss"),
    ],
)
def test_unsupported_value_is_rejected_with_counterpart(tmp_path, overrides, error_pattern):
    with pytest.raises(PipelineError, match=error_pattern):
        load_config(write_config(tmp_path, overrides))


def test_overrides_are_not_modified(tmp_path):
    overrides = {f"{AUGMENTATIONS_KEY}.Flip": {"f_prob": [0, 0, 1]}}
    load_config(write_config(tmp_path), overrides)
    assert overrides == {f"{AUGMENTATIONS_KEY}.Flip": {"f_prob": [0, 0, 1]}}


def test_saved_clip_bounds_are_the_range_of_normalize(tmp_path, store):
    clip = {"min_value": -1000, "max_value": 3000, "save_clip_min": True, "save_clip_max": False}
    transforms = {"Clip": clip, "Statistics": {}, "Normalize": {"channels": None}}
    image, _ = load_single_case(tmp_path, {f"{CT_KEY}.transforms": transforms})
    source_image = create_phantom(0)[0]
    expected_image = 2 * (source_image + 1000) / (source_image.max() + 1000) - 1
    np.testing.assert_allclose(image, expected_image, atol=1e-5)


def test_axes_padding_and_label_pairs_have_konfai_meaning(tmp_path, store):
    spatial_transforms = {
        "Flip": {"dims": "0|2", "inverse": True},
        "Padding": {"padding": [1, 0, 0, 0, 0, 2], "mode": "constant"},
        "Permute": {"dims": "1|2|0"},
    }
    label_transforms = spatial_transforms | {"SelectLabel": {"labels": ["(2,7)"]}}
    overrides = {f"{CT_KEY}.transforms": spatial_transforms}
    arrays = load_single_case(tmp_path, overrides | {f"{SEG_KEY}.transforms": label_transforms})
    image, labels = create_phantom(0)
    for array, source in zip(arrays, (image, 7 * (labels == 2)), strict=True):
        expected = torch.nn.functional.pad(torch.tensor(source).flip(0, 2), [1, 0, 0, 0, 0, 2])
        np.testing.assert_allclose(array, expected.permute(1, 2, 0), rtol=1e-6)


def test_f_prob_is_the_probability_of_z_y_and_x(tmp_path):
    coordinates = np.moveaxis(np.indices((4, 4, 4), np.float32), 0, -1)
    write_sitk_image(tmp_path / "dataset/case0/CT.mha", coordinates)
    write_sitk_image(tmp_path / "dataset/case0/SEG.mha", np.eye(4, dtype=np.uint8)[[[0] * 4] * 4])
    pipeline.prepare(tmp_path / "dataset")
    flip_overrides = {
        f"{AUGMENTATIONS_KEY}.Flip": {"f_prob": [0, 0.2, 1], "vector_field": False},
        f"{DATASET_KEY}.augmentations.list.nb": 299,
    }
    config_path = write_config(tmp_path, SINGLE_CASE_OVERRIDES | flip_overrides)
    corners = [
        arrays["CT"][:, 0, 0, 0] for _, arrays in collect_samples(pipeline.loader(config_path))
    ]
    z_count, y_count, x_count = np.count_nonzero(corners, axis=0)
    assert (z_count, x_count) == (0, 299)
    assert 35 < y_count < 85


def test_groups_select_the_images_of_a_monai_augmentation(tmp_path, store):
    def load_changed_groups(groups):
        shift = {"offsets": [5, 6], "prob": 1, "groups": groups}
        overrides = {AUGMENTATIONS_KEY: {"monai.transforms:RandShiftIntensity": shift}}
        overrides |= {f"{DATASET_KEY}.groups_src.CT.groups_dest.copy": {}}
        config_path = write_config(tmp_path, SINGLE_CASE_OVERRIDES | overrides)
        (_, first), (_, second) = collect_samples(pipeline.loader(config_path))
        return {name for name in first if not np.array_equal(first[name], second[name])}

    assert load_changed_groups(["copy"]) == {"copy"}
    assert load_changed_groups(None) == {"CT", "copy"}


def test_it_lr_update_is_the_scheduler_interval_in_steps(tmp_path, store):
    overrides = {
        f"{DATASET_KEY}.Patch.sampling": "random",
        f"{CONV_KEY}.optimizer.lr": 0.1,
        f"{CONV_KEY}.schedulers.ExponentialLR.gamma": 0.5,
        "Trainer.steps_per_epoch": 7,
        "Trainer.it_validation": 1,
        "Trainer.it_lr_update": 3,
    }
    train_and_load_weights(tmp_path, overrides)
    learning_rates = [record["train/learning_rate"] for record in read_metrics()]
    assert learning_rates == pytest.approx([0.1] * 3 + [0.05] * 3 + [0.025])


def test_channels_last_selects_the_memory_format(tmp_path, store):
    def train(channels_last, **arguments):
        patch_config = {"patch_size": [1, 8, 8], "sampling": "random"}
        overrides = {f"{DATASET_KEY}.Patch": patch_config, "Trainer.steps_per_epoch": 1}
        overrides |= build_model_overrides("layout:Net", **arguments)
        train_and_load_weights(tmp_path, overrides | {"Trainer.channels_last": channels_last})

    (tmp_path / "layout.py").write_text(LAYOUT_NETWORK_SOURCE)
    train(False)
    train(True, is_channels_last=True)
    with pytest.raises(PipelineError, match="channels_last: the network fails"):
        train(True, uses_view=True)


def test_konfai_criteria_train_like_their_torch_counterparts(tmp_path, store):
    def train(criteria):
        overrides = {f"{CONV_KEY}.outputs_criterions": build_criteria(criteria)}
        return train_and_load_weights(tmp_path, overrides)

    expected_weights = train({"output": {"SEG": "L1Loss", 1: "MSELoss", 0: "BCEWithLogitsLoss"}})
    default_weight = {"Constant": {"nb_step": 0, "value": 1}}
    konfai_criteria = {
        "MAE": {"is_loss": None},
        "MSE": {"is_loss": False, "schedulers": default_weight},
        "PatchGanLoss": {"target": 1},
        "BCE": {"target": 0},
    }
    assert_identical(train({"Model": {"SEG": konfai_criteria}}), expected_weights)
    assert {"train/SEG/MAE", "train/SEG/MSE", "train/1/PatchGanLoss"} <= read_metrics()[0].keys()


def test_parameters_determine_the_network_of_a_file(tmp_path, store):
    shutil.copy(CONFIG_DIRECTORY / "UNet.yml", tmp_path)
    section = {"parameters": {"dim": 3, "channels": [1, 2, 6, 7, 9], "nb_class": 5}}
    overrides = {"Trainer.Model": {"classpath": "default|UNet.yml", "UNet": section}}
    overrides |= {f"{DATASET_KEY}.subset": "case0", "Trainer.tune_mirroring": False}
    weights = load_member_weights(pipeline.train(write_config(tmp_path, overrides), cpu=1))
    shapes = [tuple(weights[name].shape) for name in weights if name.endswith("residual.weight")]
    assert [shape[:2] for shape in shapes] == [(2, 1), (6, 2), (7, 6), (9, 7)]
    assert [*weights.values()][-1].shape == (5,)
    section["out_channels"] = 4
    with pytest.raises(PipelineError, match=r"parameters conflicts with UNet\.out_channels"):
        load_config(write_config(tmp_path, overrides))


def test_module_graph_is_rejected_with_counterpart(tmp_path):
    Path("Net.yml").write_text("name: Net\nmodules: [{name: Head, type: Tanh}]\n")
    with pytest.raises(PipelineError, match=r"KonfAI module graph.*configs/UNet\.yml"):
        load_config(write_config(tmp_path, {"Trainer.Model": {"classpath": "Net.yml"}}))


def test_nested_networks_are_checked_although_their_class_is_missing(tmp_path, store):
    generator = {"outputs_criterions": build_criteria({"Head": {"SEG": "LPIPS"}})}
    critic = {
        "outputs_criterions": build_criteria({"output": {"CT": {"PatchGanLoss": {"target": 1}}}}),
        "optimizer": {"rl": 1},
    }
    generator["outputs_criterions"] |= build_criteria({"output": {"CT": "MAE"}})
    overrides = build_model_overrides("Model:Gan", Generator=generator, Critic=critic)
    with pytest.raises(PipelineError, match="has 7 errors") as error_info:
        pipeline.train(write_config(tmp_path, overrides))
    for pattern in (
        r"classpath: cannot import Model.*name a torch module",
        r"Gan\.Generator: .*Trainer\.Model\.networks",
        r"Gan\.Critic: .*Trainer\.Model\.networks",
        r"CT\.is_input: the generator would receive its target",
        r"Generator\.outputs_criterions\.Head: .*write `output`",
        r"LPIPS: .*PerceptualLoss",
        r"Gan\.Critic: optimizer: rl: unknown key",
    ):
        error_info.match(pattern)
