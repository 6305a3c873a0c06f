"""Concurrent awaits, joined into batched calls."""

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import anyio
from anyio.abc import TaskGroup

from treadle.core.jobs import refuse_deadlock
from treadle.serving.errors import OverloadedError, require_positive
from treadle.serving.halving import retry_in_halves
from treadle.serving.tasks import background
from treadle_interfaces import InvalidArgumentError, JobCancelledError, NotInitializedError

Item = TypeVar("Item")
Result = TypeVar("Result")

_running_batch = ContextVar[anyio.CancelScope]("treadle_running_batch")
"""Set for `fn`, so that calls from inside the jobs that it starts can be told from others."""


@dataclass(eq=False)
class _Entry:
    item: Any
    deadline: float
    settled: anyio.Event = field(default_factory=anyio.Event)
    """Set once it has a result or an error, or nobody wants either."""
    result: Any = None
    error: Exception | None = None

    def settle(self, result: Any = None, error: Exception | None = None) -> None:
        if not self.settled.is_set():
            self.result, self.error = result, error
            self.settled.set()

    def fail(self, error: Exception) -> None:
        self.settle(error=error)


class Batcher(anyio.AsyncContextManagerMixin, Generic[Item, Result]):
    """Inside `async with`, `await batcher(item)` becomes part of one `await fn(items)`.

    A batch leaves at once if none is running. Otherwise it gathers until it has `max_size` items
    or its first has waited `max_wait` seconds, and at most `concurrency` run together. A batch
    that fails is tried again in halves, so `fn` must be safe to repeat.
    """

    def __init__(
        self,
        fn: Callable[[list[Item]], Awaitable[Iterable[Result]]],
        max_size: int = 32,
        max_wait: float = 0.01,
        max_queued: int = 1024,
        concurrency: int = 2,
    ) -> None:
        require_positive(
            "Batcher", max_size=max_size, max_queued=max_queued, concurrency=concurrency
        )
        if not max_wait >= 0:
            raise InvalidArgumentError(f"Batcher: max_wait must be 0 or more, got {max_wait}")
        self._fn, self._max_size, self._max_wait = fn, max_size, max_wait
        self._max_queued, self._concurrency = max_queued, concurrency
        self._queue: deque[_Entry] = deque()
        self._running: dict[anyio.CancelScope, list[_Entry]] = {}
        self._changed: anyio.Event | None = None
        """Exists while the batcher is open."""

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def __call__(self, item: Item) -> Result:
        """Cancelling withdraws the item. A running batch stops once all its callers have left."""
        return (await self.map([item]))[0]

    async def map(self, items: Sequence[Item]) -> list[Result]:
        """Each item's result, or the first one's error. The queue takes all of them or none."""
        await refuse_deadlock(
            "Batcher", lambda job: job.context.get(_running_batch) in self._running
        )
        if self._changed is None:
            raise NotInitializedError("Batcher: it takes items only inside `async with batcher`")
        if len(items) > self._max_queued:
            raise InvalidArgumentError(
                f"Batcher: got {len(items)} items at once, but takes at most {self._max_queued}"
            )
        if len(self._queue) + len(items) > self._max_queued:
            raise OverloadedError(f"Batcher: {len(self._queue)} items are waiting. Try again later")
        deadline = anyio.current_time() + self._max_wait
        entries = [_Entry(item, deadline) for item in items]
        self._queue += entries
        self._changed.set()
        try:
            for entry in entries:
                await entry.settled.wait()
                if entry.error is not None:
                    raise entry.error
        except BaseException:
            self._withdraw(entries)
            raise
        return [entry.result for entry in entries]

    def _withdraw(self, entries: Iterable[_Entry]) -> None:
        for entry in entries:
            entry.settle()
        self._queue = deque(_unsettled(self._queue))
        for scope, batch in self._running.items():
            if not _unsettled(batch):
                scope.cancel()

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with background() as tasks:
            self._changed = anyio.Event()
            tasks.start_soon(self._dispatch, tasks)
            try:
                yield self
            finally:
                self._changed = None
                for entries in self._queue, *self._running.values():
                    for entry in entries:
                        entry.fail(JobCancelledError("Batcher: it was closed"))
                self._queue.clear()

    def _departure(self) -> float:
        """When the next batch should leave, as things stand."""
        if not self._queue or len(self._running) >= self._concurrency:
            return math.inf
        if not self._running or len(self._queue) >= self._max_size:
            return -math.inf
        return self._queue[0].deadline

    async def _dispatch(self, tasks: TaskGroup) -> None:
        while self._changed is not None:
            while (departure := self._departure()) <= anyio.current_time():
                scope, size = anyio.CancelScope(), min(len(self._queue), self._max_size)
                self._running[scope] = [self._queue.popleft() for _ in range(size)]
                tasks.start_soon(self._run, scope)
            self._changed = changed = anyio.Event()
            with anyio.CancelScope(deadline=departure):
                await changed.wait()

    async def _run(self, scope: anyio.CancelScope) -> None:
        _running_batch.set(scope)
        try:
            with scope:
                await retry_in_halves(self._attempt, self._running[scope], _Entry.fail)
        finally:
            del self._running[scope]
            if self._changed is not None:
                self._changed.set()

    async def _attempt(self, batch: Sequence[_Entry]) -> None:
        if not (batch := _unsettled(batch)):
            return
        results = list(await self._fn([entry.item for entry in batch]))
        if len(results) == len(batch):
            for entry, result in zip(batch, results, strict=True):
                entry.settle(result)
        else:
            mismatch = f"Batcher: fn gave {len(results)} results for {len(batch)} items"
            for entry in batch:
                entry.fail(RuntimeError(mismatch))


def _unsettled(entries: Iterable[_Entry]) -> list[_Entry]:
    return [entry for entry in entries if not entry.settled.is_set()]
