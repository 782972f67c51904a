"""The NIfTI reader and writer, compared with SimpleITK and nibabel."""

import gzip
import itertools
import json
import subprocess
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    assert_grid_matches_image,
    read_sitk_voxels,
    read_volume,
    write_sitk_image,
)
from scan_helpers import (
    SFORM,
    SPACING,
    UNIT_SFORM,
    convert_to_lps,
    create_noise,
    read_scan,
    write_nifti,
)
from scipy.spatial.transform import Rotation

import pipeline
from pipeline import PipelineError
from pipeline.core.geometry import Grid, build_affine
from pipeline.core.volume import ArrayVolume
from pipeline.io.formats.registry import (
    open_scan,
    read_header,
    write_scan,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TILTED_SFORM = build_affine([[0.8, 0, 0], [0, 1.3, 1.0], [0, 0, 2.5]], (5, -6, 7))


def assert_geometry_equal(grid, image, message=""):
    """Compare the spacing, origin and direction on the spatial axes that `image` has."""
    dimension = image.GetDimension()
    axis_count = min(dimension, 3)
    axes = grid.affine[:axis_count, 2::-1][:, :axis_count]
    direction = np.reshape(image.GetDirection(), (dimension, dimension))[:axis_count, :axis_count]
    for actual, expected, rtol, atol in (
        (grid.spacing[::-1][:axis_count], image.GetSpacing()[:axis_count], 1e-5, 0),
        (grid.affine[:axis_count, 3], image.GetOrigin()[:axis_count], 1e-5, 1e-7),
        (axes / np.linalg.norm(axes, axis=0), direction, 0, 2e-4),
    ):
        np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=message)


def write_scan_copy(source_path, output_path):
    with open_scan(source_path, "image", Path()) as volume:
        write_scan(volume, output_path, volume.metadata)
    return output_path


ACCEPTED_HEADERS = {
    "unit sform": {"sform_code": 2, "sform": UNIT_SFORM},
    "zero sform": {"sform_code": 1, "qform_code": 1, "sform": np.zeros((4, 4))},
    "sheared sform and qform": {"sform_code": 1, "qform_code": 1, "sform": TILTED_SFORM},
    "quaternion rounded up": {"qform_code": 1, "quaternion": (0.707107, 0.707107, 0)},
    "quaternion rounded down": {"qform_code": 1, "quaternion": (0.707106, 0.707106, 0)},
    "rounded quaternion and sform": {
        "qform_code": 1,
        "sform_code": 2,
        "quaternion": (0.707106, 0.707106, 0),
        "spacing": (1, 1, 1),
        "sform": build_affine([[0, 1, 0], [1, 0, 0], [0, 0, -1]], (10, 20, 30)),
    },
    "NaN qform": {"qform_code": 1, "quaternion": (np.nan, 0, 0), "qoffset": (np.inf, 1, 2)},
    "negative pixdim": {"sform_code": 1, "spacing": (-0.8, 1.3, 2.5)},
    "unset pixdim": {"qform_code": 1, "spacing": (0, 2, np.nan)},
    "unset slice thickness": {"sform_code": 1, "spacing": (0.8, 1.3, 0), "shape": (6, 5, 1)},
    "NaN intercept": {"qform_code": 1, "scl_slope": 2, "scl_inter": np.nan},
}


@pytest.mark.parametrize("header_name", ACCEPTED_HEADERS)
def test_irregular_header_matches_simpleitk(header_name):
    path = write_nifti("x.nii", **ACCEPTED_HEADERS[header_name])
    with open_scan(path, "image", Path()) as volume:
        assert_geometry_equal(volume.grid, sitk.ReadImage(path))
        np.testing.assert_array_equal(read_volume(volume)[0], read_sitk_voxels(path))


