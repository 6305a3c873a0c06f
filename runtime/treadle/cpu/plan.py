"""A plan: the native work for one call, before any address is known.

A step is a kernel and its arguments. It is cut into chunks, which any thread may run. A stage is
steps that share one wait: all of its chunks end before the next stage begins.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.core.layout import dense
from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.library import address_of
from treadle.cpu.vector import maximum, minimum, routine
from treadle.cpu.vector.compiler import MEMBER, Kinds, encode
from treadle.engine.planning import BasePlan, Ref
from treadle_interfaces import DataType

Explain: TypeAlias = Callable[[int], Exception]
"""Makes the error for the value that a kernel found at fault."""

FAULT_KINDS = 8
"""The most kinds of fault that one step can report."""

_LEAST_CHUNK, _MOST_CHUNK = 1_500, 20_000
"""In nanoseconds of one thread's work."""
_CHUNKS_PER_THREAD = 8


@routine
def fault(which: int, value: int) -> int:
    """What a kernel returns to stop the plan. `which` picks one of its step's `faults`."""
    clamped: int = maximum(minimum(value, 2**59), -(2**59))
    return clamped * FAULT_KINDS + which + 1


class Own(NamedTuple):
    """Scratch with a part for each thread."""

    data: Any
    stride: int
    member: Any


@routine
def mine(scratch: Own) -> Any:
    """The running thread's part."""
    return scratch.data + scratch.member * scratch.stride


class Split(NamedTuple):
    """How a step's items are dealt into chunks."""

    items: int
    each: int


@routine
def part(split: Split, chunk: int) -> range:
    """The items of one chunk."""
    return range(chunk * split.each, minimum((chunk + 1) * split.each, split.items))


@dataclass(slots=True)
class Step:
    kernel: int
    """Its address."""
    cells: list[int]
    """Its arguments, as `encode` gives them."""
    pointers: list[int]
    """Where in `cells` each pointer starts. A pointer is an operand's slot, then an offset."""
    chunks: range
    """Which of its stage's chunks it takes part in."""
    faults: Sequence[Explain]
    nanoseconds: float = 0

    @property
    def split(self) -> Split:
        """For a step that `Plan.over` made, whose first argument this is."""
        return Split(*self.cells[: len(Split._fields)])

    def resplit(self, each: int) -> Step:
        split = self.split._replace(each=each)
        cells = [*split, *self.cells[len(split) :]]
        return replace(self, cells=cells, chunks=range(ceil_div(split.items, each)))


Stage: TypeAlias = list[Step]


class Plan(BasePlan):
    first_slot = 1
    """Slot 0 holds zero, so that an offset from it is a fixed address."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.threads = threads
        self.stages: list[Stage] = []
        self.nanoseconds = 0.0
        """An estimate of all its work, on one thread."""
        self.constants: list[NDArray[Any]] = []
        self.shared: dict[Hashable, Any] = {}
        """What one part of a fused call has left in scratch for the others."""

    def own_scratch(self, size: int, dtype: DataType = DataType.FLOAT32) -> Own:
        """`size` elements for each thread."""
        stride = aligned(size * dtype.itemsize, 128) // dtype.itemsize
        return Own(self.scratch((self.threads, stride), dtype), stride, MEMBER)

    def constant(self, values: Any, dtype: str) -> Ref:
        array = np.asarray(values, dtype, order="C")
        self.constants.append(array)
        return Ref(0, dense(array.shape, DataType(dtype)), array.__array_interface__["data"][0])

    def share(self, items: int, nanoseconds_each: float) -> int:
        """Count these items as work, and say how many should make one chunk."""
        self.nanoseconds += items * nanoseconds_each
        return self._chunk_size(items, items * nanoseconds_each)

    def _chunk_size(self, items: int, nanoseconds: float) -> int:
        even_share = nanoseconds / (self.threads * _CHUNKS_PER_THREAD)
        chunks = int(nanoseconds / min(max(even_share, _LEAST_CHUNK), _MOST_CHUNK))
        if chunks > self.threads:
            chunks -= chunks % self.threads
        return max(1, ceil_div(items, max(1, chunks)))

    def address_of(self, kernel: Callable[..., Any], kinds: Kinds) -> int:
        """Compiles the kernel if need be."""
        return address_of(kernel, kinds)

    def step(
        self, kernel: Callable[..., Any], chunks: int, *args: Any, faults: Sequence[Explain] = ()
    ) -> Step:
        """Add a stage of `kernel(chunk, *args)`. The kernel is specialized for the args' types."""
        cells: list[int] = []
        pointers: list[int] = []
        kinds = tuple([encode(arg, cells, pointers) for arg in args])
        step = Step(self.address_of(kernel, kinds), cells, pointers, range(chunks), faults)
        self.stages.append([step])
        return step

    def over(
        self,
        kernel: Callable[..., Any],
        items: int,
        nanoseconds_each: float,
        *args: Any,
        faults: Sequence[Explain] = (),
    ) -> None:
        """Add a stage over `items`. The kernel's first argument after the chunk is a `Split`."""
        split = Split(items, self.share(items, nanoseconds_each))
        step = self.step(kernel, ceil_div(items, split.each), split, *args, faults=faults)
        step.nanoseconds = items * nanoseconds_each

    def add_in_turn(self, steps: Sequence[Step], items_per_unit: Sequence[int]) -> None:
        """Add a stage in which a chunk runs each step in turn, while its data is in the cache.

        The steps cover the same units of work. Within one unit, each may read what those before
        it wrote.
        """
        units = ceil_div(steps[0].split.items, items_per_unit[0])
        each = self._chunk_size(units, sum(step.nanoseconds for step in steps))
        self.stages.append(
            [step.resplit(each * items) for step, items in zip(steps, items_per_unit, strict=True)]
        )

    @contextmanager
    def in_any_order(self) -> Iterator[None]:
        first, before = len(self.stages), self.nanoseconds
        yield
        if self.nanoseconds - before > self.threads * _LEAST_CHUNK:  # It is worth the threads.
            added = self.stages[first:]
            del self.stages[first:]
            self.add_side_by_side(added)

    def add_side_by_side(self, stages: Sequence[Stage]) -> None:
        """Add stages that do not depend on each other as one."""
        joined: Stage = []
        for stage in stages:
            first = chunks_of(joined)
            for step in stage:
                moved = range(first + step.chunks.start, first + step.chunks.stop)
                joined.append(replace(step, chunks=moved))
        self.stages.append(joined)


def chunks_of(stage: Stage) -> int:
    return stage[-1].chunks.stop if stage else 0
