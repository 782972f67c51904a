"""Area-weighted surface Dice and its element areas equal those of MONAI."""

import numpy as np
import pytest
import torch
from monai.metrics import compute_surface_dice
from monai.metrics.utils import create_table_neighbour_code_to_surface_area
from scipy.spatial.transform import Rotation

from pipeline.core.geometry import Grid, build_affine
from pipeline.core.volume import ArrayVolume
from pipeline.metrics.base import VolumePair
from pipeline.metrics.marching_cubes import compute_cell_areas
from pipeline.metrics.surfaces import compute_surface_metrics


@pytest.mark.parametrize("spacing", [(1, 1, 1), (5, 0.7, 1.3), (0.4, 3, 1)])
def test_cell_areas_equal_monai_on_an_oblique_grid(spacing):
    monai_areas, monai_kernel = create_table_neighbour_code_to_surface_area(spacing)
    corner_flags = np.arange(256)[:, None] >> np.arange(8) & 1
    expected_areas = monai_areas[corner_flags @ monai_kernel.numpy().ravel().astype(int)]
    rotation = Rotation.from_rotvec([0.3, -0.5, 0.2]).as_matrix()
    actual_areas = compute_cell_areas(build_affine(rotation * spacing))
    np.testing.assert_allclose(actual_areas, expected_areas, rtol=1e-6)


@pytest.mark.parametrize("tolerance", [0.1, 1.5])
@pytest.mark.parametrize("shape", [(33, 9, 34), (1, 40, 35), (35, 1, 12), (2, 2, 2)])
def test_area_weighted_surface_dice_of_noise_equals_monai(monkeypatch, shape, tolerance):
    monkeypatch.setattr("pipeline.metrics.base.MAX_BLOCK_VOXELS", 1)
    rng, spacing = np.random.default_rng(0), np.array([2.2, 0.6, 1.1])
    label_maps = rng.choice(np.int16([0, -1, 700]), (2, 1, *shape), p=[0.3, 0.1, 0.6])
    label_maps[:, 0, 0, 0, 0] = -1
    grid = Grid(shape, build_affine(np.diag(spacing)))
    pair = VolumePair(*(ArrayVolume(labels, grid, "label") for labels in label_maps))
    for label, scores in compute_surface_metrics(pair, [-1, 700], tolerance).items():
        masks = (torch.tensor(labels.squeeze() == label)[None, None] for labels in label_maps)
        options = {"spacing": spacing[np.greater(shape, 1)].tolist(), "use_subvoxels": True}
        expected_score = compute_surface_dice(*masks, [tolerance], True, **options).item()
        assert scores["area_weighted_surface_dice"] == pytest.approx(expected_score, rel=1e-5)
