"""Noticing that an object has gone, without losing a `KeyboardInterrupt`.

Python prints and then ignores an exception that leaves a `__del__` or a weak reference's callback.
Ctrl-C raises one in whatever Python code is running, so neither may be a plain Python function.
"""

import _thread
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

new_token: Callable[[], object] = np.empty(0).view
"""Makes an object to refer to weakly, which dies only once its holder is truly gone.

It is an array because the cycle collector ignores those. It declares any other object in a dead
cycle gone before it runs the cycle's finalizers, which may still use the object.
"""


class Watch(weakref.ref[object]):
    """A weak reference to a token. Unlike the token, it can be kept in a set."""

    __slots__ = ()
    __hash__ = object.__hash__


_watches: dict[Watch, Watch] = {}
"""A weak reference calls back only while it is kept. Each key removes its own entry."""


def releasing(release: Callable[[], object]) -> object:
    """A token that calls `release` as it dies, unless the process is exiting.

    If Ctrl-C cuts `release` short, it is called again, and the interrupt is raised afterwards.
    """
    token, steps = new_token(), _release_when_resumed(release)
    next(steps)
    # The callback is `next(steps, watch)`. A function could be interrupted before its `try`,
    # whereas the generator is already waiting inside its own.
    resume = Watch(token, partial(next, steps))
    _watches[Watch(token, _watches.pop)] = resume
    return token


def _release_when_resumed(release: Callable[[], object]) -> Iterator[None]:
    exiting = sys.is_finalizing
    try:
        yield
        if not exiting():
            release()
    except KeyboardInterrupt:
        release()
        # Python looks for signals after each call that it makes, but not after one that `map`
        # makes. So this one is raised in the code that dropped the token.
        yield from map(_thread.interrupt_main, [signal.SIGINT])
