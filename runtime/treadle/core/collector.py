"""Keeping long-lived caches out of garbage collections.

A full collection holds the GIL, and so stalls an event loop, while it visits every container in the
process. Python leaves out tuples of numbers by itself, since they can be in no cycle. It cannot
know the same of our own objects.
"""

import ctypes
import gc

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def mark_acyclic(*objects: object) -> None:
    """Spare the collector these objects, though not what they hold.

    They are freed as usual when their last reference goes. A cycle through one would never be.
    """
    for each in filter(gc.is_tracked, objects):
        _untrack(each)
