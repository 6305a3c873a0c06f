"""Putting a model's constants where its nodes will read them."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treadle import ComputeBackend, JobCancelledError, OutOfMemoryError, WeightNotFoundError
from treadle.models.onnx.ir import HOST_SIZE, Graph, Value
from treadle.models.onnx.rewrites.products import LINEAR
from treadle.models.threads import checkpoint


def _read_as_tensors(graph: Graph) -> Iterator[Value | None]:
    """All that the graph reads, other than as the weight of a `linear`."""
    yield from graph.outputs
    for node in graph.nodes:
        yield from node.inputs[::2] if node.op == LINEAR else node.inputs
        for body in node.subgraphs():
            yield from _read_as_tensors(body)


class Weights:
    """One model's entries in `backend.weights`."""

    def __init__(self, backend: ComputeBackend) -> None:
        self._store, self._prefix = backend.weights, f"onnx-{uuid.uuid4().hex[:6]}"
        self._memory = backend.memory
        self._names: list[str] = []
        self._is_closed = False

    def check_room(self, graph: Graph) -> None:
        """Each constant passes through the host whole, so refuse one that is past the limit."""
        limit = self._memory.info().limit
        for value in graph.borrowed():
            if value.dtype and (nbytes := value.size * value.dtype.itemsize) > limit:
                raise OutOfMemoryError(
                    f"the tensor {value.name!r:.200} takes {nbytes:,} bytes, "
                    f"but the memory limit is {limit:,}",
                    requested=nbytes,
                    limit=limit,
                )

    def store(self, graph: Graph) -> dict[Value, Any]:
        """Each constant, as a weight or, if it is small, as an array."""
        unpackable = set(_read_as_tensors(graph))
        return {value: self._place(value, value not in unpackable) for value in graph.borrowed()}

    def _place(self, value: Value, pack: bool) -> Any:
        checkpoint()
        if value.size <= HOST_SIZE and value.qtype is None:
            return value.array().copy()
        name = f"{self._prefix}.{len(self._names)}.{value.name}"
        self._names.append(name)
        weight: Any
        if value.qtype is None:
            weight = self._store.put(name, value.array())
        else:
            weight = self._store.put_quantized(name, value.array(), value.qtype, value.sizes)
        self._stop_if_closed()
        if pack:
            weight = self._store.pack(name)
            self._stop_if_closed()
        return weight

    def _stop_if_closed(self) -> None:
        """`close` may have come before the last weight was stored, and so have missed it."""
        if self._is_closed:
            self.close()
            raise JobCancelledError("loading the model was cancelled")

    def close(self) -> None:
        """A `store` that is still running stops, and frees its last weight itself."""
        self._is_closed = True
        for name in self._names:
            with suppress(WeightNotFoundError):
                self._store.remove(name)
