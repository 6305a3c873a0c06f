"""Buffers, and the pool that reuses them under a limit."""

from __future__ import annotations

import gc
import threading
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from treadle.core.process import Resident
from treadle.core.sizes import ALIGNMENT, aligned, readable
from treadle_interfaces import MemoryInfo, OutOfMemoryError

if TYPE_CHECKING:
    from treadle.tensors.tensor import Owner

_CACHE_FLOOR = 64 << 20


class Block(NamedTuple):
    """Device memory, which lives as long as `handle` does.

    Free it with `weakref.finalize` on something outside any cycle, not with a `__del__` on
    `handle`: the cycle collector would run that while the pool takes the block back.
    """

    address: int
    nbytes: int
    handle: Any


class Allocator(Protocol):
    """What the pool needs of an engine."""

    def memory(self) -> tuple[int, int]: ...
    def allocate(self, nbytes: int, lasting: bool) -> Block: ...


class Lender(Protocol):
    def take_back(self, buffer: Buffer) -> None: ...


class Buffer:
    """A block on loan. Tensors, graphs and exports refer to it, and the last to go returns it."""

    __slots__ = ("__weakref__", "block", "label", "lasting", "lender", "owner", "readonly")

    def __init__(
        self, block: Block, owner: Owner, lender: Lender | None = None, lasting: bool = False
    ) -> None:
        self.block, self.owner, self.lender, self.lasting = block, owner, lender, lasting
        self.readonly = False
        self.label: str | None = None
        """The name of the weight that it holds."""

    def __del__(self) -> None:
        if self.lender is not None:
            self.lender.take_back(self)


def size_class(nbytes: int) -> int:
    """Round up by at most an eighth, so that buffers of similar sizes can stand for each other."""
    return aligned(nbytes or 1, max(ALIGNMENT, 1 << nbytes.bit_length() >> 4))


class MemoryPool(Resident):
    """Counts a backend's memory, refuses what would pass the limit, and caches freed blocks."""

    def __init__(self, engine: Allocator, limit: int | None) -> None:
        super().__init__()
        self._engine, self._wanted_limit = engine, limit
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._cached = self._peak = self._limit = 0
        self._caching = False
        self.used = 0
        self.after_fork()

    def after_fork(self) -> None:
        # Reentrant, because the garbage collector can return a buffer at any point.
        self._lock = threading.RLock()

    def limit_within(self, total: int) -> int:
        return total if self._wanted_limit is None else min(total, self._wanted_limit)

    def open(self, total: int) -> None:
        self._limit, self._caching = self.limit_within(total), True

    def close(self) -> None:
        self._caching = False
        self.trim()

    def lend(self, op: str, size: int, owner: Owner, lasting: bool = False) -> Buffer:
        """A buffer of `size` bytes. A lasting one, such as a weight's, is never cached."""
        with self._lock:
            blocks = self._free.get(size)
            if blocks and not lasting:
                block = blocks.pop()
                self._cached -= size
            else:
                block = self._allocate(op, size, lasting)
            self.used += size
            if self.used > self._peak:
                self._peak = self.used
        return Buffer(block, owner, self, lasting)

    def take_back(self, buffer: Buffer) -> None:
        block = buffer.block
        with self._lock:
            self.used -= block.nbytes
            if self._caching and not buffer.lasting:
                self._free[block.nbytes].append(block)
                self._cached += block.nbytes

    def require(self, op: str, nbytes: int) -> None:
        """Raise unless `nbytes` more would fit."""
        if self.used + nbytes > self._limit >= nbytes:
            # Tensors in fresh reference cycles are free in all but name. A full collection would
            # stall the event loop.
            gc.collect(1)
        if self.used + nbytes > self._limit:
            raise self._refusal(op, nbytes, f"the limit is {readable(self._limit)}")

    def _allocate(self, op: str, size: int, lasting: bool) -> Block:
        self.require(op, size)
        need = self.used + size
        if need + self._cached > min(self._limit, 2 * max(need, self._peak) + _CACHE_FLOOR):
            self.trim()
        while True:
            try:
                return self._engine.allocate(size, lasting)
            except MemoryError:
                if not self.trim():
                    raise self._refusal(op, size, "the device has no more") from None

    def _refusal(self, op: str, nbytes: int, reason: str) -> OutOfMemoryError:
        message = f"{op}: needs {readable(nbytes)} with {readable(self.used)} in use, but {reason}"
        return OutOfMemoryError(message, nbytes, self.used, self._limit)

    def trim(self) -> int:
        with self._lock:
            self._free, freed, self._cached = defaultdict(list), self._cached, 0
        return freed

    def info(self) -> MemoryInfo:
        total, available = self._engine.memory()
        limit, used, cached = self.limit_within(total), self.used, self._cached
        return MemoryInfo(
            total=total,
            free=max(0, min(limit - used, available + cached)),
            used=used,
            peak=self._peak,
            cached=cached,
            limit=limit,
            pressure=used / limit,
        )
