"""Opening a large scan without a scratch file, for as long as it is read sequentially."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from pipeline.core.errors import add_error_context
from pipeline.core.geometry import Box
from pipeline.core.statistics import Array
from pipeline.core.volume import LazyValue, Role, Volume
from pipeline.io.formats.voxels import MAX_IN_MEMORY_BYTES, ImageHeader, open_voxels, require_finite
from pipeline.runtime.resources import release_free_memory


class _StreamedVolume(Volume):
    """Decodes consecutive planes on demand. Any other read decodes the scan with `open_decoded`."""

    def __init__(self, header: ImageHeader, open_decoded: Callable[[], Volume]) -> None:
        super().__init__(header.grid, header.channel_count, header.dtype, "image")
        (payload,) = header.payloads
        self.metadata, self._path = header.metadata, payload.path
        self._planes, self._lock = payload.iter_bytes(header), threading.Lock()
        self._next_z: int | None = 0
        self._open_decoded, self._decoded = open_decoded, LazyValue[Volume]()

    def read(self, box: Box) -> Array:
        with self._lock, add_error_context(str(self._path)):
            is_next = box.start[0] == self._next_z and box.shape[1:] == self.grid.shape[1:]
            self._next_z = None  # An error or another box ends the stream.
            if is_next:
                release_free_memory()  # Without it, the peak grows with the number of shards.
                voxels = np.empty((self.channels, *box.shape), self.dtype)
                for plane in np.moveaxis(voxels, 0, -1):
                    plane[...] = np.ndarray(plane.shape, self.dtype, next(self._planes))
                self._next_z = box.stop[0]
            else:
                decoded_volume = self._decoded.get_or_compute(self._open_decoded)
        return require_finite(voxels, box, self._path) if is_next else decoded_volume.read(box)


@contextmanager
def open_streamed_voxels(
    header: ImageHeader, role: Role, scratch_directory: Path | None
) -> Iterator[Volume]:
    """Call `open_voxels`, but for a large image only once it is read out of order.

    `header` must have no scaling, and one payload that yields one interleaved plane at a time.
    """
    with ExitStack() as stack:

        def open_decoded() -> Volume:
            return stack.enter_context(open_voxels(header, role, scratch_directory))

        is_streamed = role == "image" and header.nbytes > MAX_IN_MEMORY_BYTES
        yield _StreamedVolume(header, open_decoded) if is_streamed else open_decoded()
