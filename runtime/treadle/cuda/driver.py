"""Every call into CuPy. Its errors leave here as Treadle's."""

from __future__ import annotations

import ctypes
import importlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.core.layout import Layout
from treadle.core.lifetimes import releasing
from treadle.core.process import Resident
from treadle.tensors.memory import Block, Buffer
from treadle_interfaces import (
    BackendUnavailableError,
    DeviceLostError,
    KernelError,
    NotInitializedError,
)

DEFAULT_SHARED_MEMORY = 48 << 10
"""A kernel must ask before it may use more."""

_INSTALL = "`pip install triton cupy-cuda12x` (cupy-cuda13x with a CUDA 13 driver)"
_OUT_OF_MEMORY, _NO_DEVICE, _NOT_FOUND = 2, 100, 500
_STICKY = frozenset({214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 999})
"""The statuses, such as an illegal address, after which every call in the process fails."""


class Gpu(NamedTuple):
    ordinal: int
    name: str
    capability: int
    """Such as 90, for compute capability 9.0."""
    memory: int
    processors: int
    shared_memory: int
    """The most that one program may have."""
    cuda: int = 13
    """The major version of CUDA that its driver is for."""


class Loaded:
    """A kernel or a graph, which `Driver.close` lets go of, whoever still holds this.

    CuPy unloads one as its last reference goes, so a launch that is under way keeps it till done.
    """

    def __init__(self, resource: Any, needs: Sequence[Any] = ()) -> None:
        self._held: tuple[Any, Sequence[Any]] | None = resource, needs

    def hold(self) -> tuple[Any, Sequence[Any]]:
        """CuPy's object, and those that must outlive its use."""
        if (held := self._held) is None:
            raise NotInitializedError("cuda: the backend has been shut down")
        return held

    def release(self) -> None:
        self._held = None


class Command(NamedTuple):
    """A kernel launch, with nothing left to work out."""

    function: Loaded
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: Sequence[np.generic]
    shared_memory: int


def _unavailable(reason: str) -> BackendUnavailableError:
    return BackendUnavailableError(f'cuda: {reason}. Or use "cpu"')


