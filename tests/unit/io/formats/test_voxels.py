"""The rounding of label maps that were stored as scaled or floating-point values."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import read_volume, write_sitk_image

from pipeline.io.formats.registry import open_scan


def read_voxels(path, role):
    with open_scan(Path(path), role, None) as volume:
        return read_volume(volume)[0]


def create_labels(max_label):
    return np.arange(4 * 6 * 8).reshape(4, 6, 8) % (max_label + 1)


@pytest.mark.parametrize(("max_label", "quantize"), [(12, np.rint), (12, np.floor), (117, np.rint)])
def test_labels_from_an_8_bit_scale_are_rounded(max_label, quantize):
    labels = create_labels(max_label)
    values = (quantize(labels * 255 / max_label) * max_label / 255).astype("f4")
    path = write_sitk_image(Path("x.mha"), values)
    np.testing.assert_array_equal(read_voxels(path, "label"), labels)
    np.testing.assert_array_equal(read_voxels(path, "image"), values)


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_labels_that_nibabel_scaled_to_integers_are_rounded(dtype):
    labels = create_labels(13)
    nibabel.save(nibabel.Nifti1Image(labels.T.astype("f4"), np.eye(4), dtype=dtype), "x.nii.gz")
    assert (nibabel.load("x.nii.gz").get_fdata() % 1).any()
    np.testing.assert_array_equal(read_voxels("x.nii.gz", "label"), labels)


@pytest.mark.parametrize(("max_label", "fraction"), [(2, 1.125), (12, 0.875), (1000, 3.375)])
def test_fraction_that_no_8_bit_scale_explains_is_not_rounded(max_label, fraction):
    values = np.array([[[0, fraction, max_label]]], "f4")
    np.testing.assert_array_equal(
        read_voxels(write_sitk_image(Path("x.mha"), values), "label"), values
    )
