"""Each op's signature and its shape and dtype rule, stated once for every backend."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from treadle.ops import attention, choice, elementwise, internal, products, rows, shapes
from treadle.ops.op import Call, Op

__all__ = ["PUBLIC", "Call", "Op", "bind_ops", "elementwise", "internal", "products"]

PUBLIC: dict[str, Op] = {
    op.name: op
    for group in (products, elementwise, rows, shapes, attention, choice)
    for op in vars(group).values()
    if isinstance(op, Op)
}


def bind_ops(apply: Callable[[Op, tuple[Any, ...]], Any]) -> SimpleNamespace:
    """A backend's `ops`."""
    return SimpleNamespace(**{name: op.function(apply) for name, op in PUBLIC.items()})
