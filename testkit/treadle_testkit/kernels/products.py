"""The mock's kernels for products and lookups."""

from typing import Any

from treadle_interfaces import DataType
from treadle_testkit.arrays import Array, Kernels, check_range


def matmul(a: Array, b: Array, transpose_b: bool) -> Any:
    return a @ (b.mT if transpose_b else b)


def linear(x: Array, weight: Array, bias: Array | None, precise: bool) -> Any:
    return x @ weight.T + (0 if bias is None else bias)


def embedding(table: Array, ids: Array, dtype: DataType) -> Any:
    return table[check_range("embedding", "id", ids, 0, len(table))]


KERNELS: Kernels = {
    "matmul": matmul,
    "linear": linear,
    "embedding": embedding,
    "dequantize": lambda weight: weight,
}
