"""Any formula over operands of any strides, and the ops that only copy."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from treadle.core.layout import dense, merged_axes
from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.strided import (
    Plane,
    corner,
    matrix_offset,
    outer_table,
    plane,
    transpose_block,
)
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import LANES, Pointer, end_streams, minimum, routine, stack
from treadle.cpu.vector.formulas import (
    COLUMN_STRIDE,
    ROW_STRIDE,
    STRIDES,
    Compiled,
    apply_to_block,
)
from treadle.engine.planning import FORMULA, Ref, in_order_of
from treadle.ops.formulas import Formula
from treadle.ops.internal import copying
from treadle_interfaces import DataType, Scalar

_BLOCK_SIDE = 64
_BLOCK_AREA = _BLOCK_SIDE**2
_BEYOND_CACHE = 16 << 20
"""An output of this many bytes leaves the cache before it is read, so it is stored past it."""
_COSTLY = frozenset(
    {"exp", "log", "sqrt", "tanh", "normal_tail", "log2", "sin", "cos", "power", "quotient", "fmod"}
)


class Blocks(NamedTuple):
    """How a matrix is cut into items, which are numbered along each row of blocks in turn."""

    rows: int
    columns: int
    height: int
    width: int
    across: int
    total: int

    @classmethod
    def of(cls, rows: int, columns: int, height: int, width: int) -> "Blocks":
        across = ceil_div(columns, width)
        return cls(rows, columns, height, width, across, across * ceil_div(rows, height))


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """For each operand, the output first."""


@routine
def block_of(blocks: Blocks, item: int) -> tuple[int, int, int, int, int]:
    """Its matrix, its top left corner and its size."""
    matrix, block = (0, item) if item < blocks.total else divmod(item, blocks.total)
    down, along = (0, block) if block < blocks.across else divmod(block, blocks.across)
    top, left = down * blocks.height, along * blocks.width
    height = minimum(blocks.height, blocks.rows - top)
    width = minimum(blocks.width, blocks.columns - left)
    return matrix, top, left, height, width


def apply_formula(
    chunk: int,
    split: Split,
    blocks: Blocks,
    formula: Compiled,
    operands: Any,
    strides: Pointer,
    outer_size: int,
    joins: int,
    streams: int,
) -> None:
    """After the operands' `strides` come their outer tables, of `outer_size` cells each.

    If it `joins`, a chunk's blocks that lie side by side are taken as one.
    """
    starts, outers = stack("int64", formula.operands), strides + formula.operands * STRIDES
    item, stop = chunk * split.each, minimum((chunk + 1) * split.each, split.items)
    while item < stop:
        matrix, top, left, height, width = block_of(blocks, item)
        item += 1
        while joins and item < stop and left + width < blocks.columns:
            width = minimum(width + blocks.width, blocks.columns - left)
            item += 1
        for at in range(formula.operands):
            own = strides + at * STRIDES
            start = top * own[ROW_STRIDE] + left * own[COLUMN_STRIDE]
            starts[at] = start + matrix_offset(outers + at * outer_size, matrix)
        apply_to_block(formula, operands, starts, strides, height, width, streams)
    if streams:
        end_streams()


def transpose_blocks(chunk: int, split: Split, blocks: Blocks, out: Plane, x: Plane) -> None:
    for item in part(split, chunk):
        matrix, top, left, height, width = block_of(blocks, item)
        source, target = corner(x, matrix, top, left), corner(out, matrix, top, left)
        transpose_block(source, x.column, target, out.row, height, width)


def _may_stream(out: Ref, columns: int) -> bool:
    """Whether `out` would leave the cache before it is read, and its registers are aligned."""
    whole_lines = columns == out.layout.size or columns * out.dtype.itemsize % 64 == 0
    lines_up = out.layout.is_contiguous and out.offset % 64 == 0 and whole_lines
    return bool(out.layout.nbytes >= _BEYOND_CACHE and lines_up)


def _crossing(along: Axis) -> list[int]:
    """The operands whose elements lie apart along the lanes."""
    return [at for at, stride in enumerate(along.strides) if abs(stride) > 1]


def _nanoseconds(formula: Formula, blocks: Blocks, along: Axis) -> float:
    """For one block."""
    terms = sum(0.2 if term.primitive in _COSTLY else 0.01 for term in formula.terms)
    return 20 + blocks.height * (2 + blocks.width * (0.1 + terms + 0.5 * len(_crossing(along))))


def strides_of(operands: Sequence[Ref | Scalar], ndim: int) -> list[tuple[int, ...]]:
    """A number is the same everywhere."""
    return [each.strides if isinstance(each, Ref) else (0,) * ndim for each in operands]


def over_blocks(
    plan: Plan,
    formula: Formula,
    operands: Sequence[Ref | Scalar],
    blocks: Blocks,
    axes: Sequence[Axis],
    streams: bool = False,
) -> None:
    """Plan a formula whose output is the first operand. The last two axes are the blocks'."""
    *outer, down, along = axes
    table = [stride for pair in zip(down.strides, along.strides, strict=True) for stride in pair]
    for at in range(len(operands)):
        table += outer_table([(size, strides[at]) for size, strides in outer])
    outer_size = len(table) // len(operands) - STRIDES
    joins = not _crossing(along)
    plan.over(
        apply_formula,
        blocks.total * prod(axis.size for axis in outer),
        _nanoseconds(formula, blocks, along),
        *(blocks, Compiled(formula), tuple(operands), plan.constant(table, "int64")),
        *(outer_size, joins, streams and joins),
    )


