"""An engine's readiness, its memory accounts, and the tensors that belong to it."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from treadle.core.jobs import current
from treadle.core.layout import AnyLayout, CacheLayout, Layout, PackedLayout, QuantLayout, quantized
from treadle.core.sizes import aligned
from treadle.engine.base import Engine
from treadle.ops import internal
from treadle.tensors.memory import Buffer, MemoryPool, size_class
from treadle.tensors.tensor import CPU, HOST, Operand, Owner, Quantized, Tensor
from treadle_interfaces import (
    BackendCapabilities,
    Device,
    DeviceError,
    DeviceLostError,
    GraphError,
    KernelError,
    NotInitializedError,
    OutOfMemoryError,
    UnsupportedError,
)


class DeviceState(Owner):
    """Owns a backend's tensors. The dispatcher adds the running of ops."""

    def __init__(self, engine: Engine, memory_limit: int | None) -> None:
        self.engine = engine
        self.pool = MemoryPool(engine, memory_limit)
        self.initialized = self.ready = False
        self.lost: str | None = None
        self.last_error: str | None = None
        self._was_open = False

    @property
    def device(self) -> Device:
        return self.engine.device

    def open(self, capabilities: BackendCapabilities) -> None:
        self.capabilities = capabilities
        self.pool.open(capabilities.total_memory)
        self.initialized = self.ready = self._was_open = True

    def close(self) -> None:
        self.initialized = self.ready = False
        self.pool.close()

    def require_ready(self, what: str) -> None:
        name = self.engine.name
        if self.lost is not None:
            raise DeviceLostError(f"{what}: the {name} backend lost its device: {self.lost}")
        if not self.ready:
            state = "has been shut down" if self._was_open else "is not initialized"
            raise NotInitializedError(
                f"{what}: the {name} backend {state}. Call `await backend.initialize()` first"
            )

    def note(self, error: BaseException) -> None:
        """Record a failure for `status()`."""
        self.last_error = f"{type(error).__name__}: {error}"
        if isinstance(error, DeviceLostError) and self.lost is None:
            self.lost, self.ready = str(error), False

    def admit(self, what: str, operand: Operand[Any]) -> None:
        owner = operand.buffer.owner.acting_for(what)
        if owner is self or (owner is HOST and self.device == CPU):
            return
        where = "another backend" if owner.device == self.device else owner.device
        raise DeviceError(
            f"{what}: {operand.layout} is on {where}, but this is the {self.engine.name} backend "
            f"on {self.device}. Move it with to_device(backend)"
        )

    def check_layout(self, what: str, layout: AnyLayout) -> None:
        can = self.capabilities
        if isinstance(layout, QuantLayout):
            if layout.qtype not in can.supported_quant_types:
                self.refuse(what, f"{layout.qtype} weights")
        elif layout.dtype not in can.supported_dtypes:
            self.refuse(what, layout.dtype)
        if isinstance(layout, CacheLayout):
            if not can.supports_paged_attention:
                self.refuse(what, "paged attention")
            if (
                layout.value_dim != layout.dim
                and "kv_cache.value_dim" not in self.engine.extensions
            ):
                self.refuse(what, "a value_dim other than dim")
        elif can.max_tensor_dims is not None and len(layout.shape) > can.max_tensor_dims:
            self.refuse(what, f"{len(layout.shape)} axes (at most {can.max_tensor_dims})")

    def refuse(self, what: str, lack: str) -> NoReturn:
        raise UnsupportedError(f"{what}: the {self.engine.name} backend does not support {lack}")

    def stored_nbytes(self, layout: AnyLayout) -> int:
        if isinstance(layout, Layout):
            return layout.nbytes
        if isinstance(layout, CacheLayout):
            return self.engine.stored_nbytes(layout)
        matrix = quantized(layout.shape[-2:], layout.qtype)
        return prod(layout.shape[:-2]) * self.engine.stored_nbytes(matrix)

    def reserve(self, what: str, layout: AnyLayout, lasting: bool = False) -> Buffer:
        """Memory for an operand that no op makes. It never belongs to a graph."""
        current.job.checkpoint()
        self.require_ready(what)
        self.check_layout(what, layout)
        nbytes = self.stored_nbytes(layout)
        size = aligned(nbytes or 1) if lasting else size_class(nbytes)
        with self.watching():
            return self.pool.lend(what, size, self, lasting)

    def new_tensor(self, what: str, layout: Layout) -> Tensor:
        buffer = self.reserve(what, layout)
        return self.engine.tensor_type(layout, buffer, buffer.block.address)

    def packed_copy(self, what: str, weight: Tensor, layout: PackedLayout) -> Tensor:
        """A stored weight in the engine's own arrangement. It is made now, even in a capture."""
        buffer = self.reserve(what, layout, lasting=True)
        buffer.label = weight.buffer.label
        copy = self.engine.tensor_type(layout, buffer, buffer.block.address)
        call = internal.pack.check(weight.layout, layout.arrangement, layout.nbytes)
        with self.watching():
            program = self.engine.prepare(call)
            if program is None:
                self.refuse(what, "the `pack` call that it asked for")
            program.run((weight, copy), current.job)
        return copy

    def watching(self) -> _Watch:
        """A context that notes the device's failures."""
        return _Watch(self)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        with self.watching():
            self.require_readable("to_numpy")
            return self.engine.download(tensor)

    def download_blocks(self, matrix: Quantized) -> NDArray[np.uint8]:
        return self.engine.download_blocks(matrix)

    def export_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        return self.engine.export_dlpack(tensor, **options)

    def require_readable(self, what: str) -> None:
        if current.job.recorder is not None:
            raise GraphError(f"{what}: the host cannot read a tensor during capture")
        if self.device != CPU:
            self.require_ready(what)


class _Watch(NamedTuple):
    state: DeviceState

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OutOfMemoryError | KernelError):
            self.state.note(error)
