"""The Triton kernels, each beside the function that plans its launches."""

from collections.abc import Callable

from treadle.cuda.driver import Gpu
from treadle.cuda.kernels import (
    attention,
    choice,
    elementwise,
    experts,
    fusions,
    indexing,
    paged,
    products,
    rope,
    rows,
    sorting,
    vision,
)
from treadle.cuda.plan import Plan
from treadle.engine.planning import BY_COPYING
from treadle.ops import Call

PLANNERS: dict[str, Callable[..., None]] = {
    op: planner
    for module in (
        attention,
        choice,
        elementwise,
        experts,
        fusions,
        indexing,
        paged,
        products,
        rope,
        rows,
        sorting,
        vision,
    )
    for op, planner in module.PLANNERS.items()
} | {**BY_COPYING}


def plan_call(call: Call, gpu: Gpu) -> Plan:
    return Plan(call.op, gpu).of(call, PLANNERS)
