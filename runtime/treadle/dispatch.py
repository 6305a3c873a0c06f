"""The path of every op: check it once per distinct call, allocate its outputs, run or record it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from treadle.engine import Engine, Program
from treadle.jobs import Job, current
from treadle.layout import AnyLayout, CacheLayout, Layout, QuantLayout, dense, quantized
from treadle.memory import Buffer, MemoryPool, aligned, size_class
from treadle.ops import PUBLIC, Call, Op
from treadle.ops.compositions import COMPOSED, Compositions
from treadle.tensor import CPU, HOST, Operand, Owner, Tensor
from treadle_interfaces import (
    BackendCapabilities,
    DataType,
    Device,
    DeviceError,
    DeviceLostError,
    DTypeError,
    GraphError,
    KernelError,
    NotInitializedError,
    OutOfMemoryError,
    UnsupportedError,
)

_MAX_PREPARED = 8192
_NOTHING = Program(lambda operands, job: None)
"""For a call whose outputs are empty. No engine is asked about one."""


class Prepared(NamedTuple):
    call: Call
    program: Program | None
    """None for an op that only makes views, or that is composed of others."""
    allocations: tuple[tuple[Layout, int], ...]
    """The outputs and then the scratch, each with its size class."""


class Dispatcher(Owner):
    """Owns a backend's tensors, and stands between them and its engine."""

    def __init__(self, engine: Engine, memory_limit: int | None) -> None:
        self.engine = engine
        self.pool = MemoryPool(engine, memory_limit)
        self.initialized = self.ready = False
        self.lost: str | None = None
        self.last_error: str | None = None
        self.completed = 0
        self._was_open = False
        self._prepared: dict[tuple[Any, ...], Prepared] = {}

    @property
    def device(self) -> Device:
        return self.engine.device

    def open(self, capabilities: BackendCapabilities) -> None:
        self.capabilities = capabilities
        self.pool.open(capabilities.total_memory)
        self.initialized = self.ready = self._was_open = True

    def close(self) -> None:
        self.initialized = self.ready = False
        self._prepared.clear()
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

    def apply(self, op: Op, args: tuple[Any, ...]) -> Any:
        """Run an op, given all its arguments in order."""
        job = current.job
        if job.cancelled or not self.ready:
            job.checkpoint()
            self.require_ready(op.name)
        operands: list[Any] = []
        key = self._identify(op, args, operands)
        call, program, allocations = self._prepared.get(key) or self._prepare(op, args, key)
        if program is None:
            if not call.views:
                return getattr(self._compositions, op.name)(**call.bind(operands)[0])
            results = [operands[0].alias(*view) for view in call.views]
            return tuple(results) if call.returns_tuple else results[0]

        first, recorder, tensor_type = len(operands), job.recorder, self.engine.tensor_type
        lend = self.pool.lend if recorder is None else recorder.lend
        try:
            for layout, size in allocations:
                buffer = lend(op.name, size, self)
                operands.append(tensor_type(layout, buffer, buffer.block.address))
            if recorder is None:
                if job.observer is None:
                    program.run(operands, job)
                else:
                    with self.observed(op.name, job):
                        program.run(operands, job)
                self.completed += 1
            elif program is not _NOTHING:
                recorder.record(self, call, program, operands)
        except BaseException as error:
            operands.clear()  # The traceback keeps this frame alive.
            buffer = None
            if isinstance(error, OutOfMemoryError | KernelError):
                self.note(error)
            raise
        if call.returns_tuple:
            return tuple(operands[first : first + len(call.outputs)])
        return operands[first] if call.outputs else None

    @contextmanager
    def observed(self, name: str, job: Job) -> Iterator[None]:
        """Tell the job's observer, if it has one, how long the device took over the block."""
        start = time.perf_counter()
        yield
        if job.observer is not None:
            self.engine.synchronize()
            job.observer(name, time.perf_counter() - start)

    @cached_property
    def _compositions(self) -> Compositions:
        return Compositions(self.apply)

    def prepare(self, op: Op, args: Sequence[Any], operands: list[Any]) -> Prepared:
        """Find the program for these arguments, and add their tensors to `operands`."""
        key = self._identify(op, args, operands)
        return self._prepared.get(key) or self._prepare(op, args, key)

    def _prepare(self, op: Op, args: Sequence[Any], key: tuple[Any, ...]) -> Prepared:
        call = op.check(*map(_described, args))
        self._check_support(call)
        program, layouts = None, call.outputs
        if layouts and not any(layout.size for layout in layouts):
            program = _NOTHING
        elif not call.views:
            with self.watching():
                self.pool.require(op.name, sum(layout.nbytes for layout in layouts))
                program = self.engine.prepare(call)
            if program is None and op.name not in COMPOSED:
                self._unsupported(op.name, f"this op on {call.inputs}")
            if program is not None and program.scratch:
                layouts += (dense((program.scratch,), DataType.UINT8),)
        if len(self._prepared) >= _MAX_PREPARED:
            self._prepared.clear()
        allocations = tuple((layout, size_class(layout.nbytes)) for layout in layouts)
        prepared = self._prepared[key] = Prepared(call, program, allocations)
        return prepared

    def _identify(self, op: Op, args: Sequence[Any], operands: list[Any]) -> tuple[Any, ...]:
        """Hashable stand-ins that are equal only where the same program serves."""
        key: list[Any] = [op]
        for arg in args:
            if isinstance(arg, Operand):
                if arg.buffer.owner is not self:
                    self.admit(op.name, arg)
                operands.append(arg)
                key.append(arg.layout)
            elif arg is None or type(arg) in _PLAIN:
                key.append(arg)
            elif type(arg) is bool:
                key.append((bool, arg))
            elif isinstance(arg, _SCALARS):
                # 1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN equals nothing.
                key.append((type(arg), arg if arg and arg == arg else repr(arg)))
            elif isinstance(arg, _SEQUENCES):
                key.append(self._identify(op, arg, operands))
            else:
                _refuse(op.name, arg)
        return tuple(key)

    def admit(self, what: str, operand: Operand[Any]) -> None:
        owner = operand.buffer.owner
        if owner is self or (owner is HOST and self.device == CPU):
            return
        if isinstance(owner, Expired):
            owner.reader(what)
        where = "another backend" if owner.device == self.device else owner.device
        raise DeviceError(
            f"{what}: {operand.layout} is on {where}, but this is the {self.engine.name} backend "
            f"on {self.device}. Move it with to_device(backend)"
        )

    def _check_support(self, call: Call) -> None:
        can = self.capabilities
        if call.op in PUBLIC and call.op not in can.supported_ops:
            self._unsupported(call.op, "this op")
        for layout in *call.inputs, *call.outputs, *(layout for layout, _ in call.views):
            self.check_layout(call.op, layout)
        for what, amount, most in (
            ("a batch", call.batch, can.max_batch_size),
            ("a sequence", call.sequence, can.max_sequence_length),
        ):
            if most is not None and amount > most:
                self._unsupported(call.op, f"{what} of {amount} (at most {most})")

    def check_layout(self, what: str, layout: AnyLayout) -> None:
        can = self.capabilities
        if isinstance(layout, QuantLayout):
            if layout.qtype not in can.supported_quant_types:
                self._unsupported(what, f"{layout.qtype} weights")
        elif layout.dtype not in can.supported_dtypes:
            self._unsupported(what, layout.dtype)
        if isinstance(layout, CacheLayout):
            if not can.supports_paged_attention:
                self._unsupported(what, "paged attention")
        elif can.max_tensor_dims is not None and len(layout.shape) > can.max_tensor_dims:
            self._unsupported(what, f"{len(layout.shape)} axes (at most {can.max_tensor_dims})")

    def _unsupported(self, what: str, lack: str) -> NoReturn:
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

    def overwrite(self, target: Tensor, op: Op, *args: Any) -> None:
        """Run an op that needs no scratch into existing memory, now, even while recording."""
        operands: list[Any] = []
        program = self.prepare(op, args, operands).program
        assert program is not None
        program.run((*operands, target), current.job)

    def watching(self) -> _Watch:
        """A context that notes the device's failures."""
        return _Watch(self)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        with self.watching():
            return self.reader("to_numpy").download(tensor)

    def reader(self, what: str) -> Engine:
        if current.job.recorder is not None:
            raise GraphError(f"{what}: the host cannot read a tensor during capture")
        if self.device != CPU:
            self.require_ready(what)
        return self.engine


