"""Each op's signature and its shape and dtype rule, stated once for every backend."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from treadle.ops import (
    arithmetic,
    attention,
    choice,
    elementwise,
    fused,
    internal,
    placing,
    products,
    reductions,
    rows,
    shapes,
    transcendental,
    vision,
)
from treadle.ops.op import Call, Op
from treadle_interfaces import TensorOps

__all__ = ["PUBLIC", "Call", "Op", "bind_ops", "elementwise", "fused", "internal", "products"]

_GROUPS = (
    arithmetic,
    transcendental,
    products,
    elementwise,
    rows,
    reductions,
    shapes,
    placing,
    vision,
    attention,
    choice,
)

PUBLIC: dict[str, Op] = {
    op.name: op
    for group in _GROUPS
    for op in vars(group).values()
    if isinstance(op, Op) and hasattr(TensorOps, op.name)
}
"""The ops that users call: those of the groups that `TensorOps` declares."""


class Ops(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"there is no op {name!r}. The ops are: {', '.join(sorted(PUBLIC))}")


def bind_ops(apply: Callable[[Op, tuple[Any, ...]], Any]) -> Ops:
    """A backend's `ops`."""
    return Ops(**{name: op.function(apply) for name, op in PUBLIC.items()})
