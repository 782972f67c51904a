"""Commands report every invalid case of a dataset or store, and `prepare` repairs a store."""

import json
import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import DATASET_KEY, create_phantom, write_config, write_dataset, write_sitk_image

import pipeline
from pipeline import PipelineError
from pipeline.io.store.conversion import convert_dataset

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def flip_bit(path):
    file_bytes = bytearray(path.read_bytes())
    file_bytes[len(file_bytes) // 2] ^= 1
    path.write_bytes(file_bytes)


def test_prepare_reports_every_invalid_case_and_train_rejects_the_store(tmp_path, cli):
    expected_fragments = {
        "truncated": ("CT.nii.gz", "truncated"),
        "bit_flip": ("CT.nii.gz", "corrupt"),
        "nan": ("CT.nii.gz", "NaN or infinity"),
        "inf": ("CT.nii.gz", "NaN or infinity"),
        "fractional": ("SEG.nii.gz", "fractions such as 0.5"),
        "missing": ("no scan for SEG",),
        "duplicate": ("CT.mha", "CT.nii.gz"),
        "disjoint": ("SEG.nii.gz", "outside every image"),
    }
    dataset_directory = write_dataset(
        tmp_path / "dataset", ["valid", *expected_fragments], ".nii.gz"
    )
    image, labels = create_phantom(0)
    file_bytes = bytearray((dataset_directory / "truncated/CT.nii.gz").read_bytes())
    (dataset_directory / "truncated/CT.nii.gz").write_bytes(file_bytes[:-100])
    file_bytes[5000] ^= 4
    (dataset_directory / "bit_flip/CT.nii.gz").write_bytes(file_bytes)
    for name in ("nan", "inf"):
        voxels = np.where(labels == 1, float(name), image).T
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), dataset_directory / name / "CT.nii.gz")
    write_sitk_image(dataset_directory / "fractional/SEG.nii.gz", labels / 2)
    (dataset_directory / "missing/SEG.nii.gz").unlink()
    write_sitk_image(dataset_directory / "duplicate/CT.mha", image)
    write_sitk_image(dataset_directory / "disjoint/SEG.nii.gz", labels, origin=(0, 0, 500))
    (dataset_directory / "link").symlink_to(tmp_path / "unmounted")
    expected_fragments["link"] = ("broken link",)

    error_message, output = cli("prepare", dataset_directory)
    assert "1 converted, 0 unchanged, 9 failed" in output
    messages_by_case = dict(line.strip().split(": ", 1) for line in error_message.splitlines()[1:])
    for case, fragments in expected_fragments.items():
        assert all(fragment in messages_by_case[case] for fragment in fragments), messages_by_case[
            case
        ]
    assert "bit_flip/zarr.json is missing" in cli("train", "--config", write_config(tmp_path))[0]


@pytest.mark.parametrize(
    "corrupt_case",
    [
        lambda case: flip_bit(case / "CT/0/c.0.0.0.0"),
        lambda case: (case / "SEG/0/c.0.0.0.0").unlink(),
        lambda case: flip_bit(case / "CT/zarr.json"),
        lambda case: (case / "CT/0/zarr.json").write_text("{"),
        lambda case: (case / "zarr.json").write_text(""),
        lambda case: shutil.copy(case.parent / "case0/CT/0/c.0.0.0.0", case / "CT/0"),
        shutil.rmtree,
    ],
)
def test_verify_detects_a_corrupt_case_and_prepare_rewrites_only_that_case(
    tmp_path, store, cli, corrupt_case
):
    corrupt_case(store / "case2")
    error_message, _ = cli("inspect", store, "--verify")
    assert error_message.startswith("Error: 1 case cannot be read")
    assert "case2: " in error_message
    assert convert_dataset(tmp_path / "dataset", store).converted_cases == ["case2"]
    assert cli("inspect", store, "--verify")[0] == 0


@pytest.mark.parametrize("corrupt_file", [flip_bit, Path.unlink, lambda path: path.write_text("")])
def test_prepare_rewrites_corrupt_root_metadata(tmp_path, store, corrupt_file):
    corrupt_file(store / "zarr.json")
    assert convert_dataset(tmp_path / "dataset", store).converted_cases == []
    assert len(pipeline.inspect(store, verify=True).cases) == 4


@pytest.mark.parametrize(
    "name", ["../escaped", "/tmp/escaped", "..", "a/b", "zarr.json", ".partial"]
)
def test_unsafe_case_name_in_dataset_json_is_rejected(tmp_path, name):
    write_sitk_image(tmp_path / "dataset" / "x.mha", create_phantom(0)[0])
    dataset_metadata = {"dataset": {name: {"images": ["x.mha"], "label": "x.mha"}}}
    (tmp_path / "dataset" / "dataset.json").write_text(json.dumps(dataset_metadata))
    with pytest.raises(PipelineError, match="cannot be the name"):
        pipeline.prepare("dataset")
    assert os.listdir(tmp_path) == ["dataset"]


def test_deeply_nested_dataset_json_is_rejected(tmp_path):
    (write_dataset(tmp_path / "dataset", 1) / "dataset.json").write_text("[" * 100_000)
    with pytest.raises(PipelineError, match="not valid JSON"):
        pipeline.prepare("dataset")


def test_case_with_missing_or_nested_scans_is_reported(tmp_path):
    dataset_directory = write_dataset(tmp_path / "dataset")
    shutil.rmtree(dataset_directory / "case1")
    (dataset_directory / "case1").mkdir()
    (dataset_directory / "case2").rename(tmp_path / "nifti")
    (dataset_directory / "case2").mkdir()
    (tmp_path / "nifti").rename(dataset_directory / "case2" / "nifti")
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.dataset_filenames": ["dataset"]})
    error_pattern = r"case1: the directory is empty.*\n.*case2: the scans are nested too deeply"
    with pytest.raises(PipelineError, match=error_pattern):
        pipeline.loader(config_path)


def test_outdated_stored_case_is_rejected_after_the_source_is_deleted(tmp_path, store):
    write_sitk_image(tmp_path / "dataset/case1/SEG.mha", create_phantom(1)[1] / 2)
    with pytest.raises(PipelineError, match="fractions"):
        pipeline.prepare("dataset")
    shutil.rmtree("dataset")
    with pytest.raises(PipelineError, match=r"case1: .*case1 is outdated"):
        pipeline.loader(write_config(tmp_path))


def test_incomplete_download_is_reported(tmp_path, cli):
    image, labels = create_phantom(0)
    for case in ("a", "b"):
        write_sitk_image(tmp_path / f"dataset/imagesTr/{case}_0000.mha", image)
        write_sitk_image(tmp_path / f"dataset/labelsTr/{case}.mha", labels)
    dataset_metadata = {"numTraining": 5, "channel_names": {"0": "CT", "1": "PET"}}
    (tmp_path / "dataset/dataset.json").write_text(json.dumps(dataset_metadata))
    error_message, output = cli("prepare", "dataset")
    assert "a: no scan for image_0001" in error_message
    assert "declares 5 cases, and there are 2" in output
