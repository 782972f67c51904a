"""The optional `source_header` attribute is stored, and changes no cache key or output."""

from pathlib import Path

import pytest
import SimpleITK as sitk
from helpers import (
    CT_KEY,
    SEG_KEY,
    convert_to_sitk_image,
    create_phantom,
    write_config,
    write_dicom_series,
)

import pipeline
from pipeline.io.files import read_json
from pipeline.io.store.conversion import convert_dataset
from pipeline.io.store.metadata import read_group_attributes, write_group_attributes
from pipeline.io.store.store import Store

DICOM_UIDS = {
    "StudyInstanceUID": "1.2.826.0.1.3680043.8.498.1001",
    "SeriesInstanceUID": "1.2.826.0.1.3680043.8.498.1002",
    "FrameOfReferenceUID": "1.2.826.0.1.3680043.8.498.1003",
}
SEGMENT_NAME = "left-adrenal-gland"


@pytest.fixture
def annotated_store():
    """A store of one case, from a DICOM series and a 3D Slicer segmentation."""
    image, labels = create_phantom(0)
    geometry_tags = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]}
    write_dicom_series(Path("dataset/a/CT"), image, (0, 0, 1), **geometry_tags, **DICOM_UIDS)
    segmentation = convert_to_sitk_image(labels, origin=(-20, -20, -20))
    for key, value in {"Name": SEGMENT_NAME, "LabelValue": "2", "Layer": "0"}.items():
        segmentation.SetMetaData(f"Segment0_{key}", value)
    sitk.WriteImage(segmentation, "dataset/a/SEG.nrrd")
    return pipeline.prepare("dataset")


def remove_source_header(directory):
    """Rewrite the attributes of an image as a release without `source_header` wrote them."""
    attributes = read_group_attributes(directory)
    del attributes["source_header"]
    ome_metadata = read_json(directory / "zarr.json")["attributes"]["ome"]
    write_group_attributes(directory, attributes, ome=ome_metadata)


def test_dicom_uids_and_segments_are_stored_in_the_source_header(annotated_store):
    store = Store(annotated_store)
    assert store.get_metadata("a", "CT").dicom_uids == DICOM_UIDS
    expected_segments = [{"name": SEGMENT_NAME, "label_value": 2, "layer": 0}]
    assert store.get_metadata("a", "SEG").segments == expected_segments
    attributes = read_json(annotated_store / "a/CT/zarr.json")["attributes"]["pipeline"]
    source_header = attributes["source_header"]
    assert (attributes["version"], source_header["dicom_uids"]) == (4, DICOM_UIDS)
    assert source_header.keys() == {"dicom_uids", "dicom_frames"}
    assert [*attributes["metadata"]] == [
        "patient_hash",
        "modality",
        "dimension_count",
        "nifti_geometry",
    ]


def test_source_header_is_omitted_when_empty(store):
    assert "source_header" not in read_group_attributes(store / "case0/CT")


def test_store_without_source_header_is_up_to_date(tmp_path, annotated_store):
    overrides = {f"{key}.transforms": {"Resample": {"spacing": 1.5}} for key in (CT_KEY, SEG_KEY)}
    pipeline.prepare(config=(config_path := write_config(tmp_path, overrides)))
    volumes = Store(annotated_store).get_volumes("a")
    assert len(volumes) > 2
    for group in ("CT", "SEG"):
        remove_source_header(annotated_store / "a" / group)
    assert convert_dataset(Path("dataset"), annotated_store).converted_cases == []
    pipeline.prepare(config=config_path)
    store = pipeline.inspect(annotated_store, verify=True)
    assert store.get_metadata("a", "CT").dicom_uids is None
    assert store.get_metadata("a", "CT").modality == "CT"
    # The names of precomputed volumes contain their cache keys.
    actual_identities = {name: volume.identity for name, volume in store.get_volumes("a").items()}
    assert actual_identities == {name: volume.identity for name, volume in volumes.items()}


@pytest.mark.parametrize("output_format", ["nrrd", "zarr"])
def test_source_header_is_not_copied_to_models_or_predictions(
    tmp_path, annotated_store, output_format
):
    model_path = pipeline.train(write_config(tmp_path), cpu=1)
    assert pipeline.predict(annotated_store, model_path, "predictions", format=output_format)
    identifiers = [identifier.encode() for identifier in (*DICOM_UIDS.values(), SEGMENT_NAME)]
    for directory in ("Checkpoints", "predictions"):
        for path in filter(Path.is_file, Path(directory).rglob("*")):
            assert not any(identifier in path.read_bytes() for identifier in identifiers), path
