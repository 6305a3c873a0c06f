"""Fill the kernel cache, for an image build. The cache serves only this kind of processor."""

import argparse
import logging
from collections.abc import Iterable
from itertools import product
from typing import Any

from treadle import registry
from treadle.ops.elementwise import RELATIONS
from treadle.quant import row_nbytes
from treadle_interfaces import ComputeBackend, DataType, QuantType

_SIZE = 64
_WIDTHS = 256, 1024
_TOKEN_COUNTS = 1, 2, 4, 8, 12, 48, 264


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="cpu", metavar="NAME", help="default: cpu")
    parser.add_argument(
        "--dtypes",
        nargs="+",
        default=["float32"],
        metavar="TYPE",
        help="of activations (default: float32)",
    )
    parser.add_argument("--quant-types", nargs="*", metavar="TYPE", help="default: all")


def call_products(backend: ComputeBackend, dtype: DataType, qtypes: Iterable[QuantType]) -> None:
    ops, make = backend.ops, backend.factory
    weights: list[Any] = [
        make.zeros((_SIZE, width), kind) for kind in DataType if kind.is_float for width in _WIDTHS
    ]
    for qtype in qtypes:
        blocks, shape = bytes(_SIZE * row_nbytes(qtype, 256)), (_SIZE, 256)
        weights.append(
            backend.weights.put_quantized(str(qtype), blocks, qtype, shape, replace=True)
        )
    for weight in weights:
        ops.embedding(weight, make.zeros(1, "int64"), dtype)
        for tokens in _TOKEN_COUNTS:
            for bias in None, make.zeros(_SIZE, dtype):
                ops.linear(make.zeros((tokens, weight.shape[1]), dtype), weight, bias)


def call_attention(backend: ComputeBackend, dtype: DataType) -> None:
    ops, make = backend.ops, backend.factory
    for tokens, group in (48, 1), *((1, group) for group in range(1, 7)):
        q, kv = (make.zeros((tokens, heads, _SIZE), dtype) for heads in (group, 1))
        zeros = make.zeros(tokens, "int64")
        for stored in {dtype, DataType.FLOAT16}:
            cache = make.kv_cache(1, 16, 1, _SIZE, stored)
            for table in (make.zeros((1, pages), "int64") for pages in (1, 256)):
                ops.write_kv(cache, kv, kv, table, zeros, zeros)
                ops.paged_attention(q, cache, table, zeros, zeros)
        ops.rope(q, zeros)
        ops.rope(q, zeros, frequencies=make.zeros(_SIZE // 2))
    for tokens, dim in product((1, 4, 48), (32, _SIZE)):
        x = make.zeros((1, 1, tokens, dim), dtype)
        for mask in None, make.ones(tokens, "bool"):
            ops.attention(x, x, x, mask)


def call_the_rest(backend: ComputeBackend, dtype: DataType) -> None:
    ops, make = backend.ops, backend.factory
    x, flags = make.zeros((_SIZE, _SIZE), dtype), make.zeros((_SIZE, _SIZE), "bool")
    for unary in ops.exp, ops.log, ops.sqrt, ops.tanh, ops.relu, ops.silu, ops.gelu, ops.softmax:
        unary(x)
    for relation in RELATIONS:
        ops.compare(ops.abs(x), 0, relation)
    for binary in ops.add, ops.sub, ops.mul, ops.div, ops.minimum, ops.maximum:
        for other in x, x[:, :1], 1:
            binary(x, other)
    for reduce in ops.sum, ops.mean, ops.max, ops.argmax:
        for axis in 0, 1:
            reduce(x, axis)
    for weight in (make.zeros(_SIZE, kind) for kind in DataType if kind.is_float):
        ops.rms_norm(x, weight)
        ops.add_rms_norm(x, x, weight)
        ops.layer_norm(x, weight)
        ops.layer_norm(x, weight, weight)
    for kind in DataType:
        make.from_tensor(x.to_dtype(kind)).to_dtype(dtype)
    make.from_tensor(make.zeros(2, "int32"), "int64")
    ops.concat([ops.transpose(x), ops.gelu(x, "tanh"), ops.silu_mul(x, x), x @ x])
    ops.stack([ops.where(flags, x, x), ops.where(flags, x, 0)])
    for k in 1, _SIZE:
        ops.top_k(x, k)
    ops.sample(x, 0, 0)


async def run(options: argparse.Namespace) -> None:
    dtypes, named = list(map(DataType.parse, options.dtypes)), options.quant_types
    logging.getLogger("treadle").setLevel(logging.INFO)
    async with registry.create(options.backend) as backend:
        qtypes = backend.capabilities().supported_quant_types
        if named is not None:
            qtypes = frozenset(map(QuantType.parse, named))
        for dtype in dtypes:
            await backend.run(call_products, backend, dtype, sorted(qtypes))
            await backend.run(call_attention, backend, dtype)
            await backend.run(call_the_rest, backend, dtype)
        print(f"The kernel cache is warm for {backend.device_name}.")
