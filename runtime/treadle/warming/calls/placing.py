"""Gathers, scatters, and the ops that copy elements to new places."""

from treadle.core.layout import Layout
from treadle.ops import Call, ranges
from treadle.ops.placing import PAD_MODES
from treadle.warming.choices import Choices
from treadle.warming.families import Check, family


def _matrix(choose: Choices) -> Layout:
    return choose.tensor(choose.any_type(), choose.size(), choose.size())


@family(ranges.arange)
def arange(choose: Choices, op: Check) -> Call:
    return op(choose.size(), dtype=choose.any_type())


@family("take")
def take(choose: Choices, op: Check) -> Call:
    return op(_matrix(choose), choose.indices(choose.size()), choose.one_of(0, 1))


@family("take_along_axis")
def take_along_axis(choose: Choices, op: Check) -> Call:
    x = _matrix(choose)
    return op(x, choose.indices(*x.shape), choose.one_of(1, 0))


@family("scatter")
def scatter(choose: Choices, op: Check) -> Call:
    x = _matrix(choose)
    src = choose.one_of(choose.tensor(x.dtype, *x.shape), 1)
    return op(x, choose.one_of(1, 0), choose.indices(*x.shape), src)


@family("tile")
def tile(choose: Choices, op: Check) -> Call:
    return op(_matrix(choose), (choose.one_of(2, 1), choose.one_of(2, 1)))


@family("repeat")
def repeat(choose: Choices, op: Check) -> Call:
    return op(_matrix(choose), choose.one_of(2, 1, 64), choose.one_of(0, 1))


@family("pad")
def pad(choose: Choices, op: Check) -> Call:
    return op(_matrix(choose), (choose.one_of(1, 0, 32),) * 4, choose.one_of(*PAD_MODES))


@family("tril", "triu")
def triangle(choose: Choices, op: Check) -> Call:
    return op(_matrix(choose))
