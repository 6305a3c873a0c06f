"""Plans laid out for native code: one for an eager op, or many joined for a graph.

Thousands of these are kept, so they hold bytes and arrays, which the garbage collector skips.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from treadle.core.collector import mark_acyclic
from treadle.core.jobs import Job
from treadle.cpu.plan import FAULT_KINDS, Explain, Plan, chunks_of
from treadle.cpu.team import (
    FAULT,
    FAULT_STAGE,
    PLAN_HEADER,
    STAGE_CELLS,
    STEP_HEADER,
    Team,
    native,
    run_plan,
)
from treadle.engine import Launch, Operands, Program
from treadle.tensors import host

_WORTH_THE_GIL = 50_000
"""Letting go of the GIL for fewer nanoseconds than this risks waiting milliseconds for it."""
_STAGE_NANOSECONDS = 100
_ADDRESS = attrgetter("address")
_SMALL_SCRATCH = 4096
"""Up to this many bytes come from the calling thread. The pool would cost as much as a small op."""


class _ThreadScratch(threading.local):
    """A thread runs one plan at a time, and no plan leaves anything in scratch for the next."""

    def __init__(self) -> None:
        self._block = host.allocate(_SMALL_SCRATCH)
        self.address = self._block.address


_thread_scratch = _ThreadScratch()


class Executable:
    """Any number of threads may run one at once."""

    __slots__ = (
        *("_pack", "_run", "_team", "cells", "faults", "held"),
        *("nanoseconds", "pointers", "stages", "uses_thread_scratch"),
    )

    def __init__(
        self,
        team: Team | None,
        stages: int,
        body: bytes,
        pointers: bytes,
        slots: int,
        uses_thread_scratch: bool,
        faults: dict[int, Sequence[Explain]],
        nanoseconds: float,
        held: Any,
    ) -> None:
        """`body` is the stages' cells, and `pointers` says where among them each pointer starts.

        If it `uses_thread_scratch`, that fills the last of the `slots`, in place of an operand.
        `faults` is by stage. `held` keeps alive whatever the cells have the addresses of.
        """
        header = struct.pack("2q", team.address if team and team.size > 1 else 0, stages)
        self.cells, self.pointers, self.stages = header + body, pointers, stages
        self.faults, self.nanoseconds = faults, nanoseconds
        self._team, self.held, self.uses_thread_scratch = team, held, uses_thread_scratch
        self._pack = _packer(slots)
        self._run = _runner(keep_gil=nanoseconds < _WORTH_THE_GIL)

    @classmethod
    def of(cls, plan: Plan, team: Team | None, uses_thread_scratch: bool = False) -> Executable:
        cells, pointers = array("q"), array("q")
        for stage in plan.stages:
            start = len(cells)
            cells.extend((chunks_of(stage), 0))
            for step in stage:
                size = STEP_HEADER + len(step.cells)
                cells.extend((step.kernel, step.chunks.start, step.chunks.stop, size))
                pointers.extend([len(cells) + at for at in step.pointers])
                cells.extend(step.cells)
            cells[start + STAGE_CELLS] = len(cells) - start
        faults = {
            at: step.faults for at, stage in enumerate(plan.stages) for step in stage if step.faults
        }
        slots = plan.scratch_slot + bool(plan.scratch_nbytes)
        laid_out = len(plan.stages), cells.tobytes(), pointers.tobytes(), slots, uses_thread_scratch
        return cls(team, *laid_out, faults, plan.nanoseconds, tuple(plan.constants))

    def run(self, operands: Operands, job: Job) -> None:
        addresses = [0]
        for operand in operands:
            addresses.append(operand.address)  # A comprehension would cost a call.
        if self.uses_thread_scratch:
            addresses.append(_thread_scratch.address)
        if self._run(self.cells, self._pack(*addresses), job.cells):
            job.checkpoint()
            value, which = divmod(job.cells[FAULT] - 1, FAULT_KINDS)
            raise self.faults[job.cells[FAULT_STAGE]][which](value)


def program_of(plan: Plan, team: Team) -> Program:
    is_small = 0 < plan.scratch_nbytes <= _SMALL_SCRATCH
    executable = Executable.of(plan, team, uses_thread_scratch=is_small)
    program = Program(executable.run, 0 if is_small else plan.scratch_nbytes)
    mark_acyclic(executable, program)
    return program


@cache
def _runner(keep_gil: bool) -> Any:
    """`run_plan`, with no declared parameters: checking them takes longer than a small op does."""
    prototype = ctypes.PYFUNCTYPE if keep_gil else ctypes.CFUNCTYPE
    return prototype(ctypes.c_int64)(ctypes.cast(native(run_plan), ctypes.c_void_p).value or 0)


@lru_cache(64)
def _packer(slots: int) -> Any:
    return struct.Struct(f"{slots}q").pack


def linked(launches: Sequence[Launch], team: Team) -> Executable:
    """The launches as one executable, with every address filled in."""
    parts: list[Executable] = []
    addresses: list[int] = []
    first_slots: list[int] = []
    scratch_slots: list[int] = []
    faults: dict[int, Sequence[Explain]] = {}
    stages = 0
    for _, program, operands in launches:
        part = getattr(program.run, "__self__", None)
        assert isinstance(part, Executable)
        parts.append(part)
        first_slots.append(len(addresses))
        addresses += 0, *map(_ADDRESS, operands)
        if part.uses_thread_scratch:
            scratch_slots.append(len(addresses))
            addresses.append(0)
        for stage, explanations in part.faults.items():
            faults[stages + stage] = explanations
        stages += part.stages

    bodies = [part.cells[8 * PLAN_HEADER :] for part in parts]
    cells = np.frombuffer(bytearray().join(bodies), np.int64)
    first_cells = np.cumsum([0, *(len(body) // 8 for body in bodies)])
    owners = np.repeat(np.arange(len(parts)), [len(part.pointers) // 8 for part in parts])
    pointers = np.frombuffer(b"".join(part.pointers for part in parts), np.int64)
    pointers = pointers + first_cells[owners]
    # Each pointer moves to slot 0, from which its offset is its whole address. Those into the
    # thread's scratch move to slot 1.
    new_slots = np.zeros(len(addresses), np.int64)
    new_slots[scratch_slots] = 1
    slots = cells[pointers] + np.array(first_slots, np.int64)[owners]
    cells[pointers + 1] += np.array(addresses, np.int64)[slots]
    cells[pointers] = new_slots[slots]

    nanoseconds = sum(part.nanoseconds for part in parts) + stages * _STAGE_NANOSECONDS
    return Executable(team, stages, cells.tobytes(), b"", 2, True, faults, nanoseconds, set(parts))