def require(package: str) -> Any:
    """Import CuPy or Triton."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == package
        trouble = "is not installed" if absent else f"does not load ({error.__cause__ or error})"
        raise _unavailable(f"{package} {trouble}. Run {_INSTALL}") from error


def find_gpus() -> list[Gpu]:
    """The machine's GPUs. This makes no context on any of them."""
    cupy = require("cupy")
    runtime = cupy.cuda.runtime
    if int(cupy.__version__.split(".")[0]) < 14 or runtime.is_hip:
        raise _unavailable(f"CuPy {cupy.__version__} is not CuPy 14 for CUDA. Run {_INSTALL}")
    try:
        driver = runtime.driverGetVersion() // 1000
        if not driver:
            raise _unavailable("no NVIDIA driver was found. Install one")
        if driver < 12:
            raise _unavailable(f"the NVIDIA driver is for CUDA {driver}. Install one for 12 or 13")
        if driver < (built := runtime.runtimeGetVersion() // 1000):
            raise _unavailable(
                f"CuPy was built for CUDA {built}, but the driver is for CUDA {driver}. "
                f"Replace it with cupy-cuda{driver}x"
            )
        found = [runtime.getDeviceProperties(at) for at in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            raise _unavailable("the driver sees no GPU. Check CUDA_VISIBLE_DEVICES") from error
        raise _unavailable(f"the driver does not start ({error}). Check nvidia-smi") from error
    return [
        Gpu(
            index,
            gpu["name"].decode(),
            gpu["major"] * 10 + gpu["minor"],
            gpu["totalGlobalMem"],
            gpu["multiProcessorCount"],
            gpu["sharedMemPerBlockOptin"],
            driver,
        )
        for index, gpu in enumerate(found)
    ]


class Pinned(NamedTuple):
    """Host memory that the device reaches at the same address."""

    address: int
    data: NDArray[np.uint8]
    handle: object


class Driver(Resident):
    """One stream on one GPU. Any thread may call it, and all work runs in the order given."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self._cupy = require("cupy")
        self._cuda = self._cupy.cuda
        self._failures = self._cuda.runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError
        self._lost: str | None = None
        self._loaded: weakref.WeakSet[Loaded] = weakref.WeakSet()
        with self._current():
            self._stream = self._cuda.Stream(non_blocking=True)

    def close(self) -> None:
        """Unload every kernel and graph, once the device is idle.

        Left to the collector, that could happen on any thread, and in the middle of a capture.
        """
        # What a lost device holds goes with the process.
        with suppress(KernelError), self._current():
            while self._loaded:
                with suppress(KeyError):  # Another thread has dropped the last one.
                    self._loaded.pop().release()

    def _keep(self, resource: Any, needs: Sequence[Any] = ()) -> Loaded:
        loaded = Loaded(resource, needs)
        self._loaded.add(loaded)
        return loaded

    def after_fork(self) -> None:
        self._lost = "CUDA does not survive fork. Start worker processes with spawn"

    def require_alive(self) -> None:
        """Call this before taking a lock, which a fork may have left held."""
        if self._lost is not None:
            raise DeviceLostError(f"cuda:{self.gpu.ordinal}: {self._lost}")

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Make this GPU the thread's current one."""
        self.require_alive()
        runtime, own = self._cuda.runtime, self.gpu.ordinal
        try:
            # A thread with no context has nothing to go back to, and trying would make one.
            previous = runtime.getDevice() if self._cuda.driver.ctxGetCurrent() else own
            try:
                runtime.setDevice(own)
                yield
            finally:
                if previous != own:
                    runtime.setDevice(previous)
        except self._failures as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(f"cuda:{own}: {error}") from None
            if error.status in _STICKY:
                self._lost = f"{error}. Only a new process can use the GPU again"
                raise DeviceLostError(f"cuda:{own}: {self._lost}") from error
            raise KernelError(f"cuda:{own}: {error}") from error

    def free_memory(self) -> int:
        with self._current():
            return int(self._cuda.runtime.memGetInfo()[0])

    def allocate(self, nbytes: int) -> Block:
        """Freeing it waits for every stream, so queued work never loses its memory."""
        with self._current():
            address = self._cuda.runtime.malloc(nbytes)
        return Block(address, nbytes, self._handle(self._cuda.runtime.free, address))

    def allocate_pinned(self, nbytes: int) -> Pinned:
        with self._current():
            address = self._cuda.runtime.hostAlloc(nbytes, self._cuda.runtime.hostAllocMapped)
        window = (ctypes.c_uint8 * nbytes).from_address(address)
        handle = self._handle(self._cuda.runtime.freeHost, address)
        return Pinned(address, np.ctypeslib.as_array(window), handle)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy between the device and pinned memory, in either direction."""
        runtime = self._cuda.runtime
        with self._current():
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self._stream.ptr)

    def mark(self) -> Any:
        """An event that follows all the work queued so far."""
        with self._current():
            return self._stream.record(self._cuda.Event(disable_timing=True))

    def wait(self, event: Any = None) -> None:
        """Block until the event has happened, or until all the work is done."""
        with self._current():
            (self._stream if event is None else event).synchronize()

    def load(self, cubin: bytes, name: str) -> Loaded:
        with self._current():
            module = self._cuda.Module()
            module.load(cubin)
            return self._keep(module.get_function(name))

    def compile(self, source: str, name: str) -> Loaded:
        """Build CUDA source with NVRTC."""
        with self._current():
            try:
                return self._keep(self._cupy.RawKernel(source, name).kernel)
            except self._cuda.compiler.CompileException as error:
                raise KernelError(f"{name} does not compile:\n{error}") from None
            except self._failures as error:
                if error.status == _NOT_FOUND:
                    raise KernelError(f'the source has no extern "C" function {name}') from None
                raise
            except (ImportError, OSError, RuntimeError) as error:
                raise KernelError(
                    f"NVRTC does not run ({error}). Install the CUDA toolkit, or CuPy's ctk extra"
                ) from error

    def allow_shared_memory(self, loaded: Loaded, nbytes: int) -> None:
        driver, (function, _) = self._cuda.driver, loaded.hold()
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._current():
            driver.funcSetAttribute(function.ptr, attribute, nbytes)

    def launch(self, commands: Iterable[Command]) -> None:
        with self._current():
            _issue(commands, self._stream)

    def capture(self, commands: Sequence[Command]) -> Loaded:
        """A graph of the commands."""
        kernels = [command.function.hold() for command in commands]  # CUDA's graph keeps none.
        with self._current():
            # A stream of its own, or what other threads launch meanwhile would be captured too.
            stream = self._cuda.Stream(non_blocking=True)
            stream.begin_capture()
            try:
                _issue(commands, stream)
            except BaseException:
                with suppress(*self._failures):
                    stream.end_capture()
                raise
            graph = stream.end_capture()
            graph.upload(self._stream)
            return self._keep(graph, kernels)

    def replay(self, loaded: Loaded) -> None:
        graph, _kernels = loaded.hold()
        with self._current():
            graph.launch(self._stream)

    @property
    def stream_handle(self) -> int:
        return int(self._stream.ptr)

    def export(self, address: int, layout: Layout, owner: Buffer, **options: Any) -> Any:
        """A DLPack capsule. The consumer's stream is made to wait for this one."""
        dtype = layout.dtype
        strides = tuple(stride * dtype.itemsize for stride in layout.strides)
        with self._current(), self._stream:
            memory = self._cuda.UnownedMemory(address, layout.nbytes, owner, self.gpu.ordinal)
            pointer = self._cuda.MemoryPointer(memory, 0)
            array = self._cupy.ndarray(layout.shape, dtype.numpy, pointer, strides)
            return array.__dlpack__(**options)

    def consume(self, capsule: Any) -> tuple[int, Any, Any]:
        """A DLPack capsule's address, an array that describes it, and a handle that keeps it."""
        with self._current():
            array = self._cupy.from_dlpack(capsule)
        # The producer may reuse the memory as soon as it is let go, so our work must be done.
        return array.data.ptr, array, self._handle(lambda _: self._stream.synchronize(), array)

    def _handle(self, free: Callable[[Any], object], resource: Any) -> object:
        """An object that frees the resource when it goes."""
        unfreed = iter([resource])  # An interrupted release is repeated, and must not free twice.

        def release() -> None:
            # A lost device's memory goes with the process.
            with suppress(KernelError), self._current():
                for each in unfreed:
                    free(each)

        return releasing(release)


def _issue(commands: Iterable[Command], stream: Any) -> None:
    for loaded, grid, block, arguments, shared_memory in commands:
        function, _ = loaded.hold()
        function(grid, block, arguments, shared_memory, stream)
