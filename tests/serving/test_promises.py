"""What a service relies on, checked on the real CPU backend."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from safetensors.numpy import save_file

import treadle
from serving.jobs import Call
from treadle.core.process import cpu_quota
from treadle.serving import background

pytestmark = pytest.mark.anyio


class LongProduct:
    """A job of one matmul, too long to end before a test that has seen it start can cancel it."""

    def __init__(self, backend):
        self.backend, self.x = backend, backend.factory.ones((2800, 2800))
        self.finished, self._started = False, threading.Event()
        backend.ops.matmul(self.x, self.x)  # So that no compiling comes before the kernel.

    def __call__(self):
        self._started.set()
        self.backend.ops.matmul(self.x, self.x)
        self.finished = True

    async def running(self):
        """Its output is allocated after the last check that comes before the kernel."""
        await anyio.to_thread.run_sync(self._started.wait)
        while self.backend.memory.info().used < 2 * self.x.nbytes:
            await anyio.lowlevel.checkpoint()

    def assert_stopped(self):
        assert not self.finished
        assert self.backend.status().jobs_running == 0
        assert self.backend.memory.info().used < 2 * self.x.nbytes


@pytest.fixture
async def product():
    async with treadle.registry.create("cpu", threads=2) as backend:
        yield await backend.run(LongProduct, backend)


async def test_a_cancel_scope_stops_a_running_matmul(product):
    async with background() as tasks:
        Call(tasks, product.backend.run, product)
        await product.running()
    product.assert_stopped()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_task_cancel_and_asyncio_timeout_stop_a_running_matmul(product, anyio_backend):
    async def within(limit):
        async with limit:
            await product.backend.run(product)

    task = asyncio.create_task(product.backend.run(product))
    await product.running()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    product.assert_stopped()

    task = asyncio.create_task(within(limit := asyncio.timeout(None)))
    await product.running()
    limit.reschedule(0)
    with pytest.raises(TimeoutError):
        await task
    product.assert_stopped()


async def test_shutdown_cancels_a_running_matmul(product):
    async with background() as tasks:
        call = Call(tasks, product.backend.run, product)
        await product.running()
        await product.backend.shutdown()
        with pytest.raises(treadle.JobCancelledError):
            await call.outcome()
    product.assert_stopped()


async def test_computing_capturing_and_loading_happen_off_the_loop(cpu, tmp_path):
    save_file({"w": np.ones(4, np.float32)}, path := tmp_path / "w.safetensors")
    threads = []

    def note(*_):
        threads.append(threading.current_thread())

    await cpu.run(note)
    await cpu.capture(note)
    await cpu.weights.load(path, progress=note)
    assert len(threads) >= 3
    assert threading.current_thread() not in threads


async def test_a_weight_removed_under_a_job_keeps_its_values(cpu):
    cpu.weights.put("w", np.full(4096, 3, np.float32))
    taken, removed = threading.Event(), threading.Event()

    def job():
        weight = cpu.weights["w"]
        taken.set()
        removed.wait()
        return cpu.ops.sum(weight).tolist()

    async with background() as tasks:
        call = Call(tasks, cpu.run, job)
        await anyio.to_thread.run_sync(taken.wait)
        cpu.weights.put("w", np.zeros(4096, np.float32), replace=True)
        cpu.weights.remove("w")
        removed.set()
        assert await call.outcome() == 3 * 4096
    assert cpu.memory.info().used == 0


async def test_weights_over_the_limit_are_refused_before_allocating(cpu, tmp_path):
    tensors = {f"w{at}": np.zeros(4 << 20, np.float32) for at in range(8)}
    save_file(tensors, path := tmp_path / "large.safetensors")
    with pytest.raises(treadle.OutOfMemoryError, match=r"128 MiB .* 64 MiB"):
        await cpu.weights.load(path)
    assert (cpu.memory.info().peak, len(cpu.weights)) == (0, 0)


async def test_a_retry_inside_the_except_block_has_the_memory(cpu):
    def job(count):
        tensors = [cpu.factory.ones(5 << 20) for _ in range(count)]
        return len(tensors)

    try:
        outcome = await cpu.run(job, 4)
    except treadle.OutOfMemoryError:
        outcome = cpu.memory.info().used, await cpu.run(job, 3)
    assert outcome == (0, 3)


async def test_a_replay_outlives_its_inputs_and_overwrites_nothing(cpu):
    def scale_by(factor):
        return lambda x: cpu.ops.relu(x) * factor + x

    graph = await cpu.capture(scale_by(cpu.factory.full(64, 3)), cpu.factory.ones(64))
    bystanders = [cpu.factory.full(64, 7) for _ in range(8)]
    assert (await cpu.run(graph, cpu.factory.full(64, 2))).tolist() == [8] * 64
    assert [tensor.tolist() for tensor in bystanders] == [[7] * 64] * 8


async def test_any_thread_may_call_any_op(cpu):
    def product(value):
        x = cpu.factory.full((256, 256), value)
        return np.unique((x @ x).to_numpy()).tolist()

    async with background() as tasks:
        calls = [Call(tasks, anyio.to_thread.run_sync, product, value) for value in range(8)]
        assert [await call.outcome() for call in calls] == [[256 * n * n] for n in range(8)]


def test_the_cpu_backend_describes_itself_and_keeps_to_the_quota():
    backend = treadle.registry.create("cpu", threads=4 * os.cpu_count())
    assert (backend.name, backend.is_accelerated) == ("cpu", False)
    assert backend.device_count() >= 1
    assert 0 < backend.memory.info().free <= backend.memory.info().total
    assert backend.status().backend_specific["threads"] == cpu_quota()


def in_a_process(body, loop="asyncio", warning="", **environment):
    code = f"""
