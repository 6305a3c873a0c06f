"""The layers that BERT and its relatives share."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle import TensorLike
from treadle.models.encoding.packing import Packed, join
from treadle.models.layers import MLP, Activation, Embedding, LayerNorm, Linear
from treadle.models.tensors import Module, Tensors

OLD_NORM_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}


class BlockSizes(NamedTuple):
    width: int
    inner: int
    heads: int
    activation: Activation
    eps: float


class BlockNames(NamedTuple):
    """Where a family keeps each layer of a block."""

    query: str
    key: str
    value: str
    out: str
    attention_norm: str
    up: str
    down: str
    output_norm: str


class PostNormBlock(Module):
    """Attention and then a feed-forward layer, each added to its input and normalized."""

    def __init__(self, tensors: Tensors, names: BlockNames, sizes: BlockSizes) -> None:
        super().__init__(tensors)
        self.sizes, width = sizes, sizes.width
        self.query, self.key, self.value, self.out = (
            Linear(tensors.at(name), width, width, bias=True)
            for name in (names.query, names.key, names.value, names.out)
        )
        self.attention_norm = LayerNorm(tensors.at(names.attention_norm), width, sizes.eps)
        self.mlp = MLP(
            Linear(tensors.at(names.up), width, sizes.inner, bias=True),
            sizes.activation,
            Linear(tensors.at(names.down), sizes.inner, width, bias=True),
        )
        self.output_norm = LayerNorm(tensors.at(names.output_norm), width, sizes.eps)

    def __call__(self, x: TensorLike, batch: Packed, bias: TensorLike | None) -> TensorLike:
        x = self.attention_norm(x + self.out(self.attend(x, batch, bias)))
        return self.output_norm(x + self.mlp(x))

    def attend(self, x: TensorLike, batch: Packed, bias: TensorLike | None) -> TensorLike:
        ops, attended = self.ops, []
        projected = (
            batch.by_run(ops, project(x), self.sizes.heads, -1)
            for project in (self.query, self.key, self.value)
        )
        for run, *parts in zip(batch.runs, *projected, strict=True):
            q, k, v = (ops.transpose(part, 1, 2) for part in parts)
            corner = None if bias is None else bias[:, : run.length, : run.length]
            heads = ops.attention(q, k, v, bias=corner)
            attended.append(ops.transpose(heads, 1, 2).reshape((-1, self.sizes.width)))
        return join(ops, attended)


class Embeddings(Module):
    """The normalized sum of a vector for the token, one for its position and one for its type."""

    def __init__(
        self, tensors: Tensors, sizes: BlockSizes, words: int, positions: int, types: int = 0
    ) -> None:
        super().__init__(tensors)

        def small_table(name: str, count: int) -> Embedding:
            return Embedding(tensors.at(name), count, sizes.width, quantizable=False)

        self.words = Embedding(tensors.at("word_embeddings"), words, sizes.width)
        self.positions = small_table("position_embeddings", positions)
        self.types = small_table("token_type_embeddings", types) if types else None
        self.norm = LayerNorm(tensors.at("LayerNorm"), sizes.width, sizes.eps)
        tensors.ignore(r"embeddings\.(position|token_type)_ids")

    def __call__(self, batch: Packed) -> TensorLike:
        x = self.words(batch.ids)
        if self.types is not None:
            x = x + self.types(batch.type_ids)
        return self.norm(x + self.positions(batch.positions))


class Classifier(Module):
    """Two dense layers, with an activation between them."""

    def __init__(
        self,
        hidden: Tensors,
        activation: Literal["tanh", "relu"],
        out: Tensors,
        width: int,
        labels: int,
    ) -> None:
        super().__init__(out)
        self.hidden = Linear(hidden, width, width, bias=True, quantizable=False)
        self.activation = activation
        self.out = Linear(out, width, labels, bias=True, quantizable=False)

    def __call__(self, x: TensorLike) -> TensorLike:
        activate = self.ops.tanh if self.activation == "tanh" else self.ops.relu
        return self.out(activate(self.hidden(x)))


def positions_after_padding(ids: NDArray[np.int32], padding: int) -> NDArray[np.integer]:
    """RoBERTa's: they count on from the padding token's id, which is that token's own position."""
    counted = ids != padding
    return np.where(counted, padding + np.cumsum(counted), padding)
