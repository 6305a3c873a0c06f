"""Running a graph's schedule: its working memory, its linked steps, and its copies in and out."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeAlias

from treadle.backend.dispatch import Dispatcher
from treadle.core.jobs import Job
from treadle.core.layout import dense
from treadle.core.process import Resident
from treadle.engine import Launch
from treadle.graph import Place, Schedule, Step, step_name
from treadle.ops import internal
from treadle.tensors.memory import Buffer
from treadle.tensors.tensor import Tensor

_Linked: TypeAlias = list[Callable[[Job], None] | Step]
"""In order: runs of steps that the engine has joined, and steps whose addresses vary."""


class Workspace(Resident):
    """An arena, as large as its largest graph needs. Graphs that share one take turns."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self.arena: Buffer | None = None
        self.linked: weakref.WeakKeyDictionary[Replay, _Linked] = weakref.WeakKeyDictionary()
        self.after_fork()

    def after_fork(self) -> None:
        self.lock = threading.Lock()

    def reserve(self, nbytes: int) -> None:
        """Growing moves the arena, so each graph is linked again when it next runs."""
        if nbytes > (0 if self.arena is None else self.arena.block.nbytes):
            self.linked.clear()
            self.arena = None
            self.arena = self._dispatcher.pool.lend("graph", nbytes, self._dispatcher, lasting=True)


class Replay:
    def __init__(self, dispatcher: Dispatcher, schedule: Schedule, workspace: Workspace) -> None:
        self.schedule, self._dispatcher, self._workspace = schedule, dispatcher, workspace
        self._operations = sum(len(step.call.op_names()) for step in schedule.steps)
        with workspace.lock, dispatcher.watching():
            self._link()

    def _link(self) -> _Linked:
        self._workspace.reserve(self.schedule.arena_nbytes)
        tensor_at = cache(partial(self._tensor_at, ()))
        linked: _Linked = []
        for is_fixed, steps in groupby(self.schedule.steps, attrgetter("is_fixed")):
            if is_fixed:
                launches = [
                    Launch(
                        call, program, [tensor_at(x) if type(x) is Place else x for x in operands]
                    )
                    for call, program, operands, _ in steps
                ]
                linked.append(self._dispatcher.engine.link(launches))
            else:
                linked += steps
        self._workspace.linked[self] = linked
        return linked

    def _tensor_at(self, own: Sequence[Tensor], source: Any) -> Any:
        """`own` is the caller's tensors: the arguments, then the results."""
        if type(source) is not Place:
            return source
        if not source.is_in_arena:
            return own[~source.start].alias(source.layout, source.offset)
        arena = self._workspace.arena
        assert arena is not None
        address = arena.block.address + source.start + source.offset
        return self._dispatcher.engine.tensor_type(source.layout, arena, address)

    def __call__(self, arguments: Sequence[Tensor], job: Job) -> list[Tensor]:
        """The results, which are new tensors."""
        dispatcher, schedule = self._dispatcher, self.schedule
        # All memory is taken first, so that a replay that runs out has written to no cache.
        results = [
            dispatcher.new_tensor("graph", dense(source.layout.shape, source.layout.dtype))
            for source in schedule.results
        ]
        own = [*map(self._readable_in_place, arguments, schedule.arguments), *results]
        with self._workspace.lock, dispatcher.watching():
            linked = self._workspace.linked.get(self)
            if linked is None:
                linked = self._link()
            for argument, place in zip(arguments, schedule.arguments, strict=True):
                if place.is_in_arena:
                    self._copy(self._tensor_at(own, place), argument)
            dispatcher.engine.begin_replay()
            for each in linked if job.observer is None else schedule.steps:
                if isinstance(each, Step):
                    self._run_step(each, own, job)
                else:
                    each(job)
            dispatcher.completed += self._operations
            for at, source in enumerate(schedule.results, len(arguments)):
                if not (type(source) is Place and source.start == ~at):
                    self._copy(own[at], self._tensor_at(own, source))
        return results

    def _readable_in_place(self, argument: Tensor, place: Place) -> Tensor:
        """The steps were planned for a contiguous argument."""
        if place.is_in_arena or argument.is_contiguous:
            return argument
        copy = self._dispatcher.new_tensor("graph", place.layout)
        self._copy(copy, argument)
        return copy

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._dispatcher.overwrite(target, internal.copy, source, source.dtype)

    def _run_step(self, step: Step, own: Sequence[Tensor], job: Job) -> None:
        job.checkpoint()
        operands = [self._tensor_at(own, source) for source in step.operands]
        if job.observer is None:
            step.program.run(operands, job)
        else:
            with self._dispatcher.observed(step_name(step.call), job):
                step.program.run(operands, job)
