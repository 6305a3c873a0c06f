"""A kernel that meets a bad index skips it and leaves a record. A trap would kill the context."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from treadle.core.jobs import Job, current
from treadle.cuda.driver import Driver
from treadle.ops import checks, choice
from treadle_interfaces import InvalidArgumentError

_RECORD = np.dtype([("value", np.int64), ("end", np.int64)])
_CLEAR = -1
_CAPACITY = 64


@dataclass(frozen=True)
class Check:
    """One kind of fault. There are about a dozen."""

    op: str
    what: str
    low: int | None
    """None for an index that may count from the end."""

    def error(self, value: int, end: int) -> InvalidArgumentError:
        if self.what in choice.SETTINGS:
            return choice.bad_setting(self.what, value)
        if self.what == "allowed":
            return choice.nothing_allowed(value)
        low = -end if self.low is None else self.low
        return checks.out_of_range(self.op, self.what, value, low, end)


class HasFailed:
    """Stands for the flag that the first failure sets, so that later ones leave no record."""


class Faults:
    """A record per check, in pinned memory, so that reading them takes no copy.

    The records belong to one job at a time, so that no job is given another's fault.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver, self._lock = driver, threading.Lock()
        self._memory = driver.allocate_pinned(_CAPACITY * _RECORD.itemsize)
        self._records = self._memory.data.view(_RECORD)
        self._records["end"] = _CLEAR
        self._has_failed = driver.allocate_pinned(1)
        self._has_failed.data[:] = False
        self._slots: dict[Check, int] = {}
        self._unused = iter(range(_CAPACITY))
        self._owner: Job | None = None
        self._unread: dict[Check, None] = {}
        """The checks in the owner's queued work, in order."""
        self._found: WeakKeyDictionary[Job, InvalidArgumentError] = WeakKeyDictionary()

    def address(self, check: Check | HasFailed) -> int:
        if isinstance(check, HasFailed):
            return self._has_failed.address
        if check not in self._slots:
            self._slots.setdefault(check, next(self._unused))
        return self._memory.address + self._slots[check] * _RECORD.itemsize

    def watch(self, start: Callable[[], None], checks: Sequence[Check]) -> None:
        """Queue work that makes these checks, and unless they are deferred, wait for it."""
        job = current.job
        self._driver.require_alive()
        with self._lock:
            if self._owner is not job:
                self._read_records()
            self._owner = job
            self._unread |= dict.fromkeys(checks)
            start()
        if job.deferred_checks is None:
            self.raise_any()
        else:
            job.deferred_checks.add(self.raise_any)

    def raise_any(self, has_waited: bool = False) -> None:
        """Raise for the first check of this job's that failed."""
        self._driver.require_alive()
        with self._lock:
            if self._owner is current.job:
                self._read_records(has_waited)
            if current.job in self._found:
                raise self._found.pop(current.job)

    def _read_records(self, has_waited: bool = False) -> None:
        if self._owner is None:
            return
        if not has_waited:
            self._driver.wait()
        for check in self._unread:
            value, end = self._records[self._slots[check]].item()
            if end != _CLEAR:
                self._found.setdefault(self._owner, check.error(value, end))
        self._records["end"] = _CLEAR
        self._has_failed.data[:] = False
        self._owner, self._unread = None, {}
