"""The data of one member: its fitted transform chains, cases, memory plan, cache and loaders."""

__lazy_modules__ = [
    "pipeline.data.device_cache",
    "pipeline.data.device_loader",
    "pipeline.data.loader",
    "pipeline.data.transfer",
    "pipeline.data.warp_sources",
    "torch",
]

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from pipeline.augment.base import GroupInfo, Spatial
from pipeline.augment.parameters import estimate_augmentation_bytes, estimate_parameter_bytes
from pipeline.config.instantiation import ClassResolver
from pipeline.config.schema import TrainerConfig
from pipeline.core.buffer import VolumeBuffer
from pipeline.core.errors import PipelineError, add_error_context
from pipeline.core.volume import ArrayVolume, Volume, find_occupied_planes
from pipeline.data.case import Case, fit_transforms
from pipeline.data.case_index import CaseIndex
from pipeline.data.chains import AugmentationLists, TransformChains, get_input_names
from pipeline.data.device_cache import DeviceVolume, allocate_device_volumes
from pipeline.data.device_loader import DeviceLoader, find_cpu_reason, get_working_dtype
from pipeline.data.loader import Loader
from pipeline.data.memory_plan import (
    DeviceRequirements,
    MemoryBudget,
    MemoryPlan,
    MemoryRequirements,
    VolumeFootprint,
)
from pipeline.data.patch_extractor import PatchExtractor, infer_tensor_specs
from pipeline.data.precompute import PrecomputedVolumes, is_precomputed
from pipeline.data.sampling import PatchSampler, find_foreground_group
from pipeline.data.transfer import MAX_QUEUED_BATCHES, DeviceTransfer
from pipeline.data.warp_sources import get_source_size_factor
from pipeline.io.label_checks import check_inputs_cover_labels
from pipeline.io.paths import S3Path
from pipeline.io.store.volume import StoredVolume
from pipeline.io.store.writer import compute_chunk_shape
from pipeline.runtime.console import create_progress_bar
from pipeline.runtime.resources import get_core_count
from pipeline.transforms.resizing import ResizedView
from pipeline.transforms.views import WarpView, estimate_upstream_bytes, find_full_volume_view

type _DeviceVolumes = dict[str, dict[str, DeviceVolume]]
"""Volumes by group and case name."""

_MAX_READ_AMPLIFICATION = 3
_DEVICE_IMAGE_DTYPES = ("uint8", "int16", "float16")
"""The dtypes that an image keeps in the device cache. Any other is converted to float32."""
_WARP_BYTES_PER_VOXEL, _DEVICE_PATCH_COPY_COUNT = 96, 12


