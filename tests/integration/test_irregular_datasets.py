"""Valid datasets with common irregularities pass through prepare, train, predict and evaluate."""

import hashlib
import unicodedata
from pathlib import Path

import ngff_zarr
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    CT_KEY,
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    SEG_KEY,
    collect_patch_locations,
    convert_to_sitk_image,
    create_phantom,
    read_sitk_voxels,
    read_volume,
    write_config,
    write_dataset,
    write_dicom_series,
    write_exact_model,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError
from pipeline.core.geometry import compute_orientation
from pipeline.io.store.store import Store

UNRELATED_FILE_PATHS = (
    ".DS_Store",
    "a b/._CT.mha",
    "a b/Thumbs.db",
    "README.txt",
    "docs/consent.pdf",
    "__MACOSX/a b/._CT.mha",
)


def run_all_commands(directory, overrides=None, class_intensities=(0, 150, 300)):
    """Return the prediction paths and the mean Dice, which is 1 unless a voxel is misaligned."""
    pipeline.prepare("dataset")
    config_path = write_config(
        directory, write_exact_model(directory, class_intensities) | (overrides or {})
    )
    prediction_paths = pipeline.predict(
        "dataset", pipeline.train(config_path), "out", trust_code=True
    )
    return prediction_paths, pipeline.evaluate("out", "dataset", "scores")["trained_on"]["mean"]


def compute_file_fingerprints(dataset_directory):
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest())
        for path in Path(dataset_directory).rglob("*")
        if path.is_file()
    }


def test_read_only_dataset_with_mixed_formats_and_unrelated_files(tmp_path, capsys):
    dataset_directory, accented_name = tmp_path / "dataset", unicodedata.normalize("NFD", "Zoé 1.2")
    extensions_by_case = {"a b": ".MHA", "v1.0": ".NII.GZ", accented_name: ".Nrrd"}
    for seed, (case, extension) in enumerate(extensions_by_case.items()):
        for group, voxels in zip(("CT", "SEG"), create_phantom(seed), strict=True):
            path = dataset_directory / case / f"{group}{extension.lower()}"
            write_sitk_image(path, voxels.astype(np.float32), **OBLIQUE_GEOMETRY)
            path.rename(path.with_name(f"{group}{extension}"))
    image, labels = create_phantom(3)
    series_directory = write_dicom_series(
        dataset_directory / "dicom" / "CT", image, (0, 0, 2.5), "IM{}"
    )
    series_image = sitk.ReadImage(
        sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series_directory))
    )
    (mask := convert_to_sitk_image(labels)).CopyInformation(series_image)
    write_sitk_image(
        dataset_directory / "dicom/SEG.nii.gz", sitk.DICOMOrient(mask, "SAR")
    )  # permuted axes
    for group, voxels in zip(("CT", "SEG"), create_phantom(4), strict=True):
        multiscales = ngff_zarr.to_multiscales(ngff_zarr.to_ngff_image(voxels, list("zyx")), [])
        ngff_zarr.to_ngff_zarr(str(dataset_directory / "zarr" / f"{group}.ome.zarr"), multiscales)
    external_directory = write_dataset(tmp_path / "external", ["linked", "files"], ".nhdr")
    (dataset_directory / "linked").symlink_to(external_directory / "linked")
    (dataset_directory / "files").mkdir()
    for path in (external_directory / "files").iterdir():
        (dataset_directory / "files" / path.name).symlink_to(path)
    for name in UNRELATED_FILE_PATHS:
        (dataset_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (dataset_directory / name).write_bytes(b"\0\5\x16\7")
    fingerprints = compute_file_fingerprints(dataset_directory)
    for directory in (
        dataset_directory,
        *(path for path in dataset_directory.rglob("*") if path.is_dir()),
    ):
        directory.chmod(0o555)

    prediction_paths, mean_dice = run_all_commands(
        tmp_path, {f"{DATASET_KEY}.subset": ["~Zoé 1.2"]}
    )
    assert (mean_dice, compute_file_fingerprints(dataset_directory)) == (1, fingerprints)
    assert "not <case>/<group> scans: docs" in capsys.readouterr().out
    extensions_by_case |= {"dicom": ".mha", "zarr": ".zarr", "linked": ".nrrd", "files": ".nrrd"}
    expected_names = {
        case: f"SEG{extension.lower()}" for case, extension in extensions_by_case.items()
    }
    assert {case: path.name for case, path in prediction_paths.items()} == expected_names
    np.testing.assert_array_equal(read_sitk_voxels(prediction_paths["dicom"]), labels)
    model_path = "Checkpoints/RUN/models/final.pth"
    for index, path in enumerate(
        [dataset_directory / "dicom", series_directory, dataset_directory / "zarr" / "CT.ome.zarr"]
    ):
        assert len(pipeline.predict(path, model_path, f"single{index}", trust_code=True)) == 1


def test_dicom_slices_in_the_case_directory_form_the_image_group(tmp_path):
    image, labels = create_phantom(0)
    write_dicom_series(tmp_path / "dataset" / "a", image, slice_step=(0, 0, 2.5))
    direction = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]], float)
    geometry = {"spacing": (0.9, 0.7, 2.5), "origin": (-20, -20, -20), "direction": direction}
    write_sitk_image(tmp_path / "dataset" / "a" / "mask.mha", labels, **geometry)
    assert Store(pipeline.prepare("dataset")).list_groups("a") == ["image", "mask"]


