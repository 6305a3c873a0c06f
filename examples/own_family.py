"""A family written as its differences from Llama: OLMo has norms without weights, and may clip.

python examples/own_family.py allenai/OLMo-1B-hf "The capital of France is"
"""

import sys

import anyio
import numpy as np
from pydantic import PositiveFloat, PositiveInt

import treadle
from treadle import models
from treadle.models import QKV, Biases, Tensors
from treadle.models.families import llama
from treadle.models.layers import Layer


class OlmoSettings(models.RotarySettings):
    """Every key that transformers' OLMo reads, beyond those of Llama's that it inherits."""

    vocab_size: PositiveInt = 50304
    attention_bias: bool = False
    clip_qkv: PositiveFloat | None = None

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, out=self.attention_bias)


class Olmo(llama.Llama):
    settings: OlmoSettings

    def make_norm(self, tensors: Tensors, width: int | None = None) -> Layer:
        ones = tensors.derive("ones", lambda: np.ones(self.settings.hidden_size, np.float32))
        return lambda x: self.ops.layer_norm(x, ones.value, eps=1e-5)

    def make_qkv(self, tensors: Tensors) -> QKV:
        qkv, limit = super().make_qkv(tensors), self.settings.clip_qkv
        if limit is None:
            return qkv
        return lambda x: [self.ops.clip(each, -limit, limit) for each in qkv(x)]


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
