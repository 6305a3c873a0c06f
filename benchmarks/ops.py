"""Every other op: large, small, and in awkward layouts."""

import copy
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import anyio
import numpy as np

from benchmarks.harness import OURS, Row, Setting, check, race
from benchmarks.limits import memory_probe
from benchmarks.peers import as_array, cpu_backend, onnx_node, pytorch
from treadle import ComputeBackend, DataType


def _cases(backend: ComputeBackend, torch: Any) -> dict[str, tuple[str, Any, Any, Any]]:
    """For each job: its inputs' names, our op, PyTorch's, and ONNX's name and attributes."""
    ops, nn = backend.ops, torch.nn.functional

    def rope(x: Any, cos: Any, sin: Any) -> Any:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    return {
        "add": ("x y", ops.add, torch.add, ("Add", {})),
        "exp": ("x", ops.exp, torch.exp, ("Exp", {})),
        "tanh": ("x", ops.tanh, torch.tanh, ("Tanh", {})),
        "gelu": ("x", ops.gelu, nn.gelu, ("Gelu", {})),
        "silu_mul": ("x y", ops.silu_mul, lambda x, y: nn.silu(x).mul_(y), None),
        "softmax": ("x", ops.softmax, lambda x: x.softmax(-1), ("Softmax", {})),
        "rms_norm": (
            "x w",
            ops.rms_norm,
            lambda x, w: nn.rms_norm(x, w.shape, w, 1e-6),
            ("RMSNormalization", {"epsilon": 1e-6}),
        ),
        "layer_norm": (
            "x w w",
            ops.layer_norm,
            lambda x, w, b: nn.layer_norm(x, w.shape, w, b),
            ("LayerNormalization", {}),
        ),
        "add_rms_norm": (
            "x y w",
            lambda *args: ops.add_rms_norm(*args)[0],
            lambda x, y, w: nn.rms_norm(x + y, w.shape, w, 1e-6),
            None,
        ),
        "rope": (
            "heads positions cos sin",
            lambda x, at, *_: ops.rope(x, at),
            lambda x, _, *angles: rope(x, *angles),
            None,
        ),
        "argmax": (
            "x",
            ops.argmax,
            lambda x: x.argmax(-1),
            ("ArgMax", {"axis": -1, "keepdims": 0}),
        ),
        "top_k": ("x", lambda x: ops.top_k(x, 40)[1], lambda x: x.topk(40)[1], None),
        "linear": ("x y", ops.linear, nn.linear, None),
    }


