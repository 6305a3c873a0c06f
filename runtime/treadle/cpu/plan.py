"""A plan is a list of native steps. An eager op is a short one, and a graph a long one."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.core.jobs import Job
from treadle.core.layout import dense
from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.library import address_of
from treadle.cpu.team import FAULT, FAULT_STEP, STEP_HEADER, Team, native, run_plan
from treadle.cpu.vector import maximum, minimum, routine
from treadle.cpu.vector.compiler import MEMBER, encode
from treadle.engine import Launch, Operands
from treadle.engine.planning import BasePlan, Ref
from treadle_interfaces import DataType

Explain: TypeAlias = Callable[[int], Exception]

# All in nanoseconds of one thread's work.
_LEAST_CHUNK, _MOST_CHUNK = 1_500, 20_000
_WORTH_THE_GIL = 50_000
"""Letting go of the GIL for less than this risks waiting milliseconds to get it back."""
_CHUNKS_PER_THREAD = 8
_ADDRESS = attrgetter("address")


@routine
def fault(which: int, value: int) -> int:
    """What a kernel returns to stop the plan. `which` picks one of its step's `faults`."""
    clamped: int = maximum(minimum(value, 2**59), -(2**59))
    return clamped * 8 + which + 1


class Own(NamedTuple):
    data: Any
    stride: int
    member: Any


@routine
def mine(scratch: Own) -> Any:
    """The running thread's part."""
    return scratch.data + scratch.member * scratch.stride


class Step(NamedTuple):
    cells: list[int]
    pointers: list[int]
    """Where in `cells` each (slot, offset) pair starts."""
    faults: Sequence[Explain]


class Plan(BasePlan):
    first_slot = 1
    """Slot 0 holds zero, so that an offset from it is a fixed address."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.nanoseconds = 0.0
        self.threads = threads
        self.constants: list[NDArray[Any]] = []
        self.prelude: tuple[Hashable, int] | None = None
        """A name for what the first so many steps leave in scratch, given the first operand."""

    def own_scratch(self, size: int, dtype: DataType = DataType.FLOAT32) -> Own:
        """`size` elements for each thread."""
        stride = aligned(size * dtype.itemsize, 128) // dtype.itemsize
        return Own(self.scratch((self.threads, stride), dtype), stride, MEMBER)

    def constant(self, values: Any, dtype: str) -> Ref:
        array = np.asarray(values, dtype, order="C")
        self.constants.append(array)
        return Ref(0, dense(array.shape, DataType(dtype)), array.ctypes.data)

    def share(self, items: int, nanoseconds_each: float) -> int:
        """How many of these items should make one chunk."""
        work = items * nanoseconds_each
        self.nanoseconds += work
        wanted = work / (self.threads * _CHUNKS_PER_THREAD)
        chunks = int(work / min(max(wanted, _LEAST_CHUNK), _MOST_CHUNK))
        if chunks > self.threads:
            chunks -= chunks % self.threads
        return max(1, ceil_div(items, max(1, chunks)))

    def step(
        self, kernel: Callable[..., Any], chunks: int, *args: Any, faults: Sequence[Explain] = ()
    ) -> None:
        """Add `kernel(chunk, *args)` for each chunk. It is specialized for the args' types."""
        cells, pointers = [0] * STEP_HEADER, list[int]()
        kinds = tuple(encode(arg, cells, pointers) for arg in args)
        cells[:STEP_HEADER] = address_of(kernel, kinds), chunks, len(cells)
        self.steps.append(Step(cells, pointers, faults))

    def over(
        self,
        kernel: Callable[..., Any],
        items: int,
        nanoseconds_each: float,
        *args: Any,
        **how: Any,
    ) -> None:
        """Add a step over `items`. The kernel's first argument after the chunk is a `Split`."""
        each = self.share(items, nanoseconds_each)
        self.step(kernel, ceil_div(items, each), Split(items, each), *args, **how)


class Split(NamedTuple):
    items: int
    each: int


@routine
def part(split: Split, chunk: int) -> range:
    """The items of one chunk."""
    return range(chunk * split.each, minimum((chunk + 1) * split.each, split.items))


class Executable:
    """Steps laid out for native code. Any number of threads may run one at once."""

    def __init__(self, plan: Plan, team: Team | None) -> None:
        self.plan, self._team = plan, team  # The cells hold their addresses.
        cells = [team.address if team and team.size > 1 else 0, len(plan.steps)]
        cells += [cell for step in plan.steps for cell in step.cells]
        self._cells = struct.pack(f"{len(cells)}q", *cells)
        self._table = struct.Struct(f"{plan.scratch_slot + bool(plan.scratch_nbytes)}q").pack
        self._run = native(run_plan, keep_gil=plan.nanoseconds < _WORTH_THE_GIL)

    def __call__(self, operands: Operands, job: Job) -> None:
        table = self._table(0, *map(_ADDRESS, operands))
        if self._run(self._cells, table, job.address):
            code, job.cells[FAULT] = job.cells[FAULT], 0
            job.checkpoint()
            value, which = divmod(code - 1, 8)
            raise self.plan.steps[job.cells[FAULT_STEP]].faults[which](value)


class _Kept(NamedTuple):
    """The last prelude of a graph, while neither its input nor its result has been overwritten."""

    name: Hashable
    source: Any
    scratch: Any


def linked(launches: Sequence[Launch], team: Team) -> Executable:
    """One plan for a whole graph, with every address filled in.

    A prelude is skipped where an earlier launch's result is still in memory, so that the products
    that share an input round it once.
    """
    whole = Plan(team.size)
    kept: _Kept | None = None
    for call, program, operands in launches:
        assert isinstance(program.run, Executable)
        plan, skipped, operands = program.run.plan, 0, list(operands)
        # A prelude's own scratch is left out: it either stands in for the kept one or replaces it.
        written = operands[len(call.inputs) : -1 if plan.prelude else None]
        if kept and any(out.buffer in (kept.source.buffer, kept.scratch.buffer) for out in written):
            kept = None
        if plan.prelude:
            name = plan.prelude[0], operands[0].address, operands[0].layout
            if kept and kept.name == name and kept.scratch.nbytes >= operands[-1].nbytes:
                operands[-1], skipped = kept.scratch, plan.prelude[1]
            kept = _Kept(name, operands[0], operands[-1])
        table = [0, *(operand.address for operand in operands)]
        for step in plan.steps[skipped:]:
            cells = list(step.cells)
            for at in step.pointers:
                cells[at : at + 2] = 0, table[cells[at]] + cells[at + 1]
            whole.steps.append(Step(cells, [], step.faults))
        whole.constants += plan.constants
        whole.nanoseconds += plan.nanoseconds + 100
    return Executable(whole, team)
