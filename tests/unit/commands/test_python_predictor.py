"""Tests that `Predictor` equals the `predict` command for each kind of input."""

import contextlib
import copy
import gc
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from helpers import (
    CT_KEY,
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    SEG_KEY,
    build_model_overrides,
    convert_to_sitk_image,
    create_phantom,
    read_sitk_voxels,
    write_config,
    write_dataset,
    write_dicom_series,
    write_exact_model,
    write_sitk_image,
)
from monai.data import MetaTensor

import pipeline
from pipeline import PipelineError, Predictor
from pipeline.models.model_file import load_model, merge_models, save_model

SHAPE = (11, 18, 23)


def train_ensemble(directory, overrides, channel_count=1):
    """Return a model file with two convolutions, whose random weights predict every label."""
    arguments = {"in_channels": channel_count, "out_channels": 3, "kernel_size": 3, "padding": 1}
    overrides = build_model_overrides("Conv3d", **arguments) | overrides
    with contextlib.chdir(directory):
        pipeline.prepare("dataset")
        model = load_model(pipeline.train(write_config(directory, overrides)))
    generator, (state,) = torch.Generator().manual_seed(0), model.states
    states = [
        {name: torch.randn(tensor.shape, generator=generator) for name, tensor in state.items()}
        for _ in range(2)
    ]
    save_model(directory / "model.pth", merge_models([model] * 2)._replace(states=states))
    return directory / "model.pth"


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """A model that reorients and resamples its input."""
    write_dataset((directory := tmp_path_factory.mktemp("model")) / "dataset", 1)
    transforms = [{"Canonical": {"orientation": "SAL"}}, {"Resample": {"spacing": [1.1, 1.2, 1.4]}}]
    overrides = {
        f"{CT_KEY}.transforms": [*transforms, {"Standardize": {}}],
        f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
    }
    return train_ensemble(directory, overrides)


@pytest.fixture(scope="module")
def predictor(model_path):
    return Predictor(model_path, probabilities=True)


@pytest.fixture
def image():
    """An oblique image whose axes are ordered differently from those of the training case."""
    oblique_image = convert_to_sitk_image(create_phantom(5, SHAPE)[0], **OBLIQUE_GEOMETRY)
    return sitk.DICOMOrient(oblique_image, "PIR")


def run_command(path, model_path, **options):
    """Return the path of the command's prediction."""
    (output_path,) = pipeline.predict(path, model_path, "out", **options).values()
    return output_path


def read_nifti_voxels(image):
    return np.asarray((nibabel.load(image) if isinstance(image, Path) else image).dataobj)


def get_geometry(image):
    return image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection()


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_each_kind_of_input_equals_the_command(tmp_path, model_path, predictor, image):
    path = write_sitk_image(tmp_path / "scan.nii.gz", image)
    expected = read_nifti_voxels(run_command(path, model_path))
    assert set(np.unique(expected)) == {0, 1, 2}

    image = sitk.ReadImage(path)
    for source in (path, str(path), image, {"CT": image}):
        assert_equal(read_sitk_voxels(prediction := predictor.predict(source)).T, expected)
        geometries = (np.concatenate(get_geometry(entry)) for entry in (prediction, image))
        np.testing.assert_allclose(*geometries, atol=1e-5)
    assert get_geometry(prediction) == get_geometry(image)

    nifti_image = nibabel.load(path)
    prediction, affine = predictor.predict(nifti_image), nifti_image.affine
    assert type(prediction) is nibabel.Nifti1Image
    assert_equal(read_nifti_voxels(prediction), expected)
    assert_equal(prediction.affine, affine)

    array = np.ascontiguousarray(nifti_image.dataobj)
    array.flags.writeable = False
    assert_equal(predictor.predict(array, affine=affine), expected)
    assert_equal(predictor.predict({"CT": array.astype(">f8")}, {"CT": affine.tolist()}), expected)
    tensor = torch.tensor(array, dtype=torch.float32, requires_grad=True)
    assert_equal(predictor.predict(tensor, torch.tensor(affine)).numpy(), expected)

    for space, flips in [("RAS", [1, 1, 1, 1]), ("LPS", [-1, -1, 1, 1])]:
        meta_tensor = MetaTensor(tensor[None], affine=torch.tensor(np.diag(flips) @ affine))
        meta_tensor.meta["space"] = space
        prediction = predictor.predict(meta_tensor)
        assert_equal(prediction.numpy(), expected[None])
        assert torch.equal(prediction.affine, meta_tensor.affine)
        assert prediction.meta["space"] == space


