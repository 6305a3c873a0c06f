"""A user's own CUDA kernels on the mock, where Python functions stand in for them."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

from treadle import host
from treadle.dispatch import Dispatcher
from treadle.engine import Operands, Program
from treadle.jobs import Job, current
from treadle.ops import Call
from treadle.tensor import Tensor
from treadle_interfaces import InvalidArgumentError, KernelError, LaunchConfig, ShapeError

_MAX_THREADS = 1024


class MockKernels:
    """Implements `KernelManager`. A launch is logged, and scripted, as the event "kernel"."""

    def __init__(self, dispatcher: Dispatcher, begin: Callable[..., object]) -> None:
        self._dispatcher, self._begin = dispatcher, begin
        self._loaded: set[str] = set()
        self._bodies: dict[str, Callable[..., object]] = {}

    def implement(self, name: str, body: Callable[..., object]) -> None:
        """Launching `name` calls `body` once, with a writable array in place of each tensor."""
        self._bodies[name] = body

    def load(self, name: str, source: str) -> None:
        self._dispatcher.require_ready("kernels.load")
        if name in self._loaded:
            raise InvalidArgumentError(f"kernels.load: {name!r} is loaded. Unload it first")
        if not re.search(rf"__global__\b[^;{{]*\b{re.escape(name)}\s*\(", source):
            raise KernelError(f"kernels.load: the source has no __global__ function {name!r}")
        self._loaded.add(name)

    def unload(self, name: str) -> None:
        self._require("kernels.unload", name)
        self._loaded.remove(name)

    def clear(self) -> None:
        self._loaded.clear()

    def run(self, name: str, config: LaunchConfig, *args: Any) -> None:
        dispatcher, job = self._dispatcher, current.job
        job.checkpoint()
        self._require("kernels.run", name)
        if name not in self._bodies:
            raise KernelError(f"{name}: the mock cannot run CUDA. Call kernels.implement first")
        if (threads := prod(config.block_dim)) > _MAX_THREADS:
            raise InvalidArgumentError(
                f"{name}: {threads} threads in a block, but the most is {_MAX_THREADS}"
            )
        places = [at for at, arg in enumerate(args) if isinstance(arg, Tensor)]
        for at in places:
            dispatcher.admit(name, args[at])
            if not args[at].is_contiguous:
                raise ShapeError(f"{name}: argument {at} is strided. Copy it with from_tensor")
        body = self._bodies[name]
        scalars = [None if at in places else arg for at, arg in enumerate(args)]

        def launch(operands: Operands, job: Job) -> None:
            self._begin("kernel", operands, {"name": name, "config": config})
            arrays = dict(zip(places, map(host.view, operands), strict=True))
            body(*(arrays.get(at, scalar) for at, scalar in enumerate(scalars)))

        tensors = [args[at] for at in places]
        if job.recorder is not None:
            job.recorder.record(dispatcher, Call(op=name), Program(launch), tensors)
            return
        with dispatcher.watching():
            launch(tensors, job)
        dispatcher.completed += 1

    def _require(self, what: str, name: str) -> None:
        self._dispatcher.require_ready(what)
        if name not in self._loaded:
            raise InvalidArgumentError(f"{what}: {name!r} is not among {sorted(self._loaded)}")
