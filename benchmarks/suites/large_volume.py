"""Measures the memory that `prepare`, `train` and KonfAI's training use on one 16 GiB scan."""

import shutil
from pathlib import Path
from statistics import fmean

import pipeline
from benchmarks import configs
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext, format_mebibytes
from benchmarks.datasets import read_voxels, write_tiled_scan
from pipeline.runtime.profiling import save_trace_plot

SCAN_SHAPE = (2048, 2048, 2048)
GIB = 1 << 30
TIMEOUT_SECONDS = 120


def measure_prepare(
    context: BenchmarkContext, dataset_directory: Path, compress: bool
) -> list[str]:
    source_directory = min(context.get_dataset("body").iterdir())
    for file_name in ["CT.mha"] if compress else ["CT.mha", "SEG.mha"]:
        voxels = read_voxels(source_directory / file_name)
        scan_path = dataset_directory / "large" / file_name
        write_tiled_scan(voxels, scan_path, SCAN_SHAPE, compress=compress)
    command = [*PIPELINE_COMMAND, "prepare", dataset_directory]
    trace = context.trace_command(command, memory_cap_bytes=GIB)
    assert trace.exit_status == 0, f"{command} exited with status {trace.exit_status}"
    title = "`prepare`, compressed CT" if compress else "`prepare`, raw CT and mask"
    duration_cell = f"{trace.elapsed_seconds[-1]:.0f} s"
    return [title, "1 GiB", format_mebibytes(trace.get_peak_bytes()), duration_cell]


def format_result_cells(benchmark_result) -> list[str]:
    epoch_peaks = ", ".join(map(format_mebibytes, benchmark_result.epoch_peak_bytes))
    throughput_text = f"{fmean(benchmark_result.patches_per_second):,.0f} patches/s"
    return [
        format_mebibytes(benchmark_result.peak_bytes),
        f"{epoch_peaks} by epoch; {throughput_text}",
    ]


def measure_rows(context: BenchmarkContext):
    compressed_directory = context.create_empty_directory("compressed")
    yield measure_prepare(context, compressed_directory / "scans", compress=True)
    shutil.rmtree(compressed_directory)
    dataset_directory = context.scratch_directory / "scans"
    yield measure_prepare(context, dataset_directory, compress=False)

    pipeline_config_path = configs.write_config(
        context.create_empty_directory("pipeline"),
        configs.build_dataset_section(dataset_directory, configs.GRID_SAMPLING, num_workers=2),
        Model=configs.build_model_section(),
        epochs=3,
    )
    overrides = {"Trainer.Dataset.Patch.sampling": "random", "Trainer.steps_per_epoch": 250}
    benchmark_result = pipeline.benchmark(pipeline_config_path, overrides, memory_cap="1GiB")
    yield ["`train`, random patches", "1 GiB", *format_result_cells(benchmark_result)]
    fixed_batch_cell = format_mebibytes(benchmark_result.fixed_batch_trace.get_peak_bytes())
    yield ["The same network on a fixed batch", "1 GiB", fixed_batch_cell, ""]
    benchmark_result = pipeline.benchmark(pipeline_config_path, memory_cap="1GiB", loader_only=True)
    yield [
        "The loader alone, over all 32,768 grid patches",
        "1 GiB",
        *format_result_cells(benchmark_result),
    ]

    konfai_config_path = configs.write_config(
        context.create_empty_directory("konfai"),
        configs.build_konfai_dataset_section(
            dataset_directory, num_workers=2, memory_budget="8GiB"
        ),
        Model=configs.build_model_section(output_name="Model"),
    )
    launch_settings_by_name = {
        "pipeline": (PIPELINE_COMMAND, pipeline_config_path),
        "KonfAI": ([context.get_executable("baselines", "konfai")], konfai_config_path),
    }
    traces_by_name = {}
    for program_name, (base_command, config_path) in launch_settings_by_name.items():
        command = [*base_command, "TRAIN", "-y", "--cpu", 1, "--config", config_path]
        traces_by_name[program_name] = context.trace_command(
            command, config_path.parent, memory_cap_bytes=8 * GIB, timeout_seconds=TIMEOUT_SECONDS
        )
        assert traces_by_name[program_name].exit_status == "timed out"
        peak_cell = format_mebibytes(traces_by_name[program_name].get_peak_bytes())
        yield [
            f"{program_name}, grid patches",
            "8 GiB",
            peak_cell,
            f"the first {TIMEOUT_SECONDS} s",
        ]
    save_trace_plot(context.results_directory / "large_volume.png", traces_by_name, {})


def run_suite(context: BenchmarkContext) -> None:
    context.add_table("large volume", ["Run", "Memory cap", "Peak, MiB", ""], measure_rows(context))
