"""The worker's side: a Ray actor that owns one backend."""

import math
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import anyio
import ray

from treadle import registry
from treadle.core.jobs import aborted
from treadle.serving.cluster.devices import visible_gpus
from treadle.serving.cluster.parcels import pack, unpack
from treadle.serving.workers import LocalWorker, NotStartedError
from treadle_interfaces import (
    BackendCapabilities,
    BackendStatus,
    ComputeBackend,
    Device,
    InvalidArgumentError,
)

Setup: TypeAlias = Callable[
    [ComputeBackend], Awaitable[object] | AbstractAsyncContextManager[object]
]


@dataclass(frozen=True)
class WorkerSpec:
    """How to make one worker, at first and after each restart."""

    backend: str = "cpu"
    cpus: float = 1
    gpus: float = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    """For `registry.create`, such as `memory_limit`."""
    setup: Setup | None = None
    """Loads the weights, before the worker takes a job. What it returns is awaited or, if it is a
    context manager, entered. That is never left, since a worker ends by being killed."""
    factory: registry.BackendFactory | None = None
    """Registered as `backend` in the worker's process, for one that has no entry point."""
    name: str | None = None

    def __post_init__(self) -> None:
        if not (self.cpus > 0 and self.gpus >= 0):
            raise InvalidArgumentError(
                f"WorkerSpec: cpus must be over 0 and gpus 0 or more, got {self.cpus}, {self.gpus}"
            )


class Identity(NamedTuple):
    """What stays the same until the actor restarts, perhaps on another GPU."""

    capabilities: BackendCapabilities
    device: Device
    visible_gpus: list[str]


class Report(NamedTuple):
    """What a job may have changed. It comes with every reply, so placing a job asks nobody."""

    status: BackendStatus
    weights: frozenset[str]


class Actor:
    """Ray remakes this after a crash, empty. It refuses jobs until it is told to `start`."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._worker: LocalWorker | None = None
        self._entered = AsyncExitStack()
        self._scopes: dict[int, anyio.CancelScope] = {}
        self._last_cancelled = -1

    async def start(self) -> tuple[Identity, Report]:
        if self._worker is None:
            try:
                self._worker = await self._set_up()
            except Exception:
                raise
            except BaseException as error:  # It would end the actor's loop, and nothing answers.
                raise aborted("the worker's setup", error) from error
        worker = self._worker
        identity = Identity(worker.capabilities(), worker.driven_device(), visible_gpus())
        return identity, await self.report()

    async def _set_up(self) -> LocalWorker:
        spec = self._spec
        # Ray has already narrowed CUDA_VISIBLE_DEVICES to this actor's share.
        os.environ["TREADLE_THREADS"] = str(math.ceil(spec.cpus))
        if spec.factory is not None:
            registry.register(spec.backend, spec.factory, replace=True)
        backend = registry.create(spec.backend, **spec.options)
        await backend.initialize()
        if spec.setup is not None:
            loading = spec.setup(backend)
            if isinstance(loading, Awaitable):
                await loading
            else:
                await self._entered.enter_async_context(loading)
        return LocalWorker(backend, spec.backend)

    async def report(self) -> Report:
        if self._worker is None:
            raise NotStartedError
        return Report(self._worker.status(), frozenset(self._worker.backend.weights))

    async def run(self, number: int, fn: Callable[..., Any], args: Any) -> tuple[Any, Report]:
        if self._worker is None:
            raise NotStartedError
        result = None
        # A job with large arguments can arrive after the call that cancels it.
        if number > self._last_cancelled:
            try:
                with self._scopes.setdefault(number, anyio.CancelScope()):
                    result = await self._worker.execute(
                        lambda *given: pack(fn(*given)), unpack(args)
                    )
            finally:
                del self._scopes[number]
        return result, await self.report()

    async def cancel(self, number: int) -> None:
        """Unlike `ray.cancel`, this leaves `run` to answer, which it does once the work stops."""
        self._last_cancelled = max(number, self._last_cancelled)
        if number in self._scopes:
            self._scopes[number].cancel()

    async def wait_for_death(self) -> None:
        """Never returns, so the call fails exactly when this process dies."""
        await anyio.sleep_forever()


def create_actor(spec: WorkerSpec) -> Any:
    resources = {"num_cpus": spec.cpus, "num_gpus": spec.gpus}
    return ray.remote(Actor).options(max_restarts=-1, **resources).remote(spec)
