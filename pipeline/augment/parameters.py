"""One sample's augmentation parameters, which are drawn once and applied to each of its groups."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from pipeline.augment.base import Augmentation, GroupInfo, PatchAugmentation, PatchFrame, Spatial
from pipeline.augment.intensity import GaussianNoise
from pipeline.core.geometry import (
    Box,
    Grid,
    Matrix,
    Shape,
    apply_affine,
    build_affine,
    compute_enclosing_box,
)
from pipeline.core.statistics import Array
from pipeline.core.volume import PadValue, Volume
from pipeline.transforms.views import WarpView, estimate_warp_bytes, resample_to_grid

_MASK_GROUP = GroupInfo("", "label", is_input=False)
_IDENTITY = np.eye(3)


class AffineWarp(NamedTuple):
    """A linear map about the center of a patch's frame."""

    index_map: Matrix
    """The affine from the indices of the patch to those of the frame. It must not be modified."""
    is_reindexed: bool
    """Whether `index_map` is exactly a combination of flips, permutations and integer shifts."""


@lru_cache(maxsize=128)  # Most samples are only flipped, in one of eight ways.
def _create_affine_warp(
    matrix_entries: tuple[float, ...], shape: Shape, singleton_axes: tuple[int, ...]
) -> AffineWarp:
    """Return the warp that applies a 3 x 3 matrix to index offsets from the center of `shape`."""
    matrix = np.array(matrix_entries).reshape(3, 3)
    center = (np.array(shape) - 1) / 2
    for axis in singleton_axes:
        center[axis] = math.floor(center[axis])  # This is the index of the target's slice.
    offset, integer_matrix = center - matrix @ center, np.rint(matrix)
    errors, magnitudes = abs(matrix - integer_matrix), abs(integer_matrix)
    if (errors <= 1e-5 + 1e-5 * magnitudes).all():  # This is faster than `np.allclose`.
        offset = np.floor(offset + 0.25)  # Shift by up to half a voxel to avoid interpolation.
    is_reindexed = not errors.any() and np.array_equal(matrix @ matrix.T, _IDENTITY)
    return AffineWarp(build_affine(matrix, offset), is_reindexed)


@dataclass(frozen=True)
class AugmentationParameters:
    """The random state of one sample's augmentation. Drawing it reads no voxels.

    Attributes:
        frame: The frame of the patch before augmentation.
        warp: The affine warp of the frame, or None if no voxel moves.
        shifts: Each voxel's additional displacement in voxels, as 3, z, y, x.
        patch_augmentations: The augmentations that follow the warp, each with its seed.
    """

    frame: PatchFrame
    warp: AffineWarp | None = None
    shifts: Array | None = None
    patch_augmentations: Sequence[tuple[PatchAugmentation, int]] = ()

    @classmethod
    def from_generator(
        cls, augmentations: Sequence[Augmentation], random: Generator, frame: PatchFrame
    ) -> Self:
        """Select augmentations by their probabilities, and compose the spatial ones."""
        matrix, shifts, patch_augmentations = _IDENTITY, None, []
        for augmentation in augmentations:
            if random.random() >= augmentation.prob:
                continue
            if isinstance(augmentation, PatchAugmentation):
                patch_augmentations.append((augmentation, int(random.integers(1 << 63))))
            elif isinstance(augmentation, Spatial):
                matrix = matrix @ augmentation.matrix(random, frame)
                if (displacements := augmentation.shifts(random, frame)) is not None:
                    shifts = displacements if shifts is None else shifts + displacements
        if shifts is None and matrix.tolist() == _IDENTITY.tolist():
            return cls(frame, patch_augmentations=patch_augmentations)
        spacing = frame.grid.spacing
        matrix_entries = tuple((matrix * spacing / spacing[:, None]).ravel().tolist())
        warp = _create_affine_warp(matrix_entries, frame.grid.shape, frame.singleton_axes)
        if shifts is not None:
            shifts /= spacing.astype(np.float32).reshape(3, 1, 1, 1)
        return cls(frame, warp, shifts, patch_augmentations)

    @cached_property
    def warped_grid(self) -> Grid | None:
        """The grid on which the case is sampled, or None if no voxel moves."""
        grid = self.frame.grid
        return self.warp and Grid(grid.shape, grid.affine @ self.warp.index_map)

    def select_spatial(self) -> Self:
        """Return these parameters without the augmentations that only change intensities."""
        selected = [pair for pair in self.patch_augmentations if pair[0].applies_to(_MASK_GROUP)]
        return replace(self, patch_augmentations=selected)

    def read_warped_into(
        self, volume: Volume, box: Box, frame_start: Shape, out: Array, fill: PadValue
    ) -> None:
        """Read `box` through the warp. `box` and `frame_start` are in the indices of `volume`."""
        if self.warped_grid is None:
            return volume.read_padded_into(box, out, fill)
        if self.shifts is None:
            view = resample_to_grid(volume, self.warped_grid, fill)
        else:
            view = WarpView(volume, self.warped_grid, fill, shifts=self.shifts)
        view.read_into(box.add_offset(-index for index in frame_start), out)

    def apply_patch_augmentations(self, voxels: Array, group: GroupInfo) -> None:
        """Apply the augmentations that follow the warp to one group's patch, in place."""
        for augmentation, seed in self.patch_augmentations:
            if augmentation.applies_to(group):
                augmentation.apply(voxels, np.random.default_rng(seed), self.frame, group)