def test_nonconsecutive_labels_small_cases_empty_labels_and_constant_images(tmp_path):
    dataset_directory = write_dataset(tmp_path / "dataset", ["nonconsecutive"], labels=(1, 2, 3, 5))
    write_dataset(dataset_directory, ["small"], shape=(5, 9, 30), labels=(1, 2, 3, 5))
    write_sitk_image(dataset_directory / "empty" / "CT.mha", np.zeros((20, 20, 20), np.int16))
    write_sitk_image(dataset_directory / "empty" / "SEG.mha", np.zeros((20, 20, 20), np.uint8))
    overrides = {f"{DATASET_KEY}.Patch.sampling": "random", "Trainer.steps_per_epoch": 5}
    assert run_all_commands(tmp_path, overrides, (0, 150, 300, 450, 600))[1] == 1
    for transform in ("Standardize", "Normalize"):
        loader = pipeline.loader(write_config(tmp_path, {f"{CT_KEY}.transforms": transform}))
        assert all(batch["CT"].isfinite().all() for batch in loader)


def test_small_shear_and_rounding_errors_in_affines_are_accepted(tmp_path):
    affine = np.array([[0.8, 1e-3, 0, 5], [0, 0.8, 2e-3, -6], [0, 0, 2, 7], [0, 0, 0, 1]])
    (case_directory := tmp_path / "dataset" / "a").mkdir(parents=True)
    for group, voxels, rounding_error in zip(
        ("CT", "SEG"), create_phantom(0), (0, 2e-5), strict=True
    ):
        image = nibabel.Nifti1Image(voxels.T, affine + rounding_error * (np.arange(4) < 3)[:, None])
        nibabel.save(image, case_directory / f"{group}.nii.gz")
    prediction_paths, mean_dice = run_all_commands(tmp_path)
    assert mean_dice == 1
    np.testing.assert_allclose(nibabel.load(prediction_paths["a"]).affine, affine, atol=1e-6)


def test_groups_on_different_grids_are_stored_unchanged_and_require_resample(tmp_path):
    image, labels = create_phantom(0)
    geometry = {"spacing": (0.5, 1, 1), "origin": (-0.25, 0, 0)}
    write_sitk_image(tmp_path / "dataset/a/CT.mha", image.repeat(2, axis=2), **geometry)
    write_sitk_image(tmp_path / "dataset/a/SEG.mha", labels)
    assert Store(pipeline.prepare("dataset")).get_volume("a", "SEG").grid.shape == labels.shape
    with pytest.raises(PipelineError, match=r"transforms of SEG with `Resample: \{like: CT\}`"):
        pipeline.loader(write_config(tmp_path))
    overrides = {f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}}}
    assert run_all_commands(tmp_path, overrides)[1] == 1


