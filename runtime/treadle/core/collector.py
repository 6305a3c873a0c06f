"""Keeping long-lived caches out of garbage collections.

A full collection holds the GIL, and so stalls an event loop, while it visits every container in the
process. Python leaves out tuples of numbers by itself, since they can be in no cycle. It cannot
know the same of our own objects.
"""

import ctypes
import gc
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def mark_acyclic(*objects: object) -> None:
    """Spare the collector these objects, though not what they hold.

    They are freed as usual when their last reference goes. A cycle through one would never be.
    Pass only tuples, dicts and instances of Python classes. Freeing an untracked method crashes.
    """
    for each in filter(gc.is_tracked, objects):
        _untrack(each)


def acyclic_cache(size: int) -> Callable[[Callable[[*Args], T]], Callable[[*Args], T]]:
    """Like `functools.lru_cache`, with its keys and results marked as acyclic."""

    def decorate(make: Callable[[*Args], T]) -> Callable[[*Args], T]:
        results: OrderedDict[Any, T] = OrderedDict()

        @wraps(make, updated=())
        def look_up(*args: *Args) -> T:
            try:
                results.move_to_end(args)
                return results[args]
            except KeyError:
                pass
            result = results.setdefault(args, make(*args))
            mark_acyclic(args, result)
            if len(results) > size:
                with suppress(KeyError):  # Another thread has emptied it.
                    results.popitem(last=False)
            return result

        return look_up

    return decorate
