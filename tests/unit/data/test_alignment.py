"""Tests of the orientation and spacing of the network's input, with SimpleITK as the oracle."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from helpers import (
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    assert_grid_matches_image,
    build_model_overrides,
    collect_samples,
    convert_to_sitk_image,
    create_phantom,
    get_sitk_grid,
    load_checkpoint,
    read_sitk_voxels,
    write_config,
    write_dataset,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError
from pipeline.config.instantiation import ClassResolver
from pipeline.inference.inputs import Preprocessor
from pipeline.io.store.store import Store
from pipeline.models.model_file import load_model
from pipeline.models.network import Network
from pipeline.strategies.ensemble import load_ensemble

CASE_SHAPE = (8, 12, 16)
PATCH_KEY = f"{DATASET_KEY}.Patch"
FULL_CASE_OVERRIDES = {PATCH_KEY: {}, f"{DATASET_KEY}.batch_size": 1, f"{CT_KEY}.transforms": None}
ASYMMETRIC_MODEL_OVERRIDES = build_model_overrides(
    "Conv3d", in_channels=1, out_channels=3, kernel_size=3, padding=1
)
SAGITTAL_DIRECTION = np.array([[0, 0, 1], [1, 0, 0], [0, -1, 0]])  # PIL


def write_cases(orientations, shape=CASE_SHAPE, directions=None, **geometry):
    """Write one phantom in each orientation, and return the images as they are stored."""
    cases = {}
    for index, orientation in enumerate(orientations):
        direction = directions[index] if directions else None
        cases[f"case{index}"] = images = {}
        for group, voxels in zip(("CT", "SEG"), create_phantom(index, shape), strict=True):
            image = convert_to_sitk_image(voxels, direction=direction, **geometry)
            images[group] = sitk.DICOMOrient(image, orientation)
            write_sitk_image(Path(f"dataset/case{index}/{group}.mha"), images[group])
    pipeline.prepare("dataset")
    return cases


def assert_patches_match(config_path, cases, orientations, flip_axes=(), **options):
    """Assert that each patch matches its case, reoriented to the entry in `orientations`."""
    samples = collect_samples(pipeline.loader(config_path, **options))
    assert samples
    for location, tensors in samples:
        orientation = orientations[int(location.case.removeprefix("case"))]
        for group, image in cases[location.case].items():
            voxels = np.flip(read_sitk_voxels(sitk.DICOMOrient(image, orientation)), flip_axes)
            np.testing.assert_array_equal(
                tensors[group].squeeze(), voxels[location.box.slices].squeeze()
            )


@pytest.mark.parametrize(
    ("stored_orientations", "expected_orientation"),
    [
        (["RAS", "LPS", "SRA", "LPS"], "LPS"),
        (["SRA", "SRA"], "SRA"),
        (["RAS", "LPS"], "LPS"),
        (["LPS", "RAS"], "LPS"),
    ],
)
def test_transforms_receive_the_most_frequent_orientation(
    tmp_path, stored_orientations, expected_orientation
):
    flip_overrides = {f"{key}.transforms": {"Flip": {"axes": [2]}} for key in (CT_KEY, SEG_KEY)}
    cases = write_cases(stored_orientations)
    config_path = write_config(tmp_path, FULL_CASE_OVERRIDES | flip_overrides)
    assert_patches_match(config_path, cases, [expected_orientation] * 4, flip_axes=2)


def test_all_members_use_the_same_orientation(tmp_path):
    cases = write_cases(["RAS", "LPS"])
    kfold_overrides = {"strategy": {"strategy_type": "kfold", "n_splits": 2}}
    config_path = write_config(tmp_path, FULL_CASE_OVERRIDES | kfold_overrides)
    for member in range(2):
        assert_patches_match(config_path, cases, ["LPS"] * 2, member=member)
    signature = load_model(pipeline.train(config_path)).signature
    assert signature.dataset.sources["CT"].orientations == ["LPS"]


def test_stored_orientation_is_preserved_without_align_orientations(tmp_path):
    cases = write_cases(stored_orientations := ["RAS", "LPS", "LPS"])
    config_path = write_config(
        tmp_path, FULL_CASE_OVERRIDES | {f"{DATASET_KEY}.align_orientations": False}
    )
    assert_patches_match(config_path, cases, stored_orientations)


@pytest.mark.parametrize(
    ("shape", "patch_size", "sagittal_orientation"),
    [
        ((1, 12, 16), [0, 0, 0], "PIL"),
        (CASE_SHAPE, [1, 0, 0], "PIL"),
        (CASE_SHAPE, [2, 12, 12], "PIL"),
        (CASE_SHAPE, [8, 8, 8], "LPS"),
    ],
)
def test_slice_data_has_one_orientation_per_acquisition_plane(
    tmp_path, shape, patch_size, sagittal_orientation
):
    stored_orientations = ["LPS", "LPS", "LPS", "RAS", "PIL", "PIL", "ASL", "RAS"]
    directions = [None] * 4 + [SAGITTAL_DIRECTION] * 4
    cases = write_cases(stored_orientations, shape, directions, spacing=(1, 1, 5))
    config_path = write_config(
        tmp_path, FULL_CASE_OVERRIDES | {PATCH_KEY: {"patch_size": patch_size}}
    )
    assert_patches_match(config_path, cases, ["LPS"] * 4 + [sagittal_orientation] * 4)


def test_input_on_another_grid_is_aligned_before_its_transforms(tmp_path):
    images = [
        convert_to_sitk_image(create_phantom(seed, (4, 6, 8))[0], spacing=(2, 2, 2))
        for seed in range(3)
    ]
    for index, orientation in enumerate(["SRA", "RAS", "RAS"]):
        write_sitk_image(
            Path(f"dataset/case{index}/PET.mha"), sitk.DICOMOrient(images[index], orientation)
        )
    write_cases(["LPS"] * 3)
    pet_config = {"groups_dest": {"PET": {"transforms": {"Resample": {"like": "CT"}}}}}
    ensemble = load_ensemble(
        write_config(tmp_path, {f"{DATASET_KEY}.groups_src.PET": pet_config}), None
    )
    case = ensemble.create_data_module(ensemble.members[0]).extractors["case0"].case
    assert_grid_matches_image(
        case.get_transform_input("PET", 0).grid, sitk.DICOMOrient(images[0], "RAS")
    )


def test_precomputed_volumes_are_keyed_by_orientation(tmp_path):
    write_cases(["RAS", "LPS", "LPS"])
    chain_overrides = {
        f"{key}.transforms": {"Resample": {"spacing": 2}} for key in (CT_KEY, SEG_KEY)
    }
    config_path = write_config(tmp_path, FULL_CASE_OVERRIDES | chain_overrides)
    expected_samples = [tensors for _, tensors in collect_samples(pipeline.loader(config_path))]
    pipeline.prepare(
        config=write_config(
            tmp_path, chain_overrides | {f"{DATASET_KEY}.align_orientations": False}
        )
    )
    config_path = write_config(tmp_path, FULL_CASE_OVERRIDES | chain_overrides)
    for precomputed_cases in ({"case1", "case2"}, {"case0", "case1", "case2"}):
        volumes = pipeline.inspect(config=config_path).requirements.volumes
        actual_cases = {volume.case_name for volume in volumes if volume.is_precomputed}
        assert actual_cases == precomputed_cases
        actual_samples = [tensors for _, tensors in collect_samples(pipeline.loader(config_path))]
        np.testing.assert_equal(actual_samples, expected_samples)
        pipeline.prepare(config=config_path)


@pytest.mark.parametrize("align_orientations", [True, False])
def test_prediction_does_not_depend_on_the_stored_orientation(tmp_path, align_orientations):
    write_cases(["RAS", "LPS", "LPS"])
    overrides = (
        FULL_CASE_OVERRIDES
        | ASYMMETRIC_MODEL_OVERRIDES
        | {f"{DATASET_KEY}.align_orientations": align_orientations}
    )
    model_path = pipeline.train(write_config(tmp_path, overrides))
    network = torch.nn.Conv3d(1, 3, 3, padding=1)
    network.load_state_dict(load_checkpoint(model_path)["states"][0])
    voxels = create_phantom(9, CASE_SHAPE)[0]
    expected_labels = network(torch.tensor(voxels[None]).float()).argmax(0).numpy()
    for orientation in ("LPS", "RAS", "SRA"):
        path = write_sitk_image(
            Path(f"{orientation}.mha"), sitk.DICOMOrient(convert_to_sitk_image(voxels), orientation)
        )
        prediction = sitk.ReadImage(
            pipeline.predict(path, model_path, "out", cpu=True)[orientation]
        )
        np.testing.assert_array_equal(
            read_sitk_voxels(sitk.DICOMOrient(prediction, "LPS")), expected_labels
        )


def test_model_without_alignment_preserves_the_plane_of_thick_slices(tmp_path):
    cases = write_cases(
        ["LPS", "LPS", "PIL"], directions=[None, None, SAGITTAL_DIRECTION], spacing=(1, 1, 5)
    )
    model_path = pipeline.train(
        write_config(tmp_path, FULL_CASE_OVERRIDES | {f"{DATASET_KEY}.align_orientations": False})
    )
    preprocessor = Preprocessor(load_model(model_path).signature, ClassResolver(tmp_path))
    oriented_volume = preprocessor.orient_input(
        "CT", Store(Path("dataset.zarr")).get_volume("case2", "CT")
    )
    assert_grid_matches_image(oriented_volume.grid, cases["case2"]["CT"])


def train_at_spacing(tmp_path, overrides, spacing=(2, 2, 2), shape=CASE_SHAPE):
    pipeline.prepare(write_dataset(tmp_path / "dataset", 1, shape=shape, spacing=spacing))
    return pipeline.train(write_config(tmp_path, FULL_CASE_OVERRIDES | overrides))


def predict_and_get_spacing(model_path, image):
    """Return the spacing to which a scan is resampled, after checking its prediction's grid."""
    write_sitk_image(Path("new/scan/CT.mha"), image)
    prediction = sitk.ReadImage(pipeline.predict("new", model_path, "out", cpu=True)["scan"])
    assert_grid_matches_image(get_sitk_grid(prediction), image)
    preprocessor = Preprocessor(load_model(model_path).signature, ClassResolver(Path.cwd()))
    volume = Store(pipeline.prepare("new")).get_volume("scan", "CT")
    return preprocessor.get_resampled_spacing({"CT": volume})


