"""Datasets whose cases have named structures."""

from pathlib import Path

import numpy as np
import zarr
from helpers import write_sitk_image
from segmentation_helpers import write_slicer_segmentation

from pipeline.core.geometry import Grid, build_affine

GRID = Grid((8, 16, 16), build_affine(np.eye(3)[::-1]))
LIVER, SPLEEN, TUMOR = np.zeros((3, *GRID.shape), bool)
LIVER[1:7, 2:12, 1:8] = SPLEEN[2:6, 4:9, 10:14] = TUMOR[3:5, 4:8, 3:6] = True
EMPTY = np.zeros(GRID.shape, bool)


def write_case(case, masks_by_name, values=None, root="dataset", **fields):
    """Write a CT and a Slicer segmentation that has one layer for each structure.

    The intensity is 0 in the background, 150 in the liver, 300 in the spleen and 450 in the tumor.
    """
    noise = np.random.default_rng(list(case.encode())).uniform(-20, 20, GRID.shape)
    image = 150 * LIVER + 300 * SPLEEN + 300 * TUMOR + noise
    write_sitk_image(Path(root, case, "CT.mha"), image.astype(np.int16))
    write_segmentation(case, masks_by_name, values, root, **fields)


def write_segmentation(case, masks_by_name, values=None, root="dataset", **fields):
    values = values or range(1, len(masks_by_name) + 1)
    segments = list(zip(masks_by_name, range(len(values)), values, strict=True))
    layers = [masks_by_name[name] * value for name, _, value in segments]
    write_slicer_segmentation(layers, segments, GRID, Path(root, case, "SEG.nrrd"), **fields)


def read_stored_labels(case, group="SEG", store="dataset.zarr"):
    """Read a label map with zarr-python."""
    return zarr.open_array(Path(store, case, group, "0"), mode="r")[0]


def write_structures_file(text):
    (path := Path("structures.yml")).write_text(text)
    return path
