"""Tests of the memory limit from which `memory_budget: auto` is computed."""

import psutil
import pytest

from pipeline.runtime.resources import get_available_memory


@pytest.mark.parametrize(
    ("cgroup_membership", "cgroup_files", "expected_bytes", "expected_limit_name"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "9000",
                "job/memory.stat": "anon 1000\nfile 5000",
                "job/step/memory.max": "max",
            },
            8000,
            "v2",
        ),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": "7000"}, 7000, "v1"),
        ("4:cpu,memory:/a", {"memory/a/memory.limit_in_bytes": str(1 << 62)}, None, "host"),
    ],
)
def test_available_memory_uses_the_lowest_limit(
    tmp_path, cgroup_membership, cgroup_files, expected_bytes, expected_limit_name
):
    (tmp_path / "cgroup").write_text(cgroup_membership)
    for relative_path, content in cgroup_files.items():
        (tmp_path / "fs" / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / relative_path).write_text(content)
    available_bytes, limit_name = get_available_memory(tmp_path / "cgroup", tmp_path / "fs")
    expected_bytes = expected_bytes or psutil.virtual_memory().available
    assert available_bytes == pytest.approx(expected_bytes, rel=0.1)
    assert expected_limit_name in limit_name
