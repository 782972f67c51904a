"""Compares `predict` with `nnUNetv2_predict` on a GPU, with the same network and windows.

docs/performance.md describes the method. The results are printed and saved, but not published.
"""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import configs, nnunet, predictors
from benchmarks.body_scans import BodyScan
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext, format_speedup
from benchmarks.gpu_workloads import TINY_WORKLOAD, WORKLOADS, Workload
from pipeline.runtime.resources import get_core_count

TIMEOUT_SECONDS = 220
_CLASS_COUNT, _TRAINING_CASE_COUNT = 3, 2
_INTENSITY_TRANSFORMS = {
    "Clip": {"min_value": -1000, "max_value": 1000},
    "Standardize": {"mean": 0, "std": 300},
}


class PredictionWorkload(NamedTuple):
    """A network, the scans on which it is trained briefly, and those that it predicts."""

    network: Workload
    step_count: int
    training_scan: BodyScan
    test_scan: BodyScan
    test_case_count: int


_GPU_WORKLOAD = PredictionWorkload(
    network=WORKLOADS[0],
    step_count=100,
    training_scan=BodyScan((200, 273, 273), (1.5, 1.5, 1.5), _CLASS_COUNT),
    test_scan=BodyScan((150, 512, 512), (2.0, 0.8, 0.8), _CLASS_COUNT),
    test_case_count=8,
)
_TINY_WORKLOAD = PredictionWorkload(
    network=TINY_WORKLOAD,
    step_count=20,
    training_scan=BodyScan((20, 24, 24), (1.5, 1.5, 1.5), _CLASS_COUNT),
    test_scan=BodyScan((15, 45, 45), (2.0, 0.8, 0.8), _CLASS_COUNT),
    test_case_count=2,
)


def write_scans(workload: PredictionWorkload, directory: Path) -> None:
    """Write the training cases to `dataset`, and the test cases to `images` and `labels`."""
    cases = [
        (workload.training_scan, f"dataset/case{index}/CT.nii", f"dataset/case{index}/SEG.nii")
        for index in range(_TRAINING_CASE_COUNT)
    ] + [
        (workload.test_scan, f"images/case{index}_0000.nii.gz", f"labels/case{index}.nii.gz")
        for index in range(workload.test_case_count)
    ]
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(scan.write_case, directory / image_name, directory / label_name, seed)
            for seed, (scan, image_name, label_name) in enumerate(cases)
        ]
    for future in futures:
        future.result()


def write_config(workload: PredictionWorkload, directory: Path) -> Path:
    resample_chain = {"Resample": {"spacing": workload.training_scan.spacing[::-1]}}
    dataset_section = configs.build_dataset_section(
        directory / "dataset.zarr",
        {"sampling": "random", "foreground": 0.5},
        workload.network.patch_size,
        image_chain=_INTENSITY_TRANSFORMS | resample_chain,
        label_chain=resample_chain,
        use_cache=None,
    )
    return configs.write_config(
        directory,
        dataset_section,
        Model=workload.network.build_model_section(learning_rate=0.005),
        epochs=1,
        steps_per_epoch=workload.step_count,
        autocast=True,
        compile=False,
    )


def measure_rows(context: BenchmarkContext) -> Iterator[list[object]]:
    workload, device = (_TINY_WORKLOAD, "cpu") if context.is_tiny else (_GPU_WORKLOAD, "cuda")
    deadline = min(context.gpu_deadline, time.monotonic() + TIMEOUT_SECONDS)
    directory = context.scratch_directory
    write_scans(workload, directory)
    for arguments in (
        ["prepare", "dataset"],
        ["train", "--config", write_config(workload, directory)],
    ):
        command = [*PIPELINE_COMMAND, *arguments]
        context.measure_command(command, timeout_seconds=deadline - time.monotonic())
    model_path = directory / "Checkpoints/TRAIN_01/models/final.pth"
    model = predictors.export_model(model_path, directory)

    def format_row(title: str, prediction: predictors.Prediction) -> list[object]:
        dice = predictors.compute_mean_dice(
            prediction.paths[:1], [directory / "labels/case0.nii.gz"]
        )
        speedup = prediction.measurement.elapsed_seconds / reference.measurement.elapsed_seconds
        cells = [*prediction.measurement.format_cells(), format_speedup(speedup), f"{dice:.4f}"]
        mismatch_count = predictors.count_differing_voxels(prediction.paths[0], reference.paths[0])
        return [title, len(prediction.paths), *cells, f"{mismatch_count:,}"]

    reference = predictors.run_pipeline(
        context,
        model_path,
        directory / "images",
        *predictors.HALF_OVERLAP_OPTIONS,
        timeout_seconds=deadline - time.monotonic(),
    )
    yield format_row("pipeline", reference)
    worker_count = max(1, min(workload.test_case_count, get_core_count() // 2))
    for title, uses_torch in (("nnU-Net", False), ("nnU-Net, torch resampling", True)):
        timeout_seconds = deadline - time.monotonic()
        prediction = predictors.run_nnunet(
            context, model, directory / "images", device, worker_count, uses_torch, timeout_seconds
        )
        yield format_row(title, prediction)


def run_suite(context: BenchmarkContext) -> None:
    nnunet.find_python(context)  # An installation must not count toward the timeout.
    header = ["Program", "Scans", "Seconds", "Host MiB", "Speedup of pipeline"]
    header += ["Dice, first scan", "Voxels that differ, first scan"]
    context.add_table("gpu prediction", header, measure_rows(context))
