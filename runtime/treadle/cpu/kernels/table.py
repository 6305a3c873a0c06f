"""Which function plans which op."""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., None])

LOWERINGS: dict[str, Callable[..., None]] = {}
"""Each takes the plan, the outputs, and then the op's arguments by name."""


def lowers(op: str) -> Callable[[F], F]:
    def register(fn: F) -> F:
        LOWERINGS[op] = fn
        return fn

    return register
