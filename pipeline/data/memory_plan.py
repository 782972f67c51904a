"""The memory plan, which assigns each volume a loading mode: device, cached, streamed or buffered.

The plan is a pure function of the memory requirements and the budgets of the host and the device.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple

from pipeline.config.dataset_schema import DatasetConfig, parse_memory_budget
from pipeline.core.errors import PipelineError
from pipeline.core.units import format_bytes
from pipeline.runtime.console import log_table
from pipeline.runtime.resources import get_available_memory

logger = logging.getLogger(__name__)

type LoadingMode = Literal["device", "cached", "streamed", "buffered"]
_AUTO_BUDGET_FRACTION = 0.8
_KERNEL_OVERHEAD_BYTES = 96 << 20
_MAX_THREAD_COUNT = 8


class MemoryBudget(NamedTuple):
    """The memory that the data path of one rank may use."""

    total_bytes: int
    source_description: str
    """The origin of `total_bytes`, for messages."""
    overhead_bytes: int = 48 << 20
    """The memory of the data path other than voxels: threads, stacks and allocator overhead."""

    @staticmethod
    def from_config(config: DatasetConfig) -> "MemoryBudget":
        """Return `config.memory_budget`, or else this rank's fraction of the available memory."""
        if (total_bytes := parse_memory_budget(config.memory_budget)) is not None:
            return MemoryBudget(total_bytes, "memory_budget")
        available_bytes, limit_name = get_available_memory()
        rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        description = f"auto: {_AUTO_BUDGET_FRACTION:.0%} of {limit_name}"
        description += f", divided among {rank_count} ranks" * (rank_count > 1)
        return MemoryBudget(int(_AUTO_BUDGET_FRACTION * available_bytes / rank_count), description)

    @property
    def usable_bytes(self) -> int:
        """The bytes for voxels: at least half the total, so a small budget bounds only voxels."""
        reserved_bytes = self.overhead_bytes + self.total_bytes // 50
        return self.total_bytes - min(self.total_bytes // 2, reserved_bytes)

    def add_kernel_overhead(self) -> "MemoryBudget":
        """Return a budget that reserves memory for numba to compile the interpolation kernel."""
        return self._replace(overhead_bytes=self.overhead_bytes + _KERNEL_OVERHEAD_BYTES)

    def check_capacity(self, required_bytes: int, consumer: str, hint: str) -> None:
        """Raise `PipelineError` if the `required_bytes` of `consumer` exceed `usable_bytes`."""
        if required_bytes > self.usable_bytes:
            raise PipelineError(
                f"{consumer} would need {format_bytes(required_bytes)} ({required_bytes:,} bytes). "
                f"The budget is {self}, of which {format_bytes(self.usable_bytes)} is for voxels. "
                f"Increase memory_budget, or {hint}."
            )

    def __str__(self) -> str:
        return f"{format_bytes(self.total_bytes)} ({self.source_description})"


@dataclass(frozen=True)
class VolumeFootprint:
    """The memory sizes of one destination group of one case."""

    case_name: str
    group: str
    nbytes: int
    """The size of the volume after its transform chain."""
    is_training: bool = True
    fill_bytes: int = 0
    """The temporary memory for caching the volume, in addition to `nbytes`."""
    full_volume_transform: str | None = None
    """The name of the chain's last transform that needs the full volume."""
    entry_bytes: int = 0
    """The size of that transform's output, which is the buffer entry."""
    load_bytes: int = 0
    """The temporary memory for computing the buffer entry, in addition to `entry_bytes`."""
    is_precomputed: bool = False
    has_mismatched_chunks: bool = False
    device_bytes: int | None = None
    """The size of the volume in device memory, or None if it cannot be cached there."""


class DeviceRequirements(NamedTuple):
    """The properties of the device to which the batches are delivered."""

    name: str
    cpu_reasons: Mapping[str, str | None]
    """For each group, why it is augmented on the CPU, or None if it is augmented on the device."""
    working_bytes: int
    """The device memory of the queued batches and of the augmentation's temporary tensors."""


@dataclass(frozen=True)
class MemoryRequirements:
    """The sizes and host properties from which a memory plan is computed."""

    volumes: Sequence[VolumeFootprint]
    batch_bytes: int
    sample_bytes: int
    """The peak working memory of one worker, in addition to its batch."""
    core_count: int
    pin_memory: bool = False
    """Whether batches are pinned: the config enables it, and CUDA is available."""
    is_remote: bool = False
    device: DeviceRequirements | None = None
    """The device of the batches, or None if they are delivered on the host."""

    @property
    def reader_count(self) -> int:
        """The maximum number of reader threads. Remote reads are not CPU-bound."""
        return _MAX_THREAD_COUNT if self.is_remote else min(self.core_count, _MAX_THREAD_COUNT)


@dataclass(frozen=True)
class MemoryPlan:
    """The division of a budget between the cache, the buffer and the batches in flight."""

    requirements: MemoryRequirements
    budget: MemoryBudget
    worker_count: int
    prefetch_count: int
    """The number of batches that are loaded before they are requested."""
    persistent_workers: bool
    in_flight_bytes: int
    """The memory of the batches in flight and of the workers' working copies."""
    cached_volumes: frozenset[VolumeFootprint]
    cache_thread_count: int
    buffer_case_count: int
    buffer_bytes: int
    concurrent_load_count: int
    """The number of cases that may be loaded into the buffer at the same time."""
    load_bytes: int
    """The temporary memory of those loads."""
    device_volumes: frozenset[VolumeFootprint] = frozenset()
    device_budget_bytes: int | None = None
    """The device memory that the data path may use, or None if it has no device cache."""

    @staticmethod
    def from_requirements(
        requirements: MemoryRequirements, config: DatasetConfig, budget: MemoryBudget
    ) -> "MemoryPlan":
        """Choose the worker count and the loading mode of each volume.

        Args:
            requirements: The sizes of the volumes and batches.
            config: The loader settings. Without `num_workers`, the worker count is halved until
                the batches in flight leave enough of the budget for the cache and the buffer.
            budget: The memory that the plan must not exceed.

        Raises:
            PipelineError: If every plan exceeds `budget`.
        """
        create_plan = partial(_create_plan, requirements, config, budget)
        worker_count = min(2 * requirements.reader_count, _MAX_THREAD_COUNT)
        while worker_count and config.num_workers is None:
            with suppress(PipelineError):
                plan = create_plan(worker_count)
                is_fully_cached = len(plan.cached_volumes) == len(requirements.volumes)
                if is_fully_cached and worker_count > requirements.core_count:
                    # No worker waits for I/O, so one per core is sufficient.
                    return create_plan(requirements.core_count)
                if worker_count <= 2 or plan.in_flight_bytes <= budget.usable_bytes // 2:
                    return plan
            worker_count //= 2
        return create_plan(config.num_workers or 0)

    def add_device_cache(self, budget_bytes: int) -> "MemoryPlan":
        """Return this host plan with the volumes that fit `budget_bytes` moved to the device."""
        requirements = self.requirements
        case_bytes = _sum_by_case(requirements.volumes, "nbytes")

        # Prefer training cases, and among them the volumes that the host cannot cache.
        def compute_priority(volume: VolumeFootprint) -> tuple[bool, bool, bool, int, str]:
            is_cached, name = volume in self.cached_volumes, volume.case_name
            can_stream = not volume.full_volume_transform
            return not volume.is_training, is_cached, can_stream, case_bytes[name], name

        volumes, max_fill_bytes = set(), self.budget.usable_bytes - self.buffer_bytes
        free_bytes = budget_bytes - (
            requirements.device.working_bytes if requirements.device else 0
        )
        for volume in sorted(requirements.volumes, key=compute_priority):
            nbytes = volume.device_bytes
            if nbytes is not None and nbytes <= free_bytes and volume.fill_bytes <= max_fill_bytes:
                volumes.add(volume)
                free_bytes -= nbytes
        return replace(
            self,
            cached_volumes=self.cached_volumes - volumes,
            device_volumes=frozenset(volumes),
            device_budget_bytes=budget_bytes,
        )

    def get_loading_mode(self, volume: VolumeFootprint) -> LoadingMode:
        if volume in self.device_volumes:
            return "device"
        if volume in self.cached_volumes:
            return "cached"
        return "buffered" if volume.full_volume_transform else "streamed"

    def select_volumes(self, mode: LoadingMode) -> list[VolumeFootprint]:
        """Return the volumes whose loading mode is `mode`."""
        volumes = self.requirements.volumes
        return [volume for volume in volumes if self.get_loading_mode(volume) == mode]

    @property
    def cache_bytes(self) -> int:
        return sum(volume.nbytes for volume in self.cached_volumes)

    @property
    def device_cache_bytes(self) -> int:
        return sum(volume.device_bytes or 0 for volume in self.device_volumes)

    @property
    def device_thread_count(self) -> int:
        """The number of threads that fill the device cache, while the host cache is still empty."""
        max_count = (self.budget.usable_bytes - self.buffer_bytes) // max(
            1, self._device_fill_bytes
        )
        return max(1, min(self.requirements.reader_count, max_count))

    @property
    def _device_fill_bytes(self) -> int:
        return max((volume.fill_bytes for volume in self.device_volumes), default=0)

    @property
    def peak_bytes(self) -> int:
        """The upper bound on voxel memory, while the cache is filled and while batches load."""
        loading_bytes = self.in_flight_bytes + self.buffer_bytes + self.load_bytes
        fill_bytes = max((volume.fill_bytes for volume in self.cached_volumes), default=0)
        peak_bytes = self.cache_bytes + max(loading_bytes, self.cache_thread_count * fill_bytes)
        device_fill_bytes = self.device_thread_count * self._device_fill_bytes
        return max(peak_bytes, self.buffer_bytes + device_fill_bytes)


