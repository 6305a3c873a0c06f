"""Ops that choose among values."""

from treadle.core.sizes import ceil_div
from treadle.ops import Call
from treadle.ops.choice import WORD_BITS
from treadle.warming.choices import Choices
from treadle.warming.families import Check, family
from treadle_interfaces import DataType


@family("top_k")
def top_k(choose: Choices, op: Check) -> Call:
    return op(choose.tensor(choose.float_type(), choose.size(), choose.size()), choose.size(1))


@family("sample")
def sample(choose: Choices, op: Check) -> Call:
    rows = choose.size(1)
    logits = choose.tensor(choose.float_type(), rows, choose.size())
    per_row = choose.indices(rows), choose.tensor(choose.float_type(DataType.FLOAT32), rows)
    integer, real = choose.one_of((1, 1.0), per_row)
    history = choose.optional(choose.indices(rows, choose.size()))
    words = ceil_div(logits.shape[1], WORD_BITS)
    allowed = choose.optional(choose.tensor(DataType.INT32, rows, words))
    return op(logits, integer, integer, real, integer, history=history, allowed=allowed)
