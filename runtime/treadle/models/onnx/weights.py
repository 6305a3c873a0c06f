"""Putting a model's constants where its nodes will read them."""

import threading
import uuid
from contextlib import suppress
from typing import Any

from treadle import ComputeBackend, JobCancelledError, WeightNotFoundError
from treadle.models.onnx.form import HOST_SIZE, Graph, Value


class Weights:
    """One model's entries in `backend.weights`."""

    def __init__(self, backend: ComputeBackend) -> None:
        self._store, self._prefix = backend.weights, f"onnx-{uuid.uuid4().hex[:6]}"
        self._names: list[str] = []
        self._lock, self._is_closed = threading.Lock(), False

    def store(self, graph: Graph) -> dict[Value, Any]:
        """Each constant, as a weight or, if it is small, as an array."""
        return {value: self._place(value) for value in graph.borrowed()}

    def _place(self, value: Value) -> Any:
        if value.size <= HOST_SIZE and value.qtype is None:
            return value.array().copy()
        name = f"{self._prefix}.{len(self._names)}.{value.name}"
        weight: Any
        if value.qtype is None:
            weight = self._store.put(name, value.array())
        else:
            weight = self._store.put_quantized(name, value.array(), value.qtype, value.sizes)
        with self._lock:
            self._names.append(name)
        if self._is_closed:
            self.close()
            raise JobCancelledError("loading the model was cancelled")
        return weight

    def close(self) -> None:
        """A `store` that is still running stops, and frees its last weight itself."""
        with self._lock:
            self._is_closed = True
            names, self._names = self._names, []
        for name in names:
            with suppress(WeightNotFoundError):
                self._store.remove(name)
