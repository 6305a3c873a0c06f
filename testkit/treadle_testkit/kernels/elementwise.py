"""The mock's kernels for ops that work on each element alone."""

import math
from functools import partial

import numpy as np

from treadle.core import arrays
from treadle.ops import PUBLIC
from treadle.ops.elementwise import Elementwise
from treadle.ops.formulas import OPERATORS, Primitives, compute
from treadle_testkit.arrays import Kernels

_erfc = np.vectorize(math.erfc, otypes=[np.float32])
_PRIMITIVES: Primitives = {
    **OPERATORS,
    **{name: getattr(np, name) for name in ("where", "minimum", "maximum")},
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh")},
    "fma": lambda a, b, c: a * b + c,
    "normal_tail": lambda x: _erfc(x / math.sqrt(2)) / 2,
}

KERNELS: Kernels = {
    "copy": lambda x, dtype: arrays.convert(x, dtype),
    "full": lambda shape, value, dtype: value,
    **{
        name: partial(compute, op.expression, _PRIMITIVES)
        for name, op in PUBLIC.items()
        if isinstance(op, Elementwise)
    },
}
