"""Locates nnU-Net, builds its metadata, and runs its preprocessing on a benchmark dataset."""

import json
import sys
from importlib import metadata
from pathlib import Path

from benchmarks.context import BenchmarkContext, Measurement
from pipeline.runtime.resources import get_core_count


def build_environment(root_directory: Path) -> dict[str, str]:
    """Return the environment variables that locate nnU-Net's directories."""
    return {
        f"nnUNet_{name}": str(root_directory / name) for name in ("raw", "preprocessed", "results")
    }


def find_python(context: BenchmarkContext) -> Path:
    """Return this interpreter if it has nnU-Net 2.8.1, or else install a separate environment."""
    if any(package.version == "2.8.1" for package in metadata.distributions(name="nnunetv2")):
        return Path(sys.executable)
    return context.get_executable("nnunet")


def build_plans(dataset_name: str, configuration: dict, intensities: dict) -> dict:
    """Return the plans of a dataset of NIfTI files, with `configuration` as 3d_fullres."""
    return {
        "dataset_name": dataset_name,
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "NibabelIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {"0": intensities},
        "configurations": {"3d_fullres": configuration},
    }


def build_dataset_metadata(class_count: int, extension: str) -> dict:
    """Return the content of dataset.json. The plans override its channel's normalization."""
    labels = {"background": 0} | {f"label{label}": label for label in range(1, class_count)}
    return {"channel_names": {"0": "zscore"}, "labels": labels, "file_ending": extension}


def measure_preprocessing(
    context: BenchmarkContext, dataset_name: str, root_directory: Path
) -> Measurement:
    raw_directory = root_directory / "raw" / "Dataset001_Set"
    case_directories = sorted(context.get_dataset(dataset_name).iterdir())
    for case_directory in case_directories:
        link_paths = {
            "CT": raw_directory / f"imagesTr/{case_directory.name}_0000.mha",
            "SEG": raw_directory / f"labelsTr/{case_directory.name}.mha",
        }
        for group, link_path in link_paths.items():
            link_path.parent.mkdir(parents=True, exist_ok=True)
            link_path.symlink_to(case_directory / f"{group}.mha")
    is_irregular = dataset_name == "irregular"
    dataset_metadata = {
        "channel_names": {"0": "MR" if is_irregular else "CT"},
        "labels": {"background": 0, "one": 1} | ({"two": 2} if is_irregular else {}),
        "numTraining": len(case_directories),
        "file_ending": ".mha",
    }
    (raw_directory / "dataset.json").write_text(json.dumps(dataset_metadata))
    command = [
        "env",
        *(f"{name}={value}" for name, value in build_environment(root_directory).items()),
        context.get_executable("nnunet", "nnUNetv2_plan_and_preprocess"),
        *("-d", 1, "-c", "2d" if dataset_name == "2d" else "3d_fullres", "--no_pbar"),
        *("-npfp", get_core_count(), "-np", get_core_count()),
    ]
    return context.measure_command(command)


def ensure_preprocessed(context: BenchmarkContext, dataset_name: str) -> dict[str, str]:
    """Preprocess the dataset once per suite, and return nnU-Net's environment variables."""
    root_directory = context.scratch_directory / f"nnunet {dataset_name}"
    if not root_directory.exists():
        measure_preprocessing(context, dataset_name, root_directory)
    return build_environment(root_directory)
