"""Properties that all file formats share, compared with independent readers."""

from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import zarr
from helpers import (
    OBLIQUE_GEOMETRY,
    assert_grid_matches_image,
    convert_to_sitk_image,
    draw_random_box,
    get_sitk_grid,
    read_volume,
    write_sitk_image,
)
from scan_helpers import convert_to_lps, create_noise, read_scan

from pipeline import PipelineError
from pipeline.core.geometry import apply_affine, build_affine
from pipeline.core.volume import ArrayVolume
from pipeline.io.formats import registry
from pipeline.io.formats.registry import (
    get_output_extension,
    list_scans,
    open_scan,
    read_header,
    write_scan,
)

FORMAT_VARIANTS = [
    (".mha", False),
    (".mha", True),
    (".mhd", True),
    (".nii", False),
    (".nii.gz", True),
]
FORMAT_VARIANTS += [(".hdr", False), (".nrrd", False), (".nrrd", True), (".nhdr", True)]
SINGLE_FILE_FORMATS = [
    (extension, is_compressed)
    for extension, is_compressed in FORMAT_VARIANTS
    if extension not in (".mhd", ".hdr", ".nhdr")
]


@pytest.mark.parametrize(("extension", "is_compressed"), FORMAT_VARIANTS)
@pytest.mark.parametrize(
    "dtype", ["uint8", "int16", "uint16", "int32", "int64", "float32", "float64"]
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_any_box_matches_simpleitk(
    tmp_path, monkeypatch, extension, is_compressed, dtype, channel_count
):
    # With this limit, some scans are decoded in memory and the others to a scratch file.
    monkeypatch.setattr("pipeline.io.formats.voxels.MAX_IN_MEMORY_BYTES", 4000)
    voxels = create_noise(dtype, (channel_count, 9, 14, 11))
    pixels = voxels[0] if channel_count == 1 else np.moveaxis(voxels, 0, -1)
    image = convert_to_sitk_image(pixels, **OBLIQUE_GEOMETRY)
    path = write_sitk_image(tmp_path / f"x{extension}", image, is_compressed)
    rng = np.random.default_rng(1)
    with open_scan(path, "image", tmp_path) as volume:
        assert volume.dtype == dtype
        assert_grid_matches_image(volume.grid, image)
        for box in [volume.grid.box, *(draw_random_box(rng, (9, 14, 11)) for _ in range(5))]:
            np.testing.assert_array_equal(volume.read(box), voxels[box.slices])


@pytest.mark.parametrize("extension", [".mha", ".nii", ".nii.gz", ".nrrd"])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_simpleitk_reads_a_written_scan(tmp_path, extension, dtype):
    voxels = create_noise(dtype)
    grid = get_sitk_grid(convert_to_sitk_image(voxels, **OBLIQUE_GEOMETRY))
    write_scan(ArrayVolume(voxels[None], grid, "image"), tmp_path / f"x{extension}")
    image = sitk.ReadImage(tmp_path / f"x{extension}")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), voxels, strict=True)
    assert_grid_matches_image(grid, image)
    assert [path.name for path in tmp_path.iterdir()] == [f"x{extension}"]


@pytest.mark.parametrize("extension", [".mha", ".nii.gz", ".nrrd"])
def test_2d_scan_is_written_as_2d(tmp_path, extension):
    image = convert_to_sitk_image(create_noise(shape=(14, 11)))
    image.SetSpacing((0.5, 2.0))
    image.SetOrigin((3.0, -4.0))
    source_path = write_sitk_image(tmp_path / f"x{extension}", image)
    output_path = tmp_path / f"y{extension}"
    voxels, grid = read_scan(source_path)
    write_scan(ArrayVolume(voxels, grid, "image"), output_path, read_header(source_path).metadata)
    output_image = sitk.ReadImage(output_path)
    assert (output_image.GetSize(), output_image.GetSpacing(), output_image.GetOrigin()) == (
        (11, 14),
        (0.5, 2),
        (3, -4),
    )
    np.testing.assert_array_equal(
        sitk.GetArrayFromImage(output_image), create_noise(shape=(14, 11))
    )


@pytest.mark.parametrize(
    ("file_name", "expected_extension"),
    [
        ("x.NII.GZ", ".nii.gz"),
        ("x.hdr", ".nii"),
        ("x.mhd", ".mha"),
        ("x.nhdr", ".nrrd"),
        ("x.ome.zarr", ".zarr"),
        ("x.dcm", ".mha"),
        ("series", ".mha"),
    ],
)
def test_every_input_format_has_an_output_format(file_name, expected_extension):
    assert (
        get_output_extension(Path(file_name))
        == registry.get_writer(Path(file_name)).extension
        == expected_extension
    )


def test_unknown_format_is_rejected_with_the_supported_extensions(tmp_path):
    (tmp_path / "x.txt").write_text("text")
    with pytest.raises(PipelineError, match=r"x\.txt: unknown format.*\.mha.*\.dcm.*\.zarr"):
        read_scan(tmp_path / "x.txt")


