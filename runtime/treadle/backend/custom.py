"""A user's own CUDA kernels: the names, checks and recording that a GPU and the mock share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any, Generic, TypeVar

import numpy as np

from treadle.backend.dispatch import Dispatcher
from treadle.core.jobs import current
from treadle.engine import Program
from treadle.ops import Call
from treadle.tensors.tensor import Tensor
from treadle_interfaces import DTypeError, InvalidArgumentError, LaunchConfig, ShapeError

K = TypeVar("K")

MAX_GRID = 2**31 - 1, 65535, 65535
_MAX_THREADS = 1024


class CustomKernels(ABC, Generic[K]):
    """Implements `KernelManager`. Kernels run in order with the backend's ops."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._loaded: dict[str, K] = {}

    @abstractmethod
    def _compile(self, name: str, source: str) -> K: ...

    @abstractmethod
    def _program(self, name: str, kernel: K, config: LaunchConfig, args: Sequence[Any]) -> Program:
        """For a checked launch. Its operands are the tensors among `args`."""

    def load(self, name: str, source: str) -> None:
        self._dispatcher.require_ready("kernels.load")
        if not (isinstance(name, str) and isinstance(source, str)):
            raise DTypeError("kernels.load: the name and the source must be text")
        if name in self._loaded:
            raise InvalidArgumentError(f"kernels.load: {name!r} is loaded. Unload it first")
        with self._dispatcher.watching():
            self._loaded[name] = self._compile(name, source)

    def unload(self, name: str) -> None:
        """A graph that uses the kernel keeps it."""
        self._find("kernels.unload", name)
        self._dispatcher.engine.synchronize()
        del self._loaded[name]

    def clear(self) -> None:
        """For the engine, as it closes."""
        self._loaded.clear()

    def run(self, name: str, config: LaunchConfig, *args: Any) -> None:
        """A tensor is passed as a pointer, an int as `int`, a float as `float`, and a NumPy scalar
        as its own type."""
        job, dispatcher = current.job, self._dispatcher
        job.checkpoint()
        kernel = self._find("kernels.run", name)
        self._check_config(name, config)
        for at, arg in enumerate(args):
            self._check_argument(name, at, arg)
        program = self._program(name, kernel, config, args)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if job.recorder is not None:
            described = {
                f"x{at}": x.layout if isinstance(x, Tensor) else x for at, x in enumerate(args)
            }
            # Nothing says which tensors it writes. It may even be run only for its `printf`.
            call = Call(
                args=described,
                op=f"kernels.{name}",
                can_fault=True,
                mutates=tuple(range(len(tensors))),
            )
            job.recorder.record(dispatcher, call, program, tensors)
            return
        with dispatcher.watching():
            program.run(tensors, job)
        dispatcher.completed += 1

    def _find(self, what: str, name: str) -> K:
        self._dispatcher.require_ready(what)
        if name not in self._loaded:
            raise InvalidArgumentError(f"{what}: {name!r} is not among {sorted(self._loaded)}")
        return self._loaded[name]

    def _check_config(self, name: str, config: LaunchConfig) -> None:
        if not isinstance(config, LaunchConfig):
            raise DTypeError(f"{name}: expected a LaunchConfig, got {config!r}")
        for what, amount, most in (
            ("threads in a block", prod(config.block_dim), _MAX_THREADS),
            ("bytes of shared memory", config.shared_memory, self._most_shared_memory()),
            *zip([f"blocks along {x}" for x in "xyz"], config.grid_dim, MAX_GRID, strict=True),
        ):
            if amount > most:
                raise InvalidArgumentError(f"{name}: {amount} {what}, but the most is {most}")

    @abstractmethod
    def _most_shared_memory(self) -> int: ...

    def _check_argument(self, name: str, at: int, arg: Any) -> None:
        if isinstance(arg, Tensor):
            self._dispatcher.admit(name, arg)
            if not arg.is_contiguous:
                raise ShapeError(f"{name}: argument {at} is strided. Copy it with from_tensor")
        elif not isinstance(arg, int | float | np.generic):
            kind = type(arg).__name__
            raise DTypeError(f"{name}: argument {at} is {kind}, not a tensor or a number")
        elif isinstance(arg, int) and not -(2**31) <= arg < 2**31:
            raise InvalidArgumentError(f"{name}: {arg} does not fit an int. Pass a numpy.int64")
