"""`linear` and `matmul`."""

from math import prod

from treadle.core.layout import QuantLayout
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
from treadle.cpu.kernels.tiling import pairs_up
from treadle.cpu.plan import Plan
from treadle.cpu.vector import LANES
from treadle.engine.planning import Ref, as_matrices
from treadle_interfaces import DataType

_SHORT_ROWS = 512


def _times_rows(plan: Plan, out: Ref, a: Ref, rows: Ref, bias: Ref | None, slabs: bool) -> None:
    """Float32 `out = a @ rows.T + bias`."""
    b = with_adjacent_rows(plan, rows).axis_last(-2)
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
    with writing(plan, out.shaped(tokens, out.shape[-1]), DataType.FLOAT32) as sums:
        if streams is not None:
            panel_products.product(plan, sums, streams, weight, bias)
        else:
            # The two kinds add in different orders, so the batch must not decide. Dots are faster
            # on few rows and slabs on many, the more so the shorter the rows are.
            short = weight.shape[1] <= _SHORT_ROWS
            slabs = short and (weight.dtype == "float32" or pairs_up(x, weight))
            _times_rows(plan, sums, flattened(plan, x), weight, bias, slabs)


@lowers("matmul")
def matmul(plan: Plan, out: Ref, a: Ref, b: Ref, transpose_b: bool) -> None:
    out, a, b = as_matrices(out, a, b, transpose_b)
    if len(b.shape) == 2:
        a, out = flattened(plan, a), flattened(plan, out)
    rows, (columns, depth) = a.shape[-2], b.shape[-2:]
    narrow = columns < LANES // 2 < depth
    with writing(plan, out, DataType.FLOAT32) as sums:
        if narrow or not depth or (b.strides[-1] == 1 and b.strides[-2] != 1):
            _times_rows(plan, sums, a, b, None, slabs=rows > 16 and not narrow)
        else:
            b = with_adjacent_rows(plan, b.axis_last(-2))
            slab_products.multiply(plan, sums, a, b, None, turned=False)
