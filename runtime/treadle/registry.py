"""Backends by name: the built-in ones, `treadle.backends` entry points, and registered ones."""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import anyio
import anyio.to_thread

from treadle_interfaces import (
    BackendRequirements,
    BackendUnavailableError,
    ComputeBackend,
    InvalidArgumentError,
    ProbeResult,
)

BackendFactory: TypeAlias = Callable[..., ComputeBackend]

ENTRY_POINT_GROUP = "treadle.backends"
_BUILT_IN = {"cpu": "treadle.cpu:CpuBackend", "cuda": "treadle.cuda:CudaBackend"}

_log = logging.getLogger("treadle")
_registered: dict[str, BackendFactory] = {}


@cache
def _entry_points() -> dict[str, set[str]]:
    from importlib.metadata import entry_points

    found: dict[str, set[str]] = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        if point.name.lower() in _BUILT_IN:
            _log.warning("Ignoring %s: the backend name %r is taken", point.value, point.name)
        else:
            found.setdefault(point.name.lower(), set()).add(point.value)
    return found


def names() -> list[str]:
    """Every backend's name, whether or not it can run here. Nothing is imported."""
    return list(dict.fromkeys([*_registered, *_BUILT_IN, *sorted(_entry_points())]))


def register(name: str, factory: BackendFactory, replace: bool = False) -> None:
    """Make `create(name, **options)` call `factory(**options)`."""
    if not (isinstance(name, str) and name and ":" not in name and callable(factory)):
        raise InvalidArgumentError(
            f"register: expected a name with no colon and a callable, got {name!r} and {factory!r}"
        )
    if name.lower() in names() and not replace:
        raise InvalidArgumentError(f"register: {name!r} is taken. Pass replace=True to replace it")
    _registered[name.lower()] = factory


@contextmanager
def isolated() -> Iterator[None]:
    """Undo, on leaving, whatever is registered inside. For tests."""
    before = dict(_registered)
    try:
        yield
    finally:
        _registered.clear()
        _registered.update(before)


def _factory(name: str) -> BackendFactory:
    if name in _registered:
        return _registered[name]
    targets = {_BUILT_IN[name]} if name in _BUILT_IN else _entry_points().get(name)
    if not targets:
        raise BackendUnavailableError(f"{name}: no such backend. Use one of: {', '.join(names())}")
    target, *rivals = sorted(targets)
    if rivals:
        raise BackendUnavailableError(
            f"{name}: {target} and {', '.join(rivals)} both claim this name. Uninstall one"
        )
    try:
        factory: BackendFactory = pkgutil.resolve_name(target)
    except Exception as error:
        raise BackendUnavailableError(f"{name}: importing {target} failed: {error!r}") from error
    return factory


def create(name: str, /, **options: Any) -> ComputeBackend:
    """A backend that is not yet initialized. "cuda:1" is short for "cuda" with that `device`."""
    kind, colon, _ = str(name).lower().partition(":")
    return _factory(kind)(**({"device": str(name), **options} if colon else options))


def _examine(name: str) -> tuple[ProbeResult, ComputeBackend | None]:
    try:
        backend = create(name)
        capabilities = backend.capabilities()
        if name.lower().startswith("cuda:") and not backend.supports_device(name):
            devices = ", ".join(map(str, capabilities.supported_devices))
            raise BackendUnavailableError(f"{name}: there is no such device. Use {devices}")
        return ProbeResult(name=name, available=True, capabilities=capabilities), backend
    except Exception as error:
        known = isinstance(error, BackendUnavailableError)
        reason = str(error) if known else f"{name}: {type(error).__name__}: {error}"
        return ProbeResult(name=name, available=False, reason=reason), None


def examine(name: str) -> ProbeResult:
    """Whether the backend can run here, or why not. This blocks; serving code awaits `probe`."""
    return _examine(name)[0]


def is_available(name: str) -> bool:
    """This blocks, as `examine` does."""
    return examine(name).available


async def _examine_all(seconds: float) -> list[tuple[ProbeResult, ComputeBackend | None]]:
    # A limiter of our own, so that neither a busy application nor a hung driver delays the other.
    limiter = anyio.CapacityLimiter(float("inf"))
    found: dict[str, tuple[ProbeResult, ComputeBackend | None]] = {}

    async def examine(name: str) -> None:
        with anyio.move_on_after(seconds):
            found[name] = await anyio.to_thread.run_sync(
                _examine, name, abandon_on_cancel=True, limiter=limiter
            )

    async with anyio.create_task_group() as tasks:
        for name in await anyio.to_thread.run_sync(names, limiter=limiter):
            reason = f"{name}: gave no answer within {seconds:g} s"
            found[name] = ProbeResult(name=name, available=False, reason=reason), None
            tasks.start_soon(examine, name)
    return list(found.values())


async def probe(time_limit: float = 20) -> dict[str, ProbeResult]:
    """Ask all backends at once whether they can run, giving each `time_limit` seconds."""
    return {result.name: result for result, _ in await _examine_all(time_limit)}


async def select(
    requirements: BackendRequirements | None = None, time_limit: float = 20
) -> ComputeBackend:
    """The best backend that fits, not yet initialized: accelerated first, then by `names()`."""
    requirements = requirements or BackendRequirements()
    fitting, reasons = [], []
    for result, backend in await _examine_all(time_limit):
        if backend is None or result.capabilities is None:
            reasons.append(str(result.reason))
        elif shortfalls := result.capabilities.unmet(requirements):
            reasons.append(f"{result.name}: {'; '.join(shortfalls)}")
        else:
            fitting.append((result.name, backend))
    if not fitting:
        raise BackendUnavailableError("\n  ".join(["select: no backend fits.", *reasons]))
    name, backend = max(fitting, key=lambda found: found[1].is_accelerated)
    if requirements.device is not None and backend.device_count() > 1:
        return create(name, device=requirements.device)
    return backend
