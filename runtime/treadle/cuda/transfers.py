"""Copies between host and device, through pinned buffers."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.core.sizes import aligned
from treadle.cuda.driver import Driver, Pinned
from treadle.quant.form import Bytes

CHUNK = 4 << 20
_BUFFERS = 4


@dataclass
class _Buffer:
    memory: Pinned
    idle: Any = None
    """The event after which the device is done with it, if it may not be yet."""


class Transfers:
    """Fills the buffers in turn, so that the host fills one while the device drains another.

    Small copies share a buffer, so they seldom have to wait for one.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver, self._lock = driver, threading.Lock()
        self._buffers = deque(_Buffer(driver.allocate_pinned(CHUNK)) for _ in range(_BUFFERS))
        self._used = 0
        """Of the first buffer, which is the one being filled."""

    @contextmanager
    def _room(self, nbytes: int) -> Iterator[tuple[int, Bytes]]:
        """Pinned memory that the device is done with: its address, and its bytes."""
        self._driver.require_alive()
        with self._lock:
            if self._used + nbytes > CHUNK:
                self._turn_to_next_buffer()
            memory, start = self._buffers[0].memory, self._used
            self._used += aligned(nbytes)
            yield memory.address + start, memory.data[start : start + nbytes]

    def _turn_to_next_buffer(self) -> None:
        self._buffers[0].idle = self._driver.mark()
        if (idle := self._buffers[1].idle) is not None:
            self._driver.wait(idle)
        self._buffers.rotate(-1)
        self._used = 0

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Queue a copy of a contiguous array, which the caller may change at once."""
        for offset, chunk in _chunks(array):
            with self._room(chunk.size) as (pinned_address, pinned):
                pinned[:] = chunk
                self._driver.copy(address + offset, pinned_address, chunk.size)

    def download(self, array: NDArray[Any], address: int) -> None:
        """Fill a contiguous array, after all the work queued so far."""
        for offset, chunk in _chunks(array):
            with self._room(chunk.size) as (pinned_address, pinned):
                self._driver.copy(pinned_address, address + offset, chunk.size)
                self._driver.wait()
                chunk[:] = pinned
                self._forget_finished_copies()

    def _forget_finished_copies(self) -> None:
        self._used = 0
        for buffer in self._buffers:
            buffer.idle = None


def _chunks(array: NDArray[Any]) -> Iterator[tuple[int, Bytes]]:
    data = array.reshape(-1).view(np.uint8)
    return ((offset, data[offset : offset + CHUNK]) for offset in range(0, data.size, CHUNK))