class DataModule:
    """Provides the training and validation batches of one member.

    Construction reads metadata, and reads voxels only to fit a transform or to compute a grid.

    Args:
        config: The `Trainer` section of the config.
        resolver: Resolves the class paths of the transforms.
        case_index: The cases of all members.
        chains: The transform chains before fitting.
        augmentations: The augmentation lists.
        training_cases: The names of the training cases. A repeated name is sampled more often.
        validation_cases: The names of the validation cases.
        encoding_cases: The names of the cases that the transforms are fitted on.
        seed: The seed of the sample order, patch locations and augmentations.

    Attributes:
        chains: The fitted transform chains.
        extractors: The extractor of each training and validation case, by case name.
        tensor_specs: The channel count, dtype and role of each destination group.

    Raises:
        PipelineError: If a case is invalid or outdated, or the cases cannot be batched together.
    """

    def __init__(
        self,
        config: TrainerConfig,
        resolver: ClassResolver,
        case_index: CaseIndex,
        chains: TransformChains,
        augmentations: AugmentationLists,
        training_cases: Sequence[str],
        validation_cases: Sequence[str],
        encoding_cases: Sequence[str],
        seed: int,
    ) -> None:
        self._config, self._case_index, self._augmentations = config, case_index, augmentations
        self._training_cases, self._validation_cases = training_cases, validation_cases
        self._seed, patch_config = seed, config.Dataset.Patch
        self._device: torch.device | None = None
        self._cpu_reasons: dict[str, str | None] = {}
        self._device_plan: MemoryPlan | None = None
        self._buffer = VolumeBuffer()
        self.budget = MemoryBudget.from_config(config.Dataset)
        open_case = PrecomputedVolumes(case_index).open_case
        self._open_case = partial(open_case, budget_bytes=self.budget.usable_bytes)
        self.chains = fit_transforms(chains, encoding_cases, self._open_case, resolver)
        self.extractors: dict[str, PatchExtractor] = {}
        for case_name in dict.fromkeys([*training_cases, *validation_cases]):
            with add_error_context(f"case {case_name}"):
                case = self._open_case(case_name, self.chains)
                self.extractors[case_name] = PatchExtractor(case, patch_config, list(chains))
        extractors, batch_size = list(self.extractors.values()), config.Dataset.batch_size
        may_alter_values = bool(augmentations.random_sampling) or patch_config.pad_value is not None
        self.tensor_specs = infer_tensor_specs(extractors, batch_size, may_alter_values)
        augmentations.check_intensity_groups(extractors[0].volumes)
        if patch_config.foreground and not find_foreground_group(extractors[0].case):
            raise PipelineError("Trainer.Dataset.Patch.foreground > 0 requires a label map group")
        groups = extractors[0].case.opened_sources
        case_index.check_up_to_date(
            (case_name, group) for case_name in self.extractors for group in groups
        )
        check_inputs_cover_labels(self.extractors, groups, case_index.open_volume)

    def set_device(self, device: "torch.device", *, emulate_gpu: bool = False) -> None:
        """Deliver and augment the batches on `device`, if it is a CUDA device.

        Call this before reading `memory_plan`.

        Args:
            device: The device of the network's inputs.
            emulate_gpu: Whether to run the torch operations of a GPU on the CPU device, for tests.
        """
        assert "_host_plan" not in vars(self), "set_device must precede the memory plan"
        if device.type != "cuda" and not emulate_gpu:
            return
        self._device, augmentations = device, self._augmentations.random_sampling
        for group_name, spec in self.tensor_specs.items():
            reason = find_cpu_reason(self.chains[group_name], spec, augmentations)
            is_enabled = self._config.Dataset.device_augmentation
            self._cpu_reasons[group_name] = reason if is_enabled else "device_augmentation is false"

    def plan_device_cache(self, budget_bytes: int) -> None:
        """Add a device cache to `memory_plan`, if `set_device` and the config allow one.

        Call this before `fill_cache`.

        Args:
            budget_bytes: The device memory that the data path may use.
        """
        config = self._config.Dataset
        is_enabled = config.device_cache and (config.use_cache is not False or config.memory_budget)
        # With different patch shapes, the peak of one batch is no bound for the others.
        patch_shapes = {extractor.patch_shape for extractor in self.extractors.values()}
        if self._device_groups and is_enabled and len(patch_shapes) == 1:
            self._device_plan = self._host_plan.add_device_cache(budget_bytes)

    @property
    def memory_plan(self) -> MemoryPlan:
        """The memory plan. Reading it raises `PipelineError` if the budget is too small."""
        return self._device_plan or self._host_plan

    @property
    def _device_groups(self) -> list[str]:
        return [group_name for group_name, reason in self._cpu_reasons.items() if reason is None]

    @cached_property
    def _host_plan(self) -> MemoryPlan:
        extractors = self.extractors.values()
        volumes = (volume for extractor in extractors for volume in extractor.volumes.values())
        views = (view for volume in volumes for view in volume.iter_lineage())
        operations = (*views, *self._augmentations.random_sampling)
        kernel_types = WarpView | ResizedView | Spatial
        uses_kernel = any(isinstance(operation, kernel_types) for operation in operations)
        budget = self.budget.add_kernel_overhead() if uses_kernel else self.budget
        requirements = self._estimate_requirements()
        if self._device:
            requirements = self._add_device_requirements(requirements)
        return MemoryPlan.from_requirements(requirements, self._config.Dataset, budget)

    def fill_cache(self) -> None:
        """Load the volumes that the plan caches. Existing loaders also use them."""
        plan = self.memory_plan
        if footprints := plan.select_volumes("device"):
            copy_volume = partial(_copy_to_device, self._allocate_device_cache(footprints))
            self._cache_volumes(footprints, copy_volume, plan.device_thread_count)
            self._buffer.clear_entries()  # `cache_thread_count` assumes an empty buffer.
        self._cache_volumes(plan.select_volumes("cached"), _load_volume, plan.cache_thread_count)

    def create_loaders(
        self, rank: int, world_size: int, validation_subset: Sequence[str] = ()
    ) -> tuple["Loader", "Loader | None"]:
        """Return the training and validation loaders of `rank`, which share one buffer.

        The validation cases are divided among the ranks. If there are none, that loader is None.
        If `validation_subset` is not empty, it has only those cases.
        """
        config, plan, buffer = self._config, self.memory_plan, self._create_buffer()
        create_sampler = partial(PatchSampler, config, self.extractors, self._augmentations)

        def create_loader(case_names: Sequence[str], is_training: bool) -> "Loader":
            sampler = create_sampler(case_names, self._seed + (not is_training), is_training)
            batch_sampler = sampler.create_batch_sampler(rank, world_size)
            arguments = (batch_sampler, sampler, self.tensor_specs, plan, buffer)
            if self._device is None:
                return Loader(*arguments)
            transfer = DeviceTransfer(self._device, plan.requirements.pin_memory)
            return DeviceLoader(*arguments, transfer=transfer, device_groups=self._device_groups)

        loader = create_loader(self._training_cases, True)
        case_names = validation_subset or self._validation_cases
        return loader, create_loader(case_names, False) if case_names else None

    def open_all_cases(self) -> list[Case]:
        """Return this member's cases, followed by all other cases, with this member's chains."""
        other_names = sorted(set(self._case_index.case_names).difference(self.extractors))
        other_cases = [self._open_case(case_name, self.chains) for case_name in other_names]
        return [extractor.case for extractor in self.extractors.values()] + other_cases

    def find_required_groups(self, case_name: str) -> list[str]:
        """Return the source groups that the inputs read, starting with the reference group.

        The inputs are rebuilt without precomputed volumes, which prediction does not have.
        """
        case_index, budget_bytes = self._case_index, self.budget.usable_bytes
        open_group = partial(case_index.open_volume, case_name)
        case = Case(case_name, self.chains, open_group, budget_bytes, case_index.reorient_volume)
        extractor = PatchExtractor(case, self._config.Dataset.Patch, get_input_names(self.chains))
        infer_tensor_specs([extractor], 1, may_alter_values=False)  # Runs the patch transforms.
        return list(dict.fromkeys([case.reference_group, *case.opened_sources]))

    def _create_buffer(self) -> VolumeBuffer:
        """Create a buffer, and attach it to the full-volume view of each buffered volume."""
        footprints = (plan := self.memory_plan).select_volumes("buffered")
        entry_count = plan.buffer_case_count * len({footprint.group for footprint in footprints})
        buffer = VolumeBuffer(plan.buffer_bytes, entry_count, max(1, plan.concurrent_load_count))
        for footprint in footprints:
            volume = self.extractors[footprint.case_name].volumes[footprint.group]
            if view := find_full_volume_view(volume):
                view.buffer = buffer
        self._buffer = buffer
        return buffer

    def _cache_volumes(
        self,
        footprints: Sequence[VolumeFootprint],
        copy_volume: Callable[[VolumeFootprint, Volume], Volume],
        thread_count: int,
    ) -> None:
        """Replace the view of each of `footprints` by the copy that `copy_volume` returns."""

        def load_volume(footprint: VolumeFootprint) -> Volume:
            case = self.extractors[footprint.case_name].case
            view = case.get_output(footprint.group)
            with add_error_context(f"case {case.name}"), view.pin_buffers():
                volume = copy_volume(footprint, view)
                for compute_parameters in case.recorded_parameters[footprint.group].values():
                    compute_parameters()  # A full-volume transform's output is still in memory.
            return volume

        executor = ThreadPoolExecutor(thread_count)
        try:
            with create_progress_bar() as progress_bar:
                task_id = progress_bar.add_task("Caching", total=len(footprints), detail="")
                volumes = executor.map(load_volume, footprints)
                for footprint, volume in zip(footprints, volumes, strict=True):
                    case_name, group = footprint.case_name, footprint.group
                    self.extractors[case_name] = self.extractors[case_name].copy_with_volume(
                        group, volume
                    )
                    progress_bar.advance(task_id)
        finally:
            executor.shutdown(cancel_futures=True)

    def _allocate_device_cache(self, footprints: Sequence[VolumeFootprint]) -> _DeviceVolumes:
        assert self._device is not None
        volumes = {}
        for group in dict.fromkeys(footprint.group for footprint in footprints):
            names = (footprint.case_name for footprint in footprints if footprint.group == group)
            views = {case_name: self.extractors[case_name].volumes[group] for case_name in names}
            dtype = self._select_device_dtype(group)
            volumes[group] = allocate_device_volumes(views, dtype, self._device)
        return volumes

    def _select_device_dtype(self, group: str) -> np.dtype[Any]:
        """Return the dtype in which the device caches the volumes of `group`."""
        if (spec := self.tensor_specs[group]).role == "label":
            return spec.dtype
        extractors = self.extractors.values()
        dtype = np.result_type(*{extractor.volumes[group].dtype for extractor in extractors})
        return dtype if dtype.name in _DEVICE_IMAGE_DTYPES else np.dtype(np.float32)

    def _find_largest_extractor(self) -> PatchExtractor:
        """Return the extractor whose patch has the most voxels."""
        return max(self.extractors.values(), key=lambda extractor: math.prod(extractor.patch_shape))

    def _add_device_requirements(self, requirements: MemoryRequirements) -> MemoryRequirements:
        """Add the sizes on the device, and those of the arrays that are copied to it."""
        config, batch_bytes, temporary_bytes = self._config.Dataset, requirements.batch_bytes, 0
        extractor = self._find_largest_extractor()
        size_factor = get_source_size_factor(self._augmentations.random_sampling)
        for group_name in self._device_groups:
            spec, shape = self.tensor_specs[group_name], extractor.compute_read_shape(group_name)
            group = GroupInfo(group_name, spec.role, self.chains[group_name].is_input)
            patch_bytes = math.prod(shape) * get_working_dtype(spec).itemsize
            extra_bytes = estimate_parameter_bytes(
                self._augmentations.random_sampling, group, shape
            )
            extra_bytes += size_factor * patch_bytes - math.prod(shape) * spec.dtype.itemsize
            batch_bytes += config.batch_size * extra_bytes
            nbytes = _WARP_BYTES_PER_VOXEL * math.prod(shape[1:])
            nbytes += _DEVICE_PATCH_COPY_COUNT * patch_bytes
            temporary_bytes = max(temporary_bytes, config.batch_size * nbytes)
        working_bytes = temporary_bytes + (MAX_QUEUED_BATCHES + 2) * batch_bytes
        itemsizes = {
            group_name: self._select_device_dtype(group_name).itemsize
            for group_name in self._device_groups
        }
        footprints = []
        for footprint in requirements.volumes:
            if itemsize := itemsizes.get(footprint.group):
                dtype = self.extractors[footprint.case_name].volumes[footprint.group].dtype
                device_bytes = footprint.nbytes // dtype.itemsize * itemsize
                footprint = replace(footprint, device_bytes=device_bytes)
            footprints.append(footprint)
        is_cuda = self._device is not None and self._device.type == "cuda"
        return replace(
            requirements,
            volumes=footprints,
            batch_bytes=batch_bytes,
            pin_memory=is_cuda and config.pin_memory is not False,
            device=DeviceRequirements(str(self._device), self._cpu_reasons, working_bytes),
        )

    def _estimate_requirements(self) -> MemoryRequirements:
        """Compute the memory requirements from the views, without reading voxels."""
        config, training_cases = self._config.Dataset, set(self._training_cases)
        footprints, read_bytes, is_remote = [], dict.fromkeys(self.chains, 0), False
        estimate_bytes = partial(estimate_augmentation_bytes, self._augmentations.random_sampling)
        for case_name, extractor in self.extractors.items():
            for group, volume in extractor.volumes.items():
                footprints.append(_measure_volume(extractor, group, case_name in training_cases))
                # Any read may trigger a pass over the volume to compute a statistic.
                pass_bytes = max(view.estimate_pass_bytes() for view in volume.iter_lineage())
                nbytes = pass_bytes + estimate_bytes(volume, extractor.input_shape)
                read_bytes[group] = max(read_bytes[group], nbytes)
            for source in extractor.case.opened_sources.values():
                is_remote |= isinstance(getattr(source, "directory", None), S3Path)
        extractor = self._find_largest_extractor()
        voxel_count, batch_bytes = config.batch_size * math.prod(extractor.patch_shape), 0
        for group, spec in self.tensor_specs.items():
            batch_bytes += voxel_count * spec.channel_count * spec.dtype.itemsize
            if self.chains[group].patch_transforms:
                patch = extractor.create_example_patch(group)
                read_bytes[group] += patch.estimate_read_bytes(patch.grid.shape)
                read_bytes[group] += estimate_upstream_bytes(patch)
        byte_sizes = (batch_bytes, max(read_bytes.values()))
        pin_memory = bool(config.pin_memory) and torch.cuda.is_available()
        return MemoryRequirements(footprints, *byte_sizes, get_core_count(), pin_memory, is_remote)


