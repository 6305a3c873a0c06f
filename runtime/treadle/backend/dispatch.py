"""The path of every op: check it once per distinct call, allocate its outputs, run or record it."""

from __future__ import annotations

import gc
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from treadle.backend.packing import with_packed_weight
from treadle.core.collector import mark_acyclic
from treadle.core.jobs import Job, current
from treadle.core.layout import Layout
from treadle.engine import Engine, Program
from treadle.engine.state import DeviceState
from treadle.ops import PUBLIC, Call, Op, bind_ops, internal
from treadle.ops.composing import Composer
from treadle.ops.empty import INDEX_CHECKS
from treadle.ops.extensions import COMPOSED_EXTENSIONS
from treadle.tensors.memory import size_class
from treadle.tensors.tensor import Operand, PackedMatrix, Tensor
from treadle_interfaces import (
    DataType,
    DTypeError,
    KernelError,
    OutOfMemoryError,
)

_MAX_PREPARED = 2048
"""Enough for the calls of several models."""
_NOTHING = Program(lambda operands, job: None)
"""For a call whose outputs are empty. No engine is asked about one."""


@dataclass(slots=True)
class Prepared:
    call: Call
    program: Program | None
    """None for an op that only makes views, is composed, or must first promote or pack."""
    allocations: tuple[tuple[Layout, int], ...]
    """The outputs and then the scratch, each with its size class."""


