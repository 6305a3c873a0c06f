"""What the scheduler places jobs on: a backend, in this process or in another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from typing import Any

from treadle.core.trees import map_leaves
from treadle.tensors.tensor import Tensor
from treadle_interfaces import (
    BackendCapabilities,
    BackendStatus,
    ComputeBackend,
    Device,
    DeviceLostError,
    JobCancelledError,
    NotInitializedError,
)


class NotStartedError(Exception):
    """The worker turned unready before the job began, so another may take it."""


class Worker(ABC):
    """A backend as the scheduler sees it. Only `execute` ever waits."""

    name: str
    restarting = False
    """True while an unready worker is on its way back, so that jobs can wait for it."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[], None]] = []
        """Called on the event loop when the worker goes or returns of its own accord."""

    @property
    @abstractmethod
    def weights(self) -> Container[str]:
        """The names of the weights that it holds."""

    @abstractmethod
    def capabilities(self) -> BackendCapabilities: ...

    @abstractmethod
    def status(self) -> BackendStatus: ...

    def driven_device(self) -> Device | None:
        """The device that its jobs run on, or None if it has yet to open one."""
        return next(iter(self.status().active_devices), None)

    @abstractmethod
    async def execute(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Await `fn(backend, *args)`. When cancelled, this returns once the job has stopped."""


class LocalWorker(Worker):
    def __init__(self, backend: ComputeBackend, name: str) -> None:
        super().__init__()
        self.backend, self.name = backend, name
        self._stated: BackendCapabilities | None = None

    @property
    def weights(self) -> Container[str]:
        return self.backend.weights

    def capabilities(self) -> BackendCapabilities:
        """The backend's own, plus pipelining: a worker takes in the tensors that another gave."""
        if (stated := self.backend.capabilities()) is not self._stated:
            self._stated = stated
            self._capabilities = stated.model_copy(update={"supports_pipeline_parallelism": True})
        return self._capabilities

    def status(self) -> BackendStatus:
        return self.backend.status()

    def driven_device(self) -> Device:
        return self.backend.device

    async def execute(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        backend, started = self.backend, False

        def job() -> Any:
            nonlocal started
            started = True
            return fn(backend, *map_leaves(lambda tensor: tensor.to_device(backend), args, Tensor))

        try:
            return await backend.run(job)
        except (DeviceLostError, JobCancelledError, NotInitializedError) as error:
            if started:
                raise
            raise NotStartedError from error


def kept(backend: ComputeBackend) -> dict[str, Any]:
    """A place beside a backend for what outlasts one job, such as a model, a cache or a graph.

    `backend.shutdown` empties it.
    """
    objects: dict[str, Any] = vars(backend).setdefault("kept", {})
    return objects
