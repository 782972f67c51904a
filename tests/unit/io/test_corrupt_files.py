"""A corrupt scan or store either reads correctly or raises a PipelineError."""

import os
import tracemalloc
from pathlib import Path
from random import Random

import ngff_zarr
import numpy as np
import pytest
from helpers import create_phantom, read_volume, write_dicom_series, write_sitk_image

from pipeline import PipelineError
from pipeline.io.formats.registry import open_scan
from pipeline.io.store.store import Store

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
VOXELS = np.random.default_rng(0).integers(-900, 900, (5, 6, 7)).astype(np.int16)
# A trailing "+" selects compression.
FILE_FORMATS = [".mha", ".mha+", ".mhd+", ".nii", ".nii.gz", ".hdr", ".nrrd", ".nrrd+", ".nhdr+"]


def read_scan(path):
    with open_scan(path, "image", Path()) as volume:
        return read_volume(volume)


def mutate_bytes(content, rng, max_offset):
    """Return `content` with one bit flip, overwrite, insertion, deletion or truncation."""
    content, offset = bytearray(content), rng.randrange(min(max_offset, len(content)))
    mutation_index = rng.randrange(6)
    if mutation_index < 2:
        content[offset] ^= 1 << rng.randrange(8)
    elif mutation_index == 2:
        replacements = [b"\xff" * 4, b"\0" * 4, b"\xff\xff\xff\x7f", b"-1 9", b"1e99", b"nan "]
        content[offset : offset + 4] = rng.choice(replacements)
    elif mutation_index == 3:
        content[offset:offset] = rng.choice([b"9" * 12, b"\n", b" 0", b"%d", b"\0", b"../"])
    else:
        del content[offset : offset + rng.randint(1, 9) if mutation_index == 4 else None]
    return content


def write_test_scan(directory, file_format):
    """Write VOXELS, and return the scan's path and the paths of its files."""
    if file_format == "dicom":
        return (path := write_dicom_series(directory / "CT", VOXELS)), sorted(path.iterdir())
    if file_format.startswith("zarr"):
        multiscales = ngff_zarr.to_multiscales(ngff_zarr.to_ngff_image(VOXELS, list("zyx")), [])
        path = directory / "CT.zarr"
        ngff_zarr.to_ngff_zarr(str(path), multiscales, file_format.removeprefix("zarr"))
        return path, sorted(file_path for file_path in path.rglob("*") if file_path.is_file())
    path = directory / f"CT{file_format.rstrip('+')}"
    write_sitk_image(path, VOXELS, compress=file_format.endswith(("+", ".gz")))
    return path, sorted(directory.glob("CT.*"))


@pytest.mark.parametrize("file_format", [*FILE_FORMATS, "dicom", "zarr0.4", "zarr0.5"])
def test_mutated_scan_is_read_or_raises_pipeline_error(tmp_path, file_format):
    """If the format has a checksum, a successful read returns the original bytes."""
    path, file_paths = write_test_scan(tmp_path, file_format)
    rng, error_count = Random(file_format), 0
    for _ in range(int(os.environ.get("MUTATIONS", 250))):
        file_path = rng.choice(file_paths)
        content = file_path.read_bytes()
        file_path.write_bytes(mutate_bytes(content, rng, rng.choice([400, 10**6])))
        try:
            voxels = read_scan(path)
            assert np.isfinite(voxels).all()
            if file_format.endswith(("+", ".gz")):
                assert VOXELS.tobytes() in (voxels.tobytes(), voxels.byteswap().tobytes())
        except PipelineError as error:
            assert "CT" in str(error)
            error_count += 1
        file_path.write_bytes(content)
    assert error_count > 40


def test_mutated_store_returns_correct_voxels_or_raises_pipeline_error(store):
    file_paths = sorted(
        file_path for file_path in (store / "case0").rglob("*") if file_path.is_file()
    )
    rng, error_count = Random(0), 0
    for _ in range(400):
        file_path = rng.choice([*file_paths, store / "zarr.json"])
        content = file_path.read_bytes()
        file_path.write_bytes(mutate_bytes(content, rng, 10**6))
        try:
            for group, expected_voxels in zip(("CT", "SEG"), create_phantom(0), strict=True):
                volume = Store(store).get_volume("case0", group)
                np.testing.assert_array_equal(read_volume(volume)[0], expected_voxels)
                assert volume.compute_statistics()[0].mean == pytest.approx(expected_voxels.mean())
                np.testing.assert_array_equal(volume.grid.affine[:3], np.eye(3, 4)[::-1])
        except PipelineError:
            error_count += 1
        file_path.write_bytes(content)
    assert error_count > 300


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("dimensions", "error_pattern"),
    [
        ("9000 9000 9000", "truncated"),
        ("7 6 70000", "from 1 to 65536"),
        ("60000 60000 60000", "the limit is"),
        ("7 6 4", "contains more"),
    ],
)
def test_incorrect_header_dimensions_are_rejected_before_allocation(
    tmp_path, compress, dimensions, error_pattern
):
    path = write_sitk_image(tmp_path / "x.mha", VOXELS, compress)
    path.write_bytes(path.read_bytes().replace(b"7 6 5", dimensions.encode()))
    tracemalloc.start()
    with pytest.raises(PipelineError, match=error_pattern):
        read_scan(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 16 << 20


@pytest.mark.parametrize("file_name", ["x.mha", "x.nrrd"])
def test_unterminated_header_is_rejected(tmp_path, file_name):
    (tmp_path / file_name).write_bytes(b"NRRD0004\n" + b"# = a\n" * 400_000)
    with pytest.raises(PipelineError, match="1,048,576 bytes"):
        read_scan(tmp_path / file_name)


def test_fifo_as_data_file_is_rejected(tmp_path):
    path = write_sitk_image(tmp_path / "y.mhd", VOXELS)
    (tmp_path / "y.raw").unlink()
    os.mkfifo(tmp_path / "y.raw")
    with pytest.raises(PipelineError, match="is not a file"):
        read_scan(path)


def test_dicom_with_more_pixels_than_its_header_declares_is_rejected(tmp_path):
    with pytest.raises(PipelineError, match=r"PixelData has .* bytes; expected"):
        read_scan(write_dicom_series(tmp_path / "CT", VOXELS, Columns=6))
