"""A function that is captured for each new set of shapes, dtypes and plain arguments."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from enum import Enum
from types import EllipsisType, MethodType
from typing import Any, Generic, ParamSpec, Self, TypeAlias, TypeVar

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

_Tensors: TypeAlias = dict[int, tuple[int, Tensor]]
"""By their `id`: each distinct tensor among the arguments, and its position among those."""

_BY_VALUE = type(None), EllipsisType, int, str, bytes, Enum, Device, np.dtype, type
_BY_TEXT = float, np.number, np.bool_, slice, range
"""0.0 equals -0.0, NaN equals nothing, empty ranges are all equal, and a slice may have no hash."""


class Compiled(Resident, Generic[P, T]):
    """Implements `CompiledFunction`. Any thread may call it; calls take turns."""

    def __init__(
        self, dispatcher: Dispatcher, store: Store, fn: Callable[P, T], max_variants: int
    ) -> None:
        super().__init__()
        self._dispatcher, self._store, self._fn = dispatcher, store, fn
        self._max_variants, self._is_closed = max_variants, False
        self._workspace = Workspace(dispatcher)
        self._variants: OrderedDict[Hashable, Recording[T]] = OrderedDict()
        """From the least recently used. Any thread may drop one at any time."""
        self.after_fork()

    def after_fork(self) -> None:
        self._capturing = threading.RLock()

    def clear(self) -> None:
        """Free every variant. A running call has its own references."""
        self._variants.clear()
        self._workspace = Workspace(self._dispatcher)

    def drop_outdated(self) -> None:
        """So that a weight which has left the store is freed at once."""
        for key, recording in list(self._variants.items()):
            if recording.is_outdated():
                self._variants.pop(key, None)

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> T:
        job = current.job
        job.checkpoint()
        self._dispatcher.require_ready("compile")
        if self._is_closed:
            raise GraphError("compile: this function has been closed")
        if job.recorder is not None:  # Its ops become part of the graph that is being captured.
            return self._fn(*args, **keywords)
        tensors: _Tensors = {}
        key = self._identify((args, keywords), tensors)
        with self._capturing:
            recording = self._variants.pop(key, None)
            if recording is None or recording.is_outdated():
                del recording  # Its memory may be needed.
                recording = self._capture((args, keywords), tensors)
            self._variants[key] = recording
            if len(self._variants) > self._max_variants:
                with suppress(KeyError):
                    self._variants.popitem(last=False)
        return recording([tensor for _, tensor in tensors.values()])

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Bind `self` as a function would. A compiled method then gets a clear error for it."""
        return self if instance is None else MethodType(self, instance)

    def _capture(self, given: Any, tensors: _Tensors) -> Recording[T]:
        def with_placeholders(*placeholders: Tensor) -> T:
            copies = map_leaves(lambda x: placeholders[tensors[id(x)][0]], given, Tensor)
            known = {id(each): (at, each) for at, each in enumerate(placeholders)}
            before = self._identify(copies, known)
            args, keywords = copies
            result = self._fn(*args, **keywords)
            if self._identify(copies, known) != before:
                raise GraphError(
                    "compile: the function changed a list or dict that it was given, which a "
                    "replay would not do. Return the new contents instead"
                )
            return result

        examples = [tensor for _, tensor in tensors.values()]
        return Recording(
            self._dispatcher, self._store, self._workspace, with_placeholders, examples
        )

    def _identify(self, value: Any, tensors: _Tensors) -> Any:
        """Equal for arguments that one graph serves. Their tensors are added to `tensors`."""
        kind = type(value)
        if isinstance(value, Operand):
            self._dispatcher.admit("compile", value)
            if not isinstance(value, Tensor):  # The graph holds a cache or a quantized weight.
                return value.buffer, value.address, value.shape
            position, _ = tensors.setdefault(id(value), (len(tensors), value))
            return Tensor, position, value.shape, value.dtype
        if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return kind, *[self._identify(item, tensors) for item in value]
        if kind is dict:
            names = self._identify(tuple(value), {})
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