@pytest.mark.parametrize(("extension", "is_compressed"), SINGLE_FILE_FORMATS)
@pytest.mark.parametrize("missing_byte_count", [1, 900])
def test_truncated_scan_is_rejected(tmp_path, extension, is_compressed, missing_byte_count):
    path = write_sitk_image(tmp_path / f"x{extension}", create_noise(), is_compressed)
    path.write_bytes(path.read_bytes()[:-missing_byte_count])
    with pytest.raises(PipelineError, match=rf"x\{extension}: .*(truncated|corrupt)"):
        read_scan(path)


@pytest.mark.parametrize("extension", [".mha", ".nii.gz", ".nrrd"])
def test_flipped_bit_never_yields_corrupt_voxels(tmp_path, extension):
    path = write_sitk_image(tmp_path / f"x{extension}", create_noise(), compress=True)
    content, rng, rejection_count = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(40):
        corrupt_content = bytearray(content)
        corrupt_content[rng.integers(len(content) // 2, len(content))] ^= 1 << rng.integers(8)
        path.write_bytes(corrupt_content)
        try:
            np.testing.assert_array_equal(read_scan(path)[0][0], create_noise())
        except PipelineError:
            rejection_count += 1
    assert rejection_count > 35


EXPECTED_ERRORS_BY_NAME = {
    "BallBinary30x30x30_nifti.nhdr": "contains more than",
    "test1d_ascii.nrrd": "expected 2D or 3D",
    "test_customFields.nrrd": "expected 2D or 3D",
    "resampled_anat_moved.nii": "NaN",
    "seg_image_ct_binary.dcm": "Segmentation Storage",
    "seg_image_ct_binary_fractional.dcm": "Segmentation Storage",
    "seg_image_ct_binary_overlap.dcm": "Segmentation Storage",
    "BigEndian.hdr": "Analyze",
    "LittleEndian.hdr": "Analyze",
}


def read_with_reference_library(path):
    """Return the voxels as c, z, y, x, and their geometry as a SimpleITK image or an affine."""
    if path.name.endswith(".zarr"):
        group = zarr.open_group(path, mode="r")
        (multiscale,) = group.attrs.get("ome", group.attrs)["multiscales"]
        scale_micrometers = multiscale["datasets"][0]["coordinateTransformations"][0]["scale"]
        return np.asarray(group["0"]), build_affine(
            np.diag([1000, *scale_micrometers][-3:])[::-1] / 1000
        )
    if "nifti" in path.parts:
        image = nibabel.load(path)
        if image.header["sform_code"] + image.header["qform_code"]:
            return image.get_fdata().T, convert_to_lps(image.affine)
    if "pynrrd" in path.parts and ("bz2" in path.name or "minus" in path.name or "4d" in path.name):
        voxels, header = nrrd.read(str(path))
        axis_signs = [-1, -1, 1] if header["space"].startswith("right") else [1, 1, 1]
        return voxels.T, build_affine((header["space directions"][2::-1] * axis_signs).T)
    if path.name == "highdicom":  # The other files in this directory are segmentations.
        path /= "dx_image.dcm"
    input_paths = (
        sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    )
    voxels = sitk.GetArrayFromImage(image := sitk.ReadImage(input_paths))
    if np.iscomplexobj(voxels):
        return np.stack([voxels.real, voxels.imag]), image
    has_channels = image.GetNumberOfComponentsPerPixel() > 1
    return np.moveaxis(voxels, -1, 0) if has_channels else voxels, image


def test_every_public_file_matches_a_reference_library_or_is_rejected(public_data, tmp_path):
    entries = (public_data / "formats").rglob("*")
    directories = [path for path in entries if path.is_dir() and ".zarr" not in str(path)]
    paths = [path for directory in directories for path in list_scans(directory)]
    assert len(paths) >= 75
    for path in paths:
        if path.name in EXPECTED_ERRORS_BY_NAME:
            with pytest.raises(PipelineError, match=EXPECTED_ERRORS_BY_NAME[path.name]):
                read_scan(path)
            continue
        with open_scan(path, "image", tmp_path) as volume:
            voxels, grid = read_volume(volume), volume.grid
        expected_voxels, geometry = read_with_reference_library(path)
        np.testing.assert_allclose(
            voxels, expected_voxels.reshape(voxels.shape), rtol=1e-6, err_msg=str(path)
        )
        for corner in grid.box.get_corners():
            if isinstance(geometry, sitk.Image):
                index = [*corner[::-1], 0][: geometry.GetDimension()]
                expected_position = [*geometry.TransformContinuousIndexToPhysicalPoint(index), 0][
                    :3
                ]
            else:
                expected_position = apply_affine(geometry, corner)
            actual_position = apply_affine(grid.affine, corner)
            np.testing.assert_allclose(
                actual_position, expected_position, atol=2e-3, err_msg=str(path)
            )
