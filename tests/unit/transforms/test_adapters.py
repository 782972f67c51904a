"""Adapted transforms produce the same output as a direct call on the full volume."""

import numpy as np
import pytest
import torch
from helpers import (
    CT_KEY,
    assert_regions_match,
    convert_to_sitk_image,
    create_context,
    get_sitk_grid,
    read_channels_first,
    read_sitk_voxels,
    read_volume,
    write_config,
)
from monai import transforms as monai
from monai.data import MetaTensor
from scipy import ndimage
from scipy.spatial.transform import Rotation
from transform_outputs import build_transform

import pipeline
from pipeline import PipelineError
from pipeline.core.volume import ArrayVolume
from pipeline.transforms.adapters.streaming import VIEW_BUILDERS
from pipeline.transforms.views import find_full_volume_view

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
# Each row has the transform's name, its arguments and the groups to test.
STREAMED_TRANSFORMS = [
    (
        "ScaleIntensityRange",
        {"a_min": 0, "a_max": 200, "b_min": -1, "b_max": 1, "clip": True},
        "CT MR",
    ),
    ("ThresholdIntensity", {"threshold": 50, "above": False, "cval": 7}, "CT MR"),
    ("AsDiscrete", {"threshold": 100}, "CT"),
    ("AsDiscrete", {"argmax": True}, "MR"),
    ("AsDiscrete", {"to_onehot": 5}, "SEG"),
    ("MapLabelValue", {"orig_labels": [1, 4], "target_labels": [400, 1]}, "SEG"),
    ("NormalizeIntensity", {}, "CT MR"),
    ("NormalizeIntensity", {"nonzero": True, "channel_wise": True}, "CT MR"),
    ("NormalizeIntensity", {"subtrahend": [3, 4], "channel_wise": True}, "MR"),
    ("NormalizeIntensity", {"subtrahend": 3, "divisor": 2}, "MR"),
    ("ScaleIntensity", {}, "CT MR"),
    ("ScaleIntensity", {"minv": -1, "channel_wise": True}, "MR"),
    ("ScaleIntensity", {"minv": None, "maxv": None, "factor": 0.5}, "CT"),
    (
        "ScaleIntensityRangePercentiles",
        {"lower": 5, "upper": 90, "b_min": 0, "b_max": 1, "clip": True},
        "CT MR",
    ),
    (
        "ScaleIntensityRangePercentiles",
        {"lower": 5, "upper": 90, "b_min": 1, "b_max": 9, "relative": True, "channel_wise": True},
        "MR",
    ),
    ("ClipIntensityPercentiles", {"lower": None, "upper": 80}, "CT MR"),
    (
        "ClipIntensityPercentiles",
        {"lower": 10, "upper": 80, "sharpness_factor": 0.5, "channel_wise": True},
        "MR",
    ),
    ("GaussianSmooth", {"sigma": [0.5, 1.0, 2.2]}, "CT MR"),
    ("GaussianSmooth", {"sigma": [0.5, 1.5]}, "T1"),
    ("Flip", {"spatial_axis": 0}, "CT SEG T1"),
    ("Flip", {}, "MR"),
    ("Orientation", {"axcodes": "SRA"}, "CT SEG"),
    ("Spacing", {"pixdim": [1.2, 0.65, 3.0]}, "CT SEG MR"),
    ("Spacing", {"pixdim": [1.2, 2.0], "mode": "nearest"}, "T1"),
    ("CropForeground", {}, "CT SEG T1"),
    ("CropForeground", {"margin": [7, 0, 1], "k_divisible": 4}, "CT"),
    ("CropForeground", {"margin": 4, "allow_smaller": True}, "CT"),
]
BUFFERED_TRANSFORMS = [
    ("HistogramNormalize", {"num_bins": 16}, "CT"),
    ("MedianSmooth", {"radius": 1}, "CT T1"),
    ("Resize", {"spatial_size": [20, 30, 11]}, "CT SEG"),
    ("Rotate90", {}, "SEG T1"),
    ("SpatialPad", {"spatial_size": [34, 8, 8]}, "SEG"),
    ("Spacing", {"pixdim": 1.7, "diagonal": True}, "CT SEG"),
    ("LabelFilter", {"applied_labels": [4]}, "SEG"),
]


