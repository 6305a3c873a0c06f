"""A kernel that meets a bad index skips it and leaves a record. A trap would kill the context."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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


class Faults:
    """A record per check, in pinned memory, so that reading them takes no copy."""

    def __init__(self, driver: Driver) -> None:
        self._memory = driver.allocate_pinned(_CAPACITY * _RECORD.itemsize)
        self._records = self._memory.data.view(_RECORD)
        self._records["end"] = _CLEAR
        self._slots: dict[Check, int] = {}
        self._unused = iter(range(_CAPACITY))

    def address(self, check: Check) -> int:
        if check not in self._slots:
            self._slots.setdefault(check, next(self._unused))
        return self._memory.address + self._slots[check] * _RECORD.itemsize

    def raise_any(self, expected: Sequence[Check]) -> None:
        """Raise for the first of these checks that failed, once the device is idle."""
        for check in expected:
            value, end = self._records[self._slots[check]].item()
            if end != _CLEAR:
                self._records["end"] = _CLEAR
                raise check.error(value, end)