def _load_volume(_: VolumeFootprint, view: Volume) -> Volume:
    volume = ArrayVolume(view.load_voxels(), view.grid, view.role)
    volume.is_one_hot = view.is_one_hot
    if view.role == "label" and volume.get_minimum().min() >= 0:
        volume.occupied_planes = find_occupied_planes(volume.compute_plane_maxima())
    return volume


def _copy_to_device(volumes: _DeviceVolumes, footprint: VolumeFootprint, view: Volume) -> Volume:
    (volume := volumes[footprint.group][footprint.case_name]).copy_voxels(view)
    return volume


def _measure_volume(extractor: PatchExtractor, group: str, is_training: bool) -> VolumeFootprint:
    case_name, volume = extractor.case.name, extractor.volumes[group]
    base_args = (case_name, group, volume.nbytes, is_training, estimate_upstream_bytes(volume))
    if view := find_full_volume_view(volume):
        load_bytes = view.estimate_load_bytes() - view.nbytes
        return VolumeFootprint(*base_args, view.transform_name, view.nbytes, load_bytes)
    build_footprint = partial(VolumeFootprint, *base_args, is_precomputed=is_precomputed(volume))
    return build_footprint(has_mismatched_chunks=_has_mismatched_chunks(extractor, group))


def _has_mismatched_chunks(extractor: PatchExtractor, group: str) -> bool:
    """Return whether a patch decodes several times more voxels than with optimal chunks."""
    source = extractor.case.open_source(extractor.case.chains[group].source_group)
    if not (isinstance(source, StoredVolume) and source.grid.is_equivalent(extractor.grid)):
        return False
    decoded_count, optimal_count = (
        math.prod(map(min, np.add(extractor.input_shape, chunk_shape) - 1, source.grid.shape))
        for chunk_shape in (source.chunk_shape, compute_chunk_shape(extractor.patch_shape, source))
    )
    return bool(decoded_count > _MAX_READ_AMPLIFICATION * optimal_count)