CUSTOM_TRANSFORM_SOURCE = """
import torch
import torch.nn.functional as F

def compute_ranks(image):
    return image.flatten().argsort(stable=True).argsort().reshape(image.shape)

class BoxMean:
    def __init__(self, radius: int):
        self.radius = radius

    def __call__(self, image):
        return F.avg_pool3d(image, 2 * self.radius + 1, 1, self.radius)

class BoxMeanWithHalo(BoxMean):
    halo = 2

def subsample_z(image):
    return image[:, ::2]

def add_noise(image):
    return image + torch.rand(image.shape)

def subtract_mean(image):
    return image - image.mean()

def raise_error(image):
    return image.missing_attribute
"""


@pytest.fixture
def custom_transform_module(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_TRANSFORM_SOURCE)


def to_meta_tensor(image):
    """Convert a SimpleITK image to what MONAI's LoadImage returns."""
    voxels = read_channels_first(image).transpose(0, 3, 2, 1).astype(np.float32)
    affine = torch.tensor(LPS_TO_RAS @ get_sitk_grid(image).affine[:, [2, 1, 0, 3]])
    return MetaTensor(voxels[..., 0] if voxels.shape[3] == 1 else voxels, affine=affine)


def assert_matches_meta_tensor(view, expected_output):
    affine = LPS_TO_RAS @ view.grid.affine[:, [2, 1, 0, 3]]
    np.testing.assert_allclose(affine, expected_output.affine, atol=1e-4)
    voxels = (
        np.asarray(expected_output).reshape(*expected_output.shape[:3], -1).transpose(0, 3, 2, 1)
    )
    assert_regions_match(view, voxels)


def test_every_streamed_monai_transform_is_tested():
    assert {row[0] for row in STREAMED_TRANSFORMS} == set(VIEW_BUILDERS)


@pytest.mark.parametrize("has_keys", [False, True])
@pytest.mark.parametrize(
    ("transform_name", "arguments", "groups"), STREAMED_TRANSFORMS + BUFFERED_TRANSFORMS
)
def test_monai_transform_matches_direct_call(
    images, case_factory, transform_name, arguments, groups, has_keys
):
    for group in groups.split():
        label_mode = {"Spacing": "nearest", "Resize": "nearest-exact"}.get(transform_name)
        overrides = {"mode": label_mode} if label_mode and group == "SEG" else {}
        expected_output = getattr(monai, transform_name)(**arguments | overrides)(
            to_meta_tensor(images[group])
        )
        key_arguments = {"keys": [group]} | (
            {"source_key": group} if transform_name == "CropForeground" else {}
        )
        classpath = f"monai.transforms:{transform_name}{'d' * has_keys}"
        chain = {classpath: arguments | (key_arguments if has_keys else {})}
        view = case_factory({group: chain}).get_output(group)
        is_streamed = find_full_volume_view(view) is None
        assert is_streamed == ((transform_name, arguments, groups) in STREAMED_TRANSFORMS)
        assert_matches_meta_tensor(view, expected_output)


@pytest.mark.parametrize("shape", [(1, 19, 27), (7, 19, 27)])
@pytest.mark.parametrize(
    "arguments", [{"pixdim": [1.5, -1]}, {"pixdim": 1.5, "min_pixdim": 0.6, "max_pixdim": 2.2}]
)
def test_spacing_retains_the_axes_of_an_oblique_image_as_monai_does(shape, arguments):
    direction = Rotation.from_euler("xyz", [25, -20, 12], degrees=True).as_matrix()
    voxels = np.random.default_rng(0).random(shape, np.float32)
    image = convert_to_sitk_image(voxels, spacing=(3, 0.8, 2), direction=direction.ravel())
    volume = ArrayVolume(voxels[None], get_sitk_grid(image), "image")
    view = build_transform("Spacing", arguments).apply(volume, create_context(lambda _: volume))
    assert_matches_meta_tensor(view, monai.Spacing(**arguments)(to_meta_tensor(image)))


