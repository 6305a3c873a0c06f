"""What a family that generates text gives the engine."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from treadle import KVCache, TensorLike
from treadle.models.layers import Layer
from treadle.models.tensors import Module


class Batch(NamedTuple):
    """Tokens from any number of sequences, in one flat list."""

    ids: TensorLike
    sequences: TensorLike
    """Each token's row of `block_table`, or -1 for padding."""
    positions: TensorLike
    lengths: TensorLike
    """The length of each token's sequence, with any of its prompt that is still to come."""
    block_table: TensorLike
    wanted: TensorLike | None = None
    """Which tokens need logits. None means all of them."""


class Sizes(NamedTuple):
    """`RotarySettings.sizes` fills them in."""

    vocabulary: int
    context: int
    """The most tokens that a sequence may have."""
    width: int
    kv_heads: int
    head_dim: int
    rescaled_after: int | None
    """A sequence that grows past this length needs its cache computed again, as with LongRoPE."""


class Block(Protocol):
    """One layer. Each half takes the residual stream, `[tokens, width]`, and returns it.

    They are apart so that the last `feed_forward` can skip the tokens that need no logits.
    """

    def attend(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike: ...
    def feed_forward(self, x: TensorLike) -> TensorLike: ...


class Decoder(Module):
    """A family's constructor sets these attributes."""

    sizes: Sizes
    embedding: Layer
    blocks: Sequence[Block]
    norm: Layer
    head: Layer

    def embed(self, batch: Batch) -> TensorLike:
        """The residual stream before the first block."""
        return self.embedding(batch.ids)

    def logits(self, x: TensorLike) -> TensorLike:
        """From the residual stream after the last block."""
        return self.head(self.norm(x))

    def forward(self, batch: Batch, caches: Sequence[KVCache]) -> TensorLike:
        """Add the batch to the caches, and give the logits of the tokens that want them."""
        return self.logits(self.run_blocks(self.embed(batch), batch, caches))

    def run_blocks(
        self, x: TensorLike, batch: Batch, caches: Sequence[KVCache], first: int = 0
    ) -> TensorLike:
        """Run a block for each cache. After the model's last, only the wanted tokens are left."""
        for block, cache in zip(self.blocks[first:], caches, strict=False):
            x = block.attend(x, batch, cache)
            if block is self.blocks[-1] and batch.wanted is not None:
                x = self.ops.take(x, batch.wanted, axis=0)
            x = block.feed_forward(x)
        return x
