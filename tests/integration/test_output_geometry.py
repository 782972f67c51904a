"""Tests that other libraries read the geometry of the source scan from each written file."""

import json
import shutil
from pathlib import Path

import ngff_zarr
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    assert_grid_matches_image,
    convert_to_sitk_image,
    create_phantom,
    write_dicom_series,
    write_sitk_image,
)

import pipeline
from pipeline.core.geometry import build_affine
from pipeline.io.formats.registry import open_scan, write_scan
from pipeline.io.store.metadata import read_group_attributes, write_group_attributes
from pipeline.io.store.store import Store

IMAGE_VOXELS, LABEL_VOXELS = create_phantom(0, (4, 5, 6), labels=(1, 7))


def write_registered_nifti(voxels=IMAGE_VOXELS):
    image = nibabel.Nifti1Image(voxels.T, None)
    image.set_qform(np.eye(4), 1)
    image.set_sform(build_affine(offset=(30, -20, 10)), 4)
    Path("data/a").mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path := Path("data/a/CT.nii.gz"))
    return path


def remove_metadata(directory):
    write_group_attributes(directory, read_group_attributes(directory) | {"metadata": None})


@pytest.mark.parametrize("voxels", [IMAGE_VOXELS, IMAGE_VOXELS[0], IMAGE_VOXELS[:1]])
@pytest.mark.parametrize("has_metadata", [True, False])
def test_nifti_from_a_store_has_the_geometry_of_its_scan(voxels, has_metadata):
    source_path = shutil.copy(write_registered_nifti(voxels), "source.nii.gz")
    store_path = pipeline.prepare("data")
    if has_metadata:
        shutil.rmtree("data")
    else:
        remove_metadata(store_path / "a/CT")
    store = Store(store_path)
    write_scan(store.get_volume("a", "CT"), Path("out.nii"), store.get_metadata("a", "CT"))
    actual_image, expected_image = nibabel.load("out.nii"), nibabel.load(source_path)
    assert actual_image.shape == expected_image.shape
    np.testing.assert_equal(
        actual_image.get_qform(coded=True), expected_image.get_qform(coded=True)
    )
    np.testing.assert_equal(
        actual_image.get_sform(coded=True), expected_image.get_sform(coded=True)
    )
    assert sitk.ReadImage("out.nii").GetOrigin() == sitk.ReadImage(source_path).GetOrigin()


def test_metadata_is_read_only_from_an_unchanged_source():
    source_path = write_registered_nifti()
    remove_metadata((store_path := pipeline.prepare("data")) / "a/CT")
    source_path.touch()
    assert Store(store_path).get_metadata("a", "CT").nifti_geometry["sform_code"] == 4
    write_registered_nifti(-IMAGE_VOXELS)
    assert Store(store_path).get_metadata("a", "CT").nifti_geometry is None


def test_nifti_from_dicom_has_correct_qform_and_sform():
    series_directory = write_dicom_series(
        Path("data/a/CT"), IMAGE_VOXELS, slice_step=(0, 0, 2.5), PatientID="P1"
    )
    expected_image = sitk.ReadImage(
        sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series_directory))
    )
    store_path = pipeline.prepare("data")
    metadata = Store(store_path).get_metadata("a", "CT")
    remove_metadata(store_path / "a/CT")
    assert Store(store_path).get_metadata("a", "CT") == metadata
    assert metadata.patient_hash
    write_scan(Store(store_path).get_volume("a", "CT"), Path("out.nii"), metadata)
    actual_image = nibabel.load("out.nii")
    expected_position = expected_image.TransformIndexToPhysicalPoint((5, 4, 3))
    assert sitk.ReadImage("out.nii").TransformIndexToPhysicalPoint((5, 4, 3)) == pytest.approx(
        expected_position
    )
    for affine in (actual_image.get_qform(), actual_image.get_sform()):
        np.testing.assert_allclose(
            (affine @ [5, 4, 3, 1])[:3] * [-1, -1, 1], expected_position, atol=1e-4
        )


def test_coronal_2d_scan_preserves_its_position_in_metaimage():
    affine = build_affine([[1, 0, 0], [0, 0, 1], [0, 1, 0]], (1, 2, 3))
    nibabel.save(nibabel.Nifti1Image(IMAGE_VOXELS[0].T, affine), "scan.nii")
    with open_scan(Path("scan.nii"), "image", Path()) as volume:
        write_scan(volume, Path("scan.mha"), volume.metadata)
    assert_grid_matches_image(volume.grid, sitk.ReadImage("scan.mha"))


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "PIR"])
def test_ome_zarr_declares_the_position_of_its_scan(orientation):
    image = sitk.DICOMOrient(
        convert_to_sitk_image(LABEL_VOXELS, (1, 2, 3), (10, 20, 30)), orientation
    )
    write_sitk_image(Path("data/a/SEG.mha"), image)
    volume_directory = pipeline.prepare("data") / "a/SEG"
    pipeline.inspect("data.zarr", verify=True)

    multiscales = ngff_zarr.from_ngff_zarr(str(volume_directory))
    ngff_zarr.to_ngff_zarr("copy.zarr", multiscales)
    (pyramid_level,) = multiscales.images
    actual_image = ngff_zarr.ngff_image_to_itk_image(pyramid_level)
    np.testing.assert_allclose(actual_image.origin, image.GetOrigin())
    np.testing.assert_allclose(actual_image.spacing, image.GetSpacing())
    np.testing.assert_allclose(np.ravel(actual_image.direction), image.GetDirection())

    zarr_metadata = json.loads((volume_directory / "zarr.json").read_text())
    del zarr_metadata["attributes"]["pipeline"]
    for schema in ("image", "label"):
        ngff_zarr.validate(zarr_metadata["attributes"], version="0.5", model=schema)
    colors = zarr_metadata["attributes"]["ome"]["image-label"]["colors"]
    assert [color["label-value"] for color in colors] == np.unique(LABEL_VOXELS).tolist()
    # Without the `pipeline` attributes, the reader composes the OME coordinate transformations.
    shutil.copytree(volume_directory, "scan.zarr")
    Path("scan.zarr/zarr.json").write_text(json.dumps(zarr_metadata))
    with open_scan(Path("scan.zarr"), "label", Path()) as volume:
        assert_grid_matches_image(volume.grid, image)
