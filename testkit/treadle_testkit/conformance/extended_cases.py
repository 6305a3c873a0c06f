"""Samples, known values and refusals for the ops' extensions. The references are the records' own.

They are kept apart from the records because an engine need not know an extension.
"""

from collections.abc import Callable
from math import atanh, inf, log, nan
from typing import Any, NamedTuple

import numpy as np

from treadle_interfaces import DTypeError, InvalidArgumentError, ShapeError, TreadleError
from treadle_testkit.conformance.record import Known, f32, float_ones, i32, int_zeros
from treadle_testkit.conformance.records.attention import (
    draw_attention,
    draw_paged_attention,
    draw_rope,
)
from treadle_testkit.conformance.records.choice import draw_sample
from treadle_testkit.conformance.samples import LONG, Arguments, Array, Draw, Pages


class Extended(NamedTuple):
    sample: Callable[[Draw], Arguments]
    known: list[Known]
    bad: list[tuple[type[TreadleError], Arguments]]
    """Errors, each with what must raise it in place of the first known case's arguments."""


def packed(flags: Array) -> Array:
    """`[rows, vocabulary]` bools as `sample` takes them. The spare bits are set, and inert."""
    padded = np.pad(flags, ((0, 0), (0, -flags.shape[1] % 32)), constant_values=True)
    return np.packbits(padded, axis=1, bitorder="little").view("<i4")


def _scoring(draw: Draw) -> Arguments:
    return {"window": draw.pick(None, 1, 2, 5, 20, 10**30), "softcap": draw.pick(None, 0.5, 50.0)}


def _attention(draw: Draw) -> Arguments:
    args = draw_attention(draw)
    values = draw.array((*args["v"].shape[:3], draw.pick(1, 5, 16, 40, 70)))
    return args | _scoring(draw) | {"v": draw.pick(args["v"], values)}


def _paged_attention(draw: Draw) -> Arguments:
    args = draw_paged_attention(draw)
    keys, values = args["cache"]
    others = draw.weight(*keys.shape[:3], draw.pick(1, 5, 16, 40, 70))
    return args | _scoring(draw) | {"cache": Pages(keys, draw.pick(values, others))}


def _rope(draw: Draw) -> Arguments:
    args = draw_rope(draw)
    tokens, heads, dim = args["x"].shape
    return args | {
        "x": draw.array((tokens, heads, dim + draw.pick(0, 1, 6, 40))),
        "rotary_dim": dim,
    }


def _linear(draw: Draw) -> Arguments:
    tokens, k, experts = draw.pick(1, 2, 7, 23), draw.pick(1, 2, 3), draw.pick(1, 3, 8)
    outputs, inputs = draw.pick(*LONG), draw.pick(*LONG)
    if draw.is_empty:
        tokens, k, outputs, inputs = draw.pick(
            (0, k, 3, 3), (2, 0, 3, 3), (2, k, 0, 3), (2, k, 3, 0)
        )
    return {
        "x": draw.array(draw.pick((tokens, inputs), (tokens, k, inputs))),
        "weight": draw.weight(experts, outputs, inputs, spread=0.25),
        "bias": draw.pick(draw.weight(experts, outputs), None),
        "experts": draw.indices(draw.random.integers(experts, size=(tokens, k))),
    }


def _sample(draw: Draw) -> Arguments:
    args = draw_sample(draw)
    rows, vocabulary = args["logits"].shape

    def setting(*options: float) -> Any:
        return draw.pick(draw.pick(*options), draw.random.choice(options, rows).astype(np.float32))

    flags = draw.random.random((rows, vocabulary)) < draw.pick(0.02, 0.5)
    flags[np.arange(rows), draw.random.integers(vocabulary, size=rows)] = True
    return args | {
        "history": draw.indices(draw.random.integers(-1, min(vocabulary, 6), (rows, 9))),
        "min_p": setting(0.0, 0.05, 0.4, 1.0),
        "frequency_penalty": setting(0.0, 0.5, -1.0),
        "presence_penalty": setting(0.0, 1.5, -2.0),
        "allowed": draw.pick(None, packed(flags), packed(flags).view(np.uint32)),
    }


