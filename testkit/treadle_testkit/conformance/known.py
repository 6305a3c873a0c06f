"""Inputs with their right values, written out. They pin the references as well as the backends."""

from math import inf, log, nan
from typing import Any, NamedTuple

import numpy as np

from treadle_testkit.conformance.references import Array, Pages
from treadle_testkit.conformance.samples import Arguments


class Known(NamedTuple):
    op: str
    about: str
    args: Arguments
    expected: Any
    within: float = 1e-6


def _f(values: Any, *shape: int) -> Array:
    return np.array(values, np.float32).reshape(shape or np.shape(values))


def _h(values: Any) -> Array:
    return np.array(values, np.float16)


def _i(values: Any) -> Array:
    return np.array(values, np.int32)


def _ones(*shape: int) -> Array:
    return np.ones(shape, np.float32)


_TWO_BY_TWO = _f([[1, 2], [3, 4]])
_EDGES = {"x": _f([-inf, -200, 0, 200, inf, nan])}
_ROPE = {"x": _f([1, 2, 3, 4], 1, 1, 4), "positions": _i([1])}
_RAMP = {"q": 0 * _ones(1, 1, 2, 1), "k": _ones(1, 1, 5, 1), "v": _f(range(5), 1, 1, 5, 1)}
_DRAW = {"logits": _f([[1, 4, 3, -2]]), "seeds": 5, "positions": 9}
_PAGED = {
    "q": 0 * _ones(2, 1, 1),
    "cache": Pages(
        _f([1, nan, nan, nan, 1, 1], 3, 2, 1, 1), _f([9, nan, nan, nan, 1, 2], 3, 2, 1, 1)
    ),
    "block_table": _i([[2, 0, 1]]),
    "sequences": _i([0, 0]),
    "positions": _i([0, 2]),
}

