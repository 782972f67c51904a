"""The command `pipeline init`."""

__lazy_modules__ = [
    "pipeline.models.devices",
    "pipeline.planning.budget",
    "pipeline.planning.config_writer",
    "pipeline.planning.fine_tuning",
    "pipeline.planning.input_matching",
    "pipeline.planning.plan",
    "pipeline.planning.source_model",
    "pipeline.planning.speed",
    "pipeline.strategies.builtin",
    "pipeline.strategies.ensemble",
    "pipeline.strategies.split_file",
    "torch",
]

import itertools
import logging
import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from pipeline.config.dataset_schema import DatasetRoot
from pipeline.core.errors import PipelineError
from pipeline.core.units import parse_bytes_option, parse_seconds_option
from pipeline.io.files import check_output_file, write_atomically
from pipeline.io.label_checks import check_inputs_cover_labels
from pipeline.io.paths import StorePath, parse_store_path, require_local_path
from pipeline.io.store.store import Store
from pipeline.models.devices import select_devices
from pipeline.planning.budget import REMOTE_GPU_FLOPS, ComputeBudget, Hardware
from pipeline.planning.config_writer import format_config
from pipeline.planning.fine_tuning import FineTuningPlan
from pipeline.planning.fingerprint import DatasetFingerprint, compute_dataset_fingerprint
from pipeline.planning.input_matching import select_groups
from pipeline.planning.plan import TrainingPlan
from pipeline.planning.source_model import SourceModel, open_source_model
from pipeline.planning.speed import MeasuredSpeed, RecordedSpeed
from pipeline.runtime.resources import enable_huge_pages
from pipeline.strategies.builtin import MAX_PARTITION_COUNT
from pipeline.strategies.ensemble import load_ensemble
from pipeline.strategies.split_file import count_splits

logger = logging.getLogger(__name__)

_SPEED_VARIABLE = "PIPELINE_SPEED"


def init(
    store: str | Path,
    output: str | Path = "Config.yml",
    *,
    inputs: str | Sequence[str] = (),
    target: str | None = None,
    time: str | float = "20min",
    folds: int | None = None,
    splits: str | Path | None = None,
    gpu: int | None = None,
    cpu: bool = False,
    gpu_memory: str | float | None = None,
    speed: str | float | None = None,
    overwrite: bool = False,
    from_model: str | Path | None = None,
    trust_code: bool = False,
) -> Path:
    """Plan a training run for a time budget and a device, and write it as a config.

    Args:
        store: The path or S3 URI of a prepared store.
        output: The config file to write.
        inputs: The input groups. The default is all images other than the target.
        target: The group to predict. The default is the only label map.
        time: The training time of each fold, as a string with a unit or as a number of seconds.
        folds: The number of random folds for cross-validation. By default, one network is trained.
        splits: A file whose folds are used instead, such as nnU-Net's splits_final.json.
        gpu: The index of the GPU to plan for. The default is GPU 0 if CUDA is available.
        cpu: Whether to plan for the CPU.
        gpu_memory: The memory of a GPU to plan for, which need not be local, such as "24GiB".
        speed: The GFLOP/s that a config records, such as "74,90", which repeats its plan; or
            "measure", which replaces the cached measurement. For a local device, the default is
            the environment variable PIPELINE_SPEED, or else a measurement, which is cached.
        overwrite: Whether to replace an existing `output`.
        from_model: A model file or checkpoint to fine-tune. The plan then has its network, patch
            size and preprocessing, and starts from its weights.
        trust_code: Whether `from_model` may name any class. Its embedded code is then run, and is
            written beside `output`.

    Returns:
        The path of the config.

    Raises:
        PipelineError: If an option is invalid, or the store's groups cannot be trained on.
    """
    store_path, output = parse_store_path(store), require_local_path(output)
    budget_seconds = parse_seconds_option("--time", time)
    if isinstance(time, str) and not time.strip()[-1].isalpha():
        raise PipelineError(f"--time {time}: add a unit, as in {time}s, {time}min or {time}h")
    if gpu_memory is not None and (cpu or gpu is not None):
        raise PipelineError(f"--gpu-memory {gpu_memory} is for a remote GPU; omit --gpu and --cpu")
    check_output_file(output, overwrite, "Config.yml")
    if trust_code and from_model is None:
        raise PipelineError("--trust-code requires --from-model")
    split_path = None if splits is None else require_local_path(splits)
    fold_count = _count_folds(folds, split_path)
    input_names = [inputs] if isinstance(inputs, str) else inputs
    with ExitStack() as stack:
        source = model_path = None
        if from_model is not None:
            source = stack.enter_context(
                open_source_model(require_local_path(from_model), trust_code)
            )
            model_path = _format_relative_path(source.path, output)
        fingerprint = _read_fingerprint(Store(store_path), input_names, target, source)
        if gpu_memory is None:
            device = select_devices(gpu, cpu)[0]
            speed_source = _get_local_speed(device, speed)
            hardware = Hardware.from_device(device, speed_source.reference)
        else:
            speed_source = _get_remote_speed(speed)
            total_bytes = parse_bytes_option("--gpu-memory", gpu_memory)
            hardware = Hardware.from_gpu(total_bytes, speed_source.reference)
        logger.debug("Planning for %s", hardware)
        settings = fingerprint, ComputeBudget(hardware, budget_seconds), speed_source, fold_count
        plan = FineTuningPlan(*settings, source=source) if source else TrainingPlan(*settings)
        dataset_root = _format_dataset_root(store_path, output)
        split_file = _format_relative_path(split_path, output) if split_path else None
        config_text = format_config(plan, dataset_root, str(time).strip(), split_file, model_path)
    if source:
        source.extract_code(output.parent)
    with write_atomically(output) as partial_path:
        partial_path.write_text(config_text, encoding="utf-8")
        if split_path:  # This rejects folds that do not match the store's cases.
            load_ensemble(partial_path, None)
    logger.info("\n".join(plan.summary_lines))
    for message in plan.warnings:
        logger.warning(message)
    if not split_path:
        _suggest_split_file(fingerprint.store)
    device_options = ["--cpu", "1"] * cpu + ["--gpu", str(gpu)] * (gpu is not None)
    train_command = shlex.join(["pipeline", "train", "--config", str(output), *device_options])
    logger.info("Wrote %s. Review it, and then run: %s", output, train_command)
    return output


