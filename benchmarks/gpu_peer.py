"""PyTorch's side of the GPU benchmark, in bfloat16. Each job returns once the device is done."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


class Peer:
    def __init__(self, device: str) -> None:
        self._device = torch.device(device)

    def _random(self, *shape: int) -> Any:
        return 0.02 * torch.randn(shape, dtype=torch.bfloat16, device=self._device)

    def _job(self, work: Callable[[int], Any], repeats: int = 1) -> Callable[[], None]:
        def run() -> None:
            with torch.inference_mode():
                for turn in range(repeats):
                    work(turn)
            torch.get_device_module(self._device).synchronize()

        return run

    def copy(self, nbytes: int, repeats: int) -> Callable[[], None]:
        source, target = self._random(nbytes // 2), self._random(nbytes // 2)
        return self._job(lambda _: target.copy_(source), repeats)

    def product(self, shape: tuple[int, int], repeats: int) -> Callable[[], None]:
        x, weights = self._random(1, shape[1]), [self._random(*shape) for _ in range(2)]
        return self._job(lambda turn: functional.linear(x, weights[turn % 2]), repeats)

    def decode(self, sizes: Any) -> Callable[[], None]:
        """One token through a Llama, with a static cache and PyTorch's fused norm and attention."""
        dim = sizes.head_dim
        shapes = dict(sizes.matrices)
        table, gain = self._random(*shapes.pop("embedding")), self._random(sizes.width)
        shapes["cache"] = 2, 1, sizes.kv_heads, sizes.context, dim
        layers = [{n: self._random(*s) for n, s in shapes.items()} for _ in range(sizes.layers)]
        cos, sin = self._random(dim), self._random(dim)
        ids = torch.ones(1, dtype=torch.int64, device=self._device)

        def norm(x: Any) -> Any:
            return functional.rms_norm(x, gain.shape, gain, 1e-6)

        def rope(x: Any) -> Any:
            return x * cos + x.roll(dim // 2, -1) * sin

        def step(_: int) -> Any:
            stream = functional.embedding(ids, table)
            for w in layers:
                x, (keys, values) = norm(stream), w["cache"]
                q, k, v = (functional.linear(x, w[name]).view(1, -1, 1, dim) for name in "qkv")
                keys[:, :, -1:], values[:, :, -1:] = rope(k), v
                x = functional.scaled_dot_product_attention(rope(q), keys, values, enable_gqa=True)
                stream = stream + functional.linear(x.reshape(1, -1), w["out"])
                x = norm(stream)
                x = functional.silu(functional.linear(x, w["gate"])) * functional.linear(x, w["up"])
                stream = stream + functional.linear(x, w["down"])
            return functional.linear(norm(stream), table)

        return self._job(step)
