"""Random functions of tensors, to compare a graph's replay with the same calls made eagerly."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle_interfaces import ComputeBackend, DataType, QuantType, TensorLike

WIDTH, TABLE_ROWS = 64, 11
_PAGE_SIZE, _HEADS = 16, 2


class RandomFunction:
    """Calls the same ops each time. Its values are `[rows, WIDTH]`, and it reuses them freely.

    It has views, casts, constants, repeated and dead calls, products, cache writes, and a lookup
    that faults on a bad id. Unless `exact`, it leaves out steps that magnify a rounding error.
    """

    def __init__(self, backend: ComputeBackend, seed: int, rows: int, exact: bool) -> None:
        self._backend, self._seed, self._rows = backend, seed, rows
        self._ops, make, can = backend.ops, backend.factory, backend.capabilities()
        self._dtypes = [x for x in ("float16", "bfloat16") if DataType(x) in can.supported_dtypes]
        self._vector = make.uniform(WIDTH, 0.5, 1.5, seed=seed)
        self._table = make.normal((TABLE_ROWS, WIDTH), seed=seed)
        matrices = np.random.default_rng(seed).normal(0, WIDTH**-0.5, (4, WIDTH, WIDTH))
        quantize = "q8_0" if QuantType.Q8_0 in can.supported_quant_types else None
        self._weights: list[Any] = [
            backend.weights.put(f"w{at}", matrix, quantize if at else None, replace=True)
            for at, matrix in enumerate(matrices)
        ]
        self._steps: list[Callable[[TensorLike], TensorLike]] = [
            *[self._unary, self._binary, self._product] * 3,
            *(self._view, self._norm, self._residual_block, self._constant, self._repeat),
        ]
        if exact:
            self._steps += self._cast, self._cast, self._choice
        if can.supports_paged_attention:
            self._steps.append(self._attend)
            pages = rows // _PAGE_SIZE + 1
            self._cache_shape = pages, _PAGE_SIZE, _HEADS, WIDTH // _HEADS
            places = np.arange(pages)[None], np.zeros(rows), np.arange(rows)
            self._places: Any = [make.from_numpy(each, "int32") for each in places]
        self.new_cache()

    def new_cache(self) -> None:
        if self._backend.capabilities().supports_paged_attention:
            self._cache = self._backend.factory.kv_cache(*self._cache_shape)

    def arguments(self, seed: int, last_id: int = 0) -> list[TensorLike]:
        make = self._backend.factory
        ids = np.random.default_rng(seed).integers(TABLE_ROWS, size=self._rows)
        ids[-1] = last_id
        x, wide = (make.normal((self._rows, n * WIDTH), seed=seed + n) for n in (1, 2))
        return [x, wide[:, ::2], make.from_numpy(ids, "int32")]

    def __call__(self, x: TensorLike, y: TensorLike, ids: TensorLike) -> Sequence[TensorLike]:
        self._random = random.Random(self._seed)
        self._values = [self._ops.embedding(self._table, ids), x, y]
        for _ in range(self._random.randint(8, 24)):
            self._values.append(self._random.choice(self._steps)(self._recent()))
        last = self._values[-1]
        results = [last, self._any(), self._any()[::2, 1:], last.reshape(-1)]
        del self._values
        return results[: self._random.randint(1, len(results))]

    def _recent(self) -> TensorLike:
        return self._random.choice(self._values[-2:])

    def _any(self) -> TensorLike:
        return self._random.choice(self._values)

    def _unary(self, x: TensorLike) -> TensorLike:
        ops = self._ops
        functions: list[Callable[[TensorLike], TensorLike]] = [ops.tanh, ops.silu, ops.gelu]
        return self._random.choice(functions)(x)

    def _binary(self, x: TensorLike) -> TensorLike:
        other = self._any()
        operand = self._random.choice([other, other, other[:, :1], self._vector, 0.75])
        functions: list[Callable[..., TensorLike]] = [self._ops.add, self._ops.sub, self._scaled]
        return self._random.choice(functions)(x, operand)

    def _scaled(self, x: TensorLike, by: TensorLike | float) -> TensorLike:
        return self._ops.tanh(x) * by

    def _linear(self, x: TensorLike) -> TensorLike:
        bias = self._random.choice([None, None, self._vector])
        return self._ops.linear(x, self._random.choice(self._weights), bias)

    def _product(self, x: TensorLike) -> TensorLike:
        first = self._linear(x)
        return self._ops.silu(first) * self._linear(x) if self._random.random() < 0.4 else first

    def _norm(self, x: TensorLike) -> TensorLike:
        norms: list[Callable[..., TensorLike]] = [self._ops.rms_norm, self._ops.layer_norm]
        return self._random.choice(norms)(x, self._vector)

    def _residual_block(self, x: TensorLike) -> TensorLike:
        total = x + self._any()
        self._values.append(total)
        return self._product(self._norm(total))

    def _view(self, x: TensorLike) -> TensorLike:
        ops = self._ops
        views: list[Callable[[], TensorLike]] = [
            lambda: x[::-1],
            lambda: ops.transpose(ops.transpose(x) * 2),
            lambda: ops.transpose(x).reshape(x.shape),
            lambda: ops.concat(ops.split(x, [24, WIDTH - 24], 1)[::-1], 1),
            lambda: (x.reshape(-1, 8) + 1).reshape(x.shape),
        ]
        return self._random.choice(views)()

    def _constant(self, x: TensorLike) -> TensorLike:
        make = self._backend.factory
        return x + self._ops.tanh(make.from_numpy(np.linspace(-1, 1, WIDTH)) * make.full((), 3))

    def _repeat(self, x: TensorLike) -> TensorLike:
        return self._ops.tanh(x) * self._ops.tanh(x)

    def _cast(self, x: TensorLike) -> TensorLike:
        narrow = (x * 40).to_dtype(self._random.choice([*self._dtypes, "int32", "uint8"]))
        if narrow.dtype.is_float and self._random.random() < 0.5:
            narrow = self._product(self._norm(narrow + narrow))
        return (narrow * 3 + narrow).to_dtype("float32") / 100

    def _choice(self, x: TensorLike) -> TensorLike:
        return self._ops.where(x.to_dtype("int32").to_dtype("bool"), x, self._any())

    def _attend(self, x: TensorLike) -> TensorLike:
        """The same call before and after a write, which must not be taken for a repeat."""
        ops, heads = self._ops, x.reshape(self._rows, _HEADS, -1)
        before = ops.paged_attention(heads, self._cache, *self._places)
        ops.write_kv(self._cache, heads, self._any().reshape(heads.shape), *self._places)
        return (ops.paged_attention(heads, self._cache, *self._places) + before).reshape(x.shape)
