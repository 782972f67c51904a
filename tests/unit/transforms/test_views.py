"""Every built-in transform matches NumPy or SimpleITK, and each region equals the full result."""

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    assert_grid_matches_image,
    assert_regions_match,
    convert_to_sitk_image,
    read_channels_first,
    read_sitk_voxels,
    read_volume,
)
from scipy import ndimage

from pipeline import PipelineError, transforms
from pipeline.transforms import views
from pipeline.transforms.views import find_full_volume_view


def create_value_oracle(function):
    """Wrap `function(voxels, labels)`, the NumPy equivalent of a grid-preserving transform."""

    def compute_expected(image, images):
        labels = read_sitk_voxels(images["SEG"])
        voxels = function(read_sitk_voxels(image).astype(np.float64), labels)
        expected_image = sitk.GetImageFromArray(
            voxels.astype(np.float64), isVector=voxels.ndim == 4
        )
        expected_image.CopyInformation(image)
        return expected_image

    return compute_expected


def resample_image(image, reference):
    if image.GetPixelID() == sitk.sitkUInt8:  # The 1e-7 offset makes SimpleITK round half up.
        offset = np.reshape(image.GetDirection(), (3, 3)) @ np.full(3, 1e-7)
        translation = sitk.TranslationTransform(3, offset.tolist())
        return sitk.Resample(image, reference, translation, sitk.sitkNearestNeighbor)
    fill_value = float(read_sitk_voxels(image).min())
    return sitk.Resample(
        image, reference, sitk.Transform(), sitk.sitkLinear, fill_value, sitk.sitkFloat64
    )


def create_rescaling_oracle(size=None, spacing=None):
    def compute_expected(image, _):
        extent = np.multiply(image.GetSize(), image.GetSpacing())
        output_size = size or np.round(extent / spacing).astype(int).tolist()
        output_spacing = np.array(spacing or extent / size)
        direction = np.reshape(image.GetDirection(), (3, 3))
        center_index = [(length - 1) / 2 for length in image.GetSize()]
        center = image.TransformContinuousIndexToPhysicalPoint(center_index)
        origin = center - direction @ (output_spacing * np.subtract(output_size, 1) / 2)
        reference = convert_to_sitk_image(
            np.zeros(output_size[::-1]), output_spacing, origin, direction
        )
        return resample_image(image, reference)

    return compute_expected


def create_like_oracle(group):
    return lambda image, images: resample_image(image, images[group])


def create_crop_oracle(group, margin=0):
    def compute_expected(image, images):
        indices = np.argwhere(read_sitk_voxels(images[group]) > 0)[:, ::-1]
        start, stop = np.maximum(0, indices.min(0) - margin), indices.max(0) + 1 + margin
        return image[tuple(map(slice, start, stop))]

    return compute_expected


def dilate_labels(labels, _):
    return np.where(labels == 0, ndimage.grey_dilation(labels, (3, 5, 1), mode="constant"), labels)


# Each row has the transform's name, its arguments, the groups to test and the oracle.
BUILTIN_TRANSFORMS = [
    (
        "Clip",
        {"min_value": 9, "max_value": "percentile:90"},
        "CT",
        create_value_oracle(lambda voxels, _: voxels.clip(9, max(9, np.percentile(voxels, 90)))),
    ),
    (
        "Clip",
        {"min_value": 999},
        "CT",
        create_value_oracle(lambda voxels, _: np.full_like(voxels, 999)),
    ),
    (
        "Standardize",
        {"mask": "SEG"},
        "CT",
        create_value_oracle(
            lambda voxels, mask: (voxels - voxels[mask > 0].mean()) / voxels[mask > 0].std()
        ),
    ),
    (
        "Normalize",
        {"min_value": 0},
        "CT",
        create_value_oracle(lambda voxels, _: voxels / voxels.max()),
    ),
    (
        "Resample",
        {"spacing": [1.1, 0.7, 3.0]},
        "CT SEG",
        create_rescaling_oracle(spacing=[1.1, 0.7, 3.0]),
    ),
    ("Resample", {"shape": [38, 0, 11]}, "CT SEG", create_rescaling_oracle(size=[11, 26, 38])),
    ("Resample", {"like": "PET"}, "CT SEG", create_like_oracle("PET")),
    ("Resample", {"like": "CT"}, "PET", create_like_oracle("CT")),
    ("Canonical", {}, "CT MR", lambda image, _: sitk.DICOMOrient(image, "RAS")),
    ("Canonical", {"orientation": "ILA"}, "SEG", lambda image, _: sitk.DICOMOrient(image, "ILA")),
    ("Flip", {"axes": [0, 1]}, "CT MR", lambda image, _: image[:, ::-1, ::-1]),
    ("Permute", {"axes": [1, 2, 0]}, "SEG MR", lambda image, _: sitk.PermuteAxes(image, [2, 0, 1])),
    ("Crop", {}, "CT SEG MR", create_crop_oracle("CT")),
    ("Crop", {"mask": "SEG", "margin": 3}, "CT SEG", create_crop_oracle("SEG", 3)),
    (
        "Padding",
        {"padding": [1, 2, 0, 3], "value": -5},
        "CT",
        lambda image, _: sitk.ConstantPad(image, [1, 0, 0], [2, 3, 0], -5),
    ),
    (
        "Padding",
        {"min_shape": [30, 1, 1], "multiple_of": 4},
        "SEG",
        lambda image, _: sitk.ConstantPad(image, [1, 1, 6], [2, 1, 7]),
    ),
    (
        "Mask",
        {"mask": "SEG", "value_outside": -0.5},
        "CT",
        create_value_oracle(lambda voxels, mask: np.where(mask, voxels, -0.5)),
    ),
    (
        "OneHot",
        {"num_classes": 5},
        "SEG",
        create_value_oracle(lambda voxels, _: np.eye(5)[voxels.astype(int)]),
    ),
    (
        "SelectLabel",
        {"labels": [4]},
        "SEG",
        create_value_oracle(lambda voxels, _: voxels * (voxels == 4)),
    ),
    (
        "RemapLabel",
        {"mapping": {1: 4, 4: 300}},
        "SEG",
        create_value_oracle(lambda voxels, _: 4 * (voxels == 1) + 300 * (voxels == 4)),
    ),
    (
        "TensorCast",
        {"dtype": "uint8"},
        "MR",
        create_value_oracle(lambda voxels, _: np.floor(voxels)),
    ),
    ("Dilate", {"dilate": [1, 2, 0]}, "SEG", create_value_oracle(dilate_labels)),
    (
        "Resample",
        {"spacing": 1, "factor": [1.1, 0.7, 3]},
        "CT",
        create_rescaling_oracle(spacing=[1.1, 0.7, 3.0]),
    ),
    ("Coverage", {}, "CT SEG", create_value_oracle(lambda voxels, _: np.ones_like(voxels))),
]


