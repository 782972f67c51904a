"""A store finds its source, detects changes to it, and accesses no file outside its directory."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import create_phantom, read_sitk_voxels, write_config, write_dataset, write_sitk_image

import pipeline
from pipeline import PipelineError
from pipeline.io.formats.registry import open_scan
from pipeline.io.store.conversion import convert_dataset
from pipeline.io.store.metadata import read_group_attributes, write_group_attributes
from pipeline.io.store.store import Store


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def update_attributes(directory, **attributes):
    write_group_attributes(directory, read_group_attributes(directory) | attributes)


def modify_first_scan():
    write_sitk_image(Path("dataset/case0/CT.mha"), -create_phantom(0)[0])


def test_store_is_stale_after_voxels_change_but_not_after_timestamps_change(tmp_path, store):
    config_path, label_path = write_config(tmp_path), tmp_path / "dataset/case1/SEG.mha"
    label_path.touch()
    assert len(pipeline.loader(config_path)) == 16
    write_sitk_image(label_path, read_sitk_voxels(label_path)[::-1].copy())
    with pytest.raises(PipelineError, match="older than its source: case1/SEG"):
        pipeline.loader(config_path)


def test_source_is_found_after_all_scans_change_or_after_a_copy(tmp_path):
    source_directory = write_dataset(tmp_path / "project/scans")
    store = pipeline.prepare(source_directory, "project/store.zarr")
    shutil.copytree("project", "copy", copy_function=shutil.copy)
    write_dataset(source_directory, shape=(9, 9, 9))
    assert Store(store).source == source_directory
    assert Store(Path("copy/store.zarr")).source == tmp_path / "copy/scans"


def test_recorded_source_of_a_third_party_store_is_not_trusted(tmp_path, store):
    private_dataset = write_dataset(tmp_path / "private", 5, shape=(9, 9, 9))
    update_attributes(store, source=["../private", str(private_dataset)])
    assert Store(store).source is None
    expected_files = read_files(store)
    pipeline.prepare(config=write_config(tmp_path), overwrite=True)
    assert read_files(store) == expected_files


@pytest.mark.parametrize("invalid_name", ["../case1/CT", "/nowhere", "..", "", "a\\b", 1])
def test_names_in_attributes_cannot_be_paths(store, invalid_name):
    update_attributes(store / "case0", groups=["CT", invalid_name])
    with pytest.raises(PipelineError, match="not a directory name"):
        Store(store).list_groups("case0")
    update_attributes(store, cases=[invalid_name])
    with pytest.raises(PipelineError, match="not a directory name"):
        Store(store)


@pytest.mark.parametrize(
    "relative_path",
    [
        *(".lock", ".partial", "zarr.json", "case0", "case0/.damaged", "case0/.superseded"),
        *("case0/CT", "case0/CT@0123456789abcdef", "case0/CT/0", "case0/CT/0/c.0.0.0.0"),
    ],
)
def test_symbolic_links_in_a_store_are_not_followed(store, relative_path):
    (link_target := Path("outside/target").absolute()).parent.mkdir()
    if (store / relative_path).exists():
        (store / relative_path).rename(link_target)
    (store / relative_path).symlink_to(link_target)
    expected_files = read_files("outside")
    modify_first_scan()
    with pytest.raises(PipelineError, match="symbolic link"):
        pipeline.inspect(store, verify=True)
    with pytest.raises(PipelineError, match="symbolic link"):
        pipeline.prepare("dataset", overwrite=True)
    assert read_files("outside") == expected_files


def test_store_path_may_be_a_symbolic_link(store):
    (link_path := Path("link.zarr")).symlink_to(store)
    modify_first_scan()
    assert convert_dataset(Path("dataset"), link_path).converted_cases == ["case0"]
    assert pipeline.inspect(link_path, verify=True).source == Path("dataset").resolve()


@pytest.mark.parametrize("dataset_path", ["../dataset.zarr/case0/CT/0", "link"])
def test_ome_dataset_path_must_be_inside_the_image(tmp_path, store, dataset_path):
    zarr_metadata = json.loads((store / "case0/CT/zarr.json").read_text())
    del zarr_metadata["attributes"]["pipeline"]
    zarr_metadata["attributes"]["ome"]["multiscales"][0]["datasets"][0]["path"] = dataset_path
    (image_directory := tmp_path / "image.zarr").mkdir()
    (image_directory / "link").symlink_to(store / "case0/CT/0")
    (image_directory / "zarr.json").write_text(json.dumps(zarr_metadata))
    with (
        pytest.raises(PipelineError, match="outside the image"),
        open_scan(image_directory, "image", Path()),
    ):
        pass
