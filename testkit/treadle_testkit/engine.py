"""The mock's device: host memory and NumPy, behind a real device's interface."""

from functools import partial
from typing import Any

import numpy as np

from treadle import quant
from treadle.core.jobs import Job
from treadle.core.layout import Layout
from treadle.engine import EXTENSIONS, Engine, Operands, Program
from treadle.ops import Call
from treadle.tensors import host
from treadle.tensors.memory import Block
from treadle.tensors.tensor import Cache, Quantized, Tensor, adopt
from treadle_interfaces import BackendCapabilities, Device
from treadle_testkit.arrays import Array
from treadle_testkit.kernels import KERNELS


def contents(value: Any, widens: bool = True) -> Any:
    """An argument as the kernels take it. A cache is its writable keys and values."""
    if isinstance(value, Tensor):
        array = host.view(value)
        return array.astype(np.float32, copy=False) if widens and value.dtype.is_float else array
    if isinstance(value, Quantized):
        return quant.dequantize(host.raw(value), value.qtype, value.shape[-1]).reshape(value.shape)
    if isinstance(value, Cache):
        ends = np.cumsum([np.prod(value.shape), np.prod(value.layout.value_shape)])
        keys, values, _ = np.split(host.raw(value).view(value.dtype.numpy), ends)
        return keys.reshape(value.shape), values.reshape(value.layout.value_shape)
    return tuple(map(contents, value)) if isinstance(value, tuple) else value


class NumpyEngine(Engine):
    """Computes every op with real values, whichever device it claims to drive."""

    name = "mock"
    extensions = EXTENSIONS
    keeps_order = True  # A test's log and script count on it.

    def __init__(self, device: Device, capabilities: BackendCapabilities) -> None:
        self.device, self._capabilities = device, capabilities

    def capabilities(self) -> BackendCapabilities:
        return self._capabilities

    def memory(self) -> tuple[int, int]:
        return self._capabilities.total_memory, self._capabilities.total_memory

    def prepare(self, call: Call) -> Program | None:
        return Program(partial(self._run_parts, call)) if call.parts or call.op in KERNELS else None

    def takes(self, call: Call) -> bool:
        return True

    def _run_parts(self, call: Call, operands: Operands, job: Job) -> None:
        """A fused call runs as the user's own ops, with their results held on the side."""
        if not call.parts:
            self.run(call, operands, job)
            return
        for part, own in call.unfused(operands, self._temporary):
            job.checkpoint()
            self._run_parts(part, own, job)

    def _temporary(self, layout: Layout) -> Tensor:
        return adopt(np.empty(layout.size, layout.dtype.numpy)).alias(layout)

    def run(self, call: Call, operands: Operands, job: Job) -> None:
        args, outputs = call.bind(operands)
        with np.errstate(all="ignore"):
            arrays = {name: contents(arg, call.formula is None) for name, arg in args.items()}
            result = self.compute(call.op, arrays)
        self.store(outputs, result)

    def compute(self, op: str, args: dict[str, Any]) -> Array | tuple[Array, ...]:
        result: Array | tuple[Array, ...] = KERNELS[op](**args)
        return result

    def store(self, outputs: list[Tensor], result: Any) -> None:
        arrays = result if isinstance(result, tuple) else (result,)
        for output, array in zip(outputs, arrays, strict=True):
            Engine.upload(self, output, np.asarray(array))

    def import_dlpack(self, source: Any) -> tuple[Layout, Block, bool]:
        # A capsule would send other libraries to a GPU with a host address, so mocks use none.
        if isinstance(source, self.tensor_type):
            source.buffer.owner.require_readable("from_dlpack")
            block = Block(source.address, source.nbytes, source)
            return source.layout, block, source.buffer.readonly
        return super().import_dlpack(source)
