"""The memory limit, and the accounts behind it."""

import numpy as np
import pytest

from treadle.registry import BackendFactory
from treadle_interfaces import ComputeBackend, DataType, OutOfMemoryError
from treadle_testkit.conformance.base import Suite, on_each_loop
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.records import RECORDS
from treadle_testkit.conformance.samples import Draw
from treadle_testkit.helpers import no_leaks

MIB = 1 << 20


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
            args = RECORDS[name].sample(Draw([self.seed], 0, DataType.FLOAT32, ()))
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
