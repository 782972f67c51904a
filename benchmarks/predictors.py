"""Runs `pipeline`, MONAI and nnU-Net on one model, and scores their predictions.

Each function takes a directory of scans in nnU-Net's layout, `<case>_0000.<extension>`.
"""

import json
import math
import pkgutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import torch

from benchmarks import nnunet
from benchmarks.context import PIPELINE_COMMAND, PROGRAMS_DIRECTORY, BenchmarkContext, Measurement
from benchmarks.datasets import read_voxels
from pipeline.runtime.resources import get_core_count

HALF_OVERLAP_OPTIONS = ("--overlap", "0.5")
_NNUNET_DATASET_NAME = "Dataset001_Exported"
# The scans of each workload already have the orientation that its `Canonical` selects.
_SUPPORTED_TRANSFORMS = {"Clip", "Standardize", "Canonical", "Resample"}


class Prediction(NamedTuple):
    """The measurement of a command, and its label maps in the order of their case names."""

    measurement: Measurement
    paths: list[Path]


class BaselineModel(NamedTuple):
    """The network and the preprocessing of a model file, in a form that needs no `pipeline`."""

    network_path: str
    autocast: bool
    class_count: int
    patch_size: list[int]
    spacing: list[float] | None
    """The spacing of the network's input as z, y, x, or None. 0 leaves an axis unchanged."""
    intensities: list[float] | None
    """The clipping bounds, mean and standard deviation, or None to standardize each scan."""


def export_model(model_path: Path, output_directory: Path) -> BaselineModel:
    """Save the network as a graph of torch's layers, which loads without importing MONAI."""
    record = torch.load(model_path, weights_only=True)
    signature, dataset = record["signature"]["model"], record["signature"]["dataset"]
    arguments = {
        name: value for name, value in signature["arguments"].items() if "deep_sup" not in name
    }
    module_name, _, class_name = signature["classpath"].rpartition(":")
    network_class = pkgutil.resolve_name(
        f"{module_name or 'monai.networks.nets'}.{class_name}".replace(":", ".")
    )
    network = network_class(**arguments).eval()
    network.load_state_dict({key: record["states"][0][key] for key in network.state_dict()})
    network_path = output_directory / "network.pt"
    torch.save(torch.fx.symbolic_trace(network), network_path)

    (group,) = dataset["sources"]
    chain = record["signature"]["encodings"][0][group]["groups_dest"][group]["transforms"]
    transforms = {name: options for transform in chain for name, options in transform.items()}
    if unsupported_names := transforms.keys() - _SUPPORTED_TRANSFORMS:
        raise ValueError(f"the baselines do not implement {unsupported_names} of {model_path}")
    spacing = intensities = None
    if resample := transforms.get("Resample"):
        spacing = np.multiply(resample["spacing"], resample.get("factor", 1)) * np.ones(3)
        spacing = spacing[::-1].tolist()
    if clip := transforms.get("Clip"):
        standardize = transforms["Standardize"]
        values = clip["min_value"], clip["max_value"], standardize["mean"], standardize["std"]
        intensities = [np.asarray(value, float).item() for value in values]
    class_count, patch_size = dataset["target"]["channels"], dataset["patch"]["patch_size"]
    return BaselineModel(
        str(network_path), signature["autocast"], class_count, patch_size, spacing, intensities
    )


def run_pipeline(
    context: BenchmarkContext,
    model_path: Path,
    input_directory: Path,
    *options: object,
    command: Sequence[object] = PIPELINE_COMMAND,
    timeout_seconds: float = math.inf,
) -> Prediction:
    output_directory = Path(tempfile.mkdtemp(dir=context.scratch_directory))
    arguments = ["predict", input_directory, "--model", model_path, "--output", output_directory]
    measurement = context.measure_command(
        [*command, *arguments, *options], timeout_seconds=timeout_seconds
    )
    return Prediction(measurement, sorted(output_directory.glob("[!.]*/[!.]*")))


def run_monai(context: BenchmarkContext, model: BaselineModel, input_directory: Path) -> Prediction:
    output_directory = context.create_empty_directory("monai_predictions")
    command = [context.get_executable("baselines"), PROGRAMS_DIRECTORY / "monai_prediction.py"]
    command += [json.dumps(model._asdict()), input_directory, output_directory]
    return Prediction(context.measure_command(command), sorted(output_directory.iterdir()))


