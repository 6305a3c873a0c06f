"""Finding, driving and losing a GPU."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

import treadle
from cuda.stand_in import interpreter
from cuda.stand_in.machine import HOST, ILLEGAL_ADDRESS
from treadle.cpu import CpuBackend
from treadle.cuda import CudaBackend, transfers
from treadle_interfaces import (
    BackendUnavailableError,
    DeviceError,
    DeviceLostError,
    InvalidArgumentError,
    OutOfMemoryError,
)

pytestmark = pytest.mark.anyio


def test_creating_a_backend_imports_neither_cupy_nor_triton():
    script = (
        "import sys, treadle; treadle.registry.create('cuda:1', memory_limit='1GiB').status();"
        "sys.exit('cupy' in sys.modules or 'triton' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_bad_options_are_refused():
    with pytest.raises(DeviceError, match="not a CUDA device"):
        CudaBackend("cpu")
    with pytest.raises(InvalidArgumentError, match="threads"):
        CudaBackend(threads=2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"driver_version": 0}, "no NVIDIA driver"),
        ({"driver_version": 11080}, "driver is for CUDA 11"),
        ({"driver_version": 12090}, "Replace it with cupy-cuda12x"),
        ({"capabilities": ()}, "sees no GPU"),
        ({"capabilities": (75,)}, r"8\.0 or newer, but found Stand-in 0 \(7\.5\)"),
    ],
)
async def test_an_unfit_machine_is_explained(machine, change, reason):
    vars(machine).update(change)
    with pytest.raises(BackendUnavailableError, match=reason) as refusal:
        await CudaBackend().initialize()
    assert (await treadle.registry.probe())["cuda"].reason == str(refusal.value)
    assert CudaBackend().device_count() == 0


@pytest.mark.parametrize("package", ["cupy", "triton"])
def test_a_missing_package_is_named_with_the_cure(machine, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(BackendUnavailableError, match=rf"{package} is not installed.*cupy-cuda12x"):
        CudaBackend().capabilities()


def test_a_cupy_that_does_not_load_gives_its_reason(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart.so.13 is missing')")
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BackendUnavailableError, match=r"does not load \(libcudart"):
        CudaBackend().capabilities()


async def test_a_gpu_that_computes_wrongly_is_never_ready(machine, monkeypatch):
    monkeypatch.setattr(interpreter, "_dp4a", lambda a, b, total: total)
    backend = CudaBackend()
    with pytest.raises(BackendUnavailableError, match="a quantized product is wrong"):
        await backend.initialize()
    assert not backend.status().is_ready


def test_describing_a_gpu_makes_no_context(install):
    machine = install(capabilities=(90, 70, 80))
    backend = CudaBackend("cuda:2")
    assert backend.capabilities().supported_devices == ("cuda:0", "cuda:2")
    assert (backend.capabilities().architecture, backend.device_name) == ("sm_80", "Stand-in 2")
    assert backend.capabilities().extra == {"multiprocessors": 4, "shared_memory": 166912}
    assert backend.memory.info().total == machine.memory
    assert not machine.contexts


async def test_a_backend_touches_its_own_gpu_alone(install):
    machine = install(capabilities=(90, 90))
    async with CudaBackend("cuda:1") as backend:
        assert (backend.factory.ones(3) + 1).tolist() == [2, 2, 2]
    assert machine.contexts == {1}


async def test_a_thread_keeps_its_current_device(install):
    machine = install(capabilities=(90, 90))
    sys.modules["cupy"].cuda.runtime.setDevice(0)
    async with CudaBackend("cuda:1") as backend:
        backend.factory.ones(3)
        assert machine.thread.device == 0


async def test_tensors_move_between_gpus_and_the_cpu(install):
    install(capabilities=(90, 80))
    async with CudaBackend() as first, CudaBackend("cuda:1") as second, CpuBackend() as cpu:
        x = cpu.factory.from_numpy([1.0, 2.0])
        for backend in first, second, cpu:
            x = x.to_device(backend) * 2
            assert x.device == backend.status().active_devices[0]
        assert x.tolist() == [8, 16]


async def test_a_transfer_may_be_larger_than_all_the_pinned_buffers(backend):
    values = np.arange(5 * transfers.CHUNK // 4 + 3, dtype=np.int32)
    assert np.array_equal(backend.factory.from_numpy(values).to_numpy(), values)


async def test_a_full_device_refuses_and_recovers(machine, backend):
    neighbour = machine.allocate(machine.memory - (1 << 20), 0)
    with pytest.raises(OutOfMemoryError, match="the device has no more"):
        backend.factory.empty(1 << 20)
    machine.free(neighbour)
    assert backend.factory.empty(1 << 20).size == 1 << 20
    assert backend.status().is_ready


async def test_a_block_that_the_collector_returns_is_still_allocated(backend):
    cycle = [backend.factory.ones(64)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert backend.memory.info().cached
    assert backend.factory.full(64, 2).tolist() == [2] * 64


async def test_shutdown_frees_device_and_pinned_memory(machine):
    async with CudaBackend() as backend:
        backend.weights.put("w", np.ones((4, 32)), "q8_0")
        graph = await backend.capture(backend.ops.exp, backend.factory.ones(4))
        assert machine.used(0)
        assert machine.used(HOST)
    gc.collect()
    assert graph is not None
    assert machine.used(0) == machine.used(HOST) == 0


@pytest.mark.parametrize("how", ["op", "read"])
async def test_a_sticky_error_turns_the_backend_unready_for_good(machine, backend, how):
    x = backend.factory.ones(4)
    machine.failure = ILLEGAL_ADDRESS, "an illegal memory access"
    with pytest.raises(DeviceLostError, match="illegal memory access"):
        x + x if how == "op" else x.tolist()
    assert not backend.status().is_ready
    await backend.shutdown()
    with pytest.raises(DeviceLostError):
        await backend.initialize()


async def test_an_op_in_a_forked_child_says_to_spawn(machine, backend):
    x = backend.factory.ones(4)
    backend.engine.session.driver.after_fork()
    with pytest.raises(DeviceLostError, match="spawn"):
        x + x


async def test_a_replay_is_one_graph_launch(machine, backend):
    x = backend.factory.ones(4)
    graph = await backend.capture(lambda x: (x + 1) * (x + 2), x)
    machine.launched.clear()
    assert graph(x).tolist() == [6] * 4
    assert machine.launched == ["map_elements", "graph", "map_elements"]  # Copies in and out.


async def test_the_host_runs_only_a_little_ahead_of_the_device(machine, backend):
    x = backend.factory.ones(4)
    for _ in range(100):
        x = x + 1
        assert max(queue.pending for queue in machine.streams.values()) <= 32
    assert max(queue.pending for queue in machine.streams.values()) > 0


async def test_a_bad_index_on_one_thread_never_fails_another(backend):
    table, outcomes = backend.factory.ones((2, 4)), {0: [], 5: []}

    def look_up(id):
        ids = backend.factory.from_numpy([id])
        for _ in range(20):
            try:
                outcomes[id].append(backend.ops.embedding(table, ids).shape)
            except IndexError:
                outcomes[id].append(None)

    threads = [threading.Thread(target=look_up, args=[id]) for id in outcomes]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert outcomes == {0: [(1, 4)] * 20, 5: [None] * 20}
