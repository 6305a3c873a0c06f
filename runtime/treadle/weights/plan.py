"""From recipes and headers to exactly what will be read and stored. Every check is made here."""

from collections.abc import Iterable, Mapping, Sequence
from math import isfinite, prod
from numbers import Real
from typing import Any, NamedTuple

from treadle import quant
from treadle.core.layout import Layout, QuantLayout, Shape, dense, quantized
from treadle.core.sizes import ceil_div
from treadle.weights.file import Entry
from treadle_interfaces import (
    DataType,
    DTypeError,
    InvalidArgumentError,
    QuantType,
    Recipe,
    ShapeError,
    WeightNotFoundError,
)


class Grid(NamedTuple):
    """A tensor of any shape, seen as a stack of matrices. A vector is one column."""

    matrices: int
    height: int
    width: int


class Scales(NamedTuple):
    """One value for each block of a tensor. A grid of one matrix serves all of a stack."""

    entry: Entry
    grid: Grid
    block_height: int
    block_width: int


class Part(NamedTuple):
    """One of the file's tensors that make up a weight."""

    entry: Entry
    scales: Scales | None


class Plan(NamedTuple):
    """A recipe that has been checked against the file."""

    name: str
    layout: Layout | QuantLayout
    parts: list[Part]
    grid: Grid
    """Of each part, as it lies in the file."""
    transpose: bool
    rows: range
    """Of each matrix of the grid, after any transposing."""
    offset: float

    @property
    def row_length(self) -> int:
        return self.grid.height if self.transpose else self.grid.width

    @property
    def file_nbytes(self) -> int:
        """Of the values that are stored. Scales are not counted."""
        entry = self.parts[0].entry
        return entry.nbytes * prod(self.layout.shape) // (prod(entry.shape) or 1)


def plain_recipes(
    entries: Sequence[Entry], quantize: QuantType | None, only: Iterable[str] | None = None
) -> dict[str, Recipe]:
    """The recipes that store tensors under their own names, in the file's order."""
    names = [entry.name for entry in entries]
    if only is not None:
        wanted = set(only)
        names = [name for name in names if name in wanted] + list(wanted.difference(names))
    return {name: Recipe(name, quantize=quantize) for name in names}


def plan_weights(
    entries: Sequence[Entry], recipes: Mapping[str, Recipe], prefix: str = ""
) -> list[Plan]:
    if not isinstance(recipes, Mapping):
        raise DTypeError(f"load: recipes must map names to Recipes, got {recipes!r:.80}")
    tensors = {entry.name: entry for entry in entries}
    plans = []
    for name, recipe in recipes.items():
        if not isinstance(name, str) or not isinstance(recipe, Recipe):
            raise DTypeError(
                f"load: recipes must map names to Recipes, got {name!r:.80}: {recipe!r:.80}"
            )
        try:
            plans.append(_plan(prefix + name, recipe, tensors))
        except InvalidArgumentError as error:
            raise type(error)(f"load: the recipe for {name!r}: {error}") from None
    return plans


def _plan(name: str, recipe: Recipe, tensors: Mapping[str, Entry]) -> Plan:
    entries = _find(recipe.tensor, "tensor", tensors)
    first = entries[0]
    for entry in entries[1:]:
        if (entry.shape, entry.kind) != (first.shape, first.kind):
            raise ShapeError(f"{_show(first)} and {_show(entry)} differ, so cannot be stacked")
    _check_steps(recipe, first)

    shape = first.shape
    if recipe.transpose:
        shape = (*shape[:-2], shape[-1], shape[-2])
    rows = range(_grid(shape).height)
    if recipe.rows is not None:
        rows = _chosen_rows(recipe.rows, len(rows), first)
        shape = (*shape[:-2], len(rows), shape[-1]) if len(shape) > 1 else (len(rows),)
    stack = () if isinstance(recipe.tensor, str) else (len(entries),)
    layout = _layout(recipe, first, stack, shape)

    grid = _grid(first.shape)
    is_rearranged = recipe.transpose or recipe.rows is not None or recipe.scale is not None
    if isinstance(layout, Layout) and not is_rearranged:
        # As one column, it moves in pieces of an even size, however long or short its rows are.
        grid = Grid(1, prod(shape), 1)
        rows = range(grid.height)
    parts = _parts(recipe, entries, tensors)
    return Plan(name, layout, parts, grid, recipe.transpose, rows, float(recipe.offset))


def _find(names: Any, field: str, tensors: Mapping[str, Entry]) -> list[Entry]:
    listed = (names,) if isinstance(names, str) else names
    if not (isinstance(listed, tuple) and listed and all(isinstance(n, str) for n in listed)):
        raise DTypeError(f"{field} must be a name or a tuple of names, got {names!r:.80}")
    for name in listed:
        if name not in tensors:
            model = next((entry.file.path for entry in tensors.values()), "")
            raise WeightNotFoundError(f"load: the model {model} has no tensor named {name!r}")
    return [tensors[name] for name in listed]


