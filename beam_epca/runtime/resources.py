"""The CPU count and memory limit of this process, and the thread pools that respect them."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path, PurePosixPath

import psutil
import pyarrow as pa
from threadpoolctl import ThreadpoolController

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
# The planner's memory estimates cover two solver threads, even where one thread reads blocks.
MIN_CORE_LIMIT = 2

_MAX_CORES: ContextVar[int | None] = ContextVar("max_cores", default=None)


def get_core_count() -> int:
    """Return the usable CPU count, capped by an enclosing `limit_cores` in this thread."""
    cpu_count = _count_cpus()
    return min(cpu_count, _MAX_CORES.get() or cpu_count)


@contextmanager
def limit_cores(thread_count: int) -> Iterator[None]:
    """Cap `get_core_count`, and so the threads of `parallel_map`, within this context.

    The cap is `thread_count`, but at least `MIN_CORE_LIMIT`.
    """
    token = _MAX_CORES.set(max(thread_count, MIN_CORE_LIMIT))
    try:
        yield
    finally:
        _MAX_CORES.reset(token)


def _count_cpus() -> int:
    """Return the CPU count of the affinity mask, capped by the cgroup CPU quota rounded up."""
    if hasattr(os, "sched_getaffinity"):
        cpu_count = len(os.sched_getaffinity(0))
    else:
        cpu_count = os.cpu_count() or 1
    quota = _read_cpu_quota()
    if quota is None:
        return cpu_count
    return max(1, min(cpu_count, math.ceil(quota)))


def get_memory_limit() -> int:
    """Return the minimum of physical memory, the cgroup limits and the rlimits, in bytes."""
    limits = [psutil.virtual_memory().total]
    for directory in _find_cgroup_directories("memory"):
        for file_name in ("memory.max", "memory.limit_in_bytes"):
            text = _read_system_file(directory / file_name)
            if text.isdigit():
                limits.append(int(text))
    if sys.platform == "linux":
        for rlimit in (psutil.RLIMIT_DATA, psutil.RLIMIT_AS):
            soft_limit, _ = psutil.Process().rlimit(rlimit)
            if soft_limit != psutil.RLIM_INFINITY:
                limits.append(soft_limit)
    return min(limits)


def release_unused_memory() -> None:
    """Return freed memory to the operating system.

    Arrow's allocator and glibc's both retain freed pages, and neither can reuse the other's.
    """
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        # musl has no malloc_trim.
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)


@cache
def limit_thread_pools() -> None:
    """Lower the BLAS, OpenMP and Arrow thread counts to the CPU quota, once per process.

    These libraries size their pools by the host's CPU count. Smaller pools are left unchanged.
    """
    if _read_cpu_quota() is None:
        return
    # SciPy bundles its own BLAS, and only loaded libraries can be configured.
    import scipy.linalg  # noqa: F401

    thread_count = _count_cpus()
    pa.set_cpu_count(min(pa.cpu_count(), thread_count))
    for library in ThreadpoolController().lib_controllers:
        if library.num_threads > thread_count:
            library.set_num_threads(thread_count)


@cache
def _read_cpu_quota() -> float | None:
    """Return the lowest CPU quota of the process's cgroup and its ancestors, in CPUs."""
    quotas = []
    for directory in _find_cgroup_directories("cpu"):
        quota, _, period = _read_system_file(directory / "cpu.max").partition(" ")
        if not quota:
            quota = _read_system_file(directory / "cpu.cfs_quota_us")
            period = _read_system_file(directory / "cpu.cfs_period_us")
        # An unlimited quota is "max" in cgroup v2 and "-1" in v1.
        if quota.isdigit() and period.isdigit() and int(period) > 0:
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the v2 and v1 directories of the process's cgroup and of its ancestors.

    A container may mount its own cgroup as the root. Then only the root directory exists.
    """
    mounts = [(CGROUP_ROOT, "/"), (CGROUP_ROOT / controller, "/")]
    for line in _read_system_file(PROCESS_CGROUP_FILE).splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers:
            mounts.append((CGROUP_ROOT, cgroup_path))
        elif controller in controllers.split(","):
            mounts.append((CGROUP_ROOT / controller, cgroup_path))
            mounts.append((CGROUP_ROOT / controllers, cgroup_path))
    for mount_point, cgroup_path in dict.fromkeys(mounts):
        relative_path = PurePosixPath(cgroup_path.lstrip("/"))
        for path in (relative_path, *relative_path.parents):
            yield mount_point / path


def _read_system_file(path: Path) -> str:
    """Return the stripped contents of `path`, or "" if it is missing or unreadable."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
