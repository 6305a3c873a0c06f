"""The mock's kernels for ops that choose among values."""

from typing import Any

import numpy as np

from treadle.ops import choice
from treadle_testkit.arrays import Array, Kernels, check_range


def top_k(x: Array, k: int) -> Any:
    order = np.lexsort((-x, ~np.isnan(x)))[..., :k]
    return np.take_along_axis(x, order, -1), order


def _mix(x: int) -> int:
    for shift, factor in choice.MIX_ROUNDS:
        x %= 2**64
        x = (x ^ x >> shift) * factor
    return x


def _draw(
    logits: Array,
    history: Array,
    seed: int,
    position: int,
    temperature: float,
    top_k: int,
    top_p: float,
    penalty: float,
) -> Any:
    logits = logits.astype(np.float64)
    repeated = logits[history]
    logits[history] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
    if not temperature or not np.isfinite(logits.max()):
        return logits.argmax()
    kept = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits - logits.max()) / temperature)
    if top_p < 1:
        shares = weights[kept].cumsum()
        kept = kept[: shares.searchsorted(top_p * shares[-1]) + 1]
    kept.sort()
    shares = weights[kept].cumsum()
    bits = _mix(_mix(seed + choice.GOLDEN) + choice.GOLDEN * (position + 1))
    return kept[shares.searchsorted((bits >> 11) / 2**53 * shares[-1], side="right")]


def sample(logits: Array, history: Array | None, **settings: Any) -> Any:
    rows, vocabulary = logits.shape
    per_row = {name: np.broadcast_to(value, rows).tolist() for name, value in settings.items()}
    for name, (_, holds) in choice.SETTINGS.items():
        for row, value in enumerate(per_row[name]):
            if not holds(value):
                raise choice.bad_setting(name, row)
    history = np.empty((rows, 0)) if history is None else history
    history = check_range("sample", "history id", history, -1, vocabulary)
    draws = zip(logits, history, *per_row.values(), strict=True)
    return np.array([_draw(row, seen[seen >= 0], *rest) for row, seen, *rest in draws], np.int64)


KERNELS: Kernels = {
    "argmax": lambda x, axis: x.argmax(axis),
    "top_k": top_k,
    "sample": sample,
}
