"""The sentence-transformers modules that follow pooling. Each maps `[texts, width]` in float32."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BeforeValidator

from treadle import TensorLike, TensorOps
from treadle.models.layers import LayerNorm, Linear
from treadle.models.settings import Settings, Size
from treadle.models.tensors import Module, Tensors


def torch_class(path: object) -> object:
    """`"tanh"` from `"torch.nn.modules.activation.Tanh"`. Other code's names stay whole."""
    is_torch = isinstance(path, str) and path.startswith("torch.nn.")
    return str(path).rpartition(".")[2].lower() if is_torch else path


DenseActivation: TypeAlias = Annotated[
    Literal["identity", "tanh", "sigmoid", "relu", "gelu", "silu"], BeforeValidator(torch_class)
]


class NormalizeSettings(Settings):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class DenseSettings(Settings):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: DenseActivation = "tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class Dense(Module):
    def __init__(self, tensors: Tensors, settings: DenseSettings) -> None:
        super().__init__(tensors)
        self.settings, widths = settings, (settings.in_features, settings.out_features)
        self.linear = Linear(tensors.at("linear"), *widths, settings.bias)
        projects_residual = settings.use_residual and settings.in_features != settings.out_features
        self.residual = Linear(tensors.at("residual"), *widths) if projects_residual else None

    def __call__(self, x: TensorLike) -> TensorLike:
        y = self.linear(x)
        if self.settings.activation_function != "identity":
            y = getattr(self.ops, self.settings.activation_function)(y)
        if self.settings.use_residual:
            y = y + (x if self.residual is None else self.residual(x))
        return y


def layer_norm(tensors: Tensors, width: int) -> LayerNorm:
    return LayerNorm(tensors.at("norm"), width, eps=1e-5)


def normalize(ops: TensorOps, x: TensorLike) -> TensorLike:
    """To unit length. A vector of zeros stays as it is."""
    return x / ops.clip(ops.sqrt(ops.sum(x * x, 1, keepdims=True)), min=1e-12)
