"""The records of elementwise powers, logarithms, and circular and hyperbolic functions."""

import math
from math import e, inf, nan, pi
from typing import Any

import numpy as np

from treadle_testkit.conformance.functions import function
from treadle_testkit.conformance.record import (
    NUMBERS,
    rounded,
)


def power(a: Any, b: Any) -> Any:
    dtype = np.result_type(a, b)
    if dtype.kind == "f":
        # Given one exponent of 0.5, NumPy takes the square root, which differs at -0.0 and -inf.
        return np.float_power(a, b)

    def wrapped(base: int, exponent: int) -> int:
        return 0 if exponent < 0 and abs(base) != 1 else pow(base, abs(exponent), 2**64)

    powers = [wrapped(int(base), int(exponent)) for base, exponent in np.broadcast(a, b)]
    return np.array(powers, np.uint64).astype(dtype).reshape(np.broadcast(a, b).shape)


RECORDS = (
    function("pow", power, {(-2, 3): -8, (9, 0.5): 3, (-1, 0.5): nan, (nan, 0): 1}, NUMBERS),
    function("rsqrt", lambda x: 1 / np.sqrt(x), {4: 0.5, 0: inf, -1: nan}),
    function("hypot", np.hypot, {(3, -4): 5, (3e30, 4e30): 5e30, (inf, nan): inf}),
    function("expm1", np.expm1, {1: e - 1, 0: 0, -inf: -1}),
    function("log1p", np.log1p, {e - 1: 1, -1: -inf, -2: nan}),
    function("log2", np.log2, {8: 3, 2.0**-149: -149, 0: -inf}),
    function("log10", np.log10, {1000: 3, 0.01: -2, -1: nan}),
    # Its two terms cancel where the result is near 0, so the error there is not relative.
    function(
        "logaddexp",
        np.logaddexp,
        {(0, 0): 0.693147, (1000, 0): 1000, (-inf, -inf): -inf},
        tolerance=rounded,
    ),
    function("softplus", lambda x: np.logaddexp(x, 0), {0: 0.693147, 1000: 1000, -inf: 0}),
    function("sigmoid", lambda x: np.exp(-np.logaddexp(-x, 0)), {0: 0.5, 1: 0.731059, -inf: 0}),
    function("erf", np.vectorize(math.erf, otypes=[float]), {0.5: 0.5205, -2: -0.995322, inf: 1}),
    function("sin", np.sin, {pi / 6: 0.5, 2.0**100: -0.872184, inf: nan}),
    function("cos", np.cos, {pi / 3: 0.5, 2.0**100: 0.489179, inf: nan}),
    function("tan", np.tan, {pi / 4: 1, 2: -2.18504}),
    function("asin", np.arcsin, {0.5: pi / 6, -1: -pi / 2, 2: nan}),
    function("acos", np.arccos, {0.5: pi / 3, -1: pi, 1: 0}),
    function("atan", np.arctan, {1: pi / 4, -inf: -pi / 2}),
    function("atan2", np.arctan2, {(1, -1): 3 * pi / 4, (-0.0, -1): -pi, (0, 0): 0}),
    function("sinh", np.sinh, {math.log(2): 0.75, -inf: -inf}),
    function("cosh", np.cosh, {math.log(2): 1.25, -inf: inf}),
    function("asinh", np.arcsinh, {0.75: math.log(2), -inf: -inf}),
    function("acosh", np.arccosh, {1.25: math.log(2), 1: 0, 0: nan}),
    function("atanh", np.arctanh, {0.6: math.log(2), -1: -inf, 2: nan}),
)
