"""Which ops a backend can offer, given those that its engine computes."""

from collections.abc import Iterable

from treadle.ops import PUBLIC
from treadle.ops.elementwise import Elementwise
from treadle.ops.op import ViewOp

VIEWS = frozenset(name for name, op in PUBLIC.items() if isinstance(op, ViewOp))
"""The ops that never reach an engine."""
ELEMENTWISE_OPS = frozenset(name for name, op in PUBLIC.items() if isinstance(op, Elementwise))
"""The ops whose calls have a `formula`, so that one kernel can compute them all."""


def supported_ops(computed: Iterable[str]) -> frozenset[str]:
    """The public ops among `computed`, the views, and all that can be composed from those."""
    supported = VIEWS.union(PUBLIC.keys() & computed)
    while True:
        composable = {
            name
            for name, op in PUBLIC.items()
            if op.composition is not None and op.composition.needs <= supported
        }
        if composable <= supported:
            return supported
        supported |= composable


BASIC = frozenset(
    {"add", "sub", "mul", "div", "exp", "sqrt", "where", "matmul", "sum", "max", "concat"}
)
COMPOSED = supported_ops(BASIC) - BASIC - VIEWS
"""With `VIEWS`, the ops that an engine which computes `BASIC` may claim without implementing."""
