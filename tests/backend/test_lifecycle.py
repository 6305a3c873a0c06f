import asyncio
import contextvars
import gc
import os
import subprocess
import sys
import textwrap
import threading

import anyio
import anyio.to_thread
import numpy as np
import pytest
from safetensors.numpy import save_file

import treadle
from treadle_testkit import MockBackend
from treadle_testkit.conformance.lifecycle import block_on

on_both_loops = pytest.mark.anyio


def worker_threads(name):
    return [thread for thread in threading.enumerate() if thread.name == f"treadle-{name}"]


@on_both_loops
async def test_concurrent_initializes_open_the_device_once():
    backend = MockBackend()
    gate = backend.script.gate("initialize")
    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(backend.initialize)
        await gate.reached()
        gate.release()
    backend.calls.assert_called("initialize", times=1)
    await backend.shutdown()


@on_both_loops
async def test_a_failed_initialize_leaves_nothing_and_can_be_retried():
    backend = MockBackend(name="failing")
    backend.script.fail("initialize", "unavailable", nth=1)
    with pytest.raises(treadle.BackendUnavailableError):
        await backend.initialize()
    assert [call.op for call in backend.calls] == ["initialize", "shutdown"]
    assert "BackendUnavailableError" in backend.status().last_error
    assert not worker_threads("failing")
    async with backend:
        assert backend.status().is_ready


@on_both_loops
async def test_a_cancelled_initialize_leaves_nothing():
    backend = MockBackend(name="cancelled")
    gate = backend.script.gate("initialize")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(backend.initialize)
        await gate.reached()
        tasks.cancel_scope.cancel()
    assert not backend.status().is_initialized
    backend.calls.assert_called("shutdown", times=1)
    assert not worker_threads("cancelled")


@on_both_loops
async def test_cancelling_one_initialize_does_not_fail_another():
    backend, scope = MockBackend(), anyio.CancelScope()
    gate = backend.script.gate("initialize", nth=1)

    async def impatient():
        with scope:
            await backend.initialize()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(impatient)
        await gate.reached()
        tasks.start_soon(backend.initialize)
        await anyio.wait_all_tasks_blocked()
        scope.cancel()
    assert backend.status().is_ready
    await backend.shutdown()


@on_both_loops
async def test_shutdown_during_initialize_wins():
    backend = MockBackend()
    gate = backend.script.gate("initialize")

    async def start():
        with pytest.raises(treadle.JobCancelledError):
            await backend.initialize()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(start)
        await gate.reached()
        await backend.shutdown()
    assert not backend.status().is_initialized


@on_both_loops
async def test_shutdown_finishes_even_when_cancelled():
    backend = MockBackend(name="leaving")
    with anyio.CancelScope() as scope:
        async with backend:
            scope.cancel()
    backend.calls.assert_called("shutdown", times=1)
    assert not worker_threads("leaving")


@on_both_loops
async def test_one_instance_drives_one_device():
    async with MockBackend("cuda:1") as backend:
        await backend.initialize("cuda:1")
        with pytest.raises(treadle.DeviceError, match="drives cuda:1"):
            await backend.initialize("cuda:0")
        assert backend.status().is_ready
        assert backend.device == "cuda:1"


@on_both_loops
async def test_a_job_may_await_another_backend_but_not_return_through_it():
    async with MockBackend() as first, MockBackend() as second:
        assert await first.run(block_on, second.run, abs, -1) == 1
        with pytest.raises(treadle.DeadlockError):
            await first.run(block_on, second.run, block_on, first.run, list)