@pytest.mark.parametrize(
    "options",
    [
        {"mirror": "zx", "combine": "median", "largest_component": True},
        {"members": [1], "window": [8, 12, 10], "overlap": 0.25, "memory_budget": "1MiB"},
    ],
)
def test_options_and_maps_equal_the_command(tmp_path, model_path, image, options):
    options = options | {"probabilities": True, "uncertainty": ["entropy"]}
    path = write_sitk_image(tmp_path / "scan.mha", image)
    output_path = run_command(path, model_path, **options)
    outputs = Predictor(model_path, **options).predict_with_maps(path)
    assert list(outputs) == ["prediction", "probabilities", "entropy"]
    for output, stem in zip(outputs.values(), ["", "_probabilities", "_entropy"], strict=True):
        assert_equal(
            read_sitk_voxels(output), read_sitk_voxels(output_path.with_stem(f"SEG{stem}"))
        )


def test_nifti_header_is_interpreted_as_in_a_file(tmp_path, model_path, predictor):
    source = nibabel.Nifti1Image(create_phantom(5, SHAPE)[0].T, np.eye(4))
    source.header.set_zooms((1.5, 1.5, 3))  # As in ACDC, the sform contradicts pixdim.
    source.header.set_slope_inter(-0.37, 12.1)
    source.header["cal_max"] = 300
    nibabel.save(copy.deepcopy(source), path := tmp_path / "scan.nii")
    output_path = run_command(path, model_path, probabilities=True)
    expected_paths = [output_path, output_path.with_stem("SEG_probabilities")]
    for image in (source, nibabel.load(path)):
        header_bytes = image.header.binaryblock
        outputs = predictor.predict_with_maps(image).values()
        assert image.header.binaryblock == header_bytes
        for output, expected_path in zip(outputs, expected_paths, strict=True):
            nibabel.save(output, tmp_path / "saved.nii")
            assert_equal(
                read_nifti_voxels(tmp_path / "saved.nii"), read_nifti_voxels(expected_path)
            )
            assert output.header.get_zooms()[:3] == (1.5, 1.5, 3)
            assert output.header["cal_max"] == 0
            assert_equal(output.affine, np.eye(4))


def test_2d_images_equal_the_command(tmp_path, model_path, predictor):
    image = convert_to_sitk_image(create_phantom(5, (1, 18, 23))[0][0])
    image.SetSpacing((0.9, 1.3))
    image.SetDirection((0.8, -0.6, 0.6, 0.8))
    path = write_sitk_image(tmp_path / "slice.nii", image)
    expected = read_nifti_voxels(run_command(path, model_path))
    for source in (path, image):
        outputs = predictor.predict_with_maps(source)
        assert_equal(read_sitk_voxels(outputs["prediction"]).T, expected)
        assert read_sitk_voxels(outputs["probabilities"]).shape == (18, 23, 3)
    assert get_geometry(outputs["probabilities"]) == get_geometry(image)
    nifti_image = nibabel.load(path)
    assert_equal(read_nifti_voxels(predictor.predict(nifti_image)), expected)
    outputs = predictor.predict_with_maps(nifti_image.get_fdata(), nifti_image.affine)
    assert_equal(outputs["prediction"], expected)
    assert outputs["probabilities"].shape == (23, 18, 1, 3)


