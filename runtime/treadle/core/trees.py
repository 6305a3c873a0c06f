"""Values nested in tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any


def map_leaves(fn: Callable[[Any], Any], tree: Any, kind: type = object) -> Any:
    """`tree` with `fn` applied to each leaf of this `kind`. Named tuples keep their type.

    Any other subclass of a container is a leaf, since there is no common way to rebuild one.
    """
    container = type(tree)
    if container is dict:
        return {key: map_leaves(fn, item, kind) for key, item in tree.items()}
    if container in (tuple, list):
        return container([map_leaves(fn, item, kind) for item in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make([map_leaves(fn, item, kind) for item in tree])
    return fn(tree) if isinstance(tree, kind) else tree
