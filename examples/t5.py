"""Flan-T5, greedily: an encoder and decoder with position biases and cross-attention.

python examples/t5.py "translate English to German: The house is wonderful."
"""

import argparse
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import anyio
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import treadle
from treadle import ComputeBackend, KVCache, TensorLike
from treadle.models import Source, Tokenizer, locate

MODEL = "google/flan-t5-small"


def buckets(distances: NDArray[Any], count: int, farthest: int) -> NDArray[np.int64]:
    """Near distances get a bucket each, and the rest share theirs on a log scale."""
    exact = count // 2
    far = exact + np.emath.logn(farthest / exact, distances.clip(exact) / exact) * (count - exact)
    return np.where(distances < exact, distances, (far + 1e-6).clip(max=count - 1)).astype(np.int64)


class T5:
    """Each prompt of a batch has one page of each cache."""

    def __init__(self, backend: ComputeBackend, source: Source) -> None:
        self.backend, self.ops, self.tensor = backend, backend.ops, backend.factory.from_numpy
        self.config = config = source.json("config.json") or {}
        if config.get("feed_forward_proj") != "gated-gelu":
            raise ValueError(f"{source.name} is not a T5 with gated-gelu layers, as Flan-T5 is")
        self.head_shape = config["num_heads"], config["d_kv"]
        self.buckets = config["relative_attention_num_buckets"]
        self.farthest = config["relative_attention_max_distance"]

    def _linear(self, name: str, x: TensorLike) -> TensorLike:
        return self.ops.linear(x, self.backend.weights[f"{name}.weight"])

    def _norm(self, prefix: str, x: TensorLike) -> TensorLike:
        weight = self.backend.weights[f"{prefix}layer_norm.weight"]
        return self.ops.rms_norm(x, weight, self.config["layer_norm_epsilon"])

    def _heads(self, name: str, x: TensorLike) -> TensorLike:
        return self._linear(name, x).reshape((*x.shape[:-1], *self.head_shape))

    def _feed_forward(self, at: str, x: TensorLike) -> TensorLike:
        h, at = self._norm(at, x), f"{at}DenseReluDense"
        gate = self.ops.gelu(self._linear(f"{at}.wi_0", h), "tanh")
        return x + self._linear(f"{at}.wo", gate * self._linear(f"{at}.wi_1", h))

    def _bias(self, stack: str, ids: NDArray[np.int64]) -> TensorLike:
        """`[heads, *ids.shape]`. A stack's layers all use its first layer's table."""
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        found = self.ops.embedding(self.backend.weights[name], self.tensor(ids))
        return self.backend.factory.from_tensor(self.ops.permute(found, (-1, *range(ids.ndim))))

    def _caches(self, pages: int, length: int) -> list[KVCache]:
        make = partial(
            self.backend.factory.kv_cache, pages, length // 16 * 16 + 16, *self.head_shape
        )
        return [make() for _ in range(self.config["num_decoder_layers"])]

    def encode(self, prompts: Sequence[list[int]]) -> list[KVCache]:
        """The keys and values that each decoder layer attends to."""
        ops, batch, length = self.ops, len(prompts), max(map(len, prompts))
        ids = self.tensor([prompt + [-1] * (length - len(prompt)) for prompt in prompts])
        real, ahead, half = ids >= 0, np.arange(1 - length, length), self.buckets // 2
        by_offset = buckets(abs(ahead), half, self.farthest) + half * (ahead > 0)
        bias = self._bias("encoder", sliding_window_view(by_offset, length)[::-1])
        x = ops.embedding(self.backend.weights["shared.weight"], ops.maximum(ids, 0))
        for at in (f"encoder.block.{layer}.layer" for layer in range(self.config["num_layers"])):
            h, own = self._norm(f"{at}.0.", x), f"{at}.0.SelfAttention"
            q, k, v = (ops.transpose(self._heads(f"{own}.{n}", h), 1, 2) for n in "qkv")
            mixed = ops.attention(q, k, v, real[:, None, None], scale=1.0, bias=bias)
            x += self._linear(f"{own}.o", ops.transpose(mixed, 1, 2).reshape((batch, length, -1)))
            x = self._feed_forward(f"{at}.1.", x)

        x = self._norm("encoder.final_", x).reshape((batch * length, -1))
        table = self.tensor(np.arange(batch)[:, None])
        sequences = ops.where(real, table, -1).reshape(-1)
        positions = self.tensor(np.tile(np.arange(length), batch))
        caches = self._caches(batch, length)
        for layer, cache in enumerate(caches):
            at = f"decoder.block.{layer}.layer.1.EncDecAttention"
            k, v = (self._heads(f"{at}.{n}", x) for n in "kv")
            ops.write_kv(cache, k, v, table, sequences, positions)
        return caches

    def step(
        self,
        caches: Sequence[tuple[KVCache, KVCache]],
        ends: TensorLike,
        tokens: TensorLike,
        positions: TensorLike,
    ) -> TensorLike:
        """Take in one token for each prompt, and give the logits of the next."""
        ops, rows = self.ops, self.tensor(np.arange(len(tokens)))
        paging = rows[:, None], rows
        distances = buckets(np.arange(self.farthest), self.buckets, self.farthest)
        bias = self._bias("decoder", distances)
        x = ops.embedding(self.backend.weights["shared.weight"], tokens)
        for layer, (past, encoded) in enumerate(caches):
            at = f"decoder.block.{layer}.layer"
            h, own = self._norm(f"{at}.0.", x), f"{at}.0.SelfAttention"
            q, k, v = (self._heads(f"{own}.{n}", h) for n in "qkv")
            ops.write_kv(past, k, v, *paging, positions)
            mixed = ops.paged_attention(q, past, *paging, positions, 1.0, distance_bias=bias)
            x += self._linear(f"{own}.o", mixed.reshape((len(x), -1)))
            q = self._heads(f"{at}.1.EncDecAttention.q", self._norm(f"{at}.1.", x))
            mixed = ops.paged_attention(q, encoded, *paging, ends, 1.0)
            x += self._linear(f"{at}.1.EncDecAttention.o", mixed.reshape((len(x), -1)))
            x = self._feed_forward(f"{at}.2.", x)
        return self._linear("lm_head", self._norm("decoder.final_", x))

    async def generate(self, prompts: Sequence[list[int]], max_tokens: int) -> list[list[int]]:
        """Each prompt's answer, up to and including the token that ends it."""
        backend, end = self.backend, self.config["eos_token_id"]
        encoded = await backend.run(self.encode, prompts)
        past = await backend.run(self._caches, len(prompts), max_tokens)
        ends = self.tensor([len(prompt) - 1 for prompt in prompts])
        step = partial(self.step, list(zip(past, encoded, strict=True)), ends)

        def advance(tokens: TensorLike, positions: TensorLike) -> tuple[TensorLike, TensorLike]:
            return self.ops.argmax(step(tokens, positions)), positions + 1

        state = ends * 0 + self.config["decoder_start_token_id"], ends * 0
        answers: list[list[int]] = [[] for _ in prompts]
        with closing(await backend.capture(advance, *state)) as graph:
            for _ in range(max_tokens):
                state = await backend.run(graph, *state)
                for answer, token in zip(answers, state[0].tolist(), strict=True):
                    if answer[-1:] != [end]:
                        answer.append(token)
                if all(answer[-1] == end for answer in answers):
                    break
        return answers


async def main(options: argparse.Namespace) -> None:
    source = locate(options.model)
    tokenizer = Tokenizer.read(source)
    prompts = [tokenizer.encode_prompt(text.strip()) for text in options.prompts]
    async with treadle.registry.create(options.backend) as backend:
        model = T5(backend, source)
        await backend.weights.load(source.download(), quantize=options.quantize)
        await model.generate(prompts, 1)  # Loads the kernels.
        start = time.perf_counter()
        answers = await model.generate(prompts, options.max_tokens)
        rate = sum(map(len, answers)) / (time.perf_counter() - start)
    print(*map(tokenizer.decode, answers), sep="\n")
    print(f"{rate:.1f} tokens/s, with the encoder", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer some prompts with Flan-T5.")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default=MODEL, help="a Hub name or a folder")
    parser.add_argument("--quantize", metavar="TYPE", help="such as q8_0")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--backend", default="cpu")
    anyio.run(main, parser.parse_args())
