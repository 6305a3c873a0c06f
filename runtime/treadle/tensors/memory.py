"""Buffers, and the pool that reuses them under a limit."""

from __future__ import annotations

import gc
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from treadle.core.lifetimes import Watch, new_token
from treadle.core.process import Resident, trim_heap
from treadle.core.sizes import ALIGNMENT, aligned, readable
from treadle_interfaces import MemoryInfo, OutOfMemoryError

if TYPE_CHECKING:
    from treadle.tensors.tensor import Owner

SMALL_BLOCK = 1 << 20
"""Host blocks under this size may come from the C heap, which keeps what is freed."""
_HEAP_SLACK = 32
"""The heap is trimmed each time that it has been handed one part in this many of the budget."""
_CACHE_FLOOR = 64 << 20
"""The cache may hold this much even where tensors are few and small."""
_MOST_SPARES = 1024
"""Cached blocks of one size. Each comes with Python objects, which the limit does not count."""
_LONG_QUEUE = 64
"""More returns than this are worth settling, rather than adding up at each reading."""


class Block(NamedTuple):
    """Device memory, which lives as long as `handle` does.

    `treadle.core.lifetimes.releasing` makes a handle that calls a device's own free function.
    """

    address: int
    nbytes: int
    handle: Any
    starts_zeroed: bool = False
    """Whether it held zeros when it was allocated."""


class Allocator(Protocol):
    """What the pool needs of an engine."""

    def memory(self) -> tuple[int, int]: ...
    def allocate(self, nbytes: int, lasting: bool) -> Block: ...


class _Loan(Watch):
    """The pool's record of a buffer. It joins the pool's queue of returns when the buffer goes."""

    __slots__ = ("block", "is_weight", "nbytes", "return_number")

    nbytes: int
    block: Block | None
    """Kept for reuse. Without it, the memory is freed along with the buffer."""
    is_weight: bool
    """Whether it was lent as lasting, as weights and key-value caches are."""
    return_number: int
    """Its place among all returns, which tells the oldest cached block."""


class Buffer:
    """A block in use. Tensors, graphs and exports refer to it, and the last to go returns it."""

    __slots__ = ("__weakref__", "_loan", "_token", "block", "label", "owner", "packed", "readonly")

    _token: object

    def __init__(self, block: Block, owner: Owner) -> None:
        self.block, self.owner = block, owner
        self.readonly = False
        self.label: str | None = None
        """The name of the weight that it holds."""
        self.packed: dict[Any, Any] | None = None
        """That weight's copies, as the engine has rearranged them."""
        self._loan: _Loan | None = None

    @property
    def lasting(self) -> bool:
        """Whether its memory is freed as soon as it goes, and never reused."""
        return self._loan is None or self._loan.block is None

    @lasting.setter
    def lasting(self, lasting: bool) -> None:
        if self._loan is not None:
            self._loan.block = None if lasting else self.block


