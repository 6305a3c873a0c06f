"""Workers on a real, private Ray."""

import asyncio
import ipaddress
import os
import signal
import sys
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import anyio
import numpy as np
import psutil
import pytest
import ray

import treadle
from serving import jobs
from serving.jobs import Call, where
from split import pipeline
from treadle import BackendRequirements as Needs
from treadle.models import LanguageModel
from treadle.serving import NothingFitsError, Scheduler, WorkerLostError, background, kept
from treadle.serving.cluster import WorkerSpec, start_workers
from treadle.serving.cluster.devices import as_named_here
from treadle_testkit import MockBackend, write_checkpoint

pytestmark = pytest.mark.anyio


def mock_gpu(model, setup=jobs.load_two):
    options = {"gpu": model, "name": model, "memory_limit": "64MiB"}
    return WorkerSpec("mock", 0.25, options=options, setup=setup, factory=MockBackend, name=model)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def workers():
    """Two mock GPUs, on a Ray with room for the workers that tests add."""

    @asynccontextmanager
    async def holding_two(backend):
        await jobs.load_two(backend)
        kept(backend)["entered"] = True
        try:
            yield
        finally:
            kept(backend)["entered"] = False

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 3, "GPU": 2}')
        async with start_workers([mock_gpu("t4"), mock_gpu("h100", holding_two)]) as workers:
            yield workers


@pytest.fixture
async def scheduler(workers):
    async with Scheduler(workers) as scheduler:
        yield scheduler


async def test_a_private_ray_uses_only_loopback_and_runs_no_dashboard(workers):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    hosts = {
        ipaddress.ip_address(end.ip.removeprefix("::ffff:"))
        for process in family[1:]
        for link in process.net_connections()
        for end in (link.laddr, link.raddr)
        if end
    }
    assert hosts
    assert all(host.is_loopback for host in hosts)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    assert not [p for p in family if any(word.endswith("dashboard.py") for word in p.cmdline())]
    (raylet,) = (process for process in family if process.name() == "raylet")
    assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"


async def test_one_scheduler_places_by_capability_and_weights_near_and_far(workers, gpu):
    async with Scheduler([gpu("host", device="cpu"), *workers]) as scheduler:
        run = partial(scheduler.run, where)
        assert await run(requirements=Needs(accelerated=True, features=["bf16"])) == "h100"
        assert await run(requirements=Needs(accelerated=False)) == "host"
        assert await run(weights="t4") == "t4"
        with pytest.raises(NothingFitsError) as refusal:
            await run(requirements=Needs(dtypes=["bfloat16"]), weights="t4")
    lacks = ["lacks weight 't4'"]
    assert refusal.value.shortfalls == {
        "host-0": lacks,
        "h100": lacks,
        "t4": ["lacks dtype bfloat16"],
    }


