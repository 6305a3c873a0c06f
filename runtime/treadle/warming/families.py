"""A family is all the calls of one op, as a function from choices to a call."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from treadle.ops import PUBLIC, Call, Op
from treadle.warming import calls
from treadle.warming.choices import Choices
from treadle_interfaces import InvalidArgumentError

Check: TypeAlias = Callable[..., Call]
"""An op that takes layouts in place of tensors, and gives the checked call."""
Build: TypeAlias = Callable[[Choices, Check], Call | None]


@dataclass(frozen=True)
class Family:
    op: Op
    build: Build

    def call(self, choose: Choices) -> Call | None:
        """None if no engine would see it: it is refused, promoted first, or computes nothing."""
        try:
            call = self.build(choose, self._check)
        except InvalidArgumentError:
            return None
        if call is None or call.views or any(map(call.must_convert, call.inputs)):
            return None
        is_empty = call.outputs and not any(layout.size for layout in call.outputs)
        return None if is_empty else call

    def _check(self, *args: Any, **keywords: Any) -> Call:
        bound = self.op.signature.bind(*args, **keywords)
        bound.apply_defaults()
        return self.op.check(*bound.args)


_FAMILIES: list[Family] = []


def family(*ops: str | Op) -> Callable[[Build], Build]:
    """Decorates `build(choose, op)`, which returns a call of any one of these ops.

    It should offer all that the op accepts, and may offer more: a refused call is passed over.
    """

    def register(build: Build) -> Build:
        _FAMILIES.extend(Family(PUBLIC[op] if isinstance(op, str) else op, build) for op in ops)
        return build

    return register


def all_families() -> list[Family]:
    """Those of every file in `calls`."""
    for module in pkgutil.iter_modules(calls.__path__):
        importlib.import_module(f"{calls.__name__}.{module.name}")
    return sorted(_FAMILIES, key=lambda each: each.op.name)
