# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""One kernel for every op that works on each element alone, copies included."""

from functools import partial
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from treadle.core.sizes import ceil_div
from treadle.cuda.kernels.access import load, share, store, unravel
from treadle.cuda.plan import Plan, View, flatten, scalar
from treadle.engine.planning import Ref, dtype_of, in_order_of
from treadle.ops.elementwise import RELATIONS
from treadle_interfaces import DataType

_BLOCK = 1024


@triton.jit
def map_elements(out, operands, sizes, count, FORMULA: tl.constexpr, BLOCK: tl.constexpr):
    flat = share(BLOCK)
    index, live = unravel(flat, sizes), flat < count
    values = [load(operand, index, live) for operand in operands]
    store(out, index, FORMULA(*values), live)


@triton.jit
def same(x):
    return x


@triton.jit
def nonzero(x):
    return x != 0


@triton.jit
def saturate(x, low, high):
    """Truncate to the integer type of the bounds. NaN becomes 0."""
    below, above = x <= low.to(tl.float32), x >= high.to(tl.float32)
    inside = tl.where(below | above | (x != x), 0.0, x).to(low.dtype)
    return tl.where(below, low, tl.where(above, high, inside))


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def sub(a, b):
    return a - b


@triton.jit
def mul(a, b):
    return a * b


@triton.jit
def div(a, b):
    return tl.div_rn(a, b)


@triton.jit
def exp(x):
    return libdevice.exp(x)


@triton.jit
def log(x):
    return tl.log(x)


@triton.jit
def abs(x):
    return tl.abs(x)


@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def related(a, b, if_less, if_equal, if_greater, if_nan):
    return tl.where(a < b, if_less, tl.where(a == b, if_equal, tl.where(a > b, if_greater, if_nan)))


@triton.jit
def sqrt(x):
    return tl.sqrt_rn(x)


@triton.jit
def tanh(x):
    return libdevice.tanh(x)


@triton.jit
def relu(x):
    return tl.where(x < 0, 0.0, x)


@triton.jit
def gated(x, gate):
    """A closed gate gives 0 even for an infinite x."""
    return tl.where(gate == 0, 0.0, x * gate)


@triton.jit
def silu(x):
    return gated(x, tl.sigmoid(x))


@triton.jit
def silu_mul(gate, up):
    return silu(gate) * up


@triton.jit
def gelu_exact(x):
    return gated(x, 0.5 * libdevice.erfc(x * -0.7071067811865476))


@triton.jit
def gelu_tanh(x):
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    return gated(x, tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)))


@triton.jit
def where(condition, a, b):
    return tl.where(condition != 0, a, b)


def _typed(value: Any, dtype: DataType) -> np.generic:
    return value if isinstance(value, np.generic) else scalar(value, dtype)


def apply(formula: Any, plan: Plan, out: Ref, **operands: Any) -> None:
    """Operands are refs, or numbers that adapt to `out`."""
    tensors = {name: x for name, x in operands.items() if isinstance(x, Ref)}
    sizes, (target, *sources) = flatten(in_order_of(out, *tensors.values()), len(out.shape))
    flat = dict(zip(tensors, sources, strict=True))
    plan.launch(
        map_elements,
        (ceil_div(out.layout.size, _BLOCK),),
        out=target,
        operands=tuple(flat.get(n) or View(_typed(x, out.dtype)) for n, x in operands.items()),
        sizes=sizes,
        count=out.layout.size,
        FORMULA=formula,
        BLOCK=_BLOCK,
    )


def copy(plan: Plan, out: Ref, x: Ref, **_: Any) -> None:
    if out.dtype.is_integer and x.dtype.is_float:
        bounds = np.iinfo(out.dtype.numpy)
        apply(saturate, plan, out, x=x, low=bounds.min, high=bounds.max)
    else:
        apply(nonzero if out.dtype is DataType.BOOL else same, plan, out, x=x)


def full(plan: Plan, out: Ref, value: float, **_: Any) -> None:
    apply(same, plan, out, x=value)


def compare(plan: Plan, out: Ref, a: Any, b: Any, relation: str) -> None:
    dtype = dtype_of(a, b)
    a, b = (x if isinstance(x, Ref) else scalar(x, dtype) for x in (a, b))
    cases = {"if_less": -1, "if_equal": 0, "if_greater": 1, "if_nan": np.nan}
    apply(related, plan, out, a=a, b=b, **{n: RELATIONS[relation](x, 0) for n, x in cases.items()})


def gelu(plan: Plan, out: Ref, x: Ref, approximate: str) -> None:
    apply(gelu_tanh if approximate == "tanh" else gelu_exact, plan, out, x=x)


PLANNERS: dict[str, Any] = {
    formula.__name__: partial(apply, formula)
    for formula in (
        *(add, sub, mul, div, minimum, maximum, abs, where),
        *(exp, log, sqrt, tanh, relu, silu, silu_mul),
    )
} | {planner.__name__: planner for planner in (copy, full, gelu, compare)}
