"""The OME-Zarr reader, on images that ngff-zarr and zarr-python write."""

import ngff_zarr
import numpy as np
import pytest
import zarr
from scan_helpers import create_noise, read_scan

import pipeline
from pipeline.io.formats.registry import list_scans
from pipeline.io.store.store import is_store


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("axes", ["yx", "zyx", "tczyx"])
def test_image_from_ngff_zarr_is_read(tmp_path, version, axes):
    expected_voxels = create_noise("uint16", (1, 2, 9, 14, 11)[-len(axes) :])
    scale, offset = {"z": 2.0, "y": 0.5, "x": 0.25}, {"z": 1.0, "y": -2.0, "x": 3.0}
    spatial_axes = [axis for axis in axes if axis in scale]
    image = ngff_zarr.to_ngff_image(
        expected_voxels,
        list(axes),
        {axis: scale[axis] for axis in spatial_axes},
        {axis: offset[axis] for axis in spatial_axes},
        axes_units=dict.fromkeys(spatial_axes, "centimeter"),
    )
    path = tmp_path / "x.ome.zarr"
    ngff_zarr.to_ngff_zarr(str(path), ngff_zarr.to_multiscales(image, [], chunks=4), version)
    voxels, grid = read_scan(path)
    np.testing.assert_array_equal(voxels.ravel(), expected_voxels.ravel())
    np.testing.assert_allclose(grid.affine @ [0, 1, 2, 1], [35, -15, 10 * ("z" in axes), 1])


def write_collection(path, zarr_format, image_count=1):
    """Write the layout of bioformats2raw, and return the path of the first array."""

    def wrap_attributes(attributes):
        return {"ome": {"version": "0.5", **attributes}} if zarr_format == 3 else attributes

    attributes = wrap_attributes({"bioformats2raw.layout": 3})
    root = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    root.create_group("OME")
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [4, 2, 1]}]}
    attributes = wrap_attributes({"multiscales": [{"axes": axes, "datasets": [level]}]})
    for index in range(image_count):
        root.create_group(str(index), attributes=attributes).create_array("0", data=create_noise())
    return path / "0" / "0"


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_single_image_from_bioformats2raw_is_read(tmp_path, zarr_format):
    write_collection(path := tmp_path / "x.zarr", zarr_format)
    assert list_scans(tmp_path) == [path] and not is_store(path)
    voxels, grid = read_scan(path)
    np.testing.assert_array_equal(voxels[0], create_noise())
    np.testing.assert_allclose(grid.spacing, [0.004, 0.002, 0.001])


def test_several_images_from_bioformats2raw_are_listed_in_the_error(tmp_path):
    write_collection(path := tmp_path / "x.zarr", 2, image_count=2)
    with pytest.raises(pipeline.PipelineError, match=r"the groups 0, 1; .*--series"):
        read_scan(path)
    (tmp_path / "y.zarr").symlink_to(path / "1")
    np.testing.assert_array_equal(read_scan(tmp_path / "y.zarr")[0][0], create_noise())


def test_array_with_an_unsupported_codec_is_not_reported_as_corrupt(tmp_path):
    array_path = write_collection(path := tmp_path / "x.zarr", 2)
    options = {"zarr_format": 2, "compressors": {"id": "lzma"}, "overwrite": True}
    zarr.create_array(array_path, data=create_noise(), **options)
    with pytest.raises(pipeline.PipelineError, match=r"cannot open the image .*lzma"):
        read_scan(path)
