"""Extraction of patches from a transformed case, for both training and prediction."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from pipeline.augment.base import GroupInfo
from pipeline.augment.parameters import AugmentationParameters
from pipeline.config.dataset_schema import PatchConfig
from pipeline.core.errors import PipelineError, add_error_context
from pipeline.core.geometry import Box, Shape, format_shape
from pipeline.core.statistics import Array
from pipeline.core.volume import ArrayVolume, Role, Volume
from pipeline.data.case import Case
from pipeline.data.chains import ConfiguredTransform
from pipeline.data.patches import add_context_slices, compute_grid_starts, resolve_patch_shape
from pipeline.transforms import TensorCast
from pipeline.transforms.views import resample_mask

type _Augmentation = AugmentationParameters | None


class PatchExtractor:
    """Reads, augments and transforms the patches of one case. It is immutable and thread-safe.

    Args:
        case: The case to read.
        config: The patch size, overlap and padding.
        group_names: The destination groups to extract, which must have a common grid.

    Attributes:
        patch_shape: The shape of a patch, with each full extent resolved for this case.
        input_shape: `patch_shape` with the neighboring slices of a 2.5D input.
    """

    def __init__(self, case: Case, config: PatchConfig, group_names: Sequence[str]) -> None:
        self.case, self._config = case, config
        self.grid = case.get_common_grid(group_names)
        self.volumes = {name: case.get_output(name) for name in group_names}
        self.patch_shape = resolve_patch_shape(config, self.grid.shape)
        self.input_shape = add_context_slices(config, Box.from_shape(self.patch_shape)).shape
        self._tile_starts = compute_grid_starts(config, self.grid.shape)
        self.tile_count = math.prod(map(len, self._tile_starts))

    def copy_with_volume(self, group_name: str, volume: Volume) -> Self:
        """Return an extractor that reads `group_name` from `volume`, such as a cached copy."""
        extractor = copy.copy(self)
        extractor.volumes = self.volumes | {group_name: volume}
        return extractor

    def get_tile(self, index: int) -> Box:
        """Return the box of the grid patch at `index`, in row-major order."""
        z_starts, y_starts, x_starts = self._tile_starts
        row_index, x = divmod(index, len(x_starts))
        z, y = divmod(row_index, len(y_starts))
        return Box.from_shape(self.patch_shape, (z_starts[z], y_starts[y], x_starts[x]))

    def extract_patch(
        self, group_name: str, box: Box, out: Array, parameters: _Augmentation = None
    ) -> None:
        """Read one group's patch, augment it, and apply its `patch_transforms`.

        Args:
            group_name: The destination group.
            box: The location of the patch, which may extend beyond the volume.
            out: The array to write to, typically one sample of a batch.
            parameters: The sample's augmentation, or None for no augmentation.
        """
        volume, chain = self.volumes[group_name], self.case.chains[group_name]
        group = GroupInfo(group_name, volume.role, chain.is_input)
        read_box = self._get_read_box(group_name, box)
        out = out.reshape(-1, *read_box.shape)  # The slices of each channel are consecutive.
        needs_cast = group.role == "image" and out.dtype != np.float32
        if needs_cast or chain.patch_transforms:
            voxels = _allocate_patch(volume, read_box)
            self._read_patch(volume, group, box, voxels, parameters)
            patch = self._transform_patch(group_name, voxels, box, parameters)
            patch.read_into(patch.grid.box, out)
        else:
            self._read_patch(volume, group, box, out, parameters)

    def create_example_patch(self, group_name: str) -> Volume:
        """Return the output of the group's `patch_transforms` for a patch of zeros."""
        box = Box.from_shape(self.patch_shape)
        voxels = _allocate_patch(self.volumes[group_name], self._get_read_box(group_name, box))
        voxels.fill(0)
        return self._transform_patch(group_name, voxels, box, None)

    def compute_read_shape(self, group_name: str) -> Shape:
        """Return the c, z, y, x shape of a group's patch before its `patch_transforms`."""
        read_box = self._get_read_box(group_name, Box.from_shape(self.patch_shape))
        return (self.volumes[group_name].channels, *read_box.shape)

    def compute_frame_box(self, group_name: str) -> Box:
        """Return a group's patch in the indices of the frame, which includes the context slices."""
        box = Box.from_shape(self.patch_shape)
        frame_start = add_context_slices(self._config, box).start
        return self._get_read_box(group_name, box).add_offset(-index for index in frame_start)

    def _get_read_box(self, group: str, box: Box) -> Box:
        return add_context_slices(self._config, box) if self.case.chains[group].is_input else box

    def _read_patch(
        self, volume: Volume, group: GroupInfo, box: Box, out: Array, parameters: _Augmentation
    ) -> None:
        read_box, pad_value = self._get_read_box(group.name, box), self._config.pad_value
        if parameters is None:
            return volume.read_padded_into(read_box, out, pad_value)
        frame_start = add_context_slices(self._config, box).start
        parameters.read_warped_into(volume, read_box, frame_start, out, pad_value)
        parameters.apply_patch_augmentations(out, group)
        if volume.is_one_hot and parameters.patch_augmentations:
            out[0] = ~out[1:].any(axis=0)  # MONAI pads with zeros, which encode no class.

    def _transform_patch(
        self, group_name: str, voxels: Array, box: Box, parameters: _Augmentation
    ) -> Volume:
        grid = self.grid.get_subgrid(read_box := self._get_read_box(group_name, box))

        def read_mask_patch(mask_group: str) -> Volume:
            """Read a mask with the same spatial augmentation as the patch."""
            mask = resample_mask(self.grid, self.case.open_source(mask_group))
            group, out = GroupInfo(group_name, mask.role, False), _allocate_patch(mask, read_box)
            self._read_patch(mask, group, box, out, parameters and parameters.select_spatial())
            return ArrayVolume(out, grid, mask.role)

        patch: Volume = ArrayVolume(voxels, grid, self.volumes[group_name].role)
        patch.is_one_hot = self.volumes[group_name].is_one_hot
        context = replace(self.case.create_context(group_name), get_source=read_mask_patch)
        context = replace(context, is_patch=True, lazy_parameters=dict(context.lazy_parameters))
        for transform in self.case.chains[group_name].patch_transforms:
            patch = transform.apply(patch, context)
            if not patch.grid.is_equivalent(grid):
                raise PipelineError(
                    f"{transform.config_key} changes the grid; move it to `transforms`"
                )
        return patch