def _read_fingerprint(
    store: Store, input_names: Sequence[str], target_name: str | None, source: "SourceModel | None"
) -> DatasetFingerprint:
    """Select the groups and the cases, and check that they can be trained on."""
    if source:
        fingerprint = select_groups(store, input_names, target_name, source)
    else:
        fingerprint = compute_dataset_fingerprint(store, input_names, target_name)
    group_names = [group.name for group in (*fingerprint.inputs, fingerprint.target)]
    store.check_up_to_date(itertools.product(fingerprint.cases, group_names))
    store.check_missing_structures(itertools.product(fingerprint.cases, group_names))
    check_inputs_cover_labels(fingerprint.cases, group_names, store.get_volume)
    return fingerprint


def _count_folds(folds: int | None, split_path: Path | None) -> int:
    if folds is None:
        return count_splits(split_path) if split_path else 1
    if split_path:
        raise PipelineError(f"--splits {split_path} defines the folds; omit --folds {folds}")
    if not isinstance(folds, int) or not 2 <= folds <= MAX_PARTITION_COUNT:
        raise PipelineError(f"--folds {folds}: expected an integer from 2 to {MAX_PARTITION_COUNT}")
    return folds


def _suggest_split_file(store: Store) -> None:
    if (source := store.source) and (path := source / "splits_final.json").is_file():
        logger.info("To use the dataset's own folds, pass --splits %s", shlex.quote(str(path)))


def _get_local_speed(
    device: "torch.device", speed: str | float | None
) -> "RecordedSpeed | MeasuredSpeed":
    option_name = "--speed"
    if speed is None:
        option_name, speed = _SPEED_VARIABLE, os.environ.get(_SPEED_VARIABLE) or None
    if speed is not None and speed != "measure":
        return RecordedSpeed.from_option(option_name, speed)
    enable_huge_pages()
    return MeasuredSpeed(device, use_cache=speed is None)


def _get_remote_speed(speed: str | float | None) -> "RecordedSpeed":
    if speed == "measure":
        raise PipelineError("--speed measure needs a local device; omit --gpu-memory")
    if speed is not None:
        return RecordedSpeed.from_option("--speed", speed)
    logger.info("The GPU's speed is an estimate. If you know it from `init` there, pass --speed.")
    return RecordedSpeed(REMOTE_GPU_FLOPS)


def _format_dataset_root(store_path: StorePath, config_path: Path) -> str:
    path = str(store_path)
    if isinstance(store_path, Path):
        path = _format_relative_path(store_path, config_path)
    needs_suffix = DatasetRoot.from_string(path).path != path
    return str(DatasetRoot(path, "a", "zarr")) if needs_suffix else path


def _format_relative_path(path: Path, config_path: Path) -> str:
    """Make `path` relative to `config_path`, so that the pair is relocatable."""
    text = Path(os.path.relpath(path.resolve(), config_path.parent.resolve())).as_posix()
    return text if text.startswith("../") else f"./{text}"
