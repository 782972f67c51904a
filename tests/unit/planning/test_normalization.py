"""The planned intensity transforms of inputs and targets."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    create_phantom,
    load_checkpoint,
    read_sitk_voxels,
    write_sitk_image,
)
from planning_helpers import (
    FULL_VOLUME_OVERRIDES,
    SHORT_RUN_OVERRIDES,
    create_cases,
    create_multi_grid_cases,
    get_transforms,
    plan_config,
    read_validation_score,
    train_planned_config,
)

import pipeline

pytestmark = pytest.mark.usefixtures("fixed_hardware")


def get_fitted_chain(signature, group):
    return signature["encodings"][0][group]["groups_dest"][group]["transforms"]


def test_spacing_and_window_are_fitted_on_the_training_cases():
    spacings = [(0.5, 0.6, 3), (0.7, 0.8, 5), (0.9, 0.7, 4), (0.6, 1.0, 6), (2, 2, 0.1)]
    cases = [create_cases(seed + 1, spacing=spacing)[-1] for seed, spacing in enumerate(spacings)]
    resample_arguments = get_transforms(plan_config(cases), "CT")["Resample"]
    assert resample_arguments == {"spacing": ["median", "median", "percentile:10"]}
    overrides = SHORT_RUN_OVERRIDES | {"Trainer.Dataset.validation": "case4"}
    signature = load_checkpoint(pipeline.train("Config.yml", overrides, cpu=1))["signature"]
    chain = get_fitted_chain(signature, "CT")
    arguments_by_transform = {
        name: arguments for transform in chain for name, arguments in transform.items()
    }
    assert arguments_by_transform["Resample"]["spacing"] == pytest.approx([0.65, 0.75, 3.3])
    foreground_voxels = np.concatenate([case["CT"][0][case["SEG"][0] > 0] for case in cases[:4]])
    lower_bound, upper_bound = np.percentile(foreground_voxels, [0.5, 99.5])
    margin = (upper_bound - lower_bound) / 2
    window = [lower_bound - margin, upper_bound + margin]
    assert arguments_by_transform["Clip"]["min_value"] + arguments_by_transform["Clip"][
        "max_value"
    ] == pytest.approx(window)
    expected_mean = foreground_voxels.clip(*window).mean()
    assert arguments_by_transform["Standardize"]["mean"] == pytest.approx([expected_mean], rel=1e-4)


@pytest.mark.parametrize(
    ("group_name", "border_value", "is_ct"),
    [
        ("CT", 0, True),
        ("image", -1000, True),
        ("image", 0, False),
        ("image", -4096, False),  # This is the range of an MR phase image.
        ("T1", -1000, False),
    ],
)
def test_ct_is_detected_by_name_and_then_by_values(group_name, border_value, is_ct):
    cases = create_cases(group_names=(group_name, "SEG"))
    for case in cases:
        case[group_name][0][0, 0] = border_value
    assert ("scope" in get_transforms(plan_config(cases), group_name)["Standardize"]) == is_ct


def test_ct_with_a_non_ct_channel_is_standardized_per_case():
    cases = create_cases(group_names=("image", "SEG"))
    for case in cases:
        case["image"] = np.stack([case["image"][0] * 4 - 1000, case["image"][0] + 20], axis=-1)
    assert get_transforms(plan_config(cases), "image")["Standardize"] == {}


def test_dataset_json_declares_the_modalities_and_the_ignore_label():
    for seed in range(3):
        image, label_map = create_phantom(seed)
        write_sitk_image(Path(f"dataset/imagesTr/a{seed}_0000.nii.gz"), image)
        write_sitk_image(Path(f"dataset/imagesTr/a{seed}_0001.nii.gz"), image)
        write_sitk_image(Path(f"dataset/labelsTr/a{seed}.nii.gz"), label_map)
    labels = {"background": 0, "tumor": 1, "ignore": 2}
    dataset_json = {"channel_names": {"0": "T2", "1": "CT"}, "labels": labels}
    Path("dataset/dataset.json").write_text(json.dumps(dataset_json))
    trainer_config = plan_config()
    assert "Clip" not in get_transforms(trainer_config, "image_0000")
    assert "Clip" in get_transforms(trainer_config, "image_0001")
    assert trainer_config["Model"]["ResidualUNet"]["ignore_label"] == 2
    signature = load_checkpoint(train_planned_config())["signature"]
    assert signature["model"]["arguments"]["out_channels"] == 2
    # The window excludes the ignored voxels, whose value is about 300.
    window = get_fitted_chain(signature, "image_0001")[0]["Clip"]
    assert window["max_value"] == pytest.approx([190], abs=5)


def test_ct_with_constant_foreground_is_not_clipped_to_a_constant():
    masks = [create_phantom(seed, labels=[1])[1] for seed in range(4)]
    for mask in masks:  # The crop must retain some background.
        mask[0, 0, 0] = mask[-1, -1, -1] = 1
    plan_config([{"CT": 100 * mask, "SEG": mask} for mask in masks])
    batch = next(iter(pipeline.loader("Config.yml", FULL_VOLUME_OVERRIDES)))
    assert len(batch["CT"].unique()) == 2


def test_synthesis_predicts_in_the_units_of_the_target():
    plan_config(cases := create_multi_grid_cases(), inputs="MR", target="CT")
    targets = [case["CT"][0] for case in cases]
    baseline_error = min(np.abs(target - np.median(target)).mean() for target in targets)
    assert read_validation_score(train_planned_config(150)) < 0.75 * baseline_error


@pytest.mark.parametrize("group_name", ["PET", "MR", "CT"])
def test_sparse_synthesis_input_is_not_clipped_to_a_constant(group_name):
    cases = []
    for seed in range(2):
        cases.append({group_name: np.zeros((20, 24, 28), "f4"), "dose": create_phantom(seed)[0]})
        cases[-1][group_name][8:10, 10:12, 12:14] = 5.5 + seed
    plan_config(cases, target="dose")
    batches = pipeline.loader("Config.yml", SHORT_RUN_OVERRIDES)
    assert max(batch[group_name].std() for batch in batches) > 0


def test_target_without_a_common_scale_is_predicted_as_z_scores(capsys):
    images = [create_phantom(seed)[0] for seed in range(3)]
    cases = [{"T1": image, "T2": image * 5.0**index} for index, image in enumerate(images)]
    transforms = get_transforms(plan_config(cases, target="T2"), "T2")
    assert transforms["Standardize"] == {"inverse": False}
    assert "z-scores" in capsys.readouterr().out
    output_paths = pipeline.predict("dataset", train_planned_config(), "out")
    target = cases[2]["T2"]
    voxel_errors = read_sitk_voxels(output_paths["case2"]) - (target - target.mean()) / target.std()
    scores = pipeline.evaluate("out", "dataset", "scores")["cases"]["case2"]
    assert scores["mae"]["all"] == pytest.approx(np.abs(voxel_errors).mean(), rel=1e-3)


def test_label_map_input_is_one_hot_encoded():
    cases = [case | {"organs_mask": case["SEG"][0] * 100} for case in create_cases()]
    plan_config(cases, inputs=["organs_mask", "CT"], target="SEG")
    batch = next(iter(pipeline.loader("Config.yml")))
    assert (batch["organs_mask"].argmax(1) == batch["SEG"][:, 0]).all()