class _Watch(NamedTuple):
    dispatcher: Dispatcher

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OutOfMemoryError | KernelError):
            self.dispatcher.note(error)


class Expired(Owner):
    """Owns the tensors that a captured function made and kept. They never hold values."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @property
    def device(self) -> Device:
        return self._device

    def apply(self, op: Op, args: tuple[Any, ...]) -> NoReturn:
        self.reader(op.name)

    def reader(self, what: str) -> NoReturn:
        raise GraphError(
            f"{what}: this tensor was made during a capture, so it has no values. "
            "Return it from the captured function instead"
        )


_PLAIN = frozenset({int, str, DataType})
_SEQUENCES = list, tuple
_SCALARS = (float, int, str, np.generic, np.dtype, type)


def _described(arg: Any) -> Any:
    """An argument as a rule sees it."""
    if isinstance(arg, Operand):
        return arg.layout
    if isinstance(arg, _SEQUENCES):
        return tuple(map(_described, arg))
    return arg.item() if isinstance(arg, np.generic) else arg


def _refuse(what: str, arg: object) -> NoReturn:
    kind = type(arg).__name__
    cure = ". Copy it in with backend.factory.from_numpy" if hasattr(arg, "__array__") else ""
    raise DTypeError(f"{what}: cannot take an argument of type {kind}{cure}")
