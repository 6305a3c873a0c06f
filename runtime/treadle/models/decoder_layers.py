"""The layers that decoders share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from treadle import DataType, KVCache, TensorLike
from treadle.models.decoder import Batch
from treadle.models.layers import Activation, Embedding, Layer, Linear, activate
from treadle.models.rope import Rotary
from treadle.models.tensors import Module, Parameter, Tensors

QKV: TypeAlias = Callable[[TensorLike], Sequence[TensorLike]]
"""Gives queries, keys and values, as `[tokens, heads, head_dim]` or with the last two as one."""


class Projections:
    """Several layers that take the same input, such as those of q, k and v."""

    def __init__(self, *layers: Layer) -> None:
        self.layers = layers

    def __call__(self, x: TensorLike) -> list[TensorLike]:
        return [layer(x) for layer in self.layers]


def split_linear(
    tensors: Tensors, inputs: int, outputs: Sequence[int], bias: bool, transposed: bool = False
) -> list[Linear]:
    """The projections that a checkpoint holds as one matrix. A graph runs them as one step."""
    return [
        Linear(tensors, inputs, sum(outputs), bias, rows=range(end - n, end), transposed=transposed)
        for n, end in zip(outputs, accumulate(outputs), strict=True)
    ]


def embedding_and_head(
    tensors: Tensors, name: str, vocabulary: int, width: int, tied: bool
) -> tuple[Embedding, Layer]:
    """A tied checkpoint may hold its table under either name. If it has both, each is used."""
    head = tensors.at("lm_head")
    if tied and head.has("weight") and not tensors.at(name).has("weight"):
        embedding = Embedding(head, vocabulary, width)
        return embedding, embedding.project
    embedding = Embedding(tensors.at(name), vocabulary, width)
    if tied and not head.has("weight"):
        return embedding, embedding.project
    return embedding, Linear(head, width, vocabulary, has_bias(head, False))


def has_bias(tensors: Tensors, stated: bool) -> bool:
    """A GGUF has no setting for biases: a projection has one if the file does."""
    return tensors.has("bias") if tensors.layout.is_gguf else stated


class Attention(Module):
    """Causal attention over a paged cache. `norms` apply to each head of the queries and keys."""

    def __init__(
        self,
        tensors: Tensors,
        qkv: QKV,
        out: Layer,
        head_dim: int,
        *,
        rotary: Rotary | None = None,
        norms: tuple[Layer, Layer] | None = None,
        scale: float | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__(tensors)
        self.qkv, self.out, self.head_dim = qkv, out, head_dim
        self.rotary, self.norms, self.window = rotary, norms, window
        self.scale = head_dim**-0.5 if scale is None else scale
        if rotary is not None:
            self.scale *= rotary.score_scale

    def __call__(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike:
        q, k, v = (each.reshape((len(x), -1, self.head_dim)) for each in self.qkv(x))
        if self.norms is not None:
            q, k = self.norms[0](q), self.norms[1](k)
        if self.rotary is not None:
            q, k = self.rotary(q, k, batch)
        places = batch.block_table, batch.sequences, batch.positions
        self.ops.write_kv(cache, k, v, *places)
        if cache.dtype is DataType.BFLOAT16:  # The fast products take both sides in that type.
            q = q.to_dtype(cache.dtype)
        heads = self.ops.paged_attention(q, cache, *places, self.scale, window=self.window)
        return self.out(heads.to_dtype(v.dtype).reshape((len(x), -1)))


@dataclass
class SequentialBlock:
    """Attention and then an MLP, each with a norm before it, as in Llama."""

    attention_norm: Layer
    attention: Attention
    mlp_norm: Layer
    mlp: Layer

    def attend(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike:
        return x + self.attention(self.attention_norm(x), batch, cache)

    def feed_forward(self, x: TensorLike) -> TensorLike:
        return x + self.mlp(self.mlp_norm(x))


class ParallelBlock(SequentialBlock):
    """Attention and the MLP both read the block's input, as in GPT-NeoX."""

    def attend(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike:
        return super().attend(x, batch, cache) + self.mlp(self.mlp_norm(x))

    def feed_forward(self, x: TensorLike) -> TensorLike:
        return x


class GatedMLP(Module):
    """`down(activation(gate(x)) * up(x))`. A `fused` one holds gate and up as one matrix."""

    def __init__(
        self,
        tensors: Tensors,
        width: int,
        inner: int,
        activation: Activation,
        bias: bool = False,
        fused: bool = False,
    ) -> None:
        super().__init__(tensors)
        self.activation: Activation = activation

        def linear(name: str, inputs: int, outputs: int) -> Linear:
            return Linear(tensors.at(name), inputs, outputs, has_bias(tensors.at(name), bias))

        if fused:
            self.gate, self.up = split_linear(tensors.at("gate_up_proj"), width, [inner] * 2, bias)
        else:
            self.gate, self.up = linear("gate_proj", width, inner), linear("up_proj", width, inner)
        self.down = linear("down_proj", inner, width)

    def __call__(self, x: TensorLike) -> TensorLike:
        gate, up = self.gate(x), self.up(x)
        return self.down(activate(self.ops, self.activation, gate) * up)


class MixtureOfExperts(Module):
    """Each token goes through the `chosen` gated MLPs that a router scores highest.

    Their results are weighted by the router's probabilities, which `renormalize` makes sum to 1.
    """

    def __init__(
        self,
        tensors: Tensors,
        width: int,
        inner: int,
        activation: Activation,
        *,
        experts: int,
        chosen: int,
        renormalize: bool,
    ) -> None:
        super().__init__(tensors)
        self.activation: Activation = activation
        self.experts, self.chosen, self.renormalize = experts, chosen, renormalize
        self.router = Linear(tensors.at("gate"), width, experts, quantizable=False)
        if tensors.has(name := "experts.gate_up_proj"):
            self.gate, self.up = (
                tensors.take(name, (experts, 2 * inner, width), quantizable=True, rows=rows)
                for rows in (range(inner), range(inner, 2 * inner))
            )
        else:
            self.gate = self._stack("gate_proj", (inner, width))
            self.up = self._stack("up_proj", (inner, width))
        self.down = self._stack("down_proj", (width, inner))

    def _stack(self, name: str, shape: tuple[int, int]) -> Parameter:
        """A file holds one tensor for all the experts, or one for each."""
        tensors = self.tensors.at("experts")
        names = [f"{expert}.{name}.weight" for expert in range(self.experts)]
        if tensors.has(name) or (tensors.layout.is_gguf and not tensors.has(names[0])):
            return tensors.take(name, (self.experts, *shape), quantizable=True)
        return tensors.take(names, shape, quantizable=True)

    def __call__(self, x: TensorLike) -> TensorLike:
        ops = self.ops
        scores = self.router(x).to_dtype("float32")
        if self.renormalize:
            best, ids = ops.top_k(scores, self.chosen)
            shares = ops.softmax(best)
        else:
            shares, ids = ops.top_k(ops.softmax(scores), self.chosen)
        gate, up = (ops.linear(x, each.value, experts=ids) for each in (self.gate, self.up))
        results = ops.linear(
            activate(ops, self.activation, gate) * up, self.down.value, experts=ids
        )
        return (results * shares.reshape((len(x), -1, 1))).sum(axis=1).to_dtype(x.dtype)