@pytest.fixture
def weight_file(tmp_path):
    save_file({"w": np.ones(4, np.float32)}, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


@on_both_loops
@pytest.mark.parametrize("method", ["load", "initialize", "shutdown"])
async def test_a_progress_callback_cannot_wait_for_its_own_load(mock_backend, weight_file, method):
    call = {
        "load": lambda: mock_backend.weights.load(weight_file, "again."),
        "initialize": mock_backend.initialize,
        "shutdown": mock_backend.shutdown,
    }[method]
    with pytest.raises(treadle.DeadlockError, match=f"{method}: "):
        await mock_backend.weights.load(weight_file, progress=lambda _: block_on(call))
    assert mock_backend.status().is_ready
    await mock_backend.weights.load(
        weight_file, progress=lambda _: block_on(mock_backend.synchronize)
    )
    assert list(mock_backend.weights) == ["w"]


@on_both_loops
async def test_a_progress_callback_that_exits_fails_only_its_load(mock_backend, weight_file):
    with pytest.raises(treadle.JobAbortedError, match="SystemExit"):
        await mock_backend.weights.load(weight_file, progress=sys.exit)
    assert not mock_backend.weights


@pytest.mark.asyncio
async def test_a_job_that_blocks_on_a_task_is_refused(mock_backend):
    loop = asyncio.get_running_loop()

    def job():
        asyncio.run_coroutine_threadsafe(mock_backend.shutdown(), loop).result(30)

    with pytest.raises(treadle.DeadlockError):
        await mock_backend.run(job)
    assert mock_backend.status().is_ready


@pytest.mark.asyncio
@pytest.mark.parametrize("asks_while_the_job_runs", [True, False])
async def test_a_task_that_outlives_its_job_may_run_jobs(mock_backend, asks_while_the_job_runs):
    loop, may_ask, has_asked = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    async def follow_up():
        if not asks_while_the_job_runs:
            await may_ask.wait()
        loop.call_soon(has_asked.set)
        return await mock_backend.run(abs, -7)

    def job():
        future = asyncio.run_coroutine_threadsafe(follow_up(), loop)
        while asks_while_the_job_runs and not has_asked.is_set():
            mock_backend.factory.ones(1)
        return future

    future = await mock_backend.run(job)
    may_ask.set()
    assert await asyncio.wrap_future(future) == 7


@on_both_loops
async def test_a_cancelled_job_that_is_still_queued_never_runs(mock_backend):
    gate, ran = mock_backend.script.gate("full"), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(mock_backend.run, mock_backend.factory.ones, 1)
        await gate.reached()
        async with anyio.create_task_group() as waiting:
            waiting.start_soon(mock_backend.run, ran.append, 1)
            await anyio.wait_all_tasks_blocked()
            assert mock_backend.status().jobs_queued == 1
            waiting.cancel_scope.cancel()
        assert mock_backend.status().jobs_queued == 0
        gate.release()
    assert not ran


@pytest.mark.asyncio
async def test_repeated_task_cancel_still_waits_for_the_job(mock_backend):
    started, release = threading.Event(), threading.Event()
    task = asyncio.create_task(mock_backend.run(lambda: (started.set(), release.wait(30))))
    await anyio.to_thread.run_sync(started.wait)
    for _ in range(3):
        task.cancel()
        await anyio.wait_all_tasks_blocked()
        assert not task.done()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.asyncio
async def test_asyncio_timeout_stops_the_job(mock_backend, leak_check):
    gate = mock_backend.script.gate("add")

    async def expire():
        await gate.reached()
        timeout.reschedule(0)

    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(None) as timeout:
            expiry = asyncio.create_task(expire())
            await mock_backend.run(lambda: (mock_backend.factory.ones(9) + 1) * 2)
    await expiry
    mock_backend.calls.assert_not_called("mul")


@on_both_loops
async def test_a_weight_removed_under_a_job_lasts_until_it_ends(mock_backend):
    mock_backend.weights.put("w", [2.0])
    gate, results = mock_backend.script.gate("mul"), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(
            mock_backend.run, lambda: results.extend((mock_backend.weights["w"] * 3).tolist())
        )
        await gate.reached()
        used = mock_backend.memory.info().used
        mock_backend.weights.remove("w")
        assert mock_backend.memory.info().used == used
        gate.release()
    assert (results, mock_backend.memory.info().used) == ([6], 0)


@on_both_loops
async def test_jobs_see_the_callers_context_and_not_anyios_pool(mock_backend):
    request = contextvars.ContextVar("request")
    request.set("r-17")
    limiter = anyio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    async with limiter:
        assert await mock_backend.run(request.get) == "r-17"


@on_both_loops
async def test_run_refuses_what_it_cannot_call(mock_backend):
    for fn in anyio.sleep, 3:
        with pytest.raises(treadle.InvalidArgumentError, match="plain function"):
            await mock_backend.run(fn)


@on_both_loops
@pytest.mark.parametrize("where", ["add", "upload", "download", "synchronize"])
async def test_a_lost_device_stays_lost(mock_backend, where):
    def work():
        return (mock_backend.factory.from_numpy([1.0]) + 1).tolist()

    mock_backend.script.fail(where, "device_lost", nth=1)
    with pytest.raises(treadle.DeviceLostError):
        await mock_backend.run(work) if where == "synchronize" else work()
    assert not mock_backend.status().is_ready
    await mock_backend.shutdown()
    with pytest.raises(treadle.DeviceLostError):
        await mock_backend.initialize()


def test_a_forgotten_backend_gives_up_its_thread():
    backend = MockBackend(name="forgotten")
    anyio.run(backend.initialize)
    (thread,) = worker_threads("forgotten")
    del backend
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def run_script(source):
    preamble = "import anyio, os, threading\nfrom treadle_testkit import MockBackend\n"
    command = [sys.executable, "-c", preamble + textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    return done.returncode, done.stdout, done.stderr


def test_the_interpreter_exits_cleanly_during_a_job():
    assert run_script("""
        backend = MockBackend()
        gate = backend.script.gate("full", patience=300)
        async def serve():
            await backend.initialize()
            try:
                await backend.run(backend.factory.ones, 1)
            except RuntimeError:
                pass
        threading.Thread(target=anyio.run, args=[serve], daemon=True).start()
        gate.wait_reached()
    """) == (0, "", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_run_jobs():
    assert run_script("""
        backend = MockBackend()
        anyio.run(backend.initialize)
        x = backend.factory.ones(2)
        if os.fork() == 0:
            print(anyio.run(backend.run, lambda: (x + x).tolist()), flush=True)
            os._exit(0)
        os.wait()
    """)[:2] == (0, "[2.0, 2.0]\n")


def test_importing_loads_nothing_heavy():
    assert run_script("""
        import sys, treadle
        heavy = {"numba", "cupy", "triton", "ray", "ml_dtypes", "pydantic_settings", "gguf"}
        print(heavy & set(sys.modules))
    """) == (0, "set()\n", "")
