"""Jobs from many callers, placed on several workers."""

import logging
import time
from bisect import insort
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, Self, TypeVar, TypeVarTuple

import anyio

from treadle.backend import Backend
from treadle.backend.lifecycle import check_function
from treadle.core.jobs import Request, refuse_deadlock
from treadle.serving.arguments import describe
from treadle.serving.errors import NothingFitsError, OverloadedError, require_positive
from treadle.serving.placement import Needs, place
from treadle.serving.statistics import Statistics
from treadle.serving.workers import LocalWorker, NotStartedError, Worker
from treadle_interfaces import (
    BackendRequirements,
    ComputeBackend,
    DeviceLostError,
    InvalidArgumentError,
    JobCancelledError,
    NotInitializedError,
)

T = TypeVar("T")
Args = TypeVarTuple("Args")

_log = logging.getLogger("treadle.serving")

_PLACES_PER_PRIORITY = 16


@dataclass(eq=False)
class _Job:
    needs: Needs
    rank: int
    """Its place in order of arrival, moved forward by its priority."""
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    admitted: bool = False
    """A job that moves or is retried had its turn, so a full queue does not refuse it."""
    decided: anyio.Event | None = None
    """Set once a waiting job has its `worker` or its `refusal`."""
    worker: Worker | None = None
    refusal: NothingFitsError | None = None


_executing = ContextVar[_Job]("treadle_scheduled_job")
"""Set while a worker has a job, so that calls from inside the job can be told from others."""


