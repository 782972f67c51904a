import sys

import pytest

from pipeline.runtime.profiling import profile_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")
ALLOCATION_SCRIPT = "import time; buffer = b'x' * (200 << 20); time.sleep(1)"


def test_memory_limit_includes_child_processes():
    child_command = [sys.executable, "-c", ALLOCATION_SCRIPT]
    command = [sys.executable, "-c", f"import subprocess; subprocess.run({child_command!r})"]
    assert 200 << 20 < profile_command(command).get_peak_bytes() < 260 << 20
    memory_trace = profile_command(command, 100 << 20, limit_data=False)
    assert memory_trace.exit_status == "memory cap exceeded"
    assert (
        profile_command(child_command, 100 << 20).exit_status == 1
    )  # The child raises MemoryError.
