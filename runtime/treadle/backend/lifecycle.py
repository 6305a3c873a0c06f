"""The lifecycle of every backend."""

import inspect
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ParamSpec, Self, TypeVar, TypeVarTuple, cast

import anyio

from treadle.backend.capture import Graph
from treadle.backend.compiled import Compiled
from treadle.backend.dispatch import Dispatcher
from treadle.backend.factory import Factory
from treadle.core.jobs import JobThread, Request, current, refuse_deadlock
from treadle.engine import Engine
from treadle.ops import bind_ops
from treadle.weights.store import Store
from treadle_interfaces import (
    BackendCapabilities,
    BackendStatus,
    BackendUnavailableError,
    Device,
    DeviceError,
    DeviceLike,
    InvalidArgumentError,
    JobCancelledError,
    KernelManager,
    MemoryManager,
    TensorFactory,
    TensorLike,
    TensorOps,
    WeightStore,
)

T = TypeVar("T")
P = ParamSpec("P")
Args = TypeVarTuple("Args")

_SUCCEEDED = object()
"""Stands among a backend's claims for every `initialize` that has finished."""


@cache
def version() -> str:
    from importlib.metadata import version

    return version("treadle")


class Backend:
    """Implements `ComputeBackend` on an `Engine`.

    Opening and closing are jobs like any other, so the order of its jobs settles every race.
    """

    def __init__(self, engine: Engine, memory_limit: int | None = None) -> None:
        self.engine = engine
        self.dispatcher = Dispatcher(engine, memory_limit)
        self._jobs = JobThread(f"treadle-{engine.name}")
        self._loader = JobThread(f"treadle-{engine.name}-loader", "load")
        self._graphs: weakref.WeakSet[Graph[Any]] = weakref.WeakSet()
        self._compiled: weakref.WeakSet[Compiled[Any, Any]] = weakref.WeakSet()
        self._engine_open = False
        self._claims: set[object] = set()
        """The `initialize` calls that are under way, or have succeeded since the last shutdown."""
        self.factory: TensorFactory = Factory(self.dispatcher)
        self.ops = cast(TensorOps, bind_ops(self.dispatcher.apply))
        self._store = Store(self.dispatcher, self._loader)
        self.weights: WeightStore = self._store
        self.memory: MemoryManager = self.dispatcher.pool
        self.kept: dict[str, Any] = {}
        """What jobs keep beside the backend until `shutdown`, through `treadle.serving.kept`."""
        self._store.listeners.append(partial(_for_each, self._compiled, Compiled.drop_outdated))
        self.dispatcher.pool.make_room = partial(_for_each, self._compiled, Compiled.clear)
        weakref.finalize(self, self._jobs.linger, False)

    @property
    def name(self) -> str:
        return self.engine.name

    @property
    def version(self) -> str:
        return version()

    @property
    def is_accelerated(self) -> bool:
        return self.engine.device.kind != "cpu"

    @property
    def device(self) -> Device:
        return self.engine.device

    @property
    def device_name(self) -> str:
        return self.engine.device_name

    @property
    def kernels(self) -> KernelManager | None:
        return self.engine.kernels

    @property
    def jobs_queued(self) -> int:
        return self._jobs.queued

    def _devices(self) -> tuple[Device, ...]:
        try:
            return self.capabilities().supported_devices
        except BackendUnavailableError:
            return ()

    def device_count(self) -> int:
        return len(self._devices())

    def supports_device(self, device: DeviceLike) -> bool:
        return Device(device) in self._devices()

    def capabilities(self) -> BackendCapabilities:
        if self.dispatcher.initialized:
            return self.dispatcher.capabilities
        own = self.engine.capabilities()
        limit = self.dispatcher.pool.limit_within(own.total_memory)
        return own.model_copy(update={"total_memory": limit})

    def status(self) -> BackendStatus:
        state = self.dispatcher
        devices = (state.device,) if state.initialized else ()
        return BackendStatus(
            is_initialized=state.initialized,
            is_ready=state.ready,
            active_devices=devices,
            memory_usage=dict.fromkeys(devices, state.pool.used),
            operations_completed=state.completed,
            last_error=state.last_error,
            jobs_queued=self.jobs_queued,
            jobs_running=self._jobs.running,
            backend_specific=self.engine.status(),
        )

    async def initialize(self, device: DeviceLike | None = None) -> None:
        wanted = None if device is None else Device(device)
        await refuse_deadlock("initialize", self._is_own_job)
        claim = object()
        self._claims.add(claim)
        try:
            if not (self.dispatcher.ready and wanted in (None, self.engine.device)):
                await self._jobs.call(partial(self._open, wanted))
        except BaseException:
            self._claims.discard(claim)
            if not self._claims:
                await self._jobs.call(self._close_unless_claimed, cancellable=False)
            raise
        self._claims.add(_SUCCEEDED)
        self._claims.discard(claim)

    def is_running(self, job: Request) -> bool:
        """Whether this is the job that all later ones must wait for."""
        return self._jobs.is_running(job)

    def _is_own_job(self, job: Request) -> bool:
        return self._jobs.is_running(job) or self._loader.is_running(job)

    def _open(self, device: Device | None) -> None:
        state, engine = self.dispatcher, self.engine
        device = device or engine.device
        if state.lost is not None:
            state.require_ready("initialize")
        if device != engine.device and (self._engine_open or state.pool.used):
            raise DeviceError(
                f"initialize: this backend drives {engine.device}. Create another for {device}"
            )
        if state.ready:
            return
        self._close()
        previous = engine.device
        try:
            devices = self.capabilities().supported_devices
            if device not in devices:
                raise BackendUnavailableError(
                    f"{self.name}: there is no device {device}. Use {', '.join(map(str, devices))}"
                )
            engine.device, self._engine_open = device, True
            engine.open()
            current.job.checkpoint()
            state.open(self.capabilities())
            self._jobs.linger(True)
        except BaseException as error:
            if not isinstance(error, JobCancelledError):
                state.note(error)
            self._close()
            engine.device = previous
            raise

    def _close_unless_claimed(self) -> None:
        if not self._claims:
            self._close()

    def _close(self) -> None:
        self.dispatcher.close()
        self._jobs.linger(False)
        for graph in list(self._graphs):
            graph.close()
        _for_each(self._compiled, Compiled.clear)
        self.weights.clear()
        if self._engine_open:
            self._engine_open = False
            self.engine.close()
        self.memory.trim()

    async def shutdown(self) -> None:
        with anyio.CancelScope(shield=True):
            await refuse_deadlock("shutdown", self._is_own_job)
        self._claims.discard(_SUCCEEDED)
        self.dispatcher.ready = False
        self._jobs.cancel_all()
        self._loader.cancel_all()

        def close() -> None:
            self._loader.wait_idle()
            self.kept.clear()
            self._close()

        await self._jobs.call(close, cancellable=False)

    async def run(self, fn: Callable[[*Args], T], /, *args: *Args) -> T:
        self._check_job("run", fn)
        return await self._jobs.call(partial(self._job, fn, args))

    async def capture(self, fn: Callable[..., T], /, *args: TensorLike) -> Graph[T]:
        self._check_job("capture", fn)
        await refuse_deadlock("capture", self._jobs.is_running)

        def record() -> Graph[T]:
            graph = Graph(self.dispatcher, self._store, fn, args)
            self._graphs.add(graph)
            return graph

        return await self.run(record)

    def compile(self, fn: Callable[P, T], /, max_variants: int = 32) -> Compiled[P, T]:
        check_function("compile", fn)
        if not isinstance(max_variants, int) or max_variants < 1:
            raise InvalidArgumentError(
                f"compile: max_variants must be 1 or more, got {max_variants!r}"
            )
        compiled = Compiled(self.dispatcher, self._store, fn, max_variants)
        self._compiled.add(compiled)
        return compiled

    async def synchronize(self) -> None:
        self.dispatcher.require_ready("synchronize")
        await refuse_deadlock("synchronize", self._jobs.is_running)
        await self.run(lambda: None)

    def _check_job(self, what: str, fn: object) -> None:
        self.dispatcher.require_ready(what)
        check_function(what, fn)

    def _job(self, fn: Callable[..., T], args: tuple[Any, ...]) -> T:
        try:
            self.dispatcher.require_ready("run")
            try:
                return fn(*args)
            finally:
                self.engine.synchronize()
        except BaseException as error:
            if not isinstance(error, JobCancelledError):
                self.dispatcher.note(error)
            raise

    async def __aenter__(self) -> Self:
        await self.initialize()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.shutdown()

    def __repr__(self) -> str:
        state = "ready" if self.dispatcher.ready else "not ready"
        return f"<{type(self).__name__} {self.name!r} on {self.engine.device}, {state}>"


def _for_each(items: weakref.WeakSet[T], act: Callable[[T], None]) -> None:
    for item in items.copy():
        act(item)


def check_function(what: str, fn: object) -> None:
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        kind = "the async function " if callable(fn) else ""
        raise InvalidArgumentError(f"{what}: expected a plain function, got {kind}{fn!r}")
