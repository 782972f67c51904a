"""Trains the small UNet of the prediction suites for one step, to obtain a model file."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import configs
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext

_UNET_ARGUMENTS = {"channels": [8, 16, 32], "strides": [2, 2]}


def train_one_step(
    context: BenchmarkContext,
    case_directory: Path,
    class_count: int,
    patch_size: Sequence[int],
    training_directory: Path,
    spacing: float | None = None,
    command: Sequence[object] = PIPELINE_COMMAND,
) -> None:
    """Train on one case with the `pipeline` of `command`, resampling to `spacing` if it is set."""
    (dataset_directory := training_directory / "dataset").mkdir()
    (dataset_directory / "case").symlink_to(case_directory)
    resample_chain = {"Resample": {"spacing": spacing}} if spacing else None
    dataset_section = configs.build_dataset_section(
        dataset_directory.with_suffix(".zarr"),
        configs.RANDOM_SAMPLING,
        patch_size,
        image_chain=(resample_chain or {}) | {"Standardize": {}},
        label_chain=resample_chain,
        batch_size=1,
    )
    model_section = configs.build_model_section("UNet", _UNET_ARGUMENTS, class_count)
    config_path = configs.write_config(
        training_directory, dataset_section, Model=model_section, epochs=1, steps_per_epoch=1
    )
    for arguments in (["prepare", dataset_directory], ["train", "--config", config_path]):
        context.measure_command([*command, *arguments], training_directory)
