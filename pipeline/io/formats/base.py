"""The protocols that the reader and the writer of each file format implement.

To add a format, implement `ScanReader` or `ScanWriter` and list an instance in `registry`.
"""

import io
import tempfile
from abc import abstractmethod
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import IO, Protocol

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.errors import add_error_context
from pipeline.core.geometry import Box, Grid
from pipeline.core.statistics import Array
from pipeline.core.volume import Role, SourceMetadata, Volume
from pipeline.io.files import write_atomically
from pipeline.io.formats.voxels import CHUNK_BYTES, ImageHeader, open_voxels, require_regular_file

type VolumeContext = AbstractContextManager[Volume]


class ScanReader(Protocol):
    """Reads one file format. The default methods implement a single-file format."""

    extensions: tuple[str, ...]
    """The lowercase extensions of the format. A longer suffix precedes a shorter one."""
    output_extension: str
    """The extension of results for scans whose extension has no writer."""

    def can_read(self, path: Path) -> bool:
        """Return whether this reader is responsible for `path`, which need not exist."""
        return path.name.lower().endswith(self.extensions) and not path.is_dir()

    def is_scan(self, path: Path) -> bool:
        """Return whether a path that `can_read` accepts is a scan, for dataset discovery."""
        return True

    def list_files(self, path: Path) -> list[Path]:
        """Return all the files that the scan consists of."""
        return [require_regular_file(path)]

    @abstractmethod
    def open_volume(self, path: Path, role: Role, scratch_directory: Path | None) -> VolumeContext:
        """Open the scan as a volume, with temporary files in `scratch_directory`."""


class HeaderReader(ScanReader):
    """A reader that parses only the header, and delegates the voxels to `open_voxels`."""

    detached_extension: str | None = None
    """The extension of a header whose voxels are in other files."""

    @abstractmethod
    def read_header(self, path: Path) -> ImageHeader:
        """Parse the header without reading the voxels."""

    def list_files(self, path: Path) -> list[Path]:
        if path.suffix.lower() != self.detached_extension:
            return super().list_files(path)
        with add_error_context(str(path)):
            payloads = self.read_header(require_regular_file(path)).payloads
            return [path, *(require_regular_file(payload.path) for payload in payloads)]

    def open_volume(self, path: Path, role: Role, scratch_directory: Path | None) -> VolumeContext:
        return open_voxels(self.read_header(path), role, scratch_directory)


class ScratchVolume(Volume):
    """A writable volume in a temporary file, for results that are computed block by block.

    `file` contains little-endian voxels. The channel axis is the innermost if `is_interleaved`.
    If `scratch_directory` is None, the file is in memory.
    """

    def __init__(
        self,
        grid: Grid,
        channel_count: int,
        dtype: DTypeLike,
        role: Role,
        scratch_directory: Path | None,
        is_interleaved: bool = False,
    ) -> None:
        super().__init__(grid, channel_count, dtype, role)
        self.is_interleaved = is_interleaved
        self.file: IO[bytes] = io.BytesIO()
        if scratch_directory is not None:
            self.file = tempfile.TemporaryFile(dir=scratch_directory)  # noqa: SIM115
        # Write zeros instead of a sparse file, so that a full disk raises OSError and not SIGBUS.
        for offset in range(0, self.nbytes, CHUNK_BYTES):
            self.file.write(bytes(min(CHUNK_BYTES, self.nbytes - offset)))
        self.file.flush()

    def read(self, box: Box) -> Array:
        return np.array(self._map_file()[box.slices], self.dtype, order="C")

    def write_block(self, box: Box, voxels: Array) -> None:
        self._map_file()[box.slices] = voxels

    def close(self) -> None:
        self.file.close()

    def _map_file(self) -> Array:
        """Create a memory map for one access, so that its pages are released afterwards."""
        dtype, shape = self.dtype.newbyteorder("<"), self.grid.shape
        if isinstance(self.file, io.BytesIO):
            voxels = np.frombuffer(self.file.getbuffer(), dtype)
        else:
            voxels = np.memmap(self.file, dtype, "r+")
        if self.is_interleaved:
            return np.moveaxis(voxels.reshape(*shape, self.channels), -1, 0)
        return voxels.reshape(self.channels, *shape)


class ScanWriter(Protocol):
    """Writes one file format."""

    extension: str
    is_interleaved: bool
    """The channel layout of a `ScratchVolume` that this writer can use without copying it."""

    @abstractmethod
    def write_volume(self, volume: Volume, path: Path, metadata: SourceMetadata) -> None:
        """Write `volume` atomically. `metadata` is that of a scan on the same grid."""


class SequentialWriter(ScanWriter):
    """A writer for a format that consists of a header and one sequential stream of voxels."""

    @abstractmethod
    def write_file(self, file: IO[bytes], volume: ScratchVolume, metadata: SourceMetadata) -> None:
        """Write the header to `file`, followed by the voxels from `volume.file`."""

    def write_volume(self, volume: Volume, path: Path, metadata: SourceMetadata) -> None:
        is_interleaved = self.is_interleaved
        with write_atomically(path) as partial_path, ExitStack() as stack:
            if not isinstance(volume, ScratchVolume) or volume.is_interleaved != is_interleaved:
                source_volume, voxel_format = volume, (volume.channels, volume.dtype, volume.role)
                volume = ScratchVolume(volume.grid, *voxel_format, path.parent, is_interleaved)
                stack.callback(volume.close)
                for box in source_volume.iter_blocks():
                    volume.write_block(box, source_volume.read(box))
            volume.file.seek(0)
            with partial_path.open("wb") as file:
                self.write_file(file, volume, metadata)

    @staticmethod
    def can_use_2d_header(grid: Grid, metadata: SourceMetadata) -> bool:
        """Return whether the source was 2D and `grid` can be described without a thickness."""
        has_unit_thickness = grid.shape[0] == 1 and abs(grid.spacing[0] - 1) < 1e-6
        return metadata.dimension_count == 2 and has_unit_thickness
