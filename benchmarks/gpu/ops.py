"""Products and attention alone. Each result is checked against NumPy before it is timed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.bench import EAGER, Bench, Work
from benchmarks.gpu.weights import Matrix
from benchmarks.harness import OURS, check
from treadle import DataType
from treadle.models.generation.pages import PAGE_SIZE, pages_for

_TOLERANCE = 1e-2
"""bfloat16 keeps 8 bits."""


def _replayed(bench: Bench, job: str, compute: Callable[[int], Any], expected: Any) -> Work:
    """A graph of `compute(turn)` for each turn, of which the last must give `expected`.

    A graph merges equal calls and drops those that nothing reads. So each turn must take another
    input, and gives a little of its result.
    """
    backend = bench.backend

    def turns() -> Any:
        return backend.ops.stack([compute(turn) for turn in range(bench.sizes.repeats)])

    graph = bench.portal.call(backend.capture, turns)
    check(job, graph().to_numpy()[-1], expected, _TOLERANCE)

    def replay() -> None:
        graph()
        backend.engine.synchronize()

    return replay


def _exact(tensor: Any) -> NDArray[np.float64]:
    return np.asarray(tensor.to_numpy(), np.float64)


def _copy(bench: Bench) -> float | None:
    """The best of the contenders' bandwidths, in bytes read plus written."""
    nbytes, repeats = bench.sizes.copy, bench.sizes.repeats
    source = bench.backend.factory.zeros(nbytes // 4)

    def copies() -> None:
        for _ in range(repeats):
            bench.backend.factory.from_tensor(source)
        bench.backend.engine.synchronize()

    rate = 2 * nbytes / 1e9, "GB/s"
    seconds = bench.race("Copy", copies, lambda peer: peer.copy(nbytes, repeats), repeats, rate)
    return 2 * nbytes / min(seconds.values()) if seconds else None


def _product(bench: Bench, job: str, matrix: Matrix, rows: int, dtype: str) -> dict[str, float]:
    backend, sizes = bench.backend, bench.sizes
    outputs, inputs = sizes.product
    # Two matrices take turns, so that neither is found in the L2 cache.
    weights = backend.weights["a"], backend.weights["b"]
    x = backend.factory.normal((sizes.repeats, rows, inputs), seed=0, dtype=dtype)
    ours = _replayed(
        bench,
        job,
        lambda turn: backend.ops.linear(x[turn], weights[turn % 2])[-1],
        matrix.repeated(matrix.values @ _exact(x[-1, -1])),
    )
    rate = weights[0].nbytes / 1e9, "GB/s"
    if rows > 64:
        rate = 2 * rows * outputs * inputs / 1e12, "TFLOP/s"
    arguments = sizes.product, rows, dtype, sizes.repeats
    return bench.race(job, ours, lambda peer: peer.products(*arguments), sizes.repeats, rate)


def products(bench: Bench) -> None:
    """PyTorch has no Q4_K, so its weights there are bfloat16."""
    store, shape, bandwidth = bench.backend.weights, bench.sizes.product, None
    with bench.guard("Copy"):
        bandwidth = _copy(bench)
    matrix = Matrix.random(*shape)
    for kind in "q4_k", "bfloat16", "float32":
        dtype = "bfloat16" if kind == "q4_k" else kind
        with bench.guard(f"Storing {kind}"):
            store.clear()
            for name in "ab":
                if kind == "q4_k":
                    store.put_quantized(name, matrix.repeated(matrix.blocks), kind, shape)
                else:
                    values = matrix.values.astype(DataType(kind).numpy)
                    store.put(name, matrix.repeated(values))
            for rows in bench.sizes.rows:
                with bench.guard(f"{kind} {shape[0]} x {shape[1]}, rows: {rows}") as job:
                    seconds = _product(bench, job, matrix, rows, dtype)
                    if seconds and (kind, rows) == ("q4_k", 1):
                        share = bandwidth and store["a"].nbytes / seconds[OURS] / bandwidth
                        bench.target("copy bandwidth", share, 0.7)
                        bench.target_speedup(seconds, EAGER, 2.5)


def _attend(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any]) -> NDArray[Any]:
    """One head's query over all its keys."""
    weights = np.exp(k @ q / np.sqrt(len(q)))
    return weights @ v / weights.sum()


def _prompt_attention(bench: Bench, job: str) -> None:
    backend, shape = bench.backend, bench.sizes.llama_8b
    keys, repeats, dim = bench.sizes.keys, bench.sizes.repeats, shape.head_dim
    q = backend.factory.normal((repeats, 1, shape.heads, keys, dim), seed=0, dtype="bfloat16")
    k, v = backend.factory.normal((2, 1, shape.kv_heads, keys, dim), seed=1, dtype="bfloat16")
    ours = _replayed(
        bench,
        job,
        lambda turn: backend.ops.attention(q[turn], k, v, causal=True)[0, -1, -1],
        _attend(_exact(q[-1, 0, -1, -1]), _exact(k[0, -1]), _exact(v[0, -1])),
    )
    rate = 2 * shape.heads * keys * keys * dim / 1e12, "TFLOP/s"
    bench.race(job, ours, lambda peer: peer.attention(shape, 1, keys, keys, repeats), repeats, rate)


def _decoding_attention(bench: Bench, job: str, batch: int) -> None:
    make, ops, shape = bench.backend.factory, bench.backend.ops, bench.sizes.llama_8b
    keys, repeats, dim = bench.sizes.keys, bench.sizes.repeats, shape.head_dim
    pages = np.arange(batch * pages_for(keys)).reshape(batch, -1)
    cache = make.kv_cache(pages.size, PAGE_SIZE, shape.kv_heads, dim, "bfloat16")
    k, v = make.normal((2, batch * keys, shape.kv_heads, dim), seed=1, dtype="bfloat16")
    table = make.from_numpy(pages)
    ops.write_kv(cache, k, v, table, *map(make.from_numpy, divmod(np.arange(batch * keys), keys)))
    q = make.normal((repeats, batch, shape.heads, dim), seed=0, dtype="bfloat16")
    places = make.from_numpy(np.arange(batch)), make.from_numpy([keys - 1] * batch)
    ours = _replayed(
        bench,
        job,
        lambda turn: ops.paged_attention(q[turn], cache, table, *places)[-1, -1],
        _attend(_exact(q[-1, -1, -1]), _exact(k[-keys:, -1]), _exact(v[-keys:, -1])),
    )
    arguments, rate = (shape, batch, 1, keys, repeats), (2 * k.nbytes / 1e9, "GB/s")
    bench.race(job, ours, lambda peer: peer.attention(*arguments), repeats, rate)


def attention(bench: Bench) -> None:
    """In bfloat16. PyTorch's keys are contiguous, where Treadle's decoding reads pages."""
    keys, batches = bench.sizes.keys, bench.sizes.batches
    with bench.guard(f"Causal, {keys} tokens") as job:
        _prompt_attention(bench, job)
    for batch in batches[0], batches[-1]:
        with bench.guard(f"Decoding over {keys} keys, batch of {batch}") as job:
            _decoding_attention(bench, job, batch)
