"""Polynomials that stand in for smooth functions, in formulas and in kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def fitted(fn: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    """The coefficients, lowest first, of a polynomial close to `fn` from `low` to `high`."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(fn), degree, domain=[low, high])
    return [float(each) for each in fit.convert(kind=np.polynomial.Polynomial).coef]


def horner(fma: Callable[..., Any], x: Any, coefficients: Sequence[float]) -> Any:
    """The polynomial's value at `x`, by the given multiply-add."""
    result: Any = float(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, float(coefficient))
    return result
