"""The subprocess that `pipeline benchmark` measures."""

__lazy_modules__ = [
    "pipeline.commands.loader",
    "pipeline.commands.train",
    "pipeline.config.loading",
    "pipeline.data.memory_plan",
    "pipeline.models.devices",
    "pipeline.strategies.ensemble",
    "pipeline.training.builder",
]

import json
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pipeline.commands.loader import loader
from pipeline.commands.train import train
from pipeline.config.loading import load_config
from pipeline.core.errors import USER_ERRORS
from pipeline.data.memory_plan import log_memory_plan
from pipeline.models.devices import configure_backends, select_devices, translate_mps_errors
from pipeline.runtime.lazy_monai import enable_lazy_monai
from pipeline.runtime.logs import get_log_level, set_log_level
from pipeline.runtime.resources import configure_cpu_allocator
from pipeline.strategies.ensemble import load_ensemble
from pipeline.training.builder import build_trainer

WorkloadMode = Literal["train", "loader", "fixed_batch"]
_FIXED_BATCH_STEP_COUNT = 30


@dataclass(frozen=True)
class Workload:
    """The arguments of the subprocess, which writes its logs and checkpoints to `directory`."""

    mode: WorkloadMode
    config: str
    overrides: dict[str, Any]
    gpu: int | None
    cpu: bool
    directory: str

    def build_command(self) -> list[str]:
        workload_json = json.dumps(asdict(self), default=str)
        return [sys.executable, "-m", __name__, workload_json, str(get_log_level())]

    def read_epoch_metrics(self) -> list[dict[str, float]]:
        """Return the last row of metrics that the subprocess logged in each epoch."""
        paths = sorted(Path(self.directory).glob("**/metrics.jsonl"))
        rows = ((path, json.loads(row)) for path in paths for row in path.read_text().splitlines())
        return list({(path, row["epoch"]): row for path, row in rows}.values())


def _run_training(workload: Workload) -> None:
    train(
        workload.config,
        workload.overrides,
        gpu=workload.gpu,
        cpu=workload.cpu,
        checkpoints_dir=Path(workload.directory, "checkpoints"),
        statistics_dir=Path(workload.directory, "statistics"),
    )


def _run_loader(workload: Workload) -> None:
    trainer_config = load_config(Path(workload.config), workload.overrides).Trainer
    metrics_path = Path(workload.directory, "metrics.jsonl")
    with loader(workload.config, workload.overrides) as batches, metrics_path.open("w") as file:
        log_memory_plan(batches.memory_plan, trainer_config.Dataset)
        for epoch in range(trainer_config.epochs):
            start_time = time.time()
            throughput = sum(len(batch.cuts) for batch in batches) / (time.time() - start_time)
            row = {"epoch": epoch, "time": time.time(), "speed/patches_per_second": throughput}
            print(json.dumps(row), file=file)


def _run_fixed_batch(workload: Workload) -> None:
    """Train without loading data, to measure the network, its optimizer and the libraries."""
    ensemble = load_ensemble(workload.config, workload.overrides)
    devices = select_devices(workload.gpu, workload.cpu)
    if devices[0].type == "cpu":
        configure_cpu_allocator()
    with translate_mps_errors(devices[0]), configure_backends(ensemble.config.Trainer):
        trainer = build_trainer(ensemble, ensemble.members[0], devices, is_dry_run=True)
        batch = trainer.training_loader.create_zero_batch()
        for group_name, chain in trainer.data_module.chains.items():
            if chain.is_input and batch[group_name].is_floating_point():
                batch[group_name].normal_()
        trainer.set_training_mode(training=True)
        for _ in range(_FIXED_BATCH_STEP_COUNT):
            trainer.train_step(batch)
        trainer.read_step_results()


if __name__ == "__main__":
    enable_lazy_monai()
    set_log_level(int(sys.argv[2]))
    workload = Workload(**json.loads(sys.argv[1]))
    runners = {"train": _run_training, "loader": _run_loader, "fixed_batch": _run_fixed_batch}
    try:
        runners[workload.mode](workload)
    except USER_ERRORS as error:
        sys.exit(f"Error: {error}")
