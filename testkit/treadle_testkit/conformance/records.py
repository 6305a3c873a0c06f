"""One record per op: its reference, its samples, its tolerance and the calls it must refuse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from treadle_interfaces import (
    ComputeBackend,
    DataType,
    DTypeError,
    InvalidArgumentError,
    ShapeError,
    TreadleError,
)
from treadle_testkit.conformance import references
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.references import Array, Pages
from treadle_testkit.conformance.samples import Arguments, Draw
from treadle_testkit.helpers import TOLERANCES, Tolerance

Refusals: TypeAlias = list[tuple[type[TreadleError], list[Any]]]
"""Errors, each with arguments that must raise it."""

FLOATS = tuple(dtype for dtype in DataType if dtype.is_float)
NUMBERS = tuple(dtype for dtype in DataType if dtype is not DataType.BOOL)
ALL = tuple(DataType)


def exact(dtype: str) -> Tolerance:
    return Tolerance()


def rounded(dtype: str) -> Tolerance:
    """Computed in float32 or wider, and rounded once."""
    return TOLERANCES.get(dtype, Tolerance())


def rounded_twice(dtype: str) -> Tolerance:
    rtol, atol = rounded(dtype)
    return Tolerance(2 * rtol, atol)


def weighted(dtype: str) -> Tolerance:
    """A weighted mean of values near 1, whose weights a tensor core takes rounded to the dtype."""
    rtol, _ = rounded(dtype)
    return Tolerance(rtol, 2 * rtol)


@dataclass(frozen=True)
class OpRecord:
    name: str
    reference: Callable[..., Any]
    sample: Callable[[Draw], Arguments]
    bad: Refusals
    dtypes: Sequence[DataType] = FLOATS
    tolerance: Callable[[str], Tolerance] = rounded
    mixes: bool = field(default=False, kw_only=True)
    """Whether it takes weights, caches or indices, whose dtypes are their own."""

    def run(self, backend: ComputeBackend, *args: Any, **keywords: Any) -> Any:
        return getattr(backend.ops, self.name)(*args, **keywords)


def _probe(pages: int, page_size: int, kv_heads: int, dim: int) -> list[Array]:
    """Paged attention's arguments for one query on each whole page, to which every slot counts."""
    q = (np.arange(pages * kv_heads * dim, dtype=np.float32) % 7 - 3) / 4  # Exact in any dtype.
    each = np.arange(pages, dtype=np.int32)
    return [q.reshape(pages, kv_heads, dim), each[:, None], each, np.full_like(each, page_size - 1)]


class _WriteRecord(OpRecord):
    """A cache's layout is the backend's own, so attention is the only way to see a write."""

    def run(self, backend: ComputeBackend, *args: Any, **keywords: Any) -> Any:
        super().run(backend, *args, **keywords)
        cache = keywords["cache"]
        q, *paging = place(backend, _probe(cache.pages, cache.page_size, cache.kv_heads, cache.dim))
        return backend.ops.paged_attention(q.to_dtype(keywords["k"].dtype), cache, *paging)


def _write_then_probe(cache: Pages, **args: Any) -> Array:
    q, table, sequences, positions = _probe(*cache.keys.shape)
    written = references.write_kv(cache, **args)
    return references.paged_attention(q, written, table, sequences, positions)


def _f(*shape: int) -> Array:
    return np.ones(shape, np.float32)


def _i(*shape: int) -> Array:
    return np.zeros(shape, np.int32)


def _b(*shape: int) -> Array:
    return np.ones(shape, np.bool_)


_CACHE = Pages(_f(2, 4, 2, 8), _f(2, 4, 2, 8))
_PAGING = _i(1, 2), _i(3), _i(3)
_NOT_FLOAT: Refusals = [(DTypeError, [_i(3)]), (DTypeError, [2.0])]
_NO_AXIS: Refusals = [(ShapeError, [_f(2, 3), 2]), (ShapeError, [_f(2, 3), -3])]
_MISMATCHED: Refusals = [(ShapeError, [_f(2, 3), _f(2)]), (DTypeError, [_f(3), _i(3)])]
_NO_ARITHMETIC: Refusals = [*_MISMATCHED, (DTypeError, [_b(3), _b(3)]), (DTypeError, [_i(3), 0.5])]
_NO_NORM: Refusals = [(ShapeError, [_f(2, 3), _f(2)]), (DTypeError, [_i(2, 3), _f(3)])]