def _arranged(shape: tuple[int, ...], operands: Sequence[Ref | Scalar]) -> list[Axis]:
    """The axes to walk, ending with the one for a block's rows and the one for its lanes."""
    axes = [Axis(*each) for each in merged_axes(shape, strides_of(operands, len(shape)))]
    unit = Axis(1, (1,) + (0,) * (len(operands) - 1))
    # Lanes run along the output's last axis, unless that would leave most of them empty.
    if len(axes) > 1 and axes[-1].size < 3:
        axes.sort(key=lambda axis: axis.size)
    along = axes.pop() if axes else unit
    # An operand that is strided along the lanes goes block by block, beside its own last axis.
    if crossing := _crossing(along):
        axes.sort(key=lambda axis: -abs(axis.strides[crossing[0]]))
    elif axes and axes[-1].size * along.size < 256:
        axes.sort(key=lambda axis: axis.size)
    return [*(axes or [unit]), along]


@lowers(FORMULA)
def elementwise(plan: Plan, out: Ref, formula: Formula, inputs: Sequence[Ref | Scalar]) -> None:
    """Plan `out = formula(*inputs)`, with broadcasting."""
    if not out.layout.size:
        return
    out, inputs = in_order_of(out, inputs)
    operands = [out, *inputs]
    *outer, down, along = axes = _arranged(out.shape, operands)
    crossing = _crossing(along)
    can_turn = min(down.size, along.size) >= LANES and along.strides[0] == 1
    turned = [at for at in crossing if can_turn and down.strides[at] == 1]
    if turned and (formula.terms or len(inputs) > 1):  # Turning first beats gathering.
        source = inputs[turned[0] - 1]
        assert isinstance(source, Ref)
        inputs[turned[0] - 1] = plan.copied(source)
        elementwise(plan, out, formula, inputs)
        return

    width = min(along.size, _BLOCK_SIDE if crossing and down.size > 1 else _BLOCK_AREA)
    height = min(down.size, _BLOCK_SIDE if turned else _BLOCK_AREA // width)
    blocks = Blocks.of(down.size, along.size, height, width)
    if not turned:
        over_blocks(plan, formula, operands, blocks, axes, _may_stream(out, along.size))
        return
    planes = [
        plane(plan, ref, [(n, of[at]) for n, of in outer], down.strides[at], along.strides[at])
        for at, ref in enumerate(operands)
        if isinstance(ref, Ref)
    ]
    items = blocks.total * prod(axis.size for axis in outer)
    plan.over(transpose_blocks, items, _nanoseconds(formula, blocks, along) / 2, blocks, *planes)


@lowers("full")
def full(plan: Plan, out: Ref, value: Scalar, **_: object) -> None:
    if out.dtype.itemsize == 1:  # Lanes are 32 bits wide, so fill four bytes with each.
        words = dense((out.layout.size // 4,), DataType.INT32)
        full(plan, out.alias(words), int.from_bytes([int(value) % 256] * 4, signed=True))
        out = out.shaped(out.layout.size)[words.nbytes :]
    elementwise(plan, out, copying(value, out.dtype), [value])
