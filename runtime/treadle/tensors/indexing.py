"""Indexing by integer tensors, with NumPy's meaning, as a view followed by a `take`."""

from math import prod
from typing import Any

from treadle.core.layout import Layout
from treadle.ops import PUBLIC, checks
from treadle_interfaces import DataType, DTypeError


def is_tensor(item: Any) -> bool:
    return isinstance(getattr(item, "layout", None), Layout)


def _apply(op: str, x: Any, *args: Any) -> Any:
    return x.buffer.owner.apply(PUBLIC[op], (x, *args))


def _check(indices: list[Any]) -> None:
    for each in indices:
        if each.dtype is DataType.BOOL:
            raise DTypeError(
                "index: a bool mask would give a shape that depends on the data. "
                "Use ops.where(mask, x, other), or index a copy from to_numpy()"
            )
        checks.indices("index: an index", each.layout)
    checks.broadcast(*(each.shape for each in indices))


def _axes_in_view(items: tuple[Any, ...], ndim: int) -> list[int]:
    """The axes that the tensors among `items` index, once all the other items are applied."""
    ellipsis_width = ndim - sum(item is not None and item is not ... for item in items)
    axes, axis = [], 0
    for item in items:
        if is_tensor(item):
            axes.append(axis)
        if item is ...:
            axis += ellipsis_width
        elif not hasattr(item, "__index__"):
            axis += 1
    return axes


def _flat_index(indices: list[Any], sizes: list[int]) -> Any:
    """One index into several axes, taken as one."""
    if len(indices) == 1:
        return indices[0]
    flat: Any = 0
    for index, size in zip(indices, sizes, strict=True):
        # Looking each index up checks it against its own axis, and settles negative ones.
        positions = index.__array_namespace__().arange(size)
        flat = flat * size + _apply("take", positions, index, 0)
    return flat


def gathered(x: Any, items: tuple[Any, ...]) -> Any:
    """`x[items]`, where at least one item is a tensor."""
    indices = [item for item in items if is_tensor(item)]
    _check(indices)
    if len(items) == 1 and x.ndim:
        return _apply("take", x, indices[0], 0)
    view = x[tuple(slice(None) if is_tensor(item) else item for item in items)]
    axes = _axes_in_view(items, x.ndim)
    others = [axis for axis in range(view.ndim) if axis not in axes]

    # The indices' axes stand in for those that they index if these are neighbours, and otherwise
    # come first. Here a plain integer counts as an index too.
    places = [at for at, item in enumerate(items) if is_tensor(item) or hasattr(item, "__index__")]
    start = axes[0] if places[-1] - places[0] < len(places) else 0
    turned = view.alias(view.layout.permuted([*others[:start], *axes, *others[start:]]))
    sizes = [view.shape[axis] for axis in axes]
    merged = (*turned.shape[:start], prod(sizes), *turned.shape[start + len(axes) :])
    return _apply("take", turned.reshape(merged), _flat_index(indices, sizes), start)
