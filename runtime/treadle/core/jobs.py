"""Blocking work on a thread of its own, awaited and cancelled from asyncio or trio."""

from __future__ import annotations

import contextvars
import ctypes
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from treadle.core.process import Resident
from treadle_interfaces import DeadlockError, JobAbortedError, JobCancelledError

T = TypeVar("T")

_EXIT_GRACE_SECONDS = 10
_BLOCKED_SECONDS = 1.0
"""A job whose thread stands still for this long is taken to be waiting for the task it started."""
_POLL_SECONDS = 0.01


class Job:
    """What a thread is working on. A thread that calls ops directly has a job that never ends."""

    def __init__(self) -> None:
        self.cancelled = False
        self.recorder: Any = None
        """Takes the ops in place of the device, while the job captures a graph."""
        self.observer: Callable[[str, float], None] | None = None
        """Is told each op's name and seconds, while the job is profiled."""
        self.deferred_checks: set[Callable[[], None]] | None = None
        """Within `deferred_checks`: for each device, what raises the faults that it has met."""
        self.cells = (ctypes.c_int64 * 4)()
        """For native code: the cancel flag, then room to report a fault."""

    def cancel(self) -> None:
        self.cancelled = True
        self.cells[0] = 1

    def checkpoint(self) -> None:
        if self.cancelled:
            raise JobCancelledError("the job was cancelled, or its backend was shut down")


class _Current(threading.local):
    def __init__(self) -> None:
        self.job = Job()


current = _Current()


@contextmanager
def deferred_checks() -> Iterator[None]:
    """Let this thread queue ops on a GPU without ever waiting for it. Do not await within.

    An index out of range then raises at the next host read from that backend, or as the block
    ends, in place of at its own call. A cancel waits for all that has been queued.
    """
    job = current.job
    if job.deferred_checks is not None:
        yield
        return
    job.deferred_checks = set()
    with ExitStack() as stack:  # Each check runs, even if another raises.
        try:
            yield
        finally:
            checks, job.deferred_checks = job.deferred_checks, None
            for check in checks:
                stack.callback(check)


class Request(Job):
    """A job and the task that awaits it."""

    def __init__(self, fn: Callable[[], Any], cancellable: bool) -> None:
        super().__init__()
        self.fn: Callable[[], Any] | None = fn
        self.cancellable = cancellable
        self.context = contextvars.copy_context()
        self.result: Any = None
        self.error: BaseException | None = None
        self.thread_id: int | None = None
        """Set while it runs."""
        self.ending_thread: threading.Thread | None = None
        self.done = anyio.Event()
        # AnyIO's own way back into the loop would make the job's thread wait for the loop.
        loop: Any = anyio.lowlevel.current_token().native_token
        self._soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    def execute(self) -> None:
        self.thread_id = threading.get_ident()
        try:
            self.result = self.context.run(self._call)
        except Exception as error:
            _release_frames(error)
            self.error = error
        except BaseException as error:
            _release_frames(error)
            self.error = aborted("the job", error)
        self.thread_id = None

    def _call(self) -> Any:
        fn, self.fn = self.fn, None
        assert fn is not None
        self.checkpoint()
        still_running = [job for job in _enclosing.get() if job.thread_id is not None]
        token = _enclosing.set((*still_running, self))
        try:
            return fn()
        finally:
            _enclosing.reset(token)  # Or the request and its context would hold each other.

    def announce(self) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._soon(self.done.set)

    def outcome(self) -> Any:
        if self.ending_thread is not None:
            self.ending_thread.join()
        try:
            if self.error is not None:
                raise self.error
            return self.result
        finally:
            self.result = self.error = None


_enclosing = contextvars.ContextVar[tuple[Request, ...]]("treadle_enclosing_jobs", default=())
"""The jobs that led to the present code. Tasks and jobs that a job starts inherit this."""


async def refuse_deadlock(what: str, is_in_the_way: Callable[[Request], bool]) -> None:
    """Raise `DeadlockError` if the caller comes from a job that it must wait for, and vice versa.

    A task that a job merely started is held here until that job has ended.
    """
    for job in _enclosing.get():
        if is_in_the_way(job) and await _waits_for_caller(job):
            raise DeadlockError(
                f"{what}: this call comes from inside a job or a progress callback, and cannot "
                "start until that has returned. Call ops and functions directly there, or await "
                "this afterwards"
            )