def resample_image(image, spacing):
    """Resample linearly about the same center, repeating the edge voxels."""
    index_steps = np.divide(spacing, image.GetSpacing())
    output_size = np.rint(image.GetSize() / index_steps).astype(int)
    start_index = (np.subtract(image.GetSize(), 1) - index_steps * (output_size - 1)) / 2
    origin = image.TransformContinuousIndexToPhysicalPoint(start_index.tolist())
    resample_arguments = sitk.Transform(), sitk.sitkLinear, origin, spacing, image.GetDirection(), 0
    return sitk.Resample(image, output_size.tolist(), *resample_arguments, sitk.sitkFloat32)


@pytest.fixture
def network_inputs(monkeypatch):
    recorded_inputs, compute_outputs = [], Network.compute_outputs

    def record_input(network, tensors, *args):
        recorded_inputs.append(tensors[0].clone())
        return compute_outputs(network, tensors, *args)

    monkeypatch.setattr(Network, "compute_outputs", record_input)
    return recorded_inputs


@pytest.mark.parametrize("spacing", [(10, 10, 10), (2, 2, 6), (1, 1, 1)])
def test_out_of_range_scan_is_resampled_to_the_training_spacing(tmp_path, network_inputs, spacing):
    overrides = {f"{key}.transforms": {"Padding": {"padding": 2}} for key in (CT_KEY, SEG_KEY)}
    model_path = train_at_spacing(tmp_path, overrides)
    image = convert_to_sitk_image(create_phantom(9, (6, 10, 14))[0], spacing=spacing)
    assert predict_and_get_spacing(model_path, sitk.DICOMOrient(image, "SRA")) == [2, 2, 2]
    expected_voxels = read_sitk_voxels(resample_image(image, (2, 2, 2)))
    # A full-volume window is padded to an even extent on axes where the scan's extent is even.
    pad_widths = [(2, 2 + extent % 2) for extent in expected_voxels.shape]
    expected_voxels = np.pad(expected_voxels, pad_widths, constant_values=expected_voxels.min())
    np.testing.assert_allclose(network_inputs[-1][0, 0], expected_voxels, atol=1e-3)


