"""Compares `memory_budget` with the peak memory of training minus that of a fixed batch."""

from collections import Counter

from matplotlib.figure import Figure

import pipeline
from benchmarks import configs
from benchmarks.configs import RESAMPLE, STANDARDIZE, UNCONDITIONAL_AUGMENTATION
from benchmarks.context import MIB, BenchmarkContext, format_mebibytes
from pipeline.runtime.profiling import draw_traces

# The budgets, in MiB, are chosen so that each loading mode occurs.
SCENARIOS_BY_TITLE = {
    "Standardized, augmented": ((128, 224, 320), UNCONDITIONAL_AUGMENTATION),
    "Also resampled": (
        (500, 800, 1400),
        UNCONDITIONAL_AUGMENTATION
        | {"image_chain": RESAMPLE | STANDARDIZE, "label_chain": RESAMPLE},
    ),
    "Full-volume transform": (
        (1100, 1400, 1700),
        {"image_chain": configs.FULL_VOLUME_TRANSFORM, "shuffle_window": 2},
    ),
}


def describe_loading_modes(memory_plan) -> str:
    volumes = (volume for volume in memory_plan.requirements.volumes if volume.group == "CT")
    case_counts = Counter(map(memory_plan.get_loading_mode, volumes))
    return ", ".join(f"{case_count} {mode}" for mode, case_count in case_counts.items())


def measure_rows(context: BenchmarkContext, figure: Figure):
    store_path = context.prepare_store("body")
    trainer_keys = {"Model": configs.build_model_section(), "epochs": 2, "steps_per_epoch": 40}
    for axes, (title, scenario) in zip(
        figure.subplots(1, 3), SCENARIOS_BY_TITLE.items(), strict=True
    ):
        budgets_mib, overrides = scenario
        traces_by_label = {}
        for budget_mib in budgets_mib:
            dataset_section = configs.build_dataset_section(
                store_path, {"sampling": "random"}, **overrides
            )
            dataset_section |= {"memory_budget": f"{budget_mib}MiB", "use_cache": None}
            config_path = configs.write_config(
                context.scratch_directory, dataset_section, **trainer_keys
            )
            memory_plan, benchmark_result = (
                pipeline.inspect(config=config_path),
                pipeline.benchmark(config_path),
            )
            fixed_batch_bytes = benchmark_result.fixed_batch_trace.get_peak_bytes()
            byte_counts = (
                budget_mib * MIB,
                memory_plan.peak_bytes,
                benchmark_result.peak_bytes - fixed_batch_bytes,
            )
            row_title = "" if traces_by_label else title
            yield [
                row_title,
                describe_loading_modes(memory_plan),
                *map(format_mebibytes, byte_counts),
            ]
            traces_by_label[f"budget {budget_mib} MiB"] = benchmark_result.trace
        draw_traces(axes, traces_by_label, {"fixed batch": fixed_batch_bytes})
        axes.set_title(title)


def run_suite(context: BenchmarkContext) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    header = ["Transform chain", "The 8 CT volumes", "Budget, MiB", "Planned, MiB", "Measured, MiB"]
    context.add_table("budgets", header, measure_rows(context, figure))
    figure.savefig(context.results_directory / "budgets.png", dpi=100)
