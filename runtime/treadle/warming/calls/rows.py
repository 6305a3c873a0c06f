"""Norms, softmax, reductions, scans and sorts."""

from treadle.core.layout import Layout, dense
from treadle.ops import PUBLIC, Call, fused
from treadle.ops.op import Part
from treadle.warming.calls.products import bias_for
from treadle.warming.choices import Choices
from treadle.warming.families import Check, family


def _rows_and_weight(choose: Choices) -> tuple[Layout, Layout]:
    x = choose.tensor(choose.float_type(), choose.size(), choose.size())
    return x, choose.tensor(choose.weight_type(), x.shape[-1])


def _perhaps_after_an_add(choose: Choices, norm: Call) -> Call:
    """A graph fuses a norm with the add that makes its input."""
    x, *parameters = norm.inputs
    assert isinstance(x, Layout)
    if not choose.flag() or x is not dense(x.shape, x.dtype):
        return norm
    inputs = x, x, *parameters
    total = len(inputs)
    parts = Part(PUBLIC["add"].check(x, x), (0, 1)), Part(norm, (total, *range(2, total)))
    return fused.fused_call(fused.ADD_NORM, inputs, parts, (total, total + 1))


@family("rms_norm")
def rms_norm(choose: Choices, op: Check) -> Call:
    return _perhaps_after_an_add(choose, op(*_rows_and_weight(choose)))


@family("layer_norm")
def layer_norm(choose: Choices, op: Check) -> Call:
    x, weight = _rows_and_weight(choose)
    return _perhaps_after_an_add(choose, op(x, weight, bias_for(choose, weight, weight.size)))


@family("add_rms_norm")
def add_rms_norm(choose: Choices, op: Check) -> Call:
    x, weight = _rows_and_weight(choose)
    return op(x, choose.tensor(x.dtype, *x.shape), weight)


@family("softmax", "log_softmax", "sum", "prod", "mean", "var", "max", "min", "argmax", "argmin")
@family("any", "all", "cumulative_sum", "sort", "argsort")
def along_an_axis(choose: Choices, op: Check) -> Call:
    x = choose.tensor(choose.any_type(), choose.size(), choose.size())
    return op(x, axis=choose.one_of(-1, 0, None))


@family("sum", "prod", "mean", "var", "max", "min", "any", "all")
def along_several_axes(choose: Choices, op: Check) -> Call:
    x = choose.tensor(choose.any_type(), choose.size(2, most=16), choose.size(), choose.size())
    return op(x, axis=choose.one_of((1, 2), (0, 1), (0, 2)))


@family("sort", "argsort")
def long_vector(choose: Choices, op: Check) -> Call:
    """Longer than any of the usual sizes, since such a sort is shared between threads."""
    return op(choose.tensor(choose.any_type(), 1 << 22))


@family("cumulative_sum")
def after_an_initial_zero(choose: Choices, op: Check) -> Call:
    x = choose.tensor(choose.any_type(), choose.size(), choose.size())
    return op(x, choose.one_of(-1, 0), include_initial=True)
