"""A formula as loops over a block of rows and columns."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from treadle.cpu.vector import functions, lanes, wide_functions
from treadle.cpu.vector.access import gather, load_row, scatter, stack, store_tile, stream_out
from treadle.cpu.vector.bridge import Static, primitive
from treadle.cpu.vector.pointer import ADDRESS, DTYPES, Pointer
from treadle.cpu.vector.tile import LANES, Tile, combine, emit, repeated, select, unified
from treadle.ops.formulas import OPERATORS, Formula, Primitives

ROW_STRIDE, COLUMN_STRIDE, STRIDES = range(3)
"""The cells that describe one operand."""

_UNROLL = 2
_RUN = _UNROLL * LANES


def _minimum(a: Any, b: Any) -> Tile:
    a, b = unified(a, b)
    return select(b != b, b, lanes.minimum(a, b))


def _maximum(a: Any, b: Any) -> Tile:
    a, b = unified(a, b)
    return select(b != b, b, lanes.maximum(a, b))


def _convert(x: Tile, dtype: str) -> Tile:
    """As if through memory."""
    place = Pointer(dtype, ADDRESS(None))
    x = lanes.saturated(place, x)
    registers = (Tile(x.kind, [[value]]) for value in x.grid[0])
    return Tile(place.kind, [[place.widen(place.narrow(each)).value for each in registers]])


_PRIMITIVES: Primitives = {
    **OPERATORS,
    "abs": lambda x: abs(x) if x.is_float else lanes.maximum(x, -x),
    "where": select,
    "minimum": _minimum,
    "maximum": _maximum,
    "exp": functions.exp,
    "log": functions.log,
    "log2": functions.log2,
    "sin": wide_functions.sin,
    "cos": wide_functions.cos,
    "power": wide_functions.power,
    "quotient": wide_functions.quotient,
    "fmod": wide_functions.fmod,
    "copysign": wide_functions.copysign,
    "rshift": lambda a, b: combine(a.kind, emit().ashr, a, b.to(a.kind)),
    "floor": lanes.floor,
    "sqrt": lanes.sqrt,
    "tanh": functions.tanh,
    "fma": lanes.fma,
    "normal_tail": functions.normal_tail,
    "convert": _convert,
}


@dataclass(frozen=True)
class Compiled(Static):
    """A formula as a kernel's argument."""

    formula: Formula

    @property
    def operands(self) -> int:
        """The output and the inputs."""
        return 1 + len(self.formula.inputs)


def _loop(start: Any, stop: Any, step: int, body: Callable[[Tile], None]) -> None:
    from numba.core import cgutils  # Only a process that compiles imports Numba.

    bounds = (Tile.of(each).value for each in (start, stop, step))
    with cgutils.for_range_slice(emit(), *bounds) as (index, _):
        body(Tile("int64", [[index]]))


def _when(condition: Tile) -> AbstractContextManager[None]:
    branch: AbstractContextManager[None] = emit().if_then(condition.value)
    return branch


class _Row:
    """One row of each tensor: the output's first."""

    def __init__(
        self, formula: Formula, operands: Sequence[Pointer | Tile], steps: Sequence[Tile]
    ) -> None:
        self._formula, self._operands, self._steps = formula, operands, steps
        assert isinstance(operands[0], Pointer)
        self._out = operands[0]

    def _result(self, inputs: Sequence[Any], read: Callable[[Pointer, Tile], Tile]) -> Tile:
        values = [
            read(operand, step) if isinstance(operand, Pointer) else operand
            for operand, step in zip(inputs, self._steps[1:], strict=True)
        ]
        result = self._formula.evaluate(_PRIMITIVES, values)
        return Tile.of(lanes.saturated(self._out, result)).vector()

    def apply_adjacent(self, columns: Tile, streams: Tile) -> None:
        """For whole runs, where the output's step is 1 and each input's is 1 or 0."""
        inputs = [
            _repeated_if_constant(operand, step) if isinstance(operand, Pointer) else operand
            for operand, step in zip(self._operands[1:], self._steps[1:], strict=True)
        ]

        def run_at(column: Tile) -> Tile:
            result = self._result(inputs, lambda row, step: load_row(row + column * step, _UNROLL))
            return Tile(result.kind, [[result.at(0, at) for at in range(_UNROLL)]])

        def store(column: Tile) -> None:
            store_tile(self._out + column, run_at(column), 0)

        def stream(column: Tile) -> None:
            result = run_at(column)
            for at, register in enumerate(result.grid[0]):
                stream_out(self._out + (column + at * LANES), Tile(result.kind, [[register]]))

        # Two loops, since LLVM would merge the two kinds of store within one.
        _loop(0, select(streams, 0, columns), _RUN, store)
        _loop(0, select(streams, columns, 0), _RUN, stream)

    def apply_anywhere(self, start: Tile, end: Tile) -> None:
        """For any steps, and any number of columns."""

        def register(column: Tile) -> None:
            count: Any = end - column
            result = self._result(
                self._operands[1:], lambda row, step: gather(row + column * step, step, count)
            )
            step: Any = self._steps[0]
            scatter(self._out + column * step, step, result, count)

        _loop(start, end, LANES, register)


def _repeated_if_constant(row: Pointer, step: Tile) -> Pointer:
    """The row, or if its step is 0, a run of copies of its one element."""
    copies = stack(row.dtype, _RUN)
    with _when(step == 0):
        element = row.read(row.element)
        for at in range(_UNROLL):
            (copies + at * LANES).write(repeated(element))
    return Pointer(row.dtype, emit().select((step == 0).value, copies.address, row.address))


@primitive
def apply_to_block(
    compiled: Compiled,
    operands: Any,
    starts: Pointer,
    strides: Pointer,
    height: Any,
    width: Any,
    streams: Any,
) -> None:
    """Fill a block of the first operand from the others, which are pointers or numbers.

    `starts` has the offset of each one's block, and `strides` its `STRIDES` cells. All of these
    are read as the kernel runs, so one kernel serves every shape and layout. If it `streams`, the
    output goes straight to memory, past the cache.
    """
    formula, operands = compiled.formula, list(operands)
    for at, described in enumerate(formula.inputs, 1):
        if described.is_number:
            operands[at] = Tile.of(operands[at], DTYPES[described.dtype][2]).vector()
    corners = [x + starts[at] if isinstance(x, Pointer) else x for at, x in enumerate(operands)]
    downs = [strides[at * STRIDES + ROW_STRIDE] for at in range(len(operands))]
    steps = [strides[at * STRIDES + COLUMN_STRIDE] for at in range(len(operands))]

    is_adjacent = steps[0] == 1
    for step in steps[1:]:
        is_adjacent &= (step == 0) | (step == 1)
    in_runs = select(is_adjacent, width & -_RUN, 0)

    def apply_to_row(index: Tile) -> None:
        rows = [
            corner + index * down if isinstance(corner, Pointer) else corner
            for corner, down in zip(corners, downs, strict=True)
        ]
        row = _Row(formula, rows, steps)
        with _when(in_runs > 0):
            row.apply_adjacent(in_runs, streams != 0)
        row.apply_anywhere(in_runs, width)

    _loop(0, height, 1, apply_to_row)
