"""`predict` with an imported nnU-Net model, against `nnUNetv2_predict` with the same settings."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import nnunet_models, predictors
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext, ensure_directory, format_speedup
from benchmarks.suites.planned_prediction import get_workload


class Comparison(NamedTuple):
    """A dataset on which nnU-Net plans a model, and what both programs predict with that model."""

    title: str
    class_count: int
    sarcoma_case: str | None = None
    """The case whose CT is predicted with mirroring. The body scan is predicted without it."""


COMPARISONS = [
    Comparison("Body CT, 25 classes", 25),
    Comparison("Body CT, 3 classes", 3),
    Comparison("Sarcoma CT, 3 classes, mirrored", 3, "STS_002"),
]


def train_model(context: BenchmarkContext, class_count: int, directory: Path) -> None:
    """Train the full network that nnU-Net plans, on small patches."""
    case_directories = get_workload(context, f"body_{class_count}").dataset_directory.iterdir()
    cases = [(path / "CT.nii.gz", path / "SEG.nii.gz") for path in sorted(case_directories)]
    labels = {"background": 0} | {f"organ {label}": label for label in range(1, class_count)}
    settings = nnunet_models.TrainingSettings(
        "CT",
        {"labels": labels},
        "3d_fullres",
        step_count=5 if context.is_tiny else 30,
        width_divisor=8 if context.is_tiny else 1,
        max_patch_length=32,
        predicts_planned_patch=True,
    )
    nnunet_models.train_model(context, settings, cases, directory)


def prepare_suite(context: BenchmarkContext) -> dict[int, Path]:
    """Return nnU-Net's root directory for each class count, training the models if needed."""
    return {
        class_count: ensure_directory(
            context.cache_directory / "nnunet_models" / f"body_{class_count}",
            partial(train_model, context, class_count),
        )
        for class_count in sorted({comparison.class_count for comparison in COMPARISONS})
    }


def measure_rows(context: BenchmarkContext) -> Iterator[list[object]]:
    root_directories = prepare_suite(context)
    for title, class_count, sarcoma_case in COMPARISONS:
        root_directory, directory = (
            root_directories[class_count],
            context.create_empty_directory("case"),
        )
        input_directory = get_workload(context, f"body_{class_count}").test_directory / "images"
        if sarcoma_case:
            (input_directory := directory / "images").mkdir()
            scan_path = context.sarcoma_directory / sarcoma_case / "CT_image.nii.gz"
            shutil.copy(scan_path, input_directory / "body_0000.nii.gz")
        model_path, results = directory / "model.pth", nnunet_models.find_results(root_directory)
        context.measure_command([*PIPELINE_COMMAND, "import", results, "--output", model_path])
        options = [] if sarcoma_case else ["--no-mirror"]
        ours, (path,) = predictors.run_pipeline(context, model_path, input_directory, *options)
        paths = root_directory, input_directory, directory / "expected"
        command = nnunet_models.build_predict_command(context, *paths)
        theirs = context.measure_command(command if sarcoma_case else [*command, "--disable_tta"])
        counts = nnunet_models.compare_masks(path, directory / "expected/body.nii.gz")
        speedup = theirs.elapsed_seconds / ours.elapsed_seconds
        context.add_speedup(f"`predict`, imported, {title}, against nnU-Net", speedup)
        yield [
            *(title, *ours.format_cells(), *theirs.format_cells(), format_speedup(speedup)),
            *(f"{ours.peak_bytes / theirs.peak_bytes:.2f}", f"{1 - counts[0] / counts[1]:.2%}"),
        ]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Workload", "pipeline, s", "MiB", "nnU-Net, s", "MiB", "Speedup", "Memory ratio"]
    context.add_table("imported prediction", [*header, "Agreement"], measure_rows(context))
