"""Prove the CUDA backend on a real GPU, and time it: `python -m benchmarks.gpu`.

It needs no network. The PyTorch columns appear if PyTorch is installed with CUDA.
"""

import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import numpy as np

from benchmarks.harness import OURS, check, race
from treadle import BackendUnavailableError, DataType, QuantType, quant
from treadle.core.process import cpu_quota
from treadle.core.sizes import ceil_div
from treadle.cuda import CudaBackend
from treadle.models import Batch, Decoder, Tensors
from treadle.models.families.llama import Llama, LlamaSettings
from treadle.models.generation import PAGE_SIZE
from treadle.models.tensors import Home, Manifest

ROOT = Path(__file__).parent.parent
WORKERS = 12
"""The full suite compiles some 3,000 kernels. With fewer cores than this, a lighter one runs."""
TESTS = [
    f"tests/cuda/test_conformance.py::TestCuda{'InFull' if cpu_quota() >= WORKERS else ''}",
    *(f"tests/cuda/test_{name}.py" for name in ("kernels", "llama", "dlpack", "user_kernels")),
]
PEER = "pytorch"
REPEATS = 16
"""Launches between waits, so that the wait itself is not what gets timed."""


@dataclass(frozen=True)
class Sizes:
    copy: int = 1 << 30
    product: tuple[int, int] = 8192, 28672
    width: int = 2048
    inner: int = 8192
    vocabulary: int = 128256
    context: int = 512
    layers: int = 16
    kv_heads: int = 8
    head_dim: int = 64
    rounds: int = 7

    @property
    def settings(self) -> LlamaSettings:
        config = {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.width // self.head_dim,
            "num_key_value_heads": self.kv_heads,
            "tie_word_embeddings": True,
        }
        return LlamaSettings.parse(config, "the benchmark's Llama")

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        width, kv = self.width, self.kv_heads * self.head_dim
        rows = {"embedding": self.vocabulary, "q": width, "k": kv, "v": kv, "out": width}
        rows |= {"gate": self.inner, "up": self.inner}
        return {role: (n, width) for role, n in rows.items()} | {"down": (width, self.inner)}


class Line(NamedTuple):
    what: str
    result: str
    target: str = ""
    met: bool | None = None


def run_tests(tests: Sequence[str]) -> Line:
    """In several processes, because most of the time goes on compiling."""

    def pytest(*arguments: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "", "--tb=short", *arguments]
        environment = {"TREADLE_TEST_GPU": "1"} | os.environ
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    start, runs = time.perf_counter(), [pytest("--collect-only", *tests)]
    found = [line for line in runs[0].stdout.splitlines() if "::" in line]
    if not runs[0].returncode:
        count = min(WORKERS, cpu_quota(), len(found))
        with ThreadPoolExecutor(count) as pool:
            runs = list(pool.map(lambda shard: pytest(*found[shard::count]), range(count)))
    failed = [run for run in runs if run.returncode]
    for run in failed:
        print(run.stdout, run.stderr, file=sys.stderr)
    result = f"{len(found)} tests in {time.perf_counter() - start:.0f} s"
    return Line("Conformance", result, "no failure", not failed)


