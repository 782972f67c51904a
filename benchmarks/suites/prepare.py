"""Compares `prepare` with KonfAI's conversion to OME-Zarr and with nnU-Net's preprocessing."""

import json
from functools import partial

from benchmarks import nnunet
from benchmarks.context import (
    PIPELINE_COMMAND,
    BenchmarkContext,
    Measurement,
    evict_from_page_cache,
    format_speedup,
    load_into_page_cache,
)
from pipeline.runtime.resources import get_core_count

WORKLOADS_BY_TITLE = {
    "Body dataset": ("body", load_into_page_cache),
    "Body dataset, cold": ("body", evict_from_page_cache),
    "Body dataset, compressed": ("compressed", load_into_page_cache),
    "Irregular dataset": ("irregular", load_into_page_cache),
    "2D dataset": ("2d", load_into_page_cache),
    "Small dataset": ("small_200", load_into_page_cache),
}


def measure_pipeline_prepare(context: BenchmarkContext, dataset_name: str) -> Measurement:
    source_directory, store_path = (
        context.get_dataset(dataset_name),
        context.create_empty_directory("store"),
    )
    return context.measure_command(
        [*PIPELINE_COMMAND, "prepare", source_directory, "--output", store_path]
    )


def measure_konfai_conversion(
    context: BenchmarkContext, dataset_name: str, rank_count: int
) -> Measurement:
    source_directory, working_directory = (
        context.get_dataset(dataset_name),
        context.create_empty_directory("konfai"),
    )
    group_section = {"transforms": {"Write": {"dataset": "./out:omezarr"}}}
    dataset_section = {
        "dataset_filenames": [f"{source_directory}:a:mha"],
        "groups_src": {group: {"groups_dest": {group: group_section}} for group in ("CT", "SEG")},
    }
    (working_directory / "Transform.yml").write_text(
        json.dumps({"Transformer": {"Dataset": dataset_section}})
    )
    executable = context.get_executable("baselines", "konfai")
    command = [executable, "TRANSFORM", "--cpu", rank_count, "-c", "Transform.yml"]
    measurement = context.measure_command(command, working_directory)
    assert len(list(working_directory.glob("out/*/*.zarr"))) == len(
        list(source_directory.glob("*/*.mha"))
    )
    return measurement


def measure_with_page_cache(context, dataset_name, set_up_page_cache, measure_program, *arguments):
    set_up_page_cache(context.get_dataset(dataset_name))
    return measure_program(context, dataset_name, *arguments)


def measure_rows(context: BenchmarkContext):
    for title, workload in WORKLOADS_BY_TITLE.items():
        measure_run = partial(measure_with_page_cache, context, *workload)
        # `prepare` has a short run time, so it is measured before, between and after the baselines.
        pipeline_runs = [measure_run(measure_pipeline_prepare)]
        rank_counts = {1, get_core_count()}
        konfai_run = min(
            measure_run(measure_konfai_conversion, rank_count) for rank_count in rank_counts
        )
        pipeline_runs.append(measure_run(measure_pipeline_prepare))
        nnunet_directory = context.create_empty_directory("nnunet")
        nnunet_run = measure_run(nnunet.measure_preprocessing, nnunet_directory)
        pipeline_runs.append(measure_run(measure_pipeline_prepare))
        median_run = sorted(pipeline_runs)[1]

        cells = [*median_run.format_cells(), *konfai_run.format_cells(), *nnunet_run.format_cells()]
        for baseline_name, baseline_run in (("KonfAI", konfai_run), ("nnU-Net", nnunet_run)):
            speedup = baseline_run.elapsed_seconds / median_run.elapsed_seconds
            context.add_speedup(f"`prepare`, {title.lower()}, against {baseline_name}", speedup)
            cells.append(format_speedup(speedup))
        yield [title, *cells]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Dataset", "pipeline, s", "MiB", "KonfAI, s", "MiB", "nnU-Net, s", "MiB"]
    header += ["Speedup over KonfAI", "Speedup over nnU-Net"]
    context.add_table("prepare", header, measure_rows(context))