def run_nnunet(
    context: BenchmarkContext,
    model: BaselineModel,
    input_directory: Path,
    device: str = "cpu",
    worker_count: int = 0,
    uses_torch_resampling: bool = True,
    timeout_seconds: float = math.inf,
) -> Prediction:
    """Run the entry point of `nnUNetv2_predict`, with half-overlapping windows and no mirroring.

    Args:
        context: The suite's context.
        model: The model to predict with.
        input_directory: The directory of `<case>_0000.nii.gz` files.
        device: "cpu" or "cuda".
        worker_count: The number of preprocessing processes, and that of export processes.
        uses_torch_resampling: Whether nnU-Net's linear resampling with torch replaces its slower
            default, which is cubic for images and uses scikit-image.
        timeout_seconds: The command fails after this time.
    """
    root_directory = context.create_empty_directory("nnunet")
    thread_count = max(1, get_core_count() // max(1, worker_count))
    resampling = _build_nnunet_resampling(uses_torch_resampling, thread_count)
    _write_nnunet_model(model, resampling, device, root_directory / "results")
    environment = nnunet.build_environment(root_directory)
    environment["nnUNet_def_n_proc"] = str(thread_count)
    output_directory = root_directory / "predictions"
    command = [
        *("env", *(f"{name}={value}" for name, value in environment.items())),
        *(nnunet.find_python(context), PROGRAMS_DIRECTORY / "nnunet_prediction.py"),
        *("-i", input_directory, "-o", output_directory, "-d", _NNUNET_DATASET_NAME),
        *("-c", "3d_fullres", "-f", "all", "-step_size", 0.5, "--disable_tta", "-device", device),
        *("-npp", worker_count, "-nps", worker_count, "--disable_progress_bar"),
    ]
    measurement = context.measure_command(command, timeout_seconds=timeout_seconds)
    return Prediction(measurement, sorted(output_directory.glob("*.nii.gz")))


def _build_nnunet_resampling(uses_torch: bool, thread_count: int) -> dict[str, Any]:
    """Return the keys of nnU-Net's plans that select its resampling functions."""
    function_name = "resample_torch_fornnunet" if uses_torch else "resample_data_or_seg_to_shape"
    torch_arguments = {"num_threads": thread_count, "memefficient_seg_resampling": True}
    keys = {}
    for name, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        arguments = {"is_seg": name == "seg", "force_separate_z": False}
        arguments |= torch_arguments if uses_torch else {"order": order}
        keys |= {f"resampling_fn_{name}": function_name, f"resampling_fn_{name}_kwargs": arguments}
    return keys


def _write_nnunet_model(
    model: BaselineModel, resampling: dict[str, Any], device: str, results_directory: Path
) -> None:
    """Write the files of a trained nnU-Net, whose plans load the exported network."""
    statistic_names = "percentile_00_5", "percentile_99_5", "mean", "std"
    intensities = dict(zip(statistic_names, model.intensities or (), strict=False))
    first_axis = int(model.patch_size[0] == 1)  # A 2D configuration omits the slice axis.
    configuration = resampling | {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": model.patch_size[first_axis:],
        "spacing": model.spacing and model.spacing[first_axis:],
        "normalization_schemes": ["CTNormalization" if intensities else "ZScoreNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": "baseline_network.load_network",
            "arch_kwargs": {"model": model._asdict(), "device": device},
            "_kw_requires_import": [],
        },
    }
    directory = results_directory / _NNUNET_DATASET_NAME / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    (directory / "fold_all").mkdir(parents=True)
    plans = nnunet.build_plans(_NNUNET_DATASET_NAME, configuration, intensities)
    dataset_metadata = nnunet.build_dataset_metadata(model.class_count, ".nii.gz")
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset_metadata))
    checkpoint = {
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
        "network_weights": torch.load(model.network_path, weights_only=False).state_dict(),
    }
    torch.save(checkpoint, directory / "fold_all/checkpoint_final.pth")


def count_differing_voxels(actual_path: Path, expected_path: Path) -> int:
    return np.count_nonzero(read_voxels(actual_path) != read_voxels(expected_path))


def compute_mean_dice(prediction_paths: Sequence[Path], label_paths: Sequence[Path]) -> float:
    """Return the mean over cases of the mean Dice of the foreground labels in either NIfTI file."""
    case_scores = []
    for paths in zip(prediction_paths, label_paths, strict=True):
        actual, expected = (np.asarray(nibabel.load(path).dataobj, np.uint8).T for path in paths)
        if actual.shape != expected.shape:
            raise ValueError(f"{paths} have the shapes {actual.shape} and {expected.shape}")
        actual_counts, expected_counts, overlap_counts = (
            np.bincount(labels[labels > 0], minlength=256)
            for labels in (actual, expected, actual * (actual == expected))
        )
        total_counts = actual_counts + expected_counts
        is_present = total_counts > 0
        case_scores.append(np.mean(2 * overlap_counts[is_present] / total_counts[is_present]))
    return float(np.mean(case_scores))
