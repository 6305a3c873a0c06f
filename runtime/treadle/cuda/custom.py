"""A user's own CUDA kernels."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from treadle.cuda.driver import DEFAULT_SHARED_MEMORY, Command
from treadle.cuda.engine import CudaEngine
from treadle.cuda.launcher import Routine
from treadle.cuda.plan import MAX_GRID, scalar
from treadle.dispatch import Dispatcher
from treadle.engine import Operands, Program
from treadle.jobs import current
from treadle.ops import Call
from treadle.tensor import Tensor
from treadle_interfaces import DTypeError, InvalidArgumentError, LaunchConfig, ShapeError

_MAX_THREADS = 1024


@dataclass
class _Kernel:
    function: Any
    shared_memory: int = DEFAULT_SHARED_MEMORY
    """What it has been allowed so far."""


class UserKernels:
    """Implements `KernelManager`. Kernels run on the backend's stream, in order with its ops."""

    def __init__(self, engine: CudaEngine, dispatcher: Dispatcher) -> None:
        self._engine, self._dispatcher = engine, dispatcher

    def load(self, name: str, source: str) -> None:
        self._dispatcher.require_ready("kernels.load")
        if not (isinstance(name, str) and isinstance(source, str)):
            raise DTypeError("kernels.load: the name and the source must be text")
        if name in self._kernels:
            raise InvalidArgumentError(f"kernels.load: {name!r} is loaded. Unload it first")
        with self._dispatcher.watching():
            self._kernels[name] = _Kernel(self._engine.session.driver.compile(source, name))

    def unload(self, name: str) -> None:
        """A graph that uses the kernel keeps it."""
        self._find("kernels.unload", name)
        self._engine.synchronize()
        del self._kernels[name]

    def run(self, name: str, config: LaunchConfig, *args: Any) -> None:
        """A tensor is passed as a pointer, an int as `int`, a float as `float`, and a NumPy scalar
        as its own type."""
        job, dispatcher = current.job, self._dispatcher
        job.checkpoint()
        kernel = self._find("kernels.run", name)
        self._admit(name, kernel, config)
        values = [self._argument(name, at, arg) for at, arg in enumerate(args)]
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        command = Command(
            kernel.function,
            tuple(config.grid_dim),
            tuple(config.block_dim),
            values,
            config.shared_memory,
        )

        def commands(operands: Operands) -> list[Command]:
            return [command]

        program = Program(Routine(self._engine.session.launcher, commands))
        if job.recorder is not None:
            job.recorder.record(dispatcher, Call(op=name), program, tensors)
            return
        with dispatcher.watching():
            program.run(tensors, job)
        dispatcher.completed += 1

    @property
    def _kernels(self) -> dict[str, _Kernel]:
        return self._engine.session.user_kernels

    def _find(self, what: str, name: str) -> _Kernel:
        self._dispatcher.require_ready(what)
        if name not in self._kernels:
            raise InvalidArgumentError(f"{what}: {name!r} is not among {sorted(self._kernels)}")
        return self._kernels[name]

    def _admit(self, name: str, kernel: _Kernel, config: LaunchConfig) -> None:
        if not isinstance(config, LaunchConfig):
            raise DTypeError(f"{name}: expected a LaunchConfig, got {config!r}")
        driver = self._engine.session.driver
        for what, amount, most in (
            ("threads in a block", prod(config.block_dim), _MAX_THREADS),
            ("bytes of shared memory", config.shared_memory, driver.gpu.shared_memory),
            *zip(
                [f"blocks along {axis}" for axis in "xyz"], config.grid_dim, MAX_GRID, strict=True
            ),
        ):
            if amount > most:
                raise InvalidArgumentError(f"{name}: {amount} {what}, but the most is {most}")
        if config.shared_memory > kernel.shared_memory:
            driver.allow_shared_memory(kernel.function, config.shared_memory)
            kernel.shared_memory = config.shared_memory

    def _argument(self, name: str, at: int, arg: Any) -> np.generic:
        if isinstance(arg, Tensor):
            self._dispatcher.admit(name, arg)
            if not arg.is_contiguous:
                raise ShapeError(f"{name}: argument {at} is strided. Copy it with from_tensor")
            return np.uint64(arg.address)
        if isinstance(arg, np.generic | bool):
            return np.bool_(arg) if isinstance(arg, bool) else arg
        if isinstance(arg, float):
            return scalar(arg)
        if not isinstance(arg, int):
            kind = type(arg).__name__
            raise DTypeError(f"{name}: argument {at} is {kind}, not a tensor or a number")
        if not -(2**31) <= arg < 2**31:
            raise InvalidArgumentError(f"{name}: {arg} does not fit an int. Pass a numpy.int64")
        return np.int32(arg)