def test_chain_with_several_keys_matches_monai_compose(images, case_factory):
    groups = ["CT", "SEG"]
    scaling_arguments = {
        "keys": "CT",
        "a_min": 100,
        "a_max": 300,
        "b_min": 0,
        "b_max": 1,
        "clip": True,
    }
    label_chain = {
        "CropForegroundd": {"keys": groups, "source_key": "CT"},
        "Orientationd": {"keys": groups, "axcodes": "RAS"},
        "Spacingd": {"keys": groups, "pixdim": [1.5, 1.5, 2.0], "mode": ["bilinear", "nearest"]},
    }
    image_chain = {"ScaleIntensityRanged": scaling_arguments} | label_chain
    monai_compose = monai.Compose(
        [
            getattr(monai, transform_name)(**image_chain[transform_name])
            for transform_name in image_chain
        ]
    )
    expected_output = monai_compose({group: to_meta_tensor(images[group]) for group in groups})
    case = case_factory({"CT": image_chain, "SEG": label_chain})
    for group in groups:
        assert_matches_meta_tensor(case.get_output(group), expected_output[group])


def test_monai_orientation_emits_no_deprecation_warning(tmp_path, store, recwarn):
    chain = {"monai.transforms:Orientationd": {"keys": "CT", "axcodes": "LPS"}}
    batch = next(iter(pipeline.loader(write_config(tmp_path, {f"{CT_KEY}.transforms": chain}))))
    assert batch["CT"].shape == (2, 1, 16, 16, 16)
    assert [warning for warning in recwarn if warning.category is FutureWarning] == []


def test_user_function_without_halo_is_buffered(images, case_factory, custom_transform_module):
    view = case_factory({"CT": ["custom:compute_ranks", "Normalize"]}).get_output("CT")
    voxels = read_channels_first(images["CT"])
    ranks = voxels.argsort(axis=None, stable=True).argsort()
    assert find_full_volume_view(view).transform_name == "compute_ranks"
    assert_regions_match(view, (2 * ranks / ranks.max() - 1).reshape(voxels.shape))


@pytest.mark.parametrize(
    "chain",
    [{"custom:BoxMean": {"radius": 2, "halo": 2}}, {"custom:BoxMeanWithHalo": {"radius": 2}}],
)
def test_user_transform_with_halo_is_streamed(images, case_factory, custom_transform_module, chain):
    view = case_factory({"CT": chain}).get_output("CT")
    assert find_full_volume_view(view) is None
    voxels = read_sitk_voxels(images["CT"]).astype(float)
    assert_regions_match(view, ndimage.uniform_filter(voxels, 5, mode="constant")[None])


@pytest.mark.parametrize(
    ("chains", "error_pattern"),
    [
        ({"CT": {"custom:BoxMean": {"radius": 2, "halo": 1}}}, "Increase `halo`"),
        ({"CT": {"custom:subtract_mean": {"halo": 0}}}, "Increase `halo`"),
        ({"CT": {"custom:subtract_mean": {"halo": 1.5}}}, "non-negative integers, got 1.5"),
        ({"CT": {"custom:subtract_mean": {"halo": [1, -1, 1]}}}, "non-negative integers"),
        ({"CT": {"custom:subtract_mean": {"halo": [1, 1]}}}, "expected one or three"),
        ({"CT": {"custom:BoxMean": {"raduis": 2}}}, "Did you mean 'radius'"),
        ({"CT": "custom:subsample_z"}, "without updating the affine"),
        ({"CT": "custom:add_noise"}, "belongs under `augmentations`"),
        ({"CT": "custom:raise_error"}, r"raise_error failed: AttributeError.*custom\.py"),
        ({"CT": "RandFlip"}, "belongs under `augmentations`"),
        ({"CT": {"Flipd": {"keys": ["SEG"]}}}, "chain of CT, not of SEG"),
        ({"CT": {"Flipd": {"keys": ["CT", "SEG"]}}, "SEG": None}, "SEG would not be changed"),
        ({"CT": "EnsureChannelFirstd"}, "remove EnsureChannelFirstd"),
        ({"SEG": "custom:subtract_mean"}, "failed|fractions"),
    ],
)
def test_invalid_adapted_transform_is_rejected(
    case_factory, custom_transform_module, chains, error_pattern
):
    with pytest.raises(PipelineError, match=error_pattern):
        read_volume(case_factory(chains).get_output(next(iter(chains))))
