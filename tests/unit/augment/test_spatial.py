"""Spatial augmentations, tested on an image whose channels are each voxel's coordinates."""

import numpy as np
import pytest
from helpers import CT_KEY, DATASET_KEY, collect_samples, write_config, write_sitk_image

import pipeline

SPACING = np.array([2.0, 1.0, 1.0])  # z, y, x
VOLUME_SHAPE = (48, 72, 72)
COORDINATES = np.indices(VOLUME_SHAPE) * SPACING.reshape(3, 1, 1, 1)
LABEL_MAP = np.random.default_rng(0).choice(np.array([0, 4, 9], np.uint8), VOLUME_SHAPE)


@pytest.fixture(autouse=True)
def coordinate_store(tmp_path):
    image = np.moveaxis(COORDINATES, 0, -1).astype(np.float32)
    write_sitk_image(tmp_path / "dataset/a/CT.mha", image, spacing=SPACING[::-1])
    write_sitk_image(tmp_path / "dataset/a/SEG.mha", LABEL_MAP, spacing=SPACING[::-1])
    return pipeline.prepare(tmp_path / "dataset")


def sample_interior_patches(directory, augmentations, patch_size=(8, 12, 12), **patch_options):
    """Return the augmented samples that lie inside the image, where values are coordinates."""
    patch_options |= {"patch_size": list(patch_size), "sampling": "random", "pad_value": -1}
    overrides = {
        "Trainer.steps_per_epoch": 10,
        f"{DATASET_KEY}.augmentations.list.data_augmentations": augmentations,
        f"{DATASET_KEY}.Patch": patch_options,
        f"{CT_KEY}.transforms": None,
    }
    max_coordinates = COORDINATES[:, -1, -1, -1:]
    samples = []
    for location, patch in collect_samples(pipeline.loader(write_config(directory, overrides))):
        coordinates = patch["CT"].reshape(3, -1)
        if (coordinates > 0).all() and (coordinates < max_coordinates).all():
            samples.append((location, patch))
    assert len(samples) >= 4
    return samples


def fit_affine(coordinates):
    """Fit the patch-to-case affine in mm, and return its matrix, offset and max residual."""
    shape = coordinates.shape[1:]
    offsets = (np.indices(shape).reshape(3, -1).T - (np.array(shape) - 1) / 2) * SPACING
    design_matrix, target_coordinates = (
        np.c_[offsets, np.ones(len(offsets))],
        coordinates.reshape(3, -1).T,
    )
    solution = np.linalg.lstsq(design_matrix, target_coordinates, rcond=None)[0]
    return solution[:3].T, solution[3], np.abs(design_matrix @ solution - target_coordinates).max()


def assert_labels_are_aligned(patch):
    indices = patch["CT"] / SPACING.reshape(3, *[1] * (patch["CT"].ndim - 1))
    is_unambiguous = (np.abs(indices % 1 - 0.5) > 1e-3).all(axis=0)
    expected_labels = LABEL_MAP[tuple(np.rint(indices).astype(int))]
    np.testing.assert_array_equal(patch["SEG"][0][is_unambiguous], expected_labels[is_unambiguous])


def test_spatial_augmentations_compose_into_one_warp_in_millimeters(tmp_path):
    augmentations = ["Flip", "QuarterTurn", "Rotate", {"Scale": {"factor": [1, 2]}}]
    scales, determinant_signs = [], set()
    for location, patch in sample_interior_patches(tmp_path, augmentations):
        matrix, center, residual = fit_affine(patch["CT"])
        scales.append(abs(np.linalg.det(matrix)) ** (1 / 3))
        determinant_signs.add(np.sign(np.linalg.det(matrix)))
        assert residual < 1e-3  # Corner voxels are read from outside the box, without padding.
        np.testing.assert_allclose(matrix @ matrix.T, np.eye(3) * scales[-1] ** 2, atol=1e-4)
        expected_center = location.box.get_corners().mean(axis=0) * SPACING
        np.testing.assert_allclose(center, expected_center, atol=1e-3)
        assert_labels_are_aligned(patch)
    assert 0.5 <= min(scales) < 0.65 < 0.8 < max(scales) <= 1
    assert determinant_signs == {-1, 1}


