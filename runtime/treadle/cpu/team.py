"""The threads that run a plan.

The calling thread leads: it walks the stages, and deals each one's chunks out in contiguous
shares. A thread that finishes its share takes from the others', so the leader alone can finish
a plan whose helpers get no processor. Nobody waits except for chunks that are under way.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.core.process import Resident
from treadle.cpu.library import address_of
from treadle.cpu.vector import Pointer, pointer_to, routine
from treadle.cpu.vector.atomics import call, exchange, fetch_add, pause, peek, publish
from treadle.tensors import host

# A plan is int64 cells. Its header is followed by its stages, a stage's by its steps, and a step's
# by its kernel's arguments.
PLAN_TEAM, PLAN_STAGES, PLAN_HEADER = range(3)
STAGE_CHUNKS, STAGE_CELLS, STAGE_HEADER = range(3)
STEP_KERNEL, STEP_FIRST_CHUNK, STEP_END_CHUNK, STEP_CELLS, STEP_HEADER = range(5)
# A job's cells.
CANCELLED, FAULT, FAULT_STAGE = range(3)

# The team's cells. What different threads write lies on different cache lines.
LINE = 16
SIZE, STOPPING, YIELD, SLEEP, WAKE = range(5)
BUSY, FINISHED, SEATS = LINE, 2 * LINE, 3 * LINE
# A seat's cells. Its thread finds all that it needs on the one line that it watches.
LEFT, END, STAGE, OPERANDS, JOB, ASLEEP, BELL = range(7)

EAGER_SPINS = 1000
"""About 25 microseconds. After that a waiting thread offers its processor to others."""
PATIENT_SPINS = 1600
"""Then a few hundred microseconds more before a helper sleeps."""


@routine
def _run_chunk(stage: Pointer, operands: Pointer, job: Pointer, chunk: int, member: int) -> None:
    at = STAGE_HEADER
    while at < stage[STAGE_CELLS] and peek(job + CANCELLED) | peek(job + FAULT) == 0:
        step = stage + at
        if step[STEP_FIRST_CHUNK] <= chunk < step[STEP_END_CHUNK]:
            own_chunk = chunk - step[STEP_FIRST_CHUNK]
            fault = call(step[STEP_KERNEL], step + STEP_HEADER, operands, own_chunk, member)
            if fault != 0:
                publish(job + FAULT, fault)
        at += step[STEP_CELLS]


@routine
def _work(team: Pointer, member: int) -> int:
    """Run chunks until none is left to claim, and say how many that was."""
    finished = 0
    for distance in range(team[SIZE]):
        seat = team + (SEATS + LINE * ((member + distance) % team[SIZE]))
        while peek(seat + LEFT) > 0:
            left = fetch_add(seat + LEFT, -1)
            if left > 0:  # The stage cannot end until this is reported, so the seat holds still.
                stage, job = pointer_to("int64", seat[STAGE]), pointer_to("int64", seat[JOB])
                _run_chunk(
                    stage, pointer_to("int64", seat[OPERANDS]), job, seat[END] - left, member
                )
                finished += 1
    return finished


@routine
def _wait(team: Pointer, spins: int) -> int:
    pause()
    if spins > EAGER_SPINS:
        call(team[YIELD])
    return spins + 1


@routine
def _wake(team: Pointer, seat: Pointer) -> None:
    if peek(seat + ASLEEP) != 0 and exchange(seat + ASLEEP, 0) != 0:
        call(team[WAKE], seat[BELL])


@routine
def _share(team: Pointer, stage: Pointer, operands: Pointer, job: Pointer) -> None:
    chunks, size = stage[STAGE_CHUNKS], team[SIZE]
    publish(team + FINISHED, 0)
    start = 0
    for member in range(size):
        seat, end = team + (SEATS + LINE * member), ((member + 1) * chunks + size - 1) // size
        if end > start:
            seat[END] = end
            publish(seat + STAGE, stage)
            publish(seat + OPERANDS, operands)
            publish(seat + JOB, job)
            publish(seat + LEFT, end - start)
            _wake(team, seat)
        start = end
    others, spins = chunks - _work(team, 0), 0
    while others > 0 and peek(team + FINISHED) < others:
        spins = _wait(team, spins)


def run_plan(job_address: int, plan: Pointer, operands: Pointer) -> int:
    """Run the stages in order. Non-zero if the job's cells say why it stopped early."""
    team, job = pointer_to("int64", plan[PLAN_TEAM]), pointer_to("int64", job_address)
    stage, leading, stopped = plan + PLAN_HEADER, False, 0
    publish(job + FAULT, 0)
    for index in range(plan[PLAN_STAGES]):
        wants_team = stage[STAGE_CHUNKS] > 1 and plan[PLAN_TEAM] != 0
        if wants_team and not leading:
            leading = exchange(team + BUSY, 1) == 0  # If another caller has it, work alone.
        if wants_team and leading:
            _share(team, stage, operands, job)
        else:
            for chunk in range(stage[STAGE_CHUNKS]):
                _run_chunk(stage, operands, job, chunk, 0)
        if peek(job + CANCELLED) | peek(job + FAULT) != 0:
            job[FAULT_STAGE], stopped = index, 1
            break
        stage += stage[STAGE_CELLS]
    if leading:
        publish(team + BUSY, 0)
    return stopped