class Dispatcher(DeviceState):
    """Stands between a backend's tensors and its engine."""

    def __init__(self, engine: Engine, memory_limit: int | None) -> None:
        super().__init__(engine, memory_limit)
        self.completed = 0
        self._prepared: OrderedDict[tuple[Any, ...], Prepared] = OrderedDict()
        """The oldest makes way for each new one, so that a repeated call costs only a lookup."""

    def close(self) -> None:
        super().close()
        self._prepared.clear()

    def apply(self, op: Op, args: tuple[Any, ...]) -> Any:
        """Run an op, given all its arguments in order."""
        job = current.job
        if job.cancelled or not self.ready:
            job.checkpoint()
            self.require_ready(op.name)
        operands: list[Any] = []
        key = self._identify(op, args, operands)
        prepared = self._prepared.get(key) or self._prepare(op, args, key)
        call, program = prepared.call, prepared.program
        if program is None:
            if not call.views:
                if (packing := self.engine.packing(call)) is not None:
                    return self.apply(op, with_packed_weight(self, op, args, packing))
                return self._compose(op, call, operands)
            results = [operands[0].alias(*view) for view in call.views]
            return tuple(results) if call.returns_tuple else results[0]
        if program is _NOTHING and op.name in INDEX_CHECKS:
            INDEX_CHECKS[op.name](self.apply, **call.bind(operands)[0])

        first = len(operands)
        try:
            if job.recorder is not None and program is not _NOTHING:
                operands += job.recorder.record(self, call, program, operands.copy())
            else:
                for layout, size in prepared.allocations:
                    buffer = self.pool.lend(op.name, size, self)
                    operands.append(self.engine.tensor_type(layout, buffer, buffer.block.address))
                if job.observer is None:
                    program.run(operands, job)
                else:
                    with self.observed(op.name, job):
                        program.run(operands, job)
                self.completed += 1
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
    def _composer(self) -> Composer:
        return Composer(self.apply, bind_ops(self.apply), internal.full)

    def array_namespace(self, api_version: str | None) -> Any:
        return self._namespace.of_version(api_version)

    @cached_property
    def _namespace(self) -> Any:
        from treadle.backend.namespace import Namespace  # Most programs never need it.

        return Namespace(self)

    def _compose(self, op: Op, call: Call, inputs: list[Any]) -> Any:
        if any(map(call.must_convert, inputs)):
            promoted = [x.to_dtype(call.promotes_to) if call.must_convert(x) else x for x in inputs]
            return self.apply(op, tuple(call.bind(promoted)[0].values()))
        assert op.composition is not None
        if current.job.recorder is None:
            self.engine.begin_composition(call, inputs)
        return op.composition.build(self._composer, **call.bind(inputs)[0])

    def prepare(self, op: Op, args: Sequence[Any], operands: list[Any]) -> Prepared:
        """Find the program for these arguments, and add their tensors to `operands`."""
        key = self._identify(op, args, operands)
        return self._prepared.get(key) or self._prepare(op, args, key)

    def _prepare(self, op: Op, args: Sequence[Any], key: tuple[Any, ...]) -> Prepared:
        # Only `linear`'s weight may be packed. `_described` refuses one anywhere else.
        if op.name == "linear" and isinstance(args[1], PackedMatrix):
            args = args[0], args[1].layout, *args[2:]
        call = op.check(*[_described(op, arg) for arg in args])
        self._check_support(op, call)
        program, layouts = None, call.outputs
        must_promote = any(map(call.must_convert, call.inputs))
        is_known = self.engine.extensions.issuperset(call.extensions)
        if layouts and not any(layout.size for layout in layouts):
            program = _NOTHING
        elif is_known and not (call.views or must_promote) and self.engine.packing(call) is None:
            with self.watching():
                self.pool.require(op.name, sum(layout.nbytes for layout in layouts))
                program = self.engine.prepare(call)
            if program is None and op.composition is None:
                self.refuse(op.name, f"this op on {call.inputs}")
        layouts = layouts if program is None else program.writes(call)
        allocations = tuple([(layout, size_class(layout.nbytes)) for layout in layouts])
        prepared = self._prepared[key] = Prepared(call, program, allocations)
        # An engine's program may lead anywhere. The rest holds only layouts and plain values.
        mark_acyclic(key, call, call.args, call.outputs, call.views, *call.views)
        mark_acyclic(allocations, *allocations)
        if not gc.is_tracked(program):
            mark_acyclic(prepared)
        if len(self._prepared) > _MAX_PREPARED:
            self._prepared.popitem(last=False)
        return prepared

    def prepare_fused(self, call: Call) -> Program:
        with self.watching():
            program = self.engine.prepare(call)
        if program is None:
            self.refuse(call.op, "this call, although its `takes` accepted it")
        return program

    def _identify(self, op: Op, args: Sequence[Any], operands: list[Any]) -> tuple[Any, ...]:
        """Hashable stand-ins that are equal only where the same program serves."""
        key: list[Any] = [op]
        for arg in args:
            kind = type(arg)
            if kind in _PLAIN:
                key.append(arg)
            elif kind is bool:
                key.append(_TRUE if arg else _FALSE)
            elif isinstance(arg, Operand):
                if arg.buffer.owner is not self:
                    self.admit(op.name, arg)
                operands.append(arg)
                key.append(arg.layout)
            elif kind is tuple and _PLAIN.issuperset(map(type, arg)):
                key.append(arg)
            elif isinstance(arg, _SCALARS):
                # 1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN equals nothing.
                key.append((kind, arg if arg and arg == arg else repr(arg)))
            elif isinstance(arg, _SEQUENCES):
                key.append(self._identify(op, arg, operands))
            else:
                _refuse(op.name, arg)
        return tuple(key)

    def _check_support(self, op: Op, call: Call) -> None:
        can = self.capabilities
        if op.name in PUBLIC and op.name not in can.supported_ops:
            self.refuse(op.name, "this op")
        for extension in call.extensions:
            if extension not in self.engine.extensions | COMPOSED_EXTENSIONS:
                self.refuse(op.name, f"the argument {extension.partition('.')[2]}")
        for layout in *call.inputs, *call.outputs, *(layout for layout, _ in call.views):
            self.check_layout(op.name, layout)
        for what, amount, most in (
            ("a batch", call.batch, can.max_batch_size),
            ("a sequence", call.sequence, can.max_sequence_length),
        ):
            if most is not None and amount > most:
                self.refuse(call.op, f"{what} of {amount} (at most {most})")

    def overwrite(self, target: Tensor, op: Op, *args: Any) -> None:
        """Run an op that needs no scratch into existing memory, now, even while recording."""
        operands: list[Any] = []
        program = self.prepare(op, args, operands).program
        assert program is not None
        program.run((*operands, target), current.job)


_PLAIN = frozenset({int, str, DataType, type(None)})
_FALSE, _TRUE = (bool, False), (bool, True)
_SEQUENCES = list, tuple
_SCALARS = (float, int, str, np.generic, np.dtype, type)


def _described(op: Op, arg: Any) -> Any:
    """An argument as a rule sees it."""
    if isinstance(arg, PackedMatrix):
        raise DTypeError(f"{op.name}: {arg.layout} is packed, and can only be linear's weight")
    if isinstance(arg, Operand):
        return arg.layout
    if isinstance(arg, _SEQUENCES):
        return tuple(_described(op, each) for each in arg)
    return arg.item() if isinstance(arg, np.generic) else arg


def _refuse(what: str, arg: object) -> NoReturn:
    kind = type(arg).__name__
    cure = ". Copy it in with backend.factory.from_numpy" if hasattr(arg, "__array__") else ""
    raise DTypeError(f"{what}: cannot take an argument of type {kind}{cure}")
