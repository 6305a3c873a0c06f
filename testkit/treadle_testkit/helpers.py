"""Assertions and test data that suit any backend."""

import gc
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from anyio.from_thread import start_blocking_portal
from numpy.typing import NDArray

from treadle import quant
from treadle.core.sizes import aligned
from treadle.quant import row_scales
from treadle_interfaces import ComputeBackend, QuantLike, QuantType

T = TypeVar("T")


class Tolerance(NamedTuple):
    rtol: float = 0
    atol: float = 0


TOLERANCES = {
    "float64": Tolerance(1e-7, 1e-7),
    "float32": Tolerance(1e-5, 1e-5),
    "float16": Tolerance(2**-10, 1e-5),
    "bfloat16": Tolerance(2**-7, 1e-5),
}
"""For the half types, one unit in the last place. Integers and bools must be equal."""


def _array(value: Any) -> NDArray[Any]:
    return np.asarray(value.to_numpy() if hasattr(value, "to_numpy") else value)


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Compare tensors, arrays or lists, by default within the precision of `actual`'s dtype.

    Shapes must be equal, and NaN and infinities must be in the same places.
    """
    __tracebackhide__ = True
    actual, expected = _array(actual), _array(expected)
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {actual.shape}, but {expected.shape} was expected")
    default = TOLERANCES.get(actual.dtype.name, Tolerance())
    rtol, atol = default.rtol if rtol is None else rtol, default.atol if atol is None else atol
    if actual.dtype.name in TOLERANCES or rtol or atol:
        wide = actual.astype(np.float64), expected.astype(np.float64)
        wrong = ~np.isclose(*wide, rtol, atol, equal_nan=True)
    else:
        wrong = actual != expected
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} {actual.dtype} values differ (rtol {rtol:g}, atol "
            f"{atol:g}). The first, at {at}, is {actual[at]}, but {expected[at]} was expected"
        )


class RandomWeights(NamedTuple):
    data: bytes
    """Blocks, for `weights.put_quantized`."""
    values: NDArray[np.float32]
    """What they stand for."""


def random_quantized(qtype: QuantLike, shape: Sequence[int], seed: int = 0) -> RandomWeights:
    """Weights of any format, with every bit random, near zero, and spread by about one half."""
    qtype, random = QuantType.parse(qtype), np.random.default_rng(seed)
    if quant.FORMATS[qtype].form.row_scale:
        rows, length = prod(shape[:-1]), shape[-1]
        scales = random.uniform(1 / 250, 1 / 100, rows).astype(np.float32)
        codes = random.integers(256, size=(rows, length), dtype=np.uint8)
        exact = codes.view(np.int8) * scales[:, None]
        return RandomWeights(row_scales.join(scales, codes, length).tobytes(), exact.reshape(shape))
    block_bytes = quant.FORMATS[qtype].nbytes
    count = prod(shape[:-1]) * quant.row_nbytes(qtype, shape[-1]) // block_bytes
    # Any bytes decode, so keeping the blocks whose scales came out modest needs no encoder.
    pool = np.empty((0, block_bytes), np.uint8)
    while len(pool) < min(count, 256):
        blocks = random.integers(256, size=(2048, block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            values = quant.dequantize(blocks, qtype).reshape(len(blocks), -1)
            spread, centre = values.std(axis=1), values.mean(axis=1)
        pool = np.concatenate(
            [pool, blocks[(spread > 0.25) & (spread < 1) & (abs(centre) < spread / 2)]]
        )
    blocks = pool[random.permutation(max(count, len(pool)))[:count] % max(len(pool), 1)]
    return RandomWeights(blocks.tobytes(), quant.dequantize(blocks, qtype).reshape(shape))


@contextmanager
def no_leaks(backend: ComputeBackend, baseline: int | None = None) -> Iterator[None]:
    """Fail if the block leaves more memory in use than it found, or than `baseline` bytes.

    Stored weights do not count.
    """
    __tracebackhide__ = True

    def held_beyond(allowed: int) -> int:
        allowed += sum(aligned(weight.nbytes or 1) for weight in backend.weights.values())
        if backend.memory.info().used > allowed:
            gc.collect()  # Slow in a large process, so only when it could matter.
        return backend.memory.info().used - allowed

    before = held_beyond(0) if baseline is None else baseline
    yield
    if (leaked := held_beyond(before)) > 0:
        raise AssertionError(
            f"{leaked} bytes leaked on the {backend.name} backend. "
            "Something still refers to a tensor, a cache or an open graph"
        )


def wait_for(fn: Callable[[], Awaitable[T]]) -> T:
    """Await `fn()` from plain code, on another thread, so that no test's own loop is disturbed."""
    with start_blocking_portal() as portal:
        return portal.call(fn)


@contextmanager
def initialized(backend: ComputeBackend) -> Iterator[None]:
    """`async with backend`, for plain code. A backend is tied to no event loop."""
    wait_for(backend.initialize)
    try:
        yield
    finally:
        wait_for(backend.shutdown)