class Scheduler:
    """Runs each job on a worker that suits it. It belongs to one event loop.

    Jobs wait in one queue, and get a worker only once it is free for them, so none is stranded
    behind a worker that fails. Whoever made the backends initializes them and shuts them down.
    """

    def __init__(self, workers: Iterable[ComputeBackend | Worker], max_queued: int = 256) -> None:
        self.workers = tuple(
            each if isinstance(each, Worker) else LocalWorker(each, f"{each.name}-{at}")
            for at, each in enumerate(workers)
        )
        require_positive("Scheduler", workers=len(self.workers), max_queued=max_queued)
        if len(set(names := [worker.name for worker in self.workers])) < len(names):
            raise InvalidArgumentError(f"Scheduler: workers need distinct names, got {names}")
        self.statistics = Statistics()
        self._max_queued, self._arrivals = max_queued, count()
        self._queue: list[_Job] = []
        self._jobs: set[_Job] = set()
        self._taken: set[Worker] = set()
        self._drained: anyio.Event | None = None
        """Exists from the start of `shutdown`."""
        for worker in self.workers:
            worker.listeners.append(self._review)

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def run(
        self,
        fn: Callable[[ComputeBackend, *Args], T],
        /,
        *args: *Args,
        requirements: BackendRequirements | None = None,
        weights: Iterable[str] = (),
        priority: int = 0,
        retries: int = 0,
    ) -> T:
        """Await `fn(backend, *args)`, with the tensors among `args` moved to that backend.

        The backend meets `requirements` and holds `weights`, and can hold the arguments if any
        such backend can. Each step of `priority` passes up to 16 earlier arrivals. `retries` says
        that the job is safe to repeat, and how often, if its worker is lost while it runs.
        Cancelling stops it, as it does in `backend.run`.
        """
        check_function("run", fn)
        if not isinstance(requirements, BackendRequirements | None):
            raise InvalidArgumentError(f"run: expected BackendRequirements, got {requirements!r}")
        await refuse_deadlock("run", self._is_own_job)
        if self._drained is not None:
            raise NotInitializedError("run: the scheduler has been shut down")
        names = (weights,) if isinstance(weights, str) else tuple(weights)
        rank = next(self._arrivals) - priority * _PLACES_PER_PRIORITY
        arguments = describe(args) if len(self.workers) > 1 else ()
        job = _Job(Needs(requirements, names, arguments), rank)
        self._jobs.add(job)
        try:
            with job.scope:
                result: T = await self._run_with_retries(job, fn, args, retries)
                return result
            raise JobCancelledError("run: the scheduler was shut down before the job finished")
        except Exception as error:
            self.statistics.errors[type(error).__name__] += 1
            raise
        finally:
            self._jobs.remove(job)
            self._note_if_drained()

    def _is_own_job(self, request: Request) -> bool:
        """Whether the scheduler started it, or it holds up the scheduler's only backend."""
        if request.context.get(_executing) in self._jobs:
            return True
        worker, *others = self.workers
        backend = worker.backend if isinstance(worker, LocalWorker) and not others else None
        return isinstance(backend, Backend) and backend.is_running(request)

    async def _run_with_retries(
        self, job: _Job, fn: Callable[..., Any], args: tuple[Any, ...], retries: int
    ) -> Any:
        while True:
            try:
                return await self._attempt(job, fn, args)
            except NotStartedError:
                _log.info("A worker turned unready, so its waiting job moves")
            except DeviceLostError as error:
                _log.warning("A job lost its worker, with %d retries left: %r", retries, error)
                if retries < 1:
                    raise
                retries -= 1

    async def _attempt(self, job: _Job, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        arrived = time.perf_counter()
        try:
            worker = await self._claim(job)
            started = time.perf_counter()
            self.statistics.waiting.add(started - arrived)
            _log.debug("Running %r on %r", fn, worker.name)
            token = _executing.set(job)
            try:
                return await worker.execute(fn, args)
            finally:
                _executing.reset(token)
                self.statistics.running.add(time.perf_counter() - started)
        finally:
            self._release(job)

    async def _claim(self, job: _Job) -> Worker:
        # No queued job fits a free worker, so a newcomer that finds one jumps no queue.
        if not self._assign(job):
            if not job.admitted and len(self._queue) >= self._max_queued:
                raise OverloadedError(f"run: {len(self._queue)} jobs are waiting. Try again later")
            job.decided = anyio.Event()
            insort(self._queue, job, key=attrgetter("rank"))
            await job.decided.wait()
        job.admitted = True
        if job.refusal is not None:
            raise job.refusal
        assert job.worker is not None
        return job.worker

    def _assign(self, job: _Job) -> bool:
        """Give the job a worker or a refusal, and say whether it got either."""
        try:
            job.worker = place(job.needs, self.workers, self._taken)
        except NothingFitsError as refusal:
            job.refusal = refusal
            return True
        if job.worker is not None:
            self._taken.add(job.worker)
        return job.worker is not None

    def _release(self, job: _Job) -> None:
        if job.worker is not None:
            self._taken.remove(job.worker)
            job.worker = None
            self._review()
        elif job in self._queue:
            self._queue.remove(job)

    def _review(self) -> None:
        """Go down the queue while any worker is not taken."""
        undecided: list[Needs] = []
        for job in list(self._queue):
            if len(self._taken) == len(self.workers):
                return
            if job.needs in undecided:
                continue
            if self._assign(job):
                assert job.decided is not None
                self._queue.remove(job)
                job.decided.set()
            else:
                undecided.append(job.needs)

    def _note_if_drained(self) -> None:
        if self._drained is not None and not self._jobs:
            self._drained.set()

    async def shutdown(self, grace: float = 30) -> None:
        """Refuse new jobs, give the others `grace` seconds, and then cancel what is left.

        Cancelling this cuts the grace short. Either way, no job is running once it returns.
        """
        with anyio.CancelScope(shield=True):
            await refuse_deadlock("shutdown", self._is_own_job)
        if self._drained is None:
            self._drained = anyio.Event()
        self._note_if_drained()
        try:
            with anyio.move_on_after(grace):
                await self._drained.wait()
        finally:
            if self._jobs:
                _log.warning("Shutting down, so %d jobs are cancelled", len(self._jobs))
            for job in self._jobs:
                job.scope.cancel()
            with anyio.CancelScope(shield=True):
                await self._drained.wait()
            for worker in self.workers:
                if self._review in worker.listeners:
                    worker.listeners.remove(self._review)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.shutdown()
