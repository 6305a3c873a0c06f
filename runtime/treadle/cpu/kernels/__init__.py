"""Each op's kernels, beside the function that plans its steps."""

from functools import cache as memoized

from treadle.core.layout import AnyLayout, Layout, QuantLayout, dense, quantized
from treadle.cpu.kernels import (
    attention,
    cache,
    choice,
    convolutions,
    elementwise,
    experts,
    filters,
    fused,
    group_norm,
    indexing,
    lookup,
    merge_sort,
    pools,
    products,
    ranges,
    repack,
    rope,
    rows,
    scans,
    sorting,
)
from treadle.cpu.kernels.table import LOWERINGS
from treadle.cpu.plan import Plan
from treadle.ops import Call
from treadle.quant import FORMATS
from treadle.warming.calls.products import plain_products

__all__ = [
    "LOWERINGS",
    "attention",
    "cache",
    "choice",
    "convolutions",
    "elementwise",
    "experts",
    "filters",
    "fused",
    "group_norm",
    "indexing",
    "lookup",
    "lower",
    "merge_sort",
    "pools",
    "products",
    "ranges",
    "repack",
    "rope",
    "rows",
    "scans",
    "sorting",
    "warm",
]


def lower(call: Call, threads: int) -> Plan:
    return Plan(threads).of(call, LOWERINGS)


def warm(layout: AnyLayout) -> None:
    """Compile the products that a weight matrix will meet."""
    if isinstance(layout, QuantLayout):
        _warm_products(quantized((1, FORMATS[layout.qtype].form.block), layout.qtype))
    elif isinstance(layout, Layout) and layout.ndim == 2 and layout.dtype.is_float:
        _warm_products(dense((1, layout.shape[1] or 1), layout.dtype))


@memoized
def _warm_products(weight: Layout | QuantLayout) -> None:
    for call in plain_products(weight):
        lower(call, 1)
