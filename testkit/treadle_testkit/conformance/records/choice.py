"""The records of ops that choose among values."""

import math
from math import inf, nan
from typing import Any

import numpy as np

from treadle_interfaces import (
    DTypeError,
    InvalidArgumentError,
    ShapeError,
)
from treadle_testkit.conformance.record import (
    ALL,
    NO_AXIS,
    Known,
    OpRecord,
    by_rows,
    exact,
    f32,
    float_ones,
    i32,
    int_zeros,
    shares,
)
from treadle_testkit.conformance.samples import LONG, Arguments, Array, Draw


def _ranking(row: Array) -> list[int]:
    """Best first: NaN, then by value, then by index."""
    values = row.tolist()
    keys = [(0, 0) if value != value else (1, -value) for value in values]
    return sorted(range(len(values)), key=keys.__getitem__)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    order = by_rows(_ranking, x)[..., :k].astype(np.int64)
    return np.take_along_axis(x, order, -1), order


def argmax(x: Array, axis: int = -1, keepdims: bool = False) -> Array:
    found = top_k(np.moveaxis(x, axis, -1), 1)[1]
    return np.moveaxis(found, -1, axis) if keepdims else found[..., 0]


def splitmix64(state: int, steps: int) -> int:
    """Output number `steps` of the generator of Steele, Lea and Flood."""
    z = (state + steps * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


def sample(
    logits: Array,
    seeds: Any,
    positions: Any,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    repetition_penalty: Any = 1.0,
    history: Array | None = None,
    min_p: Any = 0.0,
    frequency_penalty: Any = 0.0,
    presence_penalty: Any = 0.0,
    allowed: Array | None = None,
) -> Array:
    def draw(at: int) -> int:
        def own(*settings: Any) -> list[Any]:
            return [np.broadcast_to(each, len(logits))[at].item() for each in settings]

        seed, position, row_temperature, k, p, least = own(
            seeds, positions, temperature, top_k, top_p, min_p
        )
        penalty, frequency, presence = own(repetition_penalty, frequency_penalty, presence_penalty)
        row, seen = logits[at].copy(), [] if history is None else history[at].tolist()
        for token in set(seen) - {-1}:
            row[token] *= 1 / penalty if row[token] > 0 else penalty
            row[token] -= seen.count(token) * frequency + presence
        kept = _ranking(row)
        if allowed is not None:
            kept = [token for token in kept if (int(allowed[at, token // 32]) >> (token % 32)) & 1]
        kept = kept[: k or len(row)]
        if row_temperature == 0 or not math.isfinite(row[kept[0]]):
            return kept[0]
        short_of_p = np.cumsum(shares(row[kept] / row_temperature)) < p
        kept = kept[: short_of_p.sum() + 1]
        chances = shares(row[kept] / row_temperature)
        kept = sorted(np.array(kept)[chances >= least * chances[0]].tolist())
        u = (splitmix64(splitmix64(seed, 1), position + 1) >> 11) / 2**53
        return kept[int(np.argmax(np.cumsum(shares(row[kept] / row_temperature)) > u))]

    return np.array([draw(at) for at in range(len(logits))], np.int64)


def draw_contest(draw: Draw) -> Array:
    """Values with many ties."""
    x = draw.array(draw.shape(1, filled=True), 2)
    return np.floor(x) if draw.dtype.is_float and draw.pick(False, True) else x


def draw_argmax(draw: Draw) -> Arguments:
    x = draw_contest(draw)
    return {"x": x, "axis": draw.axis(x.ndim) if x.size else -1}


def draw_top_k(draw: Draw) -> Arguments:
    x = draw_contest(draw)
    return {"x": x, "k": min(x.shape[-1], draw.pick(0, 1, 2, 5, 5, 40, 130))}


def draw_sample(draw: Draw) -> Arguments:
    rows, vocabulary = draw.count(), draw.pick(*LONG, 1031)

    def setting(*options: Any) -> Any:
        each = draw.random.choice(options, rows)
        per_row = draw.indices(each) if each.dtype.kind == "i" else each.astype(np.float32)
        return draw.pick(draw.pick(*options), per_row)

    args = {
        "logits": draw.array((rows, vocabulary), 2),
        "seeds": setting(0, 7, 99, 123),
        "positions": setting(0, 1, 2, 100),
        "temperature": setting(0.0, 0.5, 1.0, 1.0, 2.0),
        "top_k": setting(0, 0, 1, 3, 40),
        "top_p": setting(1.0, 1.0, 0.93, 0.37),
    }
    history = draw.indices(draw.random.integers(-1, vocabulary, (rows, draw.pick(1, 9))))
    penalized = {"repetition_penalty": setting(1.0, 2.0, 4.0), "history": history}
    return args | draw.pick(penalized, {})


_DRAW = {"logits": f32([[1, 4, 3, -2]]), "seeds": 5, "positions": 9}

RECORDS = (
    OpRecord(
        "argmax",
        argmax,
        draw_argmax,
        [*NO_AXIS, (ShapeError, [float_ones(2, 0)])],
        ALL,
        known=[
            Known("NaN ranks highest", {"x": f32([3, nan, 1, 5])}, 1),
            Known("ties go to the first", {"x": f32([2, 3, 0, 3, 3])}, 1),
            Known("all -inf", {"x": f32([-inf, -inf])}, 0),
            Known("keepdims", {"x": f32([[1, 4], [3, 2]]), "axis": 0, "keepdims": True}, [[1, 0]]),
        ],
    ),
    OpRecord(
        "top_k",
        top_k,
        draw_top_k,
        [
            (ShapeError, [float_ones(3), 4]),
            (ShapeError, [float_ones(3), -1]),
            (DTypeError, [int_zeros(3), 1]),
        ],
        tolerance=exact,
        known=[
            Known("NaN and ties", {"x": f32([3, inf, nan, 3]), "k": 3}, ([nan, inf, 3], [2, 1, 0]))
        ],
    ),
    OpRecord(
        "sample",
        sample,
        draw_sample,
        [
            (ShapeError, [float_ones(2, 0), 0, 0]),
            (ShapeError, [float_ones(2, 5), int_zeros(3), 0]),
            (InvalidArgumentError, [float_ones(2, 5), 0, 0, -1.0]),
            (InvalidArgumentError, [float_ones(2, 5), 0, 0, 1.0, 0, 1.5]),
            (InvalidArgumentError, [float_ones(2, 5), 0, 0, 1.0, 0, 1.0, 1.2]),
        ],
        mixes=True,
        known=[
            Known("no temperature", _DRAW | {"temperature": 0}, [1]),
            Known("top 1", _DRAW | {"temperature": 100.0, "top_k": 1}, [1]),
            Known("top_p of 0", _DRAW | {"temperature": 100.0, "top_p": 0.0}, [1]),
            Known("NaN", _DRAW | {"logits": f32([[1, 4, nan, inf]])}, [2]),
            Known("masked", _DRAW | {"logits": f32([[-inf, -inf, -9, -inf]])}, [2]),
            Known(
                "a repeat is penalized once",
                _DRAW
                | {"temperature": 0, "repetition_penalty": 2.0, "history": i32([[1, 1, 2, -1]])},
                [1],
            ),
            Known(
                "penalty",
                _DRAW | {"temperature": 0, "repetition_penalty": 2.0, "history": i32([[1]])},
                [2],
            ),
            Known(
                "a penalty beyond float32",
                _DRAW
                | {"logits": f32([[0, -4, 3, 5]]), "temperature": 0}
                | {"repetition_penalty": 1e39, "history": i32([[0, 1]])},
                [3],
            ),
        ],
    ),
)
