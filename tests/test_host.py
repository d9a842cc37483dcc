"""Default threads and free memory, on a made-up /proc and /sys."""

import os

import pytest
from infer_prof import host


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A machine of 4 cores with 2 threads each, where CPUs n and n + 4 are siblings."""

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    write_files(
        {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    )
    return write_files


@pytest.mark.parametrize(("cpus", "threads"), [(range(8), 4), ([0, 4], 1), ([0, 1, 5], 2)])
def test_one_thread_for_each_core_in_the_affinity_mask(cpus, threads, write, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
    assert host.default_threads() == threads


@pytest.mark.parametrize(
    ("membership", "files", "quota", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5, 1),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "300000 100000"}, 2.0, 2),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3.0, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None, 4),
    ],
)
def test_a_quota_limits_the_threads(membership, files, quota, threads, write):
    write({"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert (host.cpu_quota(), host.default_threads()) == (quota, threads)


def test_a_memory_limit_counts_but_the_page_cache_does_not(write):
    write({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 5000})
    write({"sys/fs/cgroup/memory.stat": "anon 1000\nfile 3900"})
    assert host.available_memory_bytes() == 4000


def capacities(*by_core):
    return {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": capacity for n, capacity in enumerate(by_core)}


@pytest.mark.parametrize(
    ("cpus", "files", "threads", "performance_cores"),
    [
        pytest.param(range(12), {"sys/devices/cpu_atom/cpus": "4-10,11"}, 4, 4, id="Intel 4+8"),
        pytest.param(range(10), {"sys/devices/cpu_atom/cpus": "2-9"}, 10, 2, id="Intel 2+8"),
        pytest.param(range(4, 8), {"sys/devices/cpu_atom/cpus": "4-11"}, 4, 4, id="pinned to efficiency cores"),
        pytest.param(range(8), capacities(*[414] * 4, *[1024] * 4), 4, 4, id="Arm 4+4"),
        pytest.param(range(8), capacities(*[280] * 3, *[850] * 4, 1024), 5, 5, id="Arm 1+4+3"),
        pytest.param(range(8), capacities(*[1000] * 6, 1024, 1024), 8, 8, id="two favoured cores"),
    ],
)
def test_efficiency_cores_go_unused_beside_enough_others(cpus, files, threads, performance_cores, write, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
    write({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": n for n in range(12)} | files)
    assert (host.default_threads(), host.performance_cores()) == (threads, performance_cores)
