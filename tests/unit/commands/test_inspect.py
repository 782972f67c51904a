"""Tests of `pipeline inspect STORE`."""

from loader_helpers import write_mixed_size_config


def test_inspect_prints_the_dtype_and_geometry_of_each_volume(tmp_path, cli):
    write_mixed_size_config(tmp_path)
    exit_code, output = cli("inspect", "dataset.zarr")
    assert exit_code == 0
    expected_row = "case5 SEG 1 x uint8 34x24x28 0.8x1.3x2.1 -31.5, 12.25, 7 LPS"
    assert expected_row in " ".join(output.split())
