"""A job goes by the device that a worker drives, and by the tensors that it takes along."""

import pickle

import numpy as np
import pytest

import treadle
from serving.jobs import start, where
from treadle import BackendRequirements as Needs
from treadle.serving import NothingFitsError, Scheduler, Worker, background

pytestmark = pytest.mark.anyio

TWO_GPUS = {"supported_devices": ["cuda:0", "cuda:1"]}


class OwnWorker(Worker):
    """A user's subclass, with the abstract methods and no more."""

    def __init__(self, backend):
        super().__init__()
        self.name, self.backend, self.device = backend.name, backend, "its own attribute"

    @property
    def weights(self):
        return self.backend.weights

    def capabilities(self):
        return self.backend.capabilities()

    def status(self):
        return self.backend.status()

    async def execute(self, fn, args):
        return await self.backend.run(fn, self.backend, *args)


@pytest.fixture
def pair(gpu):
    return [gpu(name, device=f"cuda:{at}", capabilities=TWO_GPUS) for at, name in enumerate("ab")]


def name_of(backend, *args):
    return backend.name


@pytest.mark.parametrize("wrap", [lambda backend: backend, OwnWorker], ids=["backend", "subclass"])
@pytest.mark.parametrize("at", [0, 1])
async def test_jobs_pinned_to_a_device_wait_for_the_worker_that_drives_it(pair, wrap, at):
    scheduler, gate = Scheduler(map(wrap, pair)), pair[at].script.gate("relu")
    pinned = Needs(device=f"cuda:{at}")
    async with background() as tasks:
        calls = [await start(tasks, scheduler.run, where, requirements=pinned) for _ in range(4)]
        gate.release()
        assert [await call.outcome() for call in calls] == [pair[at].name] * 4


async def test_a_worker_that_could_open_a_gpu_but_drives_the_cpu_is_not_accelerated(gpu):
    host = gpu("host", device="cpu", capabilities={"supported_devices": ["cpu", "cuda:0"]})
    scheduler = Scheduler([host, gpu("card")])
    assert await scheduler.run(where, requirements=Needs(accelerated=True)) == "card"
    assert await scheduler.run(where, requirements=Needs(accelerated=False)) == "host"


async def test_a_refusal_shows_each_workers_device(pair):
    await pair[0].shutdown()
    with pytest.raises(NothingFitsError) as refusal:
        await Scheduler(pair).run(where, requirements=Needs(device="cuda:0"))
    assert str(pickle.loads(pickle.dumps(refusal.value))).splitlines()[1:] == [
        "  a-0 on cuda:0: is not ready (it is not initialized)",
        "  b-1 on cuda:1: needs device cuda:0, has cuda:1",
    ]


@pytest.mark.parametrize(
    ("lacking", "shape", "dtype"),
    [
        ({"gpu": "t4"}, (2,), "bfloat16"),
        ({"capabilities": {"supported_dtypes": ["float32"]}}, (2,), "int64"),
        ({"capabilities": {"max_tensor_dims": 2}}, (1, 1, 2), "float32"),
        ({"memory_limit": 4096}, (1024,), "float32"),
    ],
    ids=["bfloat16", "int64", "axes", "memory"],
)
async def test_a_tensor_goes_to_a_worker_that_can_hold_it(gpu, lacking, shape, dtype):
    unable, able = gpu("unable", **lacking), gpu("able", gpu="h100")
    x = able.factory.ones(shape, dtype).to_cpu()
    scheduler, gate = Scheduler([unable, able]), able.script.gate("relu")
    async with background() as tasks:
        await start(tasks, scheduler.run, where, weights="able")
        await gate.reached()
        waiting = await start(tasks, scheduler.run, name_of, {"nested": [1.0, (x,)]})
        assert await scheduler.run(name_of) == "unable"
        gate.release()
        assert await waiting.outcome() == "able"


async def test_a_quantized_weight_or_a_cache_keeps_its_job_on_its_own_backend(gpu):
    a, b = gpu("a"), gpu("b")
    for fixed in b.weights.put("q", np.ones((1, 32)), "q8_0"), b.factory.kv_cache(1, 16, 1, 32):
        assert await Scheduler([a, b]).run(name_of, fixed) == "b"


async def test_a_tensor_that_no_worker_can_hold_is_refused_with_the_cause(gpu):
    x = gpu("source", gpu="h100").factory.ones(2, "bfloat16")
    with pytest.raises(treadle.UnsupportedError, match="bfloat16"):
        await Scheduler([gpu("a", gpu="t4"), gpu("b", gpu="t4")]).run(name_of, x)
