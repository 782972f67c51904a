"""The logs of a run: the progress bar, console summaries, metrics.jsonl and TensorBoard."""

__lazy_modules__ = ["matplotlib.figure", "monai.visualize", "torch.utils.tensorboard"]

import json
import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from matplotlib.figure import Figure
from monai.visualize import add_animated_gif
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.tensorboard import SummaryWriter

from pipeline.config.schema import DataLogEntry
from pipeline.core.errors import add_error_context
from pipeline.core.units import format_bytes
from pipeline.data.data_module import DataModule
from pipeline.data.loader import Loader
from pipeline.io.files import write_atomically
from pipeline.metrics.base import INPUTS_READ_TARGET
from pipeline.runtime.console import create_progress_bar
from pipeline.runtime.resources import get_used_memory
from pipeline.tasks import Task
from pipeline.training.graph import MAIN_OUTPUT, GraphEvaluator, NetworkGraph, TensorReference
from pipeline.training.progress import MetricAccumulator, TrainingProgress

logger = logging.getLogger(__name__)

METRICS_FILE_NAME = "metrics.jsonl"
_REFRESH_INTERVAL_SECONDS = 0.25
_CONSOLE_FORMATS = {
    "train/loss": "loss {:.4f}",
    "speed/patches_per_second": "{:.1f} patches/s",
    "speed/waiting_for_data": "data wait {:.0%}",
    "memory/bytes": "{}",
    "memory/gpu_bytes": "GPU {}",
    "validation/loss": "validation loss {:.4f}",
    "validation/dice": "Dice {:.3f}",
    "validation/case_dice": "whole-case Dice {:.3f}",
    "validation/case_mae": "whole-case MAE {:.4g}",
    "validation/inputs_read_target": f"({INPUTS_READ_TARGET})",
}