def help_out(member: int, team: Pointer, _: Pointer) -> None:
    """A helper thread's whole life."""
    seat, spins = team + (SEATS + LINE * member), 0
    while peek(team + STOPPING) == 0:
        if peek(seat + LEFT) > 0:
            finished, spins = _work(team, member), 0
            if finished > 0:
                fetch_add(team + FINISHED, finished)
        elif spins < PATIENT_SPINS:
            spins = _wait(team, spins)
        else:
            exchange(seat + ASLEEP, 1)
            if fetch_add(team + STOPPING, 0) == 0:
                call(team[SLEEP], seat[BELL], 1)
            spins = 0


def dismiss(_: int, team: Pointer, __: Pointer) -> None:
    exchange(team + STOPPING, 1)
    for member in range(1, team[SIZE]):
        _wake(team, team + (SEATS + LINE * member))


def native(fn: Callable[..., Any]) -> Any:
    """One of the three functions above, to be called with its two pointers first."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    return prototype(address_of(fn, None))


def _c_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# Python's own locks are the portable way to sleep, and they do not need the GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield


class Team(Resident):
    """`size - 1` helper threads, and the cells through which a leader reaches them."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        block = host.allocate(8 * (SEATS + LINE * size))
        self.address = block.address
        start = block.address - block.handle.ctypes.data
        self._cells = block.handle[start : start + block.nbytes].view(np.int64)
        self._cells[:] = 0
        self._cells[[SIZE, YIELD, SLEEP]] = size, _c_address(_yield), _c_address(_acquire)
        self._cells[WAKE] = _c_address(ctypes.pythonapi.PyThread_release_lock)
        self._seats = self._cells[SEATS:].reshape(size, LINE)
        self._threads: list[threading.Thread] = []
        self._help_out, self._dismiss = native(help_out), native(dismiss)

    def start(self) -> None:
        for member in range(1, self.size):
            self._seats[member, BELL] = bell = _new_lock()
            _acquire(bell, 0)
            thread = threading.Thread(target=self._serve, args=(member,), daemon=True)
            thread.name = f"treadle-cpu-helper-{member}"
            thread.start()
            self._threads.append(thread)

    def _serve(self, member: int) -> None:
        self._help_out(self.address, None, member)

    def stop(self) -> None:
        """For good. A plan that is running finishes on its leader."""
        self._dismiss(self.address, None, 0)
        while self._threads:
            self._threads.pop().join()

    at_exit = stop

    def after_fork(self) -> None:
        self._cells[BUSY:] = 0
        self._threads = []
        if not self._cells[STOPPING]:
            self.start()

    def __del__(self, free: Any = _free_lock) -> None:
        for bell in filter(None, self._seats[:, BELL].tolist()):
            free(bell)
