"""The count of usable CPU cores, and tuning of the memory allocator. Neither imports torch."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_CPU_QUOTA_FILES = (
    ("/sys/fs/cgroup/cpu.max",),
    ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_KEEPING = {_MMAP_THRESHOLD: 1 << 30, _TRIM_THRESHOLD: 1 << 30}
# glibc cannot report its thresholds, so they are restored to the values at which its own tuning ends.
_USUAL = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


@cache
def usable_cores() -> int:
    """Return how many cores this process may use. A container's quota may be far below the visible count."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _CPU_QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path(file).read_text() for file in files).split())
            return min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory for reuse, unless the user has tuned it.

    By default it returns each large tensor to the system, so the next batch pays a page fault per 4 KB.
    """
    is_users = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_users or "threshold" in os.environ.get("GLIBC_TUNABLES", ""):
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for setting in _KEEPING.items():
            libc.mallopt(*setting)
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
