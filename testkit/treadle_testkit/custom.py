"""A user's own CUDA kernels on the mock, where Python functions stand in for them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from treadle.backend.custom import CustomKernels
from treadle.backend.dispatch import Dispatcher
from treadle.core.jobs import Job
from treadle.engine import Operands, Program
from treadle.tensors import host
from treadle.tensors.tensor import Tensor
from treadle_interfaces import KernelError, LaunchConfig
from treadle_testkit.gpus import Gpu


class MockKernels(CustomKernels[None]):
    """A launch is logged, and scripted, as the event "kernel"."""

    def __init__(self, dispatcher: Dispatcher, gpu: Gpu, begin: Callable[..., object]) -> None:
        super().__init__(dispatcher)
        self._gpu, self._begin = gpu, begin
        self._bodies: dict[str, Callable[..., object]] = {}

    def implement(self, name: str, body: Callable[..., object]) -> None:
        """Launching `name` calls `body` once, with a writable array in place of each tensor."""
        self._bodies[name] = body

    def _compile(self, name: str, source: str) -> None:
        if not re.search(rf"__global__\b[^;{{]*\b{re.escape(name)}\s*\(", source):
            raise KernelError(f"kernels.load: the source has no __global__ function {name!r}")

    def _most_shared_memory(self) -> int:
        return self._gpu.shared_memory

    def _program(
        self, name: str, kernel: None, config: LaunchConfig, args: Sequence[Any]
    ) -> Program:
        if name not in self._bodies:
            raise KernelError(f"{name}: the mock cannot run CUDA. Call kernels.implement first")
        body, scalars = self._bodies[name], [None if isinstance(x, Tensor) else x for x in args]

        def launch(operands: Operands, job: Job) -> None:
            self._begin("kernel", operands, {"name": name, "config": config})
            arrays = map(host.view, operands)
            body(*(next(arrays) if scalar is None else scalar for scalar in scalars))

        return Program(launch)