def size_class(nbytes: int) -> int:
    """Round up by at most an eighth, so that buffers of similar sizes can stand for each other."""
    next_power_of_two = 1 << nbytes.bit_length()
    return aligned(nbytes or 1, max(ALIGNMENT, next_power_of_two // 16))


class MemoryPool(Resident):
    """Counts a backend's memory, refuses what would pass the limit, and caches freed blocks.

    Dropping a buffer runs no Python code, which would swallow a `KeyboardInterrupt`. It only puts
    the buffer's loan in a queue, which the pool settles when it is next asked for memory.

    An interrupt may also cut the pool's own work short. That can free a block early or leave a
    total wrong, but a block is never in two places. So the totals are then counted afresh.
    """

    def __init__(self, engine: Allocator, limit: int | None) -> None:
        super().__init__()
        self._engine, self._wanted_limit = engine, limit
        self._limit = 0
        self._caching = False
        self._loans: dict[_Loan, int] = {}
        """The loans that `_used` counts, with their sizes."""
        self._returned: deque[_Loan] = deque()
        self._on_return = self._returned.append
        self._spares: defaultdict[int, deque[_Loan]] = defaultdict(deque)
        """The cache: settled loans by size, oldest first."""
        self._returns = 0
        self._used = self._peak = 0
        self._held = 0
        """What is in use or cached."""
        self._weights = 0
        """The part of `_used` that was lent as lasting."""
        self._working_peak = 0
        """The most that other tensors have needed at once, since the last `trim`."""
        self._freed_to_heap = 0
        self.make_room: Callable[[], None] = lambda: None
        """Drops what can be made again, before a request is refused."""
        self.after_fork()

    def after_fork(self) -> None:
        # Reentrant, because a finalizer or a signal handler can run an op at any point.
        self._lock = threading.RLock()
        self._needs_recount = True  # Another thread may have been halfway through a change.

    def limit_within(self, total: int) -> int:
        return total if self._wanted_limit is None else min(total, self._wanted_limit)

    def open(self, total: int) -> None:
        self._limit, self._caching = self.limit_within(total), True

    def close(self) -> None:
        with self._lock:
            self._caching = False
            for loan in self._loans.copy():
                loan.block = None  # Nobody may come to settle it.
            self.trim()

    def lend(self, op: str, size: int, owner: Owner, lasting: bool = False) -> Buffer:
        """A buffer of `size` bytes. A lasting one, such as a weight's, is never cached."""
        with self._lock:
            try:
                block = None if lasting else self._cached_block(size)
                if block is None:
                    block = self._allocate(op, size, lasting)
                buffer = Buffer(block, owner)
                buffer._token = token = new_token()
                buffer._loan = loan = _Loan(token, self._on_return)
                loan.nbytes = size
                loan.is_weight = lasting
                loan.block = block if self._caching and not lasting else None
                self._loans[loan] = size
                self._used = used = self._used + size
                if used > self._peak:
                    self._peak = used
                return buffer
            except BaseException:
                self._needs_recount = True
                raise

    def _cached_block(self, size: int) -> Block | None:
        if self._returned and not self._needs_recount:
            # Often the one buffer that went since the last op has this size. Its block then skips
            # the cache, which takes a tenth off a small op.
            loan = self._returned.popleft()
            if not self._returned and self._loans.get(loan) == size and loan.block is not None:
                self._used -= self._loans.pop(loan, 0)
                return loan.block
            self._returned.appendleft(loan)
        self._settle()
        spares = self._spares.get(size)
        return spares.pop().block if spares else None

    def _settle(self) -> None:
        """Take the buffers that have gone off the accounts, and cache their blocks."""
        try:
            if self._needs_recount:
                self._recount()
            while self._returned:
                loan = self._returned.popleft()
                size = self._loans.pop(loan, None)
                if size is None:  # An interrupt came before it was counted.
                    continue
                self._used -= size
                if loan.block and len(spares := self._spares[size]) < _MOST_SPARES:
                    loan.return_number = self._returns = self._returns + 1
                    spares.append(loan)
                else:
                    self._free(loan)
        except BaseException:
            self._needs_recount = True
            raise

    def _recount(self) -> None:
        # A loan whose buffer has gone, but which is not in the queue, was being settled.
        gone = {loan for loan in self._loans.copy() if loan() is None}
        for loan in gone.difference(self._returned.copy()):
            del self._loans[loan]
        self._used = sum(self._loans.values())
        self._weights = sum(loan.nbytes for loan in self._loans if loan.is_weight)
        self._held = self._used + sum(size * len(spares) for size, spares in self._spares.items())
        self._needs_recount = False

    def _free(self, loan: _Loan) -> None:
        loan.block = None
        self._held -= loan.nbytes
        if loan.is_weight:
            self._weights -= loan.nbytes
        if loan.nbytes < SMALL_BLOCK:
            self._freed_to_heap += loan.nbytes

    def require(self, op: str, nbytes: int) -> None:
        """Raise unless `nbytes` more would fit."""
        with self._lock:
            self._settle()
            if self._used + nbytes > self._limit >= nbytes:
                # Tensors in fresh reference cycles are free in all but name. A full collection
                # would stall the event loop.
                gc.collect(1)
                self._settle()
            if self._used + nbytes > self._limit >= nbytes:
                self._made_room()
            if self._used + nbytes > self._limit:
                raise self._refusal(op, nbytes, f"the limit is {readable(self._limit)}")

    def _made_room(self) -> bool:
        used = self._used
        self.make_room()
        self._settle()
        return self._used < used

    def _allocate(self, op: str, size: int, lasting: bool) -> Block:
        self.require(op, size)
        budget = self._budget(size, lasting)
        self._evict(self._held + size - budget)
        if self._freed_to_heap > budget // _HEAP_SLACK:
            self._trim_heap()
        while True:
            try:
                block = self._engine.allocate(size, lasting)
                break
            except MemoryError:
                if not self._evict(size) and not self._made_room():
                    raise self._refusal(op, size, "the device has no more") from None
        self._held += size
        self._weights += size if lasting else 0
        return block

    def _budget(self, size: int, lasting: bool) -> int:
        """The most that may be in use or cached, once `size` more bytes are lent.

        Weights earn the cache no room, or a large model would let it grow as large again.
        """
        weights = self._weights + (size if lasting else 0)
        self._working_peak = max(self._working_peak, self._used + size - weights)
        return min(self._limit, weights + 2 * self._working_peak + _CACHE_FLOOR)

    def _evict(self, nbytes: int) -> int:
        """Free cached blocks, oldest first, until they come to `nbytes`. Returns their total."""
        freed = 0
        while freed < nbytes and (stocked := list(filter(None, self._spares.values()))):
            oldest = min(stocked, key=lambda spares: spares[0].return_number).popleft()
            freed += oldest.nbytes
            self._free(oldest)
        return freed

    def _trim_heap(self) -> None:
        self._freed_to_heap = 0
        trim_heap()

    def _refusal(self, op: str, nbytes: int, reason: str) -> OutOfMemoryError:
        message = f"{op}: needs {readable(nbytes)} with {readable(self.used)} in use, but {reason}"
        return OutOfMemoryError(message, nbytes, self.used, self._limit)

    def trim(self) -> int:
        with self._lock:
            _, cached = self._balances()
            self._settle()
            self._needs_recount = True
            self._spares.clear()
            self._working_peak = 0
            self._trim_heap()
        return cached

    @property
    def used(self) -> int:
        return self._balances()[0]

    def _balances(self) -> tuple[int, int]:
        """The bytes in use and cached.

        It seldom takes the lock, whose holder may be waiting for the device.
        """
        if self._needs_recount or len(self._returned) > _LONG_QUEUE:
            with self._lock:
                self._settle()
        used = self._used
        cached = self._held - used
        for loan in self._returned.copy():
            if loan in self._loans:
                used -= loan.nbytes
                cached += loan.nbytes if loan.block else 0
        return max(0, used), max(0, cached)  # Other threads may have changed them meanwhile.

    def info(self) -> MemoryInfo:
        total, available = self._engine.memory()
        limit = self.limit_within(total)
        used, cached = self._balances()
        return MemoryInfo(
            total=total,
            free=max(0, min(limit - used, available + cached)),
            used=used,
            peak=self._peak,
            cached=cached,
            limit=limit,
            pressure=used / limit,
        )
