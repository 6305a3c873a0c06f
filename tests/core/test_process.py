import os
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

import treadle
from treadle.core import process
from treadle.engine import base

MIB = 1 << 20
V1_UNLIMITED = 9223372036854771712


def make_cgroups(root, memberships, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": memberships, **named}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def stat(**mebibytes):
    return "\n".join(f"{key} {amount * MIB}" for key, amount in mebibytes.items())


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/app/cpu.max": "max 100000",
                "pod/cpu.max": "250000 100000",
                "pod/app/memory.max": "1048576",
                "pod/memory.max": "max",
            },
        ),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {
                "cpu/cpu.cfs_quota_us": "250000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1048576",
            },
        ),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_defaults_follow_the_containers_quota(tmp_path, monkeypatch, memberships, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert process.cpu_quota(tmp_path) == 64
    make_cgroups(tmp_path, memberships, files)
    assert process.cpu_quota(tmp_path) == 3
    assert process.host_memory(tmp_path) == (2**20, 2**20)


CONTAINERS = {
    "v2": ("0::/", {"memory.max": 1024 * MIB, "memory.current": 900 * MIB}, 124),
    "v2, memory.high": (
        "0::/",
        {"memory.max": "max", "memory.high": 1024 * MIB, "memory.current": 900 * MIB},
        124,
    ),
    "v2, page cache but not shared memory": (
        "0::/",
        {
            "memory.max": 1024 * MIB,
            "memory.current": 1000 * MIB,
            "memory.stat": stat(anon=850, file=150, shmem=50, active_file=30, inactive_file=70),
        },
        124,
    ),
    "v2, a neighbour fills the parent": (
        "0::/pod/app",
        {
            "pod/app/memory.max": 1024 * MIB,
            "pod/app/memory.current": 100 * MIB,
            "pod/memory.max": 2048 * MIB,
            "pod/memory.current": 2000 * MIB,
        },
        48,
    ),
    "v2, past memory.high": (
        "0::/",
        {"memory.max": 2048 * MIB, "memory.high": 1024 * MIB, "memory.current": 1100 * MIB},
        0,
    ),
    "v1, page cache in the groups below": (
        "3:memory:/pod/app\n0::/",
        {
            "memory/pod/app/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/pod/memory.limit_in_bytes": 1024 * MIB,
            "memory/pod/memory.usage_in_bytes": 1000 * MIB,
            "memory/pod/memory.stat": stat(
                inactive_file=1, total_active_file=30, total_inactive_file=70
            ),
        },
        124,
    ),
}


@pytest.mark.parametrize(("memberships", "files", "free"), CONTAINERS.values(), ids=CONTAINERS)
def test_free_memory_is_what_the_container_has_left(
    tmp_path, monkeypatch, memberships, files, free
):
    machine = SimpleNamespace(total=65536 * MIB, available=32768 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(base, "host_memory", partial(process.host_memory, tmp_path))
    make_cgroups(tmp_path, memberships, files)
    info = treadle.registry.create("cpu").memory.info()
    assert (info.total, info.free) == (1024 * MIB, free * MIB)
