"""Finding the items that make a batch fail, so that the others still get their results."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from treadle.serving.errors import OverloadedError
from treadle_interfaces import (
    BackendUnavailableError,
    DeviceLostError,
    JobCancelledError,
    NotInitializedError,
)

Item = TypeVar("Item")

_NO_ITEMS_FAULT = (
    BackendUnavailableError,
    DeviceLostError,
    JobCancelledError,
    NotInitializedError,
    OverloadedError,
)


async def retry_in_halves(
    attempt: Callable[[Sequence[Item]], Awaitable[object]],
    items: Sequence[Item],
    fail: Callable[[Item, Exception], object],
) -> None:
    """Await `attempt(items)`. If that raises, do the same with each half, in order.

    `fail(item, error)` is called for each item that fails alone. Overload, shutdown and a lost
    device are no item's fault, so they fail all the items of that attempt at once.
    """
    try:
        await attempt(items)
        return
    except Exception as error:
        if len(items) <= 1 or isinstance(error, _NO_ITEMS_FAULT):
            for item in items:
                fail(item, error)
            return
    # Outside the `except` block, so that the error and the memory that it holds are gone.
    half = len(items) // 2
    await retry_in_halves(attempt, items[:half], fail)
    await retry_in_halves(attempt, items[half:], fail)
