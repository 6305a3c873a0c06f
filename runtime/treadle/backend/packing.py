"""Weights in the arrangement that an engine computes with. A stored one is packed only once."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from treadle.core.layout import PackedLayout
from treadle.ops import Op, internal
from treadle.tensors.memory import Buffer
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
    source, args = weight.buffer, (weight, layout.arrangement, layout.nbytes)
    if source.label is None:
        # It is no stored weight, so it may change between calls. In a graph this is a step like
        # any other, which runs only once if the weight is a constant.
        return dispatcher.apply(internal.pack, args)

    # The copy hangs on the weight's buffer, so it goes when that goes.
    if source.packed is None:
        source.packed = {}
    key = weight.address, weight.shape, weight.layout.strides, layout.arrangement
    if key not in source.packed:
        buffer = dispatcher.reserve(what, layout, lasting=True)
        buffer.label = source.label
        with dispatcher.watching():
            copy = dispatcher.engine.tensor_type(layout, buffer, buffer.block.address)
            dispatcher.overwrite(copy, internal.pack, *args)
        source.packed.setdefault(key, copy)  # Another thread may have come first.
    return source.packed[key]


def packed_copies(weight: Buffer) -> list[Tensor]:
    return list((weight.packed or {}).values())