def test_prediction_of_a_resampled_scan_matches_resampling_with_simpleitk(tmp_path):
    model_path = train_at_spacing(tmp_path, ASYMMETRIC_MODEL_OVERRIDES)
    image = convert_to_sitk_image(
        create_phantom(9, CASE_SHAPE)[0], spacing=(6, 6, 6), origin=(3, -4, 5)
    )
    predict_and_get_spacing(model_path, image)
    path = write_sitk_image(Path("resampled.mha"), resample_image(image, (2, 2, 2)))
    expected_labels = read_sitk_voxels(
        pipeline.predict(path, model_path, "expected", cpu=True)["resampled"]
    )
    np.testing.assert_array_equal(
        read_sitk_voxels("out/scan/SEG.mha"), expected_labels[1::3, 1::3, 1::3]
    )


def build_chain_overrides(*transforms):
    return {
        f"{CT_KEY}.transforms": list(transforms),
        f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
    }


def build_2d_model_overrides(extend_slice=0):
    model_overrides = build_model_overrides(
        "Conv2d", in_channels=1 + extend_slice, out_channels=3, kernel_size=1
    )
    return model_overrides | {PATCH_KEY: {"patch_size": [1, 8, 8], "extend_slice": extend_slice}}


@pytest.mark.parametrize(
    ("overrides", "spacing", "expected_spacing"),
    [
        ({}, (2.4, 2, 1.7), None),
        (build_chain_overrides({"Resample": {"spacing": 3}}), (6, 6, 6), None),
        (build_chain_overrides({"Resample": {"shape": [8, 8, 8]}}), (6, 6, 6), None),
        (build_chain_overrides({"Resize": {"spatial_size": [8, 8, 8]}}), (600, 600, 600), None),
        (build_chain_overrides({"Resample": {"spacing": [3, 3, 0]}}), (6, 6, 6), [3, 3, 2]),
        (build_chain_overrides({"Resample": {"shape": [0, 12, 16]}}), (6, 6, 6), [6, 6, 2]),
        (build_chain_overrides({"Permute": {"axes": [2, 0, 1]}}), (2, 2, 6), [2, 2, 2]),
        (build_2d_model_overrides(), (2, 2, 6), None),
        (build_2d_model_overrides(), (6, 6, 6), [2, 2, 6]),
        (build_2d_model_overrides(extend_slice=2), (2, 2, 6), [2, 2, 2]),
    ],
)
def test_only_axes_that_depend_on_the_spacing_are_resampled(
    tmp_path, overrides, spacing, expected_spacing
):
    model_path = train_at_spacing(tmp_path, overrides)
    image = convert_to_sitk_image(create_phantom(9, CASE_SHAPE)[0], spacing=spacing)
    assert predict_and_get_spacing(model_path, image) == expected_spacing


