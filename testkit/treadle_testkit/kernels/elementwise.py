"""The mock's kernels for ops that work on each element alone."""

import math
from functools import partial
from typing import Any

import numpy as np

from treadle.core import arrays
from treadle.core.layout import dense
from treadle.engine import ELEMENTWISE_OPS
from treadle.ops import PUBLIC, Op
from treadle.ops.formulas import OPERATORS, Primitives, operands_of
from treadle_interfaces import DataType
from treadle_testkit.arrays import Kernels

_erfc = np.vectorize(math.erfc, otypes=[np.float32])


def _where(condition: Any, a: Any, b: Any) -> Any:
    """Between two constants, NumPy alone would give float64."""
    chosen = np.where(condition, a, b)
    return chosen.astype(np.float32) if chosen.dtype == np.float64 else chosen


_PRIMITIVES: Primitives = {
    **OPERATORS,
    **{name: getattr(np, name) for name in ("minimum", "maximum")},
    **{name: getattr(np, name) for name in ("exp", "log", "log2", "sqrt", "tanh", "sin", "cos")},
    **{name: getattr(np, name) for name in ("floor", "power", "fmod", "copysign")},
    "where": _where,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: a * b + c,
    "normal_tail": lambda x: _erfc(x / math.sqrt(2)) / 2,
}


def _evaluate(op: Op, **args: Any) -> Any:
    """Its arrays come in their own dtypes, on which the formula may depend."""
    layouts = (
        dense(x.shape, DataType(x.dtype)) if isinstance(x, np.ndarray) else x for x in args.values()
    )
    formula = op.check(*layouts).formula
    assert formula is not None
    inputs = [
        np.asarray(x, np.float32 if DataType(described.dtype).is_float else described.dtype)
        for x, described in zip(operands_of(args), formula.inputs, strict=True)
    ]
    return formula.evaluate(_PRIMITIVES, inputs)


KERNELS: Kernels = {
    "copy": lambda x, dtype: arrays.convert(x, dtype),
    "full": lambda shape, value, dtype: value,
    **{name: partial(_evaluate, PUBLIC[name]) for name in sorted(ELEMENTWISE_OPS)},
}