async def test_a_worker_reports_what_its_backend_does(workers, scheduler):
    await scheduler.run(lambda b: b.weights.put("new", np.ones(64, "f4")).shape, weights="h100")
    assert await scheduler.run(where, weights="new") == "h100"
    status, capabilities = workers[1].status(), dict(workers[1].capabilities())
    assert (status.is_ready, status.memory_usage) == (True, {treadle.Device("cuda:0"): 128 + 256})
    own = dict(MockBackend(gpu="h100", memory_limit="64MiB").capabilities())
    assert capabilities == own | {"supports_pipeline_parallelism": True}
    assert not capabilities["supports_tensor_parallelism"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int64"])
async def test_tensors_cross_both_ways(scheduler, mock_backend, dtype):
    values = np.arange(1 << 19).reshape(-1, 64) % 100
    x = mock_backend.factory.from_numpy(values, dtype)[:, ::2]
    answer = await scheduler.run(lambda _, x: {"sum": [x + x], "one": x[1, 1]}, x, weights="h100")
    assert (answer["sum"][0].dtype, answer["one"].tolist()) == (dtype, 66)
    assert answer["sum"][0].tolist() == (2 * values[:, ::2]).tolist()


async def test_errors_keep_their_types_and_fields(scheduler):
    with pytest.raises(treadle.OutOfMemoryError) as refusal:
        await scheduler.run(lambda backend: backend.factory.zeros(1 << 30))
    assert type(refusal.value) is treadle.OutOfMemoryError
    assert (refusal.value.requested, refusal.value.limit) == (4 << 30, 64 << 20)
    assert "backend.factory.zeros" in refusal.value.__notes__[0]
    with pytest.raises(KeyError, match="absent"):
        await scheduler.run(lambda _: {}["absent"])


async def test_a_bfloat16_argument_goes_to_the_worker_that_has_bfloat16(scheduler, gpu):
    x = gpu("source", gpu="h100").factory.ones(2, "bfloat16")
    assert await scheduler.run(lambda backend, x: backend.name, x) == "h100"


async def test_workers_that_each_see_cuda_0_are_placed_by_the_gpu_that_they_were_given(workers):
    def given(backend):
        return str(backend.device), os.environ["CUDA_VISIBLE_DEVICES"]

    specs = [WorkerSpec("mock", 0.25, gpus=1, factory=MockBackend)] * 2
    machine = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    async with start_workers(specs) as own, Scheduler(own) as scheduler:
        for at in 0, 1:
            pinned = Needs(device=f"cuda:{at}")
            assert await scheduler.run(given, requirements=pinned) == ("cuda:0", machine[at])
        with pytest.raises(WorkerLostError, match="on cuda:1 died"):
            await scheduler.run(jobs.die, requirements=pinned)


@pytest.mark.parametrize(
    ("here", "there", "device", "expected"),
    [
        ("", ["3"], "cuda:0", "cuda:3"),
        ("", ["2", "3"], "cuda:1", "cuda:3"),
        ("4, 5", ["5"], "cuda:0", "cuda:1"),
        ("GPU-a,GPU-b", ["GPU-b"], "cuda:0", "cuda:1"),
        ("", ["GPU-b"], "cuda:0", "cuda:0"),
        ("", [], "cuda:1", "cuda:1"),
        ("", ["3"], "cpu", "cpu"),
    ],
)
def test_a_workers_gpu_is_numbered_as_this_process_would(
    monkeypatch, here, there, device, expected
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", here)
    assert as_named_here(treadle.Device(device), there) == expected


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
async def test_a_job_that_exits_fails_alone_and_its_worker_serves_on(scheduler, kind):
    def leave(backend):
        raise kind(3)

    before = await scheduler.run(jobs.pid, weights="t4")
    with pytest.raises(treadle.JobAbortedError, match=kind.__name__):
        await scheduler.run(leave, weights="t4")
    assert await scheduler.run(jobs.pid, weights="t4") == before


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
async def test_a_setup_that_exits_fails_the_start(workers, kind):
    async def leave(backend):
        raise kind(3)

    with anyio.fail_after(60), pytest.raises(treadle.JobAbortedError, match=kind.__name__):
        async with start_workers([mock_gpu("l4", leave)]):
            pass


async def test_a_setup_that_is_a_context_manager_stays_entered(scheduler):
    assert await scheduler.run(lambda backend: kept(backend)["entered"], weights="h100")


async def test_cancelling_stops_the_remote_compute(workers, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    async with start_workers([WorkerSpec()]) as (cpu,), Scheduler([cpu]) as scheduler:
        assert cpu.status().backend_specific["threads"] == 1
        async with background() as tasks:
            Call(tasks, scheduler.run, jobs.multiply_for_ever, pipe)
            assert await anyio.Path(pipe).read_text() == "started"
        assert sum(cpu.status().memory_usage.values()) == 0
        assert await scheduler.run(where) == "cpu"


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_worker_killed_under_load_settles_every_request_once(scheduler, tmp_path, retries):
    (log := tmp_path / "log").touch()
    fatal, outcomes = 11, []
    run = partial(scheduler.run, jobs.doubled, weights="two", retries=retries)
    async with background() as tasks:
        for call in [Call(tasks, run, number, log, number == fatal) for number in range(60)]:
            try:
                outcomes.append(await call.outcome())
            except WorkerLostError:
                outcomes.append("lost")
    assert outcomes == ["lost" if n == fatal and not retries else 2 * n for n in range(60)]
    assert Counter(map(int, log.read_text().split())) == Counter([*range(60), *[fatal] * retries])
    for name in "t4", "h100":
        assert await scheduler.run(jobs.doubled, 4, log, weights=name) == 8


async def test_an_idle_worker_that_dies_comes_back_with_its_weights(workers, scheduler):
    old, lost = await scheduler.run(jobs.pid, weights="t4"), anyio.Event()
    workers[0].listeners.append(lost.set)
    os.kill(old, signal.SIGKILL)
    await lost.wait()
    assert not workers[0].status().is_ready
    assert await scheduler.run(where) == "h100"
    assert await scheduler.run(lambda b: b.weights["two"].tolist(), weights="t4") == [2]
    assert await scheduler.run(jobs.pid, weights="t4") != old


async def test_a_worker_that_cannot_reload_says_why(workers, tmp_path):
    async def load_once(backend):
        (tmp_path / "loaded").touch(exist_ok=False)

    async with start_workers([mock_gpu("l4", load_once)]) as own, Scheduler(own) as scheduler:
        with pytest.raises(NothingFitsError, match="could not restart: FileExistsError"):
            await scheduler.run(jobs.die, retries=1)
    with pytest.raises(FileExistsError):
        async with start_workers([mock_gpu("l4", load_once)]):
            pass


async def test_leaving_the_block_fails_the_running_job_and_refuses_later_ones(workers, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    async with background() as tasks:
        async with start_workers([mock_gpu("l4")]) as own:
            call = Call(tasks, (scheduler := Scheduler(own)).run, jobs.multiply_for_ever, pipe)
            await anyio.Path(pipe).read_text()
        with pytest.raises(WorkerLostError):
            await call.outcome()
    with pytest.raises(NothingFitsError, match="stopped"):
        await scheduler.run(where)


@pytest.mark.integration
async def test_another_process_joins_by_address_and_leaves_the_cluster_up(scheduler):
    code = """
import sys, anyio, ray
from treadle.serving import Scheduler
from treadle.serving.cluster import WorkerSpec, start_workers
from treadle_testkit import MockBackend
async def main():
    async with start_workers([WorkerSpec("mock", factory=MockBackend)], sys.argv[1]) as workers:
        print(await Scheduler(workers).run(lambda _: ray.get_runtime_context().get_node_id()))
anyio.run(main)
"""
    here, loopback = ray.get_runtime_context(), {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, "-c", code, here.gcs_address]
    done = await anyio.run_process(command, env=os.environ | loopback)
    assert here.get_node_id() in done.stdout.decode()
    assert await scheduler.run(where) == "t4"


async def test_a_worker_that_a_private_ray_has_no_room_for_is_refused(scheduler):
    with pytest.raises(treadle.BackendUnavailableError, match=r"need 3\.5 CPUs, but .* has 3\."):
        async with start_workers([WorkerSpec(cpus=3)]):
            pass
    assert await scheduler.run(where) == "t4"


async def test_workers_serve_trio_too(workers):
    async def main():
        async with start_workers([mock_gpu("l4")]) as own, Scheduler(own) as scheduler:
            return await scheduler.run(where)

    assert await anyio.to_thread.run_sync(partial(anyio.run, main, backend="trio")) == "l4"


@pytest.mark.integration
async def test_a_model_too_large_for_one_worker_gives_the_same_tokens_split(workers, tmp_path):
    folder = str(write_checkpoint(tmp_path, num_hidden_layers=8))
    limit, prompts = 1_200_000, ([5, 6, 7], [8] * 19)
    async with treadle.registry.create("cpu", memory_limit=limit) as backend:
        with pytest.raises(treadle.OutOfMemoryError):
            await backend.weights.load(folder)
    async with treadle.registry.create("cpu") as backend, LanguageModel(backend, folder) as whole:
        expected = [(await whole.generate(prompt, max_tokens=24)).tokens for prompt in prompts]

    async def tokens_of(pieces):
        return [token async for piece in pieces for token in piece.tokens]

    async with pipeline(folder, None, 2, 48, 2, limit) as model, background() as tasks:
        calls = [Call(tasks, tokens_of, model.stream(prompt, 24)) for prompt in prompts]
        assert [await call.outcome() for call in calls] == expected

        await anext(pieces := model.stream(prompts[1], 24))
        with pytest.raises(WorkerLostError):
            await model.scheduler.run(jobs.die, weights=model.parts[1].weights, priority=1)
        with pytest.raises(RuntimeError, match="lost its cache"):
            await tokens_of(pieces)
        assert await tokens_of(model.stream(prompts[1], 24)) == expected[1]


@pytest.mark.integration
async def test_ray_lasts_until_the_last_block_ends_and_never_starts_by_itself():
    code = """
from unittest.mock import patch
import anyio, pytest, ray
from treadle.serving import Scheduler
from treadle.serving.cluster import WorkerSpec, start_workers
from treadle_testkit import MockBackend
async def first(started, leave, left):
    async with start_workers(specs):
        started.set()
        await leave.wait()
    left.set()
async def main():
    started, leave, left = anyio.Event(), anyio.Event(), anyio.Event()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(first, started, leave, left)
        await started.wait()
        with patch("ray.init", side_effect=AssertionError("Ray started by itself")):
            async with start_workers(specs) as workers:
                leave.set()
                await left.wait()
                assert await Scheduler(workers).run(lambda _: 7) == 7
            await workers[0].stop()
            with pytest.raises(ray.exceptions.RaySystemError, match="not been started"):
                ray.put(1)
    assert not ray.is_initialized()
specs = [WorkerSpec("mock", 0.25, factory=MockBackend)]
anyio.run(main)
"""
    done = await anyio.run_process([sys.executable, "-c", code], check=False)
    assert done.returncode == 0, done.stderr.decode()
