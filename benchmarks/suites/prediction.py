"""Compares `predict` with MONAI's sliding window, with the same windows.

The networks are trained for one step, so they predict noise. Noise takes as long to predict as
real labels do, and is more sensitive to differences between the programs.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import predictors
from benchmarks.context import BenchmarkContext, format_speedup
from benchmarks.one_step_models import train_one_step

# The values are the dataset's name, the number of classes and the patch size.
WORKLOADS_BY_TITLE = {
    "Body case, 25 classes, 96³": ("body", 25, (96, 96, 96)),
    "Body case, 3 classes, 96³": ("body", 3, (96, 96, 96)),
    "Irregular case, 3 classes, 40x56x72": ("irregular", 3, (40, 56, 72)),
    "Small case, 3 classes, 16³": ("small_4", 3, (16, 16, 16)),
}


def prepare_suite(context: BenchmarkContext) -> dict[str, tuple[Path, Path]]:
    """Return the model and the scan of each workload, creating them if needed."""
    paths_by_title = {}
    workloads = list(WORKLOADS_BY_TITLE.items())
    for title, (dataset_name, class_count, patch_size) in (
        workloads[-1:] if context.is_tiny else workloads
    ):
        scan_path = min(context.get_dataset(dataset_name).glob("*/CT.mha"))
        train_model = partial(train_one_step, context, scan_path.parent, class_count, patch_size)
        model_path = context.get_model(f"one_step_{dataset_name}_{class_count}", train_model)
        paths_by_title[title] = model_path, scan_path
    return paths_by_title


def measure_rows(context: BenchmarkContext) -> Iterator[list[object]]:
    for title, (model_path, scan_path) in prepare_suite(context).items():
        input_directory = context.create_empty_directory("images")
        (input_directory / "case_0000.mha").symlink_to(scan_path)
        model = predictors.export_model(model_path, context.scratch_directory)
        actual = predictors.run_pipeline(
            context, model_path, input_directory, *predictors.HALF_OVERLAP_OPTIONS
        )
        expected = predictors.run_monai(context, model, input_directory)
        speedup = expected.measurement.elapsed_seconds / actual.measurement.elapsed_seconds
        context.add_speedup(f"`predict`, {title.lower()}, against MONAI", speedup)
        cells = [*actual.measurement.format_cells(), *expected.measurement.format_cells()]
        mismatch_count = predictors.count_differing_voxels(*actual.paths, *expected.paths)
        yield [title, *cells, format_speedup(speedup), f"{mismatch_count:,}"]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Workload", "pipeline, s", "MiB", "MONAI, s", "MiB", "Speedup", "Voxels that differ"]
    context.add_table("prediction", header, measure_rows(context))
