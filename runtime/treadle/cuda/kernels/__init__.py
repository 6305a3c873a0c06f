"""The Triton kernels, each beside the function that plans its launches.

A planner is named for its op. It takes the plan, the outputs, and the op's arguments by name, with
a `Ref` for each tensor.
"""

from collections.abc import Callable
from itertools import count

from treadle.cuda.driver import Gpu
from treadle.cuda.kernels import attention, choice, elementwise, paged, products, rows
from treadle.cuda.plan import Plan, Ref
from treadle.ops import Call

PLANNERS: dict[str, Callable[..., None]] = {
    op: planner
    for module in (attention, choice, elementwise, paged, products, rows)
    for op, planner in module.PLANNERS.items()
}


def plan_call(call: Call, gpu: Gpu) -> Plan:
    arguments, outputs = call.bind(map(Ref, count(), (*call.inputs, *call.outputs)))
    plan = Plan(call.op, gpu)
    if all(layout.size for layout in call.outputs):
        PLANNERS[call.op](plan, *outputs, **arguments)
    return plan
