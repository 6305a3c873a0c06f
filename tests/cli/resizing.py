"""A conformance sample at other sizes and strides. It shares nothing with `treadle.warming`.

The tensors have no memory behind them, so they serve only where kernels do not run.
"""

from math import prod

import numpy as np

from treadle import DataType
from treadle.core.layout import paged, quantized, strided
from treadle.tensors.tensor import Cache, Quantized
from treadle_testkit.conformance.samples import Pages

FLOATS = [dtype for dtype in DataType if dtype.is_float]


def arrays_in(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from arrays_in(item)


class Resizing:
    """Sizes that were equal stay equal, so that most calls are still valid."""

    def __init__(self, backend, random, qtypes):
        self._nothing, self._random, self._qtypes = backend.factory.empty(1), random, qtypes
        self._sizes = {1: 1} if random.random() < 0.7 else {}  # A 1 is often there to broadcast.

    def arguments(self, sample):
        weights = {name: self._weight(sample[name]) for name in sample.keys() & {"weight", "table"}}
        return {name: self._value(value) for name, value in sample.items()} | weights

    def _size(self, old):
        if old not in self._sizes:
            random = self._random
            any_size = int(2 ** random.uniform(0, 13))
            multiple = old * random.choice([2, 3, 4, 5, 6, 7, 32, 256])
            self._sizes[old] = random.choice([old, old, multiple, random.randint(1, 20), any_size])
        return self._sizes[old]

    def _shape(self, old):
        return tuple(map(self._size, old))

    def _value(self, value):
        if isinstance(value, Pages):
            dtype = self._random.choice([DataType.parse(value.keys.dtype), DataType.FLOAT16])
            value_dim = self._size(value.values.shape[-1])
            layout = paged(*self._shape(value.keys.shape), dtype, value_dim)
            return Cache(layout, self._nothing.buffer, self._nothing.address)
        if isinstance(value, np.ndarray):
            return self._tensor(self._shape(value.shape), DataType.parse(value.dtype))
        return [self._value(item) for item in value] if isinstance(value, list) else value

    def _weight(self, array):
        """A checkpoint's weights come in any type."""
        if array is None:
            return None
        if array.ndim > 1 and self._random.random() < 0.5:
            self._sizes[array.shape[-1]] = 256 * self._random.choice([1, 2, 3, 11, 43])
            layout = quantized(self._shape(array.shape), self._random.choice(self._qtypes))
            return Quantized(layout, self._nothing.buffer, self._nothing.address)
        return self._tensor(self._shape(array.shape), self._random.choice(FLOATS))

    def _tensor(self, shape, dtype):
        random, order = self._random, list(range(len(shape)))
        if random.random() < 0.3:
            random.shuffle(order)
        steps = [random.choice([1] * 12 + [-1, 2, 0]) for _ in shape]
        spans = [size * max(1, step) for size, step in zip(shape, steps, strict=True)]
        strides = tuple(
            steps[axis] * prod(spans[inner] for inner in order[order.index(axis) + 1 :])
            for axis in range(len(shape))
        )
        return self._nothing.alias(strided(shape, strides, dtype))
