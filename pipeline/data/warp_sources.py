"""The voxels that a warp on the device reads: a cached volume, or a box from the host."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pipeline.augment.base import Augmentation, Spatial
from pipeline.augment.device_operations import DeviceOperation
from pipeline.augment.device_warp import WarpSource, prepare_warp
from pipeline.augment.parameters import AugmentationParameters, WarpGeometry
from pipeline.augment.spatial import Flip
from pipeline.config.dataset_schema import PatchConfig
from pipeline.core.geometry import Box, build_affine, shrink_shape
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume
from pipeline.data.device_cache import DeviceVolume
from pipeline.data.patch_extractor import PatchExtractor
from pipeline.data.patches import add_context_slices
from pipeline.transforms.views import MAX_SOURCE_VOXELS


class Patch(NamedTuple):
    """The case, the location and the augmentation of one sample."""

    extractor: PatchExtractor
    box: Box
    parameters: AugmentationParameters | None


def get_source_size_factor(augmentations: Sequence[Augmentation]) -> int:
    """Return the size of a batch's source buffer, as a multiple of the size of its patches."""
    can_enlarge = (
        isinstance(entry, Spatial) and type(entry) is not Flip for entry in augmentations
    )
    return 3 if any(can_enlarge) else 1


class WarpSourceCollector:
    """Collects the warp sources of one group for one batch.

    For a volume that is not on the device, the box that the warp needs is read into a buffer, which
    is then copied to the device. If that box does not fit, the CPU kernel warps the patch into the
    buffer instead, with the same result.

    Args:
        group_name: The destination group.
        frame_box: The group's patch in the indices of the frame.
        config: The context slices and the pad value.
        buffer: An array with the axes channel, voxel, and the dtype of the warped patches.
        host_sample_count: The number of samples that use `buffer`. It has at least the voxels of
            that many patches.
    """

    def __init__(
        self,
        group_name: str,
        frame_box: Box,
        config: PatchConfig,
        buffer: Array,
        host_sample_count: int,
    ) -> None:
        self._group_name, self._frame_box, self._config = group_name, frame_box, config
        self._buffer, self._buffer_offset = buffer, 0
        self._spare_voxel_count = buffer.shape[1] - host_sample_count * frame_box.voxel_count
        self._sources = defaultdict[tuple[Tensor | None, Hashable], dict[int, WarpSource]](dict)

    def add_patch(self, sample_index: int, patch: Patch) -> None:
        """Locate or read the voxels that the warp of `patch` needs."""
        volume, cache = patch.extractor.volumes[self._group_name], None
        frame_start = add_context_slices(self._config, patch.box).start
        geometry = WarpGeometry.from_parameters(patch.parameters, volume, frame_start)
        if isinstance(volume, DeviceVolume):
            cache, grid = volume.storage, volume.grid
            fill = self._get_fill(volume, needs_fill=True)
            source = WarpSource(volume.storage_offset, grid.box, grid.shape, fill, geometry)
        else:
            source = self._read_source_box(volume, geometry) or self._read_warped_patch(patch)
        self._sources[cache, source.geometry.kind][sample_index] = source

    def prepare_warps(self) -> Iterator[tuple[list[int], DeviceOperation, Tensor | None]]:
        """Yield each warp's sample indices, operation and device cache. None means the buffer."""
        for (cache, _), sources in self._sources.items():
            yield list(sources), prepare_warp(list(sources.values()), self._frame_box), cache

    def _read_source_box(self, volume: Volume, geometry: WarpGeometry) -> WarpSource | None:
        """Read the box that `geometry` needs, or return None if it does not fit."""
        box, needs_fill = geometry.find_source_box(self._frame_box, volume)
        patch_voxel_count = self._frame_box.voxel_count
        if not 0 < box.voxel_count <= patch_voxel_count + self._spare_voxel_count:
            return None
        self._spare_voxel_count -= box.voxel_count - patch_voxel_count
        offset, voxels = self._allocate_voxels(box)
        # The memory plan limits the size of a read to that of the CPU kernel.
        tile_shape = shrink_shape(box.shape, max(MAX_SOURCE_VOXELS, patch_voxel_count))
        for tile in box.iter_tiles(tile_shape):
            volume.read_into(tile, voxels[tile.get_relative_slices(box)])
        fill = self._get_fill(volume, needs_fill)
        return WarpSource(offset, box, volume.grid.shape, fill, geometry)

    def _read_warped_patch(self, patch: Patch) -> WarpSource:
        """Warp on the CPU, and return a source that the device only copies."""
        (extractor, box, parameters), frame_box = patch, self._frame_box
        offset, voxels = self._allocate_voxels(frame_box)
        warp_parameters = parameters and replace(parameters, patch_augmentations=())
        extractor.extract_patch(self._group_name, box, voxels, warp_parameters)
        fill = self._get_fill(extractor.volumes[self._group_name], needs_fill=False)
        return WarpSource(offset, frame_box, frame_box.stop, fill, WarpGeometry(build_affine()))

    def _allocate_voxels(self, box: Box) -> tuple[int, Array]:
        """Return the offset and the c, z, y, x view of the next free part of the buffer."""
        offset, self._buffer_offset = self._buffer_offset, self._buffer_offset + box.voxel_count
        return offset, self._buffer[:, offset : self._buffer_offset].reshape(-1, *box.shape)

    def _get_fill(self, volume: Volume, needs_fill: bool) -> Array:
        if not needs_fill:  # The default pad value may need a pass over the volume.
            return np.zeros((volume.channels, 1, 1, 1), self._buffer.dtype)
        return volume.get_pad_value(self._config.pad_value).astype(self._buffer.dtype)
