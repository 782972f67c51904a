"""Compares the steps per second of `train` and KonfAI, with the same network, loss and patches."""

import torch

from benchmarks import configs
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext, format_mebibytes, format_speedup
from benchmarks.throughput import BenchmarkProcess, measure_throughput

UNET_ARGUMENTS_BY_TITLE = {
    "UNet 4-16": configs.SMALL_UNET_ARGUMENTS,
    "UNet 16-64, residual": {"channels": [16, 32, 64], "strides": [2, 2], "num_res_units": 1},
}
COUNTING_LOSS = {"counting_loss:CountingLoss": {"is_loss": True}}


def create_processes(context: BenchmarkContext, unet_arguments: dict):
    def create_process(process_name, base_command, dataset_section, output_name, **trainer_keys):
        working_directory = context.create_empty_directory(f"{process_name} {trainer_keys}")
        model_section = configs.build_model_section(
            "UNet", unet_arguments, loss=COUNTING_LOSS, output_name=output_name
        )
        config_path = configs.write_config(
            working_directory, dataset_section, Model=model_section, epochs=99, **trainer_keys
        )
        command = [*base_command, "TRAIN", "-y", "--cpu", 1, "--config", config_path]
        return BenchmarkProcess(process_name, command, working_directory)

    dataset_section = configs.build_dataset_section(
        context.prepare_store("body"), configs.GRID_SAMPLING
    )
    konfai_section = configs.build_konfai_dataset_section(
        context.get_dataset("body"), num_workers=0, subset="0:2"
    )
    konfai_command = [context.get_executable("baselines", "konfai")]
    optimized_trainer_keys = {
        "channels_last": True,
        "autocast": torch.cpu._is_avx512_bf16_supported(),
    }
    return [
        create_process("pipeline", PIPELINE_COMMAND, dataset_section, "output", autocast=True),
        create_process("KonfAI", konfai_command, konfai_section, "Model"),
        create_process("KonfAI", konfai_command, konfai_section, "Model", **optimized_trainer_keys),
    ]


def measure_rows(context: BenchmarkContext):
    for title, unet_arguments in UNET_ARGUMENTS_BY_TITLE.items():
        throughputs = measure_throughput(create_processes(context, unet_arguments), round_count=12)
        speedup = throughputs["pipeline"].items_per_second / throughputs["KonfAI"].items_per_second
        context.add_speedup(f"Training, {title}, against KonfAI", speedup)
        cells = [
            cell
            for throughput in throughputs.values()
            for cell in (
                f"{throughput.items_per_second:.1f}",
                format_mebibytes(throughput.peak_bytes),
            )
        ]
        yield [title, *cells, format_speedup(speedup)]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Network", "pipeline, steps/s", "MiB", "KonfAI, steps/s", "MiB", "Speedup"]
    context.add_table("training", header, measure_rows(context))
