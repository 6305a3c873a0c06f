"""`linear` and `matmul`."""

from math import prod
from typing import Any

from treadle.cpu.kernels import dot_products, panel_products, slab_products
from treadle.cpu.kernels.strided import (
    contiguous,
    elementwise,
    flattened,
    same,
    with_adjacent_rows,
    writing,
)
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Ref
from treadle.cpu.vector import LANES
from treadle.layout import QuantLayout, indexed
from treadle_interfaces import DataType

_SHORT_ROWS = 1536


def _index(x: Ref, *index: Any) -> Ref:
    return x.viewed(*indexed(x.layout, index))


def _swapped(x: Ref) -> Ref:
    *outer, rows, columns = range(len(x.shape))
    return x.viewed(x.layout.permuted([*outer, columns, rows]))


def _times_rows(plan: Plan, out: Ref, a: Ref, rows: Ref, bias: Ref | None, slabs: bool) -> None:
    """Float32 `out = a @ rows.T + bias`."""
    b = _swapped(with_adjacent_rows(plan, rows))
    if not a.shape[-1]:
        elementwise(plan, same, out, bias or 0.0)
    elif slabs:
        slab_products.multiply(plan, out, a, b, bias, turned=True)
    else:
        dot_products.multiply(plan, out, a, b, bias)


@lowers("linear")
def linear(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool) -> None:
    tokens, is_quantized = prod(x.shape[:-1]), isinstance(weight.layout, QuantLayout)
    streams = panel_products.prepare(plan, x, tokens, precise) if is_quantized else None
    bias = bias and contiguous(plan, bias)
    with writing(plan, out.reshaped(tokens, out.shape[-1]), DataType.FLOAT32) as sums:
        if streams is not None:
            panel_products.product(plan, sums, streams, weight, bias)
        else:
            # The two kinds add in different orders, so the batch must not decide. Slabs are a
            # tenth faster on many rows, and on few they keep up only with these weights.
            short = weight.dtype == "float32" and weight.shape[1] <= _SHORT_ROWS
            slabs = short or slab_products.pairs_up(x, weight)
            _times_rows(plan, sums, flattened(plan, x), weight, bias, slabs)


@lowers("matmul")
def matmul(plan: Plan, out: Ref, a: Ref, b: Ref, transpose_b: bool) -> None:
    batch = out.shape[: len(out.shape) - (len(a.shape) > 1) - (len(b.shape) > 1)]
    a = a if len(a.shape) > 1 else _index(a, None)
    b = _index(b, ..., None) if len(b.shape) == 1 else _swapped(b) if transpose_b else b
    if len(b.shape) == 2:
        a, batch = flattened(plan, a), ()
    rows, (depth, columns) = a.shape[-2], b.shape[-2:]
    narrow = columns < LANES // 2 < depth
    with writing(plan, out.reshaped(*batch, rows, columns), DataType.FLOAT32) as sums:
        if narrow or not depth or (b.strides[-2] == 1 and b.strides[-1] != 1):
            _times_rows(plan, sums, a, _swapped(b), None, slabs=rows > 16 and not narrow)
        else:
            slab_products.multiply(plan, sums, a, with_adjacent_rows(plan, b), None, turned=False)
