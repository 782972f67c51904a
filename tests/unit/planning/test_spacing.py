"""The planned orientation, crop and spacing."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import create_phantom, load_checkpoint, read_sitk_voxels, write_sitk_image
from planning_helpers import (
    FULL_VOLUME_OVERRIDES,
    ONE_DAY_GPU_OPTIONS,
    create_cases,
    get_augmentations,
    get_transforms,
    plan_config,
    train_planned_config,
)

import pipeline
from pipeline import PipelineError

pytestmark = pytest.mark.usefixtures("fixed_hardware")


def test_thick_slices_are_detected_along_any_axis():
    cases = create_cases(shape=(64, 64, 8), spacing=(6, 0.8, 0.8))
    trainer_config = plan_config(cases, **ONE_DAY_GPU_OPTIONS)
    spacing = get_transforms(trainer_config, "CT")["Resample"]["spacing"]
    assert spacing == ["percentile:10", "median", "median"]
    assert trainer_config["Model"]["DynUNet"]["kernel_size"][0] == [3, 3, 1]
    assert get_augmentations(trainer_config)["Rotate"]["degrees"] == [0, 0, 30]


@pytest.mark.parametrize("slice_axis", [0, 1, 2])
def test_short_run_segments_thick_slices_in_2d_without_interpolating_them(slice_axis):
    shape, cases = np.roll([16, 48, 48], slice_axis), []
    for slice_spacing in (5, 6, 9):
        spacing = np.roll([slice_spacing, 1.0, 1.0], slice_axis)[::-1].tolist()
        cases += create_cases(len(cases) + 1, tuple(shape), spacing=spacing)[-1:]
    trainer_config = plan_config(cases)
    patch_shape = trainer_config["Dataset"]["Patch"]["patch_size"]
    assert np.flatnonzero(np.equal(patch_shape, 1)).tolist() == [slice_axis]
    assert np.flatnonzero(get_augmentations(trainer_config)["Rotate"]["degrees"]) == [slice_axis]
    overrides = {"Trainer.Dataset.validation": None, "Trainer.Dataset.batch_size": 1}
    batches = pipeline.loader("Config.yml", FULL_VOLUME_OVERRIDES | overrides)
    assert [batch["CT"].shape[2 + slice_axis] for batch in batches] == [16] * 3
    model_path = train_planned_config()
    assert load_checkpoint(model_path)["signature"]["model"]["arguments"]["spatial_dims"] == 2
    output_paths = pipeline.predict("dataset", model_path, "predictions", cases=["case2"])
    assert read_sitk_voxels(output_paths["case2"]).shape == tuple(shape)


def test_2d_model_warns_about_a_scan_from_another_plane(caplog):
    plan_config(create_cases(4, (16, 48, 48), spacing=(1, 1, 5)))
    model_path = train_planned_config()
    assert "another plane" not in caplog.text
    image = np.zeros((48, 10, 48), np.int16)
    scan_path = write_sitk_image(Path("coronal/CT.mha"), image, spacing=(1, 5, 1))
    pipeline.predict(scan_path, model_path, "predictions")
    assert "another plane" in caplog.text


def test_thick_slices_in_several_planes_get_a_3d_network():
    cases = create_cases(4, (16, 48, 48), spacing=(1, 1, 5))
    cases += create_cases(1, (48, 16, 48), spacing=(1, 5, 1))
    assert 1 not in plan_config(cases)["Dataset"]["Patch"]["patch_size"]


def test_shapes_are_measured_after_reorientation():
    cases = create_cases(5, (16, 40, 40), spacing=(1, 1, 4))
    for case in cases[3:]:
        for group_name, (voxels, geometry) in case.items():
            path = write_sitk_image(Path("temporary.mha"), voxels, **geometry)
            case[group_name] = sitk.DICOMOrient(sitk.ReadImage(path), "SRA")
    trainer_config = plan_config(cases, **ONE_DAY_GPU_OPTIONS)
    assert get_transforms(trainer_config, "CT")["Canonical"] == {"orientation": "LPS"}
    assert "16x40x40 voxels" in Path("Config.yml").read_text()
    overrides = FULL_VOLUME_OVERRIDES | {"Trainer.Dataset.validation": None}
    batches = pipeline.loader("Config.yml", overrides)
    assert {batch["CT"].shape[2:] for batch in batches} == {(16, 40, 40)}


@pytest.mark.parametrize("shape", [(48, 40), (40, 1, 48)])
def test_2d_network_is_planned_for_2d_data(shape):
    cases = [
        {group_name: voxels[10].reshape(shape) for group_name, (voxels, _) in case.items()}
        for case in create_cases(6, (20, 48, 40))
    ]
    patch_shape = plan_config(cases)["Dataset"]["Patch"]["patch_size"]
    assert [extent == 1 for extent in patch_shape] == [extent == 1 for extent in (1, *shape)[-3:]]
    signature = load_checkpoint(train_planned_config())["signature"]
    assert signature["model"]["arguments"]["spatial_dims"] == 2


def test_slices_along_different_axes_are_rejected():
    with pytest.raises(PipelineError, match="slices along different axes"):
        plan_config(create_cases(2, (1, 32, 32)) + create_cases(2, (32, 1, 32)))


@pytest.mark.parametrize(("label_z", "should_crop"), [(12, True), (0, False)])
def test_constant_border_is_cropped_unless_it_contains_a_label(label_z, should_crop):
    cases, body_mask = [], np.pad(np.ones((20, 24, 28)), 10)
    for seed in range(3):
        image, label_map = (np.pad(voxels, 10) for voxels in create_phantom(seed))
        label_map[label_z, 15, 15] = 1
        cases.append({"MR": np.where(body_mask, image + 50.0, 0), "SEG": label_map})
    assert ("Crop" in get_transforms(plan_config(cases), "MR")) == should_crop
    assert ("20x24x28 voxels" in Path("Config.yml").read_text()) == should_crop


LARGE_CUBE, SMALL_CUBE = np.s_[:60, :60, :60], np.s_[:3, :3, :3]
SINGLE_PLANE, SPARSE_LATTICE = np.s_[40], np.s_[::4, ::4, ::4]


@pytest.mark.parametrize(
    ("label_regions", "should_downsample"),
    [
        ([LARGE_CUBE] * 2, True),
        ([LARGE_CUBE, LARGE_CUBE, SMALL_CUBE], False),
        ([SINGLE_PLANE], False),
        ([SPARSE_LATTICE], False),
    ],
)
def test_short_run_downsamples_unless_a_label_is_narrow(label_regions, should_downsample):
    cases, shape = [], (96, 96, 96)
    for seed, region in enumerate(label_regions):
        cases.append({"CT": create_phantom(seed, shape)[0], "SEG": np.zeros(shape, "u1")})
        cases[-1]["SEG"][region] = 1
    assert ("factor" in get_transforms(plan_config(cases), "CT")["Resample"]) == should_downsample
    if should_downsample:
        output_paths = pipeline.predict(
            "dataset", train_planned_config(), "predictions", cases=["case0"]
        )
        assert read_sitk_voxels(output_paths["case0"]).shape == shape
    assert "factor" not in get_transforms(plan_config(**ONE_DAY_GPU_OPTIONS), "CT")["Resample"]
