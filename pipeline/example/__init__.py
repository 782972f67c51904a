"""The synthetic dataset of `pipeline demo`. Its config is demo.yml in this package."""

from pathlib import Path

import numpy as np

from pipeline.core.geometry import Grid, build_affine
from pipeline.core.statistics import Array
from pipeline.core.volume import ArrayVolume
from pipeline.io.formats.registry import write_scan


def write_phantom(directory: Path, seed: int) -> None:
    """Write CT.mha and SEG.mha of a CT-like phantom, on a random oblique grid.

    The phantom has a body, an organ (label 1), a lesion in it (label 2) and an unlabeled bone.
    """
    generator = np.random.default_rng(seed)
    shape = tuple(generator.integers((40, 56, 64), (49, 65, 81)).tolist())
    coordinates = (np.linspace(-1, 1, length) for length in shape)
    positions = np.stack(np.meshgrid(*coordinates, indexing="ij"), -1)

    def draw_ellipsoid(center: Array, radii: Array) -> Array:
        rotation, _ = np.linalg.qr(generator.normal(size=(3, 3)))
        return np.asarray(np.linalg.norm((positions - center) @ rotation / radii, axis=-1) < 1)

    center = generator.uniform(-0.2, 0.2, 3)
    body = np.linalg.norm(positions[..., 1:], axis=-1) < 0.95
    organ = draw_ellipsoid(center, generator.uniform(0.4, 0.65, 3))
    lesion_center = center + generator.uniform(-0.15, 0.15, 3)
    lesion = organ & draw_ellipsoid(lesion_center, generator.uniform(0.18, 0.3, 3))
    bone = body & ~organ & draw_ellipsoid(np.array([0, 0.7, 0]), np.full(3, 0.2))
    image = np.select([lesion, organ, bone, body], [40, 130, 500, 20], default=-1000)
    image = image + generator.normal(0, 35, shape)

    angle = generator.uniform(-0.2, 0.2)
    direction = [[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
    axes = np.array(direction)[:, ::-1] * (2.5, 1.5, 1.5)
    grid = Grid(shape, build_affine(axes, generator.uniform(-100, 100, 3)))
    labels = organ.astype(np.uint8) + lesion
    write_scan(ArrayVolume(image[None].astype(np.int16), grid, "image"), directory / "CT.mha")
    write_scan(ArrayVolume(labels[None], grid, "label"), directory / "SEG.mha")
