"""Running blocking work, such as a download, so that cancelling its caller ends it."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar, TypeVarTuple

import anyio.to_thread

from treadle import JobCancelledError

T = TypeVar("T")
Args = TypeVarTuple("Args")

TOKENIZING_THREADS = 4
"""For each model. In a burst of requests, more would only keep the GIL from the event loop."""

_abandoned = ContextVar[threading.Event | None]("treadle_abandoned", default=None)


async def in_thread(
    fn: Callable[[*Args], T], *args: *Args, limiter: anyio.CapacityLimiter | None = None
) -> T:
    """Call `fn` off the loop. If cancelled, return at once. `fn` stops at its next checkpoint."""
    abandoned = threading.Event()
    # The thread lets go of `call` and its result only after it has woken the loop. Passing the
    # work through these lists keeps it from holding tensors that the caller has freed.
    work, results = [lambda: fn(*args)], list[T]()

    def call() -> None:
        _abandoned.set(abandoned)
        results.append(work.pop()())

    try:
        await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
        return results.pop()
    finally:
        abandoned.set()


def checkpoint() -> None:
    """Raise if this thread's work is no longer awaited."""
    abandoned = _abandoned.get()
    if abandoned is not None and abandoned.is_set():
        raise JobCancelledError("loading the model was cancelled")