def test_multichannel_and_label_inputs_are_matched_by_group(tmp_path):
    voxels, labels = create_phantom(0, SHAPE)
    colors = np.stack([voxels // 2 + 20, labels * 50, voxels % 7], -1).astype(np.uint8)
    for name, array in {"photo": colors, "mask": labels.clip(0, 1), "SEG": labels}.items():
        write_sitk_image(tmp_path / "dataset" / "a" / f"{name}.mha", array, **OBLIQUE_GEOMETRY)
    groups = {
        "photo": {"groups_dest": {"photo": {"transforms": "Standardize"}}},
        "mask": {"groups_dest": {"mask": {"is_input": True}}},
        "SEG": {"groups_dest": {"SEG": {"is_input": False}}},
    }
    model_path = train_ensemble(tmp_path, {f"{DATASET_KEY}.groups_src": groups}, channel_count=4)
    expected = read_sitk_voxels(run_command("dataset", model_path))
    predictor = Predictor(model_path, inputs={"mask": "roi"})
    assert predictor.input_groups == ("photo", "mask")

    image = sitk.ReadImage("dataset/a/photo.mha")
    vector_image = nibabel.load(write_sitk_image(tmp_path / "vector.nii", image))
    records = colors.view([(name, "u1") for name in "RGB"])[..., 0].T
    channels = [sitk.VectorIndexSelectionCast(image, index) for index in range(3)]
    mask, affine = labels.T > 0, vector_image.affine
    for source in (image, sitk.JoinSeries(channels)):
        prediction = predictor.predict({"roi": mask, "photo": source}, affine)
        assert_equal(read_sitk_voxels(prediction), expected)
        assert get_geometry(prediction) == get_geometry(image)
    for source in (vector_image, nibabel.Nifti2Image(records, affine)):
        prediction = predictor.predict({"photo": source, "roi": "dataset/a/mask.mha"})
        assert type(prediction) is type(source)
        assert_equal(read_nifti_voxels(prediction), expected.T)
    assert_equal(
        predictor.predict({"photo": colors.swapaxes(0, 2), "roi": mask}, affine), expected.T
    )
    with pytest.raises(PipelineError, match="expected a dict with the keys photo, mask"):
        predictor.predict(image)
    with pytest.raises(PipelineError, match="roi"):
        predictor.predict({"photo": image})


def test_dicom_series_equals_the_command_and_declares_its_modality(tmp_path, model_path, predictor):
    voxels = create_phantom(5, SHAPE)[0]
    path = write_dicom_series(tmp_path / "series", voxels)
    expected = read_sitk_voxels(run_command(path, model_path))
    assert_equal(read_sitk_voxels(predictor.predict(path)), expected)
    (image := convert_to_sitk_image(voxels)).SetMetaData("0008|0060", "MR")
    for source in (image, write_dicom_series(tmp_path / "other", voxels, Modality="MR")):
        with pytest.raises(PipelineError, match="declares MR"):
            predictor.predict(source)
    Predictor(model_path, ignore_modality=True).predict(image)


def create_array_with_nan():
    array = np.zeros((4, 5, 6), np.float32)
    array[1, 2, 3] = np.nan
    return array


@pytest.mark.parametrize(
    ("source", "affine", "message"),
    [
        ([[1, 2]], None, "CT: expected a path, a SimpleITK image, .* got list"),
        (nibabel.AnalyzeImage(np.zeros((4, 4, 4)), np.eye(4)), None, "got AnalyzeImage"),
        ("missing.nii", None, "missing.nii.* is missing"),
        (np.zeros((4, 4, 4)), None, "pass affine="),
        (np.zeros((4, 4, 4)), np.eye(3), "expected a 4x4 matrix"),
        (np.zeros((4, 4, 4)), np.diag([1, 0, 1, 1]), "invalid affine"),
        (np.zeros(4), np.eye(4), "expected 2D or 3D"),
        (np.zeros((4, 4, 4, 2)), np.eye(4), "2 channels; the model expects 1"),
        (np.zeros((4, 4, 4), complex), np.eye(4), "unsupported dtype"),
        (np.ma.masked_all((4, 4, 4)), np.eye(4), "masked values"),
        (create_array_with_nan(), np.eye(4), r"NaN or infinity at z, y, x = \[3, 2, 1\]"),
        (MetaTensor(torch.zeros(4, 4, 4)), None, "axes c, x, y, z"),
        (sitk.Image(4, 4, 4, sitk.sitkInt16), np.eye(4), "applies only to arrays"),
    ],
)
def test_invalid_input_is_rejected(predictor, source, affine, message):
    with pytest.raises(PipelineError, match=message):
        predictor.predict(source, affine)


def test_threads_share_a_predictor(predictor):
    images = [convert_to_sitk_image(create_phantom(seed, SHAPE)[0]) for seed in range(4)]
    expected_predictions = list(map(predictor.predict, images))
    with ThreadPoolExecutor(4) as pool:
        predictions = list(pool.map(predictor.predict, images))
    for prediction, expected in zip(predictions, expected_predictions, strict=True):
        assert_equal(read_sitk_voxels(prediction), read_sitk_voxels(expected))


def test_no_file_is_created_and_no_global_state_changes(monkeypatch, model_path, image):
    def get_state():
        random_state = torch.get_rng_state().tolist()
        return random_state, torch.get_num_threads(), torch.is_grad_enabled(), dict(os.environ)

    monkeypatch.setattr(tempfile, "tempdir", "nonexistent")
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    state, voxels = get_state(), read_sitk_voxels(image)
    Predictor(model_path).predict(image)
    assert get_state() == state
    assert not list(Path().iterdir())
    assert_equal(read_sitk_voxels(image), voxels)


def test_embedded_code_requires_trust_and_is_removed(tmp_path, monkeypatch, store):
    model_path = pipeline.train(write_config(tmp_path, write_exact_model(tmp_path)))
    with pytest.raises(PipelineError, match="trust-code"):
        Predictor(model_path)
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    voxels, labels = create_phantom(0)
    assert_equal(Predictor(model_path, trust_code=True).predict(voxels, np.eye(4)), labels)
    gc.collect()
    assert not list(temporary_directory.iterdir())
