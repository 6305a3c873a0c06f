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

    def call() -> T:
        _abandoned.set(abandoned)
        return fn(*args)

    try:
        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
    finally:
        abandoned.set()


def checkpoint() -> None:
    """Raise if this thread's work is no longer awaited."""
    abandoned = _abandoned.get()
    if abandoned is not None and abandoned.is_set():
        raise JobCancelledError("loading the model was cancelled")
