"""The built-in intensity augmentations match their formulas."""

import numpy as np
import pytest
from scipy import ndimage, stats

from pipeline import augment
from pipeline.augment.base import GroupInfo, PatchFrame
from pipeline.core.geometry import Grid


def apply_augmentation(augmentation, voxels, group_name="CT"):
    output, frame = voxels.copy(), PatchFrame(Grid(voxels.shape[1:], np.eye(4)), ())
    group = GroupInfo(group_name, "image", is_input=True)
    augmentation.apply(output, np.random.default_rng(0), frame, group)
    return output


def halve_resolution(voxels):
    indices = np.linspace(0, 23, 12).round().astype(int)
    for axis in (1, 2, 3):
        voxels = np.apply_along_axis(
            lambda row: np.interp(range(24), indices, row[indices]), axis, voxels
        )
    return voxels


@pytest.mark.parametrize(
    ("augmentation", "compute_expected"),
    [
        (augment.Brightness(factor=(2, 2), shift=(1, 1)), lambda voxels: 2 * voxels + 1),
        (
            augment.Contrast(factor=(3, 3)),
            lambda voxels: ((voxels - voxels.mean()) * 3 + voxels.mean()).clip(
                voxels.min(), voxels.max()
            ),
        ),
        (
            augment.Gamma(gamma=(2, 2)),
            lambda voxels: (voxels - voxels.min()) ** 2 / np.ptp(voxels) + voxels.min(),
        ),
        (
            augment.Gamma(gamma=(2, 2), invert=True),
            lambda voxels: voxels.max() - (voxels.max() - voxels) ** 2 / np.ptp(voxels),
        ),
        (
            augment.GaussianBlur(sigma=(1, 1)),
            lambda voxels: ndimage.gaussian_filter(voxels, (0, 1, 1, 1)),
        ),
        (augment.LowResolution(zoom=(0.5, 0.5)), halve_resolution),
    ],
)
def test_augmentation_matches_its_formula(augmentation, compute_expected):
    voxels = np.random.default_rng(1).normal(size=(1, 24, 24, 24)).astype(np.float32)
    np.testing.assert_allclose(
        apply_augmentation(augmentation, voxels), compute_expected(voxels), atol=1e-5
    )


def test_noise_is_normal_and_independent_between_groups():
    zeros, noise_augmentation = (
        np.zeros((1, 31, 31, 31), np.float32),
        augment.GaussianNoise(std=(2, 2)),
    )
    ct_noise, mr_noise = (
        apply_augmentation(noise_augmentation, zeros, name).ravel() for name in ("CT", "MR")
    )
    assert stats.kstest(ct_noise / 2, "norm").pvalue > 0.01
    assert abs(np.corrcoef(ct_noise, mr_noise)[0, 1]) < 0.03
