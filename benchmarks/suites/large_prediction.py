"""Measures `predict` on large scans in a memory budget, and compares it with an earlier revision.

The earlier revision trains the models, so that both versions load them and use the same windows.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import predictors
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext, format_speedup
from benchmarks.datasets import read_voxels, write_tiled_scan
from benchmarks.one_step_models import train_one_step

# Each entry is the number of classes, the number of slices, and whether the revision predicts too.
WORKLOADS = [(105, 400, True), (3, 400, False), (3, 4000, False)]
_TINY_SCALE = 8


def get_revision_command(context: BenchmarkContext) -> list[object]:
    """Return the `pipeline` command of the revision that --revision names."""
    directory = context.get_revision(context.options.revision)
    return ["env", f"PYTHONPATH={directory}", *PIPELINE_COMMAND]


def prepare_suite(context: BenchmarkContext) -> dict[int, Path]:
    """Return the model for each number of classes, training it if needed."""
    case_directory, model_paths = min(context.get_dataset("body").iterdir()), {}
    patch_size = [16 if context.is_tiny else 96] * 3
    for class_count, _, _ in WORKLOADS:
        arguments = context, case_directory, class_count, patch_size
        train_model = partial(
            train_one_step, *arguments, spacing=1.5, command=get_revision_command(context)
        )
        model_name = f"{context.options.revision}_{class_count}".replace("/", "_")
        model_paths[class_count] = context.get_model(model_name, train_model)
    return model_paths


def measure_rows(context: BenchmarkContext) -> Iterator[list[object]]:
    model_paths, scale = prepare_suite(context), _TINY_SCALE if context.is_tiny else 1
    source_voxels = read_voxels(min(context.get_dataset("body").glob("*/CT.mha")))
    input_directory = context.create_empty_directory("images")
    for class_count, slice_count, is_compared in WORKLOADS:
        shape = [size // scale for size in (slice_count, 512, 512)]
        write_tiled_scan(source_voxels, input_directory / "case_0000.mha", shape)
        arguments = context, model_paths[class_count], input_directory, "--memory-budget", "2GiB"
        actual, comparison_cells = predictors.run_pipeline(*arguments), [""] * 4
        if is_compared:
            expected = predictors.run_pipeline(*arguments, command=get_revision_command(context))
            speedup = expected.measurement.elapsed_seconds / actual.measurement.elapsed_seconds
            comparison_cells = [*expected.measurement.format_cells(), format_speedup(speedup)]
            mismatch_count = predictors.count_differing_voxels(*actual.paths, *expected.paths)
            comparison_cells.append(f"{mismatch_count:,}")
        title = f"{shape[0]:,}x{shape[1]}x{shape[2]}, {class_count} classes"
        yield [title, *actual.measurement.format_cells(), *comparison_cells]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Scan", "Seconds", "MiB", f"Revision {context.options.revision}, s", "MiB"]
    header += ["Speedup", "Voxels that differ"]
    context.add_table("large scan prediction", header, measure_rows(context))
