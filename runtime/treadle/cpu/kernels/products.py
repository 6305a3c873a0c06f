"""`linear` and `matmul`."""

from math import prod

from treadle.core.layout import PackedLayout, QuantLayout
from treadle.cpu.kernels import dot_products, panel_products, slab_products
from treadle.cpu.kernels.convolutions import packed_product
from treadle.cpu.kernels.elementwise import Blocks
from treadle.cpu.kernels.strided import (
    contiguous,
    flattened,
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


def _times_rows(
    plan: Plan, out: Ref, a: Ref, rows: Ref, bias: Ref | None, slabs: bool
) -> Blocks | None:
    """Float32 `out = a @ rows.T + bias`."""
    b = with_adjacent_rows(plan, rows).axis_last(-2)
    if not a.shape[-1]:
        plan.copy(out, bias or plan.constant(0, "float32"))
        return None
    if slabs:
        return slab_products.multiply(plan, out, a, b, bias, turned=True)
    return dot_products.multiply(plan, out, a, b, bias)


def takes_slabs(x: Ref, weight: Ref) -> bool:
    """Whether a float weight's product is by slabs, and not by dots.

    The two kinds add in different orders, so the batch must not decide. Dots are faster on few
    rows and slabs on many, the more so the shorter the rows are.
    """
    short = weight.shape[-1] <= _SHORT_ROWS
    return short and (weight.dtype == "float32" or pairs_up(x, weight))


def linear_sums(
    plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool
) -> Blocks | None:
    """Plan `linear` into contiguous float32, with the product itself as the last stage.

    Returns the blocks of the result that the stage's items fill, if they are blocks.
    """
    sums = out.shaped(prod(x.shape[:-1]), out.shape[-1])
    if isinstance(weight.layout, PackedLayout):
        return packed_product(plan, sums, flattened(plan, x), weight, bias)
    bias = bias and contiguous(plan, bias)
    if isinstance(weight.layout, QuantLayout):
        return panel_products.product(plan, sums, x, weight, bias, precise)
    return _times_rows(plan, sums, flattened(plan, x), weight, bias, takes_slabs(x, weight))


@lowers("linear")
def linear(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool) -> None:
    with writing(plan, out, DataType.FLOAT32) as sums:
        linear_sums(plan, sums, x, weight, bias, precise)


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