KNOWN = (
    Known("matmul", "plain", {"a": _TWO_BY_TWO, "b": _TWO_BY_TWO}, [[7, 10], [15, 22]]),
    Known(
        "matmul",
        "transposed",
        {"a": _TWO_BY_TWO, "b": _TWO_BY_TWO, "transpose_b": True},
        [[5, 11], [11, 25]],
    ),
    Known("matmul", "no inner axis", {"a": _ones(2, 0), "b": _ones(0, 3)}, [[0, 0, 0]] * 2),
    Known("matmul", "float16 adds in float32", {"a": _h([1] * 3000), "b": _h([1] * 3000)}, 3000),
    Known("linear", "bias", {"x": _f([1, -1]), "weight": _TWO_BY_TWO, "bias": _f([5, 1])}, [4, 0]),
    Known(
        "linear",
        "NaN stays in its row",
        {"x": _f([[nan, 0], [1, 0]]), "weight": _TWO_BY_TWO},
        [[nan, nan], [1, 3]],
    ),
    Known("embedding", "rows", {"table": _TWO_BY_TWO, "ids": _i([1, 0])}, [[3, 4], [1, 2]]),
    Known("add", "0-d", {"a": _f(2), "b": _f(3)}, 5),
    Known("add", "past 2**53", {"a": np.array([2**60]), "b": 1}, [2**60 + 1]),
    Known("sub", "scalar first", {"a": 1, "b": _f([3, inf])}, [-2, -inf]),
    Known("mul", "broadcast", {"a": _f([[1], [2]]), "b": _f([3, 4])}, [[3, 4], [6, 8]]),
    Known("div", "by zero", {"a": _f([1, -1, 0, 3]), "b": _f([0, 0, 0, 2])}, [inf, -inf, nan, 1.5]),
    Known("exp", "edges", _EDGES, [0, 0, 1, inf, inf, nan]),
    Known("sqrt", "edges", {"x": _f([-1, 0, 9, inf])}, [nan, 0, 3, inf]),
    Known("tanh", "edges", _EDGES, [-1, -1, 0, 1, 1, nan]),
    Known("relu", "edges", _EDGES, [0, 0, 0, 200, inf, nan]),
    Known("silu", "edges", _EDGES, [0, 0, 0, 200, inf, nan]),
    Known("silu_mul", "gate", {"gate": _f([1, -inf]), "up": _f([2, 2])}, [1.462117, 0]),
    Known("gelu", "exact", {"x": _f([1])}, [0.841345]),
    Known("gelu", "tanh", {"x": _f([1, 12]), "approximate": "tanh"}, [0.841192, 12]),
    Known("gelu", "edges", _EDGES, [0, 0, 0, 200, inf, nan]),
    Known("gelu", "tanh edges", _EDGES | {"approximate": "tanh"}, [0, 0, 0, 200, inf, nan]),
    Known(
        "where",
        "NaN not chosen",
        {"condition": np.array([True, False]), "a": _f([1, nan]), "b": -inf},
        [1, -inf],
    ),
    Known("softmax", "long run of -inf", {"x": _f([-inf] * 4096 + [0])}, [0] * 4096 + [1]),
    Known("softmax", "all -inf", {"x": _f([-inf, -inf])}, [0, 0]),
    Known("softmax", "large", {"x": _f([1000, 1001])}, [0.268941, 0.731059]),
    Known("softmax", "NaN", {"x": _f([[1, nan], [0, 0]])}, [[nan, nan], [0.5, 0.5]]),
    Known(
        "layer_norm",
        "far from zero",
        {"x": _f([40000, 40001, 40002, 40003]), "weight": _ones(4)},
        [-1.3416, -0.4472, 0.4472, 1.3416],
        1e-4,
    ),
    Known("rms_norm", "float16 squares", {"x": _h([1000] * 4), "weight": _h([1] * 4)}, [1] * 4),
    Known("rms_norm", "zeros", {"x": _f([0, 0]), "weight": _ones(2)}, [0, 0]),
    Known(
        "add_rms_norm",
        "norm then sum",
        {"x": _f([1, 3]), "residual": _f([0, 4]), "weight": _f([5, 10]), "eps": 0},
        ([1, 14], [1, 7]),
    ),
    Known("sum", "float16 adds in float32", {"x": _h([1] * 3000)}, 3000),
    Known("sum", "int32 adds in int64", {"x": _i([2**31 - 1] * 2)}, 2**32 - 2),
    Known("mean", "float16 near its largest", {"x": _h([60000] * 4)}, 60000),
    Known("mean", "columns", {"x": _TWO_BY_TWO, "axis": 0}, [2, 3]),
    Known("max", "NaN", {"x": _f([[3, nan, 5], [-inf, -3, -2]]), "axis": 1}, [nan, -2]),
    Known("concat", "columns", {"tensors": [_f([[1]]), _f([[2, 3]])], "axis": 1}, [[1, 2, 3]]),
    Known("minimum", "NaN", {"a": _f([1, nan, 3, inf]), "b": _f([2, 0, nan, 4])}, [1, nan, nan, 4]),
    Known("maximum", "NaN", {"a": _f([1, nan, 3, 5]), "b": _f([2, 0, nan, 4])}, [2, nan, nan, 5]),
    Known("abs", "edges", _EDGES, [inf, 200, 0, 200, inf, nan]),
    Known("log", "edges", _EDGES, [nan, nan, -inf, 5.298317, inf, nan]),
    *(
        Known("compare", relation, {"a": _f([0, 1, 2, nan]), "b": 1, "relation": relation}, holds)
        for relation, holds in {
            "==": [0, 1, 0, 0],
            "!=": [1, 0, 1, 1],
            "<": [1, 0, 0, 0],
            "<=": [1, 1, 0, 0],
            ">": [0, 0, 1, 0],
            ">=": [0, 1, 1, 0],
        }.items()
    ),
    Known("stack", "columns", {"tensors": [_f([1, 2]), _f([3, 4])], "axis": 1}, [[1, 3], [2, 4]]),
    Known("split", "sizes", {"x": _f([1, 2, 3]), "sizes": [1, 2]}, ([1], [2, 3])),
    Known("transpose", "last axes", {"x": _TWO_BY_TWO}, [[1, 3], [2, 4]]),
    Known("permute", "cycle", {"x": _f([[[1, 2]]]), "axes": [2, 0, 1]}, [[[1]], [[2]]]),
    Known("rope", "halves", _ROPE, [[[-1.9841, 1.9599, 2.4624, 4.0198]]], 1e-4),
    Known(
        "rope",
        "interleaved",
        _ROPE | {"interleaved": True},
        [[[-1.1426, 1.9221, 2.9599, 4.0298]]],
        1e-4,
    ),
    Known(
        "rope",
        "angles of 1e8 and 1e6",
        {"x": _h([[[1, 1, 0, 0]]]), "positions": _i([10**8])},
        [[[-0.363385, 0.936752, 0.931639, -0.349994]]],
        5e-4,
    ),
    Known("attention", "queries come last", _RAMP | {"causal": True}, [[[[1.5], [2]]]]),
    Known(
        "attention",
        "a row that sees nothing",
        _RAMP | {"mask": np.array([[False] * 5, [False] * 3 + [True] * 2])},
        [[[[0], [3.5]]]],
    ),
    Known(
        "attention",
        "grouped heads",
        {"q": _ones(1, 4, 1, 1), "k": _ones(1, 2, 1, 1), "v": _f([5, 7], 1, 2, 1, 1)},
        [[[[5]], [[5]], [[7]], [[7]]]],
    ),
    Known(
        "attention",
        "a bias",
        _RAMP | {"bias": _f([[-inf, 0, -inf, -inf, log(3)], [-inf] * 5])},
        [[[[3.25], [0]]]],
    ),
    Known(
        "attention",
        "NaN under a bias of -inf",
        {"q": _ones(1, 1, 1, 1), "k": _f([nan, 1], 1, 1, 2, 1), "v": _f([nan, 3], 1, 1, 2, 1)}
        | {"bias": _f([-inf, 0])},
        [[[[3]]]],
    ),
    Known("attention", "the least bias", _RAMP | {"bias": _f([-3.4028234e38] * 5)}, [[[[2], [2]]]]),
    Known(
        "attention", "a huge bias", _RAMP | {"bias": _f([0, 3e38, 0, 2.9e38, 0])}, [[[[1], [1]]]]
    ),
    Known(
        "attention",
        "a score that overflows to -inf",
        {"q": _f([1e30], 1, 1, 1, 1), "k": _f([-1e30, 0], 1, 1, 2, 1), "v": _f([5, 7], 1, 1, 2, 1)},
        [[[[7]]]],
    ),
    Known(
        "paged_attention",
        "the last bias serves all beyond",
        _PAGED | {"distance_bias": _f([[log(2), 0]])},
        [[[1]], [[5.25]]],
    ),
    Known("paged_attention", "NaN past the length", _PAGED, [[[1]], [[4]]]),
    Known(
        "paged_attention",
        "unreached table entries",
        _PAGED | {"block_table": _i([[2, 0, -7]])},
        [[[1]], [[4]]],
    ),
    Known(
        "paged_attention",
        "padding",
        _PAGED | {"sequences": _i([-1, 0]), "positions": _i([999, 1])},
        [[[0]], [[1.5]]],
    ),
    Known(
        "write_kv",
        "one slot, and padding",
        {
            "cache": Pages(0 * _ones(2, 2, 1, 1), 0 * _ones(2, 2, 1, 1)),
            "k": 0 * _ones(2, 1, 1),
            "v": _f([6, 8], 2, 1, 1),
            "block_table": _i([[1, 0]]),
            "sequences": _i([0, -1]),
            "positions": _i([1, 2]),
        },
        [[[0]], [[3]]],
    ),
    Known("argmax", "NaN ranks highest", {"x": _f([3, nan, 1, 5])}, 1),
    Known("argmax", "ties go to the first", {"x": _f([2, 3, 0, 3, 3])}, 1),
    Known("argmax", "all -inf", {"x": _f([-inf, -inf])}, 0),
    Known("top_k", "NaN and ties", {"x": _f([3, inf, nan, 3]), "k": 3}, ([nan, inf, 3], [2, 1, 0])),
    Known("sample", "no temperature", _DRAW | {"temperature": 0}, [1]),
    Known("sample", "top 1", _DRAW | {"temperature": 100.0, "top_k": 1}, [1]),
    Known("sample", "top_p of 0", _DRAW | {"temperature": 100.0, "top_p": 0.0}, [1]),
    Known("sample", "NaN", _DRAW | {"logits": _f([[1, 4, nan, inf]])}, [2]),
    Known("sample", "masked", _DRAW | {"logits": _f([[-inf, -inf, -9, -inf]])}, [2]),
    Known(
        "sample",
        "a repeat is penalized once",
        _DRAW | {"temperature": 0, "repetition_penalty": 2.0, "history": _i([[1, 1, 2, -1]])},
        [1],
    ),
    Known(
        "sample",
        "penalty",
        _DRAW | {"temperature": 0, "repetition_penalty": 2.0, "history": _i([[1]])},
        [2],
    ),
    Known(
        "sample",
        "a penalty beyond float32",
        _DRAW
        | {"logits": _f([[0, -4, 3, 5]]), "temperature": 0}
        | {"repetition_penalty": 1e39, "history": _i([[0, 1]])},
        [3],
    ),
)
