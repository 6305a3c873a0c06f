"""A whole Treadle backend: a few NumPy primitives, from which Treadle composes the other ops.

`pip install .` in this folder, and `treadle.registry.create("tiny")` finds it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import treadle
from treadle.engine import (
    Call,
    Engine,
    Job,
    Operands,
    Options,
    Program,
    Tensor,
    convert,
    host,
    out_of_range,
    supported_ops,
)


def embedding(table: Any, ids: Any, dtype: treadle.DataType) -> Any:
    for wrong in ids[(ids < 0) | (ids >= len(table))]:  # Indices are data: only we can check them.
        raise out_of_range("embedding", "id", wrong, 0, len(table))
    return table[ids]


# Each takes its op's arguments in order, already checked.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "copy": convert,
    "full": lambda shape, value, dtype: value,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "where": np.where,
    "concat": np.concatenate,
    "argmax": np.argmax,
    "sum": lambda x, axis, keepdims: x.sum(axis, keepdims=keepdims),
    "max": lambda x, axis, keepdims: x.max(axis, keepdims=keepdims),
    "matmul": lambda a, b, transpose_b: a @ (b.mT if transpose_b else b),
    "embedding": embedding,
}


def to_numpy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return host.view(value).astype(np.float32) if value.dtype.is_float else host.view(value)
    return tuple(map(to_numpy, value)) if isinstance(value, tuple) else value


class TinyEngine(Engine):
    name = "tiny"

    def capabilities(self) -> treadle.BackendCapabilities:
        return treadle.BackendCapabilities(
            supported_devices=(self.device,),
            supported_dtypes=frozenset(treadle.DataType),
            supported_ops=supported_ops(PRIMITIVES),  # Those, and all that they compose.
            total_memory=self.memory()[0],
            architecture="numpy",
            supports_flash_attention=True,
            supports_graphs=True,
        )

    def prepare(self, call: Call) -> Program | None:
        def run(operands: Operands, job: Job) -> None:
            args, (output,) = call.bind(operands)
            with np.errstate(all="ignore"):
                result = PRIMITIVES[call.op](*map(to_numpy, args.values()))
            self.upload(output, np.asarray(result))

        return Program(run) if call.op in PRIMITIVES else None


def create(**options: Any) -> treadle.Backend:
    return treadle.Backend(TinyEngine(), Options.read("tiny", **options).memory_limit)