def generate_header_fields(rng):
    def choose_option(*options):
        return options[rng.integers(len(options))]

    spacing = choose_option(rng.uniform(0.3, 5, 3), np.array([1.5, 1.5, 10]), np.ones(3))
    rotation = choose_option(
        Rotation.random(rng=rng), Rotation.identity(), Rotation.from_rotvec([0, 0, np.pi])
    )
    qfac, qoffset = choose_option(1, 1, -1, 0, -0.5), rng.uniform(-99, 99, 3)
    axes = rotation.as_matrix() * spacing * [1, 1, -1 if qfac < 0 else 1]
    sform_axes = choose_option(
        axes,
        axes,
        axes / spacing,
        axes * rng.choice([-1, 1], 3),
        Rotation.random(rng=rng).as_matrix() * spacing,
        axes @ (np.eye(3) + np.eye(3, k=1) * choose_option(1e-6, 2e-3, 0.3)),
        np.zeros((3, 3)),
    )
    spacing[rng.integers(3)] *= choose_option(1, 1, 1, 1, 1, -1, 0, np.nan, 2)
    return {
        "shape": choose_option((6, 5, 4), (6, 5, 4), (6, 5, 1), (6, 5), (6, 5, 4, 2)),
        "sform": build_affine(sform_axes, choose_option(qoffset, qoffset + 9)),
        "spacing": spacing,
        "qfac": qfac,
        "quaternion": rotation.as_quat(canonical=True)[:3].round(choose_option(6, 12)),
        "qoffset": qoffset,
        "sform_code": choose_option(-1, 0, 1, 1, 2, 2, 3, 4, 5),
        "qform_code": choose_option(-1, 0, 0, 1, 1, 2, 3, 4, 5),
        "xyzt_units": choose_option(0, 1, 2, 3, 10),
    }


def test_random_headers_match_simpleitk_or_name_the_conflict():
    rng, outcome_counts = np.random.default_rng(0), Counter()
    for index in range(500):
        header_fields = generate_header_fields(rng)
        path = write_nifti(f"{index}{('.nii', '.hdr')[index % 2]}", **header_fields)
        try:
            image = sitk.ReadImage(path)
        except RuntimeError:
            image = None
        try:
            grid = read_header(path).grid
        except PipelineError as error:
            expected_causes = ("ambiguous", "no valid spacing") if image else ("sform_code=",)
            assert any(cause in str(error) for cause in expected_causes), header_fields
            outcome_counts["conflict" if image else "rejected by both"] += 1
            continue
        nifti2_path = write_nifti("nifti2.nii", header_class=nibabel.Nifti2Header, **header_fields)
        assert read_header(nifti2_path).grid.is_equivalent(grid), header_fields
        copy_path = write_scan_copy(path, Path("copy.nii"))
        np.testing.assert_array_equal(read_header(copy_path).grid.affine, grid.affine)
        if image:
            assert_geometry_equal(grid, image, str(header_fields))
            assert_geometry_equal(grid, sitk.ReadImage(copy_path), str(header_fields))
        outcome_counts["equal" if image else "rejected by SimpleITK"] += 1
    assert outcome_counts["equal"] > 400
    assert len(outcome_counts) == 4


@pytest.mark.parametrize(
    ("sform", "spacing", "shape"),
    [
        (SFORM @ build_affine(np.eye(3) + np.eye(3, k=1) * 1e-3), SPACING, (6, 5, 4)),
        (TILTED_SFORM, (0.8, 1.3, np.hypot(1, 2.5)), (6, 5, 4)),
        (TILTED_SFORM, SPACING, (6, 5, 4)),
        (TILTED_SFORM, (0, 0, 0), (6, 5, 4)),
        (build_affine([[0.8, 0, 0], [0, 0, -2.5], [0, 1.3, 0]]), SPACING, (6, 5)),
    ],
    ids=["small shear", "slice step", "slice distance", "unset pixdim", "coronal 2D"],
)
def test_unambiguous_sform_is_used_where_simpleitk_fails(sform, spacing, shape):
    path = write_nifti("x.nii", sform=sform, sform_code=2, spacing=spacing, shape=shape)
    with pytest.raises(RuntimeError, match=r"orthonormal|determinant"):
        sitk.ReadImage(path)
    np.testing.assert_allclose(read_header(path).grid.affine, convert_to_lps(sform), atol=1e-6)


def test_2d_sform_needs_no_third_axis():
    path = write_nifti("x.nii", sform=SFORM * [1, 1, 0, 1], sform_code=1, shape=(6, 5))
    np.testing.assert_allclose(read_header(path).grid.affine, convert_to_lps(SFORM), atol=1e-6)


