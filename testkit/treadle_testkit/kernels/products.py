"""The mock's kernels for products and lookups."""

from typing import Any

import numpy as np

from treadle.ops.products import EXPERT_LINEAR
from treadle_interfaces import DataType
from treadle_testkit.arrays import Array, Kernels, check_range


def matmul(a: Array, b: Array, transpose_b: bool) -> Any:
    return a @ (b.mT if transpose_b else b)


def linear(x: Array, weight: Array, bias: Array | None, precise: bool) -> Any:
    return x @ weight.T + (0 if bias is None else bias)


def expert_linear(
    x: Array, weight: Array, bias: Array | None, precise: bool, experts: Array
) -> Any:
    ids = check_range("linear", "expert", experts, 0, len(weight))
    rows = np.broadcast_to(x[:, None] if x.ndim == 2 else x, (*ids.shape, x.shape[-1]))
    result = np.empty((*ids.shape, weight.shape[1]), np.float32)
    for expert in np.unique(ids):
        own_bias = None if bias is None else bias[expert]
        result[ids == expert] = linear(rows[ids == expert], weight[expert], own_bias, precise)
    return result


def embedding(table: Array, ids: Array, dtype: DataType) -> Any:
    return table[check_range("embedding", "id", ids, 0, len(table))]


KERNELS: Kernels = {
    "matmul": matmul,
    "linear": linear,
    EXPERT_LINEAR: expert_linear,
    "embedding": embedding,
    "dequantize": lambda weight: weight,
}
