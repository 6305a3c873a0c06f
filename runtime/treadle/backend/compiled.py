"""A function that is captured for each new set of shapes, dtypes and plain arguments."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any, Generic, ParamSpec, Self, TypeVar

import numpy as np

from treadle.backend.capture import Recording
from treadle.backend.dispatch import Dispatcher
from treadle.backend.replay import Workspace
from treadle.core.jobs import current
from treadle.core.process import Resident
from treadle.core.trees import map_leaves
from treadle.tensors.tensor import Operand, Tensor
from treadle.weights.store import Store
from treadle_interfaces import Device, DTypeError, GraphError

T = TypeVar("T")
P = ParamSpec("P")

_BY_VALUE = type(None), int, str, bytes, Enum, Device, np.dtype, type, range
_BY_TEXT = float, np.number, np.bool_, slice
"""0.0 equals -0.0, NaN equals nothing, and a slice has no hash before Python 3.12."""


class Compiled(Resident, Generic[P, T]):
    """Implements `CompiledFunction`. Any thread may call it; calls take turns."""

    def __init__(
        self, dispatcher: Dispatcher, store: Store, fn: Callable[P, T], max_variants: int
    ) -> None:
        super().__init__()
        self._dispatcher, self._store, self._fn = dispatcher, store, fn
        self._max_variants, self._is_closed = max_variants, False
        self.after_fork()
        self.clear()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def clear(self) -> None:
        """Free every variant. A running call has its own references."""
        self._workspace = Workspace(self._dispatcher)
        self._variants: OrderedDict[Hashable, Recording[T]] = OrderedDict()
        """From the least recently used."""
        self._commits_seen = self._store.commits

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> T:
        job = current.job
        job.checkpoint()
        self._dispatcher.require_ready("compile")
        if self._is_closed:
            raise GraphError("compile: this function has been closed")
        if job.recorder is not None:  # Its ops become part of the graph that is being captured.
            return self._fn(*args, **keywords)
        tensors: list[Tensor] = []
        given = args, keywords
        key = self._identify(given, tensors)
        with self._lock:
            recording = self._variant(key, given, tensors)
        return recording(tensors)

    def _variant(self, key: Hashable, given: Any, tensors: list[Tensor]) -> Recording[T]:
        variants = self._variants
        if (commits := self._store.commits) != self._commits_seen:
            for stale in [
                each for each in variants if variants[each].replaced_weight() is not None
            ]:
                del variants[stale]
            self._commits_seen = commits
        if key in variants:
            variants.move_to_end(key)
            return variants[key]

        def with_placeholders(*placeholders: Tensor) -> T:
            rest = iter(placeholders)
            args, keywords = map_leaves(lambda _: next(rest), given, Tensor)
            return self._fn(*args, **keywords)

        recording = Recording(
            self._dispatcher, self._store, self._workspace, with_placeholders, tensors
        )
        variants[key] = recording
        if len(variants) > self._max_variants:
            variants.popitem(last=False)
        return recording

    def _identify(self, value: Any, tensors: list[Tensor]) -> Any:
        """Equal for arguments that one graph serves. Their tensors are added to `tensors`."""
        kind = type(value)
        if isinstance(value, Operand):
            self._dispatcher.admit("compile", value)
            if not isinstance(value, Tensor):  # The graph holds a cache or a quantized weight.
                return value.buffer, value.address, value.shape
            tensors.append(value)
            return Tensor, value.shape, value.dtype
        if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return kind, *[self._identify(item, tensors) for item in value]
        if kind is dict:
            names = self._identify(tuple(value), [])
            return kind, names, *[self._identify(item, tensors) for item in value.values()]
        if isinstance(value, _BY_TEXT):
            return kind, repr(value)
        if isinstance(value, _BY_VALUE):
            return kind, value
        is_array = hasattr(value, "__array__")
        cure = "Copy it in with factory.from_numpy" if is_array else "Close over it instead"
        raise DTypeError(
            f"compile: cannot take an argument of type {kind.__name__}, since a change within it "
            f"would go unseen. {cure}"
        )

    @property
    def variants(self) -> int:
        return len(self._variants)

    def __str__(self) -> str:
        recordings = list(self._variants.values())
        return str(recordings[-1]) if recordings else f"<{self._fn!r}, with no graph>"

    def close(self) -> None:
        self._is_closed = True
        self.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
