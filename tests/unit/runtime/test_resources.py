"""CPU quotas and memory limits, read from mock cgroup files."""

import os

import pyarrow as pa
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from beam_epca.runtime import resources
from beam_epca.transforms.options import local_options

HOST_CPU_COUNT = 16


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    """Return a function that writes /proc/self/cgroup and files under the cgroup root."""

    def clear_caches():
        resources._read_cpu_quota.cache_clear()
        resources.limit_thread_pools.cache_clear()

    def write_files(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, content in files.items():
            path = tmp_path / "cgroup" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "PROCESS_CGROUP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(HOST_CPU_COUNT), raising=False)
    clear_caches()
    yield write_files
    clear_caches()


def make_v1_quota(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, HOST_CPU_COUNT),
        ("0::/", {"cpu.max": "max 100000"}, HOST_CPU_COUNT),
        ("0::/", {"cpu.max": "6400000 100000"}, HOST_CPU_COUNT),
        ("0::/", {"cpu.max": "100000 0"}, HOST_CPU_COUNT),
        ("0::/", {"cpu.max": "200000 50000"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "200000 100000", "a/cpu.max": "500000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "500000 100000"}, 5),
        ("0::/a", {"other/cpu.max": "100000 100000"}, HOST_CPU_COUNT),
        ("1:cpu:/", make_v1_quota("cpu", -1), HOST_CPU_COUNT),
        ("1:cpu:/docker/not-mounted", make_v1_quota("cpu", 150_000), 2),
        ("2:cpuset:/x\n1:cpu,cpuacct:/a/b", make_v1_quota("cpu,cpuacct/a", 300_000), 3),
    ],
)
def test_core_count_follows_cpu_quota(mock_cgroups, membership, files, expected):
    mock_cgroups(membership, files)
    assert resources.get_core_count() == expected


def test_core_count_reads_quota_once(mock_cgroups):
    mock_cgroups("0::/", {"cpu.max": "200000 100000"})
    assert resources.get_core_count() == 2
    mock_cgroups("0::/", {"cpu.max": "400000 100000"})
    assert resources.get_core_count() == 2


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 2**28}),
        ("0::/a/b", {"a/b/memory.max": 2**28, "memory.max": 2**29}),
        ("4:memory:/a/b", {"memory/a/memory.limit_in_bytes": 2**28}),
    ],
)
def test_memory_limit_follows_lowest_cgroup_limit(mock_cgroups, membership, files):
    mock_cgroups(membership, files)
    assert resources.get_memory_limit() == 2**28


@pytest.mark.parametrize(("initial_count", "expected"), [(4, 2), (1, 1)])
def test_thread_pools_are_lowered_to_cpu_quota(mock_cgroups, initial_count, expected):
    mock_cgroups("0::/", {"cpu.max": "200000 100000"})
    arrow_count = pa.cpu_count()
    try:
        pa.set_cpu_count(initial_count)
        with threadpool_limits(initial_count):
            options = local_options("64GB")
            assert max(pool["num_threads"] for pool in threadpool_info()) == expected
        assert pa.cpu_count() == expected
    finally:
        pa.set_cpu_count(arrow_count)
    assert options.get_all_options()["direct_num_workers"] == 2
