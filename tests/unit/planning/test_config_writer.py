"""The loss, validation, regularization and device settings of a planned config."""

from pathlib import Path

import pytest
from helpers import create_phantom, load_checkpoint, read_metrics, write_dataset, write_sitk_image
from planning_helpers import (
    FULL_VOLUME_OVERRIDES,
    ONE_DAY_GPU_OPTIONS,
    SHORT_RUN_OVERRIDES,
    create_cases,
    get_augmentations,
    plan_config,
    read_validation_score,
    train_planned_config,
)

import pipeline

pytestmark = pytest.mark.usefixtures("fixed_hardware")


def test_synthesis_loss_is_masked_outside_the_target():
    images = [create_phantom(seed)[0] for seed in range(2)]
    plan_config([{"MR": image, "CT": image[:10]} for image in images], target="CT")
    batch = next(iter(pipeline.loader("Config.yml", FULL_VOLUME_OVERRIDES)))
    assert batch["CT_covered"][0, 0].amin((1, 2)).tolist() == [1] * 10 + [0] * 10
    train_planned_config()
    assert "train/CT;CT_covered/L1Loss" in read_metrics("CT")[0]


def test_duplicates_of_one_scan_disable_validation():
    plan_config([{"CT": create_phantom(0)[0], "SEG": create_phantom(seed)[1]} for seed in range(2)])
    assert read_validation_score(train_planned_config()) is None


@pytest.mark.parametrize(("second_patient", "expected_fraction"), [("001", None), ("002", 0.2)])
def test_validation_requires_two_patients(second_patient, expected_fraction):
    write_dataset(Path("dataset"), ["patient001_frame01", f"patient{second_patient}_frame12"])
    assert plan_config()["Dataset"]["validation"] == expected_fraction
    assert train_planned_config().exists()


@pytest.mark.parametrize(
    "group_name", ["null", "1e3", "output", "a: b # c", "x;y", "it's\n[é]", "010"]
)
def test_any_group_name_round_trips_as_a_string(group_name):
    for seed in range(2):
        for group, voxels in zip(
            (f"{group_name} 2", group_name), create_phantom(seed), strict=True
        ):
            write_sitk_image(Path("dataset", f"case{seed}", f"{group}.mha"), voxels)
    store = pipeline.prepare("dataset", "a:b.zarr", labels=[group_name], images=[f"{group_name} 2"])
    config_path = pipeline.init(store, "plans/new/run.yml", time="5s")
    model_path = pipeline.train(config_path, SHORT_RUN_OVERRIDES, cpu=1)
    assert load_checkpoint(model_path)["signature"]["dataset"]["target"]["group"] == group_name


def test_augmentation_is_stronger_in_a_run_with_many_epochs():
    short_run = get_augmentations(plan_config(create_cases(12, (32, 32, 32)), time="5s"))
    long_run = get_augmentations(plan_config(time="10min"))
    assert short_run["Rotate"]["degrees"] < long_run["Rotate"]["degrees"]
    assert "Flip" not in short_run and "GaussianNoise" in long_run


def test_short_synthesis_run_is_not_augmented():
    cases = [
        {"MR": image, "CT": image}
        for image, _ in (create_phantom(seed, (32,) * 3) for seed in range(12))
    ]
    assert plan_config(cases, target="CT", time="1s")["Dataset"]["augmentations"] == {}


def test_network_depends_on_the_budget_and_the_deep_encoder_predicts():
    short_run = plan_config(create_cases())["Model"]
    assert short_run["ResidualUNet"]["block_counts"] == [1, 1, 2]
    assert "DynUNet" in plan_config(**ONE_DAY_GPU_OPTIONS)["Model"]
    assert "DynUNet" in plan_config(time="3d", gpu_memory="8GiB")["Model"]
    long_run = plan_config(time="3d", gpu_memory="24GiB")["Model"]
    assert long_run["ResidualUNet"]["block_counts"] == [1, 3, 4]
    output_paths = pipeline.predict("dataset", train_planned_config(), "out", cases=["case0"])
    assert output_paths["case0"].exists()


def test_gpu_plan_enables_autocast_and_pinned_memory():
    trainer_configs = plan_config(create_cases()), plan_config(**ONE_DAY_GPU_OPTIONS)
    assert [trainer_config["autocast"] for trainer_config in trainer_configs] == [False, True]
    assert [trainer_config["Dataset"].get("pin_memory") for trainer_config in trainer_configs] == [
        None,
        True,
    ]
