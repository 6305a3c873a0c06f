"""The memory limit, and the accounts behind it."""

import inspect
import itertools
import sys
from collections.abc import Callable
from types import FrameType

import numpy as np
import psutil
import pytest

from treadle.registry import BackendFactory
from treadle.tensors.memory import size_class
from treadle.tensors.tensor import CPU
from treadle_interfaces import ComputeBackend, OutOfMemoryError
from treadle_testkit.conformance.base import Suite, on_each_loop
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.records import RECORDS
from treadle_testkit.helpers import initialized, no_leaks

KIB, MIB = 1 << 10, 1 << 20


def _resident() -> int:
    return int(psutil.Process().memory_info().rss)


def _needs_host_memory(backend: ComputeBackend) -> None:
    if backend.is_accelerated or sys.platform != "linux":
        pytest.skip("only tensors in host memory show in the resident size, and exactly on Linux")


def _interrupt(work: Callable[[], object], point: int) -> bool:
    """Run `work` with a Ctrl-C at that point of the runtime's code, if it gets so far.

    The points are where Python looks for signals: a function's start, and the end of a C call.
    """
    passed = 0

    def profile(frame: FrameType, event: str, _: object) -> None:
        nonlocal passed
        # Closing a generator counts as a call, but looks for no signal.
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (starts or event == "c_return") and frame.f_globals["__name__"].startswith("treadle."):
            passed += 1
            if passed > point:
                raise KeyboardInterrupt  # This also ends the profiling.

    previous = sys.getprofile()
    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(previous)
    assert passed <= point, "a KeyboardInterrupt was swallowed"
    return False


class MemoryTests(Suite):
    def test_memory_is_counted_while_it_is_held(self, backend: ComputeBackend) -> None:
        before = backend.memory.info()
        assert 0 < before.free <= before.total
        view = backend.factory.empty(MIB // 4)[:1]
        during = backend.memory.info()
        assert MIB <= during.used - before.used <= 1.25 * MIB
        assert during.pressure == pytest.approx(during.used / during.limit)
        del view
        after = backend.memory.info()
        assert (after.used, after.peak) == (before.used, during.peak)
        assert during.peak >= during.used
        assert backend.memory.trim() == after.cached
        assert backend.memory.info().cached == 0

    def test_no_op_leaks(self, backend: ComputeBackend) -> None:
        for name in sorted(RECORDS.keys() & backend.capabilities().supported_ops):
            args = RECORDS[name].example(self.seed)
            with no_leaks(backend):
                RECORDS[name].run(backend, **place(backend, args))
                backend.factory.zeros(1).to_numpy()  # Work in flight may hold its buffers.

    @on_each_loop
    async def test_the_limit_refuses_before_allocating(
        self, backend_factory: BackendFactory
    ) -> None:
        async with backend_factory(memory_limit=64 * MIB) as backend:
            assert backend.memory.info().limit == backend.capabilities().total_memory == 64 * MIB
            with pytest.raises(OutOfMemoryError):
                backend.weights.put("w", np.broadcast_to(np.float32(1), (32, MIB)))
            with pytest.raises(OutOfMemoryError):
                backend.factory.ones((4096, 1)) + backend.factory.ones(8192)
            assert backend.memory.info().peak < MIB
            assert not backend.weights

    @on_each_loop
    async def test_a_retry_has_the_room_of_the_job_that_ran_out(
        self, backend_factory: BackendFactory
    ) -> None:
        def hoard(count: int) -> int:
            held = [backend.factory.empty(MIB // 4) for _ in range(count)]
            return len(held)

        async with backend_factory(memory_limit=8 * MIB) as backend:
            used = backend.memory.info().used
            with pytest.raises(OutOfMemoryError) as caught:
                await backend.run(hoard, 9)
            assert backend.memory.info().used == used
            assert await backend.run(hoard, 7) == 7
            assert caught.value.limit == 8 * MIB
            assert backend.factory.empty(7 * MIB // 4).size  # Cached buffers give way.

    @on_each_loop
    async def test_weights_count_until_removed_or_shut_down(
        self, backend_factory: BackendFactory
    ) -> None:
        weight = np.zeros(3 * MIB // 4, np.float32)
        async with backend_factory(memory_limit=4 * MIB) as backend:
            backend.weights.put("first", weight)
            with pytest.raises(OutOfMemoryError):
                backend.weights.put("second", weight)
            backend.weights.remove("first")
            backend.weights.put("second", weight)
        info = backend.memory.info()
        assert (info.used, info.cached, len(backend.weights)) == (0, 0, 0)

    @pytest.mark.parametrize(
        "ranges",
        [[(4 * KIB, 30 * MIB)], [(8 * KIB, 128 * KIB), (MIB, 30 * MIB)]],
        ids=["mixed", "small then large"],
    )
    def test_resident_memory_follows_the_limit_and_trim_returns_it(
        self, backend_factory: BackendFactory, ranges: list[tuple[int, int]]
    ) -> None:
        limit, random = 256 * MIB, np.random.default_rng(self.seed)
        with initialized(backend := backend_factory(memory_limit=limit)):
            _needs_host_memory(backend)
            for size in MIB, 30 * MIB:  # Compiling takes memory too.
                backend.factory.ones(size, "uint8")
            backend.memory.trim()
            before, held = _resident(), list[object]()
            for least, most in ranges:
                made = 0
                while made < 3 * limit:
                    # Whole size classes, so that every byte that is counted is also written.
                    size = size_class(int(least * (most / least) ** random.random()))
                    while backend.status().memory_usage[CPU] + size > limit:
                        held.pop(random.integers(len(held)))
                    held.append(backend.factory.ones(size, "uint8"))
                    made += size
                    assert _resident() - before <= 1.15 * limit
            held.clear()
            backend.memory.trim()
            assert _resident() - before <= 0.1 * limit

    @pytest.mark.parametrize("size", [64 * KIB, 4 * MIB])
    def test_a_removed_weight_leaves_resident_memory(
        self, backend: ComputeBackend, size: int
    ) -> None:
        _needs_host_memory(backend)
        weight, names = np.ones(size // 4, np.float32), list(map(str, range(64 * MIB // size)))
        for name in *names, "last":
            backend.weights.put(name, weight)
        loaded = _resident()
        for name in names:
            backend.weights.remove(name)
        assert loaded - _resident() >= 60 * MIB

    @pytest.mark.parametrize("trimmed", [False, True], ids=["cached", "fresh"])
    def test_an_interrupt_is_raised_and_spoils_nothing(
        self, backend: ComputeBackend, trimmed: bool
    ) -> None:
        x = backend.factory.from_numpy([1.0, 2.0])

        def work() -> None:
            (x + x) + x
            if trimmed:
                backend.memory.trim()

        work()
        backend.factory.zeros(1).to_numpy()  # Work in flight may hold its buffers.
        used = backend.memory.info().used
        for point in itertools.count():
            if not _interrupt(work, point):
                break
            double = x + x
            assert ((double + x).tolist(), double.tolist()) == ([3, 6], [2, 4])
            del double
            assert backend.memory.info().used == used
            work()
