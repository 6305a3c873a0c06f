import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle.core import process
from treadle.core.options import Options
from treadle.tensors.memory import size_class

KIB = 1024
small = pytest.mark.mock_options(memory_limit="64KiB")


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**50))
def test_a_size_class_is_aligned_and_wastes_at_most_an_eighth(nbytes):
    size = size_class(nbytes)
    assert size % 64 == 0
    assert nbytes <= size <= max(nbytes + 64, nbytes * 1.125)
    assert size_class(size) == size


def test_a_freed_buffer_is_reused_until_trimmed(host_backend):
    address = np.asarray(host_backend.factory.ones(1000)).ctypes.data
    assert host_backend.memory.info().cached == 4096
    assert np.asarray(host_backend.factory.ones(1010)).ctypes.data == address
    assert (host_backend.memory.trim(), host_backend.memory.trim()) == (4096, 0)


@small
def test_a_refusal_gives_the_op_and_the_sizes(mock_backend):
    x = mock_backend.factory.ones(10 * KIB)
    with pytest.raises(MemoryError) as caught:
        x + 1
    assert str(caught.value) == "add: needs 40 KiB with 40 KiB in use, but the limit is 64 KiB"
    assert (caught.value.requested, caught.value.used) == (40 * KIB, 40 * KIB)
    assert mock_backend.status().last_error.startswith("OutOfMemoryError: add")


@small
def test_an_op_that_runs_out_halfway_frees_its_first_output(mock_backend):
    x = mock_backend.factory.ones(4 * KIB)
    mock_backend.ops.add_rms_norm(x, x, x)
    ballast = mock_backend.factory.ones(6 * KIB)
    with pytest.raises(treadle.OutOfMemoryError) as caught:
        mock_backend.ops.add_rms_norm(x, x, x)
    assert caught.value.used == 56 * KIB
    assert mock_backend.memory.info().used == x.nbytes + ballast.nbytes


@small
def test_tensors_in_dead_cycles_do_not_cause_a_refusal(mock_backend):
    gc.disable()
    try:
        for _ in range(3):
            cycle = [mock_backend.factory.ones(10 * KIB)]
            cycle.append(cycle)
            del cycle
    finally:
        gc.enable()
    assert mock_backend.memory.info().peak == 40 * KIB


@small
def test_used_and_cached_memory_together_stay_within_the_limit(mock_backend):
    for size in range(KIB, 60 * KIB, 3 * KIB):
        mock_backend.factory.empty(size, "uint8")
        assert mock_backend.memory.info().cached <= 64 * KIB


def test_the_cache_gives_way_when_the_device_itself_is_full(mock_backend, monkeypatch):
    mock_backend.factory.ones(KIB)

    def allocate(nbytes, lasting):
        raise MemoryError

    monkeypatch.setattr(mock_backend.engine, "allocate", allocate)
    with pytest.raises(treadle.OutOfMemoryError, match="the device has no more"):
        mock_backend.factory.ones(9 * KIB)
    assert mock_backend.memory.info().cached == 0


def test_accounts_balance_after_many_threads(mock_backend):
    def churn(size):
        for _ in range(200):
            mock_backend.factory.empty(size)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, [10, 10, 500, 500]))
    assert mock_backend.memory.info().used == 0


def test_options_come_from_arguments_and_then_the_environment(monkeypatch):
    monkeypatch.setenv("TREADLE_MEMORY_LIMIT", "2GiB")
    assert Options.read("cpu", memory_limit=None).memory_limit == 2**31
    assert Options.read("cpu", memory_limit="1MB").memory_limit == 10**6


@pytest.mark.parametrize("given", [{"memory_limit": 0}, {"memory_limit": "lots"}, {"thread": 2}])
def test_a_bad_option_is_named(given):
    with pytest.raises(treadle.InvalidArgumentError, match=f"cpu: bad option {next(iter(given))}="):
        Options.read("cpu", **given)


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
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": memberships, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert process.cpu_quota(tmp_path) == 3
    assert process.host_memory(tmp_path) == (2**20, 2**20)
