"""What is timed on a GPU, and the tiny sizes at which that is rehearsed."""

from typing import NamedTuple


class Shape(NamedTuple):
    """Of a transformer."""

    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


class Sizes(NamedTuple):
    rounds: int = 5
    repeats: int = 16
    """Launches between waits, so that the wait itself is not what gets timed."""
    copy: int = 1 << 30
    product: tuple[int, int] = 8192, 28672
    rows: tuple[int, ...] = 1, 4, 16, 64, 512
    keys: int = 2048
    """For attention alone, which has the larger Llama's heads."""
    llama_8b: Shape = Shape(32, 4096, 14336, 32, 8, 128256)
    llama_1b: Shape = Shape(16, 2048, 8192, 32, 8, 128256)
    prompts: tuple[int, ...] = 512, 2048
    batches: tuple[int, ...] = 1, 2, 4, 8, 16, 32, 64
    context: int = 512
    steps: int = 32
    """Decoding is timed over the last so many tokens of `context`."""
    encoder: Shape = Shape(12, 768, 3072, 12, 12, 30522)
    texts: tuple[tuple[int, int], ...] = (1, 32), (64, 128)
    """How many an encoder is given, and their length."""


_TINY_LLAMA = Shape(1, 256, 256, 4, 2, 64)
TINY = Sizes(
    rounds=1,
    repeats=2,
    copy=1024,
    product=(16, 256),
    rows=(1, 5),
    keys=20,
    llama_8b=_TINY_LLAMA,
    llama_1b=_TINY_LLAMA,
    prompts=(5,),
    batches=(1, 2),
    context=18,
    steps=2,
    encoder=Shape(1, 32, 32, 2, 2, 260),
    texts=((1, 4), (2, 5)),
)
