"""Record a function's ops once, and replay them."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from treadle.backend.dispatch import Dispatcher
from treadle.core.jobs import Job, current
from treadle.core.layout import dense
from treadle.core.process import Resident
from treadle.core.trees import map_leaves
from treadle.engine import Launch, Operands, Program
from treadle.engine.state import Expired
from treadle.ops import Call, internal
from treadle.tensors.memory import Block, Buffer
from treadle.tensors.tensor import Operand, Owner, Tensor
from treadle_interfaces import DTypeError, GraphError, ShapeError, UnsupportedError

T = TypeVar("T")


class _Borrowed(Buffer):
    """One of a recorder's blocks, until the captured function drops it."""

    lender: Recorder | None = None

    def __del__(self) -> None:
        if self.lender is not None:
            self.lender.take_back(self)


class Recorder:
    """Collects launches, and plans their memory.

    When the function drops a tensor, later launches reuse its block. That is safe because a
    replay runs the launches in order.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.launches: list[Launch] = []
        self._spare: defaultdict[int, list[Block]] = defaultdict(list)
        self._backing: dict[int, Buffer] = {}
        self._lent: weakref.WeakSet[_Borrowed] = weakref.WeakSet()

    def lend(self, op: str, size: int, owner: Owner) -> Buffer:
        if self._spare[size]:
            block = self._spare[size].pop()
        else:
            backing = self._dispatcher.pool.lend(op, size, self._dispatcher)
            block = backing.block
            self._backing[block.address] = backing
        buffer = _Borrowed(block, owner)
        buffer.lender = self
        self._lent.add(buffer)
        return buffer

    def take_back(self, buffer: Buffer) -> None:
        self._spare[buffer.block.nbytes].append(buffer.block)

    def pinned(self, operand: Any) -> Any:
        """The operand, holding the graph's own memory in place of a loan of it."""
        if operand.buffer not in self._lent:
            return operand
        backing = self._backing[operand.buffer.block.address]
        return type(operand)(operand.layout, backing, operand.address)

    def record(self, owner: Dispatcher, call: Call, program: Program, operands: Operands) -> None:
        if owner is not self._dispatcher:
            raise GraphError(f"{call.op}: a graph cannot hold another backend's ops")
        self.launches.append(Launch(call, program, [self.pinned(each) for each in operands]))

    def finish(self) -> None:
        expired = Expired(self._dispatcher.device)
        for buffer in list(self._lent):
            buffer.owner, buffer.lender = expired, None
        self._backing.clear()
        self._spare.clear()
        self.launches = []


def _map_tensors(fn: Callable[[Tensor], Tensor], tree: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return fn(leaf)
        if leaf is None or isinstance(leaf, bool | int | float | str):
            return leaf
        raise GraphError(
            "capture: the function may return tensors, numbers, text and None, in tuples, lists "
            f"and dicts, but not {type(leaf).__name__}"
        )

    return map_leaves(visit, tree)


class _Recording(NamedTuple):
    inputs: Sequence[Tensor]
    launches: Sequence[Launch]
    replay: Callable[[Job], None]
    results: Any


class Graph(Resident, Generic[T]):
    """A captured function. Any thread may replay it; replays take turns."""

    def __init__(self, dispatcher: Dispatcher, fn: Callable[..., T], args: Sequence[Any]) -> None:
        super().__init__()
        if not dispatcher.capabilities.supports_graphs:
            name = dispatcher.engine.name
            raise UnsupportedError(f"capture: the {name} backend does not support graphs")
        self._dispatcher = dispatcher
        self.after_fork()
        inputs = [
            dispatcher.new_tensor("capture", dense(arg.shape, arg.dtype))
            for arg in self._tensors("capture", args)
        ]
        job, recorder = current.job, Recorder(dispatcher)
        job.recorder = recorder
        try:
            results, launches = _map_tensors(recorder.pinned, fn(*inputs)), recorder.launches
        finally:
            job.recorder = None
            recorder.finish()
        with dispatcher.watching():
            replay = dispatcher.engine.link(launches)
        _map_tensors(self._compile_copy, (args, results))
        self._recording: _Recording | None = _Recording(inputs, launches, replay, results)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _tensors(self, what: str, args: Sequence[Any]) -> Sequence[Tensor]:
        for at, arg in enumerate(args):
            if not isinstance(arg, Tensor):
                kind = arg.layout if isinstance(arg, Operand) else type(arg).__name__
                raise DTypeError(
                    f"{what}: argument {at} is {kind}, but a graph's arguments are plain tensors. "
                    "Let the function close over anything else"
                )
            self._dispatcher.admit(what, arg)
        return args

    def __call__(self, *args: Any) -> T:
        dispatcher, job, recording = self._dispatcher, current.job, self._recording
        job.checkpoint()
        dispatcher.require_ready("graph")
        if recording is None:
            raise GraphError("graph: it has been closed")
        if job.recorder is not None:
            raise GraphError("graph: cannot replay during a capture. Call the function instead")
        _check_arguments(self._tensors("graph", args), recording.inputs)
        with self._lock, dispatcher.watching(), dispatcher.observed("graph", job):
            for arg, target in zip(args, recording.inputs, strict=True):
                dispatcher.overwrite(target, internal.copy, arg, arg.dtype)
            recording.replay(job)
            dispatcher.completed += len(recording.launches)
            result: T = _map_tensors(self._copy_out, recording.results)
            return result

    def _compile_copy(self, tensor: Tensor) -> Tensor:
        self._dispatcher.prepare(internal.copy, (tensor, tensor.dtype), [])
        return tensor

    def _copy_out(self, tensor: Tensor) -> Tensor:
        result = self._dispatcher.new_tensor("graph", dense(tensor.shape, tensor.dtype))
        self._dispatcher.overwrite(result, internal.copy, tensor, tensor.dtype)
        return result

    def close(self) -> None:
        self._recording = None  # A running replay has its own reference.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_arguments(args: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    if len(args) != len(inputs):
        raise ShapeError(f"graph: takes {len(inputs)} arguments, got {len(args)}")
    for at, (arg, expected) in enumerate(zip(args, inputs, strict=True)):
        if arg.shape != expected.shape or arg.dtype is not expected.dtype:
            error = ShapeError if arg.shape != expected.shape else DTypeError
            raise error(f"graph: argument {at} is {arg.layout}, but {expected.layout} was captured")