class WarpGeometry(NamedTuple):
    """The positions in a volume that `AugmentationParameters.read_warped_into` reads."""

    index_map: Matrix
    """The affine from the indices of the patch's frame to those of the volume."""
    view: WarpView | None = None
    """The equivalent view, or None if `index_map` only flips, permutes and shifts by integers."""
    shifts: Array | None = None

    @staticmethod
    def from_parameters(
        parameters: AugmentationParameters | None, volume: Volume, frame_start: Shape
    ) -> "WarpGeometry":
        """Return the geometry of a patch whose frame starts at `frame_start` before the warp."""
        if parameters is None or parameters.warp is None:
            return WarpGeometry(build_affine(offset=frame_start))
        if parameters.warp.is_reindexed and parameters.shifts is None:
            index_map = parameters.warp.index_map.copy()
            index_map[:3, 3] += frame_start
            return WarpGeometry(index_map)
        grid = parameters.warped_grid
        assert grid is not None
        if parameters.shifts is not None:
            view = WarpView(volume, grid, shifts=parameters.shifts)
        elif (integer_map := grid.compute_integer_index_map(volume.grid)) is not None:
            return WarpGeometry(integer_map)
        else:
            view = WarpView(volume, grid)
        return WarpGeometry(view.index_map, view, parameters.shifts)

    @property
    def kind(self) -> Hashable:
        """A key that is equal for the geometries that need the same operations."""
        return self.view and (self.view.is_linear.tobytes(), self.shifts is None)

    def find_source_box(self, box: Box, volume: Volume) -> tuple[Box, bool]:
        """Return the voxels that `box` of the frame needs, and whether it may need padding."""
        if self.view:
            return self.view.find_source_box(box)
        source_box = compute_enclosing_box(apply_affine(self.index_map, box.get_corners()))
        return source_box & volume.grid.box, not source_box.is_inside(volume.grid.shape)


def estimate_augmentation_bytes(
    augmentations: Sequence[Augmentation], volume: Volume, shape: Shape
) -> int:
    """Return an upper bound, over all draws, on the memory of reading and augmenting one patch."""
    patch_bytes = 4 * volume.channels * math.prod(shape)
    read_bytes = volume.estimate_read_bytes(tuple(map(min, shape, volume.grid.shape)))
    if warp_limits := [entry.reach for entry in augmentations if isinstance(entry, Spatial)]:
        scales, shifts = zip(*warp_limits, strict=True)
        # Under any rotation, the patch lies within a cube whose edge is the patch's diagonal.
        spacing = volume.grid.spacing
        span = (math.prod(scales) * np.linalg.norm(spacing * shape) + 2 * sum(shifts)) / spacing
        field_bytes = 3 * 12 * math.prod(shape) if sum(shifts) else 0
        read_bytes = estimate_warp_bytes(volume, shape, span) + field_bytes
    copy_counts = [step.copy_count for step in augmentations if isinstance(step, PatchAugmentation)]
    return read_bytes + (1 + max(copy_counts, default=0)) * patch_bytes


def estimate_parameter_bytes(
    augmentations: Sequence[Augmentation], group: GroupInfo, shape: Shape
) -> int:
    """Return the size of the shifts and the noise indices of a patch of shape c, z, y, x."""
    has_shifts = any(isinstance(entry, Spatial) and entry.reach[1] for entry in augmentations)
    noise_count = sum(
        isinstance(entry, GaussianNoise) and entry.applies_to(group) for entry in augmentations
    )
    return math.prod(shape[1:]) * (12 * has_shifts + 2 * noise_count * shape[0])
