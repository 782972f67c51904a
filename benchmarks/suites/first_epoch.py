"""Measures the time from process start to the end of the first epoch, by page cache state."""

import shutil

from benchmarks.configs import GRID_SAMPLING
from benchmarks.context import (
    BenchmarkContext,
    evict_from_page_cache,
    format_speedup,
    load_into_page_cache,
)
from benchmarks.loaders import LoaderProcessFactory

BODY_PATCH_COUNT = 1152
CACHE_SETUP_FUNCTIONS = {"warm": load_into_page_cache, "cold": evict_from_page_cache}


def measure_rows(context: BenchmarkContext):
    for dataset_name, encoding in (("body", "Raw"), ("compressed", "Compressed")):
        process_factory = LoaderProcessFactory(
            context, dataset_name, (64, 64, 64), shared_settings={"count_warmup": True}
        )
        dataset_directory = context.get_dataset(dataset_name)
        store_path = dataset_directory.with_suffix(".zarr")
        for cache_state, set_up_page_cache in CACHE_SETUP_FUNCTIONS.items():
            shutil.rmtree(store_path, ignore_errors=True)
            processes = [
                *process_factory.create_pipeline_processes(
                    "unprepared", dataset_directory, GRID_SAMPLING
                ),
                *process_factory.create_pipeline_processes("prepared", store_path, GRID_SAMPLING),
                *process_factory.create_konfai_processes(workers_per_core=[0]),
                *process_factory.create_in_memory_processes(
                    "MONAI", "monai_loader", 0, track_metadata=False
                ),
            ]
            durations_seconds = []
            for process in processes:
                set_up_page_cache(dataset_directory, store_path)
                durations_seconds.append(process.measure_seconds_until(BODY_PATCH_COUNT))
            title = f"{encoding}, {cache_state}"
            speedups = [min(durations_seconds[2:]) / duration for duration in durations_seconds[:2]]
            context.add_speedup(
                f"First epoch from scans, {title.lower()}, against the fastest", speedups[0]
            )
            duration_cells = (f"{duration:.1f}" for duration in durations_seconds)
            yield [title, *duration_cells, *map(format_speedup, speedups)]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Scans, page cache", "pipeline from scans", "pipeline from the store"]
    header += ["KonfAI", "MONAI", "Speedup from scans", "Speedup from the store"]
    context.add_table("first epoch", header, measure_rows(context))
