import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle.tensors.memory import size_class
from treadle_testkit.helpers import wait_for

KIB, MIB = 1 << 10, 1 << 20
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


@small
def test_the_cache_gives_up_its_oldest_blocks_and_only_what_is_needed(mock_backend):
    for size in 16, 8, 32:
        mock_backend.factory.empty(size * KIB, "uint8")
    held = mock_backend.factory.empty(20 * KIB, "uint8")
    info = mock_backend.memory.info()
    assert (info.used, info.cached) == (held.nbytes, (8 + 32) * KIB)


def test_with_no_limit_the_cache_follows_the_tensors_and_not_the_weights(host_backend):
    cache = host_backend.factory.kv_cache(256, 256, 8, 64)
    assert cache.nbytes >= 128 * MIB
    for size in range(MIB, 16 * MIB, MIB // 8):
        host_backend.factory.empty(size, "uint8")
        assert host_backend.memory.info().cached <= (2 * 16 + 64) * MIB


def test_a_crowd_of_tiny_tensors_is_not_all_cached(host_backend):
    crowd = [host_backend.factory.empty(1) for _ in range(5000)]
    blocks = [weakref.ref(tensor.buffer.block.handle) for tensor in crowd]
    crowd.clear()
    host_backend.factory.empty(1)
    assert sum(block() is not None for block in blocks) < 2000


def test_what_will_not_be_cached_is_freed_as_it_is_dropped(host_backend):
    held = [host_backend.factory.kv_cache(4, 4, 1, 8), host_backend.factory.ones(4)]
    blocks = [weakref.ref(each.buffer.block.handle) for each in held]
    del held[0]
    assert blocks[0]() is None
    wait_for(host_backend.shutdown)
    del held[0]
    assert blocks[1]() is None


def test_a_finalizer_in_a_dead_cycle_still_has_its_tensors(host_backend):
    seen = []

    class Session:
        def __del__(self):
            host_backend.factory.full(4, 7)
            seen.append(self.state.tolist())

    session = Session()
    session.state, session.cycle = host_backend.factory.ones(4), session
    del session
    gc.collect()
    assert seen == [[1] * 4]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_childs_writes_stay_its_own(host_backend):
    values = np.asarray(host_backend.factory.ones(MIB))
    if (child := os.fork()) == 0:
        values[:] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert (values == 1).all()