def _check_steps(recipe: Recipe, entry: Entry) -> None:
    if not isinstance(recipe.offset, Real) or not isfinite(recipe.offset):
        raise InvalidArgumentError(f"offset must be a finite number, got {recipe.offset!r:.80}")
    if recipe.transpose and len(entry.shape) < 2:
        raise ShapeError(f"{_show(entry)} has no two axes to transpose")
    if isinstance(entry.kind, QuantType) and len(entry.shape) > 1:
        steps = {"transpose": recipe.transpose, "scale": recipe.scale, "offset": recipe.offset}
        for step, value in steps.items():
            if value:
                raise DTypeError(
                    f"{_show(entry)} is quantized, and its blocks are stored as they are, so it "
                    f"cannot take {step}. Use a file that has it in floats"
                )


def _chosen_rows(rows: Any, height: int, entry: Entry) -> range:
    if not isinstance(rows, range) or rows.step != 1:
        raise InvalidArgumentError(f"rows must be a range with a step of 1, got {rows!r:.80}")
    if not entry.shape:
        raise ShapeError(f"{_show(entry)} is a single number, and has no rows")
    if not 0 <= rows.start < rows.stop <= height:
        raise ShapeError(f"rows is {rows}, but must be some of the {height} of {_show(entry)}")
    return rows


def _layout(recipe: Recipe, entry: Entry, stack: Shape, shape: Shape) -> Layout | QuantLayout:
    """Only matrices, and stacks of them, are held in blocks."""
    wanted = None if recipe.dtype is None else DataType.parse(recipe.dtype)
    if wanted is not None and not wanted.is_float:
        raise DTypeError(f"dtype must be a float type, not {wanted}")
    quantize = None if recipe.quantize is None else quant.encodable(recipe.quantize)

    kind, whole = entry.kind, (*stack, *shape)
    has_rows = len(shape) > 1 and entry.nbytes > 0
    if isinstance(kind, QuantType):
        return quantized(whole, kind) if has_rows else dense(whole, wanted or DataType.FLOAT32)
    dtype = DataType.FLOAT32 if recipe.scale is not None or recipe.offset else kind.dtype
    if not dtype.is_float:
        return dense(whole, dtype)
    # One row is a vector in disguise, and four axes are a convolution's, which callers reshape.
    if quantize and has_rows and shape[-2] > 1 and len(whole) < 4:
        qtype = quant.nearest_format(quantize, shape[-1])
        if qtype is not None:
            return quantized(whole, qtype)
    return dense(whole, wanted or dtype)


def _parts(recipe: Recipe, entries: list[Entry], tensors: Mapping[str, Entry]) -> list[Part]:
    block = recipe.scale_block
    if recipe.scale is None:
        if block is not None:
            raise InvalidArgumentError("scale_block needs scale, the name of the scales")
        return [Part(entry, None) for entry in entries]
    if block is not None and not _is_block(block):
        raise ShapeError(f"scale_block must be two positive integers, got {block!r:.80}")
    scales = _find(recipe.scale, "scale", tensors)
    if len(scales) != len(entries):
        raise ShapeError(f"each of {len(entries)} tensors needs a scale, but got {len(scales)}")
    return [
        Part(entry, _scales(entry, scale, block))
        for entry, scale in zip(entries, scales, strict=True)
    ]


def _is_block(sizes: Any) -> bool:
    is_pair = isinstance(sizes, tuple | list) and len(sizes) == 2
    return is_pair and all(type(size) is int and size > 0 for size in sizes)


def _scales(entry: Entry, scale: Entry, block: tuple[int, int] | None) -> Scales:
    # Integers may be exponents, or packed floats. Multiplying by them would be a guess.
    if isinstance(scale.kind, QuantType) or not scale.kind.dtype.is_float:
        raise DTypeError(f"scales must be floats, but got {_show(scale)}")
    matrices, height, width = _grid(entry.shape)
    if prod(scale.shape) == 1:
        return Scales(scale, Grid(1, 1, 1), height, width)

    leading = entry.shape[:-2]
    stack, each = scale.shape[: len(leading)], scale.shape[len(leading) :]
    if stack == leading and len(each) <= 2 and scale.nbytes:
        down, across = (*each, 1, 1)[:2]
        grid = Grid(matrices, down, across)
        if (down, across) == (1, 1):
            return Scales(scale, grid, height, width)
        if block is None:
            is_whole = len(each) == 2 or down == height
            if is_whole and height % down == 0 and width % across == 0:
                return Scales(scale, grid, height // down, width // across)
        elif (down, across) == (ceil_div(height, block[0]), ceil_div(width, block[1])):
            return Scales(scale, grid, *block)
    if block is None:
        expected = (
            "one for each row, or one for each of equal blocks. Other blocks need scale_block"
        )
    else:
        expected = f"or one for each block of {block[0]} by {block[1]}"
    raise ShapeError(f"{_show(scale)} cannot scale {_show(entry)}. It takes one scale, {expected}")


def _grid(shape: Shape) -> Grid:
    return Grid(prod(shape[:-2]), *shape[-2:]) if len(shape) > 1 else Grid(1, prod(shape), 1)


def _show(entry: Entry) -> str:
    return f"{entry.name!r} ({entry.kind.name}{list(entry.shape)})"
