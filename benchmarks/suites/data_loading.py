"""Measures how much streaming and augmentation slow down the training of a DynUNet.

On a GPU, the network and the patch have nnU-Net's full size.
"""

import json
import sys

import torch

from benchmarks import configs
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext
from benchmarks.throughput import BenchmarkProcess, measure_throughput
from pipeline.runtime.resources import get_core_count

BATCH_SOURCE_TITLES = {
    "fixed": "One fixed batch",
    "pipeline": "pipeline, streamed",
    "monai": "MONAI, cached",
}


def run_suite(context: BenchmarkContext) -> None:
    has_gpu = torch.cuda.is_available()
    filter_counts = [32, 64, 128, 256, 320, 320] if has_gpu else [8, 16, 32, 64]
    patch_size = (128 if has_gpu else 64,) * 3
    strides = [1] + [2] * (len(filter_counts) - 1)
    network_arguments = {
        "filters": filter_counts,
        "kernel_size": [3] * len(filter_counts),
        "strides": strides,
        "upsample_kernel_size": strides[1:],
    }
    dataset_section = configs.build_dataset_section(
        context.prepare_store("body"), configs.RANDOM_SAMPLING, patch_size, pin_memory=has_gpu
    )
    dataset_section |= configs.UNCONDITIONAL_AUGMENTATION
    model_section = configs.build_model_section("DynUNet", network_arguments)
    trainer_keys = {"Model": model_section, "autocast": True}
    monai_settings = {
        "dataset_directory": context.get_dataset("body"),
        "patch_size": patch_size,
        "batch_size": 2,
        "worker_count": get_core_count(),
        "track_metadata": False,
        "augment": True,
    }
    processes = []
    for source_name, title in BATCH_SOURCE_TITLES.items():
        working_directory = context.create_empty_directory(source_name)
        configs.write_config(working_directory, dataset_section, **trainer_keys)
        settings = monai_settings | {"source_name": source_name}
        processes.append(
            BenchmarkProcess.from_script(
                title, sys.executable, "training_step", working_directory, **settings
            )
        )
    throughputs = measure_throughput(processes, round_count=20)
    step_rates = {title: throughput.items_per_second for title, throughput in throughputs.items()}
    fixed_rate, pipeline_rate, monai_rate = step_rates.values()
    rows = (
        [title, f"{step_rate:.2f}", f"{step_rate / fixed_rate:.0%}"]
        for title, step_rate in step_rates.items()
    )
    network_title = f"DynUNet {filter_counts[0]}-{filter_counts[-1]}"
    workload_title = f"{network_title}, {patch_size[0]}³, {'GPU' if has_gpu else 'CPU'}"
    context.add_table(
        "data loading", [workload_title, "Steps/s", "Fraction of the fixed batch"], rows
    )
    context.add_speedup(
        f"Training, {workload_title}, against MONAI's loader", pipeline_rate / monai_rate
    )

    steps_per_epoch = max(20, round(8 * pipeline_rate))
    configs.write_config(
        working_directory,
        dataset_section,
        epochs=3,
        steps_per_epoch=steps_per_epoch,
        **trainer_keys,
    )
    context.measure_command(
        [*PIPELINE_COMMAND, "train", "--config", "Config.yml"], working_directory
    )
    log_lines = next(working_directory.glob("Statistics/*/metrics.jsonl")).read_text().splitlines()
    wait_fraction = max(json.loads(line)["speed/waiting_for_data"] for line in log_lines[1:])
    header = ["Command", "Time spent waiting for data"]
    context.add_table("data wait", header, [["`train`", f"{wait_fraction:.2%}"]])
