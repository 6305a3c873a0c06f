"""The vector type. An operation on a `Tile` emits LLVM instructions for each of its registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from treadle.cpu.target import TARGET

LANES = TARGET.lanes

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
KINDS = {
    "bool": I1,
    "int32": I32,
    "int64": I64,
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}
"""What registers hold. Mixed operands take the later kind."""

Operand: TypeAlias = "Tile | float"

_builders: list[ir.IRBuilder] = []


@contextmanager
def emitting(builder: ir.IRBuilder) -> Iterator[None]:
    _builders.append(builder)
    try:
        yield
    finally:
        _builders.pop()


def emit() -> ir.IRBuilder:
    return _builders[-1]


def shaped_like(value: ir.Value, element: ir.Type) -> ir.Type:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def constant(of: ir.Type, value: Any) -> ir.Value:
    if isinstance(of, ir.VectorType):
        values = value if isinstance(value, Sequence) else [value] * of.count
        return ir.Constant(of, [ir.Constant(of.element, each) for each in values])
    return ir.Constant(of, value)


def shuffle(left: ir.Value, right: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return emit().shuffle_vector(left, right, constant(ir.VectorType(I32, len(lanes)), lanes))


def repeated(scalar: ir.Value) -> ir.Value:
    one = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
    one = emit().insert_element(one, scalar, I32(0))
    return shuffle(one, one, [0] * LANES)


def _suffix(of: ir.Type) -> str:
    if isinstance(of, ir.VectorType):
        return f"v{of.count}{_suffix(of.element)}"
    return "p0" if isinstance(of, ir.PointerType) else str(of.intrinsic_name)


def intrinsic(name: str, result: ir.Type, *args: ir.Value, of: Sequence[ir.Type] = ()) -> ir.Value:
    """Call `llvm.<name>`, overloaded for the types `of`."""
    name, module = ".".join(["llvm", name, *map(_suffix, of)]), emit().module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return emit().call(module.globals[name], args)


def either(
    condition: ir.Value, usual: Callable[[], ir.Value], rare: Callable[[], ir.Value]
) -> ir.Value:
    """Branch, and give the value of the side that ran."""
    builder, sides = emit(), []
    with builder.if_else(condition, likely=True) as branches:
        for branch, compute in zip(branches, (usual, rare), strict=True):
            with branch:
                sides.append((compute(), builder.block))
    if isinstance(sides[0][0].type, ir.VoidType):
        return None
    merged = builder.phi(sides[0][0].type)
    for side in sides:
        merged.add_incoming(*side)
    return merged


class Tile:
    """A grid of registers with `LANES` values each, or one scalar.

    Operators broadcast as NumPy's do, so a column of registers times a row is an outer product.
    """

    def __init__(self, kind: str, grid: Sequence[Sequence[ir.Value]]) -> None:
        self.kind, self.grid = kind, grid
        self.rows, self.columns = len(grid), len(grid[0])
        self.value = grid[0][0]
        self.is_vector = isinstance(self.value.type, ir.VectorType)
        self.is_float = kind.startswith("float")

    @classmethod
    def of(cls, operand: Operand, kind: str | None = None) -> Tile:
        """A Python number or tile as a tile, converted to `kind` if one is given."""
        if isinstance(operand, Tile):
            return operand.to(kind or operand.kind)
        kind = kind or {bool: "bool", int: "int64", float: "float32"}[type(operand)]
        return cls(kind, [[KINDS[kind](float(operand) if "float" in kind else int(operand))]])

    def at(self, row: int, column: int) -> ir.Value:
        return self.grid[row if self.rows > 1 else 0][column if self.columns > 1 else 0]

    def each(self, kind: str, fn: Callable[[ir.Value], ir.Value]) -> Tile:
        return Tile(kind, [[fn(value) for value in row] for row in self.grid])

    def vector(self) -> Tile:
        return self if self.is_vector else self.each(self.kind, repeated)

    def to(self, kind: str) -> Tile:
        """Convert the values. A float must fit an integer kind that it becomes."""
        if kind == self.kind:
            return self
        if kind == "bool":
            return self != 0
        grows = list(KINDS).index(kind) > list(KINDS).index(self.kind)
        if self.is_float:
            how = "fptosi" if "int" in kind else "fpext" if grows else "fptrunc"
        elif self.kind == "bool":
            how = "zext" if "int" in kind else "uitofp"
        else:
            how = "sitofp" if "float" in kind else "sext" if grows else "trunc"
        return self._cast(how, kind)

    def bits_as(self, kind: str) -> Tile:
        return self._cast("bitcast", kind)

    def _cast(self, how: str, kind: str) -> Tile:
        return self.each(kind, lambda v: getattr(emit(), how)(v, shaped_like(v, KINDS[kind])))

    def __add__(self, other: Operand) -> Tile:
        return _arithmetic("add", "fadd", self, other)

    def __sub__(self, other: Operand) -> Tile:
        return _arithmetic("sub", "fsub", self, other)

    def __rsub__(self, other: float) -> Tile:
        return _arithmetic("sub", "fsub", other, self)

    def __mul__(self, other: Operand) -> Tile:
        return _arithmetic("mul", "fmul", self, other)

    def __truediv__(self, other: Operand) -> Tile:
        return _arithmetic("sdiv", "fdiv", self, other)

    def __rtruediv__(self, other: float) -> Tile:
        return _arithmetic("sdiv", "fdiv", other, self)

    def __and__(self, other: Operand) -> Tile:
        return _arithmetic("and_", "", self, other)

    def __or__(self, other: Operand) -> Tile:
        return _arithmetic("or_", "", self, other)

    def __xor__(self, other: Operand) -> Tile:
        return _arithmetic("xor", "", self, other)

    def __lshift__(self, other: Operand) -> Tile:
        return _arithmetic("shl", "", self, other)

    def __rshift__(self, other: Operand) -> Tile:
        """Shifts zeros in."""
        return _arithmetic("lshr", "", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Tile:
        return self.each(self.kind, emit().fneg if self.is_float else emit().neg)

    def __invert__(self) -> Tile:
        return self ^ -1

    def __abs__(self) -> Tile:
        return self.each(self.kind, lambda v: intrinsic("fabs", v.type, v, of=[v.type]))

    def __lt__(self, other: Operand) -> Tile:
        return _compare("<", self, other)

    def __le__(self, other: Operand) -> Tile:
        return _compare("<=", self, other)

    def __gt__(self, other: Operand) -> Tile:
        return _compare(">", self, other)

    def __ge__(self, other: Operand) -> Tile:
        return _compare(">=", self, other)

    def __eq__(self, other: Operand) -> Tile:  # type: ignore[override]
        return _compare("==", self, other)

    def __ne__(self, other: Operand) -> Tile:  # type: ignore[override]
        return ~(self == other)


def unified(*operands: Operand) -> list[Tile]:
    """Operands of one kind. Numbers adapt to tiles, and scalars to vectors."""
    tiles = [x for x in operands if isinstance(x, Tile)] or [Tile.of(x) for x in operands]
    leaders = [tile for tile in tiles if tile.is_vector] or tiles
    kind = max((tile.kind for tile in leaders), key=list(KINDS).index)
    return [Tile.of(operand, kind) for operand in operands]


def combine(kind: str, fn: Callable[..., ir.Value], *tiles: Tile) -> Tile:
    """Apply `fn` to matching registers, with broadcasting."""
    if any(tile.is_vector for tile in tiles):
        tiles = tuple(tile.vector() for tile in tiles)
    rows, columns = max(tile.rows for tile in tiles), max(tile.columns for tile in tiles)
    return Tile(
        kind, [[fn(*(t.at(r, c) for t in tiles)) for c in range(columns)] for r in range(rows)]
    )


def _arithmetic(on_integers: str, on_floats: str, left: Operand, right: Operand) -> Tile:
    # No fast-math flags: LLVM must not reorder or fuse, or a result would depend on the tile.
    a, b = unified(left, right)
    return combine(a.kind, getattr(emit(), on_floats if a.is_float else on_integers), a, b)


def _compare(relation: str, left: Operand, right: Operand) -> Tile:
    a, b = unified(left, right)
    compare = emit().fcmp_ordered if a.is_float else emit().icmp_signed
    return combine("bool", lambda x, y: compare(relation, x, y), a, b)


def select(condition: Tile, chosen: Operand, otherwise: Operand) -> Tile:
    a, b = unified(chosen, otherwise)
    return combine(a.kind, emit().select, Tile.of(condition, "bool"), a, b)
