"""Measures every command, from process start to exit, on three datasets."""

from benchmarks import configs
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext

# The values are the dataset name and the patch edge length in voxels.
DATASETS_BY_TITLE = {
    "4 small cases": ("small_4", 16),
    "Body dataset": ("body", 64),
    "2,000 small cases": ("small_2000", 32),
}
CONFIG_OPTION = "--config Config.yml"
STORE_PATH = "store.zarr"
MODEL_PATH = "Checkpoints/TRAIN_01/models/final.pth"
COMMAND_LINES_BY_TITLE = {
    "`prepare`": f"prepare scans --output {STORE_PATH}",
    "`prepare`, with nothing changed": f"prepare scans --output {STORE_PATH}",
    "`inspect`": f"inspect {STORE_PATH}",
    "`inspect --verify`": f"inspect {STORE_PATH} --verify",
    "`inspect --config`": f"inspect {CONFIG_OPTION}",
    "`init`": f"init {STORE_PATH} --output Planned.yml",
    "`train`, 10 steps": f"train {CONFIG_OPTION}",
    "`resume`, 10 more steps": f"resume {CONFIG_OPTION} --set Trainer.epochs=2",
    "`predict`": f"predict {STORE_PATH} --model {MODEL_PATH} --output out --cases {{cases}}",
    "`evaluate`": f"evaluate out {STORE_PATH} --output scores",
    "`benchmark --loader-only`": f"benchmark {CONFIG_OPTION} --loader-only",
}


def measure_commands(context: BenchmarkContext, dataset_name: str, patch_edge_length: int):
    working_directory = context.create_empty_directory(dataset_name)
    (working_directory / "scans").symlink_to(context.get_dataset(dataset_name))
    dataset_section = configs.build_dataset_section(
        STORE_PATH, configs.RANDOM_SAMPLING, (patch_edge_length,) * 3
    )
    model_section = configs.build_model_section()
    configs.write_config(
        working_directory, dataset_section, Model=model_section, epochs=1, steps_per_epoch=10
    )
    case_selector = "0:2" if dataset_name == "body" else ":"
    for command_line in COMMAND_LINES_BY_TITLE.values():
        arguments = command_line.format(cases=case_selector).split()
        yield context.measure_command([*PIPELINE_COMMAND, *arguments], working_directory)


def measure_startup_rows(context: BenchmarkContext):
    def measure_median_seconds(*command, expected_status=0) -> str:
        measurements = (context.measure_command(command, None, expected_status) for _ in range(5))
        return f"{sorted(measurements)[2].elapsed_seconds:.2f}"

    dataset_section = configs.build_dataset_section(STORE_PATH, {})
    invalid_config_path = configs.write_config(
        context.create_empty_directory("unknown_key"), dataset_section, epoch=2
    )
    yield ["`pipeline --help`", measure_median_seconds(*PIPELINE_COMMAND, "--help")]
    yield [
        "Reporting an unknown config key",
        measure_median_seconds(
            *PIPELINE_COMMAND, "train", "-c", invalid_config_path, expected_status=1
        ),
    ]
    for environment_name, executable_name in (
        ("baselines", "konfai"),
        ("nnunet", "nnUNetv2_train"),
    ):
        executable = context.get_executable(environment_name, executable_name)
        yield [f"`{executable_name} --help`", measure_median_seconds(executable, "--help")]
    demo_measurement = context.measure_command([*PIPELINE_COMMAND, "demo"])
    yield ["`pipeline demo`, one run", f"{demo_measurement.elapsed_seconds:.0f}"]


def run_suite(context: BenchmarkContext) -> None:
    context.add_table("startup", ["Command", "Seconds"], measure_startup_rows(context))
    measurements_by_dataset = [
        list(measure_commands(context, *workload)) for workload in DATASETS_BY_TITLE.values()
    ]
    header = ["Command", *(cell for title in DATASETS_BY_TITLE for cell in (f"{title}, s", "MiB"))]
    rows = (
        [title, *(cell for measurement in measurements for cell in measurement.format_cells())]
        for title, *measurements in zip(
            COMMAND_LINES_BY_TITLE, *measurements_by_dataset, strict=True
        )
    )
    context.add_table("commands", header, rows)
