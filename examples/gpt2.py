"""GPT-2, greedily, with a paged cache and a captured decode step.

python examples/gpt2.py "The best way to learn a new language is"
"""

import argparse
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import closing
from functools import partial
from pathlib import Path

import anyio
from tokenizers import Tokenizer

import treadle
from hub import locate
from treadle import ComputeBackend, KVCache, TensorLike

MODEL = "openai-community/gpt2"
PAGE_SIZE = 64


class GPT2:
    def __init__(self, backend: ComputeBackend, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self.backend, self.folder = backend, folder
        self.layers, self.heads, self.width = config["n_layer"], config["n_head"], config["n_embd"]
        self.context, self.end = config["n_positions"], config["eos_token_id"]
        self.eps = config["layer_norm_epsilon"]

    async def load(self) -> None:
        await self.backend.weights.load(self.folder)
        await self.backend.run(self._arrange)

    def _arrange(self) -> None:
        weights = self.backend.weights
        for name in list(weights):
            if name.endswith(".attn.bias"):  # A causal mask, which paged attention does not need.
                weights.remove(name)
            elif ".c_" in name and name.endswith(".weight"):  # The file has these as [in, out].
                weights.put(name, weights[name].to_numpy().T, replace=True)

    def _linear(self, name: str, x: TensorLike) -> TensorLike:
        weights = self.backend.weights
        return self.backend.ops.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def _norm(self, name: str, x: TensorLike) -> TensorLike:
        weight, bias = self.backend.weights[f"{name}.weight"], self.backend.weights[f"{name}.bias"]
        return self.backend.ops.layer_norm(x, weight, bias, self.eps)

    def step(
        self, caches: list[KVCache], table: TensorLike, ids: TensorLike, positions: TensorLike
    ) -> TensorLike:
        """Add one sequence's tokens to the caches, and give the likeliest next token."""
        ops, weights = self.backend.ops, self.backend.weights
        paging = table, self.backend.factory.zeros_like(ids), positions
        x = ops.embedding(weights["wte.weight"], ids)
        x += ops.embedding(weights["wpe.weight"], positions)
        for layer, cache in enumerate(caches):
            at = f"h.{layer}"
            qkv = self._linear(f"{at}.attn.c_attn", self._norm(f"{at}.ln_1", x))
            q, k, v = ops.split(qkv.reshape((len(ids), 3 * self.heads, -1)), [self.heads] * 3, 1)
            ops.write_kv(cache, k, v, *paging)
            mixed = ops.paged_attention(q, cache, *paging)
            x += self._linear(f"{at}.attn.c_proj", mixed.reshape(x.shape))
            hidden = self._linear(f"{at}.mlp.c_fc", self._norm(f"{at}.ln_2", x))
            x += self._linear(f"{at}.mlp.c_proj", ops.gelu(hidden, "tanh"))
        return ops.argmax(ops.linear(self._norm("ln_f", x[-1:]), weights["wte.weight"]))

    async def stream(self, prompt: list[int], max_tokens: int) -> AsyncIterator[int]:
        """Up to `max_tokens` more tokens. It stops early at the end of the text or the context."""
        backend, factory = self.backend, self.backend.factory
        ints = partial(factory.from_numpy, dtype="int64")
        length = min(len(prompt) + max_tokens, self.context)
        pages, dim = -(-length // PAGE_SIZE), self.width // self.heads
        caches = [factory.kv_cache(pages, PAGE_SIZE, self.heads, dim) for _ in range(self.layers)]
        step = partial(self.step, caches, ints([range(pages)]))
        with closing(await backend.capture(step, ints([0]), ints([0]))) as decode:
            token = await backend.run(step, ints(prompt), ints(range(len(prompt))))
            for position in range(len(prompt), length):
                if (chosen := token.tolist()[0]) == self.end:
                    return
                yield chosen
                if position + 1 < length:
                    token = await backend.run(decode, token, ints([position]))


async def main(options: argparse.Namespace) -> None:
    folder = locate(MODEL)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    async with treadle.registry.create(options.backend) as backend:
        model = GPT2(backend, folder)
        await model.load()
        prompt = tokenizer.encode(options.prompt).ids or [model.end]
        tokens, times = [], []
        async for token in model.stream(prompt, options.max_tokens):
            tokens.append(token)
            times.append(time.perf_counter())
    print(options.prompt + tokenizer.decode(tokens))
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2.")
    parser.add_argument("prompt")
    parser.add_argument("--max-tokens", type=int, default=40)
    parser.add_argument("--backend", default="cpu")
    anyio.run(main, parser.parse_args())
