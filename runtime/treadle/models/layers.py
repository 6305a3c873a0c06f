"""The layers that every kind of network shares."""

from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias

from treadle import DataType, TensorLike, TensorOps
from treadle.models.tensors import Module, Parameter, Tensors

Layer: TypeAlias = Callable[[TensorLike], TensorLike]

Activation: TypeAlias = Literal[
    "silu", "swish", "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"
]
"""As transformers names them."""


def activate(ops: TensorOps, activation: Activation, x: TensorLike) -> TensorLike:
    match activation:
        case "silu" | "swish":
            return ops.silu(x)
        case "relu":
            return ops.relu(x)
        case "gelu":
            return ops.gelu(x)
        case "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh":
            return ops.gelu(x, "tanh")


def _value(parameter: Parameter | None) -> TensorLike | None:
    return None if parameter is None else parameter.value


class Linear(Module):
    """`rows` takes some of the outputs of a fused matrix. A `transposed` one is `[in, out]`."""

    def __init__(
        self,
        tensors: Tensors,
        inputs: int,
        outputs: int,
        bias: bool = False,
        *,
        quantizable: bool = True,
        rows: range | None = None,
        transposed: bool = False,
    ) -> None:
        super().__init__(tensors)
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        self.weight = tensors.take(
            "weight", shape, quantizable=quantizable, packable=True, rows=rows, transpose=transposed
        )
        self.bias = tensors.take("bias", (outputs,), rows=rows) if bias else None

    def __call__(self, x: TensorLike) -> TensorLike:
        return self.ops.linear(x, self.weight.value, _value(self.bias))


class Embedding(Module):
    def __init__(self, tensors: Tensors, count: int, width: int, quantizable: bool = True) -> None:
        super().__init__(tensors)
        self.weight = tensors.take("weight", (count, width), quantizable=quantizable)

    def __call__(self, ids: TensorLike) -> TensorLike:
        return self.ops.embedding(self.weight.value, ids, self.tensors.dtype)

    def project(self, x: TensorLike) -> TensorLike:
        """The table as an output layer that is tied to it."""
        return self.ops.linear(x, self.weight.value)


class RMSNorm(Module):
    """`offset` is added to the stored weight."""

    def __init__(self, tensors: Tensors, width: int, eps: float, offset: float = 0.0) -> None:
        super().__init__(tensors)
        dtype = DataType.FLOAT32 if offset else None  # The sum has more digits than 16 bits hold.
        self.weight, self.eps = tensors.take("weight", (width,), offset=offset, dtype=dtype), eps

    def __call__(self, x: TensorLike) -> TensorLike:
        return self.ops.rms_norm(x, self.weight.value, self.eps)


class LayerNorm(Module):
    def __init__(self, tensors: Tensors, width: int, eps: float, bias: bool = True) -> None:
        super().__init__(tensors)
        # Rounding these would move every token the same way, so pooling would not average it out.
        take = partial(tensors.take, shape=(width,), dtype=DataType.FLOAT32)
        self.weight, self.eps = take("weight"), eps
        self.bias = take("bias") if bias else None

    def __call__(self, x: TensorLike) -> TensorLike:
        return self.ops.layer_norm(x, self.weight.value, _value(self.bias), self.eps)


class MLP:
    """`down(activation(up(x)))`."""

    def __init__(self, up: Linear, activation: Activation, down: Linear) -> None:
        self.up, self.down = up, down
        self.activation: Activation = activation

    def __call__(self, x: TensorLike) -> TensorLike:
        return self.down(activate(self.up.ops, self.activation, self.up(x)))
