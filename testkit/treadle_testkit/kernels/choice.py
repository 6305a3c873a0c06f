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
        x = (x ^ (x >> shift)) * factor
    return x


def _draw(
    logits: Array,
    history: Array,
    allowed: Array,
    seeds: int,
    positions: int,
    temperature: float,
    top_k: int,
    top_p: float,
    repetition_penalty: float,
    min_p: float,
    frequency_penalty: float,
    presence_penalty: float,
) -> Any:
    """From one row, given each of its settings."""
    logits = logits.astype(np.float64)
    seen, counts = np.unique(history[history >= 0], return_counts=True)
    logits[seen] *= np.where(logits[seen] > 0, 1 / repetition_penalty, repetition_penalty)
    logits[seen] -= counts * frequency_penalty + presence_penalty
    candidates, logits = np.flatnonzero(allowed), logits[allowed]
    if not temperature or not np.isfinite(logits.max()):
        return candidates[logits.argmax()]
    kept = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits - logits.max()) / temperature)
    if top_p < 1:
        shares = weights[kept].cumsum()
        kept = kept[: shares.searchsorted(top_p * shares[-1]) + 1]
    kept = np.sort(kept[weights[kept] >= min_p])
    shares = weights[kept].cumsum()
    bits = _mix(_mix(seeds + choice.GOLDEN) + choice.GOLDEN * (positions + 1))
    return candidates[kept[shares.searchsorted((bits >> 11) / 2**53 * shares[-1], side="right")]]


def _unpacked(allowed: Array, vocabulary: int) -> Array:
    word, bit = np.divmod(np.arange(vocabulary), choice.WORD_BITS)
    flags: Array = (allowed[:, word] >> bit) & 1 == 1
    for row in np.flatnonzero(~flags.any(axis=1))[:1]:
        raise choice.nothing_allowed(int(row))
    return flags


def sample(
    logits: Array, history: Array | None, allowed: Array | None = None, **settings: Any
) -> Any:
    settings = choice.NEUTRAL | settings
    rows, vocabulary = logits.shape
    per_row = {name: np.broadcast_to(value, rows).tolist() for name, value in settings.items()}
    for name, (_, holds) in choice.SETTINGS.items():
        for row, value in enumerate(per_row[name]):
            if not holds(value):
                raise choice.bad_setting(name, row)
    history = np.empty((rows, 0)) if history is None else history
    history = check_range("sample", "history id", history, -1, vocabulary)
    flags = np.ones(logits.shape, bool) if allowed is None else _unpacked(allowed, vocabulary)
    tokens = np.empty(rows, np.int64)
    for row in range(rows):
        own = {name: values[row] for name, values in per_row.items()}
        tokens[row] = _draw(logits[row], history[row], flags[row], **own)
    return tokens


KERNELS: Kernels = {
    "argmax": lambda x, axis, keepdims=False: x.argmax(axis, keepdims=keepdims),
    "top_k": top_k,
    "sample": sample,
}
