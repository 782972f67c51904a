"""The MetaImage reader, on variants that SimpleITK does not write."""

import numpy as np
import pytest
from scan_helpers import create_noise, read_scan


@pytest.mark.parametrize(
    "data_layout", ["text", "big-endian", "list", "pattern", "4D", "header size"]
)
def test_uncommon_data_layout_is_read(tmp_path, data_layout):
    voxels = create_noise(shape=(2, 3, 4, 5) if data_layout == "4D" else (3, 4, 5))
    for slice_number, slice_voxels in enumerate(voxels, 1):
        (tmp_path / f"slice {slice_number:02}.raw").write_bytes(slice_voxels.tobytes())
    trailing_fields, payload = {
        "text": (
            "BinaryData = False\nElementDataFile = LOCAL",
            " ".join(map(str, voxels.ravel())).encode(),
        ),
        "big-endian": (
            "ElementByteOrderMSB = True\nElementDataFile = LOCAL",
            voxels.astype(">i2").tobytes(),
        ),
        "list": ("ElementDataFile = LIST 2D", b"slice 01.raw\r\nslice 02.raw\r\nslice 03.raw\r\n"),
        "pattern": ("ElementDataFile = slice %02d.raw 1 3 1", b""),
        "4D": ("ElementDataFile = LOCAL", voxels.tobytes()),
        "header size": ("HeaderSize = -1\nElementDataFile = LOCAL", b"x" * 99 + voxels.tobytes()),
    }[data_layout]
    dim_size = " ".join(map(str, voxels.shape[::-1]))
    header = f"NDims = {voxels.ndim}\nDimSize = {dim_size}\nElementType = MET_SHORT\n"
    header += f"{trailing_fields}\n"
    (tmp_path / "x.mhd").write_bytes(header.encode() + payload)
    np.testing.assert_array_equal(read_scan(tmp_path / "x.mhd")[0], voxels.reshape(-1, 3, 4, 5))
