"""How many sequences, tokens and pages an engine has room for."""

import sys
from typing import NamedTuple, Self

from treadle import ComputeBackend, DataType, InvalidArgumentError
from treadle.models.checkpoint import Checkpoint
from treadle.models.decoder import Decoder
from treadle.models.generation.options import is_integer
from treadle.models.generation.pages import PAGE_SIZE, pages_for

USUAL_LENGTH = 2048
"""By default there are pages for this many tokens in each slot, or for one whole context."""
_SHARE_OF_MEMORY = 1 / 3
"""The most that default pages take of the free memory. Steps and other models need the rest."""


class StepLimits(NamedTuple):
    """The largest step that a backend takes, padding included."""

    draws: int = sys.maxsize
    pages: int = sys.maxsize
    """In one row of the block table."""

    @classmethod
    def of(cls, backend: ComputeBackend) -> Self:
        can = backend.capabilities()
        tokens = can.max_sequence_length or sys.maxsize
        return cls(can.max_batch_size or sys.maxsize, max(1, tokens // PAGE_SIZE))


NO_LIMITS = StepLimits()


class Capacity(NamedTuple):
    context: int
    """The most tokens in a prompt and its reply together."""
    pages: int
    slots: int = 16
    """How many sequences run at once."""
    max_queued: int = 1024
    """How many more may wait."""
    limits: StepLimits = NO_LIMITS
    """`context` and `slots` must be within them."""


def cache_dtype(checkpoint: Checkpoint[Decoder], backend: ComputeBackend | None = None) -> DataType:
    """Beside quantized weights, 16-bit keys and values lose next to nothing."""
    activations = checkpoint.activations(backend)
    if not checkpoint.is_quantized:
        return activations
    if backend is None:
        return DataType.FLOAT16
    if backend.is_accelerated and activations.itemsize == 2:
        return activations  # Tensor cores take 16-bit queries only with keys of the same type.
    is_faster = backend.capabilities().extra.get("fast_bfloat16")
    return DataType.BFLOAT16 if is_faster else DataType.FLOAT16


def page_nbytes(decoder: Decoder, dtype: DataType) -> int:
    """Of one page's keys and values, in all layers."""
    features = 2 * decoder.sizes.kv_heads * decoder.sizes.head_dim
    return len(decoder.blocks) * PAGE_SIZE * features * dtype.itemsize


def check_count(name: str, count: int | None, least: int = 1) -> None:
    if count is not None and not (is_integer(count) and count >= least):
        raise InvalidArgumentError(f"{name} must be an integer, {least} or more, got {count!r}")


def check_context(context: int | None, decoder: Decoder) -> None:
    check_count("context", context)
    if context is not None and context > decoder.sizes.context:
        raise InvalidArgumentError(
            f"context is {context}, but this model takes at most {decoder.sizes.context} tokens"
        )


def default_pages(context: int, slots: int, free_pages: int) -> int:
    """`free_pages` is how many would fill all the free memory."""
    wanted = max(pages_for(context), slots * pages_for(min(context, USUAL_LENGTH)))
    return max(1, min(wanted, int(free_pages * _SHARE_OF_MEMORY)))
