"""`prepare` converts only changed cases, assigns roles, and deletes no data without -y."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    create_phantom,
    read_sitk_voxels,
    read_volume,
    write_config,
    write_dataset,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError
from pipeline.io.files import lock_directory
from pipeline.io.store import conversion
from pipeline.io.store.conversion import convert_dataset
from pipeline.io.store.store import Store
from pipeline.io.store.writer import write_stored_volume


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_stored_voxels(store_path, case, group):
    return read_volume(Store(store_path).get_volume(case, group))[0]


def read_roles(store_path):
    store = Store(store_path)
    return {group: volume.role for group, volume in store.get_volumes(store.cases[0]).items()}


def flip_scan_preserving_mtime(path):
    """Reverse the z axis of a scan, without changing its size or its modification time."""
    original_stat = path.stat()
    write_sitk_image(path, read_sitk_voxels(path)[::-1].copy())
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert path.stat().st_size == original_stat.st_size


def remove_label_maps():
    for path in Path("dataset").glob("*/SEG.mha"):
        path.unlink()


def test_second_run_converts_only_changed_cases(tmp_path, store):
    dataset_root = tmp_path / "dataset"
    assert convert_dataset(dataset_root, store).converted_cases == []
    flip_scan_preserving_mtime(dataset_root / "case2/SEG.mha")
    shutil.rmtree(dataset_root / "case3")
    write_dataset(dataset_root, ["new"])
    conversion_result = convert_dataset(dataset_root, store, overwrite=True)
    assert conversion_result.converted_cases == ["case2", "new"]
    assert "lacks: case3." in conversion_result.warnings[0]
    assert Store(store).cases == ["case0", "case1", "case2", "new"]
    expected_labels = create_phantom(2)[1][::-1]
    np.testing.assert_array_equal(read_stored_voxels(store, "case2", "SEG"), expected_labels)


def test_interrupted_case_is_not_published(tmp_path, monkeypatch):
    dataset_root = write_dataset(tmp_path / "dataset", 1)

    def write_or_interrupt(volume, directory, *arguments):
        if directory.name == "SEG":
            raise KeyboardInterrupt
        write_stored_volume(volume, directory, *arguments)

    with monkeypatch.context() as patch_context, pytest.raises(KeyboardInterrupt):
        patch_context.setattr(conversion, "write_stored_volume", write_or_interrupt)
        pipeline.prepare(dataset_root)
    assert not (tmp_path / "dataset.zarr/case0").exists()
    assert convert_dataset(dataset_root, tmp_path / "dataset.zarr").converted_cases == ["case0"]


def test_failed_cases_are_listed_and_never_skipped_in_training(tmp_path, cli):
    dataset_root = write_dataset(tmp_path / "dataset", 5)
    (dataset_root / "case1/CT.mha").write_bytes((dataset_root / "case1/CT.mha").read_bytes()[:-9])
    (dataset_root / "case2/SEG.mha").unlink()
    write_sitk_image(dataset_root / "case3/CT.nii", create_phantom(3)[0])
    error_message, output = cli("prepare", dataset_root)
    assert "2 converted, 0 unchanged, 3 failed" in output
    expected_messages = (
        "case1: ",
        "truncated",
        "case2: no scan for SEG",
        "case3: group 'CT' has several",
    )
    for message in expected_messages:
        assert message in error_message
    with pytest.raises(PipelineError, match=r"case case1: .*zarr.json is missing"):
        pipeline.loader(write_config(tmp_path))
    assert len(pipeline.loader(write_config(tmp_path), {f"{DATASET_KEY}.subset": "~1:4"})) == 8


def test_unrelated_or_locked_output_directory_is_rejected(tmp_path, store):
    (tmp_path / "unrelated").mkdir()
    (tmp_path / "unrelated/notes.txt").write_text("user data")
    with pytest.raises(PipelineError, match="not created by this command"):
        pipeline.prepare(tmp_path / "dataset", tmp_path / "unrelated")
    assert os.listdir(tmp_path / "unrelated") == ["notes.txt"]
    with lock_directory(store), pytest.raises(PipelineError, match="another process"):
        pipeline.prepare(tmp_path / "dataset")


def test_moved_source_is_accepted_and_another_dataset_is_rejected(tmp_path, store):
    with pytest.raises(PipelineError, match="prepared from another dataset"):
        pipeline.prepare(write_dataset(tmp_path / "other", shape=(9, 9, 9)), store)
    moved_source = (tmp_path / "dataset").rename(tmp_path / "moved")
    assert convert_dataset(moved_source, store).converted_cases == []


def test_conversion_preserves_valid_precomputed_volumes_and_user_files(tmp_path, store):
    transforms = {"Resample": {"spacing": [1.5, 1.5, 1.5]}}
    config_path = write_config(
        tmp_path, {f"{key}.transforms": transforms for key in (CT_KEY, SEG_KEY)}
    )
    pipeline.prepare(config=config_path)
    assert (expected_precomputed := Store(store).list_precomputed("case0"))
    (store / "case0/notes.txt").write_text("user data")
    Path("dataset/case0/CT.mha").touch()
    assert convert_dataset(Path("dataset"), store).converted_cases == ["case0"]
    assert Store(store).list_precomputed("case0") == expected_precomputed
    write_sitk_image(Path("dataset/case0/CT.mha"), -create_phantom(0)[0])
    pipeline.prepare("dataset")
    assert sorted(os.listdir(store / "case0")) == ["CT", "SEG", "notes.txt", "zarr.json"]


@pytest.mark.parametrize("has_root_metadata", [True, False])
@pytest.mark.parametrize(
    ("modify_source", "message"),
    [
        (remove_label_maps, "case0/SEG, .* no longer has"),
        (lambda: Path("dataset/case1/SEG.mha").unlink(), "case1/SEG, which"),
        (lambda: shutil.rmtree("dataset/case3"), "case3, which"),
        (lambda: write_dataset(Path("dataset"), shape=(9, 9, 9)), "another dataset"),
    ],
)
def test_prepare_preserves_volumes_that_it_cannot_reproduce(
    tmp_path, store, modify_source, message, has_root_metadata
):
    if not has_root_metadata:
        (store / "zarr.json").unlink()
    expected_contents = read_files(store)
    modify_source()
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.dataset_filenames": ["dataset"]})
    for run_command in (lambda: pipeline.prepare("dataset"), lambda: pipeline.loader(config_path)):
        with pytest.raises(PipelineError, match=f"{message}.* -y"):
            run_command()
    assert read_files(store) == expected_contents


def test_overwrite_replaces_the_store_with_another_dataset(store):
    shutil.rmtree("dataset")
    write_dataset(Path("dataset"), 2, shape=(9, 9, 9))
    remove_label_maps()
    new_store = Store(pipeline.prepare("dataset", overwrite=True))
    assert (new_store.cases, new_store.list_groups("case0")) == (["case0", "case1"], ["CT"])
    assert sorted(path.name for path in store.glob("case*")) == new_store.cases
    expected_voxels = create_phantom(1, (9, 9, 9))[0]
    np.testing.assert_array_equal(read_stored_voxels(store, "case1", "CT"), expected_voxels)


@pytest.mark.parametrize("copy_function", [shutil.copy, shutil.copy2])
def test_prepare_accepts_a_copied_source_with_equal_values(store, copy_function):
    shutil.copytree("dataset", "copy", copy_function=copy_function)
    shutil.rmtree("dataset")
    write_dataset(Path("copy"), ["new"])
    assert len(Store(pipeline.prepare("copy", store)).cases) == 5


@pytest.mark.parametrize("modification", ["values", "origin", "truncation"])
def test_another_source_cannot_change_a_volume(store, modification):
    shutil.copytree("dataset", "other")
    shutil.rmtree("dataset")
    original_stat = (path := Path("other/case1/SEG.mha")).stat()
    if modification == "values":
        flip_scan_preserving_mtime(path)
    elif modification == "origin":
        write_sitk_image(path, create_phantom(1)[1], origin=(1, 0, 0))
    else:
        os.truncate(path, 100)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    expected_contents = read_files(store)
    with pytest.raises(PipelineError, match=r"another dataset.*: case1(/SEG)? would change.* -y"):
        pipeline.prepare("other", store)
    assert read_files(store) == expected_contents


def test_equal_sizes_and_modification_times_do_not_identify_a_dataset(store):
    for path in Path("dataset").glob("*/*.mha"):
        flip_scan_preserving_mtime(path)
    with pytest.raises(PipelineError, match="no scan in common"):
        pipeline.prepare("dataset")


def test_roles_are_inferred_from_names_and_not_from_dtypes():
    _, labels = create_phantom(0)
    noise = np.random.default_rng(0).integers(200, size=labels.shape, dtype=np.uint8)
    scans = {"CT_mask": labels.astype(np.float32), "liverSeg": labels, "T1": labels, "echo": noise}
    for group, voxels in scans.items():
        write_sitk_image(Path(f"dataset/a/{group}.mha"), voxels)
    expected_roles = {"CT_mask": "label", "liverSeg": "label", "T1": "image", "echo": "image"}
    assert read_roles(pipeline.prepare("dataset")) == expected_roles
    store_path = pipeline.prepare("dataset", labels=["T1"], images=["CT_mask"])
    assert read_roles(store_path) == expected_roles | {"T1": "label", "CT_mask": "image"}


def test_error_for_an_ambiguous_role_names_the_option():
    _, labels = create_phantom(0)
    write_sitk_image(Path("gtv/a/CT_GTV.mha"), labels)
    with pytest.raises(PipelineError, match="--label CT_GTV"):
        pipeline.prepare("gtv")
    write_sitk_image(Path("dataset/a/liver.mha"), labels)
    with pytest.raises(PipelineError, match="--label liver or --image liver"):
        pipeline.prepare("dataset")
    with pytest.raises(PipelineError, match="Did you mean 'liver'"):
        pipeline.prepare("dataset", labels=["livre"])
    pipeline.prepare("dataset", labels=["liver"])
    assert read_roles(pipeline.prepare("dataset")) == {"liver": "label"}
    write_sitk_image(Path("dataset/a/mask.mha"), labels / np.float32(4))
    with pytest.raises(PipelineError, match=r"fractions.*--image mask"):
        pipeline.prepare("dataset")


def test_decathlon_layout_is_converted():
    image, labels = create_phantom(0, labels=(1,))
    write_sitk_image(Path("dataset/imagesTr/img01.nii.gz"), image)
    write_sitk_image(Path("dataset/labelsTr/gt01.nii.gz"), labels)
    Path("dataset/imagesTr/._img01.nii.gz").write_bytes(b"\0\5")
    training_entries = [{"image": "./imagesTr/img01.nii.gz", "label": "./labelsTr/gt01.nii.gz"}]
    dataset_json = {"labels": {"0": "background", "1": "liver"}, "training": training_entries}
    Path("dataset/dataset.json").write_text(json.dumps(dataset_json))
    store = Store(pipeline.prepare("dataset"))
    assert (store.cases, store.label_names["1"]) == (["img01"], "liver")
    assert read_roles(store.path) == {"image": "image", "label": "label"}
    np.testing.assert_array_equal(read_stored_voxels(store.path, "img01", "label"), labels)


@pytest.mark.parametrize("groups", [["image"], ["image_0000", "image_0001"]])
def test_nnunet_layout_is_converted(groups):
    image, labels = create_phantom(0)
    for case in ("la_0000", "la_0001"):
        for channel in range(len(groups)):
            write_sitk_image(Path(f"dataset/imagesTr/{case}_{channel:04}.mha"), image + channel)
        write_sitk_image(Path(f"dataset/labelsTr/{case}.mha"), labels)
    dataset_json = {"labels": {"background": 0, "atrium": 1, "both": [1, 2]}, "file_ending": ".mha"}
    Path("dataset/dataset.json").write_text(json.dumps(dataset_json))
    store = Store(pipeline.prepare("dataset"))
    assert (store.cases, store.label_names["1"]) == (["la_0000", "la_0001"], "atrium")
    assert store.list_groups("la_0001") == [*groups, "label"]
    for channel, group in enumerate(groups):
        stored_voxels = read_stored_voxels(store.path, "la_0001", group)
        np.testing.assert_array_equal(stored_voxels, image + channel)
    Path("dataset/imagesTr/la_0001_0000.mha").unlink()
    conversion_result = convert_dataset(Path("dataset"), store.path, overwrite=True)
    assert list(conversion_result.errors_by_case) == ["la_0001"]
