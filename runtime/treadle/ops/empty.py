"""Index checks for calls whose results are empty, and which therefore reach no engine.

Each function makes the nearest call that has a result, so that the engine checks the same indices.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from treadle.ops import attention, internal, placing, products
from treadle.ops.op import Op

Apply: TypeAlias = Callable[[Op, tuple[Any, ...]], Any]


def _zeros(apply: Apply, *shape: int) -> Any:
    zero = apply(internal.full, ((), 0, "float32"))
    return zero.alias(zero.layout.broadcast(shape))


def _embedding(apply: Apply, table: Any, ids: Any, **_: Any) -> None:
    if ids.size:
        apply(products.embedding, (_zeros(apply, table.shape[0], 1), ids, "float32"))


def _linear(apply: Apply, weight: Any, experts: Any = None, **_: Any) -> None:
    if experts is not None and experts.size:
        x, weight = _zeros(apply, experts.shape[0], 1), _zeros(apply, weight.shape[0], 1, 1)
        apply(products.linear, (x, weight, None, False, experts))


def _paged_attention(
    apply: Apply,
    cache: Any,
    block_table: Any,
    sequences: Any,
    positions: Any,
    window: int | None = None,
    **_: Any,
) -> None:
    if sequences.size:
        q = _zeros(apply, sequences.size, cache.kv_heads, cache.dim)
        places = block_table, sequences, positions
        apply(attention.paged_attention, (q, cache, *places, None, None, window, None))


def _gather(op: Op, apply: Apply, x: Any, indices: Any, axis: int) -> None:
    if indices.size:
        apply(op, (_zeros(apply, x.shape[axis]), indices.reshape(indices.size), 0))


INDEX_CHECKS: dict[str, Callable[..., None]] = {
    "embedding": _embedding,
    "linear": _linear,
    "paged_attention": _paged_attention,
    "take": partial(_gather, placing.take),
    "take_along_axis": partial(_gather, placing.take_along_axis),
}
