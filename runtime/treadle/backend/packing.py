"""Weights in the arrangement that an engine computes with. A stored one is packed only once."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from treadle.core.layout import PackedLayout
from treadle.ops import Op, internal
from treadle.tensors.tensor import Tensor

if TYPE_CHECKING:
    from treadle.backend.dispatch import Dispatcher


def with_packed_weight(
    dispatcher: Dispatcher, op: Op, args: tuple[Any, ...], layout: PackedLayout
) -> tuple[Any, ...]:
    at = _place_of_weight(op)
    return *args[:at], _packed(dispatcher, op.name, args[at], layout), *args[at + 1 :]


@cache
def _place_of_weight(op: Op) -> int:
    return list(op.signature.parameters).index("weight")


def _packed(dispatcher: Dispatcher, what: str, weight: Tensor, layout: PackedLayout) -> Any:
    source = weight.buffer
    if source.label is None:
        # It is no stored weight, so it may change between calls. In a graph this is a step like
        # any other, which runs only once if the weight is a constant.
        return dispatcher.apply(internal.pack, (weight, layout.arrangement, layout.nbytes))

    # The weight's buffer holds the copy, so the two are freed together.
    if source.packed is None:
        source.packed = {}
    key = weight.address, weight.shape, weight.layout.strides, layout.arrangement
    if key not in source.packed:
        copy = dispatcher.packed_copy(what, weight, layout)
        source.packed.setdefault(key, copy)  # Another thread may have come first.
    return source.packed[key]