class MetricLogger(ExitStack):
    """Measures throughput and logs scalar metrics. The progress bar is shown inside `with`."""

    def __init__(
        self, log_directory: Path, progress: TrainingProgress, device: torch.device
    ) -> None:
        super().__init__()
        self._path, self._progress = log_directory / METRICS_FILE_NAME, progress
        self._device, self._progress_bar = device, create_progress_bar()
        self._task_id = self._progress_bar.add_task("", total=1, detail="")
        self._refresh_time = 0.0
        self._purge_step: int | None = None
        self.reset_throughput()

    def __enter__(self) -> Self:
        self.enter_context(self._progress_bar)
        return self

    @cached_property
    def writer(self) -> "SummaryWriter":
        """The TensorBoard writer. It is created on first use, after earlier logs are replaced."""
        writer = SummaryWriter(str(self._path.parent), purge_step=self._purge_step)
        self.callback(writer.close)
        return writer

    def truncate_log(self, step: int) -> None:
        """Remove the records after `step`, which the resumed run will log again."""
        self._purge_step = step + 1
        if self._path.exists():
            lines = self._path.read_text(encoding="utf-8").splitlines(keepends=True)
            complete_lines = (line for line in lines if line.endswith("}\n"))
            text = "".join(line for line in complete_lines if json.loads(line)["step"] <= step)
            with write_atomically(self._path) as partial_path:
                partial_path.write_text(text, encoding="utf-8")

    def reset_throughput(self) -> None:
        self._start_time, self._data_wait_seconds, self._patch_count = time.perf_counter(), 0.0, 0

    def measure_data_wait[T](self, batches: Iterable[T]) -> Iterator[T]:
        """Yield `batches`, and accumulate the time spent waiting for them."""
        request_time = time.perf_counter()
        for batch in batches:
            self._data_wait_seconds += time.perf_counter() - request_time
            yield batch
            request_time = time.perf_counter()

    def record_step(self, accumulator: MetricAccumulator, patch_count: int) -> None:
        """Count the patches of a step, and refresh the progress bar."""
        self._patch_count += patch_count
        if (current_time := time.perf_counter()) - self._refresh_time > _REFRESH_INTERVAL_SECONDS:
            detail = _format_metrics(self.collect_metrics(accumulator))
            fraction, self._refresh_time = self._progress.completed_fraction, current_time
            position = self._progress.format_position()
            self._progress_bar.update(
                self._task_id, description=position, completed=fraction, detail=detail
            )

    def collect_metrics(self, accumulator: MetricAccumulator) -> dict[str, float]:
        """Return the training means, the throughput since its last reset, and the memory use."""
        elapsed_seconds = time.perf_counter() - self._start_time
        metrics = {f"train/{name}": mean for name, mean in accumulator.compute_means().items()} | {
            "speed/patches_per_second": self._patch_count / elapsed_seconds,
            "speed/waiting_for_data": self._data_wait_seconds / elapsed_seconds,
            "memory/bytes": get_used_memory(),
        }
        if self._device.type == "cuda":
            metrics["memory/gpu_bytes"] = torch.cuda.max_memory_allocated(self._device)
        return metrics

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Write `metrics` to TensorBoard, metrics.jsonl and the console."""
        step = self._progress.step
        for name, metric_value in metrics.items():
            self.writer.add_scalar(name, metric_value, step)
        self.writer.flush()
        record = {"epoch": self._progress.epoch, "step": step, "time": time.time(), **metrics}
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
        step_text = "" if self._progress.is_epoch_end else f", step {step}"
        position = self._progress.format_position()
        logger.info("%s%s  %s", position, step_text, _format_metrics(metrics))


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(
        template.format(format_bytes(metrics[name]) if name.startswith("memory") else metrics[name])
        for name, template in _CONSOLE_FORMATS.items()
        if name in metrics
    )


class ImageLogger:
    """Logs the groups and outputs that `Trainer.data_log` lists as TensorBoard images."""

    def __init__(
        self, entries: Sequence[str], graph: NetworkGraph, data_module: DataModule, task: Task
    ) -> None:
        self._graph, self._tensor_specs, self._task = graph, data_module.tensor_specs, task
        self._entries = []
        for entry in map(DataLogEntry.from_string, entries):
            with add_error_context(f"Trainer.data_log: {entry.tensor_name}"):
                self._entries.append((entry, graph.resolve_tensor(entry.tensor_name)))

    @torch.no_grad()
    def log_images(self, writer: "SummaryWriter", split: str, loader: Loader, step: int) -> None:
        """Log the same samples on every call, evenly spaced over the first epoch of `loader`."""
        sample_count = max((entry.sample_count for entry, _ in self._entries), default=0)
        batch_count = min(sample_count, len(loader))
        volumes_by_entry: list[list[Tensor]] = [[] for _ in self._entries]
        for index in range(batch_count):
            batch = loader.load_batch(int((index + 0.5) * len(loader) / batch_count))
            evaluator = GraphEvaluator(self._graph, batch)
            for (entry, reference), volumes in zip(self._entries, volumes_by_entry, strict=True):
                if len(volumes) < entry.sample_count and evaluator.has_tensor(reference):
                    samples = evaluator.get_heads(reference)[0]
                    samples = samples[: math.ceil(sample_count / batch_count)].float().cpu()
                    volumes += [self._render_sample(sample, reference) for sample in samples]
        for (entry, _), volumes in zip(self._entries, volumes_by_entry, strict=True):
            if volumes:
                tag = f"{split}/{entry.tensor_name}/{entry.summary_type}"
                _write_images(writer, entry.summary_type, tag, volumes[: entry.sample_count], step)

    def _render_sample(self, sample: Tensor, reference: TensorReference) -> Tensor:
        """Return a z, y, x volume: class indices for class channels, else the middle channel."""
        sample = sample.reshape(len(sample), *[1] * (4 - sample.ndim), *sample.shape[1:])
        if reference == MAIN_OUTPUT:
            return self._task.render_output(sample)
        if reference.pass_name is None and self._tensor_specs[reference.path].is_one_hot:
            return sample.argmax(0).float()
        return sample[len(sample) // 2]


def _normalize_range(voxels: Tensor) -> Tensor:
    minimum, maximum = voxels.aminmax()
    return (voxels - minimum) / (maximum - minimum).clamp(min=1e-12)


def _write_images(
    writer: "SummaryWriter", image_type: str, tag: str, volumes: list[Tensor], step: int
) -> None:
    slices = [volume[len(volume) // 2] for volume in volumes]
    match image_type:
        case "IMAGE":  # The middle slice of each volume has a separate tag.
            for index, image in enumerate(slices):
                writer.add_image(f"{tag}/{index}", _normalize_range(image)[None], step)
        case "IMAGES":  # The middle slices are concatenated horizontally.
            height = max(map(len, slices))
            tiles = [
                pad(_normalize_range(image), (0, 1, 0, height - len(image))) for image in slices
            ]
            writer.add_image(tag, torch.cat(tiles, dim=1)[None], step)
        case "VIDEO":  # Each volume is an animation with one frame per slice.
            for index, volume in enumerate(volumes):
                frames = _normalize_range(volume)[None].numpy()
                add_animated_gif(writer, f"{tag}/{index}", frames, 1, -3, 255, step)
        case "SIGNAL":  # The plot shows the values along x through the center of each volume.
            axes = (figure := Figure(figsize=(6, 3))).subplots()
            for image in slices:
                axes.plot(image[len(image) // 2].numpy())
            writer.add_figure(tag, figure, step)
