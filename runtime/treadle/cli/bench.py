"""Time an ONNX model, or this machine's quantized products."""

import argparse
import statistics
import time
from functools import partial

import numpy as np

from treadle import registry
from treadle.cli.model_options import count
from treadle.cli.text import printable
from treadle.core.extras import require_extra
from treadle.quant import quantize
from treadle_interfaces import ComputeBackend, InvalidArgumentError, QuantType, TensorLike

_SIZE, _DISTINCT_ROWS, _ROUNDS = 4096, 64, 7
_BEYOND_CACHE = 300 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL.onnx", help="a path or a Hub name")
    parser.add_argument("--backend", metavar="NAME", help="default: the best available")
    model = parser.add_argument_group("with a model")
    model.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="AXIS=N",
        help="of a dynamic axis (default: 1 for an input's first, and 128 for the others)",
    )
    model.add_argument("--quantize", metavar="TYPE", help="for its products, such as int8")
    model.add_argument("--dtype", metavar="TYPE", help="for its products, such as bfloat16")


def _size(text: str) -> tuple[str, int]:
    axis, _, size = text.rpartition("=")
    if not axis:
        raise argparse.ArgumentTypeError(f"expected AXIS=N, such as batch=8, got {text!r}")
    return axis, count(size)


async def _seconds(backend: ComputeBackend, rows: int, names: list[str]) -> float:
    """Per product."""

    def products(x: TensorLike) -> list[TensorLike]:
        """A corner of each result, since a graph drops the products that nothing reads."""
        weights = (backend.weights[name] for name in names)
        return [backend.ops.linear(x[at], weight)[0, 0] for at, weight in enumerate(weights)]

    x, times = backend.factory.normal((len(names), rows, _SIZE), seed=0), []
    graph = await backend.capture(partial(products, x))
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        await backend.run(graph)
        times.append((time.perf_counter() - start) / len(names))
    graph.close()
    return statistics.median(times)


async def run(options: argparse.Namespace) -> None:
    if options.model is not None:
        require_extra("onnx")
    elif options.size or options.quantize or options.dtype:
        raise InvalidArgumentError("--size, --quantize and --dtype need a model. Name an ONNX file")
    backend = registry.create(options.backend) if options.backend else await registry.select()
    if options.model is None:
        await _time_products(backend)
        return
    from treadle.cli import bench_model

    async with backend:
        await bench_model.run(backend, options)


async def _time_products(backend: ComputeBackend) -> None:
    values = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, _SIZE), np.float32)
    async with backend:
        print(printable(f"{backend.name} on {backend.device_name}, {_SIZE} x {_SIZE} weights"))
        print(f"{'type':6}{'1 row':>14}{'8 rows':>14}{'512 rows':>14}")
        for qtype in QuantType.Q8_0, QuantType.Q4_K, QuantType.Q4_0, QuantType.Q1_0:
            blocks = np.tile(quantize(values, qtype).ravel(), _SIZE // _DISTINCT_ROWS)
            # Decoding finds its weights in memory, so go through more than any cache holds.
            room = min(_BEYOND_CACHE, backend.memory.info().free // 2)
            names = [str(copy) for copy in range(max(1, room // blocks.nbytes))]
            for name in names:
                backend.weights.put_quantized(name, blocks, qtype, (_SIZE, _SIZE))
            bytes_per_second = blocks.nbytes / await _seconds(backend, 1, names)
            line = f"{qtype:6}{bytes_per_second / 1e9:9.1f} GB/s"
            for rows, used in (8, names), (512, names[:2]):
                ops_per_second = 2 * rows * _SIZE**2 / await _seconds(backend, rows, used)
                line += f"{ops_per_second / 1e9:8.0f} GOP/s"
            print(line, flush=True)
            backend.weights.clear()