@pytest.mark.parametrize(
    ("header_fields", "message"),
    [
        (
            {"sform": TILTED_SFORM, "spacing": (1, 1, 1)},
            r"sheared and has spacing 0.8x1.3x2.693.*pixdim\[1:4\]=\[1, 1, 1\].*Write the true",
        ),
        ({"sform": np.zeros((4, 4))}, r"sform_code=2\) is singular.*qform_code=0.*Write a valid"),
        ({"sform": SFORM * [1, 1, 1, np.nan]}, r"nan.*not finite"),
        ({"spacing": (0.8, 0, 2.5)}, r"\[0.8, 0, 2.5\].*spacing 0.8x1.3x2.5\. Set pixdim"),
        (
            {"qform_code": 1, "sform": build_affine(np.diag(SPACING) * [-1, 1, 1], (10, 20, 30))},
            r"sform \[\[-0.8, .*sform_code=2.*qform \[\[0.8, .*qform_code=1.*Set the code",
        ),
    ],
)
def test_conflict_error_names_the_fields_and_the_fix(header_fields, message):
    write_nifti("dataset/a/CT.nii", sform_code=2, **header_fields)
    with pytest.raises(PipelineError, match=rf"CT\.nii: .*{message}"):
        pipeline.prepare("dataset")


@pytest.mark.parametrize("axis_signs", list(itertools.product([1, -1], repeat=3)))
@pytest.mark.parametrize("shear", [0, 1e-3])
def test_written_grid_is_read_back_by_simpleitk(axis_signs, shear):
    axes = SFORM[:3, :3] @ (np.diag(axis_signs) + np.eye(3, k=1) * shear)
    grid = Grid((4, 5, 6), build_affine(axes, (1, 2, 3)))
    write_scan(ArrayVolume(np.ones((1, 4, 5, 6), np.uint8), grid, "image"), Path("x.nii"))
    assert read_header(Path("x.nii")).grid.is_equivalent(grid)
    assert_grid_matches_image(grid, sitk.ReadImage("x.nii"), tolerance=0.02 if shear else 1e-4)


def test_written_sheared_grid_preserves_its_shear():
    grid = Grid((4, 5, 6), convert_to_lps(TILTED_SFORM))
    volume = ArrayVolume(np.ones((1, 4, 5, 6), np.uint8), grid, "image")
    write_scan(volume, Path("x.nii"))
    np.testing.assert_allclose(read_header(Path("x.nii")).grid.affine, grid.affine, atol=1e-6)
    np.testing.assert_allclose(nibabel.load("x.nii").affine, TILTED_SFORM, atol=1e-6)
    write_scan(volume, Path("x.mha"))
    assert_grid_matches_image(grid, sitk.ReadImage("x.mha"))


def test_copy_of_nifti2_preserves_a_rotation_that_a_float32_quaternion_loses():
    quaternion = Rotation.from_rotvec([0, 0, np.pi - 1e-3]).as_quat()[:3]
    header_fields = {"qform_code": 1, "quaternion": quaternion, "shape": (3000, 2, 2)}
    source_path = write_nifti("x.nii", header_class=nibabel.Nifti2Header, **header_fields)
    copy_path = write_scan_copy(source_path, Path("copy.nii"))
    assert_grid_matches_image(read_header(source_path).grid, sitk.ReadImage(copy_path))


def test_nibabel_is_not_imported_without_a_nifti_file():
    script = "import sys, pipeline.io.store.conversion; print('nibabel' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == str(sys.version_info < (3, 15))


def test_acdc_matches_simpleitk(public_data):
    paths = sorted((public_data / "acdc").glob("*Tr/*.nii.gz"))
    assert len(paths) == 320
    for path in paths:
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        assert_geometry_equal(read_header(path).grid, reader, path.name)


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_scaled_big_endian_4d_file_matches_nibabel(tmp_path, image_class):
    affine = np.array([[0, 2, 0.01, 5], [-1, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1]])
    header = image_class.header_class(endianness=">")
    image = image_class(create_noise(">i2", (5, 6, 7, 2)), affine, header)
    image.set_data_dtype(">i2")
    image.header.set_slope_inter(0.5, -10)
    nibabel.save(image, tmp_path / "x.nii.gz")
    voxels, grid = read_scan(tmp_path / "x.nii.gz")
    np.testing.assert_array_equal(voxels, nibabel.load(tmp_path / "x.nii.gz").get_fdata().T)
    np.testing.assert_allclose(grid.affine @ [3, 2, 1, 1], affine @ [1, 2, 3, 1] * [-1, -1, 1, 1])


