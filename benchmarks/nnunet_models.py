"""Trains models briefly with nnU-Net, and builds the command with which it predicts."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.context import PROGRAMS_DIRECTORY, BenchmarkContext
from benchmarks.datasets import read_voxels
from benchmarks.nnunet import build_environment
from pipeline.runtime.resources import get_core_count


class TrainingSettings(NamedTuple):
    """A dataset's metadata, and the reductions with which a CPU trains a model in a few minutes."""

    channel_name: str
    label_keys: dict
    """The keys of dataset.json that define the labels."""
    configuration: str
    planner: str = "ExperimentPlanner"
    fold_count: int = 1
    step_count: int = 150
    width_divisor: int = 4
    max_patch_length: int = 128
    predicts_planned_patch: bool = False
    """Whether `max_patch_length` applies only to training."""


def train_model(
    context: BenchmarkContext,
    settings: TrainingSettings,
    cases: Sequence[tuple[Path, Path]],
    root_directory: Path,
) -> None:
    """Train on `cases`, each of which is the NIfTI files of an image and of its label map."""
    raw_directory = root_directory / "raw/Dataset001_Set"
    for name in ("imagesTr", "labelsTr"):
        (raw_directory / name).mkdir(parents=True)
    for index, (image_path, label_path) in enumerate(cases):
        shutil.copy(image_path, raw_directory / f"imagesTr/case{index}_0000.nii.gz")
        shutil.copy(label_path, raw_directory / f"labelsTr/case{index}.nii.gz")
    metadata = {"channel_names": {"0": settings.channel_name}, "numTraining": len(cases)}
    metadata |= {"file_ending": ".nii.gz", **settings.label_keys}
    (raw_directory / "dataset.json").write_text(json.dumps(metadata))
    program_path = PROGRAMS_DIRECTORY / "nnunet_short_training.py"
    command = [*_build_prefix(root_directory), context.get_executable("nnunet"), program_path]
    subprocess.run([*command, json.dumps(settings._asdict())], check=True)


def find_results(root_directory: Path) -> Path:
    (results_directory,) = root_directory.glob("results/*/*")
    return results_directory


def build_predict_command(
    context: BenchmarkContext, root_directory: Path, input_directory: Path, output_directory: Path
) -> list[str | Path]:
    """Return `nnUNetv2_predict` for all folds, on the CPU and without worker processes."""
    results_directory = find_results(root_directory)
    trainer_name, plans_name, configuration = results_directory.name.split("__")
    folds = sorted(path.name.removeprefix("fold_") for path in results_directory.glob("fold_*"))
    return [
        *(*_build_prefix(root_directory), f"nnUNet_def_n_proc={get_core_count()}"),
        *(context.get_executable("nnunet", "nnUNetv2_predict"), "-d", "1", "-device", "cpu"),
        *("-i", input_directory, "-o", output_directory, "-npp", "0", "-nps", "0"),
        *("-tr", trainer_name, "-p", plans_name, "-c", configuration),
        *("--disable_progress_bar", "-f", *folds),
    ]


def compare_masks(actual_path: Path, expected_path: Path) -> tuple[int, int]:
    """Return the number of voxels that differ, and of those that are foreground in either file."""
    actual, expected = read_voxels(actual_path), read_voxels(expected_path)
    return np.count_nonzero(actual != expected), np.count_nonzero(np.logical_or(actual, expected))


def _build_prefix(root_directory: Path) -> list[str]:
    return ["env", *map("=".join, build_environment(root_directory).items())]
