"""How Python code is marked as part of a kernel.

Marking only takes a note. `frontend` hands the notes to Numba when a kernel is compiled, so a
process that finds its kernels in the cache never imports Numba.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

new_primitives: list[Callable[..., Any]] = []
new_routines: list[Callable[..., Any]] = []
"""The marked functions that Numba has yet to be told of."""


@dataclass(frozen=True)
class Static:
    """An argument that is fixed at compile time. Kernels read its fields as literals."""


def primitive(fn: F) -> F:
    """Mark a function that runs as plain Python while a kernel compiles, and emits instructions.

    It receives a `Tile` or `Pointer` for each value that is known only at run time, and the value
    itself for a literal or a `Static`. So its loops are unrolled, and its branches cost nothing.
    """
    new_primitives.append(fn)
    return fn


def routine(fn: F) -> F:
    """Mark a function that Numba compiles, once for each set of argument types, and inlines."""
    new_routines.append(fn)
    return fn
