"""The CPU and memory limits of this process, and its allocator settings."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CGROUP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_MEMORY_KEYS = {"v1": ("memory.limit_in_bytes", "total_rss"), "v2": ("memory.max", "anon")}
"""The name of the limit file and the usage key in memory.stat, by cgroup version."""


def enable_huge_pages() -> None:
    """Make torch allocate large tensors in huge pages, as NumPy does.

    With small pages, a full-volume transform spends a third of its time on page faults. torch reads
    the environment variable on first use, so call this function before allocating a tensor.
    """
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def configure_cpu_allocator() -> None:
    """Make glibc reuse freed blocks of up to 32 MiB instead of returning them to the kernel.

    Otherwise a small network on a CPU spends 40% of its time on repeated page faults. The setting
    applies to the entire process, so only commands that run a network on the CPU call this.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def release_free_memory() -> None:
    """Make glibc return freed blocks to the kernel. It otherwise retains some for each thread."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def get_core_count(cgroup_file: Path = _CGROUP_FILE, cgroup_root: Path = _CGROUP_ROOT) -> int:
    """Return the size of the CPU affinity mask, or the cgroup CPU quota (rounded up) if lower."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for version, directory in _iter_cgroups("cpu", cgroup_file, cgroup_root):
        file_names = ["cpu.max"] if version == "v2" else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match [token for name in file_names for token in _read_tokens(directory / name)]:
            case [quota, period] if quota.isdigit():  # "max" and "-1" mean that there is no quota.
                core_limits.append(math.ceil(int(quota) / int(period)))
    return min(core_limits)


def get_used_memory() -> int:
    """Return the resident bytes of this process, minus mapped files, which the kernel can evict."""
    memory_info = psutil.Process().memory_info()
    return int(memory_info.rss - getattr(memory_info, "shared", 0))


def get_peak_memory() -> int:
    """Return the peak of `get_used_memory`, or its current value if the system records no peak."""
    status_fields = _read_fields(Path("/proc/self/status"))
    peak_kib = int(status_fields.get("VmHWM:", 0)) - int(status_fields.get("RssFile:", 0))
    return max(get_used_memory(), peak_kib << 10)


def get_available_memory(
    cgroup_file: Path = _CGROUP_FILE, cgroup_root: Path = _CGROUP_ROOT
) -> tuple[int, str]:
    """Return the bytes available under the lowest memory limit, and a description of that limit."""
    limits = [(int(psutil.virtual_memory().available), "the host's available memory")]
    for version, directory in _iter_cgroups("memory", cgroup_file, cgroup_root):
        limit_file_name, usage_key = _CGROUP_MEMORY_KEYS[version]
        if (max_bytes := "".join(_read_tokens(directory / limit_file_name))).isdigit():
            used_bytes = int(_read_fields(directory / "memory.stat").get(usage_key, 0))
            description = f"the memory available under the cgroup {version} limit"
            limits.append((int(max_bytes) - used_bytes, description))
    if sys.platform == "linux":
        process = psutil.Process()
        if (data_limit := process.rlimit(psutil.RLIMIT_DATA)[0]) != psutil.RLIM_INFINITY:
            limits.append((data_limit - process.memory_info().data, "the process's data limit"))
    available_bytes, description = min(limits)
    return max(0, available_bytes), description


def _iter_cgroups(
    controller: str, cgroup_file: Path, cgroup_root: Path
) -> Iterator[tuple[str, Path]]:
    """Yield the version and directory of this process's cgroup, and of each ancestor.

    SLURM sets its limit on a parent cgroup, and a container's cgroup is mounted as the root.
    """
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, root = ("v1", cgroup_root / controller) if controllers else ("v2", cgroup_root)
            subpath = Path(cgroup.lstrip("/"))
            yield from ((version, root / ancestor) for ancestor in (subpath, *subpath.parents))


def _read_fields(path: Path) -> dict[str, str]:
    """Map each token of a file of `key value` lines to the next token, and thus keys to values."""
    return dict(pairwise(_read_tokens(path)))


def _read_tokens(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
