"""Turns the ops that a function calls into a dataflow graph."""

from collections.abc import Sequence
from typing import Any, NoReturn

from treadle.core.jobs import current
from treadle.core.layout import Layout
from treadle.engine import Program
from treadle.engine.state import DeviceState
from treadle.graph.form import Dataflow, Node, Value
from treadle.ops import Call, Op
from treadle.tensors.memory import Buffer
from treadle.tensors.tensor import Operand, Owner, Tensor
from treadle_interfaces import Device, GraphError


class Recorder(Owner):
    """Owns the tensors that a captured function is given and makes. They never hold values."""

    def __init__(self, state: DeviceState) -> None:
        self._state = state
        self._nodes: list[Node] = []
        self.constants: dict[Buffer, Tensor] = {}
        """What the function has uploaded."""
        self._is_finished = False

    @property
    def device(self) -> Device:
        return self._state.device

    def acting_for(self, what: str) -> Owner:
        if current.job.recorder is not self:
            self.require_readable(what)
        state: Owner = self._state
        return state

    def apply(self, op: Op, args: tuple[Any, ...]) -> Any:
        return self.acting_for(op.name).apply(op, args)

    def require_readable(self, what: str) -> NoReturn:
        if self._is_finished:
            raise GraphError(
                f"{what}: this tensor was made during a capture, so it has no values. "
                "Return it from the captured function, or make it before the capture"
            )
        if current.job.recorder is not self:
            raise GraphError(
                f"{what}: another thread is capturing this tensor, so it has no values. "
                "Call every op on the thread that runs the captured function"
            )
        raise GraphError(f"{what}: the host cannot read a tensor during capture")

    def placeholder(self, layout: Layout) -> Tensor:
        return self._state.engine.tensor_type(layout, Value(layout, self), 0)

    def add_constant(self, tensor: Tensor) -> None:
        self.constants[tensor.buffer] = tensor

    def record(
        self, state: DeviceState, call: Call, program: Program, inputs: list[Operand[Any]]
    ) -> list[Tensor]:
        """Add a call, and return its outputs."""
        if state is not self._state:
            raise GraphError(f"{call.op}: a graph cannot hold another backend's ops")
        outputs = [self.placeholder(layout) for layout in call.outputs]
        self._nodes.append(Node(call, program, inputs, outputs))
        return outputs

    def graph(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> Dataflow:
        nodes = self._nodes
        written = [node.inputs[at] for node in nodes for at in node.call.mutates]
        mutable = {operand.buffer for operand in written}
        if any(self._may_be_shared(operand) for operand in written):
            # Another buffer, or an argument, could then be the same memory under another name.
            operands = (operand for node in nodes for operand in node.inputs)
            mutable.update(x.buffer for x in operands if self._may_be_shared(x))
            mutable.update(argument.buffer for argument in arguments)
        constants = frozenset(self.constants)
        return Dataflow(list(arguments), nodes, list(results), constants, frozenset(mutable))

    def _may_be_shared(self, operand: Operand[Any]) -> bool:
        buffer = operand.buffer
        is_private = isinstance(buffer, Value) or buffer in self.constants
        return isinstance(operand, Tensor) and not is_private

    def finish(self) -> None:
        self._nodes, self.constants, self._is_finished = [], {}, True