def put_random(backend: CudaBackend, name: str, shape: tuple[int, ...]) -> Any:
    """Store a Q4_K matrix that repeats 16 random rows, and return those as floats."""
    rows = np.random.default_rng(len(backend.weights)).normal(0, 0.02, (16, shape[1]))
    blocks = np.frombuffer(quant.quantize(rows, QuantType.Q4_K), np.uint8).reshape(16, -1)
    backend.weights.put_quantized(name, np.tile(blocks, (shape[0] // 16, 1)), "q4_k", shape)
    return quant.dequantize(blocks, QuantType.Q4_K).reshape(rows.shape)


def timed(
    backend: CudaBackend, sizes: Sizes, ours: Callable[[], Any], peer: Any
) -> dict[str, float]:
    def finished() -> None:
        ours()
        backend.engine.synchronize()

    return race({OURS: finished} | ({PEER: peer} if peer else {}), sizes.rounds)


def speedup(what: str, seconds: dict[str, float], target: float) -> Line:
    if PEER not in seconds:
        return Line(what, "PyTorch is not installed", f"{target}x")
    ratio = seconds[PEER] / seconds[OURS]
    return Line(what, f"{ratio:.2f}x", f"{target}x", ratio >= target)


async def product(backend: CudaBackend, sizes: Sizes, peer: Any) -> list[Line]:
    source = backend.factory.zeros(sizes.copy // 4)

    def copy() -> None:
        for _ in range(REPEATS):
            backend.factory.from_tensor(source)

    copies = timed(backend, sizes, copy, peer and peer.copy(sizes.copy, REPEATS))
    bandwidth = 2 * sizes.copy * REPEATS / min(copies.values())

    # Two matrices take turns, so that neither is found in the L2 cache.
    rows = [put_random(backend, name, sizes.product) for name in "ab"]
    weights = [backend.weights[name] for name in "ab"] * (REPEATS // 2)
    # A graph would merge equal products, and drop those that nothing reads.
    x = backend.factory.normal((REPEATS, 1, sizes.product[1]), seed=0, dtype="bfloat16")

    def products() -> Any:
        results = [backend.ops.linear(x[at], weight) for at, weight in enumerate(weights)]
        return backend.ops.concat(results)[-1:]

    graph = await backend.capture(products)
    expected = np.tile(x[-1].to_numpy().astype(np.float64) @ rows[-1].T, sizes.product[0] // 16)
    check("product", graph().to_numpy(), expected, 1e-2)
    seconds = timed(backend, sizes, graph, peer and peer.product(sizes.product, REPEATS))
    read = sizes.product[0] * quant.row_nbytes(QuantType.Q4_K, sizes.product[1])
    share = read * REPEATS / seconds[OURS] / bandwidth
    return [
        Line("Copy, bytes read plus written", f"{bandwidth / 1e9:.0f} GB/s"),
        Line(
            "Q4_K, one row, {} x {}".format(*sizes.product),
            f"{seconds[OURS] / REPEATS * 1e6:.1f} us",
        ),
        Line("  share of copy bandwidth", f"{share:.0%}", "70%", share >= 0.7),
        speedup("  over PyTorch's bfloat16", seconds, 2.5),
    ]


def random_llama(backend: CudaBackend, sizes: Sizes) -> Decoder:
    """Its weights are made in place, with no file."""
    manifest = Manifest(available=(), loaded_at=Home(backend, "", DataType.FLOAT32))
    model = Llama(Tensors(manifest), sizes.settings)
    for name, shape in manifest.shapes.items():
        if len(shape) == 2:
            put_random(backend, name, shape)
        else:
            backend.weights.put(name, np.ones(shape))
    for name, table in manifest.derived.items():
        backend.weights.put(name, table.make())
    return model


async def decode(backend: CudaBackend, sizes: Sizes, peer: Any) -> list[Line]:
    model, make = random_llama(backend, sizes), backend.factory.from_numpy
    pages = ceil_div(sizes.context, PAGE_SIZE)
    cache_shape = pages, PAGE_SIZE, sizes.kv_heads, sizes.head_dim
    caches = [backend.factory.kv_cache(*cache_shape, "float16") for _ in model.blocks]
    places = make([0]), make([sizes.context - 1]), make([sizes.context]), make([range(pages)])

    def step(ids: Any) -> Any:
        return model.forward(Batch(ids, *places), caches)

    graph, ids = await backend.capture(step, make([0])), make([1])
    same = np.array_equal(graph(ids).to_numpy(), step(ids).to_numpy())
    seconds = timed(backend, sizes, lambda: graph(ids), peer and peer.decode(sizes))
    return [
        Line("Graph replay", "equal" if same else "different", "equal to eager", same),
        Line(f"Decode step, Q4_K, {sizes.context} in context", f"{seconds[OURS] * 1e3:.2f} ms"),
        speedup("  over PyTorch eager in bfloat16", seconds, 2),
    ]


def find_peer() -> Any:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    from benchmarks.gpu_peer import Peer

    return Peer("cuda") if torch.cuda.is_available() else None


async def main(sizes: Sizes, tests: Sequence[str], peer: Any) -> bool:
    """Print the table, and say whether everything that was measured met its target."""
    async with CudaBackend() as backend:
        print(f"{backend.device_name}, {backend.capabilities().architecture}", flush=True)
        lines = [run_tests(tests)]
        lines += await decode(backend, sizes, peer) + await product(backend, sizes, peer)
    for what, result, target, met in lines:
        verdict = "" if met is None else "met" if met else "MISSED"
        print(f"{what:38}{result:26}{target:16}{verdict}".rstrip())
    return all(line.met is None or line.met for line in lines)


if __name__ == "__main__":
    try:
        sys.exit(not anyio.run(main, Sizes(), TESTS, find_peer()))
    except BackendUnavailableError as error:
        sys.exit(str(error))
