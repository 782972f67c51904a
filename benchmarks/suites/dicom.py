"""Compares `prepare` on a DICOM series with SimpleITK's series reader, at two lengths."""

import itertools
import statistics
import sys
from functools import partial

from benchmarks.context import (
    PIPELINE_COMMAND,
    PROGRAMS_DIRECTORY,
    BenchmarkContext,
    Measurement,
    ensure_directory,
    format_speedup,
    load_into_page_cache,
)
from benchmarks.dicom_series import write_series_dataset

TITLES_BY_ENCODING = {"raw": "Raw", "jpeg": "JPEG Lossless"}
RUN_COUNTS_BY_SLICE_COUNT = {500: 3, 5000: 1}


def measure_programs(
    context: BenchmarkContext, encoding: str, slice_count: int
) -> tuple[Measurement, Measurement]:
    """Run `prepare` and SimpleITK alternately, and return the median run of each."""
    write_dataset = partial(
        write_series_dataset,
        context.sarcoma_directory,
        slice_count=slice_count,
        is_compressed=encoding == "jpeg",
    )
    directory = context.work_directory / "data" / f"dicom_{encoding}_{slice_count}"
    ensure_directory(directory, write_dataset)
    baseline_command = [sys.executable, PROGRAMS_DIRECTORY / "simpleitk_series.py"]
    pipeline_runs, baseline_runs = [], []
    for _ in range(RUN_COUNTS_BY_SLICE_COUNT[slice_count]):
        store_path = context.create_empty_directory("store")
        load_into_page_cache(directory)
        baseline_runs.append(context.measure_command([*baseline_command, directory / "a" / "CT"]))
        command = [*PIPELINE_COMMAND, "prepare", directory, "--output", store_path]
        pipeline_runs.append(context.measure_command(command))
    return statistics.median_low(pipeline_runs), statistics.median_low(baseline_runs)


def measure_rows(context: BenchmarkContext):
    for encoding, slice_count in itertools.product(TITLES_BY_ENCODING, RUN_COUNTS_BY_SLICE_COUNT):
        pipeline_run, baseline_run = measure_programs(context, encoding, slice_count)
        speedup = baseline_run.elapsed_seconds / pipeline_run.elapsed_seconds
        title = f"{TITLES_BY_ENCODING[encoding]}, {slice_count:,} slices"
        context.add_speedup(f"`prepare`, DICOM, {title}, against SimpleITK", speedup)
        cells = [*pipeline_run.format_cells(), *baseline_run.format_cells()]
        yield [title, *cells, format_speedup(speedup)]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Series", "pipeline, s", "MiB", "SimpleITK, s", "MiB", "Speedup"]
    context.add_table("dicom", header, measure_rows(context))
