"""The stable order of each row's values.

Each value becomes an int64 entry, so that no two in a row are equal:

    bit 63                 32 31                  0
        |  key, signed       |  position in row   |

Short rows count the smaller entries. Longer ones take a radix sort, a byte of the key at a time
from the lowest. The longest take each step of that as a stage, which threads share and between
whose chunks a cancel is seen.
"""

from typing import NamedTuple

from treadle.core.layout import dense
from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.strided import Rows, row_of
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Own, Plan, Split, mine, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    gather,
    lane_numbers,
    load,
    minimum,
    primitive,
    routine,
    stack,
    store,
    to,
    where,
    zeros,
)
from treadle.engine.planning import Ref
from treadle.engine.sorting import sorting_planners
from treadle_interfaces import DataType

_SHORT_ROW = 64
_PADDED_ROW = _SHORT_ROW + LANES
_SEGMENT = 1 << 15
"""The most entries that one thread sorts alone. With their spare copy they fit its cache."""
_DIGITS = 256
_FIRST_SHIFT, _DIGIT_BITS = 32, 8
HIGHEST_RANK = 2**31 - 1
_HIGHEST_ENTRY = 2**63 - 1


class Segments(NamedTuple):
    """How rows of `n` are cut into items."""

    n: int
    across: int


@routine
def _segment(segments: Segments, item: int) -> tuple[int, int, int]:
    """Its row, its start in that row and its length."""
    row, along = divmod(item, segments.across)
    return row, along * _SEGMENT, minimum(_SEGMENT, segments.n - along * _SEGMENT)


def flipped_if_negative(bits: Tile) -> Tile:
    """From a float's bits to an integer in the same order, and back."""
    return where(bits < 0, bits ^ HIGHEST_RANK, bits)


@primitive
def rank(x: Tile) -> Tile:
    if not x.is_float:
        return x
    bits = (x + 0.0).bits_as("int32")  # Adding 0 turns -0 into 0.
    return where(x == x, flipped_if_negative(bits), HIGHEST_RANK)


def make_entries(
    chunk: int, split: Split, segments: Segments, x: Rows, step: int, mask: int, entries: Pointer
) -> None:
    for item in part(split, chunk):
        row, start, length = _segment(segments, item)
        for i in range(start, start + length, LANES):
            count = start + length - i
            key = rank(gather(row_of(x, row) + i * step, step, count)) ^ mask
            entry = (to("int64", key) << _FIRST_SHIFT) | to("int64", lane_numbers() + i)
            store(entries + (row * segments.n + i), entry, count)


def sort_short_rows(chunk: int, split: Split, n: int, entries: Pointer) -> None:
    """An entry's place is the number of smaller ones."""
    unsorted, places = stack("int64", _PADDED_ROW), stack("int64", _PADDED_ROW)
    store(unsorted + n, _HIGHEST_ENTRY)
    for row in part(split, chunk):
        target = entries + row * n
        for i in range(0, n, LANES):
            store(unsorted + i, load(target + i, n - i), n - i)
        for i in range(0, n, LANES):
            own, smaller = load(unsorted + i), zeros("int64")
            for j in range(n):
                smaller = where(own > unsorted[j], smaller + 1, smaller)
            store(places + i, smaller)
        for i in range(n):
            target[places[i]] = unsorted[i]


@routine
def _digit(entry: int, shift: int) -> int:
    """Flipping the sign bit puts negative keys first."""
    return ((entry ^ (-_HIGHEST_ENTRY - 1)) >> shift) & (_DIGITS - 1)


@routine
def _count_digits(entries: Pointer, n: int, shift: int, counts: Pointer) -> None:
    for digit in range(0, _DIGITS, LANES):
        store(counts + digit, 0)
    for i in range(n):
        counts[_digit(entries[i], shift)] += 1


@routine
def _counts_to_starts(counts: Pointer, segments: int) -> None:
    """Where each segment's first entry with each digit belongs in the row."""
    start = 0
    for digit in range(_DIGITS):
        for at in range(digit, segments * _DIGITS, _DIGITS):
            start, counts[at] = start + counts[at], start


@routine
def _distribute(entries: Pointer, n: int, shift: int, starts: Pointer, row: Pointer) -> None:
    for i in range(n):
        entry = entries[i]
        digit = _digit(entry, shift)
        place = starts[digit]
        row[place], starts[digit] = entry, place + 1


def sort_rows(chunk: int, split: Split, n: int, entries: Pointer, spare: Own) -> None:
    """The passes are even in number, so the entries end where they began."""
    counts = stack("int32", _DIGITS)
    for row in part(split, chunk):
        source, target = entries + row * n, mine(spare)
        for shift in range(_FIRST_SHIFT, 64, _DIGIT_BITS):
            _count_digits(source, n, shift, counts)
            _counts_to_starts(counts, 1)
            _distribute(source, n, shift, counts, target)
            source, target = target, source


def count_segments(
    chunk: int, split: Split, segments: Segments, shift: int, entries: Pointer, counts: Pointer
) -> None:
    for item in part(split, chunk):
        row, start, length = _segment(segments, item)
        _count_digits(entries + (row * segments.n + start), length, shift, counts + item * _DIGITS)


def place_segments(chunk: int, split: Split, segments: Segments, counts: Pointer) -> None:
    for row in part(split, chunk):
        _counts_to_starts(counts + row * segments.across * _DIGITS, segments.across)


def distribute_segments(
    chunk: int,
    split: Split,
    segments: Segments,
    shift: int,
    entries: Pointer,
    starts: Pointer,
    target: Pointer,
) -> None:
    for item in part(split, chunk):
        row, start, length = _segment(segments, item)
        source = entries + (row * segments.n + start)
        _distribute(source, length, shift, starts + item * _DIGITS, target + row * segments.n)


def _sort_long_rows(plan: Plan, entries: Ref, segments: Segments) -> None:
    rows = entries.shape[0]
    items = rows * segments.across
    counts = plan.scratch((items, _DIGITS), DataType.INT32)
    source, target = entries, plan.scratch(entries.shape, entries.dtype)
    for shift in range(_FIRST_SHIFT, 64, _DIGIT_BITS):
        plan.over(count_segments, items, 0.5 * _SEGMENT, segments, shift, source, counts)
        plan.over(place_segments, rows, segments.across * _DIGITS, segments, counts)
        plan.over(distribute_segments, items, _SEGMENT, segments, shift, source, counts, target)
        source, target = target, source


def _order(plan: Plan, x: Ref, mask: int) -> Ref:
    rows, n = x.shape
    entries, segments = plan.scratch(x.shape, DataType.INT64), Segments(n, ceil_div(n, _SEGMENT))
    operands = Rows(x, x.strides[0]), x.strides[1], mask, entries
    plan.over(
        make_entries, rows * segments.across, 10 + 0.3 * min(n, _SEGMENT), segments, *operands
    )
    if n <= _SHORT_ROW:
        plan.over(sort_short_rows, rows, 10 + n * (1 + n / 16), n, entries)
    elif n <= _SEGMENT:
        plan.over(sort_rows, rows, 500 + 6 * n, n, entries, plan.own_scratch(n, DataType.INT64))
    else:
        _sort_long_rows(plan, entries, segments)
    return entries.alias(dense((rows, n, 2), DataType.INT32))[..., 0]


BY_POSITIONS = sorting_planners(_order)
lowers("argsort")(BY_POSITIONS["argsort"])
