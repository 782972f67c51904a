"""The prediction of one case, from its source volumes to outputs on the grid of its first input."""

import functools
import logging
import math
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import torch

from pipeline.config.instantiation import ClassResolver
from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box, Grid
from pipeline.core.units import format_bytes
from pipeline.core.volume import Volume
from pipeline.inference.ensembling import BLOCK_BYTES, MEMBER_SPREAD_MAPS, EnsembleCombiner
from pipeline.inference.inputs import Preprocessor, SourceVolumes, WindowReader
from pipeline.inference.member_run import MemberRun
from pipeline.inference.members import MemberNetworks
from pipeline.inference.tensor_cache import SpillingTensorCache
from pipeline.inference.window_plan import ManualWindows, select_window_spec
from pipeline.io.formats.base import ScratchVolume
from pipeline.models.devices import translate_mps_errors
from pipeline.models.model_file import ModelFile
from pipeline.runtime.executors import ProgressCallback
from pipeline.runtime.resources import get_peak_memory
from pipeline.tasks import create_task
from pipeline.transforms.views import find_full_volume_view

logger = logging.getLogger(__name__)

# With many classes, the cache holds two windows' outputs, so that a partial sum is spilled once.
_MIN_CACHE_BYTES, _CACHED_WINDOW_COUNT = 256 << 20, 2
_MAX_RESIDENT_INPUT_BYTES = 16 << 20
# The memory to read, resample and combine one block, and to load the interpolation kernel.
_BLOCK_WORKING_BYTES = 4 * BLOCK_BYTES


@dataclass(frozen=True)
class PredictionSettings:
    """The options of `predict` that apply to the computation of one case."""

    combine_rule: str = "mean"
    map_names: Sequence[str] = ()
    """The names of the maps to compute in addition to the prediction."""
    mirror_axes: Sequence[int] | None = None
    """The axes of z, y, x over whose flips each window is averaged. None selects the model's."""
    manual_windows: ManualWindows | None = None
    """The windows to use instead of those that the model stores."""
    budget_bytes: int | None = None
    """The memory budget of the process. It reduces the aggregation cache, and a full-volume
    transform that exceeds it is rejected."""
    max_cache_bytes: int = sys.maxsize
    """The maximum size of the aggregation cache on the CPU."""

    def get_mirror_axes(self, model: ModelFile) -> Sequence[int]:
        """Return the axes along which the members of `model` are mirrored."""
        return model.signature.mirror_axes if self.mirror_axes is None else self.mirror_axes


def _group_members(model: ModelFile, settings: PredictionSettings) -> list[list[int]]:
    """Return the indices of the members that are combined as one, by the mean of their logits."""
    indices = list(range(len(model.states)))
    compares_members = not MEMBER_SPREAD_MAPS.isdisjoint(settings.map_names)
    if model.signature.averages_logits and settings.combine_rule == "mean" and not compares_members:
        return [indices]
    return [[index] for index in indices]


class OpenCase(NamedTuple):
    """A case whose inputs are ready for the networks."""

    runs: Sequence[MemberRun]
    grid: Grid
    """The grid of the outputs."""
    scratch_directory: Path | None


