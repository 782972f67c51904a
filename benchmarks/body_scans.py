"""Generates CT scans of an elliptic body in air, with one ellipsoidal organ per label."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np

# Lengths are fractions of half the field of view, and attenuations are in Hounsfield units.
_BODY_RADII, _ORGAN_REGION_EXTENTS, _MAX_ORGAN_RADIUS = (0.6, 0.85), (0.9, 1.2), 0.2
_AIR_HU, _NOISE_HU, _MAX_TISSUE_HU = -1000, 10, 100
# Each label has its own pair of a mean attenuation and a direction of stripes. A short training run
# does not learn to distinguish 24 attenuations.
_ORGAN_HU, _STRIPE_HU, _STRIPE_PERIOD_MM = (600, -200, 200, -600), 200, 15
_STRIPE_DIRECTIONS = (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1)
_LAYER_COUNT = 2
# Label 1 is as thin as a large vessel. As in real datasets, it limits the downsampling of `init`.
_VESSEL_RADIUS = 0.04


@dataclass(frozen=True)
class BodyScan:
    """The geometry and the class count, up to 25, of a scan. Axes are in the order z, y, x."""

    shape: tuple[int, int, int]
    spacing: tuple[float, float, float]
    class_count: int

    def write_case(
        self, image_path: Path, label_path: Path, seed: int, texture_path: Path | None = None
    ) -> None:
        """Write an image and its label map as NIfTI files.

        Args:
            image_path: The path of the image.
            label_path: The path of the label map.
            seed: The seed of the noise, and of the positions and sizes of the organs.
            texture_path: A NIfTI CT that is tiled by mirroring to fill the space between the
                organs. If it is None, that space has the attenuation of water.
        """
        random_generator = np.random.default_rng(seed)
        image = self._tile_texture(texture_path) if texture_path else np.zeros(self.shape, np.int16)
        labels = np.zeros(self.shape, np.uint8)
        z, y, x = (np.linspace(-1, 1, size, dtype=np.float32) for size in self.shape)
        image[:, np.hypot(y[:, None] / _BODY_RADII[0], x / _BODY_RADII[1]) > 1] = _AIR_HU
        for label, center, radii in self._iterate_organs(random_generator):
            squares = [((axis - center[i]) / radii[i]) ** 2 for i, axis in enumerate((z, y, x))]
            box = np.ix_(*(square < 1 for square in squares))
            is_organ = sum(square[index] for square, index in zip(squares, box, strict=True)) < 1
            texture = self._compute_organ_texture(
                label, box, random_generator.uniform(0, 2 * np.pi)
            )
            image[box] = np.where(is_organ, texture, image[box])
            labels[box] = np.where(is_organ, label, labels[box])
        for image_slice in image:
            noise = random_generator.standard_normal(image_slice.shape, np.float32)
            image_slice += (_NOISE_HU * noise).astype(np.int16)
        for path, voxels in ((image_path, image), (label_path, labels)):
            path.parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels.T, np.diag([*self.spacing[::-1], 1])), path)

    def _tile_texture(self, texture_path: Path) -> np.ndarray:
        """Return the soft tissue of a CT, tiled to `shape` at its physical scale."""
        scan = nibabel.load(texture_path)
        voxels = np.asarray(scan.dataobj).T.clip(-_MAX_TISSUE_HU, _MAX_TISSUE_HU).astype(np.int16)
        scales = np.divide(self.spacing, scan.header.get_zooms()[::-1])
        for axis, (size, source_size) in enumerate(zip(self.shape, voxels.shape, strict=True)):
            indices = (np.arange(size) * scales[axis]).astype(int) % (2 * source_size)
            voxels = voxels.take(np.minimum(indices, 2 * source_size - 1 - indices), axis)
        return voxels

    def _compute_organ_texture(
        self, label: int, box: tuple[np.ndarray, ...], phase: float
    ) -> np.ndarray:
        """Return the attenuation of an organ at the indices `box`, which `np.ix_` returned.

        With a fixed `phase`, the stripes of a finer scan would have values that no coarse one has.
        """
        direction_index, attenuation_index = divmod(label - 1, len(_ORGAN_HU))
        steps_mm = np.multiply(_STRIPE_DIRECTIONS[direction_index], self.spacing)
        positions_mm = sum(map(np.multiply, box, steps_mm))
        stripes = _STRIPE_HU * np.sin(2 * np.pi * positions_mm / _STRIPE_PERIOD_MM + phase)
        return _ORGAN_HU[attenuation_index] + stripes

    def _iterate_organs(
        self, random_generator: np.random.Generator
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each organ's label, center and radii. It occupies a random cell of a grid."""
        organs_per_layer = math.ceil((self.class_count - 1) / _LAYER_COUNT)
        column_count = math.ceil(math.sqrt(organs_per_layer))
        cell_counts = np.array([_LAYER_COUNT, -(-organs_per_layer // column_count), column_count])
        cell_extents = np.array([2, *_ORGAN_REGION_EXTENTS]) / cell_counts
        max_radii = np.minimum(0.45 * cell_extents, [1, _MAX_ORGAN_RADIUS, _MAX_ORGAN_RADIUS])
        cells = random_generator.permutation(list(np.ndindex(*cell_counts)))
        for label, cell in zip(range(1, self.class_count), cells, strict=False):
            radii = max_radii * random_generator.uniform(0.8, 1, 3)
            if label == 1:
                radii[1:] = max(_VESSEL_RADIUS, 2 / min(self.shape[1:]))
            offset = 0.5 * (cell_extents / 2 - radii) * random_generator.uniform(-1, 1, 3)
            yield label, (cell - (cell_counts - 1) / 2) * cell_extents + offset, radii
