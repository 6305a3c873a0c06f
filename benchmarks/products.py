"""`linear` on quantized and float weights, and `matmul`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import numpy as np

from benchmarks import ggml_peer
from benchmarks.harness import OURS, PROBE, Row, Setting, check, race
from benchmarks.limits import memory_probe
from benchmarks.peers import as_array, cpu_backend, onnx_node, pytorch
from treadle import ComputeBackend, DataType, QuantType
from treadle.cpu.target import TARGET
from treadle.quant import dequantize

FORMATS = (
    "Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4 NVFP4 "
    "Q3_K Q2_K TQ2_0 TQ1_0 Q2_0 Q1_0"
)
_BEYOND_CACHE = 500 << 20
_DISTINCT_ROWS = 64


def _copies(rows: int, nbytes: int) -> int:
    """Decoding finds its weights in memory, not in the cache."""
    return -(-_BEYOND_CACHE // nbytes) if rows <= 16 else 1


def _distinct(weight: Any, copies: int) -> list[Any]:
    """ONNX Runtime keeps one copy of equal weights, which would stay in the cache."""
    return [np.concatenate([weight[at:], weight[:at][::-1]]) for at in reversed(range(copies))]


def _ours(backend: ComputeBackend, x: Any, store: Callable[[str], Any], copies: int) -> Any:
    backend.weights.clear()
    weights, source = [store(str(copy)) for copy in range(copies)], backend.factory.from_numpy(x)
    if copies == 1:
        return partial(backend.ops.linear, source, weights[0])

    def each(x: Any) -> Any:
        # Through a fresh view each time, as ggml also rounds the input for each product.
        results = [backend.ops.linear(x[at], weight) for at, weight in enumerate(weights)]
        # A graph drops the products that nothing reads, so take a corner of each.
        return results[-1], backend.ops.stack([result[0, 0] for result in results])

    inputs = backend.ops.stack([source] * copies)
    graph = anyio.run(backend.capture, partial(each, inputs))
    return lambda: graph()[0]


def _onnx_q4_0(blocks: Any, x: Any, copies: int, threads: int) -> Callable[[], Any]:
    blocks = blocks.reshape(len(blocks), -1, 18)
    codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=-1)
    scales = blocks[..., :2].copy().view(np.float16).astype(np.float32).reshape(-1)
    weights = [
        [each, scales] for each in _distinct(codes[..., ::2] | codes[..., 1::2] << 4, copies)
    ]
    sizes = {"K": x.shape[1], "N": len(blocks), "bits": 4, "block_size": 32, "accuracy_level": 4}
    return onnx_node("MatMulNBits", {"x": x}, weights, threads, domain="com.microsoft", **sizes)


def _finish(
    job: str,
    contenders: dict[str, Any],
    expected: Any,
    tolerance: float,
    copies: int,
    rounds: int,
    probe: Any,
) -> dict[str, float]:
    for name, contender in contenders.items():
        result = contender()
        result = contender.result() if name == "ggml" else as_array(result)
        check(f"{job} on {name}", result[:8, : expected.shape[1]], expected, tolerance)
    times = race(contenders | (probe if len(expected) == 1 else {}), rounds)
    return {name: seconds / (1 if name == PROBE else copies) for name, seconds in times.items()}


def _row(job: str, seconds: Any, shape: tuple[int, int, int], nbytes: int, **rest: Any) -> Row:
    rows, outputs, inputs = shape
    limit = {"nbytes": nbytes} if rows == 1 else {"operations": 2 * rows * outputs * inputs}
    return Row(job, seconds, **limit, **rest)


def quantized(
    setting: Setting, formats: str = FORMATS, counts: tuple[int, ...] = (), onnx: bool = True
) -> Iterator[Row]:
    generator = setting.generator
    # A multiple of 8 outputs, since ggml repacks no other.
    outputs, inputs = 8 * int(generator.integers(384, 640)), 256 * int(generator.integers(12, 20))
    counts = counts or (1, 8, int(generator.integers(9, 128)), 512)
    values = generator.standard_normal((_DISTINCT_ROWS, inputs), np.float32)
    with cpu_backend(setting.threads) as backend:
        probe = memory_probe(backend)
        for qtype in map(QuantType.parse, formats.split()):
            distinct = ggml_peer.quantize(values, qtype)
            exact = dequantize(distinct, qtype).reshape(values.shape).astype(np.float64)
            blocks = np.resize(distinct, (outputs, distinct.shape[1]))
            store = partial(
                backend.weights.put_quantized, data=blocks, qtype=qtype, shape=(outputs, inputs)
            )
            for rows in counts:
                x = generator.standard_normal((rows, inputs), np.float32)
                copies = _copies(rows, blocks.nbytes)
                contenders = {
                    OURS: _ours(backend, x, store, copies),
                    "ggml": ggml_peer.Products(blocks, qtype, x, copies, setting.threads),
                }
                if onnx and qtype is QuantType.Q4_0:
                    contenders["onnxruntime"] = _onnx_q4_0(blocks, x, copies, setting.threads)
                job = f"{qtype} linear {rows} x {inputs} x {outputs}"
                seconds = _finish(
                    job, contenders, x[:8] @ exact.T, 0.02, copies, setting.rounds, probe
                )
                narrow = 8 * blocks.shape[1] < 3 * inputs
                target = "2.5x" if rows > 1 else "3x" if narrow else "90%, 1x"
                yield _row(job, seconds, (rows, outputs, inputs), blocks.nbytes, target=target)


def forced_to_avx2(setting: Setting) -> Iterator[Row]:
    if TARGET.isa != "avx2":
        raise SystemExit("Force both sides to AVX2 first, as docs/performance.md describes.")
    for row in quantized(setting, "Q8_0 Q6_K Q4_K Q4_0", (1, 512), onnx=False):
        yield replace(row, target="1x" if row.nbytes else "1.3x")


def _last(fn: Callable[[Any], Any], weights: list[Any]) -> Callable[[], Any]:
    return lambda: [fn(weight) for weight in weights][-1]


def floats(setting: Setting) -> Iterator[Row]:
    generator, torch = setting.generator, pytorch(setting.threads)
    outputs, inputs = map(int, generator.integers(2000, 4200, 2))
    with cpu_backend(setting.threads) as backend:
        probe = memory_probe(backend)
        for dtype in DataType.FLOAT32, DataType.FLOAT16, DataType.BFLOAT16:
            weight = generator.standard_normal((outputs, inputs), np.float32).astype(dtype.numpy)

            def to_torch(array: Any, dtype: DataType = dtype) -> Any:
                return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype))

            for rows in 1, 8, 512:
                x = generator.standard_normal((rows, inputs), np.float32).astype(dtype.numpy)
                copies, wide = _copies(rows, weight.nbytes), x.astype(np.float32)
                theirs = partial(torch.nn.functional.linear, to_torch(x))
                type_id = ggml_peer.FLOAT_TYPES[dtype]
                contenders = {
                    OURS: _ours(backend, x, partial(backend.weights.put, array=weight), copies),
                    "pytorch": _last(theirs, [to_torch(weight) for _ in range(copies)]),
                    "ggml": ggml_peer.Products(weight, type_id, wide, copies, setting.threads),
                }
                if dtype is DataType.FLOAT32:
                    contenders["numpy"] = _last(
                        x.__matmul__, [weight.copy().T for _ in range(copies)]
                    )
                    contenders["onnxruntime"] = onnx_node(
                        "MatMul",
                        {"x": x},
                        [[each.T] for each in _distinct(weight, copies)],
                        setting.threads,
                    )
                job = f"{dtype} linear {rows} x {inputs} x {outputs}"
                expected = wide[:8].astype(np.float64) @ weight[:64].astype(np.float64).T
                seconds = _finish(job, contenders, expected, 0.01, copies, setting.rounds, probe)
                target = "0.9x" if rows > 8 else "1.5x or 90%"
                shape = rows, outputs, inputs
                yield _row(job, seconds, shape, weight.nbytes, arithmetic="float32", target=target)

        size = int(generator.integers(900, 1300))
        for a_shape, b_shape in (
            ((size, size),) * 2,
            ((24, 197, 64), (24, 64, 197)),
            ((size,), (size, size)),
        ):
            a, b = (generator.standard_normal(shape, np.float32) for shape in (a_shape, b_shape))
            contenders = {
                OURS: partial(backend.ops.matmul, *map(backend.factory.from_numpy, (a, b))),
                "numpy": partial(np.matmul, a, b),
                "pytorch": partial(torch.matmul, *map(torch.from_numpy, (a, b))),
            }
            job, result = f"float32 matmul {a_shape} @ {b_shape}", a.astype(np.float64) @ b
            check(job, as_array(contenders[OURS]()), result, 1e-5)
            work = 2 * result.size * a.shape[-1]
            seconds = race(contenders, setting.rounds)
            yield Row(job, seconds, operations=work, arithmetic="float32", target="0.9x")