import os, threading, anyio, treadle
async def main():
    backend = treadle.registry.create("cpu")
    await backend.initialize()
    x = backend.factory.ones((512, 512))
    def product():
        return (x @ x).tolist()[0][0]
    await backend.run(product)
{body}
anyio.run(main, backend={loop!r})
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    assert warning in done.stderr if warning else not done.stderr
    return done.stdout


def test_the_interpreter_exits_cleanly_during_a_job(anyio_backend):
    body = """
    started = threading.Event()
    def job():
        while x @ x is not None:
            started.set()
    threading.Thread(target=anyio.run, args=(quietly, backend.run, job), daemon=True).start()
    started.wait()
async def quietly(*call):
    try:
        await call[0](*call[1:])
    except treadle.JobCancelledError:
        pass
"""
    in_a_process(body, anyio_backend)


def test_a_forked_child_computes_after_its_parent_used_threads(anyio_backend):
    body = """
    if not os.fork():
        print(product(), flush=True)
        os._exit(0)
    os.wait()
"""
    assert in_a_process(body, anyio_backend) == "512.0\n"


def test_asking_for_cuda_where_there_is_none_gives_the_reason(anyio_backend):
    body = """
    try:
        await treadle.registry.create("cuda").initialize()
    except treadle.BackendUnavailableError as error:
        print(error)
"""
    assert in_a_process(body, anyio_backend, CUDA_VISIBLE_DEVICES="").startswith("cuda: ")


@pytest.mark.integration
def test_eight_cold_processes_compile_side_by_side_and_a_warm_one_agrees(tmp_path):
    def compute(*ops):
        body = f"""
    a, b = (backend.factory.full(4, value) for value in (4, 2))
    for op in {ops}:
        operands = (a, b) if op in ("add", "sub", "mul", "div") else (a,)
        print(getattr(backend.ops, op)(*operands).to_numpy().max())
"""
        return list(map(float, in_a_process(body, TREADLE_CACHE_DIR=str(tmp_path)).split()))

    ops = ["add", "sub", "mul", "div", "sqrt", "relu", "sum", "softmax"]
    with ThreadPoolExecutor(len(ops)) as pool:
        cold = [value for (value,) in pool.map(compute, ops)]
    assert cold == compute(*ops) == [6, 2, 8, 2, 2, 4, 16, 0.25]


@pytest.mark.integration
def test_kernels_work_with_nowhere_to_cache_them(tmp_path):
    (tmp_path / "file").touch()
    home = str(tmp_path / "file" / "home")
    nowhere = {"HOME": home, "XDG_CACHE_HOME": "", "TREADLE_CACHE_DIR": ""}
    assert in_a_process("    print(product())", warning="cannot be written", **nowhere) == "512.0\n"
