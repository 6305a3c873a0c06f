"""Weights in the arrangement that an engine computes with. A stored one is packed only once."""

from typing import Any

from treadle.core.layout import PackedLayout
from treadle.engine.state import DeviceState
from treadle.ops import Op, internal
from treadle.tensors.memory import Buffer
from treadle.tensors.tensor import Tensor


def with_packed_weight(
    state: DeviceState, op: Op, args: tuple[Any, ...], layout: PackedLayout
) -> tuple[Any, ...]:
    named = dict(zip(op.signature.parameters, args, strict=True))
    named["weight"] = _packed(state, op.name, named["weight"], layout)
    return tuple(named.values())


def _packed(state: Any, what: str, weight: Tensor, layout: PackedLayout) -> Any:
    """`state` is the dispatcher."""
    source, args = weight.buffer, (weight, layout.arrangement, layout.nbytes)
    if source.label is None:
        # It is no stored weight, so it may change between calls. In a graph this is a step like
        # any other, which runs only once if the weight is a constant.
        return state.apply(internal.pack, args)

    # The copy hangs on the weight's buffer, so it goes when that goes.
    if source.packed is None:
        source.packed = {}
    key = weight.address, weight.shape, weight.layout.strides, layout.arrangement
    if key not in source.packed:
        buffer = state.reserve(what, layout, lasting=True)
        buffer.label = source.label
        with state.watching():
            copy = state.engine.tensor_type(layout, buffer, buffer.block.address)
            state.overwrite(copy, internal.pack, *args)
        source.packed.setdefault(key, copy)  # Another thread may have come first.
    return source.packed[key]


def packed_copies(weight: Buffer) -> list[Tensor]:
    return list((weight.packed or {}).values())