_RAMP = {
    "q": 0 * float_ones(1, 1, 3, 1),
    "k": float_ones(1, 1, 5, 1),
    "v": f32(range(5), 1, 1, 5, 1),
}
_PAGED = {
    "q": 0 * float_ones(2, 1, 1),
    "cache": Pages(float_ones(2, 2, 1, 1), f32([1, 3, 10, 20], 2, 2, 1, 1)),
    "block_table": i32([[-7, 0, 99, 1]]),
    "sequences": i32([0, 0]),
    "positions": i32([3, 7]),
    "window": 2,
}
_BAD_SCORING: list[tuple[type[TreadleError], Arguments]] = [
    (InvalidArgumentError, {"window": 0}),
    (DTypeError, {"window": 2.0}),
    (InvalidArgumentError, {"softcap": 0.0}),
    (InvalidArgumentError, {"softcap": inf}),
]
_EXPERTS = {
    "x": f32([[1, 2], [3, 4]]),
    "weight": f32([[[1, 0]], [[nan, nan]], [[0, 10]]]),
    "experts": i32([[2, 0], [0, 0]]),
}
_GREEDY = {"logits": f32([[1, 4, 3, -2]]), "seeds": 5, "positions": 9, "temperature": 0}
_REPEATS = _GREEDY | {"history": i32([[1, 1, 1, 2, -1]])}

EXTENDED = {
    "attention": Extended(
        _attention,
        [
            Known("a window", _RAMP | {"causal": True, "window": 2}, [[[[1.5], [2.5], [3.5]]]]),
            Known("a window on both sides", _RAMP | {"window": 2}, [[[[2], [3], [3.5]]]]),
            Known(
                "NaN outside the window",
                _RAMP | {"v": f32([nan, nan, nan, 3, 4], 1, 1, 5, 1), "window": 1},
                [[[[nan], [3], [4]]]],
            ),
            Known(
                "the cap comes before the bias",
                {
                    "q": float_ones(1, 1, 1, 1),
                    "k": f32([0, 2 * atanh(log(3) / 2)], 1, 1, 2, 1),
                    "v": f32([0, 7, 7, 0], 1, 1, 2, 2),
                    "bias": f32([0, log(2)]),
                    "softcap": 2.0,
                },
                [[[[6, 1]]]],
                1e-5,
            ),
        ],
        _BAD_SCORING,
    ),
    "paged_attention": Extended(
        _paged_attention,
        [Known("pages before and between the windows", _PAGED, [[[2]], [[15]]])],
        _BAD_SCORING,
    ),
    "rope": Extended(
        _rope,
        [
            Known(
                "the rest is copied",
                {"x": f32([1, 2, 3, 4, 5], 1, 1, 5), "positions": i32([1]), "rotary_dim": 4},
                [[[-1.9841, 1.9599, 2.4624, 4.0198, 5]]],
                1e-4,
            )
        ],
        [
            *((ShapeError, {"rotary_dim": size}) for size in (0, 3, 6)),
            (ShapeError, {"frequencies": float_ones(3)}),
        ],
    ),
    "linear": Extended(
        _linear,
        [
            Known("only the chosen experts", _EXPERTS, [[[20], [1]], [[3], [3]]]),
            Known("a bias", _EXPERTS | {"bias": f32([[5], [6], [7]])}, [[[27], [6]], [[8], [8]]]),
        ],
        [
            (ShapeError, {"weight": float_ones(3, 2)}),
            (ShapeError, {"weight": float_ones(3, 1, 4)}),
            (ShapeError, {"x": float_ones(2, 3, 2)}),
            (ShapeError, {"bias": float_ones(1)}),
            (ShapeError, {"experts": int_zeros(2)}),
            (DTypeError, {"experts": float_ones(2, 2)}),
        ],
    ),
    "sample": Extended(
        _sample,
        [
            Known("min_p of 1", _GREEDY | {"temperature": 100.0, "min_p": 1.0}, [1]),
            Known("frequency counts each time", _REPEATS | {"frequency_penalty": 0.75}, [2]),
            Known("presence counts once", _REPEATS | {"presence_penalty": 2.5}, [1]),
            Known("a mask", _GREEDY | {"allowed": i32([[0b1001]])}, [0]),
            Known(
                "a forbidden NaN, and only -inf allowed",
                _GREEDY | {"logits": f32([[nan, 4, -inf, -inf]]), "allowed": i32([[0b1100]])},
                [2],
            ),
        ],
        [
            (InvalidArgumentError, {"min_p": 1.5}),
            (InvalidArgumentError, {"frequency_penalty": 0.5}),  # Without history.
            (InvalidArgumentError, {"presence_penalty": nan, "history": int_zeros(1, 1)}),
            (ShapeError, {"allowed": int_zeros(1, 2)}),
            (DTypeError, {"allowed": float_ones(1, 1)}),
        ],
    ),
}