def test_public_scans_on_three_oblique_grids_require_resample(tmp_path, public_data):
    store = Store(pipeline.prepare(public_data / "oblique-brain", tmp_path / "dataset.zarr"))
    reference_group, *other_groups = group_names = store.list_groups(store.cases[0])
    source_groups = {name: {"groups_dest": {name: {}}} for name in group_names}
    with pytest.raises(PipelineError, match="Resample"):
        pipeline.loader(write_config(tmp_path, {f"{DATASET_KEY}.groups_src": source_groups}))
    for name in other_groups:
        source_groups[name]["groups_dest"][name]["transforms"] = {
            "Resample": {"like": reference_group}
        }
    loader = pipeline.loader(write_config(tmp_path, {f"{DATASET_KEY}.groups_src": source_groups}))
    assert len(next(iter(loader))) == 3


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcase1\r\ncase3\r\n",
        '"case1"\n"case3"',
        "case1;;\n;;\ncase3;;\n",
        " case3\t\ncase1\xa0\n\n",
    ],
)
def test_case_lists_and_configs_accept_bom_crlf_and_csv_quoting(tmp_path, store, text):
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.subset": ["case1", "case3"]})
    expected_locations = collect_patch_locations(pipeline.loader(config_path))
    (tmp_path / "list.csv").write_bytes(text.encode())
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.subset": "list.csv"})
    config_path.write_bytes(b"\xef\xbb\xbf" + config_path.read_bytes().replace(b"\n", b"\r\n"))
    assert collect_patch_locations(pipeline.loader(config_path)) == expected_locations


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("case1\n".encode("utf-16"), "Save it as UTF-8"),
        (b"Case ID\ncase1\n", "line 1: .*with no header"),
    ],
)
def test_invalid_case_list_error_names_the_cause(tmp_path, store, content, message):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(PipelineError, match=message):
        pipeline.loader(write_config(tmp_path, {f"{DATASET_KEY}.subset": "list.csv"}))


def test_ngff_zarr_opens_and_validates_the_store(tmp_path):
    dataset_directory = write_dataset(
        tmp_path / "dataset", 1, spacing=(0.5, 0.6, 2), origin=(1, 2, 3)
    )
    store = pipeline.prepare(dataset_directory)
    for group, voxels in zip(("CT", "SEG"), create_phantom(0), strict=True):
        (image,) = ngff_zarr.from_ngff_zarr(str(store / "case0" / group), validate=True).images
        np.testing.assert_array_equal(np.asarray(image.data)[0], voxels)
        assert [image.scale[axis] for axis in "xyz"] == [0.5, 0.6, 2]
        assert [image.translation[axis] for axis in "xyz"] == [1, 2, 3]


def test_case_name_prefixes_are_stripped_and_scaled_nifti_labels_are_restored(tmp_path):
    image, labels = create_phantom(0, labels=(1, 7))
    write_sitk_image(tmp_path / "dataset/B_01/B_01_t1.nii.gz", image)
    mask = nibabel.Nifti1Image(labels.T.astype(float), np.diag([-1, -1, 1, 1]), dtype=np.int16)
    nibabel.save(mask, tmp_path / "dataset/B_01/B_01-seg.nii.gz")
    store = Store(pipeline.prepare("dataset"))
    assert store.list_groups("B_01") == ["seg", "t1"]
    np.testing.assert_array_equal(read_volume(store.get_volume("B_01", "seg"))[0], labels)


def test_ome_zarr_ras_orientation_is_preserved(tmp_path):
    image = ngff_zarr.to_ngff_image(create_phantom(0)[0], list("zyx"))
    image.axes_orientations = ngff_zarr.RAS
    ngff_zarr.to_ngff_zarr("dataset/a/CT.zarr", ngff_zarr.to_multiscales(image, []), "0.5")
    volume = Store(pipeline.prepare("dataset")).get_volume("a", "CT")
    assert compute_orientation(volume.grid) == "RAS"