_RECORDS = (
    OpRecord(
        "matmul",
        references.matmul,
        Draw.matmul,
        [
            (ShapeError, [_f(2, 3), _f(2, 3)]),
            (ShapeError, [_f(2, 3), _f(3, 2), True]),
            (ShapeError, [_f(2, 1, 1), _f(3, 1, 1)]),
            (ShapeError, [_f(), _f(1)]),
            (DTypeError, [_i(2, 2), _i(2, 2)]),
        ],
    ),
    OpRecord(
        "linear",
        references.linear,
        Draw.linear,
        [
            (ShapeError, [_f(2, 3), _f(3, 2)]),
            (ShapeError, [_f(2, 3), _f(3)]),
            (ShapeError, [_f(2, 3), _f(4, 3), _f(3)]),
            (DTypeError, [_f(2, 3), _i(4, 3)]),
        ],
        mixes=True,
    ),
    OpRecord(
        "embedding",
        lambda table, ids, dtype="float32": np.take(table, ids, axis=0),
        Draw.embedding,
        [
            (DTypeError, [_f(4, 2), _f(3)]),
            (ShapeError, [_f(4), _i(3)]),
            (DTypeError, [_f(4, 2), _i(3), "int32"]),
        ],
        mixes=True,
    ),
    OpRecord("add", lambda a, b: np.add(a, b), Draw.binary, _NO_ARITHMETIC, NUMBERS),
    OpRecord("sub", lambda a, b: np.subtract(a, b), Draw.binary, _NO_ARITHMETIC, NUMBERS),
    OpRecord("mul", lambda a, b: np.multiply(a, b), Draw.binary, _NO_ARITHMETIC, NUMBERS),
    OpRecord("div", lambda a, b: a / b, Draw.binary, [*_MISMATCHED, (DTypeError, [_i(3), 2])]),
    OpRecord("minimum", lambda a, b: np.minimum(a, b), Draw.binary, _NO_ARITHMETIC, NUMBERS, exact),
    OpRecord("maximum", lambda a, b: np.maximum(a, b), Draw.binary, _NO_ARITHMETIC, NUMBERS, exact),
    OpRecord(
        "compare",
        references.compare,
        Draw.compare,
        [(DTypeError, [_f(3), _i(3), "<"]), (InvalidArgumentError, [_f(3), 0, "=<"])],
        ALL,
    ),
    OpRecord("abs", lambda x: np.abs(x), Draw.unary, [(DTypeError, [_b(3)])], NUMBERS, exact),
    OpRecord("log", lambda x: np.log(x), Draw.unary, _NOT_FLOAT),
    OpRecord("exp", lambda x: np.e**x, Draw.unary, _NOT_FLOAT),
    OpRecord("sqrt", lambda x: x**0.5, Draw.unary, _NOT_FLOAT),
    OpRecord("tanh", lambda x: 1 - 2 / (np.exp(2 * x) + 1), Draw.unary, _NOT_FLOAT),
    OpRecord("relu", lambda x: np.where(x < 0, 0, x), Draw.unary, _NOT_FLOAT, tolerance=exact),
    OpRecord("silu", references.silu, Draw.unary, _NOT_FLOAT),
    OpRecord("silu_mul", lambda gate, up: references.silu(gate) * up, Draw.silu_mul, _MISMATCHED),
    OpRecord(
        "gelu", references.gelu, Draw.gelu, [*_NOT_FLOAT, (InvalidArgumentError, [_f(3), "erf"])]
    ),
    OpRecord(
        "where",
        lambda condition, a, b: np.where(condition, a, b),
        Draw.where,
        [(DTypeError, [_f(3), _f(3), _f(3)]), (ShapeError, [_b(2), _f(3), 0])],
        ALL,
        exact,
    ),
    OpRecord("softmax", references.softmax, Draw.softmax, _NOT_FLOAT + _NO_AXIS),
    OpRecord(
        "layer_norm",
        references.layer_norm,
        Draw.layer_norm,
        [*_NO_NORM, (ShapeError, [_f(2, 3), _f(3), _f(2)])],
        mixes=True,
    ),
    OpRecord(
        "rms_norm",
        references.rms_norm,
        Draw.rms_norm,
        [*_NO_NORM, (InvalidArgumentError, [_f(3), _f(3), -1.0])],
        mixes=True,
    ),
    OpRecord(
        "add_rms_norm",
        references.add_rms_norm,
        Draw.add_rms_norm,
        [(ShapeError, [_f(2, 3), _f(3), _f(3)]), (DTypeError, [_f(3), _i(3), _f(3)])],
        tolerance=rounded_twice,
        mixes=True,
    ),
    OpRecord("sum", references.total, Draw.reduction, _NO_AXIS, ALL),
    OpRecord("mean", references.mean, Draw.reduction, _NOT_FLOAT + _NO_AXIS),
    OpRecord(
        "max",
        lambda x, axis=None, keepdims=False: np.maximum.reduce(x, axis, keepdims=keepdims),
        Draw.max,
        [*_NO_AXIS, (ShapeError, [_f(2, 0), 1])],
        ALL,
        exact,
    ),
    OpRecord(
        "concat",
        lambda tensors, axis=0: np.concatenate(tensors, axis),
        Draw.concat,
        [(DTypeError, [[]]), (ShapeError, [[_f(2, 3), _f(2, 4)]]), (DTypeError, [[_f(2), _i(2)]])],
        ALL,
        exact,
    ),
    OpRecord(
        "stack",
        lambda tensors, axis=0: np.moveaxis(np.array(tensors), 0, axis),
        Draw.stack,
        [(DTypeError, [[]]), (ShapeError, [[_f(2), _f(3)]]), (ShapeError, [[_f(2)], 2])],
        ALL,
        exact,
    ),
    OpRecord(
        "split",
        lambda x, sizes, axis=0: tuple(np.split(x, np.cumsum(sizes)[:-1], axis)),
        Draw.split,
        [(ShapeError, [_f(5), [2, 2]]), (ShapeError, [_f(5), [6, -1]])],
        tolerance=exact,
    ),
    OpRecord(
        "transpose",
        lambda x, axis0=-2, axis1=-1: np.swapaxes(x, axis0, axis1),
        Draw.transpose,
        [(ShapeError, [_f(3)]), (ShapeError, [_f(2, 3), 0, 2])],
        tolerance=exact,
    ),
    OpRecord(
        "permute",
        lambda x, axes: np.transpose(x, axes),
        Draw.permute,
        [(ShapeError, [_f(2, 3), [0, 0]]), (ShapeError, [_f(2, 3), [0]])],
        tolerance=exact,
    ),
    OpRecord(
        "rope",
        references.rope,
        Draw.rope,
        [
            (ShapeError, [_f(2, 1, 3), _i(2)]),
            (ShapeError, [_f(2, 1, 4), _i(3)]),
            (DTypeError, [_f(2, 1, 4), _f(2)]),
            (InvalidArgumentError, [_f(2, 1, 4), _i(2), 0.0]),
            (ShapeError, [_f(2, 1, 4), _i(2), 1e4, False, _f(4)]),
        ],
        mixes=True,
    ),
    OpRecord(
        "attention",
        references.attention,
        Draw.attention,
        [
            (ShapeError, [_f(1, 3, 2, 4), _f(1, 2, 5, 4), _f(1, 2, 5, 4)]),
            (ShapeError, [_f(1, 2, 2, 4), _f(1, 2, 5, 4), _f(1, 2, 4, 4)]),
            (ShapeError, [_f(1, 2, 2, 4), _f(1, 2, 5, 4), _f(1, 2, 5, 4), _b(2, 4)]),
            (DTypeError, [_f(1, 2, 2, 4), _f(1, 2, 5, 4), _f(1, 2, 5, 4), _f(2, 5)]),
            (ShapeError, [*[_f(1, 2, 5, 4)] * 3, None, False, None, _f(3, 5, 5)]),
        ],
        tolerance=weighted,
        mixes=True,
    ),
    _WriteRecord(
        "write_kv",
        _write_then_probe,
        Draw.write_kv,
        [
            (DTypeError, [_f(2, 4, 2, 8), _f(3, 2, 8), _f(3, 2, 8), *_PAGING]),
            (ShapeError, [_CACHE, _f(3, 1, 8), _f(3, 1, 8), *_PAGING]),
            (ShapeError, [_CACHE, _f(2, 2, 8), _f(2, 2, 8), *_PAGING]),
        ],
        tolerance=weighted,
        mixes=True,
    ),
    OpRecord(
        "paged_attention",
        references.paged_attention,
        Draw.paged_attention,
        [
            (ShapeError, [_f(3, 3, 8), _CACHE, *_PAGING]),
            (ShapeError, [_f(3, 2, 4), _CACHE, *_PAGING]),
            (DTypeError, [_f(3, 2, 8), _CACHE, _f(1, 2), _i(3), _i(3)]),
            (ShapeError, [_f(3, 2, 8), _CACHE, *_PAGING, None, _f(2, 0)]),
        ],
        tolerance=weighted,
        mixes=True,
    ),
    OpRecord("argmax", references.argmax, Draw.argmax, [*_NO_AXIS, (ShapeError, [_f(2, 0)])], ALL),
    OpRecord(
        "top_k",
        references.top_k,
        Draw.top_k,
        [(ShapeError, [_f(3), 4]), (ShapeError, [_f(3), -1]), (DTypeError, [_i(3), 1])],
        tolerance=exact,
    ),
    OpRecord(
        "sample",
        references.sample,
        Draw.sample,
        [
            (ShapeError, [_f(2, 0), 0, 0]),
            (ShapeError, [_f(2, 5), _i(3), 0]),
            (InvalidArgumentError, [_f(2, 5), 0, 0, -1.0]),
            (InvalidArgumentError, [_f(2, 5), 0, 0, 1.0, 0, 1.5]),
            (InvalidArgumentError, [_f(2, 5), 0, 0, 1.0, 0, 1.0, 1.2]),
        ],
        mixes=True,
    ),
)
RECORDS = {record.name: record for record in _RECORDS}
