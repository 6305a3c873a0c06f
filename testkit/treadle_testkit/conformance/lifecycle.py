"""Initializing, running, cancelling and shutting down, on each event loop."""

import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread
import pytest

from treadle.registry import BackendFactory
from treadle.serving import kept
from treadle_interfaces import (
    BackendUnavailableError,
    ComputeBackend,
    DeadlockError,
    DeviceError,
    JobAbortedError,
    JobCancelledError,
    NotInitializedError,
)
from treadle_testkit.conformance.base import PATIENCE, Suite, on_each_loop


async def until(event: threading.Event) -> None:
    assert await anyio.to_thread.run_sync(event.wait, PATIENCE), "the job never started"


async def within_patience(call: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """So that a deadlock fails its test."""
    with anyio.fail_after(PATIENCE):
        return await call(*args)


def block_on(call: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """Await `call(*args)` from inside a job, on an event loop of the job's own."""
    with suppress(ImportError):
        import sniffio

        # The job has its caller's context, in which a loop is already running.
        sniffio.current_async_library_cvar.set(None)
    return anyio.run(within_patience, call, *args)


class Endless:
    """A job that computes until it is stopped."""

    def __init__(self, backend: ComputeBackend) -> None:
        self._backend = backend
        self.started, self.ended = threading.Event(), threading.Event()
        self.gave_up = False

    def __call__(self) -> None:
        give_up = threading.Timer(PATIENCE, setattr, (self, "gave_up", True))
        give_up.start()
        try:
            x = self._backend.factory.ones(4)
            self.started.set()
            while not self.gave_up:
                x = x * 1
        finally:
            give_up.cancel()
            self.started.set()  # After an early failure, too, so that the test does not wait.
            self.ended.set()


class LifecycleTests(Suite):
    def test_a_backend_describes_itself_before_initialize(
        self, backend_factory: BackendFactory
    ) -> None:
        backend = backend_factory()
        assert isinstance(backend, ComputeBackend)
        assert all((backend.name, backend.version, backend.device_name))
        devices = backend.capabilities().supported_devices
        assert backend.device_count() == len(devices) >= 1
        assert all(map(backend.supports_device, devices))
        assert backend.device in devices
        assert not backend.supports_device("cuda:99")
        assert backend.is_accelerated == (devices[0].kind != "cpu")

    @on_each_loop
    async def test_it_computes_only_between_initialize_and_shutdown(
        self, backend_factory: BackendFactory
    ) -> None:
        backend = backend_factory()
        for _ in range(2):
            status = backend.status()
            assert (status.is_initialized, status.is_ready) == (False, False)
            assert status.active_devices == ()
            with pytest.raises(NotInitializedError, match="initialize"):
                backend.factory.zeros(1)
            with pytest.raises(NotInitializedError):
                await backend.run(print)
            async with backend:
                x = backend.factory.ones(2)
                status = backend.status()
                assert (status.is_initialized, status.is_ready) == (True, True)
                assert status.active_devices == (x.device,) == (backend.device,)
                assert (x + x).tolist() == [2, 2]
            with pytest.raises(NotInitializedError):
                backend.ops.add(x, x)
        await backend.shutdown()

    @on_each_loop
    async def test_initialize_may_be_repeated_or_concurrent(
        self, backend_factory: BackendFactory
    ) -> None:
        backend = backend_factory()
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(backend.initialize)
        backend.weights.put("w", [4.0])
        async with backend:
            assert backend.weights["w"].tolist() == [4]

    @on_each_loop
    async def test_a_missing_device_is_never_replaced_by_another(
        self, backend_factory: BackendFactory
    ) -> None:
        backend = backend_factory()
        with pytest.raises((BackendUnavailableError, DeviceError), match="cuda:99"):
            await backend.initialize("cuda:99")
        assert not backend.status().is_initialized

    @on_each_loop
    async def test_jobs_run_in_order_off_the_loop(self, backend_factory: BackendFactory) -> None:
        started, release, order = threading.Event(), threading.Event(), []

        def hold() -> None:
            started.set()
            order.append(release.wait(PATIENCE) and "first")

        async with backend_factory() as backend, anyio.create_task_group() as tasks:
            assert await backend.run(threading.get_ident) != threading.get_ident()
            tasks.start_soon(backend.run, hold)
            await until(started)
            for name in "second", "third":
                tasks.start_soon(backend.run, order.append, name)
                await anyio.wait_all_tasks_blocked()
            busy = backend.status()
            release.set()
            await backend.synchronize()
            assert order == ["first", "second", "third"]
            assert (busy.jobs_running, busy.jobs_queued) == (1, 2)
            assert (backend.status().jobs_running, backend.status().jobs_queued) == (0, 0)

    @on_each_loop
    async def test_a_failed_job_harms_only_itself(self, backend_factory: BackendFactory) -> None:
        async with backend_factory() as backend:
            assert backend.status().last_error is None
            with pytest.raises(ZeroDivisionError):
                await backend.run(divmod, 1, 0)
            assert "ZeroDivisionError" in str(backend.status().last_error)
            assert backend.status().is_ready
            assert (await backend.run(backend.factory.ones, 2)).tolist() == [1, 1]

    @on_each_loop
    async def test_a_job_that_exits_leaves_the_loop_running(
        self, backend_factory: BackendFactory
    ) -> None:
        def leave(kind: type[BaseException]) -> None:
            raise kind(3)

        async with backend_factory() as backend:
            for kind in SystemExit, KeyboardInterrupt, GeneratorExit:
                with pytest.raises(BaseException, match="3") as caught:
                    await backend.run(leave, kind)
                assert caught.type is JobAbortedError
                assert isinstance(caught.value.__cause__, kind)
                assert kind.__name__ in str(backend.status().last_error)
            assert (await backend.run(backend.factory.ones, 2)).tolist() == [1, 1]

    @on_each_loop
    async def test_a_job_that_awaits_its_own_backend_is_refused(
        self, backend_factory: BackendFactory
    ) -> None:
        async with backend_factory() as backend:
            for method in "run", "capture", "synchronize", "initialize", "shutdown":
                args = [list] if method in ("run", "capture") else []
                with pytest.raises(DeadlockError, match=f"{method}: .* directly"):
                    await backend.run(block_on, getattr(backend, method), *args)
            assert (await backend.run(backend.factory.ones, 2)).tolist() == [1, 1]

    @on_each_loop
    async def test_a_job_that_reaches_its_backend_through_the_loop_is_refused(
        self, backend_factory: BackendFactory
    ) -> None:
        loop = anyio.lowlevel.current_token()

        def job() -> None:
            anyio.from_thread.run(within_patience, backend.run, list, token=loop)

        async with backend_factory() as backend:
            with pytest.raises(DeadlockError):
                await backend.run(job)

    @on_each_loop
    async def test_shutdown_frees_what_jobs_kept(self, backend_factory: BackendFactory) -> None:
        backend = backend_factory()
        kept(backend)["early"] = "kept before initialize"
        async with backend:
            kept(backend)["model"] = model = Endless(backend)
            kept(backend)["cache"] = backend.factory.ones(1024)
            alive = weakref.ref(model)
            del model
            assert "early" in kept(backend)
        assert (kept(backend), alive(), backend.memory.info().used) == ({}, None, 0)

    @on_each_loop
    async def test_cancelling_stops_a_job_before_the_await_returns(
        self, backend_factory: BackendFactory
    ) -> None:
        async with backend_factory() as backend:
            job, used = Endless(backend), backend.memory.info().used
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(backend.run, job)
                await until(job.started)
                tasks.cancel_scope.cancel()
            assert job.ended.is_set()
            assert not job.gave_up
            assert backend.memory.info().used == used
            assert (await backend.run(backend.factory.ones, 2)).tolist() == [1, 1]

    @on_each_loop
    async def test_shutdown_stops_running_and_queued_jobs(
        self, backend_factory: BackendFactory
    ) -> None:
        async def expect_cancel(fn: Callable[[], Any]) -> None:
            with pytest.raises(JobCancelledError):
                await backend.run(fn)

        async with backend_factory() as backend, anyio.create_task_group() as tasks:
            running, queued = Endless(backend), Endless(backend)
            tasks.start_soon(expect_cancel, running)
            await until(running.started)
            tasks.start_soon(expect_cancel, queued)
            await anyio.wait_all_tasks_blocked()
            await backend.shutdown()
            assert running.ended.is_set()
            assert not queued.started.is_set()

    def test_status_is_live(self, backend: ComputeBackend) -> None:
        before = backend.status()
        x = backend.factory.ones(1024) + 1
        after = backend.status()
        assert after.operations_completed > before.operations_completed
        assert after.memory_usage[x.device] >= before.memory_usage[x.device] + x.nbytes

    def test_any_thread_may_call_ops(self, backend: ComputeBackend) -> None:
        def count_by(step: int) -> Any:
            x = backend.factory.zeros(33)
            for _ in range(self.examples):
                x = x + step
            return x.tolist()

        with ThreadPoolExecutor(4) as threads:
            totals = list(threads.map(count_by, range(4)))
        assert totals == [[self.examples * step] * 33 for step in range(4)]
