"""A family of your own: OLMo, which has norms without weights, and may clip q, k and v.

python examples/own_family.py allenai/OLMo-1B-hf "The capital of France is"
"""

import sys

import anyio
import numpy as np
from pydantic import PositiveFloat, PositiveInt

import treadle
from treadle import KVCache, TensorLike, models
from treadle.models import Batch, Tensors
from treadle.models.layers import Linear


class OlmoSettings(models.RotarySettings):
    """Every key that transformers' OLMo reads, beyond those of Llama's that it inherits."""

    vocab_size: PositiveInt = 50304
    attention_bias: bool = False
    clip_qkv: PositiveFloat | None = None


class Norm(models.Module):
    def __init__(self, tensors: Tensors, width: int) -> None:
        super().__init__(tensors)
        self.ones = tensors.derive("ones", lambda: np.ones(width, np.float32))

    def __call__(self, x: TensorLike) -> TensorLike:
        return self.ops.layer_norm(x, self.ones.value, eps=1e-5)


class ClippedLinear(Linear):
    def __init__(self, tensors: Tensors, outputs: int, settings: OlmoSettings) -> None:
        super().__init__(tensors, settings.hidden_size, outputs, settings.attention_bias)
        self.limit = settings.clip_qkv

    def __call__(self, x: TensorLike) -> TensorLike:
        y = super().__call__(x)
        return y if self.limit is None else self.ops.clip(y, -self.limit, self.limit)


class OlmoBlock:
    def __init__(self, model: "Olmo", tensors: Tensors, settings: OlmoSettings) -> None:
        width, head_dim, bias = settings.hidden_size, settings.head_width, settings.attention_bias
        queries, keys = settings.num_attention_heads * head_dim, settings.kv_heads * head_dim
        qkv = [
            ClippedLinear(tensors.at(f"self_attn.{name}_proj"), outputs, settings)
            for name, outputs in (("q", queries), ("k", keys), ("v", keys))
        ]
        out = Linear(tensors.at("self_attn.o_proj"), queries, width, bias)
        self.norm = model.norm
        self.attention = models.Attention(tensors, qkv, out, head_dim, rotary=model.rotary)
        self.mlp = models.GatedMLP(
            tensors.at("mlp"), width, settings.intermediate_size, settings.hidden_act
        )

    def attend(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike:
        return x + self.attention(self.norm(x), batch, cache)

    def feed_forward(self, x: TensorLike) -> TensorLike:
        return x + self.mlp(self.norm(x))


class Olmo(models.Decoder):
    def __init__(self, tensors: Tensors, settings: OlmoSettings) -> None:
        super().__init__(tensors)
        vocabulary, width, head_dim = settings.vocab_size, settings.hidden_size, settings.head_width
        self.embedding, self.head = models.embedding_and_head(
            tensors, "model.embed_tokens", vocabulary, width, settings.tie_word_embeddings
        )
        self.norm = Norm(tensors, width)
        self.rotary = models.Rotary(tensors, settings.rope, head_dim)
        self.blocks = [
            OlmoBlock(self, tensors.at(f"model.layers.{layer}"), settings)
            for layer in range(settings.num_hidden_layers)
        ]
        context, rescaled_after = settings.rope.context, self.rotary.rescaled_after
        self.sizes = models.Sizes(
            vocabulary, context, width, settings.kv_heads, head_dim, rescaled_after
        )

    def embed(self, batch: Batch) -> TensorLike:
        return self.embedding(batch.ids)

    def logits(self, x: TensorLike) -> TensorLike:
        return self.head(self.norm(x))


TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
"""What `treadle_testkit.write_checkpoint(folder, "olmo")` writes."""

models.register(models.Family("olmo", OlmoSettings, Olmo, tiny=TINY))


async def main(source: str, prompt: str) -> None:
    backend = treadle.registry.create("cpu")
    async with backend, models.LanguageModel(backend, source) as llm:
        print((await llm.generate(prompt, max_tokens=32)).text)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1], sys.argv[2])