def test_every_builtin_transform_is_tested():
    builtin_names = set(transforms.__all__) - {"Context", "GroupDependencies", "Transform"}
    assert {row[0] for row in BUILTIN_TRANSFORMS} == builtin_names


@pytest.mark.parametrize(("transform_name", "arguments", "groups", "oracle"), BUILTIN_TRANSFORMS)
def test_builtin_transform_streams_and_matches_oracle(
    images, case_factory, transform_name, arguments, groups, oracle
):
    clip_chain = {"Clip": {"max_value": 255}} if transform_name == "TensorCast" else {}
    for group in groups.split():
        view = case_factory({group: clip_chain | {transform_name: arguments}}).get_output(group)
        expected_image = oracle(images[group], images)
        assert find_full_volume_view(view) is None
        assert_grid_matches_image(view.grid, expected_image)
        expected_voxels = read_channels_first(expected_image).clip(
            None, 255 if clip_chain else None
        )
        assert_regions_match(view, expected_voxels)


@pytest.mark.parametrize("seed", range(25))
def test_random_chain_matches_composed_oracles(images, case_factory, monkeypatch, seed):
    monkeypatch.setattr(views, "MAX_SOURCE_VOXELS", 3000)
    rng, transform_names = np.random.default_rng(seed), ("Canonical", "Flip", "Permute", "Padding")
    candidate_rows = [row for row in BUILTIN_TRANSFORMS if row[0] in transform_names]
    chain_rows = [candidate_rows[index] for index in rng.integers(len(candidate_rows) - 1, size=3)]
    percentile_row, resampling_row = BUILTIN_TRANSFORMS[0], BUILTIN_TRANSFORMS[4 + seed % 2 * 2]
    for row in (percentile_row, resampling_row):
        chain_rows.insert(rng.integers(len(chain_rows) + 1), row)
    expected_image = images["CT"]
    for *_, oracle in chain_rows:
        expected_image = oracle(expected_image, images)
    chain = [{transform_name: arguments} for transform_name, arguments, *_ in chain_rows]
    view = case_factory({"CT": chain}).get_output("CT")
    assert_grid_matches_image(view.grid, expected_image)
    assert_regions_match(view, read_channels_first(expected_image))


def test_consecutive_resamplings_interpolate_once(images, case_factory):
    chain = [{"Resample": {"spacing": 3}}, {"Flip": {"axes": [2]}}, {"Resample": {"like": "PET"}}]
    expected_voxels = read_channels_first(resample_image(images["CT"], images["PET"]))
    assert_regions_match(case_factory({"CT": chain}).get_output("CT"), expected_voxels)


def test_padding_preserves_the_depth_of_a_2d_image(case_factory):
    view = case_factory({"T1": {"Padding": {"padding": 2, "multiple_of": 8}}}).get_output("T1")
    assert view.grid.shape == (1, 32, 40)


@pytest.mark.parametrize(
    ("chains", "error_pattern"),
    [
        ({"CT": [{"Clip": {"lazy": True}}, {"Clip": {"min_value": 0}}]}, "no later transform"),
        ({"SEG": {"OneHot": {"num_classes": 5}, "SelectLabel": {"labels": [1]}}}, "before OneHot"),
        ({"SEG": "Standardize"}, "expected an image, got a label map"),
        ({"SEG": {"OneHot": {"num_classes": 3}}}, "num_classes=3, got label 4"),
        ({"CT": {"TensorCast": {"dtype": "uint8"}}}, "uint8 cannot represent 3"),
        ({"CT": {"Standardize": {"lazy": True}}}, "no later transform"),
        ({"CT": {"Resample": {"like": "SEG"}}, "SEG": {"Resample": {"like": "CT"}}}, "on itself"),
    ],
)
def test_invalid_chain_is_rejected(case_factory, chains, error_pattern):
    with pytest.raises(PipelineError, match=error_pattern):
        read_volume(case_factory(chains).get_output(next(iter(chains))))