def _create_plan(
    requirements: MemoryRequirements, config: DatasetConfig, budget: MemoryBudget, worker_count: int
) -> MemoryPlan:
    usable_bytes, pin_memory = budget.usable_bytes, requirements.pin_memory
    use_cache = config.use_cache if config.memory_budget is None else None
    prefetch_count = worker_count * (config.prefetch_factor or 2)
    # The consumer references one batch while it requests the next. Pinned sizes are rounded up.
    batch_count, thread_count = prefetch_count + 2, max(1, worker_count)
    in_flight_bytes = batch_count * requirements.batch_bytes * (1 + pin_memory)
    in_flight_bytes += thread_count * requirements.sample_bytes
    consumer = f"{batch_count} batches of {format_bytes(requirements.batch_bytes)}"
    consumer += f" and the working copies of {thread_count} workers"
    hint = "lower batch_size, patch_size, num_workers or prefetch_factor"
    budget.check_capacity(in_flight_bytes, consumer, hint)

    def compute_cache_peak(volumes: Sequence[VolumeFootprint]) -> int:
        temporary_bytes = max([in_flight_bytes, *(volume.fill_bytes for volume in volumes)])
        return sum(volume.nbytes for volume in volumes) + temporary_bytes

    if use_cache:
        consumer, hint = "`use_cache: true`: all the cases", "remove use_cache"
        budget.check_capacity(compute_cache_peak(requirements.volumes), consumer, hint)

    # The buffer is needed unless all the volumes with a full-volume transform can be cached.
    full_volumes = [volume for volume in requirements.volumes if volume.full_volume_transform]
    buffer_case_count = buffer_bytes = load_count = load_bytes = 0
    if full_volumes and (use_cache is False or compute_cache_peak(full_volumes) > usable_bytes):
        case_sizes = sorted(_sum_by_case(full_volumes, "entry_bytes").values(), reverse=True)
        peak_volume = max(full_volumes, key=lambda volume: volume.load_bytes)
        load_bytes = peak_volume.load_bytes
        budget.check_capacity(
            in_flight_bytes + load_bytes + case_sizes[0],
            f"case {peak_volume.case_name}: {peak_volume.full_volume_transform} on "
            f"{peak_volume.group} needs the full volume, which, with working copies and batches,",
            "use a transform that streams, set its `halo` if it is local, or precompute it with "
            "`pipeline prepare --config` on a machine with more memory",
        )
        free_bytes = usable_bytes - in_flight_bytes - load_bytes
        buffer_case_count = max(config.batch_size + 1, config.shuffle_window or 0)
        buffer_bytes = min(free_bytes, sum(case_sizes[:buffer_case_count]))
        max_load_count = 1 + (free_bytes - buffer_bytes) // max(1, load_bytes)
        load_count = min(thread_count, requirements.reader_count, buffer_case_count, max_load_count)

    # Prefer volumes that are expensive to reload, then training cases, then small cases, which
    # maximize the number of cached cases.
    case_bytes = _sum_by_case(requirements.volumes, "nbytes")

    def compute_priority(volume: VolumeFootprint) -> tuple[bool, bool, int, str]:
        name = volume.case_name
        return not volume.full_volume_transform, not volume.is_training, case_bytes[name], name

    loading_bytes = in_flight_bytes + buffer_bytes + load_count * load_bytes
    cached_volumes, free_bytes, fill_bytes = [], usable_bytes, 0
    for volume in () if use_cache is False else sorted(requirements.volumes, key=compute_priority):
        if volume.nbytes + max(loading_bytes, fill_bytes, volume.fill_bytes) <= free_bytes:
            cached_volumes.append(volume)
            free_bytes, fill_bytes = free_bytes - volume.nbytes, max(fill_bytes, volume.fill_bytes)
    return MemoryPlan(
        requirements=requirements,
        budget=budget,
        worker_count=worker_count,
        prefetch_count=prefetch_count,
        persistent_workers=config.persistent_workers is not False,
        in_flight_bytes=in_flight_bytes,
        cached_volumes=frozenset(cached_volumes),
        cache_thread_count=max(1, min(requirements.reader_count, free_bytes // max(1, fill_bytes))),
        buffer_case_count=buffer_case_count,
        buffer_bytes=buffer_bytes,
        concurrent_load_count=load_count,
        load_bytes=load_count * load_bytes,
    )


def _sum_by_case(volumes: Iterable[VolumeFootprint], attribute: str) -> Counter[str]:
    """Return the total of `attribute` over the volumes of each case."""
    case_bytes: Counter[str] = Counter()
    for volume in volumes:
        case_bytes[volume.case_name] += getattr(volume, attribute)
    return case_bytes


def log_memory_plan(plan: MemoryPlan, config: DatasetConfig) -> None:
    """Log the loading modes and sizes of `plan`, and warn of slow or ineffective settings."""
    sizes_by_row: defaultdict[tuple[str, str, str], list[int]] = defaultdict(list)
    for volume in plan.requirements.volumes:
        note = "precomputed" * volume.is_precomputed
        if volume.full_volume_transform:
            note = f"{volume.full_volume_transform} needs the full volume"
        sizes_by_row[volume.group, plan.get_loading_mode(volume), note].append(volume.nbytes)
    rows = [
        [group, mode, len(sizes), format_bytes(sum(sizes)), note]
        for (group, mode, note), sizes in sizes_by_row.items()
    ]
    log_table(["group", "loading mode", "cases", "transformed size", ""], rows)
    bytes_by_use = {
        "cache": plan.cache_bytes,
        f"buffer of up to {plan.buffer_case_count} cases": plan.buffer_bytes,
        f"{plan.concurrent_load_count} concurrent case loads": plan.load_bytes,
        f"batches, with num_workers {plan.worker_count}": plan.in_flight_bytes,
    }
    logger.info("Memory: at most %s, of a budget of %s", format_bytes(plan.peak_bytes), plan.budget)
    usage_texts = (f"{use}: {format_bytes(size)}" for use, size in bytes_by_use.items() if size)
    logger.info("  %s", "; ".join(usage_texts))
    if device := plan.requirements.device:
        _log_device_plan(plan, device)
    for warning in _collect_warnings(plan, config):
        logger.warning("Note: %s", warning)


def _log_device_plan(plan: MemoryPlan, device: DeviceRequirements) -> None:
    if plan.device_budget_bytes is not None:
        sizes = map(format_bytes, (plan.device_cache_bytes, plan.device_budget_bytes))
        logger.info("Memory on %s: a cache of %s, of a budget of %s", device.name, *sizes)
    if groups := [group for group, reason in device.cpu_reasons.items() if reason is None]:
        logger.info("Augmentation runs on %s for %s", device.name, ", ".join(groups))
    for group, reason in device.cpu_reasons.items():
        if reason is not None:
            logger.info("Augmentation runs on the CPU for %s, because %s", group, reason)


def _collect_warnings(plan: MemoryPlan, config: DatasetConfig) -> Iterator[str]:
    if config.use_cache is not None and config.memory_budget is not None:
        yield "memory_budget determines what is cached, so use_cache has no effect."
    if plan.budget.total_bytes - plan.budget.usable_bytes < plan.budget.overhead_bytes:
        yield (
            f"a budget under {format_bytes(2 * plan.budget.overhead_bytes)} limits only voxel "
            "memory, and may not cover threads and compiled code."
        )
    if config.pin_memory and not plan.requirements.pin_memory:
        yield "pin_memory has no effect without a GPU."
    if not plan.worker_count and (config.prefetch_factor or config.persistent_workers is not None):
        yield "prefetch_factor and persistent_workers have no effect without workers."
    if any(volume.has_mismatched_chunks for volume in plan.select_volumes("streamed")):
        yield (
            "the store's chunks were chosen for another patch size, so streaming is several times "
            "slower than necessary. Rechunk the store with `pipeline prepare --config`."
        )
    training_volumes = (volume for volume in plan.select_volumes("buffered") if volume.is_training)
    case_sizes = sorted(_sum_by_case(training_volumes, "entry_bytes").values(), reverse=True)
    cumulative_sizes = accumulate(case_sizes[: plan.buffer_case_count])
    capacity = sum(nbytes <= plan.buffer_bytes for nbytes in cumulative_sizes)
    if config.shuffle and capacity < len(case_sizes[: config.shuffle_window or None]):
        yield (
            f"the buffer's capacity is {capacity} cases, so most patches will load a full case. "
            f"Set `shuffle_window: {capacity}`, or precompute with `pipeline prepare --config`."
        )