def test_output_copies_a_qform_that_disagrees_with_the_sform(tmp_path):
    image = nibabel.Nifti1Image(create_noise(), np.diag([2.0, 2, 2, 1]))
    image.set_qform(build_affine(np.diag([-2.0, 2, 2]), (16, 0, 0)), code=1)
    image.set_sform(np.diag([2.0, 2, 2, 1]), code=2)
    source_path, output_path = tmp_path / "x.nii", tmp_path / "y.nii"
    nibabel.save(image, source_path)
    voxels, grid = read_scan(source_path)
    write_scan(ArrayVolume(voxels, grid, "image"), output_path, read_header(source_path).metadata)
    assert sitk.ReadImage(output_path).GetDirection() == sitk.ReadImage(source_path).GetDirection()
    np.testing.assert_array_equal(
        nibabel.load(output_path).affine, nibabel.load(source_path).affine
    )


def test_concatenated_gzip_streams_are_read_despite_an_uncompressed_file_of_equal_stem(tmp_path):
    content = write_sitk_image(tmp_path / "x.nii", create_noise()).read_bytes()
    write_sitk_image(tmp_path / "x.nii", create_noise() + 1)
    (tmp_path / "x.NII.GZ").write_bytes(gzip.compress(content[:999]) + gzip.compress(content[999:]))
    np.testing.assert_array_equal(read_scan(tmp_path / "x.NII.GZ")[0][0], create_noise())


def test_nan_is_rejected_with_its_index(tmp_path):
    voxels = create_noise("float32")
    voxels[3, 2, 1] = np.nan
    nibabel.save(nibabel.Nifti1Image(voxels.T, np.eye(4)), tmp_path / "x.nii")
    with pytest.raises(PipelineError, match=r"NaN.*\[3, 2, 1\]"):
        read_scan(tmp_path / "x.nii")


def test_rgb_file_has_three_channels(tmp_path):
    voxels = create_noise("uint8", (4, 5, 6, 3))
    rgb_voxels = voxels.view([(name, "u1") for name in "RGB"])[..., 0]
    nibabel.save(nibabel.Nifti1Image(rgb_voxels, np.eye(4)), tmp_path / "x.nii")
    np.testing.assert_array_equal(read_scan(tmp_path / "x.nii")[0], voxels.T)


def test_metadata_has_the_geometry_fields_of_nibabel_and_no_free_text():
    quaternion = Rotation.from_rotvec([0.1, 0.2, 0.3]).as_quat()[:3]
    header_fields = {"qform_code": 2, "sform_code": 1, "xyzt_units": 10, "descrip": b"Doe^Jane"}
    path = write_nifti("x.nii", quaternion=quaternion, qfac=-1, **header_fields)
    metadata_record = json.loads(json.dumps(asdict(read_header(path).metadata), allow_nan=False))
    actual_header, expected_header = nibabel.Nifti1Header(), nibabel.load(path).header
    for name, value in metadata_record["nifti_geometry"].items():
        actual_header[name] = value
    np.testing.assert_equal(
        actual_header.get_qform(coded=True), expected_header.get_qform(coded=True)
    )
    np.testing.assert_equal(
        actual_header.get_sform(coded=True), expected_header.get_sform(coded=True)
    )
    assert actual_header.get_xyzt_units() == expected_header.get_xyzt_units() == ("mm", "sec")
    assert "Doe" not in str(metadata_record)


def test_uncompressed_file_with_a_gz_extension_matches_simpleitk():
    path = write_nifti("x.nii.gz", create_noise())
    np.testing.assert_array_equal(read_scan(path)[0][0], read_sitk_voxels(path))


def test_header_with_compressed_data_file_matches_simpleitk():
    path = write_sitk_image(Path("x.hdr"), create_noise())
    expected_voxels = read_sitk_voxels(path)
    Path("x.img.gz").write_bytes(gzip.compress(Path("x.img").read_bytes()))
    Path("x.img").unlink()
    np.testing.assert_array_equal(read_scan(path)[0][0], expected_voxels)
