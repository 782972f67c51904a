"""Detection of the cgroup CPU quota."""

import os

import pytest

from pipeline.runtime.resources import get_core_count

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cgroup_line", "cgroup_files", "expected_core_count"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/", {}, 16),
        ("2:cpu,cpuacct:/docker/id", V1_PERIOD | {"cpu/cpu.cfs_quota_us": "400000"}, 4),
        ("2:cpu,cpuacct:/", V1_PERIOD | {"cpu/cpu.cfs_quota_us": "-1"}, 16),
    ],
)
def test_core_count_follows_cgroup_quota(
    tmp_path, monkeypatch, cgroup_line, cgroup_files, expected_core_count
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for relative_path, content in (cgroup_files | {"cgroup": cgroup_line}).items():
        (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / relative_path).write_text(f"{content}\n")
    assert get_core_count(tmp_path / "cgroup", tmp_path) == expected_core_count
