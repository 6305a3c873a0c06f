"""Ops built from other ops, for an engine whose `prepare` declines them.

They need `add sub mul div exp sqrt where matmul sum max concat`, and compute in float32. Each
step is an ordinary op, so graphs, cancelling and the memory limit all work as usual.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partialmethod
from typing import Any, TypeAlias

import numpy as np

from treadle.core.layout import QuantLayout, Shape, strided
from treadle.ops import Op, bind_ops, elementwise, internal
from treadle.ops.elementwise import Elementwise
from treadle.ops.formulas import Primitives, compute
from treadle.ops.rows import LOWEST
from treadle_interfaces import DataType

_Value: TypeAlias = Any
"""A tensor. `TensorLike` lacks the `layout` and `alias` that these steps use."""

_QUERY_BLOCK = 32

# Abramowitz and Stegun 7.1.26, highest power first. It gives erfc to within 1.5e-7.
_ERFC_RATE = 0.3275911
_ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


class Compositions:
    """Each public method is the op of that name, and takes its checked arguments."""

    def __init__(self, apply: Callable[[Op, tuple[Any, ...]], Any]) -> None:
        self._apply, self._ops = apply, bind_ops(apply)

    def _as(self, dtype: DataType, x: _Value) -> _Value:
        return x if x.dtype is dtype else self._apply(internal.copy, (x, dtype))

    def _wide(self, x: _Value) -> _Value:
        if isinstance(x.layout, QuantLayout):
            return x.dequantize()
        return self._as(DataType.FLOAT32, x)

    def _full(self, shape: Shape, value: float, dtype: DataType) -> _Value:
        return self._apply(internal.full, (shape, value, dtype))

    def _at_least(self, x: _Value, floor: float) -> _Value:
        pair = self._ops.stack([x.reshape(x.size), self._full((x.size,), floor, x.dtype)])
        return self._ops.max(pair, 0).reshape(x.shape)

    def _at_most(self, x: _Value, ceiling: float) -> _Value:
        return -self._at_least(self._ops.mul(x, -1), -ceiling)

    def _shifted(self, x: _Value, bias: _Value | None) -> _Value:
        return x if bias is None else x + self._wide(bias)

    def stack(self, tensors: tuple[_Value, ...], axis: int) -> _Value:
        return self._ops.concat([part[(slice(None),) * axis + (None,)] for part in tensors], axis)

    def linear(self, x: _Value, weight: _Value, bias: _Value | None, precise: bool) -> _Value:
        rows = self._wide(x).reshape((math.prod(x.shape[:-1]), x.shape[-1]))
        product = self._shifted(self._ops.matmul(rows, self._wide(weight), True), bias)
        return self._as(x.dtype, product).reshape((*x.shape[:-1], weight.shape[0]))

    def _tanh(self, x: _Value) -> _Value:
        return 1 - 2 / (self._ops.exp(self._ops.mul(x, 2)) + 1)

    def _normal_tail(self, x: _Value) -> _Value:
        t, series = 1 / (1 + x * (_ERFC_RATE / math.sqrt(2))), 0
        for term in _ERFC_TERMS:
            series = (series + term) * t
        return series * self._ops.exp(x * x / -2) / 2

    def _evaluate(self, op: Elementwise, **args: Any) -> _Value:
        """An op's own expression, with each of its primitives built from ops."""
        primitives: Primitives = {
            "add": self._ops.add,
            "mul": self._ops.mul,
            "truediv": self._ops.div,
            "neg": lambda x: self._ops.mul(x, -1),
            "abs": lambda x: self._at_least(x, 0) - self._at_most(x, 0),
            "maximum": self._at_least,
            "minimum": self._at_most,
            "fma": lambda a, b, c: self._ops.mul(a, b) + c,
            "exp": self._ops.exp,
            "tanh": self._tanh,
            "normal_tail": self._normal_tail,
        }
        dtype = next(iter(args.values())).dtype
        wide = {name: x if isinstance(x, str) else self._wide(x) for name, x in args.items()}
        return self._as(dtype, compute(op.expression, primitives, **wide))

    relu = partialmethod(_evaluate, elementwise.relu)
    tanh = partialmethod(_evaluate, elementwise.tanh)
    silu = partialmethod(_evaluate, elementwise.silu)
    silu_mul = partialmethod(_evaluate, elementwise.silu_mul)
    gelu = partialmethod(_evaluate, elementwise.gelu)

    def mean(self, x: _Value, axis: int | None, keepdims: bool) -> _Value:
        count = x.size if axis is None else x.shape[axis]
        return self._as(x.dtype, self._ops.sum(self._wide(x), axis, keepdims) / count)

    def softmax(self, x: _Value, axis: int) -> _Value:
        # The two floors change only a row that is all -inf, which then gives zeros.
        ops, wide = self._ops, self._wide(x)
        weights = ops.exp(wide - self._at_least(ops.max(wide, axis, True), LOWEST))
        return self._as(x.dtype, weights / self._at_least(ops.sum(weights, axis, True), 1))

    def rms_norm(self, x: _Value, weight: _Value, eps: float) -> _Value:
        ops, wide = self._ops, self._wide(x)
        root = ops.sqrt(ops.mean(ops.mul(wide, wide), -1, True) + eps)
        return self._as(x.dtype, wide / root * self._wide(weight))

    def layer_norm(self, x: _Value, weight: _Value, bias: _Value | None, eps: float) -> _Value:
        wide = self._wide(x)
        scaled = self._ops.rms_norm(wide - self._ops.mean(wide, -1, True), weight, eps)
        return self._as(x.dtype, self._shifted(scaled, bias))

    def add_rms_norm(self, x: _Value, residual: _Value, weight: _Value, eps: float) -> _Value:
        total = self._ops.add(x, residual)
        return self._ops.rms_norm(total, weight, eps), total

    def _causal_mask(self, queries: int, keys: int) -> _Value:
        """Every row is a window on one line of flags, so the mask takes linear memory."""
        flags = [self._full((n,), on, DataType.BOOL) for n, on in ((keys, True), (queries, False))]
        layout = strided((queries, keys), (-1, 1), DataType.BOOL)
        return self._ops.concat(flags).alias(layout, queries - 1)

    def _is_not_minus_inf(self, x: _Value) -> _Value:
        """True for NaN too. Scaled this far down, only -inf has an `exp` of 0."""
        return self._as(DataType.BOOL, self._ops.exp(self._ops.mul(x, 1e-37)))

    def _split_infinities(self, x: _Value) -> tuple[_Value, _Value, _Value]:
        """`x` with 0 for what is not finite, 1 where it is inf, and 1 where it is -inf.

        NaN counts as both, since their sum gives it back.
        """
        ops, not_finite = self._ops, self._as(DataType.BOOL, x - x)
        positive, negative = (
            ops.where(not_finite, self._wide(self._is_not_minus_inf(signed)), 0.0)
            for signed in (x, -x)
        )
        return ops.where(not_finite, 0.0, x), positive, negative

    def _mix_visible(
        self, scores: _Value, finite: _Value, positive: _Value, negative: _Value
    ) -> _Value:
        """`softmax(scores) @ values`, where a score of -inf hides even a value that is not finite.

        A plain product would give `0 * inf`, which is NaN. So the finite values are mixed alone,
        and each infinity is then added for the queries that see one.
        """
        ops, visible = self._ops, self._wide(self._is_not_minus_inf(scores))
        mixed = ops.matmul(ops.softmax(scores), finite)
        for flags, infinity in (positive, math.inf), (negative, -math.inf):
            sees_one = self._as(DataType.BOOL, ops.matmul(visible, flags))
            mixed = ops.where(sees_one, mixed + infinity, mixed)
        return mixed

    def attention(
        self,
        q: _Value,
        k: _Value,
        v: _Value,
        mask: _Value | None,
        causal: bool,
        scale: float,
        bias: _Value | None,
    ) -> _Value:
        ops, (batch, heads, queries, dim), (_, kv_heads, keys, _) = self._ops, q.shape, k.shape
        masks: list[_Value] = [] if mask is None else [mask]
        masks += [self._causal_mask(queries, keys)] if causal else []
        masks += [] if bias is None else [self._is_not_minus_inf(self._wide(bias))]
        bias, *masks = (
            None if each is None else each.alias(each.layout.broadcast((*q.shape[:3], keys)))
            for each in (bias, *masks)
        )
        k, v, blocks = self._wide(k), self._wide(v), []
        split_values = self._split_infinities(v) if masks else None
        for start in range(0, queries, _QUERY_BLOCK):
            rows = np.s_[:, :, start : start + _QUERY_BLOCK]
            block = ops.mul(self._wide(q[rows]), scale)
            # The heads of a group become more queries for their one kv head.
            apart, grouped = block.shape[:3], (batch, kv_heads, heads // kv_heads * block.shape[2])
            scores = ops.matmul(block.reshape((*grouped, dim)), k, True).reshape((*apart, keys))
            scores = self._shifted(scores, None if bias is None else bias[rows])
            for each in masks:
                scores = ops.where(each[rows], scores, -math.inf)
            scores = scores.reshape((*grouped, keys))
            if split_values is None:
                mixed = ops.matmul(ops.softmax(scores), v)
            else:
                mixed = self._mix_visible(scores, *split_values)
            blocks.append(mixed.reshape(block.shape))
        return self._as(q.dtype, ops.concat(blocks, 2))


COMPOSED = frozenset(name for name in vars(Compositions) if not name.startswith("_"))
VIEWS = frozenset({"split", "transpose", "permute"})
"""With `COMPOSED`, the ops that an engine may claim without implementing them."""
