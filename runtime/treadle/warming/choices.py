"""The decisions that make up one call: its sizes, dtypes, strides and settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import TypeVar

from treadle.core.layout import Layout, dense, indexed
from treadle_interfaces import DataType, QuantType

T = TypeVar("T")

SIZES = (*range(1, 17), 24, 32, 48, 64, 96, 128, 256, 512, 1024, 4096, 16384, 65536)
"""Every size that a tile of registers may have, and then ever larger steps."""

_FLOATS = tuple(dtype for dtype in DataType if dtype.is_float)
_INDICES = DataType.INT64, DataType.INT32


@dataclass(frozen=True)
class Types:
    """What to compile for. Every model also has indices and masks, so they need not be named."""

    dtypes: tuple[DataType, ...] = (DataType.FLOAT32,)
    qtypes: tuple[QuantType, ...] = ()


class Choices:
    """Answers a family's questions, and notes them so that a search can change one answer.

    The first answers are `given`, as positions among the options. The rest are drawn from `random`,
    or without it are each the first option, which should be the most usual one.
    """

    def __init__(
        self, types: Types, given: Sequence[int] = (), random: Random | None = None
    ) -> None:
        self.types, self._given, self._random = types, given, random
        self.answers: list[int] = []
        self.option_counts: list[int] = []

    def one_of(self, *options: T) -> T:
        asked = len(self.answers)
        if asked < len(self._given):
            answer = self._given[asked] % len(options)
        else:
            answer = self._random.randrange(len(options)) if self._random else 0
        self.answers.append(answer)
        self.option_counts.append(len(options))
        return options[answer]

    def flag(self) -> bool:
        return self.one_of(False, True)

    def optional(self, value: T) -> T | None:
        return self.one_of(None, value)

    def size(self, usual: int = 64, most: int = SIZES[-1]) -> int:
        return self.one_of(*_sizes(usual, most))

    def float_type(self, *also: DataType) -> DataType:
        """Of activations."""
        named = [dtype for dtype in self.types.dtypes if dtype.is_float] or [DataType.FLOAT32]
        return self.one_of(*dict.fromkeys([*named, *also]))

    def weight_type(self) -> DataType:
        """A checkpoint may hold any float type, whatever the activations are."""
        return self.float_type(*_FLOATS)

    def index_type(self) -> DataType:
        named = (dtype for dtype in self.types.dtypes if dtype.is_integer)
        return self.one_of(*dict.fromkeys([*_INDICES, *named]))

    def any_type(self, usual: DataType | None = None) -> DataType:
        """Of activations, indices or masks."""
        first = [usual] if usual else []
        return self.one_of(*dict.fromkeys([*first, *self.types.dtypes, *_INDICES, DataType.BOOL]))

    def tensor(self, dtype: DataType, *shape: int) -> Layout:
        """Contiguous, transposed, with gaps between its elements, or one element repeated."""
        return self.one_of(_contiguous, _transposed, _spaced, _repeated)(dense(shape, dtype))

    def indices(self, *shape: int) -> Layout:
        return self.tensor(self.index_type(), *shape)


@cache
def _sizes(usual: int, most: int) -> tuple[int, ...]:
    return tuple(dict.fromkeys([usual, *(size for size in SIZES if size <= most), 0]))


def _contiguous(layout: Layout) -> Layout:
    return layout


def _transposed(layout: Layout) -> Layout:
    if layout.ndim < 2:
        return layout
    swapped = [*range(layout.ndim - 2), layout.ndim - 1, layout.ndim - 2]
    return dense(layout.permuted(swapped).shape, layout.dtype).permuted(swapped)


def _spaced(layout: Layout) -> Layout:
    every_other, _ = indexed(dense((*layout.shape, 2), layout.dtype), (..., 0))
    return every_other


def _repeated(layout: Layout) -> Layout:
    return dense((), layout.dtype).broadcast(layout.shape)
