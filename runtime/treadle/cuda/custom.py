"""A user's own CUDA kernels, compiled by NVRTC and launched on the backend's stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.backend.custom import CustomKernels
from treadle.backend.dispatch import Dispatcher
from treadle.cuda.driver import DEFAULT_SHARED_MEMORY, Command
from treadle.cuda.engine import CudaEngine
from treadle.cuda.launcher import Routine
from treadle.cuda.plan import scalar
from treadle.engine import Operands, Program
from treadle.tensors.tensor import Tensor
from treadle_interfaces import LaunchConfig


@dataclass
class _Kernel:
    function: Any
    shared_memory: int = DEFAULT_SHARED_MEMORY
    """What it has been allowed so far."""


class UserKernels(CustomKernels[_Kernel]):
    def __init__(self, engine: CudaEngine, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._engine = engine

    def _compile(self, name: str, source: str) -> _Kernel:
        return _Kernel(self._engine.session.driver.compile(source, name))

    def _most_shared_memory(self) -> int:
        return self._engine.gpu.shared_memory

    def _program(
        self, name: str, kernel: _Kernel, config: LaunchConfig, args: Sequence[Any]
    ) -> Program:
        session = self._engine.session
        if config.shared_memory > kernel.shared_memory:
            session.driver.allow_shared_memory(kernel.function, config.shared_memory)
            kernel.shared_memory = config.shared_memory
        sizes = tuple(config.grid_dim), tuple(config.block_dim)
        numbers = [None if isinstance(arg, Tensor) else _passed(arg) for arg in args]

        def commands(operands: Operands) -> list[Command]:
            addresses = (np.uint64(tensor.address) for tensor in operands)
            passed = [next(addresses) if number is None else number for number in numbers]
            return [Command(kernel.function, *sizes, passed, config.shared_memory)]

        return Program(Routine(session.launcher, commands))


def _passed(arg: Any) -> np.generic:
    if isinstance(arg, np.generic):
        return arg
    if isinstance(arg, bool):
        return np.bool_(arg)
    return scalar(arg) if isinstance(arg, float) else np.int32(arg)
