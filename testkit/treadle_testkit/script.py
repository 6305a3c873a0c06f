"""Make a mock backend misbehave on cue."""

import copy
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import anyio.to_thread
from numpy.typing import ArrayLike

from treadle.core.jobs import current
from treadle_interfaces import (
    BackendUnavailableError,
    Device,
    DeviceLostError,
    InvalidArgumentError,
    KernelError,
    OutOfMemoryError,
)
from treadle_testkit.calls import CallRecord, check_event
from treadle_testkit.kernels import KERNELS

FAILURES: dict[str, type[Exception]] = {
    "out_of_memory": OutOfMemoryError,
    "kernel_error": KernelError,
    "device_lost": DeviceLostError,
    "unavailable": BackendUnavailableError,
}

Scripted: TypeAlias = tuple[ArrayLike, ...] | Callable[..., Any]
"""An op's results, or the function that gives them."""

_CANCEL_CHECK_SECONDS = 0.002


def _hold(until: threading.Event, seconds: float) -> bool:
    """Wait as a long kernel does, stopping if the job is cancelled. False means time ran out."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if until.wait(min(left, _CANCEL_CHECK_SECONDS)):
            return True
        current.job.checkpoint()
    return False


class Gate:
    """Holds calls until `release`, or until their job is cancelled. Leaving a `with` releases.

    Every wait gives up after `patience` seconds, so that a mistaken test fails and does not hang.
    """

    def __init__(self, op: str | None, patience: float) -> None:
        self._what, self._patience = op or "any op", patience
        self._reached, self._released = threading.Event(), threading.Event()

    def __call__(self, record: CallRecord) -> None:
        self._reached.set()
        if not _hold(self._released, self._patience):
            raise AssertionError(f"{record} waited {self._patience:g} s at a gate nobody released")

    async def reached(self) -> None:
        """Wait until a call has come to the gate."""
        await anyio.to_thread.run_sync(self.wait_reached, abandon_on_cancel=True)

    def wait_reached(self) -> None:
        """`reached`, for tests with no event loop."""
        if not self._reached.wait(self._patience):
            raise AssertionError(f"{self._what} did not reach its gate in {self._patience:g} s")

    def release(self) -> None:
        """Let the held call go on, and all later ones."""
        self._released.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


@dataclass
class _Cue:
    op: str | None
    nth: int | None
    act: Callable[[CallRecord], Any]
    device: Device | None
    """None means any device."""
    seen: int = 0

    def is_due(self, record: CallRecord) -> bool:
        if self.device not in (None, record.device):
            return False
        if record.op != self.op and not (self.op is None and record.op in KERNELS):
            return False
        self.seen += 1
        return self.nth in (None, self.seen)


class Script:
    """Cues for a mock, which act in the order given, in eager calls and replays alike.

    `op` names an op, or "upload", "download", "replay", "kernel", "synchronize" or "initialize".
    None means any op. A cue acts on every such call, or only on the `nth` from now, from 1.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cues: list[_Cue] = []
        self._device: Device | None = None

    def for_device(self, device: Device) -> Self:
        """A view of this script, whose cues act on one device. It clears only those cues."""
        view = copy.copy(self)
        view._device = device
        return view

    def _owns(self, cue: _Cue) -> bool:
        return self._device in (None, cue.device)

    def returns(self, op: str, *values: ArrayLike, nth: int | None = None) -> None:
        """Give these results, broadcast to the op's own shapes, in place of computing them."""
        if op not in KERNELS or not values:
            raise InvalidArgumentError(f"returns: expected an op and its results, got {op!r}")
        self._add(op, nth, lambda _: values)

    def computes(self, op: str, fn: Callable[..., Any], nth: int | None = None) -> None:
        """As `returns`, with what `fn` makes of the op's arguments, as NumPy arrays by name."""
        if op not in KERNELS or not callable(fn):
            raise InvalidArgumentError(f"computes: expected an op and a function, got {op!r}")
        self._add(op, nth, lambda _: fn)

    def fail(
        self, op: str | None = None, error: str | Exception = "kernel_error", nth: int | None = None
    ) -> None:
        """Raise an exception, or "out_of_memory", "kernel_error", "device_lost", "unavailable"."""
        if not isinstance(error, Exception) and error not in FAILURES:
            raise InvalidArgumentError(
                f"fail: expected an exception or one of {', '.join(FAILURES)}, got {error!r}"
            )

        def act(record: CallRecord) -> None:
            if isinstance(error, Exception):
                # The original would keep the call's tensors in its traceback.
                raise copy.copy(error)
            raise FAILURES[error](f"{record.op}: {error.replace('_', ' ')}, as the test scripted")

        self._add(op, nth, act)

    def delay(self, op: str | None, seconds: float, nth: int | None = None) -> None:
        """Add latency, which cancelling cuts short."""
        if not seconds >= 0:
            raise InvalidArgumentError(f"delay: seconds must be zero or more, got {seconds}")

        def act(record: CallRecord) -> None:
            _hold(threading.Event(), seconds)

        self._add(op, nth, act)

    def gate(self, op: str | None = None, nth: int | None = None, patience: float = 30) -> Gate:
        """Hold the call until the test releases it."""
        gate = Gate(op, patience)
        self._add(op, nth, gate)
        return gate

    def clear(self) -> None:
        """Drop every cue, and release every gate."""
        with self._lock:
            dropped = [cue for cue in self._cues if self._owns(cue)]
            self._cues[:] = [cue for cue in self._cues if not self._owns(cue)]
        for cue in dropped:
            if isinstance(cue.act, Gate):
                cue.act.release()

    def _add(self, op: str | None, nth: int | None, act: Callable[[CallRecord], Any]) -> None:
        check_event(op)
        if nth is not None and nth < 1:
            raise InvalidArgumentError(f"mock: nth counts from 1, got {nth}")
        with self._lock:
            self._cues.append(_Cue(op, nth, act, self._device))

    def play(self, record: CallRecord) -> Scripted | None:
        """Act on the cues that are due, and give the last fixed result among them."""
        with self._lock:
            due = [cue for cue in self._cues if cue.is_due(record)]
        results = [cue.act(record) for cue in due]
        return next(filter(None, reversed(results)), None)
