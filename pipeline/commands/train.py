"""The commands `pipeline train` and `pipeline resume`."""

__lazy_modules__ = [
    "pipeline.models.devices",
    "pipeline.training.ensemble_runner",
    "pipeline.training.launcher",
]

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config.loading import load_config
from pipeline.io.paths import require_local_path
from pipeline.models.devices import to_gpu_list
from pipeline.runtime.resources import enable_huge_pages
from pipeline.training.config_errors import report_all_errors
from pipeline.training.ensemble_runner import TrainingOptions
from pipeline.training.launcher import launch_training


def train(
    config: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    gpu: int | Sequence[int] | None = None,
    cpu: int = 0,
    overwrite: bool = False,
    tensorboard: bool = False,
    member: int | None = None,
    checkpoints_dir: str | Path = "Checkpoints",
    statistics_dir: str | Path = "Statistics",
    resume: bool | str | Path = False,
) -> Path:
    """Train the network or ensemble that a config describes.

    Args:
        config: The path of the config file.
        overrides: Values that replace those of the config, by dotted key.
        gpu: The GPU index, or several indices to start one rank on each. Without `gpu` and `cpu`,
            training uses the first GPU if there is one.
        cpu: The number of ranks to run on the CPU.
        overwrite: Whether to replace an earlier run with the same `train_name`.
        tensorboard: Whether to serve TensorBoard on a loopback port during training.
        member: The index of the only ensemble member to train.
        checkpoints_dir: The parent of the run directory, which contains checkpoints and models.
        statistics_dir: The parent of the run's log directory.
        resume: True to continue from the latest valid checkpoints, or the path of a checkpoint.

    Returns:
        The path of the final model or, while other members are unfinished, of the model of
        `member`.

    Raises:
        PipelineError: If the config or the data is invalid, if an earlier run would be replaced
            without `overwrite`, or if training fails or is interrupted.
    """
    enable_huge_pages()
    with report_all_errors(Path(config), overrides):
        resolved_config = load_config(Path(config), overrides)
    options = TrainingOptions(
        config_path=Path(config),
        overrides=overrides or {},
        gpu_indices=to_gpu_list(gpu),
        cpu_rank_count=int(cpu),
        mode="resume" if resume else "overwrite" if overwrite else "create",
        should_serve_tensorboard=tensorboard,
        member_index=member,
        checkpoints_directory=require_local_path(checkpoints_dir),
        statistics_directory=require_local_path(statistics_dir),
        checkpoint_path=None if isinstance(resume, bool) else require_local_path(resume),
    )
    return launch_training(resolved_config, options)


def resume(
    config: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: str | Path | None = None,
    **options: Any,
) -> Path:
    """Continue an interrupted run, or train a finished run for more epochs.

    Args:
        config: The path of the config file.
        overrides: Values that replace those of the config, by dotted key.
        model: The checkpoint to continue from. The default is each member's latest valid one.
        **options: The keyword arguments of `train`.

    Returns:
        The path of the model, as for `train`.

    Raises:
        PipelineError: If there is no saved run, or if its settings, code or data have changed.
    """
    return train(config, overrides, resume=model or True, **options)
