# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code=assignment
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)
"""How kernels reach memory. An index is a tuple, with a tile of positions for each axis."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def share(SIZE: tl.constexpr):
    """This program's part of a range that the grid's first axis covers."""
    return tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def at_least_once(first, end):
    """An end for a loop of masked tensor-core products, which then never runs zero times.

    A path around the loop would set the sums by other instructions. Hopper's assembler answers
    that by running the products one at a time (its warning C7515).
    """
    end = tl.maximum(end, first + 1)
    tl.assume(first < end)
    return end


@triton.jit
def unravel(flat, sizes):
    index = ()
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        index = (flat % sizes[axis],) + index
        flat = flat // sizes[axis]
    return (flat,) + index


@triton.jit
def at(view, index):
    pointer = view.data
    for axis in tl.static_range(len(index)):
        pointer = pointer + index[axis] * view.strides[axis]
    return pointer


@triton.jit
def load_as(view, index, mask, DTYPE: tl.constexpr):
    return tl.load(at(view, index), mask, other=0).to(DTYPE)


@triton.jit
def load(view, index, mask):
    """Floats come as float32, and what is masked out as zero."""
    value = view.data
    if value.dtype.is_ptr():
        value = tl.load(at(view, index), mask, other=0)
    if value.dtype.is_floating():
        value = value.to(tl.float32)
    return value


@triton.jit
def store(view, index, value, mask):
    if view.data.dtype.element_ty.is_floating():
        value = value.to(tl.float32)
    tl.store(at(view, index), value.to(view.data.dtype.element_ty), mask)


@triton.jit
def as_stored(view, value):
    """What `load` would give back for a float."""
    return value.to(view.data.dtype.element_ty).to(tl.float32)


@triton.jit
def report(check, failed, value, end):
    """Leave the record that `faults.py` reads, unless an earlier kernel has left one.

    Of several failures in one kernel, any one is kept.
    """
    everywhere = tl.zeros(failed.shape, tl.int32)
    record, has_failed = check.record + everywhere, check.has_failed + everywhere
    is_first = tl.load(has_failed, failed, other=1, volatile=True) == 0
    tl.store(record, value, is_first)
    tl.store(record + 1, end, is_first)
    tl.store(has_failed, 1, is_first)


@triton.jit
def within(check, value, end, mask):
    """`mask`, less the places where `value` is out of range, which are reported."""
    fits = (value >= check.low) & (value < end)
    report(check, mask & ~fits, value, end)
    return mask & fits