class CasePredictor:
    """Runs all members of one or more models on full cases in bounded memory.

    Several threads may predict at once. They use the device one case at a time.

    Args:
        models: Each model file, with the resolver of its class paths. All must predict the same
            labels. The first one defines the grid of the outputs.
        device: The device of the networks.
        settings: The options of the prediction.

    Attributes:
        task: The task of the first model.
        preprocessors: The preprocessor of each model.
        voxel_count: The number of voxels that have passed through the networks.
    """

    def __init__(
        self,
        models: Sequence[tuple[ModelFile, ClassResolver]],
        device: torch.device,
        settings: PredictionSettings,
    ) -> None:
        self._device, self._settings, self._device_lock = device, settings, threading.Lock()
        self._device_cache_bytes = self._baseline_bytes = 0
        self._signatures, self.voxel_count = [model.signature for model, _ in models], 0
        self.task = create_task(self._signatures[0].dataset.target)
        self._member_groups = [_group_members(model, settings) for model, _ in models]
        member_count = sum(map(len, self._member_groups))
        self.combiner = EnsembleCombiner(
            self.task, member_count, settings.combine_rule, settings.map_names
        )
        self._networks = [
            MemberNetworks(model, device, resolver, settings.get_mirror_axes(model))
            for model, resolver in models
        ]
        self.preprocessors = [Preprocessor(model.signature, resolver) for model, resolver in models]

    @contextmanager
    def open_case(
        self, case_name: str, volumes: SourceVolumes, scratch_directory: Path | None
    ) -> Iterator[OpenCase]:
        """Transform the inputs of one case on the host, without using the device.

        Args:
            case_name: The name of the case, for messages.
            volumes: The source volumes of all models, by group.
            scratch_directory: The directory of temporary files. None keeps them in memory.
        """
        runs, create_reader = [], functools.cache(WindowReader)
        for preprocessor, networks, signature, member_groups in zip(
            self.preprocessors, self._networks, self._signatures, self._member_groups, strict=True
        ):
            task = create_task(signature.dataset.target)
            extractors = preprocessor.create_extractors(case_name, volumes)
            for index, *other_indices in member_groups:
                spec = select_window_spec(self._settings.manual_windows, signature.windows[index])
                reader = create_reader(extractors[index], signature.padding_mode)
                runs.append(MemberRun(index, networks, task, spec, reader, other_indices))
        readers = dict.fromkeys(run.reader for run in runs)  # Equal inputs share a reader.
        grid = volumes[runs[0].reader.extractor.case.reference_group].grid
        with ExitStack() as stack:
            for reader in readers:
                max_bytes = _MAX_RESIDENT_INPUT_BYTES // len(readers)
                reader.cache_inputs(max_bytes, scratch_directory, stack)
            yield OpenCase(runs, grid, scratch_directory)

    @contextmanager
    def predict_case(
        self,
        case: OpenCase,
        is_interleaved: bool = False,
        report_progress: ProgressCallback = lambda _: None,
    ) -> Iterator[dict[str, ScratchVolume]]:
        """Predict `case` into temporary files, which are deleted when the context exits.

        Args:
            case: The result of this predictor's `open_case`.
            is_interleaved: Whether the temporary files store their channels last.
            report_progress: Receives the fraction of the case that each block completes.

        Yields:
            The prediction and each map on the grid of the first input, by output name.
        """
        with ExitStack() as stack:
            outputs = {}
            for output_name, spec in self.combiner.output_specs.items():
                output = ScratchVolume(case.grid, *spec, case.scratch_directory, is_interleaved)
                outputs[output_name] = stack.enter_context(closing(output))
            for run in case.runs:
                run.check_cancellation = functools.partial(report_progress, 0)
            with self._device_lock, translate_mps_errors(self._device):
                self._write_outputs(outputs, case, report_progress)
                self.voxel_count += sum(run.voxel_count for run in case.runs)
            yield outputs

    def _write_outputs(
        self,
        outputs: Mapping[str, ScratchVolume],
        case: OpenCase,
        report_progress: ProgressCallback,
    ) -> None:
        runs, grid, scratch_directory = case
        extractors = dict.fromkeys(run.reader.extractor for run in runs)
        volumes = [volume for extractor in extractors for volume in extractor.volumes.values()]
        input_bytes = self._reserve_input_bytes(volumes)
        with ExitStack() as stack:
            for volume in volumes:
                stack.enter_context(volume.pin_buffers())
            is_limited = self._settings.budget_bytes is not None or self._device.type == "cuda"
            if is_limited and not self._baseline_bytes:
                self._measure_baseline_memory(runs)
            cache_bytes = self._compute_cache_bytes(runs, input_bytes)
            cache = SpillingTensorCache(cache_bytes, scratch_directory)
            stack.callback(cache.close)
            member_outputs = [run.create_output(cache, self._device) for run in runs]
            for block, voxels_by_name in self.combiner.iter_blocks(member_outputs, grid):
                for output_name, voxels in voxels_by_name.items():
                    outputs[output_name].write_block(block, voxels)
                report_progress(block.voxel_count / grid.box.voxel_count)

    def _measure_baseline_memory(self, runs: Sequence[MemberRun]) -> None:
        """Run the largest window of each model, to measure the memory left for the cache."""
        for networks in self._networks:
            windows = {
                Box.from_shape(run.compute_max_window_shape()): run.reader
                for run in runs
                if run.networks is networks
            }
            window = max(windows, key=attrgetter("voxel_count"))
            networks.warm_up(windows[window].read_windows([window]))
        if self._device.type == "cuda":  # The cache is on the device.
            # `mem_get_info` excludes the memory that the forward pass has reserved.
            self._device_cache_bytes = torch.cuda.mem_get_info(self._device)[0] // 3
        self._baseline_bytes = get_peak_memory() + _BLOCK_WORKING_BYTES
        if self._baseline_bytes > (self._settings.budget_bytes or self._baseline_bytes):
            logger.warning(
                "Note: the libraries, the network and one window need about %s, which exceeds "
                "--memory-budget. All partial sums will be spilled to disk.",
                format_bytes(self._baseline_bytes),
            )

    def _reserve_input_bytes(self, input_volumes: Sequence[Volume]) -> int:
        """Return the memory of the full-volume transforms, which must not exceed the budget."""
        views = filter(None, map(find_full_volume_view, input_volumes))
        bytes_by_view = {view: view.estimate_load_bytes() for view in views}
        input_bytes, budget_bytes = sum(bytes_by_view.values()), self._settings.budget_bytes
        if budget_bytes is not None and input_bytes > budget_bytes:
            transform_name = max(bytes_by_view, key=bytes_by_view.__getitem__).transform_name
            raise PipelineError(
                f"{transform_name} needs the full volume ({format_bytes(input_bytes)}). Train with "
                f"a streaming transform, or increase --memory-budget ({budget_bytes:,} B)."
            )
        return input_bytes

    def _compute_cache_bytes(self, runs: Sequence[MemberRun], reserved_bytes: int) -> int:
        if self._device.type == "cuda":
            return self._device_cache_bytes
        window_voxels = max(math.prod(run.reader.extractor.patch_shape) for run in runs)
        output_bytes = 4 * self.task.target.channels * window_voxels
        cache_bytes = max(_MIN_CACHE_BYTES, _CACHED_WINDOW_COUNT * output_bytes)
        if any(run.averaged_indices for run in runs):  # The baseline excludes the sum of logits.
            reserved_bytes += output_bytes
        free_bytes = (
            (self._settings.budget_bytes or sys.maxsize) - self._baseline_bytes - reserved_bytes
        )
        return min(cache_bytes, free_bytes, self._settings.max_cache_bytes)
