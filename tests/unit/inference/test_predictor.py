"""Tests that a prediction has the voxels and the geometry of its source scan."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    CT_KEY,
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    SEG_KEY,
    assert_grid_matches_image,
    build_model_overrides,
    create_phantom,
    get_sitk_grid,
    read_sitk_voxels,
    write_config,
    write_dataset,
    write_exact_model,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError

UPSAMPLING_CONFIG = {"Resample": {"spacing": [0.4, 0.65, 1.05]}}


@pytest.mark.parametrize("extension", [".mha", ".nii.gz", ".nii"])
@pytest.mark.parametrize("patch_size", [[16, 16, 16], [32, 8, 40], [1, 16, 16]])
def test_oblique_phantom_is_reproduced_from_the_model_file_only(tmp_path, extension, patch_size):
    dataset_path = write_dataset(
        tmp_path / "dataset", 2, extension, (13, 22, 35), (3, 200), **OBLIQUE_GEOMETRY
    )
    pipeline.prepare(dataset_path)
    overrides = write_exact_model(tmp_path) | {f"{DATASET_KEY}.Patch.patch_size": patch_size}
    shutil.move(pipeline.train(write_config(tmp_path, overrides)), "final.pth")
    for directory in ("dataset.zarr", "Checkpoints"):
        shutil.rmtree(directory)
    (tmp_path / "exact.py").unlink()
    reference = sitk.ReadImage(reference_path := dataset_path / "case1" / f"SEG{extension}")
    reference_path.unlink()

    prediction_paths = pipeline.predict(
        dataset_path, "final.pth", tmp_path / "out", trust_code=True
    )
    assert prediction_paths["case1"] == tmp_path / "out" / "case1" / f"SEG{extension}"
    prediction = sitk.ReadImage(prediction_paths["case1"])
    predicted_labels, expected_labels = read_sitk_voxels(prediction), read_sitk_voxels(reference)
    np.testing.assert_array_equal(predicted_labels, expected_labels, strict=True)
    assert_grid_matches_image(get_sitk_grid(prediction), reference, tolerance=1e-5)


@pytest.mark.parametrize(
    ("transforms", "is_exact"),
    [
        ([{"Canonical": {"orientation": "SAL"}}, {"Padding": {"padding": 3}}], True),
        ([{"Crop": {"threshold": 75}}, {"Flip": {"axes": [1]}}], True),
        ([{"Orientation": {"axcodes": "IRP"}}, {"Rotate90": {}}], True),
        (
            [
                {"Permute": {"axes": [2, 0, 1]}},
                UPSAMPLING_CONFIG,
                {"Crop": {"threshold": 75, "margin": 2}},
            ],
            False,
        ),
    ],
)
@pytest.mark.parametrize("memory_budget", ["1GiB", "700KiB"])
def test_spatial_transforms_are_inverted(tmp_path, transforms, is_exact, memory_budget):
    dataset_path = write_dataset(tmp_path / "dataset", 1, labels=(7,), **OBLIQUE_GEOMETRY)
    pipeline.prepare(dataset_path)
    overrides = write_exact_model(tmp_path, (0, 150)) | {
        f"{CT_KEY}.transforms": transforms,
        f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
    }
    model_path = pipeline.train(write_config(tmp_path, overrides))
    prediction_paths = pipeline.predict(
        dataset_path, model_path, "out", trust_code=True, memory_budget=memory_budget
    )
    prediction, reference = (
        sitk.ReadImage(prediction_paths["case0"]),
        sitk.ReadImage(dataset_path / "case0/SEG.mha"),
    )
    assert_grid_matches_image(get_sitk_grid(prediction), reference)
    mismatch_count = (read_sitk_voxels(prediction) != read_sitk_voxels(reference)).sum()
    assert mismatch_count <= (0 if is_exact else 8)  # Interpolation may round the corners of a box.


def test_2_5d_model_applies_patch_transforms(tmp_path, store):
    overrides = write_exact_model(tmp_path, (0, 1, 2)) | {
        f"{DATASET_KEY}.Patch": {"patch_size": [1, 16, 16], "extend_slice": 1},
        f"{CT_KEY}.patch_transforms": {"Standardize": {"mean": 0, "std": 150}},
    }
    model_path = pipeline.train(write_config(tmp_path, overrides))
    prediction_paths = pipeline.predict("dataset/case2", model_path, "out", trust_code=True)
    np.testing.assert_array_equal(read_sitk_voxels(prediction_paths["case2"]), create_phantom(2)[1])


def test_scan_is_reoriented_to_the_training_orientation(tmp_path, store):
    conv_arguments = {"in_channels": 1, "out_channels": 3, "kernel_size": 3, "padding": 1}
    model_path = pipeline.train(
        write_config(tmp_path, build_model_overrides("Conv3d", **conv_arguments))
    )
    expected_labels = read_sitk_voxels(
        pipeline.predict("dataset/case0/CT.mha", model_path, "out")["case0"]
    )
    image = sitk.DICOMOrient(sitk.ReadImage("dataset/case0/CT.mha"), "SRA")
    path = write_sitk_image(tmp_path / "sra.mha", image)
    prediction = sitk.ReadImage(pipeline.predict(path, model_path, "out")["sra"])
    assert_grid_matches_image(get_sitk_grid(prediction), image)
    np.testing.assert_array_equal(
        read_sitk_voxels(sitk.DICOMOrient(prediction, "LPS")), expected_labels
    )


def test_numbered_input_files_are_matched_by_channel_number(tmp_path):
    image, labels = create_phantom(0)
    write_sitk_image(tmp_path / "dataset" / "imagesTr" / "a_0000.mha", image * 0)
    write_sitk_image(tmp_path / "dataset" / "imagesTr" / "a_0001.mha", image)
    write_sitk_image(tmp_path / "dataset" / "labelsTr" / "a.mha", labels)
    pipeline.prepare(tmp_path / "dataset")
    group_configs = {
        name: {"groups_dest": {name: {"is_input": name != "label"}}}
        for name in ("image_0001", "image_0000", "label")
    }
    overrides = write_exact_model(tmp_path) | {f"{DATASET_KEY}.groups_src": group_configs}
    model_path = pipeline.train(write_config(tmp_path, overrides))
    prediction_paths = pipeline.predict("dataset/imagesTr", model_path, "out", trust_code=True)
    np.testing.assert_array_equal(read_sitk_voxels(prediction_paths["a"]), labels)


def test_full_volume_transform_that_exceeds_the_budget_is_rejected(tmp_path, store):
    source_code = "def subtract_mean(image):\n    return image - image.float().mean()\n"
    (tmp_path / "custom.py").write_text(source_code)
    overrides = {f"{CT_KEY}.transforms": "custom:subtract_mean"}
    model_path = pipeline.train(write_config(tmp_path, overrides))
    with pytest.raises(PipelineError, match="needs the full volume"):
        pipeline.predict("dataset", model_path, "out", memory_budget="50KiB", trust_code=True)