@pytest.mark.parametrize(
    ("training_spacing", "scan_spacing", "expected_spacing"),
    [(1, 0.2, None), (0.2, 1, None), (0.2, 0.6, [0.2, 0.2, 1])],
)
def test_1_mm_is_a_placeholder_in_2d_images(
    tmp_path, training_spacing, scan_spacing, expected_spacing
):
    model_path = train_at_spacing(
        tmp_path, build_2d_model_overrides(), (training_spacing, training_spacing, 1), (1, 12, 16)
    )
    image = convert_to_sitk_image(
        create_phantom(9, (1, 12, 16))[0], spacing=(scan_spacing, scan_spacing, 1)
    )
    assert predict_and_get_spacing(model_path, image) == expected_spacing


@pytest.mark.parametrize(
    ("overrides", "spacing"),
    [({}, 2000), ({}, 0.002), (build_chain_overrides({"Resample": {"spacing": 2}}), 2000)],
)
def test_spacing_in_another_unit_is_rejected(tmp_path, overrides, spacing):
    model_path = train_at_spacing(tmp_path, overrides)
    with pytest.raises(PipelineError, match=rf"spacing of {spacing}x.* model's 2x2x2 mm.*unit"):
        predict_and_get_spacing(
            model_path,
            convert_to_sitk_image(create_phantom(9, CASE_SHAPE)[0], spacing=[spacing] * 3),
        )


def test_resampled_full_volume_window_is_bounded(tmp_path, network_inputs, monkeypatch):
    model_path = train_at_spacing(tmp_path, {})
    monkeypatch.setattr("pipeline.data.alignment.MAX_WINDOW_VOXELS", 20_000)
    predict_and_get_spacing(
        model_path, convert_to_sitk_image(create_phantom(9, CASE_SHAPE)[0], spacing=(8, 8, 8))
    )
    assert network_inputs[-1].shape[2:] == (16, 24, 32)
