"""The chains for nnU-Net's plans, against full-volume references from NumPy and SciPy."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    assert_identical,
    build_model_overrides,
    load_member_weights,
    read_channels_first,
    read_volume,
    train_and_load_weights,
    write_config,
    write_dataset,
    write_sitk_image,
)
from resizing_helpers import find_thick_axis, resize_channels
from scipy import ndimage, special

import pipeline
from pipeline import PipelineError
from pipeline.config.dataset_schema import SourceGroupConfig
from pipeline.config.instantiation import ClassResolver
from pipeline.core.geometry import Grid, build_affine
from pipeline.core.volume import ArrayVolume
from pipeline.data.case import Case
from pipeline.data.chains import build_chains
from pipeline.exchange.nnunet.transforms import create_transforms
from pipeline.inference import ensembling

PROPERTIES = {"mean": 90, "std": 40, "percentile_00_5": 20, "percentile_99_5": 200}
NORMALIZERS = {
    "CTNormalization": lambda voxels: (voxels.clip(20, 200) - 90) / 40,
    "ZScoreNormalization": lambda voxels: (voxels - voxels.mean()) / voxels.std(),
    "RescaleTo01Normalization": lambda voxels: (voxels - voxels.min()) / np.ptp(voxels),
    "RGBTo01Normalization": lambda voxels: voxels / 255,
    "NoNormalization": lambda voxels: voxels,
}


def translate_plans(channels_by_group, axes=(0, 1, 2), scheme="CTNormalization", **overrides):
    plans = {
        "transpose_forward": axes,
        "foreground_intensity_properties_per_channel": dict.fromkeys("012", PROPERTIES),
    }
    configuration = {
        "spacing": [2, 1.5, 1.25],
        "normalization_schemes": [scheme] * 3,
        "use_mask_for_norm": [False] * 3,
        "resampling_fn_data": "resample_data_or_seg_to_shape",
        "resampling_fn_data_kwargs": {"order": 3, "force_separate_z": None},
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities_kwargs": {"order": 1, "force_separate_z": None},
    }
    return create_transforms(plans, configuration | overrides, channels_by_group, "SEG")


def create_scan(shape, channel_count=1):
    """Return noise of `shape` with a hole of zeros, inside a border of zeros."""
    voxels = np.random.default_rng(0).integers(1, 256, (channel_count, *shape), np.uint8)
    voxels[:, 2:4, 3:6, 3:6] = voxels[:, :, :2, :2] = 0
    return np.pad(voxels, ((0, 0), (1, 2), (3, 0), (2, 4)))


def resample_to_spacing(voxels, spacing, target_spacing, order=3):
    shape = np.rint(np.divide(spacing, target_spacing) * voxels.shape[1:]).astype(int)
    return resize_channels(voxels, shape, order, find_thick_axis([spacing, target_spacing]))


@pytest.mark.parametrize(
    ("scheme", "uses_mask"),
    [*((scheme, False) for scheme in NORMALIZERS), ("ZScoreNormalization", True)],
)
@pytest.mark.parametrize("target_spacing", [[2, 1.5, 1.25], [0.75, 1.5]])
def test_inputs_and_target_match_the_reference(scheme, uses_mask, target_spacing):
    voxels = create_scan((7, 12, 13), channel_count=3)
    grid = Grid(voxels.shape[1:], build_affine(np.diag([1, 4, 1])))
    volumes = {
        "T1": ArrayVolume(voxels[:1], grid, "image"),
        "DWI": ArrayVolume(voxels[1:], grid, "image"),
        "SEG": ArrayVolume(voxels[:1] % 3, grid, "label"),
    }
    options = {"spacing": target_spacing, "use_mask_for_norm": [uses_mask] * 3}
    transforms = translate_plans({"T1": [0], "DWI": [1, 2]}, (1, 2, 0), scheme, **options)
    configs = {
        group: SourceGroupConfig(groups_dest={group: {"transforms": entries}})
        for group, entries in transforms.items()
    }
    case = Case("a", build_chains(configs, ClassResolver(Path.cwd())), volumes.__getitem__, 1 << 30)

    voxels = voxels[:, 1:-2, 3:, 2:-4].transpose(0, 2, 3, 1)
    is_inside = ndimage.binary_fill_holes(voxels.any(axis=0)) | (not uses_mask)
    normalized = np.zeros(voxels.shape)
    normalized[:, is_inside] = list(map(NORMALIZERS[scheme], voxels[:, is_inside].astype(float)))
    spacings = (4, 1, 1), [4, *target_spacing][-3:]
    inputs = np.concatenate([read_volume(case.get_output(group)) for group in ("T1", "DWI")])
    expected = resample_to_spacing(normalized, *spacings)
    np.testing.assert_allclose(inputs, expected, atol=1e-6 * np.ptp(expected))
    expected_labels = resample_to_spacing(voxels[:1] % 3, *spacings, order=0)
    np.testing.assert_array_equal(read_volume(case.get_output("SEG")), expected_labels)


def test_model_trains_with_the_chains_and_its_logits_return_to_the_scan(tmp_path, monkeypatch):
    pipeline.prepare(write_dataset(tmp_path / "dataset", 1, shape=(8, 12, 16), spacing=(1, 1, 5)))
    target_spacing, axes = [1.25, 4.5, 1], (2, 0, 1)
    transforms = translate_plans({"CT": [0]}, axes, spacing=target_spacing)
    overrides = build_model_overrides("Conv3d", in_channels=1, out_channels=3, kernel_size=1) | {
        f"{CT_KEY}.transforms": transforms["CT"],
        f"{SEG_KEY}.transforms": transforms["SEG"],
        f"{DATASET_KEY}.Patch": {"patch_size": [8, 8, 8]},
    }
    model_path = pipeline.train(write_config(tmp_path, overrides), cpu=1)
    weights, biases = (
        tensor.numpy().reshape(-1, 1, 1, 1) for tensor in load_member_weights(model_path).values()
    )
    monkeypatch.setattr(ensembling, "BLOCK_BYTES", 150_000)
    # The scans: ties between slices, two resampled slices, isotropic, and thick on another axis.
    for index, (length, spacing) in enumerate(
        [(10, (9, 0.75, 1)), (7, (1, 2, 2)), (21, (1, 1, 1)), (9, (1, 4, 1))]
    ):
        scan = create_scan((length, 12, 13))
        write_sitk_image(Path(f"scan{index}.mha"), scan[0], spacing=spacing[::-1])
        options = {"cpu": True, "uncertainty": ["probabilities"]}
        paths = pipeline.predict(f"scan{index}.mha", model_path, f"out{index}", **options)

        crop = np.s_[:, 1:-2, 3:, 2:-4]
        voxels = NORMALIZERS["CTNormalization"](scan[crop].astype(float)).transpose(0, 3, 1, 2)
        spacings = np.take(spacing, axes), target_spacing
        logits = weights * resample_to_spacing(voxels, *spacings) + biases
        logits = resize_channels(logits, voxels.shape[1:], 1, find_thick_axis(spacings[::-1]))
        expected = np.zeros((3, *scan.shape[1:]))
        expected[0], expected[crop] = 1, special.softmax(logits, 0).transpose(0, 2, 3, 1)
        (probability_path,) = Path(f"out{index}").rglob("*probabilities*")
        probabilities = read_channels_first(sitk.ReadImage(probability_path))
        np.testing.assert_allclose(probabilities, expected, atol=1e-3)
        labels = read_channels_first(sitk.ReadImage(paths[f"scan{index}"]))[0]
        assert (labels != expected.argmax(0)).sum() <= 1


def test_precomputed_volumes_give_the_same_weights(tmp_path):
    pipeline.prepare(write_dataset(tmp_path / "dataset", 1, shape=(8, 12, 16), spacing=(1, 1, 5)))
    options = {"scheme": "ZScoreNormalization", "use_mask_for_norm": [True]}
    transforms = translate_plans({"CT": [0]}, **options)
    overrides = {
        f"{CT_KEY}.transforms": transforms["CT"],
        f"{SEG_KEY}.transforms": transforms["SEG"],
    }
    expected = train_and_load_weights(tmp_path, overrides)
    pipeline.prepare("dataset", config=write_config(tmp_path, overrides))
    assert list(Path("dataset.zarr/case0").glob("CT@*"))
    assert_identical(train_and_load_weights(tmp_path, overrides), expected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, {"anisotropy_threshold": 3, "thick_axis_interpolation": "nearest-exact"}),
        ({"force_separate_z": False, "memefficient_seg_resampling": False}, {}),
        (
            {"force_separate_z": True, "aniso_axis_mode": "linear"},
            {"anisotropy_threshold": 0, "thick_axis_interpolation": "linear"},
        ),
    ],
)
def test_torch_resampling_is_linear(arguments, expected):
    overrides = {}
    for key in ("resampling_fn_data", "resampling_fn_probabilities"):
        overrides |= {key: "resample_torch_fornnunet", f"{key}_kwargs": arguments}
    options = {"spacing": [1.25, 1.5, 2], "align": "edges", "interpolation": "linear"} | expected
    assert translate_plans({"CT": [0]}, **overrides)["CT"][-1] == {"Resample": options}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"preprocessor_name": "Custom"}, "preprocessor_name 'Custom'"),
        ({"scheme": "Custom"}, "normalization scheme 'Custom'"),
        ({"normalization_schemes": list(NORMALIZERS)}, r"channels \[0, 1\] are in one file"),
        ({"resampling_fn_data": "no_resampling_hack"}, "resampling_fn_data 'no_resampling_hack'"),
        ({"resampling_fn_data_kwargs": {"order": 2}}, "order=2 is not supported"),
        ({"resampling_fn_data_kwargs": {"sigma": 2}}, "sigma=2 is not supported"),
        ({"resampling_fn_probabilities_kwargs": {"order": 3}}, "probabilities must be linear"),
    ],
)
def test_unsupported_plans_are_rejected_by_name(overrides, message):
    with pytest.raises(PipelineError, match=message):
        translate_plans({"CT": [0, 1]}, **overrides)
