"""Copies between host and device, through pinned buffers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.cuda.driver import Driver, Pinned
from treadle.quant.form import Bytes

CHUNK = 4 << 20
_BUFFERS = 4


@dataclass
class _Stage:
    memory: Pinned
    idle: Any
    """The event after which the device is done with it."""


class Transfers:
    """Takes the buffers in turn, so that the host fills one while the device drains another."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._lock = driver, threading.Lock()
        self._stages = cycle(
            [_Stage(driver.allocate_pinned(CHUNK), driver.mark()) for _ in range(_BUFFERS)]
        )

    @contextmanager
    def _next_stage(self) -> Iterator[_Stage]:
        self._driver.require_alive()
        with self._lock:
            yield next(self._stages)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Queue a copy of a contiguous array, which the caller may change at once."""
        for offset, chunk in _chunks(array):
            with self._next_stage() as stage:
                self._driver.wait(stage.idle)
                stage.memory.data[: chunk.size] = chunk
                self._driver.copy(address + offset, stage.memory.address, chunk.size)
                stage.idle = self._driver.mark()

    def download(self, array: NDArray[Any], address: int) -> None:
        """Fill a contiguous array, after all the work queued so far."""
        for offset, chunk in _chunks(array):
            with self._next_stage() as stage:
                self._driver.copy(stage.memory.address, address + offset, chunk.size)
                self._driver.wait()
                chunk[:] = stage.memory.data[: chunk.size]


def _chunks(array: NDArray[Any]) -> Iterator[tuple[int, Bytes]]:
    data = array.reshape(-1).view(np.uint8)
    return ((offset, data[offset : offset + CHUNK]) for offset in range(0, data.size, CHUNK))
