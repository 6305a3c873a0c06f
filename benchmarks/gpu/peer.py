"""PyTorch's side, in bfloat16 unless told otherwise, with its fused norms and attention.

Its work never waits for the device or reads a result, so one graph can hold all of a job.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.gpu.bench import Work
from benchmarks.gpu.sizes import Shape
from benchmarks.gpu.weights import Matrix

_LONGEST = 8192


class Peer:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.has_graphs = self.device.type == "cuda"
        torch.set_grad_enabled(False)

    def random(self, *shape: int, dtype: str = "bfloat16") -> Any:
        return torch.randn(shape, dtype=getattr(torch, dtype), device=self.device)

    def eager(self, work: Work) -> Work:
        """It has run once already, so that a failure comes now and not in the race."""

        def run() -> None:
            work()
            torch.get_device_module(self.device).synchronize()

        run()
        return run

    def graph(self, work: Work) -> Work:
        """Keep `work` for as long, since a graph does not hold its tensors."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):  # Libraries set up their workspaces for each stream.
            self.eager(work)
        # Relaxed, since Treadle's threads may free memory meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            work()
        return self.eager(graph.replay)

    def copy(self, nbytes: int, repeats: int) -> Work:
        source, target = self.random(2, nbytes // 2)
        return lambda: [target.copy_(source) for _ in range(repeats)]

    def products(self, shape: tuple[int, int], rows: int, dtype: str, repeats: int) -> Work:
        x, weights = self.random(rows, shape[1], dtype=dtype), self.random(2, *shape, dtype=dtype)
        return lambda: [functional.linear(x, weights[turn % 2]) for turn in range(repeats)]

    def attention(self, shape: Shape, batch: int, queries: int, keys: int, repeats: int) -> Work:
        q = self.random(batch, shape.heads, queries, shape.head_dim)
        k, v = self.random(2, batch, shape.kv_heads, keys, shape.head_dim)
        return lambda: [_attend(q, k, v) for _ in range(repeats)]

    def llama(self, shape: Shape, matrices: dict[str, Matrix]) -> "Llama":
        return Llama(self, shape, matrices)

    def encoder(self, shape: Shape, texts: list[list[int]], repeats: int) -> Work:
        """`TransformerEncoder` has BERT's layers, and runs them through its fused path."""
        sizes = shape.width, shape.heads, shape.inner
        layer = nn.TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True)
        layers = nn.TransformerEncoder(layer, shape.layers, enable_nested_tensor=False)
        layers = layers.to(self.device, torch.bfloat16).eval()
        ids = torch.tensor(texts, device=self.device)
        table = self.random(shape.vocabulary, shape.width)
        positions = self.random(ids.shape[1], shape.width)

        def embed() -> Any:
            x = functional.layer_norm(functional.embedding(ids, table) + positions, [shape.width])
            return layers(x).float().mean(1)

        return lambda: [embed() for _ in range(repeats)]


def _attend(q: Any, k: Any, v: Any) -> Any:
    """Either a whole prompt, or one token of each sequence."""
    is_prompt = q.shape[2] > 1
    return functional.scaled_dot_product_attention(q, k, v, is_causal=is_prompt, enable_gqa=True)


class Llama:
    """With a static cache, and one product for the matrices that share an input."""

    def __init__(self, peer: Peer, shape: Shape, matrices: dict[str, Matrix]) -> None:
        self._peer, self._shape, dim = peer, shape, shape.head_dim
        w = {}
        for name, matrix in matrices.items():
            values = torch.tensor(matrix.values, dtype=torch.bfloat16, device=peer.device)
            w[name] = matrix.repeated(values)
        for name in "attn_q", "attn_k":  # A GGUF rotates neighbours, and this rotates halves.
            w[name] = w[name].unflatten(0, (-1, dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        joined = ["attn_q", "attn_k", "attn_v"], ["attn_output"], ["ffn_gate", "ffn_up"]
        self._layers = [
            [torch.cat([w[name] for name in names]) for names in (*joined, ["ffn_down"])]
            for _ in range(shape.layers)
        ]
        self._table, self._output = w["token_embd"], w["output"]
        self._gain = torch.ones_like(self._table[0])
        angles = torch.outer(torch.arange(_LONGEST), 1e4 ** (torch.arange(0, dim, 2) / -dim))
        self._cos = torch.cat([angles.cos(), angles.cos()], 1).to(self._gain)
        self._sin = torch.cat([-angles.sin(), angles.sin()], 1).to(self._gain)

    def _norm(self, x: Any) -> Any:
        return functional.rms_norm(x, self._gain.shape, self._gain, 1e-5)

    def _caches(self, batch: int, length: int) -> Any:
        layers, heads, dim = self._shape.layers, self._shape.kv_heads, self._shape.head_dim
        return self._peer.random(layers, 2, batch, heads, length, dim)

    def _stream(self, ids: Any, caches: Any, start: int) -> Any:
        heads, kv_heads, dim = self._shape.heads, self._shape.kv_heads, self._shape.head_dim
        end = start + ids.shape[1]
        cos, sin = self._cos[start:end], self._sin[start:end]
        stream = functional.embedding(ids, self._table)
        for (qkv, out, gate_up, down), (keys, values) in zip(self._layers, caches, strict=True):
            x = functional.linear(self._norm(stream), qkv).unflatten(2, (-1, dim)).transpose(1, 2)
            qk, v = x.split([heads + kv_heads, kv_heads], 1)
            q, k = (qk * cos + qk.roll(dim // 2, -1) * sin).split([heads, kv_heads], 1)
            keys[:, :, start:end], values[:, :, start:end] = k, v
            x = _attend(q, keys[:, :, :end], values[:, :, :end])
            stream = stream + functional.linear(x.transpose(1, 2).flatten(2), out)
            gate, up = functional.linear(self._norm(stream), gate_up).chunk(2, -1)
            stream = stream + functional.linear(functional.silu(gate) * up, down)
        return stream

    def _logits(self, stream: Any) -> Any:
        return functional.linear(self._norm(stream), self._output)

    def _next(self, ids: Any, caches: Any, start: int) -> Any:
        return self._logits(self._stream(ids, caches, start)[:, -1:]).argmax(-1)

    def logits(self, prompt: list[int]) -> Any:
        ids = torch.tensor([prompt], device=self._peer.device)
        stream = self._stream(ids, self._caches(1, len(prompt)), 0)
        return self._logits(stream)[0].float().cpu().numpy()

    def prompt(self, prompt: list[int]) -> Work:
        ids, caches = torch.tensor([prompt], device=self._peer.device), self._caches(1, len(prompt))
        return lambda: self._next(ids, caches, 0)

    def decode(self, batch: int, context: int, steps: int) -> Work:
        first = torch.ones((batch, 1), dtype=torch.int64, device=self._peer.device)
        caches = self._caches(batch, context)

        def work() -> None:
            ids = first
            for position in range(context - steps, context):
                ids = self._next(ids, caches, position)

        return work
