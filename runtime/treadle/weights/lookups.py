"""What a captured function saw in the store, so that its graph can tell when that has changed."""

import weakref
from collections.abc import Mapping
from typing import Any

from treadle.tensors.memory import Buffer
from treadle.tensors.tensor import Operand

Weights = Mapping[str, Operand[Any]]


class Lookups:
    """It keeps no weight alive."""

    def __init__(self) -> None:
        self._found: dict[Any, weakref.ref[Buffer]] = {}
        self._missing: set[Any] = set()
        self._saw_every_name = False

    def note(self, name: object, weight: Operand[Any] | None) -> None:
        if weight is None:
            self._missing.add(name)
        else:
            self._found.setdefault(name, weakref.ref(weight.buffer))

    def note_all(self, weights: Weights) -> None:
        self._saw_every_name = True
        for name, weight in weights.items():
            self.note(name, weight)

    def replaced(self, weights: Weights) -> str | None:
        """A name that now stands for another weight."""
        for name, buffer in self._found.items():
            if name in weights and weights[name].buffer is not buffer():
                return str(name)
        return None

    def still_hold(self, weights: Weights) -> bool:
        """Whether every lookup would give the same again."""
        names = weights.keys()
        has_new = names - self._found.keys() if self._saw_every_name else names & self._missing
        return not has_new and names >= self._found.keys() and self.replaced(weights) is None
