"""The writer of NRRD files."""

import shutil
from typing import IO

from isal import igzip

from pipeline.core.geometry import Matrix
from pipeline.core.volume import SourceMetadata
from pipeline.io.formats.base import ScratchVolume, SequentialWriter


class NrrdWriter(SequentialWriter):
    """Writes a gzip-compressed .nrrd file."""

    extension, is_interleaved = ".nrrd", True

    def write_file(self, file: IO[bytes], volume: ScratchVolume, metadata: SourceMetadata) -> None:
        grid, channel_axis_count = volume.grid, int(volume.channels > 1)
        axis_count = 2 if self.can_use_2d_header(grid, metadata) else 3
        is_2d_space = axis_count == 2 and not grid.affine[2, 1:].any()

        def format_vector(values: Matrix) -> str:
            return f"({','.join(map(repr, values[: 2 if is_2d_space else 3].tolist()))})"

        directions = map(format_vector, grid.affine.T[2::-1][:axis_count])
        extents = [volume.channels] * channel_axis_count + [*grid.shape[::-1][:axis_count]]
        dtype_name = volume.dtype.name
        fields = {
            "type": {"float32": "float", "float64": "double"}.get(dtype_name, dtype_name),
            "dimension": len(extents),
            **({"space dimension": 2} if is_2d_space else {"space": "left-posterior-superior"}),
            "sizes": " ".join(map(str, extents)),
            "space directions": " ".join(["none"] * channel_axis_count + [*directions]),
            "kinds": " ".join(["vector"] * channel_axis_count + ["domain"] * axis_count),
            "endian": "little",
            "encoding": "gzip",
            "space origin": format_vector(grid.affine[:, 3]),
        }
        lines = (f"{name}: {value}\n" for name, value in fields.items())
        file.write(f"NRRD0004\n{''.join(lines)}\n".encode())
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
            shutil.copyfileobj(volume.file, stream)