def test_rotation_respects_its_angle_limits(tmp_path):
    angles = []
    for _, patch in sample_interior_patches(tmp_path, {"Rotate": {"degrees": [20, 0, 0]}}):
        matrix, *_ = fit_affine(patch["CT"])
        np.testing.assert_allclose(matrix[0], [1, 0, 0], atol=1e-4)
        angles.append(np.degrees(np.arctan2(matrix[2, 1], matrix[1, 1])))
    assert -20 <= min(angles) < -5 < 5 < max(angles) <= 20


def test_flips_and_quarter_turns_only_permute_voxels(tmp_path):
    augmentations, symmetries = [{"Flip": {"axes": [2]}}, "QuarterTurn"], set()
    for location, patch in sample_interior_patches(tmp_path, augmentations):
        labels = LABEL_MAP[location.box.slices]
        (symmetry,) = [
            (step, turn_count)
            for step in (1, -1)
            for turn_count in range(4)
            if np.array_equal(np.rot90(labels[..., ::step], turn_count, (1, 2)), patch["SEG"][0])
        ]
        symmetries.add(symmetry)
        assert_labels_are_aligned(patch)
    assert len(symmetries) >= 5


def test_elastic_deformation_is_smooth_and_bounded_in_millimeters(tmp_path):
    augmentation = {"Elastic": {"grid_spacing": 10, "max_displacement": 3}}
    for location, patch in sample_interior_patches(tmp_path, augmentation):
        displacements = patch["CT"] - COORDINATES[location.box.slices]
        assert 0.2 < np.abs(displacements).max() <= 3
        assert 0.01 < np.abs(np.diff(displacements, axis=3)).max() <= 2 * 3 / 10
        assert_labels_are_aligned(patch)


@pytest.mark.parametrize(
    "augmentations", [["Flip", "Rotate", "Scale", "Elastic"], {"RandRotate90": {"prob": 1}}]
)
def test_slices_of_a_2_5d_patch_share_one_in_plane_transform(tmp_path, augmentations):
    samples = sample_interior_patches(tmp_path, augmentations, (1, 12, 12), extend_slice=2)
    tolerance = 2 if "Elastic" in augmentations else 1e-4
    for location, patch in samples:
        coordinates = patch["CT"].reshape(3, 3, 12, 12)  # channel, slice, y, x
        expected_z = (location.box.start[0] + np.array([-1, 0, 1])) * SPACING[0]
        np.testing.assert_allclose(np.sort(coordinates[0].mean(axis=(1, 2))), expected_z, atol=1e-4)
        np.testing.assert_allclose(coordinates[1:, 0], coordinates[1:, 2], atol=tolerance)
        assert_labels_are_aligned({"CT": coordinates[:, 1], "SEG": patch["SEG"]})


@pytest.mark.parametrize(
    "augmentation",
    [
        {"RandFlip": {"prob": 0.5}},
        {"RandAffine": {"prob": 1, "rotate_range": 0.3, "padding_mode": "border"}},
        {"RandRotated": {"keys": ["SEG", "CT"], "prob": 1, "range_x": 0.4}},
        {"Rand3DElastic": {"prob": 1, "sigma_range": [2, 3], "magnitude_range": [10, 20]}},
    ],
)
def test_monai_parameters_are_shared_by_groups_and_differ_by_sample(tmp_path, augmentation):
    offsets = set()
    for location, patch in sample_interior_patches(tmp_path, augmentation):
        assert_labels_are_aligned(patch)
        offsets.add(tuple((patch["CT"][:, 3, 3, 3] - location.box.start * SPACING).round(2)))
    assert len(offsets) > (1 if "RandFlip" in augmentation else 3)
