"""Which function plans which op."""

from collections.abc import Callable
from typing import TypeVar

from treadle.engine.axes import TRUTH_TESTS
from treadle.engine.placing import PLACING
from treadle.engine.planning import BY_COPYING

F = TypeVar("F", bound=Callable[..., None])

LOWERINGS: dict[str, Callable[..., None]] = {**BY_COPYING, **PLACING, **TRUTH_TESTS}


def lowers(op: str) -> Callable[[F], F]:
    def register(fn: F) -> F:
        LOWERINGS[op] = fn
        return fn

    return register
