"""What the CPU's and CUDA's planners share for ops that work along axes."""

from functools import partial

from treadle.engine.planning import BasePlan, Planners, Ref
from treadle.ops import Op, reductions
from treadle.ops.reductions import Axes, as_one_axis
from treadle_interfaces import DataType


def with_one_axis(plan: BasePlan, x: Ref, axis: Axes) -> tuple[Ref, int]:
    """`x` with a reduction's axes merged, copied if need be, and the axis that they have become."""
    if isinstance(axis, int):
        return x, axis
    order, shape, merged = as_one_axis(x.shape, axis)
    return plan.reshape(x.permuted(order), *shape), merged


def after_initial(plan: BasePlan, out: Ref, axis: int, include_initial: bool) -> Ref:
    """Plan the zeros that may start a cumulative sum, and return the rest of `out`."""
    if not include_initial:
        return out
    plan.fill(out.alias(*out.layout.narrowed(axis, 0, 1)), 0)
    return out.alias(*out.layout.narrowed(axis, 1, out.shape[axis] - 1))


def _truth_test(
    extreme: Op, if_empty: bool, plan: BasePlan, out: Ref, x: Ref, axis: Axes, keepdims: bool
) -> None:
    if not x.layout.size:
        plan.fill(out, if_empty)
        return
    flags = x if x.dtype is DataType.BOOL else plan.copied(x, DataType.BOOL)
    plan.add(extreme.check(flags.layout, axis, keepdims), [flags, out])


TRUTH_TESTS: Planners = {
    "any": partial(_truth_test, reductions.max, False),
    "all": partial(_truth_test, reductions.min, True),
}
"""They are the maximum and the minimum of bools."""
