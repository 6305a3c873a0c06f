"""Rules for ops that choose among values.

`sample` draws by one recipe on every backend. With `mix` as SplitMix64's finalizer and all
arithmetic modulo 2**64, `u = (mix(mix(seed + GOLDEN) + GOLDEN * (position + 1)) >> 11) / 2**53`.
The token is the first, in id order, at which the kept tokens' running share exceeds `u`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.core.layout import Layout, dense
from treadle.core.sizes import ceil_div
from treadle.ops import checks
from treadle.ops.composing import Composer, Value
from treadle.ops.op import Call, Op, gives
from treadle.ops.reductions import declined, search
from treadle_interfaces import DataType, DTypeError, InvalidArgumentError, ShapeError

GOLDEN = 0x9E3779B97F4A7C15
MIX_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
"""Each round is `x = (x ^ (x >> shift)) * factor`."""

MAX_CHOICES = 2**31 - 1

SETTINGS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("zero or more, and finite", lambda value: 0 <= value < math.inf),
    "top_k": ("zero or more", lambda value: value >= 0),
    "top_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("positive and finite", lambda value: 0 < value < math.inf),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "frequency_penalty": ("finite", math.isfinite),
    "presence_penalty": ("finite", math.isfinite),
}

NEUTRAL = {"min_p": 0.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
"""The settings that a call leaves out at these values, where they change nothing."""

WORD_BITS = 32
"""Tokens in each word of the mask `allowed`."""


def bad_setting(name: str, row: int) -> InvalidArgumentError:
    """For engines, which check per-row settings while they run."""
    return InvalidArgumentError(f"sample: {name} must be {SETTINGS[name][0]}, but not in row {row}")


def nothing_allowed(row: int) -> InvalidArgumentError:
    """For engines, which read the mask while they run."""
    return InvalidArgumentError(f"sample: allowed must allow a token, but has none in row {row}")


def _choices(name: str, x: Any, axes: str) -> int:
    count = checks.floats(name, x, axes).shape[-1]
    if count > MAX_CHOICES:
        raise ShapeError(f"{name} has {count} values in a row; the most is {MAX_CHOICES}")
    return count


@Op
def argmax(x: Any, axis: Any = -1, keepdims: Any = False) -> Call:
    return search(x, axis, keepdims)


@argmax.composed(needs="argmax")
def _composed_argmax(ops: Composer, x: Value, axis: int | None, keepdims: bool = False) -> Value:
    if not keepdims:
        raise declined("argmax", x)
    (result,) = search(x.layout, axis, keepdims).outputs
    return ops.argmax(x, axis).reshape(result.shape)


@Op
def top_k(x: Any, k: Any) -> Call:
    count = _choices("x", x, "..., values")
    if not isinstance(k, int) or not 0 <= k <= count:
        raise ShapeError(f"k must be an integer from 0 to {count} (shape {x.shape}), got {k!r}")
    shape = (*x.shape[:-1], int(k))
    return gives(dense(shape, x.dtype), dense(shape, DataType.INT64), k=int(k))


def _setting(name: str, value: Any, rows: int) -> Any:
    integral = name in ("seeds", "positions", "top_k")
    if isinstance(value, Layout):
        (checks.indices if integral else checks.floats)(name, value)
        if value.shape not in ((), (1,)):
            checks.shaped(name, value, (rows,), "the rows of logits")
        return value
    if integral and not isinstance(value, int):
        raise DTypeError(f"{name} must be an integer or an integer tensor, got {value!r}")
    if name not in SETTINGS:
        return (value + 2**63) % 2**64 - 2**63
    number = checks.number(name, value, *SETTINGS[name])
    if integral:
        return min(int(value), MAX_CHOICES)
    # Kernels compute in float32, where a valid setting must not become 0 or inf.
    bounds = np.finfo(np.float32)
    size = min(max(abs(number), float(bounds.tiny)), float(bounds.max))
    return number and math.copysign(size, number)


def _check_allowed(allowed: Any, rows: int, vocabulary: int) -> None:
    if checks.tensor("allowed", allowed).dtype not in (DataType.INT32, DataType.UINT32):
        raise DTypeError(
            f"allowed must be int32 or uint32, with a bit for each token, got {allowed}"
        )
    words = ceil_div(vocabulary, WORD_BITS)
    checks.shaped("allowed", allowed, (rows, words), f"{rows} rows of {vocabulary} bits")


@Op
def sample(
    logits: Any,
    seeds: Any,
    positions: Any,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    repetition_penalty: Any = 1.0,
    history: Any = None,
    min_p: Any = 0.0,
    frequency_penalty: Any = 0.0,
    presence_penalty: Any = 0.0,
    allowed: Any = None,
) -> Call:
    if not _choices("logits", logits, "rows, vocabulary"):
        raise ShapeError(f"there is no token to draw from shape {logits.shape}")
    rows = logits.shape[0]
    given = (
        *(seeds, positions, temperature, top_k, top_p, repetition_penalty),
        *(min_p, frequency_penalty, presence_penalty),
    )
    settings = {
        name: _setting(name, value, rows)
        for name, value in zip(("seeds", "positions", *SETTINGS), given, strict=True)
    }
    if history is not None:
        length = checks.indices("history", history, "rows, n").shape[1]
        checks.shaped("history", history, (rows, length), "the rows of logits")
    else:
        for name, off in (
            ("repetition_penalty", 1),
            ("frequency_penalty", 0),
            ("presence_penalty", 0),
        ):
            if settings[name] != off:
                raise InvalidArgumentError(f"{name} needs history, the ids that it applies to")
    if allowed is not None:
        _check_allowed(allowed, *logits.shape)
    checked_as_it_runs = history, allowed, *(settings[name] for name in SETTINGS)
    can_fault = any(isinstance(value, Layout) for value in checked_as_it_runs)
    return gives(dense((rows,), DataType.INT64), batch=rows, can_fault=can_fault, **settings)
