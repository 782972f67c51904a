"""Helpers that write datasets, plan configs for them and train those configs."""

import json
from pathlib import Path

import yaml
from helpers import create_phantom, write_sitk_image

import pipeline

ONE_DAY_GPU_OPTIONS = {"time": "1d", "gpu_memory": "24GiB"}
SHORT_RUN_OVERRIDES = {"Trainer.epochs": 1, "Trainer.steps_per_epoch": 2, "Trainer.max_time": None}
FULL_VOLUME_OVERRIDES = {
    "Trainer.Dataset.Patch": None,
    "Trainer.Dataset.augmentations": None,
    "Trainer.steps_per_epoch": None,
}


def plan_config(cases=(), **options):
    """Add `cases` to the dataset, run `prepare` and `init`, and return the `Trainer` section.

    Each case maps a group name to voxels, to a SimpleITK image, or to (voxels, geometry).
    """
    for index, groups in enumerate(cases):
        for name, scan in groups.items():
            voxels, geometry = scan if isinstance(scan, tuple) else (scan, {})
            write_sitk_image(Path("dataset", f"case{index}", f"{name}.mha"), voxels, **geometry)
    config_path = pipeline.init(
        pipeline.prepare("dataset"), overwrite=True, **{"time": "20s"} | options
    )
    return yaml.safe_load(config_path.read_text())["Trainer"]


def create_cases(case_count=4, shape=(20, 24, 28), group_names=("CT", "SEG"), **geometry):
    """Return cases for `plan_config` that each contain a phantom image and its label map."""
    phantoms = [
        zip(group_names, create_phantom(seed, shape), strict=True) for seed in range(case_count)
    ]
    return [{name: (voxels, geometry) for name, voxels in groups} for groups in phantoms]


def create_multi_grid_cases():
    """Return cases whose CT, PET and MR are on three different grids."""
    cases = create_cases()
    for seed, case in enumerate(cases):
        case["PET"] = create_phantom(seed, (10, 12, 14))[0].astype("f4"), {"spacing": (2, 2, 2)}
        case["MR"] = case["CT"][0][2:-2, 2:-2, 2:-2] * 2 + 50, {"origin": (2, 2, 2)}
    return cases


def get_transforms(trainer_config, group):
    return trainer_config["Dataset"]["groups_src"][group]["groups_dest"][group]["transforms"]


def get_augmentations(trainer_config):
    return trainer_config["Dataset"]["augmentations"]["usual"]["data_augmentations"]


def train_planned_config(step_count=2):
    """Train Config.yml, and return the path of the model."""
    overrides = SHORT_RUN_OVERRIDES | {"Trainer.steps_per_epoch": step_count}
    return pipeline.train("Config.yml", overrides, cpu=1)


def read_validation_score(model_path):
    """Return the mean score on the validation cases, or None if there are none."""
    score_rows = json.loads((model_path.parents[1] / "scores.json").read_text())["rows"]
    return score_rows["member 0"]["mean"] if score_rows else None
