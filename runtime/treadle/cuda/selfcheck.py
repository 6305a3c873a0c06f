"""A few tiny kernels against NumPy, so that a broken driver or compiler never reports ready."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle import quant
from treadle.backend.dispatch import Dispatcher
from treadle.backend.factory import Factory
from treadle.core.layout import quantized
from treadle.ops import bind_ops
from treadle.tensors.tensor import Quantized
from treadle_interfaces import KernelError, QuantType

if TYPE_CHECKING:
    from treadle.cuda.engine import CudaEngine

_ROWS, _LENGTH = 5, 32
_QTYPE = QuantType.IQ4_NL
"""Its product takes every instruction that the kernels spell out in PTX."""


def run(engine: CudaEngine) -> None:
    # A dispatcher of its own keeps this out of the backend's limit and counters.
    dispatcher = Dispatcher(engine, None)
    dispatcher.open(engine.capabilities())
    try:
        _compare_all(dispatcher)
    finally:
        dispatcher.close()


def _compare_all(dispatcher: Dispatcher) -> None:
    ops, generator = bind_ops(dispatcher.apply), np.random.default_rng(0)
    values = generator.integers(-8, 8, (_ROWS, _LENGTH)).astype(np.float32)
    x = Factory(dispatcher).from_numpy(values)
    blocks = generator.integers(0, 256, (_ROWS, quant.row_nbytes(_QTYPE, _LENGTH)), np.uint8)
    blocks[:, :2].view(np.float16)[:] = 1  # The scale.
    layout = quantized(values.shape, _QTYPE)
    buffer = dispatcher.reserve("initialize", layout)
    weight = Quantized(layout, buffer, buffer.block.address)
    dispatcher.engine.upload_blocks(weight, 0, blocks)
    product = values @ quant.dequantize(blocks, _QTYPE).reshape(values.shape).T

    _compare("an addition", ops.add(x, 1), values + 1)
    _compare("a quantized product", ops.linear(x[:1], weight), product[:1])
    _compare("a tensor-core product", ops.linear(x, weight), product)


def _compare(what: str, tensor: Any, expected: NDArray[Any]) -> None:
    error = np.abs(tensor.to_numpy() - expected).max() / np.abs(expected).max()
    if not error < 1e-3:
        raise KernelError(f"{what} is wrong, by {error:.2g} of its largest value")