def _contenders(
    backend: ComputeBackend, setting: Setting, rows: int, width: int, skip: str = ""
) -> Iterator[tuple[str, dict[str, Callable[[], Any]]]]:
    torch, normal = pytorch(setting.threads), partial(setting.generator.standard_normal, dtype="f4")
    angles = np.arange(rows)[:, None, None] * 10000.0 ** (np.arange(0, 64, 2) / -64)
    arrays = {"x": normal((rows, width)), "y": normal((rows, width)), "w": normal(width)}
    arrays |= {"heads": normal((rows, width // 64, 64)), "positions": np.arange(rows)}
    arrays |= {"cos": np.cos(angles).astype("f4"), "sin": np.sin(angles).astype("f4")}
    for job, (names, ours, theirs, onnx) in _cases(backend, torch).items():
        if job == skip:
            continue
        inputs = [arrays[name] for name in names.split()]
        contenders: dict[str, Callable[[], Any]] = {
            OURS: partial(ours, *map(backend.factory.from_numpy, inputs)),
            "pytorch": partial(theirs, *map(torch.from_numpy, inputs)),
        }
        if onnx:
            feeds = {f"x{at}": array for at, array in enumerate(inputs)}
            contenders["onnxruntime"] = onnx_node(onnx[0], feeds, [[]], setting.threads, **onnx[1])
        results = {name: as_array(run()) for name, run in contenders.items()}
        for name, result in results.items():
            check(f"{job} on {name}", result, results["pytorch"], 1e-4)
        yield job, contenders


def large(setting: Setting) -> Iterator[Row]:
    generator, target = setting.generator, "1.5x or 90%"
    rows, width = int(generator.integers(1500, 2500)), int(generator.integers(3000, 5000))
    with cpu_backend(setting.threads) as backend:
        for job, contenders in _contenders(backend, setting, rows, width, skip="linear"):
            passes = {"argmax": 1, "top_k": 1, "add": 3, "silu_mul": 3, "add_rms_norm": 4}.get(
                job, 2
            )
            seconds = race(contenders | memory_probe(backend), setting.rounds)
            yield Row(f"{job} {rows} x {width}", seconds, passes * 4 * rows * width, target=target)
        yield from _attention(backend, setting, target)
        yield _sampling(backend, setting, target)


def _attention(backend: ComputeBackend, setting: Setting, target: str) -> Iterator[Row]:
    torch, length = pytorch(setting.threads), int(setting.generator.integers(900, 1300))
    for batch, heads, kv_heads, queries, keys, dim, causal in (
        (1, 32, 8, length, length, 128, True),
        (16, 12, 12, length // 6, length // 6, 64, False),
        (4, 32, 8, 1, 4 * length, 128, False),
    ):
        shapes = (batch, heads, queries, dim), *[(batch, kv_heads, keys, dim)] * 2
        arrays = [setting.generator.standard_normal(shape, np.float32) for shape in shapes]
        theirs = partial(
            torch.nn.functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True
        )
        contenders = {
            OURS: partial(
                backend.ops.attention, *map(backend.factory.from_numpy, arrays), None, causal
            ),
            "pytorch": partial(theirs, *map(torch.from_numpy, arrays)),
        }
        job = f"{'causal ' * causal}attention {shapes[0]} over {keys} keys"
        check(job, *(as_array(run()) for run in contenders.values()), 1e-4)
        seconds, work = (
            race(contenders, setting.rounds),
            (2 if causal else 4) * arrays[0].size * keys,
        )
        limit: Any = {"operations": work} if queries > 1 else {"nbytes": 2 * arrays[1].nbytes}
        yield Row(job, seconds, arithmetic="float32", target=target, **limit)


def _sampling(backend: ComputeBackend, setting: Setting, target: str) -> Row:
    torch, logits = (
        pytorch(setting.threads),
        setting.generator.standard_normal((16, 128256), "f4") * 3,
    )

    def theirs() -> Any:
        values, ids = torch.from_numpy(logits).topk(40)
        shares = (values / 0.8).softmax(-1)
        return ids.gather(1, torch.multinomial(shares * (shares.cumsum(-1) - shares < 0.9), 1))

    ours = partial(backend.ops.sample, backend.factory.from_numpy(logits), 1, 0, 0.8, 40, 0.9)
    drawn = logits[range(len(logits)), ours().to_numpy()]
    check("sample", (logits > drawn[:, None]).sum(1) < 40, np.ones(len(logits)), 0)
    seconds = race({OURS: ours, "pytorch": theirs}, setting.rounds)
    return Row(f"sample {logits.shape}, top-k and top-p", seconds, logits.nbytes, target=target)


def small(setting: Setting) -> Iterator[Row]:
    with cpu_backend(setting.threads) as backend:
        for job, contenders in _contenders(backend, setting, 2, 64):
            yield Row(f"{job} 2 x 64", race(contenders, setting.rounds), target="under 5 us")
        x, steps = backend.factory.normal((2, 64)), 1000

        def chain(y: Any) -> Any:
            for _ in range(steps // 2):
                y = backend.ops.softmax(y + x)
            return y

        seconds = race({OURS: partial(anyio.run(backend.capture, chain, x), x)}, setting.rounds)
        yield Row("one step of a graph", {OURS: seconds[OURS] / steps}, target="under 1 us")


def _layout_cases(backend: ComputeBackend, setting: Setting, scale: int) -> Iterator[Any]:
    """Each is a name, our call and NumPy's."""
    ops, make, generator = backend.ops, backend.factory, setting.generator
    rows = 2 * int(generator.integers(400, 650))
    a = generator.standard_normal((rows * scale, 10**6 // rows // 12 * 12), np.float32)
    flags, ids = a > 0, generator.integers(0, len(a), len(a))
    ints, cube, thin = (a * 100).astype(np.int32), a.reshape(len(a), 12, -1), a.reshape(-1, 3)
    x, y, z, t, i, f, d = map(make.from_numpy, (a, cube, thin, a.T, ints, flags, ids))
    b, flipped = a.T.copy(), ops.transpose(x)

    def softmax(v: Any, axis: int) -> Any:
        weights = np.exp(v - v.max(axis, keepdims=True))
        return weights / weights.sum(axis, keepdims=True)

    yield "add", lambda: x + x, lambda: a + a
    yield "add a scalar", lambda: x + 2, lambda: a + 2
    yield "add a row", lambda: x + x[0], lambda: a + a[0]
    yield "add a column", lambda: x + x[:, :1], lambda: a + a[:, :1]
    yield "add rows of 3", lambda: z + z[0], lambda: thin + thin[0]
    yield "add a transpose", lambda: t + flipped, lambda: b + a.T
    yield "exp of a transpose", lambda: ops.exp(flipped), lambda: np.exp(a.T)
    yield "add two transposes", lambda: flipped + flipped, lambda: a.T + a.T
    yield "add every other", lambda: x[:, ::2] + x[:, 1::2], lambda: a[:, ::2] + a[:, 1::2]
    yield "add reversed", lambda: x[:, ::-1] + x, lambda: a[:, ::-1] + a
    yield "mul int32", lambda: i * i, lambda: ints * ints
    yield "sqrt", lambda: ops.sqrt(x * x), lambda: np.sqrt(a * a)
    yield "log", lambda: ops.log(x * x + 1), lambda: np.log(a * a + 1)
    yield "abs", lambda: abs(x), lambda: abs(a)
    yield "maximum", lambda: ops.maximum(x, x[0]), lambda: np.maximum(a, a[0])
    yield "compare", lambda: x > 0, lambda: a > 0
    yield "where", lambda: ops.where(f, x, 0), lambda: np.where(flags, a, 0)
    for name in "sum", "max", "argmax":
        ours, theirs = getattr(ops, name), getattr(np, name)
        for axis in 0, 1, 2:
            yield f"{name} axis {axis} of 3", partial(ours, y, axis), partial(theirs, cube, axis)
        yield f"{name} of rows of 3", partial(ours, z, 1), partial(theirs, thin, 1)
        yield f"{name} of a transpose", partial(ours, flipped, 0), partial(theirs, a.T, 0)
    yield "mean of all", lambda: ops.mean(x * x), lambda: (a * a).mean()
    yield "max of all, transposed", lambda: ops.max(flipped), lambda: a.T.max()
    yield "sum of bools", lambda: ops.sum(f), lambda: flags.sum()
    yield "softmax axis 0", lambda: ops.softmax(x, 0), lambda: softmax(a, 0)
    yield "softmax of rows of 3", lambda: ops.softmax(z), lambda: softmax(thin, 1)
    yield "concat axis 1", lambda: ops.concat([x, x], 1), lambda: np.concatenate([a, a], 1)
    yield "stack last", lambda: ops.stack([x, x], 2), lambda: np.stack([a, a], 2)
    yield "copy a transpose", lambda: flipped.reshape(-1), lambda: a.T.reshape(-1)
    yield "embedding", lambda: ops.embedding(x, d), lambda: a[ids]
    for count, size in (a.size // 16, 4), (a.size // 1024, 32):
        stacked = a.reshape(-1)[: count * size * size].reshape(count, size, size)
        pair = [make.from_numpy(stacked)] * 2
        yield (
            f"matmul, batches of {size} x {size}",
            partial(ops.matmul, *pair),
            partial(np.matmul, stacked, stacked),
        )
    for dtype in list(DataType)[1:]:
        source = np.abs(a)
        converted = source.astype(dtype.numpy)
        yield (
            f"to {dtype}",
            partial(make.from_numpy(source).to_dtype, dtype),
            partial(source.astype, dtype.numpy),
        )
        yield (
            f"from {dtype}",
            partial(make.from_numpy(converted).to_dtype, "float32"),
            partial(converted.astype, "f4"),
        )
    small = (ints & 3).astype(np.uint8)
    u = make.from_numpy(small)
    yield "add uint8", lambda: u + u, lambda: small + small
    yield "compare uint8", lambda: u == 1, lambda: small == 1
    yield (
        "add two transposes, uint8",
        lambda: ops.transpose(u) + ops.transpose(u),
        lambda: small.T + small.T,
    )
    yield "max of bools", lambda: ops.max(f), flags.max
    yield (
        "full uint8",
        lambda: make.full(a.shape, 3, "uint8"),
        lambda: np.full(a.shape, 3, np.uint8),
    )
    yield "max uint8", lambda: ops.max(u, 1), lambda: small.max(1)
    yield "full", lambda: make.full(a.shape, 3), lambda: np.full(a.shape, 3, np.float32)
    yield "zeros", lambda: make.zeros(a.shape), lambda: np.full(a.shape, 0, np.float32)
    yield "from_numpy", lambda: make.from_numpy(a), a.copy
    yield "to_numpy", x.to_numpy, a.copy
    yield "random uniform", lambda: make.uniform(a.shape), lambda: generator.random(a.shape, "f4")
    yield (
        "random normal",
        lambda: make.normal(a.shape),
        lambda: generator.standard_normal(a.shape, "f4"),
    )


def layouts(setting: Setting) -> Iterator[Row]:
    """A million elements, against NumPy."""
    with cpu_backend(setting.threads) as backend:
        for job, ours, theirs in _layout_cases(backend, setting, 1):
            if not job.startswith("random"):
                check(job, as_array(ours()), theirs(), 1e-4)
            seconds = race({OURS: ours, "numpy": theirs}, setting.rounds, least=0.005)
            yield Row(job, seconds, target="0.5x")


def growth(setting: Setting) -> Iterator[Row]:
    """The same jobs at 10 and 100 million elements, so that neither size fits in the cache."""
    with cpu_backend(setting.threads) as backend:
        sizes = [_layout_cases(backend, copy.deepcopy(setting), scale) for scale in (10, 100)]
        found: dict[str, list[tuple[float, str]]] = {"time": [], "memory": []}
        for (job, *smaller), (_, *larger) in zip(*sizes, strict=True):
            runs, taken = {"smaller": smaller[0], "larger": larger[0]}, []
            for run in runs.values():
                backend.memory.trim()
                run()
                taken.append(backend.memory.trim() or 1)
            seconds = race(runs, 3)
            found["time"].append((seconds["larger"] / seconds["smaller"], job))
            found["memory"].append((taken[1] / taken[0], job))
    for what, ratios in found.items():
        median, (worst, job) = statistics.median(ratio for ratio, _ in ratios), max(ratios)
        for name, figure in ("median", median), (f"worst ({job})", worst):
            yield Row(
                f"{what} at ten times the size: {name}", figure=figure, unit="x", target="10x"
            )
