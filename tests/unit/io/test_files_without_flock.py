"""Directory locks on a file system that does not support flock."""

import errno
import os
import socket

import pytest

from pipeline import PipelineError
from pipeline.io.files import lock_directory

UNUSED_PID = 2**22 + 1  # This exceeds Linux's PID_MAX_LIMIT.


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_lock_falls_back_to_marker_file(tmp_path, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", raise_not_implemented)
    monkeypatch.setattr("pipeline.io.files.LOCK_TIMEOUT_SECONDS", 0)
    lock_path = tmp_path / ".lock"
    with lock_directory(tmp_path):
        marker_text = lock_path.read_text()
        with pytest.raises(PipelineError, match="another process"), lock_directory(tmp_path):
            pass
    lock_path.write_text(marker_text.replace(str(os.getpid()), str(UNUSED_PID), 1))
    with lock_directory(tmp_path, blocking=True):
        pass
    lock_path.write_text(marker_text.replace(socket.gethostname(), "other-node"))
    for blocking in (False, True):
        with (
            pytest.raises(PipelineError, match=r"other-node.*may be stale.*delete \S+\.lock"),
            lock_directory(tmp_path, blocking),
        ):
            pass
