"""A backend and its parts."""

from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from os import PathLike
from types import TracebackType
from typing import (
    Any,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    TypeVarTuple,
    overload,
    runtime_checkable,
)

from numpy.typing import ArrayLike, NDArray

from treadle_interfaces.models import BackendCapabilities, BackendStatus, MemoryInfo
from treadle_interfaces.ops import TensorOps
from treadle_interfaces.tensors import QuantizedTensor, TensorFactory, TensorLike
from treadle_interfaces.values import (
    Device,
    DeviceLike,
    LaunchConfig,
    LoadProgress,
    QuantLike,
    Recipe,
)

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
P = ParamSpec("P")
Args = TypeVarTuple("Args")


class Graph(Protocol[T_co]):
    """A recorded function. Calling it replays the ops, fused, and printing it lists its steps."""

    def __call__(self, *args: TensorLike) -> T_co:
        """Replay on these arguments, and return results that are the caller's to keep."""

    def close(self) -> None:
        """Free the graph's memory and the tensors that it holds, once no replay is running."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...


class CompiledFunction(Protocol[P, T_co]):
    """A function that runs as graphs. Printing it lists the steps of the one that it last used."""

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> T_co:
        """Replay the graph for arguments like these, capturing it first if need be."""

    @property
    def variants(self) -> int:
        """How many graphs it holds."""

    def close(self) -> None:
        """Free its graphs, their memory and the tensors that they hold."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...


class Weight(TensorLike, QuantizedTensor, Protocol):
    """A weight that was looked up by name: a `TensorLike` or a `QuantizedTensor`.

    The file decides which, so a type checker accepts it as either, and ops check it as they run.
    It has only the members of its own kind, which `isinstance(weight, QuantizedTensor)` tells.
    """

    def __getitem__(self, index: Any) -> "Weight": ...


class WeightStore(Protocol):
    """A read-only mapping from names to weights. A name in use is an error unless `replace`."""

    def __getitem__(self, name: str) -> Weight: ...
    def __iter__(self) -> Iterator[str]: ...
    def __len__(self) -> int: ...
    def __contains__(self, name: object) -> bool: ...
    def get(self, name: str, /) -> Weight | None: ...
    def keys(self) -> KeysView[str]: ...
    def values(self) -> ValuesView[Weight]: ...
    def items(self) -> ItemsView[str, Weight]: ...

    @overload
    def put(
        self, name: str, array: ArrayLike, quantize: None = None, replace: bool = False
    ) -> TensorLike:
        """Copy an array in, and return the stored weight."""

    @overload
    def put(
        self, name: str, array: ArrayLike, quantize: QuantLike, replace: bool = False
    ) -> QuantizedTensor:
        """Quantize an array, and return the stored weight."""

    def put_quantized(
        self,
        name: str,
        data: bytes | bytearray | memoryview | NDArray[Any],
        qtype: QuantLike,
        shape: Sequence[int],
        replace: bool = False,
    ) -> QuantizedTensor:
        """Store raw GGUF blocks."""

    async def load(
        self,
        path: str | PathLike[str],
        prefix: str = "",
        *,
        quantize: QuantLike | None = None,
        progress: Callable[[LoadProgress], object] | None = None,
        replace: bool = False,
        only: Iterable[str] | None = None,
        recipes: Mapping[str, Recipe] | None = None,
    ) -> dict[str, Any]:
        """Load a GGUF file, a safetensors file or a model folder, and return its metadata.

        It runs off the loop, and so does `progress`. If it fails or is cancelled, the store is
        unchanged. `only` lists the tensors to load, by their names in the file. `recipes` takes
        the place of `only` and `quantize`: it names the weights, and says how to make each.
        """

    def pack(self, name: str) -> Weight:
        """Rearrange a float matrix for faster products. Then only `linear` may take it.

        Any other weight stays as it is, as do all on a backend that would gain nothing.
        """

    def remove(self, name: str) -> None:
        """Forget a weight. Its memory is freed once no job or graph uses it."""

    def clear(self) -> None: ...


class MemoryManager(Protocol):
    """A backend's pool. Its limit counts weights, scratch and graphs."""

    def info(self) -> MemoryInfo: ...

    def trim(self) -> int:
        """Hand cached buffers back to the device, and return how many bytes that was."""


class KernelManager(Protocol):
    """A user's own CUDA kernels."""

    def load(self, name: str, source: str) -> None:
        """Compile `source`, and keep its `extern "C"` function `name`."""

    def run(self, name: str, config: LaunchConfig, *args: Any) -> None: ...
    def unload(self, name: str) -> None: ...


@runtime_checkable
class ComputeBackend(Protocol):
    """Drives one device. Everything that only describes it works before `initialize`.

    A job that waits for an async method of its own backend gets `DeadlockError`.
    """

    @property
    def name(self) -> str: ...
    @property
    def version(self) -> str: ...
    @property
    def is_accelerated(self) -> bool: ...
    @property
    def device(self) -> Device:
        """The device that it drives, or that `initialize()` would open."""

    @property
    def device_name(self) -> str: ...
    @property
    def factory(self) -> TensorFactory: ...
    @property
    def ops(self) -> TensorOps: ...
    @property
    def weights(self) -> WeightStore: ...
    @property
    def memory(self) -> MemoryManager: ...
    @property
    def kernels(self) -> KernelManager | None: ...
    @property
    def jobs_queued(self) -> int:
        """As in `status()`, and cheap enough for a long job to ask often, so as to give way."""

    def device_count(self) -> int: ...
    def supports_device(self, device: DeviceLike) -> bool: ...

    def capabilities(self) -> BackendCapabilities:
        """Raises `BackendUnavailableError`, with the reason, if the backend cannot run here."""

    def status(self) -> BackendStatus:
        """Never waits for running work."""

    async def initialize(self, device: DeviceLike | None = None) -> None:
        """Get ready to compute. It is safe to call twice or concurrently.

        If it fails or is cancelled, it leaves nothing behind.
        """

    async def run(self, fn: Callable[[*Args], T], /, *args: *Args) -> T:
        """Call `fn` on the backend's own thread, after earlier jobs, and wait for its results.

        Cancelling stops the job at its next op, and on the CPU within a long op too. The await
        returns once nothing touches the job's buffers any more. If `fn` raises something that is
        not an `Exception`, as `sys.exit` does, this raises `JobAbortedError`.
        """

    async def capture(self, fn: Callable[..., T], /, *args: TensorLike) -> Graph[T]:
        """Record the ops that `fn` calls. Only those whose inputs are all constants run now.

        Python scalars are frozen. Tensors that `fn` closes over are held by reference until the
        graph is closed. Reading a tensor on the host raises `GraphError`, and so does a replay
        after a weight that the graph reads has been replaced.
        """

    def compile(self, fn: Callable[P, T], /, max_variants: int = 32) -> CompiledFunction[P, T]:
        """`fn`, captured for each new set of shapes, dtypes and plain arguments.

        The `max_variants` most recently used graphs are kept, and share their working memory. One
        is captured again once a weight that it reads has been replaced.
        """

    async def synchronize(self) -> None:
        """Wait for all earlier jobs, and for the device."""

    async def shutdown(self) -> None:
        """Cancel all jobs, wait for them to stop, and free what the backend holds.

        It runs to its end even when cancelled. `initialize` may be called again afterwards.
        """

    async def __aenter__(self) -> Self: ...

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...
