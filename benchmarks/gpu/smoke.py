"""Whether anything works at all, from one op up to whole models. The mock gives the answers."""

import platform
from importlib.metadata import distributions
from typing import Any

import numpy as np

from benchmarks.gpu.bench import Bench
from benchmarks.harness import check
from treadle import ComputeBackend
from treadle.models import Encoder, LanguageModel
from treadle_testkit import MockBackend, write_checkpoint

_PACKAGES = "cupy", "numba", "numpy", "tokenizers", "torch", "triton"
_IDS = [5, 9, 4, 17, 8, 6]


async def replayed(backend: ComputeBackend, _: Bench) -> Any:
    x = backend.factory.from_numpy(np.linspace(-2, 2, 64).reshape(4, 16), "float32")
    graph = await backend.capture(lambda x: backend.ops.softmax(x * x), x)
    return graph(x + 1).to_numpy()


async def generated(backend: ComputeBackend, bench: Bench) -> Any:
    folder = write_checkpoint(bench.folder / "llama", num_hidden_layers=1)
    async with LanguageModel(backend, folder, slots=1, warm=False, progress=False) as llm:
        return (await llm.generate(_IDS, max_tokens=3, ignore_eos=True)).tokens


async def embedded(backend: ComputeBackend, bench: Bench) -> Any:
    settings = {"num_hidden_layers": 1, "max_position_embeddings": 8}
    folder = write_checkpoint(bench.folder / "bert", "bert", **settings)
    async with Encoder(backend, folder, progress=False) as encoder:
        return await encoder.embed([_IDS, _IDS[:3]])


def run(bench: Bench) -> None:
    """`initialize` has already checked an addition and two quantized products."""
    versions = {f"{d.name} {d.version}" for d in distributions() if d.name.startswith(_PACKAGES)}
    bench.say(f"{bench.backend.device_name}, {bench.backend.capabilities().architecture}")
    bench.say(", ".join([f"Python {platform.python_version()}", *sorted(versions)]))
    jobs = {"A graph's replay": replayed, "LanguageModel": generated, "Encoder": embedded}
    with bench.portal.wrap_async_context_manager(MockBackend()) as mock:
        for job, compute in jobs.items():
            with bench.guard(job), bench.step(f"{job} is right"):
                got = bench.portal.call(compute, bench.backend, bench)
                check(job, got, bench.portal.call(compute, mock, bench), 1e-4)
