"""`RNN`, `GRU` and `LSTM`, unrolled over time. All steps' inputs go through one product first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from treadle import ShapeError
from treadle.models.onnx.contract import Context, Tensor, operator
from treadle.models.onnx.ir import Node

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
_Activation: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}


class _Sweep(NamedTuple):
    """What a step needs of one direction."""

    number: int
    recurrence: Tensor
    bias: Tensor
    activations: list[_Activation]


_Cell: TypeAlias = Callable[[_Sweep, Tensor, list[Tensor]], list[Tensor]]
"""From a step's projected input and the states, the hidden one first, to the next states."""


def _other_activations(node: Node) -> str | None:
    others = sorted(set(node.attributes.get("activations", ())) - set(_ACTIVATIONS))
    return f"with activations={others}" if others else None


def _activation(on: Context, name: str, clip: float | None) -> _Activation:
    function: _Activation = getattr(on.ops, _ACTIVATIONS[name])
    return function if clip is None else lambda x: function(on.ops.clip(x, -clip, clip))


class _Layer(NamedTuple):
    """The inputs and attributes that the three operators share."""

    x: Tensor
    weights: Tensor
    recurrences: Tensor
    biases: Tensor | None
    lengths: Tensor | None
    direction: Direction
    layout: int
    hidden_size: int | None
    clip: float | None

    def run(
        self,
        on: Context,
        cell: _Cell,
        initial: Sequence[Tensor | None],
        activations: Sequence[str],
        defaults: list[str],
    ) -> list[Tensor]:
        """Every step's hidden state, and then each last state."""
        directions, gates, width = self.recurrences.shape
        expected = 2 if self.direction == "bidirectional" else 1
        if directions != expected or width != (self.hidden_size or width):
            raise ShapeError(f"R is {self.recurrences.shape}, which does not fit its attributes")
        time_major = partial(on.ops.transpose, axis0=0, axis1=self.layout)
        x = time_major(self.x)
        zeros = on.factory.zeros((directions, x.shape[1], width), x.dtype)
        starts = [zeros if state is None else time_major(state) for state in initial]
        biases = self.biases
        if biases is None:
            biases = on.factory.zeros((directions, 2 * gates), x.dtype)
        names = activations or defaults * directions
        functions = [_activation(on, name, self.clip) for name in names]

        results = []
        for at in range(directions):
            own = functions[at * len(defaults) : (at + 1) * len(defaults)]
            sweep = _Sweep(at, self.recurrences[at], biases[at, gates:], own)
            projected = on.ops.linear(x, self.weights[at], biases[at, :gates])
            states = [each[at] for each in starts]
            results.append(self._unrolled(on, cell, sweep, projected, states))
        histories, *last = zip(*results, strict=True)
        history = on.ops.stack(histories, 1)
        if self.layout:
            history = on.ops.permute(history, (2, 0, 1, 3))
        return [history, *(on.ops.stack(state, self.layout) for state in last)]

    def _unrolled(
        self, on: Context, cell: _Cell, sweep: _Sweep, projected: Tensor, states: list[Tensor]
    ) -> list[Tensor]:
        order = -1 if sweep.number or self.direction == "reverse" else 1
        history = []
        for time in range(len(projected))[::order]:
            following = cell(sweep, projected[time], states)
            output = following[0]
            if self.lengths is not None:  # A sequence that has ended keeps its states.
                is_running = (self.lengths > time)[:, None]
                output = on.ops.where(is_running, output, 0.0)
                following = list(map(partial(on.ops.where, is_running), following, states))
            history.append(output)
            states = following
        return [on.ops.stack(history[::order]), *states]


@operator("RNN", since=7, outputs=2, check=_other_activations)
def rnn(
    on: Context,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Tensor]:
    def cell(sweep: _Sweep, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (f,), (hidden,) = sweep.activations, states
        return [f(projected + on.ops.linear(hidden, sweep.recurrence, sweep.bias))]

    layer = _Layer(x, w, r, b, lengths, direction, layout, hidden_size, clip)
    return layer.run(on, cell, [initial], activations, ["Tanh"])


@operator("GRU", since=7, outputs=2, check=_other_activations)
def gru(
    on: Context,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    def cell(sweep: _Sweep, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (f, g), (hidden,) = sweep.activations, states
        width = hidden.shape[1]
        gates, candidate = slice(2 * width), slice(2 * width, None)

        def recurrent(state: Tensor, rows: slice) -> Tensor:
            return on.ops.linear(state, sweep.recurrence[rows], sweep.bias[rows])

        opened = f(projected[:, gates] + recurrent(hidden, gates))
        update, reset = on.ops.split(opened, [width] * 2, 1)
        if linear_before_reset:
            recalled = reset * recurrent(hidden, candidate)
        else:
            recalled = recurrent(reset * hidden, candidate)
        return [(1 - update) * g(projected[:, candidate] + recalled) + update * hidden]

    layer = _Layer(x, w, r, b, lengths, direction, layout, hidden_size, clip)
    return layer.run(on, cell, [initial], activations, ["Sigmoid", "Tanh"])


@operator("LSTM", since=7, outputs=3, check=_other_activations)
def lstm(
    on: Context,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    initial_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: tuple[str, ...] = (),
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    input_forget: Literal[0] = 0,
) -> list[Tensor]:
    """It refuses `clip`, which ONNX's text applies to the cell too and ONNX Runtime does not."""

    def cell(sweep: _Sweep, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (f, g, h), (hidden, memory) = sweep.activations, states
        width = hidden.shape[1]
        gates = projected + on.ops.linear(hidden, sweep.recurrence, sweep.bias)
        input_gate, output_gate, forget_gate, candidate = on.ops.split(gates, [width] * 4, 1)
        if peepholes is not None:
            input_peephole, output_peephole, forget_peephole = on.ops.split(
                peepholes[sweep.number], [width] * 3
            )
            input_gate = input_gate + input_peephole * memory
            forget_gate = forget_gate + forget_peephole * memory
        memory = f(forget_gate) * memory + f(input_gate) * g(candidate)
        if peepholes is not None:
            output_gate = output_gate + output_peephole * memory
        return [f(output_gate) * h(memory), memory]

    layer = _Layer(x, w, r, b, lengths, direction, layout, hidden_size, None)
    initial = [initial_hidden, initial_cell]
    return layer.run(on, cell, initial, activations, ["Sigmoid", "Tanh", "Tanh"])
