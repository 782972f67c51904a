"""Compares the training step on a CPU with that of the release, on configs that `init` plans."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.context import (
    PIPELINE_COMMAND,
    REPOSITORY_DIRECTORY,
    BenchmarkContext,
    format_mebibytes,
)
from benchmarks.throughput import BenchmarkProcess, measure_throughput

RELEASE_REVISION = "54c0842"
_ROUND_COUNT = 10


def link_ct_scans(context: BenchmarkContext) -> Path:
    """Return a dataset of the sarcoma cases without their MR and PET scans."""
    directory = context.create_empty_directory("ct")
    for path in context.sarcoma_directory.glob("*/CT_*"):
        (directory / path.parent.name).mkdir(exist_ok=True)
        (directory / path.parent.name / path.name).symlink_to(path)
    return directory


def measure_rows(context: BenchmarkContext) -> Iterator[list[str]]:
    release_directory = context.get_revision(RELEASE_REVISION)
    source_directories = {"release": release_directory, "current": REPOSITORY_DIRECTORY}
    datasets = {"Hippocampus": context.options.hippocampus, "Sarcoma CT": link_ct_scans(context)}
    for title, dataset_directory in datasets.items():
        if dataset_directory is None:
            continue
        # The release writes the store and the config, so that both versions can read them.
        store_path = context.create_empty_directory(title) / "store.zarr"
        config_path = store_path.with_name("Config.yml")
        for arguments in (
            ["prepare", dataset_directory, "--output", store_path],
            ["init", store_path, "--output", config_path],
        ):
            context.measure_command([*PIPELINE_COMMAND, *arguments], cwd=release_directory)
        processes = [
            BenchmarkProcess.from_script(
                name,
                sys.executable,
                "planned_training",
                context.create_empty_directory(f"{title} {name}"),
                source_directory=source_directory,
                config_path=config_path,
            )
            for name, source_directory in source_directories.items()
        ]
        release, current = measure_throughput(processes, _ROUND_COUNT).values()
        row = [title]
        for throughput in current, release:
            row += [f"{throughput.items_per_second:.2f}", format_mebibytes(throughput.peak_bytes)]
        yield [*row, f"{current.items_per_second / release.items_per_second:.2f}"]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Dataset", "pipeline, steps/s", "MiB", "Release, steps/s", "MiB", "Speedup"]
    context.add_table("cpu step", header, measure_rows(context))