async def _waits_for_caller(job: Request) -> bool:
    """Python cannot tell what a thread waits for, so watch whether the job ends or stands still."""
    if job.thread_id == threading.get_ident():
        return True
    last_position, last_moved = None, anyio.current_time()
    while (position := _position(job)) is not None:
        if position != last_position:
            last_position, last_moved = position, anyio.current_time()
        elif anyio.current_time() - last_moved > _BLOCKED_SECONDS:
            return True
        await anyio.sleep(_POLL_SECONDS)
    return False


def _position(job: Request) -> tuple[FrameType, int] | None:
    """The call and the instruction that a job has reached, or None once it has ended."""
    frame = None if job.thread_id is None else sys._current_frames().get(job.thread_id)
    return None if frame is None else (frame, frame.f_lasti)


def aborted(what: str, cause: BaseException) -> JobAbortedError:
    """An ordinary error in place of one, such as `SystemExit`, that would end an event loop."""
    error = JobAbortedError(f"{what} raised {cause!r}. To fail, raise an Exception instead")
    error.__cause__ = cause
    return error


def _release_frames(error: BaseException | None) -> None:
    """Free a failed job's tensors now, so that a retry inside the `except` block has the room."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, MemoryError):
            # Even a cleared frame holds its function, and so whatever that closes over.
            frames = traceback.format_tb(error.__traceback__)
            error.add_note("".join(["Raised in a job:\n", *frames]).rstrip())
            error.__traceback__ = None
        error = error.__cause__ or error.__context__


class JobThread(Resident):
    """Runs jobs one at a time, in order. Its thread ends with the last job unless it lingers.

    `name` is its thread's, and `what` is the user's name for a call, as errors give it.
    """

    def __init__(self, name: str, what: str = "run") -> None:
        super().__init__()
        self._name, self._what, self._lingering = name, what, False
        self.after_fork()

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[Request] = deque()
        self._running: Request | None = None
        self._thread: threading.Thread | None = None

    def at_exit(self) -> None:
        self.cancel_all()
        self.linger(False)
        if (thread := self._thread) is not None:
            thread.join(_EXIT_GRACE_SECONDS)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def running(self) -> int:
        return int(self._running is not None)

    def is_running(self, job: Request) -> bool:
        return job is self._running

    def linger(self, lingering: bool) -> None:
        with self._changed:
            self._lingering = lingering
            self._changed.notify_all()

    def cancel_all(self) -> None:
        with self._changed:
            for request in self._running, *self._queue:
                if request is not None and request.cancellable:
                    request.cancel()

    def wait_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue and self._running is None)

    async def call(self, fn: Callable[[], T], cancellable: bool = True) -> T:
        """Await `fn()`. Even when cancelled, this returns only once `fn` is not running."""
        await refuse_deadlock(self._what, self.is_running)
        if cancellable:
            await anyio.lowlevel.checkpoint_if_cancelled()
        request = Request(fn, cancellable)
        self._submit(request)
        try:
            with nullcontext() if cancellable else anyio.CancelScope(shield=True):
                await request.done.wait()
        except (anyio.get_cancelled_exc_class(), KeyboardInterrupt):
            if not (cancellable and self._withdraw(request)):
                while not request.done.is_set():
                    # asyncio's `task.cancel()` pierces shields, and may come more than once.
                    with suppress(anyio.get_cancelled_exc_class()), anyio.CancelScope(shield=True):
                        await request.done.wait()
                with suppress(Exception):
                    request.outcome()
            raise
        result: T = request.outcome()
        return result

    def _submit(self, request: Request) -> None:
        with self._changed:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._thread = thread
            self._queue.append(request)
            self._changed.notify_all()

    def _withdraw(self, request: Request) -> bool:
        """Cancel a request, and say whether it had yet to start."""
        request.cancel()
        with self._changed, suppress(ValueError):
            self._queue.remove(request)
            self._changed.notify_all()
            return True
        return False

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._changed:
            while not self._queue:
                if not self._lingering:
                    self._thread = None
                    return False
                self._changed.wait()
            current.job = self._running = request = self._queue.popleft()
        request.execute()
        with self._changed:
            self._running = None
            self._changed.notify_all()
            if not self._queue and not self._lingering:
                request.ending_thread, self._thread = self._thread, None
        request.announce()
        return request.ending_thread is None