def _allocate_patch(volume: Volume, box: Box) -> Array:
    dtype = np.result_type(volume.dtype, np.float32) if volume.role == "image" else volume.dtype
    return np.empty((volume.channels, *box.shape), dtype)


class TensorSpec(NamedTuple):
    """The properties of one tensor of a batch that are the same for all cases."""

    channel_count: int
    dtype: np.dtype[Any]
    role: Role
    is_one_hot: bool


def infer_tensor_specs(
    extractors: Sequence[PatchExtractor], batch_size: int, may_alter_values: bool
) -> dict[str, TensorSpec]:
    """Return the specification of each destination group's tensor.

    Args:
        extractors: The extractors of all cases that may be in a batch.
        batch_size: Above 1, all cases must have the same patch shape.
        may_alter_values: Whether augmentation or padding may add values to an image, which an
            integer dtype might not represent.

    Raises:
        PipelineError: If two cases differ in patch shape, channel count or role.
    """
    for extractor in extractors:
        _check_batchable(extractors[0], extractor, batch_size)
    return {name: _infer_spec(extractors, name, may_alter_values) for name in extractors[0].volumes}


def _infer_spec(
    extractors: Sequence[PatchExtractor], group: str, may_alter_values: bool
) -> TensorSpec:
    extractors_by_dtype = {extractor.volumes[group].dtype: extractor for extractor in extractors}
    patches = []
    for extractor in extractors_by_dtype.values():
        with add_error_context(f"case {extractor.case.name}"):
            patches.append(extractor.create_example_patch(group))
    dtype = np.result_type(*(patch.dtype for patch in patches))
    patch, chain = patches[-1], extractor.case.chains[group]
    if patch.role == "image" and not _has_cast(chain.patch_transforms):
        dtype = np.result_type(*extractors_by_dtype)
        needs_float = chain.patch_transforms or (may_alter_values and dtype.kind != "f")
        if needs_float or not _has_cast(chain.transforms):
            dtype = np.dtype(np.float32)
    slice_count = patch.grid.shape[0] // extractor.patch_shape[0]
    return TensorSpec(patch.channels * slice_count, dtype, patch.role, patch.is_one_hot)


def _has_cast(transforms: Sequence[ConfiguredTransform]) -> bool:
    return any(isinstance(entry.transform, TensorCast) for entry in transforms)


def _check_batchable(reference: PatchExtractor, extractor: PatchExtractor, batch_size: int) -> None:
    case_pair = f"{reference.case.name} and {extractor.case.name}"
    if batch_size > 1 and extractor.patch_shape != reference.patch_shape:
        raise PipelineError(
            f"the patches of {case_pair} are {format_shape(reference.patch_shape)} and "
            f"{format_shape(extractor.patch_shape)}, and cannot share a batch. Set "
            f"Patch.patch_size on every axis, or reduce batch_size from {batch_size} to 1."
        )
    for group in extractor.volumes:
        volumes = (reference.volumes[group], extractor.volumes[group])
        layout, other_layout = (f"{volume.channels}-channel {volume.role}" for volume in volumes)
        if layout != other_layout:
            raise PipelineError(f"{group} differs between {case_pair}: {layout} and {other_layout}")
